"""Where a Python value is held: in an attribute, slot, global or cell, or in a container held there."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from types import CellType, FunctionType
from typing import Any

import numpy as np

from ...support.python_source import PythonSource
from .introspection import ABSENT, builtin_of, class_dict, stored

_NOTHING_THERE = (LookupError, AttributeError, TypeError, ValueError)  # an empty cell raises the last


class Accessor(Enum):
    """How the value under a key is read from its owner."""

    ITEM = "an entry of a dict or list, such as an object's `__dict__` or a module's globals"
    ATTRIBUTE = "a slot, or the contents of a cell"
    CLASS = "an entry of the class's own namespace"
    STORED = "an entry of a container whose class has its own subscript, which is not called"


class Place:
    """The value that `keys` lead to from `owner`, or with no keys the owner itself.

    Only the owner is held by identity. So a place stays the same when a container on the way is replaced.
    """

    __slots__ = ("_identity", "_parent", "accessor", "keys", "owner", "path")

    def __init__(
        self, path: str, owner: Any, keys: tuple[Any, ...] = (), accessor: Accessor = Accessor.ITEM
    ) -> None:
        self.path = path  # how the user would name it
        self.owner, self.keys, self.accessor = owner, keys, accessor
        self._identity = (id(owner), keys, accessor is Accessor.ATTRIBUTE)
        self._parent: Place | None = None

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self._identity == other._identity

    def entry(self, key: Any) -> "Place":
        """The place of an entry of the container that is held here."""
        entry = Place(entry_path(self.path, key), self.owner, (*self.keys, key), self.accessor)
        entry._parent = self
        return entry

    def parent(self) -> "Place":
        """The place of the container or object that has this one."""
        return self._parent or Place(self.path, self.owner, self.keys[:-1], self.accessor)

    def location(self) -> tuple[int, Any]:
        """A key that is equal for all the places that now lead to one entry of one container."""
        if not self.keys:
            return id(self.owner), ABSENT
        holder = self.parent().held()
        is_in_tuple = isinstance(holder, tuple) and len(self.keys) > 1  # which many places may share
        if is_in_tuple:
            container, key = self.parent().location()
            return container, (key, self.keys[-1])
        key = self.keys[-1]
        is_from_end = isinstance(holder, list | deque) and type(key) is int and key < 0
        return id(holder), key + len(holder) if is_from_end else key

    def read(self) -> Any:
        """The number that is held here."""
        return as_input(self.held())

    def held(self) -> Any:
        """Whatever is held here, or `ABSENT`."""
        if not self.keys:
            return self.owner
        try:
            value = self._first()
            for key in self.keys[1:]:
                value = value[key]
        except _NOTHING_THERE:
            return ABSENT
        return value

    def _first(self) -> Any:
        owner, key, accessor = self.owner, self.keys[0], self.accessor
        if accessor is Accessor.ITEM:
            is_missing = isinstance(owner, dict) and key not in owner  # a defaultdict would make the entry
            return ABSENT if is_missing else owner[key]
        if accessor is Accessor.ATTRIBUTE:
            return getattr(owner, key)
        return vars(owner)[key] if accessor is Accessor.CLASS else builtin_of(owner).__getitem__(owner, key)

    def put(self, value: Any) -> None:
        """Writes `value` here, or deletes for `ABSENT`. A tuple is replaced by a changed copy."""
        if type(self.owner) is dict and len(self.keys) == 1 and value is not ABSENT:  # as most places are
            self.owner[self.keys[0]] = value
            return
        parent, key = self.parent(), self.keys[-1]
        holder = parent.held()
        accessor = Accessor.ITEM if parent.keys else self.accessor
        if accessor in (Accessor.ATTRIBUTE, Accessor.CLASS):
            set_attribute(holder, key, value)
        elif value is ABSENT:
            builtin_of(holder).pop(holder, key, None)
        elif isinstance(holder, tuple):
            items = stored(holder)
            items[key] = value
            parent.put(tuple.__new__(type(holder), items))
        else:
            builtin_of(holder).__setitem__(holder, key, value)

    def outside_tuples(self) -> "Place":
        """The place that `put` really writes to."""
        parent = self.parent()
        return parent.outside_tuples() if parent.keys and isinstance(parent.held(), tuple) else self

    def anchored(self) -> "Place":
        """The place in the very list or dict that has it now, whatever later takes that container's place."""
        count = len(self.outside_tuples().keys) - 1
        holder = Place("", self.owner, self.keys[:count], self.accessor).held()
        return Place(self.path, holder, self.keys[count:]) if count else self

    def is_writable(self) -> bool:
        return bool(self.keys) and not isinstance(self.owner, tuple)

    def prefixes(self) -> list["Place"]:
        """The places that lead here, from the first key to the last."""
        return [*self.parent().prefixes(), self] if self.keys else []

    def source(self, name_of: Callable[[Any], str]) -> str:
        """A Python expression for what is held here, in which `name_of` gives the text for each object."""
        if not self.keys:
            return name_of(self.owner)
        first, *rest = map(name_of, self.keys)
        if self.accessor is Accessor.ITEM:
            start = f"{name_of(self.owner)}[{first}]"
        elif self.accessor is Accessor.ATTRIBUTE and type(self.owner) in (FunctionType, CellType):
            start = f"{name_of(self.owner)}.{self.keys[0]}"  # a name of Python's own, and so valid in source
        elif self.accessor is Accessor.ATTRIBUTE:
            start = f"getattr({name_of(self.owner)}, {first})"
        elif self.accessor is Accessor.CLASS:
            start = f"{name_of(class_dict(self.owner))}[{first}]"
        else:
            start = f"{name_of(builtin_of(self.owner))}.__getitem__({name_of(self.owner)}, {first})"
        return start + "".join(f"[{key}]" for key in rest)


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Sets or deletes it without running a `__setattr__` of the user's, which may refuse or do more."""
    base: Any = type if isinstance(owner, type) else object
    if value is ABSENT:
        with suppress(AttributeError):  # two records may have seen it appear
            base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def place_in(holder: Any, key: Any, path: str = "") -> Place:
    """The place of an entry of a dict or a list, or else of an attribute that is kept in no dict."""
    is_entry = isinstance(holder, dict) or type(key) is int
    accessor = (
        Accessor.ITEM if is_entry else Accessor.CLASS if isinstance(holder, type) else Accessor.ATTRIBUTE
    )
    return Place(path, holder, (key,), accessor)


def as_input(number: Any) -> Any:
    return float(number) if type(number) is np.float64 else number


def reader_of(places: Sequence[Place]) -> Callable[[], list[Any]]:
    """A quick function that gives what each place holds."""
    source = PythonSource()

    def expression(place: Place) -> str:
        if not place.keys or (len(place.keys) == 1 and place.accessor is not Accessor.ITEM):
            return place.source(source.name)
        holder, key = expression(place.parent()), source.name(place.keys[-1])
        may_gain_it = hasattr(type(place.parent().held()), "__missing__")
        return (
            source.call(dict.get, [holder, key, source.name(ABSENT)]) if may_gain_it else f"{holder}[{key}]"
        )

    read_all = source.returning(f"[{', '.join(map(expression, places))}]")

    def read() -> list[Any]:
        try:
            return read_all()
        except _NOTHING_THERE:
            return [place.held() for place in places]

    return read


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def entry_path(path: str, key: Any) -> str:
    return f"{path}[{key!r}]" if type(key) in (str, int) else f"{path}[...]"
