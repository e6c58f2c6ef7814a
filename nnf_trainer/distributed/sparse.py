"""Averages the gradients that no bucket holds, and keeps the sparse ones sparse."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def sparse_tables(module: nn.Module) -> set[int]:
    """The `id` of each weight whose gradient is meant to be sparse, by the same rule as torch's wrapper."""
    return {
        id(x.weight) for x in module.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag) and x.sparse
    }


def dense_mean(weight: Tensor, gradient: Tensor | None, group: Any) -> Tensor:
    total = torch.zeros_like(weight)
    if gradient is not None:
        total.add_(gradient / group.size())
    dist.all_reduce(total, group=group)
    return total


def sparse_mean(weight: Tensor, gradient: Tensor | None, group: Any) -> Tensor:
    """Gathers every rank's entries, since NCCL sums no sparse tensor. Each rank adds them in one order.

    `gradient` is coalesced. A rank that has none learns from the others how many axes are sparse.
    """
    own = [0, 0] if gradient is None else list(gradient.indices().shape)
    sparse_axes, counts = zip(*_gathered(torch.tensor(own, device=weight.device), group).tolist())
    axes, most = max(sparse_axes), max(counts)
    indices = weight.new_zeros((most, axes), dtype=torch.int64)
    values = weight.new_zeros((most, *weight.shape[axes:]))
    if gradient is not None:
        indices[: own[1]], values[: own[1]] = gradient.indices().t(), gradient.values() / group.size()
    # Both go in one message, since a round trip takes longer than a few rows.
    message = torch.cat([x.flatten().view(torch.uint8) for x in (indices, values)])
    parts = _gathered(message, group).split([indices.nbytes, values.nbytes], 1)
    indices, values = (_joined(part, like, counts) for part, like in zip(parts, (indices, values)))
    return torch.sparse_coo_tensor(indices.t(), values, weight.shape, check_invariants=False).coalesce()


def _joined(data: Tensor, like: Tensor, counts: Sequence[int]) -> Tensor:
    """The first rows of each rank's tensor, from their bytes."""
    tensors = data.flatten().clone().view(like.dtype).view(len(counts), *like.shape)
    return torch.cat([tensor[:count] for tensor, count in zip(tensors, counts)])


def _gathered(tensor: Tensor, group: Any) -> Tensor:
    everyones = tensor.new_empty((group.size(), *tensor.shape))
    dist.all_gather(list(everyones), tensor, group)
    return everyones
