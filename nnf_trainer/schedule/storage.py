"""Decides which values are computed once and kept, in one reverse pass. All others are inlined in each use.

A kept value need not reach memory: if all its readers join its kernel, it stays in a register.
"""

import collections
from collections.abc import Iterable, Sequence

from ..graph.ir import MAPS, REDUCTIONS, VIEWS, Node, toposort
from . import views
from .index import Index, Var, ravel

IN_MEMORY = frozenset({"input", "param", "constant", "get"})
_ALWAYS_KEPT = IN_MEMORY | REDUCTIONS | {"matmul", "concat", "scatter_add", "call", "scan"}
_CHEAP = MAPS - {"div", "rem", "pow", "sqrt", "log", "log1p", "sin", "cos", "mix"}
_LONGEST_RECOMPUTATION = 6
_DEEPEST_INLINING = 64


def kept_values(roots: Sequence[Node], forced: Iterable[Node], fusion_level: int) -> set[Node]:
    """Each root is read once, by whatever copies it out."""
    nodes = toposort(roots)
    kept = {x for x in nodes if x.op in _ALWAYS_KEPT or "copy" in x.attrs} | set(forced)
    cheap = cheap_to_recompute(nodes)
    readers: dict[Node, set[object]] = collections.defaultdict(set)  # one for each way that it is reached
    repeated: set[Node] = set()  # read more than once an element
    depth: dict[Node, int] = collections.defaultdict(int)
    for position, root in enumerate(roots):
        readers[root].add(position)
    for node in reversed(nodes):
        shared = len(readers[node]) > 1 and node not in cheap
        if (node.op in MAPS or node.op == "gather") and (shared or node in repeated or fusion_level == 0):
            kept.add(node)
        if node in repeated and _transposes(node):
            kept.add(node)
        if node.inputs and depth[node] > _DEEPEST_INLINING:
            kept.add(node)
        if fusion_level < 2 and (node.op in VIEWS - {"reshape", "broadcast"} or node.op in REDUCTIONS):
            kept.update(x for x in (node, *node.inputs) if x.inputs)
        kept.update(_operands_in_memory(node, kept))
        ways = {node} if node in kept else readers[node]
        for position, x in enumerate(node.inputs):
            moves = (
                node.op in VIEWS - {"reshape"} or node.op == "concat" or (node.op, position) == ("gather", 0)
            )
            readers[x].update({(way, node, position) for way in list(ways)[:2]} if moves else list(ways)[:2])
            depth[x] = max(depth[x], 1 if node in kept else depth[node] + 1)
            if (node in repeated and node not in kept) or (node.size > x.size and node.op in _REPEATING):
                repeated.add(x)
    return kept


_REPEATING = ("broadcast", "window", "gather")


def _transposes(node: Node) -> bool:
    """Whether this is a permute whose adjacent elements are far apart, and so slow to read."""
    moved = (
        [axis for axis, size in zip(node.attrs["order"], node.shape) if size > 1]
        if node.op == "permute"
        else []
    )
    return bool(moved) and moved[-1] != max(moved)


def cheap_to_recompute(nodes: Sequence[Node]) -> set[Node]:
    """Short chains of ops on one full-sized value. Reading that costs no more than reading them."""
    length: dict[Node, int] = {}
    for node in nodes:
        sources = {x for x in node.inputs if x.op not in ("full", "broadcast")}
        if node.op in _CHEAP and len(sources) <= 1:
            length[node] = 1 + max((length.get(x, 0) for x in sources), default=0)
            if length[node] > _LONGEST_RECOMPUTATION:
                del length[node]
    return set(length)


def _operands_in_memory(node: Node, kept: set[Node]) -> list[Node]:
    """What must be kept for an op that takes pointers: a view's source, if the op can follow the view."""
    if node.op == "matmul":
        resolved = [views.resolve(x, at, kept) for x, at in zip(node.inputs, views.matmul_space(node)[2])]
        return [base if _separable(at) else x for x, (base, at) in zip(node.inputs, resolved)]
    if node.op not in ("call", "scan"):
        return []
    library = node.op == "call" and not node.attrs["fallible"]
    operands = []
    for x in node.inputs[node.attrs.get("carries", 0) :]:
        position = ravel(views.axes_of(x))
        base, at = views.resolve(x, position, kept)
        strided = all(isinstance(atom, Var) and weight > 0 for atom, weight in at.terms)
        operands.append(base if at.terms == position.terms or (library and strided) else x)
    return operands


def _separable(index: Index) -> bool:
    return all(len(Index.of(atom).variables) == 1 for atom, _ in index.terms)
