"""Backward passes: each becomes a `Gradient` node, which is expanded once the loops are rolled."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...graph.ops import inverse
from ...graph.traversal import postorder
from ...onnx_io import values
from ...onnx_io.values import OnnxNode, Value
from ...support import trees
from ...support.private.autograd import AccumulateGrad, has_hooks_after_accumulating, is_freed
from ..exchanges import Wrappers
from ..scalars.equivalence import Equivalence
from ..tracing.fakes import Layout
from ..tracing.trace import Handlers, Trace
from . import gradient_hooks
from .checkpoint_edges import Crossing
from .checkpoints import Checkpoints
from .custom_gradients import reached_from, sparse_receivers
from .grads import Grads
from .hooks import AutogradUses
from .saved_tensors import GradFn, ancestors, slots_of

_USE_A_MODULE = "Detach it, or call backward() inside the function, or use nnf_trainer.compile(module)"


class BackwardPasses:
    def __init__(
        self, trace: Trace, autograd: AutogradUses, checkpoints: Checkpoints, equivalence: Equivalence
    ) -> None:
        self.grads = Grads(trace)
        self.wrappers = Wrappers(trace, self.grads)
        # Brings back the function mode that called a handler, for any Python of the user's that a pass runs.
        self.function_mode: AbstractContextManager[Any] = nullcontext()
        self._trace, self._autograd, self._checkpoints = trace, autograd, checkpoints
        self._equivalence = equivalence
        self.hooks_assume_a_seed_of_one = False  # whether the loss's gradient must not be scaled
        self._used_up: set[GradFn] = set()  # the nodes whose saved tensors eager PyTorch has freed by now
        self._retaining: list[Tensor] = []  # the tensors on which `retain_grad` was called

    def handlers(self) -> Handlers:
        """For a step function."""
        self._autograd.traces_hooks = True
        return {
            **self.grads.handlers(),
            Tensor.backward: lambda _, *args, **kwargs: self._backward_of_one(*args, **kwargs),
            torch.autograd.backward: lambda _, *args, **kwargs: self._backward(*args, **kwargs),
            Tensor.retain_grad: self._retain_grad,
        }

    def follow(self, tensors: Sequence[Tensor], outputs: Sequence[Value]) -> None:
        """Traces the Python that eager PyTorch would run in a pass from `tensors`, whose values are given."""
        trace = self._trace
        with trace.recording():
            roots: Sequence[Tensor | None] = tensors or [None]
            if hooked := [x for root in roots for x in self._autograd.backward_causes(root)]:
                trace.causes += hooked
                return  # tracing on would run the hooks
            trace.causes += [x for tensor in tensors for x in trace.hidden_writes.conflicts(tensor)]
        guesses = len(trace.guesses.claims)
        checks, writes, places = len(trace.checks), self._writes(), trace.rebindings.places()
        with torch.autocast(trace.device.type, enabled=False):
            trace.gradients.trace_backwards(outputs, self._equivalence.holds)
            if self._writes() != writes or trace.rebindings.moved_since(places):
                trace.causes.append("a custom backward writes to a parameter, a buffer or the batch")
            for tensor in tensors:
                self._checkpoints.recompute_all(tensor)
        del trace.checks[checks:], trace.guesses.claims[guesses:]  # they repeat those of the forward pass

    def _writes(self) -> int:
        """How many writes the memory of the batch, the weights and the buffers has had."""
        trace = self._trace
        with trace.recording():
            fakes = [
                *(x.fake for x in trace.fed.inputs.values()),
                *map(trace.captures.fake, trace.captures.used()),
            ]
            return sum(trace.memory.storage(fake).writes for fake in fakes)

    def crossings(self, outputs: Sequence[Value]) -> list[Crossing]:
        """What a pass is to recompute. Nothing beside a collective."""
        if self._trace.exchanged is not None:
            return []
        weights = {capture.input for capture in self._trace.captures.inputs.values()}
        return self._checkpoints.spans.crossings(outputs, weights)

    def conflicts(self, results: Sequence[Tensor]) -> Iterator[str]:
        """The caller gets tensors with no history, which is right only if it could not have used one."""
        if any(map(self._can_be_differentiated, results)):
            yield f"it returns or keeps a tensor that could still be differentiated. {_USE_A_MODULE}"
        if any(map(self._can_be_differentiated, self.grads.left())):
            yield "it leaves a .grad that could still be differentiated. Clear it before the function ends"

    def _can_be_differentiated(self, tensor: Tensor) -> bool:
        history = ancestors(tensor.grad_fn) if tensor.grad_fn else ()
        return tensor.requires_grad and not any(x in self._used_up or is_freed(x) for x in history)

    # A step function's own calls. They have the parameters of torch's.

    def _retain_grad(self, function: Any, tensor: Tensor) -> None:
        if not tensor.requires_grad:
            function(tensor)  # which raises
        if not (tensor.is_leaf or any(tensor is x for x in self._retaining)):
            self._retaining.append(tensor)

    def _backward_of_one(
        self,
        tensor: Tensor,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        self._backward([tensor], [gradient], retain_graph, create_graph, inputs=inputs)

    def _backward(
        self,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        trace, roots = self._trace, trees.flatten(tensors)[0]
        given = [None] * len(roots) if grad_tensors is None else trees.flatten(grad_tensors)[0]
        trace.require_exact((roots, given), "backward() starts from it")
        seeds = [_seed(root, seed) for root, seed in zip(roots, given, strict=True)]
        with trace.recording():
            if trace.gradients.backward_of:
                raise UnsupportedError("a custom backward calls backward()")
            outputs = list(map(trace.edges.read_differentiable, roots))
            receivers, nodes = self._receivers(roots, inputs)
        with torch.set_grad_enabled(create_graph):
            reached = []
            for receiver, gradient in self._gradients(roots, outputs, seeds, receivers, nodes):
                self._accumulate(receiver, gradient)
                reached.append(receiver)
        self.wrappers.after_backward(reached)
        if not (create_graph if retain_graph is None else retain_graph):
            self._used_up.update(x for x in nodes if not isinstance(x, AccumulateGrad))

    def _gradients(
        self,
        roots: Sequence[Tensor],
        outputs: Sequence[Value],
        seeds: Sequence[Tensor],
        receivers: list[Tensor],
        nodes: Sequence[GradFn],
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each receiver that gets a gradient, with what the hooks make of that. Grad mode creates a graph."""
        with self._trace.recording():
            cause = self._cause_for_engine(receivers, nodes)
            is_hooked = any(map(gradient_hooks.has_hooks, receivers))
        if cause:
            found = self._by_engine(roots, seeds, receivers, cause)
            yield from ((x, g) for x, g in zip(receivers, found) if g is not None)
            return
        with torch.enable_grad():
            found = self._by_node(roots, outputs, seeds, receivers)
        order = gradient_hooks.in_engine_order(roots, seeds, receivers) if is_hooked else range(len(found))
        for leaf, gradient in ((receivers[i], found[i]) for i in order):
            if gradient is not None and gradient_hooks.has_hooks(leaf):
                with self.function_mode:
                    gradient = gradient_hooks.after_hooks(leaf, gradient)
                gradient = torch.empty_like(leaf).copy_(gradient)  # since a hook may have kept it
            if gradient is not None:
                yield leaf, gradient

    def _cause_for_engine(self, receivers: list[Tensor], nodes: Sequence[GradFn]) -> str | None:
        """Why a `Gradient` node will not do for this pass."""
        if torch.is_grad_enabled():
            return "backward() has create_graph=True"
        if not all(x.is_leaf for x in receivers):
            return "backward() gives a gradient to a tensor that is no leaf"
        hook = next(self._autograd.hooks.inside(nodes), None)
        return hook and f"{hook}, for which torch's own backward pass is traced"

    def _accumulate(self, receiver: Tensor, gradient: Tensor) -> None:
        self.grads.accumulate(receiver, gradient)
        if has_hooks_after_accumulating(receiver):
            with self.function_mode:
                gradient_hooks.run_hooks_after_accumulating(receiver)

    def _receivers(self, roots: Sequence[Tensor], inputs: Any) -> tuple[list[Tensor], list[GradFn]]:
        """The tensors whose `.grad` the pass may add to, and the nodes of autograd's graph that it runs."""
        nodes = list(ancestors(*(x.grad_fn for x in roots if x.grad_fn is not None)))
        if inputs is None:
            leaves = [*(x.variable for x in nodes if isinstance(x, AccumulateGrad)), *roots]
            receivers = [x for x in leaves if x.is_leaf and x.requires_grad]
        else:
            receivers = list(inputs.values()) if isinstance(inputs, Mapping) else trees.flatten(inputs)[0]
            if not (receivers and all(isinstance(x, Tensor) and x.requires_grad for x in receivers)):
                raise RuntimeError("the inputs of backward() must be tensors that require grad")
            nodes = _leading_to(receivers, nodes)
        if not self._trace.edges.outside.isdisjoint(nodes):
            raise UnsupportedError(
                "backward() reaches a history from outside the function. Detach the tensor"
            )
        if any(is_freed(x) or (x in self._used_up and _saves_tensors(x)) for x in nodes):
            raise RuntimeError("backward() goes through the graph a second time, without retain_graph")
        if any(x.is_leaf and x.grad_dtype != x.dtype for x in receivers):
            raise UnsupportedError("backward() reaches a leaf with a grad_dtype of its own")
        receivers += [x for x in self._retaining if x.grad_fn in nodes]
        return list({id(x): x for x in receivers}.values()), nodes

    def _by_node(
        self, roots: Sequence[Tensor], outputs: Sequence[Value], seeds: Sequence[Tensor], leaves: list[Tensor]
    ) -> list[Tensor | None]:
        trace = self._trace
        with self.function_mode:
            self.follow(roots, outputs)
        with trace.recording():
            reached, sparse = reached_from(outputs), sparse_receivers(outputs)
            handles = {id(x): h for x in leaves if (h := trace.edges.handle_of(x)) and h in reached}
            if not sparse.isdisjoint(handles.values()):
                raise UnsupportedError("backward() gives a sparse gradient, which only a Trainer compiles")
            cotangents = [values.stopped(trace.value_of(x)) for x in seeds]
            checkpoints = [side for crossing in self.crossings(outputs) for side in crossing]
            sections = [list(handles.values()), outputs, cotangents, *checkpoints]
            operands, types = [x for part in sections for x in part], [x.type for x in handles.values()]
            found = OnnxNode("Gradient", operands, types, sections=list(map(len, sections))).outputs
            by_leaf = dict(zip(handles, found))
            return [self._held_for(x, by_leaf[id(x)]) if id(x) in by_leaf else None for x in leaves]

    def _held_for(self, leaf: Tensor, gradient: Value) -> Tensor:
        """A fake with the leaf's layout. An input's gradient comes with its axes in memory order."""
        trace = self._trace
        if (capture := trace.captures.inputs.get(id(leaf))) and capture.input.live:
            gradient = values.permute(gradient, inverse(capture.order))
        fake = trace.memory.new(gradient, leaf.device, _dense_strides(leaf))
        trace.note_alias(fake, leaf)  # so that it has any padding of the leaf's
        return fake

    def _by_engine(
        self, roots: Sequence[Tensor], seeds: Sequence[Tensor], receivers: list[Tensor], cause: str
    ) -> list[Tensor | None]:
        """Traces torch's own engine, whose results have a history and may be of any tensor."""
        with self._trace.recording():
            self._trace.causes += [x for root in roots for x in self._autograd.backward_causes(root)]
        delivered: set[int] = set()
        create_graph = torch.is_grad_enabled()

        def deliver(leaf: Tensor, gradient: Tensor) -> None:
            delivered.add(id(leaf))
            self.grads.accumulate(leaf, torch.empty_like(leaf).copy_(gradient))
            gradient_hooks.run_hooks_after_accumulating(leaf)

        with ExitStack() as stack:
            for leaf in filter(has_hooks_after_accumulating, receivers):  # those run in the midst of the pass
                stack.enter_context(leaf.register_hook(functools.partial(deliver, leaf)))
            self._trace.require_exact((roots, receivers), cause)
            outputs, inputs = gradient_hooks.edges_of(roots), gradient_hooks.edges_of(receivers)
            with self.function_mode, self._trace.tracing_engine(cause):
                found = torch.autograd.grad(outputs, inputs, seeds, True, create_graph, allow_unused=True)
        return [
            None if g is None or id(x) in delivered else torch.empty_like(x).copy_(g)
            for x, g in zip(receivers, found)
        ]

    # The one pass of an objective that returns a loss

    def run_hooks(self, function: Any, loss: Tensor) -> None:
        """If the loss's backward pass has hooks, traces it now, and makes its results the loss's gradient."""
        trace = self._trace
        with trace.recording():
            nodes = list(ancestors(loss.grad_fn)) if loss.grad_fn else []
            inputs = [(x.real, x.input, x.order) for x in trace.captures.inputs.values() if x.input.live]
            inputs += [
                (x.fake, x.input, [*range(x.fake.dim())]) for x in trace.fed.inputs.values() if x.input.live
            ]
            receivers = [tensor for tensor, _, _ in inputs]
            is_hooked = any(self._autograd.hooks.inside(nodes)) or any(
                map(gradient_hooks.has_hooks, receivers)
            )
            if not (nodes and is_hooked) or any(map(has_hooks_after_accumulating, receivers)):
                return
            self._autograd.traces_hooks = self.hooks_assume_a_seed_of_one = True
            output = trace.edges.read_differentiable(loss)
        with torch.no_grad(), torch.autocast(trace.device.type, enabled=False):
            passed = self._gradients([loss], [output], [torch.ones_like(loss)], receivers, nodes)
            found = {id(receiver): gradient for receiver, gradient in passed}
        with trace.recording():
            known = {
                given: values.permute(values.stopped(trace.value_of(found[id(tensor)])), order)
                for tensor, given, order in inputs
                if id(tensor) in found
            }

            def backward(cotangents: Sequence[Any]) -> list[Value]:
                factor = values.reshape(cotangents[0], ())
                return [values.apply("Mul", g, values.cast(factor, g.dtype)) for g in known.values()]

            trace.edges.redirect(
                loss, trace.gradients.attach([values.stopped(output)], [*known], backward)[0]
            )


