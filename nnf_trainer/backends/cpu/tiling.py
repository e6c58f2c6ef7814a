"""Chooses how a matmul runs: which operand fills the vectors, the tile, the blocks and the threads' parts.

Every plausible plan is costed in cycles, on a model of a core with two multiply-add and two load ports.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...schedule.index import Index, Var
from ...schedule.program import Kernel
from .expressions import lane_stride
from .machine import Machine, Split

# Sizes in bytes.
_PANELS = 400 << 10  # of the packed operand, to stay in the second-level cache
_BLOCK = 256 << 10  # of unfinished sums
_STRIP = 12 << 10  # of finished sums, to stay in the first-level cache
_SCATTERED = 256 << 10
_PAGE = 4096

_DEEPEST_BLOCK = 384
_STREAMS = 16  # rows that the hardware can prefetch at once
_FEWEST_PACKED_ROWS = 64
_TALLEST = 8  # more rows would crowd the cache's sets, and at irregular offsets the registers
_LATENCY = 4  # of a multiply-add
_FEWEST_SPLIT = 16384  # multiply-adds
FEWEST_BALANCED = 1 << 22  # multiply-adds: with less, the extra barriers cost more than balance gains
_SLOWEST_CORE = 1.2  # its time over the average: cores differ, and are shared with other work


@dataclass(frozen=True)
class Operand:
    side: int  # its position in the kernel's operands
    index: Index
    itemsize: int
    outer: Var
    depth: Var
    lanes: int

    def stride(self, variable: Var) -> int | None:
        return self.index.stride(variable)

    def is_vector(self, variable: Var) -> bool:
        return variable.extent == 1 or lane_stride(self.index.part(variable), variable, self.lanes) == 1

    def tile_stride(self, split: Split, size: int) -> int | None:
        """The distance between rows, if it is the same within every tile of `size` rows."""
        if not split.cuts_at_multiples(self.outer, size):
            return self.stride(self.outer)
        return lane_stride(self.index.part(self.outer), self.outer, size)

    @property
    def nbytes(self) -> int:
        return self.outer.extent * self.depth.extent * self.itemsize

    @property
    def scattered(self) -> bool:
        """Whether walking the depth in place would crowd the caches' sets and miss the TLB."""
        step = abs(self.stride(self.depth) or 0) * self.itemsize
        return step >= 512 and step * self.depth.extent > _SCATTERED

    @property
    def streamed(self) -> bool:
        """Whether it is scattered, and also too large to stay in cache."""
        return self.scattered and self.nbytes > 5 * _PANELS


@dataclass(frozen=True)
class Tiling:
    """`a` gives the tile's rows and `b` its columns. The names of the sizes are those of matmul.h."""

    a: Operand
    b: Operand
    split: Split
    mr: int
    nr: int
    mc: int
    nc: int
    kc: int
    cycles: float  # for the largest part of one product
    dots: bool = False
    pack_a: bool = False
    pack_b: bool = False
    cycles_once: float = 0  # to pack `b`, if that serves all the parts that a thread takes

    @property
    def scratch_bytes(self) -> int:
        strips = self.pack_a * self.mc * (self.kc + self.a.lanes)
        return ((self.pack_b * self.kc + self.mc) * self.nc + strips) * self.a.itemsize


def choose_tiling(kernel: Kernel, machine: Machine, in_loop: bool) -> Tiling:
    assert kernel.operands
    itemsize = kernel.operands[0].buffer.dtype.itemsize
    left, right = (
        Operand(
            side, x.index, itemsize, kernel.outer[1 + side], kernel.inner[0], machine.vector_bytes // itemsize
        )
        for side, x in enumerate(kernel.operands)
    )
    return _cheapest(kernel.outer[0], left, right, machine, in_loop)


@functools.lru_cache(maxsize=1024)
def _cheapest(batch: Var, left: Operand, right: Operand, machine: Machine, in_loop: bool) -> Tiling:
    def time(plan: Tiling) -> float:
        part = plan.cycles * max(plan.split.sizes_of(batch))
        if plan.split.parts <= machine.threads:
            return (plan.cycles_once + part) * _SLOWEST_CORE
        return plan.cycles_once + part * (plan.split.speedup / machine.threads + 0.4)

    plans = []
    for split in _splits(batch, left, right, machine, in_loop):
        plans += [*_by_tiles(left, right, split, machine, 0), *_by_dots(left, right, split, machine)]
        plans += _by_tiles(right, left, split, machine, 0.7)  # the epilogue must gather its sums
    return min(plans, key=time)


def _splits(batch: Var, left: Operand, right: Operand, machine: Machine, in_loop: bool) -> list[Split]:
    """Threads share the batch or the rows, as their neighbours do, unless the other operand is far larger.

    A large product may be cut finer, for faster threads to take more parts.
    """
    row, column, lanes = left.outer, right.outer, machine.vector_bytes // 4
    work = batch.extent * row.extent * column.extent * left.depth.extent
    threads = machine.threads if work >= _FEWEST_SPLIT else 1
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
        splits += dict.fromkeys(split for split in finer if split.parts > threads)
    return splits


