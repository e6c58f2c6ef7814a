"""Rewrites that suit a graph of primitives to the CPU's matmul, vectors and caches."""

from ...graph import ops
from ...graph.ir import HALVES, Node, make

_SMALLEST_BORDERED = 1 << 15  # elements: to fill fewer costs less than another kernel
_SHORT_RUN = 64  # elements
_FEWEST_REPEATS = 16


def for_vector_loops(node: Node) -> Node | None:
    return _fill_only_borders(node) or _spell_out_short_runs(node) or _outer_product_as_map(node)


def _outer_product_as_map(node: Node) -> Node | None:
    """It is then computed where it is read. A layer with one output has such a gradient."""
    if node.op != "matmul" or node.inputs[0].shape[-1] != 1:
        return None
    return node.inputs[0] * node.inputs[1]


def in_single_precision(node: Node) -> Node | None:
    """Matmuls and scatters add up in float32, and round once."""
    if node.op not in ("matmul", "scatter_add") or node.dtype not in HALVES:
        return None
    inputs = [ops.widened(x) for x in node.inputs]
    return ops.cast(make(node.op, inputs, node.shape, inputs[0].dtype, **node.attrs), node.dtype)


def _fill_only_borders(node: Node) -> Node | None:
    """Padding as pieces like any other, where the scheduler would fill the whole under the other pieces."""
    if node.op != "concat" or node.size < _SMALLEST_BORDERED:
        return None

    def as_piece(x: Node) -> Node:
        one_element = make("full", (), (1,) * x.rank, x.dtype, **x.attrs)
        return make("broadcast", (one_element,), x.shape, x.dtype)

    return node.with_inputs([as_piece(x) if x.op == "full" else x for x in node.inputs])


def _spell_out_short_runs(node: Node) -> Node | None:
    """A broadcast along a short last axis is stored that far, if it is then repeated along another.

    A group norm's statistics are so stored for each channel, and vectors can run across the groups.
    """
    if node.op != "broadcast" or not node.dtype.is_floating_point:  # an index is better left a scalar
        return None
    (x,) = node.inputs
    if x.rank < 3 or x.shape[-1] > 1 or x.shape[-2] == 1 or node.shape[-1] > _SHORT_RUN:
        return None
    rows = ops.broadcast(x, (*x.shape[:-1], node.shape[-1]))
    if rows is x or node.size < _FEWEST_REPEATS * rows.size:
        return None
    return node.with_inputs([make("reshape", (rows,), rows.shape, x.dtype, copy="early")])
