"""Estimates the cycles of a matmul, on a core with two multiply-add ports that another thread may share.

The estimate is a sum of counts, each times one of the weights of cores.py.
"""

import functools
import math
from typing import NamedTuple

from .blocking import Blocking, Factor, PackingMethod, Part
from .cores import Weights
from .machine import CACHE_LINE, PAGE, pieces, round_up

# The processor. Sizes are in bytes.
CACHED = 300 << 10  # an operand up to this size stays in the second-level cache
_IN_MEMORY = 3 << 20  # one above this size outgrows the last cache too
_WORKING_SET = 256 << 10  # the blocks in use at one time fit the second-level cache up to this size
_TLB_REACH = 64 * PAGE
_SET_REACH = 128 * PAGE  # what the cache's sets hold, of lines at the same place in their pages
_FIRST_LEVEL_SET_REACH = 8 * PAGE
_FAR = 512  # the hardware does not prefetch across strides of this size
_STREAMS = 32  # rows that it can prefetch at once
_PORTS = 2  # multiply-adds, or loads, that start in a cycle
_LATENCY = 4  # of a multiply-add
_SPILLING_ROWS = 8  # from this many on, the addresses of irregular rows outgrow the registers

# For threads:
_SLOWEST_CORE = 1.12  # its time over the average, if each has one part
_LAST_PART = 0.2  # how much of a part the others wait for at the end, if they take parts as they go
_BARRIER = 3000  # cycles, with the wait for the last to arrive
_SHARED_ELEMENT = 1.7  # cycles to write one to memory that other cores will read


class Epilogue(NamedTuple):
    streams: int  # the full-sized tensors that it reads or writes
    side: int  # of the operand along which most of those are contiguous


def estimate(plan: Blocking, threads: int, epilogue: Epilogue, w: Weights) -> float:
    """The cycles until the last thread is done."""
    part = plan.part
    product = _by_dots(plan, w) if plan.dots else _by_tiles(plan, w)
    product += _reading_a(plan, w)
    product += _finishing(plan, epilogue, w)
    if plan.shares_b:
        each_thread, each_part = _reading_b(plan, w), product
    else:
        each_thread, each_part = 0, (product + _reading_b(plan, w)) * part.batch
    if part.split.parts <= threads:
        return (each_thread + each_part) * _SLOWEST_CORE
    parts_for_a_thread = part.split.speedup / threads
    return each_thread + each_part * (parts_for_a_thread + _LAST_PART)


def least(plan: Blocking, threads: int, w: Weights) -> float:
    """What the whole product would take in such tiles, if operands cost nothing to fetch."""
    return _all_arithmetic(plan, w) * plan.part.split.speedup / threads


def shared_packing(x: Factor, threads: int, w: Weights) -> float:
    """For all threads to copy an operand together, and wait for each other."""
    packing: PackingMethod = (
        "gathering" if x.per_term > 1 else "vectors" if x.outer_is_vector else "transposing"
    )
    return (
        _SHARED_ELEMENT + _packing_weight(packing, w)
    ) * x.outer.extent * x.depth.extent / threads + _BARRIER


def _passes(plan: Blocking) -> int:
    """Over each block of sums."""
    return pieces(plan.part.depth, plan.kc)


def _blocks_across(plan: Blocking) -> int:
    return pieces(plan.part.columns, plan.nc)


def _blocks_down(plan: Blocking) -> int:
    return pieces(plan.part.rows, plan.mc)


def _tiles(rows: int, mr: int, columns: int, nr: int) -> list[tuple[int, int, int]]:
    """(height, width, how many), tails included."""

    def cut(extent: int, size: int) -> list[tuple[int, int]]:
        whole, tail = divmod(extent, size)
        return [(length, times) for length, times in ((size, whole), (tail, 1)) if length and times]

    return [
        (height, width, down * across) for height, down in cut(rows, mr) for width, across in cut(columns, nr)
    ]


