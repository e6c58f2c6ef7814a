"""Activation functions. The branch that a `where` drops is kept finite, or its gradient would be NaN."""

import math
from collections.abc import Callable

from ...graph import composites, ops
from ...graph.ir import Node, apply, reshape
from .context import Context, normalized_axis, rounded_once

_SOFTPLUS_IS_LINEAR = 20  # above this, as in torch


def _clamp_to_unit(x: Node) -> Node:
    """Passes no gradient at either end."""
    return ops.where(x <= 0, 0, ops.where(x >= 1, 1, x))


def Relu(ctx: Context, x: Node) -> Node:
    return composites.relu(x)


@rounded_once
def LeakyRelu(ctx: Context, x: Node, *, alpha: float = 0.01) -> Node:
    return ops.where(x > 0, x, x * alpha)


def PRelu(ctx: Context, x: Node, slope: Node) -> Node:
    return ops.where(x > 0, x, ops.where(x > 0, 0, x) * slope)


def ThresholdedRelu(ctx: Context, x: Node, *, alpha: float = 1.0) -> Node:
    return ops.where(x <= alpha, 0, x)


@rounded_once
def Elu(ctx: Context, x: Node, *, alpha: float = 1.0) -> Node:
    return ops.where(x > 0, x, apply("expm1", ops.where(x > 0, 0, x)) * alpha)


@rounded_once
def Selu(
    ctx: Context, x: Node, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Node:
    return Elu(ctx, x, alpha=alpha) * gamma


@rounded_once
def Celu(ctx: Context, x: Node, *, alpha: float = 1.0) -> Node:
    return ops.where(x > 0, x, apply("expm1", ops.where(x > 0, 0, x) / alpha) * alpha)


@rounded_once
def Softplus(ctx: Context, x: Node) -> Node:
    is_linear = x > _SOFTPLUS_IS_LINEAR
    return ops.where(is_linear, x, apply("log1p", apply("exp", ops.where(is_linear, 0, x))))


@rounded_once
def Softsign(ctx: Context, x: Node) -> Node:
    return x / (apply("abs", x) + 1)


@rounded_once
def Mish(ctx: Context, x: Node) -> Node:
    return x * apply("tanh", Softplus(ctx, x))


@rounded_once
def Swish(ctx: Context, x: Node, *, alpha: float = 1.0) -> Node:
    return x * apply("sigmoid", x * alpha)


@rounded_once
def HardSigmoid(ctx: Context, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return _clamp_to_unit(x * alpha + beta)


@rounded_once
def HardSwish(ctx: Context, x: Node) -> Node:
    return x * _clamp_to_unit((x + 3) / 6)


@rounded_once
def Gelu(ctx: Context, x: Node, *, approximate: str = "none") -> Node:
    if approximate == "none":
        return composites.gelu(x)
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (apply("tanh", inner) + 1)


@rounded_once
def SwiGLU(ctx: Context, gate: Node, x: Node, *, alpha: float = 1.0) -> Node:
    return Swish(ctx, gate, alpha=alpha) * x


@rounded_once
def GeGLU(ctx: Context, gate: Node, x: Node, *, approximate: str = "none") -> Node:
    return Gelu(ctx, gate, approximate=approximate) * x


def Shrink(ctx: Context, x: Node, *, bias: float = 0.0, lambd: float = 0.5) -> Node:
    return ops.where(x < -lambd, x + bias, ops.where(x <= lambd, 0, x - bias))


def _along_axis(ctx: Context, function: Callable[[Node, int], Node], x: Node, axis: int | None) -> Node:
    """Before opset 13 these ops worked over all the axes from `axis` on."""
    if ctx.opset >= 13:
        return function(x, normalized_axis(-1 if axis is None else axis, x.rank))
    axis = normalized_axis(1 if axis is None else axis, x.rank)
    merged = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return reshape(function(merged, axis), x.shape)


def Softmax(ctx: Context, x: Node, *, axis: int | None = None) -> Node:
    return _along_axis(ctx, composites.softmax, x, axis)


def LogSoftmax(ctx: Context, x: Node, *, axis: int | None = None) -> Node:
    return _along_axis(ctx, composites.log_softmax, x, axis)


def Hardmax(ctx: Context, x: Node, *, axis: int | None = None) -> Node:
    def one_hot(x: Node, axis: int) -> Node:
        first = composites.arg_extreme("max", x, axis)
        return ops.cast(apply("eq", ops.positions(x.shape, axis, first.dtype), first), x.dtype)

    return _along_axis(ctx, one_hot, x, axis)
