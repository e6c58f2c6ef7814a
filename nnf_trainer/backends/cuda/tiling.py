"""Chooses each kernel's form and tile sizes."""

import dataclasses

import torch

from ...schedule.editing import appended
from ...schedule.index import Var
from ...schedule.lowering import register_type
from ...schedule.program import Instruction, Kernel
from .launches import ONCE, Tiled, flattened, points, power_of_two

_THREADS = 32 * Tiled.warps
_LARGEST_TILE = 2048
_MATMUL_TILES = ((128, 64), (64, 64), (32, 64), (32, 32), (16, 32), (16, 16))
_REGISTERS_FOR_TILES = 96  # of a thread's 255. The others hold operands, addresses and masks
_SMALLEST_DOT = 16  # `tl.dot` pads anything less, so a product that is much thinner is better summed
_MULTIPROCESSORS = 128  # roughly
_DEPTH_BYTES = 128  # of one row of a matmul's tile of an operand
_COALESCED = 16  # neighbouring threads that should read neighbouring elements


def tiled(kernel: Kernel, wanted_programs: int, time: Var = ONCE, start: int = 0) -> Tiled:
    """A matmul takes the largest tile that still makes `wanted_programs`."""
    if (limit := kernel.limit) and limit.variable in kernel.outer and limit.variable.extent % limit.size:
        kernel = dataclasses.replace(kernel, limit=None)  # its parts cut through rows
    if kernel.operands and not _is_summed(kernel):
        return Tiled(kernel, _matmul_blocks(kernel, wanted_programs), time, start)
    kernel = flattened(as_reduction(kernel))
    if kernel.kind == "scatter" and not torch.are_deterministic_algorithms_enabled():
        # Atomic additions may come in any order, so collisions need no loop.
        across = kernel.inner and _is_across(kernel)
        variables = (*kernel.inner, *kernel.outer) if across else (*kernel.outer, *kernel.inner)
        kernel = flattened(dataclasses.replace(kernel, outer=variables, inner=()))
    return Tiled(kernel, _blocks(kernel), time, start)


def _is_summed(kernel: Kernel) -> bool:
    """Whether a matmul is done as a reduction, rather than with `tl.dot`."""
    assert kernel.operands
    _, rows, columns = kernel.outer
    thin = min(rows.extent, columns.extent) <= _SMALLEST_DOT // 2 and kernel.inner[0].extent > _SMALLEST_DOT
    return thin or kernel.operands[0].buffer.dtype == torch.float64


def _matmul_blocks(kernel: Kernel, wanted_programs: int) -> dict[Var, int]:
    assert kernel.operands
    (batch, row, column), (depth,) = kernel.outer, kernel.inner

    def fitted(variable: Var, block: int) -> int:
        return max(_SMALLEST_DOT, min(block, power_of_two(variable.extent)))

    deepest = _DEPTH_BYTES // kernel.operands[0].buffer.dtype.itemsize
    # The epilogue has a tile of each of these in registers, beside the product's.
    streams = {x for x in kernel.loads if {row, column} <= x.index.variables}
    for rows, columns in _MATMUL_TILES:
        blocks = {batch: 1, row: fitted(row, rows), column: fitted(column, columns)}
        registers = (1 + len(streams)) * blocks[row] * blocks[column] // _THREADS
        if registers <= _REGISTERS_FOR_TILES and Tiled(kernel, blocks).programs >= wanted_programs:
            break
    return blocks | {depth: fitted(depth, deepest)}


def _blocks(kernel: Kernel) -> dict[Var, int]:
    (x,) = kernel.outer
    whole = power_of_two(x.extent)
    share = power_of_two(x.extent // (2 * _MULTIPROCESSORS))  # makes about two programs a multiprocessor
    if not kernel.inner:
        return {x: min(whole, max(share, _THREADS), _LARGEST_TILE // 2)}
    (r,) = kernel.inner
    if kernel.kind == "scatter":  # one thread makes all the additions that can collide, in order
        return {x: min(whole, _THREADS), r: 1}
    fewest_rows = min(whole, _COALESCED) if _is_across(kernel) else 1
    depth = min(power_of_two(r.extent), _LARGEST_TILE // fewest_rows)
    wanted_rows = max(fewest_rows, share, _THREADS // depth)
    return {x: min(wanted_rows, whole, _LARGEST_TILE // depth), r: depth}


def _is_across(kernel: Kernel) -> bool:
    """Whether memory is laid out along the outer variable, rather than the inner one."""
    (x,), (r,) = kernel.outer, kernel.inner
    accesses = [a for a in (*kernel.reads, *kernel.writes) if {x, r} <= a.index.variables]
    if not accesses:
        return False
    widest = max((access.index for access in accesses), key=lambda index: index.bounds[1] - index.bounds[0])

    def smallest_stride(variable: Var) -> int:
        return min(abs(weight) for _, weight in widest.part(variable).terms)

    return smallest_stride(x) < smallest_stride(r)


def as_reduction(kernel: Kernel) -> Kernel:
    """A matmul as a sum of products. Any other kernel stays as it is."""
    if not kernel.operands:
        return kernel
    dtype = register_type(kernel.operands[0].buffer.dtype)
    product = [
        *(Instruction("load", dtype, attr=operand) for operand in kernel.operands),
        Instruction("mul", dtype, (0, 1)),
        Instruction("sum", dtype, (2,)),
    ]
    body, stores = appended(product, kernel, lambda x: len(product) - 1 if x.op == "product" else None)
    return dataclasses.replace(kernel, body=body, stores=stores, operands=None)


def tile_size(kernel: Kernel) -> int:
    """The elements of a tile that holds all of a flattened kernel."""
    return power_of_two(points(kernel.outer)) * power_of_two(points(kernel.inner))
