"""Lends torch's OpenMP threads to generated code.

Generated code is handed the runtime's entry points, and links with none. So any compiler will do, no second
set of threads competes with torch's, and unloading a library takes nothing away from a waiting thread.
"""

import contextlib
import ctypes
import functools

import torch

# GCC's interface, which the runtimes of LLVM and Intel have too.
_ENTRY_POINTS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
# What it costs to wake a thread that has no core of its own, in the units of team.py's work for a thread.
_WORK_TO_WAKE_A_SLEEPER = 2


class ThreadPool(ctypes.Structure):
    """The struct of that name in team.h."""

    _fields_ = (*((name, ctypes.c_void_p) for name in _ENTRY_POINTS), ("size", ctypes.c_int))


@functools.cache
def _runtime() -> ctypes.CDLL | None:
    """Found where torch finds it: among the process's global symbols, or else in its own dependencies."""
    for name in (None, "libtorch_cpu.so"):
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(name), _ENTRY_POINTS[0]):
                return library
    return None


@functools.cache
def core_count() -> int:
    runtime = _runtime()
    return runtime.omp_get_num_procs() if runtime else 1


def available_threads() -> int:
    """One, if torch was built without OpenMP."""
    return torch.get_num_threads() if _runtime() else 1


def thread_pool() -> ThreadPool:
    """Set its `size` to `pool_size` before each use."""
    return ThreadPool(*(ctypes.cast(getattr(_runtime(), name), ctypes.c_void_p) for name in _ENTRY_POINTS))


def pool_size(useful_threads: int) -> int:
    """The threads to wake for a step: all of torch's or just one, since any other number would end the rest.

    Idle threads spin, and are cheap to wake, unless there are more of them than cores. A small step is then
    quicker alone. Its results are the same either way.
    """
    threads = torch.get_num_threads()
    work = useful_threads**2  # the inverse of `team.useful_threads`, for a small step
    return 1 if threads > core_count() and work <= threads * _WORK_TO_WAKE_A_SLEEPER else threads
