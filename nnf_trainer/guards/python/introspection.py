"""Looks at Python values without running any of the user's code."""

import gc
import itertools
import operator
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from enum import Enum
from types import MethodType, NoneType
from typing import Any

import numpy as np
import torch

from ...graph.ir import exact_key

ABSENT: Any = object()
NO_NAMESPACE: Mapping[str, Any] = {}
CONTAINERS = (OrderedDict, dict, list, tuple, set, frozenset, deque)
SETTINGS: dict[type, str] = {defaultdict: "default_factory", deque: "maxlen"}  # what these have but entries
NUMBERS = frozenset({int, float, np.float64})  # the types of the values that can be inputs of a step
ATOMS = (
    *(NoneType, int, float, complex, str, bytes, range, slice, Enum, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
)
_FROZEN_CONTAINERS = frozenset({tuple, frozenset, torch.Size})
_PLAIN_CONTAINERS = _FROZEN_CONTAINERS | {list, set, deque, dict}
_PLAIN_DEPTH = 4  # which also ends the search in a container that holds itself


def is_atom(value: Any) -> bool:
    return issubclass(type(value), ATOMS)


def is_held_by_place(value: Any) -> bool:
    """Whether guards may let a like one take its place, as they do for tensors and containers."""
    return issubclass(type(value), (torch.Tensor, *CONTAINERS))


def has_attributes(atom: Any) -> bool:
    """Whether there is more to an atom than its value, as there is to an enum member."""
    return bool(type(atom).__dictoffset__) or hasattr(type(atom), "__slots__")


def are_atoms(values: Collection[Any]) -> bool:
    """`all(map(is_atom, values))`, but quick for a million."""
    return all(issubclass(kind, ATOMS) for kind in set(map(type, values)))


def is_plain(value: Any) -> bool:
    """Whether `value` is only numbers, strings and the like, in built-in containers."""
    return _is_made_of(_PLAIN_CONTAINERS, value)


def is_frozen(value: Any) -> bool:
    """Whether `value` is plain, and no part of it can be changed."""
    return is_atom(value) or _is_made_of(_FROZEN_CONTAINERS, value)


def _is_made_of(containers: frozenset[type], value: Any) -> bool:
    level = [value]
    for _ in range(_PLAIN_DEPTH + 1):
        kinds = {kind for kind in set(map(type, level)) if not issubclass(kind, ATOMS)}
        if not kinds:
            return True
        if not kinds <= containers:
            return False
        parents = [x for x in level if type(x) in kinds]
        parents += [x.values() for x in parents if type(x) is dict]
        level = list(itertools.chain.from_iterable(parents))
    return False


def is_named_tuple(value: Any) -> bool:
    """Whether `value` is a named tuple that holds nothing but its fields."""
    kind = type(value)
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and not namespace_of(value)


def builtin_of(container: Any) -> Any:
    """The built-in type that holds a container's items. A subclass's own methods may do anything."""
    return next(kind for kind in CONTAINERS if isinstance(container, kind))


def is_customized(container: Any) -> bool:
    """Whether a subscript of `container` runs code of a subclass."""
    own = type(container)
    if own in CONTAINERS or not isinstance(container, CONTAINERS):
        return False
    builtin = builtin_of(container)
    return any(getattr(own, x, None) is not getattr(builtin, x, None) for x in ("__getitem__", "__setitem__"))


def stored(container: Any) -> Any:
    """What a container holds, as a plain dict or list."""
    if type(container) in (dict, list):
        return container.copy()
    builtin = builtin_of(container)
    if isinstance(container, dict):
        return dict(builtin.items(container))
    return list(builtin.__iter__(container))


def bytes_of(array: Any) -> bytes:
    return np.ndarray.tobytes(array) if isinstance(array, np.ndarray) else bytes(array)


def are_identical(old: Collection[Any], new: Collection[Any]) -> bool:
    """Whether both have the very same objects, in the same order."""
    return len(old) == len(new) and all(map(operator.is_, old, new))


def is_copy(old: Any, new: Any) -> bool:
    """Whether both are lists, tuples or dicts of one type, with the very same entries."""
    if type(old) is not type(new) or type(old) not in (list, tuple, dict):
        return False
    return are_identical(old, new) and (type(old) is not dict or are_identical(old.values(), new.values()))


def equivalent(old: Any, new: Any) -> bool:
    """Whether no trace could tell the two apart."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is MethodType:
        return bool(old == new)
    if is_atom(old):
        return not has_attributes(old) and bool(exact_key(old) == exact_key(new))
    if not (is_plain(old) and is_plain(new) and len(old) == len(new)):
        return False
    if type(old) is dict:
        return all(map(equivalent, old.items(), new.items()))
    return all(map(equivalent, old, new))


def flattened(value: Any) -> list[Any]:
    """All that is in a plain value, level by level. It is the same objects until the value changes."""
    found, level = [], [value]
    for _ in range(_PLAIN_DEPTH + 1):
        containers, level = [x for x in level if type(x) in _PLAIN_CONTAINERS], []
        for container in containers:
            level += container
            level += container.values() if type(container) is dict else ()
            level.append(ABSENT)
        found += level
        if _PLAIN_CONTAINERS.isdisjoint(map(type, level)):
            break
    return found


def namespace_of(value: Any) -> Mapping[str, Any]:
    """An object's attributes, read without running any of its code."""
    base = threading.local if issubclass(type(value), threading.local) else object
    try:
        namespace = base.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return NO_NAMESPACE
    return namespace if isinstance(namespace, dict) else NO_NAMESPACE


def class_dict(kind: type) -> dict[str, Any]:
    """The dict behind `vars(kind)`, which is quicker to read. It must not be written."""
    return gc.get_referents(vars(kind))[0]
