"""The Python numbers that a step takes as inputs, and those that it has baked in."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..frontend.exporter import Exported
from ..frontend.scalars.formulas import Assumption, AssumptionError, with_formulas
from ..guards.python.places import Place
from .batches import Batch


def changed_integers(baked: dict[int, int], batch: Batch) -> list[int]:
    return [position for position, value in baked.items() if batch.leaves[position] != value]


class Numbers:
    """Numbers come from the batch's leaves, then from `places`, and then from the formulas of the trace."""

    def __init__(self, exported: Exported, places: Sequence[Place], batch: Batch) -> None:
        self._script, self._places, self._batch_size = exported.script, places, len(batch.leaves)
        running = {source for line in self._script if isinstance(line, Assumption) for source in line.sources}
        self.baked = {position: x for position, x in batch.integers().items() if position not in running}
        tensors = {i for i, leaf in enumerate(batch.leaves) if isinstance(leaf, torch.Tensor)}
        self._fed = [position for position in exported.fed.values() if position not in tensors]
        self.exist = bool(self._script or self.baked)
        # As of the last `refresh`:
        self._held: list[Any] = []
        self.values: list[Any] = []  # at every position. A tensor's has its shape
        self.inputs: dict[int, torch.Tensor] = {}  # by position

    def are_current(self) -> bool:
        """The quick check, for a batch that has no numbers of its own. It follows those that have moved."""
        is_same = all(map(operator.is_, self._read(), self._held))
        return is_same or self._work_out(self.values[: self._batch_size]) is None

    def refresh(self, batch: Batch) -> str | None:
        """Works out the inputs for this batch, or says why its numbers need another trace."""
        for position in changed_integers(self.baked, batch):
            return f"argument {position} changed from {self.baked[position]} to {batch.leaves[position]}"
        return self._work_out(batch.leaves)

    def _work_out(self, leaves: Sequence[Any]) -> str | None:
        held = self._read()
        try:
            values = with_formulas([*leaves, *held], self._script)
            inputs = {position: self._input(position, values[position]) for position in self._fed}
        except AssumptionError as error:
            return self._describe(error.assumption, with_formulas([*leaves, *held], ()))
        except Exception as error:  # the objective will raise it too, and may catch it
            return f"Python's arithmetic raised {type(error).__name__}"
        self._held, self.values, self.inputs = held, values, inputs
        return None

    def _input(self, position: int, number: int | float) -> torch.Tensor:
        """Making a tensor takes longer than all else here, and most numbers are as they were."""
        if position in self.inputs and number and self.values[position] == number:  # a zero has two signs
            return self.inputs[position]
        return _scalar(number)

    def _read(self) -> list[Any]:
        return [place.read() for place in self._places]

    def _describe(self, assumption: Assumption, given: Sequence[Any]) -> str:
        names = [f"argument {i}" for i in range(self._batch_size)] + [place.path for place in self._places]
        changes = ", ".join(f"{names[i]} changed to {given[i]}" for i in sorted(assumption.sources))
        return f"{changes}, and Python code depends on it ({assumption.line})"


def _scalar(number: int | float) -> torch.Tensor:
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")
