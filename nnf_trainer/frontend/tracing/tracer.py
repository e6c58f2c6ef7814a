"""Records the ATen operators that run under it as ONNX values.

An operator is exported by a direct rule; else by torch's decomposition, if that ends wholly in direct rules;
else as an opaque call. In the last two cases its gradient is torch's own derivative, traced.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ...errors import UnsupportedError
from ...graph.interpreter import evaluate
from ...graph.ir import Data
from ...graph.ops import Type
from .. import aten_rules, operators, serialize, trees, values
from ..onnx_to_graph import to_graph
from ..operators import mapped
from ..values import Node, Value
from . import draws, frames, lowering
from .captures import Capture, Captures
from .edges import Edges
from .gradients import CustomGradients
from .memory import Layout, Memory, Step

aten = torch.ops.aten
Args, Kwargs = Sequence[Any], Mapping[str, Any]

_MOST_REFUSALS = 200  # a loop that waits for a tensor's value might never end
_UNMARKED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
_NEEDS_VALUES = (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException)


class _NotByRules(Exception):
    """A decomposition needs more than direct rules, so that one opaque call is better."""


def _types(tensors: Sequence[Tensor]) -> list[Type]:
    return [(tuple(x.shape), x.dtype) for x in tensors]


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    """Autograd takes these apart before we see them, but it is off in decompositions and inference mode."""
    return aten_rules.find(op) is None and op._can_decompose()


class Tracer(TorchDispatchMode):
    def __init__(
        self,
        device: torch.device,
        trained: Sequence[Tensor],
        names: Mapping[str, Tensor],
        modules: Mapping[str, torch.nn.Module],
    ) -> None:
        super().__init__()
        self.device = device
        self.memory = Memory(self._apply)
        self.captures = Captures(self.memory, trained, names)
        self.gradients = CustomGradients()
        self.edges = Edges(self.memory, self.captures, self.gradients, self._function_backward)
        self.seed = values.placeholder((2,), torch.int32)
        self.checks: list[Node] = []
        self.causes: list[str] = []
        self.frozen: dict[str, tuple[Capture, str]] = {}  # captured tensors whose values were read, and where
        self.given_history: list[Tensor] = []  # real tensors that autograd took a write to
        self._paths = {id(module): path for path, module in reversed(list(modules.items()))}
        self.draws = 0  # how many random operators have run
        self._decomposing: list[OpOverload] = []

    def refuse(self, cause: str) -> None:
        """Notes why the step cannot be compiled. Tracing goes on, to find the other causes."""
        if self._decomposing:
            raise _NotByRules
        self.causes.append(f"{cause} ({frames.user_line()})")
        if len(self.causes) > _MOST_REFUSALS:
            raise UnsupportedError(cause)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The setting for our own work, between two of the objective's operators."""
        profile = sys.getprofile()  # it watches the objective, and would slow us down
        sys.setprofile(None)
        try:
            with torch._C.DisableTorchFunction():
                self.edges.settle()
                if not self._decomposing:
                    values.origin.set(frames.module_path(self._paths) or self._outer_origin())
                yield
        except UnsupportedError as error:
            self.refuse(str(error))
            raise
        finally:
            sys.setprofile(profile)

    def _outer_origin(self) -> str:
        return values.origin.get() if self.gradients.closing else ""

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        if op.namespace == "profiler":
            return op(*args, **kwargs or {})
        with self.recording():
            return self._record(op, args, kwargs or {})

    def _record(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad):
            raise UnsupportedError("backward() is called inside the objective")
        if op is aten.lift_fresh.default:
            return args[0] if isinstance(args[0], FakeTensor) else self.constant(args[0])
        if op is aten.detach.default:
            return self._faked(op, args, kwargs)
        if _is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            return self._on_values(op, args, kwargs, "a tensor's value is read in Python")
        if torch.Tag.inplace_view in op.tags:
            return self._restride(op, args, kwargs)
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in trees.tensors_in((args, kwargs)))
        if op.is_view or op.overloadpacket in _UNMARKED_VIEWS:
            return self._view(op, args, kwargs, tracked)
        if targets := operators.written(op, args, kwargs):
            return self._write(op, args, kwargs, targets, tracked)
        try:
            returned = self._faked(op, args, kwargs)
        except _NEEDS_VALUES:
            return self._on_values(
                op, args, kwargs, f"the shape of {op}'s result depends on a tensor's values"
            )
        fakes = trees.tensors_in(returned)
        if returned is not None and not fakes:
            return returned  # a question about shapes
        return self._allocate(returned, self._results(op, args, kwargs, fakes), tracked)

    def _faked(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = mapped(self.captures.fake, Tensor, (args, kwargs))
        try:
            with self.memory.mode:
                return op(*args, **kwargs)
        except _NO_FAKE_KERNEL:
            raise UnsupportedError(f"{op} cannot run on fake tensors, so its shapes are unknown") from None

    def _allocate(self, returned: Any, results: Sequence[Value], tracked: bool) -> Any:
        """`returned`, with each tensor in memory of its own that holds its result."""
        remaining = iter(results)

        def allocated(fake: Tensor) -> Tensor:
            value = next(remaining)
            if fake.layout != torch.strided or fake.is_quantized:
                raise UnsupportedError("a sparse or quantized tensor is made")
            if (
                self.memory.knows(fake)
                or fake.storage_offset()
                or getattr(fake, "constant", None) is not None
            ):
                fake = self.memory.new(value, fake.device, fake.stride())
            self.memory.hold(fake, value)
            if tracked:
                self.edges.expect(fake, value)
            return fake

        leaves, structure = trees.flatten(returned)
        leaves = [allocated(x) if isinstance(x, Tensor) else x for x in leaves]
        return trees.unflatten(structure, leaves)

    def constant(self, real: Tensor) -> Tensor:
        node = Node("Constant", (), _types([real]), data=Data.of(real))
        return self.memory.new(node.outputs[0], real.device)

    # Views and writes

    def _view(self, op: OpOverload, args: Args, kwargs: Kwargs, tracked: bool) -> Any:
        parent, layout = self.edges.read(args[0]), Layout.of(self.captures.fake(args[0]))
        returned = self._faked(op, args, kwargs)
        views = trees.tensors_in(returned)
        types = _types(views)
        if op is aten.as_strided.default:  # it addresses the storage, and not the tensor
            results = [self.memory.derived(returned, layout, parent)]
        else:
            results = self._apply(op, [parent, *args[1:]], kwargs, types)
            for position, (view, value) in enumerate(zip(views, results)):
                self.memory.add_view(view, layout, Step(op, args[1:], types, position, kwargs), value)
        for view, value in zip(views, results):
            self.edges.note_view(view, args[0])
            if tracked:
                self.edges.expect(view, value)
        return returned

    def _restride(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Tensor:
        """An operator such as `squeeze_`, which changes a tensor's layout but not its memory."""
        tensor, view_op = args[0], operators.functional(op)
        if op.overloadpacket is aten.resize_ and tuple(args[1]) == tensor.shape and tensor.is_contiguous():
            return tensor
        if not isinstance(tensor, FakeTensor):
            raise UnsupportedError(f"{op} changes the layout of a parameter or buffer")
        if op.overloadpacket is aten.resize_ and not tensor.numel():
            self.memory.hold(self._faked(op, args, kwargs), values.full(args[1], 0, tensor.dtype))
            return tensor
        if view_op is None or not view_op.is_view:
            raise UnsupportedError(f"{op} changes a tensor's memory in place")
        layout, value = Layout.of(tensor), self.edges.read(tensor)
        self._view(view_op, args, kwargs, tracked=False)
        self._faked(op, args, kwargs)
        if tensor.requires_grad and torch.is_grad_enabled():
            base = tensor._base
            if base is None:
                self.edges.expect(tensor, self.memory.derived(tensor, layout, value))
            else:
                self.edges.expect(base, self.edges.read(base))
        return tensor

    def _write(self, op: OpOverload, args: Args, kwargs: Kwargs, targets: list[Tensor], tracked: bool) -> Any:
        twins = [self.captures.fake(x) for x in targets]
        layouts = [Layout.of(x) for x in twins]
        pure = None if operators.is_random(op) else operators.functional(op)
        returned = self._faked(op, args, kwargs)
        fakes = operators.results(returned, twins)
        if pure is None:
            results = self._results(op, args, kwargs, fakes)
        else:
            outs = [argument.name for argument in op._schema.arguments if argument.is_out]
            kwargs = {key: value for key, value in kwargs.items() if key not in outs}
            results = self._results(pure, args, kwargs, trees.tensors_in(self._faked(pure, args, kwargs)))
        fresh = len(fakes) - len(twins)
        for target, twin, layout, value in zip(targets, twins, layouts, results[fresh:], strict=True):
            value = values.cast(value, twin.dtype)
            if Layout.of(twin) == layout:
                self.assign(target, value, tracked)
            elif target is twin and 0 in layout.shape:
                self.memory.hold(twin, value)
            else:
                raise UnsupportedError(f"{op} resizes a tensor")
        replacements = iter(self._allocate(fakes[:fresh], results[:fresh], tracked))
        real = {id(twin): target for twin, target in zip(twins, targets)}
        leaves, structure = trees.flatten(returned)
        leaves = [real[id(x)] if id(x) in real else x if x is None else next(replacements) for x in leaves]
        return trees.unflatten(structure, leaves)

    def assign(self, target: Tensor, value: Value, tracked: bool = False) -> None:
        """Writes `value`. If autograd is tracking the write, it becomes the history of the target's base."""
        twin, base = self.captures.fake(target), target._base
        if not tracked:
            self.memory.write(twin, value)
            return
        root = target if base is None else base
        root_twin = self.captures.fake(root)
        if base is not None:
            self.memory.write(root_twin, self.edges.read(base))  # the same numbers, with their gradient
        self.memory.write(twin, value)
        self.edges.expect(root, self.memory.read(root_twin))
        if root is not root_twin and root.grad_fn is None and not root.requires_grad:
            self.given_history.append(root)

    # The three ways to export an operator

    def _results(self, op: OpOverload, args: Args, kwargs: Kwargs, fakes: Sequence[Tensor]) -> list[Value]:
        operands = mapped(self.edges.read, Tensor, (args, kwargs))
        if operators.is_random(op):
            emit = functools.partial(self._sampled, op, args, kwargs, fakes)
            return self._with_torch_gradient(op, *operands, emit)
        decompose = functools.partial(self._decomposed, op, args, kwargs, _types(fakes))
        return self._apply(op, *operands, _types(fakes), decompose)

    def _apply(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        types: Sequence[Type],
        decompose: Callable[[], list[Value] | None] = lambda: None,
    ) -> list[Value]:
        site, rule = aten_rules.Site(types, self.checks), aten_rules.find(op)
        operands = [x for x in trees.flatten((args, kwargs))[0] if isinstance(x, Value | complex)]
        imaginary = any(isinstance(x, complex) or x.dtype.is_complex for x in operands)
        imaginary = imaginary or any(dtype.is_complex for _, dtype in types)
        if rule and rule.differentiable and not imaginary:
            results = lowering.by_rule(rule, op, args, kwargs, site)
            if results is not None:
                return results

        def emit(args: Args, kwargs: Kwargs) -> list[Value]:
            results = None
            if rule and not rule.differentiable and not imaginary:
                results = lowering.by_rule(rule, op, args, kwargs, site)
            if results is None and not imaginary:
                results = decompose()
            if results is None and self._decomposing:
                raise _NotByRules
            return lowering.opaque(op, args, kwargs, site) if results is None else results

        return self._with_torch_gradient(op, args, kwargs, emit)

    def _decomposed(
        self, op: OpOverload, args: Args, kwargs: Kwargs, types: list[Type]
    ) -> list[Value] | None:
        if op not in decomposition_table or op._schema.is_mutable or op in self._decomposing:
            return None
        checks = len(self.checks)
        try:
            results = self._inlined(op, decomposition_table[op], *args, **kwargs)
        except Exception:  # decompositions leave out many cases, and say so in many ways
            results = None
        if results is None or [x.shape for x in results] != [shape for shape, _ in types]:
            del self.checks[checks:]
            return None
        return [values.cast(x, dtype) for x, (_, dtype) in zip(results, types)]

    def _inlined(
        self, op: OpOverload, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> list[Value]:
        """The results of a torch function that stands for `op`."""
        self._decomposing.append(op)
        try:
            with torch.no_grad():
                with self:
                    returned = function(*args, **kwargs)
                return [self.edges.read(x) for x in trees.tensors_in(returned)]
        finally:
            self._decomposing.pop()

    def _sampled(
        self, op: OpOverload, args: Args, kwargs: Kwargs, fakes: Sequence[Tensor], *operands: Any
    ) -> list[Value]:
        given = operators.bound(op, args, kwargs)
        sampler = draws.find(op, given, fakes[0])
        if given.get("generator") is not None:
            self.refuse("random numbers are drawn from a torch.Generator of the caller's own")
        if torch._C._current_autograd_node() is not None:
            self.refuse("autograd.grad repeats a random draw, as it does through a checkpoint")
        stream, self.draws = self.draws, self.draws + 1

        def uniform(shape: Sequence[int]) -> Value:
            inputs = [self.seed, values.integers(shape)]
            return Node("Uniform", inputs, [(tuple(shape), torch.float32)], stream=stream).outputs[0]

        if sampler is not None:
            device = fakes[0].device
            drawn = self._inlined(
                op, sampler, lambda shape: self.memory.new(uniform(shape), device), fakes[0], given
            )
            return [values.cast(x, fake.dtype) for x, fake in zip(drawn, fakes, strict=True)]
        if not operators.takes_generator(op):
            raise UnsupportedError(f"{op} draws random numbers in a way that cannot be seeded")
        return lowering.opaque(op, *operands, aten_rules.Site(_types(fakes), self.checks), uniform((2,)))

    # Gradients that are traced

    def _with_torch_gradient(
        self, op: OpOverload, args: Args, kwargs: Kwargs, emit: Callable[[Args, Kwargs], list[Value]]
    ) -> list[Value]:
        stream = self.draws
        results = emit(*mapped(values.stopped, Value, (args, kwargs)))
        sources = [x for x in trees.flatten((args, kwargs))[0] if isinstance(x, Value) and x.live]
        inexact = [i for i, x in enumerate(results) if values.is_inexact(x.dtype)]
        if not sources or not inexact:
            return results

        def backward(cotangents: list[Value]) -> Sequence[Value | None]:
            later, self.draws = self.draws, stream  # a random operator must draw the same again
            gradients = self._derivative(op, args, kwargs, dict(zip(inexact, cotangents)))
            self.draws = later
            return gradients

        attached = dict(zip(inexact, self.gradients.attach([results[i] for i in inexact], sources, backward)))
        return [attached.get(i, x) for i, x in enumerate(results)]

    def _derivative(
        self, op: OpOverload, args: Args, kwargs: Kwargs, cotangents: Mapping[int, Value]
    ) -> list[Value | None]:
        """Runs `op` again, under autograd. The importer merges that with the first run."""
        leaves: list[Tensor] = []

        def operand(value: Value) -> Tensor:
            fake = self.memory.new(values.stopped(value), self.device)
            if value.live:
                leaves.append(fake.requires_grad_())
            return fake.clone() if op._schema.is_mutable else fake

        with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            args, kwargs = mapped(operand, Value, (args, kwargs))
            results = operators.results(op(*args, **kwargs), operators.written(op, args, kwargs))
            seeds = {
                i: self.memory.new(g, self.device) for i, g in cotangents.items() if results[i].requires_grad
            }
            if not seeds:
                return [None] * len(leaves)
            outputs = [results[i] for i in seeds]
            gradients = torch.autograd.grad(outputs, leaves, list(seeds.values()), allow_unused=True)
        return self._read_all(gradients)

    def _function_backward(self, ctx: Any, cotangents: Mapping[int, Value]) -> list[Value | None]:
        given = {i: self.memory.new(g, self.device) for i, g in cotangents.items()}
        with torch.no_grad():
            gradients = ctx.apply(*(given.get(i) for i in range(len(ctx._input_metadata))))
        return self._read_all(gradients if isinstance(gradients, tuple | list) else [gradients])

    def _read_all(self, tensors: Sequence[Tensor | None]) -> list[Value | None]:
        with torch.no_grad(), self.recording():
            return [None if x is None else self.edges.read(x) for x in tensors]

    # Values that Python asks for

    def known(self, tensor: Tensor) -> Tensor | None:
        """The tensor's value, if neither the batch nor a trained tensor has a part in it."""
        value = self.memory.read(self.captures.fake(tensor))
        nodes = values.toposort([value.node])
        fixed = {c.input: c for c in self.captures.inputs.values() if id(c.real) not in self.captures.trained}
        needed = [fixed.get(node.outputs[0]) for node in nodes if node.op == "Input"]
        captures = [capture for capture in needed if capture is not None]
        if len(captures) < len(needed) or any(node.op == "CustomGradient" for node in nodes):
            return None
        self.frozen.update((capture.name, (capture, frames.user_line())) for capture in captures)
        with _disable_current_modes():
            graph = to_graph(serialize.to_model({c.name: c.input for c in captures}, {"value": value}))
            given = {graph.inputs[c.name]: c.real.detach().permute(c.order).cpu() for c in captures}
            return evaluate([graph.outputs["value"]], given, torch.device("cpu"))[0].to(tensor.device)

    def real(self, tensor: Tensor, cause: str) -> Tensor:
        """The tensor's value. If that is not known the step is refused, and ones stand in."""
        value = None if self._decomposing or tensor.is_complex() else self.known(tensor)
        if value is not None:
            return value
        self.refuse(cause)
        with _disable_current_modes():
            return torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def _on_values(self, op: OpOverload, args: Args, kwargs: Kwargs, cause: str) -> Any:
        if op is aten.index.Tensor:
            indices = []
            for x in args[1]:
                is_mask = x is not None and x.dtype in (torch.bool, torch.uint8)
                indices += map(self.constant, self.real(x, cause).nonzero().unbind(1)) if is_mask else [x]
            return self._record(op, [args[0], indices], kwargs)
        args, kwargs = mapped(lambda x: self.real(x, cause), Tensor, (args, kwargs))
        leaves, structure = trees.flatten(op(*args, **kwargs))
        return trees.unflatten(structure, [self.constant(x) if isinstance(x, Tensor) else x for x in leaves])
