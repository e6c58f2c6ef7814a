"""What the code generator knows of the processor, and how it shares a loop among threads."""

import itertools
from dataclasses import dataclass

from ...schedule.index import Var


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    threads: int


@dataclass(frozen=True)
class Split:
    """Part `i` of a kernel runs `variable` from `bounds[i]` to `bounds[i + 1]`."""

    variable: Var
    bounds: tuple[int, ...]

    @staticmethod
    def even(variable: Var, parts: int, granule: int = 1) -> "Split":
        count = -(-variable.extent // granule)
        bounds = (min(variable.extent, -(-count * part // parts) * granule) for part in range(parts + 1))
        return Split(variable, tuple(dict.fromkeys(bounds)))

    @property
    def parts(self) -> int:
        return len(self.bounds) - 1

    @property
    def sizes(self) -> list[int]:
        return [high - low for low, high in itertools.pairwise(self.bounds)]

    @property
    def speedup(self) -> float:
        return self.variable.extent / max(self.sizes)

    def declaration(self) -> list[str]:
        return [f"static constexpr i64 bounds[] = {{{', '.join(map(str, self.bounds))}}};"] * (self.parts > 1)

    def range_of(self, variable: Var) -> tuple[str, str]:
        shared = variable == self.variable and self.parts > 1
        return ("bounds[part]", "bounds[part + 1]") if shared else ("0", str(variable.extent))
