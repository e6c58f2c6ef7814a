"""Replaces an attribute or a global for as long as any thread needs that."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


class Patch:
    """A replacement. Every thread sees it, so it must act as the original for those that are not tracing."""

    def __init__(self, name: str, replacement: Any) -> None:
        self._name, self._replacement, self._lock = name, replacement, threading.Lock()
        self._states: dict[int, tuple[int, Any]] = {}  # by the owner's `id`: how many users, and the original

    @contextlib.contextmanager
    def on(self, owner: Any) -> Iterator[None]:
        """The owner is a class, a module or a dict of globals."""
        with self._lock:
            users, original = self._states.get(id(owner)) or (0, self._swap(owner, self._replacement))
            self._states[id(owner)] = users + 1, original
        try:
            yield
        finally:
            with self._lock:
                users, original = self._states.pop(id(owner))
                if users > 1:
                    self._states[id(owner)] = users - 1, original
                else:
                    self._swap(owner, original)

    def _swap(self, owner: Any, value: Any) -> Any:
        is_dict = isinstance(owner, dict)
        old = (owner if is_dict else vars(owner)).get(self._name, _ABSENT)
        if value is not _ABSENT:
            (dict.__setitem__ if is_dict else setattr)(owner, self._name, value)
        elif old is not _ABSENT:
            (dict.__delitem__ if is_dict else delattr)(owner, self._name)
        return old
