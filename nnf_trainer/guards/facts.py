"""Facts: the conditions on Python values under which a trace is valid, with a class for each kind.

Each has a quick test, which runs before every call and may fail needlessly, as when a number is replaced by
an equal one. `renew` then decides, and updates the fact so that the quick test passes again.
"""

import functools
import reprlib
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar

import torch

from ..frontend.autograd.gradient_hooks import hook_tables
from ..support.private.autograd import GRADIENT_HOOKS, gradient_hooks
from ..support.private.objects import dict_version
from .python.introspection import (
    ABSENT,
    NUMBERS,
    are_identical,
    bytes_of,
    equivalent,
    flattened,
    is_atom,
    is_frozen,
    is_plain,
    stored,
)
from .python.places import Place
from .python.structure import metadata_of


def keys_or_length(container: Any) -> Any:
    """The keys of a dict, the members of a set, or the length of a sequence, whatever its class overrides."""
    contents = stored(container)
    return list(contents) if isinstance(container, dict | set | frozenset) else len(contents)


# The names that the tests of facts may use.
TEST_GLOBALS = {"ABSENT": ABSENT, "NUMBERS": NUMBERS}
TEST_GLOBALS |= {"metadata_of": metadata_of, "keys_or_length": keys_or_length, "version": dict_version}
TEST_GLOBALS |= {"are_identical": are_identical, "bytes_of": bytes_of, "flattened": flattened}


@functools.cache
def _as_function(test: str) -> Callable[[Any, Any, Any], Any]:
    return eval(
        "lambda owner, key, value: " + test.format(owner="owner", key="key", value="value"), TEST_GLOBALS
    )


def _held(operand: Any) -> Any:
    return operand.held() if type(operand) is Place else operand


def _is_as_good(old: Any, new: Any) -> bool:
    """Whether `new` can replace `old`. An equal list cannot, as other facts watch the old one's entries."""
    return (is_frozen(new) or type(new) is MethodType) and equivalent(old, new)


@dataclass(eq=False, slots=True)
class Fact:
    """Something true of `owner`. Each kind gives the Python expression that tests it quickly.

    An `owner` or `key` that is a `Place` means whatever is held there at the time of the test.
    """

    test: ClassVar[str]
    complaint: ClassVar[str] = "{} changed"  # says how it broke, given the path
    usual_cost: ClassVar[int] = 1
    path: str  # how the user would name it
    owner: Any
    key: Any = None
    value: Any = None
    table: Place | None = None  # a seldom written dict: while its version stays, the fact needs no test

    def holds(self) -> bool:
        with suppress(Exception):  # a test that raises has failed
            if _as_function(self.test)(_held(self.owner), _held(self.key), self.value):
                return True
        return self.renew()

    def renew(self) -> bool:
        """Called when the test fails. If the change is harmless, adopts it and returns true."""
        return False

    def change(self) -> str:
        return self.complaint.format(self.path)

    def cost(self) -> int:
        """About how many values the test compares."""
        return self.usual_cost


class Holds(Fact):
    """A place holds the same object, or one that is as good."""

    test = "{owner} is {value}"

    def current(self) -> Any:
        return self.owner.held()

    def renew(self) -> bool:
        new = self.current()
        if not _is_as_good(self.value, new):
            return False
        self.value = new
        return True

    def change(self) -> str:
        old, new = self.value, self.current()
        if not is_plain([old, new]) or equivalent(old, new):
            return f"{self.path} was replaced"
        return f"{self.path} changed from {reprlib.repr(old)} to {reprlib.repr(new)}"


class Unset(Fact):
    """The place `value` holds nothing."""

    test = "{value}.held() is ABSENT"
    complaint = "{} was set"


class Number(Fact):
    """A place holds an int or a float, which is an input of the program."""

    test = "type({owner}) in NUMBERS"
    complaint = "{} is no longer a number"


class Same(Fact):
    """Two places hold one object, so further facts about it are needed for only one of them."""

    test = "{owner} is {key}"
    complaint = "{} was replaced"


class Item(Fact):
    test = "{owner}[{key}] is {value}"


class Has(Fact):
    """A key is present. For a `defaultdict` this comes first, as a test of the entry would make one."""

    test = "{value} in {owner}"


class Attribute(Fact):
    test = "getattr({owner}, {key}, ABSENT) is {value}"


class Setting(Fact):
    """A container has the same `maxlen`, or the like."""

    test = "getattr({owner}, {key}) == {value}"


class Lacks(Fact):
    test = "{value} not in {owner}"


class NoGlobal(Fact):
    """A module has no global with a builtin's name, other than our own override `value`."""

    test = "{owner}.get({key}, {value}) is {value}"
    complaint = "{} was defined"


class Contents(Fact):
    """A set or a long container has the same plain values, which `value` lists."""

    test = "are_identical(flattened({owner}), {value})"

    def current(self) -> list[Any]:
        return flattened(container) if is_plain(container := _held(self.owner)) else []

    def renew(self) -> bool:
        new = self.current()
        if len(new) != len(self.value) or not all(map(_is_alike, self.value, new)):
            return False
        self.value = new
        return True

    def cost(self) -> int:
        return 2 if self.table else len(self.value)


class Atoms(Contents):
    """The same for a sequence or a set that holds no container, which is quicker to compare."""

    test = "are_identical({owner}, {value})"

    def current(self) -> list[Any]:
        return stored(_held(self.owner))


