"""Some rows of a value, and how each op computes them from some rows of its inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from . import ops
from .ir import Body, Node, Shape, make, rebuild, toposort
from .op_table import MAPS, REDUCTIONS, VIEWS, ops_where

POINTWISE = MAPS | ops_where(lambda op: op.pointwise)
_ZERO_AT_ZERO = VIEWS | REDUCTIONS | {"add", "sub", "neg", "cast", "autocast", "stop_gradient", "concat"}


@dataclass(frozen=True)
class Selection:
    """Some positions along one axis, which may hold several merged axes, such as batch and time.

    With the axis split into (any number, `count`, `inner`), they are a range of the middle one.
    """

    axis: int
    inner: int
    count: int
    start: int
    size: int

    def of(self, shape: Shape) -> Shape:
        """What is left of `shape`."""
        return ops.resized(shape, self.axis, shape[self.axis] // self.count * self.size)

    def is_range_in(self, shape: Shape) -> bool:
        return shape[self.axis] == self.count


Needs = Sequence[Selection | None]  # what a node reads of each of its inputs, where None is the whole


def needs_of(node: Node, rows: Selection) -> Needs | None:
    """None if the op cannot compute these rows alone."""
    return _RULES[node.op](node, rows) if node.op in _RULES else None


def _row_by_row(node: Node, rows: Selection) -> Needs | None:
    """The rule for an op that works along the axes in its attributes, if any, and treats all others alike."""
    mixes_rows = rows.axis == node.attrs.get("axis") or rows.axis in node.attrs.get("axes", ())
    return None if mixes_rows else [rows] * len(node.inputs)


def _reshape(node: Node, rows: Selection) -> Needs | None:
    source = node.inputs[0].shape
    row_stride = rows.inner * math.prod(node.shape[rows.axis + 1 :])
    for axis, size in enumerate(source):
        inner, remainder = divmod(row_stride, math.prod(source[axis + 1 :]))
        if not remainder and size % (inner * rows.count) == 0:
            return [replace(rows, axis=axis, inner=inner)]
    return None


def _broadcast(node: Node, rows: Selection) -> Needs:
    return [rows if node.inputs[0].shape[rows.axis] > 1 else None]


def _slice(node: Node, rows: Selection) -> Needs | None:
    if rows.axis != node.attrs["axis"]:
        return [rows]
    if node.attrs["step"] != 1 or not rows.is_range_in(node.shape):
        return None
    return [replace(rows, count=node.inputs[0].shape[rows.axis], start=node.attrs["start"] + rows.start)]


def _matmul(node: Node, rows: Selection) -> Needs:
    return [None if rows.axis == node.rank - 1 else rows, None if rows.axis == node.rank - 2 else rows]


def _attention(node: Node, rows: Selection) -> Needs | None:
    """Some queries, which attend to all keys."""
    if rows.axis != node.rank - 2:
        return None
    # The causal mask takes the first query to be the first key.
    keeps_mask = rows.is_range_in(node.shape) and rows.start == 0
    if node.attrs["causal"] and not keeps_mask and not _sees_every_key(node, rows):
        return None
    return [rows, None, None, *(rows if x.shape[-2] > 1 else None for x in node.inputs[3:])]


def _sees_every_key(attention: Node, queries: Selection) -> bool:
    return queries.start * queries.inner >= attention.inputs[1].shape[-2] - 1


def _get(node: Node, rows: Selection) -> Needs | None:
    return [rows] if _is_pointwise_custom_gradient(node.inputs[0]) else None


def _is_pointwise_custom_gradient(node: Node) -> bool:
    """With one result, so that its `get` is its only reader and the two are cut together."""
    if node.op != "custom_gradient" or len(node.attrs["types"]) > 1:
        return False
    backward: Body = node.attrs["backward"]
    body = toposort([*backward.params, *backward.results])
    same_shape = len({x.shape for x in (*node.inputs, *body)}) == 1
    is_pointwise = same_shape and all(x.op in POINTWISE or x.op in ("param", "full") for x in body)
    return is_pointwise and keeps_zeros(backward)


def keeps_zeros(backward: Body) -> bool:
    """Whether a cotangent of zero gives gradients of zero. A backward that adds a penalty does not."""
    zeros = {backward.params[-1]}
    for node in toposort(backward.results):
        are_zero = [x in zeros for x in node.inputs]
        match node.op:
            case "full":
                is_zero = node.attrs["value"] == 0
            case "mul" | "matmul":
                is_zero = any(are_zero)
            case "div" | "gather":
                is_zero = are_zero[0]
            case "where":
                is_zero = all(are_zero[1:])
            case "maximum" | "minimum" if node.inputs[1].op == "full":  # a gradient that is clamped
                bound = node.inputs[1].attrs["value"]
                is_zero = are_zero[0] and (bound <= 0 if node.op == "maximum" else bound >= 0)
            case op:
                is_zero = op in _ZERO_AT_ZERO and all(are_zero)
        if is_zero:
            zeros.add(node)
    return zeros.issuperset(backward.results)


# Each takes a node and some of its rows. An op with no rule is computed whole.
_RULES: dict[str, Callable[[Node, Selection], Needs | None]] = {
    **dict.fromkeys(POINTWISE | REDUCTIONS | {"concat", "custom_gradient"}, _row_by_row),
    **dict.fromkeys(("softmax", "log_softmax", "normalize", "first_max"), _row_by_row),
    "reshape": _reshape,
    "permute": lambda node, rows: [replace(rows, axis=node.attrs["order"][rows.axis])],
    "broadcast": _broadcast,
    "slice": _slice,
    "matmul": _matmul,
    "attention": _attention,
    "get": _get,
}


def remade(node: Node, rows: Selection, inputs: Sequence[Node]) -> Node:
    """Some rows of `node`, from what they need of its inputs."""
    if node.op == "slice" and rows.axis == node.attrs["axis"]:
        return inputs[0]
    if node.op == "custom_gradient":
        return _custom_gradient_on(node, inputs)
    shape, attrs = rows.of(node.shape), dict(node.attrs)
    if node.op in ("reshape", "broadcast"):
        return (ops.reshape if node.op == "reshape" else ops.broadcast)(inputs[0], shape)
    if node.op == "attention" and _sees_every_key(node, rows):
        attrs["causal"] = False
    return make(node.op, inputs, shape, node.dtype, **attrs)


def _custom_gradient_on(node: Node, inputs: Sequence[Node]) -> Node:
    shape, backward = inputs[0].shape, node.attrs["backward"]

    def resized(x: Node, new: Mapping[Node, Node]) -> Node:
        return make(x.op, [new[y] for y in x.inputs], shape, x.dtype, **x.attrs)

    body = Body(tuple(rebuild(backward.params, resized, {})), tuple(rebuild(backward.results, resized, {})))
    return make(node.op, inputs, node.shape, node.dtype, types=((shape, inputs[0].dtype),), backward=body)


def cut(x: Node, rows: Selection) -> Node:
    """Some rows of a value that is computed anyway."""
    if rows.size == rows.count:
        return x
    if x.op == "full":
        return make("full", (), rows.of(x.shape), x.dtype, **x.attrs)
    # Cutting behind views lets the readers of different views share a slice, and leaves a broadcast visible.
    if x.op in VIEWS and (needs := needs_of(x, rows)):
        return remade(x, rows, [cut(x.inputs[0], needs[0]) if needs[0] else x.inputs[0]])
    if rows.is_range_in(x.shape):
        return _range(x, rows.axis, rows)
    outer = x.shape[rows.axis] // (rows.count * rows.inner)
    split = ops.reshape(x, ops.resized(x.shape, rows.axis, outer, rows.count, rows.inner))
    return ops.reshape(_range(split, rows.axis + 1, rows), rows.of(x.shape))


def _range(x: Node, axis: int, rows: Selection) -> Node:
    """`ops.narrow` would drop the other pieces of a concatenation, whose weights are owed a zero gradient."""
    shape = ops.resized(x.shape, axis, rows.size)
    return make("slice", (x,), shape, x.dtype, axis=axis, start=rows.start, step=1)
