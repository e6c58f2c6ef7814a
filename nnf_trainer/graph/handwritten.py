"""Finds attention that a model writes out by hand, and makes it the composite.

That is a softmax with a matmul on either side. Before it the scores may be scaled, added to and replaced, and
after it the weights may be scaled and zeroed, as dropout does. Nothing else may read them on the way.
"""

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from . import ops
from .attention import SHORTEST_FUSED, Attention
from .ir import HALVES, Graph, Node, Shape, apply, behind_broadcast, behind_views, toposort

_LONGEST_CHAIN = 24  # ops between the softmax and a matmul
_DEEPEST_FACTOR = 6


def with_attention(graph: Graph) -> Graph:
    nodes = toposort(graph.roots)
    if not any(node.op == "softmax" for node in nodes):
        return graph
    uses = collections.Counter([*graph.roots, *(x for node in nodes for x in node.inputs)])
    shared: set[Node] = set()

    def build(node: Node, new: Mapping[Node, Node]) -> Node:
        rebuilt = node.over(new)
        if node.op == "matmul" and node.dtype not in HALVES:  # where eager would round the scores
            rebuilt = _Matcher(shared).attention(rebuilt) or rebuilt
        if uses[node] > 1:
            shared.add(rebuilt)
        return rebuilt

    return graph.rebuilt(build)


@dataclass(frozen=True)
class _Factor:
    """`gain` where all of the `masks` are true, and zero elsewhere."""

    gain: float = 1.0
    masks: tuple[Node, ...] = ()

    def __mul__(self, other: "_Factor") -> "_Factor":
        return _Factor(self.gain * other.gain, (*self.masks, *other.masks))


class _Matcher:
    """Walks back from the second matmul. `shared` has the values that have more than one reader."""

    def __init__(self, shared: set[Node]) -> None:
        self._shared = shared

    def attention(self, product: Node) -> Node | None:
        weights, values = product.inputs
        if not (found := self._weights(weights)):
            return None
        softmax, factor = found
        shape = softmax.shape
        is_by_rows = softmax.attrs["axis"] == softmax.rank - 1 and weights.shape[-2:] == shape[-2:]
        if not is_by_rows or min(shape[-2:]) < SHORTEST_FUSED:
            return None
        if not (a := self._scores(softmax.inputs[0], shape, _batched(values, shape))):
            return None
        masks = [_small(x, shape) for x in dict.fromkeys(factor.masks)]
        a = replace(a, kept=ops.conjunction(masks), gain=factor.gain)
        return ops.reshape(_with_undefined_rows(a), product.shape)

    def _weights(self, x: Node, depth: int = 0) -> tuple[Node, _Factor] | None:
        """The softmax from which `x` comes, and what it is multiplied by."""
        if x in self._shared or depth > _LONGEST_CHAIN:
            return None
        if x.op == "softmax":
            return x, _Factor()
        steps = [(x.inputs[0], _Factor())] if _keeps_order(x) else _factors(x)
        for source, factor in steps:
            if found := self._weights(source, depth + 1):
                return found[0], found[1] * factor
        return None

    def _scores(self, x: Node, shape: Shape, v: Node, depth: int = 0) -> Attention | None:
        """The attention whose scores `x` holds, in order. They are to have this shape."""
        if x in self._shared or depth > _LONGEST_CHAIN:
            return None
        if x.op == "matmul" and x.shape[-2:] == shape[-2:]:
            q, k = _batched(x.inputs[0], shape), _batched(ops.transpose(x.inputs[1]), shape)
            return Attention(q, k, v, scale=1.0, fused=False)
        if _keeps_order(x):
            return self._scores(x.inputs[0], shape, v, depth + 1)
        for position in _PASSES_SCORES_ON.get(x.op, ()):
            if a := self._scores(x.inputs[position], shape, v, depth + 1):
                return _followed_by(a, x, position)
        return None


_PASSES_SCORES_ON = {"add": (0, 1), "sub": (0,), "mul": (0, 1), "div": (0,), "where": (1, 2)}


