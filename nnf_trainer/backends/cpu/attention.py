"""Attention as calls of attention.h: which nodes take it, and the data that it reads."""

import math
from dataclasses import dataclass, replace

import torch

from ...graph import ops
from ...graph.attention import SHORTEST_FUSED, Attention
from ...graph.calls import Routine
from ...graph.ir import Node, Shape, apply, behind_broadcast
from ...graph.liveness.spread import Spread
from ...graph.op_table import ATTENTIONS, BITWISE
from ...schedule.index import Var
from ...schedule.program import Call, View
from .cycles import CACHED
from .machine import Machine, Split, pieces, round_up
from .syntax import TYPES
from .words import CppFunction, Word, real

_BLOCK, _UNIT = 32, 16  # as in attention_operands.h
_DRAWS = ("counters", "first_key", "second_key")
_TOKENS, _MASKS = ("q", "k", "v", "g"), ("visible", "counted", "kept", "live")
_OPERANDS = (*_TOKENS, "bias", *_MASKS, *_DRAWS, *(f"{role}_slots" for role in _TOKENS))
_DEEPEST_LOGIC = 6  # ops
_LONGEST_STORED = 256  # tokens
_FEWEST_TASKS = 16  # where the shape allows so many. It is fixed, as it decides the order of sums
_SHORTEST_STRIPE = 256  # queries, beside which packing the keys again costs little
_PARTS_FOR_A_THREAD = 8
_WORK_OF_A_SCORE = 32  # in multiply-adds, besides its products
_COST_OF_COMPILING = 450


@dataclass(frozen=True)
class FusedAttention(Routine):
    """Attention, or with a cotangent `g` its gradients.

    The operands are those of `Attention` and of its `RandomMask`. Each mask has a word for each block of 32
    queries and each key, with a bit for each query. `kept` lacks the draws. Where q, k, v or g has `slots`,
    it is the rows of a `Spread`, and so is its gradient, and for q also y.

    The results are y and the gradients of q, k, v and the bias. They have a first axis for the stripes, which
    are the tasks that share one head's queries. Each stripe has its own gradients of k and v.
    """

    name = "attention"
    operands: tuple[str, ...]  # the role of each argument
    stripes: int
    scores_shape: Shape
    scale: float
    causal: bool
    threshold: int
    gain: float


def fused(node: Node) -> Node | None:
    """The same value from the kernel, for attention or one of its gradients that is large enough to gain."""
    if node.op not in ATTENTIONS:
        return None
    a = Attention.of(node)
    if not all(x.size for x in (a.q, a.k, a.v)) or not _pays(a):
        return None
    results = _call(a, node.inputs[0] if node.op == "attention_grad" else None)
    return ops.cast(results[node.attrs["of"] + 1 if "of" in node.attrs else 0], node.dtype)


def _pays(a: Attention) -> bool:
    """The kernel computes the scores twice, and copies its operands. Storing few scores costs less."""
    queries, keys = a.scores_shape[-2:]
    length = 2 * queries * keys / (queries + keys)
    if a.live or a.mask() or a.counted:
        return length >= SHORTEST_FUSED
    heads_wide = 2 if a.kept or a.causal else 3
    return length >= min(max(heads_wide * a.q.shape[-1], SHORTEST_FUSED), _LONGEST_STORED)


