"""Convolution and pooling, as matmuls and reductions over sliding windows.

The public functions take PyTorch's layouts. Inside, activations are channels-last, and `simplify` cancels
the permutes between one layer and the next, so that the layout is chosen once for the whole graph.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from . import ops
from .ir import Node, Scalar, Shape, make

Padding = Sequence[int | tuple[int, int]]  # for each spatial axis, one amount or (before, after)
_WIDE = 16  # channels that fill a vector


@dataclass(frozen=True)
class Geometry:
    """A convolution, apart from its data. `source` is channels-last, and `weight` is in PyTorch's layout."""

    source: Shape
    weight: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int

    @property
    def taps(self) -> Shape:
        return self.weight[2:]

    @property
    def result(self) -> Shape:
        axes = zip(self.source[1:-1], self.taps, self.stride, self.padding, self.dilation)
        sizes = [
            (size + sum(pad) - dilation * (taps - 1) - 1) // stride + 1
            for size, taps, stride, pad, dilation in axes
        ]
        return (self.source[0], *sizes, self.weight[0])

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.weight[1] == 1


def _pairs(padding: Padding) -> tuple[tuple[int, int], ...]:
    return tuple((pad, pad) if isinstance(pad, int) else (pad[0], pad[1]) for pad in padding)


def conv(
    x: Node, w: Node, stride: Sequence[int], padding: Padding, dilation: Sequence[int], groups: int
) -> Node:
    """`torch.convolution` with no bias, in any number of spatial axes."""
    if x.dtype != w.dtype or x.shape[1] != w.shape[1] * groups:
        raise ValueError(f"cannot convolve {x} with {w} in {groups} groups")
    x = ops.move_axis(x, 1, -1)
    geometry = Geometry(x.shape, w.shape, tuple(stride), _pairs(padding), tuple(dilation), groups)
    if x.size == 0:
        return ops.move_axis(ops.full(geometry.result, 0, x.dtype), -1, 1)
    return ops.move_axis(convolve(x, w, geometry), -1, 1)


def conv_transpose(
    x: Node,
    w: Node,
    stride: Sequence[int],
    padding: Padding,
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int],
) -> Node:
    axes = zip(x.shape[2:], w.shape[2:], stride, _pairs(padding), dilation, output_padding)
    sizes = [(n - 1) * s + d * (k - 1) + 1 - sum(pad) + extra for n, k, s, pad, d, extra in axes]
    source = (x.shape[0], *sizes, w.shape[1] * groups)
    geometry = Geometry(source, w.shape, tuple(stride), _pairs(padding), tuple(dilation), groups)
    x = ops.move_axis(x, 1, -1)
    for axis in range(1, x.rank - 1):  # an output padding of a whole stride makes room for another window
        x = ops.pad(x, axis, 0, geometry.result[axis] - x.shape[axis])
    return ops.move_axis(input_gradient(x, w, geometry), -1, 1)


def convolve(x: Node, w: Node, geometry: Geometry) -> Node:
    return make("conv", (x, w), geometry.result, x.dtype, geometry=geometry)


def input_gradient(g: Node, w: Node, geometry: Geometry) -> Node:
    return make("conv_input_grad", (g, w), geometry.source, g.dtype, geometry=geometry)


def weight_gradient(g: Node, x: Node, geometry: Geometry) -> Node:
    return make("conv_weight_grad", (g, x), geometry.weight, g.dtype, geometry=geometry)


def _windows(
    x: Node,
    taps: Sequence[int],
    stride: Sequence[int],
    padding: Padding,
    dilation: Sequence[int],
    fill: Scalar,
) -> Node:
    """[batch, *spatial, channels] as [batch, *windows, *taps, channels]."""
    rank = len(taps)
    for axis, (before, after) in reversed(list(enumerate(_pairs(padding)))):
        x = ops.pad(x, 1 + axis, before, after, fill)
    for axis in reversed(range(rank)):
        x = ops.window(x, 1 + axis, taps[axis], stride[axis], dilation[axis])
    window_axes, tap_axes = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2)  # they alternate
    return ops.permute(x, [0, *window_axes, *tap_axes, -1])


def windows(
    x: Node,
    taps: Sequence[int],
    stride: Sequence[int],
    padding: Padding,
    dilation: Sequence[int],
    fill: Scalar = 0,
) -> Node:
    """[batch, channels, *spatial] as [batch, channels, *windows, *taps], padded with `fill`."""
    return ops.move_axis(_windows(ops.move_axis(x, 1, -1), taps, stride, padding, dilation, fill), -1, 1)


