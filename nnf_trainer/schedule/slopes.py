"""Keeps an activation's slope for the gradient, where otherwise its argument would be kept.

That takes the same memory, and what the two have in common, such as GELU's erf, is computed only once.
"""

import collections
from collections.abc import Mapping, Sequence

from ..graph.ir import Graph, Node, make, toposort
from ..graph.op_table import FLOAT_MAPS, MAPS
from .recomputation import Lifetimes


def keep_slopes(graph: Graph) -> Graph:
    """A slope becomes a reshape marked `copy`, which fusion hoists into the kernel that has its argument."""
    nodes = toposort(graph.roots)
    lifetimes = Lifetimes(nodes)
    slopes = {_slope(x, functions, lifetimes) for x, functions in _functions_by_argument(nodes).items()}

    def build(node: Node, new: Mapping[Node, Node]) -> Node:
        value = node.over(new)
        return make("reshape", (value,), value.shape, value.dtype, copy="early") if node in slopes else value

    return graph.rebuilt(build) if any(slopes) else graph


def _functions_by_argument(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For a value, the maps that depend on nothing but it and numbers."""
    argument_of: dict[Node, Node] = {}
    functions = collections.defaultdict(list)
    for node in nodes:
        arguments = {argument_of.get(x, x) for x in node.inputs if x.op != "full"}
        if node.op in MAPS and len(arguments) == 1:
            argument_of[node] = arguments.pop()
            functions[argument_of[node]].append(node)
    return functions


def _slope(argument: Node, functions: Sequence[Node], lifetimes: Lifetimes) -> Node | None:
    """The one of `functions` that is costly, is read only late, and is all that keeps `argument` alive."""
    family = {argument, *functions}
    readers = {x: [user for user in lifetimes.users[x] if user not in family] for x in (argument, *functions)}
    results = [x for x in readers if readers[x]]
    late = [x for x in results if all(lifetimes.is_late(user, x) for user in readers[x])]
    if len(late) != 1 or len(results) != 2 or argument in results:
        return None
    (slope,), (activation,) = late, {*results} - {*late}
    needs_argument = any(argument in x.inputs for x in toposort([slope], stop={argument, activation}))
    is_costly = any(x.op in FLOAT_MAPS for x in toposort([slope], stop={argument}))
    is_alive_anyway = not argument.inputs or lifetimes.source_outlives(argument)
    is_no_wider = slope.dtype.itemsize <= argument.dtype.itemsize
    return slope if needs_argument and is_costly and is_no_wider and not is_alive_anyway else None
