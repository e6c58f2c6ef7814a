"""Finds the loops that can stop early, because a `where` replaces all rows from some count on.

Such rows are the padding of a range, or what lies past the live rows that `graph/liveness/` has gathered. A
value that is needed only before the count is computed only there, and holds garbage after it.

Two ops are marked with a `limit`, and get the count as their last input. One is a matmul whose factors are
both zero past the count, which stops its depths there. The other is a reshape that stands for a value whose
later rows are unspecified.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from ..graph import ops
from ..graph.ir import Graph, Node, behind_broadcast, behind_views, make, toposort
from ..graph.liveness.coordinates import AxisMap, Coordinate, axes_of, axis_map, operands
from ..graph.liveness.masks import number, where_is
from ..graph.op_table import REDUCTIONS, VIEWS

LEAST_WORK = 1 << 17  # multiply-adds: to skip some of fewer would not pay for the barriers that it takes


@dataclass(frozen=True)
class Prefix:
    """The elements whose coordinate `dim`, plus `start`, is less than the integer `count`."""

    count: Node
    start: int
    dim: Coordinate

    def through(self, relation: AxisMap | None) -> "Prefix | None":
        dims = relation and relation((self.dim,))
        return replace(self, dim=dims[0]) if dims and len(dims) == 1 else None

    def along(self, axis: int, own: Node, other: Node, offset: int) -> "Prefix | None":
        """For `other`, which differs only along `axis`, where it begins at `offset` in `own`."""
        if self.dim == axes_of(own.shape)[axis] and other.shape[axis] > 1:
            return Prefix(self.count, self.start + offset, axes_of(other.shape)[axis])
        return self.through(
            AxisMap(own.shape, other.shape, [None if i == axis else i for i in range(own.rank)])
        )

    def covers(self, other: "Prefix") -> bool:
        """Whether it is sure to have all of the other's elements."""
        smaller = map(_unshaped, self.count.inputs if self.count.op == "maximum" else ())
        return (self.start, self.dim) == (other.start, other.dim) and other.count in (self.count, *smaller)

    def leads(self, size: int) -> bool:
        """Whether these are the first of `size` elements."""
        return self.dim.stride * self.dim.size == size

    @property
    def rows(self) -> tuple[Node, int, int]:
        """Equal for the same rows of values of any width."""
        return self.count, self.start, self.dim.size


Prefixes = Mapping[Node, Prefix | None]  # where None stands for all elements


class Limits(NamedTuple):
    prefixes: Mapping[Node, Prefix] = {}  # the values of which only the first rows are needed
    stored: Sequence[
        Node
    ] = ()  # what must be in memory for that: the counts, and the rows that are spread out


def may_stop_early(graph: Graph) -> bool:
    """Whether limits would save enough: whether a large matmul has a factor that is zero past a count."""
    products = (x for x in toposort(graph.roots) if x.op == "matmul")
    large = (x for x in products if x.size * x.inputs[0].shape[-1] >= LEAST_WORK)
    return any(map(has_dead_rows, large))


def has_dead_rows(matmul: Node) -> bool:
    return any(map(_zero_past, matmul.inputs))


def without_selections(graph: Graph) -> Graph:
    """Takes out each `where` that replaces only rows which its reader does not need."""
    needs = needed_prefixes(graph.roots)

    def build(node: Node, new: Mapping[Node, Node]) -> Node:
        read = _needs_of_operands(node, needs.get(node))
        inputs = [_within(x, prefix, new) for x, prefix in zip(node.inputs, read)]
        rebuilt = node.with_inputs([*inputs, *(new[x] for x in node.inputs[len(inputs) :])])
        if depths := _nonzero_depths(node):
            return _marked("matmul", rebuilt.inputs, node, replace(depths[0], count=new[depths[0].count]))
        choice = _Choice.of(_unshaped(node))
        if choice and "unspecified" in behind_views(choice.filler).attrs:
            kept = _unshaped(_within(choice.kept, choice.prefix, new))
            return _marked("reshape", [kept], node, replace(choice.prefix, count=new[choice.prefix.count]))
        return _with_zero_chunks(rebuilt)

    return graph.rebuilt(build)


def _marked(op: str, inputs: Sequence[Node], like: Node, prefix: Prefix) -> Node:
    """An op that reads only a prefix of its first input."""
    return make(op, (*inputs, prefix.count), like.shape, like.dtype, limit=(prefix.start, *prefix.dim))


