"""What `zero_grad` and clipping do around a step."""

import torch
from torch import nn

from ..backends.base import Interlock
from ..support.notices import warn
from ..support.private.autograd import version_of
from . import wrappers
from .fused_update import has_stock_method
from .optimizers import Optimizers


class Gradients:
    """Clears the `.grad` of the optimizer's parameters, or has the optimizer do so if it has its own way.

    A wrapper that accumulates over several calls, as accelerate's does, skips both `step` and `zero_grad`
    until the last of them. What its `zero_grad` left after one step therefore belongs to the next.
    """

    def __init__(
        self, optimizers: Optimizers, accumulated: bool = False, norm: torch.Tensor | None = None
    ) -> None:
        self.optimizers = optimizers
        self.norm = norm  # of the last step, before clipping. The next run of a program may write to it
        self.accumulated = accumulated  # whether `backward` has left gradients that no step has used
        self.scale: float | torch.Tensor | None = None  # of the loss, during a call of `backward`
        self.interlock = Interlock()
        self._kept: list[tuple[int, int]] = []  # `_marks` of what `zero_grad` left after the last step

    def before_step(self) -> None:
        if not self._kept or self._kept != self._marks():
            self.discard()
        self.accumulated = False

    def clip(self) -> None:
        """Clips `.grad`, unless a wrapper is still accumulating it."""
        optimizers = self.optimizers
        if optimizers.max_grad_norm is None:
            self.norm = None
        elif not any(map(wrappers.is_accumulating, optimizers)):
            for optimizer in optimizers:
                wrappers.unscale(optimizer)
            self.norm = nn.utils.clip_grad_norm_(optimizers.parameters(), optimizers.max_grad_norm)

    def discard(self) -> None:
        """Clears `.grad`, with a warning if that loses the work of `backward`."""
        if self._present():
            self._clear()
            if self.accumulated and not self._present():
                warn(
                    "this step ignores and clears the gradients left by backward(); call step() to apply them"
                )
        self.accumulated, self._kept = False, []

    def after_step(self) -> None:
        is_cleared = self._clear()
        self.accumulated, self._kept = False, [] if is_cleared else self._marks()

    def after_failure(self) -> None:
        if not self._kept:
            self._clear()

    def _present(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.optimizers.parameters() if parameter.grad is not None]

    def _marks(self) -> list[tuple[int, int]]:
        """These change when a gradient is written or replaced."""
        return [(id(x.grad), version_of(x.grad)) for x in self.optimizers.parameters() if x.grad is not None]

    def _clear(self) -> bool:
        """Says whether the gradients are surely gone."""
        return all([*map(_zero_grad, self.optimizers)])


def _zero_grad(optimizer: torch.optim.Optimizer) -> bool:
    """Says whether it is torch's own, which takes longer to call than to do."""
    if not has_stock_method(optimizer, "zero_grad"):
        optimizer.zero_grad()
        return False
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
    return True
