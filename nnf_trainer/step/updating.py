"""Updates the weights by an optimizer's own `step`, which is traced and compiled if it can be."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..binding.config import Config, Mode
from ..binding.gradients import Gradients
from ..binding.optimizer import has_stock_method
from ..binding.own_step import OwnStep
from ..binding.wrappers import is_wrapper
from ..guards.python.introspection import are_identical
from . import eager
from .budget import ALLOWANCE, EVIDENCE
from .checked import CheckedStep
from .costs import Costs
from .finding import Record


class Updater:
    """The first update is the optimizer's own, in which it makes its state as it pleases."""

    def __init__(self, config: Config, gradients: Gradients, make_cases: Callable[..., Any]) -> None:
        self._config, self._gradients, self._make_cases = config, gradients, make_cases
        self._start([], [])

    def _start(self, optimizers: Sequence[torch.optim.Optimizer], groups: list[dict[str, Any]]) -> None:
        self._own, self._groups, self._eager_updates = OwnStep(optimizers), groups, 0
        self._cases: Any = None

    def __call__(self) -> None:
        """Clips, and updates from `.grad`."""
        config = self._config
        groups = [group for _, group in config.groups()]  # loading a checkpoint replaces these
        if not (
            are_identical(groups, self._groups) and are_identical(config.optimizers, self._own.optimizers)
        ):
            self._start(config.optimizers, groups)
        receivers = [x for x in config.parameters() if x.grad is not None]
        gradients = list(map(operator.attrgetter("grad"), receivers))
        cases = self._cases = self._cases or self._traced(gradients)
        if cases is None or cases.record.fallbacks or any(x.is_sparse for x in gradients):
            self._eager_updates += 1
            eager.update(config, self._gradients)
            return
        self._own.receivers[:], self._own.max_norm[0] = receivers, config.max_grad_norm
        with eager.without_autocast(cases.config.device):
            self._gradients.norm = cases.call(gradients, {})

    def _traced(self, gradients: Sequence[torch.Tensor]) -> Any:
        """The cases of the optimizers' step, or None while those would not pay."""
        if not self._eager_updates or not gradients or self._obstacle(gradients):
            return None
        costs = Costs.of_update(gradients)
        has_cost_enough = self._eager_updates * costs.eager_step >= EVIDENCE * costs.compiling
        if not (self._config.strict or costs.compiling <= ALLOWANCE or has_cost_enough):
            return None
        config = replace(self._config, model=self._own, loss_func=None, optimizer=None, max_grad_norm=None)
        flags = replace(config.flags, extern_result_memory=True)
        config = replace(config, device=gradients[0].device, flags=flags, workdir=None)
        cases = self._make_cases(config, Mode.PREDICT, Record(Gradients(config), is_quiet=True))
        cases.finder.expect_to_move(self._own.hyperparameters())
        return cases

    def _obstacle(self, gradients: Sequence[torch.Tensor]) -> str | None:
        if any(map(is_wrapper, self._config.optimizers)):
            return "a library's wrapper keeps its books in it"
        if not all(has_stock_method(optimizer, "zero_grad") for optimizer in self._config.optimizers):
            return "its zero_grad may keep the gradients"
        if self._config.is_replicated:
            return "every rank has to round alike"
        if any(x.is_sparse for x in gradients):
            return "it takes sparse gradients"
        return "the engine is ONNX Runtime" if self._config.engine == "onnxruntime" else None

    def steps(self) -> list[CheckedStep]:
        return [] if self._cases is None else self._cases.finder.steps()

    def describe(self) -> str:
        """What the optimizers do, for `explain`."""
        if self._cases is not None and not self._cases.record.fallbacks:
            count = len(self._cases.record.compilations)
            return f"has its own step traced and compiled ({count} compilation{'s' * (count != 1)})"
        if self._cases is not None:
            cause = self._cases.record.fallbacks[-1]
        elif any(map(eager.needs_closure, self._config.optimizers)):
            cause = "it needs a closure"
        else:
            cause = self._obstacle([]) or "it has not yet run often enough to be traced"
        return f"runs its own step, on compiled gradients, because {cause}"
