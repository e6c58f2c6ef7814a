"""Exports attention and each recurrent layer as one ONNX operator, which autograd can still differentiate."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UnsupportedError
from ...graph.ir import broadcast_shapes
from ...onnx_io.values import Value, cast
from ...support import trees
from ...support.private.dispatch import DECOMPOSITIONS, FakeTensor, without_dispatch_modes
from ..aten_rules import sequences
from ..padding import packing
from ..padding import sequences as padded_sequences
from ..padding.mode import Padder
from ..padding.padded import NeedsExactSizes
from ..tracing.fakes import Intercepting
from ..tracing.trace import Trace
from . import attention_rnn


class _Fused(torch.autograd.Function):
    """Gives a whole layer a node in autograd's graph.

    The step differentiates the layer's ONNX operator. Only an `autograd.grad` in the objective runs this
    backward, which differentiates `plain`, the same layer in ordinary operators.
    """

    @staticmethod
    def forward(ctx: Any, plain: Callable[..., Any], results: Callable[[], Any], *tensors: Tensor) -> Any:
        ctx.plain, ctx.is_fused_layer = plain, True
        ctx.save_for_backward(*tensors)
        return results()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            tensors = [x.view_as(x) for x in ctx.saved_tensors]  # one given twice gets two gradients
            results = trees.tensors_in(ctx.plain(*tensors))
        wanted = [x for x in tensors if x.requires_grad]
        gradients = iter(torch.autograd.grad(results, wanted, cotangents, create_graph=higher_order))
        return None, None, *(next(gradients) if x.requires_grad else None for x in tensors)


class FusedLayers(attention_rnn.Layers):
    def __init__(self, trace: Trace, padder: Padder | None) -> None:
        super().__init__()
        self.trace, self.padder = trace, padder

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, dropout: float
    ) -> Tensor:
        if not 0 <= dropout < 1:
            return super().attend(q, k, v, mask, scale, causal, dropout)
        layer = functools.partial(self._attend, scale=scale, dropout=dropout)
        draw = functools.partial(attention_rnn.dropout_mask, dropout=dropout, device=q.device)
        if self.padder and self.padder.involves((q, k, v, mask)):
            rule = functools.partial(padded_sequences.attend, layer, draw if dropout else None, causal)
            return self.padder.run(rule, q, k, v, mask)
        shape = (*broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])
        return layer(q, k, v, mask, draw(shape) if dropout and all(shape) else None, causal=causal)

    def _attend(self, *operands: Any, scale: float, causal: bool, dropout: float) -> Tensor:
        """`operands` are q, k, v, the mask and dropout's mask. The last two may be None."""
        trace, tensors = self.trace, [x for x in operands if x is not None]

        def in_place_of_tensors(others: Iterable[Any]) -> list[Any]:
            rest = iter(others)
            return [None if x is None else next(rest) for x in operands]

        def plain(*given: Tensor) -> Tensor:
            q, k, v, mask, kept = in_place_of_tensors(given)
            drop = (lambda x: x) if kept is None else (lambda x: x * kept / (1 - dropout))
            return attention_rnn.plain_attention(q, k, v, mask, drop, scale=scale, causal=causal)

        if not all(x.numel() for x in tensors):
            return plain(*tensors)
        ops: list[str] = []  # they show whether torch, going by strides, flags and more, chose a fused kernel

        def run(op: Any, args: Any, kwargs: Any) -> Any:
            ops.append(str(op))
            return op(*args, **kwargs)

        with trace.recording(), without_dispatch_modes(), trace.memory.fakes.mode, torch.no_grad():
            # This raises torch's errors, and gives the strides on which a later `view` may count.
            q, k, v, mask, _ = in_place_of_tensors(map(trace.captures.fake, tensors))
            with Intercepting(run):
                like = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale)

        def rule(*values: Value) -> list[Value]:
            fused = any("attention" in op for op in ops)
            inputs = in_place_of_tensors(values)
            return [sequences.attention(*inputs, scale=scale, causal=causal, dropout=dropout, fused=fused)]

        return self._fused(rule, plain, tensors, like.stride())[0]

    def recur(self, cell: str, biased: bool, training: bool, *tensors: Tensor) -> Sequence[Tensor]:
        return self._recur_to(None, cell, biased, training, *tensors)

    def recur_packed(
        self, cell: str, biased: bool, training: bool, batch_sizes: Tensor, *tensors: Tensor
    ) -> Sequence[Tensor]:
        rows, state, *rest = tensors
        is_fixed = type(batch_sizes) is not FakeTensor and self.trace.is_known_early(batch_sizes)
        if self.padder is None or (is_fixed and not self.padder.involves(tensors)):
            return super().recur_packed(cell, biased, training, batch_sizes, *tensors)
        places = packing.Packing(batch_sizes, state.shape[1], rows.device)
        y, *last = self._recur_to(places.lengths, cell, biased, training, places.unpacked(rows), state, *rest)
        return places.packed(y, like=rows), *last

    def _recur_to(
        self, lengths: Tensor | None, cell: str, biased: bool, training: bool, x: Tensor, *rest: Tensor
    ) -> Sequence[Tensor]:
        """Each sequence ends at its entry of `lengths`."""
        count = 2 if cell == "lstm" else 1  # of states
        layer = functools.partial(self._recurrent_layer, cell, biased, training)
        operands = x, rest[:count], rest[count:], lengths
        if self.padder and self.padder.involves(operands):
            return self.padder.run(functools.partial(padded_sequences.recur, layer), *operands)
        return layer(*operands)

    def _recurrent_layer(
        self,
        cell: str,
        biased: bool,
        training: bool,
        x: Tensor,
        states: Sequence[Tensor],
        weights: Sequence[Tensor],
        lengths: Tensor | None,
    ) -> Sequence[Tensor]:
        tensors = [x, *states, *weights]
        casts_each_matmul = cell != "lstm" and not x.is_cuda and torch.is_autocast_enabled("cpu")
        has_projection = states[0].shape != states[-1].shape  # ONNX's LSTM has none
        if lengths is not None and (casts_each_matmul or has_projection):
            raise NeedsExactSizes("this recurrent layer cannot take sequences of several lengths")
        if casts_each_matmul:
            return super().recur(cell, biased, training, *tensors)
        tensors = attention_rnn.autocast(*tensors)
        if tensors[0].dtype != tensors[-1].dtype or x.shape[-1] != weights[0].shape[1]:
            raise RuntimeError(
                f"a recurrent layer's input, {x.dtype}{list(x.shape)}, does not fit its weights"
            )

        def plain(*operands: Tensor) -> Sequence[Tensor]:
            if lengths is not None:
                raise UnsupportedError("autograd.grad goes through a recurrent layer whose length changes")
            in_ordinary_operators = DECOMPOSITIONS[getattr(torch.ops.aten, cell).input]
            return attention_rnn.one_layer(in_ordinary_operators, cell, biased, training, *operands)

        def rule(x: Value, *rest: Value) -> list[Value]:
            ends = None if lengths is None else cast(self.trace.edges.read(lengths), torch.int32)
            return sequences.recurrent_layer(cell, x, rest[: len(states)], rest[len(states) :], ends)

        return plain(*tensors) if has_projection else self._fused(rule, plain, tensors)

    def _fused(
        self,
        rule: Callable[..., list[Value]],
        plain: Callable[..., Any],
        tensors: Sequence[Tensor],
        strides: Sequence[int] | None = None,
    ) -> Sequence[Tensor]:
        """The results of `rule`, as tensors whose history leads back to `tensors`."""
        trace = self.trace
        with trace.recording():
            results = rule(*map(trace.edges.read, tensors))

        def fakes() -> tuple[Tensor, ...]:
            return tuple(trace.memory.new(x, tensors[0].device, strides) for x in results)

        outputs = _Fused.apply(plain, fakes, *tensors)
        with trace.recording():
            for output, result in zip(outputs, results):
                trace.edges.expect(output, result)
            trace.edges.settle(custom=True)
            trace.strides.inherit(outputs, tensors)
        return outputs
