"""Random ops. They draw from the program's seed, and so ignore a `seed` attribute."""

import math
from collections.abc import Sequence

import torch
from onnx import TensorProto

from ...graph import ops
from ...graph.ir import Node, apply, full, reshape
from .context import Context, known, onnx_dtype, torch_dtype


def _uniform(ctx: Context, shape: Sequence[int], dtype: torch.dtype) -> Node:
    """Draws from [0, 1): multiples of 2 ** -53 for float64, and else of 2 ** -24 in float32."""
    if dtype != torch.float64:
        return ctx.uniform(tuple(shape))
    high, middle, low = (ops.cast(ctx.uniform(tuple(shape)), dtype) for _ in range(3))
    return high + middle * 2.0**-24 + apply("floor", low * 2**5) * 2.0**-53


def Dropout(
    ctx: Context,
    x: Node,
    ratio: Node | float | None = None,
    training_mode: Node | None = None,
    *,
    seed: int = 0,
) -> list[Node]:
    if training_mode is None or not known(training_mode)[0]:
        return [x, full(x.shape, True, torch.bool)]
    dropped = reshape(ratio, ()) if isinstance(ratio, Node) else full((), 0.5, torch.float32)
    kept = ctx.uniform(x.shape) >= ops.cast(dropped, torch.float32)
    wide = ops.widened(x)
    scale = ops.cast(1 / (1 - ops.widened(dropped)), wide.dtype)
    return [ops.cast(wide * ops.where(kept, ops.stop_gradient(scale), 0), x.dtype), kept]


def Bernoulli(ctx: Context, p: Node, *, dtype: int | None = None, seed: float = 0) -> Node:
    hit = _uniform(ctx, p.shape, p.dtype) < ops.widened(p)
    return ops.cast(hit, p.dtype if dtype is None else torch_dtype(dtype))


def RandomUniform(
    ctx: Context,
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0,
) -> Node:
    draws = ops.cast(_uniform(ctx, shape, torch_dtype(dtype)) * (high - low) + low, torch_dtype(dtype))
    return ops.where(apply("eq", draws, high), low, draws)  # rounding may have reached the open end


def RandomUniformLike(
    ctx: Context, x: Node, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float = 0
) -> Node:
    return RandomUniform(ctx, shape=x.shape, dtype=dtype or onnx_dtype(x.dtype), low=low, high=high)


def RandomNormal(
    ctx: Context,
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0,
) -> Node:
    """Normal draws from uniform ones, by the Box-Muller transform."""
    radius = apply("sqrt", apply("log", 1 - _uniform(ctx, shape, torch_dtype(dtype))) * -2)
    draws = radius * apply("cos", _uniform(ctx, shape, torch_dtype(dtype)) * math.tau)
    return ops.cast(draws * scale + mean, torch_dtype(dtype))


def RandomNormalLike(
    ctx: Context, x: Node, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float = 0
) -> Node:
    return RandomNormal(ctx, shape=x.shape, dtype=dtype or onnx_dtype(x.dtype), mean=mean, scale=scale)
