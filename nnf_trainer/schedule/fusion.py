"""Merges units into kernels, in one forward pass.

A unit may join the latest group that it depends on, or a later one, so no cycle can form. Within a group,
a value can be read only at the point where it is computed.
"""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..graph.ir import Node
from .lowering import Lowering, Space
from .ordering import concatenation_of
from .program import Access, Buffer
from .units import Unit, Units

_LOOKAHEAD = 6  # how many groups a unit tries to join
_MOST_VALUES = 96  # that one kernel reads or makes, which bounds its arguments and its compile time
_SMALL = 4096  # elements: below this, saving a launch is reason enough to merge
_LEVEL_TO_JOIN = {"map": 1, "reduce": 2, "matmul": 3}  # the least fusion level, by the kind of group


@dataclass(eq=False)
class Group:
    """The units of one statement."""

    kind: str
    space: Space | None  # None for what is not a kernel
    members: list[Unit] = field(default_factory=list)
    touched: set[Node] = field(default_factory=set)  # what its members read or make


class Fusion:
    def __init__(self, units: Units, locate: Callable[[Node], Access], level: int) -> None:
        self._units, self._locate, self._level = units, locate, level
        self._groups: list[Group] = []
        self._placed: dict[Unit, int] = {}
        self._readers: dict[Buffer, list[Unit]] = collections.defaultdict(list)  # of each input
        self._last_fallible = -1  # the position of the last group that can raise

    def run(self, order: Sequence[Unit]) -> list[Group]:
        writes_to_state_last = sorted(order, key=lambda unit: unit.state is not None)
        for unit in writes_to_state_last:
            position = self._placed[unit] = self._place(unit)
            group = self._groups[position]
            group.members.append(unit)
            group.touched.update([unit.node, *unit.reads])
            for x in unit.reads:
                if x.op == "input":
                    self._readers[self._locate(x).buffer].append(unit)
            if unit.kind == "check" or (unit.kind == "call" and unit.node.attrs["fallible"]):
                self._last_fallible = position
        return self._groups

    def _place(self, unit: Unit) -> int:
        """The position of the group that `unit` joins, or starts."""
        earlier = self._units.producers(unit)
        first = 0
        if unit.state:
            earlier += self._readers[unit.state]
            first = self._last_fallible + 1  # a step that fails has written nothing
        first = max([first, *(self._placed[x] for x in earlier)])
        is_recomputed_late = unit.node.attrs.get("copy") == "late"
        if self._level and unit.kind in ("map", "reduce") and not is_recomputed_late:
            for position in self._candidates(unit, first):
                must_follow = [x for x in earlier if self._placed[x] == position]
                if self._join(unit, self._groups[position], must_follow):
                    return position
        is_kernel = unit.kind not in ("call", "scan", "check")
        self._groups.append(Group(unit.kind, Space.of(unit) if is_kernel else None))
        return len(self._groups) - 1

    def _candidates(self, unit: Unit, first: int) -> list[int]:
        """The positions of the earliest few groups from `first` on, and then of the latest few."""
        allowed = range(first, len(self._groups))
        if concatenation_of(unit) and not self._units.producers(unit):  # early, it would keep the whole alive
            return list(allowed[-_LOOKAHEAD:])
        return list(dict.fromkeys([*allowed[:_LOOKAHEAD], *allowed[-_LOOKAHEAD:]]))

    def _join(self, unit: Unit, group: Group, earlier: Sequence[Unit]) -> bool:
        """Makes room for `unit` in `group`, whose members `earlier` it must follow, if it can."""
        space = self._common_space(unit, group) if _stop_together(unit, group.members[0]) else None
        if space is None or len(group.touched | set(unit.reads)) > _MOST_VALUES:
            return False
        if any(x.target or x in unit.after for x in earlier):  # those finish only when the kernel does
            return False
        if not earlier and not _gains_beside(unit, group, space):
            return False
        computed_here = {x.node for x in earlier}
        if earlier and not self._reads_in_step(unit, space, computed_here.__contains__):
            return False
        if unit.state and not self._can_overwrite(unit, space, earlier):
            return False
        group.space = space
        if unit.kind == "reduce":
            group.kind = "reduce"
        return True

    def _common_space(self, unit: Unit, group: Group) -> Space | None:
        """The space of a kernel that does both, if there is one."""
        if (
            group.space is None
            or group.kind not in _LEVEL_TO_JOIN
            or self._level < _LEVEL_TO_JOIN[group.kind]
        ):
            return None
        if unit.kind == "map":
            fits = group.space.position(unit.node) is not None
            return group.space if fits else None
        own = Space.of(unit)
        maps_its_elements = group.kind == "map" and group.space.size == own.size
        becomes_a_reduction = maps_its_elements and self._level >= _LEVEL_TO_JOIN["reduce"]
        return own if becomes_a_reduction or own == group.space else None

    def _reads_in_step(self, unit: Unit, space: Space, matters: Callable[[Node], bool]) -> bool:
        """Whether `unit` reads the nodes that matter only at the point where they are computed."""
        lowering = Lowering(space, self._units.kept, self._locate)
        lowering.add(unit)
        return all(at == space.position(x) for x, at in lowering.loads if matters(x))

    def _can_overwrite(self, unit: Unit, space: Space, members: Sequence[Unit]) -> bool:
        """State is written in place when the kernel reads each element only where it writes it."""

        def is_state(x: Node) -> bool:
            return x.op == "input" and self._locate(x).buffer is unit.state

        if space.inner and unit.node.size == space.size:  # a later pass over the row would see the new value
            return False
        readers = [x for x in members if any(map(is_state, x.reads))]
        return all(x.kind != "matmul" and self._reads_in_step(x, space, is_state) for x in readers)


def _stop_together(a: Unit, b: Unit) -> bool:
    return (a.prefix and a.prefix.rows) == (b.prefix and b.prefix.rows)


def _gains_beside(unit: Unit, group: Group, space: Space) -> bool:
    """Whether to merge `unit` with a group that it does not depend on, to share loads or save a launch."""
    if group.kind == "matmul":
        return False
    return space.size <= _SMALL or not group.touched.isdisjoint([unit.node, *unit.reads])
