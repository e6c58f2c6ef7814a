"""Resolves the names in a line of code, for a walker: globals, builtins, imports and modules' attributes."""

import builtins
import dataclasses
import functools
import math
import pickle
import random
import sys
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.nn.modules import module as torch_module

from ...frontend.scalars.symbolic_numbers import STATISTICS
from .. import purity
from ..facts import NoGlobal
from ..host_calls import is_host, results_to_come
from ..python import origins
from ..python.bytecode import WHOLE, WRITES, Line, Reference, Scope, Use, UseKind, summarize
from ..python.expressions import Expression
from ..python.introspection import ABSENT, is_named_tuple
from ..python.places import Place, joined
from .builtin_overrides import OVERRIDES, is_override
from .reachability import BY_USER, Walker

_ASSIGNERS = ("__setattr__", "__delattr__", "__set__", "delattr")
# Python's own, which nobody replaces.
_STANDARD_BUILTINS = frozenset(
    name
    for name, value in vars(builtins).items()
    if getattr(value, "__module__", None) in ("builtins", "io", "_io")
)
_DOTTED: Use = (UseKind.IDENTIFY,)  # of a library's module, whose attribute has a reference of its own
_IMPORTED = "imported"


class Scopes:
    def __init__(self, walker: Walker) -> None:
        self._walker, walker.on_python_module = walker, self._python_module
        self._modules: set[int] = set()  # the `id` of each Python module whose names are followed
        self._builtins: set[tuple[int, str]] = set()  # by the `id` of the globals behind which they are

    def note_line(
        self, code: types.CodeType, line: Line, frame: types.FrameType, by_user: bool, is_due: bool = False
    ) -> list[Reference]:
        """Follows the names in a line. If it `is_due` to run next, its subscripts can be evaluated.

        Returns the references that are to be given to `note_due` whenever the line runs again.
        """
        for text in sorted(line.strings):
            self._walker.note_text(text, by_user)
        variable = self.note_due(line.references, frame) if is_due else []
        for reference in line.references:
            if not is_due:
                self.note_reference(reference.within(None), frame.f_globals, by_user)
            if by_user and summarize(code).opens_anything:
                self.note_reference(reference._replace(use=(UseKind.OPEN,)), frame.f_globals, by_user)
            passes_on_a_name = code.co_name in _ASSIGNERS  # which passes on a name that it was given
            self._walker.assigns_by_name |= by_user and reference.name in _ASSIGNERS and not passes_on_a_name
        for name in _modules_meant(line.imports if by_user else set(), frame.f_globals.get("__package__")):
            self._walker.follow((_IMPORTED, name), self._imported_module, name)
            if name in sys.modules:
                self.note_import(name)
        return variable

    def note_due(self, references: Sequence[Reference], frame: types.FrameType) -> list[Reference]:
        """Follows references of the user's that are about to run. Returns those that may differ next time."""
        variable = []
        for reference in references:
            if reference.passed_to and is_host(reference.passed_to.value(frame)):
                self.note_reference(reference._replace(use=(UseKind.IDENTIFY,)), frame.f_globals, True)
            elif self._is_of_new_record(reference, frame):
                self._walker.note_attribute(reference.name, reference.within(frame).use, by_user=False)
            else:
                self.note_reference(reference.within(frame), frame.f_globals, by_user=True)
                if not any(type(part) is Expression for part in reference.use):
                    continue
            variable.append(reference)
        return variable

    def _is_of_new_record(self, reference: Reference, frame: types.FrameType) -> bool:
        """Whether it is a field of the batch or of a record that the objective made, and needs no guard."""
        if reference.maker and is_host(reference.maker.value(frame)):
            owners = results_to_come()
        else:
            owners = [reference.owner.value(frame) if reference.owner else ABSENT]
        are_records = all(is_named_tuple(x) or dataclasses.is_dataclass(type(x)) for x in owners)
        return are_records and not any(map(self._walker.is_known, owners))

    def note_reference(self, reference: Reference, namespace: dict[str, Any], by_user: bool) -> None:
        scope, name, use = reference.scope, reference.name, reference.use
        if scope is Scope.ATTRIBUTE:
            if library := _library_named(reference.receiver, namespace):
                use = _as_used(reference, vars(library).get(name))
                self._walker.later(
                    self._library_attribute, library, name, use, by_user, _is_in_layer(namespace)
                )
            else:
                self._walker.note_attribute(name, use, by_user)
        elif by_user and scope is Scope.CELL:
            self._walker.references.add((Scope.CELL, name), use)
        elif by_user and scope is Scope.NAMESPACE:
            self._namespace_entry(namespace, use)
        elif by_user:
            self._walker.references.add((Scope.GLOBAL, name), use)
            value = namespace.get(name, vars(builtins).get(name))
            self._walker.later(self._global, "", namespace, name, _as_used(reference, value))

    def _namespace_entry(self, namespace: dict[str, Any], use: Use) -> None:
        """Code makes `use` of `globals()`."""
        if use and type(name := use[0]) is str:
            self._walker.journal.allow_write(namespace, name)
            rest = (UseKind.IDENTIFY,) if use[1:] == (UseKind.CONTAIN,) else use[1:]
            self._walker.later(self._walker.read, Place(name, namespace, (name,)), rest)
        else:
            self._walker.refusals.append("it uses globals() with a key that cannot be told beforehand")

    def note_import(self, name: str, is_by_user: bool = False) -> None:
        self._walker.references.add((_IMPORTED, name))
        if is_by_user:
            self._walker.later(self._imported_module, name, WHOLE)

    def _imported_module(self, name: str, _: Use) -> None:
        self._walker.find(name, sys.modules.get(name))

    # Globals

    def _global(self, path: str, namespace: dict[str, Any], name: str, use: Use) -> None:
        if use not in WRITES and (name not in namespace or is_override(namespace, name)):
            self._builtin(namespace, name, use)
        elif origins.is_library_object(namespace.get(name)) and use not in WRITES:
            self._walker.find(joined(path, name), namespace[name], use)
        else:
            self._walker.read(Place(joined(path, name), namespace, (name,)), use)

    def _builtin(self, namespace: dict[str, Any], name: str, use: Use) -> None:
        if (id(namespace), name) not in self._builtins:
            self._builtins.add((id(namespace), name))
            self._walker.state(NoGlobal(name, namespace, name, OVERRIDES.get(name, ABSENT)))
        if name not in _STANDARD_BUILTINS:
            self._walker.read(Place(name, vars(builtins), (name,)), use)
        else:
            self._walker.find(name, vars(builtins)[name], use)

    def _library_attribute(
        self, module: types.ModuleType, name: str, use: Use, by_user: bool, is_in_layer: bool
    ) -> None:
        """Guards an attribute of a library's module. Users do patch torch's, as in `F.gelu = ...`."""
        value = vars(module).get(name)
        place = Place(f"{module.__name__}.{name}", vars(module), (name,))
        is_torchs = module.__name__.partition(".")[0] == "torch"
        if is_torchs and callable(value) and use not in WRITES:
            if by_user or is_in_layer:
                self._walker.torch_member(place, use)
        elif by_user and not _is_swapped(module, name):
            self._walker.references.add((Scope.GLOBAL, name), use)
            if module in (random, np.random) and name in purity.GENERATOR_STATE:
                self._walker.refusals.append(f"it uses the state of {module.__name__}")
            elif name in vars(module) or use in WRITES:
                self._global(module.__name__, vars(module), name, use)

    # Python modules that the walker comes across

    def _python_module(self, path: str, module: types.ModuleType, use: Use) -> None:
        is_library = origins.is_library_module(module.__name__)
        if id(module) in self._modules or (is_library and use == _DOTTED):
            return
        self._modules.add(id(module))
        if is_library:
            self._aliased_module(module)
        else:
            self._walker.watch_for_gains(path, module)
            for name in list(vars(module)):
                self._walker.follow(name, self._global, path, vars(module), name)

    def _aliased_module(self, module: types.ModuleType) -> None:
        """Code has a library's module in a variable or an attribute, so any name may be one of its."""
        if module is random or module is np.random:
            self._walker.find(module.__name__, module.random.__self__)
        for name in [name for name in vars(module) if not name.startswith("_")]:
            self._walker.follow((BY_USER, name), functools.partial(self._aliased_attribute, module, name))

    def _aliased_attribute(self, module: types.ModuleType, name: str, use: Use) -> None:
        """Guards a library's data, such as `sys.argv`. The watch judges calls of its functions."""
        if not callable(vars(module).get(name)):
            self._library_attribute(module, name, use, by_user=True, is_in_layer=False)


