"""Constructors for the primitives, and small helpers over them. Axes may be negative.

Pointwise ops are `apply(name, ...)`, for the names in `op_table.MAPS`, or `Node`'s operators.
"""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .calls import Routine
from .ir import (
    HALVES,
    Body,
    Data,
    Node,
    Operand,
    Scalar,
    Shape,
    apply,
    behind_broadcast,
    broadcast,
    broadcast_shapes,
    full,
    make,
    reshape,
    result,
    substitute,
    toposort,
    users_of,
)
from .op_table import MAPS, OPS, TUPLES, VIEWS, ops_where
from .scan import Carry, Scan, ScanInput

Type = tuple[Shape, torch.dtype]
# What the gradient of a loop computes again at each step, where it reads all else back from memory.
_RECOMPUTED = MAPS | VIEWS | ops_where(lambda op: op.pointwise) | {"get"}


def placeholder(name: str, shape: Sequence[int], dtype: torch.dtype) -> Node:
    return make("input", (), shape, dtype, name=name)


def param(position: int, shape: Sequence[int], dtype: torch.dtype) -> Node:
    """An argument of a `Body`."""
    return make("param", (), shape, dtype, position=position)


def constant(tensor: torch.Tensor) -> Node:
    if tensor.numel() <= 1:
        return full(tensor.shape, tensor.item() if tensor.numel() else 0, tensor.dtype)
    return make("constant", (), tensor.shape, tensor.dtype, data=Data.of(tensor))


def zeros_like(x: Node) -> Node:
    return full(x.shape, 0, x.dtype)


def unspecified(dtype: torch.dtype) -> Node:
    """A scalar for the elements of a result that nobody reads. It is zero, unless that takes more work."""
    return make("full", (), (), dtype, **full((), 0, dtype).attrs, unspecified=True)


def iota(size: int, dtype: torch.dtype = torch.int64) -> Node:
    return make("iota", (), (size,), dtype)


def positions(shape: Shape, axis: int, dtype: torch.dtype = torch.int32) -> Node:
    """Each element's position along `axis`."""
    column = reshape(iota(shape[axis], dtype), resized((1,) * len(shape), axis, shape[axis]))
    return broadcast(column, shape)


