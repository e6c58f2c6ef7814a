"""Rules for convolution, pooling and resizing. Padding is filled with what the operator sees past an edge."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...aten_rules.layers import per_axis
from ..axes import Axis
from ..extents import Extent, highest
from ..padded import NeedsExactSizes, Padded, least, resized
from ..symbolic import from_torch
from .reductions import widened
from .table import REWRITTEN, UNKNOWN, Operation, rule

aten = torch.ops.aten


def _window_count(size: Extent, span: int, stride: int, padding: int, ceil_mode: bool = False) -> Extent:
    room = size + 2 * padding - span + (stride - 1 if ceil_mode else 0)
    if room < 0 or size < 1:
        raise RuntimeError(f"a window of {span} does not fit a size of {size}")
    count = room // stride + 1
    starts_outside = ceil_mode and stride + padding > span and (count - 1) * stride >= size + padding
    return count - 1 if starts_outside else count


@rule("convolution")
def convolution(
    operation: Operation, x: Padded, weight: Padded, bias: Padded | None, *geometry: Any
) -> Padded:
    strides, paddings, dilations, transposed, extras, _ = geometry
    x.require_full(1)
    weight.require_full(None)
    x, rank = x.compacted(range(2, x.rank)), x.rank - 2
    options = [per_axis(option, rank) for option in (strides, paddings, dilations, extras)]
    sizes = []
    for size, width, stride, padding, dilation, extra in zip(x.shape[2:], weight.shape[2:], *options):
        span = dilation * (width - 1) + 1
        grown = (size - 1) * stride - 2 * padding + span + extra
        if transposed and (grown < 1 or size < 1):
            raise NeedsExactSizes
        sizes.append(grown if transposed else _window_count(size, span, stride, padding))
    y = operation(x.masked(), weight, bias, *geometry)
    return x.result(y, [x.axes[0], y.shape[1], *sizes]).grad_masked()


def _pooled_sizes(x: Padded, rank: int, ceil_mode: bool, *options: Any) -> list[Extent]:
    """`options` are the kernel's size, the stride, the padding and the dilation."""
    return [
        _window_count(size, dilation * (width - 1) + 1, stride, padding, ceil_mode)
        for size, width, stride, padding, dilation in zip(
            x.shape[-rank:], *(per_axis(y, rank) for y in options)
        )
    ]


def _spatial(operation: Operation, x: Padded) -> tuple[Padded, range]:
    dims = range(x.rank - (3 if "3d" in operation.name else 1 if "1d" in operation.name else 2), x.rank)
    return x.compacted(dims), dims


@rule("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    operation: Operation,
    x: Padded,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Padded, Padded]:
    x, dims = _spatial(operation, x)
    sizes = _pooled_sizes(x, len(dims), ceil_mode, kernel, stride or kernel, padding, dilation)
    y, where = operation(x.masked(dims, least(x.tensor.dtype)), kernel, stride, padding, dilation, ceil_mode)
    flat = x.result(x.tensor.flatten(dims[0]), [*x.axes[: dims[0]], Axis.joined(x.axes[dims[0] :])])
    where = where if flat.axes[-1].is_compact else x.order(flat.axes[-1])[where.clamp(min=0)]
    axes = [*x.axes[: dims[0]], *sizes]
    return x.result(y, axes).grad_masked(dims), x.result(where, axes)


