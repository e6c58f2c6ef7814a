"""Cuts a graph at certain nodes, which then run in Python between the parts."""

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import fx

GraphFunction = Callable[..., Sequence[Any]]


def split(
    module: fx.GraphModule,
    cuts: Collection[fx.Node],
    compile: Callable[[fx.GraphModule, list[Any]], GraphFunction],
) -> GraphFunction:
    """A graph like `module`, in which each run of nodes between two `cuts` is one call of a compiled part."""
    outer = fx.Graph()
    made: dict[fx.Node, fx.Node] = {}
    order = list(module.graph.nodes)  # groupby would never end, as fx's own iterator starts again
    for stays, run in itertools.groupby(order, lambda x: x in cuts or x.op in ("placeholder", "output")):
        nodes = list(run)
        if stays:
            for node in nodes:
                made[node] = outer.node_copy(node, made.__getitem__)
            continue
        inside = set(nodes)
        inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        examples = [x.meta.get("example_value") for x in inputs]
        part = compile(_part(module, inputs, nodes, outputs), examples)
        results = outer.call_function(_as_function(part), tuple(made[x] for x in inputs))
        made |= {node: outer.call_function(operator.getitem, (results, i)) for i, node in enumerate(outputs)}
    return fx.GraphModule(module, outer).forward


def _part(
    module: fx.GraphModule, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> fx.GraphModule:
    graph = fx.Graph()
    made = {x: graph.placeholder(x.name) for x in inputs}
    for x, placeholder in made.items():
        placeholder.meta = dict(x.meta)
    for node in nodes:
        made[node] = graph.node_copy(node, made.__getitem__)
    graph.output(tuple(made[x] for x in outputs))
    return fx.GraphModule(module, graph)


def _as_function(part: GraphFunction) -> GraphFunction:
    """Generated code refers to what it calls by name."""

    def run_part(*args: Any) -> Sequence[Any]:
        return part(*args)

    return run_part
