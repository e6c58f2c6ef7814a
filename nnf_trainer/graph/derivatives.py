"""One derivative rule for each op. Ties and edges follow PyTorch.

A rule takes the cotangent `g`, the node `y` and its inputs, and gives one cotangent for each input,
or `None` where nothing flows. In half precision it sees `g`, `y` and the inputs as they were rounded.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from . import attention, composites, convolution, ops
from .batching import summands
from .ir import Node, apply
from .op_table import FLOAT_MAPS


@dataclass(frozen=True)
class Region:
    """A cotangent that is zero outside one range of an axis."""

    value: Node
    axis: int
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.value.shape[self.axis]


Cotangents = Sequence[Node | Region | None]


def _pow(g: Node, y: Node, base: Node, power: Node) -> Cotangents:
    of_base = ops.where(apply("eq", power, 0), 0, g * (power * apply("pow", base, power - 1)))
    of_power = g * ops.where(apply("eq", base, 0) & (power >= 0), 0, y * apply("log", base))
    return of_base, of_power


def _truncated(x: Node) -> Node:
    return ops.where(x < 0, -apply("floor", -x), apply("floor", x))


def _larger(g: Node, a: Node, b: Node) -> Cotangents:
    """The larger operand takes the gradient, and equal ones take half each."""
    shared = ops.where(apply("eq", a, b), g * 0.5, g)
    return ops.where(a < b, 0, shared), ops.where(b < a, 0, shared)


def _extreme(g: Node, y: Node, x: Node) -> Cotangents:
    hit, wide = apply("eq", x, y) | apply("ne", x, x), ops.widened(g)
    share = wide / ops.reduce("sum", ops.cast(hit, wide.dtype), y.attrs["axes"])
    return (ops.where(hit, ops.cast(share, g.dtype), 0),)


def _permute(g: Node, y: Node, x: Node) -> Cotangents:
    # (a b)' = b' a', which gives a transposed weight its gradient in its own layout.
    terms = summands(g)
    if y is ops.transpose(x) and all(term.op == "matmul" for term in terms):
        products = [
            ops.matmul(ops.transpose(term.inputs[1]), ops.transpose(term.inputs[0])) for term in terms
        ]
        return (functools.reduce(operator.add, products),)
    return (ops.permute(g, ops.inverse(y.attrs["order"])),)


def _slice(g: Node, y: Node, x: Node) -> Cotangents:
    axis, start, step = (y.attrs[key] for key in ("axis", "start", "step"))
    count = y.shape[axis]
    if step < 0:
        g, start, step = ops.flip(g, axis), start + (count - 1) * step, -step
    if step > 1:  # zeros go where the slice skipped
        spaced = ops.pad(ops.unsqueeze(g, axis + 1), axis + 1, 0, step - 1)
        g = ops.reshape(spaced, ops.resized(g.shape, axis, count * step))
        g = ops.narrow(g, axis, 0, min(count * step, x.shape[axis] - start))
    return (Region(g, axis, start),)


def _window(g: Node, y: Node, x: Node) -> Cotangents:
    axis = y.attrs["axis"]
    return (convolution.fold(g, axis, x.shape[axis], y.attrs["stride"], y.attrs["dilation"]),)


def _concat(g: Node, y: Node, *pieces: Node) -> Cotangents:
    axis, start, parts = y.attrs["axis"], 0, []
    for piece in pieces:
        parts.append(ops.narrow(g, axis, start, piece.shape[axis]))
        start += piece.shape[axis]
    return parts


def _spread(g: Node, index: Node, x: Node, axis: int) -> Node:
    """`g` at the one position of each row of `x` that `index` names, and zero elsewhere."""
    return ops.where(apply("eq", ops.positions(x.shape, axis, index.dtype), index), g, 0)


def _gather(g: Node, y: Node, x: Node, index: Node) -> Cotangents:
    axis = y.attrs["axis"]
    if y.shape[axis] == 1:  # one position a row cannot collide, so a map will do
        clamped = apply("minimum", apply("maximum", index, 0), x.shape[axis] - 1)
        return _spread(g, clamped, x, axis), None
    return ops.scatter_add(ops.zeros_like(x), index, g, axis), None


def _first_max(g: Node, y: Node, x: Node) -> Cotangents:
    axis = y.attrs["axis"]
    return (_spread(g, composites.position_of_extreme("max", x, axis), x, axis),)


def _gelu(g: Node, y: Node, x: Node) -> Cotangents:
    density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return (g * (composites.normal_cdf(x) + x * density),)


def _normalize(g: Node, y: Node, x: Node) -> Cotangents:
    axes = y.attrs["axes"]
    scale = composites.inverse_deviation(x, axes, y.attrs["eps"])
    return ((g - ops.mean(g, axes) - y * ops.mean(g * y, axes)) * scale,)


def _softmax(g: Node, y: Node, x: Node) -> Cotangents:
    axis, g, y = y.attrs["axis"], ops.widened(g), ops.widened(y)
    return (ops.cast(y * (g - ops.reduce("sum", g * y, [axis])), x.dtype),)


def _log_softmax(g: Node, y: Node, x: Node) -> Cotangents:
    axis, g, y = y.attrs["axis"], ops.widened(g), ops.widened(y)
    return (ops.cast(g - apply("exp", y) * ops.reduce("sum", g, [axis]), x.dtype),)


def _conv(g: Node, y: Node, x: Node, w: Node) -> Cotangents:
    return convolution.input_gradient(g, w, **y.attrs), convolution.weight_gradient(g, x, **y.attrs)


def _conv_transpose(g: Node, y: Node, x: Node, w: Node) -> Cotangents:
    return convolution.convolve(g, w, **y.attrs), convolution.weight_gradient(x, g, **y.attrs)


RULES: dict[str, Callable[..., Cotangents]] = {
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * (ops.cast(x > 0, g.dtype) - ops.cast(x < 0, g.dtype)),),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "sqrt": lambda g, y, x: (g / (2 * y),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "sigmoid": lambda g, y, x: (g * (1 - y) * y,),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi) * apply("exp", -(x * x))),),
    "sin": lambda g, y, x: (g * apply("cos", x),),
    "cos": lambda g, y, x: (-g * apply("sin", x),),
    "floor": lambda g, y, x: (ops.zeros_like(x),),
    "round": lambda g, y, x: (ops.zeros_like(x),),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "rem": lambda g, y, a, b: (g, -g * _truncated(a / b)),
    "pow": _pow,
    "maximum": lambda g, y, a, b: _larger(g, a, b),
    "minimum": lambda g, y, a, b: _larger(g, b, a),
    "where": lambda g, y, c, a, b: (None, ops.where(c, g, 0), ops.where(c, 0, g)),
    "cast": lambda g, y, x: (ops.cast(g, x.dtype),),
    "reshape": lambda g, y, x: (ops.reshape(g, x.shape),),
    "permute": _permute,
    "broadcast": lambda g, y, x: (ops.sum_to(g, x.shape),),
    "slice": _slice,
    "window": _window,
    "concat": _concat,
    "sum": lambda g, y, x: (ops.broadcast(g, x.shape),),
    "max": _extreme,
    "min": _extreme,
    "matmul": lambda g, y, a, b: (ops.matmul(g, ops.transpose(b)), ops.matmul(ops.transpose(a), g)),
    "gather": _gather,
    "scatter_add": lambda g, y, base, index, values: (g, None, ops.gather(g, index, y.attrs["axis"])),
    "autocast": lambda g, y, x: (ops.cast(g, x.dtype),),
    "relu": lambda g, y, x: (ops.where(y <= 0, 0, g),),
    "gelu": _gelu,
    "biased": lambda g, y, product, bias: [composites.scaled(g, y.attrs[key]) for key in ("alpha", "beta")],
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "normalize": _normalize,
    "first_max": _first_max,
    "attention": attention.gradients,
    "conv": _conv,
    "conv_input_grad": _conv_transpose,
}


def _rounded_once(rule: Callable[..., Sequence[Node]]) -> Callable[..., Cotangents]:
    """A map's rule, computed on half precision in float32."""
    return lambda g, *values: [ops.cast(x, g.dtype) for x in rule(*map(ops.widened, (g, *values)))]


RULES |= {op: _rounded_once(RULES[op]) for op in (*FLOAT_MAPS, "div")}  # type: ignore[arg-type]
