"""Matrix products, and attention."""

import math
from collections import Counter
from collections.abc import Sequence

import torch

from ...graph import attention, composites, ops
from ...graph.ir import Node, apply, broadcast, full, reshape
from .context import Context
from .indexing import Gather

Labels = list[str]  # of an einsum, one for each axis of a tensor


def MatMul(ctx: Context, a: Node, b: Node) -> Node:
    return ops.matmul(a, b)


def Gemm(
    ctx: Context,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    a = ops.transpose(a) if transA and a.rank > 1 else a
    b = ops.transpose(b) if transB and b.rank > 1 else b
    y = ops.matmul(a, b)
    if c is not None and beta != 0:
        return composites.biased(y, c, alpha, beta)
    return y if alpha == 1 else composites.biased(y, ops.zeros_like(y), alpha)


def _labels(term: str, hidden: int) -> Labels:
    """The labels of one term of an equation, whose ellipsis, if it has one, stands for `hidden` axes.

    Those are labelled by their distance from its end, so that they broadcast.
    """
    before, ellipsis, after = term.partition("...")
    under_ellipsis = [f".{distance}" for distance in range(hidden, 0, -1)] if ellipsis else []
    return [*before, *under_ellipsis, *after]


def _diagonal(x: Node, labels: Labels, label: str) -> tuple[Node, Labels]:
    """Replaces the first two axes that have `label` by their diagonal, which becomes the last axis."""
    first = labels.index(label)
    second = labels.index(label, first + 1)
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    size = x.shape[first]
    squares = ops.permute(x, [*others, first, second])
    flat = reshape(squares, (*squares.shape[:-2], size * size))
    return ops.narrow(flat, -1, 0, size, step=size + 1), [*(labels[axis] for axis in others), label]


def _diagonals(x: Node, labels: Labels) -> tuple[Node, Labels]:
    """Merges axes that share a label."""
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            x, labels = _diagonal(x, labels, label)
    return x, labels


def _sum_out(x: Node, labels: Labels, kept: Sequence[str]) -> tuple[Node, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return ops.reduce("sum", x, axes, keepdims=False), [label for label in labels if label in kept]


def _contract(a: Node, left: Labels, b: Node, right: Labels, kept: Labels) -> tuple[Node, Labels]:
    """One matmul that sums over every label that is not `kept`."""
    a, left = _sum_out(a, left, kept + right)
    b, right = _sum_out(b, right, kept + left)
    sizes = dict(zip(left, a.shape))  # where one side has size one, it broadcasts to the other's
    sizes |= {label: size for label, size in zip(right, b.shape) if sizes.get(label, 1) == 1}
    batch = [label for label in left if label in right and label in kept]
    inner = [label for label in left if label not in kept]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def matrices(x: Node, labels: Labels, first: Labels, second: Labels) -> Node:
        """`x` as a batch of matrices, each of whose two axes merges a group of labels."""
        x = broadcast(x, [sizes[label] for label in labels])
        x = ops.permute(x, [labels.index(label) for label in batch + first + second])
        sides = (math.prod(sizes[label] for label in group) for group in (first, second))
        return reshape(x, [*x.shape[: len(batch)], *sides])

    a, b = matrices(a, left, rows, inner), matrices(b, right, inner, columns)
    labels = batch + rows + columns
    product = ops.matmul(a, b) if inner else a * b
    return reshape(product, [sizes[label] for label in labels]), labels


def _implicit_output(inputs: str) -> str:
    """The ellipsis, and then the letters that appear only once, in alphabetical order."""
    letters = [letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1]
    return "..." + "".join(sorted(letters))


def Einsum(ctx: Context, *operands: Node, equation: str) -> Node:
    """Contracts the operands from left to right."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    hidden = [x.rank - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)]
    wanted = _labels(output if arrow else _implicit_output(inputs), max(hidden))
    waiting = [_diagonals(x, _labels(term, count)) for x, term, count in zip(operands, terms, hidden)]
    x, labels = waiting.pop(0)
    while waiting:
        y, y_labels = waiting.pop(0)
        needed_later = [label for _, later_labels in waiting for label in later_labels]
        x, labels = _contract(x, labels, y, y_labels, kept=wanted + needed_later)
    x, labels = _sum_out(x, labels, wanted)
    return ops.permute(x, [labels.index(label) for label in wanted])


def _split_heads(x: Node, heads: int) -> Node:
    """From (batch, time, heads * size) to (batch, heads, time, size)."""
    return ops.move_axis(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _merge_heads(x: Node) -> Node:
    batch, heads, length, size = x.shape
    return reshape(ops.move_axis(x, 1, 2), (batch, length, heads * size))


def _repeat_heads(x: Node, heads: int) -> Node:
    repeated = broadcast(ops.unsqueeze(x, 2), ops.resized(x.shape, 1, x.shape[1], heads // x.shape[1]))
    return reshape(repeated, ops.resized(x.shape, 1, heads))


def _mask_as_bias(mask: Node, dtype: torch.dtype, keys: int) -> Node:
    """What a mask adds to the scores. It hides the keys that lie past its end."""
    bias = ops.cast(mask, dtype)
    if mask.dtype == torch.bool:
        bias = ops.where(mask, ops.zeros_like(bias), -math.inf)
    return ops.pad(bias, -1, 0, keys - mask.shape[-1], -math.inf)


def Attention(
    ctx: Context,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
) -> list[Node]:
    merged = q.rank == 3
    if merged:
        q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    if past_key and past_value:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    square = (q.shape[2], k.shape[2])
    zero = full(square, 0, q.dtype)
    bias = None if mask is None else _mask_as_bias(mask, q.dtype, keys=k.shape[2])
    if is_causal and past_key:  # the composite's own causal mask takes the first query to be the first key
        visible = ops.positions(square, 1) <= ops.positions(square, 0) + past_key.shape[2]
        bias = ops.where(visible, bias or zero, -math.inf)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    keys, values = _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1])
    if softcap:
        # The composite cannot cap scores, so they go in as its bias, and a zero scale removes its own.
        capped = apply("tanh", ops.matmul(q, ops.transpose(keys)) * (scale / softcap)) * softcap
        bias, scale = capped + (bias or zero), 0.0
    y = attention.Attention(q, keys, values, scale, bool(is_causal) and not past_key, bias).node()
    return [_merge_heads(y) if merged else y, k, v]


def RotaryEmbedding(
    ctx: Context,
    x: Node,
    cos: Node,
    sin: Node,
    positions: Node | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    heads = _split_heads(x, num_heads) if x.rank == 3 else x
    half = (rotary_embedding_dim or heads.shape[-1]) // 2
    if positions is not None:
        cos, sin = Gather(ctx, cos, positions), Gather(ctx, sin, positions)
    cos, sin = ops.unsqueeze(cos, 1), ops.unsqueeze(sin, 1)  # the same for every head
    # The features are complex numbers, whose two parts either alternate or fill one half each.
    if interleaved:
        real, imaginary = (ops.narrow(heads, -1, start, half, step=2) for start in (0, 1))
    else:
        real, imaginary = (ops.narrow(heads, -1, start, half) for start in (0, half))
    rotated = [cos * real - sin * imaginary, sin * real + cos * imaginary]
    pairs = ops.stack(rotated, -1 if interleaved else -2)
    rest = ops.narrow(heads, -1, 2 * half, heads.shape[-1] - 2 * half)
    y = ops.concat([reshape(pairs, ops.resized(heads.shape, -1, 2 * half)), rest], -1)
    return _merge_heads(y) if x.rank == 3 else y
