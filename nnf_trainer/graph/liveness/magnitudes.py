"""Bounds attention's scores from the weights alone, to prove that a mild mask such as -10000 hides its keys.

Whether it does depends on the scores of the very rows that are to be skipped. But a norm bounds its result
whatever its input is, and a product is at most the lengths of its row and its column. The bounds are computed
at each step, so a model whose weights outgrow them simply stops skipping.
"""

import functools
import math
from collections.abc import Callable, Container, Sequence

import torch

from .. import ops
from ..attention import HIDING_GAP, Attention
from ..ir import Node, apply, behind_views
from ..op_table import VIEWS
from ..traversal import postorder
from .masks import number

_UNDERFLOW = 750  # exp of anything further below zero is zero, even in float64
_ROUNDING = 1.1  # what half precision may add to a bound
_LONGEST_CHAIN = 48  # ops
_AT_MOST_ONE = frozenset({"tanh", "sigmoid", "sin", "cos", "softmax"})
_AT_MOST_FIRST = VIEWS | {"cast", "autocast", "stop_gradient", "neg", "relu", "gelu", "gather"}


def hiding_gaps(nodes: Sequence[Node], early: Container[Node]) -> dict[Node, Node]:
    """For attention with a mild mask, how far below its row's largest a bias must be to hide a key.

    All layers get the same scalar, so that they agree on the rows.
    """
    layers = {x: Attention.of(x) for x in nodes if x.op == "attention"}
    magnitudes, bounds = _Magnitudes(early), {}
    for node, a in layers.items():
        if a.bias and a.bias in early and _is_mild(a.bias) and (bound := magnitudes.of_scores(a)):
            bounds[node] = bound
    if not bounds:
        return {}
    gap = functools.reduce(_maximum, bounds.values()) * (2 * _ROUNDING) + _UNDERFLOW
    return dict.fromkeys(bounds, ops.where(gap < HIDING_GAP, gap, HIDING_GAP))  # a NaN proves nothing


def _is_mild(bias: Node) -> bool:
    floats = postorder([bias], lambda x: [y for y in x.inputs if y.dtype.is_floating_point])
    return any(_UNDERFLOW < abs(number(x) or 0) <= HIDING_GAP for x in floats)


def _maximum(a: Node, b: Node) -> Node:
    return apply("maximum", a, b)


def _scalar(value: float) -> Node:
    return ops.full((), value, torch.float32)


def _combined(combine: Callable[[Node, Node], Node], bounds: Sequence[Node | None]) -> Node | None:
    known = [x for x in bounds if x]
    return functools.reduce(combine, known) if len(known) == len(bounds) else None


class _Magnitudes:
    """Each bound is a float32 scalar that is known early, or None."""

    def __init__(self, early: Container[Node]) -> None:
        self._early = early
        self._known: dict[Node, Node | None] = {}

    def of_scores(self, a: Attention) -> Node | None:
        lengths = [self._length(x, 0) for x in (a.q, a.k)]
        return _combined(Node.__mul__, [*lengths, _scalar(abs(a.scale))])

    def _largest(self, x: Node, depth: int) -> Node | None:
        """Of the absolute value of any element."""
        if x not in self._known:
            self._known[x] = self._find_largest(x, depth + 1) if depth < _LONGEST_CHAIN else None
        return self._known[x]

    def _find_largest(self, x: Node, depth: int) -> Node | None:
        def of_all(combine: Callable[[Node, Node], Node], operands: Sequence[Node]) -> Node | None:
            return _combined(combine, [self._largest(y, depth) for y in operands])

        match x.op:
            case "full":
                return _scalar(abs(x.attrs["value"]))
            case op if op in _AT_MOST_ONE or x.dtype == torch.bool:
                return _scalar(1)
            case op if op in _AT_MOST_FIRST and x.dtype.is_floating_point:
                return self._largest(x.inputs[0], depth)
            case "get" if x.inputs[0].op == "custom_gradient":
                return self._largest(x.inputs[0].inputs[x.attrs["position"]], depth)
            case "where" | "concat" if x.dtype.is_floating_point:
                return of_all(_maximum, x.inputs[x.op == "where" :])
            case "add" | "sub" | "mul" if x.dtype.is_floating_point:
                return of_all(Node.__mul__ if x.op == "mul" else Node.__add__, x.inputs)
            case "biased" if x.attrs == {"alpha": 1, "beta": 1}:
                return of_all(Node.__add__, x.inputs)
            case "div" if x.dtype.is_floating_point and (divisor := number(x.inputs[1])):
                return _combined(Node.__mul__, [self._largest(x.inputs[0], depth), _scalar(1 / abs(divisor))])
            case "normalize":
                return _scalar(math.sqrt(math.prod(x.shape[axis] for axis in x.attrs["axes"])))
            case "matmul" if x.inputs[1] in self._early:
                weight = ops.cast(x.inputs[1], torch.float32)
                column = apply(
                    "sqrt", ops.reduce("max", ops.reduce("sum", weight * weight, [-2]), keepdims=False)
                )
                return _combined(Node.__mul__, [self._length(x.inputs[0], depth), column])
        if x not in self._early:
            return None
        return ops.reduce("max", apply("abs", ops.cast(x, torch.float32)), keepdims=False)

    def _length(self, x: Node, depth: int) -> Node | None:
        """Of the Euclidean length of any row. A norm's row is no longer than its largest element may be."""
        keeps_rows = x.inputs and x.inputs[0].shape[-1:] == x.shape[-1:] and depth < _LONGEST_CHAIN
        if (
            keeps_rows
            and x.op in ("reshape", "cast", "autocast", "stop_gradient")
            and x.inputs[0].dtype.is_floating_point
        ):
            return self._length(x.inputs[0], depth + 1)
        if x.op == "normalize" and x.attrs["axes"] == (x.rank - 1,):
            return self._largest(x, depth)
        if x.op == "get" and x.inputs[0].op == "custom_gradient":
            return self._length(x.inputs[0].inputs[x.attrs["position"]], depth + 1)
        if keeps_rows and x.op == "where":
            return _combined(Node.__add__, [self._length(y, depth + 1) for y in x.inputs[1:]])
        if keeps_rows and x.op == "mul":
            a, b = sorted(x.inputs, key=lambda y: behind_views(y).size < y.size)  # a gain comes second
            return _combined(Node.__mul__, [self._length(a, depth + 1), self._largest(b, depth)])
        if keeps_rows and x.op == "add" and x.inputs[1].is_repetition:
            return _combined(Node.__add__, [self._length(y, depth + 1) for y in x.inputs])
        return _combined(Node.__mul__, [self._largest(x, depth), _scalar(math.sqrt(x.shape[-1]))])
