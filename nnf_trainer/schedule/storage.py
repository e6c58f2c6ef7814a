"""Decides which values are computed once and kept, in one reverse pass. All others are inlined in each use.

A kept value need not reach memory: if all its readers join its kernel, it stays in a register.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence

from ..graph.ir import HALVES, Node, toposort
from ..graph.op_table import COMPARISONS, MAPS, OPS, REDUCTIONS, TUPLES, VIEWS, ops_where
from ..graph.scan import Scan
from . import views
from .index import Index, Var, ravel

IN_MEMORY = frozenset({"input", "param", "constant", "get"})  # no unit of its own computes these
ALWAYS_KEPT = IN_MEMORY | REDUCTIONS | TUPLES | {"matmul", "concat", "scatter_add"}
_COMPUTED_WHERE_READ = MAPS | {"gather"}  # inlining these repeats work, which inlining a view does not
_FUSED_FROM_LEVEL_2 = REDUCTIONS | (VIEWS - {"reshape", "broadcast"})
_CHEAP = MAPS - ops_where(lambda op: op.slow)
_LONGEST_RECOMPUTATION = 6
_DEEPEST_INLINING = 64  # lowering recurses through what is inlined


def kept_values(roots: Sequence[Node], forced: Iterable[Node], fusion_level: int) -> set[Node]:
    """Each root is read once, by whatever copies it out."""
    nodes = toposort(roots)
    kept = {x for x in nodes if x.op in ALWAYS_KEPT or "copy" in x.attrs} | set(forced)
    cheap = cheap_to_recompute(nodes)
    # A node that is inlined is computed once for each of its uses. A use is a kept reader, together with the
    # moves on the way from it: paths from one reader that stay at one position share the computation.
    uses: dict[Node, set[object]] = collections.defaultdict(set)
    repeated: set[Node] = set()  # a single use reads each of their elements more than once
    depth: dict[Node, int] = collections.defaultdict(int)  # the longest path from a kept reader
    for position, root in enumerate(roots):
        uses[root].add(position)
    for node in reversed(nodes):
        computed_again = node in repeated or (len(uses[node]) > 1 and node not in cheap)
        if node.op in _COMPUTED_WHERE_READ and (computed_again or fusion_level == 0):
            kept.add(node)
        if node in repeated and _transposes(node):
            kept.add(node)
        if node.inputs and depth[node] > _DEEPEST_INLINING:
            kept.add(node)
        if fusion_level < 2 and node.op in _FUSED_FROM_LEVEL_2:
            kept.update(x for x in (node, *node.inputs) if x.inputs)
        kept.update(_operands_in_memory(node, kept))

        inlined = node not in kept
        # It matters only whether there is more than one use, and their number can grow exponentially.
        passed_on = list(itertools.islice(uses[node], 2)) if inlined else [node]
        for position, x in enumerate(node.inputs):
            if _moves(node, position):
                uses[x].update((use, node, position) for use in passed_on)
            else:
                uses[x].update(passed_on)
            depth[x] = max(depth[x], depth[node] + 1 if inlined else 1)
            expands = OPS[node.op].repeats and node.size > x.size
            if expands or (inlined and node in repeated):
                repeated.add(x)
    return kept


def _moves(node: Node, input_position: int) -> bool:
    """Whether an element of `node` comes from another position of that input than its own."""
    if node.op == "gather":
        return input_position == 0
    return node.op == "concat" or (node.op in VIEWS and node.op != "reshape")


def _transposes(node: Node) -> bool:
    """Whether this is a permute whose adjacent elements are far apart, and so slow to read."""
    if node.op != "permute":
        return False
    source_axes = [axis for axis, size in zip(node.attrs["order"], node.shape) if size > 1]
    return bool(source_axes) and source_axes[-1] != max(source_axes)


def cheap_to_recompute(nodes: Sequence[Node]) -> set[Node]:
    """Short chains of ops on one full-sized value. Reading that costs no more than reading them."""
    chain_length: dict[Node, int] = {}
    source: dict[Node, Node] = {}  # where each chain begins
    for node in nodes:
        full_sized = {x for x in node.inputs if not x.is_repetition}
        halves_its_source = node.op == "cast" and node.dtype in HALVES and node.inputs[0].dtype.itemsize > 1
        # Dropout's mask is smaller than the hash behind it, which nothing else reads.
        ends_a_draw = node.op in COMPARISONS and any(source.get(x, x).op == "mix" for x in full_sized)
        if node.op in _CHEAP and len(full_sized) <= 1 and not (halves_its_source or ends_a_draw):
            source.update((node, source.get(x, x)) for x in full_sized)
            length = 1 + max((chain_length.get(x, 0) for x in full_sized), default=0)
            if length <= _LONGEST_RECOMPUTATION:
                chain_length[node] = length
    return set(chain_length)


def pointer_inputs(node: Node) -> Sequence[Node]:
    """The inputs that a call or a scan reads in place. A scan's initial values are copied to its stacks."""
    if node.op != "scan":
        return node.inputs
    scan = Scan.of(node)
    return [x.source for x in (*scan.sequences, *scan.invariants)]


def _operands_in_memory(node: Node, kept: set[Node]) -> list[Node]:
    """What must be kept for an op that takes pointers: a view's source, if the op can follow the view."""
    if node.op == "matmul":
        resolved = views.matmul_operands(node, kept)
        factors = [source if _separable(at) else x for x, (source, at) in zip(node.inputs, resolved)]
        return [*factors, *node.inputs[2:]]
    if node.op not in TUPLES:
        return []
    takes_strides = node.op == "call" and not node.attrs["fallible"]  # a back end's own library calls do
    operands = []
    for x in pointer_inputs(node):
        position = ravel(views.axes_of(x))
        source, at = views.resolve(x, position, kept)
        contiguous = at.terms == position.terms
        strided = all(isinstance(atom, Var) and weight > 0 for atom, weight in at.terms)
        operands.append(source if contiguous or (takes_strides and strided) else x)
    return operands


def _separable(index: Index) -> bool:
    """Whether each term depends on one variable, as those of a matmul's operands must."""
    return all(len(Index.of(atom).variables) == 1 for atom, _ in index.terms)