def _seed(root: Any, given: Tensor | None) -> Tensor:
    """The cotangent of a root. An error here has eager PyTorch run the call, and raise its own."""
    if not (isinstance(root, Tensor) and root.requires_grad and root.is_floating_point()):
        raise RuntimeError("backward() takes real tensors that require grad")
    if root.numel() != 1 if given is None else given.shape != root.shape:
        raise RuntimeError("backward() takes a scalar, or a gradient of the tensor's shape")
    return torch.ones_like(root) if given is None else given.to(root.dtype)


def _leading_to(tensors: Sequence[Tensor], nodes: Sequence[GradFn]) -> list[GradFn]:
    """Those of `nodes` from which a gradient reaches one of the tensors."""
    wanted, makers = set(map(id, tensors)), {x.grad_fn for x in tensors}
    leading: dict[GradFn, None] = {}
    for node in postorder(nodes, lambda x: [parent for parent, _ in x.next_functions if parent]):
        is_wanted = id(node.variable) in wanted if isinstance(node, AccumulateGrad) else node in makers
        if is_wanted or any(parent in leading for parent, _ in node.next_functions):
            leading[node] = None
    return list(leading)


def _saves_tensors(node: GradFn) -> bool:
    return any(slot.data is not None for slot in slots_of(node))


def _dense_strides(leaf: Tensor) -> tuple[int, ...] | None:
    return leaf.stride() if Layout.of(leaf).is_dense else None
