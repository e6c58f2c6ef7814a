"""Arithmetic, comparisons, logic and casts."""

import functools
import math
from collections.abc import Callable

import torch

from ...graph import composites, ops
from ...graph.ir import Node, Slot, apply, broadcast, broadcast_shapes, full
from .context import Context, is_static, known, rounded_once, torch_dtype


def _call(name: str, *operands: Node) -> Node:
    """A pointwise ATen op that has no primitive. It passes no gradient."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    inputs = [ops.stop_gradient(broadcast(x, shape)) for x in operands]
    slots = tuple(Slot(i) for i in range(len(inputs)))
    return ops.call(name, inputs, [(shape, inputs[0].dtype)], slots, fallible=False)[0]


def _inverse_function(name: str, x: Node, slope: Callable[[Node], Node]) -> Node:
    """An inverse trigonometric or hyperbolic function, computed by torch. `slope` is its derivative."""
    tangent = x * slope(ops.stop_gradient(x))
    return ops.with_gradient_of(_call(f"aten.{name}.default", x), tangent)


def _in_double(rule: Callable[[Context, Node], Node]) -> Callable[[Context, Node], Node]:
    """Makes a rule compute in float64, so that the parts of its formula neither round nor overflow."""

    @functools.wraps(rule)
    def widened(ctx: Context, x: Node) -> Node:
        return ops.cast(rule(ctx, ops.cast(x, torch.float64)), x.dtype)

    return widened


def _primitive(op: str) -> Callable[[Context, Node], Node]:
    """The rule for an op that is one of the graph's own maps."""
    return lambda ctx, x: apply(op, x)


Abs, Floor, Round, Sqrt, Erf = map(_primitive, ("abs", "floor", "round", "sqrt", "erf"))
Exp, Expm1, Log, Log1p = map(_primitive, ("exp", "expm1", "log", "log1p"))
Sin, Cos, Tanh, Sigmoid = map(_primitive, ("sin", "cos", "tanh", "sigmoid"))


def Add(ctx: Context, a: Node, b: Node, *, biased: tuple[Node, Node, float, float] | None = None) -> Node:
    """`biased` is a note of our own exporter: the sum ends an `addmm` or its like, which rounds only once."""
    return a + b if biased is None else composites.biased(*biased)


def Sub(ctx: Context, a: Node, b: Node) -> Node:
    return a - b


def Mul(ctx: Context, a: Node, b: Node) -> Node:
    return a * b


def Div(ctx: Context, a: Node, b: Node) -> Node:
    return a / b


def Mod(ctx: Context, a: Node, b: Node, *, fmod: int = 0) -> Node:
    rest = apply("rem", a, b)
    if fmod:
        return rest
    signs_differ = apply("ne", rest, 0) & ((rest < 0) ^ (b < 0))  # the result has the divisor's sign
    return ops.where(signs_differ, rest + b, rest)


def Pow(ctx: Context, x: Node, y: Node) -> Node:
    has_one_known_exponent = y.size == 1 and y.rank <= x.rank and is_static(y)
    if has_one_known_exponent:
        exponent, wide = known(y)[0], ops.widened(x)
        if exponent in (1, 2, 3):
            return ops.cast(functools.reduce(Node.__mul__, [wide] * int(exponent)), x.dtype)
        if exponent in (0.5, -0.5) and x.dtype.is_floating_point:
            root = apply("sqrt", wide)
            return ops.cast(root if exponent > 0 else 1 / root, x.dtype)
    if not x.dtype.is_floating_point and not y.dtype.is_floating_point:
        return _call("aten.pow.Tensor_Tensor", x, ops.cast(y, x.dtype))
    dtype = ops.widened(x).dtype if x.dtype.is_floating_point else torch.float64
    return ops.cast(apply("pow", ops.cast(x, dtype), ops.cast(y, dtype)), x.dtype)


def Sum(ctx: Context, *terms: Node) -> Node:
    return functools.reduce(Node.__add__, terms)


def Mean(ctx: Context, *terms: Node) -> Node:
    return Sum(ctx, *terms) / len(terms)


def Max(ctx: Context, *operands: Node) -> Node:
    return functools.reduce(functools.partial(apply, "maximum"), operands)


def Min(ctx: Context, *operands: Node) -> Node:
    return functools.reduce(functools.partial(apply, "minimum"), operands)


