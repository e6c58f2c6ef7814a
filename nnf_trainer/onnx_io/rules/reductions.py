"""Reductions, running totals and ranking."""

import math
from collections.abc import Callable, Sequence

import torch

from ...graph import composites, ops
from ...graph.ir import Node, Scalar, Slot, SymbolicDim, apply, full, reshape
from .context import Context, Ints, ints, normalized_axis, upper_bound

_MOST_PASSES = 8  # TopK finds up to this many elements one at a time, and otherwise sorts


def _reduction(function: Callable[[Node, list[int]], Node]) -> Callable[..., Node]:
    """Makes a rule of `function(x, axes)`, which keeps the axes."""

    def rule(
        ctx: Context, x: Node, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Node:
        chosen = [normalized_axis(axis, x.rank) for axis in ints(axes or ())]
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        reduced = ops.cast(function(ops.widened(x), chosen), x.dtype)
        kept = [size for axis, size in enumerate(x.shape) if axis not in chosen]
        return reduced if keepdims else reshape(reduced, kept)

    return rule


def _floating(x: Node) -> Node:
    return x if x.dtype.is_floating_point else ops.cast(x, torch.float64)


def product(x: Node, axes: Sequence[int]) -> Node:
    """The product over `axes`, by multiplying halves. With no division, its gradient is right at zeros."""
    for axis in axes:
        while x.shape[axis] != 1:
            half = max((x.shape[axis] + 1) // 2, 1)
            x = ops.pad(x, axis, 0, 2 * half - x.shape[axis], 1)
            x = ops.narrow(x, axis, 0, half) * ops.narrow(x, axis, half, half)
    return x


def root_of_sum(powers: Node, axes: Sequence[int], p: float) -> Node:
    """The p-th root of a sum. As in torch's norms, no gradient passes where the sum is zero."""
    total = ops.reduce("sum", powers, axes)
    vanishes = apply("eq", total, 0)
    total = ops.where(vanishes, 1, total)
    return ops.where(vanishes, 0, apply("sqrt", total) if p == 2 else apply("pow", total, 1 / p))


@_reduction
def ReduceSum(x: Node, axes: list[int]) -> Node:
    return ops.reduce("sum", x, axes)


@_reduction
def ReduceMean(x: Node, axes: list[int]) -> Node:
    return ops.mean(x, axes)


@_reduction
def ReduceMax(x: Node, axes: list[int]) -> Node:
    # For booleans a sum is the maximum, and unlike it is false for an empty axis.
    return ops.reduce("sum" if x.dtype == torch.bool else "max", x, axes)


@_reduction
def ReduceMin(x: Node, axes: list[int]) -> Node:
    return ops.reduce("min", x, axes)


@_reduction
def ReduceProd(x: Node, axes: list[int]) -> Node:
    return product(x, axes)


@_reduction
def ReduceSumSquare(x: Node, axes: list[int]) -> Node:
    return ops.reduce("sum", x * x, axes)


@_reduction
def ReduceL1(x: Node, axes: list[int]) -> Node:
    return ops.reduce("sum", apply("abs", x), axes)


@_reduction
def ReduceL2(x: Node, axes: list[int]) -> Node:
    return root_of_sum(_floating(x * x), axes, 2)


@_reduction
def ReduceLogSum(x: Node, axes: list[int]) -> Node:
    return apply("log", ops.reduce("sum", _floating(x), axes))


@_reduction
def ReduceLogSumExp(x: Node, axes: list[int]) -> Node:
    x = _floating(x)
    peak = ops.reduce("max", ops.stop_gradient(x), axes)
    peak = ops.where(apply("eq", apply("abs", peak), math.inf), 0, peak)
    return apply("log", ops.reduce("sum", apply("exp", x - peak), axes)) + peak


def _arg_extreme(op: str, x: Node, axis: int, keepdims: int, last: int) -> Node:
    found = composites.arg_extreme(op, x, normalized_axis(axis, x.rank), bool(last))
    return found if keepdims else reshape(found, ops.resized(x.shape, axis))


def ArgMax(ctx: Context, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    return _arg_extreme("max", x, axis, keepdims, select_last_index)


def ArgMin(ctx: Context, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    return _arg_extreme("min", x, axis, keepdims, select_last_index)


def _accumulate(op: str, identity: Scalar, x: Node, along: Node, exclusive: int, reverse: int) -> Node:
    """Running totals under `op`. Each pass doubles how many elements a total covers."""
    axis = normalized_axis(ints(along)[0], x.rank)

    length = x.shape[axis]

    def shifted(y: Node, distance: int) -> Node:
        before = -distance if reverse else distance
        if isinstance(length, SymbolicDim):  # which may be less than the distance
            sources = ops.iota(length) - before
            is_inside = reshape((sources >= 0) & (sources < length), ops.resized((1,) * x.rank, axis, length))
            return ops.where(is_inside, ops.take(y, sources, axis), identity)
        return ops.pad(y, axis, before, -before, identity)

    totals = ops.widened(x)
    if exclusive and x.size:
        totals = shifted(totals, 1)
    covered = 1
    while covered < upper_bound(length):
        totals = apply(op, totals, shifted(totals, covered))
        covered *= 2
    return ops.cast(totals, x.dtype)


def CumSum(ctx: Context, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    return _accumulate("add", 0, x, axis, exclusive, reverse)


def CumProd(ctx: Context, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    return _accumulate("mul", 1, x, axis, exclusive, reverse)


def _first_extremes(op: str, x: Node, axis: int, count: int) -> Node:
    """Where the `count` most extreme elements are, in order. NaN counts as infinity."""
    if x.dtype.is_floating_point:
        x = ops.where(apply("ne", x, x), math.inf, x)
    positions = ops.positions(x.shape, axis)
    free = full(x.shape, True, torch.bool)  # the elements that are not yet chosen
    found = []
    for _ in range(count):
        best = ops.reduce(op, ops.where(free, x, ops.identity_of(op, x.dtype)), [axis])
        candidates = ops.where(free & apply("eq", x, best), positions, x.shape[axis])
        first = ops.reduce("min", candidates, [axis])
        found.append(first)
        free = free & apply("ne", positions, first)
    return ops.cast(ops.concat(found, axis), torch.int64)


def TopK(ctx: Context, x: Node, k: Node, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Node]:
    axis, count, keys = normalized_axis(axis, x.rank), ints(k)[0], ops.stop_gradient(x)
    if 0 < count <= min(_MOST_PASSES, x.shape[axis]):
        order = _first_extremes("max" if largest else "min", keys, axis, count)
    else:
        options = (("stable", True), ("dim", axis), ("descending", bool(largest)))
        types = [(x.shape, x.dtype), (x.shape, torch.int64)]
        _, order = ops.call("aten.sort.stable", [keys], types, (Slot(0),), options, fallible=False)
        order = ops.narrow(order, axis, 0, count)
    return [ops.gather(x, order, axis), order]