def _call(a: Attention, g: Node | None) -> list[Node]:
    """y and each gradient. Nodes are interned, so all of the gradients come from one call."""
    dtype, (draws, kept) = ops.widened(a.q).dtype, a.kept_apart()
    tokens = {role: x for role, x in zip(_TOKENS, (a.q, a.k, a.v, g)) if x}
    # With no `live`, a query that has no row is zeros, and still has a result.
    spreads = {
        role: found for role, x in tokens.items() if (a.live or role != "q") and (found := Spread.of(x))
    }
    tokens |= {role: ops.unsqueeze(ops.move_axis(x.rows, 0, 1), 0) for role, x in spreads.items()}
    masks = dict(zip(_MASKS, (a.visible(), a.counted, kept, a.live)))
    given = {
        **{role: ops.cast(x, dtype) for role, x in tokens.items()},
        "bias": ops.cast(a.bias, dtype) if a.bias and not a.mask() else None,
        **{role: x and _as_bits(x) for role, x in masks.items()},
        **{role: draws and getattr(draws, role) for role in _DRAWS},
        **{f"{role}_slots": x.slots for role, x in spreads.items()},
    }
    inputs = {role: ops.reshape(x, (1,) * (a.q.rank - x.rank) + x.shape) for role, x in given.items() if x}
    stripes = max(1, min(_FEWEST_TASKS // math.prod(a.q.shape[:-2]), a.q.shape[-2] // _SHORTEST_STRIPE))
    threshold = draws.threshold if draws else 0
    target = FusedAttention(tuple(inputs), stripes, a.scores_shape, a.scale, a.causal, threshold, a.gain)
    q, k, v = (tokens[role].shape for role in "qkv")
    stacks = [(1, (*q[:-1], v[-1])), (1, q), (stripes, k), (stripes, v)]
    shapes = [*((count, *_tokens_outside(shape)) for count, shape in stacks), (1, *_partly_summed(a))]
    *results, of_bias = ops.call(
        target, list(inputs.values()), [(x, dtype) for x in shapes], (), fallible=False
    )
    by_heads = [_by_heads(x, spreads.get(role)) for x, role in zip(results, "qqkv")]
    return [*by_heads, ops.sum_to(of_bias, a.bias.shape if a.bias else ())]


def _by_heads(stripes: Node, like: Spread | None) -> Node:
    """A result of the kernel, in the shape that the composite gives it."""
    x = ops.reduce("sum", stripes, [0], keepdims=False)
    if like:
        return like.spread(ops.select(x, 0, 0))
    return ops.move_axis(x, -3, -2) if x.rank > 2 else x


def _tokens_outside(shape: Shape) -> Shape:
    """With the heads of a token side by side, as the layers around attention have them."""
    return (*shape[:-3], shape[-2], shape[-3], shape[-1]) if len(shape) > 2 else shape


def _partly_summed(a: Attention) -> Shape:
    """The shape in which the kernel leaves the bias's gradient. Tasks that add to one matrix run in a row."""
    *batch, queries, keys = a.scores_shape
    for axis in range(len(batch)):
        if a.bias and a.bias.shape[axis] == 1 and math.prod(batch) >= _FEWEST_TASKS // 2 * batch[axis]:
            batch[axis] = 1
    return (*batch, queries, keys)


def _as_bits(mask: Node, depth: int = _DEEPEST_LOGIC) -> Node:
    """A word for each block of queries. The bits beyond the last query are never used.

    A mask that combines smaller ones, such as a causal one and one for padding, combines their words instead.
    """
    mask = behind_broadcast(mask)
    if mask.op == "full":
        return ops.full((1,) * mask.rank, -mask.attrs["value"], torch.int32)
    if mask.op in (*BITWISE, "where") and depth:
        a, *others = (_as_bits(x, depth - 1) for x in mask.inputs)
        return (a & others[0]) | (~a & others[1]) if mask.op == "where" else apply(mask.op, a, *others)
    *batch, queries, keys = mask.shape
    if queries == 1:
        return -ops.cast(mask, torch.int32)
    blocks = pieces(queries, _BLOCK)
    padded = ops.pad(mask, -2, 0, blocks * _BLOCK - queries, False)
    bits = ops.constant((1 << torch.arange(_BLOCK, device="cpu")).int()[:, None])
    chosen = ops.where(ops.reshape(padded, (*batch, blocks, _BLOCK, keys)), bits, 0)
    return ops.reduce("sum", chosen, [-2], keepdims=False)


def work_of_attention(call: Call) -> int:
    """Roughly, in multiply-adds, if every key is visible."""
    (q, _, v, *_), target = call.arguments, call.attrs["target"]
    passes, scores = 2.5 if "g" in target.operands else 1, math.prod(target.scores_shape)
    return int(passes * scores * (q.shape[-1] + v.shape[-1] + _WORK_OF_A_SCORE))


def render_attention(call: Call, machine: Machine) -> tuple[Word, Split, int]:
    """A closure whose data is a `Problem`, the parts that it has, and its scratch memory in bytes."""
    target: FusedAttention = call.attrs["target"]
    operands = {role: _stacked(x) for role, x in zip(target.operands, call.arguments)}
    results = [x and _heads_outside(x) for x in call.results[:-1]] + [of_bias := call.results[-1]]
    *batch, queries, keys = target.stripes, *target.scores_shape
    depth, width = operands["q"].shape[-1], operands["v"].shape[-1]

    shared = [axis for axis in range(1, len(batch)) if of_bias and of_bias.shape[axis] == 1]
    axes = [*shared, *(axis for axis in reversed(range(len(batch))) if axis not in shared)]
    sharing = math.prod(batch[axis] for axis in shared)
    parts = _PARTS_FOR_A_THREAD * machine.threads if machine.threads > 1 else 1
    split = Split.even(Var("task", math.prod(batch)), parts, sharing)

    def words(view: View | None) -> tuple[Word, ...]:
        if view is None:
            return 0, 0, 0, 0, None
        strides = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides)]
        return view.buffer, view.offset, *strides[-2:], tuple(strides[axis] for axis in axes)

    dtype = operands["q"].buffer.dtype
    template = f"{TYPES[dtype]}, {machine.vector_bytes // dtype.itemsize}, {machine.registers // 4}"
    outgrows_cache = math.prod(operands["q"].shape) * dtype.itemsize > CACHED
    closure = (
        CppFunction(f"attention::attend<{template}>", _COST_OF_COMPILING, header="attention.h"),
        *(queries, keys, depth, width),
        *(real(target.scale), target.causal, target.threshold, real(target.gain)),
        *(len(axes), tuple(batch[axis] for axis in axes), sharing, outgrows_cache, split.bounds),
        *(word for view in (*map(operands.get, _OPERANDS), *results) for word in words(view)),
    )
    return closure, split, _scratch_bytes(keys, depth, width, dtype)


def _stacked(view: View) -> View:
    """With an axis for the stripes."""
    return replace(view, shape=(1, *view.shape), strides=(0, *view.strides))


def _heads_outside(result: View) -> View:
    if len(result.shape) <= 3:
        return result
    return replace(result, shape=_tokens_outside(result.shape), strides=_tokens_outside(result.strides))


def _scratch_bytes(keys: int, depth: int, width: int, dtype: torch.dtype) -> int:
    """All that a `Task` may allocate."""
    keys, both = round_up(keys, _UNIT), round_up(depth, _UNIT) + round_up(width, _UNIT)
    words_and_spans = 6 * torch.int32.itemsize * keys
    return words_and_spans + dtype.itemsize * (2 * (keys + _BLOCK) * both + 3 * keys * _BLOCK)
