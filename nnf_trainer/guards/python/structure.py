"""Compares and searches values that are made of containers and simple objects."""

from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

from ...graph.ir import exact_key
from .hidden_fields import slots_of
from .introspection import NO_NAMESPACE, is_atom, is_frozen, is_named_tuple, namespace_of
from .places import Place

_DEEPEST = 6  # which also ends the search in an object that holds itself
_LASTING = (type, FunctionType, torch.nn.Module)  # these are never looked into


def _parts(value: Any, depth: int) -> tuple[Any, list[Any]] | None:
    """The keys and the items of a container or a simple object, if that is all that there is to it."""
    kind = type(value)
    if depth > _DEEPEST or isinstance(value, _LASTING):
        return None
    if kind in (list, tuple, torch.Size) or is_named_tuple(value):
        return None, list(value)
    is_simple = kind.__new__ is object.__new__ and not any(slots_of("", value))
    entries = value if kind is dict else namespace_of(value) if is_simple else NO_NAMESPACE
    if entries is NO_NAMESPACE or not is_frozen(tuple(entries)):
        return None
    return tuple(entries), list(entries.values())


def tensors_within(value: Any, depth: int = 0) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    parts = _parts(value, depth)
    return [tensor for item in parts[1] for tensor in tensors_within(item, depth + 1)] if parts else []


def metadata_of(value: Any, with_layouts: bool, depth: int = 0) -> Any:
    """All of a value but the elements of its tensors, and without `with_layouts` their shapes and types."""
    if isinstance(value, torch.Tensor):
        return (value.shape, value.dtype, value.device) if with_layouts else torch.Tensor
    if is_atom(value):
        return type(value), exact_key(value)
    if (parts := _parts(value, depth)) is None:
        return id(value)
    return type(value), parts[0], *(metadata_of(item, with_layouts, depth + 1) for item in parts[1])


def counterparts(place: Place, old: Any, new: Any) -> Iterator[tuple[Place, Any, Any]]:
    """What two values of a place have at each place inside, down to where their containers differ."""
    is_dict = type(old) is dict or (
        type(old) is type(new) is defaultdict and old.default_factory is new.default_factory
    )
    is_container = is_dict or type(old) in (tuple, list) or is_named_tuple(old)
    if is_container and type(old) is type(new) and len(place.keys) <= _DEEPEST:
        keys = list(old) if is_dict else range(len(old))
        if len(old) == len(new) and (not is_dict or (is_frozen(tuple(old)) and keys == list(new))):
            for key in keys:
                yield from counterparts(place.entry(key), old[key], new[key])
            return
    yield place, old, new
