"""A matmul of little depth as a map, in which each sum goes from its register straight to the epilogue.

With a small batch a weight's update is then one pass over the weight.
"""

import dataclasses

from ...schedule.editing import appended
from ...schedule.index import Index
from ...schedule.program import Access, Instruction, Kernel

_DEEPEST = 12  # a sum is one chain of multiply-adds, whose latency the processor must hide
_REREAD_BYTES = 24 << 10  # each row reads all of the right operand, which must stay in the first-level cache


def as_map(kernel: Kernel, vector_bytes: int) -> Kernel | None:
    assert kernel.operands
    right, column, (depth,) = kernel.operands[1], kernel.outer[2], kernel.inner
    dtype = right.buffer.dtype
    row_bytes = column.extent * dtype.itemsize
    fits = depth.extent <= _DEEPEST and vector_bytes <= row_bytes <= _REREAD_BYTES // depth.extent
    if not fits or right.index.stride(column) != 1:
        return None
    product: list[Instruction] = []
    for k in range(depth.extent):
        at = len(product)
        for x in kernel.operands:
            element = Access(x.buffer, x.index.substitute({depth: Index() + k}))
            product.append(Instruction("load", dtype, attr=element))
        product.append(
            Instruction("fma", dtype, (at, at + 1, at - 1)) if k else Instruction("mul", dtype, (0, 1))
        )
    body, stores = appended(product, kernel, lambda x: len(product) - 1 if x.op == "product" else None)
    return dataclasses.replace(kernel, inner=(), body=body, stores=stores, operands=None)
