"""One way to run a matmul, as plain data. The names of the sizes are those of matmul.h."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from ...schedule.index import Index, Var
from .expressions import lane_stride
from .machine import Grid, Split

SPARE_DEPTHS = 2  # of a packed panel, which keep panels out of each other's cache sets
_OFFSET_BYTES = 8


@dataclass(frozen=True)
class Factor:
    """One of a matmul's two operands. The product sums over `depth`, and has `outer` as one of its axes."""

    side: int  # its position in the kernel's operands
    index: Index
    itemsize: int
    outer: Var
    depth: Var
    lanes: int  # how many of its elements fill a vector

    @functools.cached_property
    def outer_stride(self) -> int | None:
        """In elements, or None if it varies, as between the windows of a convolution."""
        return self.index.stride(self.outer)

    @functools.cached_property
    def depth_stride(self) -> int | None:
        return self.index.stride(self.depth)

    @functools.cached_property
    def outer_is_vector(self) -> bool:
        """Whether a vector along `outer` is one load."""
        return self.outer.extent == 1 or self._stride_within(self.outer, self.lanes) == 1

    @functools.cached_property
    def depth_is_vector(self) -> bool:
        return self.depth.extent == 1 or self._stride_within(self.depth, self.lanes) == 1

    def _stride_within(self, variable: Var, size: int) -> int | None:
        return lane_stride(self.index.part(variable), variable, size)

    def tile_stride(self, split: Split, size: int) -> int | None:
        """The distance between rows, if it is the same within every tile of `size` rows."""
        if self.outer_stride is not None:
            return self.outer_stride
        tiles_are_aligned = split.cuts_at_multiples(self.outer, size)
        return self._stride_within(self.outer, size) if tiles_are_aligned else None

    @functools.cached_property
    def nbytes(self) -> int:
        return self.outer.extent * self.depth.extent * self.itemsize

    @functools.cached_property
    def depth_bytes(self) -> int:
        """The distance from one depth to the next, or 0 if that varies."""
        return abs(self.depth_stride or 0) * self.itemsize


@dataclass(frozen=True)
class Part:
    """The largest of the parts that `split` makes. `a` gives a tile's rows and `b` its columns."""

    a: Factor
    b: Factor
    split: Split
    batch: int
    rows: int
    columns: int

    @staticmethod
    def of(batch: Var, a: Factor, b: Factor, split: Split) -> "Part":
        return Part(a, b, split, *(max(split.sizes_of(v)) for v in (batch, a.outer, b.outer)))

    @functools.cached_property
    def depth(self) -> int:
        return self.a.depth.extent


class Blocking(NamedTuple):
    """A part is cut into blocks that stay in cache, and a block into tiles that stay in registers."""

    part: Part
    mr: int  # a tile's rows
    nr: int  # a tile's columns
    mb: int  # a band's rows: `a` is packed, and the epilogue runs, a band at a time
    mc: int  # a block's rows
    nc: int  # a block's columns
    kc: int  # the depth of one pass over a block
    dots: bool = False  # whether vectors run along the depth, rather than along the columns
    pack_a: bool = False  # whether a block of the operand is first copied to scratch memory, in tile order
    pack_b: bool = False
    unrolled: int = 1  # depths in one turn of a tile's loop. Only a tile with several prefetches
    prefetch_a: bool = False

    @property
    def shares_b(self) -> bool:
        """Whether one block of `b` serves all the parts that a thread takes."""
        part = self.part
        is_one_block = self.kc >= part.depth and self.nc >= part.columns
        parts_differ_only_in_rows = part.batch == 1 and part.split.variable == part.a.outer
        return is_one_block and parts_differ_only_in_rows and not isinstance(part.split, Grid)

    @property
    def room(self) -> int:
        """The depths that a packed panel has room for."""
        return self.kc + SPARE_DEPTHS

    @property
    def scratch_bytes(self) -> int:
        a = self.part.a
        packed_b = self.room * self.nc if self.pack_b else 0
        sums = self.mc * self.nc
        if self.pack_a:
            return (packed_b + sums + self.room * self.mb) * a.itemsize
        offsets_of_depths = self.kc if a.depth_stride is None else 0
        return (packed_b + sums) * a.itemsize + offsets_of_depths * _OFFSET_BYTES
