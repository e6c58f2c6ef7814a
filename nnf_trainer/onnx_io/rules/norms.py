"""Normalization layers. Each computes on half precision in float32, and rounds once."""

from collections.abc import Sequence

from ...graph import composites, ops
from ...graph.ir import Node, apply, reshape
from .context import Context, normalized_axis, rounded_once
from .reductions import root_of_sum


def per_channel(values: Node, x: Node) -> Node:
    """A vector, laid along axis 1 of `x` and in its dtype."""
    return reshape(ops.cast(values, x.dtype), (values.size, *(1,) * (x.rank - 2)))


def _scale_channels(x: Node, scale: Node, bias: Node) -> Node:
    return x * per_channel(scale, x) + per_channel(bias, x)


def BatchNormalization(
    ctx: Context,
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Node]:
    wide = ops.widened(x)
    if not training_mode:
        factor = per_channel(scale, wide) / apply("sqrt", per_channel(variance, wide) + epsilon)
        return [ops.cast((wide - per_channel(mean, wide)) * factor + per_channel(bias, wide), x.dtype)]
    axes = [0, *range(2, x.rank)]
    y = _scale_channels(composites.normalize(wide, axes, epsilon), scale, bias)

    def blended(old: Node, new: Node) -> Node:
        mixed = ops.cast(old, new.dtype) * momentum + reshape(new, old.shape) * (1 - momentum)
        return ops.stop_gradient(ops.cast(mixed, old.dtype))

    batch_mean, batch_variance = composites.moments(wide, axes)
    return [ops.cast(y, x.dtype), blended(mean, batch_mean), blended(variance, batch_variance)]


@rounded_once
def InstanceNormalization(ctx: Context, x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    return _scale_channels(composites.normalize(x, range(2, x.rank), epsilon), scale, bias)


@rounded_once
def GroupNormalization(
    ctx: Context,
    x: Node,
    scale: Node,
    bias: Node,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:
    groups = reshape(x, ops.resized(x.shape, 1, num_groups, x.shape[1] // num_groups))
    groups = composites.normalize(groups, range(2, groups.rank), epsilon)
    if ctx.opset < 21:  # when the scale and bias were per group
        return reshape(_scale_channels(groups, scale, bias), x.shape)
    return _scale_channels(reshape(groups, x.shape), scale, bias)


def LayerNormalization(
    ctx: Context,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    wide, axes = ops.widened(x), range(normalized_axis(axis, x.rank), x.rank)
    y = composites.normalize(wide, axes, epsilon) * ops.widened(scale)
    y = y if bias is None else y + ops.widened(bias)
    return [
        ops.cast(y, x.dtype),
        composites.moments(wide, axes)[0],
        composites.inverse_deviation(wide, axes, epsilon),
    ]


def RMSNormalization(
    ctx: Context, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    wide, axes = ops.widened(x), range(normalized_axis(axis, x.rank), x.rank)
    normalized = wide * (1 / apply("sqrt", ops.mean(wide * wide, axes) + epsilon))
    return ops.cast(normalized * ops.cast(scale, wide.dtype), scale.dtype)


@rounded_once
def MeanVarianceNormalization(
    ctx: Context, x: Node, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Node:
    mean, variance = composites.moments(x, axes or range(x.rank))
    return (x - mean) / (apply("sqrt", variance) + epsilon)


@rounded_once
def LpNormalization(ctx: Context, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    norm = root_of_sum(x * x, [axis], 2) if p == 2 else ops.reduce("sum", apply("abs", x), [axis])
    return x / ops.where(apply("eq", norm, 0), 1, norm)


@rounded_once
def LRN(
    ctx: Context, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    squares = ops.pad(x * x, 1, (size - 1) // 2, size // 2)
    over_nearby_channels = ops.mean(ops.window(squares, 1, size), [2], keepdims=False)
    return x / apply("pow", over_nearby_channels * alpha + bias, beta)
