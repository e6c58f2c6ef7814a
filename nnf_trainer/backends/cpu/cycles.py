"""Estimates the cycles of a matmul, on a core with two multiply-add ports that another thread may share.

The weights are a fit to the times of some 2,800 blockings of 140 products, on a Skylake server core.
"""

import math
from typing import NamedTuple

from .blocking import Blocking, Operand, Part

CACHED = 300 << 10  # bytes of an operand that stay in the second-level cache
PAGE = 4096
_IN_MEMORY = 3 << 20  # bytes that outgrow the last cache too
_TLB_REACH = 64 * PAGE
_STREAMS = 32  # rows that the hardware can prefetch at once
_LATENCY = 4  # of a multiply-add
_SLOWEST_CORE = 1.12  # its time over the average


class Epilogue(NamedTuple):
    streams: int  # the full-sized tensors that it reads or writes
    side: int  # of the operand along which most of those are contiguous


def count(extent: int, size: int) -> int:
    """How many pieces of `size` cover `extent`."""
    return -(-extent // size)


def _tiles(rows: int, mr: int, columns: int, nr: int) -> list[tuple[int, int, int]]:
    """(height, width, how many), tails included."""
    down, across = ([(size, n // size), (n % size, 1)] for n, size in ((rows, mr), (columns, nr)))
    return [(height, width, i * j) for height, i in down for width, j in across if height and width and i * j]


def arithmetic(part: Part, mr: int, nr: int) -> float:
    """For one depth of one product, with everything in cache."""
    lanes = part.a.lanes
    return sum(
        times * (max(height * width / 2, (height + width) / 2, _LATENCY) + 0.58 * height + width + 0.085)
        for height, width, times in _tiles(part.rows, mr, count(part.columns, lanes), nr // lanes)
    )


def estimate(plan: Blocking, threads: int, epilogue: Epilogue) -> float:
    part = plan.part
    a, b = part.a, part.b
    passes, sweeps, blocks = (
        count(part.depth, plan.kc),
        count(part.columns, plan.nc),
        count(part.rows, plan.mc),
    )
    gathers = a.side == epilogue.side  # the epilogue then runs across the tiles' vectors
    each = _dots(plan) if plan.dots else _in_tiles(plan, passes, sweeps)
    each += _fetching(a, part.rows, sweeps, plan.mc, plan.kc, 0.0 if plan.pack_a else 0.29)
    each += 3.1 * part.rows * part.columns * gathers
    if a.outer.extent * b.outer.extent * a.itemsize > CACHED:  # each row that it starts is a wait
        each += 52 * epilogue.streams * (part.columns * blocks if gathers else part.rows * sweeps)
    readings = blocks if passes > 1 or plan.dots else 1
    of_b = _fetching(b, part.columns, readings, plan.nc, plan.kc, 0.0 if plan.pack_b else 0.15)
    if plan.pack_b:
        packing = 0.43 if b.outer_is_vector else 0.99 if b.depth_is_vector else 2.2
        of_b += packing * readings * part.depth * count(part.columns, b.lanes) * b.lanes
    once, each = (of_b, each) if plan.shares_b else (0, (each + of_b) * part.batch)
    if part.split.parts <= threads:
        return (once + each) * _SLOWEST_CORE
    return once + each * (part.split.speedup / threads + 0.2)


def _dots(plan: Blocking) -> float:
    vectors = count(plan.part.depth, plan.part.a.lanes)
    return sum(
        times * (vectors * (max(height * width / 2, _LATENCY) + height + width) + 16 * height * width + 32)
        for height, width, times in _tiles(plan.part.rows, plan.mr, plan.part.columns, plan.nr)
    )


def _in_tiles(plan: Blocking, passes: int, sweeps: int) -> float:
    part = plan.part
    a, b, depth = part.a, part.b, part.depth
    kc, nc, mc = min(plan.kc, depth), min(plan.nc, part.columns), min(plan.mc, part.rows)
    strips, vectors = count(part.rows, plan.mr), count(part.columns, b.lanes)
    tiles = strips * count(part.columns, plan.nr)
    working_set = a.itemsize * (kc * nc + mc * nc * (passes > 1) + mc * kc * (a.outer_stride == 1))
    per_vector, per_step = 0.2 * max(0, working_set / (256 << 10) - 1), 0.0
    cycles = depth * arithmetic(part, plan.mr, plan.nr) + passes * (0.87 * part.rows * vectors + 7.3 * tiles)
    if plan.pack_a:
        cycles += 5.1 * strips * depth * sweeps
    else:
        if a.tile_stride(part.split, plan.mr) is None:  # each row then needs a register of its own
            cycles += 18 * part.rows * sweeps * passes
            per_step += 1.5 * (plan.mr >= 8)
        # A step with many factors of two keeps to a few of the cache's sets.
        per_step += 1.7 * _misses_tlb(a, kc) + 3.2 * (kc * math.gcd(a.step or 1, PAGE) > 128 * PAGE)
    if not plan.pack_b:
        per_vector += 0.3 * (b.step >= 512) + 0.37 * (b.step % 64 > 0)
        per_step += 2 * _misses_tlb(b, kc)
    return cycles + depth * (per_step * tiles + per_vector * strips * vectors)


def _misses_tlb(x: Operand, kc: int) -> bool:
    return kc * min(x.step, PAGE) > _TLB_REACH


def _fetching(x: Operand, extent: int, readings: int, width: int, kc: int, stall: float) -> float:
    """For bringing `extent` rows of `x` into the cache, in blocks of `width` by `kc`. Short runs wait most.

    `stall` is the further cost of an element where tiles read in place, and so nothing prefetches it.
    """
    if x.nbytes <= CACHED:
        return 0
    elements = extent * x.depth.extent
    run, whole = (min(width, extent), x.outer.extent) if x.outer_stride == 1 else (kc, x.depth.extent)
    per_element = 0.2 + stall * (kc > _STREAMS and x.step >= 512) * (4.2 if x.nbytes > _IN_MEMORY else 1)
    if 1 in (x.outer_stride, x.depth_stride) and run < whole:
        per_element += (22 if x.nbytes > _IN_MEMORY else 9.6) / run
    return per_element * elements * (readings if elements * x.itemsize > CACHED else 1)
