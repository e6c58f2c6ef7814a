"""The function that is traced, with all that the tracer must know about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .dynamism import Dynamism


@dataclass(frozen=True)
class Objective:
    """A function of a batch. For a Trainer, it calls the model and then the loss."""

    function: Callable[..., Any]
    device: torch.device  # where it runs. Unless it is a step function, the batch is taken to be there
    trained: Sequence[torch.Tensor] = ()  # the tensors to differentiate by
    needs_loss: bool = True
    standalone: bool = False  # whether the program is to run with no Python beside it
    # Names for the tensors that the function captures. Tied ones take their first name.
    names: Mapping[str, torch.Tensor] = field(default_factory=dict)
    # Names for the modules from which operators come.
    modules: Mapping[str, nn.Module] = field(default_factory=dict)
    # The user's own objects behind `function`, from which guards follow what it reads.
    roots: Mapping[str, Any] = field(default_factory=dict)
    # Whether it is a step function, which may use `backward()` and `.grad`, in the caller's grad mode.
    is_step: bool = False
    dynamism: Dynamism | None = None
    # Whether to differentiate by the batch's tensors that require grad too, and by any that has a history.
    differentiates_inputs: bool = False
