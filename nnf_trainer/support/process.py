"""The contexts in which we trace and compile, so that other threads and forks are not disturbed."""

import concurrent.futures.thread  # noqa: F401  so that its handler of forks, which takes a lock, runs after ours
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from .interrupts import collector_paused, signals_held

_LONGEST_WAIT = 120.0  # seconds, in case the compiling thread waits for the one that forks


def has_other_threads() -> bool:
    return len(sys._current_frames()) > 1


class _InThisThread:
    """A pattern for a filter of warnings, which matches only in the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, text: Any) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignores the warnings of this thread alone, which `catch_warnings` cannot."""
    filters: Any = warnings.filters
    filters.insert(0, rule := ("ignore", _InThisThread(), category, None, 0))
    try:
        yield
    finally:
        if rule in filters:
            filters.remove(rule)


class _Forks:
    """A fork waits until no other thread is compiling.

    The child would inherit that thread's locks, its unfinished imports, and fakes in the user's objects.
    """

    def __init__(self) -> None:
        self._start_afresh([])
        os.register_at_fork(
            before=self._wait, after_in_parent=self._go_on, after_in_child=self._forget_others
        )

    def _start_afresh(self, threads: list[int]) -> None:
        self._threads, self._changed = threads, threading.Condition()

    def _wait(self) -> None:
        self._changed.acquire()
        self._changed.wait_for(lambda: set(self._threads) <= {threading.get_ident()}, _LONGEST_WAIT)

    def _go_on(self) -> None:
        self._changed.release()

    def _forget_others(self) -> None:
        self._start_afresh([thread for thread in self._threads if thread == threading.get_ident()])

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._changed:
            self._threads.append(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._threads.remove(threading.get_ident())
                self._changed.notify_all()


forks_held = _Forks().held


@contextmanager
def compiling() -> Iterator[None]:
    """Surrounds a compilation. Forks wait, and the tensors that are made inside are no inference tensors.

    Compiling makes many small objects, and each full collection that they set off walks all of torch. So the
    collector is paused, unless there are other threads, whose garbage cannot wait that long.
    """
    collecting = nullcontext() if has_other_threads() else collector_paused()
    grad_enabled = torch.is_grad_enabled()  # which leaving inference mode would turn on
    with forks_held(), collecting, torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        yield


@contextmanager
def tracing() -> Iterator[None]:
    """Surrounds a trace. A finalizer or a signal handler would otherwise run as a part of the objective."""
    with compiling(), collector_paused(), signals_held():
        yield
