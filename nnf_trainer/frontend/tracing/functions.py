"""Handles the torch functions that must be seen whole, or that do their work outside the dispatcher."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from .. import trees, values
from ..aten_rules import Site, whole
from ..values import Value
from . import floats, frames, layers
from .floats import RuntimeFloat
from .tracer import Tracer

# Places where torch branches on a tensor, the answer on which tracing goes on, and the error that the step
# raises should the answer be wrong. With no error, the answer is right for any value.
_QUESTIONS: dict[str, tuple[bool, type[Exception] | None]] = {
    "Distribution.__init__": (True, ValueError),
    "Distribution._validate_sample": (True, ValueError),
    "gaussian_nll_loss": (False, ValueError),
    "_detect_is_causal_mask": (False, None),
}
_READS_MEMORY = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_PRINTS = (Tensor.__repr__, Tensor.__format__)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)


class _Whole(torch.autograd.Function):
    """Results that were exported in one piece. Only an `autograd.grad` in the objective runs this backward."""

    @staticmethod
    def forward(ctx: Any, plain: Callable[..., Any], results: Callable[[], Any], *tensors: Tensor) -> Any:
        ctx.plain = plain
        ctx.save_for_backward(*tensors)
        return results()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            tensors = [x.view_as(x) for x in ctx.saved_tensors]  # each on an edge of its own
            results = trees.tensors_in(ctx.plain(*tensors))
        wanted = [x for x in tensors if x.requires_grad]
        gradients = iter(torch.autograd.grad(results, wanted, cotangents, create_graph=again))
        return None, None, *(next(gradients) if x.requires_grad else None for x in tensors)


class Functions(layers.Layers):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._exposed: dict[Any, str] = {}  # autograd nodes that the objective has held, and where
        self._handlers: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys(_READS_MEMORY, self._read_memory),
            **dict.fromkeys(_PRINTS, self._print),
            **dict.fromkeys(_FROM_DATA, self._from_data),
            **dict.fromkeys((Tensor.backward, torch.autograd.backward), self._backward),
            **dict.fromkeys((Tensor.tensor_split, torch.tensor_split), self._tensor_split),
            Tensor.__bool__: self._decide,
            Tensor.register_hook: self._register_hook,
            Tensor.grad_fn.__get__: self._get_grad_fn,
            Tensor.grad.__get__: self._use_grad,
            Tensor.grad.__set__: self._use_grad,
            Tensor.data.__get__: self._get_data,
            Tensor.data.__set__: self._set_data,
            torch._assert: self._assert,
            F.one_hot: self._one_hot,
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in floats.TENSOR_ARITHMETIC and RuntimeFloat in map(type, args):
            if not kwargs:
                return self._arithmetic(function, args)
        args, kwargs = floats.baked((args, kwargs))
        if function in self._handlers:
            return self._handlers[function](function, *args, **kwargs)
        return super().__torch_function__(function, types, args, kwargs)

    def refuse_hooks(self) -> None:
        """An autograd node's hooks cannot be listed, but a new one joins them in one dict."""
        for node, line in self._exposed.items():
            for register in (node.register_hook, node.register_prehook):
                with register(print) as handle:
                    if len(handle.hooks_dict_ref()) > 1:
                        self._tracer.causes.append(f"a module or autograd node has a backward hook ({line})")

    def attend(self, *tensors: Tensor, scale: float, causal: bool) -> Tensor:
        tracer, plain = self._tracer, functools.partial(layers.plain_attention, scale=scale, causal=causal)
        if not all(x.numel() for x in tensors):
            return plain(*tensors)
        with tracer.recording(), _disable_current_modes(), tracer.memory.mode, torch.no_grad():
            # This raises torch's errors, and gives the strides on which a later `view` may count.
            like = super().attend(*map(tracer.captures.fake, tensors), scale=scale, causal=causal)
        rule = functools.partial(whole.attention, scale=scale, causal=causal)
        return self._whole(lambda *operands: [rule(*operands)], plain, tensors, like.stride())[0]

    def recur(self, cell: str, plain: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
        count = 2 if cell == "lstm" else 1
        if cell == "lstm" or tensors[0].is_cuda:  # elsewhere autocast sees only the matmuls inside
            tensors = tuple(layers.autocast(*tensors))
        elif torch.is_autocast_enabled("cpu"):
            return plain(*tensors)
        x, states, weights = tensors[0], tensors[1 : 1 + count], tensors[1 + count :]
        if x.dtype != weights[0].dtype or x.shape[-1] != weights[0].shape[1]:
            raise RuntimeError(
                f"a recurrent layer's input, {x.dtype}{list(x.shape)}, does not fit its weights"
            )
        if states[0].shape != states[-1].shape:  # an LSTM with projections, which ONNX lacks
            options = (len(weights) // len(states[0]) == 5, 1, 0.0, False, len(states[0]) == 2, False)
            return decomposition_table[torch.ops.aten.lstm.input](x, states, weights, *options)

        def rule(x: Value, *rest: Value) -> list[Value]:
            return whole.recurrent_layer(cell, x, rest[:count], rest[count:])

        return self._whole(rule, plain, tensors)

    def _whole(
        self,
        rule: Callable[..., list[Value]],
        plain: Callable[..., Any],
        tensors: Sequence[Tensor],
        strides: Sequence[int] | None = None,
    ) -> Sequence[Tensor]:
        tracer, device = self._tracer, tensors[0].device
        with tracer.recording():
            results = rule(*map(tracer.edges.read, tensors))
        outputs = _Whole.apply(
            plain, lambda: tuple(tracer.memory.new(x, device, strides) for x in results), *tensors
        )
        with tracer.recording():
            for output, result in zip(outputs, results):
                tracer.edges.expect(output, result)
            tracer.edges.settle(custom=True)
        return outputs

    def _arithmetic(self, function: Any, args: Sequence[Any]) -> Tensor:
        """Arithmetic on a run-time float, with the dtypes that a Python float would have brought about."""
        tensor = next(x for x in args if isinstance(x, Tensor))
        dtype = torch.result_type(tensor, 1.0)
        # Beside a tensor with axes a scalar tensor sways no dtype, so it can keep its precision.
        exact = values.arithmetic_dtype(dtype) if tensor.dim() and tensor.dtype == dtype else dtype
        if "lerp" in function.__name__:
            exact = dtype
        scalars = {
            i: self._tracer.memory.new(values.cast(x.value, exact), tensor.device)
            for i, x in enumerate(args)
            if type(x) is RuntimeFloat
        }
        return function(*(scalars.get(i, x) for i, x in enumerate(args)))

    def _check(self, holds: Tensor, error: type[Exception], message: str) -> None:
        with self._tracer.recording():
            value = values.cast(self._tracer.edges.read(holds), torch.bool)
            Site((), self._tracer.checks).check(value, error, message)

    def _decide(self, function: Any, tensor: Tensor) -> bool:
        frame = frames.caller()
        place = frame.f_code.co_qualname
        if place not in _QUESTIONS or not frame.f_globals["__name__"].startswith("torch."):
            return function(tensor)
        answer, error = _QUESTIONS[place]
        if error is not None:
            subject = f"parameter {frame.f_locals['param']}" if "param" in frame.f_locals else "value"
            owner = type(frame.f_locals["self"]).__name__ if "self" in frame.f_locals else place
            message = f"{owner} was given an invalid {subject}"
            self._check(tensor if answer else ~tensor, error, message)
        return answer

    def _assert(self, function: Any, holds: Tensor, message: str) -> None:
        self._check(holds, AssertionError, message)

    def _one_hot(self, function: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
        if num_classes == -1:
            num_classes = int(tensor.max()) + 1
        message = f"one_hot takes class values from 0 to {num_classes - 1}"
        self._check((tensor >= 0) & (tensor < num_classes), IndexError, message)
        return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()

    def _real(self, tensor: Tensor) -> Tensor:
        with self._tracer.recording():
            return self._tracer.real(tensor, "a tensor's values are read in Python")

    def _read_memory(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        real = self._real(tensor)
        with _disable_current_modes():
            return function(real, *args, **kwargs)

    def _tensor_split(self, function: Any, tensor: Tensor, where: Any, *args: Any, **kwargs: Any) -> Any:
        where = self._read_memory(Tensor.tolist, where) if isinstance(where, Tensor) else where
        return function(tensor, where, *args, **kwargs)

    def _print(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> str:
        self._tracer.refuse("a tensor is printed")
        return "<a tensor that is being traced>"

    def _from_data(self, function: Any, data: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Torch would read the numbers straight out of any tensors in a list."""
        if isinstance(data, Tensor) or not (tensors := trees.tensors_in(data)):
            return function(data, *args, **kwargs)

        def stacked(item: Any) -> Tensor:
            if isinstance(item, list | tuple):
                return torch.stack([stacked(inner) for inner in item])
            return torch.as_tensor(item, device=tensors[0].device).detach().reshape(())

        return torch.as_tensor(stacked(data), dtype=kwargs.get("dtype")).to(kwargs.get("device") or "cpu")

    def _backward(self, function: Any, *args: Any, **kwargs: Any) -> None:
        self._tracer.refuse("backward() is called inside the objective")

    def _register_hook(self, function: Any, tensor: Tensor, hook: Any) -> Any:
        self._tracer.refuse("a tensor has a gradient hook")
        return torch.utils.hooks.RemovableHandle(type("Hooks", (dict,), {})())

    def _get_grad_fn(self, function: Any, tensor: Tensor) -> Any:
        node = function(tensor)
        if node is not None:
            self._exposed.setdefault(node, frames.user_line())
        return node

    def _use_grad(self, function: Any, tensor: Tensor, *value: Tensor | None) -> None:
        if not isinstance(tensor, FakeTensor):
            self._tracer.refuse("a parameter's .grad is used inside the objective")

    def _get_data(self, function: Any, tensor: Tensor) -> Tensor:
        with self._tracer.recording():
            twin = self._tracer.captures.fake(tensor)
        return function(twin)

    def _set_data(self, function: Any, tensor: Tensor, data: Tensor) -> None:
        """A real tensor keeps its memory, and takes the new numbers."""
        if isinstance(tensor, FakeTensor) and isinstance(data, FakeTensor):
            function(tensor, data)
        elif (tensor.shape, tensor.dtype, tensor.device) != (data.shape, data.dtype, data.device):
            self._tracer.refuse("a tensor's .data is replaced by one of another shape, dtype or device")
        else:
            with self._tracer.recording(), torch.no_grad():
                self._tracer.assign(tensor, self._tracer.edges.read(data))
