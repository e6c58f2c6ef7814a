"""Moves the live rows of a value to the front, and back to their places."""

from collections.abc import Sequence

import torch

from .. import batching, composites, ops
from ..ir import Body, Node, Operand, apply, behind_views, make
from ..op_table import VIEWS
from .coordinates import Coordinates, axes_of, axis_map, shape_around, volume, without

_SHORT_RUN = 32  # elements whose running sums are each added up from the start


class RowOrder:
    """Where the live rows go, given a vector that says which they are.

    Those that are also `first` come before the others, in the slots that they would have by themselves.
    """

    def __init__(self, live: Node, first: Node | None = None) -> None:
        self.live = live
        positions, count, ranks = ops.iota(live.size, torch.int32), _count(live), _ranks(live)
        if first:
            ranks = ops.where(first, _ranks(first), _count(first) + _ranks(live & ~first))
            count = apply("maximum", _count(first), count)  # which shows that one count covers the other
        self._is_filled = positions < count
        # If any row is dead, the last slot is not filled. All dead rows share it.
        self.slots = ops.where(live, ranks, live.size - 1)
        self._sources = ops.scatter_add(
            ops.zeros_like(positions), self.slots, ops.where(live, positions, 0), 0
        )

    @staticmethod
    def with_slots(slots: Node) -> "RowOrder | None":
        if slots.op != "where":
            return None
        live, ranks, _ = slots.inputs
        order = RowOrder(live, ranks.inputs[0] if ranks.op == "where" else None)
        return order if order.slots is slots else None

    def filled(self, x: Node, filler: Operand) -> Node:
        """With `filler` past the live rows."""
        return ops.where(ops.reshape(self._is_filled, (x.shape[0], *[1] * (x.rank - 1))), x, filler)

    def zero_padded(self, x: Node) -> Node:
        """With zeros past the live rows, and so has its gradient."""
        if (copy := behind_views(x)).op == "autocast" and _shows_each_row(x):
            # Its readers' gradients are to be added up after it, in the wider type.
            return ops.under_views(x, composites.autocast(self.zero_padded(copy.inputs[0]), x.dtype))
        return self.filled(x, 0)

    def pack(self, x: Node, rows: Coordinates) -> Node:
        shape, order = _rows_first(rows, x.size)
        by_rows = ops.reshape(
            ops.permute(ops.reshape(x, shape), order), (volume(rows), *without(rows, x.shape))
        )
        packed = _reordered(by_rows, self._sources, self.slots)
        return self.zero_padded(packed) if x.dtype.is_floating_point else packed

    def unpack(self, packed: Node, rows: Coordinates, like: Node) -> Node:
        """With zeros in the dead rows."""
        shape, order = _rows_first(rows, like.size)
        by_rows = _reordered(self.zero_padded(packed), self.slots, self._sources)
        by_rows = ops.reshape(by_rows, [shape[axis] for axis in order])
        return ops.reshape(ops.permute(by_rows, ops.inverse(order)), like.shape)


def _shows_each_row(view: Node) -> bool:
    """Whether its first axis is that of the value behind it. A bias that is repeated may be just as long."""
    while view.op in VIEWS:
        relation = axis_map(view, 0)
        if not relation or relation(axes_of(view.shape)[:1]) != axes_of(view.inputs[0].shape)[:1]:
            return False
        view = view.inputs[0]
    return True


def _rows_first(rows: Coordinates, size: int) -> tuple[list[int], list[int]]:
    """A shape, and the order of its axes that puts the rows first."""
    shape, axes = shape_around(rows, size)
    others = [axis for axis in range(len(shape)) if axis not in axes and shape[axis] > 1]
    used = sorted([*axes, *others])
    return [shape[axis] for axis in used], [used.index(axis) for axis in (*axes, *others)]


def _count(x: Node) -> Node:
    return ops.reduce("sum", ops.cast(x, torch.int32), keepdims=False)


def _ranks(x: Node) -> Node:
    """For each element that is true, how many before it are."""
    return _running_sums(ops.cast(x, torch.int32)) - 1


def _running_sums(x: Node) -> Node:
    """Of a vector, from the sums within short runs and those of the runs before."""
    if x.size <= _SHORT_RUN:
        return ops.reshape(_running_sums_of_rows(ops.unsqueeze(x, 0)), x.shape)
    runs = ops.reshape(ops.pad(x, 0, 0, -x.size % _SHORT_RUN), (-(-x.size // _SHORT_RUN), _SHORT_RUN))
    totals = ops.reduce("sum", runs, [1], keepdims=False)
    sums = _running_sums_of_rows(runs) + ops.unsqueeze(_running_sums(totals) - totals, 1)
    return ops.narrow(ops.reshape(sums, (sums.size,)), 0, 0, x.size)


def _running_sums_of_rows(x: Node) -> Node:
    square = (x.shape[1], x.shape[1])
    is_counted = ops.positions(square, 0) <= ops.positions(square, 1)
    return ops.reduce("sum", ops.where(is_counted, ops.unsqueeze(x, 2), 0), [1], keepdims=False)


def _reordered(x: Node, index: Node, inverse: Node) -> Node:
    """Its rows at `index`. The gradient is a gather too, which is right in the rows that are live."""
    if not x.dtype.is_floating_point:
        return ops.take(x, index, 0)
    saved, cotangent = ops.param(0, inverse.shape, inverse.dtype), ops.param(1, x.shape, x.dtype)
    backward = Body((saved, cotangent), (ops.take(cotangent, saved, 0),))
    return ops.custom_gradient([ops.take(ops.stop_gradient(x), index, 0)], [x], [inverse], backward)[0]


def on_each_row(node: Node, rows: Coordinates, inputs: Sequence[Node]) -> Node:
    return batching.batched(make(node.op, (), without(rows, node.shape), node.dtype, **node.attrs), inputs)
