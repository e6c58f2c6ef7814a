"""A Trainer's update from `.grad`: clipping and the optimizers' own `step`, as a step function."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..backends.base import Interlock
from ..binding.batches import Batch
from ..binding.gradients import Gradients
from ..binding.target import JitOptions
from ..binding.wrappers import is_wrapper, unwrapped
from ..guards.python.places import Place
from ..jit import eager
from ..jit.account import ALLOWANCE
from ..jit.budget import EVIDENCE
from ..jit.costs import Costs
from ..jit.fallback import Record
from ..jit.specialization import Specialization
from . import on_host
from .step_function import StepFunction, WholeStep


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer computes gradients when it wants them, as L-BFGS does."""
    return _requires_closure(type(unwrapped(optimizer)).step)


@functools.lru_cache
def _requires_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def update(optimizers: Sequence[torch.optim.Optimizer], max_norm: Sequence[Any]) -> torch.Tensor | None:
    """Returns the norm before clipping, if it clips."""
    parameters = [x for optimizer in optimizers for group in optimizer.param_groups for x in group["params"]]
    norm = None if max_norm[0] is None else nn.utils.clip_grad_norm_(parameters, max_norm[0])
    for optimizer in optimizers:
        optimizer.step()
    return norm


class UpdateFunction(StepFunction):
    def __init__(self, interlock: Interlock) -> None:
        self.interlock = interlock
        # Guards do not follow the attributes of our own objects, but they do the entries of these lists.
        self.optimizers: list[torch.optim.Optimizer] = []
        self.max_norm: list[float | None] = [None]
        super().__init__(functools.partial(update, self.optimizers, self.max_norm))
        self.name = "update"

    @property
    def roots(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "max_grad_norm": self.max_norm}

    def changing_numbers(self) -> Iterator[Place]:
        """A Trainer promises that no scheduler causes a compilation."""
        yield Place("max_grad_norm", self.max_norm, (0,))
        for optimizer in self.optimizers:
            for i, group in enumerate(optimizer.param_groups):
                for key, value in group.items():
                    place = Place(f"param_groups[{i}][{key!r}]", group, (key,))
                    if key == "lr" or isinstance(value, float):
                        yield place
                    elif type(value) is tuple:
                        yield from (place.entry(j) for j, item in enumerate(value) if isinstance(item, float))


class WeightUpdate(WholeStep):
    """It is a program of its own, so that an optimizer's branches never have the model compiled again."""

    _function: UpdateFunction

    def __init__(self, gradients: Gradients, options: JitOptions) -> None:
        flags = replace(options.flags, extern_result_memory=True)
        super().__init__(
            UpdateFunction(gradients.interlock),
            replace(options, flags=flags, workdir=None),
            Record(is_quiet=True),
        )
        self._gradients, self._optimizers = gradients, gradients.optimizers
        self.veto: str | None = None  # a reason of the caller's for never tracing
        self._eager_updates = 0
        self._wait: Callable[[], None] | None = None

    def __call__(self, wait: Callable[[], None]) -> None:
        """`wait` raises any failure of the gradients' programs. A compiled update needs no telling."""
        self._wait = wait
        function, optimizers = self._function, self._optimizers
        function.optimizers[:], function.max_norm[0] = optimizers, optimizers.max_grad_norm
        try:
            with eager.without_autocast(function.device):
                self._gradients.norm = self.call((), {})
        finally:
            self._wait = None  # which would keep its owner, and so all programs, in a cycle

    def in_eager(self) -> None:
        optimizers = self._optimizers
        device = next((x.device for _, group in optimizers.groups() for x in group["params"]), None)
        self._function.device = device = device or self._function.device
        if device.type == "cuda":
            on_host.return_counters(optimizers)
        with eager.without_autocast(device):
            self._gradients.clip()
            for optimizer in optimizers:
                optimizer.step()
        self._eager_updates += 1

    def _run_eagerly(self, batch: Batch) -> torch.Tensor | None:
        if self._wait:
            self._wait()
        self.in_eager()
        return self._gradients.norm

    def _find(self, batch: Batch) -> Specialization | None:
        self._has_run, self._recent = self._eager_updates > 0, None
        return super()._find(batch) if self._is_worth_tracing() else None

    def _is_worth_tracing(self) -> bool:
        gradients = [x.grad for x in self._optimizers.parameters() if x.grad is not None]
        if not gradients or self._reason_not_to_trace():
            return False
        if self.target.options.strict or self.record.compilations:
            return True
        costs = Costs.of_update(gradients)
        has_cost_enough = self._eager_updates * costs.eager_step >= EVIDENCE * costs.compiling
        return costs.compiling <= ALLOWANCE or has_cost_enough

    def _reason_not_to_trace(self) -> str | None:
        if any(map(is_wrapper, self._optimizers)):
            return "a library's wrapper keeps its books in it"
        if any(map(needs_closure, self._optimizers)):
            return "it needs a closure"
        return "the engine is ONNX Runtime" if self.target.options.engine == "onnxruntime" else self.veto

    def describe(self) -> str:
        """What the optimizers do, for `explain`."""
        if self.programs() and not self.specializer.is_refused:
            count = len(self.record.compilations)
            return f"has its own step traced and compiled ({count} compilation{'s' * (count != 1)})"
        causes = [self._reason_not_to_trace(), *reversed(self.record.fallbacks)]
        cause = next(filter(None, causes), "it has not yet run often enough to be traced")
        return f"runs its own step, on compiled gradients, because {cause}"
