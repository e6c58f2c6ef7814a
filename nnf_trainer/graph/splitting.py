"""Splits long reductions and contractions in two stages, for parallelism and for accuracy."""

import math

import torch

from . import ops
from .ir import HALVES, REDUCTIONS, Node, behind_views

# (longest left whole, preferred chunk)
_ALONG_ROWS = (4096, 1024)
_DOWN_COLUMNS = (511, 64)
_CONTRACTION = (2047, 1024)
_MOST_SINGLE_PARTS = 512  # partial sums that are added up in single precision
_SMALL_PRODUCT = 8192  # a larger one has enough tiles to share out


def _chunk(count: int, longest: int, preferred: int, unit: int = 1) -> int | None:
    """The divisor of `count` nearest to `preferred`, within a factor of 8. Multiples of `unit` win."""
    if count <= longest:
        return None
    sizes = [size for size in range(preferred // 8, min(preferred * 8, count // 2) + 1) if count % size == 0]
    return min(sizes, key=lambda size: (size % unit > 0, abs(math.log(size / preferred))), default=None)


def split_long(node: Node) -> Node | None:
    """A rewrite rule."""
    if node.op in REDUCTIONS:
        return _reduction(node.op, node.inputs[0], node.attrs["axes"])
    if node.op == "matmul" and node.size <= _SMALL_PRODUCT and node.dtype not in HALVES:
        a, b = node.inputs
        if a.shape[-1] < 8 * max(node.shape[-2:]):
            return None
        # Whole images keep a convolution's windows a plain view.
        images = math.gcd(a.shape[-1], *(size for x in node.inputs for size in behind_views(x).shape[:1]))
        if chunk := _chunk(a.shape[-1], *_CONTRACTION, a.shape[-1] // images):
            count = a.shape[-1] // chunk
            a = ops.move_axis(ops.reshape(a, ops.resized(a.shape, -1, count, chunk)), -2, -3)
            b = ops.reshape(b, ops.resized(b.shape, -2, count, chunk))
            return ops.reduce("sum", ops.matmul(a, b), [-3], keepdims=False)
    return None


def _reduction(op: str, x: Node, axes: tuple[int, ...]) -> Node:
    whole = ops.reduce(op, x, axes)
    first, stop = axes[0], axes[-1] + 1
    outer, count, inner = (math.prod(part) for part in (x.shape[:first], x.shape[first:stop], x.shape[stop:]))
    limits = _ALONG_ROWS if inner == 1 else _DOWN_COLUMNS
    if x.size // whole.size <= limits[0]:
        return whole
    wide = ops.widened(x)
    if count != x.size // whole.size:  # the axes are not adjacent
        last = max(axis for axis in range(first, stop) if axis not in axes and x.shape[axis] > 1)
        partial = _reduction(op, wide, tuple(axis for axis in axes if axis > last))
        return ops.cast(_reduction(op, partial, tuple(axis for axis in axes if axis < last)), x.dtype)
    if chunk := _chunk(count, *limits, x.shape[stop - 1]):
        partial = ops.reduce(op, ops.reshape(wide, (outer, count // chunk, chunk, inner)), [2])
        if op == "sum" and x.dtype.is_floating_point and count // chunk > _MOST_SINGLE_PARTS:
            partial = ops.cast(partial, torch.float64)
        return ops.cast(ops.reshape(_reduction(op, partial, (1,)), whole.shape), x.dtype)
    if op == "sum" and x.dtype.is_floating_point and count > 8 * limits[0]:
        return ops.cast(ops.reduce(op, ops.cast(x, torch.float64), axes), x.dtype)
    return whole