def marked_prefix(node: Node) -> Prefix | None:
    if "limit" not in node.attrs:
        return None
    start, stride, size = node.attrs["limit"]
    return Prefix(node.inputs[-1], start, Coordinate(stride, size))


def limits_of(graph: Graph) -> Limits:
    needs = {**needed_prefixes(graph.roots)}
    needs |= {x: prefix for x in needs if x.op == "reshape" and (prefix := marked_prefix(x))}
    prefixes = {node: prefix for node, prefix in needs.items() if prefix and _can_stop(node, prefix)}
    # Inlined in a gather, they would be computed for all rows.
    gathered = [behind_views(x.inputs[0]) for x in needs if x.op == "gather" and x not in prefixes]
    spread = [behind_views(choice.kept) for x in gathered if (choice := _Choice.of(x))]
    counts = dict.fromkeys(prefix.count for prefix in prefixes.values())
    return Limits(prefixes, [*counts, *(x for x in spread if x in prefixes and x.inputs)])


def first_rows(prefix: Prefix, x: Node, filler: Node) -> Node:
    """`x` within the prefix, and the scalar `filler` past it."""
    size, stride = prefix.dim.size, prefix.dim.stride
    is_within = ops.iota(prefix.start + size, prefix.count.dtype) < ops.reshape(prefix.count, ())
    column = ops.reshape(ops.narrow(is_within, 0, prefix.start, size), (1, size, 1))
    condition = ops.broadcast(column, (x.size // (size * stride), size, stride))
    return ops.where(ops.reshape(condition, x.shape), x, filler)


class _Choice(NamedTuple):
    """A `where` that takes the input at `position` within a prefix, and the other one past it."""

    node: Node
    position: int
    prefix: Prefix

    @staticmethod
    def of(node: Node) -> "_Choice | None":
        found = _chosen_prefix(node.inputs[0]) if node.op == "where" else None
        return found and _Choice(node, *found)

    @property
    def kept(self) -> Node:
        return self.node.inputs[self.position]

    @property
    def filler(self) -> Node:
        return self.node.inputs[3 - self.position]


_chosen_prefixes: WeakKeyDictionary[Node, tuple[int, Prefix] | None] = WeakKeyDictionary()


def _chosen_prefix(condition: Node) -> tuple[int, Prefix] | None:
    """The input that a `where` with this condition takes within a prefix, and that prefix."""
    if condition not in _chosen_prefixes:
        terms = {position: list(where_is(condition, position == 1)) for position in (1, 2)}
        single = {position: x[0] for position, x in terms.items() if len(x) == 1 and len(x[0].dims) == 1}
        found = ((position, _prefix(mask.source, *mask.dims)) for position, mask in single.items())
        _chosen_prefixes[condition] = next(((position, x) for position, x in found if x), None)
    return _chosen_prefixes[condition]


def _prefix(vector: Node, dim: Coordinate) -> Prefix | None:
    """If the vector is `iota < count`, or a range of that."""
    start = 0
    if vector.op == "slice" and vector.attrs["step"] == 1:
        vector, start = vector.inputs[0], vector.attrs["start"]
    vector = _unshaped(vector)
    if vector.op != "lt" or vector.inputs[0].dtype not in (torch.int32, torch.int64):
        return None
    positions, count = _unshaped(vector.inputs[0]), _unshaped(behind_broadcast(vector.inputs[1]))
    return Prefix(count, start, dim) if positions.op == "iota" and count.size == 1 else None


def _unshaped(x: Node) -> Node:
    return x.inputs[0] if x.op == "reshape" else x


def _zero_past(x: Node) -> Prefix | None:
    """A prefix past which `x` is zero."""
    if choice := _Choice.of(x):
        return choice.prefix if number(choice.filler) == 0 else None
    prefix = _zero_past(x.inputs[0]) if x.op in VIEWS or x.op in ("cast", "autocast") else None
    if prefix and x.op == "slice" and x.attrs["step"] == 1:
        return prefix.along(x.attrs["axis"], x.inputs[0], x, x.attrs["start"])
    return prefix and prefix.through((relation := axis_map(x, 0)) and relation.inverse())


def selections_among(nodes: Iterable[Node]) -> dict[Node, Node]:
    """Those that only put zeros past a count, or then change the type, each with the value behind it."""
    found: dict[Node, Node] = {}
    for node in (x for x in nodes if x.op in ("where", "cast") and _zero_past(x)):
        source = behind_views(choice.kept if (choice := _Choice.of(node)) else node.inputs[0])
        found[node] = found.get(source, source)
    return found


def _nonzero_depths(node: Node) -> list[Prefix] | None:
    """For a product of two matrices, the prefix of each that holds the depths at which either is not zero."""
    if node.op != "matmul" or node.rank != 2 or len(node.inputs) > 2:
        return None
    a, b = node.inputs
    left, right = _zero_past(a), _zero_past(b)
    agree = left and right and left.rows == right.rows and left.leads(a.shape[1]) and right.leads(b.size)
    return [left, right] if agree and left and right else None


def needed_prefixes(roots: Sequence[Node], given: Container[Node] = ()) -> Prefixes:
    """What the roots need of each value, up to those that are `given`."""
    needs: dict[Node, Prefix | None] = dict.fromkeys(roots)
    for node in reversed(toposort(roots, stop=given)):
        if node in needs:
            for x, prefix in zip(operands(node), _needs_of_operands(node, needs[node]), strict=True):
                needs[x] = _wider(needs.get(x, prefix), prefix)
            needs |= dict.fromkeys(node.inputs[-1:] if "limit" in node.attrs else ())
    return needs


def _wider(a: Prefix | None, b: Prefix | None) -> Prefix | None:
    if a is None or b is None:
        return None
    return a if a.covers(b) else b if b.covers(a) else None


def _needs_of_operands(node: Node, prefix: Prefix | None) -> list[Prefix | None]:
    if limit := marked_prefix(node):
        if node.op == "reshape":
            return [limit]
        return [
            limit,
            replace(limit, dim=Coordinate(node.inputs[1].size // limit.dim.size, limit.dim.size)),
            None,
        ]
    if depths := _nonzero_depths(node):
        return [*depths]
    if prefix and node.op == "slice" and node.attrs["step"] == 1:
        return [prefix.along(node.attrs["axis"], node, node.inputs[0], -node.attrs["start"])]
    if prefix and node.op == "concat":
        axis, found, offset = node.attrs["axis"], [], 0
        for piece in node.inputs:
            found.append(prefix.along(axis, node, piece, offset))
            offset += piece.shape[axis]
        return found
    found = [prefix and prefix.through(axis_map(node, position)) for position in range(len(operands(node)))]
    if choice := _Choice.of(node):
        is_within = prefix and choice.prefix.covers(prefix)
        found[0], found[choice.position] = None, prefix if is_within else choice.prefix
    return found


def _within(x: Node, prefix: Prefix | None, new: Mapping[Node, Node]) -> Node:
    """A value that equals `x` within the prefix, and does not select anything past it."""
    if prefix and (choice := _Choice.of(x)) and choice.prefix.covers(prefix):
        return _within(choice.kept, prefix, new)
    if prefix and (x.op in VIEWS or x.op == "cast"):
        (needed,) = _needs_of_operands(x, prefix)
        return x.with_inputs([_within(x.inputs[0], needed, new), *new[x].inputs[1:]])
    return new[x]


def _with_zero_chunks(node: Node) -> Node:
    """A long sum over rows is taken in chunks, of which those past the count need not be added up."""
    prefix = _zero_past(node.inputs[0]) if node.op == "sum" else None
    if prefix is None or not prefix.leads(node.inputs[0].size):
        return node
    chunk = axes_of(node.inputs[0].shape)[node.attrs["axes"][0]]
    chunks = node.inputs[0].size // (chunk.stride * chunk.size)
    if chunks == 1 or chunks % prefix.dim.size == 0:
        return node
    rows = ops.apply("minimum", ops.cast(prefix.count, torch.int64), prefix.start + prefix.dim.size)
    rows = ops.apply("maximum", rows, prefix.start) - prefix.start
    count = (rows * chunks + (prefix.dim.size - 1)) / prefix.dim.size
    return first_rows(
        Prefix(count, 0, Coordinate(node.size // chunks, chunks)), node, ops.full((), 0, node.dtype)
    )


def _can_stop(node: Node, prefix: Prefix) -> bool:
    """Whether the outermost loop of its kernel runs through the prefix first."""
    if node.op in REDUCTIONS:
        return prefix.leads(node.size) and any(n > 1 for n in node.shape[: node.attrs["axes"][0]])
    if node.op == "matmul":
        return prefix.leads(node.size) and node.size > node.shape[-1] and "limit" not in node.attrs
    return prefix.leads(node.size) and node.op != "scatter_add"
