"""What host functions do besides giving a result, as seen when eager PyTorch first makes each call.

A program moves a host call to its start or its end. That is right only if the call does not meet, on the way,
a tensor that one of them writes and the other uses.
"""

import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..support import trees
from ..support.private.dispatch import without_function_modes
from ..support.private.objects import LookingMode
from ..support.process import is_compiling
from .python.introspection import are_identical, bytes_of, is_atom, namespace_of

_GRAD: Any = Tensor.grad
_READS_NO_NUMBERS = re.compile(r"shape|size|n?dim|numel|dtype|device|requires_grad|is_\w+|new_\w+|__len__")
_WRITES = re.compile(r"\w*[^_]_|__setitem__|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)__")
_MOST_PARTS, _MOST_BYTES = 4096, 1 << 24  # of the values that are compared around a call, and of each


class HostEffects:
    """Of the calls at one line."""

    def __init__(self) -> None:
        self.is_observed = False
        self.cause: str | None = None  # for which they can never be moved
        self.changed_arguments: set[int | str] = set()  # by position or name
        # All by `id`. What a call makes for itself soon drops out.
        self.used = weakref.WeakValueDictionary[int, torch.UntypedStorage]()
        self.written = weakref.WeakValueDictionary[int, torch.UntypedStorage]()
        self.differentiated = weakref.WeakValueDictionary[int, Tensor]()  # whose `.grad` it uses

    def observe(self, function: Callable[..., Any], args: Any, kwargs: Any, earlier: Sequence[Any]) -> Any:
        """Makes a call. `earlier` are the results of the step's other host calls."""
        arguments = {key: _Snapshot(x) for key, x in (*enumerate(args), *kwargs.items())}
        results, self.is_observed = list(map(_Snapshot, earlier)), True
        try:
            with _Noting(self):
                return function(*args, **kwargs)
        finally:
            self.changed_arguments.update(key for key, x in arguments.items() if x.has_changed())
            if any(x.has_changed() for x in results):
                self.cause = "a host function overwrites the result of an earlier call, so return a copy"


class EffectsByLine(dict[str, HostEffects]):
    """Those of one compiled function, by line."""

    can_wait = True  # whether a trace may leave its call to eager PyTorch, in order to learn one


def storages_of(value: Any) -> dict[int, torch.UntypedStorage]:
    with without_function_modes():
        tensors = [x for x in trees.tensors_in(value) if x.layout == torch.strided and not x.is_nested]
        with suppress(NotImplementedError, RuntimeError, ValueError):  # as under `vmap`, where there is none
            return {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}
    return {}


class _Noting(LookingMode):
    def __init__(self, effects: HostEffects) -> None:
        super().__init__()
        self._effects = effects

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        if not (torch.compiler.is_compiling() or is_compiling()):
            self._note(function, args, kwargs)
        return result

    def _note(self, function: Any, args: Any, kwargs: Any) -> None:
        effects, name = self._effects, getattr(function, "__name__", "")
        if function in (_GRAD.__get__, _GRAD.__set__, _GRAD.__delete__):
            effects.differentiated[id(args[0])] = args[0]
        elif not _READS_NO_NUMBERS.fullmatch(function.__self__.__name__ if _is_getter(function) else name):
            effects.used.update(storages_of((args, kwargs)))
            writes = name == "__set__" or _WRITES.fullmatch(name) or kwargs.get("inplace")
            target = args[:1] or kwargs.get("tensor")  # as `nn.init` names it
            effects.written.update(storages_of([target if writes else None, kwargs.get("out")]))


def _is_getter(function: Any) -> bool:
    return getattr(function, "__name__", "") == "__get__" and hasattr(function.__self__, "__name__")


class _Snapshot:
    """Of a value's containers, attributes and numbers, as far as that is cheap."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._parts, self._numbers = self._read()

    def _read(self) -> tuple[list[Any], list[bytes]]:
        parts = [*itertools.islice(_parts(self._value), _MOST_PARTS), *namespace_of(self._value).values()]
        return parts, [_bytes(x) for x in parts if isinstance(x, Tensor | np.ndarray)]

    def has_changed(self) -> bool:
        parts, numbers = self._read()
        return not are_identical(parts, self._parts) or numbers != self._numbers


def _parts(value: Any) -> Iterator[Any]:
    """Level by level, which also does for a container that holds itself."""
    level = [value]
    while level:
        yield from level
        containers = [x for x in level if not is_atom(x)]
        level = [y for x in containers for y in (x if type(x) is set else trees.entries(x).values())]


def _bytes(x: Tensor | np.ndarray) -> bytes:
    if isinstance(x, np.ndarray):
        return bytes_of(x) if x.nbytes <= _MOST_BYTES else b""
    if not storages_of(x) or x.nbytes > _MOST_BYTES or x.is_meta:
        return b""
    numbers = x.detach().resolve_conj().resolve_neg().cpu().clone(memory_format=torch.contiguous_format)
    return numbers.reshape(-1).view(torch.uint8).numpy().tobytes()
