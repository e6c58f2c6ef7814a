"""Translates one ATen operator to ONNX, in the first of three ways that works.

1. By its direct rule in `aten_rules`.
2. By torch's decomposition, if that ends wholly in direct rules.
3. As an opaque call of torch's kernel.

In the last two ways its gradient is torch's own derivative, traced.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...graph.ops import Type
from ...onnx_io import torch_calls, values
from ...onnx_io.torch_calls import Args, Kwargs, mapped
from ...onnx_io.values import OnnxNode, Value
from ...support import trees
from ...support.private.dispatch import DECOMPOSITIONS, OpOverload, TorchDispatchMode, schema
from .. import aten_rules
from ..aten_rules import AtenRule, Site, opaque_call
from . import draws
from .trace import NotByRules, Trace

# Their decompositions are dozens of gathers, which lose to the one kernel.
_BETTER_WHOLE = (torch.ops.aten.grid_sampler_2d.default, torch.ops.aten.upsample_bicubic2d.default)
# Their decompositions round integer results differently from their kernels.
_ONLY_FOR_FLOATS = (torch.ops.aten.linspace, torch.ops.aten.logspace)
# Only their in-place forms have derivatives.
_IN_PLACE = {torch.ops.aten.copy.default: torch.ops.aten.copy_.default}


class _Strides(NamedTuple):
    """Those of an operator's tensors in eager PyTorch. A kernel may specialize on them, or choose by them."""

    operands: Sequence[Sequence[int]] = ()
    results: Sequence[Sequence[int]] = ()


def types_of(tensors: Sequence[Tensor]) -> list[Type]:
    return [(tuple(x.shape), x.dtype) for x in tensors]


class Translator:
    def __init__(self, trace: Trace, tracer: TorchDispatchMode) -> None:
        self._trace, self._tracer = trace, tracer

    def results(self, op: OpOverload, args: Args, kwargs: Kwargs, fakes: Sequence[Tensor]) -> list[Value]:
        """The values of `fakes`, which are the results of `op` on these tensors."""
        value_args, value_kwargs = mapped(self._trace.edges.read, Tensor, (args, kwargs))
        if torch_calls.is_random(op):
            emit = functools.partial(self._sampled, op, torch_calls.bound(op, args, kwargs), fakes)
            return self._with_torch_gradient(op, value_args, value_kwargs, emit, _Strides())
        types = types_of(fakes)
        decompose = functools.partial(self._decomposed, op, args, kwargs, types)
        operands = map(self._trace.captures.fake, trees.tensors_in((args, kwargs)))
        strides = _Strides([x.stride() for x in operands], [x.stride() for x in fakes])
        return self.apply(op, value_args, value_kwargs, types, decompose, strides)

    def apply(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        types: Sequence[Type],
        decompose: Callable[[], list[Value] | None] = lambda: None,
        strides: _Strides | None = None,
    ) -> list[Value]:
        """The results of `op` on values."""
        strides = strides or _Strides()
        site, arguments = Site(types, self._trace.checks, strides.operands), [*args, *kwargs.values()]
        is_real = not _involves_complex(arguments, types)
        rule = aten_rules.find(op) if is_real else None
        if rule and rule.differentiable and not _passes_empty_gradient(arguments, types):
            if (results := _by_rule(rule, op, args, kwargs, site)) is not None:
                return results
            rule = None  # it has declined this call

        def emit(args: Args, kwargs: Kwargs) -> list[Value]:
            if rule and (results := _by_rule(rule, op, args, kwargs, site)) is not None:
                return results
            if is_real and (results := decompose()) is not None:
                return results
            if self._trace.decomposing:
                raise NotByRules
            return opaque_call(op, args, kwargs, site)

        return self._with_torch_gradient(op, args, kwargs, emit, strides)

    def _should_decompose(self, op: OpOverload, types: Sequence[Type]) -> bool:
        if op not in DECOMPOSITIONS or op in _BETTER_WHOLE or schema(op).is_mutable:
            return False
        if op in self._trace.decomposing:  # its decomposition has led back to it
            return False
        return op.overloadpacket not in _ONLY_FOR_FLOATS or types[0][1].is_floating_point

    def _decomposed(
        self, op: OpOverload, args: Args, kwargs: Kwargs, types: list[Type]
    ) -> list[Value] | None:
        """The results by torch's decomposition, if that ends wholly in direct rules."""
        if not self._should_decompose(op, types):
            return None
        trace = self._trace
        checks = len(trace.checks)
        try:
            results = self._inlined(op, lambda: DECOMPOSITIONS[op](*args, **kwargs))
        except Exception:  # decompositions leave out many cases, and say so in many ways
            results = None
        if results is None or [x.shape for x in results] != [shape for shape, _ in types]:
            del trace.checks[checks:]
            return None
        return [values.cast(x, dtype) for x, (_, dtype) in zip(results, types)]

    def _inlined(self, op: OpOverload, function: Callable[[], Any]) -> list[Value]:
        """The results of torch code that stands for `op`."""
        self._trace.decomposing.append(op)
        try:
            with torch.no_grad():
                with self._tracer:
                    returned = function()
                return [self._trace.edges.read(x) for x in trees.tensors_in(returned)]
        finally:
            self._trace.decomposing.pop()

    def _sampled(
        self, op: OpOverload, given: Kwargs, fakes: Sequence[Tensor], args: Args, kwargs: Kwargs
    ) -> list[Value]:
        """The results of a random operator. `given` has its arguments by name, as tensors."""
        trace = self._trace
        if trace.decomposing:  # eager PyTorch would number the streams differently
            raise NotByRules
        if given.get("generator") is not None:
            raise UnsupportedError("random numbers are drawn from a torch.Generator of the caller's own")
        stream, trace.draws = trace.draws, trace.draws + 1

        def uniform(shape: Sequence[int]) -> Value:
            inputs = [trace.seed, values.integers(shape)]
            if trace.unpadded_order is not None:
                inputs.append(_counters(shape, *trace.unpadded_order))
            return OnnxNode("Uniform", inputs, [(tuple(shape), torch.float32)], stream=stream).outputs[0]

        def draw(shape: Sequence[int]) -> Tensor:
            return trace.memory.new(uniform(shape), fakes[0].device)

        if sampler := draws.find(op, given, fakes[0]):
            drawn = self._inlined(op, lambda: sampler(draw, fakes[0], given))
            return [values.cast(x, fake.dtype) for x, fake in zip(drawn, fakes, strict=True)]
        if (seedable := torch_calls.seedable(op)) is None:
            raise UnsupportedError(f"{op} draws random numbers in a way that cannot be seeded")
        return opaque_call(seedable, args, kwargs, Site(types_of(fakes), trace.checks), uniform((2,)))

    def _with_torch_gradient(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        emit: Callable[[Args, Kwargs], list[Value]],
        strides: _Strides,
    ) -> list[Value]:
        """The results of `emit`, with the gradient that torch's own derivative of `op` gives."""
        trace, stream = self._trace, self._trace.draws
        results = emit(*mapped(values.stopped, Value, (args, kwargs)))
        sources = [x for x in trees.flatten((args, kwargs))[0] if isinstance(x, Value) and x.live]
        inexact = [i for i, x in enumerate(results) if values.is_inexact(x.dtype)]
        if not sources or not inexact:
            return results

        def backward(cotangents: Sequence[Value | None]) -> list[Value | None]:
            given = {i: g for i, g in zip(inexact, cotangents) if g is not None}
            with trace.drawing_again(stream):
                return self._derivative(op, args, kwargs, given, strides)

        attached = trace.gradients.attach([results[i] for i in inexact], sources, backward)
        by_position = dict(zip(inexact, attached))
        return [by_position.get(i, x) for i, x in enumerate(results)]

    def _derivative(
        self, op: OpOverload, args: Args, kwargs: Kwargs, cotangents: Mapping[int, Value], strides: _Strides
    ) -> list[Value | None]:
        """The gradient of each live operand, from the cotangents of the results at those positions.

        This runs `op` again, under autograd. The graph's nodes are interned, so the step runs it only once.
        """
        memory, device = self._trace.memory, self._trace.device
        op = _IN_PLACE.get(op, op)
        leaves: list[Tensor] = []
        operand_strides, result_strides = iter(strides.operands), dict(enumerate(strides.results))

        def operand(value: Value) -> Tensor:
            fake = memory.new(values.stopped(value), device, next(operand_strides, None))
            if value.live:
                leaves.append(fake.requires_grad_())
            return fake.clone() if schema(op).is_mutable else fake

        with torch.enable_grad():
            args, kwargs = mapped(operand, Value, (args, kwargs))
            results = torch_calls.results(op(*args, **kwargs), torch_calls.written(op, args, kwargs))
            needed = {i: g for i, g in cotangents.items() if results[i].requires_grad}
            seeds = {i: memory.new(g, device, result_strides.get(i)) for i, g in needed.items()}
            if not seeds:
                return [None] * len(leaves)
            outputs = [results[i] for i in seeds]
            gradients = torch.autograd.grad(outputs, leaves, list(seeds.values()), allow_unused=True)
        return self._trace.edges.read_gradients(gradients)


