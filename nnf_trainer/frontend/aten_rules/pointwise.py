"""Arithmetic, activations and copies."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ...graph.ir import HALVES, Scalar
from ...onnx_io.notes import Note
from ...onnx_io.values import (
    OnnxNode,
    Value,
    ValueLike,
    apply,
    arithmetic_dtype,
    cast,
    emit,
    equal,
    expand,
    lifted,
    overwritten,
    stopped,
    where,
    widened,
)
from .table import Emitter, Site, rule

_MISH_IS_LINEAR = 20  # above this, even in float64


def _operand(site: Site, x: ValueLike) -> Value:
    """In the dtype of the computation. Beside half precision, torch rounds integers with axes to it first."""
    if site.dtype in HALVES and isinstance(x, Value) and x.rank and not x.dtype.is_floating_point:
        x = cast(x, site.dtype)
    return lifted(x, arithmetic_dtype(site.dtype))


def arithmetic(*names: str, differentiable: bool = True) -> Callable[[Emitter], Emitter]:
    """A rule whose tensors, and first operand, arrive in the dtype in which the result is computed."""

    def register(function: Emitter) -> Emitter:
        def promoting(site: Site, first: ValueLike, *rest: Any, **kwargs: Any) -> Any:
            others = [_operand(site, x) if isinstance(x, Value) else x for x in rest]
            return function(site, _operand(site, first), *others, **kwargs)

        rule(*names, differentiable=differentiable)(promoting)
        return function

    return register


def _direct(op: str, site: Site, *operands: ValueLike) -> Value:
    return apply(op, *operands)


def _reading_its_result(op: str, site: Site, x: Value) -> Value:
    """An op whose derivative reads its result. It is not widened, so that this is the rounded result.

    Where a sigmoid rounds to 1 its slope must be 0, since the loss's own slope there may be huge.
    """
    return apply(op, cast(x, site.dtype))


for _op in ("Exp", "Expm1", "Sqrt", "Tanh", "Sigmoid", "Reciprocal"):
    rule(_op.lower())(functools.partial(_reading_its_result, _op))

_DIRECT = {
    **{op.lower(): op for op in ("Log", "Log1p", "Erf", "Sin", "Cos", "Tan", "Sinh")},
    **{op.lower(): op for op in ("Abs", "Relu", "Mul")},
    "maximum": "Max",
    "minimum": "Min",
}
for _name, _op in _DIRECT.items():
    arithmetic(_name)(functools.partial(_direct, _op))
for _op in ("Cosh", "Atanh"):  # the gradients of their formulas' two terms would cancel
    arithmetic(_op.lower(), differentiable=False)(functools.partial(_direct, _op))


def _scaled(x: ValueLike, factor: Scalar) -> ValueLike:
    return x if factor == 1 else x * factor


def _multiply_add(base: Value, x: ValueLike, factor: ValueLike) -> Value:
    """`base + x * factor` with one rounding, as torch's fused instruction gives. Double holds the product."""
    if base.dtype != torch.float32:
        return base + lifted(x, base.dtype) * lifted(factor, base.dtype)
    base, x, factor = (cast(lifted(y, torch.float32), torch.float64) for y in (base, x, factor))
    return cast(base + x * factor, torch.float32)


def _in_result_dtype(site: Site, x: ValueLike) -> Any:
    """An operand as it is for a kernel that first rounds it to the half precision of its result."""
    if site.dtype not in HALVES:
        return x
    if isinstance(x, Value):
        return widened(cast(x, site.dtype))
    return torch.tensor(x, dtype=torch.float64, device="cpu").to(site.dtype).item()


@arithmetic("add")
def add(site: Site, a: Value, b: ValueLike, alpha: Scalar = 1) -> Value:
    return a + b if alpha == 1 else _multiply_add(a, b, alpha)


@arithmetic("sub")
def sub(site: Site, a: Value, b: ValueLike, alpha: Scalar = 1) -> Value:
    return a - b if alpha == 1 else _multiply_add(a, b, -alpha)


@arithmetic("rsub")
def rsub(site: Site, a: Value, b: ValueLike, alpha: Scalar = 1) -> Value:
    return sub(site, lifted(b, a.dtype), a, alpha)


@arithmetic("neg")
def neg(site: Site, x: Value) -> Value:
    return -x


@arithmetic("addcmul")
def addcmul(site: Site, x: Value, a: Value, b: Value, value: Scalar = 1) -> Value:
    return _multiply_add(x, _scaled(a, value), b)


@arithmetic("addcdiv", differentiable=False)
def addcdiv(site: Site, x: Value, a: Value, b: Value, value: Scalar = 1) -> Value:
    return x + _scaled(a, value) / b


