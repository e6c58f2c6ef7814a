"""Rules for operators that treat each element by itself, for factories, and for random draws."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....onnx_io import torch_calls, values
from ...aten_rules.logic import result_type
from ...tracing import draws
from ..axes import Axis
from ..extents import Extent, Polynomial, highest
from ..padded import NeedsExactSizes, Padded, broadcast_axes
from .table import POINTWISE, Operation, padded_in, rule, written

aten = torch.ops.aten
_INTEGER_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")  # which check their divisors


@rule(POINTWISE, "_to_copy", "clone", "masked_fill", "fill", "floor_divide", "isclose", "log_sigmoid_forward")
@rule("polar", "complex")
@rule("_prelu_kernel", "hardswish", "hardsigmoid", "hardtanh", "hardshrink", "softshrink", "threshold")
@rule("gelu", "leaky_relu", "elu", "celu", "softplus", "mish", "silu", "rsub", "__and__", "__or__", "__xor__")
def pointwise(operation: Operation, *args: Any, **kwargs: Any) -> Any:
    operands = padded_in((args, kwargs))
    axes = broadcast_axes(x.axes for x in operands)
    like, dtype = operands[0], result_type((x.tensor.dtype, x.rank) for x in operands)
    # These kernels do not round a scalar to half precision.
    scalars_dtype = values.arithmetic_dtype(dtype) if operation.name in ("mul", "div") else dtype
    are_all_scalars = not any(x.rank for x in operands)

    def prepared(x: Any) -> Any:
        if type(x) is Polynomial:  # a Python int, which unlike an int64 scalar widens no other scalar
            is_narrow = are_all_scalars and dtype != torch.bool and not values.is_inexact(dtype)
            return like.scalar(x).to(dtype) if is_narrow else like.scalar(x)
        if type(x) is not Padded:
            return x
        if not x.rank and x.needs_grad:  # once it is expanded for its gradient's sake, its dtype would count
            x = x.holding(x.tensor.to(scalars_dtype))
        return x.aligned(axes)

    ready = [prepared(x) for x in args]
    if operation.name in _INTEGER_DIVISIONS and type(ready[1]) is Padded:
        ready[1] = ready[1] if ready[1].tensor.is_floating_point() else ready[1].masked(fill=1)
    if any(type(x) is Polynomial for x in (*args, *kwargs.values())):
        operation = replace(operation, op=operation.op.overloadpacket)  # another overload takes the tensor
    results = operation(*ready, **{name: prepared(x) for name, x in kwargs.items()})
    if isinstance(results, Tensor):
        is_widened = scalars_dtype != dtype and results.dtype == scalars_dtype
        return like.result(results.to(dtype) if is_widened else results, axes)
    return tuple(like.result(x, axes) if x.numel() else operation.whole(x) for x in results)


@rule("copy_")
def copy_(operation: Operation, target: Padded, source: Padded, non_blocking: bool = False) -> Padded:
    return written(target, source)


@rule("zero_")
def zero_(operation: Operation, target: Padded) -> Padded:
    return written(target, operation.whole(target.tensor.new_zeros(())))


@rule("fill.Tensor")
def fill(operation: Operation, x: Padded, value: Padded) -> Padded:
    filled = value.aligned(x.axes).tensor.to(x.tensor.device, x.tensor.dtype)
    return x.holding(filled.expand(x.tensor.shape).contiguous())


@rule("masked_fill.Tensor")
def masked_fill(operation: Operation, x: Padded, mask: Padded, value: Padded) -> Padded:
    value = value.holding(value.tensor.to(x.tensor.device, x.tensor.dtype))
    return operation.other(aten.where.self, mask, value, x)


@rule("detach", "alias", "empty_like", "zeros_like", "ones_like", "full_like")
def like(operation: Operation, x: Padded, *args: Any, **kwargs: Any) -> Padded:
    return x.holding(operation(x, *args, **kwargs))


def _with_capacities(operation: Operation, args: Sequence[Any]) -> tuple[list[Any], list[Extent]]:
    """The arguments of a factory, and the shape that it was asked for."""
    shape = torch_calls.bound(operation.op, args, {})["size"]
    if any(size < 0 for size in shape):
        raise RuntimeError(f"a tensor cannot have the shape {shape}")
    return [list(map(highest, shape)) if x is shape else x for x in args], shape


def _made(operation: Operation, tensor: Tensor, shape: Sequence[Extent]) -> Padded:
    return Padded(tensor, tuple(map(Axis.of, shape)), operation.trace)


@rule("empty.memory_format", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full")
def factory(operation: Operation, *args: Any, **kwargs: Any) -> Padded:
    arguments, shape = _with_capacities(operation, args)
    return _made(operation, operation(*arguments, **kwargs), shape)


@rule("scalar_tensor")
def scalar_tensor(operation: Operation, extent: Extent, **kwargs: Any) -> Padded:
    blank = operation.whole(operation(0, **kwargs))
    return written(blank, operation.whole(blank.scalar(extent)))


@rule("arange")
def arange(operation: Operation, *bounds: Any, **kwargs: Any) -> Padded:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    floats = [x for x in bounds if isinstance(x, float)]
    dtype = kwargs.get("dtype") or (torch.get_default_dtype() if floats else torch.int64)
    start, end, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, end, step))
    if any(isinstance(x, float) for x in (start, end)) or type(step) is not int:
        raise NeedsExactSizes
    span = end - start if step > 0 else start - end
    if span < 0:
        raise RuntimeError("the bounds of arange do not agree with the sign of its step")
    count = (span + abs(step) - 1) // abs(step)
    steps = _made(operation, torch.arange(highest(count), device=kwargs.get("device")), [count])
    return steps.holding((steps.tensor * step + steps.scalar(start)).to(dtype))


@rule("eye")
def eye(operation: Operation, *sizes: Extent, **kwargs: Any) -> Padded:
    return _made(operation, operation(*map(highest, sizes), **kwargs), [sizes[0], sizes[-1]])


# A random operator draws for each real element what it would with no padding.


def _drawing_for(operation: Operation, x: Padded, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    if draws.find(operation.op, torch_calls.bound(operation.op, args, kwargs), x.tensor) is None:
        raise NeedsExactSizes
    return x.drawing(x.axes)


@rule("rand_like", "randn_like", "randint_like", "native_dropout", "bernoulli")
def random_like(operation: Operation, x: Padded, *args: Any, **kwargs: Any) -> Any:
    if padded_in((args, kwargs)) or (operation.name == "bernoulli" and x.needs_grad):
        raise NeedsExactSizes
    if operation.name == "native_dropout":  # its own derivative would draw again, when this call is over
        keep = 1.0 if args[1] is False else 1 - args[0]
        mask = operation.other(aten.bernoulli.p, x.holding(x.tensor.detach()), keep).tensor
        return x.holding(x.tensor * mask * (1 / keep if keep else 0)), x.holding(mask.bool())
    with _drawing_for(operation, x, x, *args, **kwargs), torch.no_grad():
        return x.holding(operation(x.masked() if operation.name == "bernoulli" else x, *args, **kwargs))


@rule("bernoulli_", "uniform_", "normal_", "exponential_")
def random_in_place(operation: Operation, x: Padded, *args: Any, **kwargs: Any) -> Padded:
    args = tuple(y.aligned(x.axes).masked().detach() if type(y) is Padded else y for y in args)
    with _drawing_for(operation, x, x, *args, **kwargs):
        drawn = operation(torch.empty_like(x.tensor), *args, **kwargs)
    return written(x, x.holding(drawn))


@rule("rand", "randn", "randint")
def random_factory(operation: Operation, *args: Any, **kwargs: Any) -> Padded:
    arguments, shape = _with_capacities(operation, args)
    blank = _made(operation, torch.empty(list(map(highest, shape)), device=kwargs.get("device")), shape)
    with _drawing_for(operation, blank, *args, **kwargs):
        return blank.holding(operation(*arguments, **kwargs))
