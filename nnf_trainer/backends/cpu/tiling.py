"""Chooses how a matmul runs: which operand fills the vectors, the tile, the blocks and the threads' parts.

It takes the blocking for which cycles.py estimates the least. A rough search finds the best few ways to share
and orient the product, and a thorough one then tries all their plausible blockings.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...schedule.index import Var
from ...schedule.lowering import register_type
from ...schedule.program import Kernel
from . import cycles
from .blocking import Blocking, Factor, Part, per_term
from .cores import Core, core_of
from .cycles import CACHED, Epilogue
from .machine import PAGE, Grid, Machine, Split, pieces, round_up

# Threads. Work is in multiply-adds.
FEWEST_SPLIT = 16384  # less work stays on one thread
FEWEST_BALANCED = 1 << 22  # with less, the extra barriers cost more than balance gains
_PARTS_FOR_A_THREAD = (2, 4, 8)  # where threads take parts as they go
_FEWEST_THREADS_IN_A_GRID = 4
_GRIDS_TRIED = 2  # for each number of parts
_VECTORS_FOR_ALIGNED_ROWS = 8  # a part with this many vectors of rows loses little by starting at a whole one
_SMALL_OPERAND = 32 << 10  # bytes that every thread may as well read
_SMALL_OPERAND_IN_A_LOOP = 512 << 10  # there it stays in each thread's cache from one iteration to the next
_FEWEST_ROWS_IN_A_LOOP = 4  # for each thread, for that to pay

# Tiles.
_TALLEST = 8  # more rows would crowd the cache's sets, and at irregular offsets the registers
_WIDEST = 6  # vectors

# Blocks.
_UNFINISHED_BYTES = 128 << 10  # of sums that wait for another pass, likewise
_FINISHED_BYTES = 12 << 10  # of sums that wait for the epilogue, to stay in the first-level cache
_STREAMED_DEPTH = 16  # of an operand that is read once, in place, with each row a stream of its own
_FEWEST_PACKED_ROWS = 64
_MOST_ROWS_UNPACKED = 64  # with more, a `b` whose depths are irregular repays its packing

# Prefetching.
_SHALLOWEST_UNROLLED = 16
_NARROWEST_PREFETCHING = 48  # columns of a block: with fewer, listing the lines of `a` does not pay
_BAND_ROWS_SIDE_BY_SIDE = 32  # where the rows of `a` are adjacent, so that a band takes whole cache lines
_PREFETCHED_UNFINISHED_BYTES = 512 << 10

# Dot products.
_WIDEST_BY_DOTS = 128  # of a product's shorter side
_TALLEST_DOTS = 6
_WIDEST_DOTS = 8
_DOTS_WIDTHS_TRIED = 3
_DOTS_BLOCK_ROWS = 64
_DOTS_BLOCK_COLUMNS = 128
_DOTS_BLOCK_BYTES = 256 << 10  # of a block's rows of `a`


class _Search(NamedTuple):
    """What to try for a part."""

    tile_widths: int
    depths: tuple[int, ...]
    panel_bytes: tuple[int, ...]  # of a block of the vector operand, to stay in the second-level cache


_ROUGH = _Search(1, (128, 768), (128 << 10,))
_THOROUGH = _Search(2, (64, 128, 256, 384, 768, 1536), (128 << 10, 400 << 10))
_PARTS_SEARCHED_THOROUGHLY = 2


def choose_tiling(kernel: Kernel, machine: Machine, in_loop: bool) -> Blocking:
    return _cheapest(*factors_of(kernel, machine), machine, in_loop, epilogue_of(kernel))


def estimate(kernel: Kernel, machine: Machine) -> float:
    """The cycles of a matmul outside loops."""
    plan = choose_tiling(kernel, machine, in_loop=False)
    return cycles.estimate(plan, machine.threads, epilogue_of(kernel), core_of(machine).weights)


def factors_of(kernel: Kernel, machine: Machine) -> tuple[Var, Factor, Factor]:
    """The batch, and the left and right operands."""
    assert kernel.operands
    (batch, *outer), (depth,) = kernel.outer, kernel.inner
    dtype = kernel.operands[0].buffer.dtype
    itemsize = register_type(dtype).itemsize
    left, right = (
        Factor(
            side,
            operand.index,
            itemsize,
            outer[side],
            depth,
            machine.vector_bytes // itemsize,
            per_term(dtype),
            kernel.limit.variable if kernel.limit else None,
        )
        for side, operand in enumerate(kernel.operands)
    )
    return batch, left, right


def epilogue_of(kernel: Kernel) -> Epilogue:
    _, row, column = kernel.outer
    streams = {x for x in (*kernel.loads, *kernel.writes) if {row, column} <= x.index.variables}
    along_rows, along_columns = (sum(x.index.stride(v) == 1 for x in streams) for v in (row, column))
    return Epilogue(len(streams), side=1 if along_columns >= along_rows else 0)


@functools.lru_cache(maxsize=1024)
def _cheapest(
    batch: Var, left: Factor, right: Factor, machine: Machine, in_loop: bool, epilogue: Epilogue
) -> Blocking:
    weights = core_of(machine).weights

    def cost(plan: Blocking) -> float:
        return cycles.estimate(plan, machine.threads, epilogue, weights)

    def promising(parts: list[Part]) -> list[Part]:
        if len(parts) > _PARTS_SEARCHED_THOROUGHLY:
            parts = sorted(parts, key=lambda part: min(map(cost, _by_tiles(part, machine, _ROUGH))))
        return parts[:_PARTS_SEARCHED_THOROUGHLY]

    best = min(plausible(batch, left, right, machine, in_loop, promising), key=cost)
    return _with_bands_of_whole_vectors(best) if best.part.a.side == epilogue.side else best


def _with_bands_of_whole_vectors(plan: Blocking) -> Blocking:
    """For an epilogue whose tensors lie along the rows. It would otherwise scatter, an element at a time."""
    part, a = plan.part, plan.part.a
    can_run_down = part.split.cuts_at_multiples(a.outer, a.lanes)
    if plan.dots or plan.mb >= part.rows or plan.mb % a.lanes == 0 or not can_run_down:
        return plan
    rows = round_up(plan.mb, math.lcm(plan.strip if plan.pack_a else plan.mr, a.lanes))
    return plan._replace(mb=rows, mc=rows)


def plausible(
    batch: Var,
    left: Factor,
    right: Factor,
    machine: Machine,
    in_loop: bool,
    select: Callable[[list[Part]], list[Part]] = list,
) -> Iterator[Blocking]:
    """All blockings by dot products, and those by tiles for the parts that `select` keeps."""
    splits = _splits(batch, left, right, machine, in_loop)
    parts = [
        Part.of(batch, a, b, split)
        for split, (a, b) in itertools.product(splits, ((left, right), (right, left)))
        if split.cuts_at_multiples(b.outer, b.lanes)  # no vector may straddle two parts
    ]
    for part in select(parts):
        yield from _by_tiles(part, machine, _THOROUGH)
    if min(left.outer.extent, right.outer.extent) <= _WIDEST_BY_DOTS and left.limited != left.depth:
        for split in splits:
            yield from _by_dots(Part.of(batch, left, right, split), machine.registers)


def _splits(batch: Var, left: Factor, right: Factor, machine: Machine, in_loop: bool) -> list[Split]:
    """The ways in which threads may share the product.

    They share the batch or the rows if they can, as the kernels before and after do, which saves barriers.
    Then each reads all of the right operand, so if that is large they share the columns instead.
    """
    row, column = left.outer, right.outer
    lanes = machine.vector_bytes // 4  # of float32: a multiple of these suits any type
    work = batch.extent * row.extent * column.extent * left.depth.extent
    threads = machine.threads if work >= FEWEST_SPLIT else 1

    has_many_rows = row.extent >= _VECTORS_FOR_ALIGNED_ROWS * lanes * threads
    only_rows_fill_a_vector = column.extent < lanes
    by_rows = Split.even(row, threads, lanes if has_many_rows or only_rows_fill_a_vector else 1)
    by_columns = Split.even(column, threads, lanes)

    keeps_right_operand = in_loop and row.extent >= _FEWEST_ROWS_IN_A_LOOP * threads
    right_is_small = right.nbytes <= (_SMALL_OPERAND_IN_A_LOOP if keeps_right_operand else _SMALL_OPERAND)
    prefers_rows = row.extent >= column.extent or right_is_small
    preferences = [by_rows, by_columns] if prefers_rows else [by_columns, by_rows]
    splits = [Split.first_balanced([Split.even(batch, threads), *preferences])]
    if threads > 1 and work >= FEWEST_BALANCED and not in_loop:
        splits += [by_rows, by_columns, *_finer_splits(batch, row, column, lanes, threads)]
        if threads >= _FEWEST_THREADS_IN_A_GRID:
            splits += _grids(batch, row, column, lanes, threads)
    if left.limited == row:  # few rows may be left, and each part of them would pack all of the right operand
        splits = [x for x in splits if x.variable != row or isinstance(x, Grid) or x.parts <= threads]
        if column.extent >= _VECTORS_FOR_ALIGNED_ROWS * lanes * threads:
            splits = [x for x in splits if x.variable != row or isinstance(x, Grid)] or [by_columns]
    return list(dict.fromkeys(splits))


def _grids(batch: Var, row: Var, column: Var, lanes: int, threads: int) -> Iterator[Grid]:
    """Cuts along two axes. The squarer a part is, the less it reads and packs for each multiply-add."""

    def edges(grid: Grid) -> int:
        return max(grid.sizes_of(row)) + max(grid.sizes_of(column))

    for parts in (threads, 2 * threads):
        grids = []
        for down in range(2, parts // 2 + 1):
            rows = Split.even(row, down, lanes)
            grids.append(Grid.of(rows, Split.even(column, parts // rows.parts, 2 * lanes)))
        cut_both_ways = [grid for grid in dict.fromkeys(grids) if 1 < grid.across.parts < grid.parts]
        yield from sorted(cut_both_ways, key=edges)[:_GRIDS_TRIED]
        if 1 < batch.extent <= parts // 2:
            products = Split.even(batch, batch.extent)
            yield from (Grid.of(products, Split.even(v, parts // batch.extent, lanes)) for v in (row, column))


def _finer_splits(batch: Var, row: Var, column: Var, lanes: int, threads: int) -> Iterator[Split]:
    """With more parts than threads, so that faster threads take more. They cut where common tiles end."""
    cuts = [(batch, 1), (row, lanes), (row, 3 * lanes), (column, 3 * lanes), (column, 4 * lanes)]
    for (variable, granule), parts_for_a_thread in itertools.product(cuts, _PARTS_FOR_A_THREAD):
        split = Split.even(variable, threads * parts_for_a_thread, granule)
        if split.parts > threads:
            yield split


def _block_size(extent: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `extent` into nearly equal blocks of at most about `most`."""
    blocks = pieces(extent, max(most, unit))
    return round_up(pieces(extent, blocks), unit)


