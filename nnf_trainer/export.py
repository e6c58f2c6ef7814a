"""Turns an objective into an ONNX model that says everything training needs to know."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import nn

from .frontend import trees


@dataclass(frozen=True)
class Output:
    """Stands for one of the model's outputs among the leaves of a result."""

    name: str


@dataclass(frozen=True)
class Exported:
    """An objective as ONNX. Each input of `model` is fed, captured or the seed, and none has data.

    A leaf's position is its place in `trees.flatten((args, kwargs))`.
    """

    model: onnx.ModelProto
    # Input -> leaf position. Tensors are taken contiguous, and a float as a float64 scalar.
    # A float leaf that is not listed was baked in, like every other Python value.
    fed: Mapping[str, int]
    # Input -> the real tensor that the objective used. The input is `in_memory_order(tensor)`.
    captured: Mapping[str, torch.Tensor]
    # Real tensors that were read as views of a captured one. The model holds while they stay in place.
    aliases: Sequence[torch.Tensor]
    # The captured inputs to differentiate by. A trained tensor that the objective never used is absent.
    trained: Sequence[str]
    # Input that the objective writes to -> the output with its next value, in the input's own layout.
    # It may be a batch tensor, or a trained one, whose optimizer then starts from that value.
    updates: Mapping[str, str]
    seed: str | None  # the int32[2] input behind all random draws
    loss: str | None  # the output to differentiate: it has one element, and is also part of the result
    structure: trees.Structure
    leaves: Sequence[Any]  # of the result: an `Output` or a plain value

    def result(self, outputs: Mapping[str, torch.Tensor]) -> Any:
        """What the objective returns, given the model's outputs."""
        leaves = [outputs[leaf.name] if isinstance(leaf, Output) else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, leaves)


def export(
    objective: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    device: torch.device,
    trained: Sequence[torch.Tensor] = (),
    names: Mapping[str, torch.Tensor] | None = None,
    modules: Mapping[str, nn.Module] | None = None,
    needs_loss: bool = True,
) -> Exported:
    """Traces `objective(*args, **kwargs)` on fake tensors, with grad enabled and the caller's autocast.

    Batch tensors and arrays are taken to be on `device`. `names` names captured tensors, of which tied ones
    take their first name, and `modules` names the origins of nodes. No real tensor is written, and no
    random number is drawn. The objective may run more than once.

    Raises `UnsupportedError`, which lists every cause with its source line. The objective's own errors,
    such as a wrong shape, pass through, and a missing or non-scalar loss is a `ValueError`.
    """
    raise NotImplementedError


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A captured tensor, or one with its strides, as the contiguous view that the model takes."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis)))


@contextmanager
def same_draws(seed: torch.Tensor) -> Iterator[None]:
    """Inside, eager PyTorch draws the random numbers that an exported model draws from `seed`.

    Run the objective and its backward pass inside. Torch's generator ends as it began.
    """
    raise NotImplementedError