def max_pool(
    x: Node, taps: Sequence[int], stride: Sequence[int], padding: Padding, dilation: Sequence[int]
) -> Node:
    """The first maximum of each window takes the gradient. For `ceil_mode`, pad more at the end."""
    rank = len(taps)
    tiles = _windows(ops.move_axis(x, 1, -1), taps, stride, padding, dilation, ops.lowest(x.dtype))
    outer, channels = tiles.shape[: 1 + rank], tiles.shape[-1]
    tiles = ops.reshape(tiles, (*outer, math.prod(taps), channels))
    best = make("first_max", (tiles,), (*outer, 1, channels), x.dtype, axis=1 + rank)
    return ops.move_axis(ops.reshape(best, (*outer, channels)), -1, 1)


def fold(g: Node, axis: int, length: int, stride: int, dilation: int) -> Node:
    """The transpose of `ops.window`: each of `length` positions sums the taps that read it."""
    count, size = g.shape[axis : axis + 2]
    if (stride, dilation, length) == (size, 1, count * size):  # the windows tile the axis
        return ops.reshape(g, (*g.shape[:axis], length, *g.shape[axis + 2 :]))
    readers: list[list[int]] = [[] for _ in range(length)]
    for flat in range(count * size):
        window, tap = divmod(flat, size)
        readers[window * stride + tap * dilation].append(flat)
    most = max(map(len, readers))
    rows = [row + [-1] * (most - len(row)) for row in readers]  # -1 stands for no reader
    table = torch.tensor(rows, dtype=torch.int32, device="cpu")
    index = ops.constant(table)
    taps = ops.take(ops.reshape(g, (*g.shape[:axis], count * size, *g.shape[axis + 2 :])), index, axis)
    present = ops.reshape(index, (length, most) + (1,) * (g.rank - axis - 2)) >= 0
    return ops.reduce("sum", ops.where(present, taps, 0), [axis + 1], keepdims=False)


def _live_taps(geometry: Geometry) -> tuple[Geometry, list[int]]:
    """Drops the outer taps that only ever see padding. Also gives the first tap kept on each axis."""
    firsts, sizes, padding = [], [], []
    for axis, (before, after) in enumerate(geometry.padding):
        taps, step = geometry.taps[axis], geometry.dilation[axis]
        # Tap k reads position k * step - before in the first window, and `travel` further in the last.
        travel = (geometry.result[1 + axis] - 1) * geometry.stride[axis]
        live = [k for k in range(taps) if -travel <= k * step - before < geometry.source[1 + axis]] or [0]
        firsts.append(live[0])
        sizes.append(len(live))
        padding.append((before - live[0] * step, after - (taps - 1 - live[-1]) * step))
    weight = (*geometry.weight[:2], *sizes)
    return replace(geometry, weight=weight, padding=tuple(padding)), firsts


def _trimmed(w: Node, geometry: Geometry) -> tuple[Node, Geometry]:
    """The weight and the geometry, without the taps that only ever see padding."""
    geometry, firsts = _live_taps(geometry)
    for axis, (first, size) in enumerate(zip(firsts, geometry.taps), start=2):
        w = ops.narrow(w, axis, first, size)
    return w, geometry


def _patches(x: Node, geometry: Geometry) -> Node:
    """[pixels, taps, groups, channels of a group]."""
    tiles = _windows(x, geometry.taps, geometry.stride, geometry.padding, geometry.dilation, 0)
    pixels = math.prod(geometry.result[:-1])
    return ops.reshape(tiles, (pixels, math.prod(geometry.taps), geometry.groups, geometry.weight[1]))


def _matrices(x: Node, order: Sequence[int]) -> Node:
    """Permutes four axes, then merges the last two. A batch of one is dropped."""
    x = ops.permute(x, order)
    return _unbatched(ops.reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3])))


def _unbatched(x: Node) -> Node:
    return ops.reshape(x, x.shape[1:]) if x.shape[0] == 1 else x


