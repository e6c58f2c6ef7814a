"""What the CPU back end leaves to PyTorch's libraries: only what is so large that they are faster."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...graph import ops
from ...graph.ir import VIEWS, Node, Slot

_LARGE_PRODUCT = 2048  # on every side: on a thinner one, the fused epilogue saves more than a library gains
_LARGE_ATTENTION = 256 * 256  # scores of one head: flash attention never stores them


def library_call(node: Node, products: bool) -> Node | None:
    """`products` says whether the library's matmuls can be faster than ours on this processor."""
    sides = (*node.shape, node.inputs[0].shape[-1]) if node.op == "matmul" else ()
    large = products and len(sides) == 3 and min(sides) >= _LARGE_PRODUCT
    # Windows, which a library needs spelled out, can be many times the size of their source.
    if large and not any(map(_has_window, node.inputs)):
        types = [(node.shape, node.dtype)]
        return ops.call("aten.mm.default", node.inputs, types, (Slot(0), Slot(1)), fallible=False)[0]
    return _attention(node) if node.op in ("attention", "attention_grad") else None


def _has_window(x: Node) -> bool:
    while x.op in VIEWS - {"window"}:
        x = x.inputs[0]
    return x.op == "window"


def _attention(node: Node) -> Node | None:
    operands = node.inputs[node.op == "attention_grad" :]
    q, k, v, *bias = operands
    fits = q.rank == 4 and q.shape[:2] == k.shape[:2] and k.shape == v.shape and node.attrs.get("of") != 3
    if not fits or q.shape[2] * k.shape[2] < _LARGE_ATTENTION or any(x.dtype != q.dtype for x in bias):
        return None
    operands = (q, k, v, *(ops.reshape(x, (1,) * (4 - x.rank) + x.shape) for x in bias))

    def call(function: Callable[..., object], inputs: Sequence[Node], results: Sequence[Node]) -> list[Node]:
        args = (node.attrs["scale"], node.attrs["causal"], *map(Slot, range(len(inputs))))
        return ops.call(function, inputs, [(x.shape, x.dtype) for x in results], args, fallible=False)

    saved = call(flash_attention, operands, [q, ops.widened(ops.select(q, 3, 0))])
    if node.op == "attention":
        return saved[0]
    return call(flash_attention_grad, [node.inputs[0], *saved, *operands], [q, k, v])[node.attrs["of"]]


def _rows(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def flash_attention(
    scale: float, causal: bool, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None
) -> object:
    """The result, and each row's log-sum-exp."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(*_rows(q, k, v), 0.0, causal, attn_mask=bias, scale=scale)


def flash_attention_grad(
    scale: float, causal: bool, g: Tensor, y: Tensor, sums: Tensor, *operands: Tensor
) -> object:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    bias = operands[3] if len(operands) > 3 else None
    return kernel(*_rows(g, *operands[:3], y), sums, 0.0, causal, attn_mask=bias, scale=scale)
