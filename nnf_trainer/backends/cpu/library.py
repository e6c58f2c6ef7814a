"""What the CPU back end leaves to PyTorch's libraries: only what is so large that they are faster."""

from ...graph import ops
from ...graph.ir import HALVES, Node, Slot

_LARGE_PRODUCT = 1 << 31  # multiply-adds


def library_call(node: Node) -> Node | None:
    if node.op == "matmul" and node.rank == 2 and node.size * node.inputs[0].shape[-1] >= _LARGE_PRODUCT:
        types = [(node.shape, node.dtype)]
        return ops.call("aten.mm.default", node.inputs, types, (Slot(0), Slot(1)), fallible=False)[0]
    return None


def in_single_precision(node: Node) -> Node | None:
    """A rewrite rule: matmuls and scatters add up in float32, and round once."""
    if node.op not in ("matmul", "scatter_add") or node.dtype not in HALVES:
        return None
    inputs = [ops.widened(x) for x in node.inputs]
    return ops.cast(ops.make(node.op, inputs, node.shape, inputs[0].dtype, **node.attrs), node.dtype)