def _is_alike(old: Any, new: Any) -> bool:
    """Compares two entries of `flattened` lists. What a container holds comes later in the list."""
    return equivalent(old, new) if is_atom(old) or old is ABSENT else type(old) is type(new)


class ArrayType(Fact):
    """A NumPy array has the same shape, type and strides."""

    test = "({owner}.shape, {owner}.dtype, {owner}.strides) == {value}"


class Bytes(Fact):
    """An array, or a part of one, has the same bytes. A trace takes it as a constant."""

    test = "bytes_of({owner}) == {value}"

    def cost(self) -> int:
        return 1 + len(self.value) // 256


class Returns(Fact):
    """The function `owner`, which only asks about something, gives the same answer."""

    test = "{owner}() == {value}"
    usual_cost = 10

    @staticmethod
    def of(path: str, function: Callable[[], Any]) -> "Returns":
        return Returns(path, function, value=function())


class Metadata(Fact):
    """A place holds a value with the same metadata. It is for tensors whose elements are never read."""

    test = "metadata_of({owner}, {key}) == {value}"
    usual_cost = 40


class Empty(Fact):
    test = "not {owner}"


class Unhooked(Fact):
    """A weight has no gradient hook. Nor has its autograd node, whose tables are `key` and `value`."""

    test = " and ".join(
        [*(f"not {{owner}}.{table}" for table in GRADIENT_HOOKS), "not {key} and not {value}"]
    )
    complaint = "{} gained a hook"

    def __init__(self, path: str, weight: torch.Tensor) -> None:
        self._node = None  # a node lasts only while something holds it
        if weight.requires_grad:
            with torch.inference_mode(False), torch.enable_grad():
                self._node = torch.autograd.graph.get_gradient_edge(weight).node
        super().__init__(path, weight, *(hook_tables(self._node) if self._node else ()))


class Hooked(Unhooked):
    """The same, but that the weight itself has the hooks that it had."""

    test = "{owner}() and not {key} and not {value}"
    complaint = "the hooks of {} changed"

    def __init__(self, path: str, weight: torch.Tensor, hooks: list[Any]) -> None:
        super().__init__(path, weight)
        self.owner = lambda: are_identical(hooks_of(weight), hooks)


def hooks_of(weight: torch.Tensor) -> list[Any]:
    """Those of each kind, with `None` after the last."""
    return [hook for table in gradient_hooks(weight) for hook in (*(table or {}).values(), None)]


def hook_fact(path: str, weight: torch.Tensor, hooks: list[Any]) -> Fact:
    """That the weight has what `hooks_of` gave."""
    return Hooked(path, weight, hooks) if any(x is not None for x in hooks) else Unhooked(path, weight)


class Length(Fact):
    test = "len({owner}) == {value}"


class Order(Fact):
    """A dict has the same keys, in the same order."""

    test = "[*{owner}] == {value}"

    def cost(self) -> int:
        return 1 + len(self.value)


class KeysOrLength(Fact):
    """`Order` or `Length` for a set, or for a container whose class overrides the methods that they call."""

    test = "keys_or_length({owner}) == {value}"

    def cost(self) -> int:
        return 20 + (self.value if isinstance(self.value, int) else len(self.value))


class Class(Fact):
    test = "type({owner}) is {value}"
    complaint = "the class of {} changed"


class ContextValue(Holds):
    """A `ContextVar` holds the same object."""

    test = "{owner}.get(ABSENT) is {value}"

    def current(self) -> Any:
        return self.owner.get(ABSENT)


class Untouched(Fact):
    """Nothing has been written to a dict. That is quicker to tell than what it holds."""

    test = "version({owner}) == {value}"

    @staticmethod
    def of(path: str, table: dict[Any, Any]) -> "Untouched":
        return Untouched(path, table, value=dict_version(table))


class Unpatched(Untouched):
    """The namespace of a class has the same members, of which `key` is a copy."""

    complaint = "{} was patched"

    def renew(self) -> bool:
        names = self.owner.keys() | self.key.keys()
        changed = {name for name in names if self.owner.get(name) is not self.key.get(name)}
        if changed - {"__slotnames__", "__annotations__", "__annotations_cache__"}:  # Python's own notes
            return False
        self.value = dict_version(self.owner)
        return True


class _Names:
    """The names of a namespace, and its `version` when it last had them, which is quicker to compare."""

    __slots__ = ("names", "version")

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.version, self.names = dict_version(namespace), list(namespace)

    def are_in(self, namespace: Mapping[str, Any]) -> bool:
        version = dict_version(namespace)
        if is_same := [*namespace] == self.names:
            self.version = version
        return is_same


class Keys(Fact):
    """A namespace has gained no name that the trace looked for. `key` is (its names, a test for those)."""

    test = "version({owner}) == {value}.version or {value}.are_in({owner})"
    if sys.version_info >= (3, 13):  # an object keeps its values inline, and changes no version
        test = "[*{owner}] == {value}.names"
    complaint = "{} gained an attribute"

    @staticmethod
    def of(
        path: str, namespace: Mapping[str, Any], is_wanted: Callable[[str], bool], table: Place | None = None
    ) -> "Keys":
        seen = _Names(namespace)
        return Keys(path, namespace, (frozenset(seen.names), is_wanted), seen, table)

    def renew(self) -> bool:
        (before, is_wanted), seen = self.key, _Names(self.owner)
        if any(map(is_wanted, set(seen.names) - before)):
            return False
        self.value = seen
        return True
