"""Notices when a tensor that eager PyTorch would have saved is overwritten before the backward pass.

A backward program often reads no such tensor, but a value that was computed from it: a mask in place of the
labels, or its own copy of a result. Eager PyTorch raises after a write that autograd counts, and after any
other, as through `.data`, it uses the new values. So the tensor is saved here too, beside a copy.

On a GPU, to compare the two is to wait. So only a piece's first calls do, which finds the jobs that overwrite
at every step. Later calls have the device compare digests, and the piece hears of a difference afterwards.
"""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..support.copying import cloned
from ..support.private.dispatch import storage_id
from ..support.private.engine import backward_pass_id
from .history import EagerSave
from .nodes import saved_in_a_node

_LARGEST_IN_A_DIGEST = 1 << 18  # bytes
_INTEGERS = {x.itemsize: x for x in (torch.uint8, torch.int16, torch.int32, torch.int64)}


class Overwrite(NamedTuple):
    old: Tensor
    new: Tensor


class Alarm:
    """A flag that the device sets, and that the host sees some time later without waiting."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._flag = torch.zeros((), dtype=torch.bool, device=device)
            self._mailbox = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
        self._posted = self._mailbox.numpy()

    def set_unless_equal(self, a: Tensor, b: Tensor) -> None:
        if a.shape == b.shape:
            self._flag |= (a != b).any()
        else:
            self._flag.fill_(True)
        self._mailbox.copy_(self._flag, non_blocking=True)

    def has_gone_off(self) -> bool:
        return bool(self._posted)


def _digest(tensors: Sequence[Tensor], is_kept: bool) -> Tensor:
    """Bytes that change with the tensors: their own, or for a large one the sums of its rows' bits."""
    parts = []
    for x in map(Tensor.detach, tensors):
        if x.nbytes > _LARGEST_IN_A_DIGEST:
            bits = x.view(_INTEGERS[x.element_size()])
            x = bits.sum(-1, dtype=bits.dtype)
        parts.append(x.contiguous().view(-1).view(torch.uint8))
    is_apart = not is_kept or storage_id(parts[0]) != storage_id(tensors[0])
    return parts[0] if len(parts) == 1 and is_apart else torch.cat(parts)


class Snapshots:
    """Of one call, when it has made all its writes. With an `alarm`, that is told of an overwrite instead."""

    def __init__(
        self, saves: Sequence[EagerSave], args: Sequence[Any], outputs: Sequence[Tensor], alarm: Alarm | None
    ) -> None:
        self._alarm = alarm
        self._saves: dict[frozenset[int], list[EagerSave]] = collections.defaultdict(list)
        for save in saves:
            self._saves[save.readers].append(save)
        self._nodes = {}
        for readers, group in self._saves.items():
            tensors = [save.among(args, outputs) for save in group]
            held = [x if save.as_itself else x.detach() for save, x in zip(group, tensors)]
            copies = [_digest(tensors, is_kept=True)] if alarm else cloned([x.detach() for x in tensors])
            self._nodes[readers] = saved_in_a_node([*held, *copies])
        self._found: dict[frozenset[int], dict[EagerSave, Overwrite]] = {}
        self._pass: int | None = None

    def overwritten(self, used: Collection[int]) -> Mapping[EagerSave, Overwrite]:
        """What the gradients of these outputs would read. Autograd raises here if it has counted a write."""
        if self._pass != backward_pass_id():  # a checkpoint gives each tensor only once in a pass
            self._pass, self._found = backward_pass_id(), {}
        groups = [readers for readers in self._saves if not readers.isdisjoint(used)]
        for readers in groups:
            if readers not in self._found:
                self._found[readers] = self._compare(self._saves[readers], self._nodes[readers])
        return {save: pair for readers in groups for save, pair in self._found[readers].items()}

    def _compare(self, saves: Sequence[EagerSave], node: Any) -> dict[EagerSave, Overwrite]:
        tensors = node.grad_fn.saved_tensors
        if self._alarm:
            self._alarm.set_unless_equal(_digest(tensors[:-1], is_kept=False), tensors[-1])
            return {}
        pairs = zip(saves, map(Overwrite, tensors[len(saves) :], tensors))
        return {save: pair for save, pair in pairs if not _are_equal(*pair)}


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
