"""Handlers for the torch functions that need a tensor's numbers, in Python or in C++.

Where it can be done, they are traced without those numbers: a validation becomes a check in the program, a
list of tensors becomes a stack, and a scalar that Python reads becomes a symbolic number.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...support import trees
from ...support.private.dispatch import FakeTensor, assert_now, without_dispatch_modes
from ..padding.sizes import ShapeEnv
from ..padding.symbolic import SymbolicSize
from ..tracing import frames
from ..tracing.batch import real_class
from ..tracing.trace import Handlers, Trace
from . import reads_in_torch
from .symbolic_numbers import ask_for_conversions, baked, is_symbolic
from .traced_arrays import TracedArray, array_of

_READS_MEMORY = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_MOST_ITEMS = 64  # in a list of symbolic numbers, each of which is an output of the program


class ValueReads:
    def __init__(self, trace: Trace, sizes: ShapeEnv | None) -> None:
        self._trace, self._sizes = trace, sizes
        # Torch's own code sometimes makes a number of a tensor only to pass it to another function. It is
        # given 1, and the tensor waits here for that function's handler.
        self._deferred: Tensor | None = None

    def handlers(self) -> Handlers:
        return {
            **dict.fromkeys(_READS_MEMORY, self._read_memory),
            Tensor.__repr__: self._print,
            Tensor.__format__: self._format,
            **dict.fromkeys((Tensor.__float__, Tensor.__int__), self._number),
            **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), self._from_data),
            **dict.fromkeys((Tensor.tensor_split, torch.tensor_split), self._tensor_split),
            **dict.fromkeys((torch.equal, Tensor.equal), self._equal),
            **dict.fromkeys((torch.allclose, Tensor.allclose), self._all_close),
            Tensor.__bool__: self._decide,
            Tensor.item: self._item,
            Tensor.data_ptr: self._address,
            Tensor.new_tensor: self._new_tensor,
            assert_now: self._assert,
            F.batch_norm: self._batch_norm,
            F.one_hot: self._one_hot,
        }

    def _decide(self, function: Any, tensor: Tensor) -> bool:
        frame = frames.caller()
        answer = reads_in_torch.answer(frame)
        if answer is None:  # the trace then depends on the truth value, and not on the number
            return function(tensor if tensor.dtype == torch.bool else tensor != 0)
        if answer.error is not None:
            self._trace.check(
                tensor if answer.truth else ~tensor, answer.error, reads_in_torch.complaint(frame)
            )
        return answer.truth

    def _assert(self, function: Any, holds: Tensor | bool, message: str) -> None:
        if isinstance(holds, Tensor):
            self._trace.check(holds, AssertionError, message)
        else:
            function(holds, message)

    def _number(self, function: Any, tensor: Tensor) -> float:
        frame, convert = frames.caller(), float if function is Tensor.__float__ else int
        if reads_in_torch.is_round_trip(frame):
            self._deferred = tensor
            return convert(1)
        number = self._item(function, tensor)
        if type(number) is SymbolicSize or (is_symbolic(number) and isinstance(number, float)):
            ask_for_conversions(self._trace, convert.__name__)
        return baked(convert(number))

    def _item(self, function: Any, tensor: Tensor) -> Any:
        number = self._sizes.item(tensor) if self._sizes else None
        return function(tensor) if number is None else number

    def _equal(self, function: Any, a: Tensor, other: Tensor) -> bool:
        return a.shape == other.shape and bool((a == other).all())

    def _all_close(self, function: Any, *args: Any, **kwargs: Any) -> bool:
        return bool(torch.isclose(*args, **kwargs).all())

    def _address(self, function: Any, tensor: Tensor) -> int:
        """Tells a recurrent layer that its weights share an address, so that it does not pack them."""
        return 0 if reads_in_torch.is_flattening_weights(frames.caller()) else function(tensor)

    def _read_memory(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if function is Tensor.tolist and not tensor.dim():
            return self._item(Tensor.item, tensor)
        if self._trace.captures.trains_all and not self._trace.is_known_early(tensor):  # a step function's
            if function is Tensor.numpy:
                return array_of(tensor, *args, **kwargs)
            if function is Tensor.tolist and tensor.is_floating_point() and self._is_short(tensor):
                return [self._read_memory(function, x) for x in tensor.unbind()]
        with self._trace.recording():
            real = self._trace.real(tensor, "a tensor's values are read in Python")
        with without_dispatch_modes():
            if function is not Tensor.tolist:
                self._trace.numpy_copies.append((real, real.clone()))
            return function(real, *args, **kwargs)

    def _is_short(self, tensor: Tensor) -> bool:
        self._trace.require_exact(tensor, "Python reads a whole tensor")
        return tensor.numel() <= _MOST_ITEMS

    def _format(self, function: Any, tensor: Tensor, specification: str) -> str:
        """Formats a number for a message, or an integer, which may be part of a name: `f"expert_{i}"`."""
        if not tensor.dim() and type(tensor) in (Tensor, FakeTensor) and real_class(tensor) is Tensor:
            text = self._trace.text_for_message(
                format, lambda: self._item(Tensor.item, tensor), specification
            )
            if text is not None:
                return text
        if tensor.dim() or tensor.is_floating_point() or tensor.is_complex():
            return self._print(function, tensor)
        return format(baked(self._item(Tensor.item, tensor)), specification)

    def _print(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> str:
        self._trace.refuse("a tensor is printed")
        return "<a tensor that is being traced>"

    def _from_data(self, function: Any, data: Any, *args: Any, **kwargs: Any) -> Tensor:
        """`torch.tensor` and its like, whose nested lists may hold scalar tensors."""
        if type(data) is TracedArray:
            data = data.tensor.detach()
            if function is torch.tensor:  # which would warn of a tensor
                function, kwargs = torch.asarray, {**kwargs, "copy": True}
        if self._deferred is not None:
            data, self._deferred = [self._deferred], None
        if isinstance(data, Tensor) or not (tensors := trees.tensors_in(data)):
            return function(data, *args, **kwargs)
        with without_dispatch_modes():  # a real call on zeros chooses the dtype and the device
            leaves, structure = trees.flatten(data)
            blanks = [torch.zeros((), dtype=x.dtype) if isinstance(x, Tensor) else x for x in leaves]
            like = function(trees.unflatten(structure, blanks), *args, **kwargs)
        stack = _stacked(data, tensors[0].device)
        return stack.to(like.device, like.dtype).requires_grad_(like.requires_grad)

    def _new_tensor(self, function: Any, like: Tensor, data: Any, **kwargs: Any) -> Tensor:
        options = {"dtype": like.dtype, "device": like.device} | kwargs
        return self._from_data(torch.tensor, data, **options)

    def _batch_norm(self, function: Any, x: Tensor, *statistics: Any, **kwargs: Any) -> Tensor:
        """With `momentum=None`, the momentum is one over a count that is known only at run time."""
        count, self._deferred = self._deferred, None
        if count is None:
            return function(x, *statistics, **kwargs)
        # The count was given as 1, so the call leaves the batch's own moments in these.
        moments = [torch.zeros_like(running) for running in statistics]
        y = function(x, *moments, **kwargs)
        for running, moment in zip(statistics, moments):
            running.data.add_((moment - running) / count)
        return y

    def _tensor_split(self, function: Any, tensor: Tensor, where: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(where, Tensor):
            where = baked(self._read_memory(Tensor.tolist, where))
        return function(tensor, where, *args, **kwargs)

    def _one_hot(self, function: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
        if tensor.dtype != torch.int64:
            raise RuntimeError("one_hot takes a tensor of int64")
        if num_classes == -1:
            num_classes = self._item(Tensor.item, tensor.max()) + 1
        is_fixed = type(num_classes) is int
        message = f"one_hot takes class values from 0 to {num_classes - 1 if is_fixed else 'the last class'}"
        self._trace.check((tensor >= 0) & (tensor < num_classes), IndexError, message)
        return (
            tensor.unsqueeze(-1) == torch.arange(baked(num_classes, keep=SymbolicSize), device=tensor.device)
        ).long()


def _stacked(data: Any, device: torch.device) -> Tensor:
    """Nested lists of numbers and scalar tensors as one tensor, with no history and no digit lost."""
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(item, device) for item in data])
    dtype = torch.float64 if isinstance(data, float) else None
    return torch.as_tensor(data, dtype=dtype, device=device).detach().reshape(())
