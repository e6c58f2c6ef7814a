"""Cuts a graph into units of work, each of which makes one value or one copy."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..graph import ops
from ..graph.ir import REDUCTIONS, Check, Node, toposort
from .index import Index, contiguous_strides, strided
from .program import Access, Buffer
from .storage import IN_MEMORY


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
        earlier = [*unit.after, *(maker for x in unit.reads for maker in self._makers.get(x, ()))]
        return [x for x in earlier if x.node.size]
