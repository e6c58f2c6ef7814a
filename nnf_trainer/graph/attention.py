"""The composite `attention` and its gradient, and their expansions into primitives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import ops
from .ir import Node, Shape, apply, behind_broadcast, behind_views, make
from .randomness import RandomMask

# The attribute `of` of an `attention_grad`: whose gradient it is.
OF_QUERY, OF_KEY, OF_VALUE, OF_BIAS = range(4)
_OPTIONAL = ("bias", "counted", "kept", "live")
# A key is hidden if its bias is this far below the largest of its row. Scores that could make up for
# that would be so large that float32 rounds them by more than a softmax can bear.
HIDING_GAP = 1e8
FEWEST_DRAWN_BY_LIBRARY = 1 << 20  # scores: on a GPU, fewer are stored and keep our own draws
SHORTEST_FUSED = 48  # tokens: with fewer, a fused kernel gains nothing even from a mask


@dataclass(frozen=True)
class Attention:
    """dropout(softmax(q k' * scale + bias)) v, over equal batch axes. A query that sees no key gives zeros.

    The optional operands have the rank of the scores, and broadcast to them.
    """

    q: Node
    k: Node
    v: Node
    scale: float
    causal: bool = False  # whether query i sees only the keys up to i
    bias: Node | None = None
    kept: Node | None = None  # where it is false, as dropout makes it, a weight becomes zero
    gain: float = 1.0  # the factor on the other weights
    counted: Node | None = None  # where it is false, a score is its bias alone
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
            gain=float(self.gain),
            fused=bool(self.fused),
        )

    def mask(self) -> Node | None:
        """The boolean mask that the bias stands for, if it is made of one."""
        return self.bias and _as_mask(self.bias)

    def kept_apart(self) -> tuple[RandomMask | None, Node | None]:
        """`kept` as the conjunction of dropout's draws and another mask, either of which may be absent."""
        terms = _conjuncts(self.kept) if self.kept else []
        for x in terms:
            if x.shape == self.scores_shape and (draws := RandomMask.of(x)):
                return draws, ops.conjunction(y for y in terms if y is not x)
        return None, self.kept

    def visible(self, gap: Node | None = None) -> Node | None:
        """Where the bias lets a weight be other than zero. A row of `finfo.min` hides nothing."""
        if self.bias and self.causal and not self.mask():
            return visible(ops.where(self._is_earlier(), behind_broadcast(self.bias), -math.inf), gap=gap)
        return self.bias and visible(self.bias, gap=gap)

    def _is_earlier(self) -> Node:
        """Whether each key is one that `causal` leaves to each query."""
        square = (*[1] * (self.q.rank - 2), *self.scores_shape[-2:])
        return ops.positions(square, -1) <= ops.positions(square, -2)

    def weights(self) -> Node:
        """Before dropout."""
        scores = ops.matmul(self.q, ops.transpose(self.k)) * self.scale
        scores = self.where_counted(scores)
        scores = ops.where(self._is_earlier(), scores, -math.inf) if self.causal else scores
        scores = scores + self.bias if self.bias else scores
        scores = ops.where(self.live, scores, -math.inf) if self.live else scores
        peak = ops.reduce("max", scores, [-1])
        sees_nothing = apply("eq", peak, -math.inf)
        powers = apply("exp", scores - ops.where(sees_nothing, 0, peak))
        return powers * ops.where(sees_nothing, 0, 1 / ops.reduce("sum", powers, [-1]))

    def where_counted(self, x: Node) -> Node:
        return ops.where(self.counted, x, 0) if self.counted else x

    def dropped(self, x: Node) -> Node:
        return (ops.where(self.kept, x, 0) if self.kept else x) * self.gain


def visible(bias: Node, axis: int = -1, gap: Node | None = None) -> Node:
    """Where a softmax along `axis`, of scores with this bias, may be other than zero.

    `gap` takes the place of HIDING_GAP, where the scores are known to be small.
    """
    if mask := _as_mask(bias):
        return mask
    bias = ops.widened(behind_broadcast(bias))
    peak = ops.reduce("max", bias, [axis])
    below_peak = bias - ops.where(apply("eq", peak, -math.inf), 0, peak)  # so a row of -inf hides all
    return ~(below_peak < -(ops.cast(gap, bias.dtype) if gap else HIDING_GAP))


def _as_mask(bias: Node) -> Node | None:
    """Where it is zero, if it is plainly -inf everywhere else."""
    choice = behind_views(bias)
    if choice.op != "where":
        return None
    condition, a, b = choice.inputs
    for stays, inner, other in ((condition, a, b), (~condition, b, a)):
        if behind_views(other).attrs.get("value") != -math.inf:
            continue
        if (mask := _as_mask(inner)) or behind_views(inner).attrs.get("value") == 0:
            return behind_broadcast(ops.under_views(bias, stays & mask if mask else stays))
    return None


def _conjuncts(mask: Node) -> list[Node]:
    mask = behind_broadcast(mask)
    return [y for x in mask.inputs for y in _conjuncts(x)] if mask.op == "and" else [mask]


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
    of_products = a.where_counted(of_scores) * a.scale
    return ops.matmul(of_products, a.k) if of == OF_QUERY else ops.matmul(ops.transpose(of_products), a.q)


EXPANSIONS: dict[str, Callable[..., Node]] = {"attention": _expand, "attention_grad": _expand_gradient}
