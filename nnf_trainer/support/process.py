"""The contexts in which we trace and compile, so that other threads and forks are not disturbed."""

import concurrent.futures.thread  # noqa: F401  so that its handler of forks, which takes a lock, runs after ours
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from filelock import FileLock  # noqa: F401  likewise: its handler keeps every lock from being released

from .interrupts import collector_paused, full_collections_held, signals_held

OWN_THREAD = "nnf_trainer compiler"  # the name of our threads that only wait for the C++ compiler
_LONGEST_WAIT = 120.0  # seconds, in case the compiling thread waits for the one that forks


def has_other_threads() -> bool:
    own = {thread.ident for thread in threading.enumerate() if thread.name == OWN_THREAD}
    return len(sys._current_frames().keys() - own) > 1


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


# The threads that hold forks. A child would inherit their locks and unfinished imports, and fake tensors.
_holders: list[int] = []
_holders_changed = threading.Condition()


@contextmanager
def forks_held() -> Iterator[None]:
    """Inside, a fork by another thread waits."""
    with _holders_changed:
        _holders.append(threading.get_ident())
    try:
        yield
    finally:
        with _holders_changed:
            _holders.remove(threading.get_ident())
            _holders_changed.notify_all()


def is_compiling() -> bool:
    """Whether this thread is tracing, or in a dry run."""
    return bool(_holders) and threading.get_ident() in _holders


def _before_fork() -> None:
    _holders_changed.acquire()
    _holders_changed.wait_for(lambda: set(_holders) <= {threading.get_ident()}, _LONGEST_WAIT)


class Turn:
    """A lock by which threads take turns. A forked child, which may lack its holder, gets a new one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _turns.add(self)


_turns: weakref.WeakSet[Turn] = weakref.WeakSet()


def _in_child() -> None:
    global _holders_changed
    for turn in _turns:
        turn.lock = threading.RLock()
    _holders[:] = [thread for thread in _holders if thread == threading.get_ident()]
    _holders_changed = threading.Condition()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _holders_changed.release(), after_in_child=_in_child
)


@contextmanager
def compiling() -> Iterator[None]:
    """Surrounds a compilation. Forks wait, and the tensors that are made inside are no inference tensors.

    Compiling makes many small objects, and each full collection that they set off walks all of torch. So the
    collector is paused. Other threads' garbage cannot wait that long, so beside them only those are held.
    """
    collecting = full_collections_held() if has_other_threads() else collector_paused()
    grad_enabled = torch.is_grad_enabled()  # which leaving inference mode would turn on
    with forks_held(), collecting, torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        yield


@contextmanager
def tracing() -> Iterator[None]:
    """Surrounds a trace. A finalizer or a signal handler would otherwise run as a part of the objective."""
    with compiling(), collector_paused(), signals_held():
        yield
