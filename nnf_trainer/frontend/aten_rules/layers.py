"""Convolution, pooling and normalization."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...onnx_io.values import (
    OnnxNode,
    Value,
    apply,
    cast,
    emit,
    expand,
    full,
    lifted,
    reduce,
    reshape,
    stopped,
    unsqueeze,
    widened,
)
from .table import Site, rule

Sizes = Sequence[int]


def per_axis(sizes: Sizes | int, count: int) -> list[int]:
    """One size for each of `count` axes. torch lets a single one stand for all."""
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * count if len(sizes) == 1 else sizes


@rule("convolution")
def convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    if not x.size or not x.dtype.is_floating_point:
        return NotImplemented
    if weight.dtype != x.dtype:
        raise RuntimeError(f"a convolution's input is {x.dtype}, but its weight is {weight.dtype}")
    axes = x.rank - 2
    attrs = {"strides": per_axis(stride, axes), "pads": per_axis(padding, axes) * 2, "group": groups}
    attrs |= {"dilations": per_axis(dilation, axes), "kernel_shape": weight.shape[2:]}
    if transposed:
        attrs["output_padding"] = per_axis(output_padding, axes)
    inputs = [x, weight] if bias is None else [x, weight, cast(bias, x.dtype)]
    return emit("ConvTranspose" if transposed else "Conv", inputs, site.shape, **attrs)


def _pool(
    op: str, site: Site, x: Value, axes: int, kernel: Sizes, stride: Sizes, padding: Sizes, **attrs: Any
) -> Value:
    """Pools over the last `axes` axes. Their ends are padded to fit the last window, which is all that
    `ceil_mode` changes."""
    if not x.size or not x.dtype.is_floating_point:
        return NotImplemented
    kernel, stride, padding = (per_axis(sizes, axes) for sizes in (kernel, stride or kernel, padding))
    dilations = attrs.get("dilations", [1] * axes)
    end_padding = []
    for i, (size, windows) in enumerate(zip(x.shape[-axes:], site.shape[-axes:])):
        span = dilations[i] * (kernel[i] - 1) + 1
        last_end = (windows - 1) * stride[i] + span - padding[i]
        end_padding.append(max(last_end - size, padding[i]))
    if attrs.get("count_include_pad") and end_padding != padding:  # ONNX would count the added padding too
        return NotImplemented
    x = x if x.rank == axes + 2 else unsqueeze(x, 0)
    shape = x.shape[:2] + site.shape[-axes:]
    return emit(op, [x], shape, kernel_shape=kernel, strides=stride, pads=padding + end_padding, **attrs)


def _register_pools(axes: int) -> None:
    @rule(f"max_pool{axes}d_with_indices")
    def max_pool(
        site: Site,
        x: Value,
        kernel: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        dilation: Sizes = (1,),
        ceil_mode: bool = False,
    ) -> list[Value | None]:
        pooled = _pool("MaxPool", site, x, axes, kernel, stride, padding, dilations=per_axis(dilation, axes))
        return NotImplemented if pooled is NotImplemented else [pooled, None]

    @rule(f"adaptive_max_pool{axes}d")
    def adaptive_max_pool(site: Site, x: Value, sizes: Sizes) -> list[Value | None]:
        pairs = list(zip(x.shape[-axes:], sizes))
        divides_evenly = all(new > 0 and old % new == 0 for old, new in pairs)
        if not divides_evenly:
            return NotImplemented
        return max_pool(site, x, [old // new for old, new in pairs])

    @rule(f"avg_pool{axes}d")
    def avg_pool(
        site: Site,
        x: Value,
        kernel: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        ceil_mode: bool = False,
        with_padding: bool = True,
        divisor: int | None = None,
    ) -> Value:
        if divisor is not None:
            return NotImplemented
        counted = int(with_padding and any(padding))
        return _pool("AveragePool", site, x, axes, kernel, stride, padding, count_include_pad=counted)


_register_pools(2)
_register_pools(3)


def _affine(x: Value, shape: Sizes, weight: Value | None, bias: Value | None) -> list[Value]:
    """A norm's scale and shift, which ONNX does not let it go without."""
    scale = lifted(1 if weight is None else weight, x.dtype)
    shift = lifted(0 if bias is None else bias, x.dtype)
    return [expand(scale, shape), expand(shift, shape)]


@rule("native_layer_norm")
def layer_norm(
    site: Site, x: Value, shape: Sizes, weight: Value | None, bias: Value | None, eps: float
) -> list[Value | None]:
    if not x.size:
        return NotImplemented
    x = widened(x)
    inputs = [x, *_affine(x, shape, weight, bias)]
    return [emit("LayerNormalization", inputs, x.shape, axis=-len(shape), epsilon=float(eps)), None, None]


@rule("native_group_norm")
def group_norm(
    site: Site, x: Value, weight: Value | None, bias: Value | None, *sizes_and_eps: Any
) -> list[Value | None]:
    *_, groups, eps = sizes_and_eps
    if not x.size:
        return NotImplemented
    x = widened(x)
    rows = reshape(x, (x.shape[0], groups, x.size // (x.shape[0] * groups)))
    inputs = [rows, *_affine(x, rows.shape[2:], None, None)]
    y = reshape(emit("LayerNormalization", inputs, rows.shape, axis=-1, epsilon=float(eps)), x.shape)
    channels = (x.shape[1], *[1] * (x.rank - 2))
    y = y if weight is None else y * reshape(weight, channels)
    return [y if bias is None else y + reshape(bias, channels), None, None]


@rule("_weight_norm_interface")
def weight_norm(site: Site, direction: Value, length: Value, axis: int = 0) -> list[Value]:
    direction = widened(direction)
    others = [other for other in range(direction.rank) if other != axis % direction.rank]
    if not others:
        return NotImplemented
    norm = apply("Sqrt", reduce("ReduceSum", direction * direction, others))
    return [direction * (widened(length) / norm), norm]


@rule("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
def batch_norm(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value | None]:
    if not x.size:
        return NotImplemented
    x, channels = widened(x), x.shape[1:2]
    inputs = [x, *_affine(x, channels, weight, bias)]
    running = [cast(stopped(r), x.dtype) for r in (running_mean, running_var) if r is not None]
    if not training:
        y = emit("BatchNormalization", inputs + running, x.shape, epsilon=float(eps))
        return [y, *[None] * (len(site.types) - 1)]
    # With no momentum ONNX gives the batch's own moments. Its running variance would be the biased one.
    inputs += [full(channels, 0, x.dtype)] * 2
    types = [x.type, (channels, x.dtype), (channels, x.dtype)]
    node = OnnxNode("BatchNormalization", inputs, types, epsilon=float(eps), momentum=0.0, training_mode=1)
    y, mean, variance = node.outputs
    count = x.size // channels[0]
    unbiased = variance * (count / (count - 1) if count > 1 else math.nan)
    updated = [old * (1 - momentum) + new * momentum for old, new in zip(running, (mean, unbiased))]
    saved = [mean, 1 / apply("Sqrt", variance + eps)]
    # cuDNN's form of the op also returns a workspace for its backward.
    reserve = [full(shape, 0, dtype) for shape, dtype in site.types if dtype == torch.uint8]
    return [y, *saved, *reserve, *updated]
