"""Rules for operators that read or write at given positions. An index's padding is given a harmless one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..axes import Axis
from ..padded import NeedsExactSizes, Padded, broadcast_axes, resized
from . import selections
from .table import Operation, rule

aten = torch.ops.aten


def positions_in(
    x: Padded, dim: int, index: Padded, wraps: bool = False, error: type[Exception] = IndexError
) -> Tensor:
    """Where the elements that `index` names lie along `dim`. Its padding names the first."""
    axis, positions = x.axes[dim], index.masked()
    if not (index.is_full or axis.extent > 0):
        raise NeedsExactSizes
    if axis.is_full:  # the operator checks them itself
        return positions
    size = x.scalar(axis.extent)
    positions = torch.where(positions < 0, positions + size, positions) if wraps else positions
    x.trace.check((positions >= 0) & (positions < size), error, f"index out of range along dimension {dim}")
    return positions if axis.is_compact else x.located(axis, positions)


@rule("index_select")
def index_select(operation: Operation, x: Padded, dim: int, index: Padded) -> Padded:
    y = operation(x, dim, positions_in(x, dim, index))
    return x.result(y, x.axes_with(dim, index.axes[0] if index.rank else 1)).grad_masked(dim)


@rule("embedding")
def embedding(
    operation: Operation,
    table: Padded,
    index: Padded,
    padding_index: int = -1,
    by_frequency: bool = False,
    sparse: bool = False,
) -> Padded:
    if by_frequency or sparse:  # then it would matter that the padding looks up a row
        raise NeedsExactSizes
    table = table.compacted(0)
    rows = operation(table, positions_in(table, 0, index), padding_index)
    return table.result(rows, [*index.axes, table.axes[1]]).grad_masked(range(index.rank))


def _within(x: Padded, dim: int | None, index: Padded) -> tuple[Padded, Padded]:
    """Both, with `index` no larger than `x` along all axes but `dim`, and laid out alike."""
    for other in set(range(x.rank)) - {dim}:
        if x.axes[other].key == index.axes[other].key:
            continue
        if index.shape[other] > x.shape[other]:
            raise RuntimeError(f"an index of shape {index.shape} is too large for a tensor of {x.shape}")
        x, index = x.compacted(other), index.compacted(other)
        room = min(x.axes[other].capacity, index.axes[other].capacity)
        index = index.fitted(other, Axis.of(index.shape[other], room))
    return x, index


@rule("gather")
def gather(operation: Operation, x: Padded, dim: int, index: Padded, sparse_grad: bool = False) -> Padded:
    if sparse_grad or x.rank != index.rank:
        raise NeedsExactSizes
    (dim,) = x.dims(dim)
    x, index = _within(x, dim, index)
    return index.holding(operation(x, dim, positions_in(x, dim, index, error=RuntimeError))).grad_masked()


def _write_at(
    x: Padded, dim: int, index: Padded, positions: Tensor, write: Callable[[Tensor, Tensor], Tensor]
) -> Padded:
    """`write(x, positions)`, where the padding of `index` writes to a spare element that is then dropped."""
    spare, is_real = x.axes[dim].capacity, index.is_real()
    if is_real is None:
        return x.holding(write(x.tensor, positions))
    if x.axes[dim].is_full:
        x.trace.check(positions < spare, IndexError, f"index out of range along dimension {dim}")
    written = write(resized(x.tensor, dim, spare + 1), torch.where(is_real, positions, spare))
    return x.holding(resized(written, dim, spare))


@rule("scatter", "scatter_add", "scatter_reduce")
def scatter(
    operation: Operation, x: Padded, dim: int, index: Padded, source: Any, *args: Any, **kwargs: Any
) -> Padded:
    if x.rank != index.rank:
        raise NeedsExactSizes
    (dim,) = x.dims(dim)
    if type(source) is Padded:
        for other in range(x.rank):
            if source.axes[other].key != index.axes[other].key:
                source = operation.other(aten.slice.Tensor, source, other, 0, index.shape[other])
    x, index = _within(x, dim, index)
    if type(source) is Padded:
        for other, axis in enumerate(index.axes):
            source = source.fitted(other, axis)
        source = source.masked()
    positions = positions_in(x, dim, index, error=RuntimeError)
    if operation.name == "scatter_add":
        return x.holding(operation(x, dim, positions, source))
    return _write_at(x, dim, index, positions, lambda y, at: operation(y, dim, at, source, *args, **kwargs))


@rule("index_add", "index_copy", "index_reduce", "index_fill.int_Scalar")
def index_write(
    operation: Operation, x: Padded, dim: int, index: Padded, source: Any, *args: Any, **kwargs: Any
) -> Padded:
    if not index.rank or not x.rank:
        raise NeedsExactSizes
    (dim,) = x.dims(dim)
    if type(source) is Padded:
        for other, axis in enumerate(x.axes):
            source = source.fitted(other, index.axes[0] if other == dim else axis)
        source = source.masked(dim)
    positions = positions_in(x, dim, index, wraps=operation.name == "index_fill")
    if operation.name == "index_add":
        return x.holding(operation(x, dim, positions, source, **kwargs))
    if operation.name == "index_fill":
        positions = positions.where(positions >= 0, positions + x.axes[dim].capacity)
    return _write_at(x, dim, index, positions, lambda y, at: operation(y, dim, at, source, *args, **kwargs))


class _Subscript:
    """The index tensors of `x[a, :, b]`, broadcast together, and the axes of what they select."""

    def __init__(self, operation: Operation, x: Padded, indices: Sequence[Padded | None]) -> None:
        indices = [y and y.holding(y.tensor.to(x.tensor.device)) for y in indices]  # they may be on the host
        indices = [y for index in indices for y in selections.without_mask(operation, x, index, indices)]
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        self.dims = list(given)
        shared = broadcast_axes(index.axes for index in given.values())
        self.indices = {dim: index.aligned(shared) for dim, index in given.items()}
        self.positions = [
            positions_in(x, dim, self.indices[dim], wraps=True) if dim in given else None
            for dim in range(len(indices))
        ]
        are_together = self.dims == list(range(self.dims[0], self.dims[-1] + 1))
        others = [axis for dim, axis in enumerate(x.axes) if dim not in given]
        first = self.dims[0] if are_together else 0
        self.axes = [*others[:first], *shared, *others[first:]]  # of what is read or written
        self.shared, self.shared_dims = shared, range(first, first + len(shared))


@rule("index.Tensor", always=True)
def index(operation: Operation, x: Padded, indices: Sequence[Padded | None]) -> Padded:
    subscript = _Subscript(operation, x, indices)
    return x.result(operation(x, subscript.positions), subscript.axes).grad_masked(subscript.shared_dims)


@rule("index_put")
def index_put(
    operation: Operation,
    x: Padded,
    indices: Sequence[Padded | None],
    values: Padded,
    accumulate: bool = False,
) -> Padded:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].tensor.dtype == torch.bool and not values.rank and not accumulate:
        dim, mask = given[0]
        selections.require_fit(x, dim, mask)
        trailing = [1] * (x.rank - dim - mask.rank)
        mask = mask.result(mask.tensor.view(*mask.tensor.shape, *trailing), [*mask.axes, *trailing])
        return operation.other(aten.masked_fill.Tensor, x, mask, values)
    subscript = _Subscript(operation, x, indices)
    while values.rank > len(subscript.axes):
        if not values.axes[0].is_one:
            raise RuntimeError(f"values of shape {values.shape} do not fit the elements that are indexed")
        values = operation.other(aten.squeeze.dim, values, 0)
    written = values.aligned(subscript.axes).tensor.expand([axis.capacity for axis in subscript.axes])
    written = x.result(written, subscript.axes).masked(subscript.shared_dims)
    if accumulate:
        return x.holding(operation(x, subscript.positions, written, True))
    dim, positions = subscript.dims[0], subscript.positions
    first: Any = positions[dim]
    first = first.where(first >= 0, first + x.axes[dim].capacity)
    everywhere = x.result(first.expand([axis.capacity for axis in subscript.shared]), subscript.shared)
    x.trace.check(first >= 0, IndexError, f"index out of range along dimension {dim}")
    before, after = positions[:dim], positions[dim + 1 :]
    return _write_at(
        x, dim, everywhere, everywhere.tensor, lambda y, at: operation(y, [*before, at, *after], written)
    )


@rule("bucketize.Tensor")
def bucketize(operation: Operation, x: Padded, boundaries: Padded, **options: Any) -> Padded:
    return operation.other(aten.searchsorted.Tensor, boundaries, x, **options)


@rule("searchsorted.Tensor")
def searchsorted(operation: Operation, rows: Padded, x: Padded, **options: Any) -> Padded:
    """Makes the same bisection as torch over the real elements, so even an unsorted row gives its result."""
    if options.get("sorter") is not None or not x.rank:
        raise NeedsExactSizes
    for dim in range(rows.rank - 1):
        rows = rows.fitted(dim, x.axes[dim])
    if rows.axes[-1].is_full:
        return x.holding(operation(rows.tensor.contiguous(), x.tensor.contiguous(), **options))
    rows, wanted = rows.compacted(-1), x.tensor.detach()
    table, capacity = rows.tensor.detach().expand(*wanted.shape[:-1], -1), rows.axes[-1].capacity
    is_past = torch.gt if options.get("right") or options.get("side") == "right" else torch.ge
    low = torch.zeros_like(wanted, dtype=torch.int64)
    high = low + rows.scalar(rows.shape[-1])
    for _ in range(capacity.bit_length()):
        middle = (low + high) // 2
        goes_left = is_past(table.gather(-1, middle.clamp(max=capacity - 1)), wanted) | (low == high)
        low, high = low.where(goes_left, middle + 1), middle.where(goes_left, high)
    return x.holding(low.int() if options.get("out_int32") else low)
