"""Versions of `len`, `min`, `max`, `int`, `float` and `type` that accept fake tensors and symbolic numbers.

Python's own would need the number itself. While a trace runs, these are globals of the user's modules.
"""

import sys
from collections.abc import Callable
from typing import Any

from ...support.private.dispatch import FakeTensor
from ..padding.symbolic import SymbolicSize, extreme
from ..tracing.batch import real_class
from .symbolic_numbers import is_symbolic
from .traced_arrays import TracedArray


def _len(sized: Any, /) -> int:
    return sized.shape[0] if type(sized) in (FakeTensor, TracedArray) and sized.ndim else len(sized)


def _choosing(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Between two floats, or among sizes, `min` and `max` need no branch."""

    def choose(*args: Any, **kwargs: Any) -> Any:
        symbolic = list(filter(is_symbolic, args))
        if symbolic and len(args) == 2 and not kwargs and all(isinstance(x, float) for x in args):
            return symbolic[0].recorder.derive(builtin, *args)
        if symbolic and len(args) > 1 and not kwargs and all(type(x) in (int, SymbolicSize) for x in args):
            return extreme(builtin, *args)
        return builtin(*args, **kwargs)

    return choose


class _LikeBuiltin(type):
    """The metaclass of a replacement for a builtin class, which then compares as the builtin does."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__bases__)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.__bases__)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


class _Conversion(_LikeBuiltin):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        builtin = cls.__base__
        if len(args) != 1 or kwargs:
            return builtin(*args, **kwargs)  # type: ignore[misc]
        number = args[0].item() if type(args[0]) is FakeTensor else args[0]
        if is_symbolic(number):
            return number if isinstance(number, cls) else number.recorder.derive(builtin, number)
        return builtin(number)  # type: ignore[misc]


class _Type(_LikeBuiltin):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3:  # a new class, which belongs to the caller's module
            name, bases, members = args
            return type(
                name, bases, {"__module__": sys._getframe(1).f_globals["__name__"], **members}, **kwargs
            )
        kind = type(*args, **kwargs)
        if is_symbolic(args[0]) or kind is TracedArray:
            return args[0].__class__
        if kind is FakeTensor:
            return real_class(args[0])
        is_replaced = kind is type and sys._getframe(1).f_globals.get("type") is cls
        return cls if is_replaced else kind  # so that `type(x) is type` holds


FUNCTIONS: dict[str, Any] = {"len": _len, "min": _choosing(min), "max": _choosing(max)}
CLASSES: dict[str, Any] = {kind.__name__: _Conversion(kind.__name__, (kind,), {}) for kind in (int, float)}
CLASSES["type"] = _Type("type", (type,), {})
