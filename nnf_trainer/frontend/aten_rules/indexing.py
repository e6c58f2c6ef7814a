"""Reads and writes at computed positions. Each checks its indices, and hands on none that is negative."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...graph.ir import Scalar, Shape, broadcast_shapes
from ...graph.ops import inverse, resized
from ...onnx_io.values import (
    Value,
    ValueLike,
    cast,
    emit,
    equal,
    expand,
    iota,
    lifted,
    permute,
    reduce,
    reshape,
    sliced,
    take,
    unsqueeze,
    where,
)
from .table import Site, rule

Indices = Sequence[Value | None]


def checked(
    site: Site, index: Value, size: int, user: str, wraps: bool = False, error: type[Exception] = IndexError
) -> Value:
    """Checked positions along an axis of `size`. If it `wraps`, negative ones count back."""
    index = cast(index, torch.int64)
    low = -size if wraps else 0
    message = f"index out of range: {user} takes indices from {low} to {size - 1}"
    site.check((index >= low) & (index < size), error, message)
    return where(index < 0, index + size, index) if wraps else index


def _with_an_axis(x: Value) -> Value:
    return x if x.rank else unsqueeze(x, 0)


@rule("index_select.default")
def index_select(site: Site, x: Value, axis: int, index: Value) -> Value:
    x = _with_an_axis(x)
    return take(x, checked(site, index, x.shape[axis], "index_select"), axis)


def _cropped(x: Value, shape: Shape, but: int | None = None) -> Value:
    """The leading part of `x` that has `shape`. The axis `but` stays whole."""
    for axis, size in enumerate(shape):
        if axis != but:
            x = sliced(x, axis, range(size))
    return x


@rule("gather.default")
def gather(site: Site, x: Value, axis: int, index: Value, sparse_grad: bool = False) -> Value:
    if not index.size:
        return NotImplemented
    x, index = _with_an_axis(x), _with_an_axis(index)
    axis %= x.rank
    inputs = [_cropped(x, index.shape, but=axis), checked(site, index, x.shape[axis], "gather")]
    return emit("GatherElements", inputs, index.shape, axis=axis)


def _scatter(site: Site, x: Value, axis: int, index: Value, source: ValueLike, reduction: str) -> Value:
    x, index = _with_an_axis(x), _with_an_axis(index)
    spans_the_other_axes = resized(x.shape, axis) == resized(index.shape, axis)
    if not index.size or not spans_the_other_axes:
        return NotImplemented
    if isinstance(source, Value):
        source = _cropped(_with_an_axis(source), index.shape)
    index = checked(site, index, x.shape[axis], "scatter")
    inputs = [x, index, expand(lifted(source, x.dtype), index.shape)]
    return emit("ScatterElements", inputs, x.shape, axis=axis % x.rank, reduction=reduction)


@rule("scatter.src", "scatter.value")
def scatter(site: Site, x: Value, axis: int, index: Value, source: ValueLike) -> Value:
    return _scatter(site, x, axis, index, source, "none")


@rule("scatter_add.default")
def scatter_add(site: Site, x: Value, axis: int, index: Value, source: Value) -> Value:
    return NotImplemented if x.dtype == torch.bool else _scatter(site, x, axis, index, source, "add")


@rule("index_add.default")
def index_add(site: Site, x: Value, axis: int, index: Value, source: Value, alpha: Scalar = 1) -> Value:
    x, source = _with_an_axis(x), _with_an_axis(source)
    column = reshape(index, resized((1,) * x.rank, axis, index.size))
    scaled = source if alpha == 1 else source * alpha
    return scatter_add(site, x, axis, expand(column, source.shape), scaled)


@rule("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(site: Site, x: Value, axis: int, index: Value, value: ValueLike) -> Value:
    x = _with_an_axis(x)
    size = x.shape[axis]
    index = reshape(checked(site, index, size, "index_fill", wraps=True), (index.size, 1))
    hits = reduce("ReduceSum", cast(equal(index, iota(size)), torch.int32), 0)
    is_filled = reshape(hits > 0, resized((1,) * x.rank, axis, size))
    return where(is_filled, lifted(value, x.dtype), x)


@dataclass(frozen=True)
class _Selection:
    """Advanced indexing, reduced to one index along one axis."""

    order: list[int]  # brings the indexed axes together
    axis: int
    merged: Value  # the tensor in that order, with those axes merged into `axis`
    index: Value


def _selection(site: Site, x: Value, indices: Indices) -> _Selection:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    others = [axis for axis in range(x.rank) if axis not in given]
    # As in NumPy, the indices' axes take the place of adjacent indexed axes, and otherwise come first.
    are_adjacent = max(given) - min(given) == len(given) - 1
    first = min(given) if are_adjacent else 0
    order = [*others[:first], *given, *others[first:]]
    shape = [x.shape[axis] for axis in others]
    shape.insert(first, math.prod(x.shape[axis] for axis in given))
    flat: Value | None = None
    for axis, index in given.items():
        index = checked(site, index, x.shape[axis], f"axis {axis} of an indexed tensor", wraps=True)
        flat = index if flat is None else flat * x.shape[axis] + index
    assert flat is not None
    return _Selection(order, first, reshape(permute(x, order), shape), flat)


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@rule("index.Tensor", "_unsafe_index.Tensor")
def index(site: Site, x: Value, indices: Indices) -> Value:
    if not x.size or any(map(_is_mask, indices)):
        return NotImplemented
    selection = _selection(site, x, indices)
    return take(selection.merged, selection.index, selection.axis)


def _put(site: Site, x: Value, indices: Indices, source: Value, reduction: str) -> Value:
    selection = _selection(site, x, indices)
    merged, axis, count = selection.merged, selection.axis, selection.index.size
    if not count:
        return x
    shape = resized(merged.shape, axis, *selection.index.shape)
    source = expand(cast(source, x.dtype), broadcast_shapes(source.shape, shape))
    source = reshape(source, resized(merged.shape, axis, count))
    column = reshape(selection.index, resized((1,) * merged.rank, axis, count))
    inputs = [merged, expand(column, source.shape), source]
    result = emit("ScatterElements", inputs, merged.shape, axis=axis, reduction=reduction)
    unmerged = reshape(result, [x.shape[axis] for axis in selection.order])
    return permute(unmerged, inverse(selection.order))


def _put_under_mask(x: Value, axis: int, mask: Value, source: Value, adds: bool) -> Value:
    """`x[:, mask] = source`, for a mask that starts at `axis`, if every selected place gets the same."""
    trailing = x.rank - axis - mask.rank
    leading = max(source.rank - trailing, 0)
    differs_between_places = math.prod(source.shape[:leading]) > 1
    if differs_between_places:
        return NotImplemented
    mask = reshape(cast(mask, torch.bool), (*mask.shape, *[1] * trailing))
    source = reshape(cast(source, x.dtype), source.shape[leading:])
    return where(mask, x + source if adds else source, x)


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(site: Site, x: Value, indices: Indices, source: Value, adds: bool = False, *_: Any) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not x.size or (adds and x.dtype == torch.bool):
        return NotImplemented
    if not any(map(_is_mask, indices)):
        return _put(site, x, indices, source, "add" if adds else "none")
    if len(given) > 1:
        return NotImplemented
    axis, mask = given[0]
    return _put_under_mask(x, axis, mask, source, adds)
