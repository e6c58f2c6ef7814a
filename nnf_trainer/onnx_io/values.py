"""An ONNX graph while it is being built: typed values, and helpers that emit standard operators.

Nothing here calls torch, so it is safe under any tracing mode. Axes may be negative.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from ..graph.ir import HALVES, Scalar, Shape, broadcast_shapes
from ..graph.operators import Operators
from ..graph.ops import Type, resized
from ..graph.traversal import postorder

COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
STOPS_GRADIENTS = ("StopGradient", "Gradient", "Update")
origin = ContextVar("origin", default="")  # the path of the module that is running
_serials = itertools.count()


class OnnxNode:
    """An operator. "Input" and "Constant" nodes become the model's inputs and initializers."""

    def __init__(
        self, op: str, inputs: Sequence[Value | None], types: Sequence[Type], /, **attrs: Any
    ) -> None:
        self.op, self.inputs, self.attrs = op, list(inputs), attrs
        self.origin, self.serial = origin.get(), next(_serials)
        has_live_input = any(x is not None and x.live for x in inputs)
        passes_gradient = has_live_input and op not in STOPS_GRADIENTS
        self.outputs = [
            Value(self, tuple(shape), dtype, live=passes_gradient and is_inexact(dtype))
            for shape, dtype in types
        ]


class Value(Operators):
    """A node's result."""

    __slots__ = ("dtype", "live", "node", "shape")

    def __init__(self, node: OnnxNode, shape: Shape, dtype: torch.dtype, live: bool) -> None:
        self.node, self.shape, self.dtype = node, shape, dtype
        self.live = live  # whether a gradient can flow from here to a trained tensor

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> Type:
        return self.shape, self.dtype

    def __neg__(self) -> Value:
        return apply("Neg", self) if self.dtype.is_signed else 0 - self  # Neg takes no unsigned type

    def __invert__(self) -> Value:
        return apply("Not", self)

    def _pointwise(self, op: str, a: ValueLike, b: ValueLike) -> Value:
        return compare(COMPARISONS[op], a, b) if op in COMPARISONS else apply(op.title(), a, b)


ValueLike = Value | Scalar


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def toposort(roots: Iterable[OnnxNode], since: int = 0) -> list[OnnxNode]:
    """The nodes that the roots need, inputs first, leaving out those with a serial below `since`."""

    def producers(node: OnnxNode) -> list[OnnxNode]:
        return [x.node for x in node.inputs if x is not None]

    return postorder(roots, producers, skip=lambda node: node.serial < since)


def emit(op: str, inputs: Sequence[Value | None], shape: Sequence[int], /, **attrs: Any) -> Value:
    """An operator with one result, which has the dtype of its first input."""
    assert inputs[0] is not None
    return OnnxNode(op, inputs, [(tuple(shape), inputs[0].dtype)], **attrs).outputs[0]


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Value:
    return OnnxNode("Input", (), [(tuple(shape), dtype)]).outputs[0]


def leaf(number: int, shape: Sequence[int], dtype: torch.dtype) -> Value:
    """A value that only takes gradients."""
    (value,) = OnnxNode(
        "Leaf", [integers(shape)], [(tuple(shape), dtype)], dtype=dtype, number=number
    ).outputs
    value.live = True
    return value


def scalar(value: Scalar, dtype: torch.dtype) -> Value:
    return OnnxNode("Constant", (), [((), dtype)], data=value).outputs[0]


def vector(values: Iterable[Scalar], dtype: torch.dtype) -> Value:
    data = tuple(values)
    return OnnxNode("Constant", (), [((len(data),), dtype)], data=data).outputs[0]


def integers(values: Iterable[int]) -> Value:
    return vector(values, torch.int64)


def full(shape: Sequence[int], value: Scalar, dtype: torch.dtype) -> Value:
    return expand(scalar(value, dtype), shape)


def iota(size: int) -> Value:
    return emit("Range", [scalar(n, torch.int64) for n in (0, size, 1)], (size,))


def lifted(x: ValueLike, dtype: torch.dtype) -> Value:
    """A value or a Python number, as a value of `dtype`."""
    return cast(x, dtype) if isinstance(x, Value) else scalar(x, dtype)


def _alike(operands: Sequence[ValueLike]) -> list[Value]:
    dtype = next(x.dtype for x in operands if isinstance(x, Value))
    return [lifted(x, dtype) for x in operands]


def _broadcast_shape(operands: Sequence[Value]) -> Shape:
    shapes = {x.shape for x in operands}
    return shapes.pop() if len(shapes) == 1 else broadcast_shapes(*shapes)


