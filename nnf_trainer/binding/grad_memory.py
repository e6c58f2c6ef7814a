"""The memory behind `.grad`, for the programs of step functions.

Eager PyTorch makes a new gradient at each step. A program wants one address, so each weight has one tensor
that all programs write to, and that is put into `.grad`. It is given up whenever the user still holds it.
"""

import functools
import sys
import weakref
from collections.abc import Mapping, Sequence
from operator import attrgetter, call
from typing import Any, cast

import torch
from torch import Tensor

from ..frontend.autograd.grads import (
    ONLY_ADDS,
    After,
    Before,
    GradUse,
    gradient_name,
    is_laid_out_like,
    next_name,
    replaced_name,
)
from ..frontend.exporter import Exported
from ..frontend.results import cropped
from ..frontend.tracing.captures import in_memory_order
from ..graph.outline import Outline
from ..support.private.autograd import mark_written
from ..support.private.objects import storage_counter, storage_users, tensor_users, zero_all

_GRAD, _BOUND, _STORAGE_USERS = map(attrgetter, ("grad", "bound", "storage_users"))
_SNAPSHOTS_KEPT = 2  # besides the last


class GradMemory:
    def __init__(self, leaf: Tensor) -> None:
        self.leaf = leaf
        self._take(leaf.grad if _fits(leaf.grad, leaf) else None)

    def _take(self, grad: Tensor | None) -> None:
        self.grad = torch.empty_like(self.leaf) if grad is None else grad
        self._address, self._is_private = self.grad.data_ptr(), _is_private(self.grad)
        self.storage_users = storage_counter(self.grad)
        # What programs point at. It has a storage of its own, so they do not count among the users of `grad`.
        self.bound = torch.from_dlpack(in_memory_order(self.grad.detach()))

    def is_in_place(self) -> bool:
        """Whether it is the leaf's `.grad`."""
        return self.leaf.grad is self.grad and self.grad.data_ptr() == self._address

    def is_free(self) -> bool:
        """Whether a new gradient can be written to it, unseen by anything but the leaf."""
        is_unshared = _users(self.grad) == _fewest_users(True, self.leaf.grad is self.grad)
        return is_unshared and self._is_private and self.grad.data_ptr() == self._address

    def claim(self) -> bool:
        """Says whether it is the leaf's `.grad`. It takes the place of one that nothing else holds.

        Eager PyTorch makes such a one at each step, and a copy costs less than pointing programs at it.
        """
        if self.is_in_place():
            return True
        is_unseen = _fits(self.leaf.grad, self.leaf) and _users(self.leaf.grad) == _fewest_users(False, True)
        if not (is_unseen and self.is_free() and _is_private(self.leaf.grad)):
            return False
        self.leaf.grad = self.grad.copy_(cast(Tensor, self.leaf.grad))
        return True

    def can_be_added_to(self) -> bool:
        """Whether it is the leaf's `.grad`, or else can take a gradient that `accumulate` is then given."""
        if self.leaf.grad is None:
            return self.is_free()
        return self.claim() or (not _fits(self.leaf.grad, self.leaf) and self.is_free())

    def prepare(self, use: GradUse) -> None:
        """Moves, if it must, for a program that makes this use of it."""
        if not _fits(self.grad, self.leaf):
            self._take(None)
        is_read = (use.before is Before.TENSOR or use == ONLY_ADDS) and _fits(self.leaf.grad, self.leaf)
        if is_read and not self.claim():
            self._take(self.leaf.grad)
        if (use.after is After.NEW or not is_read) and not self.is_free():
            self._take(self.grad.clone() if is_read else None)


_memories: weakref.WeakValueDictionary[int, GradMemory] = weakref.WeakValueDictionary()  # by the leaf's `id`


def _memory_of(leaf: Tensor) -> GradMemory:
    return _memories.get(id(leaf)) or _memories.setdefault(id(leaf), GradMemory(leaf))


def _fits(grad: Tensor | None, leaf: Tensor) -> bool:
    is_alike = grad is not None and (grad.shape, grad.device) == (leaf.shape, leaf.device)
    return is_alike and grad is not None and is_laid_out_like(grad, leaf)


def _is_private(grad: Any) -> bool:
    """Whether neither NumPy nor another process can be sharing its memory."""
    storage = grad.untyped_storage()
    return storage.resizable() and not (grad.is_cpu and storage.is_shared())


def _users(grad: Any) -> tuple[int, int, int]:
    return sys.getrefcount(grad), tensor_users(grad), storage_users(grad)


@functools.cache
def _fewest_users(is_ours: bool, is_in_leaf: bool) -> tuple[int, int, int]:
    """They differ between versions of torch and Python, so they are measured."""
    with torch.inference_mode(False):
        memory = GradMemory(torch.zeros(1, device="cpu"))
        if is_in_leaf:
            memory.leaf.grad = memory.grad if is_ours else torch.zeros(1, device="cpu")
    return _users(memory.grad) if is_ours else _users(memory.leaf.grad)


