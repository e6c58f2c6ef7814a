"""The ops for a backward pass and for an optimizer's update, and their expansion into ordinary ops.

They stay whole while the forward passes are streamlined, so that a gradient is taken of rolled loops, and an
update sees the form of its gradient.
"""

import itertools
from collections.abc import Mapping, Sequence

import torch

from . import autodiff, ops, optimizers
from .checkpoints import Checkpoint
from .ir import Graph, Node, make, substitute, toposort
from .op_table import PROVISIONAL
from .optimizers import UpdatePlan, WeightGroup, scalar_name, state_name


def leaf(number: int, shape: Sequence[int], dtype: torch.dtype) -> Node:
    """Something to differentiate by that is no input. A custom gradient leads to it, and it has no value.

    The value itself would not do, since an equal one that is no leaf would be the same node.
    """
    return make("leaf", (), shape, dtype, position=number)


def gradient(operands: Sequence[Node], sections: tuple[int, ...]) -> list[Node]:
    """The gradient of sum(output * cotangent) by each leaf.

    `sections` cuts the operands into the leaves, the outputs, their cotangents, and then the inputs and the
    outputs of each checkpoint.
    """
    types = [(x.shape, x.dtype) for x in operands[: sections[0]]]
    return ops.several("gradient", operands, types, sections=sections)


def losses(roots: Sequence[Node]) -> list[Node]:
    """All that the backward passes begin with."""
    passes = (x for x in toposort(roots) if x.op == "gradient")
    return [loss for x in passes for loss in _cut(x.inputs, x.attrs["sections"])[1]]


def first_edge(gradient: Node) -> int:
    """Where the inputs and outputs of checkpoints begin among its operands."""
    return sum(gradient.attrs["sections"][:3])


def update(
    operands: Sequence[Node], optimizer: str, options: tuple[str, ...], state: tuple[str, ...], on_cpu: bool
) -> list[Node]:
    """The next values of some weights, and then of each entry of their `state`.

    The operands are the optimizer's scalars, and then one for each weight: its gradient, itself, and likewise
    each entry.
    """
    of_weights = operands[len(optimizers.BY_NAME[optimizer].scalars) :]
    types = [(x.shape, x.dtype) for x in of_weights[len(of_weights) // (2 + len(state)) :]]
    attrs = {"optimizer": optimizer, "options": options, "state": state, "on_cpu": on_cpu}
    return ops.several("update", operands, types, **attrs)


def expand(graph: Graph) -> Graph:
    """The same function, with none of these ops."""
    results: dict[Node, list[Node]] = {}

    def build(node: Node, new: Mapping[Node, Node]) -> Node:
        if node.op == "leaf":
            return ops.zeros_like(node)
        if node.op == "get" and node.inputs[0] in results:
            return results[node.inputs[0]][node.attrs["position"]]
        if node.op == "gradient":  # of the old graph, in which earlier passes and updates still stop it
            results[node] = substitute(_gradients(node), new)
        elif node.op == "update":
            results[node] = _updated([new[x] for x in node.inputs], **node.attrs)
        return node if node in results else node.over(new)

    return graph.rebuilt(build) if any(x.op in PROVISIONAL for x in toposort(graph.roots)) else graph


def _cut(nodes: Sequence[Node], sections: Sequence[int]) -> list[tuple[Node, ...]]:
    rest = iter(nodes)
    return [tuple(itertools.islice(rest, count)) for count in sections]


def _gradients(node: Node) -> list[Node]:
    leaves, outputs, cotangents, *edges = _cut(node.inputs, node.attrs["sections"])
    checkpoints = list(map(Checkpoint, edges[::2], edges[1::2]))
    found = autodiff.gradients(outputs, cotangents, leaves, checkpoints)
    return [g or ops.zeros_like(x) for x, g in zip(leaves, found)]


def _updated(
    operands: Sequence[Node],
    types: Sequence[ops.Type],
    optimizer: str,
    options: Sequence[str],
    state: Sequence[str],
    on_cpu: bool,
) -> list[Node]:
    """Builds the update on the inputs that it would have by itself, and puts the operands in their place."""
    rule, count = optimizers.BY_NAME[optimizer], len(types) // (1 + len(state))
    scalars, gradients, weights, *entries = _cut(operands, [len(rule.scalars), *[count] * (2 + len(state))])
    names = tuple(map(str, range(count)))
    counter = entries[state.index(optimizers.COUNTER)][0].dtype if optimizers.COUNTER in state else None
    group = WeightGroup(rule, names, frozenset(options), counter or torch.float32, on_cpu)
    inputs, updates = optimizers.optimize(
        UpdatePlan((group,), clips=False), dict(zip(names, weights)), dict(zip(names, gradients))
    )
    held = {state_name(name, key): x for key, column in zip(state, entries) for name, x in zip(names, column)}
    given = held | {scalar_name(0, key): x for key, x in zip(rule.scalars, scalars)}
    given |= {state_name(name, optimizers.STARTED): ops.full((), 1, torch.float32) for name in names}
    replacements = {x: x for x in operands} | {x: given[name] for name, x in inputs.items()}
    return substitute([updates[name] for name in (*names, *held)], replacements)
