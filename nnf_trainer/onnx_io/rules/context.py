"""What a rule may ask of the importer, and helpers that rules share."""

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from ...errors import UnsupportedError
from ...graph import ops, randomness
from ...graph.ir import Check, Node, Shape, SymbolicDim, toposort
from .. import shape_arithmetic
from ..element_types import onnx_dtype, torch_dtype

__all__ = ["Context", "ints", "known", "onnx_dtype", "sizes_in", "torch_dtype"]

Ints = Node | Sequence[int]  # many attributes became inputs in later opsets


@dataclass(frozen=True)
class Context:
    """The state of one import. Copies made for a node or a subgraph share its checks and streams."""

    opset: int
    values: ChainMap[str, Node]  # by name, from the innermost graph outwards
    convert: Callable[["Context", onnx.GraphProto], list[Node]]  # imports a graph, and gives its outputs
    seed: Node  # int32[2], from which the standard random ops draw
    is_ours: bool  # our exporter wrote the model, so it has notes, and checks and wraps its indices itself
    outputs: int = 1  # how many the current ONNX node has
    checks: list[Check] = field(default_factory=list)
    streams: Iterator[int] = field(default_factory=itertools.count)

    def check(self, holds: Node, error: type[Exception], message: str) -> None:
        """Makes the program raise `error(message)` unless every element of `holds` is true."""
        self.checks.append(Check(ops.every(holds), error, message))

    def uniform(self, shape: Shape) -> Node:
        """Float32 draws from [0, 1), independent of all earlier ones."""
        return randomness.uniform(self.seed, next(self.streams), shape)

    def subgraph(self, graph: onnx.GraphProto, arguments: Sequence[Node]) -> list[Node]:
        """The outputs of `graph`, which may use the names around it."""
        bound = {info.name: x for info, x in zip(graph.input, arguments, strict=True)}
        return self.convert(replace(self, values=self.values.new_child(bound)), graph)


def is_static(x: Node) -> bool:
    """Whether only constants and shapes decide `x`."""
    return all(node.op not in ("input", "param") for node in toposort([x]))


def known(x: Node) -> list[Any]:
    """The elements of a node that only constants and shapes decide. Some may be symbolic sizes."""
    if not is_static(x):
        raise UnsupportedError("an argument that must be known when compiling depends on a tensor's values")
    return shape_arithmetic.elements(x)


def sizes_in(x: Ints) -> list[Any]:
    """Integers of which only arithmetic is asked, so that they may be symbolic sizes."""
    numbers = known(x) if isinstance(x, Node) else x
    return [number if isinstance(number, SymbolicDim) else int(number) for number in numbers]


def ints(x: Ints) -> list[int]:
    return [int(number) for number in sizes_in(x)]


def upper_bound(size: Any) -> int:
    """A plain size itself, or the most that a symbolic one may be."""
    return size if isinstance(size, int) else size.largest


def ceiling_quotient(a: int, b: int) -> int:
    return -(-a // b)


def normalized_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def rounded_once(rule: Callable[..., Node]) -> Callable[..., Node]:
    """Makes a rule compute on half precision in float32, as PyTorch does."""

    @functools.wraps(rule)
    def widened(ctx: Context, x: Node, *inputs: Node | None, **attributes: Any) -> Node:
        wide = [None if y is None else ops.widened(y) for y in inputs]
        return ops.cast(rule(ctx, ops.widened(x), *wide, **attributes), x.dtype)

    return widened
