"""Gathers and scatters at positions that a tensor holds."""

import math
from collections.abc import Sequence

import torch

from ...errors import UnsupportedError
from ...graph import ops
from ...graph.ir import Node, Slot, apply, behind_broadcast, broadcast, full, reshape
from .context import Context, ints, normalized_axis
from .reductions import product

_DENSE_LIMIT = 1 << 22  # a scatter compares up to this many targets with updates, or else calls torch


def _checked(ctx: Context, index: Node, size: int) -> Node:
    """Positions from -size to size - 1, as non-negative int32."""
    if ctx.is_ours:
        return ops.cast(index, torch.int32)
    message = f"index out of range for an axis of size {size}"
    ctx.check((index >= -size) & (index < size), IndexError, message)
    index = ops.cast(index, torch.int32)
    return ops.where(index < 0, index + size, index)


def _flat_positions(ctx: Context, tuples: Node, sizes: Sequence[int]) -> Node:
    """Row-major positions for the index tuples that lie along the last axis."""
    flat = full(tuples.shape[:-1], 0, torch.int32)
    for axis, size in enumerate(sizes):
        flat = flat * size + _checked(ctx, ops.select(tuples, -1, axis), size)
    return flat


def Gather(ctx: Context, x: Node, index: Node, *, axis: int = 0) -> Node:
    size = x.shape[normalized_axis(axis, x.rank)]
    shape = ops.resized(x.shape, axis, *index.shape)
    is_one_constant = index.op == "full" and index.size == 1
    if is_one_constant and -size <= index.attrs["value"] < size:
        return reshape(ops.select(x, axis, index.attrs["value"]), shape)
    index = _checked(ctx, index, size)
    return ops.take(x, index, axis) if size and index.size else full(shape, 0, x.dtype)


def GatherElements(ctx: Context, x: Node, index: Node, *, axis: int = 0) -> Node:
    axis = normalized_axis(axis, x.rank)
    for other in set(range(x.rank)) - {axis}:
        x = ops.narrow(x, other, 0, index.shape[other])
    index = _checked(ctx, index, x.shape[axis])
    return ops.gather(x, index, axis) if x.size else full(index.shape, 0, x.dtype)


def GatherND(ctx: Context, x: Node, index: Node, *, batch_dims: int = 0) -> Node:
    end = batch_dims + index.shape[-1]
    # The indexed axes merge into one, from which whole rows are gathered.
    batch, sizes, rest = x.shape[:batch_dims], x.shape[batch_dims:end], x.shape[end:]
    flat = _flat_positions(ctx, index, sizes)
    flat = reshape(flat, (*batch, math.prod(flat.shape[batch_dims:]), 1))
    rows = reshape(x, (*batch, math.prod(sizes), math.prod(rest)))
    shape = (*index.shape[:-1], *rest)
    return reshape(ops.gather(rows, flat, batch_dims), shape) if x.size else full(shape, 0, x.dtype)


def _contributions(base: Node, index: Node, updates: Node, axis: int, identity: float) -> Node:
    """For each element of `base`, along a new axis after `axis`: the updates aimed at it, else `identity`."""
    targets = ops.positions(ops.resized((1,) * base.rank, axis, base.shape[axis], 1), axis)
    is_aimed_here = apply("eq", targets, ops.unsqueeze(index, axis))
    return ops.where(is_aimed_here, ops.unsqueeze(updates, axis), identity)


def _scatter_extreme(op: str, base: Node, index: Node, updates: Node, axis: int) -> Node:
    """`torch.scatter_reduce` for "max" or "min", with no gradient."""
    base, updates = ops.stop_gradient(base), ops.stop_gradient(updates)
    per_row = updates.shape[axis]
    if per_row == 1 or base.size * per_row <= _DENSE_LIMIT:
        aimed = _contributions(base, index, updates, axis, ops.identity_of(op, base.dtype))
        return apply(f"{op}imum", base, ops.reduce(op, aimed, [axis + 1], keepdims=False))
    clamped = apply("minimum", apply("maximum", index, 0), base.shape[axis] - 1)
    inputs = [base, broadcast(ops.cast(clamped, torch.int64), updates.shape), updates]
    arguments = (Slot(0), axis, Slot(1), Slot(2), f"a{op}")
    types = [(base.shape, base.dtype)]
    return ops.call("aten.scatter_reduce.two", inputs, types, arguments, fallible=False)[0]


