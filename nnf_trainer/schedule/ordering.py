"""Puts units in an order that lets fusion merge them, and that frees memory early."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from ..graph.ir import Node
from ..graph.traversal import postorder
from .units import Unit, Units

_TINY = 4096  # elements
_COSTLY = ("matmul", "scan", "call")
Producers = Mapping[Unit, list[Unit]]


def ordered(scope: Units, wanted: Iterable[Unit]) -> list[Unit]:
    """The units that `wanted` need, and those. Writes to state come last, and are placed by fusion.

    Tiny units that depend on nothing else go to the front. Costly units, checks and what is wanted run as
    early as they can, but for library calls that follow no other. The rest run when first needed.
    """
    # What reads nothing, such as padding, goes last, so that its buffer is not held any earlier for its sake.
    producers = {unit: sorted(scope.producers(unit), key=lambda x: not x.reads) for unit in scope.all}
    wanted = [unit for unit in wanted if unit.node.size]
    units = postorder(wanted, producers.__getitem__)
    urgent = {unit for unit in units if unit.kind in _COSTLY}
    for unit in wanted:
        urgent.update(producers[unit] if unit.state else [unit])
    depth: dict[Unit, int] = {}  # the most urgent units on a path to a unit
    for unit in units:
        depth[unit] = max((depth[x] + (x in urgent) for x in producers[unit]), default=0)
    height: dict[Unit, int] = collections.defaultdict(int)  # the most costly units on a path from it
    for unit in reversed(units):
        for x in producers[unit]:
            height[x] = max(height[x], height[unit] + (unit.kind in _COSTLY))
    last_read = _last_reads_of_updated_weight(units, producers, depth)

    def turn(unit: Unit) -> tuple[int, bool, int]:
        # A weight's gradient goes first, and frees what it reads. But it follows an input gradient that reads
        # the weight, so that its own kernel can then do the update.
        feeds_nothing_costly = height[unit] == 0
        weight_is_read_no_more = last_read[unit] < depth[unit]
        goes_first = unit.kind == "check" or (feeds_nothing_costly and weight_is_read_no_more)
        return depth[unit], not goes_first, -height[unit]

    def can_wait(unit: Unit) -> bool:
        # A backward program repeats each layer's attention, and would otherwise hold all of them at once.
        return unit.kind == "call" and not unit.node.attrs["fallible"] and depth[unit] == 0

    urgent_in_turn = sorted((unit for unit in units if unit in urgent and not can_wait(unit)), key=turn)
    return postorder([*_tiny(units, producers), *urgent_in_turn, *wanted], producers.__getitem__)


def concatenation_of(unit: Unit) -> Node | None:
    """The concatenation of which `unit` stores a piece, if it does."""
    whole = unit.target and unit.target.within
    return whole if isinstance(whole, Node) and whole.op == "concat" else None


def _tiny(units: Sequence[Unit], producers: Producers) -> list[Unit]:
    """The small maps that depend only on other small maps, such as arithmetic on hyperparameters."""
    found: dict[Unit, None] = {}
    for unit in units:
        # A small piece would keep all of the concatenation that it goes into alive from the start.
        small = unit.kind == "map" and (concatenation_of(unit) or unit.node).size <= _TINY and not unit.state
        if small and all(x in found for x in producers[unit]):
            found[unit] = None
    return list(found)


def _last_reads_of_updated_weight(
    units: Sequence[Unit], producers: Producers, depth: Mapping[Unit, int]
) -> dict[Unit, int]:
    """For each unit that flows into an update pointwise, the depth of that weight's last costly reader.

    It is -1 for all other units.
    """
    costly = sorted((unit for unit in units if unit.kind in _COSTLY), key=depth.__getitem__)
    by_name = {x.attrs["name"]: depth[unit] for unit in costly for x in unit.reads if x.op == "input"}
    found = {unit: by_name.get(unit.state.name, -1) if unit.state else -1 for unit in units}
    for unit in reversed(units):
        if unit.kind == "map":
            for x in producers[unit]:
                found[x] = max(found[x], found[unit])
    return found
