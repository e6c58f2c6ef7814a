"""Plans one arena for all temporary buffers, by their lifetimes."""

import bisect
import collections
from collections.abc import Sequence

from .program import Buffer, Step

ALIGNMENT = 128  # no two buffers share a pair of cache lines
_SMALLEST_REUSED = 8192  # reuse orders steps that are otherwise independent, which a few bytes are not worth


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """The first and last step that touches each buffer of the arena."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for position, step in enumerate(steps):
        for buffer in (access.buffer for access in (*step.writes, *step.reads)):
            if buffer.kind == "arena":
                spans[buffer] = (spans.get(buffer, (position,))[0], position)
    return spans


def _padded(buffer: Buffer) -> int:
    return -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT


def plan_arena(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. A buffer takes the smallest gap that holds it."""
    born, dying = collections.defaultdict(list), collections.defaultdict(list)
    offsets: dict[Buffer, int] = {}
    top = 0
    for buffer, (first, last) in lifetimes(steps).items():
        if buffer.nbytes < _SMALLEST_REUSED:
            offsets[buffer], top = top, top + _padded(buffer)
        else:
            born[first].append(buffer)
            dying[last].append(buffer)
    gaps: list[tuple[int, int]] = []  # (start, stop), in order
    for position in range(len(steps)):
        for buffer in sorted(born[position], key=_padded, reverse=True):
            size = _padded(buffer)
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= size] or [
                gap for gap in gaps if gap[1] == top
            ]
            start, stop = min(fitting, key=lambda gap: gap[1] - gap[0], default=(top, top))
            gaps = [gap for gap in gaps if gap[0] != start]
            if start + size < stop:
                bisect.insort(gaps, (start + size, stop))
            offsets[buffer], top = start, max(top, start + size)
        for buffer in dying[position]:
            start, stop = offsets[buffer], offsets[buffer] + _padded(buffer)
            touching = [gap for gap in gaps if gap[1] == start or gap[0] == stop]
            gaps = [gap for gap in gaps if gap not in touching]
            edges = [start, stop, *(edge for gap in touching for edge in gap)]
            bisect.insort(gaps, (min(edges), max(edges)))
    return offsets, top
