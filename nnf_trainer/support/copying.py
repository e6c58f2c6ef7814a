"""Copies many tensors at once. On a GPU that takes one launch for each dtype."""

import collections
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .private.objects import copy_each


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """To each target from its source."""
    by_dtype = collections.defaultdict(list)
    for pair in pairs:
        by_dtype[pair[0].dtype].append(pair)
    for (target, source), *others in by_dtype.values():
        if others:
            copy_each(*zip((target, source), *others))
        else:
            target.copy_(source)


def cloned(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Of tensors that do not require grad."""
    if len(tensors) == 1:
        return [tensors[0].clone()]
    copies = list(map(torch.empty_like, tensors))
    copy_all(zip(copies, tensors))
    return copies
