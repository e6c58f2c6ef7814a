"""What the engine is asked to compile: a Python function, what is wanted of it, and the user's options."""

import abc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..backends.base import Interlock
from ..codegen_flags import Flags
from ..frontend.dynamism import Dynamism
from ..frontend.objective import Objective
from ..guards.python.places import Place
from ..guards.retrace import Arguments
from ..pipeline import Averager
from ..support import private
from . import names
from .gradients import Gradients


class PythonFunction(abc.ABC):
    """A function to compile, with the little that must be known of it before it is traced."""

    is_step = False  # whether it takes a step by itself, with any `backward()` and optimizers inside it
    is_module = False  # whether every module that it uses is inside one of its roots
    interlock: Interlock | None = None  # that of the gradients, if it applies those of other programs

    @abc.abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @property
    @abc.abstractmethod
    def roots(self) -> Mapping[str, Any]:
        """The user's objects behind the function, by name. Guards follow what it reads from these."""

    @abc.abstractmethod
    def current_device(self) -> torch.device:
        """Where it runs."""

    def device_of_batch(self) -> torch.device | None:
        """Where the tensors of a batch are moved before the function sees them, if anywhere."""
        return self.current_device()

    def move_to(self, devices: Iterable[torch.device]) -> bool:
        """Hears of the other devices that a trace has met. True if it now runs on one of those."""
        return False

    def unsupported_torch(self) -> str | None:
        """Why nothing can be compiled, if this torch lacks a private name that we need."""
        return private.complaint()

    def changing_numbers(self) -> Iterable[Place]:
        """Those that are likely to change between calls, and so should be inputs from the start."""
        return ()

    def run_eagerly(self, arguments: Arguments) -> Any:
        torch.clear_autocast_cache()  # it may hold weights from before an update
        return self(*arguments[0], **arguments[1])

    def named_roots(self) -> dict[str, nn.Module]:
        """The outermost modules that it is known to use, from which its tensors get their names."""
        return {name: x for name, x in self.roots.items() if isinstance(x, nn.Module)}

    def modules(self) -> nn.Module:
        return _Roots(self.named_roots())

    def named_modules(self) -> dict[str, nn.Module]:
        return _as_in_state_dict(list(self.modules().named_modules())[1:])

    def named_tensors(self) -> dict[str, torch.Tensor]:
        modules = self.modules()
        tensors = _as_in_state_dict([*modules.named_parameters(), *modules.named_buffers()])
        return {names.escaped(name): tensor for name, tensor in tensors.items()}


class _Roots(nn.Module):
    """Unlike a `ModuleDict`, it takes any text for a name."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        private.objects.children_of(self).update(modules)


def _as_in_state_dict(named: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name.removeprefix("model."): value for name, value in named}


@dataclass(frozen=True)
class JitOptions:
    """As the arguments of a Trainer that have these names."""

    flags: Flags
    engine: str = "native"
    strict: bool = False
    verify: bool = True
    workdir: Path | None = None


@dataclass(frozen=True)
class JitTarget:
    """A function, and what its programs are to compute besides its result."""

    name: str  # in logs, profiles and `explain`
    function: PythonFunction
    options: JitOptions
    # If given, the function's loss is differentiated by the parameters of these gradients' optimizers.
    gradients: Gradients | None = None
    # If true, a program updates the weights where it has a rule for each optimizer. Else it adds to `.grad`.
    updates: bool = False
    averager: Averager | None = None
    standalone: bool = False  # whether its programs are to be exported, and so run with no Python beside them

    @property
    def interlock(self) -> Interlock | None:
        return self.gradients.interlock if self.gradients else self.function.interlock

    @property
    def differentiates(self) -> bool:
        return self.gradients is not None

    @property
    def scales_loss(self) -> bool:
        """Whether each call gives a factor for the gradients."""
        return self.differentiates and not self.updates

    def parameters(self) -> list[torch.Tensor]:
        """All that the optimizers hold, frozen or not."""
        return self.gradients.optimizers.parameters() if self.gradients else []

    def trained(self) -> list[torch.Tensor]:
        return self.gradients.optimizers.trained() if self.gradients else []

    def objective(self, others: Mapping[str, Any], dynamism: Dynamism | None) -> Objective:
        """What the front end traces. `others` are further objects whose attributes the function may read."""
        function = self.function
        return Objective(
            function,
            function.current_device(),
            trained=self.trained(),
            needs_loss=self.differentiates,
            standalone=self.standalone,
            names=function.named_tensors(),
            modules=function.named_modules(),
            roots={**function.roots, **others},
            is_step=function.is_step,
            dynamism=None if self.standalone else dynamism,
            differentiates_inputs=self.differentiates and not self.standalone,
        )