@rule("avg_pool2d", "avg_pool3d")
def average_pool(
    operation: Operation,
    x: Padded,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Padded:
    x, dims = _spatial(operation, x)
    sizes = _pooled_sizes(x, len(dims), ceil_mode, kernel, stride or kernel, padding, 1)
    is_padded = any(per_axis(padding, 1))
    has_one_divisor = divisor is not None or not (ceil_mode or (is_padded and not counts_padding))
    y = operation(widened(x).masked(dims), kernel, stride, padding, ceil_mode, counts_padding, divisor)
    if not has_one_divisor and (is_real := x.is_real(dims)) is not None:
        if is_padded and counts_padding:
            raise NeedsExactSizes
        ones = is_real.expand(1, *x.tensor.shape[dims[0] :]).to(y.dtype)
        y = y / operation(ones, kernel, stride, padding, ceil_mode, counts_padding).clamp(min=1e-4)
    return x.result(y.to(x.tensor.dtype), [*x.axes[: dims[0]], *sizes]).grad_masked(dims)


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_pool(operation: Operation, x: Padded, sizes: Sequence[Extent]) -> Any:
    x, dims = _spatial(operation, x)
    is_max = "max" in operation.name
    if not all(isinstance(size, int) for size in sizes):
        raise NeedsExactSizes
    if all(x.axes[dim].is_full for dim in dims):
        found = operation(x, sizes)
        results = [x.result(y, [*x.axes[: dims[0]], *sizes]) for y in (found if is_max else [found])]
        return tuple(results) if is_max else results[0]
    y = x if is_max else widened(x)
    for dim, count in reversed(list(zip(dims, sizes))):  # so that of equal maxima the first one is taken
        y = _pooled_along(y, dim, count, is_max)
    return (y, UNKNOWN) if is_max else y.holding(y.tensor.to(x.tensor.dtype))


def _pooled_along(x: Padded, dim: int, count: Any, is_max: bool) -> Padded:
    size, cells = x.scalar(x.shape[dim]), x.positions(count)[:, None]
    positions = x.positions(x.axes[dim].capacity)
    is_inside = (positions >= cells * size // count) & (positions < ((cells + 1) * size + count - 1) // count)
    rows = x.tensor.movedim(dim, -1).unsqueeze(-2)
    if is_max:
        pooled = rows.masked_fill(~is_inside, least(rows.dtype)).max(-1).values
    else:
        pooled = rows.masked_fill(~is_inside, 0).sum(-1) / is_inside.sum(-1)
    return x.result(pooled.movedim(-1, dim), x.axes_with(dim, count))


@rule(*(f"upsample_nearest{rank}d.default" for rank in (1, 2, 3)))
@rule(*(f"_upsample_nearest_exact{rank}d.default" for rank in (1, 2, 3)))
@rule("upsample_linear1d.default", "upsample_bilinear2d.default", "upsample_trilinear3d.default")
def upsample(operation: Operation, x: Padded, sizes: Sequence[Extent], *options: Any) -> Padded:
    """A changing axis may grow by a whole factor. Its last element is repeated, as it is at an edge."""
    x, dims = _spatial(operation, x)
    capacities = []
    for dim, size in zip(dims, sizes):
        axis = x.axes[dim]
        if axis.is_full and isinstance(size, int):
            capacities.append(size)
            continue
        factor = size // axis.extent
        aligns_corners = any(option is True for option in options)
        if not isinstance(factor, int) or factor < 1 or size != factor * axis.extent or aligns_corners:
            raise NeedsExactSizes
        capacities.append(factor * axis.capacity)
        if "linear" in operation.name:
            last = x.positions(axis.capacity).clamp(max=x.scalar(axis.extent - 1))
            x = x.holding(x.tensor.index_select(dim, last))
    return x.result(operation(x, capacities, *options), [*x.axes[: dims[0]], *sizes]).grad_masked(dims)


@rule("unfold")
def unfold(operation: Operation, x: Padded, dim: int, span: int, step: int) -> Padded:
    x = x.compacted(dim)
    count = _window_count(x.shape[dim], span, step, 0)
    y = operation(x, dim, span, step)
    (dim,) = x.dims(dim)
    y = resized(y, dim, min(y.shape[dim], highest(count)))
    return x.result(y, [*x.axes_with(dim, count), span]).grad_masked(dim)


# Torch's own versions of these functions ask for plain sizes.

_UPSAMPLERS = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}
_UPSAMPLERS |= {mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear")}


def _interpolate(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    rank = x.dim() - 2
    wanted = size if scale_factor is None else scale_factor
    each = list(wanted) if isinstance(wanted, list | tuple) else [wanted] * rank
    is_whole = size is not None or all(isinstance(y, int | float) and y == int(y) for y in each)
    is_plain = mode in _UPSAMPLERS and not (antialias or recompute_scale_factor) and len(each) == rank
    name = f"{_UPSAMPLERS.get(mode)}{rank}d"
    corners = [bool(align_corners)] if "linear" in mode else []
    is_valid = hasattr(aten, name) and (size is None) != (scale_factor is None)
    if not (is_whole and is_plain and is_valid and (corners or align_corners is None)):
        return F.interpolate(x, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    sizes = each if size is not None else [old * int(factor) for old, factor in zip(x.shape[2:], each)]
    return getattr(aten, name).default(x, sizes, *corners)


def _unfold(x: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    options = [per_axis(option, 2) for option in (kernel_size, dilation, padding, stride)]
    if x.dim() != 4:
        return F.unfold(x, kernel_size, dilation, padding, stride)
    for dim, width, gap, border, step in zip((2, 3), *options):
        x = F.pad(x, [0, 0] * (x.dim() - 1 - dim) + [border, border])
        x = x.unfold(dim, gap * (width - 1) + 1, step)[..., ::gap]
    return x.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3).clone()


def _with_a_second_axis(function: Callable[..., Tensor], **neutral: int) -> Callable[..., Any]:
    """A function of one spatial axis, by the one for two. `neutral` has its options for the added axis."""

    def rewritten(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(neutral, args)) | kwargs
        for name in neutral.keys() & options.keys():
            if options[name] is not None and options[name] != []:
                options[name] = [neutral[name], *per_axis(from_torch(options[name]), 1)]
        leading = [options.pop(name) for name in list(neutral)[: len(args)]]
        y = function(x.unsqueeze(-2), *leading, *args[len(neutral) :], **options)
        return y.squeeze(-2) if isinstance(y, Tensor) else tuple(z.squeeze(-2) for z in y)

    return rewritten


def _max_pool2d(x: Tensor, kernel_size: Any, stride: Any = None, *args: Any, **kwargs: Any) -> Any:
    wants_positions = kwargs.pop("return_indices", False)
    results = aten.max_pool2d_with_indices.default(x, kernel_size, stride or [], *args, **kwargs)
    return results if wants_positions else results[0]


_max_pool1d = _with_a_second_axis(_max_pool2d, kernel_size=1, stride=1, padding=0, dilation=1)
REWRITTEN.update(
    {
        F.interpolate: _interpolate,
        F.unfold: _unfold,
        F.max_pool1d: _max_pool1d,
        torch.max_pool1d: _max_pool1d,
        F.avg_pool1d: _with_a_second_axis(F.avg_pool2d, kernel_size=1, stride=1, padding=0),
        F.adaptive_avg_pool1d: _with_a_second_axis(F.adaptive_avg_pool2d, output_size=1),
        F.adaptive_max_pool1d: _with_a_second_axis(F.adaptive_max_pool2d, output_size=1),
    }
)
