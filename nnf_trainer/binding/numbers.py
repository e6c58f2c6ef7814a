"""The Python numbers that a program takes as inputs, and those that it has baked in."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..frontend.exporter import Exported
from ..frontend.scalars.formulas import Assumption, AssumptionError, with_formulas
from ..guards.python.places import Place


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


class Numbers:
    """Works out a program's numbers. They come from the leaves, then `places`, then the trace's formulas."""

    def __init__(self, exported: Exported, places: Sequence[Place], leaves: Sequence[Any]) -> None:
        self._script, self._places, self._leaf_count = exported.script, places, len(leaves)
        assumptions = [line for line in self._script if isinstance(line, Assumption)]
        self.baked = BakedIntegers(leaves, frozenset().union(*(x.sources for x in assumptions)))
        tensors = {i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
        self._fed = [position for position in exported.fed.values() if position not in tensors]
        self.exist = bool(self._script or self.baked.values)

    def values_for(self, leaves: Sequence[Any]) -> list[Any] | str:
        """The value at every position, with a tensor's shape in its place, or else the mismatch."""
        if mismatch := self.baked.mismatch(leaves):
            return mismatch
        given = [*leaves, *self._read()]
        try:
            return with_formulas(given, self._script)
        except AssumptionError as error:
            return self._describe(error.assumption, with_formulas(given, ()))
        except Exception as error:  # the objective will raise it too, and may catch it
            return f"Python's arithmetic raised {type(error).__name__}"

    def inputs_for(self, values: Sequence[Any]) -> list[torch.Tensor]:
        return [_scalar(values[position]) for position in self._fed]

    def _read(self) -> list[Any]:
        return [place.read() for place in self._places]

    def _describe(self, assumption: Assumption, given: Sequence[Any]) -> str:
        names = [f"argument {i}" for i in range(self._leaf_count)] + [place.path for place in self._places]
        changes = ", ".join(f"{names[i]} changed to {given[i]}" for i in sorted(assumption.sources))
        return f"{changes}, and Python code depends on it ({assumption.line})"


class LatestNumbers(Numbers):
    """Keeps those of the last call. Most stay the same, and making a tensor takes longer than all else."""

    def __init__(self, exported: Exported, places: Sequence[Place], leaves: Sequence[Any]) -> None:
        super().__init__(exported, places, leaves)
        self._held: list[Any] = []  # what the places held
        self.values: list[Any] = []
        self.inputs: dict[int, torch.Tensor] = {}  # by position
        self.refresh(leaves)

    def are_current(self) -> bool:
        """The quick check, for a call that has no numbers of its own. It follows those that have changed."""
        is_same = all(map(operator.is_, self._read(), self._held))
        return is_same or self.refresh(self.values[: self._leaf_count]) is None

    def refresh(self, leaves: Sequence[Any]) -> str | None:
        """Works out the inputs for this call, or says why its numbers need another trace."""
        if isinstance(values := self.values_for(leaves), str):
            return values
        try:
            inputs = {position: self._input(position, values[position]) for position in self._fed}
        except Exception as error:
            return f"Python's arithmetic raised {type(error).__name__}"
        self._held, self.values, self.inputs = self._read(), values, inputs
        return None

    def _input(self, position: int, number: int | float) -> torch.Tensor:
        if position in self.inputs and number and self.values[position] == number:  # a zero has two signs
            return self.inputs[position]
        return _scalar(number)


def _scalar(number: int | float) -> torch.Tensor:
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")