@arithmetic("lerp")
def lerp(site: Site, start: Value, end: Value, weight: ValueLike) -> Value:
    """Steps from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    weight = lifted(weight, start.dtype)
    near_start = apply("Abs", weight) < 0.5
    return _multiply_add(where(near_start, start, end), end - start, where(near_start, weight, weight - 1))


def _divisor(site: Site, a: Value, b: ValueLike) -> Value:
    """`b` in the dtype of `a`. As in torch, dividing integers by zero is an error."""
    divisor = lifted(b, a.dtype)
    may_be_zero = isinstance(b, Value) or b == 0
    if may_be_zero and not a.dtype.is_floating_point:
        message = "ZeroDivisionError: an integer tensor is divided by zero"
        site.check(~equal(divisor, 0), RuntimeError, message)
    return divisor


def _signs_differ(rest: Value, divisor: Value) -> Value:
    return ~equal(rest, 0) & apply("Xor", rest < 0, divisor < 0)


@arithmetic("div")
def div(site: Site, a: Value, b: ValueLike, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return a / _divisor(site, a, b)
    whole = stopped((floor_divide if rounding_mode == "floor" else _truncated_quotient)(site, a, b))
    # The gradients are zero, even where the quotient's own are infinite.
    return overwritten(a, overwritten(b, whole) if isinstance(b, Value) else whole)


def _truncated_quotient(site: Site, a: Value, b: ValueLike) -> Value:
    quotient = a / _divisor(site, a, b)
    by_scalar = not isinstance(b, Value) or math.prod(b.shape) == 1
    # In half precision, eager rounds the quotient first, unless the divisor is a scalar.
    return trunc(site, quotient if by_scalar else cast(cast(quotient, site.dtype), a.dtype))


@arithmetic("floor_divide")
def floor_divide(site: Site, a: Value, b: ValueLike) -> Value:
    divisor = _divisor(site, a, b)
    rest = apply("Mod", a, divisor, fmod=1)
    quotient = (a - rest) / divisor - cast(_signs_differ(rest, divisor), a.dtype)
    if not a.dtype.is_floating_point:
        return quotient
    # The quotient is whole but for rounding. Plain division gives the sign of a zero, and x / 0.
    below = apply("Floor", quotient)
    whole = where(quotient - below > 0.5, below + 1, below)
    return apply("Floor", where(equal(divisor, 0) | equal(quotient, 0), a / divisor, whole))


@arithmetic("fmod", differentiable=False)
def fmod(site: Site, a: Value, b: ValueLike) -> Value:
    return apply("Mod", a, _divisor(site, a, _in_result_dtype(site, b)), fmod=1)


@arithmetic("remainder", differentiable=False)
def remainder(site: Site, a: Value, b: ValueLike) -> Value:
    a = lifted(_in_result_dtype(site, a), a.dtype)
    divisor = _divisor(site, a, _in_result_dtype(site, b))
    rest = apply("Mod", a, divisor, fmod=1)
    return where(_signs_differ(rest, divisor), rest + divisor, rest)


@arithmetic("pow")
def power(site: Site, x: Value, exponent: ValueLike) -> Value:
    if not isinstance(exponent, Value):
        if exponent in (1, 2, 3):
            return functools.reduce(Value.__mul__, [x] * int(exponent))
        if exponent in (0.5, -0.5):
            return apply("Sqrt", x) if exponent > 0 else rsqrt(site, x)
    if not x.dtype.is_floating_point:
        return NotImplemented
    return apply("Pow", x, _in_result_dtype(site, exponent))


@arithmetic("rsqrt")
def rsqrt(site: Site, x: Value) -> Value:
    return 1 / apply("Sqrt", x)


@arithmetic("exp2")
def exp2(site: Site, x: Value) -> Value:
    return apply("Pow", 2, x)


def _logarithm(base: int, x: Value) -> Value:
    """Exact at the powers of `base`, where `log(x) / log(base)` may fall just short of the whole number."""
    if x.dtype != torch.float64:  # rounding a double to the result then removes the error
        return apply("Log", cast(x, torch.float64)) / math.log(base)
    # With no wider type to use, log(x) = n + log(x / base^n), for the nearest power that double can hold.
    limit = math.floor(-math.log(torch.finfo(torch.float64).tiny, base))
    nearest = apply("Round", apply("Log", apply("Abs", stopped(x))) / math.log(base))
    n = apply("Min", apply("Max", nearest, -limit), limit)
    return n + apply("Log", x / apply("Pow", base, n)) / math.log(base)


@arithmetic("log2")
def log2(site: Site, x: Value) -> Value:
    return _logarithm(2, x)


@arithmetic("log10")
def log10(site: Site, x: Value) -> Value:
    return _logarithm(10, x)


def _rounded(op: str, site: Site, x: Value) -> Value:
    return apply(op, x) if x.dtype.is_floating_point else x


for _name, _op in {"floor": "Floor", "ceil": "Ceil", "round.default": "Round"}.items():
    arithmetic(_name)(functools.partial(_rounded, _op))


@arithmetic("trunc")
def trunc(site: Site, x: Value) -> Value:
    return where(x < 0, apply("Ceil", x), apply("Floor", x)) if x.dtype.is_floating_point else x


@arithmetic("frac")
def frac(site: Site, x: Value) -> Value:
    """Torch 2.11's decomposition gives a zero the wrong sign."""
    return x - stopped(trunc(site, x))


