"""Walks from an objective's roots to the objects that its code can reach, by the names that the code uses."""

import argparse
import contextlib
import contextvars
import functools
import gc
import os
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ...support.private.autograd import gradient_hooks
from ...support.private.dispatch import without_function_modes
from ...support.private.objects import (
    GLOBAL_MODULE_HOOKS,
    MODULE_HOOK_OPTIONS,
    MODULE_HOOKS,
    MODULE_MEMBERS,
    dict_version,
)
from .. import purity
from ..facts import Class, ContextValue, Empty, Fact, Holds, Keys, Order, Unpatched
from ..python import origins
from ..python.bytecode import WHOLE, Scope, Use, UseKind, names_in, summarize, with_nested
from ..python.hidden_fields import methods_of, parts_of, settable_in_c, slots_of
from ..python.introspection import (
    ABSENT,
    CONTAINERS,
    NO_NAMESPACE,
    NUMBERS,
    class_dict,
    has_attributes,
    is_atom,
    is_frozen,
    namespace_of,
)
from ..python.places import Accessor, Place, joined
from ..writes.journal import Journal
from .arrays import ARRAYS, Arrays
from .caches import Cache, CachedFunction, results_of
from .references import References
from .value_facts import LONG, ValueFacts

OnModule = Callable[[nn.Module], None]

_BOOKKEEPING = frozenset({*MODULE_HOOKS, *MODULE_HOOK_OPTIONS, *MODULE_MEMBERS})
# There are many of these, and few have attributes. So no fact says that one still has none.
_RARELY_ANNOTATED = (torch.Tensor, types.FunctionType, types.MethodType, OrderedDict)
# The packages whose methods read an object's attributes on the user's behalf, as `UserDict` reads `data`.
_STATEFUL = sys.stdlib_module_names - {"logging", "random"} | {"numpy"}
# Marks a name that the user's code uses. Torch's layers use `size` and `data` too, but on tensors alone.
BY_USER = "by user"
_IN_TEXT = "in a string"
_OPEN: Use = (UseKind.OPEN,)
_RECORDS = (types.SimpleNamespace, argparse.Namespace)  # whose `==` and `repr` read every attribute


