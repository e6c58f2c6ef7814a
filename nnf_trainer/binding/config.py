"""What a Trainer was given, shared by everything that it compiles."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..codegen_flags import Flags
from ..frontend.dynamism import Dynamism
from ..frontend.objective import Objective
from ..support import private
from . import names
from .own_step import OwnStep

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


class Mode(Enum):
    """What a compiled step computes."""

    TRAIN = "train"
    BACKWARD = "backward"
    EVALUATE = "evaluate"
    PREDICT = "predict"

    @property
    def differentiates(self) -> bool:
        return self in (Mode.TRAIN, Mode.BACKWARD)


@dataclass(eq=False)
class Config:
    """The user's choices. Only the user changes them, by assigning `optimizer` or `max_grad_norm`."""

    model: Any
    loss_func: Any
    device: torch.device | None
    flags: Flags
    optimizer: Optimizers | None
    max_grad_norm: float | None
    engine: str
    strict: bool
    verify: bool
    workdir: Path | None
    standalone: bool = False  # whether its steps are to be exported

    def compute(self, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        """The objective, or for `PREDICT` the model's output."""
        if self.loss_func is None or mode is Mode.PREDICT:
            return self.forward(*args, **kwargs)
        if not args:
            raise TypeError("with a loss_func, the last positional argument must be the target")
        return self.loss_func(self.forward(*args[:-1], **kwargs), args[-1])

    def objective(self, mode: Mode, others: Mapping[str, Any], dynamism: Dynamism | None = None) -> Objective:
        """`others` are further objects whose attributes it may read."""
        return Objective(
            functools.partial(self.compute, mode),
            self.current_device(),
            trained=self.trained() if mode.differentiates else [],
            needs_loss=mode.differentiates,
            standalone=self.standalone,
            names=self.named_tensors(),
            modules=self.named_modules(),
            roots={**self.roots, **others},
            sets_grads=isinstance(self.model, OwnStep),
            dynamism=None if self.standalone else dynamism,
            differentiates_inputs=mode.differentiates and not self.standalone,
        )

    @property
    def is_replicated(self) -> bool:
        """Whether we average gradients in place of a data-parallel wrapper."""
        return isinstance(self.model, DistributedDataParallel) and self.unsupported_torch() is None

    def unsupported_torch(self) -> str | None:
        """Why nothing can be compiled, if this torch lacks a private name that we need."""
        if isinstance(self.model, DistributedDataParallel):
            return private.complaint(*private.distributed.missing_from(self.model))
        return private.complaint()

    @property
    def forward(self) -> Any:
        """The model, without a data-parallel wrapper."""
        return self.model.module if self.is_replicated else self.model

    @property
    def roots(self) -> dict[str, Any]:
        if isinstance(self.model, OwnStep):
            return self.model.roots
        return {"model": self.forward, "loss_func": self.loss_func}

    def modules(self) -> nn.Module:
        """The model and the loss, as far as they are modules."""
        return nn.ModuleDict({name: x for name, x in self.roots.items() if isinstance(x, nn.Module)})

    @contextmanager
    def in_eval_mode(self, others: Iterable[nn.Module] = ()) -> Iterator[None]:
        """Afterwards each module, and each of `others`, is back in its own mode."""
        roots = [*self.modules().children(), *others]
        modes = {module: module.training for root in roots for module in root.modules()}
        try:
            for root in roots:
                root.eval()
            yield
        finally:
            for module, training in modes.items():
                module.training = training

    def named_modules(self) -> dict[str, nn.Module]:
        return _as_in_state_dict(list(self.modules().named_modules())[1:])

    def named_tensors(self) -> dict[str, torch.Tensor]:
        modules = self.modules()
        tensors = _as_in_state_dict([*modules.named_parameters(), *modules.named_buffers()])
        return {names.escaped(name): tensor for name, tensor in tensors.items()}

    @property
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        """In the order in which they step."""
        given = self.optimizer
        return (given,) if isinstance(given, torch.optim.Optimizer) else given or ()

    def optimizer_names(self) -> str:
        return " with ".join(type(optimizer).__name__ for optimizer in self.optimizers)

    def groups(self) -> list[tuple[torch.optim.Optimizer, dict[str, Any]]]:
        """Every parameter group, with the optimizer that has it."""
        return [(optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups]

    def parameters(self) -> list[torch.Tensor]:
        """Everything that the optimizers hold."""
        return [parameter for _, group in self.groups() for parameter in group["params"]]

    def trained(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def current_device(self) -> torch.device:
        """Where the step runs: where its weights are now."""
        if self.device is not None and not isinstance(self.model, nn.Module):
            return self.device
        modules = [root for root in (self.model, self.loss_func) if isinstance(root, nn.Module)]
        for module in modules:
            if (parameter := private.objects.first_parameter(module)) is not None:
                return parameter.device
        for tensor in itertools.chain(self.parameters(), *(module.buffers() for module in modules)):
            return tensor.device
        return self.device or torch.device("cpu")


def _as_in_state_dict(named: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name.removeprefix("model."): value for name, value in named}
