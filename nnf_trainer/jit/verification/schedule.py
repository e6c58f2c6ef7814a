"""When to compare a program with eager PyTorch again, after its first verification."""

import math
from collections.abc import Iterator

from ..costs import Costs
from .comparison import Parity

CHECKING_SHARE = 0.005  # of a run's time, as `Costs` counts it, that spot checks may take
_SPOT_CHECK_WIDENING = 4
_WIDENING = 8  # of the intervals between verifications that could not tell
_PROMPT = 8  # retries on the very next batches, after one that overflowed


def spot_check_times(costs: Costs, is_suspect: bool) -> Iterator[int]:
    """In runs. The intervals widen until they reach the period at which checks take their share of the time.

    The checks before that are paid for by the same share of the time that compiling took.
    """
    period = math.ceil(costs.spot_check / (CHECKING_SHARE * costs.compiled_step))
    early = int(CHECKING_SHARE * costs.compiling / costs.spot_check)
    time = 1 if is_suspect else max(1, period // _SPOT_CHECK_WIDENING**early)
    while True:
        yield time
        time = min(time * _SPOT_CHECK_WIDENING, time + period)


class Retries:
    """Spaces the further verifications of a program that no batch so far could show to be right."""

    def __init__(self) -> None:
        self.unconfirmed: set[str] | None = None  # the rows that no batch so far could tell to be right
        self._spaced, self._prompt = 0, 0

    def wait_after(self, parity: Parity) -> float:
        """In runs. An overflow is usually one batch's, while rounding that hides an error lasts for many."""
        untold = {row.name for row in parity.rows if not row.conclusive}
        self.unconfirmed = untold if self.unconfirmed is None else self.unconfirmed & untold
        if not self.unconfirmed:
            return math.inf
        sizes = (row.size for row in parity.rows if row.name in self.unconfirmed)
        if not all(map(math.isfinite, sizes)) and self._prompt < _PROMPT:
            self._prompt += 1
            return 1
        self._spaced += 1
        return _WIDENING ** (self._spaced - 1)
