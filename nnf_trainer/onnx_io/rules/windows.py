"""Convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...graph import composites, convolution, ops
from ...graph.interpreter import folded
from ...graph.ir import Node, Scalar, Shape, apply, broadcast, full, reshape
from .context import Context, ceiling_quotient, rounded_once
from .norms import per_channel
from .reductions import root_of_sum


@dataclass(frozen=True)
class _Sliding:
    """How a window moves over each spatial axis."""

    taps: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[tuple[int, int]]
    dilations: Sequence[int]

    @property
    def spans(self) -> list[int]:
        """How far a window reaches, from its first tap to its last."""
        return [dilation * (taps - 1) + 1 for taps, dilation in zip(self.taps, self.dilations)]

    def rounded_up(self, sizes: Shape) -> "_Sliding":
        """Pads for a last window that overhangs the end, if it starts inside the input."""
        padding = []
        for size, span, stride, (before, after) in zip(sizes, self.spans, self.strides, self.padding):
            input_end = before + size  # positions count from the start of the padding
            last_start = ceiling_quotient(input_end + after - span, stride) * stride
            if last_start >= input_end:
                last_start -= stride
            padding.append((before, last_start + span - input_end))
        return replace(self, padding=padding)

    def tiles(self, x: Node, fill: Scalar = 0) -> Node:
        """Each window's elements, as [batch, *windows, taps, channels]. Convolutions leave channels last."""
        tiles = convolution.windows(x, self.taps, self.strides, self.padding, self.dilations, fill)
        shape = (x.shape[0], *tiles.shape[2 : x.rank], math.prod(self.taps), x.shape[1])
        return reshape(ops.move_axis(tiles, 1, -1), shape)

    def sums(self, x: Node) -> Node:
        """Each window's sum, as [batch, channels, *windows]."""
        return _pooled(ops.reduce("sum", self.tiles(x), [-2]))


def _pooled(reduced: Node) -> Node:
    """Tiles that were reduced over their taps, as [batch, channels, *windows]."""
    return ops.move_axis(ops.select(reduced, -2, 0), -1, 1)


