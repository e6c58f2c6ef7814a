"""Shows a profile hook the arguments of `getattr` and its kin, so that a computed name needs no guess.

The hook is told of a call to a function written in C, but not of its arguments. So while code is watched,
its module has a global of the same name, a Python function that passes the call on.

In the same way `len`, `int` and a few others can give a stand-in, which Python's own would not pass on, and
`type` gives the class of what a stand-in stands for.
"""

import sys
import threading
from collections import Counter
from collections.abc import Container
from types import FrameType
from typing import Any

from ...frontend.dynamism import Dynamism
from ...frontend.scalars.conversions import CLASSES, FUNCTIONS
from ...frontend.scalars.symbolic_numbers import is_symbolic
from ..python.bytecode import Line, Scope, summarize


def _getattr(owner: Any, name: str, /, *default: Any) -> Any:
    return getattr(owner.number if _lacks(owner, name) else owner, name, *default)


def _hasattr(owner: Any, name: str, /) -> bool:
    return not _lacks(owner, name) and hasattr(owner, name)


def _lacks(owner: Any, name: str) -> bool:
    """Whether `owner` stands for a number that has no such attribute, whatever its own class has."""
    return is_symbolic(owner) and not hasattr(owner.number, name)


def _setattr(owner: Any, name: str, value: Any, /) -> None:
    setattr(owner, name, value)


def _vars(*owners: Any) -> Any:
    return vars(*owners) if owners else sys._getframe(1).f_locals


def _dir(*owners: Any) -> list[str]:
    return dir(*owners) if owners else sorted(sys._getframe(1).f_locals)


REFLECTIVE_BUILTINS: dict[str, Any] = {
    "getattr": _getattr,
    "hasattr": _hasattr,
    "setattr": _setattr,
    "vars": _vars,
    "dir": _dir,
}
OVERRIDES = REFLECTIVE_BUILTINS | FUNCTIONS | CLASSES
# How many watches need each of those in each module. They may be nested, or in several threads.
_holders: Counter[tuple[int, str]] = Counter()
_lock = threading.Lock()


def is_override(namespace: dict[str, Any], name: str) -> bool:
    return name in OVERRIDES and namespace.get(name) is OVERRIDES[name]


class _Globals:
    """Some globals in front of builtins, which are removed together."""

    def __init__(self) -> None:
        self.namespaces: dict[tuple[int, str], dict[str, Any]] = {}

    def add(self, namespace: dict[str, Any], name: str) -> None:
        key, override = (id(namespace), name), OVERRIDES[name]
        with _lock:
            if key not in self.namespaces and namespace.setdefault(name, override) is override:
                self.namespaces[key] = namespace
                _holders[key] += 1

    def remove(self) -> None:
        with _lock:
            while self.namespaces:
                key, namespace = self.namespaces.popitem()
                _holders[key] -= 1
                if not _holders[key]:
                    del _holders[key]
                    namespace.pop(key[1], None)


class BuiltinOverrides:
    """The globals that one watch has put in front of builtins.

    A function passes for its builtin in every use, and stays for the whole trace. A class does not, as in
    `kind is float`, so it is there only during a line that does nothing but call it.
    """

    def __init__(self, dynamism: Dynamism | None) -> None:
        self._dynamism, self._lasting, self._classes = dynamism, _Globals(), _Globals()
        self.add, self.has_classes = self._lasting.add, False

    def add_functions(self, frame: FrameType) -> None:
        self._add_used(frame, REFLECTIVE_BUILTINS.keys() | (FUNCTIONS.keys() if self._dynamism else set()))

    def add_conversions(self, frame: FrameType) -> None:
        """For an optimizer of torch's, whose lines are not seen."""
        self._add_used(frame, {*(FUNCTIONS if self._dynamism else ()), *self._conversions(frame)})

    def _add_used(self, frame: FrameType, names: Container[str]) -> None:
        for reference in summarize(frame.f_code).references:
            if reference.scope is Scope.GLOBAL and reference.name in names:
                self.add(frame.f_globals, reference.name)

    def _conversions(self, frame: FrameType) -> tuple[str, ...]:
        """Only the files that are known to need them get these."""
        is_converting = (
            self._dynamism is not None and frame.f_code.co_filename in self._dynamism.conversion_files
        )
        return ("int", "float") if is_converting else ()

    def set_classes(self, frame: FrameType, line: Line) -> None:
        """For the line that `frame` is at."""
        if self._classes.namespaces:
            self._classes.remove()
        called, others = line.globals_used
        for name in ("type", *self._conversions(frame)):
            if (name in called and name not in others) or (name == "type" and name in others):
                self._classes.add(frame.f_globals, name)
                self.has_classes = True

    def remove(self) -> None:
        self._classes.remove()
        self._lasting.remove()
