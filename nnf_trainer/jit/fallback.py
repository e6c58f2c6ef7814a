"""Calls that run in eager PyTorch: why they do, for how long, and how the user hears of it."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..binding.batches import Batch
from ..binding.numbers import BakedIntegers
from ..errors import FallbackWarning, UnsupportedError
from ..guards.facts import Fact
from ..guards.refusals import Retry
from ..guards.settings import Settings
from ..support.notices import log, warn
from .verification.comparison import Parity


@dataclass(eq=False)
class Fallback:
    """Why a call runs in eager PyTorch."""

    cause: str
    parity: Parity | None = None  # if the cause is a failed verification
    error: Exception | None = None  # if it is a fault of ours
    is_passing: bool = False  # whether the next such call will compile, so that the user need not hear of it

    @staticmethod
    def of_error(error: Exception) -> "Fallback":
        """For an error that tracing or compiling has raised."""
        if isinstance(error, UnsupportedError):
            return Fallback(str(error))
        cause = f"the compiler failed, on torch {torch.__version__}, with {type(error).__name__}: {error}"
        return Fallback(cause, error=error)

    @staticmethod
    def of_mismatch(parity: Parity) -> "Fallback":
        """For a program that has failed verification. The whole comparison goes to the log."""
        log.info("verification failed:\n%s", parity)
        names = textwrap.shorten(", ".join(row.name for row in parity.rows if not row.ok), 200)
        return Fallback(f"compiled, it differs from eager PyTorch in {names}", parity=parity)

    def refuse(self, subject: str = "This step") -> UnsupportedError:
        error = UnsupportedError(f"{subject} cannot be compiled:\n{textwrap.indent(self.cause, '  ')}")
        error.__cause__ = self.error
        return error


class Refusal(Fallback):
    """A fallback that is cached, so that calls like the refused one are traced again only now and then."""

    def __init__(self, fallback: Fallback, facts: Sequence[Fact], batch: Batch, device: torch.device) -> None:
        super().__init__(fallback.cause, fallback.parity, fallback.error)
        self._retry, self._integers = Retry(facts), BakedIntegers(batch.leaves)
        self.settings = Settings(device)

    def mismatch(self, batch: Batch) -> str | None:
        """Why the call is worth another trace."""
        reason = self._integers.mismatch(batch.leaves) or self.settings.mismatch() or self._retry.reason()
        if reason is None and self.parity is None:  # waiting will not make a wrong program right
            self._retry.note_call()
        return reason

    def postpone(self, batch: Batch) -> None:
        """A new trace was refused for the same cause. So whatever prompted it does not matter."""
        self._retry.postpone()
        for position in self._integers.changed(batch.leaves):
            del self._integers.values[position]


@dataclass
class Record:
    """What the user can be told: why each compilation happened, and why calls fell back."""

    compilations: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    subject: str = "This step"  # of the messages
    is_quiet: bool = False  # whether fallbacks are only noted, even under `strict`

    def note_fallback(self, fallback: Fallback, strict: bool) -> None:
        """Raises under `strict`, and otherwise warns once of each cause."""
        if strict and not self.is_quiet:
            raise fallback.refuse(self.subject)
        if fallback.cause not in self.fallbacks:
            self.fallbacks.append(fallback.cause)
            if not self.is_quiet:
                cause = textwrap.indent(fallback.cause, "  ")
                warn(f"{self.subject} runs in eager PyTorch:\n{cause}", FallbackWarning)
