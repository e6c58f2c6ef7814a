"""Eager PyTorch as it might have been with other kernels, each of which rounds otherwise in its last bit.

Nudged inputs miss the rounding of a value that hardly depends on them. A probability that has saturated is
such a value, and the gradient of a classifier that fits its data is little more than that rounding.
"""

from contextlib import suppress
from typing import Any

import torch

from ...support import trees
from ...support.private.dispatch import OpOverload, TorchDispatchMode, schema


class Rerounding(TorchDispatchMode):
    """Computes each operator once more in a wider dtype, and rounds that result up or down at random."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        results = trees.flatten(result)[0]
        leaves, structure = trees.flatten((args, kwargs or {}))
        dtypes = {x.dtype for x in results if _is_narrow(x)}
        if dtypes and any(map(_is_narrow, leaves)) and _can_be_repeated(op):
            wider = torch.float64 if torch.float32 in dtypes else torch.float32
            args, kwargs = trees.unflatten(structure, [x.to(wider) if _is_narrow(x) else x for x in leaves])
            with suppress(RuntimeError):  # torch has no such kernel, or no memory for it
                for narrow, wide in zip(results, trees.flatten(op(*args, **kwargs))[0]):
                    if _is_narrow(narrow) and wide.dtype == wider:
                        narrow.copy_(self._near(wide, narrow))
        return result

    def _near(self, wide: torch.Tensor, narrow: torch.Tensor) -> torch.Tensor:
        """What rounds to one of the numbers around `wide`. A result that was exact stays as it is."""
        shares = torch.empty(wide.shape, device="cpu").uniform_(-0.5, 0.5, generator=self._generator)
        moved = wide + wide * torch.finfo(narrow.dtype).eps * shares.to(wide.device)
        return torch.where((wide == narrow) | ~narrow.isfinite(), narrow, moved)


def _is_narrow(x: Any) -> bool:
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested
    return is_dense and x.dtype in (torch.float32, torch.bfloat16, torch.float16)


def _can_be_repeated(op: OpOverload) -> bool:
    """Whether it only computes new tensors from its arguments."""
    aliases = any(x.alias_info for x in schema(op).arguments)
    return op.namespace == "aten" and not aliases and torch.Tag.nondeterministic_seeded not in op.tags
