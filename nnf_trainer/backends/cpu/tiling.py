"""Chooses how a matmul runs: which operand fills the vectors, the tile, the blocks and the threads' parts.

Every plausible plan is costed in cycles, on a model of a core with two multiply-add and two load ports.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...schedule.index import Index, Var
from ...schedule.program import Access, Kernel
from .expressions import lane_stride
from .machine import Machine, Split

_PANEL_BYTES = 256 << 10  # of the packed operand, to stay in the second-level cache
_BLOCK_BYTES = 256 << 10  # of unfinished sums
_STRIP_BYTES = 12 << 10  # of finished sums, to stay in the first-level cache
_SCATTERED_BYTES = 256 << 10
_DEEPEST_BLOCK = 384
_FEWEST_PACKED_ROWS = 64
_TALLEST = 8  # more rows would crowd the cache's sets, and at irregular offsets the registers
_STREAMS, _PAGE = 16, 4096
_LATENCY = 4  # of a multiply-add
_FEWEST_SHARED = 16384  # multiply-adds


@dataclass(frozen=True)
class Operand:
    access: Access
    outer: Var
    depth: Var
    lanes: int

    def stride(self, variable: Var) -> int | None:
        return self.access.index.stride(variable)

    def is_vector(self, variable: Var) -> bool:
        return variable.extent == 1 or lane_stride(self.part(variable), variable, self.lanes) == 1

    def part(self, variable: Var) -> Index:
        return self.access.index.part(variable)


@dataclass(frozen=True)
class Tiling:
    """`a` gives the tile's rows and `b` its columns. The names of the sizes are those of matmul.h."""

    a: Operand
    b: Operand
    split: Split
    dots: bool
    pack_a: bool
    pack_b: bool
    mr: int
    nr: int
    mc: int
    nc: int
    kc: int
    cycles: float

    @property
    def row_stride(self) -> int | None:
        return _tile_stride(self.a, self.split, self.mr)

    def sizes(self, variable: Var) -> list[int]:
        return _sizes(self.split, variable)

    @property
    def scratch_bytes(self) -> int:
        elements = (self.pack_b * self.kc + self.mc) * self.nc + self.pack_a * self.mc * (
            self.kc + self.a.lanes
        )
        return elements * self.a.access.buffer.dtype.itemsize


def _sizes(split: Split, variable: Var) -> list[int]:
    return split.sizes if variable == split.variable else [variable.extent]


def _tile_stride(x: Operand, split: Split, size: int) -> int | None:
    """The distance between an operand's rows, if it is the same within every tile of `size` rows."""
    aligned = x.outer != split.variable or all(bound % size == 0 for bound in split.bounds[:-1])
    return lane_stride(x.part(x.outer), x.outer, size) if aligned else x.stride(x.outer)


