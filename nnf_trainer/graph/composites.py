"""Ops that stay whole through autodiff, which gives them stable gradients, and their expansions.

A back end may hand a composite to a library. Whatever it leaves is expanded into primitives.
"""

import math
from collections.abc import Callable, Sequence

import torch

from . import attention, convolution, ops
from .ir import HALVES, Node, Shape, apply, behind_views, make, rewrite
from .op_table import OPS


def _like(op: str, x: Node, **attrs: object) -> Node:
    """A composite with the type of `x`, computed in at least single precision."""
    wide = ops.widened(x)
    return ops.cast(make(op, (wide,), x.shape, wide.dtype, **attrs), x.dtype) if x.size else x


def autocast(x: Node, dtype: torch.dtype) -> Node:
    return make("autocast", (x,), x.shape, dtype)


def relu(x: Node) -> Node:
    return make("relu", (x,), x.shape, x.dtype)


def gelu(x: Node) -> Node:
    """The exact form, with erf."""
    return _like("gelu", x)


def softmax(x: Node, axis: int) -> Node:
    return make("softmax", (x,), x.shape, x.dtype, axis=axis % x.rank) if x.size else x


def log_softmax(x: Node, axis: int) -> Node:
    return make("log_softmax", (x,), x.shape, x.dtype, axis=axis % x.rank) if x.size else x


def biased(product: Node, bias: Node, alpha: float = 1, beta: float = 1) -> Node:
    """alpha * product + beta * bias. In half precision the matmul or convolution is not rounded before."""
    if product.dtype not in HALVES:
        return _expand_biased(product, bias, alpha, beta)
    inputs = (product, ops.broadcast(bias, product.shape))
    return make("biased", inputs, product.shape, product.dtype, alpha=float(alpha), beta=float(beta))


def scaled(x: Node, factor: float) -> Node:
    """The factor is not rounded to half precision."""
    return x if factor == 1 else ops.cast(ops.widened(x) * factor, x.dtype)


def _unrounded(product: Node) -> Node:
    """The float32 sums from which a half-precision matmul, or an expanded convolution, is rounded."""
    source = behind_views(product)
    if product.dtype in HALVES and source.op == "matmul":
        return ops.under_views(product, ops.matmul(*map(ops.widened, source.inputs)))
    if product.dtype in HALVES and source.op == "cast" and source.inputs[0].dtype == torch.float32:
        return ops.under_views(product, source.inputs[0])
    return ops.widened(product)


def _expand_biased(product: Node, bias: Node, alpha: float, beta: float) -> Node:
    return ops.cast(scaled(_unrounded(product), alpha) + scaled(ops.widened(bias), beta), product.dtype)


def normalize(x: Node, axes: Sequence[int], eps: float) -> Node:
    """(x - mean) / sqrt(variance + eps): the core of layer, batch, group and instance norm."""
    axes = tuple(sorted(axis % x.rank for axis in axes))
    if axes == (x.rank - 1,) and (parts := _parts_of_last_axis(x)):
        apart = ops.reshape(x, (*x.shape[:-1], *parts))
        normalized = _like("normalize", apart, axes=tuple(range(axes[0], apart.rank)), eps=eps)
        return ops.reshape(normalized, x.shape)
    return _like("normalize", x, axes=axes, eps=eps)


def _parts_of_last_axis(x: Node) -> Shape | None:
    """The axes that a reshape has merged into the last, as group norm merges channels and pixels.

    While they stay apart, they can lie in memory in any order.
    """
    if x.op != "reshape" or not x.size:
        return None
    before = x.inputs[0].shape
    for axis in reversed(range(min(len(before), x.rank) - 1)):
        outermost, left_over = divmod(x.shape[-1], math.prod(before[axis + 1 :]))
        if outermost > 1 and not left_over and before[axis] % outermost == 0:
            return (outermost, *before[axis + 1 :])
    return None


def moments(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """The mean and biased variance. Beside a `normalize` of the same axes they cost nothing."""
    estimate = ops.mean(x, axes)
    # The second pass also finds the first one's rounding error. So equal values have exactly their own mean,
    # where noise would be scaled up by the norm, and again by Adam.
    spread = x - estimate
    error = ops.mean(spread, axes)
    excess = apply("minimum", error * error, torch.finfo(x.dtype).max)  # an infinite variance stays so
    variance = ops.mean(spread * spread, axes) - excess
    return estimate + error, ops.where(variance < 0, 0, variance)


def inverse_deviation(x: Node, axes: Sequence[int], eps: float) -> Node:
    return 1 / apply("sqrt", moments(x, axes)[1] + eps)


def position_of_extreme(op: str, x: Node, axis: int, last: bool = False) -> Node:
    """Where the first "max" or "min" along `axis` is, as int32 with the axis kept. NaN beats any number."""
    hit = apply("eq", x, ops.reduce(op, x, [axis])) | apply("ne", x, x)
    candidates = ops.where(hit, ops.positions(x.shape, axis), -1 if last else x.shape[axis])
    return ops.reduce("max" if last else "min", candidates, [axis])


def arg_extreme(op: str, x: Node, axis: int, last: bool = False) -> Node:
    """As `position_of_extreme`, in torch's dtype for positions."""
    return ops.cast(position_of_extreme(op, x, axis, last), torch.int64)


def normal_cdf(x: Node) -> Node:
    return (apply("erf", x * math.sqrt(0.5)) + 1) * 0.5


def _expand_softmax(x: Node, axis: int) -> Node:
    powers = apply("exp", x - ops.reduce("max", x, [axis]))
    return powers * (1 / ops.reduce("sum", powers, [axis]))


def _expand_log_softmax(x: Node, axis: int) -> Node:
    shifted = x - ops.reduce("max", x, [axis])
    return shifted - apply("log", ops.reduce("sum", apply("exp", shifted), [axis]))


# Each takes the node's inputs, and its attributes as keywords.
EXPANSIONS: dict[str, Callable[..., Node]] = {
    "stop_gradient": lambda x: x,
    "autocast": lambda x: x,  # `expand` casts each result to its node's dtype
    "relu": lambda x: apply("maximum", x, 0),
    "gelu": lambda x: x * normal_cdf(x),
    "biased": _expand_biased,
    "softmax": _expand_softmax,
    "log_softmax": _expand_log_softmax,
    "normalize": lambda x, axes, eps: (x - moments(x, axes)[0]) * inverse_deviation(x, axes, eps),
    **attention.EXPANSIONS,
    **convolution.EXPANSIONS,
}


def expand(node: Node) -> Node | None:
    """A rewrite that leaves only primitives."""
    if node.op == "get" and node.inputs[0].op == "custom_gradient":
        return node.inputs[0].inputs[node.attrs["position"]]
    if node.op not in EXPANSIONS:
        return None
    # On half precision a composite computes in float32, and rounds only its result.
    operands = (
        node.inputs if OPS[node.op].pointwise or OPS[node.op].selects else map(ops.widened, node.inputs)
    )
    expansion = ops.cast(EXPANSIONS[node.op](*operands, **node.attrs), node.dtype)  # may use other composites
    # The inputs are expanded already. An expansion may also build on what they were made from.
    sources = {*node.inputs, *(x for view in node.inputs for x in (*view.inputs, *behind_views(view).inputs))}
    return rewrite([expansion], expand, stop=sources)[0]
