"""The journal: snapshots of mutable Python state, to tell afterwards what changed and to undo it."""

import array
import functools
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...support.private.dispatch import FakeTensor
from ...support.process import has_other_threads
from ..python.introspection import (
    ABSENT,
    are_identical,
    builtin_of,
    bytes_of,
    equivalent,
    is_copy,
    stored,
)
from ..python.places import Place, entry_path, joined, place_in, set_attribute


@dataclass(frozen=True, eq=False)
class Change:
    """One write: something in `holder` went from `old` to `new`."""

    path: str  # the same for each of a container's new entries
    old: Any
    new: Any
    holder: Any
    key: Any = ABSENT  # absent where the holder changed as a whole, as a list does
    is_draw: bool = False
    is_refill: bool = False  # whether the holder was cleared before anything else was done with it

    def location(self) -> tuple[int, Any]:
        """What was written, in the form that `Place.location` gives."""
        return id(self.holder), self.key

    def store(self, value: Any) -> None:
        """Makes the write again, with another value."""
        self.place().put(value)

    def place(self) -> Place:
        return place_in(self.holder, self.key, self.path)


class _Record:
    """A snapshot of values under keys: the entries of a dict, or the attributes of an object."""

    def __init__(
        self,
        holder: Any,
        read: Callable[[], Any],
        restore: Callable[[Any], object] | None,
        path_of: Callable[[Any], str],
        is_named: bool = False,
    ) -> None:
        """`restore` puts a whole snapshot back. `is_named` says that code uses the keys as names."""
        self.holder, self.read, self.restore, self.path_of = holder, read, restore, path_of
        self.is_named, self.before = is_named, read()

    def changes(self) -> Iterator[Change]:
        before, now, holder = self.before, self.read(), self.holder
        if are_identical(before, now) and are_identical(before.values(), now.values()):
            return
        for key in before | now:
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            if not (equivalent(old, new) or is_copy(old, new)):
                yield Change(self.path_of(key), old, new, holder, key)
        if self.restore and before.keys() == now.keys() and list(before) != list(now):
            yield Change(self.path_of(ABSENT), list(before), list(now), holder)

    def accept(self, change: Change) -> None:
        """Makes the change a part of the snapshot, so that it is neither reported nor undone."""
        if change.key is ABSENT:
            self.before = self.read()
        elif type(self.before) is list:
            self.before = [change.new if i == change.key else x for i, x in enumerate(self.before)]
        else:
            entries = self.before | {change.key: change.new}
            self.before = {key: value for key, value in entries.items() if value is not ABSENT}

    def undo(self, changes: list[Change]) -> None:
        """Entry by entry where that keeps their order, since other threads may be using the rest."""
        keeps_order = all(change.key is not ABSENT and change.new is not ABSENT for change in changes)
        if keeps_order or self.restore is None:
            for change in changes:
                change.store(change.old)
        else:
            self.restore(self.before)


class _ListRecord(_Record):
    def changes(self) -> Iterator[Change]:
        before, now = self.before, self.read()
        if are_identical(before, now):
            return
        if type(self.holder) is list and len(before) == len(now):
            for i, (old, new) in enumerate(zip(before, now)):
                if not equivalent(old, new):
                    yield Change(entry_path(self.path_of(ABSENT), i), old, new, self.holder, i)
        elif len(before) != len(now) or not all(map(equivalent, before, now)):
            yield Change(self.path_of(ABSENT), before, now, self.holder)


class _GeneratorRecord(_Record):
    def changes(self) -> Iterator[Change]:
        if repr(self.before) != repr(self.read()):
            yield Change(self.path_of(ABSENT), None, None, self.holder, is_draw=True)


