"""Lazy modules, which make their weights when they are first called.

A trace ends where it reaches one. The module is then initialized on the real numbers that would have reached
it, and tracing starts again.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ...errors import UnsupportedError
from ...onnx_io.torch_calls import mapped
from ...support import trees
from ...support.private.layers import awaits_first_call, own_pre_hooks
from ..dynamism import Dynamism, RetraceError
from ..scalars.symbolic_numbers import baked
from ..tracing.trace import Trace

_tried: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # their hooks have run, and left a weight unmade


class _UninitializedError(RetraceError):
    def __init__(self, dynamism: Dynamism, module: nn.Module, args: Any, kwargs: Any) -> None:
        super().__init__(dynamism)
        self._module, self._args, self._kwargs = module, args, kwargs

    def prepare(self) -> None:
        for hook, takes_keywords in own_pre_hooks(self._module):
            hook(self._module, self._args, *[self._kwargs] * takes_keywords)
        if _is_lazy(self._module):
            _tried.add(self._module)


def _is_lazy(module: nn.Module) -> bool:
    if not own_pre_hooks(module) or module in _tried:
        return False
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return awaits_first_call(module) or any(map(nn.parameter.is_lazy, tensors))


@contextlib.contextmanager
def stopping_at_lazy_modules(trace: Trace, modules: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for module in filter(_is_lazy, modules) if trace.dynamism else ():
            stop = functools.partial(_stop, trace)
            hooks.enter_context(module.register_forward_pre_hook(stop, prepend=True, with_kwargs=True))
        yield


def _stop(trace: Trace, module: nn.Module, args: Any, kwargs: Any) -> None:
    def real(tensor: Tensor) -> Tensor:
        numbers = trace.guesses.preview(trace.value_of(tensor))
        if numbers is None:
            raise UnsupportedError("a lazy module is first called on values that are not yet known")
        return numbers

    assert trace.dynamism is not None
    with trace.recording():
        trace.require_exact((args, kwargs), "a lazy module takes its shapes from it")
        leaves, structure = trees.flatten(baked((args, kwargs)))
        args, kwargs = trees.unflatten(structure, mapped(real, Tensor, leaves))
    trace.retrace = trace.retrace or _UninitializedError(trace.dynamism, module, args, kwargs)
    raise trace.retrace
