"""What the CPU back end leaves to PyTorch's libraries: only what is so large that they are faster."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...graph import composites, ops
from ...graph.ir import Node, Slot
from ...graph.op_table import ATTENTIONS, CONVOLUTIONS, VIEWS
from ...support.private.dispatch import CPU_ATTENTION, CPU_ATTENTION_BACKWARD
from .. import aten_calls

_LARGE_PRODUCT = 2048  # on every side: on a thinner one, the fused epilogue saves more than a library gains
_LARGE_ATTENTION = 256 * 256  # scores of one head: flash attention never stores them
_LARGE_IN_BFLOAT16 = 1 << 23  # multiply-adds, beside which a return to Python is little
_THINNEST_IN_BFLOAT16 = 16
_FEWEST_PIXELS_IN_BFLOAT16 = 2048  # with fewer, oneDNN spends its time on laying out the filters


def library_call(node: Node, products: bool, bfloat16: bool) -> Node | None:
    """`products` says whether the library's matmuls can be faster than ours on this processor.

    `bfloat16` says whether it has dot products of that type, which oneDNN uses and generated code does not.
    """
    if node.op == "biased":
        return aten_calls.for_biased(node, lambda product: library_call(product, products, bfloat16))
    if bfloat16 and node.dtype == torch.bfloat16 and (call := _in_bfloat16(node)):
        return call
    if node.op in ATTENTIONS:
        return _attention(node)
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


def _attention(node: Node) -> Node | None:
    q, k, v, *bias = composites.attention_operands(node)
    shapes_fit = q.rank == 4 and q.shape[:2] == k.shape[:2] and k.shape == v.shape
    if not node.attrs["fused"] or not shapes_fit or q.shape[2] * k.shape[2] < _LARGE_ATTENTION:
        return None
    # The kernels give no gradient for a bias, and take none of another dtype.
    if node.attrs.get("of") == composites.OF_SCORES or any(x.dtype != q.dtype for x in bias):
        return None
    operands = (q, k, v, *(ops.reshape(x, (1,) * (4 - x.rank) + x.shape) for x in bias))

    def call(
        function: Callable[..., object], inputs: Sequence[Node], typed_like: Sequence[Node]
    ) -> list[Node]:
        args = (node.attrs["scale"], node.attrs["causal"], *map(Slot, range(len(inputs))))
        return ops.call(function, inputs, [(x.shape, x.dtype) for x in typed_like], args, fallible=False)

    one_for_each_row = ops.widened(ops.select(q, 3, 0))  # has the type of the log-sum-exp
    saved = call(flash_attention, operands, [q, one_for_each_row])
    if node.op == "attention":
        return saved[0]
    return call(flash_attention_grad, [node.inputs[0], *saved, *operands], [q, k, v])[node.attrs["of"]]


def _rows(*tensors: Tensor) -> list[Tensor]:
    """With contiguous rows, which the kernels assume."""
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def flash_attention(
    scale: float, causal: bool, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None
) -> object:
    """The result, and each row's log-sum-exp."""
    return CPU_ATTENTION(*_rows(q, k, v), 0.0, causal, attn_mask=bias, scale=scale)


def flash_attention_grad(
    scale: float, causal: bool, g: Tensor, y: Tensor, sums: Tensor, *operands: Tensor
) -> object:
    bias = operands[3] if len(operands) > 3 else None
    return CPU_ATTENTION_BACKWARD(*_rows(g, *operands[:3], y), sums, 0.0, causal, attn_mask=bias, scale=scale)
