"""Finds the fake tensors and symbolic numbers that a trace left in the user's objects, and replaces them."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from ...frontend.scalars.symbolic_numbers import SymbolicNumber, is_symbolic
from ...support.private.dispatch import FakeTensor
from ..python.hidden_fields import slots_of
from ..python.introspection import ABSENT, are_atoms, builtin_of, is_atom, namespace_of, stored
from .templates import built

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
            # A function also refers to its globals, and so to everything.
            parts = [value.__closure__] if type(value) is FunctionType else gc.get_referents(value)
            stack += () if are_atoms(parts) else parts


def _may_hold_traced_values(value: Any, is_old: IsOld) -> bool:
    return not (is_atom(value) or issubclass(type(value), type | ModuleType) or is_old(value))


class Materializer:
    """Puts zeros where a trace left fake tensors, so that another trace can start from that state."""

    def __init__(self, is_old: IsOld) -> None:
        self._is_old = is_old
        self._done: dict[int, tuple[Any, Any]] = {}
        self.made: list[tuple[torch.Tensor, torch.Tensor]] = []  # each fake, and its zeros

    def real(self, value: Any) -> Any:
        """`value` with zeros for fake tensors and plain numbers for symbolic ones. It works in place."""
        if is_symbolic(value):
            return value.number
        if id(value) in self._done:
            return self._done[id(value)][1]
        result = value
        if issubclass(type(value), FakeTensor):
            result = torch.zeros(value.shape, dtype=value.dtype, device=value.device)
            self.made.append((value, result))
        elif isinstance(value, tuple) and any(True for _ in traced_values_in(value, self._is_old)):
            result = built(type(value), None, *map(self.real, value))
        self._done[id(value)] = value, result
        if result is value and _may_hold_traced_values(value, self._is_old):
            self.fill(value)
            self.fill(namespace_of(value))
            for slot in slots_of("", value):
                if (held := slot.held()) is not ABSENT:
                    slot.put(self.real(held))
        return result

    def fill(self, container: Any) -> None:
        if not isinstance(container, dict | list | deque):
            return
        contents = stored(container)
        if are_atoms(contents.values() if isinstance(contents, dict) else contents):
            return
        for key, item in contents.items() if isinstance(contents, dict) else enumerate(contents):
            if (real := self.real(item)) is not item:
                builtin_of(container).__setitem__(container, key, real)
