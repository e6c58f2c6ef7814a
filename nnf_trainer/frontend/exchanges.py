"""Records what an objective exchanges with other ranks, by collectives and by data-parallel wrappers.

Each exchange takes a token from the one before, so that all ranks keep one order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..onnx_io import values
from ..onnx_io.data_parallel import WrapperCall, number_of
from ..onnx_io.exchange import Exchange
from ..onnx_io.values import OnnxNode, Value
from ..support.private.autograd import has_hooks_after_accumulating
from ..support.private.distributed import (
    missing_from,
    options_in_use,
    reduced_parameters,
    synchronized_buffers,
)
from .autograd.gradient_hooks import has_hooks
from .autograd.grads import Grads
from .tracing.trace import Trace


def collective(trace: Trace, exchange: Exchange, tensor: Tensor) -> Tensor:
    trace.require_exact(tensor, "a collective takes it")
    with trace.recording():
        sent = trace.edges.read(tensor)
        types = [(exchange.shape(sent.shape), sent.dtype), ((), torch.bool)]
        inputs = [sent] if trace.exchanged is None else [sent, trace.exchanged]
        received, token = OnnxNode("Collective", inputs, types, **vars(exchange)).outputs
    _note_token(trace, token)
    return trace.memory.new(received, tensor.device)


def _note_token(trace: Trace, token: Value) -> None:
    with trace.recording():
        if trace.gradients.backward_of:
            raise UnsupportedError("a custom backward calls a collective")
        trace.exchanged, done = token, trace.memory.new(token, trace.device)
    trace.check(done, RuntimeError, "a collective failed")  # so that it runs though its result is unused


class Wrappers:
    """The `DistributedDataParallel` wrappers that a step function calls."""

    def __init__(self, trace: Trace, grads: Grads) -> None:
        self._trace, self._grads = trace, grads
        self._awaiting: dict[Any, None] = {}  # those whose next backward pass is to be averaged

    def forward(self, wrapper: Any) -> None:
        with self._trace.recording():
            if not self._trace.captures.trains_all:  # only a step function has its backward passes inside
                raise UnsupportedError(
                    "it calls a DistributedDataParallel module that is not the Trainer's model"
                )
            if options := missing_from(wrapper) or options_in_use(wrapper):
                raise UnsupportedError(f"DistributedDataParallel is used with {options[0]}")
            buffers = synchronized_buffers(wrapper)
        with wrapper.no_sync():  # guards see the flag where torch's own code reads it
            pass
        call = WrapperCall(
            number_of(wrapper), False, torch.is_grad_enabled(), wrapper.require_backward_grad_sync
        )
        self._record(call, buffers)
        if call.has_grad and call.averages:
            self._awaiting[wrapper] = None

    def after_backward(self, reached: Sequence[Tensor]) -> None:
        """`reached` are the leaves to whose `.grad` the pass has added."""
        ids = set(map(id, reached))
        for wrapper in [x for x in self._awaiting if not ids.isdisjoint(map(id, reduced_parameters(x)))]:
            weights = reduced_parameters(wrapper)
            with self._trace.recording():
                if not ids.issuperset(map(id, weights)):  # whether they get one then depends on other ranks
                    raise UnsupportedError("a parameter of DistributedDataParallel gets no gradient")
                if any(has_hooks(x) or has_hooks_after_accumulating(x) for x in weights):
                    raise UnsupportedError("a parameter of DistributedDataParallel has a gradient hook")
            del self._awaiting[wrapper]
            self._record(
                WrapperCall(number_of(wrapper), True, False, True), list(map(self._grads.of, weights))
            )

    def _record(self, call: WrapperCall, tensors: Sequence[Any]) -> None:
        """The tensors are written in place, unseen by autograd."""
        trace = self._trace
        with trace.recording():
            after = trace.exchanged or values.full((), True, torch.bool)
            sent = [values.stopped(trace.value_of(x)) for x in tensors]
            attrs = {key: int(x) for key, x in vars(call).items()}
            node = OnnxNode("DataParallel", [after, *sent], [x.type for x in (*sent, after)], **attrs)
            for tensor, received in zip(tensors, node.outputs):
                trace.memory.write(trace.captures.fake(tensor), received)
        _note_token(trace, node.outputs[-1])
