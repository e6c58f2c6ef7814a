"""Updates the weights by the optimizers' own `step`, which is traced and compiled where that will pay."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..binding.fused_update import has_stock_method
from ..binding.gradients import Gradients
from ..binding.target import JitOptions, JitTarget, PythonFunction
from ..binding.wrappers import is_wrapper, unwrapped
from ..frontend.eager_draws import program_draws
from ..guards.python.introspection import are_identical
from ..guards.python.places import Place
from ..jit import eager
from ..jit.account import ALLOWANCE
from ..jit.budget import EVIDENCE
from ..jit.costs import Costs
from ..jit.fallback import Record
from ..jit.function import JitFunction
from . import on_host


def update_eagerly(gradients: Gradients) -> None:
    """Clips, and updates from `.grad`."""
    optimizers = gradients.optimizers
    device = next((group["params"][0].device for _, group in optimizers.groups() if group["params"]), None)
    if device is not None and device.type == "cuda":
        on_host.return_counters(optimizers)
    with eager.without_autocast(device or torch.device("cpu")):
        gradients.clip()
        for optimizer in optimizers:
            optimizer.step()


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer computes gradients when it wants them, as L-BFGS does."""
    return _requires_closure(type(unwrapped(optimizer)).step)


@functools.lru_cache
def _requires_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class OptimizerStep(PythonFunction):
    """A function of the gradients that clips, and steps the optimizers. It leaves every `.grad` cleared."""

    is_step = True

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], device: torch.device) -> None:
        self._device = device
        # Guards do not follow the attributes of our own objects, but they do the entries of these lists.
        self.optimizers = list(optimizers)
        self.receivers: list[torch.Tensor] = []  # the parameters to which the gradients of a call belong
        self.max_norm: list[float | None] = [None]

    @property
    def roots(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "parameters": self.receivers, "max_grad_norm": self.max_norm}

    def current_device(self) -> torch.device:
        return self._device

    def __call__(self, /, *gradients: torch.Tensor, **kwargs: Any) -> torch.Tensor | None:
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


class Updater:
    """The first update is eager, so that each optimizer makes its state as it pleases."""

    def __init__(self, gradients: Gradients, options: JitOptions) -> None:
        self._gradients, self._optimizers = gradients, gradients.optimizers
        self.veto: str | None = None  # a reason of the caller's for never tracing
        self._options = replace(
            options, flags=replace(options.flags, extern_result_memory=True), workdir=None
        )
        self._start([])

    def _start(self, owners: list[Any]) -> None:
        self._owners, self._eager_updates = owners, 0
        self.compiled: JitFunction | None = None

    def __call__(self, may_compile: bool = True) -> None:
        """Clips, and updates from `.grad`."""
        optimizers = self._optimizers
        owners = [x for pair in optimizers.groups() for x in pair]  # loading a checkpoint replaces the groups
        if not are_identical(owners, self._owners):
            self._start(owners)
        receivers = [x for x in optimizers.parameters() if x.grad is not None]
        gradients: list[Any] = [x.grad for x in receivers]
        if self.compiled is None and may_compile and self._is_worth_tracing(gradients):
            self._step = OptimizerStep(list(optimizers), gradients[0].device)
            self.compiled = JitFunction(JitTarget("update", self._step, self._options), Record(is_quiet=True))
            self.compiled.specializer.builder.expect_to_change(self._step.hyperparameters())
        has_fallen_back = self.compiled is not None and self.compiled.record.fallbacks
        if self.compiled is None or has_fallen_back or not may_compile or any(x.is_sparse for x in gradients):
            self._eager_updates += 1
            with program_draws():
                update_eagerly(self._gradients)
            return
        self._step.receivers[:], self._step.max_norm[0] = receivers, optimizers.max_grad_norm
        with eager.without_autocast(self._step.current_device()):
            self._gradients.norm = self.compiled.call(gradients, {})

    def _is_worth_tracing(self, gradients: Sequence[torch.Tensor]) -> bool:
        if not self._eager_updates or not gradients or self._reason_not_to_trace(gradients):
            return False
        costs = Costs.of_update(gradients)
        has_cost_enough = self._eager_updates * costs.eager_step >= EVIDENCE * costs.compiling
        return self._options.strict or costs.compiling <= ALLOWANCE or has_cost_enough

    def _reason_not_to_trace(self, gradients: Sequence[torch.Tensor]) -> str | None:
        if any(map(is_wrapper, self._optimizers)):
            return "a library's wrapper keeps its books in it"
        if not all(has_stock_method(optimizer, "zero_grad") for optimizer in self._optimizers):
            return "its zero_grad may keep the gradients"
        if self.veto:
            return self.veto
        if any(x.is_sparse for x in gradients):
            return "it takes sparse gradients"
        return "the engine is ONNX Runtime" if self._options.engine == "onnxruntime" else None

    def describe(self) -> str:
        """What the optimizers do, for `explain`."""
        if self.compiled is not None and not self.compiled.record.fallbacks:
            count = len(self.compiled.record.compilations)
            return f"has its own step traced and compiled ({count} compilation{'s' * (count != 1)})"
        if self.compiled is not None:
            cause = self.compiled.record.fallbacks[-1]
        elif any(map(needs_closure, self._optimizers)):
            cause = "it needs a closure"
        else:
            cause = self._reason_not_to_trace([]) or "it has not yet run often enough to be traced"
        return f"runs its own step, on compiled gradients, because {cause}"
