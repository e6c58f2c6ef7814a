"""Rules for operators that read along some axes. Padding is filled with a value that changes no result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....onnx_io import torch_calls
from ....onnx_io.values import arithmetic_dtype
from ....support.private.dispatch import schema
from ..padded import NeedsExactSizes, Padded, greatest, least
from .table import Operation, rule

aten = torch.ops.aten
Neutral = Callable[[torch.dtype], Any]

# For each operator, what it can be given in the padding. None says that the axes must have none.
_NEUTRAL: dict[str, Neutral | None] = {
    **dict.fromkeys(("sum", "nansum", "any", "_is_any_true", "count_nonzero", "cumsum"), lambda dtype: 0),
    **dict.fromkeys(("prod", "all", "_is_all_true", "cumprod"), lambda dtype: 1),
    **dict.fromkeys(("amax", "argmax", "max.dim", "max.default", "cummax"), least),
    **dict.fromkeys(("amin", "argmin", "min.dim", "min.default", "cummin"), greatest),
    **dict.fromkeys(("logsumexp", "logcumsumexp", "_softmax", "_log_softmax", "_safe_softmax"), least),
    **dict.fromkeys(("kthvalue", "median", "nanmedian", "mode", "aminmax", "glu"), None),
}
_KEEPS_ITS_AXES = ("cum", "logcum", "_softmax", "_log_softmax", "_safe_softmax", "sort")  # how names begin
_NEEDS_AN_ELEMENT = ("amax", "amin", "argmax", "argmin", "max", "min")
_GIVES_POSITIONS = ("argmax", "argmin", "max", "min", "cummax", "cummin", "sort")


def _dims(operation: Operation, x: Padded, args: Sequence[Any], kwargs: Any) -> list[int]:
    defaults = {argument.name: argument.default_value for argument in schema(operation.op).arguments}
    dims = (defaults | torch_calls.bound(operation.op, (x, *args), kwargs)).get("dim")
    return x.dims(None if dims == [] else dims)


def _along(operation: Operation, x: Padded, fill: Any, args: Sequence[Any], kwargs: Any) -> Any:
    name, dims = operation.name, _dims(operation, x, args, kwargs)
    if name in _NEEDS_AN_ELEMENT and not all(x.shape[dim] > 0 for dim in dims):
        raise NeedsExactSizes
    if name in ("argmax", "argmin") and len(dims) > 1:
        x.require_full(dims[1:])
    x = x.compacted(dims) if name in _GIVES_POSITIONS else x
    keeps_axes = name.startswith(_KEEPS_ITS_AXES)

    def result(tensor: Tensor) -> Padded:
        if keeps_axes:
            return x.holding(tensor).grad_masked(dims)
        return _reduced(x, tensor, dims)

    results = operation(x.masked(dims, fill), *args, **kwargs)
    return result(results) if isinstance(results, Tensor) else tuple(map(result, results))


def _reduced(x: Padded, tensor: Tensor, dims: list[int]) -> Padded:
    if tensor.dim() < x.rank:
        return x.result(tensor, [axis for dim, axis in enumerate(x.axes) if dim not in dims])
    return x.result(tensor, [tensor.shape[dim] if dim in dims else axis for dim, axis in enumerate(x.axes)])


@rule(*_NEUTRAL)
def reduce(operation: Operation, x: Padded, *args: Any, **kwargs: Any) -> Any:
    neutral = _NEUTRAL.get(operation.op.__name__) or _NEUTRAL.get(operation.name)
    if neutral is None:
        x.require_full(_dims(operation, x, args, kwargs))
    elif operation.name.startswith("log") and not x.tensor.is_floating_point():
        x = x.holding(x.tensor.to(torch.get_default_dtype()))
    return _along(operation, x, neutral(x.tensor.dtype) if neutral else 0, args, kwargs)


@rule("sort")
def sort(operation: Operation, x: Padded, *args: Any, **kwargs: Any) -> Any:
    """The padding sorts last, and among equals a stable sort keeps it there."""
    given = torch_calls.bound(operation.op, (x, *args), kwargs)
    dim, descending, dtype = given.get("dim", -1), given.get("descending", False), x.tensor.dtype
    fill = least(dtype) if descending else math.nan if dtype.is_floating_point else greatest(dtype)
    if not x.axes[dim].is_full:
        operation = replace(operation, op=aten.sort.stable)
        args, kwargs = (), {"stable": True, "dim": dim, "descending": descending}
    return _along(operation, x, fill, args, kwargs)


@rule("histc")
def histc(operation: Operation, x: Padded, bins: int = 100, min: Any = 0, max: Any = 0) -> Padded:
    """The padding is put outside the range. With no range, that would come from the values."""
    if bins == 1 and min == max:  # the one bin then holds every element
        x.trace.check(
            x.masked().isfinite(), RuntimeError, "torch.histc: the range of the values is not finite"
        )
        return operation.whole(x.tensor.new_zeros(1) + x.count(None))
    outside = greatest(x.tensor.dtype)
    if not min < max < outside:
        raise NeedsExactSizes
    return operation.whole(operation(x.masked(fill=outside).detach(), bins, min, max))


@rule("linalg_vector_norm")
def vector_norm(operation: Operation, x: Padded, order: float = 2, *args: Any, **kwargs: Any) -> Any:
    if order < 0 or math.isinf(order):
        x.require_full(_dims(operation, x, (order, *args), kwargs))
    return _along(operation, x, 0, (order, *args), kwargs)


def widened(x: Padded) -> Padded:
    return x.holding(x.tensor.to(arithmetic_dtype(x.tensor.dtype)))


def mean_of(x: Padded, dims: list[int]) -> Padded:
    """The axes stay, with one element."""
    return _reduced(x, x.masked(dims).sum(dims, keepdim=True) / x.count(dims), dims)


def centred(x: Padded, dims: list[int]) -> tuple[Padded, Tensor]:
    """Its mean, and how far each element is from that. That is zero in the padding of `dims`."""
    estimate = mean_of(x, dims).tensor.detach()
    # A second pass finds the first one's rounding error, so that equal values have exactly their own mean.
    estimate = estimate.nan_to_num(0, 0, 0)
    error = mean_of(x.holding(x.tensor - estimate), dims)
    mean = error.holding(estimate + error.tensor)
    return mean, x.holding(x.tensor - mean.tensor).masked(dims)


def _finished(x: Padded, tensor: Tensor, dims: list[int], keepdim: bool) -> Padded:
    return _reduced(x, (tensor if keepdim else tensor.squeeze(dims)).to(x.tensor.dtype), dims)


@rule("mean")
def mean(
    operation: Operation, x: Padded, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Padded:
    x, dims = x.holding(x.tensor.to(dtype or x.tensor.dtype)), x.dims(dim or None)
    if all(x.axes[dim].is_full for dim in dims) or not x.tensor.is_floating_point():
        return _reduced(x, x.tensor.mean(dims, keepdim), dims)
    return _finished(x, mean_of(widened(x), dims).tensor, dims, keepdim)


@rule("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def spread(
    operation: Operation, x: Padded, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    dims, with_mean = x.dims(dim or None), operation.name.endswith("mean")
    if all(x.axes[dim].is_full for dim in dims) or not x.tensor.is_floating_point():
        found = operation(x, dim, correction=correction, keepdim=keepdim)
        return tuple(_reduced(x, y, dims) for y in found) if with_mean else _reduced(x, found, dims)
    correction = 1 if correction is None else correction
    if math.prod(x.shape[dim] for dim in dims) <= math.ceil(correction):
        raise NeedsExactSizes
    mean, deviations = centred(x.holding(x.tensor.double()), dims)  # as torch does
    variation = deviations.square().sum(dims, keepdim=True) / (x.count(dims) - correction)
    if operation.name.startswith("std"):  # where it is zero, so is torch's gradient
        variation = variation.masked_fill(variation == 0, 1).sqrt().masked_fill(variation == 0, 0)
    result = _finished(x, variation, dims, keepdim)
    return (result, _finished(x, mean.tensor, dims, keepdim)) if with_mean else result
