"""One way to run a matmul, as plain data. The names of the sizes are those of matmul.h."""

import functools
from dataclasses import dataclass

from ...schedule.index import Index, Var
from .expressions import lane_stride
from .machine import Split


@dataclass(frozen=True)
class Operand:
    side: int  # its position in the kernel's operands
    index: Index
    itemsize: int
    outer: Var
    depth: Var
    lanes: int

    @functools.cached_property
    def outer_stride(self) -> int | None:
        return self.index.stride(self.outer)

    @functools.cached_property
    def depth_stride(self) -> int | None:
        return self.index.stride(self.depth)

    @functools.cached_property
    def outer_is_vector(self) -> bool:
        return self.outer.extent == 1 or self._stride_within(self.outer, self.lanes) == 1

    @functools.cached_property
    def depth_is_vector(self) -> bool:
        return self.depth.extent == 1 or self._stride_within(self.depth, self.lanes) == 1

    def _stride_within(self, variable: Var, size: int) -> int | None:
        return lane_stride(self.index.part(variable), variable, size)

    def tile_stride(self, split: Split, size: int) -> int | None:
        """The distance between rows, if it is the same within every tile of `size` rows."""
        aligned = self.outer_stride is None and split.cuts_at_multiples(self.outer, size)
        return self._stride_within(self.outer, size) if aligned else self.outer_stride

    @property
    def nbytes(self) -> int:
        return self.outer.extent * self.depth.extent * self.itemsize

    @property
    def step(self) -> int:
        """The bytes from one depth to the next, or 0 if that varies."""
        return abs(self.depth_stride or 0) * self.itemsize


@dataclass(frozen=True)
class Part:
    """The largest of the parts that `split` makes. `a` gives a tile's rows and `b` its columns."""

    a: Operand
    b: Operand
    split: Split
    batch: int
    rows: int
    columns: int

    @staticmethod
    def of(batch: Var, a: Operand, b: Operand, split: Split) -> "Part":
        return Part(a, b, split, *(max(split.sizes_of(v)) for v in (batch, a.outer, b.outer)))

    @property
    def depth(self) -> int:
        return self.a.depth.extent


@dataclass(frozen=True)
class Blocking:
    part: Part
    mr: int
    nr: int
    mc: int
    nc: int
    kc: int
    dots: bool = False
    pack_a: bool = False
    pack_b: bool = False

    @property
    def shares_b(self) -> bool:
        """Whether one block of `b` serves all the parts that a thread takes."""
        part = self.part
        whole = self.kc >= part.depth and self.nc >= part.columns
        return whole and part.batch == 1 and part.split.variable == part.a.outer

    @property
    def scratch_bytes(self) -> int:
        strips = self.pack_a * self.mc * self.kc
        return ((self.pack_b * self.kc + self.mc) * self.nc + strips) * self.part.a.itemsize
