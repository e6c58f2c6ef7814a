"""Python's arithmetic on a data-dependent number, such as `loss.item()`, done inside the program.

The graph does it where int64 and float64 give Python's own results, but for the last bit of a logarithm or
the like, and guesses that they will go on doing so. For the rest the program calls Python.
"""

import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...onnx_io import values
from ...onnx_io.values import Value
from ..results import Computed
from ..tracing.trace import Trace
from . import host_ops

_AS_FOR_TENSORS = (
    *(operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.abs),
    *(operator.floordiv, operator.mod),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
)
_TESTS = ("isnan", "isinf", "isfinite")


def _on_floats(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*(x.double() for x in operands))


def _to_integer(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x).long() if x.is_floating_point() else x


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    **{function: function for function in _AS_FOR_TENSORS},
    **{getattr(math, name): _on_floats(getattr(torch, name)) for name in ("sqrt", "exp", "log", "tanh")},
    **{getattr(module, name): getattr(torch, name) for name in _TESTS for module in (math, numpy)},
    **{getattr(math, name): _to_integer(getattr(torch, name)) for name in ("floor", "ceil", "trunc")},
    operator.truediv: _on_floats(torch.div),
    operator.pow: _on_floats(torch.pow),
    min: lambda a, b: torch.where(b < a, b, a),
    max: lambda a, b: torch.where(b > a, b, a),
    round: _to_integer(torch.round),
    int: _to_integer(torch.trunc),
    float: Tensor.double,
    bool: lambda x: x != 0,
}
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_ONLY_UNARY = (round, math.log)  # a second argument gives digits, or a base

# Where each function gives a number. Outside that, Python raises and a tensor would not.
_DOMAINS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys(_DIVISIONS, lambda _, divisor: divisor != 0),
    **dict.fromkeys((math.floor, math.ceil, math.trunc, round, int), torch.isfinite),
    math.sqrt: lambda x: ~(x < 0),
    math.log: lambda x: ~(x <= 0),
    math.exp: lambda x: x.double().exp().isfinite() | ~x.isfinite(),
    operator.pow: lambda x, y: x.double().pow(y).isfinite() | ~(x + y).isfinite(),
}
_LARGEST = 2**62  # of the ints that the graph computes
_MAY_GROW = (operator.add, operator.sub, operator.mul, math.floor, math.ceil, math.trunc, round, int)
_NAMES = {function: name for name, function in host_ops.FUNCTIONS.items()}
_NO_ERROR = "that Python's arithmetic does not raise"


def may_raise(function: Any, constants: Sequence[Any]) -> bool:
    """Whether Python can raise an error here. `constants` has None for each operand that changes."""
    if function in _DIVISIONS:
        return not constants[1]
    if function is round and len(constants) == 2:
        return False
    is_lenient = isinstance(function, numpy.ufunc) or function is numpy.clip  # they give NaN
    return function in _DOMAINS or (function in _NAMES and function not in _FUNCTIONS and not is_lenient)


def is_for_the_graph(function: Any, numbers: Sequence[Any], result: Any) -> bool:
    """Whether the graph gives Python's `result`, with its type, for operands like these."""
    if function not in _FUNCTIONS or (len(numbers) > 1 and function in _ONLY_UNARY):
        return False
    are_floats = {isinstance(x, float) for x in numbers}
    has_changing_type = (function is operator.pow and True not in are_floats) or (
        function in (min, max) and len(are_floats) > 1
    )
    is_too_large = any(type(x) is int and abs(x) >= _LARGEST for x in (*numbers, result))
    is_numpys_infinity = function in _DOMAINS and type(result) is numpy.float64 and not math.isfinite(result)
    return not (has_changing_type or is_too_large or is_numpys_infinity or type(result) is complex)


def in_graph(trace: Trace, function: Any, operands: Sequence[Value], dtype: torch.dtype) -> Value:
    """What `function` gives for the numbers that these scalars hold."""
    tensors = [trace.memory.new(x, trace.device) for x in operands]
    if function in _DOMAINS:
        trace.guesses.guess(trace.memory.read(_DOMAINS[function](*tensors)), _NO_ERROR)
    if function in _MAY_GROW and dtype == torch.int64:
        rough = [x.double() for x in tensors]
        estimate = function(*rough) if len(rough) == 2 else rough[0]
        trace.guesses.guess(trace.memory.read(estimate.abs() <= _LARGEST), "that an int fits in 64 bits")
    return values.cast(trace.memory.read(_FUNCTIONS[function](*tensors)), dtype)


def in_python(trace: Trace, term: Computed, outcome: Any, dtype: torch.dtype) -> Value:
    """The term's value. The program guesses that its outcome is of the same type as this result or error."""
    scalars: list[Tensor] = []

    def written(part: Any) -> Any:
        if type(part) is Value:
            scalars.append(trace.memory.new(part, trace.device))
            return {"input": len(scalars) - 1}
        if type(part) is not Computed:
            return part
        if part.function not in _NAMES:
            name = getattr(part.function, "__name__", "a function")
            raise UnsupportedError(
                f"Python computes {name} of a tensor's value, and the step needs the result"
            )
        return [_NAMES[part.function], *map(written, part.operands)]

    expression, kind = json.dumps(written(term)), host_ops.kind_of(outcome)
    result, is_as_guessed = host_ops.arithmetic(expression, scalars, dtype, kind)
    trace.guesses.guess(trace.memory.read(is_as_guessed), f"that Python's arithmetic gives {kind}")
    return trace.memory.read(result)
