"""One way to run a matmul, as plain data. The names of the sizes are those of matmul.h."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from ...schedule.index import Index, Var
from ...schedule.lowering import register_type
from .expressions import lane_stride
from .machine import Grid, Split, pieces, round_up

SPARE_DEPTHS = 2  # of a packed panel, which keep panels out of each other's cache sets
_OFFSET_BYTES = 8
PackingMethod = Literal["vectors", "transposing", "gathering"]


def per_term(dtype: torch.dtype) -> int:
    """How many elements a lane multiplies at a time."""
    return register_type(dtype).itemsize // dtype.itemsize


@dataclass(frozen=True)
class Factor:
    """One of a matmul's two operands. The product sums over `depth`, and has `outer` as one of its axes.

    A lane multiplies one term at a time. That is an element, or for bfloat16 those of two adjacent depths.
    """

    side: int  # its position in the kernel's operands
    index: Index
    itemsize: int  # of a term, and of a sum
    outer: Var
    depth: Var
    lanes: int  # how many terms fill a vector
    per_term: int = 1  # elements
    limited: Var | None = None  # the product's variable that stops where a count says

    @functools.cached_property
    def terms(self) -> int:
        """In each sum."""
        return pieces(self.depth.extent, self.per_term)

    @functools.cached_property
    def outer_stride(self) -> int | None:
        """In elements, or None if it varies, as between the windows of a convolution."""
        return self.index.stride(self.outer)

    @functools.cached_property
    def depth_stride(self) -> int | None:
        return self.index.stride(self.depth)

    @functools.cached_property
    def term_stride(self) -> int | None:
        term = Var("term", self.terms)
        return (
            self.index.part(self.depth).substitute({self.depth: Index.of(term) * self.per_term}).stride(term)
        )

    @functools.cached_property
    def has_whole_terms(self) -> bool:
        """Whether each term is one load, which a tile needs to read the operand in place."""
        is_even = self.depth.extent % self.per_term == 0 and self.limited != self.depth
        return self.per_term == 1 or (is_even and self._stride_within(self.depth, self.per_term) == 1)

    @functools.cached_property
    def outer_is_vector(self) -> bool:
        """Whether a vector along `outer` is one load."""
        return self.outer.extent == 1 or self._stride_within(self.outer, self.lanes) == 1

    @functools.cached_property
    def depth_is_vector(self) -> bool:
        return self.depth.extent == 1 or self._stride_within(self.depth, self.lanes * self.per_term) == 1

    def _stride_within(self, variable: Var, size: int) -> int | None:
        return lane_stride(self.index.part(variable), variable, size)

    def strip_for(self, mr: int) -> int:
        """The rows in a panel of `a`. Terms of two elements are put together a vector at a time."""
        return mr if self.per_term == 1 else math.lcm(mr, self.lanes)

    def tile_stride(self, split: Split, size: int) -> int | None:
        """The distance between rows, if it is the same within every tile of `size` rows."""
        if self.outer_stride is not None:
            return self.outer_stride
        tiles_are_aligned = split.cuts_at_multiples(self.outer, size)
        return self._stride_within(self.outer, size) if tiles_are_aligned else None

    @functools.cached_property
    def nbytes(self) -> int:
        return self.outer.extent * self.terms * self.itemsize

    @functools.cached_property
    def depth_bytes(self) -> int:
        """The distance from one term to the next, or 0 if that varies."""
        return abs(self.term_stride or 0) * self.itemsize // self.per_term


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
        """In terms, as are all depths of a blocking."""
        return self.a.terms

    def packing(self, x: Factor) -> PackingMethod:
        """The quickest way to copy an operand to panels."""
        if x.outer_stride == 1 or (x.outer_is_vector and self.split.cuts_at_multiples(x.outer, x.lanes)):
            return "vectors"
        return "transposing" if x.depth_is_vector else "gathering"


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
    def strip(self) -> int:
        return self.part.a.strip_for(self.mr)

    @property
    def steps(self) -> tuple[int | None, int | None]:
        """The elements from one term to the next, of `a` and `b` as tiles read them. None if that varies."""
        a, b = self.part.a, self.part.b
        a_step = self.strip * a.per_term if self.pack_a else a.term_stride
        return a_step, self.nr * b.per_term if self.pack_b else b.term_stride

    @property
    def scratch_bytes(self) -> int:
        a = self.part.a
        packed_b = self.room * self.nc if self.pack_b else 0
        sums = self.mc * self.nc
        if self.pack_a:
            return (packed_b + sums + self.room * round_up(self.mb, self.strip)) * a.itemsize
        offsets_of_depths = self.kc if None in self.steps else 0
        return (packed_b + sums) * a.itemsize + offsets_of_depths * _OFFSET_BYTES
