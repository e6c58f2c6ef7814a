"""Cuts a graph into units of work, each of which makes one value or one copy, and puts them in order."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..graph import ops
from ..graph.ir import REDUCTIONS, Check, Node, toposort
from .index import Index, contiguous_strides, strided
from .program import Access, Buffer
from .storage import IN_MEMORY

_TINY = 4096  # elements


@dataclass(frozen=True)
class Target:
    """Where a copy goes: into the memory of the kept node `within`, or at a given place."""

    within: Node | Access
    offset: int = 0
    strides: tuple[int, ...] | None = None  # None when contiguous

    def index(self, node: Node, position: Index) -> Index:
        return (
            position if self.strides is None else strided(position, node.shape, self.strides)
        ) + self.offset


@dataclass(eq=False)
class Unit:
    """Computes `node`. With a `target` it copies `node` there instead, and with a `check` it tests it."""

    node: Node
    target: Target | None = None
    check: Check | None = None
    reads: list[Node] = field(default_factory=list)  # kept nodes
    after: list[Unit] = field(default_factory=list)  # units that must have finished

    @property
    def kind(self) -> str:
        if self.check or self.target:
            return "check" if self.check else "map"
        op = self.node.op
        return (
            "reduce" if op in REDUCTIONS else op if op in ("matmul", "scatter_add", "call", "scan") else "map"
        )

    @property
    def state(self) -> Buffer | None:
        """The input that this unit overwrites."""
        place = self.target and self.target.within
        return place.buffer if isinstance(place, Access) and place.buffer.kind == "input" else None


class Units:
    """The units of one scope: a graph, or a scan's body."""

    def __init__(self, roots: Sequence[Node], kept: set[Node]) -> None:
        self.kept = kept
        self.homes: dict[Node, Target] = {}  # kept values that are computed straight into a target
        self.all: list[Unit] = []
        self._makers: dict[Node, list[Unit]] = {}
        nodes = toposort(roots)
        self._shared = {
            x
            for x, n in collections.Counter([*roots, *(x for y in nodes for x in y.inputs)]).items()
            if n > 1
        }
        self.results = collections.defaultdict(list)  # the `get` nodes in use, for each call and scan
        for node in nodes:
            if node.op == "get":
                self.results[node.inputs[0]].append(node)
                self._makers[node] = self._makers[node.inputs[0]]
            elif node in kept and node.op not in IN_MEMORY:
                self._makers[node] = self._make(node)

    def _add(self, unit: Unit, sources: Sequence[Node], after: Sequence[Unit] = ()) -> Unit:
        inlined = toposort(sources, stop=self.kept)
        unit.reads = [
            x for x in dict.fromkeys([*sources, *(x for y in inlined for x in y.inputs)]) if x in self.kept
        ]
        unit.after = list(after)
        self.all.append(unit)
        return unit

    def _make(self, node: Node) -> list[Unit]:
        if node.op == "concat":
            return self._assemble(node)
        if node.op == "scatter_add":
            return [self._add(Unit(node), node.inputs[1:], [self.copy(node.inputs[0], Target(node))])]
        if node.op == "scan":
            count = node.attrs["carries"]
            slot = node.attrs["length"] if node.attrs["reverse"] else 0
            starts = [
                self.copy(x, Target(ops.result(node, i), slot * x.size))
                for i, x in enumerate(node.inputs[:count])
            ]
            return [self._add(Unit(node), node.inputs[count:], starts)]
        return [self._add(Unit(node), node.inputs)]

    def _assemble(self, node: Node) -> list[Unit]:
        """Each piece is stored straight into the whole. Padding is one fill, under the other pieces."""
        strides = tuple(contiguous_strides(node.shape))
        pieces = list(self._pieces(node, 0, strides))
        padding = next((x.attrs["value"] for x, _ in pieces if x.op == "full"), None)
        fill = [] if padding is None else [self.copy(ops.full(node.shape, padding, node.dtype), Target(node))]
        copies = []
        for x, offset in pieces:
            if x.op != "full" or repr(x.attrs["value"]) != repr(padding):
                axes = zip(x.shape, contiguous_strides(x.shape), strides)
                contiguous = all(size == 1 or own == stride for size, own, stride in axes)
                copies.append(self.copy(x, Target(node, offset, None if contiguous else strides), fill))
        return [*fill, *copies]

    def _pieces(self, node: Node, offset: int, strides: Sequence[int]) -> Iterator[tuple[Node, int]]:
        axis = node.attrs["axis"]
        for x in node.inputs:
            nested = x.op == "concat" and x not in self._shared and x.attrs["axis"] > axis
            yield from self._pieces(x, offset, strides) if nested else [(x, offset)]
            offset += x.shape[axis] * strides[axis]

    def copy(self, node: Node, target: Target, after: Sequence[Unit] = ()) -> Unit:
        return self._add(Unit(node, target), [node], after)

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
        return [*unit.after, *(maker for x in unit.reads for maker in self._makers.get(x, ()))]

    def ordered(self, wanted: Iterable[Unit]) -> list[Unit]:
        """The units that `wanted` need, and those. Writes to state come last, and are placed by fusion.

        Heavy units run as early as they can, those that most others wait for first. So a layer's input
        gradient precedes its weight gradient, whose kernel can then update the weight. The rest run when
        first needed, except for tiny ones that depend on nothing else, which go to the front.
        """
        wanted = list(wanted)
        units = self._depth_first(wanted)
        heavy = {u for u in units if u.kind in ("matmul", "scan", "call", "check")}
        heavy.update(producer for u in wanted for producer in (self.producers(u) if u.state else [u]))
        depth: dict[Unit, int] = {}
        height: dict[Unit, int] = collections.defaultdict(int)
        tiny: dict[Unit, None] = {}
        for unit in units:
            producers = self.producers(unit)
            depth[unit] = max((depth[x] + (x in heavy) for x in producers), default=0)
            small = unit.kind == "map" and unit.node.size <= _TINY and not unit.state
            if small and all(x in tiny for x in producers):
                tiny[unit] = None
        for unit in reversed(units):
            for x in self.producers(unit):
                height[x] = max(height[x], height[unit] + (unit.kind in ("matmul", "scan", "call")))
        # A weight's gradient goes first, and frees what it reads, unless it must wait for a reader of the weight.
        last_read = {
            x: depth[u] for u in sorted(heavy, key=depth.__getitem__) if u.kind != "map" for x in u.reads
        }
        last_read = {x.attrs["name"]: at for x, at in last_read.items() if x.op == "input"}
        must_wait: dict[Unit, int] = collections.defaultdict(lambda: -1)
        for unit in reversed(units):
            if unit.state:
                must_wait[unit] = last_read.get(unit.state.name, -1)
            for x in self.producers(unit) if unit.kind == "map" else ():
                must_wait[x] = max(must_wait[x], must_wait[unit])

        def turn(unit: Unit) -> tuple[int, bool, int]:
            free = unit.kind == "check" or (not height[unit] and must_wait[unit] < depth[unit])
            return depth[unit], not free, -height[unit]

        early = sorted((u for u in units if u in heavy), key=turn)
        return self._depth_first([*tiny, *early, *wanted])

    def _depth_first(self, roots: Sequence[Unit]) -> list[Unit]:
        order: dict[Unit, None] = {}
        stack = [(root, False) for root in reversed(roots)]
        while stack:
            unit, ready = stack.pop()
            if ready:
                order[unit] = None
            elif unit not in order:
                stack.append((unit, True))
                stack.extend((x, False) for x in reversed(self.producers(unit)))
        return list(order)
