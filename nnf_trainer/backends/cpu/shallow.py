"""A matmul of little depth as a map, in which each sum goes from its register straight to the epilogue.

With a small batch a weight's update is then one pass over the weight.
"""

import dataclasses

from ...schedule.editing import appended
from ...schedule.index import Index
from ...schedule.lowering import register_type
from ...schedule.program import Access, Instruction, Kernel

_DEEPEST = 12  # a sum is one chain of multiply-adds, whose latency the processor must hide
_REREAD_BYTES = 24 << 10  # each row reads all of the right operand, which must stay in the first-level cache


def as_map(kernel: Kernel, vector_bytes: int) -> Kernel | None:
    assert kernel.operands
    right, column, (depth,) = kernel.operands[1], kernel.outer[2], kernel.inner
    dtype = register_type(right.buffer.dtype)
    row_bytes = column.extent * dtype.itemsize
    shallow = depth.extent <= _DEEPEST and row_bytes * depth.extent <= _REREAD_BYTES
    rows_fill_vectors = row_bytes >= vector_bytes and right.index.stride(column) == 1
    if not (shallow and rows_fill_vectors) or (kernel.limit and kernel.limit.variable == depth):
        return None
    product: list[Instruction] = []  # for each depth two loads, and then the sum so far
    for k in range(depth.extent):
        sum_so_far, factors = len(product) - 1, (len(product), len(product) + 1)
        for operand in kernel.operands:
            element = Access(operand.buffer, operand.index.substitute({depth: Index() + k}))
            product.append(Instruction("load", dtype, attr=element))
        if k == 0:
            product.append(Instruction("mul", dtype, factors))
        else:
            product.append(Instruction("fma", dtype, (*factors, sum_so_far)))
    body, stores = appended(product, kernel, lambda x: len(product) - 1 if x.op == "product" else None)
    return dataclasses.replace(kernel, inner=(), body=body, stores=stores, operands=None)