def _by_tiles(part: Part, machine: Machine, search: _Search) -> Iterator[Blocking]:
    core = core_of(machine)
    for mr, nr in _best_tiles(part.rows, part.columns, part.b.lanes, machine)[: search.tile_widths]:
        yield from _blockings(part, mr, nr, core, search)


@functools.lru_cache(maxsize=1024)
def _best_tiles(rows: int, columns: int, lanes: int, machine: Machine) -> list[tuple[int, int]]:
    """The best height for each width, best first."""

    def cost(tile: tuple[int, int]) -> float:
        return cycles.arithmetic(rows, columns, lanes, *tile, weights)

    weights, tiles = core_of(machine).weights, []
    for vectors in range(1, min(_WIDEST, pieces(columns, lanes)) + 1):
        free_for_sums = machine.registers - vectors - 1  # the others hold a row of `b` and an element of `a`
        tallest = min(rows, _TALLEST, free_for_sums // vectors)
        tiles.append(min(((mr, vectors * lanes) for mr in range(tallest, 0, -1)), key=cost))
    return sorted(tiles, key=cost)


def _blockings(part: Part, mr: int, nr: int, core: Core, search: _Search) -> Iterator[Blocking]:
    a, b = part.a, part.b
    columns_are_adjacent = b.outer.extent == 1 or b.tile_stride(part.split, nr) == b.per_term
    # Tiles look up the depths of one operand at most, where a band of `a` would otherwise be packed.
    may_look_up_b = a.term_stride is not None and a.has_whole_terms and part.rows <= _MOST_ROWS_UNPACKED
    b_can_stay_in_place = (
        columns_are_adjacent and b.has_whole_terms and (b.term_stride is not None or may_look_up_b)
    )
    a_may_gain_by_packing = a.outer_stride == 1 and a.nbytes > CACHED
    packings_of_a = (True,) if not a.has_whole_terms else (False, True) if a_may_gain_by_packing else (False,)
    packings_of_b = (False, True) if b_can_stay_in_place else (True,)
    panels = _panels(part, nr, search, may_stream=b_can_stay_in_place and b.nbytes > CACHED)
    for (kc, nc), pack_a, pack_b in itertools.product(panels, packings_of_a, packings_of_b):
        if pack_a and not pack_b and b.term_stride is None:
            continue
        bytes_of_sums = _UNFINISHED_BYTES if kc < part.depth else _FINISHED_BYTES
        most_rows = bytes_of_sums // (nc * a.itemsize)
        if pack_a:
            most_rows = max(most_rows, _FEWEST_PACKED_ROWS)
        mc = _block_size(part.rows, most_rows, a.strip_for(mr) if pack_a else mr)
        plan = Blocking(part, mr, nr, mc, mc, nc, kc, pack_a=pack_a, pack_b=pack_b)
        is_worth_unrolling = core.unrolled > 1 and part.depth >= _SHALLOWEST_UNROLLED
        yield _unrolled(plan, core) if is_worth_unrolling else plan


def _unrolled(plan: Blocking, core: Core) -> Blocking:
    """Such tiles fetch the next band while they work on this one, so a block's sums may outgrow the cache."""
    part, a = plan.part, plan.part.a
    is_in_runs = a.outer_stride == 1 or a.depth_is_vector
    prefetch_a = a.nbytes > CACHED and is_in_runs and plan.nc >= _NARROWEST_PREFETCHING
    mb, mc = plan.mb, plan.mc
    if prefetch_a and plan.kc < part.depth:
        whole_tiles_and_vectors = math.lcm(plan.mr, a.lanes)
        mb = round_up(_BAND_ROWS_SIDE_BY_SIDE if a.outer_stride == 1 else 1, whole_tiles_and_vectors)
        mc = _block_size(part.rows, _PREFETCHED_UNFINISHED_BYTES // (plan.nc * a.itemsize), mb)
    return plan._replace(mb=mb, mc=mc, unrolled=core.unrolled, prefetch_a=prefetch_a)


def _panels(part: Part, nr: int, search: _Search, may_stream: bool) -> list[tuple[int, int]]:
    """The depths and widths to try for a block of `b`."""
    depths = (_STREAMED_DEPTH, *search.depths) if may_stream else search.depths
    sizes = []
    for most_depth, panel_bytes in itertools.product(depths, search.panel_bytes):
        kc = _block_size(part.depth, most_depth, part.b.lanes)
        row_bytes = min(panel_bytes // kc, PAGE)
        sizes.append((kc, _block_size(part.columns, row_bytes // part.b.itemsize, nr)))
    return list(dict.fromkeys(sizes))


def _by_dots(part: Part, registers: int) -> Iterator[Blocking]:
    """Only for operands whose rows are evenly spaced, and contiguous in depth."""
    if any(x.depth_stride != 1 or x.outer_stride is None for x in (part.a, part.b)):
        return
    most_rows = min(_DOTS_BLOCK_ROWS, _DOTS_BLOCK_BYTES // (part.a.itemsize * part.depth))
    for mr in range(1, min(part.rows, _TALLEST_DOTS) + 1):
        free_for_sums = registers - mr - 1  # the others hold a vector of each row of `a`, and one of `b`
        widest = min(part.columns, _WIDEST_DOTS, free_for_sums // mr)
        mc = _block_size(part.rows, most_rows, mr)
        for nr in range(1, widest + 1)[-_DOTS_WIDTHS_TRIED:]:
            nc = _block_size(part.columns, _DOTS_BLOCK_COLUMNS, math.lcm(nr, part.a.lanes))
            yield Blocking(part, mr, nr, mc, mc, nc, part.depth, dots=True)