def _followed_by(a: Attention, node: Node, position: int) -> Attention | None:
    """With `node` applied to its scores, which are that node's input at `position`."""
    *condition, other = (_small(x, a.scores_shape) for i, x in enumerate(node.inputs) if i != position)
    if node.op in ("add", "sub"):
        addend = other if node.op == "add" else -other
        return replace(a, bias=a.bias + addend if a.bias else addend)
    if node.op == "where":
        stays = condition[0] if position == 1 else ~condition[0]
        bias = ops.where(stays, a.bias or 0, other) if a.bias or _number(other) != 0 else None
        hides = _number(other) == -math.inf  # then it does not matter what is added to it
        return replace(a, bias=bias, counted=a.counted if hides else ops.conjunction([a.counted, stays]))
    bias = a.bias and apply(node.op, a.bias, other)
    if number := _number(other):
        return replace(a, bias=bias, scale=a.scale * number if node.op == "mul" else a.scale / number)
    return replace(a, bias=bias, q=apply(node.op, a.q, other)) if other.shape[-1] == 1 else None


def _factors(x: Node, depth: int = 0) -> list[tuple[Node, _Factor]]:
    """The ways in which `x` is one of its inputs times a factor."""
    if x.op == "mul":
        return [(a, factor) for a, b in (x.inputs, x.inputs[::-1]) if (factor := _as_factor(b, depth + 1))]
    if x.op == "div" and (divisor := _number(x.inputs[1])):
        return [(x.inputs[0], _Factor(1 / divisor))]
    if x.op == "where":
        condition, a, b = x.inputs
        b = b.inputs[2] if b.op == "where" and b.inputs[0] is condition else b
        if _number(b) == 0:
            return [(a, _Factor(masks=(condition,)))]
        if _number(a) == 0:
            return [(b, _Factor(masks=(ops.broadcast(~behind_broadcast(condition), x.shape),)))]
    return []


def _as_factor(x: Node, depth: int) -> _Factor | None:
    if (number := _number(x)) is not None:
        return _Factor(number)
    if (small := behind_broadcast(x)).op == "cast" and small.inputs[0].dtype == torch.bool:
        return _Factor(masks=(ops.broadcast(small.inputs[0], x.shape),))
    ways = _factors(x, depth) if depth < _DEEPEST_FACTOR else []
    return next((rest * factor for y, factor in ways if (rest := _as_factor(y, depth + 1))), None)


def _with_undefined_rows(a: Attention) -> Node:
    """A softmax of nothing but -inf is NaN, unless its weights are then all replaced by zeros."""
    if not a.bias:
        return a.node()
    is_undefined = apply("eq", ops.reduce("max", a.bias, [-1]), -math.inf)
    if kept := a.kept_apart()[1]:
        is_undefined &= ops.reduce("max", kept, [-1])
    return a.node() + ops.where(is_undefined, ops.full((), math.nan, a.q.dtype), 0)


def _keeps_order(x: Node) -> bool:
    """Whether it has its input's elements in the same order."""
    moved = [axis for axis, size in zip(x.attrs.get("order", ()), x.shape) if size > 1]
    return x.op in ("reshape", "permute") and moved == sorted(moved)


def _number(x: Node) -> float | None:
    return behind_views(x).attrs["value"] if behind_views(x).op == "full" else None


def _batched(matrices: Node, shape: Shape) -> Node:
    return ops.reshape(matrices, (*shape[:-2], *matrices.shape[-2:]))


def _small(x: Node, shape: Shape) -> Node:
    """What `x` is broadcast from, if that also broadcasts to `shape`, which has as many elements as `x`."""
    small = ops.full((1,) * x.rank, x.attrs["value"], x.dtype) if x.op == "full" else behind_broadcast(x)
    if x.shape == shape:
        return small
    if small.size == 1 or (x.shape[-2:] == shape[-2:] and math.prod(small.shape[:-2]) == 1):
        return ops.reshape(small, (*[1] * (len(shape) - 2), *(1, *small.shape)[-2:]))
    return ops.reshape(x, shape)
