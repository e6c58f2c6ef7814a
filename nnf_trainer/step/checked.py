"""A step, and when it is to be compared with eager PyTorch."""

import math
from collections.abc import Iterator
from typing import Any

from ..runtime import Step
from .costs import Costs
from .families import Envelope
from .retries import Retries
from .verification import Parity

CHECKING_SHARE = 0.005  # of a run's time, as `Costs` counts it
_WIDENING = 4


class CheckedStep(Step):
    """It is verified before its first run, and spot-checked whenever `runs` reaches `next_check`."""

    def __init__(self, *arguments: Any, reason: str, suspect: bool) -> None:
        """`suspect` says that it replaces a step that went stale, and so needs watching from the start."""
        super().__init__(*arguments)
        self.reason = reason  # why it was compiled
        self.costs = Costs.of_step(len(self.exported.model.graph.node), self.outline.census, self.device)
        self.seconds = 0.0  # that compiling took, for the log alone
        self.envelope: Envelope | None = None  # the sizes that it takes, if it has ranges
        self.verified = False
        # The largest errors that were found to be harmless, as shares of the tight bound.
        self.value_rounding, self.gradient_rounding = 0.0, 0.0
        self._retries = Retries()
        self.unchecked_runs, self._checked_at = 0, 0  # between the last two checks, and at the last one
        is_watched = self.config.verify and self.config.flags.training_mode  # frozen weights must stay
        self._checks = _check_times(self.costs, suspect)
        self._next_spot_check: float = next(self._checks) if is_watched else math.inf
        self.next_check = self._next_spot_check

    def note_check(self, parity: Parity | None) -> None:
        """Plans the next one. `parity` is what this one found, unless there was no memory for it."""
        self.unchecked_runs, self._checked_at = self.runs - self._checked_at, self.runs
        while self._next_spot_check <= self.runs:
            self._next_spot_check = next(self._checks)
        self.next_check = self._next_spot_check
        if parity is not None and math.isfinite(self.next_check):
            self.next_check = min(self.next_check, self.runs + self._retries.wait_after(parity))


def _check_times(costs: Costs, suspect: bool) -> Iterator[int]:
    """The intervals widen until they reach the period at which checks take their share of the steps' time.

    The checks before that are paid for by the same share of the time that compiling took.
    """
    period = math.ceil(costs.spot_check / (CHECKING_SHARE * costs.compiled_step))
    early = int(CHECKING_SHARE * costs.compiling / costs.spot_check)
    time = 1 if suspect else max(1, period // _WIDENING**early)
    while True:
        yield time
        time = min(time * _WIDENING, time + period)
