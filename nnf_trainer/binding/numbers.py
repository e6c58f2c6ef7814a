"""The Python numbers that a program takes as inputs, and those that it has baked in."""

import struct
from collections.abc import Hashable, Sequence
from typing import Any

import onnx
import torch

from ..frontend.exporter import Exported
from ..frontend.scalars.formulas import Assumption, AssumptionError, script_function, shapes_for_tensors
from ..guards.python.places import Place, as_input, reader_of

_DOUBLE = onnx.TensorProto.DOUBLE


class BakedIntegers:
    """The ints among a call's leaves that a trace took as constants. `inputs` are the positions of others."""

    def __init__(self, leaves: Sequence[Any], inputs: frozenset[int] = frozenset()) -> None:
        self.values = {i: x for i, x in enumerate(leaves) if isinstance(x, int) and i not in inputs}

    def changed(self, leaves: Sequence[Any]) -> list[int]:
        return [position for position, value in self.values.items() if leaves[position] != value]

    def mismatch(self, leaves: Sequence[Any]) -> str | None:
        for position in self.changed(leaves):
            return f"argument {position} changed from {self.values[position]} to {leaves[position]}"
        return None


class OtherBranch(str):
    """A mismatch that names the numbers' values, though calls with other values may need the same program."""

    key: Hashable  # equal for such calls


class Numbers:
    """Works out a program's numbers. They come from the leaves, then `places`, then the trace's formulas."""

    def __init__(self, exported: Exported, places: Sequence[Place], leaves: Sequence[Any]) -> None:
        self._script, self._places, self._leaf_count = exported.script, places, len(leaves)
        assumptions = [line for line in self._script if isinstance(line, Assumption)]
        self.baked = BakedIntegers(leaves, frozenset().union(*(x.sources for x in assumptions)))
        tensors = {i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
        self._fed = [position for position in exported.fed.values() if position not in tensors]
        self.exist = bool(self._script or self.baked.values)
        self._read, self._compute = (
            reader_of(places),
            script_function(self._script, len(leaves) + len(places)),
        )

    def values_for(self, leaves: Sequence[Any]) -> list[Any] | str:
        """The value at every position, with a tensor's shape in its place, or else the mismatch."""
        return self.baked.mismatch(leaves) or self._values_for(shapes_for_tensors(leaves))

    def _values_for(self, leaves: list[Any]) -> list[Any] | str:
        try:
            return self._compute(given := [*leaves, *map(as_input, self._read())])
        except AssumptionError as error:
            mismatch = OtherBranch(self._describe(error.assumption, given))
            mismatch.key = error.assumption.line, error.assumption.position, repr(error.found)
            return mismatch
        except Exception as error:  # the objective will raise it too, and may catch it
            return f"Python's arithmetic raised {type(error).__name__}"

    def inputs_for(self, values: Sequence[Any]) -> list[torch.Tensor]:
        return [_scalar(values[position]) for position in self._fed]

    def _describe(self, assumption: Assumption, given: Sequence[Any]) -> str:
        names = [f"argument {i}" for i in range(self._leaf_count)] + [place.path for place in self._places]
        changes = ", ".join(f"{names[i]} changed to {given[i]}" for i in sorted(assumption.sources))
        return f"{changes}, and Python code depends on it ({assumption.line})"


class LatestNumbers(Numbers):
    """Keeps those of the last call, in one block of memory. Making a tensor takes longer than all else."""

    def __init__(self, exported: Exported, places: Sequence[Place], leaves: Sequence[Any]) -> None:
        super().__init__(exported, places, leaves)
        doubles = {x.name for x in exported.model.graph.input if x.type.tensor_type.elem_type == _DOUBLE}
        floats = {position for name, position in exported.fed.items() if name in doubles}
        self._pack = struct.Struct("".join("d" if i in floats else "q" for i in self._fed)).pack_into
        with torch.inference_mode(False):
            block = torch.zeros(len(self._fed), dtype=torch.int64, device="cpu")
            self.inputs = {i: x.view(torch.float64) if i in floats else x for i, x in zip(self._fed, block)}
        self._memory = block.numpy().data
        self.values: list[Any] = []
        self.refresh(leaves)

    def are_current(self) -> bool:
        """The quick check, for a call that has no numbers of its own. It follows those that have changed."""
        return self._keep(self._values_for(self.values[: self._leaf_count])) is None

    def refresh(self, leaves: Sequence[Any]) -> str | None:
        """Works out the inputs for this call, or says why its numbers need another trace."""
        return self._keep(self.values_for(leaves))

    def _keep(self, values: list[Any] | str) -> str | None:
        if isinstance(values, str):
            return values
        try:
            self._pack(self._memory, 0, *map(values.__getitem__, self._fed))
        except struct.error:
            return "an int is too large for a tensor"
        self.values = values
        return None


def _scalar(number: int | float) -> torch.Tensor:
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")
