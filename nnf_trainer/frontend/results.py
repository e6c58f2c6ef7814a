"""How Python gets the values that it sees after a step, from the program's outputs and the host's numbers."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..support import trees
from ..support.memory import ALWAYS_MAPPED, in_huge_pages
from ..support.python_source import PythonSource, as_tuple

Evaluate = Callable[..., Any]


@dataclass(frozen=True)
class Output:
    """One of the model's outputs."""

    name: str


@dataclass(frozen=True)
class HostNumber:
    """A number that the host knows: a leaf of the batch, or the value of a formula."""

    position: int


@dataclass(frozen=True)
class InputTensor:
    """The user's own tensor behind an input: a leaf of the batch by position, or a captured one by name."""

    key: int | str


@dataclass(frozen=True)
class BatchContainer:
    """One of the caller's own lists, dicts and the like, in which the batch came."""

    position: int


@dataclass(frozen=True)
class Computed:
    """`function` of its operands, not yet evaluated. An operand may itself be `Computed`."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    # The calls that fill the result, once it exists. So objects can be made that refer to each other.
    fillings: list["Computed"] = field(default_factory=list, compare=False, repr=False)


def outputs_in(wanted: Any) -> list[Output]:
    if type(wanted) is Computed:
        return [output for operand in wanted.operands for output in outputs_in(operand)]
    return [wanted] if type(wanted) is Output else []


def cropped(tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    """A contiguous tensor without the padding. It is no view, even where there is none.

    A vector may stand for any shape, whose elements it begins with. A large one is not copied: the pages past
    those elements were never touched, and so cost nothing to keep.
    """
    if tensor.dim() > 1:
        real = tensor[tuple(map(slice, shape))]
    else:
        real = tensor[: math.prod(shape)].view(shape)
        if tensor.is_cpu and tensor.nbytes >= ALWAYS_MAPPED and len(shape) > 1:
            return tensor.new_empty(0).set_(tensor.untyped_storage()[: real.nbytes], 0, shape, real.stride())
    return in_huge_pages(tensor.new_empty(shape)).copy_(real)


def all_of(wanted: Iterable[Any]) -> Computed:
    """The description of a tuple."""
    return Computed(as_tuple, tuple(wanted))


def as_tree(structure: trees.Structure, leaves: Sequence[Any]) -> Any:
    """The description of a tree that has these descriptions as its leaves."""
    if structure is None:
        return leaves[0]
    if structure.kind is tuple and not any(structure.children):  # as most are
        return all_of(leaves)
    return Computed(trees.unflatten, (structure, all_of(leaves)))


def evaluator(
    wanted: Any, outputs: Mapping[str, Any] | None = None, effects: Sequence[Computed] = ()
) -> Evaluate:
    """A function of a run's outputs and numbers that gives the value of a description.

    `outputs` has each output's subscript. What is asked for twice is one object. The function then calls the
    `effects`, whose operands it has all evaluated first. Its third argument gives the batch's containers,
    and its fourth the tensor for the key of an input.
    """
    source = PythonSource("outputs=()", "numbers=()", "containers=None", "inputs=None")
    variables: dict[int, str] = {}
    fillings = deque[Computed]()

    def call(computed: Computed) -> str:
        return source.call(computed.function, [*map(operand, computed.operands)])

    def operand(part: Any) -> str:
        if type(part) is Output:
            return f"outputs[{source.name((outputs or {})[part.name])}]"
        if type(part) is HostNumber:
            return f"numbers[{part.position}]"
        if type(part) is InputTensor:
            return f"inputs({source.name(part.key)})"
        if type(part) is BatchContainer:
            return f"containers()[{part.position}]"
        if type(part) is not Computed:
            return source.name(part)
        if id(part) not in variables:
            variables[id(part)] = source.variable(call(part))
            fillings.extend(part.fillings)
        return variables[id(part)]

    result = operand(wanted)
    statements = [*map(call, effects)]
    while fillings:
        source.add(call(fillings.popleft()))
    for statement in statements:
        source.add(statement)
    return source.returning(result)
