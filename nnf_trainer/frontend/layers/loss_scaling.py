"""The two operators behind `GradScaler`, in operators that fuse with the gradients around them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...support.private.dispatch import UNSCALE_GRADIENTS, UPDATE_SCALE
from ..tracing.trace import Handlers


def handlers() -> Handlers:
    return {UNSCALE_GRADIENTS: _unscale, UPDATE_SCALE: _update_scale}


def _unscale(function: Any, gradients: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1.0)
        gradient.mul_(inverse.reshape(()))


def _update_scale(
    function: Any,
    scale: Tensor,
    successes: Tensor,
    found_inf: Tensor,
    growth: Any,
    backoff: Any,
    interval: Any,
) -> Tensor:
    """The scale shrinks after an overflow, and grows after `interval` steps with none, if it stays finite."""
    overflowed, wide = found_inf.reshape(()) != 0, scale.double()
    is_due, grown = successes + 1 == interval, (wide * growth).float()
    scale.copy_(
        torch.where(overflowed, (wide * backoff).float(), grown.where(is_due & grown.isfinite(), scale))
    )
    successes.add_(1).masked_fill_(overflowed | is_due, 0)
    return scale
