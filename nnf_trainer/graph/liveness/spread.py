"""Finds the packed rows behind an operand of attention, for a kernel that can read them where they are."""

from __future__ import annotations

from dataclasses import dataclass

from .. import ops
from ..ir import Node, behind_views
from ..op_table import VIEWS
from .coordinates import AxisMap, Coordinate, Coordinates, volume, without
from .layouts import rows_of_operands, rows_of_user
from .masks import Mask
from .row_order import RowOrder, on_each_row


@dataclass(frozen=True)
class Spread:
    """A value of [batch, heads, tokens, features] whose tokens are packed rows, or else zeros."""

    rows: Node  # [capacity, heads, features]
    slots: Node  # int32 [batch, 1, tokens, 1]: each token's row, or -1. No two tokens have the same
    order: RowOrder

    @staticmethod
    def of(x: Node) -> Spread | None:
        found = _unpacked(x) if x.rank == 4 else None
        if found is None:
            return None
        (packed, rows, order), (batch, heads, tokens, features) = found, x.shape
        in_table = AxisMap(x.shape, (batch, tokens), [0, None, 1, None])(rows)
        if in_table is None or without(rows, x.shape) != (1, heads, 1, features):
            return None
        slots = Mask(ops.where(order.live, order.slots, -1), in_table).value(batch * tokens)
        packed = order.filled(ops.reshape(packed, (volume(rows), heads, features)), ops.unspecified(x.dtype))
        return Spread(packed, ops.reshape(slots, (batch, 1, tokens, 1)), order)

    def spread(self, rows: Node) -> Node:
        """Other rows in the same order, as [batch, heads, tokens, features]."""
        batch, _, tokens, _ = self.slots.shape
        slots = ops.reshape(ops.where(self.slots < 0, rows.shape[0] - 1, self.slots), (batch, tokens))
        return ops.move_axis(ops.take(self.order.filled(rows, 0), slots, 0), 2, 1)


def _unpacked(x: Node) -> tuple[Node, Coordinates, RowOrder] | None:
    """For a view of what `RowOrder.unpack` gives: that view of the packed value, and where its rows lie."""
    if x.op == "get" and x.inputs[0].op == "custom_gradient":
        return _unpacked(x.inputs[0].inputs[x.attrs["position"]])
    if x.op == "stop_gradient":
        return _unpacked(x.inputs[0])
    if x.op in VIEWS and (found := _unpacked(x.inputs[0])):
        packed, rows, behind = found
        own = rows_of_user(x, x.inputs[0], rows)
        return (on_each_row(x, own, [packed]), own, behind) if own and rows_of_operands(x, own) else None
    if x.op != "gather" or x.attrs["axis"] != 0:
        return None
    order, source = RowOrder.with_slots(behind_views(x.inputs[1])), x.inputs[0]
    if order is None or ops.take(source, order.slots, 0) is not x:
        return None
    source = source.inputs[0] if source.op == "stop_gradient" else source
    if source.op != "where" or order.filled(source.inputs[1], 0) is not source:
        return None
    return ops.unsqueeze(source.inputs[1], 1), (Coordinate(x.size // x.shape[0], x.shape[0]),), order
