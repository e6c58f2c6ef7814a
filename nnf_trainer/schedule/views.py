"""Views as index arithmetic. A position is an element's row-major offset in its node's shape."""

from collections.abc import Callable, Container
from typing import NamedTuple

from ..graph.ir import Node
from ..graph.op_table import VIEWS
from .index import Index, Var, contiguous_strides, ravel, strided

Striding = tuple[list[int], int]  # a stride for each axis of a view, and the offset of its first element


def _permute(view: Node, strides: list[int], order: tuple[int, ...]) -> Striding:
    return [strides[axis] for axis in order], 0


def _broadcast(view: Node, strides: list[int]) -> Striding:
    return [stride if size > 1 else 0 for size, stride in zip(view.inputs[0].shape, strides)], 0


def _slice(view: Node, strides: list[int], axis: int, start: int, step: int) -> Striding:
    return [*strides[:axis], strides[axis] * step, *strides[axis + 1 :]], strides[axis] * start


def _window(view: Node, strides: list[int], axis: int, stride: int, dilation: int) -> Striding:
    return [*strides[:axis], strides[axis] * stride, strides[axis] * dilation, *strides[axis + 1 :]], 0


# Each takes the view, the strides of its input, and its attributes as keywords. A reshape moves nothing.
RULES: dict[str, Callable[..., Striding]] = {
    "permute": _permute,
    "broadcast": _broadcast,
    "slice": _slice,
    "window": _window,
}


def source_position(view: Node, position: Index) -> Index:
    """Where in its input a view finds the element at `position`."""
    if view.op == "reshape":
        return position
    strides, offset = RULES[view.op](view, contiguous_strides(view.inputs[0].shape), **view.attrs)
    return strided(position, view.shape, tuple(strides)) + offset


def resolve(node: Node, position: Index, stored: Container[Node] = ()) -> tuple[Node, Index]:
    """Follows views down to a node that is stored, or is no view."""
    while node.op in VIEWS and node not in stored:
        node, position = node.inputs[0], source_position(node, position)
    return node, position


def axes_of(node: Node) -> list[Var]:
    return [Var(f"d{axis}", size) for axis, size in enumerate(node.shape)]


class MatmulSpace(NamedTuple):
    outer: tuple[Var, Var, Var]  # batch, row, column
    depth: Var
    positions: tuple[Index, Index]  # in the two inputs


def matmul_space(node: Node) -> MatmulSpace:
    rows, columns = node.shape[-2:]
    batch, row, column = Var("b", node.size // (rows * columns)), Var("m", rows), Var("n", columns)
    depth = Var("k", node.inputs[0].shape[-1])
    return MatmulSpace(
        (batch, row, column), depth, (ravel([batch, row, depth]), ravel([batch, depth, column]))
    )


def matmul_operands(node: Node, stored: Container[Node]) -> list[tuple[Node, Index]]:
    """For each input of a matmul, the node behind its views and the position in that."""
    return [resolve(x, position, stored) for x, position in zip(node.inputs, matmul_space(node).positions)]
