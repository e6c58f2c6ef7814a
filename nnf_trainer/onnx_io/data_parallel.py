"""The `DataParallel` operator at run time: what a `DistributedDataParallel` wrapper does around its module.

It drives the wrapper's own reducer. So a rank sends the same messages whether it is compiled or not.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..support import trees
from ..support.patches import Patch
from ..support.private.distributed import (
    AFTER_FORWARD,
    BEFORE_FORWARD,
    reduced_parameters,
    synchronized_buffers,
)
from .exchange import is_alone

_before: Any = getattr(DistributedDataParallel, BEFORE_FORWARD, None)
_after: Any = getattr(DistributedDataParallel, AFTER_FORWARD, None)

_wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# For each wrapper that awaits a backward pass, the tensors that stand for its module's results.
_awaited: weakref.WeakKeyDictionary[Any, Sequence[Tensor]] = weakref.WeakKeyDictionary()
_on_forward: ContextVar[Callable[[Any], None] | None] = ContextVar("on_forward", default=None)


def number_of(wrapper: Any) -> int:
    """By which a model names it."""
    _wrappers[id(wrapper)] = wrapper
    return id(wrapper)


@dataclass(frozen=True)
class WrapperCall:
    """The forward stage takes the buffers and broadcasts them. The backward one averages the gradients."""

    wrapper: int
    is_backward: bool
    has_grad: bool
    averages: bool  # false under `no_sync`

    @property
    def __name__(self) -> str:
        return f"DistributedDataParallel.{'backward' if self.is_backward else 'forward'}"

    def __call__(self, after: Tensor, *tensors: Tensor) -> list[Tensor]:
        """The results, and a token. The next exchange takes the token as `after`, which keeps the order."""
        results = [x.clone() for x in tensors]
        if not is_alone():
            wrapper, stage = _wrappers[self.wrapper], _average if self.is_backward else _announce
            with _as_traced(wrapper, self.averages), torch.set_grad_enabled(self.has_grad):
                results = stage(wrapper, results)
        return [*results, torch.ones_like(after)]


def _announce(wrapper: Any, buffers: list[Tensor]) -> list[Tensor]:
    with contextlib.ExitStack() as stack:
        for own, buffer in zip(synchronized_buffers(wrapper), buffers, strict=True):
            stack.callback(setattr, own, "data", own.data)
            own.data = buffer
        _before(wrapper, None)
    _awaited[wrapper] = _after(wrapper, [x.view_as(x) for x in reduced_parameters(wrapper)])
    return buffers


def _average(wrapper: Any, gradients: list[Tensor]) -> list[Any]:
    torch.autograd.backward(_awaited.pop(wrapper), gradients)
    return [x.grad for x in reduced_parameters(wrapper)]


@contextlib.contextmanager
def _as_traced(wrapper: Any, averages: bool) -> Iterator[None]:
    """The program is in the midst of a step, of which the user's objects know nothing yet."""
    weights = reduced_parameters(wrapper)
    held, flag = [(x.grad, x.requires_grad) for x in weights], wrapper.require_backward_grad_sync
    try:
        wrapper.require_backward_grad_sync = averages
        for weight in weights:
            weight.grad, weight.requires_grad = None, True
        yield
    finally:
        wrapper.require_backward_grad_sync = flag
        for weight, (gradient, requires_grad) in zip(weights, held):
            weight.grad, weight.requires_grad = gradient, requires_grad


def _in_place_of_before(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if (on_forward := _on_forward.get()) is None:
        return _before(wrapper, *args, **kwargs)
    on_forward(wrapper)
    if not wrapper.device_ids:
        return args, kwargs
    leaves, structure = trees.flatten((args, kwargs))
    return trees.unflatten(structure, [x.to(wrapper.device) if isinstance(x, Tensor) else x for x in leaves])


def _in_place_of_after(wrapper: Any, result: Any) -> Any:
    return result if _on_forward.get() else _after(wrapper, result)


_PATCHES = Patch(BEFORE_FORWARD, _in_place_of_before), Patch(AFTER_FORWARD, _in_place_of_after)


@contextlib.contextmanager
def wrappers_bypassed(on_forward: Callable[[Any], None] = lambda wrapper: None) -> Iterator[None]:
    """Inside, calling a wrapper calls `on_forward` and then its module, and sends nothing."""
    with contextlib.ExitStack() as stack:
        stack.callback(_on_forward.reset, _on_forward.set(on_forward))
        for patch in _PATCHES:
            stack.enter_context(patch.on(DistributedDataParallel))
        yield
