"""Two operators of our own, by which a running program asks Python what only Python can say exactly."""

import builtins
import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from ...onnx_io.torch_calls import TorchCall

BIG_INT = "an int that no tensor can hold"
REFLECTED = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
)
OPERATORS = (*REFLECTED, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")
# An expression may come from a file, so it can name only these.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"operator.{name}": getattr(operator, name) for name in OPERATORS},
    **{name: getattr(builtins, name) for name in ("bool", "int", "float", "round", "min", "max", "divmod")},
    **{f"math.{name}": x for name, x in vars(math).items() if callable(x) and not name.startswith("_")},
    **{f"numpy.{name}": x for name, x in vars(numpy).items() if isinstance(x, numpy.ufunc)},
    "numpy.clip": numpy.clip,
}

_library = torch.library.Library("nnf_trainer", "FRAGMENT")
_library.define(
    "arithmetic(str expression, Tensor[] scalars, ScalarType dtype, str kind) -> (Tensor, Tensor)"
)
_library.define("raises(str call, Tensor[] operands, str error) -> Tensor")
arithmetic = torch.ops.nnf_trainer.arithmetic
raises = torch.ops.nnf_trainer.raises


def kind_of(outcome: Any) -> str:
    """The name of the type of a result, or of the exception that came in its place."""
    return BIG_INT if type(outcome) is int and not -(2**63) <= outcome < 2**63 else type(outcome).__name__


def _evaluated(expression: Any, numbers: Sequence[Any]) -> Any:
    """An expression is a number, `{"input": position}`, or a list of a function's name and its operands."""
    if isinstance(expression, list):
        name, *operands = expression
        return FUNCTIONS[name](*(_evaluated(operand, numbers) for operand in operands))
    return numbers[expression["input"]] if isinstance(expression, dict) else expression


@torch.library.impl(_library, "arithmetic", "CompositeExplicitAutograd")
def _arithmetic(
    expression: str, scalars: list[Tensor], dtype: torch.dtype, kind: str
) -> tuple[Tensor, Tensor]:
    """The result, or else zero, and whether the outcome is of this `kind`."""
    try:
        with numpy.errstate(all="ignore"):
            outcome = _evaluated(json.loads(expression), [x.item() for x in scalars])
    except (ArithmeticError, ValueError, TypeError) as error:
        outcome = error
    is_expected = kind_of(outcome) == kind
    fits = is_expected and kind != BIG_INT and isinstance(outcome, int | float | numpy.generic)
    result = scalars[0].new_tensor(outcome if fits else 0, dtype=dtype)
    return result, result.new_tensor(is_expected, dtype=torch.bool)


@torch.library.impl(_library, "raises", "CompositeExplicitAutograd")
def _raises(call: str, operands: list[Tensor], error: str) -> Tensor:
    """Whether the call that `torch_calls.describe` wrote raises an error of this class."""
    try:
        TorchCall(call)(*operands, device=operands[0].device)
    except Exception as raised:
        return operands[0].new_tensor(kind_of(raised) == error, dtype=torch.bool)
    return operands[0].new_tensor(False, dtype=torch.bool)


@torch.library.register_fake("nnf_trainer::arithmetic", lib=_library)
def _(expression: str, scalars: list[Tensor], dtype: torch.dtype, kind: str) -> tuple[Tensor, Tensor]:
    return scalars[0].new_empty((), dtype=dtype), scalars[0].new_empty((), dtype=torch.bool)


@torch.library.register_fake("nnf_trainer::raises", lib=_library)
def _(call: str, operands: list[Tensor], error: str) -> Tensor:
    return operands[0].new_empty((), dtype=torch.bool)
