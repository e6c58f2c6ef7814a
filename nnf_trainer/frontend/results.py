"""How Python gets the values that it sees after a step, from the program's outputs and the host's numbers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..support.memory import in_huge_pages


@dataclass(frozen=True)
class Output:
    """One of the model's outputs."""

    name: str


@dataclass(frozen=True)
class HostNumber:
    """A number that the host knows: a leaf of the batch, or the value of a formula."""

    position: int


@dataclass(frozen=True)
class Computed:
    """`function` of its operands, not yet evaluated. An operand may itself be `Computed`."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]


def outputs_in(wanted: Any) -> list[Output]:
    if type(wanted) is Computed:
        return [output for operand in wanted.operands for output in outputs_in(operand)]
    return [wanted] if type(wanted) is Output else []


def cropped(tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    """A contiguous copy without the padding. It is no view, even where there is none."""
    return in_huge_pages(tensor.new_empty(shape)).copy_(tensor[tuple(map(slice, shape))])


class Resolver:
    """Evaluates these descriptions for one run of a program. What is asked for twice is one object."""

    def __init__(self, outputs: Mapping[str, torch.Tensor], numbers: Sequence[Any]) -> None:
        self._outputs, self._numbers = outputs, numbers
        self._computed: dict[int, Any] = {}

    def __call__(self, wanted: Any) -> Any:
        kind = type(wanted)
        if kind is Output:
            return self._outputs[wanted.name]
        if kind is HostNumber:
            return self._numbers[wanted.position]
        if kind is not Computed:
            return wanted
        if id(wanted) not in self._computed:
            self._computed[id(wanted)] = wanted.function(*map(self, wanted.operands))
        return self._computed[id(wanted)]