def apply(op: str, *operands: ValueLike, **attrs: Any) -> Value:
    """A pointwise operator, in the dtype of the first operand that has one."""
    inputs = _alike(operands)
    return emit(op, inputs, _broadcast_shape(inputs), **attrs)


def compare(op: str, a: ValueLike, b: ValueLike) -> Value:
    inputs = _alike((a, b))
    return OnnxNode(op, inputs, [(_broadcast_shape(inputs), torch.bool)]).outputs[0]


def equal(a: ValueLike, b: ValueLike) -> Value:
    return compare("Equal", a, b)


def where(condition: Value, a: ValueLike, b: ValueLike) -> Value:
    inputs = [condition, *_alike((a, b))]
    return OnnxNode("Where", inputs, [(_broadcast_shape(inputs), inputs[1].dtype)]).outputs[0]


def cast(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else OnnxNode("Cast", [x], [(x.shape, dtype)], to=dtype).outputs[0]


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to compute on values of `dtype`."""
    if dtype in HALVES:
        return torch.float32
    return torch.int32 if dtype == torch.bool else dtype


def widened(x: Value) -> Value:
    return cast(x, arithmetic_dtype(x.dtype))


def stopped(x: Value) -> Value:
    """`x`, with no gradient flowing back through it."""
    return emit("StopGradient", [x], x.shape) if x.live else x


def overwritten(old: Value, new: Value) -> Value:
    """`new`, written over `old`. That gets a zero gradient, as an optimizer skips a weight with none."""
    return where(scalar(True, torch.bool), new, old) if old.live else new


def reshape(x: Value, shape: Sequence[int]) -> Value:
    if x.shape == tuple(shape):
        return x
    attrs = {"allowzero": 1} if 0 in shape else {}  # otherwise a zero means the input's size
    return emit("Reshape", [x, integers(shape)], shape, **attrs)


def unsqueeze(x: Value, axis: int) -> Value:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def expand(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else emit("Expand", [x, integers(shape)], shape)


def permute(x: Value, order: Sequence[int]) -> Value:
    order = [axis % x.rank for axis in order]
    if order == sorted(order):
        return x
    return emit("Transpose", [x], [x.shape[axis] for axis in order], perm=order)


def sliced(x: Value, axis: int, span: range) -> Value:
    """The elements at the positions in `span`, which may run backwards."""
    if span == range(x.shape[axis]):
        return x
    if not span:
        span = range(0)
    # A negative stop counts from the end, so "before the first element" lies one past the whole length.
    stop = span.stop if span.stop >= 0 else -x.shape[axis] - 1
    bounds = [integers([n]) for n in (span.start, stop, axis % x.rank, span.step)]
    return emit("Slice", [x, *bounds], resized(x.shape, axis, len(span)))


def select(x: Value, axis: int, position: int) -> Value:
    position %= x.shape[axis]
    return reshape(sliced(x, axis, range(position, position + 1)), resized(x.shape, axis))


def concat(pieces: Sequence[Value], axis: int) -> Value:
    pieces = [x for x in pieces if x.shape[axis]] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    shape = resized(pieces[0].shape, axis, sum(x.shape[axis] for x in pieces))
    return emit("Concat", pieces, shape, axis=axis % len(shape))


def stack(pieces: Sequence[Value], axis: int = 0) -> Value:
    return concat([unsqueeze(x, axis) for x in pieces], axis)


def take(x: Value, index: Value, axis: int) -> Value:
    return emit("Gather", [x, index], resized(x.shape, axis, *index.shape), axis=axis % x.rank)


def axes_of(x: Value, axes: int | Sequence[int] | None) -> list[int]:
    """The axes that a torch reduction covers: all of them, when it is given none."""
    chosen = [axes] if isinstance(axes, int) else axes
    if not chosen or x.rank == 0:
        return list(range(x.rank))
    return sorted(axis % x.rank for axis in chosen)


def reduce(op: str, x: Value, axes: int | Sequence[int] | None = None) -> Value:
    """The reduced axes are kept, with size one."""
    if x.rank == 0:
        x, axes = reshape(x, (1,)), 0
    chosen = axes_of(x, axes)
    shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
    return emit(op, [x, integers(chosen)], shape)


def every(condition: Value) -> Value:
    """A scalar: whether all elements are true."""
    if condition.size == 1:
        return reshape(condition, ())
    failures = reduce("ReduceSum", cast(~condition, torch.int32))
    return equal(reshape(failures, ()), 0)