class Journal:
    """Takes a snapshot of each object that it is told to keep, and compares them all on request.

    Other threads may write meanwhile. If there are any, only what the objective's code can write counts.
    """

    def __init__(self, is_assigned: Callable[[str], bool]) -> None:
        """`is_assigned` says whether the code may assign to an attribute or a global of that name."""
        self._records: list[_Record] = []
        self._containers: dict[int, _Record] = {}
        self._is_assigned, self._writable = is_assigned, set[tuple[int, Any]]()
        self._is_shared = has_other_threads()
        self._refilled: set[int] = set()

    def allow_write(self, holder: Any, key: Any = ABSENT) -> None:
        """The objective's code may write to this entry of `holder`, or with no key to any."""
        self._writable.add((id(holder), key))

    def note_refill(self, container: Any) -> None:
        """The objective has emptied the container, so all that it then has in it makes one change."""
        self._refilled.add(id(container))

    def is_refilled(self, container: Any) -> bool:
        return id(container) in self._refilled

    def changes(self) -> list[Change]:
        return [change for record in self._records for change in self._own_changes(record)]

    def undo(self) -> None:
        for record in self._records:
            if changes := self._own_changes(record):
                record.undo(changes)

    def take_back(self) -> Callable[[], None]:
        """Undoes all writes, whoever made them, and gives a function that makes them again."""
        written = [
            (record, record.read(), changes) for record in self._records if (changes := [*record.changes()])
        ]
        for record, _, changes in written:
            record.undo(changes)

        def redo() -> None:
            for record, after, _ in written:
                record.before = after
            self.take_back()

        return redo

    def _own_changes(self, record: _Record) -> list[Change]:
        if self.is_refilled(record.holder) and record is self._containers[id(record.holder)]:
            now, path = record.read(), record.path_of(ABSENT)
            is_unchanged = not (now or record.before)
            return [] if is_unchanged else [Change(path, record.before, now, record.holder, is_refill=True)]
        own = []
        for change in list(record.changes()):
            if self._may_be_own(record, change) or not (self._is_shared or has_other_threads()):
                own.append(change)
            else:
                record.accept(change)
        return own

    def _may_be_own(self, record: _Record, change: Change) -> bool:
        is_allowed = not self._writable.isdisjoint([change.location(), (id(change.holder), ABSENT)])
        is_by_name = record.is_named and (type(change.key) is not str or self._is_assigned(change.key))
        return is_allowed or is_by_name or _is_fake(change.new)

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """What is written inside is not counted as the objective's, and will not be undone."""
        earlier = {change.location() for change in self.changes()}
        try:
            yield
        finally:
            for record in self._records:
                for change in list(record.changes()):
                    if change.location() not in earlier and not _is_fake(change.new):
                        record.accept(change)

    def has(self, container: Any) -> bool:
        return id(container) in self._containers

    def first_contents(self, container: Any) -> Any:
        """The snapshot of a container, or the container itself if there is none."""
        return self._containers[id(container)].before if self.has(container) else container

    def keep_container(self, path: str, container: Any, is_namespace: bool = False) -> Any:
        """Takes a snapshot of a container unless there is one, and returns it as a plain dict or list."""
        if id(container) in self._containers:
            return self._containers[id(container)].before

        def path_of(key: Any) -> str:
            if is_namespace and isinstance(key, str):
                return joined(path, key)
            is_named = isinstance(key, str) and key in record.before and dict.__contains__(container, key)
            return entry_path(path, key) if is_named else path

        kind = _Record if isinstance(container, dict) else _ListRecord
        read, restore = functools.partial(stored, container), functools.partial(refill, container)
        record = self._containers[id(container)] = kind(container, read, restore, path_of, is_namespace)
        self._records.append(record)
        return record.before

    def keep_place(self, place: Place) -> None:
        """Keeps one value, such as a global, a class attribute, a slot or a cell."""
        record = _Record(place.owner, lambda: {place.keys[0]: place.held()}, None, lambda _: place.path, True)
        self._records.append(record)

    def keep_class_of(self, path: str, instance: Any) -> None:
        def restore(before: list[type]) -> None:
            set_attribute(instance, "__class__", before[0])

        self._keep_whole(_ListRecord(instance, lambda: [type(instance)], restore, lambda _: path))

    def keep_gains(self, path: str, owner: Any, is_assigned: Callable[[str], bool]) -> None:
        """Notices the attributes that code adds to a class or a Python module, with no copy of the rest."""
        namespace = vars(owner)
        names = frozenset(namespace)

        def gained() -> dict[str, Any]:
            return {name: namespace[name] for name in filter(is_assigned, namespace.keys() - names)}

        holder = owner if isinstance(owner, type) else namespace
        self._records.append(_Record(holder, gained, None, functools.partial(joined, path), is_named=True))

    def keep_array(self, path: str, part: Any, whole: Any) -> bytes:
        """Takes a snapshot of `part`, which is the array `whole` or a view of it, and returns its bytes."""
        restore = functools.partial(_refill_array, part)
        self._records.append(record := _ListRecord(whole, lambda: [bytes_of(part)], restore, lambda _: path))
        return record.before[0]

    def keep_generator(self, path: str, generator: Any) -> None:
        self._keep_whole(_GeneratorRecord(generator, *_state_accessors(generator), lambda _: path))

    def _keep_whole(self, record: _Record) -> None:
        self._records.append(record)
        self.allow_write(record.holder)


def _is_fake(value: Any) -> bool:
    return issubclass(type(value), FakeTensor)


def _state_accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """Functions that get and set a random generator's state, in a form whose `repr` leaves nothing out."""
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.RandomState):
        return lambda: tuple(np.asarray(x).tolist() for x in generator.get_state()), generator.set_state
    bits = generator.bit_generator
    return lambda: bits.state, functools.partial(setattr, bits, "state")


def _refill_array(part: Any, before: list[bytes]) -> None:
    if isinstance(part, np.ndarray):
        np.copyto(part, np.frombuffer(before[0], part.dtype).reshape(part.shape))
    else:
        part[:] = array.array(part.typecode, before[0]) if isinstance(part, array.array) else before[0]


def refill(container: dict[Any, Any] | set[Any] | list[Any] | deque[Any], contents: Any) -> None:
    builtin = builtin_of(container)
    builtin.clear(container)
    if isinstance(container, dict):
        for key, value in contents.items():
            builtin.__setitem__(container, key, value)
    elif isinstance(container, set):
        builtin.update(container, contents)
    else:
        builtin.extend(container, contents)
