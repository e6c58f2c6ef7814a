"""What the CPU back end leaves to PyTorch's libraries: only what is so large that they are faster."""

import math

import torch

from ...graph import ops
from ...graph.ir import Node, Slot
from ...graph.op_table import CONVOLUTIONS, VIEWS
from .. import aten_calls

_LARGE_PRODUCT = 2048  # on every side: on a thinner one, the fused epilogue saves more than a library gains
_LARGE_IN_BFLOAT16 = 1 << 23  # multiply-adds, beside which a return to Python is little
_THINNEST_IN_BFLOAT16 = 16
_FEWEST_PIXELS_IN_BFLOAT16 = 2048  # with fewer, oneDNN spends its time on laying out the filters


def library_call(node: Node, products: bool, bfloat16: bool) -> Node | None:
    """`products` says whether the library's matmuls can be faster than ours on this processor.

    `bfloat16` says whether it has matrix units for that type (AMX), which only oneDNN uses.
    """
    if node.op == "biased":
        return aten_calls.for_biased(node, lambda product: library_call(product, products, bfloat16))
    if bfloat16 and node.dtype == torch.bfloat16 and (call := _in_bfloat16(node)):
        return call
    return _matmul(node) if node.op == "matmul" and products else None


def _in_bfloat16(node: Node) -> Node | None:
    if node.op in CONVOLUTIONS:
        geometry = node.attrs["geometry"]
        outputs, depth = geometry.weight[0] // geometry.groups, math.prod(geometry.weight[1:])
        is_large = _pays_in_bfloat16(math.prod(geometry.result) * depth, outputs, depth)
        has_many_pixels = math.prod(geometry.result[:-1]) >= _FEWEST_PIXELS_IN_BFLOAT16
        return aten_calls.for_convolution(node) if is_large and has_many_pixels else None
    if node.op != "matmul" or any(map(_has_window, node.inputs)):
        return None
    depth = node.inputs[0].shape[-1]
    return (
        aten_calls.for_matmul(node) if _pays_in_bfloat16(node.size * depth, *node.shape[-2:], depth) else None
    )


def _pays_in_bfloat16(multiply_adds: int, *sides: int) -> bool:
    return multiply_adds >= _LARGE_IN_BFLOAT16 and min(sides) >= _THINNEST_IN_BFLOAT16


def _matmul(node: Node) -> Node | None:
    large = node.rank == 2 and min(*node.shape, node.inputs[0].shape[-1]) >= _LARGE_PRODUCT
    # Windows, which a library needs spelled out, can be many times the size of their source.
    if not large or any(map(_has_window, node.inputs)):
        return None
    types = [(node.shape, node.dtype)]
    return ops.call("aten.mm.default", node.inputs, types, (Slot(0), Slot(1)), fallible=False)[0]


def _has_window(x: Node) -> bool:
    while x.op in VIEWS and x.op != "window":
        x = x.inputs[0]
    return x.op == "window"
