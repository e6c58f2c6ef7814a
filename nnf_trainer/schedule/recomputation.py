"""Computes a matmul's operand again for its gradient, where that is cheap and its source is kept anyway."""

import collections
from collections.abc import Mapping, Sequence

from ..graph.ir import Graph, Node, behind_views, make, substitute, toposort, users_of
from .storage import cheap_to_recompute

_SMALLEST = 1 << 16  # elements: less is not worth another kernel


def matmul_levels(nodes: Sequence[Node]) -> dict[Node, int]:
    """The most matmuls on a path to each of `nodes`, which are in topological order."""
    level: dict[Node, int] = {}
    for node in nodes:
        level[node] = max(map(level.__getitem__, node.inputs), default=0) + (node.op == "matmul")
    return level


class Lifetimes:
    """How long values are needed, counted in layers, before anything is scheduled."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.users = users_of(nodes)
        self._cheap, self._level = cheap_to_recompute(nodes), matmul_levels(nodes)

    def is_late(self, user: Node, value: Node) -> bool:
        """Whether `user` comes after the layer that follows `value`."""
        return self._level[user] > self._level[value] + 1

    def source_outlives(self, value: Node) -> bool:
        """Whether a cheap chain leads to `value` from something that is needed after the next layer."""
        x = value
        while x in self._cheap and (sources := [y for y in x.inputs if not y.is_repetition]):
            x = sources[0]
            if any(self.is_late(user, value) for user in self.users[x]):
                return True
        return False


def recompute_operands(graph: Graph) -> Graph:
    """A norm's result, for one, then lives only until the next layer has read it.

    Each use reads its own copy, which is a reshape marked `copy`. Fusion does not hoist a late one.
    """
    nodes = toposort(graph.roots)
    lifetimes = Lifetimes(nodes)
    uses: dict[Node, list[Node]] = collections.defaultdict(list)  # the matmuls that read a value
    for node in nodes:
        if node.op == "matmul":
            for x in node.inputs:
                uses[behind_views(x)].append(node)

    shared = [x for x, matmuls in uses.items() if x.size >= _SMALLEST and len(matmuls) > 1]
    chosen = set(filter(lifetimes.source_outlives, shared))

    def operand(matmul: Node, x: Node, new: Mapping[Node, Node]) -> Node:
        if (value := behind_views(x)) not in chosen or "copy" in x.attrs:
            return new[x]
        when = "late" if lifetimes.is_late(matmul, value) else "early"
        copy = make("reshape", (new[value],), value.shape, value.dtype, copy=when)
        return substitute([new[x]], {new[value]: copy})[0]

    def build(node: Node, new: Mapping[Node, Node]) -> Node:
        if node.op != "matmul":
            return node.over(new)
        return node.with_inputs([operand(node, x, new) for x in node.inputs])

    return graph.rebuilt(build) if chosen else graph
