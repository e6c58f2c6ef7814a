"""Runs an imported graph as ordinary torch ops, for autograd to differentiate and the exporter to trace."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from . import interpreter, ops
from .convolution import Geometry
from .ir import Node
from .scan import Scan


def require(holds: Tensor, error: type[Exception], message: str) -> None:
    """Raises unless the scalar `holds` is true. The tracer sees this call, and makes it a check."""
    if has_torch_function((holds,)):
        handle_torch_function(require, (holds,), holds, error, message)
    elif not holds:
        raise error(message)


class _WithGradientOf(torch.autograd.Function):
    """`value`, whose gradient goes to `surrogate`. Standard ONNX ops need no other custom gradient."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _strided(x: Tensor, axis: int, start: int, count: int, step: int) -> Tensor:
    if step < 0:
        return _strided(x, axis, start + (count - 1) * step, count, -step).flip(axis)
    return x[(*[slice(None)] * axis, slice(start, start + (count - 1) * step + 1, step))]


def _slice(node: Node, x: Tensor, axis: int, start: int, step: int) -> Tensor:
    return _strided(x, axis, start, node.shape[axis], step)


def _window(node: Node, x: Tensor, axis: int, stride: int, dilation: int) -> Tensor:
    count, taps = node.shape[axis : axis + 2]
    return torch.stack([_strided(x, axis, tap * dilation, count, stride) for tap in range(taps)], axis + 1)


def _gather(node: Node, x: Tensor, index: Tensor, axis: int) -> Tensor:
    if ops.index_column(node) is None:
        return x.gather(axis, interpreter.clamped(index, x, axis))
    column = index[tuple(slice(None) if other == axis else 0 for other in range(node.rank))]
    return x.index_select(axis, interpreter.clamped(column, x, axis))


def _normalize(node: Node, x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    last = tuple(range(x.dim() - len(axes), x.dim()))
    return F.layer_norm(x.movedim(axes, last), [x.shape[axis] for axis in axes], eps=eps).movedim(last, axes)


def _attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    causal: bool,
    **others: Any,
) -> Tensor:
    """A user's ONNX model has no attention with dropout."""
    if causal and bias is not None:
        visible = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
        bias, causal = torch.where(visible, bias, -math.inf), False
    return F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale)


def _conv(node: Node, x: Tensor, w: Tensor, geometry: Geometry) -> Tensor:
    # torch pads both ends of an axis alike, so what one end has more is padded first.
    even = [min(pair) for pair in geometry.padding]
    uneven = [amount - min(pair) for pair in reversed(geometry.padding) for amount in pair]
    x = F.pad(x.movedim(-1, 1), uneven) if any(uneven) else x.movedim(-1, 1)
    y = torch.convolution(x, w, None, geometry.stride, even, geometry.dilation, False, [0], geometry.groups)
    return y.movedim(1, -1)


def _conv_transpose(node: Node, x: Tensor, w: Tensor, geometry: Geometry) -> Tensor:
    # The whole result is computed, and then cut or extended to the size that is wanted.
    none = [0] * len(geometry.stride)
    y = torch.convolution(
        x.movedim(-1, 1), w, None, geometry.stride, none, geometry.dilation, True, none, geometry.groups
    )
    axes = zip(geometry.padding, y.shape[2:], node.shape[1:-1])
    cuts = [(-before, before + wanted - size) for (before, _), size, wanted in axes]
    return F.pad(y, [amount for pair in reversed(cuts) for amount in pair]).movedim(1, -1)


# Each takes the node, its operands, and its attributes as keywords. The interpreter runs all other ops.
RULES: dict[str, Callable[..., Tensor]] = {
    "slice": _slice,
    "window": _window,
    "gather": _gather,
    "matmul": lambda node, a, b: a @ b,
    "stop_gradient": lambda node, x: x.detach(),
    "autocast": lambda node, x: x.to(node.dtype),
    "relu": lambda node, x: x.relu(),
    "gelu": lambda node, x: F.gelu(x),
    "biased": lambda node, product, bias, alpha, beta: product * alpha + bias * beta,
    "softmax": lambda node, x, axis: x.softmax(axis),
    "log_softmax": lambda node, x, axis: x.log_softmax(axis),
    "first_max": lambda node, x, axis: x.max(axis, keepdim=True).values,
    "normalize": _normalize,
    "attention": _attention,
    "conv": _conv,
    "conv_input_grad": _conv_transpose,
}


def _value(node: Node, operands: list[Any], device: torch.device) -> Any:
    if node.op == "full":
        return torch.full((), node.attrs["value"], dtype=node.dtype, device=device).expand(node.shape)
    if node.op == "scan":
        # An imported scan is a recurrent layer. Its outputs serve only our own autodiff.
        carries_only = dataclasses.replace(Scan.of(node), outputs=())
        return interpreter.run_scan(carries_only, operands, run, device)
    if node.op == "custom_gradient":
        return [_WithGradientOf.apply(*operands)]
    if node.op in RULES:
        result = RULES[node.op](node, *operands, **node.attrs)
        return result.to(node.dtype)  # which autocast may have changed
    return interpreter.value_of(node, operands, device)


def run(roots: Sequence[Node], given: Mapping[Node, Tensor], device: torch.device) -> list[Tensor]:
    return interpreter.walk(roots, given, lambda node, operands: _value(node, operands, device))
