"""An optimizer's own `step`, as a function of the gradients that can be traced as any objective is."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ..guards.python.places import Place


class OwnStep:
    """Clips, and steps the optimizers in order. It leaves every `.grad` cleared."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.receivers: list[torch.Tensor] = []  # the parameters to which the gradients of a call belong
        self.max_norm: list[float | None] = [None]
        # Guards do not follow the attributes of our own objects, but they do the entries of these lists.
        self.roots = {
            "optimizers": self.optimizers,
            "parameters": self.receivers,
            "max_grad_norm": self.max_norm,
        }

    def __call__(self, *gradients: torch.Tensor) -> torch.Tensor | None:
        """Returns the norm before clipping, if it clips."""
        return _step(self.optimizers, self.receivers, self.max_norm[0], gradients)

    def hyperparameters(self) -> Iterator[Place]:
        """The floats that a scheduler may change."""
        yield Place("max_grad_norm", self.max_norm, (0,))
        for optimizer in self.optimizers:
            for i, group in enumerate(optimizer.param_groups):
                for key, value in group.items():
                    place = Place(f"param_groups[{i}][{key!r}]", group, (key,))
                    if key == "lr" or isinstance(value, float):
                        yield place
                    elif type(value) is tuple:
                        yield from (place.entry(j) for j, item in enumerate(value) if isinstance(item, float))


def _step(
    optimizers: Sequence[torch.optim.Optimizer],
    receivers: Sequence[torch.Tensor],
    max_norm: float | None,
    gradients: Sequence[torch.Tensor],
) -> torch.Tensor | None:
    parameters = [x for optimizer in optimizers for group in optimizer.param_groups for x in group["params"]]
    try:
        for parameter in parameters:
            parameter.grad = None
        for parameter, gradient in zip(receivers, gradients):
            parameter.grad = torch.empty_like(parameter).copy_(gradient)  # some optimizers write to it
        norm = None if max_norm is None else nn.utils.clip_grad_norm_(parameters, max_norm)
        for optimizer in optimizers:
            optimizer.step()
    finally:
        for parameter in parameters:
            parameter.grad = None
    return norm
