"""An attribute of torch's that is replaced while any thread traces."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


class Patch:
    """Every thread sees the replacement, so it must act as the original for those that are not tracing."""

    def __init__(self, name: str, replacement: Any) -> None:
        self._name, self._replacement = name, replacement
        self._lock, self._users, self._original = threading.Lock(), 0, _ABSENT

    @contextlib.contextmanager
    def on(self, owner: Any) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._original = vars(owner).get(self._name, _ABSENT)
                setattr(owner, self._name, self._replacement)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and self._original is _ABSENT:
                    delattr(owner, self._name)
                elif not self._users:
                    setattr(owner, self._name, self._original)