class Walker:
    """Collects facts and a `journal` of all that it reaches. Its work is queued, and `explore` does it."""

    def __init__(
        self, roots: Mapping[str, Any], on_module: OnModule | None, symbolic: Sequence[Place]
    ) -> None:
        self.journal = Journal(self._is_assigned)
        self.value_facts = ValueFacts(self.journal, self.find, symbolic)
        self.refusals: list[str] = []
        self.assigns_by_name = False  # whether code may assign to attributes that it does not name
        self.locks: list[str] = []  # the paths of those that it has come across
        self.variables: dict[contextvars.ContextVar[Any], str] = {}  # the path of each
        self.caches: list[Cache] = []  # the cached functions that it has come across
        self.on_python_module: Callable[[str, types.ModuleType, Use], None] = lambda *found: None
        self._on_module = on_module
        self._facts: list[Fact] = []
        self.references = References()
        self._due: deque[Callable[[], object]] = deque()
        self._visited: dict[int, Any] = {}
        self._paths: dict[int, str] = {}
        self._opened: set[int] = set()
        self._first_values: dict[Place, Any] = {}
        self.arrays = Arrays(self.journal)
        self.functions: set[types.CodeType] = set()  # the code of those that it has come across
        self._patchable: dict[Place, None] = {}
        self._context = contextvars.copy_context()
        for name in GLOBAL_MODULE_HOOKS:
            self._hooks(Place("a global module hook", vars(torch_module), (name,)))
        tensors = class_dict(torch.Tensor)
        self._facts.append(Unpatched("torch.Tensor", tensors, dict(tensors), dict_version(tensors)))
        for path, root in roots.items():
            self.later(self.find, path, root)

    def facts(self) -> list[Fact]:
        """All facts. Ask after the trace, during which we replace some of torch's functions."""
        unpatched = [Holds(x.path, x, value=x.held(), table=_table_of(x.owner)) for x in self._patchable]
        return [*self.value_facts.facts(self.has_visited), *self._facts, *self.arrays.facts, *unpatched]

    def state(self, fact: Fact) -> None:
        self._facts.append(fact)

    def has_visited(self, value: Any) -> bool:
        return id(value) in self._visited

    def is_known(self, value: Any) -> bool:
        """Whether `value` is older than the trace. The journal would tell of a write to it."""
        return self.has_visited(value) or self.journal.has(value) or id(value) in self.value_facts.origins

    def holders(self) -> list[Place]:
        """A place for each object that it has reached. One that no name leads to gets a place of its own."""
        places = [place for place in self.value_facts.uses if place.keys]
        placed = {id(place.held()) for place in places}
        return [
            *places,
            *(Place(self._paths[key], x) for key, x in self._visited.items() if key not in placed),
        ]

    def _is_assigned(self, name: str) -> bool:
        is_cell = name in ("cell_contents", "__code__", "__defaults__", "__kwdefaults__")
        is_stored = self.references.is_assigned(name) or self.references.is_assigned((Scope.GLOBAL, name))
        return is_cell or is_stored or self.assigns_by_name or (_IN_TEXT, name) in self.references

    def has_work(self) -> bool:
        return bool(self._due)

    def explore(self) -> None:
        with without_function_modes():  # unseen by the tracer
            while self._due:
                self._due.popleft()()

    def later(self, work: Callable[..., object], *arguments: Any) -> None:
        self._due.append(functools.partial(work, *arguments))

    def follow(self, name: Any, work: Callable[..., object], *arguments: Any) -> None:
        """Has `work(*arguments, use)` done for each use of a name, or when a code object runs."""
        self.references.follow(name, functools.partial(self.later, work, *arguments))

    # What the code that runs asks for.

    def note_attribute(self, name: str, use: Use = WHOLE, by_user: bool = True) -> None:
        """Code uses the attribute `name` of some object."""
        self.references.add(name, use)
        if by_user:
            self.references.add((BY_USER, name), use)

    def note_text(self, name: str, by_user: bool = True) -> None:
        self.references.add((_IN_TEXT, name))
        self.note_attribute(name, WHOLE, by_user)

    def find_functions_of(self, code: types.CodeType) -> None:
        """Finds a function by its code. This searches the whole process, so it is the last resort."""
        for function in gc.get_referrers(code):
            if type(function) is types.FunctionType and function.__code__ is code:
                self.find(code.co_name, function)

    def probe(self, owner: Any, name: str, use: Use) -> None:
        """Code uses an attribute of this very object, which may not have it."""
        self.note_attribute(name, use)
        namespace = namespace_of(owner)
        has_no_facts = issubclass(type(owner), _RARELY_ANNOTATED) and not namespace
        if has_no_facts and namespace is not NO_NAMESPACE and self.has_visited(owner):
            place = Place(joined(self._paths[id(owner)], name), namespace, (name,))
            if not hasattr(type(owner), name):
                self.later(self.value_facts.read, place, ABSENT, use)

    def open(self, value: Any) -> None:
        """Code reads all the attributes of `value`."""
        if self.has_visited(value) and id(value) not in self._opened:
            self._opened.add(id(value))
            self.later(self._open, self._paths[id(value)], value)

    def find(self, path: str, value: Any, use: Use = WHOLE) -> None:
        """Code can get at `value`."""
        if type(value) is str:
            for name in names_in(value):
                self.note_text(name)
        is_only_a_value = is_atom(value) and not has_attributes(value) and type(value) is not np.void
        if is_only_a_value or value is os.environ:  # whose queries `Calls` guards
            return
        if cause := purity.why_unguardable(value, use):
            self.refusals.append(f"it uses {path}, {cause}")
            return
        if issubclass(type(value), ARRAYS):
            self.later(self.arrays.read, path, value, use)
        if id(value) not in self._visited:
            self._visited[id(value)], self._paths[id(value)] = value, path
            self.later(self._visit, path, value)
        if issubclass(type(value), types.ModuleType):
            self.later(self.on_python_module, path, value, use)
        if issubclass(type(value), CONTAINERS):
            self.later(self._container, path, value, use)
        if use == _OPEN or (use == (UseKind.COMPARE,) and issubclass(type(value), _RECORDS)):
            self.open(value)

    # The places that names lead to.

    def read(self, place: Place, use: Use) -> None:
        """Code makes `use` of a global, a class attribute, a slot or a cell."""
        if place not in self._first_values:
            self._first_values[place] = place.held()
            self.journal.keep_place(place)
        self.value_facts.read(place, self._first_values[place], use)

    def _attribute(self, path: str, namespace: Any, name: str, value: Any, use: Use) -> None:
        self.value_facts.read(Place(joined(path, name), namespace, (name,)), value, use)

    def torch_member(self, place: Place, use: Use) -> None:
        self._patchable[place] = None
        self.find(place.path, place.held(), use)

    def _class_attribute(self, kind: type, name: str, use: Use) -> None:
        place = Place(joined(kind.__name__, name), kind, (name,), Accessor.CLASS)
        is_setting = use == (UseKind.STORE,) or type(place.held()) in NUMBERS
        if origins.is_layer_class(kind) and not is_setting:
            self.torch_member(place, use)
        else:
            self.read(place, use)

    # Each kind of object.

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            return None
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, purity.GENERATORS):
            return self._generator(path, value)
        if kind in purity.LOCKS:
            self.locks.append(path)
        elif kind is types.FunctionType:
            self.functions.add(value.__code__)
            self.follow(value.__code__, self._function, value)
            if origins.is_library(value.__code__.co_filename):
                return None
        elif kind is CachedFunction:
            self._cached_function(path, value)
        elif kind is contextvars.ContextVar:
            self._facts.append(ContextValue(path, value, value=self._context.get(value, ABSENT)))
            self.variables[value] = path
            self.find(path, self._context.run(_value_of, value))
        for part in parts_of(value):
            self.find(path, part)
        return self._instance(path, value)

    def _generator(self, path: str, generator: Any) -> None:
        """Journals a random generator. That shows a draw, but not a seeding that changes nothing."""
        if not isinstance(generator, random.SystemRandom):  # which has no state
            self.journal.keep_generator(path, generator)
        for name in purity.GENERATOR_STATE:
            self.follow((BY_USER, name), self._generator_state, path, name)

    def _generator_state(self, path: str, name: str, use: Use) -> None:
        if use == (UseKind.CALL,) or name == "bit_generator":
            self.refusals.append(f"it uses the state of {path}")

    def _container(self, path: str, container: Any, use: Use) -> None:
        if is_frozen(container):
            self.value_facts.search_plain(path, container)
        else:
            self.value_facts.read_entries(Place(path, container), container, use)

    def watch_for_gains(self, path: str, owner: Any) -> None:
        """Guards a class or a Python module against gaining an attribute that code looks for."""
        namespace = class_dict(owner) if isinstance(owner, type) else vars(owner)
        references = self.references

        def is_wanted(name: str) -> bool:
            if name.startswith("__"):  # Python keeps notes under such names, and calls methods by them
                return callable(namespace.get(name))
            return name in references

        self._facts.append(Keys.of(path, namespace, is_wanted, Place(path, namespace)))
        self.journal.keep_gains(path, owner, lambda name: references.is_assigned((BY_USER, name)))

    def _class(self, kind: type) -> None:
        for base in kind.__mro__[1:]:
            self.find(base.__name__, base)
        self.find(type(kind).__name__, type(kind))
        if purity.is_written_in_c(kind):
            return
        package = origins.package_of(kind)
        is_users = not origins.is_library_module(str(kind.__module__))
        if is_users or origins.is_layer_class(kind):
            self.watch_for_gains(kind.__name__, kind)
            for name, member in list(vars(kind).items()):
                self._class_member(kind, name, member, is_users)
        elif package in _STATEFUL or (package == "torch" and not origins.is_seen_by_tracer(kind)):
            for code in methods_of(kind):
                self.follow(code, self._library_method, code, package != "torch")

    def _class_member(self, kind: type, name: str, member: Any, is_users: bool) -> None:
        """Guards a method once its code runs, and a user's ordinary member also once it is named."""
        is_method = isinstance(member, types.FunctionType)
        for function in (member,) if is_method else parts_of(member):
            if isinstance(function, types.FunctionType):
                self.follow(function.__code__, self._class_attribute, kind, name)
        is_special = name.startswith("__") and name != "__match_args__"
        if not is_special and (is_users or not is_method):
            self.follow(name, self._class_attribute, kind, name)

    def _library_method(self, code: types.CodeType, by_user: bool, _: Use) -> None:
        for part in with_nested(code):
            for reference in summarize(part).references:
                if reference.scope is Scope.ATTRIBUTE:
                    self.note_attribute(reference.name, reference.within(None).use, by_user)

    def _function(self, function: types.FunctionType, _: Use) -> None:
        is_users = not origins.is_library_code(function.__code__, function.__globals__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._visited[id(cell)], self._paths[id(cell)] = cell, name
            if name == "__class__":
                continue
            place = Place(name, cell, ("cell_contents",), Accessor.ATTRIBUTE)
            if is_users:
                self.follow((Scope.CELL, name), self.read, place)
            else:
                self.read(place, WHOLE)
        if is_users:  # a notebook's autoreload replaces these in place
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                place = Place(joined(function.__name__, name), function, (name,), Accessor.ATTRIBUTE)
                if place.held() is not None:  # a default that comes later changes no call that works now
                    self.read(place, WHOLE)

    def _cached_function(self, path: str, function: Any) -> None:
        """Follows the function and its cached results, which code can reach as it can a global."""
        self.caches.append(Cache(path, function))
        self.find(path, function.__wrapped__)
        are_many = function.cache_info().currsize > LONG
        for result in results_of(function):
            if not (are_many and is_frozen(result)):
                self.find(f"{path}(...)", result)

    def _instance(self, path: str, value: Any) -> None:
        kind = type(value)
        self.find(path, kind)
        if issubclass(kind, torch.Tensor):
            for hooks in filter(None, gradient_hooks(value)):
                self.find(f"a hook of {path}", hooks)
        for place in slots_of(path, value):
            self.follow(place.keys[0], self.read, place)
        for place in settable_in_c(path, value):
            self.follow((BY_USER, place.keys[0]), self.read, place)
        namespace = namespace_of(value)
        if namespace is NO_NAMESPACE:
            return
        attributes = self.journal.keep_container(path, namespace, is_namespace=True)
        if not attributes and issubclass(kind, _RARELY_ANNOTATED):
            return
        self._facts.append(Class(path, value, value=kind))
        self.journal.keep_class_of(path, value)
        self._facts.append(Keys.of(path, namespace, self.references.__contains__))
        if issubclass(kind, nn.Module):
            self._module(path, value)
        from_torch = any(origins.package_of(base) == "torch" for base in kind.__mro__)
        for name in _own_names(value, attributes):
            wanted = name if from_torch else (BY_USER, name)
            self.follow(wanted, self._attribute, path, namespace, name, attributes[name])

    def _open(self, path: str, value: Any) -> None:
        if issubclass(type(value), type | types.ModuleType):
            for name in [name for name in vars(value) if name != "__builtins__"]:
                self.note_attribute(name)
            return
        for place in slots_of(path, value):
            self.read(place, WHOLE)
        namespace = namespace_of(value)
        if namespace is not NO_NAMESPACE:
            attributes = self.journal.keep_container(path, namespace, is_namespace=True)
            self.journal.allow_write(namespace)
            self.value_facts.state(Order, Place(path, namespace), list(attributes))
            for name in _own_names(value, attributes):
                self._attribute(path, namespace, name, attributes[name], WHOLE)

    def _module(self, path: str, module: nn.Module) -> None:
        if self._on_module:
            self._on_module(module)
        if isinstance(module, torch.jit.ScriptModule):
            self.refusals.append(f"{path} is a TorchScript module, whose attributes cannot be guarded")
            return
        for name in MODULE_HOOKS:
            self._hooks(Place(f"a hook of {path}", vars(module), (name,)))
        for name in MODULE_MEMBERS:
            self._members(Place(path, vars(module), (name,)))

    def _hooks(self, place: Place) -> None:
        if hooks := place.held():
            self.value_facts.read(place, hooks, WHOLE)
        else:
            self._facts.append(Empty(place.path, place))

    def _members(self, place: Place) -> None:
        """Guards a module's table of parameters, buffers or children."""
        table = place.held()
        members = self.journal.keep_container(place.path, table, is_namespace=True)
        self.journal.allow_write(table)
        if not members:
            self._facts.append(Empty(place.path, place))
            return
        versioned = place if type(table) is dict else None  # an OrderedDict's order is not in its version
        self._facts.append(Holds(place.path, place, value=table, table=versioned))
        self._facts.append(Order(place.path, table, value=list(members), table=versioned))
        for name, member in members.items():
            self.value_facts.read(Place(joined(place.path, name), table, (name,)), member, WHOLE, versioned)


def _table_of(owner: Any) -> Place | None:
    """The namespace of one of torch's classes. It is seldom written, so its version covers its facts."""
    is_torchs = isinstance(owner, type) and origins.is_layer_class(owner)
    return Place(owner.__name__, class_dict(owner)) if is_torchs else None


def _own_names(value: Any, attributes: Mapping[str, Any]) -> list[str]:
    skipped = _BOOKKEEPING if issubclass(type(value), nn.Module) else frozenset()
    if issubclass(type(value), contextlib.ContextDecorator):  # each call of what it decorates makes a new one
        skipped |= {"gen"}
    if issubclass(type(value), functools.cached_property):  # which takes it only around a write of its own
        skipped |= {"lock"}
    return [name for name in attributes if name not in skipped]


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return None
