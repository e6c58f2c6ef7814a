"""States the facts that a use of a place calls for, down through the containers that it holds."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType
from typing import Any

from .. import facts
from ..facts import Fact
from ..python.bytecode import WHOLE, WRITES, Use, UseKind, is_key
from ..python.expressions import HashableSlice
from ..python.introspection import (
    ABSENT,
    CONTAINERS,
    NUMBERS,
    SETTINGS,
    are_atoms,
    flattened,
    has_attributes,
    is_atom,
    is_customized,
    is_frozen,
    is_held_by_place,
    is_named_tuple,
    is_plain,
    stored,
)
from ..python.places import Accessor, Place
from ..writes.journal import Journal

# A plain container with more entries is compared by `==`, which is far quicker than a fact for each.
LONG = 256
# Only the entries of these matter, so another container may take the place of one.
_REPLACEABLE = (dict, defaultdict, list, tuple, deque, set)
# Those in which a constant subscript, or `get`, touches nothing but that entry.
_SUBSCRIPTED = (dict, list, tuple, deque, OrderedDict, defaultdict)
_HASHED = (dict, OrderedDict, defaultdict, set, frozenset)
_STORE: Use = (UseKind.STORE,)
_BUILT_IN = frozenset({*_SUBSCRIPTED, *_HASHED})


class ValueFacts:
    """Facts describe each container as it was when first seen, whatever the objective has done to it since.

    `found(path, value, use)` is called for the objects and strings that turn up. The `symbolic` places hold
    numbers that are inputs of the program.
    """

    def __init__(
        self, journal: Journal, found: Callable[[str, Any, Use], None], symbolic: Sequence[Place]
    ) -> None:
        self._journal, self._found = journal, found
        self._facts: dict[tuple[Any, ...], Fact] = {}
        self.uses: dict[Place, set[Use]] = defaultdict(set)
        # By `id`, the first place in which each mutable container was found. Its entries' facts use that.
        self._homes: dict[int, Place] = {}
        self.origins: dict[int, Place] = {}  # by `id`, the first place from which each value was read
        self._used: set[int] = set()  # the `id` of each container that code has used
        self._clearable: dict[int, tuple[Place, Any]] = {}  # those whose only use so far is `clear()`
        self._identified: dict[Place, Any] = {}  # the objects into which code has not looked from there
        self._read_whole: set[tuple[Place, Use]] = set()
        self.containers: dict[Place, Any] = {}  # the replaceable ones, as they were first found
        self.builtins: dict[Place, Any] = {}  # the functions written in C that it has found
        self._symbolic = set(symbolic)
        self._symbolic_locations = {place.location(): place for place in symbolic}
        self._symbolic_holders = {x.parent() for place in symbolic for x in place.prefixes()}
        for place in symbolic:
            self._claim(place)

    def facts(self, has_visited: Callable[[Any], bool]) -> list[Fact]:
        """An object that is only tested for `None`, or passed to a host function, may give way to another."""
        counts = Counter(map(id, self._identified.values()))
        for place, value in self._identified.items():
            is_replaceable = counts[id(value)] == 1 and not has_visited(value)
            self.state(
                *((facts.Class, place, type(value)) if is_replaceable else (facts.Holds, place, value))
            )
        return list(self._facts.values())

    def home_of(self, container: Any) -> Place | None:
        return self._homes.get(id(container))

    def state(self, kind: type[Fact], place: Place, value: Any = None, **more: Any) -> None:
        if (kind, place) not in self._facts:
            self._facts[kind, place] = kind(place.path, place, value=value, **more)

    def _claim(self, place: Place) -> None:
        """Makes a symbolic number's place the first for its containers, so that aliases are guarded."""
        for prefix in place.prefixes():
            holder = prefix.parent()
            container = holder.held()
            if isinstance(container, dict | list | deque):
                self._home(holder, container)
                if holder.keys:
                    self._journal.keep_container(holder.path, container)
        self.state(facts.Number, place)

    def _home(self, place: Place, container: Any) -> Place:
        """The first place of the container. Any other must go on holding the same object."""
        home = self._homes.setdefault(id(container), place)
        if home != place:
            self._facts.setdefault((facts.Same, place, home), facts.Same(place.path, place, home))
        return home

    def read(self, place: Place, value: Any, use: Use, table: Place | None = None) -> None:
        """Code makes `use` of `value`, which it finds in `place`."""
        uses = self.uses[place]
        if use in uses or place in self._symbolic:
            return
        if uses == {_STORE} and place.held() is not value:
            return  # the objective has already overwritten it, so this is a use of a value of its own
        if self._symbolic and type(value) in NUMBERS and place.location() in self._symbolic_locations:
            # It is an alias of a symbolic number's place, as `rates[-1]` is of `rates[0]` in a list of one.
            self.state(facts.Same, place, key=self._symbolic_locations[place.location()])
            return
        if use == (UseKind.CALL,) and not callable(value) and (is_atom(value) or type(value) in CONTAINERS):
            return  # it is a method of some other object that has the same name
        uses.add(use)
        if use != _STORE:
            self.origins.setdefault(id(value), place)
        is_replaceable = type(value) in _REPLACEABLE or is_named_tuple(value)
        if value is ABSENT:
            self.state(facts.Unset, place, place)
        elif is_replaceable and not self._is_constant(place, value, use):
            self.containers[place] = value
            self.state(facts.Class, place, type(value))
            self._found(place.path, type(value), WHOLE)
            if (name := SETTINGS.get(type(value))) is not None:
                self.state(facts.Setting, place, getattr(value, name), key=name)
                self._found(place.path, getattr(value, name), WHOLE)
            self.read_entries(place, value, use)
        elif use == (UseKind.IDENTIFY,) and place.keys and not (is_atom(value) or is_held_by_place(value)):
            self._identified[place] = value
        else:
            self.state(facts.Holds, place, value, table=table)
            if use == _STORE:
                return
            self._found(place.path, value, use)
            if type(value) is BuiltinFunctionType and place.is_writable():
                self.builtins[place] = value

    def _is_constant(self, place: Place, value: Any, use: Use) -> bool:
        """Whether `value` is a tuple for which one fact is enough."""
        is_subscripted = bool(use) and not isinstance(use[0], UseKind)
        return (
            type(value) is tuple
            and not is_subscripted
            and place not in self._symbolic_holders
            and is_frozen(value)
        )

    def read_entries(self, place: Place, container: Any, use: Use) -> None:
        first: Any = use[0] if use else None
        kind = type(container)
        if first is not UseKind.IDENTIFY and self._is_cleared_first(place, container, first):
            return
        if kind in _BUILT_IN and first in (UseKind.IDENTIFY, UseKind.MEASURE):
            self.uses[place].add(use)
            if first is UseKind.MEASURE:
                self.state(facts.Length, place, len(self._journal.first_contents(container)))
            return
        if isinstance(container, tuple | frozenset):
            contents = stored(container)
        else:
            contents = self._journal.keep_container(place.path, container)
            place = self._home(place, container)
            self._allow_writes(container, use)
        self.uses[place].add(use)
        if first is UseKind.APPEND and kind is list:
            return
        is_slice = type(first) is HashableSlice and first.step != 0
        if use[1:] == (UseKind.CONTAIN,) and kind in _HASHED:
            self._state_membership(place, first, first in contents)
        elif _takes_one_entry(use) and kind in _SUBSCRIPTED:
            if kind is defaultdict and first in contents:
                self._state_membership(place, first, True)
            self.read(place.entry(first), _entry(contents, first), use[1:])
        elif is_slice and kind in (list, tuple) and len(contents) > LONG:
            self.state(facts.Length, place, len(contents))
            for position in range(len(contents))[slice(*first)]:
                self.read(place.entry(position), contents[position], WHOLE)
        else:
            self._read_all(place, container, contents, _STORE if use == _STORE else WHOLE)

    def _is_cleared_first(self, place: Place, container: Any, use: UseKind | None) -> bool:
        """Whether this use sees nothing of the old contents, as it is `clear()` or comes after that."""
        is_first_use = id(container) not in self._used
        self._used.add(id(container))
        if is_first_use and use is UseKind.CLEAR and type(container) in (list, dict, set):
            self._journal.keep_container(place.path, container)
            self._journal.allow_write(container)
            self._clearable[id(container)] = self._home(place, container), container
            return True
        if id(container) in self._clearable:
            self._decide_clearing(*self._clearable.pop(id(container)))
        is_cleared = self._journal.is_refilled(container)
        if is_cleared:
            self._home(place, container)  # which guards an alias
        return is_cleared

    def _decide_clearing(self, place: Place, container: Any) -> None:
        """`clear()` may have been called on another container of that name. An empty one does not show it."""
        contents = self._journal.first_contents(container)
        if not container:
            self._journal.note_refill(container)
        if container or not contents:
            self._read_all(place, container, contents, _STORE)

    def decide_clearings(self) -> None:
        """Call it before asking the journal for its changes."""
        while self._clearable:
            self._decide_clearing(*self._clearable.popitem()[1])

    def _state_membership(self, place: Place, key: Any, is_member: bool) -> None:
        kind = facts.Has if is_member else facts.Lacks
        self._facts.setdefault((kind, place, key), kind(place.path, place, value=key))

    def _allow_writes(self, container: Any, use: Use) -> None:
        """Tells the journal which entries this use may write."""
        is_subscripted, writes_entry = bool(use) and is_key(use[0]), use[1:] in WRITES
        only_reads = is_subscripted or use in ((UseKind.READ,), (UseKind.COMPARE,))
        reading_writes_nothing = type(container) in _BUILT_IN - {defaultdict}
        if type(container) is dict and is_subscripted and writes_entry:
            self._journal.allow_write(container, use[0])
        elif writes_entry or not (only_reads and reading_writes_nothing):
            self._journal.allow_write(container)

    def pin_containers(self) -> None:
        """Guards the identity of each container, for code that tells one from an equal one."""
        for place, container in self.containers.items():
            if place.held() is container:
                self.state(facts.Holds, place, container)

    def _read_all(self, place: Place, container: Any, contents: Any, use: Use) -> None:
        """With a `use` that stores, it leads to no object. The facts tell that an equal one is stored."""
        is_set = isinstance(container, set | frozenset)
        kind: type[Fact]
        if is_set:
            kind, shape = facts.KeysOrLength, contents
        elif is_customized(container):
            kind, shape = facts.KeysOrLength, facts.keys_or_length(contents)
        elif isinstance(contents, dict):
            kind, shape = facts.Order, list(contents)
        else:
            kind, shape = facts.Length, len(contents)
        if (place, use) in self._read_whole:
            return
        self._read_whole.add((place, use))
        if not contents and type(container) in _BUILT_IN:
            self.state(facts.Length, place, 0)
            return
        if (is_set or len(contents) > LONG) and type(container) in _REPLACEABLE and is_plain(container):
            self.state(facts.Length, place, len(contents))
            self._state_contents(place, contents)
            self.search_plain(place.path, contents)
            return
        self.state(kind, place, shape)
        for member in shape if isinstance(shape, list) and use != _STORE else ():
            if not is_atom(member) or has_attributes(member):
                self._found(f"a member of {place.path}", member, WHOLE)
        if is_set:
            self.search_plain(place.path, list(filter(is_atom, contents)))
            return
        if is_customized(container):
            place = Place(place.path, container, accessor=Accessor.STORED)
        for key, value in contents.items() if isinstance(contents, dict) else enumerate(contents):
            self.read(place.entry(key), value, use)

    def _state_contents(self, place: Place, contents: Any) -> None:
        if not isinstance(contents, dict) and are_atoms(contents):
            self.state(facts.Atoms, place, contents)
        else:
            is_flat = isinstance(contents, dict) and are_atoms(contents.values())
            self.state(facts.Contents, place, flattened(contents), table=place if is_flat else None)

    def search_plain(self, path: str, contents: Any) -> None:
        """Finds the strings and enum members in a plain container, and journals the containers in it."""
        values = contents.values() if isinstance(contents, dict) else contents
        if NUMBERS.issuperset(map(type, values)):
            return
        for value in values:
            if type(value) is str or (is_atom(value) and has_attributes(value)):
                self._found(path, value, WHOLE)
            elif isinstance(value, tuple | frozenset):
                self.search_plain(path, value)
            elif not is_atom(value):
                self._journal.allow_write(value)
                self.search_plain(path, self._journal.keep_container(f"{path}[...]", value))


def _takes_one_entry(use: Use) -> bool:
    return (
        bool(use) and is_key(use[0]) and type(use[0]) is not HashableSlice and use[1:] != (UseKind.CONTAIN,)
    )


def _entry(contents: Any, key: Any) -> Any:
    try:
        return contents[key]
    except (LookupError, TypeError):
        return ABSENT
