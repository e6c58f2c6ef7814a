"""Leaves a matmul's operands in bfloat16, for processors that multiply those twice as fast as float32.

Earlier stages write such a product in float32, on widened operands. The product of two bfloat16 numbers is
exact in float32, and the sums stay in float32, so only the order of the additions changes.
"""

import torch

from ...graph import ops
from ...graph.ir import Node, behind_views, make

# Multiply-adds. The instruction takes subnormal numbers for zero. Eager PyTorch uses it above this size too.
_LARGEST_WIDENED = 16**3


def on_bfloat16_operands(node: Node) -> Node | None:
    """A rewrite. It comes last, as the matmul that it makes has another dtype than its inputs."""
    if node.op != "matmul" or node.size * node.inputs[0].shape[-1] <= _LARGEST_WIDENED:
        return None
    a, b = map(_before_widening, node.inputs)
    return make("matmul", (a, b), node.shape, node.dtype, **node.attrs) if a and b else None


def _before_widening(x: Node) -> Node | None:
    """The same values in bfloat16, if `x` only moves and pads with zeros what was widened from that."""
    source = behind_views(x)
    if source.dtype != torch.float32:
        return None
    if source.op == "cast" and source.inputs[0].dtype == torch.bfloat16:
        return ops.under_views(x, source.inputs[0])
    if _is_zero(source):
        return ops.under_views(x, ops.full(source.shape, 0, torch.bfloat16))
    if source.op != "concat" or sum(not _is_zero(behind_views(y)) for y in source.inputs) > 1:
        return None
    pieces = [piece for y in source.inputs if (piece := _before_widening(y))]
    if len(pieces) < len(source.inputs):
        return None
    return ops.under_views(x, make("concat", pieces, source.shape, torch.bfloat16, **source.attrs))


def _is_zero(x: Node) -> bool:
    return x.op == "full" and x.attrs["value"] == 0
