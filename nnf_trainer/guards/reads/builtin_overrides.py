"""Python functions that override builtins, as globals of the user's modules, while those are watched.

A profile hook is told of a call to a function written in C, but not of its arguments. The overrides of
`getattr` and its kin pass the call on, and so show the hook a name that the code has computed.

The overrides of `len`, `int` and a few others can return a symbolic number, which Python's own would not, and
that of `type` gives the class of the real tensor or number.
"""

import pickle
import sys
from contextlib import ExitStack
from types import FrameType
from typing import Any

from ...frontend.dynamism import Dynamism
from ...frontend.scalars.conversions import CLASSES, FUNCTIONS
from ...frontend.scalars.symbolic_numbers import is_symbolic
from ...support.patches import Patch
from ..python.bytecode import Line, Scope, summarize


def _getattr(owner: Any, name: str, /, *default: Any) -> Any:
    return getattr(owner.number if _lacks(owner, name) else owner, name, *default)


def _hasattr(owner: Any, name: str, /) -> bool:
    return not _lacks(owner, name) and hasattr(owner, name)


def _lacks(owner: Any, name: str) -> bool:
    """Whether `owner` is a symbolic number, and the real number has no such attribute."""
    return is_symbolic(owner) and not hasattr(owner.number, name)


def _setattr(owner: Any, name: str, value: Any, /) -> None:
    setattr(owner, name, value)


def _id(value: Any, /) -> int:
    return id(value)


def _vars(*owners: Any) -> Any:
    return vars(*owners) if owners else sys._getframe(1).f_locals


def _dir(*owners: Any) -> list[str]:
    return dir(*owners) if owners else sorted(sys._getframe(1).f_locals)


def dumps(obj: Any, *args: Any, **kwargs: Any) -> bytes:
    """Overrides `pickle.dumps`, which is pure for the plain values of which caches make their keys."""
    return _REAL_DUMPS(obj, *args, **kwargs)


_REAL_DUMPS, DUMPS = pickle.dumps, Patch("dumps", dumps)
REFLECTIVE_BUILTINS: dict[str, Any] = {
    "getattr": _getattr,
    "hasattr": _hasattr,
    "setattr": _setattr,
    "id": _id,
    "vars": _vars,
    "dir": _dir,
}
OVERRIDES = REFLECTIVE_BUILTINS | FUNCTIONS | CLASSES
_PATCHES = {name: Patch(name, override) for name, override in OVERRIDES.items()}


def is_override(namespace: dict[str, Any], name: str) -> bool:
    return name in OVERRIDES and namespace.get(name) is OVERRIDES[name]


def _add(namespace: dict[str, Any], name: str, removal: ExitStack) -> None:
    if name not in namespace or is_override(namespace, name):  # a global of the user's own stays
        removal.enter_context(_PATCHES[name].on(namespace))


class BuiltinOverrides:
    """The overrides that one watch has installed.

    A function passes for its builtin in every use, and stays for the whole trace. A class does not, as in
    `kind is float`, so it is there only during a line that does nothing but call it.
    """

    def __init__(self, dynamism: Dynamism | None) -> None:
        self._dynamism, self._lasting, self._classes = dynamism, ExitStack(), ExitStack()
        self.has_classes = False

    def add(self, namespace: dict[str, Any], name: str) -> None:
        _add(namespace, name, self._lasting)

    def add_functions(self, frame: FrameType) -> None:
        self._add_used(frame, REFLECTIVE_BUILTINS.keys() | (FUNCTIONS.keys() if self._dynamism else set()))

    def add_conversions(self, frame: FrameType) -> None:
        """Adds `int` and `float` for good, for an optimizer of torch's, whose lines are not watched."""
        self._add_used(frame, {*(FUNCTIONS if self._dynamism else ()), *self._conversions(frame)})

    def _add_used(self, frame: FrameType, names: set[str]) -> None:
        for name in names & {x.name for x in summarize(frame.f_code).references if x.scope is Scope.GLOBAL}:
            self.add(frame.f_globals, name)

    def _conversions(self, frame: FrameType) -> tuple[str, ...]:
        """`int` and `float`, in the files where an earlier trace saw them given a symbolic number."""
        files = self._dynamism.conversion_files if self._dynamism else ()
        return ("int", "float") if frame.f_code.co_filename in files else ()

    def set_classes(self, frame: FrameType, line: Line) -> None:
        """Installs the classes for the line that `frame` is at, in place of those for the last line."""
        if self.has_classes:
            self._classes.close()
        called, others = line.globals_used
        for name in ("type", *self._conversions(frame)):
            if (name in called and name not in others) or (name == "type" and name in others):
                _add(frame.f_globals, name, self._classes)
                self.has_classes = True

    def remove(self) -> None:
        self._classes.close()
        self._lasting.close()
