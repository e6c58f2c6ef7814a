"""Rules for operators whose results have a size that depends on their operands' values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....onnx_io.torch_calls import Args, Kwargs
from ..axes import Axis
from ..extents import Extent, highest
from ..padded import NeedsExactSizes, Padded, broadcast_axes
from ..sizes import ShapeEnv
from .table import Operation, rule

aten = torch.ops.aten


def _both(*names: str) -> set[Any]:
    return {getattr(owner, name) for name in names for owner in (torch, Tensor)}


_SELECTING = _both("nonzero", "argwhere", "masked_select", "bincount")
_REPEATING = _both("repeat_interleave")
_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.arange}
_FACTORY_METHODS = {Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty}


def _is_mask(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bool and x.dim() > 0


def may_size_by_values(function: Any, args: Args, kwargs: Kwargs) -> bool:
    if function is Tensor.__getitem__:
        return any(map(_is_mask, args[1] if isinstance(args[1], tuple) else args[1:]))
    if function is torch.where:
        return len(args) + len(kwargs) == 1
    if function in _REPEATING:
        repeats = kwargs.get("repeats", args[min(1, len(args) - 1)])
        return isinstance(repeats, Tensor) and kwargs.get("output_size") is None
    return function in _SELECTING


def with_sizes_read(sizes: ShapeEnv, function: Any, args: Args) -> Args:
    """Torch takes a scalar tensor for a size, as in `torch.zeros(index.max() + 1)`."""

    def read(x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(read, x))
        is_size = isinstance(x, Tensor) and x.dtype == torch.int64 and not x.dim()
        return sizes.for_python(sizes.of_scalar(x)) if is_size else x

    if function in _FACTORIES:
        return read(args)
    return (args[0], *read(args[1:])) if function in _FACTORY_METHODS else args


def _is_known_early(operation: Operation, x: Padded) -> bool:
    """Whether the values are known before the program runs, so that the size that they give can be exact."""
    return x.is_full and operation.trace.is_known_early(x.tensor)


def _chosen(operation: Operation, mask: Padded) -> list[Padded]:
    """For each axis of a mask, the positions of its true elements."""
    if not mask.tensor.numel():
        return operation.whole([mask.positions(0)] * mask.rank)
    if _is_known_early(operation, mask):
        return operation.whole(list(mask.tensor.nonzero().unbind(1)))
    flat, is_chosen = Axis.joined(mask.axes), mask.masked(fill=False).flatten()
    count = operation.sizes.counted(is_chosen.sum(), flat.extent)
    room = highest(count)
    places = (is_chosen.cumsum(0) - 1).clamp(0, max(room - 1, 0))
    found = places.new_zeros(max(room, 1)).scatter_add(0, places, mask.positions(flat.capacity) * is_chosen)
    found = found[:room].clamp(max=flat.capacity - 1)  # positions add up if the count outgrows its capacity
    coordinates = []
    for axis in reversed(mask.axes):
        position, found = found % axis.capacity, found // axis.capacity
        coordinates.append(mask.result(position if axis.is_compact else mask.order(axis)[position], [count]))
    return coordinates[::-1]


def _positions(operation: Operation, mask: Padded) -> list[Padded]:
    """A mask that is used again, or computed again, gives the same extent again."""
    sizes, value, layout = operation.sizes, operation.trace.value_of(mask.tensor), [x.key for x in mask.axes]
    for earlier, its_layout, positions in sizes.selections:
        if its_layout == layout and sizes.equivalence.holds(earlier, value):
            return positions
    positions = _chosen(operation, mask.holding(mask.tensor.detach().bool()))
    sizes.selections.append((value, layout, positions))
    return positions


def require_fit(x: Padded, dim: int, mask: Padded) -> None:
    sizes = x.shape[dim : dim + mask.rank]
    if len(sizes) != mask.rank or any(a != b for a, b in zip(sizes, mask.shape)):
        raise IndexError(f"a mask of shape {mask.shape} does not match a tensor of shape {x.shape}")


def without_mask(
    operation: Operation, x: Padded, index: Padded | None, indices: Sequence[Padded | None]
) -> Sequence[Padded | None]:
    """One of `indices` into `x`. For a mask, these are the positions that it picks along each of its axes."""
    if index is None or not _is_mask(index.tensor):
        if index is not None and index.tensor.dtype in (torch.bool, torch.uint8):
            raise NeedsExactSizes
        return [index]
    before = indices[: next(i for i, other in enumerate(indices) if other is index)]
    require_fit(x, sum(y.rank if y is not None and _is_mask(y.tensor) else 1 for y in before), index)
    return _positions(operation, index)


@rule("nonzero", always=True)
def nonzero(operation: Operation, x: Padded) -> Padded:
    if not x.rank:
        return operation.whole(x.tensor.new_zeros((int(x.tensor != 0), 0), dtype=torch.int64))
    return operation.other(aten.stack.default, _positions(operation, x), 1)


@rule("masked_select", always=True)
def masked_select(operation: Operation, x: Padded, mask: Padded) -> Padded:
    if mask.tensor.dtype != torch.bool:
        raise RuntimeError("masked_select takes a mask of bools")
    shape = [axis.extent for axis in broadcast_axes([x.axes, mask.axes])] or [1]
    x, mask = (y if y.shape == shape else operation.other(aten.expand.default, y, shape) for y in (x, mask))
    return operation.other(aten.index.Tensor, x, [mask])


@rule("bincount", always=True)
def bincount(operation: Operation, x: Padded, weights: Padded | None = None, least: Extent = 0) -> Padded:
    is_plain = x.rank == 1 and x.tensor.numel() and not x.tensor.is_floating_point()
    if not is_plain or (_is_known_early(operation, x) and weights is None and isinstance(least, int)):
        x.require_full(None)
        return operation.whole(operation(x, weights, least))
    bins = x.masked().long()
    x.trace.check(bins >= 0, RuntimeError, "bincount only supports 1-d non-negative integral inputs.")
    size = operation.sizes.of_scalar((x.masked(fill=0).long().max() + 1).clamp(min=x.scalar(least)))
    if not x.shape[0] > 0:
        raise NeedsExactSizes
    added = x.holding(torch.ones_like(bins)) if weights is None else weights.fitted(0, x.axes[0])
    amounts = added.masked().detach()
    amounts = amounts if weights is None or amounts.dtype == torch.float32 else amounts.double()
    room = highest(size)
    return x.result(amounts.new_zeros(room).index_add(0, bins.clamp(0, room - 1), amounts), [size])


@rule("repeat_interleave.Tensor", always=True)
def repeat_interleave(operation: Operation, repeats: Padded, output_size: Extent | None = None) -> Padded:
    """For each element of the result, the position of the element that it repeats."""
    if repeats.is_full and (isinstance(output_size, int) or _is_known_early(operation, repeats)):
        return operation.whole(operation(repeats, output_size=output_size))
    repeats, check = repeats.compacted(), operation.trace.check
    counts = repeats.masked()
    check(counts >= 0, RuntimeError, "repeats can not be negative")
    total = operation.sizes.of_scalar(counts.sum()) if output_size is None else output_size
    check(counts.sum() == repeats.scalar(total), RuntimeError, "output_size is not the sum of the repeats")
    room = highest(total)
    ends = counts.new_zeros(room + 1).index_add(0, counts.cumsum(0).clamp(0, room), torch.ones_like(counts))
    return repeats.result(ends[:room].cumsum(0).to(counts.dtype), [total])