class BoundGrads:
    """Does for one program what its function does to `.grad` and `requires_grad`."""

    def __init__(self, exported: Exported, outline: Outline) -> None:
        self._uses = {name: use for name, use in exported.grads.items() if name not in exported.fed}
        # The program of a Trainer may have added these to the trace.
        self._uses |= {
            x: ONLY_ADDS for x in exported.trained if gradient_name(x) in outline.updates
        } | self._uses
        self._of_batch = {name: use for name, use in exported.grads.items() if name in exported.fed}
        self._flags, self._fed, self._outline = exported.requires_grad, exported.fed, outline
        self._outputs = {name: position for position, name in enumerate(outline.outputs)}
        self.concerns_batch = bool(self._of_batch or self._flags.keys() & exported.fed.keys())
        self.added_to = [name for name, use in self._uses.items() if use == ONLY_ADDS]
        self.is_needed = bool(self._uses or self._of_batch or self._flags)

    def bind(self, captured: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors behind the program's inputs for gradients."""
        self._captured, uses, outline = captured, self._uses, self._outline
        memories = {
            name: _memory_of(captured[name]) for name in uses if gradient_name(name) in outline.inputs
        }
        for name, memory in memories.items():
            memory.prepare(uses[name])
        self._memories, self._passed = list(memories.values()), list[list[int]]()
        self._leaves, self._bound = [x.leaf for x in self._memories], [x.bound for x in self._memories]
        self._absent = [captured[name] for name, use in uses.items() if use.before is Before.NONE]
        self._cleared = [captured[name] for name, use in uses.items() if use.after is After.NONE]
        self._read = [x for name, x in memories.items() if uses[name].before is Before.TENSOR]
        self._made = [x for name, x in memories.items() if uses[name].after is After.NEW]
        self._summed = [memories[name] for name in self.added_to]
        self._written = [x for name, x in memories.items() if gradient_name(name) in outline.updates]
        replaced = {x: self._outputs.get(replaced_name(name)) for name, x in memories.items()}
        self._replaced = [(x, output) for x, output in replaced.items() if output is not None]
        return {gradient_name(name): memory.bound for name, memory in memories.items()}

    def is_current(self) -> bool:
        """The quick check. It is enough that the counts of users are as they were when a full one passed."""
        if any([leaf.grad is not None for leaf in self._absent]):  # noqa: C419  a list is quicker
            return False
        if self._snapshot() in self._passed:
            return True
        is_current = (
            all(memory.bound is bound for memory, bound in zip(self._memories, self._bound))
            and all(map(GradMemory.claim, self._read))
            and all(map(GradMemory.can_be_added_to, self._summed))
            and all(map(GradMemory.is_free, self._made))
        )
        if is_current and all(x.leaf.grad is None or x.leaf.grad is x.grad for x in self._memories):
            self._passed = [self._snapshot(), *self._passed[:_SNAPSHOTS_KEPT]]
        return is_current

    def _snapshot(self) -> list[int]:
        grads = [*map(_GRAD, self._memories)]
        return [
            *map(id, map(_BOUND, self._memories)),
            *map(id, map(_GRAD, self._leaves)),
            *map(Tensor.data_ptr, grads),
            *map(sys.getrefcount, grads),
            *map(tensor_users, grads),
            *map(call, map(_STORAGE_USERS, self._memories)),
        ]

    def mismatch(self, captured: Mapping[str, Tensor]) -> str | None:
        """Why binding again would not help."""
        for name, use in self._uses.items():
            grad = captured[name].grad if use.before is not Before.ANYTHING else None
            if use.before is Before.NONE and grad is not None:
                return f"{name}.grad is no longer None"
            if use.before is Before.TENSOR and not _fits(grad, captured[name]):
                return f"{name}.grad is now {'None' if grad is None else 'another kind of tensor'}"
        return None

    def why_not_for(self, leaves: Sequence[Any]) -> str | None:
        for name, use in self._of_batch.items():
            if use.before is Before.NONE and leaves[self._fed[name]].grad is not None:
                return "it uses the .grad of an argument that has one already. Pass a detached tensor"
        return None

    def prepare_run(self) -> None:
        self._started = [memory for memory in self._summed if memory.leaf.grad is not memory.grad]
        if self._started:
            zero_all([memory.bound for memory in self._started])

    def deliver(self, leaves: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        for memory, output in self._replaced:
            if (old := memory.leaf.grad) is not None and old is not memory.grad:  # the user holds it
                in_memory_order(old).copy_(outputs[output])
        for leaf in self._cleared:
            leaf.grad = None
        for memory in self._made:
            memory.leaf.grad = memory.grad
        for memory in self._started:
            accumulate(memory.leaf, memory.grad)
        mark_written([memory.grad for memory in self._written])
        for name, flag in self._flags.items():
            (leaves[self._fed[name]] if name in self._fed else self._captured[name]).requires_grad_(flag)
        for name, gradient in self.of_batch(leaves, outputs).items() if self._of_batch else ():
            accumulate(leaves[self._fed[name]], gradient)

    def of_batch(self, leaves: Sequence[Any], outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """What a run has for the `.grad` of the call's own tensors."""
        names = [name for name, use in self._of_batch.items() if use.after is After.ADDED]
        found = {name: outputs[self._outputs[next_name(gradient_name(name))]] for name in names}
        tensors = {name: leaves[self._fed[name]] for name in names}
        return {name: cropped(found[name], *x.shape).to(x.device) for name, x in tensors.items()}

    def left(self) -> list[str]:
        """The captured tensors in whose `.grad` a run leaves other numbers."""
        changed = [name for name in self._uses if gradient_name(name) in self._outline.updates]
        return [name for name in changed if self._uses[name].after is not After.NONE]


def accumulate(leaf: Tensor, gradient: Tensor) -> None:
    """Adds to `.grad`. It may keep `gradient`, and write to it."""
    if leaf.grad is None:
        leaf.grad = gradient
    elif leaf.grad.is_sparse and not gradient.is_sparse:
        leaf.grad = gradient.add_(leaf.grad)
    else:
        leaf.grad.add_(gradient)
