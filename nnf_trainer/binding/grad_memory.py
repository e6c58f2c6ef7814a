"""The memory behind `.grad`, for the programs of step functions.

Eager PyTorch makes a new gradient at each step. A program wants one address, so each weight has one tensor
that all programs write to, and that is put into `.grad`. It is given up whenever the user still holds it.
"""

import functools
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..frontend.autograd.grads import After, Before, grad_name, is_laid_out_like, next_name, replaced_name
from ..frontend.exporter import Exported
from ..frontend.results import cropped
from ..frontend.tracing.captures import in_memory_order
from ..graph.outline import Outline
from ..support.private.autograd import mark_written
from ..support.private.objects import storage_users, tensor_users


class GradMemory:
    def __init__(self, leaf: Tensor) -> None:
        self.leaf = leaf
        self._take(leaf.grad if _fits(leaf.grad, leaf) else None)

    def _take(self, grad: Tensor | None) -> None:
        self.grad = torch.empty_like(self.leaf) if grad is None else grad
        self._address, storage = self.grad.data_ptr(), self.grad.untyped_storage()
        self._is_private = storage.resizable() and not (self.grad.is_cpu and storage.is_shared())
        # What programs point at. It has a storage of its own, so they do not count among the users of `grad`.
        self.bound = torch.from_dlpack(in_memory_order(self.grad.detach()))

    def is_in_place(self) -> bool:
        """Whether it is the leaf's `.grad`."""
        return self.leaf.grad is self.grad and self.grad.data_ptr() == self._address

    def is_free(self) -> bool:
        """Whether a new gradient can be written to it, unseen by anything but the leaf."""
        is_unshared = self._users() == _fewest_users(self.leaf.grad is self.grad)
        return is_unshared and self._is_private and self.grad.data_ptr() == self._address

    def _users(self) -> tuple[int, int, int]:
        return sys.getrefcount(self.grad), tensor_users(self.grad), storage_users(self.grad)

    def prepare(self, is_read: bool, is_replaced: bool) -> None:
        """Moves, if it must, for a program that reads the leaf's present gradient or makes a new one."""
        if is_read and not self.is_in_place():
            self._take(self.leaf.grad)
        if is_replaced and not (self.is_free() and _fits(self.grad, self.leaf)):
            self._take(self.grad.clone() if is_read else None)


_memories: weakref.WeakValueDictionary[int, GradMemory] = weakref.WeakValueDictionary()  # by the leaf's `id`


def _memory_of(leaf: Tensor) -> GradMemory:
    return _memories.get(id(leaf)) or _memories.setdefault(id(leaf), GradMemory(leaf))


def _fits(grad: Tensor | None, leaf: Tensor) -> bool:
    is_alike = grad is not None and (grad.shape, grad.device) == (leaf.shape, leaf.device)
    return is_alike and grad is not None and is_laid_out_like(grad, leaf)


@functools.cache
def _fewest_users(is_in_place: bool) -> tuple[int, int, int]:
    """They differ between versions of torch and Python, so they are measured."""
    with torch.inference_mode(False):
        memory = GradMemory(torch.zeros(1, device="cpu"))
    memory.leaf.grad = memory.grad if is_in_place else None
    return memory._users()


class BoundGrads:
    """Does for one program what its function does to `.grad` and `requires_grad`."""

    def __init__(self, exported: Exported, outline: Outline) -> None:
        self._uses = {name: use for name, use in exported.grads.items() if name not in exported.fed}
        self._of_batch = {name: use for name, use in exported.grads.items() if name in exported.fed}
        self._flags, self._fed, self._outline = exported.requires_grad, exported.fed, outline
        self._outputs = {name: position for position, name in enumerate(outline.outputs)}
        self.concerns_batch = bool(self._of_batch or self._flags.keys() & exported.fed.keys())

    def bind(self, captured: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors behind the program's inputs for gradients."""
        self._captured, uses, outline = captured, self._uses, self._outline
        memories = {name: _memory_of(captured[name]) for name in uses if grad_name(name) in outline.inputs}
        for name, memory in memories.items():
            memory.prepare(uses[name].before is Before.TENSOR, uses[name].after is After.NEW)
        self._bound = [(memory, memory.bound) for memory in memories.values()]
        self._absent = [captured[name] for name, use in uses.items() if use.before is Before.NONE]
        self._cleared = [captured[name] for name, use in uses.items() if use.after is After.NONE]
        self._read = [x for name, x in memories.items() if uses[name].before is Before.TENSOR]
        self._made = [x for name, x in memories.items() if uses[name].after is After.NEW]
        self._written = [x for name, x in memories.items() if grad_name(name) in outline.updates]
        replaced = {x: self._outputs.get(replaced_name(name)) for name, x in memories.items()}
        self._replaced = [(x, output) for x, output in replaced.items() if output is not None]
        return {grad_name(name): memory.bound for name, memory in memories.items()}

    def is_current(self) -> bool:
        """The quick check."""
        return (
            all([memory.bound is bound for memory, bound in self._bound])  # noqa: C419  a list is quicker
            and all([leaf.grad is None for leaf in self._absent])  # noqa: C419
            and all(map(GradMemory.is_in_place, self._read))
            and all(map(GradMemory.is_free, self._made))
        )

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

    def deliver(self, leaves: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        for memory, output in self._replaced:
            if (old := memory.leaf.grad) is not None and old is not memory.grad:  # the user holds it
                in_memory_order(old).copy_(outputs[output])
        for leaf in self._cleared:
            leaf.grad = None
        for memory in self._made:
            memory.leaf.grad = memory.grad
        mark_written([memory.grad for memory in self._written])
        for name, flag in self._flags.items():
            (leaves[self._fed[name]] if name in self._fed else self._captured[name]).requires_grad_(flag)
        for name, gradient in self.of_batch(leaves, outputs).items() if self._of_batch else ():
            accumulate(leaves[self._fed[name]], gradient)

    def of_batch(self, leaves: Sequence[Any], outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """What a run has for the `.grad` of the call's own tensors."""
        names = [name for name, use in self._of_batch.items() if use.after is After.NEW]
        found = {name: outputs[self._outputs[next_name(grad_name(name))]] for name in names}
        tensors = {name: leaves[self._fed[name]] for name in names}
        return {name: cropped(found[name], *x.shape).to(x.device) for name, x in tensors.items()}

    def left(self) -> list[str]:
        """The captured tensors in whose `.grad` a run leaves other numbers."""
        changed = [name for name in self._uses if grad_name(name) in self._outline.updates]
        return [name for name in changed if self._uses[name].after is not After.NONE]


def accumulate(leaf: Tensor, gradient: Tensor) -> None:
    """Adds to `.grad`. It may keep `gradient`, and write to it."""
    if leaf.grad is None:
        leaf.grad = gradient
    elif leaf.grad.is_sparse and not gradient.is_sparse:
        leaf.grad = gradient.add_(leaf.grad)
    else:
        leaf.grad.add_(gradient)
