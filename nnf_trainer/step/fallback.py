"""A case that cannot be compiled."""

import textwrap
from collections.abc import Sequence

import torch

from ..binding.batches import Batch
from ..binding.numbers import changed_integers
from ..errors import UnsupportedError
from ..guards.facts import Fact
from ..guards.guard import Guard
from ..guards.refusals import affordable
from ..guards.settings import Settings
from .verification import Parity


class Fallback:
    """Says why a call runs in eager PyTorch."""

    def __init__(self, cause: str, parity: Parity | None = None, error: Exception | None = None) -> None:
        self.cause = cause
        self.parity = parity  # if the cause is a failed verification
        self.error = error  # if it is a fault of ours

    def refuse(self) -> UnsupportedError:
        error = UnsupportedError(f"This step cannot be compiled:\n{textwrap.indent(self.cause, '  ')}")
        error.__cause__ = self.error
        return error


class LastingFallback:
    """A fallback that stands for as long as what the failed trace saw stays the same."""

    def __init__(self, fallback: Fallback, facts: Sequence[Fact], batch: Batch, device: torch.device) -> None:
        self.fallback = fallback
        self._guard, self._settings, self._integers = (
            Guard(affordable(facts)),
            Settings(device),
            batch.integers(),
        )

    def obstacle(self, batch: Batch) -> str | None:
        for position in changed_integers(self._integers, batch):
            return f"argument {position} changed to {batch.leaves[position]}"
        if fact := self._guard.broken(lambda old, new: True):
            return fact.change()
        return self._settings.mismatch()
