"""Makes a narrow loop one kernel, and finds the values that can then stay in registers."""

import dataclasses
import math
from dataclasses import dataclass

from ...schedule.editing import substituted
from ...schedule.index import Index, Var
from ...schedule.program import Access, Buffer, Kernel, Loop, Store
from .hazards import is_row_local
from .launches import Persistent, flattened, points
from .tiling import as_reduction, tile_size

_WIDEST_ROW = 1024
_WEIGHTS_A_WARP = 4096  # 128 registers in each thread
_MOST_WARPS = 8
_MOST_KERNELS = 16


def forwards(loop: Loop) -> list[Kernel]:
    """The loop's body, with its variable counting the steps in the order that they run."""
    backwards = Index.of(loop.variable) * -1 + (loop.variable.extent - 1)
    return [substituted(k, {loop.variable: backwards}) if loop.reverse else k for k in loop.body]


def persistent(loop: Loop) -> Persistent | None:
    """None if the rows of the batch depend on each other, or if the weights do not fit in registers."""
    body = forwards(loop)
    if len(body) > _MOST_KERNELS or any(kernel.kind == "scatter" for kernel in body):
        return None
    common = math.gcd(*(points(kernel.outer) for kernel in body))
    counts = {points(kernel.outer[:2]) for kernel in body if kernel.operands}
    for count in sorted(counts) or _divisors(common):
        if common % count or max(points(kernel.outer) for kernel in body) > count * _WIDEST_ROW:
            continue
        row = Var("row", count)
        kernels = tuple(_one_row(kernel, row, str(i)) for i, kernel in enumerate(body))
        held = sum(tile_size(kernel) for kernel in kernels if kernel.inner)
        if held <= _WEIGHTS_A_WARP * _MOST_WARPS and is_row_local(kernels, row):
            warps = 4 if held <= _WEIGHTS_A_WARP * 2 else _MOST_WARPS
            return Persistent(loop.variable, row, kernels, warps)
    return None


def _divisors(count: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    return sorted({*small, *(count // n for n in small)})


def _one_row(kernel: Kernel, row: Var, suffix: str) -> Kernel:
    kernel = flattened(as_reduction(kernel), suffix)
    (whole,) = kernel.outer
    part = Var(whole.name, whole.extent // row.extent)
    kernel = substituted(kernel, {whole: Index.of(row) * part.extent + Index.of(part)})
    return dataclasses.replace(kernel, outer=(part,))


@dataclass(frozen=True)
class Piece:
    """A run of elements that one store writes in each step: `start` onwards, along `variable`."""

    kernel: int
    store: Store
    variable: Var
    start: Index


@dataclass(frozen=True)
class Source:
    """Where a load finds some of its elements: at `position` in a piece of this step, or of the last."""

    piece: Piece
    position: Index
    carried: bool


def register_sources(task: Persistent) -> dict[tuple[int, Access], list[Source]] | None:
    """For each load of something that the loop writes, by kernel, where it is. None if any needs memory."""
    pieces: dict[Buffer, list[Piece]] = {}
    for number, kernel in enumerate(task.kernels):
        for store in kernel.stores:
            start, within = _split(store.access.index, task)
            along = [v for v in (*kernel.outer, *kernel.inner) if within == Index.of(v)]
            if not along:
                return None
            pieces.setdefault(store.access.buffer, []).append(Piece(number, store, along[0], start))
    found = {}
    for number, kernel in enumerate(task.kernels):
        for load in (access for access in kernel.reads if access.buffer in pieces):
            sources = _sources(load, number, pieces[load.buffer], task)
            if sources is None:
                return None
            found[number, load] = sources
    return found


def _split(index: Index, task: Persistent) -> tuple[Index, Index]:
    """The part of an index that a whole tile shares, and the rest."""
    shared = tuple(term for term in index.terms if term[0] in (task.step, task.row))
    return Index(shared, index.constant), Index(tuple(term for term in index.terms if term not in shared))


def _sources(load: Access, kernel: int, pieces: list[Piece], task: Persistent) -> list[Source] | None:
    start, within = _split(load.index, task)
    if any(piece.start.terms != start.terms for piece in pieces):
        return None
    stride = start.stride(task.step) or 0
    low, high = within.bounds
    missing, sources = set(range(low, high + 1)), []
    for carried in (True, False) if stride else (False,):  # in the order of writing
        for piece in (piece for piece in pieces if carried or piece.kernel < kernel):
            offset = piece.start.constant - stride * carried - start.constant
            if offset <= high and offset + piece.variable.extent > low:
                sources.append(Source(piece, within + -offset, carried))
                missing.difference_update(range(offset, offset + piece.variable.extent))
    return None if missing else sources
