"""Rewrite rules that suit a graph of primitives to the CPU's matmul."""

from ...graph import ops
from ...graph.ir import HALVES, Body, Node, make, substitute, toposort, users_of

_PANEL = 64  # columns: a multiple of the width of most tiles
_WIDEST_IN_PLACE = 256


def in_single_precision(node: Node) -> Node | None:
    """Matmuls and scatters add up in float32, and round once."""
    if node.op not in ("matmul", "scatter_add") or node.dtype not in HALVES:
        return None
    inputs = [ops.widened(x) for x in node.inputs]
    return ops.cast(make(node.op, inputs, node.shape, inputs[0].dtype, **node.attrs), node.dtype)


def pack_loop_weights(node: Node) -> Node | None:
    """A wide weight that a loop multiplies by is laid out in panels, once, before the loop."""
    if node.op != "scan":
        return None
    body: Body = node.attrs["body"]
    users = users_of(toposort(body.results))
    params, inputs, views = list(body.params), list(node.inputs), {}
    for i in range(node.attrs["carries"] + node.attrs["sequences"], len(params)):
        weight = params[i]
        multiplies = all(x.op == "matmul" and x.inputs[0] is not weight for x in users.get(weight, ()))
        if (
            multiplies
            and weight.rank == 2
            and weight.shape[1] > _WIDEST_IN_PLACE
            and weight.shape[1] % _PANEL == 0
        ):
            inputs[i] = ops.move_axis(
                ops.reshape(inputs[i], (weight.shape[0], weight.shape[1] // _PANEL, _PANEL)), 1, 0
            )
            params[i] = ops.param(i, inputs[i].shape, weight.dtype)
            views[weight] = ops.reshape(ops.move_axis(params[i], 0, 1), weight.shape)
    attrs = {**node.attrs, "body": Body(tuple(params), tuple(substitute(body.results, views)))}
    return make("scan", inputs, node.shape, node.dtype, **attrs)