def _rounded_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def _balanced(extent: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `extent` into nearly equal blocks of at most about `most`."""
    return _rounded_up(math.ceil(extent / math.ceil(extent / max(most, unit))), unit)


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """(size, how many) for the whole tiles and the tail."""
    return [(n, count) for n, count in ((size, extent // size), (extent % size, 1)) if n and count]


@dataclass(frozen=True)
class _Reading:
    """A way to read the vector operand, in blocks of `kc` by `nc` elements."""

    packed: bool
    kc: int
    nc: int
    cycles_to_pack: float  # an element
    cycles_to_load: float  # a vector


def _readings(b: Operand, split: Split, nr: int) -> Iterator[_Reading]:
    depth, columns = b.depth.extent, max(split.sizes_of(b.outer))
    whole = depth * _rounded_up(columns, b.lanes) * b.itemsize <= _PANELS
    kc = _balanced(depth, depth if whole else _DEEPEST_BLOCK, b.lanes)
    nc = _balanced(columns, min(_PANELS // kc, _PAGE) // b.itemsize, nr)
    packing = 0.2 if b.is_vector(b.outer) else 0.4 if b.is_vector(b.depth) else 0.9
    yield _Reading(True, kc, nc, packing + 0.3 * b.streamed, 0.15)
    if b.stride(b.depth) is None or (b.outer.extent > 1 and b.tile_stride(split, nr) != 1):
        return
    if b.streamed:
        yield _Reading(False, _STREAMS, _balanced(columns, _PAGE // b.itemsize, nr), 0, 0.9)
    else:
        yield _Reading(False, kc, nc, 0, 0.7 if b.scattered else 0.15)


def _by_tiles(a: Operand, b: Operand, split: Split, machine: Machine, per_sum: float) -> Iterator[Tiling]:
    lanes, depth = a.lanes, a.depth.extent
    rows, columns = max(split.sizes_of(a.outer)), max(split.sizes_of(b.outer))
    if not split.cuts_at_multiples(b.outer, lanes):
        return
    pack_a = a.stride(a.outer) == 1 and a.scattered and columns > 2 * lanes
    irregular = {mr: a.tile_stride(split, mr) is None for mr in range(1, min(rows, _TALLEST) + 1)}
    for vectors in range(1, min(6, -(-columns // lanes)) + 1):
        nr = vectors * lanes
        heights = [mr for mr in irregular if (mr + 1) * vectors < machine.registers][-5:]
        for reading, mr in itertools.product(_readings(b, split, nr), heights):
            passes, sweeps = -(-depth // reading.kc), -(-columns // reading.nc)
            most = (_BLOCK if passes > 1 else _STRIP) // (reading.nc * a.itemsize)
            mc = _balanced(rows, max(most, _FEWEST_PACKED_ROWS * pack_a), mr)
            packing = reading.cycles_to_pack * depth * _rounded_up(columns, lanes)
            once = packing if split.variable == a.outer and passes == sweeps == 1 else 0
            cycles = packing * (-(-rows // mc) if passes > 1 else 1) - once + per_sum * rows * columns
            # Each sweep fetches `a` again, from farther away than its tiles do.
            fetching = (2.5 / mr if pack_a else 0.1) + 0.7 * a.streamed
            cycles += sweeps * rows * (depth * fetching + 15 * irregular[mr])
            for height, down in _pieces(rows, mr):
                for width, across in _pieces(-(-columns // lanes), vectors):
                    step = max(height * width / 2, (height + width) / 2, _LATENCY) + 0.5
                    step += 0.15 * height + reading.cycles_to_load * width
                    cycles += down * across * (depth * step + passes * (1.5 * height * width + 25))
            yield Tiling(
                a, b, split, mr, nr, mc, reading.nc, reading.kc, cycles, False, pack_a, reading.packed, once
            )


def _by_dots(a: Operand, b: Operand, split: Split, machine: Machine) -> Iterator[Tiling]:
    if any(x.stride(x.depth) != 1 or x.stride(x.outer) is None for x in (a, b)):
        return
    lanes, depth = a.lanes, a.depth.extent
    rows, columns = max(split.sizes_of(a.outer)), max(split.sizes_of(b.outer))
    for mr in range(1, min(rows, 6) + 1):
        for nr in range(1, min(columns, 8, (machine.registers - 1 - mr) // mr) + 1):
            cycles = 0.0
            for height, down in _pieces(rows, mr):
                for width, across in _pieces(columns, nr):
                    step = max(height * width / 2, _LATENCY) + 0.5 + 0.5 * (height + width)
                    cycles += down * across * (math.ceil(depth / lanes) * step + 6 * height * width + 25)
            mc = _balanced(rows, min(64, _BLOCK // (a.itemsize * depth)), mr)
            nc = _balanced(columns, 128, math.lcm(nr, lanes))
            yield Tiling(a, b, split, mr, nr, mc, nc, depth, cycles, dots=True)
