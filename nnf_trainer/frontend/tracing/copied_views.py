"""Views whose place is known only at run time, such as `x[i]` for a tensor `i`, or `x[-1]` under ranges.

Such a view is traced as a copy. Around each torch call, ordinary operators keep the two in sync. A write to
the copy is pushed to its original, and after a write to the original the copy is pulled again when needed.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...support.private.autograd import is_in_custom_function, root_of
from ...support.private.dispatch import without_function_modes
from .aliasing import Memory, Storage
from .captures import Captures
from .fakes import Layout


@dataclass
class _Link:
    copy: Tensor
    original: Storage
    pull: Callable[[], object]
    push: Callable[[], object]
    has_history: bool  # whether autograd was on when the view was taken
    writes: int = 0  # to the copy's storage, when the two were last in sync
    grad_fn: Any = None  # of the copy, then


class CopiedViews:
    def __init__(self, memory: Memory, captures: Captures) -> None:
        self._memory, self._captures = memory, captures
        self._links: dict[Storage, list[_Link]] = collections.defaultdict(list)  # by the storage of the copy
        self._other_strides: set[Storage] = set()

    def add(
        self, copy: Tensor, original: Tensor, pull: Callable[[], object], push: Callable[[], object]
    ) -> None:
        """`pull` writes the view's present numbers to `copy`, and `push` does the reverse."""
        with without_function_modes():
            fake = self._captures.fake(original)
            self._memory.mirror(copy, fake)
            if Layout.of(fake).may_overlap:  # its other elements would have to follow a write
                return
            storage = self._memory.storage(copy)
            link = _Link(copy, self._memory.storage(fake), pull, push, torch.is_grad_enabled())
            self._links[storage].append(link)
        self._note_synced(storage)

    def note_other_strides(self, tensor: Tensor) -> None:
        """Notes a tensor that has other strides in eager PyTorch, as all views of its memory then may."""
        self._other_strides.update(self._storages(tensor))

    def has_other_strides(self, tensor: Tensor) -> bool:
        return bool(self._other_strides) and not self._other_strides.isdisjoint(self._storages(tensor))

    def viewed_or_copied(self, result: Tensor, operand: Tensor, only_orders: bool) -> Tensor:
        """The result of a function such as `reshape`, which copies or not according to the strides.

        If ours are not eager's, it becomes a copy that is right until one of the two is written.
        `only_orders` says that the function was `contiguous`, which surely copies a transposed tensor.
        """
        if not self.has_other_strides(operand):
            return result
        with without_function_modes():
            strides = [stride for size, stride in zip(operand.shape, operand.stride()) if size > 1]
            is_own_memory = self._storages(result) != self._storages(operand)
        if only_orders and is_own_memory and strides != sorted(strides, reverse=True):
            return result
        copy = result.clone()
        with without_function_modes():
            self._memory.mirror(copy, self._captures.fake(operand))
        return copy

    def refresh(self, tree: Any) -> None:
        """Pulls the outdated copies among these tensors. Any that stay outdated are refused when read."""
        if self._links and not is_in_custom_function():  # which has taken its operands' histories already
            for storage in self._storages(tree):
                self._pull(storage)

    def push_writes(self) -> None:
        """Passes the writes of the last torch call on from copies to their originals."""
        while written := self._memory.written_mirrors:
            storage = written.pop()
            if storage in self._links and storage.writes != self._links[storage][0].writes:
                self._push(storage)

    def _pull(self, storage: Storage) -> None:
        if not (storage.outdated and storage in self._links):
            return
        for link in self._links[storage]:
            self._pull(link.original)
        current = [storage, *(x for x in storage.with_mirrors() if not x.outdated)]
        for link in self._links[storage]:
            with _keeping_current(current), torch.set_grad_enabled(link.has_history):
                link.pull()
        self._note_synced(storage)

    def _push(self, storage: Storage) -> None:
        """Leaves all the storages current from this one to the root."""
        current = [storage]
        for written in current:
            for link in self._links.get(written, ()):
                if link.original not in current:
                    current.append(link.original)
                is_tracked = _grad_fn(link.copy) is not link.grad_fn
                with _keeping_current(current), torch.set_grad_enabled(is_tracked):
                    link.push()
            self._note_synced(written)

    def _note_synced(self, storage: Storage) -> None:
        for link in self._links.get(storage, ()):
            link.writes, link.grad_fn = storage.writes, _grad_fn(link.copy)

    def _storages(self, tree: Any) -> list[Storage]:
        return self._memory.storages_in(tree, self._captures.fake_if_any)


def _grad_fn(tensor: Tensor) -> Any:
    with without_function_modes():
        return root_of(tensor).grad_fn


@contextlib.contextmanager
def _keeping_current(storages: list[Storage]) -> Iterator[None]:
    """For a write that only brings one of these up to date."""
    for storage in storages:
        storage.outdated = False
    yield
    for storage in storages:
        storage.outdated = False
