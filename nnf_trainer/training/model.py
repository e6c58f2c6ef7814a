"""A Trainer's model and loss, as the one function that the engine compiles."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..binding.optimizers import Optimizers
from ..binding.target import PythonFunction
from ..guards.retrace import Arguments
from ..support import private
from .on_host import LengthsOnHost


@dataclass(eq=False)
class ModelAndLoss(PythonFunction):
    model: Any
    loss_func: Any
    device: torch.device | None  # as the user gave it
    optimizers: Optimizers  # whose parameters say where a model that is no module runs
    applies_loss: bool = True  # if not, it gives the model's output

    def __post_init__(self) -> None:
        self.is_module = isinstance(self.model, nn.Module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.loss_func is None or not self.applies_loss:
            return self.forward(*args, **kwargs)
        if not args:
            raise TypeError("with a loss_func, the last positional argument must be the target")
        return self.loss_func(self.forward(*args[:-1], **kwargs), args[-1])

    @property
    def roots(self) -> dict[str, Any]:
        return {"model": self.forward, "loss_func": self.loss_func}

    @property
    def forward(self) -> Any:
        """The model, without a data-parallel wrapper."""
        return self.model.module if self.is_replicated else self.model

    @property
    def is_replicated(self) -> bool:
        """Whether we average gradients in place of a data-parallel wrapper."""
        return isinstance(self.model, DistributedDataParallel) and self.unsupported_torch() is None

    def unsupported_torch(self) -> str | None:
        if isinstance(self.model, DistributedDataParallel):
            return private.complaint(*private.distributed.missing_from(self.model))
        return super().unsupported_torch()

    def current_device(self) -> torch.device:
        """Where its weights are now."""
        if self.device is not None and not self.is_module:
            return self.device
        modules = [root for root in (self.model, self.loss_func) if isinstance(root, nn.Module)]
        for module in modules:
            if (parameter := private.objects.first_parameter(module)) is not None:
                return parameter.device
        for tensor in itertools.chain(self.optimizers.parameters(), *(x.buffers() for x in modules)):
            return tensor.device
        return self.device or torch.device("cpu")

    def run_eagerly(self, arguments: Arguments) -> Any:
        with LengthsOnHost() if self._may_pack_on_gpu() else nullcontext():
            return super().run_eagerly(arguments)

    def _may_pack_on_gpu(self) -> bool:
        """A mode slows every call, so it is only for models that may have a recurrent layer."""
        if self.current_device().type != "cuda":
            return False
        return not self.is_module or any(isinstance(x, nn.RNNBase) for x in self.model.modules())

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
