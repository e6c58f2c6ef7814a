"""Matmuls over groups of rows whose sizes are known only at run time, as in a mixture of experts.

Each group is cut into blocks of one height, and the blocks are a batch of ordinary products. The first block
of each group reads that group's matrix in place. Only the further blocks, of large groups, gather theirs.
There is room for any division of the rows. A `where` marks the empty places, which the CPU's kernels skip.
"""

from dataclasses import dataclass
from typing import Any

import torch

from ...onnx_io.values import (
    Value,
    apply,
    cast,
    concat,
    emit,
    expand,
    full,
    iota,
    permute,
    reduce,
    reshape,
    scalar,
    sliced,
    stopped,
    take,
    unsqueeze,
    where,
    widened,
)
from .table import Site, rule

_MULTIPLY_ADDS_PER_COPY = 256  # in an empty place, that cost as much as to copy one element


@dataclass(frozen=True)
class _Blocks:
    groups: Value  # [blocks]: the group of each
    rows: Value  # [blocks, height]: the row at each place, or any row if it is empty
    is_filled: Value  # [blocks, height, 1]

    def of(self, matrix: Value) -> Value:
        """The rows of `matrix` as [blocks, height, columns], with zeros in the empty places."""
        return where(self.is_filled, take(matrix, self.rows, 0), 0)


class _Division:
    """`size` rows, in groups that end at `ends`. Rows past the last end belong to none."""

    def __init__(self, site: Site, ends: Value, size: int, matrix: tuple[int, int]) -> None:
        self.size, self.count = size, ends.size
        self.height = _best_height(size, self.count, *matrix)
        self.ends = apply("Min", cast(ends, torch.int32), size)
        self.starts = concat([full((1,), 0, torch.int32), sliced(self.ends, 0, range(self.count - 1))], 0)
        site.check(self.starts <= self.ends, RuntimeError, "the offsets of grouped_mm must not decrease")
        further = apply("Max", self.ends - self.starts - 1, 0) / self.height  # blocks, in each group
        self._further_ends = emit("CumSum", [further, scalar(0, torch.int64)], further.shape)
        self._further_starts = self._further_ends - further

    def first_blocks(self) -> _Blocks:
        return self._blocks(iota(self.count), self.starts, self.ends)

    def further_blocks(self) -> _Blocks | None:
        if not (room := (self.size - 1) // self.height):
            return None
        blocks = _counting(room)
        groups = _group_of(blocks, self._further_ends)
        place_in_group = blocks - take(self._further_starts, groups, 0) + 1
        starts = take(self.starts, groups, 0) + place_in_group * self.height
        return self._blocks(groups, starts, take(self.ends, groups, 0))

    def _blocks(self, groups: Value, starts: Value, ends: Value) -> _Blocks:
        rows = unsqueeze(starts, 1) + _counting(self.height)
        return _Blocks(groups, _index(rows, self.size), unsqueeze(rows < unsqueeze(ends, 1), 2))

    def collected(self, places: Value) -> Value:
        """The rows again, from the places of the first blocks and then the further ones."""
        rows = _counting(self.size)
        groups = _group_of(rows, self.ends)
        row_in_group = rows - take(self.starts, groups, 0)
        further_block = take(self._further_starts, groups, 0) + (self.count - 1)
        block = where(row_in_group < self.height, cast(groups, torch.int32), further_block)
        found = take(places, _index(block * self.height + row_in_group, places.shape[0]), 0)
        last_end = sliced(self.ends, 0, range(self.count - 1, self.count))
        return where(unsqueeze(rows < last_end, 1), found, 0)


def _best_height(size: int, count: int, depth: int, width: int) -> int:
    """High blocks leave many places empty, and low ones gather many matrices."""
    matrix = depth * width

    def copies(height: int) -> float:
        further = (size - 1) // height
        place = depth + width + matrix / _MULTIPLY_ADDS_PER_COPY
        return (count + further) * height * place + 2 * further * matrix

    return min((-(-size // parts) for parts in range(1, 2 * count + 1)), key=copies)


def _counting(size: int) -> Value:
    return cast(iota(size), torch.int32)


def _index(positions: Value, size: int) -> Value:
    return cast(apply("Min", apply("Max", positions, 0), size - 1), torch.int64)


def _group_of(positions: Value, ends: Value) -> Value:
    """The first group that ends after each position, or else the last."""
    passed = reduce("ReduceSum", cast(ends <= unsqueeze(positions, 1), torch.int32), 1)
    return _index(reshape(passed, positions.shape), ends.size)


def _transposed(x: Value) -> Value:
    return permute(x, [*range(x.rank - 2), -1, -2])


def _product(a: Value, b: Value) -> Value:
    return emit("MatMul", [a, b], (*a.shape[:-1], b.shape[-1]))


def _by_rows(site: Site, x: Value, matrices: Value, ends: Value) -> Value:
    """Each group of the rows of `x`, times its own matrix."""
    division = _Division(site, ends, x.shape[0], (x.shape[1], matrices.shape[2]))

    def places(blocks: _Blocks, matrices: Value) -> Value:
        products = where(blocks.is_filled, _product(blocks.of(x), matrices), 0)
        return reshape(products, (blocks.rows.size, matrices.shape[2]))

    pieces = [places(division.first_blocks(), matrices)]
    if further := division.further_blocks():
        pieces.append(places(further, _gathered(matrices, further.groups)))
    return division.collected(concat(pieces, 0))


def _gathered(matrices: Value, groups: Value) -> Value:
    """Copied as they lie in memory, so that a product and its gradient share the copy."""
    node = matrices.node
    if node.op == "Transpose" and node.attrs["perm"] == [0, 2, 1] and node.inputs[0] is not None:
        return _transposed(_gathered(node.inputs[0], groups))
    if node.op == "StopGradient" and node.inputs[0] is not None:
        return stopped(_gathered(node.inputs[0], groups))
    return take(matrices, groups, 0)


def _by_depths(site: Site, a: Value, b: Value, ends: Value) -> Value:
    """For each group of the rows of `a` and `b`, the sum of their outer products."""
    division = _Division(site, ends, a.shape[0], (a.shape[1], b.shape[1]))

    def sums(blocks: _Blocks) -> Value:
        return widened(_product(_transposed(blocks.of(a)), blocks.of(b)))

    total = sums(division.first_blocks())
    if further := division.further_blocks():
        rest = sums(further)
        index = expand(reshape(further.groups, (further.groups.size, 1, 1)), rest.shape)
        total = emit("ScatterElements", [total, index, rest], total.shape, axis=0, reduction="add")
    return total


@rule("_grouped_mm", differentiable=False)
def grouped_mm(
    site: Site,
    a: Value,
    b: Value,
    offs: Value | None = None,
    bias: Value | None = None,
    out_dtype: Any = None,
) -> Value:
    """Torch's derivative is grouped products again, which gather where ours would have to scatter."""
    if bias is not None or not (a.size and b.size) or a.dtype != b.dtype:
        return NotImplemented
    if offs is None:
        return _product(a, b)
    if b.rank == 3:
        return _by_rows(site, a, b, offs)
    if a.rank == 3:
        return _transposed(_by_rows(site, _transposed(b), _transposed(a), offs))
    return _by_depths(site, _transposed(a), b, offs)
