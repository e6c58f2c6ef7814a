"""Puts symbolic numbers, and functions that accept them, in the user's objects for the time of a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..python.places import Place


class Substitutions:
    def __init__(self) -> None:
        # For each place: its substitute, and what `place.outside_tuples()` held before and holds now.
        self._present: dict[Place, tuple[Any, Place, Any, Any]] = {}
        self.overwritten: dict[Place, Any] = {}  # by the objective, and what each held before

    def put(self, place: Place, substitute: Any) -> None:
        place = place.anchored()  # the objective may replace a container on the way
        target = place.outside_tuples()
        real = target.held()
        place.put(substitute)
        self._present[place] = substitute, target, real, target.held()

    def remove(self) -> dict[Place, Any]:
        """Puts the real values back, and returns the substitutes that were still in their places."""
        removed = {}
        while self._present:
            place, (substitute, target, real, put) = self._present.popitem()
            if target.held() is put:
                target.put(real)
                removed[place] = substitute
            else:
                self.overwritten[target] = real
        return removed

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside, the places hold their real values."""
        removed = self.remove()
        try:
            yield
        finally:
            for place, substitute in reversed(removed.items()):
                self.put(place, substitute)
