"""Finds the elements of each value that a result depends on, in one pass from the results to the inputs.

A dead element may be replaced by zero. Its cotangent is zero, but a derivative that is infinite at zero would
turn that into NaN. So each node is one of three kinds:

- It is packed. It computes its live rows and no others, and needs those of its operands.
- It is computed whole, but is finite at zero, and so is its derivative. It needs what its live elements read.
- It is computed whole, and needs all of its operands.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import torch

from .. import ops
from ..attention import Attention
from ..ir import Node, apply, toposort
from ..op_table import CONTRACTIONS, CONVOLUTIONS, OPS, REDUCTIONS, VIEWS, OpKind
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
from .layouts import Threshold, row_layouts, rows_of_operands
from .masks import ALL, NO_MASKS, Live, Mask, Term, behind, differing, shifted, up_to_last, where_is

_FINITE_AT_ZERO = VIEWS | REDUCTIONS | {"add", "sub", "mul", "neg", "where", "cast", "autocast", "biased"}
_FINITE_AT_ZERO |= {"concat", "gather", "matmul", "attention", "stop_gradient", "relu", "gelu", "tanh"}
_FINITE_AT_ZERO |= {"softmax", "log_softmax"}
_KEEPS_ZEROS = frozenset({"cast", "autocast", "stop_gradient", "neg", "div"})  # those of its first operand
_COSTLY = CONTRACTIONS | CONVOLUTIONS | {"attention", "scan"}


class RowSet(NamedTuple):
    """Some of `capacity` rows."""

    capacity: int
    live: Live


class Liveness:
    """`data` are the floating-point inputs that may be masks: they come with the batch, untrained."""

    def __init__(self, roots: Sequence[Node], data: Container[Node], threshold: Threshold) -> None:
        self._roots, self._data, self._nodes = roots, data, toposort(roots)
        self._anchors = dict.fromkeys(filter(threshold.admits, self._nodes))
        self.layouts = row_layouts(self._nodes, self._anchors)
        # Masks must be known before the work that they save, so only these nodes can be masks.
        self.early: set[Node] = set()
        self._random: set[Node] = set()
        for node in self._nodes:
            is_cheap = node.op not in _COSTLY and (OPS[node.op].kind is not OpKind.TUPLE or node.op == "call")
            if is_cheap and self.early.issuperset(node.inputs):
                self.early.add(node)
            if node.op == "mix" or not self._random.isdisjoint(node.inputs):
                self._random.add(node)
        self._nonzeros: dict[Node, Term] = {}
        self.needs: dict[Node, Live] = {}
        self.requests: dict[
            Node, list[tuple[Node | None, Live]]
        ] = {}  # what each reader needs, or the caller
        self.packed: dict[Node, RowSet] = {}
        self.queries: dict[Node, Node] = {}  # for an attention, the live ones
        if self.layouts:
            self._propagate(None)
            if of_anchors := [rows for node, rows in self.packed.items() if node in self._anchors]:
                self._propagate(list(dict.fromkeys(of_anchors)))
            else:
                self.packed = {}

    def is_always(self, choice: Node, wanted: bool, rows: Coordinates, row_set: RowSet) -> bool:
        """Whether the condition of a `where` has this value in all of these rows."""
        computed = row_set.live.through(AxisMap.to_rows(rows, choice.size).inverse())
        return choice.inputs[0] in self.early and computed <= Live.of([where_is(choice.inputs[0], wanted)])

    def _propagate(self, of_anchors: Sequence[RowSet] | None) -> None:
        self.needs, self.packed, self.queries = dict.fromkeys(self._roots, ALL), {}, {}
        self.requests = {root: [(None, ALL)] for root in self._roots}
        for node in reversed(self._nodes):
            if node not in self.needs:
                continue
            live = self._computed(node, self.needs[node], of_anchors)
            for position, x in enumerate(operands(node)):
                needed = self._read(node, position, live)
                self.requests.setdefault(x, []).append((node, needed))
                self.needs[x] = self.needs[x] | needed if x in self.needs else needed

    def _computed(self, node: Node, live: Live, of_anchors: Sequence[RowSet] | None) -> Live:
        """Decides how to compute a node, and returns the elements whose operands must be right."""
        if live == ALL or node.op in VIEWS - {"slice"}:
            return live
        if node.op == "attention":
            return self._by_queries(node, live)
        if node in self.layouts:
            to_rows = AxisMap.to_rows(self.layouts[node], node.size)
            rows: RowSet | None = RowSet(volume(self.layouts[node]), live.through(to_rows))
            if rows and of_anchors is not None and node not in self._anchors:
                rows = _shared(rows, of_anchors)
            if rows and rows.live != ALL:
                self.packed[node] = rows
                return rows.live.through(to_rows.inverse())
        divides_by_number = node.op == "div" and node.inputs[1] in self.early
        return live if node.op in _FINITE_AT_ZERO or divides_by_number else ALL

    def _by_queries(self, node: Node, live: Live) -> Live:
        to_queries = AxisMap(node.shape, (*node.shape[:-1], 1), [*range(node.rank - 1), None])
        queries = live.through(to_queries)
        if queries != ALL:
            self.queries[node] = ops.reshape(queries.value(node.size // node.shape[-1]), to_queries.target)
        return queries.through(to_queries.inverse())

    def _read(self, node: Node, position: int, live: Live) -> Live:
        """The elements of an operand that the `live` ones of `node` depend on."""
        if node.op == "slice" and node.attrs["step"] == 1 and node.size:
            return self._before_slice(node, live)
        if node.op == "attention" and position in (1, 2):
            return self._keys(node, position, live)
        if has_own_gradient(node) and node in self.packed:
            rows = (rows_of_operands(node, self.layouts[node]) or [])[position]
            to_rows = AxisMap.to_rows(rows, operands(node)[position].size)
            return self.packed[node].live.through(to_rows.inverse()) if rows else ALL
        needed = live.through(axis_map(node, position))
        if operands(node)[position] in self.early:  # its masks would save less than they cost
            return needed
        if node.op == "where" and position > 0 and node.inputs[0] in self.early:
            return needed & where_is(node.inputs[0], position == 1)
        return needed & self._nonzero(node.inputs[1 - position]) if node.op == "mul" else needed

    def _before_slice(self, node: Node, live: Live) -> Live:
        (x,), axis, start = node.inputs, node.attrs["axis"], node.attrs["start"]
        needed = live.mapped(lambda mask: shifted(mask, node.shape, axis, start, x.shape[axis]))
        cuts_rows = any(piece.axis == axis for piece in pieces_of(self.layouts.get(x, ()), x.shape) or ())
        if not cuts_rows or 2 * node.size > x.size:
            return needed
        positions = ops.iota(x.shape[axis], torch.int32)
        is_taken = (positions >= start) & (positions < start + node.shape[axis])
        return needed & frozenset([Mask(is_taken, (axes_of(x.shape)[axis],))])

    def _keys(self, node: Node, position: int, live: Live) -> Live:
        """The keys, or their values, that a live query may see."""
        attention, keys, tokens = Attention.of(node), node.inputs[position], node.rank - 2
        if attention.causal and keys.shape[tokens] == node.shape[tokens]:
            earlier = live.mapped(lambda mask: up_to_last(mask, node.shape, tokens))
            needed = earlier.through(AxisMap(node.shape, keys.shape, [*range(tokens + 1), None]))
        else:
            needed = live.through(axis_map(node, position))
        if attention.bias not in self.early or (visible := attention.visible()) is None:
            return needed
        pairs = ALL & where_is(ops.broadcast(visible, attention.scores_shape), True)
        (seen,) = pairs.through(
            AxisMap(attention.scores_shape, keys.shape, [*range(tokens), None, tokens])
        ).terms
        return needed & seen

    def _nonzero(self, x: Node) -> Term:
        """Masks outside of which `x` is zero, and stays so whatever the weights are."""
        if x not in self._nonzeros:
            self._nonzeros[x] = (
                self._find_nonzero(x) if x in self.early and x not in self._random else NO_MASKS
            )
        return self._nonzeros[x]

    def _find_nonzero(self, x: Node) -> Term:
        if x.dtype == torch.bool:
            return where_is(x, True)
        if x.op in VIEWS:
            return behind(x, self._nonzero(x.inputs[0])) or NO_MASKS
        if x.op in _KEEPS_ZEROS:
            return self._nonzero(x.inputs[0])
        if x.op == "mul":
            return self._nonzero(x.inputs[0]) | self._nonzero(x.inputs[1])
        if x in self._data or (not x.dtype.is_floating_point and x.op != "full"):
            return where_is(apply("ne", x, 0), True)
        return differing(x, 0)


def _shared(rows: RowSet, of_anchors: Sequence[RowSet]) -> RowSet | None:
    """The rows for a cheap node to compute. To gather others than a matmul's would not pay."""
    others = [other for other in of_anchors if other.capacity == rows.capacity]
    if wider := [other for other in others if rows.live <= other.live]:
        return next(x for x in wider if not any(y != x and y.live <= x.live for y in wider))
    return rows if any(other.live <= rows.live for other in others) else None
