"""Follows autograd's own graph, to give each operand of an operator the gradient that it has in PyTorch.

A tensor's value comes from its memory, but where its gradient goes depends only on its `grad_fn`. The two
part ways at `detach`, under `no_grad`, after a write through `.data`, and in a custom `autograd.Function`.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from ...errors import UnsupportedError
from ...onnx_io import values
from ...onnx_io.values import Value, stopped
from ...support.private.autograd import (
    AccumulateGrad,
    base_of,
    gradient_hooks,
    result_types,
    root_of,
    version_of,
)
from ...support.private.dispatch import without_function_modes
from ..tracing.aliasing import Memory, Storage
from ..tracing.captures import Captures
from ..tracing.fakes import Layout
from .custom_gradients import CustomGradients
from .saved_tensors import GradFn, HiddenWrites, ancestors

Snapshot = tuple[Storage, int, Layout]  # what a tensor held after that many writes to its storage
Edge = tuple[GradFn, int]  # a node of autograd's graph, and the position of one of its results


@dataclass
class _Source:
    """Where a tensor's gradient goes."""

    value: Value
    state: Snapshot | None  # while the tensor is in this state, `value` also has its numbers


class Edges:
    def __init__(
        self, memory: Memory, captures: Captures, gradients: CustomGradients, hidden_writes: HiddenWrites
    ) -> None:
        self.given_history: list[Tensor] = []  # real tensors on which a write has left a fake history
        # Is given the node of each custom Function, and by position the inputs that it sends gradients to.
        self.on_function: Callable[[GradFn, Mapping[int, Value]], None] = lambda ctx, sources: None
        self._memory, self._captures, self._gradients = memory, captures, gradients
        self._hidden_writes = hidden_writes
        self._sources: dict[Edge, _Source] = {}
        self._leaves: dict[int, _Source] = {}  # by the `id` of a trained tensor
        # By `id`: each leaf that has been read, and the value by which a backward pass differentiates for it.
        self._handles: dict[int, tuple[Tensor, Value]] = {}
        self.outside: set[GradFn] = set()  # the nodes from before the step, at which gradients stop
        self._pending: list[tuple[Tensor, _Source]] = []  # results that wait for their `grad_fn`
        self._view_versions: dict[int, tuple[Tensor, int]] = {}  # by `id`: a view, and its version when made
        self._unread: dict[Edge, Value] = {}  # results of custom Functions that have no numbers yet

    def read(self, tensor: Tensor) -> Value:
        """The tensor as an operand, now."""
        fake = self._captures.fake(tensor)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return stopped(self._memory.read(fake))
        if self._is_stale(tensor):
            return self._memory.derived(fake, Layout.of(self._root_fake(tensor)), self.read(root_of(tensor)))
        edge = (tensor.grad_fn, tensor.output_nr)
        source = self._source(*edge) if tensor.grad_fn else self._leaf(tensor)
        if source is None:
            return stopped(self._memory.read(fake))
        state = self._state(fake)
        if edge in self._unread:
            self._gradients.fill(self._unread.pop(edge), self._memory.read(fake))
        elif source.state != state:  # its numbers changed, but its history did not
            source.value = self._gradients.passing(self._memory.read(fake), source.value)
        source.state = state
        return source.value

    def read_differentiable(self, tensor: Tensor) -> Value:
        """The tensor as the root of a backward pass, which may start under `no_grad`."""
        with torch.enable_grad():
            return self.read(tensor)

    def differentiate_by(self, fake: Tensor, given: Value) -> None:
        """Sends the gradient of a tensor of the batch to its input."""
        given.live = True
        source = _Source(given, self._state(fake))
        if fake.grad_fn is None:
            self._leaves[id(fake)] = source
        else:
            self._sources[fake.grad_fn, fake.output_nr] = source

    def redirect(self, tensor: Tensor, value: Value) -> None:
        """From now on the tensor, which is no leaf, is read as `value`, and so has that one's gradient."""
        self._sources[tensor.grad_fn, tensor.output_nr] = _Source(value, self._state(tensor))

    def read_gradients(self, tensors: Sequence[Tensor | None]) -> list[Value | None]:
        """The values of what a backward function returned."""
        with torch.no_grad(), without_function_modes():
            return [None if x is None else self.read(x) for x in tensors]

    def write(self, target: Tensor, value: Value, tracked: bool, has_node: bool = False) -> None:
        """If autograd tracks the write, it becomes the history of the target's base.

        `has_node` says that it records the operator but not this write, as for batch norm's statistics.
        """
        fake = self._captures.fake(target)
        if not tracked:
            self._memory.write(fake, value)
            self._hidden_writes.note(fake, has_node)
            return
        root, root_fake = root_of(target), self._root_fake(target)
        if root is not root_fake and root.grad_fn and not any(root is x for x in self.given_history):
            raise UnsupportedError("it writes to a tensor that has a history from outside the step")
        if root is not target:
            self._memory.write(root_fake, self.read(root))  # the same numbers, with their gradient
        self._memory.write(fake, value)
        self.expect(root, self._memory.read(root_fake))
        is_real = root is not root_fake
        if is_real and not root.requires_grad:
            self.given_history.append(root)

    def _root_fake(self, tensor: Tensor) -> Tensor:
        root_fake = self._captures.fake(root_of(tensor))
        if self._memory.storage(root_fake) is not self._memory.storage(self._captures.fake(tensor)):
            raise UnsupportedError("a view takes its history from a base whose memory it does not share")
        return root_fake

    def expect(self, tensor: Tensor, value: Value) -> None:
        """Notes a result, which gets its `grad_fn` only after the operator has returned."""
        self._pending.append((tensor, _Source(value, self._state(self._captures.fake(tensor)))))

    def settle(self, custom: bool = False) -> None:
        """Files each expected result under the `grad_fn` that it has by now.

        A custom Function's node sends gradients through its own backward, so it is left out unless `custom`.
        """
        pending, self._pending = self._pending, []
        for tensor, source in pending:
            node = tensor.grad_fn
            if node is not None and (custom or not isinstance(node, BackwardCFunction)):
                self._sources.setdefault((node, tensor.output_nr), source)

    def note_view(self, view: Tensor, parent: Tensor) -> None:
        if not parent.is_inference():
            self._view_versions[id(view)] = (view, version_of(parent))

    def edge_of(self, tensor: Tensor) -> Edge | None:
        """Where the gradient of a tensor that is no leaf goes, unless autograd has yet to work that out."""
        if not tensor.requires_grad or self._is_stale(tensor) or tensor.grad_fn is None:
            return None
        return tensor.grad_fn, tensor.output_nr

    def _is_stale(self, tensor: Tensor) -> bool:
        """Whether this is a view whose memory has been written since it was made.

        Autograd then rebuilds its history from the base's, so even asking for its `grad_fn` runs operators.
        """
        noted = self._view_versions.get(id(tensor))
        return noted is not None and base_of(tensor) is not None and version_of(tensor) != noted[1]

    def _state(self, fake: Tensor) -> Snapshot:
        storage = self._memory.storage(fake)
        return storage, storage.writes, Layout.of(fake)

    def _leaf(self, tensor: Tensor) -> _Source | None:
        """The gradient of a leaf that is differentiated by goes to its input, and any other's nowhere.

        In a step function every leaf is, and one that has no input of its own gets a stand-in.
        """
        key, captures = id(tensor), self._captures
        if key in self._leaves or not (key in captures.trained or captures.trains_all):
            return self._leaves.get(key)
        capture = captures.inputs.get(key)
        if captures.trains_all and not (capture and capture.input.live):
            handle = values.leaf(len(self._handles), tensor.shape, tensor.dtype)
            self._leaves[key] = _Source(handle, None)
        else:
            self._leaves[key] = self._trained_input(tensor)
            handle = captures.inputs[key].input
        self._handles[key] = tensor, handle
        return self._leaves[key]

    def handle_of(self, leaf: Tensor) -> Value | None:
        """What to differentiate by for this leaf, if the step has read it."""
        return self._handles[id(leaf)][1] if id(leaf) in self._handles else None

    def _trained_input(self, tensor: Tensor) -> _Source:
        if any(gradient_hooks(tensor)) and not tensor.is_leaf:
            raise UnsupportedError("a tensor has a gradient hook")
        self._captures.fake(tensor)
        capture = self._captures.inputs[id(tensor)]
        if not capture.initial.live:
            raise UnsupportedError("a frozen parameter is unfrozen inside the objective")
        unwritten = (self._memory.storage(capture.fake), 0, Layout.of(capture.fake))
        return _Source(capture.initial, unwritten)

    def _source(self, grad_fn: GradFn, position: int) -> _Source | None:
        if (grad_fn, position) in self._sources:
            return self._sources[grad_fn, position]
        if isinstance(grad_fn, AccumulateGrad):
            return self._leaf(grad_fn.variable)
        if (older := self._older_tensor(grad_fn, position)) is not None:
            return self._sources.setdefault((grad_fn, position), self._trained_input(older))
        if isinstance(grad_fn, BackwardCFunction):
            self._add_function(grad_fn)
            return self._sources.get((grad_fn, position))
        # No traced operator made this node, so it is older than the step.
        if self._captures.trains_all:
            self.outside.add(grad_fn)
            return None
        leaves = (node.variable for node in ancestors(grad_fn) if isinstance(node, AccumulateGrad))
        if any(id(leaf) in self._captures.trained for leaf in leaves):
            raise UnsupportedError(
                "a tensor has a history from outside the step that reaches a trained parameter"
            )
        if self._captures.differentiates_inputs:
            raise UnsupportedError(
                "a tensor has a history from outside the step, and shares another's memory"
            )
        return None

    def _older_tensor(self, grad_fn: GradFn, position: int) -> Tensor | None:
        """The captured tensor that a node from before the step made, if the program differentiates by it."""
        reals = (capture.real for capture in self._captures.inputs.values() if capture.input.live)
        return next((x for x in reals if x.grad_fn is grad_fn and x.output_nr == position), None)

    def _add_function(self, ctx: GradFn) -> None:
        """Each result of a custom Function gets its value when it is first read."""
        if type(ctx).__name__ == "CheckpointFunctionBackward":
            raise UnsupportedError("reentrant checkpointing is used: pass use_reentrant=False")
        found = {i: self._source(*edge) for i, edge in enumerate(ctx.next_functions) if edge[0] is not None}
        sources = {i: x.value for i, x in found.items() if x is not None and x.value.live}
        types = {i: meta for i, meta in enumerate(result_types(ctx)) if values.is_inexact(meta.dtype)}

        self.on_function(ctx, {i: x.value for i, x in found.items() if x is not None})

        def backward(cotangents: Sequence[Value | None]) -> list[Value | None]:
            used = {i: g for i, g in zip(types, cotangents) if g is not None}
            fakes = {i: self._memory.new(g, types[i].device) for i, g in used.items()}
            gradients = self.read_gradients(run_backward(ctx, fakes))
            return [gradients[i] for i in sources]

        blanks = [values.full(tuple(meta.shape), 0, meta.dtype) for meta in types.values()]
        outputs = self._gradients.attach(blanks, list(sources.values()), backward)
        for position, output in zip(types, outputs):
            self._sources[ctx, position] = _Source(output, None)
            self._unread[ctx, position] = output


class _NodeDone(Exception):
    """Stops autograd's engine."""


def run_backward(node: GradFn, cotangents: Mapping[int, Tensor]) -> Sequence[Tensor | None]:
    """The gradient along each edge from a node, given the cotangents of the results at those positions.

    Autograd's own engine runs the node. It alone knows whether an unused result's cotangent is zeros or None,
    and it sums each gradient back over broadcast axes and casts it.
    """

    gradients: list[Tensor | None] = []

    def keep_and_stop(given: Sequence[Tensor | None], received: object) -> None:
        gradients.extend(given)
        raise _NodeDone

    results = [GradientEdge(node, position) for position in cotangents]
    operands = [GradientEdge(*edge) for edge in node.next_functions if edge[0] is not None]
    with contextlib.suppress(_NodeDone), node.register_hook(keep_and_stop):
        torch.autograd.grad(results, operands, list(cotangents.values()), retain_graph=True)
    return gradients
