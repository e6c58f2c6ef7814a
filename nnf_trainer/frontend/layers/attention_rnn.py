"""The function mode that takes attention and recurrent layers before torch chooses a kernel for them.

Those kernels draw their own dropout masks, so dropout is always pulled out of them.
"""

import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...onnx_io.torch_calls import mapped
from ...support.private.layers import are_subclasses_heeded, overrides_functions
from . import causal_bias

_CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "rnn_tanh", torch.rnn_relu: "rnn_relu"}


def _opened(function: Any) -> types.FunctionType:
    """A copy of one of torch's Python functions that does not hand itself over to function modes."""
    questions = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    namespace = function.__globals__ | dict.fromkeys(questions, lambda *_: False)
    return types.FunctionType(function.__code__, namespace, argdefs=function.__defaults__)


# A function mode is off inside the functions that it handles, but these call others that it must see.
# A backward pass does so when it recomputes a checkpoint.
_OPENED = {
    function: _opened(function)
    for function in (
        *(F.multi_head_attention_forward, F.gaussian_nll_loss),
        *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
    )
}


def dropout_mask(shape: Sequence[int], dropout: float, device: torch.device) -> Tensor:
    """The weights to keep. It takes the draws that torch's own dropout takes on the CPU."""
    return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - dropout)


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    drop: Callable[[Tensor], Tensor],
    *,
    scale: float,
    causal: bool,
) -> Tensor:
    """Attention in ordinary operators, where `drop` is the dropout of the weights.

    As in torch's kernels, scores are at least float32, and a query that may see no key gives zeros.
    """
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        scores = q.to(wide) @ k.to(wide).mT * scale
        if causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        if mask is None:
            weights = scores.softmax(-1)
        else:
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
            sees_nothing = scores.detach().amax(-1, keepdim=True) == -math.inf
            weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
        return (drop(weights.to(wide)) @ v.to(wide)).to(dtype)


class Layers(TorchFunctionMode):
    """Reduces these layers to `attend` and `recur`, which the tracer overrides."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _OPENED:
            with self:
                return _OPENED[function](*args, **kwargs)
        if function is F.scaled_dot_product_attention:
            args, kwargs = mapped(causal_bias.restored, Tensor, (args, kwargs))
            if (kind := _overriding_class(args, kwargs)) is None:
                return self._attention(*args, **kwargs)
            with self:
                return kind.__torch_function__(function, (kind,), args, kwargs)
        if function in _CELLS and _is_unpacked(args):
            return self._recurrent(_CELLS[function], *args)
        if function in _CELLS and len(args) == 9:
            rows, batch_sizes, *options = args
            options += [False, batch_sizes]
            return self._recurrent(_CELLS[function], rows, *options)
        return function(*args, **kwargs)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, dropout: float
    ) -> Tensor:
        if dropout == 0:
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)

        def drop(weights: Tensor) -> Tensor:
            if not (0 < dropout < 1 and weights.numel()):  # torch then draws nothing, or raises
                return F.dropout(weights, dropout)
            return weights * dropout_mask(weights.shape, dropout, q.device) / (1 - dropout)

        return plain_attention(q, k, v, mask, drop, scale=scale, causal=causal)

    def recur(self, cell: str, biased: bool, training: bool, *tensors: Tensor) -> Sequence[Tensor]:
        """One layer. `tensors` are its time-major input, its states, and then its weights."""
        return one_layer(getattr(torch, cell), cell, biased, training, *tensors)

    def recur_packed(
        self, cell: str, biased: bool, training: bool, batch_sizes: Tensor, *tensors: Tensor
    ) -> Sequence[Tensor]:
        """The same, where the input and the output are the rows of a packed sequence."""

        def packed(rows: Tensor, *options: Any) -> Any:
            return getattr(torch, cell)(rows, batch_sizes, *options[:-1])

        return one_layer(packed, cell, biased, training, *tensors)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        if is_causal and attn_mask is not None:
            allowed = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
            attn_mask = attn_mask.where(allowed, False if attn_mask.dtype == torch.bool else -math.inf)
        q, k, v, *mask = autocast(query, key, value, *([] if attn_mask is None else [attn_mask]))
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        return self.attend(q, k, v, mask[0] if mask else None, scale, is_causal and not mask, dropout_p)

    def _recurrent(
        self,
        cell: str,
        x: Tensor,
        initial: Tensor | Sequence[Tensor],
        weights: Sequence[Tensor],
        biased: bool,
        layers: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
        batch_sizes: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """A stack of layers, with the arguments of `torch.lstm` and its like."""
        initial_states = [initial] if isinstance(initial, Tensor) else initial
        states_by_layer = zip(*(state.chunk(layers) for state in initial_states))
        weights_per_layer = len(weights) // layers
        final_states = []
        x = x.transpose(0, 1) if batch_first else x
        for depth, states in enumerate(states_by_layer):
            if depth > 0:
                x = F.dropout(x, dropout, training)
            own_weights = weights[depth * weights_per_layer : (depth + 1) * weights_per_layer]
            if batch_sizes is None:
                x, *final = self.recur(cell, biased, training, x, *states, *own_weights)
            else:
                x, *final = self.recur_packed(cell, biased, training, batch_sizes, x, *states, *own_weights)
            final_states.append(final)
        x = x.transpose(0, 1) if batch_first else x
        return x, *map(torch.cat, zip(*final_states))


def _overriding_class(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The subclass of Tensor that has its own way with torch functions, if one of the operands has that."""
    kinds = (type(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and overrides_functions(x))
    return next(kinds, None) if are_subclasses_heeded() else None


def _is_unpacked(args: Sequence[Any]) -> bool:
    """Whether a recurrent layer was given a plain tensor. For a packed one, `has_biases` comes later."""
    return len(args) == 9 and isinstance(args[3], bool)


def one_layer(
    function: Callable[..., Any], cell: str, biased: bool, training: bool, x: Tensor, *rest: Tensor
) -> Sequence[Tensor]:
    """Calls a function like `torch.lstm` for one time-major layer. `rest` is its states, then its weights."""
    states, weights = (rest[:2], rest[2:]) if cell == "lstm" else (rest[0], rest[1:])
    layers, dropout, bidirectional, batch_first = 1, 0.0, len(rest[0]) == 2, False
    return function(x, states, weights, biased, layers, dropout, training, bidirectional, batch_first)


def autocast(*tensors: Tensor) -> list[Tensor]:
    """The casts that autocast makes for an operator that it runs in low precision."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors]