def _filters(w: Node, groups: int) -> Node:
    """[groups, outputs of a group, channels of a group, taps]."""
    return ops.reshape(w, (groups, w.shape[0] // groups, w.shape[1], math.prod(w.shape[2:])))


def _by_group(y: Node, groups: int) -> Node:
    """[groups, pixels, channels of a group]."""
    split = ops.reshape(y, (y.size // y.shape[-1], groups, y.shape[-1] // groups))
    return _unbatched(ops.permute(split, [1, 0, 2]))


def _expand_conv(x: Node, w: Node, geometry: Geometry) -> Node:
    w, geometry = _trimmed(w, geometry)
    patches, filters = _patches(x, geometry), _filters(w, geometry.groups)
    if geometry.depthwise:
        products = patches * ops.permute(filters, [2, 3, 0, 1])
        return ops.reshape(ops.reduce("sum", products, [1]), geometry.result)
    # The activations have channels innermost, and the weight has taps. So the matmul's depth runs over a few
    # channels, then the taps, then the other channels, which keeps the reads of both close together.
    pixels, taps, groups, channels = patches.shape
    few = 2 * _WIDE if channels % (2 * _WIDE) == 0 else channels
    patches = ops.permute(ops.reshape(patches, (pixels, taps, groups, channels // few, few)), [2, 0, 3, 1, 4])
    filters = ops.transpose(ops.reshape(filters, (*filters.shape[:2], channels // few, few, taps)))
    a, b = (_unbatched(ops.reshape(x, (*x.shape[:2], taps * channels))) for x in (patches, filters))
    y = ops.matmul(a, ops.transpose(b))
    return ops.reshape(ops.move_axis(y, 0, -2) if y.rank == 3 else y, geometry.result)


def _expand_weight_gradient(g: Node, x: Node, geometry: Geometry) -> Node:
    live, firsts = _live_taps(geometry)
    patches = _patches(x, live)
    pixels, taps, groups, channels = patches.shape
    outputs = live.weight[0]
    if live.depthwise:
        products = patches * ops.reshape(g, (pixels, 1, groups, outputs // groups))
        by_image = ops.reshape(products, (*g.shape[:-1], *products.shape[1:]))
        dw = ops.reduce("sum", ops.reduce("sum", by_image, range(1, g.rank - 1), keepdims=False), [0])
        dw = ops.permute(dw, [2, 3, 0, 1])
    elif pixels >= 2 * outputs:  # channels and taps must swap places: do that to the smaller matrix
        dw = ops.matmul(ops.transpose(_by_group(g, groups)), _matrices(patches, [2, 0, 1, 3]))
        dw = ops.transpose(ops.reshape(dw, (outputs, taps, channels)))
    else:
        dw = ops.matmul(ops.transpose(_by_group(g, groups)), _matrices(patches, [2, 0, 3, 1]))
    dw = ops.reshape(dw, live.weight)
    for axis, first in enumerate(firsts, start=2):
        dw = ops.pad(dw, axis, first, geometry.weight[axis] - first - dw.shape[axis])
    return dw


def _expand_input_gradient(g: Node, w: Node, geometry: Geometry) -> Node:
    """Along an axis of stride one this is a convolution with the flipped weight.

    Along the others each tap's share is computed, and then folded. The last axis is folded too if channels
    are few, because its taps then fill the vectors.
    """
    w, geometry = _trimmed(w, geometry)
    rank, groups, channels = len(geometry.taps), geometry.groups, geometry.weight[1]
    if geometry.depthwise and geometry.weight[0] == groups and max(geometry.stride) > 1:
        return _depthwise_input_gradient(g, w, geometry)
    few_channels = channels < _WIDE and not geometry.depthwise
    folded = [
        axis for axis in range(rank) if geometry.stride[axis] > 1 or (few_channels and axis == rank - 1)
    ]
    flipped = [axis for axis in range(rank) if axis not in folded]
    taps, padding = [1] * rank, [(0, 0)] * rank
    for axis in flipped:
        w, taps[axis] = ops.flip(w, 2 + axis), geometry.taps[axis]
        span, (before, after) = geometry.dilation[axis] * (taps[axis] - 1), geometry.padding[axis]
        padding[axis] = (span - before, span - after)
    # Input and output channels swap roles, and each tap of a folded axis becomes a channel of the result.
    shares = [geometry.taps[axis] for axis in folded]
    w = ops.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    w = ops.permute(w, [0, *(3 + axis for axis in folded), 2, 1, *(3 + axis for axis in flipped)])
    w = ops.reshape(w, (groups * math.prod(shares) * channels, geometry.weight[0] // groups, *taps))
    transposed = Geometry(g.shape, w.shape, (1,) * rank, tuple(padding), geometry.dilation, groups)
    return _fold_shares(_expand_conv(g, w, transposed), geometry, folded)


Readers = Sequence[tuple[int, int]]  # along one axis: each tap that reads a phase, and its window's shift


def phase_by_phase(
    g: Node, geometry: Geometry, phase: Callable[[Node, Shape, Sequence[Readers]], Node]
) -> Node:
    """An input gradient. Positions that are a stride apart are read by the same taps, and form a phase.

    `phase` gets `g`, padded so that no shift is negative, a phase's sizes, and its readers along each axis.
    """
    rank = len(geometry.taps)
    counts = tuple(-(-size // stride) for size, stride in zip(geometry.source[1:-1], geometry.stride))
    phases = [_phases(geometry, axis) for axis in range(rank)]
    for axis in reversed(range(rank)):
        shifts = [0, *(shift for readers in phases[axis] for _, shift in readers)]
        before = -min(shifts)
        g = ops.pad(g, 1 + axis, before, max(shifts) + counts[axis] - g.shape[1 + axis])
        phases[axis] = [[(tap, shift + before) for tap, shift in readers] for readers in phases[axis]]
    dx = interleaved([phase(g, counts, readers) for readers in itertools.product(*phases)], geometry.stride)
    for axis in range(1, 1 + rank):
        dx = ops.narrow(dx, axis, 0, geometry.source[axis])
    return dx


def _depthwise_input_gradient(g: Node, w: Node, geometry: Geometry) -> Node:
    rank, channels = len(geometry.taps), geometry.groups
    by_tap = ops.reshape(ops.move_axis(w, 0, -1), (w.size,))

    def phase(padded: Node, counts: Shape, readers: Sequence[Readers]) -> Node:
        spans = [size - count + 1 for size, count in zip(padded.shape[1:], counts)]
        nearby = _windows(padded, spans, (1,) * rank, (0,) * rank, (1,) * rank, 0)
        nearby = ops.reshape(nearby, (g.shape[0], *counts, math.prod(spans) * channels))

        def product(one_of_each_axis: Sequence[tuple[int, int]]) -> Node:
            window = flat_tap = 0
            for axis, (tap, shift) in enumerate(one_of_each_axis):
                window = window * spans[axis] + shift
                flat_tap = flat_tap * geometry.taps[axis] + tap
            factor = ops.narrow(by_tap, 0, flat_tap * channels, channels)
            return ops.narrow(nearby, -1, window * channels, channels) * factor

        zero = ops.full((g.shape[0], *counts, channels), 0, nearby.dtype)
        return sum(map(product, itertools.product(*readers)), zero)

    return phase_by_phase(ops.widened(g), geometry, phase)


def _phases(geometry: Geometry, axis: int) -> list[list[tuple[int, int]]]:
    """For each `phase`, the (tap, shift) by which window `i + shift` reads position `i * stride + phase`."""
    stride, (before, _) = geometry.stride[axis], geometry.padding[axis]
    found: list[list[tuple[int, int]]] = [[] for _ in range(stride)]
    for tap in range(geometry.taps[axis]):
        strides_ahead, phase = divmod(tap * geometry.dilation[axis] - before, stride)
        found[phase].append((tap, -strides_ahead))
    return found


def interleaved(phases: Sequence[Node], stride: Sequence[int]) -> Node:
    """Weaves channels-last values together: each is every `stride`th position, from its own start."""
    batch, *counts, channels = phases[0].shape
    pieces = [ops.reshape(x, (batch, *(n for count in counts for n in (count, 1)), channels)) for x in phases]
    for axis, step in reversed(list(enumerate(stride))):
        pieces = [ops.concat(pieces[i : i + step], 2 + 2 * axis) for i in range(0, len(pieces), step)]
    return ops.reshape(pieces[0], (batch, *(count * step for count, step in zip(counts, stride)), channels))


def _fold_shares(dx: Node, geometry: Geometry, folded: list[int]) -> Node:
    """Sums the taps' shares into the positions they read. `dx` ends in (groups, *folded taps, channels)."""
    rank, groups, channels = len(geometry.taps), geometry.groups, geometry.weight[1]
    dx = ops.reshape(dx, (*dx.shape[:-1], groups, *(geometry.taps[axis] for axis in folded), channels))
    group_axis = rank + 1
    order = [0]
    for axis in range(rank):
        order.append(1 + axis)
        if axis in folded:  # `fold` wants the taps right after their axis
            order.append(group_axis + 1 + folded.index(axis))
    dx = ops.permute(dx, [*order, group_axis, -1])
    dx = ops.reshape(dx, (*dx.shape[:-2], groups * channels))
    for axis in folded:
        before, after = geometry.padding[axis]
        length = geometry.source[1 + axis] + before + after
        dx = fold(dx, 1 + axis, length, geometry.stride[axis], geometry.dilation[axis])
        dx = ops.pad(dx, 1 + axis, -before, -after)
    return dx


EXPANSIONS: dict[str, Callable[..., Node]] = {
    "conv": _expand_conv,
    "conv_input_grad": _expand_input_gradient,
    "conv_weight_grad": _expand_weight_gradient,
    "first_max": lambda x, axis: ops.reduce("max", x, [axis]),
}
