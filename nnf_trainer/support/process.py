"""Keeps compiling from disturbing the rest of the process: its other threads and its forks."""

import concurrent.futures.thread  # noqa: F401  so that its handler of forks, which takes a lock, runs after ours
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LONGEST_WAIT = 120.0  # seconds, in case the compiling thread waits for the one that forks


def has_other_threads() -> bool:
    return len(sys._current_frames()) > 1


class _InThisThread:
    """Stands where a pattern would in a filter of warnings, and matches only in the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, text: Any) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Those of this thread alone, unlike `catch_warnings`."""
    filters: Any = warnings.filters
    filters.insert(0, rule := ("ignore", _InThisThread(), category, None, 0))
    try:
        yield
    finally:
        if rule in filters:
            filters.remove(rule)


class _Forks:
    """A fork waits until no other thread is compiling.

    The child would inherit that thread's locks, its half-made imports, and stand-ins in the user's objects.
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
