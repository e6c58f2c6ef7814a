"""Computes a matmul's operand again for its gradient, where that is cheap and its source is kept anyway."""

import collections

from ..graph.ir import Graph, Node, behind_views, make, originating, substitute, toposort, users_of
from .storage import cheap_to_recompute

_SMALLEST = 1 << 16  # elements: less is not worth another kernel


def recompute_operands(graph: Graph) -> Graph:
    """A norm's result, for one, then lives only until the next layer has read it.

    Each use reads its own copy, which is a reshape marked `copy`. Fusion does not hoist a late one.
    """
    nodes = toposort(graph.roots)
    users, cheap = users_of(nodes), cheap_to_recompute(nodes)
    level: dict[Node, int] = {}  # the most matmuls on a path to a node
    uses: dict[Node, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        level[node] = max((level[x] for x in node.inputs), default=0) + (node.op == "matmul")
        for x in node.inputs if node.op == "matmul" else ():
            uses[behind_views(x)].append(node)

    def source_outlives(value: Node) -> bool:
        x = value
        while x in cheap and (sources := [y for y in x.inputs if y.op not in ("full", "broadcast")]):
            x = sources[0]
            if any(level[user] > level[value] + 1 for user in users[x]):
                return True
        return False

    chosen = {
        x for x, matmuls in uses.items() if x.size >= _SMALLEST and len(matmuls) > 1 and source_outlives(x)
    }
    new: dict[Node, Node] = {}
    for node in nodes:
        inputs = [new[x] for x in node.inputs]
        with originating(node.origin):
            for i, value in enumerate(map(behind_views, node.inputs) if node.op == "matmul" else ()):
                if value in chosen:
                    when = "late" if level[node] > level[value] + 1 else "early"
                    copy = make("reshape", (new[value],), value.shape, value.dtype, copy=when)
                    inputs[i] = substitute([inputs[i]], {new[value]: copy})[0]
            new[node] = node.with_inputs(inputs)
    return graph.with_roots(new[root] for root in graph.roots)
