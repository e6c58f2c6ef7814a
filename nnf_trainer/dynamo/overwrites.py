"""Notices when a tensor that eager PyTorch would have saved is overwritten before the backward pass.

A backward program often reads no such tensor, but a value that was computed from it: a mask in place of the
labels, or its own copy of a result. Eager PyTorch raises after a write that autograd counts, and after any
other, as through `.data`, it uses the new values. So the tensor is saved here too, beside a copy.
"""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..support.private.engine import backward_pass_id
from .history import EagerSave
from .nodes import saved_in_a_node


class Overwrite(NamedTuple):
    old: Tensor
    new: Tensor


class Snapshots:
    """Of one call, when it has made all its writes."""

    def __init__(self, saves: Sequence[EagerSave], args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        self._saves: dict[frozenset[int], list[EagerSave]] = collections.defaultdict(list)
        for save in saves:
            self._saves[save.readers].append(save)
        self._nodes = {}
        for readers, group in self._saves.items():
            tensors = [save.among(args, outputs) for save in group]
            held = [x if save.as_itself else x.detach() for save, x in zip(group, tensors)]
            self._nodes[readers] = saved_in_a_node([*held, *(x.detach().clone() for x in tensors)])
        self._found: dict[frozenset[int], dict[EagerSave, Overwrite]] = {}
        self._pass: int | None = None

    def overwritten(self, used: Collection[int]) -> Mapping[EagerSave, Overwrite]:
        """What the gradients of these outputs would read. Autograd raises here if it has counted a write."""
        if self._pass != backward_pass_id():  # a checkpoint gives each tensor only once in a pass
            self._pass, self._found = backward_pass_id(), {}
        groups = [readers for readers in self._saves if not readers.isdisjoint(used)]
        for readers in groups:
            if readers not in self._found:
                saves, tensors = self._saves[readers], self._nodes[readers].grad_fn.saved_tensors
                pairs = zip(saves, map(Overwrite, tensors[len(saves) :], tensors))
                self._found[readers] = {save: pair for save, pair in pairs if not _are_equal(*pair)}
        return {save: pair for readers in groups for save, pair in self._found[readers].items()}


def _are_equal(a: Tensor, b: Tensor) -> bool:
    is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_alike and (torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True))


def as_in_forward_pass(args: Sequence[Any], overwritten: Mapping[EagerSave, Overwrite]) -> list[Any]:
    """The arguments, with a copy that has its old values for each that was overwritten."""
    args = list(args)
    for save, (old, _) in overwritten.items():
        if save.role == "argument":
            args[save.position] = args[save.position].clone()  # which keeps its history
            args[save.position].data.copy_(old)
    return args


def overwrite_again(
    overwritten: Mapping[EagerSave, Overwrite], args: Sequence[Any], outputs: Sequence[Tensor]
) -> None:
    """Repeats the writes, between the two passes of a run in eager PyTorch."""
    for save, (_, new) in overwritten.items():
        save.among(args, outputs).data.copy_(new)
