"""Chooses the values that a forward program saves for a backward one, which computes the rest again.

That is a minimum cut. On one side lie the inputs and all that is too costly to compute twice, and on the
other all that depends on a cotangent. Cutting at a value costs the bytes that saving it moves.

The caller may change an argument before the backward pass. Eager PyTorch then sees the change only where a
derivative reads an argument that it saved. Ours refer to an argument in just those places, and a forward
value is computed again only from copies.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass

import networkx

from ..graph.ir import Node, behind_views, originating, substitute, toposort
from ..graph.op_table import MAPS, TUPLES, VIEWS, ops_where
from ..graph.traversal import postorder

_CONSTANTS = frozenset({"constant", "full", "iota"})
_CHEAP = (MAPS | VIEWS | _CONSTANTS | {"gather"}) - ops_where(lambda op: op.slow)
_ALLOCATION = 2048  # bytes that could be moved in the time that another tensor takes to make and pass on
_FORWARD, _BACKWARD = "forward", "backward"
_NONE: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Partition:
    kept: Sequence[Node]  # the inputs to keep a reference to
    stored: Sequence[Node]  # the values to store, which may be copies of inputs
    settled: Container[Node]  # the values that must be as they were in the forward pass
    readers: Sequence[frozenset[int]]  # for each of `kept` and `stored`, the cotangents that need it

    def reading(self, roots: Sequence[Node], given: Sequence[Node]) -> list[Node]:
        """The roots, with `given` in place of the kept and the stored values."""
        kept, stored = dict(zip(self.kept, given)), dict(zip(self.stored, given[len(self.kept) :]))
        new = dict(stored)

        def operand(x: Node, reader: Node | None) -> Node:
            value = behind_views(x)
            is_kept = value in kept and not (reader in self.settled and value in stored)
            return substitute([x], {value: kept[value] if is_kept else new[value]})[0]

        for node in toposort(roots, stop=stored):
            if node.op not in VIEWS:
                with originating(node.origin):
                    new[node] = node.over({x: operand(x, node) for x in node.inputs})
        return [operand(x, None) for x in roots]


def partition(
    results: Sequence[Node],
    gradients: Sequence[Node],
    cotangents: Sequence[Node],
    constant: Container[Node],
    saved_by_eager: Container[Node],
    redone_by_eager: Container[Node],
    selections: Mapping[Node, Node],
    unsaved: Container[Node],
) -> Partition:
    """Nobody else has the `constant` inputs. Eager's own derivatives compute `redone_by_eager` again.

    For each of the `selections` its source is saved, so that the backward program sees where rows end. The
    `unsaved` values are computed again, whatever that seems to cost.
    """
    backward_only = _dependents(gradients, cotangents)
    forward = toposort(results)
    in_forward, stored = set(forward), _operands_in_memory(forward, selections)
    stored_twice = stored & _operands_in_memory(backward_only, selections)
    settled = {x for x in forward if x.inputs and x.op not in VIEWS and x not in redone_by_eager}

    def is_referred_to(value: Node, reader: Node | None) -> bool:
        return value in constant or (value in saved_by_eager and reader not in settled)

    def operands(node: Node) -> list[Node]:
        """Those that have to be saved or computed."""
        return [
            x
            for x in map(behind_views, node.inputs)
            if x not in backward_only and not is_referred_to(x, node)
        ]

    read = [x for node in backward_only for x in operands(node)]
    read += [
        x for x in map(behind_views, gradients) if x not in backward_only and not is_referred_to(x, None)
    ]

    def stays_forward(node: Node) -> bool:
        is_costly = node.op not in _CHEAP or node in stored_twice
        return node.op == "input" or (node in in_forward and is_costly and node not in unsaved)

    def cost(node: Node) -> int:
        """What is stored anyway is only read once more."""
        passes = 1 if node in stored and node.op != "input" else 2
        return _ALLOCATION + passes * node.size * node.dtype.itemsize

    network = networkx.DiGraph()
    network.add_nodes_from((_FORWARD, _BACKWARD))
    network.add_edges_from(((x, "out"), _BACKWARD) for x in read)
    candidates = postorder(read, lambda node: () if stays_forward(node) else operands(node))
    for node in candidates:
        can_be_saved = node.op not in TUPLES | _CONSTANTS and node not in selections and node not in unsaved
        # An edge with no capacity cannot be cut.
        network.add_edge((node, "in"), (node, "out"), **({"capacity": cost(node)} if can_be_saved else {}))
        is_pinned = stays_forward(node) and node.op not in _CONSTANTS
        sources = [_FORWARD] if is_pinned else [(x, "out") for x in operands(node)]
        network.add_edges_from((source, (node, "in")) for source in sources)
    _, (early, _) = networkx.minimum_cut(network, _FORWARD, _BACKWARD)

    cut = [x for x in candidates if (x, "in") in early and (x, "out") not in early]
    # From each node that the backward program computes, on to its operands, with the cotangents that need it.
    needed_by: dict[Node, frozenset[int]] = {}
    kept: dict[Node, frozenset[int]] = {}

    def note(value: Node, reader: Node | None, users: frozenset[int]) -> None:
        value = behind_views(value)
        table = kept if is_referred_to(value, reader) else needed_by
        table[value] = table.get(value, _NONE) | users

    for x in gradients:
        note(x, None, backward_only.get(x) or frozenset(range(len(cotangents))))
    for node in reversed(toposort(gradients, stop=set(cut))):
        for x in () if node.op in VIEWS else node.inputs:
            note(x, node, backward_only.get(node) or needed_by.get(node, _NONE))
    return Partition(list(kept), cut, settled, [*kept.values(), *(needed_by[x] for x in cut)])


def _dependents(roots: Sequence[Node], sources: Sequence[Node]) -> dict[Node, frozenset[int]]:
    """The nodes that the roots need and that depend on `sources`, with the positions of those."""
    found = {x: frozenset([i]) for i, x in enumerate(sources)}
    for node in toposort(roots):
        if positions := _NONE.union(*(found[x] for x in node.inputs if x in found)):
            found[node] = positions
    return found


def _operands_in_memory(nodes: Collection[Node], selections: Mapping[Node, Node]) -> set[Node]:
    readers = (node for node in nodes if node.op == "matmul" or node.op in TUPLES)
    operands = (behind_views(x) for node in readers for x in node.inputs)
    return {selections.get(x, x) for x in operands}
