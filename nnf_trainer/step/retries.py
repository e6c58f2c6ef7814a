"""When to verify a program again, after batches that could not tell whether it is right."""

import math

from .verification import Parity

_WIDENING = 8  # of the intervals between verifications that could not tell
_PROMPT = 8  # retries on the very next batches, after one that overflowed


class Retries:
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
