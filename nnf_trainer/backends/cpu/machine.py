"""What the code generator knows of the processor, and how it shares a loop among threads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ...schedule.index import Var


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    threads: int


@dataclass(frozen=True)
class Split:
    """Part `i` of a kernel runs `variable` from `bounds[i]` to `bounds[i + 1]`.

    With no more parts than threads, each part has its thread. Otherwise threads take parts as they go.
    """

    variable: Var
    bounds: tuple[int, ...]

    @staticmethod
    def even(variable: Var, parts: int, granule: int = 1) -> Split:
        count = -(-variable.extent // granule)
        bounds = (min(variable.extent, -(-count * part // parts) * granule) for part in range(parts + 1))
        return Split(variable, tuple(dict.fromkeys(bounds)))

    @staticmethod
    def first_balanced(splits: Sequence[Split]) -> Split:
        fastest = max(split.speedup for split in splits)
        return next(split for split in splits if split.speedup >= 0.8 * fastest)

    @property
    def parts(self) -> int:
        return len(self.bounds) - 1

    @property
    def speedup(self) -> float:
        return self.variable.extent / max(self.sizes_of(self.variable))

    def sizes_of(self, variable: Var) -> list[int]:
        bounds = self.bounds if variable == self.variable else (0, variable.extent)
        return [high - low for low, high in itertools.pairwise(bounds)]

    def cuts_at_multiples(self, variable: Var, unit: int) -> bool:
        return variable != self.variable or all(bound % unit == 0 for bound in self.bounds[:-1])

    def declaration(self) -> list[str]:
        return [f"static constexpr i64 bounds[] = {{{', '.join(map(str, self.bounds))}}};"] * (self.parts > 1)

    def range_of(self, variable: Var) -> tuple[str, str]:
        shared = variable == self.variable and self.parts > 1
        return ("bounds[part]", "bounds[part + 1]") if shared else ("0", str(variable.extent))