@functools.lru_cache(maxsize=1 << 14)
def arithmetic(rows: int, columns: int, lanes: int, mr: int, nr: int, w: Weights) -> float:
    """For one depth of one product, with everything in cache."""

    def step(height: int, vectors: int) -> float:
        multiply_adds, loads = height * vectors, height + vectors
        bottleneck = max(multiply_adds / _PORTS, loads / _PORTS, _LATENCY)
        return w.bottleneck * bottleneck + w.broadcast * height + w.load * vectors + w.step

    tiles = _tiles(rows, mr, pieces(columns, lanes), nr // lanes)
    return sum(times * step(height, vectors) for height, vectors, times in tiles)


def _all_arithmetic(plan: Blocking, w: Weights) -> float:
    part = plan.part
    return part.depth * arithmetic(part.rows, part.columns, part.a.lanes, plan.mr, plan.nr, w)


def _by_dots(plan: Blocking, w: Weights) -> float:
    part = plan.part
    steps = pieces(part.depth, part.a.lanes)

    def tile(height: int, width: int) -> float:
        sums = height * width
        step = w.bottleneck * max(sums / _PORTS, _LATENCY) + w.dots_load * (height + width)
        return steps * step + w.fold * sums + w.dots_call

    tiles = _tiles(part.rows, plan.mr, part.columns, plan.nr)
    return sum(times * tile(height, width) for height, width, times in tiles)


def _by_tiles(plan: Blocking, w: Weights) -> float:
    part = plan.part
    strips, vectors = pieces(part.rows, plan.mr), pieces(part.columns, part.b.lanes)  # down, and across
    tiles = strips * pieces(part.columns, plan.nr)
    each_pass = w.vector_of_sums * part.rows * vectors + w.tile_call * tiles
    if plan.mb < plan.mc:
        each_pass += w.distant_vector_of_sums * part.rows * vectors
    cycles = _all_arithmetic(plan, w) + _passes(plan) * each_pass
    if plan.pack_a:
        by_strips = part.a.per_term == 1
        each_term = w.pack_strip_of_a * strips if by_strips else _packing(part, part.a, part.rows, w)
        cycles += each_term * part.depth * _blocks_across(plan)
    elif _has_irregular_rows(plan):
        cycles += w.irregular_row * part.rows * _blocks_across(plan) * _passes(plan)
    return cycles + part.depth * (_step_penalty(plan, w) * tiles + _load_penalty(plan, w) * strips * vectors)


def _has_irregular_rows(plan: Blocking) -> bool:
    """Whether each row of a tile needs an address of its own."""
    return plan.part.a.tile_stride(plan.part.split, plan.mr) is None


def _step_penalty(plan: Blocking, w: Weights) -> float:
    """What each step pays for reading operands in place."""
    a, b, kc = plan.part.a, plan.part.b, min(plan.kc, plan.part.depth)
    cycles = w.step_at_irregular_depth if None in plan.steps else 0.0
    if not plan.pack_a:
        if plan.mr >= _SPILLING_ROWS and _has_irregular_rows(plan):
            cycles += w.step_with_spilled_rows
        if _misses_tlb(a, kc):
            cycles += w.step_missing_tlb_in_a
        if _crowds_cache_sets(a, kc, _SET_REACH):
            cycles += w.step_in_crowded_sets
        if _crowds_cache_sets(a, kc, _FIRST_LEVEL_SET_REACH):
            cycles += w.step_in_crowded_first_level
    if not plan.pack_b and _misses_tlb(b, kc):
        cycles += w.step_missing_tlb_in_b
    return cycles


def _misses_tlb(x: Factor, kc: int) -> bool:
    return kc * min(x.depth_bytes, PAGE) > _TLB_REACH


def _crowds_cache_sets(x: Factor, kc: int, reach: int) -> bool:
    """A stride with many factors of two keeps to a few of the cache's sets."""
    return kc * math.gcd(x.depth_bytes or 1, PAGE) > reach


def _load_penalty(plan: Blocking, w: Weights) -> float:
    """What each load of a vector of `b` pays for not finding it close by."""
    b = plan.part.b
    cycles = w.overflowing_load * max(0, _working_set(plan) / _WORKING_SET - 1)
    if not plan.pack_b:
        if b.depth_bytes >= _FAR:
            cycles += w.far_load
        is_one_stream = b.term_stride == plan.nr * b.per_term
        if b.depth_bytes % CACHE_LINE and not is_one_stream:
            cycles += w.unaligned_load
        if _crowds_cache_sets(b, plan.kc, _FIRST_LEVEL_SET_REACH):
            cycles += w.crowded_load
    return cycles


def _working_set(plan: Blocking) -> int:
    """The bytes of the blocks that are read more than once."""
    part = plan.part
    kc, nc, mb = min(plan.kc, part.depth), min(plan.nc, part.columns), min(plan.mb, part.rows)
    block_of_b = kc * nc
    unfinished_sums = mb * nc if _passes(plan) > 1 else 0
    band_of_a = mb * kc if part.a.outer_stride == 1 else 0  # neighbouring tiles then share its cache lines
    return (block_of_b + unfinished_sums + band_of_a) * part.a.itemsize


def _reading_a(plan: Blocking, w: Weights) -> float:
    part, a = plan.part, plan.part.a
    if plan.prefetch_a:
        stall = w.stall_in_prefetched_a if a.depth_bytes >= _FAR and not plan.pack_a else 0
        return (w.fetch + stall) * part.rows * part.depth * _blocks_across(plan)
    stall = w.stall_in_a_in_memory if a.nbytes > _IN_MEMORY else w.stall_in_a
    return _fetching(a, part.rows, _blocks_across(plan), plan.mb, plan.kc, 0 if plan.pack_a else stall, w)


def _reading_b(plan: Blocking, w: Weights) -> float:
    part, b = plan.part, plan.part.b
    is_kept_for_all_rows = _passes(plan) <= 1 and not plan.dots
    readings = 1 if is_kept_for_all_rows else _blocks_down(plan)
    stall = w.stall_in_b_in_memory if b.nbytes > _IN_MEMORY else w.stall_in_b
    cycles = _fetching(b, part.columns, readings, plan.nc, plan.kc, 0 if plan.pack_b else stall, w)
    cycles += w.reading_b * readings * part.depth * part.columns
    if plan.pack_b:
        cycles += _packing(part, b, part.columns, w) * readings * part.depth
    return cycles


def _packing(part: Part, x: Factor, extent: int, w: Weights) -> float:
    """For one term of each of `extent` rows."""
    packing = part.packing(x)
    return (
        _packing_weight(packing, w)
        * round_up(extent, x.lanes)
        * (x.per_term if packing == "gathering" else 1)
    )


def _packing_weight(packing: PackingMethod, w: Weights) -> float:
    if packing == "vectors":
        return w.pack_b_by_vectors
    return w.pack_b_by_transposing if packing == "transposing" else w.pack_b_by_gathering


def _fetching(x: Factor, extent: int, readings: int, width: int, kc: int, stall: float, w: Weights) -> float:
    """For bringing `extent` rows of `x` into the cache `readings` times, in blocks of `width` by `kc`."""
    if x.nbytes <= CACHED:
        return 0
    in_memory = x.nbytes > _IN_MEMORY
    each_element = w.fetch
    defeats_prefetching = kc > _STREAMS and x.depth_bytes >= _FAR
    if defeats_prefetching:
        each_element += stall
    if run := _short_run(x, min(width, extent), kc):
        each_element += (w.start_of_a_run_in_memory if in_memory else w.start_of_a_run) / run
    elements = extent * x.terms
    stays_cached = elements * x.itemsize <= CACHED  # this part's share of the operand
    return each_element * elements * (1 if stays_cached else readings)


def _short_run(x: Factor, width: int, kc: int) -> int | None:
    """How many contiguous elements a block reads at a time, if it cuts the operand's contiguous axis."""
    if x.outer_stride == 1:
        return width if width < x.outer.extent else None
    return kc if x.depth_stride == 1 and kc < x.terms else None


def _finishing(plan: Blocking, epilogue: Epilogue, w: Weights) -> float:
    """The part of the epilogue's cost that depends on the blocking."""
    part = plan.part
    a, b = part.a, part.b
    runs_down_the_rows = a.side == epilogue.side
    cycles = w.gathered_sum * part.rows * part.columns if runs_down_the_rows else 0.0
    if runs_down_the_rows:
        starts, is_cut = part.columns * pieces(part.rows, plan.mb), min(plan.mb, part.rows) < a.outer.extent
    else:
        starts, is_cut = part.rows * _blocks_across(plan), min(plan.nc, part.columns) < b.outer.extent
    each_start = w.start_of_a_cut_stream if is_cut else 0.0
    if a.outer.extent * b.outer.extent * a.itemsize > CACHED:
        each_start += w.start_of_a_stream
    return cycles + each_start * epilogue.streams * starts
