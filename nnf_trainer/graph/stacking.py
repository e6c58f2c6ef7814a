"""Finds the same ops done to every step of an unrolled loop, and does them once, to all steps."""

import collections
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from . import batching, ops
from .ir import HALVES, Graph, Node, exact_key, originating, toposort, users_of

FEWEST_STEPS = 4


def alike(a: Node, b: Node) -> bool:
    same_type = (a.op, a.shape, a.dtype, len(a.inputs)) == (b.op, b.shape, b.dtype, len(b.inputs))
    return same_type and exact_key(tuple(a.attrs.items())) == exact_key(tuple(b.attrs.items()))


class Stacker:
    """Stacks one value of every step, by doing their common ops once on stacked inputs."""

    def __init__(self, replacements: dict[Node, Node]) -> None:
        self._replacements = replacements
        self._stacks: dict[tuple[Node, ...], Node] = {}

    def stack(self, nodes: Sequence[Node]) -> Node:
        pending = [tuple(nodes)]
        while pending:
            column = pending[-1]
            operands = list(zip(*(x.inputs for x in column))) if self._in_step(column) else []
            if missing := [operand for operand in operands if operand not in self._stacks]:
                pending.extend(missing)
                continue
            pending.pop()
            if not operands:
                self._stacks[column] = _stack_leaves(column)
                continue
            with originating(column[0].origin):
                whole = self._stacks[column] = batching.batched(
                    column[0], [self._stacks[x] for x in operands]
                )
            for t, x in enumerate(column):
                self._replacements.setdefault(x, ops.select(whole, 0, t))
        return self._stacks[tuple(nodes)]

    @staticmethod
    def _in_step(column: Sequence[Node]) -> bool:
        first = column[0]
        if first.op not in batching.BATCHABLE or len(set(column)) < len(column):
            return False
        if not all(alike(first, x) for x in column):
            return False
        operands = list(zip(*(x.inputs for x in column)))
        if any(len({(x.shape, x.dtype) for x in operand}) > 1 for operand in operands):
            return False
        # A value that feeds its own next step is a recurrence, which cannot be done at once.
        return first not in toposort([column[1]], stop=_Older(first))


@dataclass(frozen=True)
class _Older:
    """The nodes that were built before `node`, and so cannot depend on it."""

    node: Node

    def __contains__(self, other: object) -> bool:
        return isinstance(other, Node) and other.serial < self.node.serial


def _stack_leaves(column: Sequence[Node]) -> Node:
    first = column[0]
    if all(x is first for x in column):
        return ops.unsqueeze(first, 0)
    if all(x.op == "full" for x in column):
        values = torch.tensor([x.attrs["value"] for x in column], dtype=first.dtype, device="cpu")
        table = ops.constant(values.reshape(-1, *[1] * first.rank))
        return ops.broadcast(table, (len(column), *first.shape))
    if all(x.op == "slice" and x.inputs == first.inputs for x in column):
        axis = first.attrs["axis"]
        starts = [x.attrs["start"] for x in column]
        strides = {b - a for a, b in itertools.pairwise(starts)}
        plain = all((x.attrs["axis"], x.attrs["step"]) == (axis, 1) for x in column)
        if plain and len(strides) == 1 and (stride := strides.pop()):
            size = first.shape[axis]
            span = ops.narrow(first.inputs[0], axis, min(starts), max(starts) - min(starts) + size)
            steps = ops.move_axis(ops.window(span, axis, size, abs(stride)), axis, 0)
            return steps if stride > 0 else ops.flip(steps, 0)
    return ops.stack(column)


def batch_across_steps(graph: Graph) -> Graph:
    """What is done to each step's result before all are concatenated, or added up, is done to all at once."""
    nodes = toposort(graph.roots)
    users, roots = users_of(nodes), set(graph.roots)
    partial_sums = {
        x for x in nodes if x.op == "add" and [y.op for y in users[x]] == ["add"] and x not in roots
    }

    def build(node: Node, new: Mapping[Node, Node]) -> Node:
        rebuilt = node.over(new)
        if node.op == "concat" and (steps := _together(rebuilt.inputs)):
            return ops.reshape(ops.move_axis(steps, 0, node.attrs["axis"]), node.shape)
        if node.op == "add" and node not in partial_sums:
            return _sum_together(node, partial_sums, new) or rebuilt
        return rebuilt

    return graph.rebuilt(build)


def _together(nodes: Sequence[Node]) -> Node | None:
    if len(nodes) < FEWEST_STEPS or len({(x.op, x.shape) for x in nodes}) > 1:
        return None
    return batching.every_step(Stacker({}).stack(nodes), len(nodes))


def _sum_together(total: Node, partial_sums: set[Node], new: Mapping[Node, Node]) -> Node | None:
    """Follows the chain `total = total + term`."""
    terms = [total.inputs[1]]
    while (total := total.inputs[0]) in partial_sums:
        terms.append(total.inputs[1])
    kinds = collections.defaultdict(list)
    for term in reversed([*terms, total]):
        kinds[new[term].op].append(new[term])
    if max(map(len, kinds.values())) < FEWEST_STEPS or total.dtype in HALVES:
        return None
    parts = []
    for same in kinds.values():
        steps = _together(same)
        parts += [ops.reduce("sum", steps, [0], keepdims=False)] if steps else same
    return functools.reduce(operator.add, parts)