def _rounded_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def _balanced(extent: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `extent` into nearly equal blocks of at most about `most`."""
    return _rounded_up(math.ceil(extent / math.ceil(extent / max(most, unit))), unit)


def choose_tiling(kernel: Kernel, machine: Machine, in_loop: bool) -> Tiling:
    assert kernel.operands
    _, row, column = kernel.outer
    lanes = machine.vector_bytes // kernel.operands[0].buffer.dtype.itemsize
    left, right = (Operand(x, v, kernel.inner[0], lanes) for x, v in zip(kernel.operands, (row, column)))
    split = _split(kernel, machine, in_loop)
    plans = [*_by_tiles(left, right, split, machine, 0), *_by_dots(left, right, split, machine)]
    plans += _by_tiles(right, left, split, machine, 0.7)  # the epilogue must gather its sums
    return min(plans, key=lambda plan: plan.cycles)


def _split(kernel: Kernel, machine: Machine, in_loop: bool) -> Split:
    """Threads share the batch or the rows, as their neighbours do, unless the other operand is far larger."""
    batch, row, column = kernel.outer
    depth = kernel.inner[0].extent
    threads = machine.threads if math.prod(v.extent for v in kernel.outer) * depth >= _FEWEST_SHARED else 1
    lanes = machine.vector_bytes // 4
    by_rows = Split.even(
        row, threads, lanes if row.extent >= 8 * lanes * threads or column.extent < lanes else 1
    )
    by_columns = Split.even(column, threads, lanes)
    weights = column.extent * depth * 4
    cached = weights <= (2 * _PANEL_BYTES if in_loop and row.extent >= 4 * threads else 32 << 10)
    splits = [by_rows, by_columns] if row.extent >= column.extent or cached else [by_columns, by_rows]
    splits.insert(0, Split.even(batch, threads))
    fastest = max(split.speedup for split in splits)
    return next(split for split in splits if split.speedup >= 0.8 * fastest)


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """(size, how many) for the whole tiles and the tail."""
    return [(n, count) for n, count in ((size, extent // size), (extent % size, 1)) if n and count]


def _scattered(x: Operand) -> bool:
    """Whether walking the depth in place would crowd the caches' sets and miss the TLB."""
    step = abs(x.stride(x.depth) or 0) * x.access.buffer.dtype.itemsize
    return step >= 512 and step * x.depth.extent > _SCATTERED_BYTES


def _ways_to_read(b: Operand, split: Split, nr: int) -> Iterator[tuple[bool, int, int, float, float]]:
    """(whether packed, deepest block, widest block in bytes, cycles to pack an element, and to load a vector)."""
    kc = _balanced(b.depth.extent, _DEEPEST_BLOCK, b.lanes)
    widest = min(_PANEL_BYTES // kc, _STRIP_BYTES // 6)
    packing = 0.15 if b.is_vector(b.outer) else 0.4 if b.is_vector(b.depth) else 0.9
    large = b.outer.extent * b.depth.extent * b.access.buffer.dtype.itemsize > 8 * _PANEL_BYTES
    yield True, kc, widest, packing + 0.3 * (large and _scattered(b)), 0.15
    if b.stride(b.depth) is not None and (b.outer.extent == 1 or _tile_stride(b, split, nr) == 1):
        if not _scattered(b):
            yield False, kc, widest, 0, 0.15
        elif large:  # a few long rows at a time, which the hardware prefetches
            yield False, _STREAMS, _PAGE, 0, 0.9
        else:
            yield False, kc, widest, 0, 0.7


def _by_tiles(a: Operand, b: Operand, split: Split, machine: Machine, per_sum: float) -> Iterator[Tiling]:
    lanes, depth, itemsize = a.lanes, a.depth.extent, a.access.buffer.dtype.itemsize
    rows, columns = max(_sizes(split, a.outer)), max(_sizes(split, b.outer))
    if b.outer == split.variable and any(bound % lanes for bound in split.bounds[:-1]):
        return
    pack_a = a.stride(a.outer) == 1 and _scattered(a) and columns > 2 * lanes
    irregular = {mr: _tile_stride(a, split, mr) is None for mr in range(1, min(rows, _TALLEST) + 1)}
    for vectors in range(1, min(6, -(-columns // lanes)) + 1):
        nr, heights = (
            vectors * lanes,
            range(1, min(rows, _TALLEST, (machine.registers - 1) // vectors - 1) + 1),
        )
        for (pack_b, kc, widest, packing, loading), mr in itertools.product(
            _ways_to_read(b, split, nr), heights
        ):
            nc, passes = _balanced(columns, widest // itemsize, nr), -(-depth // kc)
            most = (_BLOCK_BYTES if passes > 1 else _STRIP_BYTES) // (nc * itemsize)
            mc = _balanced(rows, max(most, _FEWEST_PACKED_ROWS * pack_a), mr)
            cycles = packing * depth * _rounded_up(columns, lanes) * (-(-rows // mc) if passes > 1 else 1)
            cycles += per_sum * rows * columns
            cycles += -(-columns // nc) * (pack_a * 2 * depth * -(-rows // mr) + irregular[mr] * 15 * rows)
            for height, down in _pieces(rows, mr):
                for width, across in _pieces(-(-columns // lanes), vectors):
                    step = max(height * width / 2, (height + width) / 2, _LATENCY) + 0.5
                    step += 0.05 * height + loading * width
                    cycles += down * across * (depth * step + passes * (1.5 * height * width + 25))
            yield Tiling(a, b, split, False, pack_a, pack_b, mr, nr, mc, nc, kc, cycles)


def _by_dots(a: Operand, b: Operand, split: Split, machine: Machine) -> Iterator[Tiling]:
    if any(x.stride(x.depth) != 1 or x.stride(x.outer) is None for x in (a, b)):
        return
    lanes, depth = a.lanes, a.depth.extent
    rows, columns = max(_sizes(split, a.outer)), max(_sizes(split, b.outer))
    for mr in range(1, min(rows, 6) + 1):
        for nr in range(1, min(columns, 8, (machine.registers - 1 - mr) // mr) + 1):
            cycles = 0.0
            for height, down in _pieces(rows, mr):
                for width, across in _pieces(columns, nr):
                    step = max(height * width / 2, _LATENCY) + 0.5 + 0.4 * (height + width)
                    cycles += down * across * (math.ceil(depth / lanes) * step + 5 * height * width + 25)
            mc = _balanced(rows, min(64, _PANEL_BYTES // (4 * depth)), mr)
            yield Tiling(
                a,
                b,
                split,
                True,
                False,
                False,
                mr,
                nr,
                mc,
                _balanced(columns, 128, math.lcm(nr, lanes)),
                depth,
                cycles,
            )
