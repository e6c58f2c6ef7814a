"""Gradient hooks on tensors, modules and autograd nodes. They are traced like any other Python.

Where a hook is inside the graph, torch's own engine is traced, and calls it. Hooks on leaves alone need only
the engine's order, so their pass keeps its rolled loops and its ranges.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ...support.private.autograd import AccumulateGrad, execution_order, gradient_hooks
from ...support.private.dispatch import FakeTensor, without_dispatch_modes, without_function_modes
from ..tracing import frames
from ..tracing.trace import Handlers, Trace
from .saved_tensors import GradFn, ancestors


class _Registration(NamedTuple):
    handle: RemovableHandle
    node: GradFn | None  # of a tensor that is no leaf
    outlives_call: bool  # whether the tensor does
    line: str

    def is_active(self) -> bool:
        return self.handle.id in (self.handle.hooks_dict_ref() or ())


class _OrderKnown(Exception):
    """Stops autograd's engine."""


class GradientHooks:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._registrations: list[_Registration] = []
        self._exposed: dict[GradFn, str] = {}  # the nodes that the objective has held, and where

    def handlers(self) -> Handlers:
        grad_fn: Any = Tensor.grad_fn
        return {
            Tensor.register_hook: self._register,
            Tensor.register_post_accumulate_grad_hook: self._register,
            grad_fn.__get__: self._get_grad_fn,
        }

    def _register(self, function: Any, tensor: Tensor, hook: Any) -> RemovableHandle:
        handle, is_real = function(tensor, hook), not isinstance(tensor, FakeTensor)
        if is_real:
            self._trace.exits.callback(handle.remove)
        is_fed = any(tensor is fed.fake for fed in self._trace.fed.inputs.values())
        self._registrations.append(
            _Registration(handle, tensor.grad_fn, is_real or is_fed, frames.user_line())
        )
        return handle

    def _get_grad_fn(self, function: Any, tensor: Tensor) -> GradFn:
        node = function(tensor)
        if node is not None:
            self._exposed.setdefault(node, frames.user_line())
        return node

    def conflicts(self) -> Iterator[str]:
        """Asked when the call has ended."""
        for x in self._registrations:
            if x.outlives_call and x.is_active():
                yield f"it leaves a new hook on a weight or an argument ({x.line})"

    def inside(self, nodes: Sequence[GradFn]) -> Iterator[str]:
        """Describes each hook that a pass through these nodes would run, but for those of leaves."""
        passed = set(nodes)
        for x in self._registrations:
            if x.node in passed and x.is_active():
                yield f"a tensor has a gradient hook ({x.line})"
        # From a node that it holds, the objective can reach all older ones.
        for node in passed.intersection(ancestors(*self._exposed)):
            if not isinstance(node, AccumulateGrad) and any(hook_tables(node)):
                place = self._exposed.get(node, node.name())
                yield f"a module or autograd node has a backward hook ({place})"

    def causes(self, nodes: Sequence[GradFn], are_traced: bool) -> Iterator[str]:
        """Why a pass through these nodes cannot be compiled. Unless hooks `are_traced`, any is a cause."""
        for node in nodes:
            if isinstance(node, AccumulateGrad) and any(hook_tables(node)):
                yield f"the autograd node {node.name()} has a backward hook"
        if not are_traced:
            yield from self.inside(nodes)
            if any(map(has_hooks, leaves_of(nodes))):
                yield "a trained parameter has a gradient hook"


def run_hooks(loss: Tensor) -> None:
    """Has the tracer run the hooks of the loss's backward pass now, while guards can still watch them."""
    torch.overrides.handle_torch_function(run_hooks, (loss,), loss)


def leaves_of(nodes: Sequence[GradFn]) -> list[Tensor]:
    return [node.variable for node in nodes if isinstance(node, AccumulateGrad)]


def has_hooks(tensor: Tensor) -> bool:
    return any(gradient_hooks(tensor))


def hook_tables(node: GradFn) -> Iterator[dict[int, Any]]:
    """The dicts that hold a node's hooks. They are reached through the handle of a new hook."""
    for register in (node.register_hook, node.register_prehook):
        with register(lambda *gradients: None) as handle:
            table = handle.hooks_dict_ref()
        yield table


def edges_of(tensors: Sequence[Tensor]) -> list[GradientEdge]:
    """Given these in place of tensors, the engine leaves function modes on for the hooks that it calls."""
    with without_function_modes(), torch.enable_grad():
        return [get_gradient_edge(tensor) for tensor in tensors]


def in_engine_order(roots: Sequence[Tensor], seeds: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[int]:
    """The positions of the leaves, in the order in which a backward pass would deliver their gradients."""
    order: list[GradFn] = []

    def note_and_stop(gradients: object) -> None:
        order.extend(execution_order())
        raise _OrderKnown

    with without_function_modes(), contextlib.ExitStack() as stack:
        inner = [(root, seed) for root, seed in zip(roots, seeds) if root.grad_fn is not None]
        for root, _ in inner:
            stack.enter_context(root.grad_fn.register_prehook(note_and_stop))  # type: ignore[union-attr]
        with contextlib.suppress(_OrderKnown), without_dispatch_modes():
            torch.autograd.backward([x for x, _ in inner], [x for _, x in inner], retain_graph=True)
    ranks = {id(leaf): rank for rank, leaf in enumerate(leaves_of(order))}
    return sorted(range(len(leaves)), key=lambda position: ranks.get(id(leaves[position]), -1))


def after_hooks(leaf: Tensor, gradient: Tensor) -> Tensor:
    """What the leaf's hooks make of its gradient."""
    for hook in _listed(gradient_hooks(leaf)[0]):
        if (changed := hook(gradient)) is not None:
            if (changed.shape, changed.dtype, changed.device) != (leaf.shape, leaf.dtype, leaf.device):
                raise RuntimeError("a hook has changed the type of a gradient")
            gradient = changed
    return gradient


def run_hooks_after_accumulating(leaf: Tensor) -> None:
    for hook in _listed(gradient_hooks(leaf)[1]):
        if hook(leaf) is not None:
            raise RuntimeError("a hook that runs after a gradient is accumulated must return None")


def _listed(table: dict[int, Callable[[Tensor], Any]] | None) -> list[Callable[[Tensor], Any]]:
    return list(table.values()) if table else []