def cast(x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else make("cast", (x,), x.shape, dtype)


def widened(x: Node) -> Node:
    """Half precision as float32, in which PyTorch computes on it."""
    return cast(x, torch.float32) if x.dtype in HALVES else x


def under_views(view: Node, source: Node) -> Node:
    """`view`, with `source` in place of the value behind its views. The two may differ in dtype."""
    if view.op not in VIEWS:
        return source
    inner = under_views(view.inputs[0], source)
    if view.op == "reshape":
        return reshape(inner, view.shape)
    return make(view.op, (inner,), view.shape, source.dtype, **view.attrs)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    if condition.dtype != torch.bool:
        raise TypeError(f"a condition must be bool, not {condition.dtype}")
    return apply("where", condition, a, b)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with the size at `axis` replaced by `sizes`."""
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def unsqueeze(x: Node, axis: int) -> Node:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def permute(x: Node, order: Sequence[int]) -> Node:
    order = [axis % x.rank for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"{order} is not a permutation of the axes of {x}")
    shape = [x.shape[axis] for axis in order]
    if x.op == "permute":
        return permute(x.inputs[0], [x.attrs["order"][axis] for axis in order])
    if x.op == "full":
        return reshape(x, shape)
    return x if order == sorted(order) else make("permute", (x,), shape, x.dtype, order=tuple(order))


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return permute(x, order)


def transpose(x: Node) -> Node:
    """Swaps the last two axes."""
    return move_axis(x, -1, -2)


def narrow(x: Node, axis: int, start: int, size: int, step: int = 1) -> Node:
    """`size` elements along `axis`, from `start`. The step may be negative."""
    axis %= x.rank
    shape = resized(x.shape, axis, size)
    if size == 0:
        return full(shape, 0, x.dtype)
    if size == 1:
        step = 1
    last = start + (size - 1) * step
    if size < 0 or not (0 <= start < x.shape[axis] and 0 <= last < x.shape[axis]):
        raise ValueError(f"{size} elements from {start} in steps of {step} leave axis {axis} of {x}")
    if shape == x.shape and step == 1:
        return x
    if x.op == "full":
        return make("full", (), shape, x.dtype, **x.attrs)
    if x.op == "slice" and x.attrs["axis"] == axis:
        first, stride = x.attrs["start"], x.attrs["step"]
        return narrow(x.inputs[0], axis, first + start * stride, size, step * stride)
    is_range_of_concat = x.op == "concat" and x.attrs["axis"] == axis and step == 1
    if is_range_of_concat and (direct := _from_one_piece(x, axis, start, start + size)):
        return direct
    return make("slice", (x,), shape, x.dtype, axis=axis, start=start, step=step)


def _from_one_piece(whole: Node, axis: int, start: int, stop: int) -> Node | None:
    """A range of a concatenation, made from its pieces, if all of them but one are padding."""
    edges = [0, *itertools.accumulate(piece.shape[axis] for piece in whole.inputs)]
    touched = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
    if sum(whole.inputs[i].op != "full" for i in touched) > 1:
        return None
    parts = []
    for i in touched:
        low, high = max(start, edges[i]), min(stop, edges[i + 1])
        parts.append(narrow(whole.inputs[i], axis, low - edges[i], high - low))
    return concat(parts, axis)


def select(x: Node, axis: int, position: int) -> Node:
    return reshape(narrow(x, axis, position % x.shape[axis], 1), resized(x.shape, axis))


def flip(x: Node, axis: int) -> Node:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def window(x: Node, axis: int, size: int, stride: int = 1, dilation: int = 1) -> Node:
    """Sliding windows: `axis` becomes two, of which the first counts windows and the second their taps."""
    axis %= x.rank
    count = (x.shape[axis] - dilation * (size - 1) - 1) // stride + 1
    if count < 1:
        raise ValueError(f"a window of {size} does not fit axis {axis} of {x}")
    shape = resized(x.shape, axis, count, size)
    if size == 1:
        return reshape(narrow(x, axis, 0, count, stride), shape)
    if count == 1 or (stride == size and dilation == 1):
        return reshape(narrow(x, axis, 0, count * size, dilation), shape)
    return make("window", (x,), shape, x.dtype, axis=axis, stride=stride, dilation=dilation)


def concat(pieces: Sequence[Node], axis: int) -> Node:
    axis %= pieces[0].rank
    if len({(resized(x.shape, axis), x.dtype) for x in pieces}) != 1:
        raise ValueError(f"cannot concatenate {pieces} along axis {axis}")
    pieces = [x for x in pieces if x.shape[axis]] or pieces[:1]
    shape = resized(pieces[0].shape, axis, sum(x.shape[axis] for x in pieces))
    return pieces[0] if len(pieces) == 1 else make("concat", pieces, shape, pieces[0].dtype, axis=axis)


def stack(pieces: Sequence[Node], axis: int = 0) -> Node:
    return concat([unsqueeze(x, axis) for x in pieces], axis)


def pad(x: Node, axis: int, before: int, after: int, value: Scalar = 0) -> Node:
    """Negative amounts cut."""
    low, high = (full(resized(x.shape, axis, max(n, 0)), value, x.dtype) for n in (before, after))
    start, size = max(-before, 0), x.shape[axis] + before + after
    if before <= 0 and start + size <= x.shape[axis]:
        return narrow(x, axis, start, size)
    return narrow(concat([low, x, high], axis), axis, start, size)


def lowest(dtype: torch.dtype) -> Scalar:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Scalar:
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def identity_of(reduction: str, dtype: torch.dtype) -> Scalar:
    if reduction == "sum":
        return 0
    return lowest(dtype) if reduction == "max" else highest(dtype)


def reduce(op: str, x: Node, axes: Sequence[int] | None = None, keepdims: bool = True) -> Node:
    """`op` is "sum", "max" or "min", over all axes by default. Tied extremes share the gradient."""
    if x.dtype == torch.bool:
        return cast(reduce(op, cast(x, torch.int32), axes, keepdims), torch.bool)
    chosen = set(range(x.rank)) if axes is None else {axis % x.rank for axis in axes}
    shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
    if x.size == 0:
        x = full(shape, identity_of(op, x.dtype), x.dtype)
    elif longer_than_one := tuple(axis for axis in sorted(chosen) if x.shape[axis] > 1):
        x = make(op, (x,), shape, x.dtype, axes=longer_than_one)
    return x if keepdims else reshape(x, [size for axis, size in enumerate(shape) if axis not in chosen])


def sum_to(x: Node, shape: Sequence[int]) -> Node:
    """The transpose of a broadcast from `shape`."""
    x = reduce("sum", x, range(x.rank - len(shape)), keepdims=False)
    return reduce("sum", x, [axis for axis, size in enumerate(shape) if size == 1])


def mean(x: Node, axes: Sequence[int] | None = None, keepdims: bool = True) -> Node:
    count = x.size if axes is None else math.prod(x.shape[axis] for axis in axes)
    return cast(reduce("sum", widened(x), axes, keepdims) / count, x.dtype)


def conjunction(conditions: Iterable[Node | None]) -> Node | None:
    """Where all of them are true. None stands for a condition that is true everywhere."""
    given = [x for x in conditions if x]
    return functools.reduce(operator.and_, given) if given else None


def every(condition: Node) -> Node:
    """A scalar: whether all elements are true."""
    return ~reduce("sum", ~condition, keepdims=False)


def matmul(a: Node, b: Node) -> Node:
    """NumPy's matmul. The primitive itself takes matrices with equal batch axes."""
    if a.rank == 1:
        product = matmul(unsqueeze(a, 0), b)
        return reshape(product, resized(product.shape, -2 if b.rank > 1 else -1))
    if b.rank == 1:
        return reshape(matmul(a, unsqueeze(b, 1)), a.shape[:-1])
    if a.shape[-1] != b.shape[-2] or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a} by {b}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if a.size == 0 or b.size == 0:
        return full(shape, 0, a.dtype)
    if not a.dtype.is_floating_point:
        return reduce("sum", unsqueeze(a, -1) * unsqueeze(b, -3), [-2], keepdims=False)
    if batch and math.prod(b.shape[:-2]) == 1:  # every matrix meets the same `b`, so they are one tall matrix
        rows = reshape(a, (a.size // a.shape[-1], a.shape[-1]))
        return reshape(matmul(rows, reshape(b, b.shape[-2:])), shape)
    return make("matmul", [broadcast(x, batch + x.shape[-2:]) for x in (a, b)], shape, a.dtype)


def gather(x: Node, index: Node, axis: int) -> Node:
    """`torch.gather`, with `index` broadcast over the other axes of `x`.

    Positions are clamped to the axis, so that no kernel reads out of bounds. Report bad ones with a `Check`.
    """
    axis %= x.rank
    index = broadcast(index, resized(x.shape, axis, index.shape[axis]))
    return make("gather", (x, index), index.shape, x.dtype, axis=axis)


def index_column(gathered: Node) -> Node | None:
    """A gather's positions before they were broadcast, if they vary along the gathered axis alone."""
    axis, index = gathered.attrs["axis"], behind_broadcast(gathered.inputs[1])
    return index if index.size == index.shape[axis] == gathered.shape[axis] else None


def take(x: Node, index: Node, axis: int) -> Node:
    """`numpy.take`: `axis` is replaced by the axes of `index`. Positions are clamped."""
    column = reshape(index, resized((1,) * x.rank, axis, index.size))
    return reshape(gather(x, column, axis), resized(x.shape, axis, *index.shape))


def scatter_add(base: Node, index: Node, values: Node, axis: int) -> Node:
    """`torch.scatter_add`, where `values` spans the other axes of `base`. Positions are clamped."""
    if resized(values.shape, axis) != resized(base.shape, axis) or values.dtype != base.dtype:
        raise ValueError(f"cannot scatter {values} into {base} along axis {axis}")
    if values.size == 0:
        return base
    inputs = (base, broadcast(index, values.shape), values)
    return make("scatter_add", inputs, base.shape, base.dtype, axis=axis % base.rank)


def stop_gradient(x: Node) -> Node:
    if x.op in ("full", "constant", "stop_gradient") or not x.dtype.is_floating_point:
        return x
    return make("stop_gradient", (x,), x.shape, x.dtype)


def several(op: str, inputs: Sequence[Node], types: Sequence[Type], **attrs: Any) -> list[Node]:
    """A node with several results has no type of its own, and is read through `get` nodes."""
    source = make(op, inputs, (), torch.bool, types=tuple(types), **attrs)
    return [result(source, i) for i in range(len(types))]


def call(
    target: str | Callable[..., Any] | Routine,
    inputs: Sequence[Node],
    types: Sequence[Type],
    args: tuple[Any, ...],
    kwargs: tuple[tuple[str, Any], ...] = (),
    *,
    fallible: bool = True,
) -> list[Node]:
    """A call into torch, which has no gradient. Its results are the tensors that it returns, flattened.

    `target` is an op's name, such as "aten.cumsum.default", or a hashable function. It must not write to its
    arguments, in which lists are tuples and `Slot(i)` is `inputs[i]`. It runs on the device of the step:
    a `device` keyword is replaced by that. No state is written until every `fallible` call has returned.
    """
    return several("call", inputs, types, target=target, args=args, kwargs=kwargs, fallible=fallible)


def custom_gradient(
    values: Sequence[Node], sources: Sequence[Node], saved: Sequence[Node], backward: Body
) -> list[Node]:
    """`values`, differentiated by `backward(*saved, *cotangents of values)`: one gradient for each source."""
    passes_gradients_on = backward.results == backward.params
    if passes_gradients_on and list(values) == [stop_gradient(x) for x in sources]:
        return list(sources)
    types = [(x.shape, x.dtype) for x in values]
    return several("custom_gradient", [*values, *sources, *saved], types, backward=backward)


def with_gradient_of(value: Node, surrogate: Node) -> Node:
    """`value`, differentiated as if it were `surrogate`, which is never computed."""
    if not value.dtype.is_floating_point or value is surrogate:
        return value
    cotangent = param(0, value.shape, value.dtype)
    return custom_gradient([stop_gradient(value)], [surrogate], [], Body((cotangent,), (cotangent,)))[0]


def scan(
    step: Callable[[list[Node], list[Node]], Sequence[Node]],
    initial: Sequence[Node],
    sequences: Sequence[Node],
    length: int,
    reverse: bool = False,
) -> list[Node]:
    """Runs `step(carries, items)` along the first axis of `sequences`. Scans do not nest.

    `step` returns the next carries and then any other values, and may use nodes from outside. Each result
    is stacked by position in the sequence. A carry's stack has one more entry, its initial value: that comes
    first, or last when `reverse`.
    """
    numbers = itertools.count()
    carries = [param(next(numbers), x.shape, x.dtype) for x in initial]
    items = [param(next(numbers), x.shape[1:], x.dtype) for x in sequences]
    asked = list(step(list(carries), list(items)))
    varying, outside = _split_by_dependence(asked, [*carries, *items])
    # The gradient reads costly values back, so they are results too. One that nothing reads is never stored.
    for_gradient = [x for x in worth_keeping(asked) if x in varying and x not in asked]
    # Broadcasts stay inside, so that what is hoisted is never larger than its source.
    hoisted = [x for x in dict.fromkeys(map(behind_broadcast, outside)) if x.op != "full"]
    invariants = {x: param(next(numbers), x.shape, x.dtype) for x in hoisted}
    results = substitute([*asked, *for_gradient], invariants)
    loop = Scan(
        carries=tuple(map(Carry, initial, carries, results)),
        sequences=tuple(map(ScanInput, sequences, items)),
        invariants=tuple(itertools.starmap(ScanInput, invariants.items())),
        outputs=tuple(results[len(carries) :]),
        length=length,
        reverse=bool(reverse),
    )
    return [loop.stack(x) for x in loop.results[: len(asked)]]


def _split_by_dependence(results: Sequence[Node], params: Sequence[Node]) -> tuple[set[Node], list[Node]]:
    """The nodes that depend on `params`, and the other nodes that are their inputs or are results."""
    varying = set(params)
    outside: list[Node] = []
    for node in toposort(results):
        if any(x in varying for x in node.inputs):
            varying.add(node)
            outside += [x for x in node.inputs if x not in varying]
    outside += [x for x in results if x not in varying]
    return varying, outside


def worth_keeping(results: Sequence[Node]) -> list[Node]:
    """The values of a loop's body that its gradient reads back. It computes pointwise ops again."""
    nodes = toposort(results)
    users, kept = users_of(nodes), []
    for x in nodes:
        if not x.inputs or x.op in _RECOMPUTED or x.op in TUPLES:
            continue
        # If no gradient reads this value, and only one op does, it is enough to keep that op's result.
        while len(users[x]) == 1 and OPS[users[x][0].op].gradient_needs_no_input:
            x = users[x][0]
        kept.append(x)
    return list(dict.fromkeys(kept))
