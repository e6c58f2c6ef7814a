"""Gathers the live rows of each value to the front, where products see dense tiles of them.

A packed value has a new first axis for its rows, and the axes that numbered them shrink to size one. Past
the live rows it holds garbage, and so does its gradient. Whatever reads across rows, in either pass, first
selects zeros there.

Where the gradient needs fewer rows, as it does when all logits are returned, those come first. Each op that
reads across rows is then differentiated as if it had been given only those.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from .. import composites, ops, training_ops
from ..attention import Attention
from ..ir import Body, Graph, Node, behind_views, make, originating, toposort
from ..op_table import VIEWS
from .coordinates import AxisMap, Coordinates, operands, volume, without
from .layouts import rows_of_operands
from .masks import ALL, Live, where_is
from .needs import Liveness, RowSet
from .row_order import RowOrder, on_each_row


def pack_live_rows(
    graph: Graph, liveness: Liveness, masked: Collection[str], edges: Collection[str]
) -> Graph:
    """The `masked` outputs select zeros for their padding, which the caller is to crop.

    Where such an output is packed anyway, it becomes a vector that begins with its real elements. The outputs
    that mark the `edges` of checkpoints stay packed.
    """
    if not liveness.packed:
        return graph
    rewriter = _Rewriter(liveness)
    for node in toposort(graph.roots):
        with originating(node.origin):
            rewriter.add(node)
    special = {name: x for name in masked if (x := rewriter.cropped(graph.outputs[name]))}
    special |= {name: rewriter.edge(graph.outputs[name]) for name in edges}
    graph = graph.with_roots(rewriter.whole[root] for root in graph.roots)
    return replace(graph, outputs={**graph.outputs, **special})


class _OnDemand(dict[Node, Node]):
    def __init__(self, build: Callable[[Node], Node]) -> None:
        self._build = build

    def __missing__(self, x: Node) -> Node:
        return self.setdefault(x, self._build(x))


class _Rewriter:
    """Is given the nodes in topological order."""

    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self.whole = _OnDemand(self._unpacked)  # each value in its own shape, where dead elements may be zero
        self._packed: dict[Node, Node] = {}
        self._products: dict[tuple[Node, RowOrder], Node] = {}  # packed matmuls, before any rows are selected
        self._order = functools.cache(lambda rows: RowOrder(*_vectors(rows)))

    def add(self, node: Node) -> None:
        liveness = self._liveness
        if row_set := liveness.packed.get(node):
            self._packed[node] = self._by_rows(node, liveness.layouts[node], row_set)
        if node in liveness.early and liveness.needs.get(node) == ALL:  # masks are made of the same nodes
            self.whole[node] = node
        elif row_set:
            return
        elif queries := liveness.queries.get(node):
            self.whole[node] = _for_queries(node.over(self.whole), queries)
        elif node.op == "gradient":
            first = training_ops.first_edge(node)
            inputs = [self.whole[x] if i < first else self.edge(x) for i, x in enumerate(node.inputs)]
            self.whole[node] = node.with_inputs(inputs)
        else:
            self.whole[node] = node.over(self.whole)

    def _unpacked(self, x: Node) -> Node:
        packed, rows = self._packed[x], self._liveness.layouts[x]
        with originating(x.origin):
            return self._in_both_passes(self._liveness.packed[x], lambda order: order.unpack(packed, rows, x))

    def edge(self, x: Node) -> Node:
        """The value through which the computation now goes, in place of `x`."""
        return self._packed.get(behind_views(x)) or self.whole[x]

    def _in_both_passes(self, row_set: RowSet, build: Callable[[RowOrder], Node]) -> Node:
        value = build(self._order(row_set))
        if row_set.differentiated is None:
            return value
        return ops.with_gradient_of(value, build(self._order(_backward(row_set))))

    def cropped(self, output: Node) -> Node | None:
        """What a `where` keeps of its last input, as a vector, if that is whole rows in their own order."""
        x = output.inputs[2] if output.op == "where" else None
        rows = self._liveness.layouts.get(x) if x else None
        if x is None or rows is None or len(rows) > 1 or rows[0].stride * rows[0].size != x.size:
            return None
        real, to_rows = Live.of([where_is(output.inputs[0], False)]), AxisMap.to_rows(rows, x.size)
        if real == ALL or not all(to_rows(mask.dims) for mask in real.masks):
            return None
        row_set = RowSet(volume(rows), real.through(to_rows))
        packed = self._order(row_set).filled(self._read(x, rows, row_set), ops.unspecified(x.dtype))
        return ops.reshape(packed, (x.size,))

    def _read(self, x: Node, rows: Coordinates, row_set: RowSet) -> Node:
        """Packed. A value that is needed whole is not bypassed, since its own gradient may be wanted."""
        liveness = self._liveness
        if (
            (own := liveness.packed.get(x))
            and row_set in (own, _backward(own))
            and liveness.layouts[x] == rows
        ):
            return self._packed[x]
        if x.op == "full":
            return make("full", (), (row_set.capacity, *without(rows, x.shape)), x.dtype, **x.attrs)
        is_free = x.op == "broadcast" or x not in liveness.has_whole_cotangent
        if x.op in VIEWS and x not in liveness.packed and is_free and rows_of_operands(x, rows):
            return self._by_rows(x, rows, row_set)
        return self._in_both_passes(row_set, lambda order: order.pack(self.whole[x], rows))

    def _by_rows(self, node: Node, rows: Coordinates, row_set: RowSet) -> Node:
        """The op, on packed operands."""
        of_operands = rows_of_operands(node, rows)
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
                return self._multiplied(row_set, *inputs)
            case "biased":
                return self._in_both_passes(row_set, lambda order: self._biased(node, order, *inputs))
            case "broadcast" if not of_operands[0]:
                repeated = ops.broadcast(inputs[0], (row_set.capacity, *without(rows, node.shape)))
                if not node.dtype.is_floating_point:
                    return repeated
                return self._in_both_passes(row_set, lambda order: order.zero_padded(repeated))
            case "get":
                return _with_packed_gradient(node.inputs[0].attrs["backward"], inputs, of_operands)
        return on_each_row(node, rows, inputs)

    def _multiplied(self, row_set: RowSet, a: Node, b: Node) -> Node:
        orders = map(self._order, (row_set, _backward(row_set)))
        products = {order: ops.matmul(order.zero_padded(a), b) for order in orders}
        result = self._in_both_passes(row_set, lambda order: order.zero_padded(products[order]))
        self._products |= {(result, order): product for order, product in products.items()}
        return result

    def _biased(self, node: Node, order: RowOrder, product: Node, bias: Node) -> Node:
        """It takes the matmul itself, which is then not rounded."""
        if bare := self._products.get((behind_views(product), order)):
            product = ops.under_views(product, bare)
        return order.zero_padded(composites.biased(product, bias, **node.attrs))


def _backward(rows: RowSet) -> RowSet:
    return RowSet(rows.capacity, rows.differentiated or rows.live)


def _vectors(rows: RowSet) -> tuple[Node, Node | None]:
    """Which rows are live, and which of them are differentiated, if not all."""
    if rows.differentiated is None:
        return rows.live.value(rows.capacity), None
    first = rows.differentiated.value(rows.capacity)
    return first | ~first if rows.live == ALL else rows.live.value(rows.capacity), first


def _for_queries(attention: Node, queries: RowSet) -> Node:
    def only(live: Node) -> Node:
        return replace(Attention.of(attention), live=ops.reshape(live, (*attention.shape[:-1], 1))).node()

    live, first = _vectors(queries)
    return ops.with_gradient_of(only(live), only(first or live))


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
        return on_each_row(x, own, list(map(packed, x.inputs, rows_of_operands(x, own) or ())))

    results = tuple(map(packed, backward.results, rows[1:]))
    return ops.custom_gradient([value], sources, saved, Body(tuple(params.values()), results))[0]
