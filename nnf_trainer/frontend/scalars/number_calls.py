"""Torch functions that can be given a scalar tensor in place of a Python number, to the same effect.

Each method of `NumberCall` takes a function's arguments, some of which are symbolic numbers. It returns
`NotImplemented` where the effect might differ, and the numbers are then baked in.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.ir import HALVES
from ...onnx_io import values
from ..tracing.trace import Trace


def _spellings(*names: str) -> list[str]:
    return [name + suffix for name in names for suffix in ("", "_")]


def _operators(*names: str) -> list[str]:
    return [f"__{prefix}{name}__" for name in names for prefix in ("", "r", "i")]


_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# In an exported step, a float stays an input only through these. More would rename existing inputs.
_ARITHMETIC = [
    *_spellings("add", "sub", "mul", "div", "true_divide", "pow", "lerp", "masked_fill", *_COMPARISONS),
    *_operators("add", "sub", "mul", "truediv", "div", "pow", *_COMPARISONS),
]
_MORE_ARITHMETIC = [
    *_spellings("subtract", "multiply", "divide", "remainder", "fmod", "floor_divide", "fill"),
    *_operators("mod", "floordiv"),
]
_OPERANDS = ("other", "exponent", "end", "weight", "mask", "value")  # their names, in their order
_METHODS = {
    **dict.fromkeys([*_ARITHMETIC, *_MORE_ARITHMETIC], "arithmetic"),
    **dict.fromkeys(_spellings("clamp", "clip", "clamp_min", "clamp_max"), "clamp"),
    **dict.fromkeys(_spellings("addcmul", "addcdiv"), "add_product"),
    **dict.fromkeys(("tensor", "as_tensor", "scalar_tensor", "new_tensor"), "fill"),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill"),
    **dict.fromkeys(_spellings("addmm", "addmv", "baddbmm", "addbmm"), "add_matmul"),
    **dict.fromkeys(_spellings("index_add"), "index_add"),
    **{name: name for name in ("where", "leaky_relu", "hardtanh", "dropout", "normal", "cross_entropy")},
    "__setitem__": "set_item",
    "gumbel_softmax": "pass_on",
}


def _are_floats(*arguments: Any) -> bool:
    return all(isinstance(x, Tensor) and x.is_floating_point() for x in arguments)


def _are_full(*arguments: Any) -> bool:
    """Whether these are all float32, or all float64."""
    return _are_floats(*arguments) and {x.dtype for x in arguments} in ({torch.float32}, {torch.float64})


class NumberCall:
    def __init__(
        self, function: Any, is_symbolic: Callable[[Any], bool], trace: Trace, standalone: bool
    ) -> None:
        self._function, self._name = function, getattr(function, "__name__", "")
        self._is_symbolic, self._trace, self._standalone = is_symbolic, trace, standalone

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._name not in _METHODS or (self._standalone and (kwargs or self._name not in _ARITHMETIC)):
            return NotImplemented
        method = getattr(self, _METHODS[self._name])
        try:
            inspect.signature(method).bind(*args, **kwargs)
        except TypeError:  # a rarer form of the function
            return NotImplemented
        return method(*args, **kwargs)

    def _tensor(self, number: Any, dtype: torch.dtype, device: torch.device) -> Any:
        """A symbolic or a plain number as a scalar tensor. Anything else stays as it is."""
        if self._is_symbolic(number):
            return self._trace.memory.new(values.cast(number.as_value(), dtype), device)
        if isinstance(number, int | float):
            return self._trace.memory.new(values.scalar(number, dtype), device)
        return number

    def _dtype(self, tensor: Tensor, numbers: Sequence[Any]) -> torch.dtype | None:
        """The dtype in which the tensor meets these numbers, unless that is one in which they may not fit."""
        dtype = torch.result_type(tensor, 1.0 if any(isinstance(x, float) for x in numbers) else 1)
        return dtype if values.is_inexact(dtype) or dtype == torch.int64 else None

    def arithmetic(
        self, *args: Any, alpha: Any = None, rounding_mode: str | None = None, **named: Any
    ) -> Any:
        if named.keys() - _OPERANDS:
            return NotImplemented
        args = (*args, *(named[name] for name in _OPERANDS if name in named))
        if alpha is not None:
            return self._add_scaled(*args, alpha) if len(args) == 2 else NotImplemented
        tensor = next((x for x in args if isinstance(x, Tensor)), None)
        dtype = None if tensor is None else self._dtype(tensor, args)
        if tensor is None or dtype is None or ("pow" in self._name and dtype == torch.int64):
            return NotImplemented
        if not tensor.dim() and tensor.dtype in HALVES and len(args) == 2 and "lerp" not in self._name:
            row = tensor.unsqueeze(0)  # so that the number below is not rounded to half precision
            result = self.arithmetic(*(row if x is tensor else x for x in args), rounding_mode=rounding_mode)
            return tensor if result is row else result.squeeze(0)
        if tensor.dim() and tensor.dtype == dtype and "lerp" not in self._name:
            dtype = values.arithmetic_dtype(dtype)  # here a scalar sways no dtype, and can keep its precision
        operands = [self._tensor(x, dtype, tensor.device) if self._is_symbolic(x) else x for x in args]
        return self._function(*operands, **({"rounding_mode": rounding_mode} if rounding_mode else {}))

    def _add_scaled(self, x: Any, other: Any, alpha: Any) -> Any:
        """Half precision is widened, since torch does not round the product before it adds."""
        if not _are_floats(x, other):
            return NotImplemented
        dtype = torch.result_type(x, other)
        total = self._function(x, other.to(values.arithmetic_dtype(dtype)) * alpha)
        return total if total is x else total.to(dtype)

    def add_product(self, x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any) -> Any:
        return (
            self._function(x, tensor1 * value, tensor2) if _are_full(x, tensor1, tensor2) else NotImplemented
        )

    def add_matmul(self, x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
        """With a `beta` of zero, torch ignores `x` even where it is NaN."""
        if not _are_full(x, a, b) or beta == 0 or torch.is_autocast_enabled(x.device.type):
            return NotImplemented
        return self._function(x.mul_(beta) if self._name.endswith("_") else x * beta, a * alpha, b)

    def index_add(self, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
        if self._is_symbolic(dim) or not _are_full(x, source):
            return NotImplemented
        return self._function(x, dim, index, source * alpha)

    def clamp(self, x: Tensor, /, *bounds: Any, **named: Any) -> Any:
        sides = ("max",) if "max" in self._name else ("min", "max")
        limits = {side: bound for side, bound in (*zip(sides, bounds), *named.items()) if bound is not None}
        dtype = self._dtype(x, list(limits.values()))
        are_numbers = all(isinstance(bound, int | float) and bound == bound for bound in limits.values())
        if dtype is None or not are_numbers or (self._name.endswith("_") and dtype != x.dtype):
            return NotImplemented
        y = x.to(dtype)
        for side in filter(limits.__contains__, ("min", "max")):
            bound = self._tensor(limits[side], dtype, x.device)
            # At a tie, torch's gradient depends on its release, and on whether the bound is a number.
            at_the_bound = bound + (y - bound).clamp(**{side: 0})
            beyond = y < bound if side == "min" else y > bound
            y = torch.where(beyond, bound, torch.where((y - bound) == 0, at_the_bound, y))
        return x.copy_(y) if self._name.endswith("_") else y

    def where(self, first: Tensor, second: Any, third: Any) -> Any:
        """The function takes its condition first, and the method takes it second."""
        is_method = self._function is Tensor.where
        condition, *choices = (second, first, third) if is_method else (first, second, third)
        tensor = next((x for x in choices if isinstance(x, Tensor)), condition)
        dtype = self._dtype(tensor, choices)
        if dtype is None:
            return NotImplemented
        return torch.where(condition, *(self._tensor(x, dtype, condition.device) for x in choices))

    def fill(self, *args: Any, **options: Any) -> Any:
        """A function that makes a tensor of one number or a list of them, which is its last argument."""
        *others, number = [*args, options.pop("fill_value")] if "fill_value" in options else args
        numbers = number if type(number) in (list, tuple) else [number]
        are_numbers = all(self._is_symbolic(x) or type(x) in (int, float) for x in numbers)
        if not (are_numbers and any(map(self._is_symbolic, numbers))):
            return NotImplemented
        if options.get("requires_grad") or "out" in options:
            return NotImplemented
        if numbers is number:
            blank = self._function(*others, [x.__class__(0) for x in numbers], **options)
            return torch.stack([self._tensor(x, blank.dtype, blank.device) for x in numbers])
        blank = self._function(*others, type(number.number)(0), **options)
        return blank.copy_(self._tensor(number, blank.dtype, blank.device))

    def set_item(self, x: Tensor, key: Any, number: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not self._is_symbolic(number) or not all(type(part) in (int, slice, type(...)) for part in parts):
            return NotImplemented
        return self._function(x, key, self._tensor(number, x.dtype, x.device))

    def leaky_relu(self, x: Tensor, negative_slope: Any, inplace: bool = False) -> Any:
        if inplace or self._function is not F.leaky_relu:
            return NotImplemented
        return torch.where(x > 0, x, x * negative_slope)

    def hardtanh(self, x: Tensor, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Any:
        if inplace or self._function is not F.hardtanh or not x.is_floating_point() or not min_val < max_val:
            return NotImplemented
        low, high = (self._tensor(bound, x.dtype, x.device) for bound in (min_val, max_val))
        return torch.where(x >= high, high, torch.where(x <= low, low, x))

    def dropout(self, x: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
        """It makes the one draw that torch's does, so the masks that follow are the same."""
        if inplace or not _are_full(x) or not x.numel():
            return NotImplemented
        if not training and 0 <= p <= 1:
            return x
        if not 0 < p < 1:
            return NotImplemented
        keep = self._tensor(1 - p, torch.float32, x.device)
        return x * (torch.empty_like(x).bernoulli_(keep) / (1 - p))

    def normal(self, mean: Any, std: Any, size: Sequence[int], **options: Any) -> Any:
        if any(map(self._is_symbolic, size)) or options.keys() - {"dtype", "device"} or not std >= 0:
            return NotImplemented
        return torch.randn(size, **options) * std + mean

    def cross_entropy(self, logits: Tensor, target: Tensor, *, label_smoothing: Any, **options: Any) -> Any:
        """Mixes the losses for a smoothing of 0 and of 1, since the loss is linear in it."""
        if any(map(self._is_symbolic, options.values())) or not 0 < label_smoothing < 1:
            return NotImplemented
        sharp, smooth = (self._function(logits, target, label_smoothing=x, **options) for x in (0.0, 1.0))
        return sharp * (1 - label_smoothing) + smooth * label_smoothing

    def pass_on(self, logits: Tensor, **options: Any) -> Any:
        """A function that is written in Python, and only does arithmetic with its numbers."""
        return self._function(logits, **options)
