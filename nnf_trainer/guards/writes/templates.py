"""Templates: how a program rebuilds the values that its trace left in the user's objects."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from ...frontend.results import Computed
from ...graph.ir import exact_key
from ..python.hidden_fields import slots_of
from ..python.introspection import (
    NO_NAMESPACE,
    is_atom,
    is_frozen,
    is_named_tuple,
    namespace_of,
)
from .effects import Logging, Message

_DEEPEST = 6  # which also ends the search in an object that holds itself
_LASTING = (type, FunctionType, torch.nn.Module)  # a template refers to these, and never rebuilds them


class UnrepeatableError(Exception):
    """No template can rebuild this value."""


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


def built(kind: Any, keys: tuple[Any, ...] | None, *items: Any) -> Any:
    """A container or a simple object, from what `_parts` gives."""
    if keys is None:
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    if kind is dict:
        return dict(zip(keys, items))
    instance = object.__new__(kind)
    vars(instance).update(zip(keys, items))
    return instance


class Templates:
    """Makes the templates of one trace. An object that is stored twice is rebuilt once."""

    def __init__(self, results: dict[int, Any], is_old: Callable[[Any], bool]) -> None:
        """`results` has the program's result for each fake tensor and symbolic number, by `id`."""
        self._made, self._is_old = dict(results), is_old

    def logging_of(self, message: Message) -> Logging:
        """A message only prints its arguments, so it may refer to objects that are older than the trace."""

        def template(value: Any) -> Any:
            if type(value) is tuple:
                return Computed(built, (tuple, None, *map(template, value)))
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
        made = Computed(built, (type(value), keys, *(self.of(item, depth + 1) for item in items)))
        self._made[id(value)] = made
        return made


def tensors_within(value: Any, depth: int = 0) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    parts = None if depth > _DEEPEST or isinstance(value, _LASTING) else _parts(value)
    return [tensor for item in parts[1] for tensor in tensors_within(item, depth + 1)] if parts else []


def metadata_of(value: Any, with_layouts: bool, depth: int = 0) -> Any:
    """All of a value but the elements of its tensors, and without `with_layouts` their shapes and types."""
    if isinstance(value, torch.Tensor):
        return (value.shape, value.dtype, value.device) if with_layouts else torch.Tensor
    if is_atom(value):
        return type(value), exact_key(value)
    parts = None if depth > _DEEPEST or isinstance(value, _LASTING) else _parts(value)
    if parts is None:
        return id(value)
    return type(value), parts[0], *(metadata_of(item, with_layouts, depth + 1) for item in parts[1])
