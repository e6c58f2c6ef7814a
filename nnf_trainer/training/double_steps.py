"""Refuses an objective that takes the Trainer's own part of a step, which would then be taken twice.

Such an objective never compiles, so only the eager fallback meets one. It may call `backward()` on other
losses, and step the optimizers of other weights.
"""

import inspect
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..binding.optimizers import Optimizers
from ..binding.wrappers import unwrapped
from ..jit.eager import history
from ..support import trees

_STEPS_BETWEEN_LOOKS = 12
_ADVICE = "and the Trainer would do that again. Give the Trainer a function that only returns the loss"


class DoubleStepCheck:
    """Runs the objective with hooks that notice a `step()` or a `backward()` inside it.

    A hook on the optimizers is cheap, and is there at every step. Hooks on all the weights are not. They
    are there at the first step and then now and again, or always once the objective has called `backward()`.
    """

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers, self._steps_to_next_look = optimizers, 0
        self._thread = 0  # that is running the objective

    def __call__(self, objective: Callable[[], Any]) -> Any:
        """The objective's result. If it raises `ValueError`, the weights are as they were."""
        self._thread = threading.get_ident()
        hooks = [unwrapped(x).register_step_pre_hook(self._refuse) for x in self._optimizers]
        try:
            if self._steps_to_next_look:
                self._steps_to_next_look -= 1
                return objective()
            return self._looking(objective)
        finally:
            for hook in hooks:
                hook.remove()

    def _refuse(self, optimizer: Any, *arguments: Any) -> None:
        if threading.get_ident() == self._thread:
            raise ValueError(f"the objective calls {type(optimizer).__name__}.step(), {_ADVICE}")

    def _looking(self, objective: Callable[[], Any]) -> Any:
        weights = [x for x in self._optimizers.trained() if not torch.nn.parameter.is_lazy(x)]
        passes = _BackwardPasses(weights)
        try:
            # With no threads of autograd's, a hook has the call of `backward` on its stack.
            with ExitStack() as hooks, torch.autograd.set_multithreading_enabled(False):
                nodes = [get_gradient_edge(weight).node for weight in weights]
                for node in nodes:
                    hooks.enter_context(node.register_prehook(passes.note))
                result = objective()
            if passes.nodes:
                passes.refuse_repeating(result)
        except Exception:
            passes.undo()
            raise
        self._steps_to_next_look = 0 if passes.nodes else _STEPS_BETWEEN_LOOKS
        return result


class _BackwardPasses:
    """Those that this thread makes into `weights`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights, self._thread = weights, threading.get_ident()
        self.nodes: set[Any] = set()  # that they have run
        self._last: FrameType | None = None  # of the latest one
        self._before: list[tuple[Tensor, Tensor, Tensor | None]] = []  # a weight, its values and its `.grad`

    def note(self, gradients: Any) -> None:
        """Is called before a gradient is added to a weight's."""
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        this_pass = next((x for x in frames if x.f_code is torch.autograd.backward.__code__), None)
        if threading.get_ident() != self._thread or this_pass is None or this_pass is self._last:
            return
        if self._last is None:
            self._before = [
                (x, x.data.clone(), x.grad if x.grad is None else x.grad.clone()) for x in self._weights
            ]
        self._last = this_pass
        self.nodes.update(history(trees.tensors_in(this_pass.f_locals["tensors"])))

    def refuse_repeating(self, result: Any) -> None:
        if not all(torch.allclose(x.data, old, rtol=0, atol=0, equal_nan=True) for x, old, _ in self._before):
            raise ValueError(f"the objective calls backward() and updates the weights, {_ADVICE}")
        loss = trees.find_loss(result)
        if not loss.requires_grad or loss.grad_fn in self.nodes:
            raise ValueError(f"the objective calls backward() on its loss, {_ADVICE}")

    def undo(self) -> None:
        for weight, values, gradient in self._before:
            weight.data.copy_(values)
            weight.grad = gradient
