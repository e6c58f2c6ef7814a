"""Reductions, softmax and matrix products."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ...graph.ir import HALVES, Scalar
from ...onnx_io.notes import Note
from ...onnx_io.values import (
    OnnxNode,
    Value,
    apply,
    axes_of,
    cast,
    emit,
    equal,
    overwritten,
    reduce,
    reshape,
    scalar,
    sliced,
    stopped,
    unsqueeze,
    where,
    widened,
)
from .table import Site, rule

Axes = int | Sequence[int] | None


def count(x: Value, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, axes))


def average(x: Value, axes: Axes = None) -> Value:
    return reduce("ReduceSum", widened(x), axes) / count(x, axes)


@rule("sum")
def sum_(site: Site, x: Value, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reduce("ReduceSum", widened(cast(x, site.dtype)), axes)


@rule("mean")
def mean(site: Site, x: Value, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return average(cast(x, site.dtype), axes)


def _all_equal(x: Value, axes: Axes) -> Value:
    """Whether the elements along `axes` are one finite number."""
    first = x
    for axis in axes_of(x, axes):
        first = sliced(first, axis, range(1))
    return equal(reduce("ReduceSum", apply("Abs", x - first), axes), 0)


@rule("var_mean.correction")
def var_mean(
    site: Site, x: Value, axes: Axes = None, correction: Scalar | None = None, keepdim: bool = False
) -> list[Value]:
    freedom = count(x, axes) - (1 if correction is None else correction)
    if freedom <= 0 or not x.size:
        return NotImplemented
    is_widened = x.dtype != torch.float64
    x = cast(x, torch.float64)  # as in torch, so that no square overflows or vanishes
    centre = average(x, axes)
    spread = x - centre
    variance = reduce("ReduceSum", spread * spread, axes) / freedom
    if is_widened:  # a sum of equal values is then exact
        return [variance, centre]
    # torch's running mean is exact for equal values. A sum rounds, and their spread is then just its error.
    are_equal = _all_equal(x, axes)
    return [where(are_equal, 0, variance), centre + where(are_equal, average(spread, axes), 0)]


@rule("var.correction")
def var(site: Site, *args: Any, **kwargs: Any) -> Value:
    moments = var_mean(site, *args, **kwargs)
    return NotImplemented if moments is NotImplemented else moments[0]


@rule("std_mean.correction")
def std_mean(site: Site, *args: Any, **kwargs: Any) -> list[Value]:
    moments = var_mean(site, *args, **kwargs)
    if moments is NotImplemented:
        return NotImplemented
    variance, centre = moments
    vanishes = equal(variance, 0)  # and then so does torch's gradient
    return [where(vanishes, 0, apply("Sqrt", where(vanishes, 1, variance))), centre]


@rule("std.correction")
def std(site: Site, *args: Any, **kwargs: Any) -> Value:
    moments = std_mean(site, *args, **kwargs)
    return NotImplemented if moments is NotImplemented else moments[0]


@rule("linalg_vector_norm", differentiable=False)
def vector_norm(
    site: Site, x: Value, order: Scalar = 2, axes: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    x = widened(cast(x, site.dtype))
    if order != 0 and count(x, axes) == 1:  # whose power might overflow
        return apply("Abs", x)
    if order == 2:
        return apply("Sqrt", reduce("ReduceSum", x * x, axes))
    return reduce("ReduceSum", apply("Abs", x), axes) if order == 1 else NotImplemented


def _extreme(op: str, site: Site, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    return reduce(f"Reduce{op}", widened(x), axes)


def _position(op: str, site: Site, x: Value, axis: int | None = None, keepdim: bool = False) -> Value:
    """Where the first "Max" or "Min" is: along `axis`, or else in the flattened tensor."""
    if axis is None or x.rank == 0:
        x, axis = reshape(x, (x.size,)), 0
    axis %= x.rank
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return OnnxNode(f"Arg{op}", [widened(x)], [(shape, torch.int64)], axis=axis).outputs[0]


def _extreme_with_position(op: str, site: Site, x: Value, axis: int, keepdim: bool = False) -> list[Value]:
    """Unlike `amax`, this sends the whole gradient to the first of tied elements."""
    position = _position(op, site, x, axis)
    extreme = emit("GatherElements", [x, position], position.shape, axis=axis) if x.rank else x
    return [extreme, position]


for _op in ("Max", "Min"):
    _name = _op.lower()
    rule(f"a{_name}", f"{_name}.default")(functools.partial(_extreme, _op))
    rule(f"arg{_name}")(functools.partial(_position, _op))
    rule(f"{_name}.dim")(functools.partial(_extreme_with_position, _op))


@rule("aminmax", differentiable=False)
def aminmax(site: Site, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    return [_extreme(op, site, x, dim) for op in ("Min", "Max")]


def _trues(x: Value, axes: Axes) -> Value:
    """How many elements are true. Unlike other reductions, `any` and `all` take no axes to mean none."""
    ones = cast(x, torch.int32)
    return ones if axes == [] else reduce("ReduceSum", ones, axes)


@rule("any", "_is_any_true")
def any_(site: Site, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    return _trues(cast(x, torch.bool), axes) > 0


@rule("all", "_is_all_true")
def all_(site: Site, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    return equal(_trues(~cast(x, torch.bool), axes), 0)


@rule("cumsum.default")
def cumsum(site: Site, x: Value, axis: int, dtype: Any = None) -> Value:
    x = widened(cast(x, site.dtype))
    return emit("CumSum", [x, scalar(axis, torch.int64)], x.shape) if x.rank and x.size else x


def _along(op: str, site: Site, x: Value, axis: int, to_float: Any = None) -> Value:
    x = cast(x, site.dtype)
    return apply(op, x if x.rank else unsqueeze(x, 0), axis=axis)


rule("_softmax")(functools.partial(_along, "Softmax"))
rule("_log_softmax")(functools.partial(_along, "LogSoftmax"))


@rule("logsumexp.default")
def logsumexp(site: Site, x: Value, axes: Axes, keepdim: bool = False) -> Value:
    if not x.size:
        return NotImplemented
    x = widened(cast(x, site.dtype))
    peak = reduce("ReduceMax", stopped(x), axes)
    shift = where(equal(apply("Abs", peak), math.inf), 0, peak)  # inf - inf would be NaN
    return apply("Log", reduce("ReduceSum", apply("Exp", x - shift), axes)) + shift


@rule("mm.default", "bmm.default", "mv", "dot")
def matmul(site: Site, a: Value, b: Value) -> Value:
    if a.dtype != b.dtype:
        raise RuntimeError(
            f"matrices must have the same dtype to be multiplied, but are {a.dtype} and {b.dtype}"
        )
    return emit("MatMul", [a, b], site.shape)


@rule("addmm.default", "baddbmm.default", "addmv")
def addmm(site: Site, bias: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    product = matmul(site, a, b)
    bias = cast(bias, product.dtype)
    if beta == 0:  # not even a NaN in the bias counts
        bias, beta = overwritten(bias, scalar(0, bias.dtype)), 1
    terms = [x if factor == 1 else x * factor for x, factor in ((product, alpha), (bias, beta))]
    if product.dtype not in HALVES:
        return terms[0] + terms[1]
    return apply("Add", *terms, biased=Note([product, bias, alpha, beta]))
