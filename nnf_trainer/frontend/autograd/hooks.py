"""Refuses the uses of autograd's own machinery that a compiled backward pass would leave out."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...support.private.autograd import has_saved_tensor_hooks, saved_tensor_hooks
from ...support.private.dispatch import DefaultDeviceMode, FakeTensor, dispatch_modes
from ...support.private.objects import active_modes
from ..scalars import reads_in_torch
from ..tracing import frames
from ..tracing.trace import Handlers, Trace
from .checkpoints import Checkpoints
from .gradient_hooks import GradientHooks
from .saved_tensors import ancestors, slots_of

_SAVED_TENSOR_HOOKS = "saved-tensor hooks, such as save_on_cpu's, are in use"


def surrounding_causes() -> Iterator[str]:
    """What has been entered around the call that would see each operator, or each saved tensor, in eager."""
    if has_saved_tensor_hooks():
        yield _SAVED_TENSOR_HOOKS
    for mode in active_modes():
        if not isinstance(mode, DefaultDeviceMode):
            yield f"the step is called inside the mode {type(mode).__name__}"


class AutogradUses:
    def __init__(self, trace: Trace, checkpoints: Checkpoints) -> None:
        self._trace, self._checkpoints = trace, checkpoints
        self.hooks = GradientHooks(trace)
        self.traces_hooks = False  # whether each backward pass runs its gradient hooks

    def handlers(self) -> Handlers:
        grad: Any = Tensor.grad
        return {
            **dict.fromkeys((Tensor.backward, torch.autograd.backward), self._backward),
            **dict.fromkeys((grad.__get__, grad.__set__), self._use_grad),
            **self.hooks.handlers(),
        }

    def check_contexts(self) -> None:
        """Looks at what the objective has entered, before each of its calls.

        A refusal ends the trace here, so that no hook or mode of the user's is given a fake tensor to keep.
        """
        hooks = saved_tensor_hooks()
        self._checkpoints.follow(hooks if hooks is not None and _is_checkpoints(hooks[1]) else None)
        if not torch.is_grad_enabled():
            return
        if hooks is not None and not _is_checkpoints(hooks[1]):
            self._stop(_SAVED_TENSOR_HOOKS)
        # Autograd does not see what a dispatch mode makes of an operator. The first mode is the tracer.
        if modes := dispatch_modes()[1:]:
            self._stop(f"the objective enters the dispatch mode {type(modes[0]).__name__}")

    def _stop(self, cause: str) -> None:
        self._trace.refuse(cause)
        raise UnsupportedError(cause)

    def backward_causes(self, loss: Tensor | None) -> Iterator[str]:
        """What eager PyTorch's backward pass would run besides the derivatives."""
        if loss is None or loss.grad_fn is None:
            return
        if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
            yield "anomaly detection is on, and checks each result of the backward pass"
        yield from self.hooks.causes(nodes := list(ancestors(loss.grad_fn)), self.traces_hooks)
        for node in nodes:
            if any(slot.unpack_hook and not _is_checkpoints(slot.unpack_hook) for slot in slots_of(node)):
                yield _SAVED_TENSOR_HOOKS

    def _backward(self, function: Any, *args: Any, **kwargs: Any) -> None:
        self._trace.refuse("backward() is called inside the objective")

    def _use_grad(self, function: Any, tensor: Tensor, *value: Tensor | None) -> None:
        """Gets or sets `.grad`, which only a step function may."""
        if tensor.requires_grad and any(tensor is fed.fake for fed in self._trace.fed.inputs.values()):
            self._trace.refuse("the .grad of a tensor of the batch is used inside the objective")
        if not (isinstance(tensor, FakeTensor) or reads_in_torch.is_converting_module(frames.caller())):
            self._trace.refuse("a parameter's .grad is used inside the objective")


def _is_checkpoints(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"
