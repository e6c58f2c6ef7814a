"""Shows extents to torch's C++ code as `SymInt`s, and to the objective as symbolic sizes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...onnx_io import values
from ...onnx_io.values import Value
from ..scalars.symbolic_numbers import SymbolicInteger, SymbolicNumber
from . import extents
from .extents import Extent, Polynomial


class _Node:
    """What `torch.SymInt` and `torch.SymBool` pass their work on to. Torch calls these methods by name."""

    def is_int(self) -> bool:
        return isinstance(self, _Integer)

    def is_bool(self) -> bool:
        return isinstance(self, _Truth)

    def is_float(self) -> bool:
        return False

    is_nested_int = is_constant = is_float

    def has_hint(self) -> bool:
        return True

    is_symbolic = has_hint

    def constant_int(self) -> None:
        return None

    constant_bool = nested_int = nested_int_coeff = constant_int

    def wrap_int(self, number: int) -> "_Integer":
        return _Integer(number)

    def wrap_bool(self, truth: bool) -> "_Truth":
        return _Truth(lambda: truth, truth)

    def clone(self) -> "_Node":
        return self


class _Truth(_Node):
    """A comparison of extents. It is decided, which may add a guard, only when torch needs the answer."""

    def __init__(self, decide: Callable[[], bool], certain: bool | None) -> None:
        self._decide, self._certain = decide, certain

    def bool_(self, *source_line: Any) -> bool:
        return self._decide()

    guard_bool = expect_true = guard_or_false = guard_or_true = guard_size_oblivious = bool_

    def statically_known_true(self, *source_line: Any) -> bool:
        return self._certain is True

    def sym_and(self, other: "_Truth") -> "_Truth":
        return self.sym_not().sym_or(other.sym_not()).sym_not()

    def sym_or(self, other: "_Truth") -> "_Truth":
        if self._certain is not None or other._certain is not None:
            return self if self._certain or other._certain is False else other
        return _Truth(lambda: self.bool_() or other.bool_(), None)

    and_, or_ = sym_and, sym_or

    def sym_not(self) -> "_Truth":
        return _Truth(lambda: not self.bool_(), None if self._certain is None else not self._certain)

    def sym_ite(self, then: _Node, otherwise: _Node) -> _Node:
        return then if self.bool_() else otherwise

    def str(self) -> Any:
        return repr(self.bool_())


class _IsOne(_Truth):
    """Whether a size that changes, such as a count of chunks, is 1.

    Torch asks with `guard_or_false` where the path for other sizes is right for 1 too. That needs no guard.
    """

    def guard_or_false(self, *source_line: Any) -> bool:
        return False


class _IsNotOne(_Truth):
    def guard_or_true(self, *source_line: Any) -> bool:
        return True


def _arithmetic(function: Any) -> Callable[..., "_Integer"]:
    return lambda *operands: _Integer(function(*(x.extent for x in operands)))


def _comparison(relation: Callable[[Any, Any], bool]) -> Callable[..., _Truth]:
    def compare(a: "_Integer", b: "_Integer") -> _Truth:
        certain, kind = extents.certain(relation, a.extent - b.extent), _Truth
        if certain is None and isinstance(b.extent, int) and b.extent == 1:
            kind = {operator.eq: _IsOne, operator.ne: _IsNotOne}.get(relation, _Truth)
        return kind(lambda: relation(a.extent, b.extent), certain)

    return compare


class _Integer(_Node):
    def __init__(self, extent: Extent) -> None:
        self.extent = extent

    add, sub, mul, neg, mod = map(
        _arithmetic, (operator.add, operator.sub, operator.mul, operator.neg, operator.mod)
    )
    floordiv = int_floordiv = _arithmetic(operator.floordiv)
    sym_min, sym_max = (_arithmetic(functools.partial(extents.extreme, choose)) for choose in (min, max))
    eq, ne, lt, le, gt, ge = map(
        _comparison, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )

    def maybe_as_int(self) -> int | None:
        return self.extent if isinstance(self.extent, int) else None

    def int_(self, *source_line: Any) -> int:
        return exactly(self.extent)

    guard_int = int_

    def sym_float(self) -> float:
        return float(self.int_())

    # Torch asks these of a `SymbolicTensor`, which is always contiguous.

    def is_contiguous(self, sizes: Sequence[_Node], strides: Sequence[_Node]) -> _Truth:
        return self.wrap_bool(True)

    def is_channels_last_contiguous_2d(self, sizes: Sequence[_Node], strides: Sequence[_Node]) -> _Truth:
        return self.wrap_bool(False)

    is_non_overlapping_and_dense = is_contiguous
    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d
    is_channels_last_strides_2d = is_channels_last_strides_3d = is_channels_last_contiguous_2d

    def str(self) -> Any:
        return repr(self.extent)

    _graph_repr = str


def exactly(extent: Extent, cause: str = "a plain integer is needed") -> int:
    """If it is not a constant, this ends the trace, and the next one has exact sizes for it."""
    return extent if isinstance(extent, int) else extent.shape_env.specialize(extent.symbols, cause)


def to_torch(extent: Extent) -> int | torch.SymInt:
    return extent if isinstance(extent, int) else torch.SymInt(_Integer(extent))  # type: ignore[arg-type]


def from_torch(size: Any) -> Any:
    """An extent for a symbolic integer, and anything else as it is."""
    return size.node.extent if issubclass(type(size), torch.SymInt) else size


def as_value(extent: Extent) -> Value:
    """An int64 scalar of the graph."""
    if isinstance(extent, int):
        return values.scalar(extent, torch.int64)
    return extents.evaluated(extent, lambda symbol: symbol.number.as_value())


class SymbolicSize(SymbolicInteger):
    """What the objective gets for a size that changes."""

    def __init__(self, extent: Polynomial, number: SymbolicNumber) -> None:
        super().__init__(number.number, number.origin, number.sources, number.recorder)
        self.extent, self.node = extent, _Integer(extent)  # type: ignore[assignment]

    def as_value(self) -> Value:
        return as_value(self.extent)

    def plain(self) -> int:
        return exactly(self.extent, "Python needs the size as a plain integer")

    def __int__(self) -> int:
        return self.plain()


def extreme(choose: Callable[[Any, Any], Any], *sizes: Any) -> Any:
    """Python's `min` or `max` of ints and symbolic sizes, with no branch."""
    extent = functools.reduce(functools.partial(extents.extreme, choose), map(from_torch, sizes))
    return extent if isinstance(extent, int) else extent.shape_env.symbolic_size(extent)


def _on_extents(name: str) -> Callable[..., Any]:
    """With integers the result is a size again. With anything else it is an symbolic number."""

    def method(self: SymbolicSize, *others: Any) -> Any:
        if not all(type(other) in (int, SymbolicSize) for other in others):
            return getattr(SymbolicNumber, name)(self, *others)
        result = getattr(self.extent, name)(*map(from_torch, others))
        return result if isinstance(result, int) else self.extent.shape_env.symbolic_size(result)

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    setattr(SymbolicSize, f"__{_name}__", _on_extents(f"__{_name}__"))
    setattr(SymbolicSize, f"__r{_name}__", _on_extents(f"__r{_name}__"))
setattr(SymbolicSize, "__neg__", _on_extents("__neg__"))  # noqa: B010


def contiguous_strides(shape: Sequence[Extent]) -> list[Extent]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