def _is_swapped(module: types.ModuleType, name: str) -> bool:
    """Whether it is a function that we replace for the time of a trace."""
    if module in (math, warnings):
        return callable(vars(module).get(name))
    return (module is np and name in STATISTICS) or (module is pickle and name == "dumps")


def _library_named(names: Sequence[str], namespace: Mapping[str, Any]) -> types.ModuleType | None:
    """The library's module that a dotted name leads to from these globals, if it does."""
    module = None
    for name in names:
        module = namespace.get(name)
        if not issubclass(type(module), types.ModuleType):
            return None
        namespace = vars(module)
    return module if origins.is_library_object(module) else None


def _as_used(reference: Reference, value: Any) -> Use:
    if reference.is_dotted and origins.is_library_object(value):
        return _DOTTED
    return (
        (UseKind.CALL,)
        if reference.is_called and reference.use == WHOLE and callable(value)
        else reference.use
    )


def _modules_meant(imports: set[str], package: str | None) -> Iterator[str]:
    """The full names that these imports may mean in `package`, as any may be a relative one."""
    parts = package.split(".") if package else []
    for name in sorted(imports):
        for depth in range(len(parts) + 1):
            yield ".".join(filter(None, [*parts[:depth], name]))


def _is_in_layer(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of ordinary layers, whose functions users patch to change the layer."""
    is_in_nn = str(namespace.get("__name__")).startswith("torch.nn.modules")
    return is_in_nn and namespace is not vars(torch_module)