def _overwrite(base: Node, index: Node, updates: Node, axis: int) -> Node:
    """A plain scatter. The last update to an element wins and, as in torch, all of them get its gradient."""
    aim = behind_broadcast(index)  # where whole rows are written, one winner is found for each row
    index = broadcast(aim, ops.resized(aim.shape, axis, index.shape[axis]))
    untouched = full(ops.resized(index.shape, axis, base.shape[axis]), -1, torch.int32)
    # For each element of `base`, the position of the last update that is aimed at it, or -1.
    winner = _scatter_extreme("max", untouched, index, ops.positions(index.shape, axis), axis)
    written = ops.gather(updates, winner, axis)
    if updates.shape[axis] > 1 and updates.dtype.is_floating_point:
        written = ops.with_gradient_of(written, ops.scatter_add(ops.zeros_like(base), index, updates, axis))
    return ops.where(winner < 0, base, written)


def _share_extreme(op: str, base: Node, index: Node, updates: Node, axis: int) -> Node:
    """A scatter under "max" or "min". The values that tie for the extreme share its gradient."""
    extreme = _scatter_extreme(op, base, index, updates, axis)
    if not base.dtype.is_floating_point:
        return extreme
    # The gradient is that of the mean of the old value and the updates, over those that equal the extreme.
    kept = ops.cast(apply("eq", base, extreme), base.dtype)
    won = ops.cast(apply("eq", updates, ops.gather(extreme, index, axis)), base.dtype)
    total = ops.scatter_add(base * kept, index, updates * won, axis)
    return ops.with_gradient_of(extreme, total / ops.scatter_add(kept, index, won, axis))


def _scatter(base: Node, index: Node, updates: Node, axis: int, reduction: str) -> Node:
    """Scatters along `axis`. `index` has the rank of `updates`, and broadcasts over the other axes."""
    if updates.size == 0 or base.size == 0:
        return base
    if reduction == "none":
        return _overwrite(base, index, updates, axis)
    if reduction == "add":
        return ops.scatter_add(base, index, updates, axis)
    if reduction in ("max", "min"):
        return _share_extreme(reduction, base, index, updates, axis)
    if reduction == "mul":
        factors = _contributions(base, index, updates, axis, 1)
        return base * reshape(product(factors, [axis + 1]), base.shape)
    raise UnsupportedError(f"reduction={reduction!r} is not supported")


def ScatterElements(
    ctx: Context, x: Node, index: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    axis = normalized_axis(axis, x.rank)
    for other in range(x.rank):
        covered = index.shape[other]
        if other == axis or covered == x.shape[other]:
            continue
        # The updates reach only the start of this axis, and the rest stays as it is.
        head, rest = ops.narrow(x, other, 0, covered), ops.narrow(x, other, covered, x.shape[other] - covered)
        head = ScatterElements(ctx, head, index, updates, axis=axis, reduction=reduction)
        return ops.concat([head, rest], other)
    return _scatter(x, _checked(ctx, index, x.shape[axis]), updates, axis, reduction)


def ScatterND(ctx: Context, x: Node, index: Node, updates: Node, *, reduction: str = "none") -> Node:
    indexed_axes = index.shape[-1]
    sizes, width = x.shape[:indexed_axes], math.prod(x.shape[indexed_axes:])
    flat = _flat_positions(ctx, index, sizes)
    rows, new_rows = reshape(x, (math.prod(sizes), width)), reshape(updates, (flat.size, width))
    return reshape(_scatter(rows, reshape(flat, (flat.size, 1)), new_rows, 0, reduction), x.shape)


def OneHot(ctx: Context, index: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    size = ints(depth)[0]
    index = ops.unsqueeze(ops.cast(index, torch.int64), normalized_axis(axis, index.rank + 1))
    classes = ops.positions(ops.resized(index.shape, axis, size), axis, torch.int64)
    hot = apply("eq", classes, ops.where(index < 0, index + size, index))
    off_value, on_value = ops.select(values, 0, 0), ops.select(values, 0, 1)
    return ops.where(hot, on_value, off_value)


def ReverseSequence(ctx: Context, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    lengths = reshape(ops.cast(lengths, torch.int32), ops.resized((1,) * x.rank, batch_axis, lengths.size))
    times = ops.positions(x.shape, time_axis)
    return ops.gather(x, ops.where(times < lengths, lengths - 1 - times, times), time_axis)
