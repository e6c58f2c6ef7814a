"""Guards the functions under `functools.cache` and `lru_cache`, whose state is hidden in C."""

import functools
import gc
from collections.abc import Iterator
from typing import Any

from ...support.private.objects import dict_version
from ..facts import Fact, Returns, Untouched

CachedFunction: Any = type(functools.cache(abs))


class Cache:
    """A cached function, and how one trace has used it."""

    def __init__(self, path: str, function: Any) -> None:
        self.path, self.function = path, function
        self.is_unfilled = False  # whether the trace stopped because only an eager call can fill it
        self._before = function.cache_info()
        self._misses = self._before.misses

    def has_missed(self) -> bool:
        """Whether there has been a cache miss since this was last asked."""
        before, self._misses = self._misses, self.function.cache_info().misses
        return self._misses != before

    def has_room(self) -> bool:
        """Whether a new result evicts none. If it does, each call may have to compute it again."""
        info = self.function.cache_info()
        return info.maxsize is None or info.currsize < info.maxsize

    def fact(self) -> Fact | None:
        info, function = self.function.cache_info(), self.function
        if self.is_unfilled:
            return Returns.of(f"the cache of {self.path}", lambda: function.cache_info().misses)
        if info == self._before:
            return None
        table = _table_of(function)
        return StillCached(
            self.path, table, (function, list(table), [*results_of(function)]), dict_version(table)
        )


class StillCached(Untouched):
    """A cached function still has its results, so its code would not run again.

    `owner` is its table, and `key` has the function, the table's keys and the results.
    """

    complaint = "the cache of {} lost a result"

    def renew(self) -> bool:
        function, keys, results = self.key
        present = set(map(id, results_of(function)))
        if not (all(map(self.owner.__contains__, keys)) and present.issuperset(map(id, results))):
            return False
        self.value = dict_version(self.owner)
        return True


def _table_of(function: Any) -> dict[Any, Any]:
    """The cache's own dict. The garbage collector lists it after any results that are dicts."""
    return [x for x in gc.get_referents(function) if type(x) is dict and x is not vars(function)][-1]


def results_of(function: Any) -> Iterator[Any]:
    """The cached results. Only the garbage collector can list those of a bounded cache, with their keys."""
    table = _table_of(function)
    if function.cache_info().maxsize is None:
        yield from list(table.values())
    elif table:
        yield from (x for x in gc.get_referents(function) if x is not table and x is not vars(function))