@functools.cache
def _clamp_passes_gradient_at_bounds() -> bool:
    """Whether `clamp` passes the whole gradient at a tie. Newer torch passes none, or half for a tensor."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0] == 1)


def _bounded(op: str, x: Node, bound: Node) -> Node:
    """The "maximum" or "minimum" of `x` and a bound, with the gradient that `torch.clamp` has at a tie."""
    value = apply(op, x, bound)
    lower, upper = (bound, x) if op == "maximum" else (x, bound)
    is_number = bound.op == "full"
    if _clamp_passes_gradient_at_bounds():
        is_within = lower <= upper
    elif is_number:
        is_within = lower < upper
    else:
        return value  # whose gradient is shared at a tie
    if is_number:
        return ops.where(is_within, x, ops.stop_gradient(value))  # a NaN stays, and gets no gradient
    return ops.with_gradient_of(value, ops.where(is_within, x, bound))


def Clip(ctx: Context, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else _bounded("maximum", x, low)
    return x if high is None else _bounded("minimum", x, high)


def Neg(ctx: Context, x: Node) -> Node:
    return -x


def Sign(ctx: Context, x: Node) -> Node:
    sign = ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)
    if not x.dtype.is_floating_point:
        return sign
    sign = ops.where(IsNaN(ctx, x), x, sign)  # as in NumPy and onnxruntime; torch's is zero
    # Its gradient is zero, as floor's is. With none, an optimizer would skip the weight.
    return ops.with_gradient_of(sign, apply("floor", x))


def Ceil(ctx: Context, x: Node) -> Node:
    return -apply("floor", -x)


def Reciprocal(ctx: Context, x: Node) -> Node:
    return 1 / x


def Tan(ctx: Context, x: Node) -> Node:
    if x.dtype == torch.float64:
        return apply("sin", x) / apply("cos", x)
    # Computed in float64, so that it rounds once. It is written as 2 sin(x)^2 / sin(2x), because an exported
    # step must run on onnxruntime, which has no float64 cosine.
    wide = ops.cast(ops.stop_gradient(x), torch.float64)
    sine = apply("sin", wide)
    y = ops.where(apply("eq", wide, 0), wide, 2 * sine * sine / apply("sin", 2 * wide))
    return ops.with_gradient_of(ops.cast(y, x.dtype), x * ops.cast(1 + y * y, x.dtype))


@_in_double
def Sinh(ctx: Context, x: Node) -> Node:
    return (apply("expm1", x) - apply("expm1", -x)) * 0.5


@_in_double
def Cosh(ctx: Context, x: Node) -> Node:
    return (apply("exp", x) + apply("exp", -x)) * 0.5


def Asin(ctx: Context, x: Node) -> Node:
    return _inverse_function("asin", x, lambda x: 1 / apply("sqrt", 1 - x * x))


def Acos(ctx: Context, x: Node) -> Node:
    return _inverse_function("acos", x, lambda x: -1 / apply("sqrt", 1 - x * x))


def Atan(ctx: Context, x: Node) -> Node:
    return _inverse_function("atan", x, lambda x: 1 / (x * x + 1))


def Asinh(ctx: Context, x: Node) -> Node:
    return _inverse_function("asinh", x, lambda x: 1 / apply("sqrt", x * x + 1))


def Acosh(ctx: Context, x: Node) -> Node:
    return _inverse_function("acosh", x, lambda x: 1 / apply("sqrt", x * x - 1))


@rounded_once
def Atanh(ctx: Context, x: Node) -> Node:
    return (apply("log1p", x) - apply("log1p", -x)) * 0.5


def Equal(ctx: Context, a: Node, b: Node) -> Node:
    return apply("eq", a, b)


def Less(ctx: Context, a: Node, b: Node) -> Node:
    return a < b


def LessOrEqual(ctx: Context, a: Node, b: Node) -> Node:
    return a <= b


def Greater(ctx: Context, a: Node, b: Node) -> Node:
    return a > b


def GreaterOrEqual(ctx: Context, a: Node, b: Node) -> Node:
    return a >= b


def IsNaN(ctx: Context, x: Node) -> Node:
    return apply("ne", x, x)


def IsInf(ctx: Context, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    if detect_negative and detect_positive:
        return apply("eq", apply("abs", x), math.inf)
    if detect_negative or detect_positive:
        return apply("eq", x, math.inf if detect_positive else -math.inf)
    return full(x.shape, False, torch.bool)


def Not(ctx: Context, x: Node) -> Node:
    return ~x


def And(ctx: Context, a: Node, b: Node) -> Node:
    return a & b


def Or(ctx: Context, a: Node, b: Node) -> Node:
    return a | b


def Xor(ctx: Context, a: Node, b: Node) -> Node:
    return a ^ b


BitwiseNot, BitwiseAnd, BitwiseOr, BitwiseXor = Not, And, Or, Xor


def BitShift(ctx: Context, x: Node, y: Node, *, direction: str) -> Node:
    return _call(f"aten.bitwise_{'left' if direction == 'LEFT' else 'right'}_shift.Tensor", x, y)


def Where(ctx: Context, condition: Node, a: Node, b: Node) -> Node:
    return ops.where(condition, a, b)


def Cast(
    ctx: Context, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up", copies: bool = False
) -> Node:
    """`copies` is a note of our own exporter: torch itself made this cast. The rest concern 8-bit floats."""
    return (composites.autocast if copies else ops.cast)(x, torch_dtype(to))


def CastLike(ctx: Context, x: Node, like: Node, *, saturate: int = 1, round_mode: str = "up") -> Node:
    return ops.cast(x, like.dtype)
