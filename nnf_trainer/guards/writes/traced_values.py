"""Finds the fake tensors and symbolic numbers that a trace left in the user's objects."""

import gc
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from ...frontend.scalars.symbolic_numbers import SymbolicNumber
from ...support.private.dispatch import FakeTensor
from ..python.introspection import are_atoms, is_atom

IsOld = Callable[[Any], bool]  # whether an object was there before the trace, and so is in the journal


def traced_values_in(value: Any, is_old: IsOld) -> Iterator[Any]:
    """The fake tensors and symbolic numbers in a value that the objective made, however deep."""
    stack, seen = [value], {}
    while stack:
        value = stack.pop()
        if issubclass(type(value), FakeTensor | SymbolicNumber):
            yield value
        elif id(value) not in seen and _may_hold_traced_values(value, is_old):
            seen[id(value)] = value
            parts = _referents(value)
            stack += () if are_atoms(parts) else parts


def has_traced_values(value: Any, is_old: IsOld) -> bool:
    return any(True for _ in traced_values_in(value, is_old))


def _referents(value: Any) -> list[Any]:
    if type(value) is FunctionType:  # it also refers to its globals, and so to everything
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    return gc.get_referents(value)


def _may_hold_traced_values(value: Any, is_old: IsOld) -> bool:
    return not (is_atom(value) or issubclass(type(value), type | ModuleType) or is_old(value))
