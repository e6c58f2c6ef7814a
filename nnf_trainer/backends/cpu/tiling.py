"""Chooses how a matmul runs: which operand fills the vectors, the tile, the blocks and the threads' parts."""

import functools
import itertools
import math
from collections.abc import Iterator

from ...schedule.index import Var
from ...schedule.program import Kernel
from . import cycles
from .blocking import Blocking, Operand, Part
from .cycles import CACHED, PAGE, Epilogue, count
from .machine import Machine, Split

# Sizes in bytes.
_PANELS = (128 << 10, 400 << 10)  # of a block of the vector operand, to stay in the second-level cache
_BLOCK = 128 << 10  # of unfinished sums
_STRIP = 12 << 10  # of finished sums, to stay in the first-level cache

_DEPTHS = (64, 128, 256, 384, 768, 1536)  # of a block
_STREAMED_DEPTH = 16  # of an operand that is read once, in place, with each row a stream of its own
_PACKED_ROWS = 64
_TALLEST = 8  # more rows would crowd the cache's sets, and at irregular offsets the registers
FEWEST_SPLIT = 16384  # multiply-adds
FEWEST_BALANCED = 1 << 22  # multiply-adds: with less, the extra barriers cost more than balance gains


def choose_tiling(kernel: Kernel, machine: Machine, in_loop: bool) -> Blocking:
    assert kernel.operands
    (batch, *outer), itemsize = kernel.outer, kernel.operands[0].buffer.dtype.itemsize
    left, right = (
        Operand(side, x.index, itemsize, outer[side], kernel.inner[0], machine.vector_bytes // itemsize)
        for side, x in enumerate(kernel.operands)
    )
    streams = {x for x in (*kernel.reads[2:], *kernel.writes) if x.index.variables.issuperset(outer)}
    rows, columns = (sum(x.index.stride(v) == 1 for x in streams) for v in outer)
    return _cheapest(batch, left, right, machine, in_loop, Epilogue(len(streams), int(columns >= rows)))


@functools.lru_cache(maxsize=1024)
def _cheapest(
    batch: Var, left: Operand, right: Operand, machine: Machine, in_loop: bool, epilogue: Epilogue
) -> Blocking:
    plans = _plausible(batch, left, right, machine, in_loop)
    return min(plans, key=lambda plan: cycles.estimate(plan, machine.threads, epilogue))


def _plausible(
    batch: Var, left: Operand, right: Operand, machine: Machine, in_loop: bool
) -> Iterator[Blocking]:
    for split in _splits(batch, left, right, machine, in_loop):
        for a, b in ((left, right), (right, left)):
            if split.cuts_at_multiples(b.outer, b.lanes):
                part = Part.of(batch, a, b, split)
                for mr, nr in _best_tiles(part, machine.registers):
                    yield from _blockings(part, mr, nr)
        yield from _by_dots(Part.of(batch, left, right, split), machine.registers)


def _splits(batch: Var, left: Operand, right: Operand, machine: Machine, in_loop: bool) -> list[Split]:
    """Threads share the batch or the rows, as their neighbours do, unless the other operand is far larger.

    A large product may be cut finer, for faster threads to take more parts.
    """
    row, column, lanes = left.outer, right.outer, machine.vector_bytes // 4
    work = batch.extent * row.extent * column.extent * left.depth.extent
    threads = machine.threads if work >= FEWEST_SPLIT else 1
    by_rows = Split.even(
        row, threads, lanes if row.extent >= 8 * lanes * threads or column.extent < lanes else 1
    )
    by_columns = Split.even(column, threads, lanes)
    cached = right.nbytes <= (512 << 10 if in_loop and row.extent >= 4 * threads else 32 << 10)
    choices = [by_rows, by_columns] if row.extent >= column.extent or cached else [by_columns, by_rows]
    splits = [Split.first_balanced([Split.even(batch, threads), *choices])]
    if threads > 1 and work >= FEWEST_BALANCED and not in_loop:
        cuts = [(batch, 1), (row, lanes), (row, 3 * lanes), (column, 3 * lanes), (column, 4 * lanes)]
        finer = (Split.even(v, threads * count, granule) for v, granule in cuts for count in (2, 4, 8))
        splits += [by_rows, by_columns, *(split for split in finer if split.parts > threads)]
    return list(dict.fromkeys(splits))


def _balanced(extent: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `extent` into nearly equal blocks of at most about `most`."""
    return count(count(extent, count(extent, max(most, unit))), unit) * unit


def _best_tiles(part: Part, registers: int) -> list[tuple[int, int]]:
    """The best height for each of the two best widths."""

    def cost(tile: tuple[int, int]) -> float:
        return cycles.arithmetic(part, *tile)

    lanes, tiles = part.b.lanes, []
    for vectors in range(1, min(6, count(part.columns, lanes)) + 1):
        tallest = min(part.rows, _TALLEST, (registers - 1) // vectors - 1)
        tiles.append(min(((mr, vectors * lanes) for mr in range(tallest, 0, -1)), key=cost))
    return sorted(tiles, key=cost)[:2]


def _blockings(part: Part, mr: int, nr: int) -> Iterator[Blocking]:
    a, b = part.a, part.b
    in_place = b.depth_stride is not None and (b.outer.extent == 1 or b.tile_stride(part.split, nr) == 1)
    depths = (_STREAMED_DEPTH, *_DEPTHS) if in_place and b.nbytes > CACHED else _DEPTHS
    sizes = dict.fromkeys(
        (kc, _balanced(part.columns, min(panels // kc, PAGE) // b.itemsize, nr))
        for kc in (_balanced(part.depth, most, b.lanes) for most in depths)
        for panels in _PANELS
    )
    packings = itertools.product({False, a.outer_stride == 1 and a.nbytes > CACHED}, {not in_place, True})
    for (kc, nc), (pack_a, pack_b) in itertools.product(sizes, packings):
        rows = (_BLOCK if kc < part.depth else _STRIP) // (nc * a.itemsize)
        mc = _balanced(part.rows, max(rows, _PACKED_ROWS * pack_a), mr)
        yield Blocking(part, mr, nr, mc, nc, kc, pack_a=pack_a, pack_b=pack_b)


def _by_dots(part: Part, registers: int) -> Iterator[Blocking]:
    if any(x.depth_stride != 1 or x.outer_stride is None for x in (part.a, part.b)):
        return
    for mr in range(1, min(part.rows, 6) + 1):
        widest = min(part.columns, 8, (registers - 1 - mr) // mr)
        for nr in range(max(1, widest - 2), widest + 1):
            mc = _balanced(part.rows, min(64, 2 * _BLOCK // (part.a.itemsize * part.depth)), mr)
            nc = _balanced(part.columns, 128, math.lcm(nr, part.a.lanes))
            yield Blocking(part, mr, nr, mc, nc, part.depth, dots=True)
