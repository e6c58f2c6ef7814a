"""What the code generator knows of the processor, and how it shares a loop among threads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ...schedule.index import Var
from ...schedule.ownership import Division

PAGE = 4096  # bytes
CACHE_LINE = 64
_BALANCED_ENOUGH = 0.8  # of the best split's speedup


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int  # for vectors
    threads: int
    amd: bool = False
    bfloat16_dots: bool = False  # whether a lane adds two products of that type as quickly as one of float32


def pieces(extent: int, size: int) -> int:
    """How many pieces of `size` cover `extent`."""
    return -(-extent // size)


def round_up(extent: int, unit: int) -> int:
    return pieces(extent, unit) * unit


class Split(Division):
    """With no more parts than threads, each part has its thread. Otherwise threads take parts as they go."""

    @staticmethod
    def even(variable: Var, parts: int, granule: int = 1) -> Split:
        """At most `parts` parts, of nearly equal size, each of which starts at a multiple of `granule`."""
        granules = pieces(variable.extent, granule)
        bounds = (min(variable.extent, pieces(granules * part, parts) * granule) for part in range(parts + 1))
        return Split(variable, tuple(dict.fromkeys(bounds)))  # without the parts that are empty

    @staticmethod
    def first_balanced(splits: Sequence[Split]) -> Split:
        """The first that is nearly as fast as any."""
        fastest = max(split.speedup for split in splits)
        return next(split for split in splits if split.speedup >= _BALANCED_ENOUGH * fastest)

    @property
    def speedup(self) -> float:
        """With a thread for each part."""
        return self.variable.extent / max(self.sizes_of(self.variable))

    def sizes_of(self, variable: Var) -> list[int]:
        """How much of `variable` each part runs. If it is not the one that is split, just its extent."""
        bounds = self.bounds if variable == self.variable else (0, variable.extent)
        return [high - low for low, high in itertools.pairwise(bounds)]

    def cuts_at_multiples(self, variable: Var, unit: int) -> bool:
        """Whether every part starts `variable` at a multiple of `unit`."""
        return variable != self.variable or all(bound % unit == 0 for bound in self.bounds[:-1])

    def range_of(self, variable: Var, part: int) -> tuple[int, ...]:
        """Where a part starts and stops `variable`."""
        return self.bounds[part : part + 2] if variable == self.variable else (0, variable.extent)


@dataclass(frozen=True)
class Grid(Split):
    """A split, each of whose parts is cut again along another variable."""

    across: Split

    @staticmethod
    def of(down: Split, across: Split) -> Grid:
        return Grid(down.variable, down.bounds, across)

    @property
    def _down(self) -> Split:
        return Split(self.variable, self.bounds)

    def _cutting(self, variable: Var) -> Split:
        return self.across if variable == self.across.variable else self._down

    @property
    def parts(self) -> int:
        return self._down.parts * self.across.parts

    @property
    def speedup(self) -> float:
        return self._down.speedup * self.across.speedup

    def sizes_of(self, variable: Var) -> list[int]:
        return self._cutting(variable).sizes_of(variable)

    def cuts_at_multiples(self, variable: Var, unit: int) -> bool:
        return self._cutting(variable).cuts_at_multiples(variable, unit)

    def range_of(self, variable: Var, part: int) -> tuple[int, ...]:
        down, across = divmod(part, self.across.parts)
        return self._cutting(variable).range_of(variable, down if variable == self.variable else across)
