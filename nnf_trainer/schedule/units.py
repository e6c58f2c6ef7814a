"""Cuts a graph into units of work, each of which makes one value or one copy."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..graph import ops
from ..graph.ir import Check, Node, toposort
from ..graph.op_table import REDUCTIONS
from ..graph.scan import Scan
from .index import Index, contiguous_strides, strided
from .limits import Prefix
from .program import Access, Buffer
from .storage import IN_MEMORY, pointer_inputs


@dataclass(frozen=True)
class Target:
    """Where a copy goes: into the memory of the kept node `within`, or at a given place."""

    within: Node | Access
    offset: int = 0
    strides: tuple[int, ...] | None = None  # None when contiguous

    def index(self, node: Node, position: Index) -> Index:
        """Where the element of `node` at `position` goes, from the start of `within`."""
        if self.strides is not None:
            position = strided(position, node.shape, self.strides)
        return position + self.offset


@dataclass(eq=False)
class Unit:
    """Computes `node`. With a `target` it copies `node` there instead, and with a `check` it tests it.

    A scatter `in_place` finds its base at `target`, and changes it there.
    """

    node: Node
    target: Target | None = None
    check: Check | None = None
    in_place: bool = False
    prefix: Prefix | None = None  # all that is needed of `node`
    reads: list[Node] = field(default_factory=list)  # kept nodes
    after: list[Unit] = field(default_factory=list)  # units that must have finished

    @property
    def kind(self) -> str:
        """One of "map", "reduce", "check", or the name of an op that is always the first of its statement."""
        if self.check:
            return "check"
        if self.target and not self.in_place:
            return "map"
        if self.node.op in REDUCTIONS:
            return "reduce"
        return self.node.op if self.node.op in ("matmul", "scatter_add", "call", "scan") else "map"

    @property
    def state(self) -> Buffer | None:
        """The input that this unit overwrites."""
        place = self.target and self.target.within
        return place.buffer if isinstance(place, Access) and place.buffer.kind == "input" else None


class Units:
    """The units of one scope: a graph, or a scan's body."""

    def __init__(self, roots: Sequence[Node], kept: set[Node], prefixes: Mapping[Node, Prefix]) -> None:
        self.kept, self._prefixes = kept, prefixes
        self.homes: dict[Node, Target] = {}  # kept values that are computed straight into a target
        self.all: list[Unit] = []
        self._makers: dict[Node, list[Unit]] = {}
        nodes = toposort(roots)
        use_counts = collections.Counter([*roots, *(x for node in nodes for x in node.inputs)])
        self._shared = {x for x, count in use_counts.items() if count > 1}
        self.results = collections.defaultdict(list)  # the `get` nodes in use, for each call and scan
        for node in nodes:
            if node.op == "get":
                self.results[node.inputs[0]].append(node)
                self._makers[node] = self._makers[node.inputs[0]]
            elif node in kept and node.op not in IN_MEMORY:
                self._makers[node] = self._make(node)

    def _add(self, unit: Unit, sources: Sequence[Node], after: Sequence[Unit] = ()) -> Unit:
        unit.prefix = self._prefixes.get(unit.node)
        sources = [*sources, unit.prefix.count] if unit.prefix else sources
        inlined = toposort(sources, stop=self.kept)
        touched = dict.fromkeys([*sources, *(x for node in inlined for x in node.inputs)])
        unit.reads = [x for x in touched if x in self.kept]
        unit.after = list(after)
        self.all.append(unit)
        return unit

    def _make(self, node: Node) -> list[Unit]:
        if node.op == "concat":
            return self._assemble(node)
        if node.op == "scatter_add":
            base, index, values = node.inputs
            fill = [] if "partial" in node.attrs else [self.copy(base, Target(node))]
            return [self._add(Unit(node), [index, values], after=fill)]
        if node.op == "scan":
            scan = Scan.of(node)
            initial_values = [
                self.copy(carry.source, Target(scan.stack(result), scan.initial_entry * carry.source.size))
                for carry, result in zip(scan.carries, scan.carry_results)
            ]
            return [self._add(Unit(node), pointer_inputs(node), after=initial_values)]
        return [self._add(Unit(node), node.inputs)]

    def _assemble(self, node: Node) -> list[Unit]:
        """Each piece is stored straight into the whole. Padding is one fill, under the other pieces."""
        strides = tuple(contiguous_strides(node.shape))
        pieces = list(self._pieces(node, 0, strides))
        padding = next((x.attrs["value"] for x, _ in pieces if x.op == "full"), None)
        fill = [] if padding is None else [self.copy(ops.full(node.shape, padding, node.dtype), Target(node))]
        copies = []
        for x, offset in pieces:
            if x.op == "full" and repr(x.attrs["value"]) == repr(padding):  # as text, NaN equals itself
                continue
            axes = zip(x.shape, contiguous_strides(x.shape), strides)
            contiguous = all(size == 1 or own == stride for size, own, stride in axes)
            copies.append(self.copy(x, Target(node, offset, None if contiguous else strides), after=fill))
        return [*fill, *copies]

    def _pieces(self, node: Node, offset: int, strides: Sequence[int]) -> Iterator[tuple[Node, int]]:
        """Each piece and its offset. A piece that concatenates along a later axis is taken apart too."""
        axis = node.attrs["axis"]
        for x in node.inputs:
            nested = x.op == "concat" and x not in self._shared and x.attrs["axis"] > axis
            yield from self._pieces(x, offset, strides) if nested else [(x, offset)]
            offset += x.shape[axis] * strides[axis]

    def copy(self, node: Node, target: Target, after: Sequence[Unit] = ()) -> Unit:
        return self._add(Unit(node, target), [node], after)

    def scatter_in_place(self, node: Node, target: Target) -> Unit:
        return self._add(Unit(node, target, in_place=True), node.inputs[1:])

    def deliver(self, node: Node, place: Access) -> list[Unit]:
        """Has `node` end up at `place`, without a copy where it can simply be computed there."""
        source = node.inputs[0] if node.op == "reshape" and node not in self.kept else node
        if source in self._makers and source.op != "get" and source not in self.homes:
            self.homes[source] = Target(place)
            return self._makers[source]
        return [self.copy(node, Target(place))]

    def require(self, check: Check) -> Unit:
        return self._add(Unit(check.holds, check=check), [check.holds])

    def producers(self, unit: Unit) -> list[Unit]:
        """The units that must run before `unit`. One with no elements never runs."""
        earlier = [*unit.after, *(maker for x in unit.reads for maker in self._makers.get(x, ()))]
        return [x for x in earlier if x.node.size]
