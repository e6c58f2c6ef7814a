"""Views as index arithmetic. A position is an element's row-major offset in its node's shape."""

from collections.abc import Container

from ..graph.ir import VIEWS, Node
from .index import Index, Var, contiguous_strides, ravel, strided


def source_position(view: Node, position: Index) -> Index:
    """Where in its input a view finds the element at `position`."""
    source = view.inputs[0]
    strides, offset = contiguous_strides(source.shape), 0
    match view.op:
        case "reshape":
            return position
        case "permute":
            strides = [strides[axis] for axis in view.attrs["order"]]
        case "broadcast":
            strides = [stride if size > 1 else 0 for size, stride in zip(source.shape, strides)]
        case "slice":
            offset = view.attrs["start"] * strides[view.attrs["axis"]]
            strides[view.attrs["axis"]] *= view.attrs["step"]
        case "window":
            axis = view.attrs["axis"]
            strides[axis : axis + 1] = [strides[axis] * view.attrs[key] for key in ("stride", "dilation")]
    return strided(position, view.shape, strides) + offset


def resolve(node: Node, position: Index, stored: Container[Node] = ()) -> tuple[Node, Index]:
    """Follows views down to a node that is stored, or is no view."""
    while node.op in VIEWS and node not in stored:
        node, position = node.inputs[0], source_position(node, position)
    return node, position


def axes_of(node: Node) -> list[Var]:
    return [Var(f"d{axis}", size) for axis, size in enumerate(node.shape)]


def matmul_space(node: Node) -> tuple[tuple[Var, Var, Var], Var, tuple[Index, Index]]:
    """A matmul's outer and inner variables, and the positions of its operands."""
    rows, columns = node.shape[-2:]
    batch, row, column = Var("b", node.size // (rows * columns)), Var("m", rows), Var("n", columns)
    depth = Var("k", node.inputs[0].shape[-1])
    return (batch, row, column), depth, (ravel([batch, row, depth]), ravel([batch, depth, column]))
