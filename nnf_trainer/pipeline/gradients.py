"""Adds the loss's gradients to a graph, and then the update or the accumulation that takes them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from ..errors import UnsupportedError
from ..frontend.autograd.grads import gradient_name
from ..frontend.exporter import Exported
from ..graph import autodiff, ops, optimizers
from ..graph.checkpoints import Checkpoint
from ..graph.ir import Graph, Node, full
from ..graph.optimizers import UpdatePlan
from ..graph.tables import AddedRows, sparse_parts
from .goal import LOSS_SCALE, Averager, differentiated


def positions_name(weight: str) -> str:
    """The output that says which rows the values of a sparse gradient belong to."""
    return f"{weight}.grad.positions"


def add_gradients(
    graph: Graph, exported: Exported, scaled: bool, checkpoints: Sequence[Checkpoint]
) -> tuple[Graph, dict[str, Node]]:
    assert exported.loss is not None
    loss = graph.outputs[exported.loss]
    cotangent = full(loss.shape, 1, loss.dtype)
    if scaled:
        scale = ops.placeholder(LOSS_SCALE, (), torch.float64)
        graph = replace(graph, inputs={**graph.inputs, LOSS_SCALE: scale})
        cotangent = ops.reshape(ops.cast(scale, loss.dtype), loss.shape)
    names = differentiated(exported)
    found = autodiff.gradients([loss], [cotangent], [graph.inputs[name] for name in names], checkpoints)
    return graph, {name: x for name, x in zip(names, found) if x is not None}


def with_gradients(graph: Graph, gradients: Mapping[str, Node], sparse: Collection[str]) -> Graph:
    return replace(graph, outputs={**graph.outputs, **gradient_outputs(gradients, sparse)})


def accumulating(graph: Graph, weights: Sequence[str]) -> Graph:
    """The gradients of these weights are added to their `.grad`, and are no longer outputs."""
    inputs, outputs, updates = dict(graph.inputs), dict(graph.outputs), dict(graph.updates)
    for name in filter(graph.outputs.__contains__, map(gradient_name, weights)):
        gradient = outputs.pop(name)
        inputs[name] = ops.placeholder(name, gradient.shape, gradient.dtype)
        updates[name] = inputs[name] + gradient
    return replace(graph, inputs=inputs, outputs=outputs, updates=updates)


def gradient_outputs(gradients: Mapping[str, Node], sparse: Collection[str]) -> dict[str, Node]:
    outputs = {}
    for name, gradient in gradients.items():
        if name not in sparse:
            outputs[gradient_name(name)] = gradient
        elif rows := AddedRows.of_gradient(gradient):
            outputs[positions_name(name)], outputs[gradient_name(name)] = sparse_parts(rows)
        else:
            raise UnsupportedError(f"{name} has sparse gradients that do not come from its lookups alone")
    return outputs


def add_update(
    graph: Graph,
    gradients: Mapping[str, Node],
    plan: UpdatePlan | None,
    averager: Averager | None,
    exported: Exported,
) -> tuple[Graph, UpdatePlan | None]:
    """The graph with the update, or else with the gradients as outputs, and the plan that it carries out."""
    averaged = averager(exported.captured, graph, gradients) if plan and averager else (graph, gradients)
    if plan is None or averaged is None:
        return with_gradients(graph, gradients, exported.sparse), None
    graph, gradients = averaged
    weights = {name: graph.updates.get(name, graph.inputs[name]) for name in gradients}
    inputs, updates = optimizers.optimize(plan, weights, gradients)
    return replace(graph, inputs={**graph.inputs, **inputs}, updates={**graph.updates, **updates}), plan