@arithmetic("sign", "sgn", differentiable=False)
def sign(site: Site, x: Value) -> Value:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@arithmetic("clamp.default", "clamp_min.default")
def clamp(site: Site, x: Value, low: Scalar | None = None, high: Scalar | None = None) -> Value:
    low, high = (None if bound is None else _in_result_dtype(site, bound) for bound in (low, high))
    has_nan = any(bound is not None and math.isnan(bound) for bound in (low, high))
    leaves_no_room = low is not None and high is not None and low >= high
    if has_nan or leaves_no_room:
        return NotImplemented
    bounds = [None if bound is None else lifted(bound, x.dtype) for bound in (low, high)]
    return emit("Clip", [x, *bounds], x.shape)


@arithmetic("clamp_max.default")
def clamp_max(site: Site, x: Value, high: Scalar) -> Value:
    return clamp(site, x, None, high)


# How a tie shares its gradient with a tensor bound differs between torch's releases, so torch's is attached.
@arithmetic("clamp.Tensor", "clamp_min.Tensor", differentiable=False)
def clamp_to_tensors(site: Site, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else apply("Max", x, low)
    return x if high is None else apply("Min", x, high)


@arithmetic("clamp_max.Tensor", differentiable=False)
def clamp_max_to_tensor(site: Site, x: Value, high: Value) -> Value:
    return apply("Min", x, high)


@arithmetic("hardtanh")
def hardtanh(site: Site, x: Value, low: Scalar = -1, high: Scalar = 1) -> Value:
    return where(x >= high, high, where(x <= low, min(low, high), x))


@arithmetic("threshold")
def threshold(site: Site, x: Value, limit: Scalar, value: Scalar) -> Value:
    return where(x <= limit, value, x)


@arithmetic("leaky_relu", "_prelu_kernel")
def leaky_relu(site: Site, x: Value, slope: ValueLike = 0.01) -> Value:
    is_trained = isinstance(slope, Value) and slope.live  # its gradient must not read an infinite `x`
    return where(x > 0, x, (where(x > 0, 0, x) if is_trained else x) * slope)


@arithmetic("silu")
def silu(site: Site, x: Value) -> Value:
    return x * apply("Sigmoid", x)


def _tanh_of_softplus(x: Value) -> tuple[Value, Value]:
    """And e^x, from which it follows: tanh(log(1 + e)) = n / (n + 2), with n = e (e + 2)."""
    e = apply("Exp", where(x > _MISH_IS_LINEAR, _MISH_IS_LINEAR, x))
    n = e * (e + 2)
    return n / (n + 2), e


@arithmetic("mish", differentiable=False)
def mish(site: Site, x: Value) -> Value:
    return x * _tanh_of_softplus(x)[0]


@arithmetic("mish_backward")
def mish_backward(site: Site, g: Value, x: Value) -> Value:
    tanh, e = _tanh_of_softplus(x)
    return g * (tanh + x * (e / (1 + e)) * (1 - tanh * tanh))


@arithmetic("gelu")
def gelu(site: Site, x: Value, approximate: str = "none") -> Value:
    return apply("Gelu", x, approximate=approximate)


@arithmetic("tanh_backward")
def tanh_backward(site: Site, g: Value, y: Value) -> Value:
    return g * (1 - y * y)


@arithmetic("sigmoid_backward")
def sigmoid_backward(site: Site, g: Value, y: Value) -> Value:
    return g * (1 - y) * y


@arithmetic("threshold_backward")
def threshold_backward(site: Site, g: Value, x: Value, limit: Scalar) -> Value:
    return where(x <= limit, 0, g)


@rule("clone", "_to_copy", "lift_fresh_copy")
def clone(site: Site, x: Value, **options: Any) -> Value:
    if site.dtype in HALVES and x.dtype in (torch.float32, torch.float64):
        return OnnxNode("Cast", [x], [(x.shape, site.dtype)], to=site.dtype, copies=Note(True)).outputs[0]
    return x


@rule("copy", "fill")
def copy(site: Site, x: Value, source: ValueLike, non_blocking: bool = False) -> Value:
    return overwritten(x, expand(lifted(source, site.dtype), site.shape))


@rule("zero")
def zero(site: Site, x: Value) -> Value:
    return copy(site, x, 0)


@rule("_assert_async")
def assert_async(site: Site, holds: Value, message: str = "an asserted tensor is false") -> list[Value]:
    site.check(cast(holds, torch.bool), RuntimeError, message)
    return []
