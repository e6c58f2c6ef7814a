"""Templates: how a program rebuilds the values that its trace left in the user's objects."""

import functools
import operator
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from ...frontend.results import Computed
from ...frontend.scalars.traced_arrays import TracedArray
from ..purity import is_written_in_c, module_of
from ..python.hidden_fields import slots_of
from ..python.introspection import ABSENT, is_frozen, is_named_tuple, namespace_of, stored
from .texts import Text

_MOST_OBJECTS = 2000  # in one trace's templates. With more, replaying would take longer than it saves
_FILLED = (object, dict, OrderedDict, defaultdict, list, set)  # these are made empty, and then filled


class UnrepeatableError(Exception):
    """No template can rebuild this value."""


class Templates:
    """Makes the templates of one trace. An object that is stored twice is rebuilt once."""

    def __init__(self, results: Mapping[int, Any], refer: Callable[[Any], Any]) -> None:
        """`results` has the program's result for each fake tensor and symbolic number, by `id`.

        `refer` gives the template of an object that is not to be rebuilt, and `ABSENT` for any other.
        """
        self._made, self._refer = dict(results), refer
        self._originals: list[Any] = []  # kept alive, so that no `id` is used again
        self._unfilled = deque[tuple[Computed, Any]]()

    def of(self, value: Any) -> Any:
        count = len(self._originals)
        try:
            template = self._of(value)
            while self._unfilled:
                made, original = self._unfilled.popleft()
                made.fillings.extend(self._fillings(made, original))
        except UnrepeatableError:
            self._unfilled.clear()
            while len(self._originals) > count:  # their templates are incomplete
                del self._made[id(self._originals.pop())]
            raise
        return template

    def _of(self, value: Any) -> Any:
        if id(value) not in self._made:
            if is_frozen(value) or _is_constant(value):
                return value
            if (reference := self._refer(value)) is not ABSENT:
                return reference
            if len(self._originals) > _MOST_OBJECTS:
                raise UnrepeatableError
            self._made[id(value)] = self._new(value)
            self._originals.append(value)
        return self._made[id(value)]

    def _new(self, value: Any) -> Computed:
        kind = type(value)
        if kind in (tuple, torch.Size) or is_named_tuple(value):
            return Computed(_tuple, (kind, *map(self._of, value)))
        if kind is Text:
            return Computed(value.function, tuple(map(self._of, value.operands)))
        if kind is TracedArray:
            return Computed(_array, (self._of(value.tensor),))
        if kind is BuiltinFunctionType:
            return Computed(getattr, (self._of(value.__self__), value.__name__))
        if kind is MethodType:
            return Computed(MethodType, (self._of(value.__func__), self._of(value.__self__)))
        if kind is functools.partial:
            return Computed(_partial, (self._of((value.func, value.args, value.keywords)),))
        if kind is weakref.ref and value() is not None and value.__callback__ is None:
            return Computed(weakref.ref, (self._of(value()),))
        if kind is FunctionType:
            parts = self._of(value.__defaults__), self._of(value.__closure__)
            made = Computed(FunctionType, (value.__code__, value.__globals__, value.__name__, *parts))
        elif kind is CellType:
            made = Computed(CellType, ())
        elif (base := _base_of(kind)) in _FILLED and not hasattr(kind, "__del__"):
            made = Computed(base.__new__, (kind,))
        else:
            raise UnrepeatableError
        self._unfilled.append((made, value))
        return made

    def _fillings(self, made: Computed, value: Any) -> Iterator[Computed]:
        base, namespace = _base_of(type(value)), Computed(namespace_of, (made,))
        for name, item in namespace_of(value).items():
            yield Computed(operator.setitem, (namespace, name, self._of(item)))
        for name in _fields_of(value):
            yield Computed(object.__setattr__, (made, name, self._of(object.__getattribute__(value, name))))
        if issubclass(base, dict):
            for key, item in stored(value).items():
                yield Computed(base.__setitem__, (made, self._of_key(key), self._of(item)))
        elif base is list:
            yield from (Computed(list.append, (made, self._of(item))) for item in stored(value))
        elif base is set:
            yield from (Computed(set.add, (made, self._of_key(item))) for item in stored(value))

    def _of_key(self, key: Any) -> Any:
        """A key is hashed before any object is filled, so its hash must not depend on what it holds."""
        if type(key) is tuple:
            return Computed(_tuple, (tuple, *map(self._of_key, key)))
        is_by_identity = isinstance(key, torch.Tensor) or type(key).__hash__ is object.__hash__
        if type(self._of(key)) is Computed and not (is_by_identity or isinstance(key, int | float)):
            raise UnrepeatableError
        return self._of(key)


def _is_constant(value: Any) -> bool:
    is_builtin = type(value) is BuiltinFunctionType and module_of(value) is not None
    return is_builtin or issubclass(type(value), type | ModuleType)


def _array(tensor: torch.Tensor) -> Any:
    return tensor.cpu().numpy()


def _base_of(kind: type) -> Any:
    """The class written in C that makes the instances."""
    return next(filter(is_written_in_c, kind.__mro__))


def _fields_of(value: Any) -> list[str]:
    """The attributes that an object has outside its `__dict__`."""
    if type(value) is CellType:
        return [] if value == CellType() else ["cell_contents"]
    if type(value) is FunctionType:
        return ["__kwdefaults__"]
    slots = [slot.keys[0] for slot in slots_of("", value) if slot.held() is not ABSENT]
    return [*slots, *(["default_factory"] if isinstance(value, defaultdict) else [])]


def _tuple(kind: Any, *items: Any) -> Any:
    return torch.Size(items) if kind is torch.Size else tuple.__new__(kind, items)


def _partial(parts: tuple[Any, Any, Any]) -> Any:
    made: Any = functools.partial(parts[0])
    made.__setstate__((*parts, None))  # which keeps the very dict of keywords, as that is yet to be filled
    return made
