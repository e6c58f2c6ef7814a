"""Finds what objects hold outside their `__dict__`: in slots, in wrappers and in C."""

import functools
import gc
import operator
import types
import weakref
from collections import defaultdict
from collections.abc import Iterator, MappingView
from typing import Any

from . import origins
from .places import Accessor, Place, joined

_BOUND_IN_C = (types.BuiltinMethodType, types.MethodWrapperType)
_OPAQUE_WRAPPERS = (operator.itemgetter, operator.methodcaller, types.GenericAlias)


def slots_of(path: str, value: Any) -> Iterator[Place]:
    kind = type(value)
    if hasattr(kind, "__slots__") and not origins.is_library_module(str(kind.__module__)):
        for base in (base for base in kind.__mro__ if "__slots__" in vars(base)):
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    yield Place(joined(path, name), value, (name,), Accessor.ATTRIBUTE)


def settable_in_c(path: str, value: Any) -> Iterator[Place]:
    """The attributes that a known type keeps in C, and that code may assign to."""
    for kind, name in (
        (BaseException, "args"),
        (types.FunctionType, "__name__"),
        (defaultdict, "default_factory"),
    ):
        if issubclass(type(value), kind):
            yield Place(joined(path, name), value, (name,), Accessor.ATTRIBUTE)


def methods_of(kind: type) -> Iterator[types.CodeType]:
    """The code of a class's methods and properties, and of the functions that they decorate."""
    for member in list(vars(kind).values()):
        function = member.fget if isinstance(member, property) else member
        while isinstance(function, types.FunctionType):
            yield function.__code__
            function = getattr(function, "__wrapped__", None)


def parts_of(value: Any) -> tuple[Any, ...]:
    """What a wrapper holds outside its attributes."""
    kind = type(value)
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind in _BOUND_IN_C or kind.__name__ == "cython_function_or_method":
        return (getattr(value, "__self__", None),)
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if issubclass(kind, weakref.ref):
        return (weakref.ref.__call__(value),)
    if kind in _OPAQUE_WRAPPERS or issubclass(kind, types.MappingProxyType | MappingView):
        return tuple(gc.get_referents(value))
    if issubclass(kind, staticmethod | classmethod):
        return (value.__func__,)
    if kind is operator.attrgetter:
        return value.__reduce__()[1]
    if issubclass(kind, defaultdict):
        return (value.default_factory,)
    return (value.fget, value.fset) if issubclass(kind, property) else ()
