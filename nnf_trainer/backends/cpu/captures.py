"""Writes a function whose buffers, sizes and constants are data, so that its code serves many kernels."""

from collections.abc import Callable, Hashable, Sequence

import torch

from ...graph.ir import Scalar
from ...schedule.index import Index, Lookup, Var
from ...schedule.program import Buffer, Limit
from .syntax import TYPES, block
from .words import CppFunction, Word, digest, real

LARGEST_LITERAL = 8  # a size up to this stays in the code: such loops unroll, and such strides cost nothing
_MOST_UNROLLED_VECTORS = 2
_COST_OF_A_FUNCTION, _COST_OF_A_LINE, _COST_OF_A_LOOP = 2, 0.25, 2


class CaptureList:
    """Collects the data of one closure of words.h. Each method gives the C++ that refers to its datum.

    With `fixed_layout`, strides and offsets stay in the code, where they take no registers.
    """

    def __init__(self, fixed_layout: bool = False) -> None:
        self._fixed_layout = fixed_layout
        self._words: list[Word] = []
        self._declarations: list[str] = []
        self._names: dict[Hashable, str] = {}

    def _capture(self, key: Hashable, word: Word, kind: str, prefix: str, reading: str = "{}") -> str:
        """What has one `key` is captured once."""
        if key not in self._names:
            position = len(self._words)
            name = self._names[key] = f"{prefix}{position}"
            self._declarations.append(f"const {kind} {name} = {reading.format(f'data[{position}]')};")
            self._words.append(word)
        return self._names[key]

    def pointer(self, buffer: Buffer) -> str:
        return self._capture(buffer, buffer, "auto", "p", f"({TYPES[buffer.dtype]}*)buffer(table, {{}})")

    def constant(self, key: Hashable, value: Scalar, dtype: torch.dtype) -> str:
        if not dtype.is_floating_point:
            return self._capture(("constant", key), int(value), TYPES[dtype], "c")
        return self._capture(("constant", key), real(value), TYPES[dtype], "c", "real({})")

    def size(self, key: Hashable, value: int) -> str:
        return self._capture(("size", key), value, "i64", "s")

    def extent(self, variable: Var, step: int = 1) -> str:
        """For the end of a loop that advances by `step`."""
        is_short = variable.extent <= max(_MOST_UNROLLED_VECTORS * step, LARGEST_LITERAL)
        return str(variable.extent) if is_short else self.size(variable, variable.extent)

    def bounds(self, bounds: tuple[int, ...]) -> tuple[str, str]:
        """Where the part numbered `part` starts and stops."""
        start = self._capture("start", bounds[:-1], "i64", "start", "((const Word*){})[part]")
        return start, self._capture("stop", bounds[1:], "i64", "stop", "((const Word*){})[part]")

    def share(self, limit: Limit) -> str:
        """The `Share` of words.h that a limit leaves."""
        count = f"{self.pointer(limit.count.buffer)}[{self.index(limit.count.index)}]"
        return f"Share::of({count}, {self.size('skipped', limit.start)}, {self.size('shares', limit.size)})"

    def limited(self, limit: Limit, low: str, high: str, step: int) -> tuple[str, str]:
        """The bounds of the loop over the limit's variable, given those that it would have without."""
        share, extent = self.share(limit), self.size(limit.variable, limit.variable.extent)
        for name, bound in (("limited_start", low), ("limited_stop", high)):
            if self._names.get(name) is None:
                self._names[name] = name
                self._declarations.append(f"const i64 {name} = {share}.scaled({bound}, {step}, {extent});")
        return "limited_start", "limited_stop"

    def stride(self, value: int) -> str:
        """Or an offset. Equal ones share a name, so that the compiler computes equal addresses once."""
        return str(value) if self._fixed_layout or abs(value) <= LARGEST_LITERAL else self.size(value, value)

    def index(self, index: Index, name: Callable[[Var | Lookup], str] = Index.name_of) -> str:
        return index.render(name, number=self.stride)

    def closure(self, kind: str, result: str, parameters: str, lines: Sequence[str]) -> Word:
        """`kind` begins the function's name. To use a buffer, it needs the parameter `table`."""
        body = [*self._declarations, *lines]
        rest = "\n".join(block(f"(const Word* data, {parameters})", body))
        name = f"{kind}_{digest(result + rest)}"
        cost = _COST_OF_A_FUNCTION + _COST_OF_A_LINE * len(body) + _COST_OF_A_LOOP * rest.count("for (")
        return (CppFunction(name, cost, f"FEW_PASSES static {result} {name}{rest}\n"), *self._words)
