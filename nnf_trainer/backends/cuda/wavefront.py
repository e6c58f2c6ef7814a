"""Runs stacked loops as a wavefront: a layer takes step t while the layer below it takes a later one.

The work between two layers, which was hoisted out of the loops, is cut into steps again and joins in.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...schedule.editing import appended, substituted
from ...schedule.index import Index, Var, ravel
from ...schedule.program import Call, Kernel, Loop
from .hazards import Footprint, apart, conflict, contested
from .launches import Persistent, points, unravelled
from .persistent import forwards

_MOST_KERNELS = 32  # of one wavefront: each is compiled separately


@dataclass(frozen=True)
class Member:
    """A kernel that takes one step of `time` in each wave, from the wave `start`."""

    kernel: Kernel
    time: Var
    start: int


@dataclass(frozen=True)
class Wavefront:
    """Each layer is the body of a loop. Within a wave, members run in order."""

    layers: tuple[tuple[Member, ...], ...]
    time: Var
    reverse: bool

    @staticmethod
    def of(loop: Loop, rotate: bool) -> "Wavefront":
        layer = _layer(forwards(loop), loop.variable, rotate)
        return Wavefront((tuple(layer),), loop.variable, loop.reverse)

    @property
    def members(self) -> list[Member]:
        return [member for layer in self.layers for member in layer]

    @property
    def kernels(self) -> list[Kernel]:
        return [member.kernel for member in self.members]


Work = Kernel | Call | Persistent | Wavefront


def _footprint(work: Work) -> Footprint:
    parts: Sequence[Kernel | Call] = work.kernels if isinstance(work, Persistent | Wavefront) else [work]
    return [a for part in parts for a in part.reads], [a for part in parts for a in part.writes]


def _layer(body: Sequence[Kernel], time: Var, rotate: bool) -> list[Member]:
    """A backward step is a map and then a matmul. Rotated, the next step's map is that matmul's epilogue."""
    first, last = body[0], body[-1]
    if rotate and time.extent > 2 and first.kind == "map" and last.operands:
        inner = Var(time.name, time.extent - 1)
        now, later = ({time: Index.of(inner) + ahead} for ahead in (0, 1))
        if fused := _with_epilogue(substituted(last, now), substituted(first, later), inner):
            once = Var(time.name, 1)
            return [
                Member(substituted(first, {time: Index()}), once, 0),
                Member(fused, inner, 1),
                *(Member(kernel, time, 0) for kernel in body[1:-1]),
                Member(substituted(last, {time: Index() + inner.extent}), once, time.extent),
            ]
    return [Member(kernel, time, 0) for kernel in body]


def _with_epilogue(matmul: Kernel, follower: Kernel, time: Var) -> Kernel | None:
    """Both in one kernel, if `follower` reads the matmul's results only where they are computed."""
    if points(follower.outer) != points(matmul.outer):
        return None
    follower = substituted(follower, unravelled(ravel(matmul.outer), follower.outer))
    results = {store.access: store.value for store in matmul.stores}
    loads = [access for access in follower.reads if access not in results]
    pairs = contested((matmul.reads, matmul.writes), (loads, follower.writes))
    if not all(apart(a, b, time) for a, b in pairs):
        return None
    body, stores = appended(matmul.body, follower, lambda x: results.get(x.attr) if x.op == "load" else None)
    origins = tuple(dict.fromkeys([*matmul.origins, *follower.origins]))
    return dataclasses.replace(matmul, body=body, stores=(*matmul.stores, *stores), origins=origins)


def merged(work: Sequence[Work]) -> list[Work]:
    """Joins each loop to the one before it, where the two can overlap."""
    done: list[Work] = []
    for item in work:
        done.append(item)
        if isinstance(item, Wavefront):
            earlier = [(i, x) for i, x in enumerate(done[:-1]) if isinstance(x, Wavefront)]
            for position, first in earlier[-1:]:
                done[position:] = _joined(first, done[position + 1 : -1], item) or done[position:]
    return done


def _joined(first: Wavefront, between: Sequence[Work], second: Wavefront) -> list[Work] | None:
    if first.time != second.time or any(isinstance(x, Call) and x.attrs["fallible"] for x in between):
        return None
    following = _reached(first, between)
    links = _reached(second, following[::-1])[::-1]
    front: Wavefront | None = first
    for link in links:
        cuts = _cuts(link, first) if front and isinstance(link, Kernel) else ()
        front = next(filter(None, (_extended(front, [Member(cut, first.time, 0)]) for cut in cuts)), None)
    front = _extended(front, second.members)
    if front is None or len(front.members) > _MOST_KERNELS:
        return None
    moved, joined = set(map(id, following)), set(map(id, links))
    return [
        *(x for x in between if id(x) not in moved),
        front,
        *(x for x in following if id(x) not in joined),
    ]


def _reached(source: Work, others: Sequence[Work]) -> list[Work]:
    """Those of `others` that must keep their order with `source`, directly or through earlier ones."""
    reads, writes = _footprint(source)
    reached = []
    for other in others:
        own = _footprint(other)
        if conflict((reads, writes), own):
            reached.append(other)
            reads, writes = [*reads, *own[0]], [*writes, *own[1]]
    return reached


def _cuts(kernel: Kernel, front: Wavefront) -> Iterator[Kernel]:
    """The ways to do a kernel in as many steps as the loop has, each a slice of one outer variable."""
    count = front.time.extent
    step = Index.of(front.time) * -1 + (count - 1) if front.reverse else Index.of(front.time)
    for whole in (v for v in kernel.outer if v.extent % count == 0):
        part = Var(whole.name, whole.extent // count)
        cut = substituted(kernel, {whole: step * part.extent + Index.of(part)})
        yield dataclasses.replace(cut, outer=tuple(part if v == whole else v for v in kernel.outer))


def _extended(front: Wavefront | None, layer: Sequence[Member]) -> Wavefront | None:
    """With one more layer, as early as it can run. None if it would have to wait for most of the loop."""
    if front is None:
        return None
    delay = max(0, *itertools.starmap(_delay, itertools.product(front.members, layer)))
    if delay - max(x[0].start for x in front.layers) > max(2, front.time.extent // 2):
        return None
    shifted = tuple(dataclasses.replace(member, start=member.start + delay) for member in layer)
    return dataclasses.replace(front, layers=(*front.layers, shifted))


def _delay(early: Member, late: Member) -> int:
    """By how many waves `late` must be put off, to touch each element in a later wave than `early` does."""
    lags = []  # the most by which `early`'s step exceeds `late`'s when they meet
    for a, b in contested(_footprint(early.kernel), _footprint(late.kernel)):
        if apart(a, b):
            continue
        lag = early.time.extent - 1
        strides = {x.index.stride(m.time) for x, m in ((a, early), (b, late)) if m.time.extent > 1}
        if len(strides) == 1 and (stride := strides.pop()):
            a_low, a_high = a.index.substitute({early.time: Index()}).bounds
            b_low, b_high = b.index.substitute({late.time: Index()}).bounds
            lag = min(lag, (b_high - a_low if stride > 0 else a_high - b_low) // abs(stride))
        lags.append(lag)
    return early.start + max(lags) + 1 - late.start if lags else 0
