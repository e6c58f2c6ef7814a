"""The writes to Python values that a step makes after each run, in place of the objective."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch

from ...frontend.results import Computed, Resolver
from ...graph.ir import exact_key
from ..python.hidden_fields import slots_of
from ..python.introspection import (
    ABSENT,
    NO_NAMESPACE,
    are_identical,
    is_atom,
    is_customized,
    is_frozen,
    is_named_tuple,
    namespace_of,
    stored,
)
from .journal import Change, refill

_DEEPEST = 6  # which also ends the search in an object that holds itself
_LASTING = (type, FunctionType, torch.nn.Module)  # a step refers to these, and never makes them


class Message(NamedTuple):
    """What an objective has logged, or warned of."""

    emit: Callable[..., None]
    arguments: tuple[Any, ...]  # of `emit`
    line: str
    withheld: Callable[[], AbstractContextManager[Any]]  # inside which the objective's own one goes nowhere


@dataclass(frozen=True)
class Assignment:
    change: Change  # says where
    value: Any

    def make(self, evaluate: Resolver) -> None:
        self.change.store(evaluate(self.value))

    def undoing(self) -> Callable[[], None]:
        """What puts back the present state."""
        held = self.change.held()
        return lambda: self.change.store(held)


@dataclass(frozen=True)
class Appending:
    log: list[Any] | deque[Any]
    values: tuple[Any, ...]

    def make(self, evaluate: Resolver) -> None:
        self.log.extend(map(evaluate, self.values))

    def undoing(self) -> Callable[[], None]:
        held = stored(self.log)
        return lambda: refill(self.log, held)


@dataclass(frozen=True)
class Logging:
    """A record for a logger, or a warning."""

    message: Message
    arguments: tuple[Any, ...]

    def make(self, evaluate: Resolver) -> None:
        self.message.emit(*map(evaluate, self.arguments))

    def undoing(self) -> Callable[[], None]:
        """Nothing can take a message back, so until then it is withheld."""
        stack = ExitStack()
        stack.enter_context(self.message.withheld())
        return stack.close


Effect = Assignment | Appending | Logging


class UnrepeatableError(Exception):
    """No step can make this value."""


def is_assignment(change: Change) -> bool:
    return change.key is not ABSENT and change.new is not ABSENT and not is_customized(change.holder)


def appended(change: Change) -> list[Any] | None:
    """The new items, if the change only added to the end of a list or deque. A full deque drops as many."""
    log, old, new = change.holder, change.old, change.new
    if type(log) not in (list, deque) or change.key is not ABSENT:
        return None
    is_full = type(log) is deque and len(new) == log.maxlen
    for dropped in range(len(old) + 1 if is_full else 1):
        kept = len(old) - dropped
        if len(new) > kept and are_identical(old[dropped:], new[:kept]):
            # In a full deque, a new plain value may look like an old one.
            return None if is_full and any(map(is_atom, new[kept:])) else new[kept:]
    return None


def _parts(value: Any) -> tuple[Any, list[Any]] | None:
    """The keys and the items of a container or a simple object, if that is all that there is to it."""
    kind = type(value)
    if kind in (list, tuple, torch.Size) or is_named_tuple(value):
        return None, list(value)
    is_simple = (
        kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and not any(slots_of("", value))
    )
    entries = value if kind is dict else namespace_of(value) if is_simple else NO_NAMESPACE
    if entries is NO_NAMESPACE or not is_frozen(tuple(entries)):
        return None
    return tuple(entries), list(entries.values())


def _built(kind: Any, keys: tuple[Any, ...] | None, *items: Any) -> Any:
    if keys is None:
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    if kind is dict:
        return dict(zip(keys, items))
    instance = object.__new__(kind)
    vars(instance).update(zip(keys, items))
    return instance


class Templates:
    """Says how a step makes the values that a trace left in the user's objects."""

    def __init__(self, results: dict[int, Any], is_old: Callable[[Any], bool]) -> None:
        """`results` has what stands for each fake tensor and traced number, by `id`."""
        self._made, self._is_old = dict(results), is_old

    def logging_of(self, message: Message) -> Logging:
        """A message only shows the objects that were there before, so it can refer to them."""

        def template(value: Any) -> Any:
            if type(value) is tuple:
                return Computed(_built, (tuple, None, *map(template, value)))
            is_referred_to = self._is_old(value) and not tensors_within(value)
            return value if is_referred_to else self.of(value)

        return Logging(message._replace(arguments=()), tuple(map(template, message.arguments)))

    def of(self, value: Any, depth: int = 0) -> Any:
        if id(value) in self._made:
            return self._made[id(value)]
        if is_frozen(value) or (depth and isinstance(value, _LASTING) and self._is_old(value)):
            return value
        is_new = not (self._is_old(value) or isinstance(value, (torch.Tensor, *_LASTING)))
        if not is_new or depth > _DEEPEST or (parts := _parts(value)) is None:
            raise UnrepeatableError
        keys, items = parts
        made = Computed(_built, (type(value), keys, *(self.of(item, depth + 1) for item in items)))
        self._made[id(value)] = made
        return made


def tensors_within(value: Any, depth: int = 0) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    parts = None if depth > _DEEPEST or isinstance(value, _LASTING) else _parts(value)
    return [tensor for item in parts[1] for tensor in tensors_within(item, depth + 1)] if parts else []


def metadata_of(value: Any, with_layouts: bool, depth: int = 0) -> Any:
    """All that code can tell of a value without using its tensors, or without reading their elements."""
    if isinstance(value, torch.Tensor):
        return (value.shape, value.dtype, value.device) if with_layouts else torch.Tensor
    if is_atom(value):
        return type(value), exact_key(value)
    parts = None if depth > _DEEPEST or isinstance(value, _LASTING) else _parts(value)
    if parts is None:
        return id(value)
    return type(value), parts[0], *(metadata_of(item, with_layouts, depth + 1) for item in parts[1])
