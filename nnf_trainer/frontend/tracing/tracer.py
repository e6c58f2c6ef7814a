"""The dispatch mode that sees each ATen operator, and sorts out views, writes and reads of values."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...onnx_io import torch_calls, values
from ...onnx_io.element_types import onnx_dtype
from ...onnx_io.torch_calls import Args, Kwargs, mapped
from ...onnx_io.values import Value
from ...support import trees
from ...support.private.autograd import AccumulateGrad, base_of, running_node
from ...support.private.dispatch import (
    CONJUGATE,
    LAZY_CONJUGATE,
    LAZY_NEGATION,
    NEEDS_VALUES,
    TO_COPY,
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    dispatch_modes,
    is_composite,
    run_composite,
    schema,
)
from .. import aten_rules
from ..objective import Objective
from .aliasing import ViewOp
from .fakes import Layout, is_view
from .trace import Trace
from .translation import Translator, types_of

aten = torch.ops.aten
# In torch these only set a flag, and the work comes later, out of the tracer's sight. We do it at once.
_LAZY = {LAZY_CONJUGATE: CONJUGATE, LAZY_NEGATION: aten.neg.default}


@functools.cache
def _needs_opening(op: OpOverload) -> bool:
    """Whether to trace the operators that `op` is made of, where autograd makes no node for it.

    Autograd usually takes such an operator apart for us, but it is off in decompositions and inference mode.
    """
    return aten_rules.find(op) is None and is_composite(op)


@functools.cache
def _called_on_it(op: OpOverload) -> str:
    return f"autograd or a transform calls {op} on it"


class Tracer(TorchDispatchMode):
    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.trace = Trace(objective, self, lambda *call: self._translator.apply(*call))
        self._translator: Translator = Translator(self.trace, self)
        self._memory, self._edges, self._fake = self.trace.memory, self.trace.edges, self.trace.captures.fake

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        if op.namespace == "profiler":
            return op(*args, **kwargs or {})
        with self.trace.recording():
            if op is not aten.detach.default:
                self.trace.require_exact((args, kwargs), self.trace.engine_cause or _called_on_it(op))
            self.trace.operators += 1
            return self._record(op, args, kwargs or {})

    def _record(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Does to fake tensors what `op` would do, and notes the values that they then hold."""
        if isinstance(running_node(), AccumulateGrad) and not self.trace.engine_cause:
            raise UnsupportedError("backward() is called inside the objective")  # before it sets a real .grad
        if op is aten.detach.default:
            alias = self._memory.fakes.view(self._fake(args[0]), Layout.of(self._fake(args[0])))
            self.trace.note_alias(alias, args[0])
            return alias
        if op is aten.lift_fresh.default:
            return args[0] if isinstance(args[0], FakeTensor) else self.trace.constant(args[0])
        if op is TO_COPY and isinstance(args[0], int | float):  # torch had wrapped it in a tensor
            dtype = torch.float64 if isinstance(args[0], float) else None
            args = [self.trace.constant(torch.tensor(args[0], dtype=dtype, device="cpu"))]
        if "c10d" in op.namespace:
            raise UnsupportedError(f"the collective {op} is called inside the objective")
        # Whether autograd makes a node for this call.
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in trees.tensors_in((args, kwargs)))
        # A composite that autograd has left whole has a kernel and a derivative of its own on this device, as
        # `_fused_rms_norm` has on CUDA. Its parts would have no history.
        if not tracked and _needs_opening(op):
            with self:
                return run_composite(op, *args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            return self._on_values(op, args, kwargs, "a tensor's value is read in Python")
        if torch.Tag.inplace_view in op.tags:
            return self._restride(op, args, kwargs)
        if op in _LAZY:
            copy = self._record(_LAZY[op], args, kwargs)
            self._memory.mirror(copy, self._fake(args[0]))
            return copy
        if is_view(op):
            return self._view(op, args, kwargs, tracked)
        if targets := torch_calls.written(op, args, kwargs):
            return self._write(op, args, kwargs, targets, tracked)
        return self._compute(op, args, kwargs, tracked)

    def _compute(self, op: OpOverload, args: Args, kwargs: Kwargs, tracked: bool) -> Any:
        """An operator that writes nothing, and whose results have memory of their own."""
        try:
            returned = self._faked(op, args, kwargs)
        except NEEDS_VALUES:
            cause = f"the shape of {op}'s result depends on a tensor's values"
            return self._on_values(op, args, kwargs, cause)
        fakes = trees.tensors_in(returned)
        may_only_raise = returned is None
        if fakes or may_only_raise:
            self._hold(fakes, self._translator.results(op, args, kwargs, fakes), tracked)
            self.trace.strides.inherit(fakes, (args, kwargs), op)
        return returned

    def _faked(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return self._memory.fakes.results(op, *mapped(self._fake, Tensor, (args, kwargs)))

    def _hold(self, fakes: Sequence[Tensor], results: Sequence[Value], tracked: bool) -> None:
        for fake, value in zip(fakes, results, strict=True):
            if self.trace.decomposing:  # this raises for a dtype that we lack, and an opaque call is made
                onnx_dtype(fake.dtype)
            self._memory.hold(fake, value)
            if tracked:
                self._edges.expect(fake, value)

    def _view(self, op: OpOverload, args: Args, kwargs: Kwargs, tracked: bool) -> Any:
        parent, layout = self._edges.read(args[0]), Layout.of(self._fake(args[0]))
        returned = self._faked(op, args, kwargs)
        views = trees.tensors_in(returned)
        if op is aten.as_strided.default:  # it addresses the storage, and not the tensor
            results = [self._memory.derived(returned, layout, parent)]
        else:
            types = types_of(views)
            results = self._translator.apply(op, [parent, *args[1:]], kwargs, types)
            for position, (view, value) in enumerate(zip(views, results)):
                self._memory.add_view(view, layout, ViewOp(op, args[1:], types, position, kwargs), value)
        for view, value in zip(views, results):
            self._edges.note_view(view, args[0])
            if tracked:
                self._edges.expect(view, value)
        return returned

    def _restride(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Tensor:
        """An operator such as `squeeze_`, which changes a tensor's layout but not its memory."""
        tensor, view_op = args[0], torch_calls.functional(op)
        resizes = op.overloadpacket is aten.resize_
        if resizes and tuple(args[1]) == tensor.shape and tensor.is_contiguous():
            return tensor
        if not isinstance(tensor, FakeTensor):
            raise UnsupportedError(f"{op} changes the layout of a parameter or buffer")
        if resizes and not tensor.numel():
            self._memory.hold(self._memory.fakes.run(op, args, kwargs), values.full(args[1], 0, tensor.dtype))
            return tensor
        if view_op is None or not view_op.is_view:
            raise UnsupportedError(f"{op} changes a tensor's memory in place")
        layout, value = Layout.of(tensor), self._edges.read(tensor)
        self._view(view_op, args, kwargs, tracked=False)
        self._memory.fakes.run(op, args, kwargs)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        # Autograd counts this as a write, so the tensor gets a new node, or its base does.
        if (base := base_of(tensor)) is None:
            self._edges.expect(tensor, self._memory.derived(tensor, layout, value))
        else:
            self._edges.expect(base, self._edges.read(base))
        return tensor

    def _write(self, op: OpOverload, args: Args, kwargs: Kwargs, targets: list[Tensor], tracked: bool) -> Any:
        """An operator that writes to `targets`. It may return new tensors as well."""
        written = [self._fake(x) for x in targets]
        layouts = [Layout.of(x) for x in written]
        # Batch norm writes to its statistics, but for its shapes it is like any pure operator.
        run = self._memory.fakes.run if schema(op).is_mutable else self._memory.fakes.results
        returned = run(op, *mapped(self._fake, Tensor, (args, kwargs)))
        fakes = torch_calls.results(returned, written)
        results = self._results_of_write(op, args, kwargs, fakes)
        new_count = len(fakes) - len(written)
        self._hold(fakes[:new_count], results[:new_count], tracked)
        self.trace.strides.inherit(fakes[:new_count], (args, kwargs), op)
        for target, fake, layout, value in zip(targets, written, layouts, results[new_count:], strict=True):
            was_empty_fake = target is fake and 0 in layout.shape  # as an `out` tensor often is
            value = values.cast(value, fake.dtype)
            if Layout.of(fake) != layout:
                if not was_empty_fake:
                    raise UnsupportedError(f"{op} resizes a tensor")
                self._memory.hold(fake, value)
            else:  # autograd follows writes to the first argument only
                is_first = any(target is x for x in trees.tensors_in(args[:1]))
                self._edges.write(target, value, tracked and is_first, has_node=tracked)
        originals = {id(fake): target for fake, target in zip(written, targets)}
        leaves, structure = trees.flatten(returned)
        return trees.unflatten(structure, [originals.get(id(x), x) for x in leaves])

    def _results_of_write(
        self, op: OpOverload, args: Args, kwargs: Kwargs, fakes: Sequence[Tensor]
    ) -> list[Value]:
        """They come from the operator's pure counterpart, such as `add` for `add_`, if it has one."""
        pure = None if torch_calls.is_random(op) else torch_calls.functional(op)
        if pure is None:
            return self._translator.results(op, args, kwargs, fakes)
        outs = [argument.name for argument in schema(op).arguments if argument.is_out]
        kwargs = {key: value for key, value in kwargs.items() if key not in outs}
        return self._translator.results(pure, args, kwargs, trees.tensors_in(self._faked(pure, args, kwargs)))

    def _on_values(self, op: OpOverload, args: Args, kwargs: Kwargs, cause: str) -> Any:
        """Runs an operator on real numbers. If they cannot be known, the program is refused for `cause`."""
        trace = self.trace
        if op is aten.masked_select.default and args[0].shape == args[1].shape:
            op, args = aten.index.Tensor, [args[0], [args[1]]]
        if op is aten.index.Tensor:  # only the masks' numbers are needed
            indices = [x for index in args[1] for x in self._without_mask(index, cause)]
            return self._record(op, [args[0], indices], kwargs)
        args, kwargs = mapped(lambda x: trace.real(x, cause), Tensor, (args, kwargs))
        leaves, structure = trees.flatten(op(*args, **kwargs))
        leaves = [trace.constant(x) if isinstance(x, Tensor) else x for x in leaves]
        for fake in trees.tensors_in(leaves):
            self._edges.expect(fake, self._memory.read(fake))
        return trees.unflatten(structure, leaves)

    def _without_mask(self, index: Tensor | None, cause: str) -> Sequence[Tensor | None]:
        """A mask as the constant positions that it picks along each of its axes. Any other index as it is."""
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        return [self.trace.constant(x) for x in self.trace.real(index, cause).nonzero().unbind(1)]


def current_trace() -> Trace:
    return next(mode.trace for mode in dispatch_modes() if isinstance(mode, Tracer))
