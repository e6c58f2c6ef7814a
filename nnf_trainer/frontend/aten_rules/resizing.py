"""Adaptive average pooling and interpolation, one axis at a time."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...graph.ops import resized
from ...onnx_io.serialize import Subgraph
from ...onnx_io.values import (
    OnnxNode,
    Value,
    concat,
    expand,
    integers,
    placeholder,
    reduce,
    reshape,
    sliced,
    stopped,
    take,
    unsqueeze,
    vector,
    widened,
)
from .table import Site, opaque_call, rule


def _repeated(x: Value, axis: int, count: int) -> Value:
    """Each element `count` times in a row."""
    size = x.shape[axis]
    copies = expand(unsqueeze(x, axis + 1), resized(x.shape, axis, size, count))
    return reshape(copies, resized(x.shape, axis, size * count))


def _along(x: Value, axis: int, numbers: Sequence[float]) -> Value:
    """One number for each position along an axis of `x`."""
    return reshape(vector(numbers, x.dtype), resized((1,) * x.rank, axis, len(numbers)))


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(site: Site, x: Value, sizes: Sequence[int]) -> Value:
    """Sums along every axis before it divides. A mean of means would round a whole mean on the way."""
    if not x.size or 0 in sizes:
        return NotImplemented
    x = widened(x)
    divisors: list[Value | int] = []
    for axis, new in enumerate(sizes, start=x.rank - len(sizes)):
        old = x.shape[axis]
        if old % new == 0:
            windows = reshape(x, resized(x.shape, axis, new, old // new))
            x = reshape(reduce("ReduceSum", windows, axis + 1), resized(x.shape, axis, new))
            divisors.append(old // new)
        elif new % old == 0:
            x = _repeated(x, axis, new // old)
        else:
            spans = [range(i * old // new, math.ceil((i + 1) * old / new)) for i in range(new)]
            x = concat([reduce("ReduceSum", sliced(x, axis, span), axis) for span in spans], axis)
            divisors.append(_along(x, axis, [len(span) for span in spans]))
    for divisor in divisors:
        x = x / divisor
    return x


def _nearest_sources(
    mode: str, old: int, new: int, scale: float | None, dtype: torch.dtype
) -> list[int] | None:
    """The input that each output copies along one axis, or None if torch's kernels disagree on that.

    Which kernel runs depends on the device, the rank and the sizes. They round differently, and some ignore
    the scale when the size stays or doubles. The two for the CPU are asked, and CUDA's is a formula.
    """
    step = torch.tensor(1 / scale if scale else old / new, dtype=torch.float32, device="cpu")
    outputs = torch.arange(new, dtype=torch.float32, device="cpu") + (0.5 if mode == "nearest-exact" else 0)
    sources = (outputs * step).long().clamp(max=old - 1).tolist()
    if scale and math.floor(old * scale) != new:  # which only a direct call of the operator can ask for
        return None

    positions = torch.arange(old, dtype=torch.promote_types(dtype, torch.float32), device="cpu")
    line = positions.view(1, 1, old)
    image = positions.expand(1, 4, 1, old).contiguous(memory_format=torch.channels_last)
    for probe, unchanged in ((line, ()), (image, (1,))):
        target: dict[str, Any] = (
            {"scale_factor": (*unchanged, scale)} if scale else {"size": (*unchanged, new)}
        )
        if F.interpolate(probe, mode=mode, **target)[0, 0].flatten().tolist() != sources:
            return None
    return sources


def _channels_last_strides(shape: Sequence[int]) -> list[int]:
    pixels = [math.prod(shape[axis + 1 :]) * shape[1] for axis in range(2, len(shape))]
    return [math.prod(shape[1:]), 1, *pixels]


def _by_torchs_kernels(
    name: str, site: Site, x: Value, sizes: Sequence[int], scales: Sequence[float | None]
) -> Value:
    """Calls the operator and its backward. Its decomposition would pick other inputs than they do."""
    forward, derivative = (getattr(torch.ops.aten, each).default for each in (name, f"{name}_backward"))
    (y,) = opaque_call(forward, [stopped(x), sizes, *scales], {}, site)
    if not x.live:
        return y
    cotangent = placeholder(*y.type)
    is_channels_last = x.rank > 3 and any(strides[1] == 1 and x.shape[1] > 1 for strides in site.strides)
    like_result = [_channels_last_strides(y.shape)] if is_channels_last else []
    (gradient,) = opaque_call(
        derivative, [cotangent, sizes, x.shape, *scales], {}, Site([x.type], [], like_result)
    )
    backward = Subgraph([cotangent], [gradient.node], [gradient])
    return OnnxNode("CustomGradient", [y, x], [y.type], backward=backward).outputs[0]


def _upsample_nearest(
    name: str, mode: str, site: Site, x: Value, sizes: Sequence[int], *scales: float | None
) -> Value:
    y = x
    for axis, (old, new, scale) in enumerate(itertools.zip_longest(x.shape[2:], sizes, scales), start=2):
        sources = _nearest_sources(mode, old, new, scale, x.dtype)
        if sources is None:
            return _by_torchs_kernels(name, site, x, sizes, scales)
        repeats = new // old
        if sources == [source for source in range(old) for _ in range(repeats)]:
            y = _repeated(y, axis, repeats)
        else:
            y = take(y, integers(sources), axis)
    return y


for _mode, _stem in {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}.items():
    for _name in (f"{_stem}1d", f"{_stem}2d", f"{_stem}3d"):
        rule(f"{_name}.default")(functools.partial(_upsample_nearest, _name, _mode))


def _linear_coordinates(old: int, new: int, scale: float | None, corners: bool) -> list[float]:
    """Where in the input each output lies."""
    if corners:
        return [i * (old - 1) / max(new - 1, 1) for i in range(new)]
    centres = [(i + 0.5) / (scale or new / old) - 0.5 for i in range(new)]
    return [min(max(centre, 0), old - 1) for centre in centres]


@rule("upsample_linear1d.default", "upsample_bilinear2d.default", "upsample_trilinear3d.default")
def upsample_linear(
    site: Site, x: Value, sizes: Sequence[int], corners: bool, *scales: float | None
) -> Value:
    if not x.dtype.is_floating_point:
        return NotImplemented
    x = widened(x)
    for axis, (old, new, scale) in enumerate(itertools.zip_longest(x.shape[2:], sizes, scales), start=2):
        if old == new:
            continue
        coordinates = _linear_coordinates(old, new, scale, corners)
        below = take(x, integers(int(c) for c in coordinates), axis)
        above = take(x, integers(min(int(c) + 1, old - 1) for c in coordinates), axis)
        share = _along(x, axis, [c % 1 for c in coordinates])
        x = below * (1 - share) + above * share
    return x
