"""Rules for views, and for other operators that only move elements about."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..axes import Axis
from ..extents import Extent, Polynomial, extreme, highest
from ..padded import NeedsExactSizes, Padded, common_axis, resized
from ..sizes import FEWEST_IN_CHUNK
from .table import Operation, rule

aten = torch.ops.aten


@rule("permute")
def permute(operation: Operation, x: Padded, order: Sequence[int]) -> Padded:
    return x.result(x.tensor.permute(list(order)), [x.axes[dim] for dim in order])


@rule("transpose.int", "t")
def transpose(operation: Operation, x: Padded, first: int = 0, second: int = -1) -> Padded:
    order = x.dims(None)
    order[first], order[second] = order[second], order[first]
    return permute(operation, x, order)


@rule("unsqueeze")
def unsqueeze(operation: Operation, x: Padded, dim: int) -> Padded:
    dim = range(x.rank + 1)[dim]
    return x.result(x.tensor.unsqueeze(dim), [*x.axes[:dim], 1, *x.axes[dim:]])


@rule("squeeze")
def squeeze(operation: Operation, x: Padded, dims: int | Sequence[int] | None = None) -> Padded:
    dropped = [dim for dim in x.dims(dims) if x.shape[dim] == 1]
    x.require_full(dropped)
    return x.result(x.tensor.squeeze(dropped), [a for dim, a in enumerate(x.axes) if dim not in dropped])


@rule("view.default", "_unsafe_view", "_reshape_alias", always=True)
def view(operation: Operation, x: Padded, shape: Sequence[Extent], strides: Any = None) -> Padded:
    """Torch takes each operand to be contiguous, so it asks for views where a copy may be needed."""
    if x.is_full and not any(isinstance(size, Polynomial) for size in shape):
        return operation.whole(x.tensor.reshape(shape))  # type: ignore[arg-type]
    flat = Axis.joined(x.axes)
    given = math.prod(size for size in shape if size != -1)
    shape = [flat.extent // given if size == -1 else size for size in shape]
    if flat.capacity == 0 or flat.extent == 0:
        raise NeedsExactSizes
    if (axes := flat.carved(shape)) is None:
        axes = list(map(Axis.of, shape))
        x = x.result(x.tensor.flatten(), [flat]).fitted(0, Axis.joined(axes))
    return x.result(x.tensor.reshape([axis.capacity for axis in axes]), axes)


@rule("view_as_real")
def view_as_real(operation: Operation, x: Padded) -> Padded:
    return x.result(operation(x), [*x.axes, 2])


@rule("view_as_complex")
def view_as_complex(operation: Operation, x: Padded) -> Padded:
    x.require_full(-1)
    return x.result(operation(x), x.axes[:-1])


@rule("expand")
def expand(operation: Operation, x: Padded, shape: Sequence[Extent], implicit: bool = False) -> Padded:
    own = [Axis.of(1)] * (len(shape) - x.rank) + list(x.axes)
    axes = [
        Axis.of(size) if axis.is_one and size != -1 else axis for axis, size in zip(own, shape, strict=True)
    ]
    if any(size != -1 and size != axis.extent for axis, size in zip(axes, shape)):
        raise RuntimeError(f"the shape {x.shape} cannot be expanded to {shape}")
    return x.result(x.aligned(axes).tensor.expand([axis.capacity for axis in axes]), axes)


@rule("repeat")
def repeat(operation: Operation, x: Padded, counts: Sequence[Extent]) -> Padded:
    own = [Axis.of(1)] * (len(counts) - x.rank) + list(x.axes)
    spread = [axis for each in own for axis in (Axis.of(1), each)]
    copies = [size for count in counts for size in (count, -1)]
    x = expand(operation, x.result(x.tensor.reshape([axis.capacity for axis in spread]), spread), copies)
    axes = [Axis.joined(pair) for pair in zip(x.axes[::2], x.axes[1::2])]
    return x.result(x.tensor.reshape([axis.capacity for axis in axes]), axes)


def _clamped(position: Extent | None, default: Extent, size: Extent) -> Extent:
    if position is None:
        return default
    return size - extreme(min, size, -position) if position < 0 else extreme(min, size, position)


def part(x: Padded, dim: int, start: Extent, count: Extent, step: int = 1) -> Padded:
    """`count` elements along a compact axis, which are known to be there."""
    capacity = x.axes[dim].capacity
    if not isinstance(start, int):
        room = min(highest(count), -(-capacity // step))
        return x.taken(dim, x.positions(room) * step + x.scalar(start), count)
    end = min(capacity, start + highest(count) * step)
    result = x.result(aten.slice.Tensor(x.tensor, dim, start, end, step), x.axes_with(dim, count))
    # Where the part ends early, its padding is real in `x`, and must send no gradient there.
    reaches_the_end = isinstance(left := x.shape[dim] - start - count * step, int) and left <= 0
    return result if reaches_the_end else result.grad_masked(dim)


@rule("slice.Tensor")
def slice_(
    operation: Operation, x: Padded, dim: int = 0, start: Any = None, end: Any = None, step: Extent = 1
) -> Padded:
    if not isinstance(step, int):
        raise NeedsExactSizes
    size = x.shape[dim]
    start, end = _clamped(start, 0, size), _clamped(end, size, size)
    if isinstance(start, int) and start == 0 and end is size and step == 1:
        return x
    count = (end - start + step - 1) // step if end >= start else 0
    return part(x.compacted(dim), dim, start, count, step)


@rule("select.int")
def select(operation: Operation, x: Padded, dim: int, index: Extent) -> Padded:
    size = x.shape[dim]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for a size of {size}")
    row = part(x.compacted(dim), dim, index + size if index < 0 else index, 1)
    return x.result(row.tensor.squeeze(dim), x.axes_with(dim))


@rule("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(operation: Operation, x: Padded, sizes: Sequence[Extent], dim: int = 0) -> list[Padded]:
    if sum(sizes) != x.shape[dim] or any(size < 0 for size in sizes):
        raise RuntimeError(f"the sizes {sizes} do not add up to {x.shape[dim]}")
    x = x.compacted(dim)
    return [part(x, dim, start, size) for start, size in zip(itertools.accumulate(sizes, initial=0), sizes)]


@rule("split.Tensor", "unsafe_split")
def split(operation: Operation, x: Padded, size: Extent, dim: int = 0) -> list[Padded]:
    total = x.shape[dim]
    if isinstance(size, int) and size < FEWEST_IN_CHUNK:  # the number of pieces is guarded
        x.require_full(dim)
    sizes: list[Extent] = []
    while total > size:
        sizes, total = [*sizes, size], total - size
    return split_with_sizes(operation, x, [*sizes, total], dim)


@rule("unbind.int")
def unbind(operation: Operation, x: Padded, dim: int = 0) -> list[Padded]:
    x.require_full(dim)
    return [x.result(row, x.axes_with(dim)) for row in x.tensor.unbind(dim)]


def _alike(pieces: Sequence[Padded], but: int | None = None) -> list[Padded]:
    for dim in range(pieces[0].rank):
        if dim != but:
            axis = common_axis(x.axes[dim] for x in pieces)
            pieces = [x.fitted(dim, axis) for x in pieces]
    return list(pieces)


@rule("stack")
def stack(operation: Operation, pieces: Sequence[Padded], dim: int = 0) -> Padded:
    pieces = _alike(pieces)
    dim, axes = range(pieces[0].rank + 1)[dim], pieces[0].axes
    return pieces[0].result(operation(pieces, dim), [*axes[:dim], len(pieces), *axes[dim:]])


@rule("cat")
def cat(operation: Operation, pieces: Sequence[Padded], dim: int = 0) -> Padded:
    """The pieces are joined with their padding, and then the gaps are closed."""
    dtype = functools.reduce(torch.promote_types, (x.tensor.dtype for x in pieces))
    # An empty vector goes with any shape, as where a cache of keys begins. Only its dtype counts.
    pieces = [x.holding(x.tensor.to(dtype)) for x in pieces if x.tensor.shape != (0,) or x.needs_grad]
    if len({x.rank for x in pieces}) > 1:
        raise NeedsExactSizes
    (dim,) = pieces[0].dims(dim)
    pieces = [x.compacted(dim) for x in _alike(pieces, but=dim)]
    first, axes = pieces[0], [x.axes[dim] for x in pieces]
    total = sum(axis.extent for axis in axes)
    joined = first.result(
        torch.cat([x.tensor for x in pieces], dim), first.axes_with(dim, sum(a.capacity for a in axes))
    )
    if all(axis.is_full for axis in axes[:-1]):
        return first.result(joined.tensor, first.axes_with(dim, total))
    positions = index = first.positions(min(highest(total), joined.axes[dim].capacity))
    for axis, end in zip(axes[:-1], itertools.accumulate(axis.extent for axis in axes)):
        if not axis.is_full:
            index = index + (positions >= first.scalar(end)) * first.scalar(axis.capacity - axis.extent)
    return joined.taken(dim, index, total)


@rule("flip")
def flip(operation: Operation, x: Padded, dims: Sequence[int]) -> Padded:
    for dim in x.dims(dims):
        if x.axes[dim].is_full:
            x = x.holding(x.tensor.flip(dim))
        else:
            last, axis = x.scalar(x.shape[dim] - 1), x.axes[dim].compacted()
            x = x.compacted(dim).taken(dim, last - x.positions(axis.capacity), axis)
    return x


@rule("roll")
def roll(operation: Operation, x: Padded, shifts: Sequence[Extent], dims: Sequence[int] = ()) -> Padded:
    if not dims:
        return view(operation, roll(operation, view(operation, x, [-1]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, x.dims(dims), strict=True):
        axis = x.axes[dim].compacted()
        if axis.is_full and isinstance(shift, int):
            x = x.holding(x.tensor.roll(shift, dim))
        elif axis.extent > 0:
            index = (x.positions(axis.capacity) - x.scalar(shift)) % x.scalar(axis.extent)
            x = x.compacted(dim).taken(dim, index, axis)
    return x


@rule("tril", "triu")
def triangle(operation: Operation, x: Padded, diagonal: Extent = 0) -> Padded:
    x = x.compacted((-2, -1))
    offsets = x.positions(x.axes[-1].capacity) - x.positions(x.axes[-2].capacity)[:, None]
    is_outside = offsets > x.scalar(diagonal) if operation.name == "tril" else offsets < x.scalar(diagonal)
    return x.holding(x.tensor.masked_fill(is_outside, 0))


@rule("diagonal")
def diagonal(operation: Operation, x: Padded, offset: int = 0, first: int = 0, second: int = 1) -> Padded:
    dims = x.dims((first, second))
    x = x.compacted(dims)
    count = max(0, min(x.shape[first] + min(offset, 0), x.shape[second] - max(offset, 0)))
    others = [axis for dim, axis in enumerate(x.axes) if dim not in dims]
    return x.result(operation(x, offset, first, second), [*others, count])


def _sides(x: Padded, padding: Sequence[Extent]) -> list[tuple[int, Extent, Extent]]:
    """Each axis that grows or shrinks, and by how much at its two ends."""
    sides = zip(range(x.rank - 1, -1, -1), padding[::2], padding[1::2])
    return [side for side in sides if not all(isinstance(size, int) and size == 0 for size in side[1:])]


@rule("constant_pad_nd")
def constant_pad(operation: Operation, x: Padded, padding: Sequence[Extent], value: Any = 0) -> Padded:
    for dim, before, after in _sides(x, padding):
        x, size = x.compacted(dim), x.shape[dim]
        total = before + size + after
        if total < 0 or before + size < 0 or size + after < 0:
            raise RuntimeError(f"the padding {padding} takes away more than there is")
        source = x.positions(highest(total)) - x.scalar(before)
        if isinstance(before, int):
            moved = torch.constant_pad_nd(x.tensor, [0, 0] * (x.rank - 1 - dim) + [before, 0])
            y = x.result(resized(moved, dim, len(source)), x.axes_with(dim, total)).grad_masked(dim)
        else:
            y = x.taken(dim, source, total)
        is_outside = (source < 0) | (source >= x.scalar(size))
        x = y.holding(y.tensor.masked_fill(is_outside.view(-1, *[1] * (x.rank - 1 - dim)), value))
    return x


@rule(*(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def edge_pad(operation: Operation, x: Padded, padding: Sequence[Extent]) -> Padded:
    reflects = operation.name.startswith("reflection")
    for dim, before, after in _sides(x, padding):
        x, size = x.compacted(dim), x.shape[dim]
        if min(before, after) < 0 or size < 1 or (reflects and max(before, after) >= size):
            raise NeedsExactSizes
        total, last = before + size + after, x.scalar(size - 1)
        source = x.positions(highest(total)) - x.scalar(before)
        index = last - (last - source.abs()).abs() if reflects else source.clamp(min=0).clamp(max=last)
        x = x.taken(dim, index, total)
    return x
