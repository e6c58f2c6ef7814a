"""Finds the elements of each value that a result depends on, in one pass from the results to the inputs.

A dead element may be replaced by zero. Its cotangent is zero, but a derivative that is infinite at zero would
turn that into NaN. So each node is one of three kinds:

- It is packed. It computes its live rows and no others, and needs those of its operands.
- It is computed whole, but is finite at zero, and so is its derivative. It needs what its live elements read.
- It is computed whole, and needs all of its operands.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import ops, training_ops
from ..attention import Attention
from ..ir import Node, behind_broadcast, toposort
from ..op_table import PROVISIONAL, REDUCTIONS, VIEWS
from ..selections import POINTWISE
from .coordinates import (
    AxisMap,
    Coordinates,
    axes_of,
    axis_map,
    has_own_gradient,
    operands,
    pieces_of,
    volume,
)
from .hulls import Hulls
from .layouts import Threshold, row_layouts, rows_of_operands
from .magnitudes import hiding_gaps
from .masks import ALL, NO_MASKS, Live, Mask, Term, shifted, where_is
from .zeros import Zeros

_FINITE_AT_ZERO = VIEWS | REDUCTIONS | {"add", "sub", "mul", "neg", "where", "cast", "autocast", "biased"}
_FINITE_AT_ZERO |= {"concat", "gather", "matmul", "attention", "stop_gradient", "relu", "gelu", "tanh"}
_FINITE_AT_ZERO |= {"softmax", "log_softmax"}


class RowSet(NamedTuple):
    """Some of `capacity` rows."""

    capacity: int
    live: Live
    differentiated: Live | None = None  # those whose cotangent may be other than zero, if they are fewer


class Liveness:
    """`data` are the floating-point inputs that may be masks: they come with the batch, untrained.

    `losses` are all that is to be differentiated, if that is known. Other results need rows only forward.
    """

    def __init__(
        self, roots: Sequence[Node], losses: Sequence[Node], data: Container[Node], threshold: Threshold
    ) -> None:
        self._nodes = toposort(roots)
        self._anchors = dict.fromkeys(filter(threshold.admits, self._nodes))
        self.layouts = row_layouts(self._nodes, self._anchors)
        self._zeros, self._hulls = Zeros(self._nodes, set(roots), data), Hulls()
        self.early = self._zeros.early
        self._gaps = hiding_gaps(self._nodes, self.early) if self.layouts else {}
        self.needs: dict[Node, Live] = {}
        # What each reader of a value needs, where None stands for the caller.
        self.requests: dict[Node, list[tuple[Node | None, Live]]] = {}
        self.packed: dict[Node, RowSet] = {}
        self.queries: dict[Node, RowSet] = {}  # of an attention
        self.has_whole_cotangent: set[Node] = set()
        if not self.layouts:
            return
        is_partial = bool(losses) and self._reads_beside(roots, losses)
        self._solve(losses if is_partial else roots)
        self.has_whole_cotangent = {x for x, live in self.needs.items() if live == ALL}
        if is_partial:
            packed, queries = self.packed, self.queries
            self._solve(roots)
            self.packed, self.queries = _ranked(self.packed, packed), _ranked(self.queries, queries)

    def _reads_beside(self, roots: Sequence[Node], losses: Sequence[Node]) -> bool:
        """Whether a result reads rows by another way than through a loss or its gradient."""
        past = {*losses, *self.early, *(x for x in self._nodes if x.op in PROVISIONAL)}
        return any(x in self.layouts or x.op == "attention" for x in toposort(roots, stop=past))

    def _solve(self, roots: Sequence[Node]) -> None:
        """The first pass finds the rows of large matmuls, and the second lets other nodes share those."""
        self._propagate(roots, None)
        if of_anchors := [rows for node, rows in self.packed.items() if node in self._anchors]:
            self._propagate(roots, list(dict.fromkeys(of_anchors)))
        else:
            self.packed, self.queries = {}, {}

    def is_always(self, choice: Node, wanted: bool, rows: Coordinates, row_set: RowSet) -> bool:
        """Whether the condition of a `where` has this value in all of these rows."""
        computed = row_set.live.through(AxisMap.to_rows(rows, choice.size).inverse())
        return choice.inputs[0] in self.early and computed <= Live.of([where_is(choice.inputs[0], wanted)])

    def _propagate(self, roots: Sequence[Node], of_anchors: Sequence[RowSet] | None) -> None:
        self.needs, self.packed, self.queries = dict.fromkeys(roots, ALL), {}, {}
        self.requests = {root: [(None, ALL)] for root in roots}
        for node in reversed(self._nodes):
            if node not in self.needs:
                continue
            live = self._computed(node, self.needs[node], of_anchors)
            for position, x in enumerate(_read_operands(node)):
                needed = self._read(node, position, live)
                self.requests.setdefault(x, []).append((node, needed))
                self.needs[x] = self.needs[x] | needed if x in self.needs else needed

    def _computed(self, node: Node, live: Live, of_anchors: Sequence[RowSet] | None) -> Live:
        """Decides how to compute a node, and returns the elements whose operands must be right."""
        if live == ALL or node.op in VIEWS - {"slice"}:
            return live
        if node.op == "attention":
            return self._by_queries(node, live)
        is_finite = node.op in _FINITE_AT_ZERO or (node.op == "div" and node.inputs[1] in self.early)
        if node in self.layouts:
            to_rows = AxisMap.to_rows(self.layouts[node], node.size)
            rows: RowSet | None = RowSet(volume(self.layouts[node]), live.through(to_rows))
            if rows and of_anchors is not None and node not in self._anchors:
                rows = _shared(rows, of_anchors)
            if rows and rows.live != ALL:
                self.packed[node] = rows
                return live if is_finite and node.op in POINTWISE else rows.live.through(to_rows.inverse())
        return live if is_finite else ALL

    def _by_queries(self, node: Node, live: Live) -> Live:
        to_queries = AxisMap(node.shape, (*node.shape[:-1], 1), [*range(node.rank - 1), None])
        queries = live.through(to_queries)
        if queries != ALL:
            self.queries[node] = RowSet(node.size // node.shape[-1], queries)
        return queries.through(to_queries.inverse())

    def _read(self, node: Node, position: int, live: Live) -> Live:
        """The elements of an operand that the `live` ones of `node` depend on."""
        if node.op == "slice" and node.attrs["step"] == 1 and node.size:
            return self._before_slice(node, live)
        if node.op == "attention" and position > 0:
            return self._by_attention(node, position, live)
        if has_own_gradient(node) and node in self.packed:
            rows = (rows_of_operands(node, self.layouts[node]) or [])[position]
            to_rows = AxisMap.to_rows(rows, operands(node)[position].size)
            return self.packed[node].live.through(to_rows.inverse()) if rows else ALL
        needed = live.through(axis_map(node, position))
        if operands(node)[position] in self.early:  # its masks would save less than they cost
            return needed
        match node.op:
            case "where" if position > 0 and node.inputs[0] in self.early:
                return needed & where_is(node.inputs[0], position == 1)
            case "mul":
                return needed & self._other_factor(node, position)
            case "add":
                return needed & self._zeros.unhidden(node, position)
            case "matmul" if node.size and node.inputs[0].size:
                return self._by_product(node, position, live)
            case "gather" if position == 0 and node.inputs[1] in self.early:
                return needed & self._gathered(node, live)
        return needed

    def _other_factor(self, product: Node, position: int) -> Term:
        """Where that is not zero. It has to be computed, so two factors cannot both excuse each other."""
        own, other = product.inputs[position], product.inputs[1 - position]
        if position == 0 and other not in self.early and self._zeros.nonzero(own):
            return NO_MASKS
        return self._zeros.nonzero(other)

    def _by_product(self, node: Node, position: int, live: Live) -> Live:
        """The elements of a factor that a live element multiplies by something other than zero."""
        (a, b), (*batch, rows, columns) = node.inputs, range(node.rank)
        nonzero = self._other_factor(node, position)
        if position == 0:
            depths = (ALL & nonzero).through(AxisMap(b.shape, a.shape, [*batch, columns, None]))
            return depths.within(live.through(axis_map(node, 0)))
        # Where attention is written out, its keys are the columns of one product and the depths of the next.
        weights = self._hulls.with_keys(live.through(axis_map(node, 0)) & nonzero, a.shape)
        depths = weights.through(AxisMap(a.shape, b.shape, [*batch, None, rows]))
        by_columns = self._hulls.with_keys(live, node.shape).through(axis_map(node, 1))
        return depths.within(by_columns)

    def _by_attention(self, node: Node, position: int, live: Live) -> Live:
        """The keys or values that a live query may see, or the live queries' part of a bias."""
        attention, x, (*batch, queries, _) = Attention.of(node), node.inputs[position], range(node.rank)
        shape = attention.scores_shape
        pairs = live.through(AxisMap(node.shape, shape, [*batch, queries, None]))
        if position > 2:
            has_axes = [axis if size > 1 else None for axis, size in enumerate(x.shape)]
            return ALL if x in self.early else pairs.through(AxisMap(shape, x.shape, has_axes))
        bias = attention.bias and self._zeros.bias_in(attention.bias)
        if visible := replace(attention, bias=bias).visible(self._gaps.get(node)):
            pairs &= where_is(ops.broadcast(visible, shape), True)
        pairs = self._hulls.with_keys(pairs, shape, attention.causal)
        return pairs.through(AxisMap(shape, x.shape, [*batch, None, queries]))

    def _gathered(self, node: Node, live: Live) -> Term:
        """The rows that a gather takes, unless it is likely to take them all."""
        x, index, axis = node.inputs[0], behind_broadcast(node.inputs[1]), node.attrs["axis"]
        is_choosy = 2 * node.size <= x.size or (node.size <= x.size and live != ALL)
        if not (node.size and is_choosy and self._cuts_rows(x, axis)):
            return NO_MASKS
        hits = ops.full(ops.resized(index.shape, axis, x.shape[axis]), 0, torch.int32)
        hits = ops.scatter_add(hits, index, ops.full(index.shape, 1, torch.int32), axis)
        return where_is(ops.broadcast(hits > 0, x.shape), True)

    def _cuts_rows(self, x: Node, axis: int) -> bool:
        return any(piece.axis == axis for piece in pieces_of(self.layouts.get(x, ()), x.shape) or ())

    def _before_slice(self, node: Node, live: Live) -> Live:
        (x,), axis, start = node.inputs, node.attrs["axis"], node.attrs["start"]
        needed = live.mapped(lambda mask: shifted(mask, node.shape, axis, start, x.shape[axis]))
        if not self._cuts_rows(x, axis) or 2 * node.size > x.size:
            return needed
        positions = ops.iota(x.shape[axis], torch.int32)
        is_taken = (positions >= start) & (positions < start + node.shape[axis])
        return needed & frozenset([Mask(is_taken, (axes_of(x.shape)[axis],))])


def _ranked(forward: Mapping[Node, RowSet], backward: Mapping[Node, RowSet]) -> dict[Node, RowSet]:
    """The rows that each node computes, with those among them that its gradient needs."""
    found = dict(forward)
    for node, (capacity, fewer, _) in backward.items():
        live = forward[node].live if node in forward else ALL
        if not live <= fewer:
            found[node] = RowSet(capacity, live, fewer if fewer <= live else fewer.within(live))
    return found


def _shared(rows: RowSet, of_anchors: Sequence[RowSet]) -> RowSet | None:
    """The rows for a cheap node to compute. To gather others than a matmul's would not pay."""
    others = [other for other in of_anchors if other.capacity == rows.capacity]
    if wider := [other for other in others if rows.live <= other.live]:
        return next(x for x in wider if not any(y != x and y.live <= x.live for y in wider))
    return rows if any(other.live <= rows.live for other in others) else None


def _read_operands(node: Node) -> Sequence[Node]:
    """A backward pass names the edges of its checkpoints, but needs no more of them than the forward pass."""
    return node.inputs[: training_ops.first_edge(node)] if node.op == "gradient" else operands(node)
