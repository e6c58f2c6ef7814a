"""Turns functions into loaded code. Those that the disk cache lacks are compiled in the background.

Starting a compiler costs as much as several functions do, so they are compiled in batches. Each batch
becomes a library, which the cache finds again by any one of its functions.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from ...errors import UnsupportedError
from ...support.process import OWN_THREAD, forks_held
from .. import cache
from .compiler import Compiler
from .words import CppFunction, translation_unit

_FILE = "functions.so"
_COST_OF_A_BATCH = 100  # in the unit of `CppFunction.cost`

# Like ctypes' own `dlopen`, this holds the interpreter lock, so no thread forks in the middle of it.
_dlclose = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("dlclose", ctypes.PyDLL(None)))


class Library:
    """Whoever calls one of its functions must hold this object until every thread has left that code.

    The system counts loads, so a file that two of these have loaded stays until both are gone.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(folder / _FILE))
        except OSError as error:
            raise UnsupportedError(
                f"compiled code cannot be loaded ({error}). If its disk does not allow running code, "
                "set NNF_TRAINER_CACHE to a folder on another"
            ) from error
        unloading = weakref.finalize(self, _dlclose, self._library._handle)  # public, despite its name
        unloading.atexit = False  # a daemon thread may still be in a step

    def address_of(self, function: CppFunction) -> int:
        return ctypes.c_size_t.in_dll(self._library, function.symbol).value


def source_of(batch: Sequence[CppFunction]) -> str:
    return translation_unit(batch, (f'extern "C" EXPORT auto* const {x.symbol} = &{x.name};' for x in batch))


def batches(functions: Collection[CppFunction], count: int | None) -> list[list[CppFunction]]:
    """At most `count` of about equal cost, or with no count as many as gain by running side by side."""
    worthwhile = min(os.cpu_count() or 1, 1 + int(sum(x.cost for x in functions) / (2 * _COST_OF_A_BATCH)))
    found: list[list[CppFunction]] = [[] for _ in range(min(count or worthwhile, len(functions)))]
    costs = [0.0] * len(found)
    for function in sorted(functions, key=lambda x: -x.cost):
        cheapest = costs.index(min(costs))
        found[cheapest].append(function)
        costs[cheapest] += function.cost
    return found


def _alias(function: CppFunction, compiler: Compiler) -> str:
    return f"{compiler.identity} {function.name}"


class _Job(threading.Thread):
    """Compiles one batch and loads it. The cache keeps the library even if nobody waits for it any more."""

    def __init__(self, batch: Sequence[CppFunction], compiler: Compiler) -> None:
        super().__init__(name=OWN_THREAD, daemon=False)
        self._source, self._compiler = source_of(batch), compiler
        self.aliases = [_alias(function, compiler) for function in batch]
        self.outcome: Library | Exception | None = None

    def run(self) -> None:
        def fill(folder: Path) -> None:
            self._compiler.build(self._source, folder / _FILE)

        try:
            with (
                forks_held(),
                cache.entry([self._compiler.identity, self._source], fill, self.aliases) as folder,
            ):
                self.outcome = Library(folder)
        except Exception as error:
            self.outcome = error


_jobs: weakref.WeakValueDictionary[str, _Job] = weakref.WeakValueDictionary()  # by each of their aliases


class PendingCode:
    """Functions that are on their way, from the cache or from at most `files` runs of the compiler."""

    def __init__(
        self, functions: Iterable[CppFunction], compiler: Compiler, files: int | None = None
    ) -> None:
        self._functions = {_alias(function, compiler): function for function in functions}
        self._compiler, self._files = compiler, files
        self._libraries: dict[str, Library] = {}
        self._jobs = self._start()

    def _missing(self) -> list[str]:
        return [alias for alias in self._functions if alias not in self._libraries]

    def _start(self) -> set[_Job]:
        """Loads what the cache has, and returns the jobs that are making the rest."""
        under_way = {x: job for x in self._missing() if (job := _jobs.get(x)) and job.is_alive()}
        self._libraries |= cache.entries_with([x for x in self._missing() if x not in under_way], Library)
        new = [self._functions[alias] for alias in self._missing() if alias not in under_way]
        jobs = [_Job(batch, self._compiler) for batch in batches(new, self._files)]
        for job in jobs:
            job.start()
            _jobs.update(dict.fromkeys(job.aliases, job))
        return {*jobs, *under_way.values()}

    def _join(self) -> list[Exception]:
        """Returns the failures."""
        for job in self._jobs:
            job.join()
            if isinstance(job.outcome, Library):
                self._libraries |= dict.fromkeys(job.aliases, job.outcome)
        return [job.outcome for job in self._jobs if isinstance(job.outcome, Exception)]

    def result(self) -> dict[CppFunction, Library]:
        """Waits for them all. What failed is tried once more, as Ctrl-C or a fork may have ended its job."""
        self._join()
        if self._missing():
            self._jobs = self._start()
            if failures := self._join():
                raise failures[0]
        return {function: self._libraries[alias] for alias, function in self._functions.items()}
