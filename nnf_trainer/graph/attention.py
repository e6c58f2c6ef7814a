"""The composite `attention` and its gradient, and their expansions into primitives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import ops
from .ir import Node, Shape, apply, behind_broadcast, behind_views, make

# The attribute `of` of an `attention_grad`: whose gradient it is.
OF_QUERY, OF_KEY, OF_VALUE, OF_BIAS = range(4)
_OPTIONAL = ("bias", "kept", "live")
# A key is hidden if its bias is this far below the largest of its row. Scores that could make up for
# that would be so large that float32 rounds them by more than a softmax can bear.
HIDING_GAP = 1e8


@dataclass(frozen=True)
class Attention:
    """dropout(softmax(q k' * scale + bias)) v, over equal batch axes. A query that sees no key gives zeros.

    `bias`, `kept` and `live` have the rank of the scores, and broadcast to them.
    """

    q: Node
    k: Node
    v: Node
    scale: float
    causal: bool = False  # whether query i sees only the keys up to i
    bias: Node | None = None
    kept: Node | None = None  # the weights that dropout keeps
    dropout: float = 0.0  # the chance that it does not
    live: Node | None = None  # a column, which is false for the queries that are to see no key
    fused: bool = True  # whether eager PyTorch runs it as one kernel, which a back end may then call too

    @staticmethod
    def of(node: Node) -> Attention:
        """Of an `attention`, or of its gradient, whose first input is the cotangent."""
        q, k, v, *others = node.inputs[1:] if node.op == "attention_grad" else node.inputs
        return Attention.given(q, k, v, *others, **{x: y for x, y in node.attrs.items() if x != "of"})

    @staticmethod
    def given(q: Node, k: Node, v: Node, *others: Node, roles: tuple[str, ...], **attrs: Any) -> Attention:
        """From a node's inputs and attributes. `roles` names the inputs that follow `v`."""
        operands: dict[str, Any] = dict(zip(roles, others, strict=True))
        return Attention(q, k, v, **operands, **attrs)

    @property
    def scores_shape(self) -> Shape:
        return (*self.q.shape[:-1], self.k.shape[-2])

    @property
    def gain(self) -> float:
        """The factor on the weights that are kept."""
        return 1 / (1 - self.dropout)

    def node(self) -> Node:
        given = {role: x for role in _OPTIONAL if (x := getattr(self, role))}
        others = [ops.reshape(x, (1,) * (self.q.rank - x.rank) + x.shape) for x in given.values()]
        return make(
            "attention",
            (self.q, self.k, self.v, *others),
            (*self.q.shape[:-1], self.v.shape[-1]),
            self.q.dtype,
            roles=tuple(given),
            scale=self.scale,
            causal=bool(self.causal),
            dropout=float(self.dropout),
            fused=bool(self.fused),
        )

    def mask(self) -> Node | None:
        """The boolean mask that the bias stands for, if it is made of one."""
        if self.bias is None or (choice := behind_views(self.bias)).op != "where":
            return None
        condition, *values = choice.inputs
        numbers = [behind_views(x).attrs.get("value") for x in values]
        if numbers not in ([0, -math.inf], [-math.inf, 0]):
            return None
        return behind_broadcast(ops.under_views(self.bias, ~condition if numbers[0] else condition))

    def visible(self) -> Node | None:
        """Where the bias lets a weight be other than zero. A row of `finfo.min` hides nothing."""
        if self.bias is None or (mask := self.mask()):
            return self.bias and mask
        bias = ops.widened(behind_broadcast(self.bias))
        if self.causal:
            bias = ops.where(self._is_earlier(), bias, -math.inf)
        is_far_below = bias - ops.reduce("max", bias, [-1]) < -HIDING_GAP
        return ~(is_far_below | apply("eq", bias, -math.inf))

    def _is_earlier(self) -> Node:
        """Whether each key is one that `causal` leaves to each query."""
        square = (*[1] * (self.q.rank - 2), *self.scores_shape[-2:])
        return ops.positions(square, -1) <= ops.positions(square, -2)

    def weights(self) -> Node:
        """Before dropout."""
        scores = ops.matmul(self.q, ops.transpose(self.k)) * self.scale
        scores = ops.where(self._is_earlier(), scores, -math.inf) if self.causal else scores
        scores = scores + self.bias if self.bias else scores
        scores = ops.where(self.live, scores, -math.inf) if self.live else scores
        peak = ops.reduce("max", scores, [-1])
        sees_nothing = apply("eq", peak, -math.inf)
        powers = apply("exp", scores - ops.where(sees_nothing, 0, peak))
        return powers * ops.where(sees_nothing, 0, 1 / ops.reduce("sum", powers, [-1]))

    def dropped(self, x: Node) -> Node:
        return x * ops.where(self.kept, ops.full((), self.gain, x.dtype), 0) if self.kept else x


def gradients(g: Node, y: Node, *inputs: Node) -> list[Node | None]:
    """The derivative rule."""
    count = OF_BIAS + bool(Attention.of(y).bias)
    return [
        make("attention_grad", (g, *inputs), x.shape, x.dtype, of=of, **y.attrs) if of < count else None
        for of, x in enumerate(inputs)
    ]


def _expand(*inputs: Node, **attrs: Any) -> Node:
    a = Attention.given(*inputs, **attrs)
    return ops.matmul(a.dropped(a.weights()), a.v)


def _expand_gradient(g: Node, *inputs: Node, of: int, **attrs: Any) -> Node:
    a = Attention.given(*inputs, **attrs)
    weights = a.weights()
    if of == OF_VALUE:
        return ops.matmul(ops.transpose(a.dropped(weights)), g)
    of_weights = a.dropped(ops.matmul(g, ops.transpose(a.v)))
    of_scores = weights * (of_weights - ops.reduce("sum", of_weights * weights, [-1]))
    if of == OF_BIAS:
        return ops.sum_to(of_scores, inputs[OF_BIAS].shape)
    of_products = of_scores * a.scale
    return ops.matmul(of_products, a.k) if of == OF_QUERY else ops.matmul(ops.transpose(of_products), a.q)


EXPANSIONS: dict[str, Callable[..., Node]] = {"attention": _expand, "attention_grad": _expand_gradient}
