"""The rule for `topk` along an axis that has padding, or for a `k` that changes.

Which of several equal elements torch picks depends on the length of the row and on `k`. So the program calls
torch's own kernel on the real elements, where a sort of the padded row could pick others.
"""

from typing import Any

import torch
from torch import Tensor

from ..extents import Extent, highest
from ..padded import Padded, resized
from .table import Operation, rule

_library = torch.library.Library("nnf_trainer", "FRAGMENT")
_library.define(
    "topk_positions(Tensor x, Tensor sizes, int capacity, int dim, bool largest, bool sorted) -> Tensor"
)


@torch.library.impl(_library, "topk_positions", "CompositeExplicitAutograd")
def _topk_positions(
    x: Tensor, sizes: Tensor, capacity: int, dim: int, largest: bool, is_sorted: bool
) -> Tensor:
    """`sizes` has the extent of the axis and `k`. After a wrong guess they may be out of bounds."""
    extent, k = sizes.clamp(0, x.shape[dim]).tolist()
    positions = x.narrow(dim, 0, extent).topk(min(k, extent), dim, largest, is_sorted).indices
    return resized(positions, dim, capacity).contiguous()


@torch.library.register_fake("nnf_trainer::topk_positions", lib=_library)
def _(x: Tensor, sizes: Tensor, capacity: int, dim: int, *options: bool) -> Tensor:
    return x.new_empty((*x.shape[:dim], capacity, *x.shape[dim + 1 :]), dtype=torch.int64)


@rule("topk")
def topk(
    operation: Operation, x: Padded, k: Extent, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> Any:
    (dim,) = x.dims(dim)
    if x.axes[dim].is_full and isinstance(k, int):
        return tuple(x.result(y, x.axes_with(dim, k)) for y in operation(x, k, dim, largest, is_sorted))
    if not 0 <= k <= x.shape[dim]:
        raise RuntimeError("selected index k out of range")
    x, zero = x.compacted(dim), x.tensor.new_zeros((), dtype=torch.int64)
    sizes = torch.stack([zero + x.scalar(x.shape[dim]), zero + x.scalar(k)])
    capacity = min(highest(k), x.axes[dim].capacity)
    found = torch.ops.nnf_trainer.topk_positions(x.tensor.detach(), sizes, capacity, dim, largest, is_sorted)
    positions = x.result(found, x.axes_with(dim, k))
    return operation.other(torch.ops.aten.gather.default, x, dim, positions), positions
