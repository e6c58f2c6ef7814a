"""Decides where threads must wait for each other: only where one touches what another has, and one writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...schedule.ownership import rows_of
from ...schedule.program import Access, Buffer
from .machine import Split


@dataclass(frozen=True)
class Touch:
    """A range of bytes that a kernel reads or writes."""

    memory: Buffer | None  # None for the arena
    low: int
    high: int
    writes: bool
    owners: tuple[int, ...] | None  # equal for two touches if each byte falls to the same thread in both

    def conflicts(self, other: "Touch") -> bool:
        meet = self.memory is other.memory and self.low < other.high and other.low < self.high
        return meet and (self.writes or other.writes) and (self.owners is None or self.owners != other.owners)


def touch(access: Access, writes: bool, split: Split | None, offsets: Mapping[Buffer, int]) -> Touch:
    """Without a `split`, any thread may make the access."""
    buffer = access.buffer
    base, itemsize = offsets.get(buffer, 0), buffer.dtype.itemsize
    owners: tuple[int, ...] | None = None
    if split and split.parts == 1:
        owners = ()
    elif split and (rows := rows_of(access, split.variable)):
        row_bytes = rows.stride * itemsize
        start = (base + rows.start * itemsize) % (row_bytes * rows.count)
        owners = (start, *(bound * row_bytes for bound in split.bounds))
    low, high = access.index.bounds
    memory = None if buffer.kind == "arena" else buffer
    return Touch(memory, base + low * itemsize, base + (high + 1) * itemsize, writes, owners)


class Barriers:
    """Follows the kernels in the order that they run."""

    def __init__(self) -> None:
        self._pending: dict[Buffer | None, set[Touch]] = {}

    def needed_before(self, touches: Sequence[Touch]) -> bool:
        needed = any(new.conflicts(old) for new in touches for old in self._pending.get(new.memory, ()))
        if needed:
            self._pending.clear()
        for x in touches:
            self._pending.setdefault(x.memory, set()).add(x)
        return needed


def barriers_in_loop(body: Sequence[Sequence[Touch]]) -> list[bool]:
    """Whether a barrier must come before each of a loop's kernels."""
    barriers = Barriers()
    needed = [barriers.needed_before(touches) for touches in body]
    for position, touches in enumerate(body):  # the next iteration, up to its first barrier
        if needed[position] or barriers.needed_before(touches):
            needed[position] = True
            break
    return needed
