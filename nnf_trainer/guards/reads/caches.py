"""Functions under `functools.cache` and `lru_cache`, whose state is hidden in C."""

import functools
import gc
from collections.abc import Iterator
from typing import Any

from ...support.private.objects import dict_version
from ..facts import Fact, Unfilled, Untouched

CachedFunction: Any = type(functools.cache(abs))


class Cache:
    """A cached function, and how one trace has used it."""

    def __init__(self, path: str, function: Any) -> None:
        self.path, self.function = path, function
        self.is_unfilled = False  # whether the trace stopped where only an eager step can fill it
        self._before = function.cache_info()
        self._misses = self._before.misses

    def has_missed(self) -> bool:
        """Whether it has looked for a result in vain since this was last asked."""
        before, self._misses = self._misses, self.function.cache_info().misses
        return self._misses != before

    def has_room(self) -> bool:
        """If not, a result that it computes now may have to be computed again at each step."""
        info = self.function.cache_info()
        return info.maxsize is None or info.currsize < info.maxsize

    def fact(self) -> Fact | None:
        info, function = self.function.cache_info(), self.function
        if self.is_unfilled:
            return Unfilled(self.path, function, value=info.misses)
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

    def renew(self) -> bool:
        function, keys, results = self.key
        present = set(map(id, results_of(function)))
        if not (all(map(self.owner.__contains__, keys)) and present.issuperset(map(id, results))):
            return False
        self.value = dict_version(self.owner)
        return True

    def change(self) -> str:
        return f"the cache of {self.path} lost a result"


def _table_of(function: Any) -> dict[Any, Any]:
    """The collector lists it after any results that are dicts themselves."""
    return [x for x in gc.get_referents(function) if type(x) is dict and x is not vars(function)][-1]


def results_of(function: Any) -> Iterator[Any]:
    """Only the collector can list them. With a bound they come beside their keys, and otherwise in a dict."""
    table = _table_of(function)
    if function.cache_info().maxsize is None:
        yield from list(table.values())
    elif table:
        yield from (x for x in gc.get_referents(function) if x is not table and x is not vars(function))
