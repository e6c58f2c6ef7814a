"""Gathers the live rows of each value to the front, where products see dense tiles of them.

A packed value has a new first axis for its rows, and the axes that numbered them shrink to size one. Past
the live rows it holds garbage, and so does its gradient. Whatever reads across rows, in either pass, first
selects zeros there.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from .. import batching, composites, ops
from ..attention import Attention
from ..ir import Body, Graph, Node, behind_views, make, originating, toposort
from ..op_table import VIEWS
from .coordinates import Coordinates, operands, shape_around, volume, without
from .layouts import rows_of_operands
from .masks import ALL
from .needs import Liveness, RowSet

_SHORT_RUN = 32  # elements whose running sums are each added up from the start


def pack_live_rows(graph: Graph, liveness: Liveness) -> Graph:
    if not liveness.packed:
        return graph
    rewriter = _Rewriter(liveness)
    for node in toposort(graph.roots):
        with originating(node.origin):
            rewriter.add(node)
    return graph.with_roots(rewriter.whole[root] for root in graph.roots)


class RowOrder:
    """Where the live rows go, given a vector that says which they are."""

    def __init__(self, live: Node) -> None:
        counts = _running_sums(ops.cast(live, torch.int32))
        positions = ops.iota(live.size, torch.int32)
        self._is_filled = positions < ops.select(counts, 0, -1)
        # If any row is dead, the last slot is not filled. All dead rows share it.
        self._slots = ops.where(live, counts - 1, live.size - 1)
        self._sources = ops.scatter_add(
            ops.zeros_like(positions), self._slots, ops.where(live, positions, 0), 0
        )

    def zero_padded(self, x: Node) -> Node:
        """With zeros past the live rows, and so has its gradient."""
        if (copy := behind_views(x)).op == "autocast" and copy.shape[0] == x.shape[0]:
            # Its readers' gradients are to be added up after it, in the wider type.
            return ops.under_views(x, composites.autocast(self.zero_padded(copy.inputs[0]), x.dtype))
        return ops.where(ops.reshape(self._is_filled, (x.shape[0], *[1] * (x.rank - 1))), x, 0)

    def pack(self, x: Node, rows: Coordinates) -> Node:
        shape, order = _rows_first(rows, x.size)
        by_rows = ops.reshape(
            ops.permute(ops.reshape(x, shape), order), (volume(rows), *without(rows, x.shape))
        )
        packed = _reordered(by_rows, self._sources, self._slots)
        return self.zero_padded(packed) if x.dtype.is_floating_point else packed

    def unpack(self, packed: Node, rows: Coordinates, like: Node) -> Node:
        """With zeros in the dead rows."""
        shape, order = _rows_first(rows, like.size)
        by_rows = _reordered(self.zero_padded(packed), self._slots, self._sources)
        by_rows = ops.reshape(by_rows, [shape[axis] for axis in order])
        return ops.reshape(ops.permute(by_rows, ops.inverse(order)), like.shape)


def _rows_first(rows: Coordinates, size: int) -> tuple[list[int], list[int]]:
    """A shape, and the order of its axes that puts the rows first."""
    shape, axes = shape_around(rows, size)
    others = [axis for axis in range(len(shape)) if axis not in axes and shape[axis] > 1]
    used = sorted([*axes, *others])
    return [shape[axis] for axis in used], [used.index(axis) for axis in (*axes, *others)]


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


class _Rewriter:
    """Is given the nodes in topological order."""

    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self.whole: dict[Node, Node] = {}  # each value in its own shape, where dead elements may be zero
        self._packed: dict[Node, Node] = {}
        self._order = functools.cache(lambda rows: RowOrder(rows.live.value(rows.capacity)))

    def add(self, node: Node) -> None:
        liveness = self._liveness
        if row_set := liveness.packed.get(node):
            rows = liveness.layouts[node]
            self._packed[node] = self._by_rows(node, rows, row_set)
        if node in liveness.early and liveness.needs.get(node) == ALL:  # masks are made of the same nodes
            self.whole[node] = node
        elif row_set:
            self.whole[node] = self._order(row_set).unpack(self._packed[node], rows, node)
        elif queries := liveness.queries.get(node):
            self.whole[node] = replace(Attention.of(node.over(self.whole)), live=queries).node()
        else:
            self.whole[node] = node.over(self.whole)

    def _read(self, x: Node, rows: Coordinates, row_set: RowSet) -> Node:
        """Packed. A value that is needed whole is not bypassed, since its own gradient may be wanted."""
        liveness = self._liveness
        if liveness.packed.get(x) == row_set and liveness.layouts[x] == rows:
            return self._packed[x]
        if x.op == "full":
            return make("full", (), (row_set.capacity, *without(rows, x.shape)), x.dtype, **x.attrs)
        is_free = (
            x.op in VIEWS and x not in liveness.packed and (x.op == "broadcast" or liveness.needs[x] != ALL)
        )
        if is_free and rows_of_operands(x, rows):
            return self._by_rows(x, rows, row_set)
        return self._order(row_set).pack(self.whole[x], rows)

    def _by_rows(self, node: Node, rows: Coordinates, row_set: RowSet) -> Node:
        """The op, on packed operands."""
        of_operands, zero_padded = rows_of_operands(node, rows), self._order(row_set).zero_padded
        assert of_operands is not None
        if node.op == "where":
            for position, wanted in ((1, True), (2, False)):
                if self._liveness.is_always(node, wanted, rows, row_set):
                    return self._read(node.inputs[position], rows, row_set)
        inputs = [
            self._read(x, own, row_set) if own else self.whole[x]
            for x, own in zip(operands(node), of_operands)
        ]
        match node.op:
            case "matmul":
                return zero_padded(ops.matmul(zero_padded(inputs[0]), inputs[1]))
            case "biased":  # it takes the product itself, which is then not rounded
                product, padded = inputs[0], behind_views(inputs[0])
                product = ops.under_views(product, padded.inputs[1]) if _is_product(padded) else product
                return zero_padded(composites.biased(product, inputs[1], **node.attrs))
            case "broadcast" if not of_operands[0]:
                repeated = ops.broadcast(inputs[0], (row_set.capacity, *without(rows, node.shape)))
                return zero_padded(repeated) if node.dtype.is_floating_point else repeated
            case "get":
                return _with_packed_gradient(node.inputs[0].attrs["backward"], inputs, of_operands)
        return _on_each_row(node, rows, inputs)


def _on_each_row(node: Node, rows: Coordinates, inputs: Sequence[Node]) -> Node:
    return batching.batched(make(node.op, (), without(rows, node.shape), node.dtype, **node.attrs), inputs)


def _with_packed_gradient(backward: Body, inputs: Sequence[Node], rows: Sequence[Coordinates]) -> Node:
    """A custom gradient on these inputs, which are packed by `rows`."""
    first_saved = 1 + len(backward.results)
    value, sources, saved = inputs[0], inputs[1:first_saved], inputs[first_saved:]
    params = {
        old: ops.param(old.attrs["position"], x.shape, x.dtype)
        for old, x in zip(backward.params, [*saved, value])
    }

    @functools.cache
    def packed(x: Node, own: Coordinates) -> Node:
        if not own:
            return ops.unsqueeze(x, 0)
        if x.op in ("param", "full"):
            return params.get(x) or make("full", (), (1, *without(own, x.shape)), x.dtype, **x.attrs)
        return _on_each_row(x, own, list(map(packed, x.inputs, rows_of_operands(x, own) or ())))

    results = tuple(map(packed, backward.results, rows[1:]))
    return ops.custom_gradient([value], sources, saved, Body(tuple(params.values()), results))[0]


def _is_product(x: Node) -> bool:
    return x.op == "where" and behind_views(x.inputs[1]).op == "matmul"
