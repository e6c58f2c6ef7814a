"""Does an op for every step of a loop at once, along a new first axis."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

from . import convolution, ops
from .ir import MAPS, REDUCTIONS, VIEWS, Node, apply, make, originating, toposort

_ROWWISE = {"relu", "gelu", "softmax", "log_softmax", "normalize", "first_max", "stop_gradient"}
_BY_ATTRIBUTES = _ROWWISE | REDUCTIONS | {"slice", "window", "concat", "gather"}
_MOST_SUMMANDS = 64  # sums can share terms, so there may be exponentially many
CONTRACTIONS = {"matmul", "conv_weight_grad"}
BATCHABLE = MAPS | VIEWS | _BY_ATTRIBUTES | {"matmul"}


def batched(node: Node, inputs: Sequence[Node]) -> Node:
    """`node`'s op on `inputs`, each with a new first axis, of size one where all steps share a value."""
    steps = max(x.shape[0] for x in inputs)
    shape = (steps, *node.shape)
    match node.op:
        case "cast":
            return ops.cast(inputs[0], node.dtype)
        case op if op in MAPS:
            return apply(op, *inputs)
        case "reshape":
            return ops.reshape(inputs[0], shape)
        case "broadcast":
            return ops.broadcast(inputs[0], shape)
        case "permute":
            return ops.permute(inputs[0], [0, *(axis + 1 for axis in node.attrs["order"])])
        case "matmul":
            return ops.matmul(*inputs)
    attrs = dict(node.attrs)
    if "axis" in attrs:
        attrs["axis"] += 1
    if "axes" in attrs:
        attrs["axes"] = tuple(axis + 1 for axis in attrs["axes"])
    return make(node.op, [every_step(x, steps) for x in inputs], shape, node.dtype, **attrs)


def every_step(x: Node, steps: int) -> Node:
    return ops.broadcast(x, (steps, *x.shape[1:]))


def _merged(x: Node, axis: int) -> Node:
    """The steps, laid end to end along `axis` of one step's value."""
    x = ops.move_axis(x, 0, axis)
    return ops.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def stacked(root: Node, stacks: dict[Node, Node]) -> Node:
    """A value of a loop's body for all steps, given those in `stacks`, to which it is added."""
    for node in toposort([root], stop=stacks):
        with originating(node.origin):
            stacks[node] = (
                batched(node, [stacks[x] for x in node.inputs]) if node.inputs else ops.unsqueeze(node, 0)
            )
    return stacks[root]


def summands(x: Node) -> list[Node]:
    terms: list[Node] = []
    stack = [x]
    while stack:
        x = stack.pop()
        if x.op == "add" and len(terms) + len(stack) < _MOST_SUMMANDS:
            stack.extend(reversed(x.inputs))
        else:
            terms.append(x)
    return terms


def summed(root: Node, stacks: dict[Node, Node], steps: int) -> Node:
    """The sum over all steps of a value of a loop's body. That of a contraction is a longer contraction."""

    def total(node: Node) -> Node:
        if node in stacks or node.op not in CONTRACTIONS:
            return ops.reduce("sum", every_step(stacked(node, stacks), steps), [0], keepdims=False)
        a, b = (every_step(stacked(x, stacks), steps) for x in node.inputs)
        if node.op == "matmul":
            return ops.matmul(_merged(a, node.rank - 1), _merged(b, node.rank - 2))
        g, x = _merged(a, 0), _merged(b, 0)
        return convolution.weight_gradient(g, x, dataclasses.replace(node.attrs["geometry"], source=x.shape))

    return functools.reduce(operator.add, map(total, [root] if root in stacks else summands(root)))
