"""One arena for steps that run in turn, so that many batch shapes take the memory of the largest."""

import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from torch import Tensor


class Tenant(Protocol):
    def vacate(self) -> None:
        """Lets go of the arena, and of the CUDA graphs that point into it."""


class Tenancy:
    """A step runs inside `with tenancy`, and leaves nothing in the arena that it needs again."""

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._is_taken = False
        self._needs: weakref.WeakKeyDictionary[Tenant, int] = weakref.WeakKeyDictionary()  # in bytes
        self._arena: Tensor | None = None

    def __enter__(self) -> None:
        self._turn.acquire()
        if self._is_taken:
            self._turn.release()
            raise RuntimeError("an operator of a compiled CUDA step ran another, which shares its memory")
        self._is_taken = True

    def __exit__(self, *exception: object) -> None:
        self._is_taken = False
        self._turn.release()

    def admit(self, tenant: Tenant, size: int, allocate: Callable[[int], Tensor]) -> Tensor:
        """The arena, which is good until the tenant is told to vacate it."""
        self._needs[tenant] = size
        self._drop_unless_it_fits()
        if self._arena is None:
            self._arena = allocate(max(self._needs.values()))
        return self._arena

    def dismiss(self, tenant: Tenant) -> None:
        tenant.vacate()
        self._needs.pop(tenant, None)
        self._drop_unless_it_fits()

    def evict(self) -> bool:
        """Has every tenant vacate the arena. False if there was none."""
        had_arena, self._arena = self._arena is not None, None
        for tenant in list(self._needs):
            tenant.vacate()
        return had_arena

    def _drop_unless_it_fits(self) -> None:
        if self._arena is not None and len(self._arena) != max(self._needs.values(), default=None):
            self.evict()