def _counters(shape: Sequence[int], order: Value, count: Value) -> Value:
    """For each element of a padded tensor, the number of the draw that it would get without padding.

    A sampler that needs several draws for each element asks for them along a first axis.
    """
    if len(shape) == order.rank:
        return order
    return values.stack([order + count * i for i in range(shape[0])])


def _passes_empty_gradient(arguments: Args, types: Sequence[Type]) -> bool:
    """Whether a gradient goes through an empty tensor.

    The graph would drop that edge, but torch sends zeros along it, on which an optimizer acts.
    """
    operands = [x for item in arguments for x in (item if isinstance(item, list | tuple) else [item])]
    live_shapes = [x.shape for x in operands if isinstance(x, Value) and x.live]
    result_shapes = [shape for shape, dtype in types if values.is_inexact(dtype)]
    return bool(live_shapes) and any(0 in shape for shape in (*live_shapes, *result_shapes))


def _involves_complex(arguments: Args, types: Sequence[Type] = ()) -> bool:
    for x in arguments:
        if isinstance(x, complex) or (isinstance(x, Value) and x.dtype.is_complex):
            return True
        if isinstance(x, list) and _involves_complex(x):
            return True
    return any(dtype.is_complex for _, dtype in types)


def _by_rule(rule: AtenRule, op: OpOverload, args: Args, kwargs: Kwargs, site: Site) -> list[Value] | None:
    """The results by a direct rule, or None if it declines. Those that it leaves out come from a call."""
    emitted = rule.emit(site, *args, **kwargs)
    if emitted is NotImplemented:
        return None
    results = [emitted] if isinstance(emitted, Value) else emitted
    if None in results:
        args, kwargs = mapped(values.stopped, Value, (args, kwargs))
        results = [x or other for x, other in zip(results, opaque_call(op, args, kwargs, site), strict=True)]
    pairs = zip(results, site.types, strict=True)
    return [values.cast(values.reshape(x, shape), dtype) for x, (shape, dtype) in pairs]
