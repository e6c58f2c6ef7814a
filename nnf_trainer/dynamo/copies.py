"""Keeps a copy of an argument apart from the argument itself, which a graph of values would not.

Eager PyTorch may save both for the backward pass, and only one of them follows a later write.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..frontend.padding.mode import without_extents
from ..support import trees
from .wiring import memory_of

# The functions whose result may be new memory that holds nothing but the elements of their operand.
_COPYING = (
    *("clone", "contiguous", "flatten", "ravel", "reshape", "reshape_as", "to", "type", "flip", "fliplr"),
    *("flipud", "repeat", "repeat_interleave", "tile", "cat", "concat", "concatenate", "stack"),
)
# These do the same, given a zero or a one.
_NEUTRAL = ("add", "sub", "mul", "div", "truediv", "pow", "radd", "rmul")


class DistinctCopies(TorchFunctionMode):
    """Passes each such copy through a `where` on a condition that is an input, and so cannot be folded."""

    def __init__(self, args: Sequence[Any], true: Tensor) -> None:
        super().__init__()
        self._true = true
        with without_extents():
            self._memories = {memory_of(x) for x in args if isinstance(x, Tensor)}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "").strip("_")
        is_neutral = name in _NEUTRAL and any(type(x) in (int, float) and x in (0, 1) for x in args)
        if (is_neutral or name in _COPYING) and self._is_copy(
            result, trees.tensors_in(args if is_neutral else args[:1])
        ):
            return torch.where(self._true, result, result)
        return result

    def _is_copy(self, result: Any, operands: Sequence[Tensor]) -> bool:
        if len(operands) != 1 or not isinstance(result, Tensor):
            return False
        with without_extents():
            is_alike = result.dtype == operands[0].dtype and result.device == self._true.device
            return is_alike and memory_of(operands[0]) in self._memories - {memory_of(result)}
