"""Graph rewrites that only a GPU needs."""

import functools
import math
import operator
from collections.abc import Sequence

import torch

from ...graph import ops
from ...graph.ir import HALVES, Check, Graph, Node, apply, behind_views, full, make, originating
from ...schedule.lowering import register_type
from ..base import Options

# int64 state: failed steps * the number of checks + the number of the check that failed last.
STATUS = "<status>"
INTERLOCK = "<interlock>"  # bool state


def with_deferred_checks(graph: Graph, options: Options) -> Graph:
    """A step cannot stop half way without waiting for the host. So a failed check makes it do nothing.

    State keeps its value, results are NaN, gradients that are outputs are zero, and STATUS changes.
    """
    if not (graph.checks or options.obeys):
        return graph
    status, is_tripped = ops.placeholder(STATUS, (), torch.int64), ops.placeholder(INTERLOCK, (), torch.bool)
    with originating("checks"):
        conditions = [ops.reshape(check.holds, ()) for check in graph.checks]
        passed = functools.reduce(operator.and_, conditions, full((), True, torch.bool))
        updates = (
            {STATUS: ops.where(passed, status, _after_failing(status, conditions))} if conditions else {}
        )
        if options.trips:
            updates[INTERLOCK] = is_tripped | ~passed
        elif options.obeys:
            updates[INTERLOCK], passed = is_tripped & ~passed, passed & ~is_tripped
    inputs = {
        **graph.inputs,
        **{x: y for x, y in {STATUS: status, INTERLOCK: is_tripped}.items() if x in updates},
    }
    outputs = {}
    for name, x in graph.updates.items():
        with originating(x.origin):
            updates[name] = ops.where(passed, x, graph.inputs[name])
    for name, x in graph.outputs.items():
        with originating(x.origin):
            outputs[name] = ops.where(passed, x, _after_failure(graph, name))
    # The one check that is left is never run. It has the scheduler settle `passed` before any update.
    checks = (Check(passed, AssertionError, "checks"),)
    return Graph(inputs, outputs, updates, checks)


def _after_failing(status: Node, conditions: Sequence[Node]) -> Node:
    """The status that names the first of the conditions that is false."""
    count = len(conditions)
    cause = full((), count - 1, torch.int64)
    for number in reversed(range(count - 1)):
        cause = ops.where(conditions[number], cause, number)
    return status - apply("rem", status, count) + count + cause


def _after_failure(graph: Graph, output: str) -> Node:
    x = graph.outputs[output]
    owner, _, role = output.rpartition(".")
    if owner in graph.inputs and role == "grad":  # it will be added to a user's tensor
        return ops.zeros_like(x)
    if owner in graph.inputs and role == "next":  # it will replace one, which it may resize
        return graph.inputs[owner] if graph.inputs[owner].shape == x.shape else x
    return full(x.shape, math.nan, x.dtype) if x.dtype.is_floating_point else x


def with_half_operands(node: Node) -> Node | None:
    """A rewrite: a float32 matmul of widened operands reads the narrow ones, as tensor cores need."""
    if node.op != "matmul" or node.dtype != torch.float32:
        return None
    casts = [behind_views(x) for x in node.inputs]
    dtypes = {x.inputs[0].dtype if x.op == "cast" else x.dtype for x in casts}
    if len(dtypes) > 1 or dtypes.isdisjoint(HALVES):
        return None
    operands = [ops.under_views(view, x.inputs[0]) for view, x in zip(node.inputs, casts)]
    return make("matmul", operands, node.shape, node.dtype)


def with_wide_atomics(node: Node) -> Node | None:
    """A rewrite: atomic additions need 32 bits or more."""
    wide = torch.int32 if node.dtype == torch.bool else register_type(node.dtype)
    if node.op != "scatter_add" or wide == node.dtype:
        return None
    base, index, values = node.inputs
    total = ops.scatter_add(ops.cast(base, wide), index, ops.cast(values, wide), node.attrs["axis"])
    return ops.cast(total, node.dtype)