def _halves(totals: Sequence[int], auto_pad: str) -> list[tuple[int, int]]:
    """Splits each axis's padding in two. An odd element goes last for "SAME_UPPER", and otherwise first."""
    pairs = [(total // 2, total - total // 2) for total in totals]
    return pairs if auto_pad == "SAME_UPPER" else [(more, less) for less, more in pairs]


def _sliding(
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> _Sliding:
    rank = x.rank - 2
    if len(kernel_shape) != rank:
        raise ValueError(f"a window of {tuple(kernel_shape)} does not fit an input of shape {x.shape}")
    padding = list(zip(pads[:rank], pads[rank:])) or [(0, 0)] * rank
    sliding = _Sliding(kernel_shape, strides or (1,) * rank, padding, dilations or (1,) * rank)
    if not auto_pad.startswith("SAME"):
        return sliding
    totals = []
    for size, span, stride in zip(x.shape[2:], sliding.spans, sliding.strides):
        last_start = (size - 1) // stride * stride  # a window starts at every stride within the input
        totals.append(max(last_start + span - size, 0))
    return replace(sliding, padding=_halves(totals, auto_pad))


def Conv(ctx: Context, x: Node, w: Node, bias: Node | None = None, *, group: int = 1, **window: Any) -> Node:
    sliding = _sliding(x, **{**window, "kernel_shape": w.shape[2:]})
    y = convolution.conv(x, w, sliding.strides, sliding.padding, sliding.dilations, group)
    return y if bias is None else composites.biased(y, per_channel(bias, y))


def ConvTranspose(
    ctx: Context,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **window: Any,
) -> Node:
    sliding = _sliding(x, **{**window, "kernel_shape": w.shape[2:]})
    sizes, extras, padding = x.shape[2:], output_padding or (0,) * (x.rank - 2), sliding.padding
    if output_shape or auto_pad.startswith("SAME"):
        # Padding cuts the result down to the wanted size. One that is too short is extended at its end.
        scaled = [size * stride for size, stride in zip(sizes, sliding.strides)]
        wanted = output_shape[-len(sizes) :] or scaled
        axes = zip(sizes, sliding.strides, sliding.spans, extras)
        uncut = [(size - 1) * stride + span + extra for size, stride, span, extra in axes]
        surpluses = [size - want for size, want in zip(uncut, wanted)]
        padding = _halves([max(surplus, 0) for surplus in surpluses], auto_pad)
        extras = [extra + max(-surplus, 0) for extra, surplus in zip(extras, surpluses)]
    y = convolution.conv_transpose(x, w, sliding.strides, padding, sliding.dilations, group, extras)
    return y if bias is None else composites.biased(y, per_channel(bias, y))


def _numbered(plane: Shape, column_major: bool) -> Node:
    """Each element's position in the flattened `plane`."""
    numbers = ops.iota(math.prod(plane))
    if column_major:
        return ops.permute(reshape(numbers, plane[::-1]), range(len(plane))[::-1])
    return reshape(numbers, plane)


def _peak_positions(x: Node, sliding: _Sliding, column_major: bool) -> Node:
    """Where in the flattened `x` each window's first maximum is. NaN counts as a maximum."""
    batch, channels, plane = x.shape[0], x.shape[1], x.shape[2:]
    numbers = reshape(_numbered(plane, column_major), (1, 1, *plane))
    sources = folded(sliding.tiles(numbers, fill=-1))  # where in the plane each tap reads, or -1 in padding
    tiles = sliding.tiles(x, ops.lowest(x.dtype))
    is_peak = apply("eq", tiles, ops.reduce("max", tiles, [-2])) | apply("ne", tiles, tiles)
    first_tap = composites.arg_extreme("max", ops.cast(is_peak & (sources >= 0), torch.int32), -2)
    within_plane = _pooled(ops.gather(broadcast(sources, tiles.shape), first_tap, -2))
    planes = reshape(ops.iota(batch * channels), (batch, channels, *(1,) * len(plane)))
    return within_plane + planes * math.prod(plane)


def MaxPool(
    ctx: Context, x: Node, *, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> list[Node]:
    sliding = _sliding(x, **window)
    sliding = sliding.rounded_up(x.shape[2:]) if ceil_mode else sliding
    y = convolution.max_pool(x, sliding.taps, sliding.strides, sliding.padding, sliding.dilations)
    return [y] if ctx.outputs == 1 else [y, _peak_positions(x, sliding, bool(storage_order))]


@rounded_once
def AveragePool(
    ctx: Context, x: Node, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Node:
    stated = _sliding(x, **window)
    sliding = stated.rounded_up(x.shape[2:]) if ceil_mode else stated
    totals = sliding.sums(x)
    # Padding counts if asked, but never what `ceil_mode` added to it.
    counted = stated.padding if count_include_pad else [(0, 0)] * len(stated.taps)
    uncounted = [(pair[0] - part[0], pair[1] - part[1]) for pair, part in zip(sliding.padding, counted)]
    if all(max(pair) <= 0 for pair in uncounted):
        return totals / math.prod(sliding.taps)
    # Each window's divisor is its sum over a plane that has a one for every element that counts.
    plane = [size + sum(pair) for size, pair in zip(x.shape[2:], counted)]
    divisors = replace(sliding, padding=uncounted).sums(full((1, 1, *plane), 1, x.dtype))
    return totals / folded(divisors)


@rounded_once
def LpPool(ctx: Context, x: Node, *, p: int = 2, ceil_mode: int = 0, **window: Any) -> Node:
    sliding = _sliding(x, **window)
    sliding = sliding.rounded_up(x.shape[2:]) if ceil_mode else sliding
    powers = apply("pow", apply("abs", x), p)
    return _pooled(root_of_sum(sliding.tiles(powers), [-2], p))


def GlobalAveragePool(ctx: Context, x: Node) -> Node:
    return ops.mean(x, range(2, x.rank))


def GlobalMaxPool(ctx: Context, x: Node) -> Node:
    return MaxPool(ctx, x, kernel_shape=x.shape[2:])[0]


def GlobalLpPool(ctx: Context, x: Node, *, p: int = 2) -> Node:
    return LpPool(ctx, x, p=p, kernel_shape=x.shape[2:])
