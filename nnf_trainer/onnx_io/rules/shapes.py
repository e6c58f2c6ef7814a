"""Constants, and ops that rearrange elements in a way that is known when compiling."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx
import torch

from ...graph import ops
from ...graph.ir import Node, SymbolicDim, apply, broadcast, broadcast_shapes, full, reshape
from .context import Context, Ints, ceiling_quotient, ints, known, normalized_axis, sizes_in, torch_dtype


def _integers(values: Sequence[int]) -> Node:
    if any(isinstance(value, SymbolicDim) for value in values):
        return ops.concat([full((1,), value, torch.int64) for value in values], 0)
    return ops.constant(torch.tensor(values, dtype=torch.int64, device="cpu"))


def Constant(
    ctx: Context,
    *,
    value: torch.Tensor | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] = (),
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
) -> Node:
    if value is not None:
        return ops.constant(value)
    if value_float is not None or value_floats is not None:
        floats = value_floats if value_float is None else value_float
        return ops.constant(torch.tensor(floats, dtype=torch.float32, device="cpu"))
    return _integers(value_ints) if value_int is None else full((), value_int, torch.int64)


def ConstantOfShape(ctx: Context, shape: Node, *, value: torch.Tensor | None = None) -> Node:
    if value is None:
        return full(sizes_in(shape), 0, torch.float32)
    return full(sizes_in(shape), value.item(), value.dtype)


def Range(ctx: Context, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    first, last, step = (known(x)[0] for x in (start, limit, delta))
    if start.dtype.is_floating_point:
        count, dtype = math.ceil((last - first) / step), torch.float64
    else:
        count, dtype = ceiling_quotient(last - first, step), start.dtype
    return ops.cast(ops.iota(max(count, 0), dtype) * step + first, start.dtype)


def EyeLike(ctx: Context, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    diagonal = apply("eq", ops.positions(x.shape, 0) + k, ops.positions(x.shape, 1))
    return ops.cast(diagonal, x.dtype if dtype is None else torch_dtype(dtype))


def Shape(ctx: Context, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return _integers(x.shape[start:end])


def Size(ctx: Context, x: Node) -> Node:
    return full((), x.size, torch.int64)


def Identity(ctx: Context, x: Node) -> Node:
    return x


def If(
    ctx: Context, condition: Node, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> list[Node]:
    return ctx.subgraph(then_branch if known(condition)[0] else else_branch, [])


def Reshape(ctx: Context, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    sizes = sizes_in(shape)
    if not allowzero:  # a zero keeps the input's size
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        stated = math.prod(size for size in sizes if size != -1)
        sizes[sizes.index(-1)] = x.size // stated
    return reshape(x, sizes)


def Flatten(ctx: Context, x: Node, *, axis: int = 1) -> Node:
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def Squeeze(ctx: Context, x: Node, axes: Ints | None = None) -> Node:
    if axes is None:
        return reshape(x, [size for size in x.shape if size != 1])
    dropped = {normalized_axis(axis, x.rank) for axis in ints(axes)}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def Unsqueeze(ctx: Context, x: Node, axes: Ints) -> Node:
    added = ints(axes)
    for axis in sorted(normalized_axis(axis, x.rank + len(added)) for axis in added):
        x = ops.unsqueeze(x, axis)
    return x


def Transpose(ctx: Context, x: Node, *, perm: Sequence[int] | None = None) -> Node:
    return ops.permute(x, range(x.rank)[::-1] if perm is None else perm)


def Expand(ctx: Context, x: Node, shape: Node) -> Node:
    return broadcast(x, broadcast_shapes(x.shape, tuple(sizes_in(shape))))


def Tile(ctx: Context, x: Node, repeats: Node) -> Node:
    """Puts a new axis before each old one, repeats along it, and merges the two."""
    pairs = list(zip(sizes_in(repeats), x.shape, strict=True))
    spaced = reshape(x, [n for size in x.shape for n in (1, size)])
    repeated = broadcast(spaced, [n for pair in pairs for n in pair])
    return reshape(repeated, [count * size for count, size in pairs])


def Concat(ctx: Context, *pieces: Node, axis: int) -> Node:
    return ops.concat(pieces, normalized_axis(axis, pieces[0].rank))


def Split(
    ctx: Context, x: Node, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Node]:
    length = x.shape[normalized_axis(axis, x.rank)]
    sizes = sizes_in(split or ())
    if not sizes:  # equal parts, of which the last may be shorter or empty
        part = ceiling_quotient(length, ctx.outputs)
        sizes = [max(min(part, length - i * part), 0) for i in range(ctx.outputs)]
    if sum(sizes) != length:
        raise ValueError(f"cannot split {length} elements into {sizes}")
    starts = itertools.accumulate(sizes, initial=0)
    return [ops.narrow(x, axis, start, size) for start, size in zip(starts, sizes)]


def _within(position: int, length: int, lowest: int, highest: int) -> int:
    """A position that may count from the end, counted from the start and clamped."""
    return min(max(position + length if position < 0 else position, lowest), highest)


def Slice(
    ctx: Context, x: Node, starts: Node, ends: Node, axes: Node | None = None, steps: Node | None = None
) -> Node:
    chosen = ints(axes or range(starts.size))
    strides = ints(steps or [1] * starts.size)
    for axis, start, end, step in zip(chosen, sizes_in(starts), sizes_in(ends), strides):
        length = x.shape[normalized_axis(axis, x.rank)]
        if step > 0:
            start, end = _within(start, length, 0, length), _within(end, length, 0, length)
        else:  # unlike in Python, a start before the first element is that element
            start, end = _within(start, length, 0, length - 1), _within(end, length, -1, length - 1)
        x = ops.narrow(x, axis, start, max(ceiling_quotient(end - start, step), 0), step)
    return x


def Pad(
    ctx: Context,
    x: Node,
    pads: Node,
    value: Node | None = None,
    axes: Node | None = None,
    *,
    mode: str = "constant",
) -> Node:
    widths, chosen = sizes_in(pads), ints(axes or range(x.rank))
    fill = full((), 0, x.dtype) if value is None or value.size == 0 else reshape(value, ())
    for axis, before, after in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        added = max(before, 0), max(after, 0)
        cut = min(before, 0), min(after, 0)
        if mode == "constant" or not any(added):
            low, high = (broadcast(fill, ops.resized(x.shape, axis, size)) for size in added)
            x = ops.pad(ops.concat([low, x, high], axis), axis, *cut)
        else:  # NumPy has the other modes under the same names, and pads the positions to read from
            kept = np.arange(-cut[0], x.shape[axis] + cut[1], dtype=np.int32)
            sources = np.pad(kept, added, mode)  # type: ignore[call-overload]
            x = ops.take(x, ops.constant(torch.from_numpy(sources)), axis)
    return x


def CenterCropPad(ctx: Context, x: Node, shape: Node, *, axes: Sequence[int] | None = None) -> Node:
    for axis, size in zip(axes or range(x.rank), ints(shape), strict=True):
        before = int((size - x.shape[axis]) / 2)
        x = ops.pad(x, axis, before, size - x.shape[axis] - before)
    return x


def Trilu(ctx: Context, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    rows, columns = (ops.positions(x.shape[-2:], axis) for axis in (0, 1))
    diagonal = full((), 0, torch.int64) if k is None else reshape(k, ())
    # Diagonals beyond the corners are all alike, and might not fit int32.
    diagonal = apply("maximum", apply("minimum", diagonal, x.shape[-1]), -x.shape[-2])
    offset = ops.cast(diagonal, torch.int32)
    kept = columns - rows >= offset if upper else columns - rows <= offset
    return ops.where(kept, x, 0)


def DepthToSpace(ctx: Context, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        x = ops.move_axis(reshape(x, (batch, blocksize, blocksize, channels, height, width)), 3, 1)
    blocks = reshape(x, (batch, channels, blocksize, blocksize, height, width))
    interleaved = ops.permute(blocks, (0, 1, 4, 2, 5, 3))  # each block's axes follow the height and the width
    return reshape(interleaved, (batch, channels, height * blocksize, width * blocksize))


def SpaceToDepth(ctx: Context, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels = x.shape[:2]
    height, width = (size // blocksize for size in x.shape[2:])
    blocks = reshape(x, (batch, channels, height, blocksize, width, blocksize))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(ops.permute(blocks, order), (batch, channels * blocksize**2, height, width))
