"""Traces torch's `_foreach` functions, which optimizers use, as one call for each tensor of the lists."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...support.private.dispatch import LIST_FUNCTIONS

# Where the method of the same name means something else, or takes no number.
_METHODS: dict[str, Callable[..., Tensor]] = {
    "norm": torch.linalg.vector_norm,
    "maximum": Tensor.clamp_min,
    "maximum_": Tensor.clamp_min_,
    "minimum": Tensor.clamp_max,
    "minimum_": Tensor.clamp_max_,
    "pow": pow,
}
_SCALED = ("addcmul", "addcdiv")  # whose fourth argument is the method's `value`


def can_open(function: Any, args: Sequence[Any]) -> bool:
    name = LIST_FUNCTIONS.get(function)
    if name is None or not (name in _METHODS or hasattr(Tensor, name)):
        return False
    has_packed_values = name.startswith(_SCALED) and any(isinstance(x, Tensor) for x in args)
    return not has_packed_values and len({len(x) for x in args if isinstance(x, list | tuple)}) == 1


def opened(function: Any, *args: Any, **kwargs: Any) -> Any:
    name = LIST_FUNCTIONS[function]
    method = functools.partial(_METHODS.get(name) or getattr(Tensor, name), **kwargs)
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    results = []
    for operands in zip(*(x if isinstance(x, list | tuple) else [x] * count for x in args)):
        is_scaled = name.startswith(_SCALED) and len(operands) == 4
        results.append(method(*operands[:3], value=operands[3]) if is_scaled else method(*operands))
    return args[0] if name.endswith("_") else tuple(results)
