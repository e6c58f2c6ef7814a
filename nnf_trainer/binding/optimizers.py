"""The optimizers of a training step, taken together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

OneOrMoreOptimizers = Optimizer | Sequence[Optimizer]


@dataclass(eq=False)
class Optimizers:
    """Iterates over them in the order in which they step. The user may assign either field at any time."""

    given: OneOrMoreOptimizers | None = None
    max_grad_norm: float | None = None

    def __iter__(self) -> Iterator[Optimizer]:
        return iter((self.given,) if isinstance(self.given, Optimizer) else self.given or ())

    def __str__(self) -> str:
        return " with ".join(type(optimizer).__name__ for optimizer in self)

    def groups(self) -> list[tuple[Optimizer, dict[str, Any]]]:
        """Every parameter group, with the optimizer that has it."""
        return [(optimizer, group) for optimizer in self for group in optimizer.param_groups]

    def parameters(self) -> list[torch.Tensor]:
        """All that they hold, frozen or not."""
        return [parameter for _, group in self.groups() for parameter in group["params"]]

    def trained(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]
