"""Local rewrites of a graph of primitives. None changes what NaN or infinity does.

Permutes and broadcasts move towards the outputs. So work is done before a value is repeated, and in the
layout that its producer chose, and the permutes between two channels-last layers meet and cancel.
"""

import dataclasses
import math
from collections.abc import Iterator

import torch

from . import interpreter, ops
from .ir import HALVES, Graph, Node, apply, make
from .op_table import COMPARISONS, MAPS, REDUCTIONS
from .scan import Scan

_PATTERN_OPS = COMPARISONS | {"where", "cast"}
_DEEPEST_PATTERN = 3  # ops


def simplify(graph: Graph) -> Graph:
    graph = graph.rewritten(_simplified)
    updates = {name: value for name, value in graph.updates.items() if value is not graph.inputs[name]}
    checks = tuple(check for check in graph.checks if not _is(check.holds, True))
    return dataclasses.replace(graph, updates=updates, checks=checks)


def _simplified(node: Node) -> Node:
    gathers_from_nothing = node.op == "gather" and node.inputs[0].size == 0  # every index is out of range
    if node.size == 0 or gathers_from_nothing:
        return ops.zeros_like(node)
    if node.op in MAPS:
        return _map(node)
    if node.op in REDUCTIONS:
        return _reduce(node.op, node.inputs[0], node.attrs["axes"])
    match node.op:
        case "reshape":
            return _reshape(node.inputs[0], node.shape)
        case "broadcast":
            return ops.broadcast(node.inputs[0], node.shape)
        case "permute":
            return _permute(node.inputs[0], node.attrs["order"])
        case "slice":
            axis, start, step = (node.attrs[key] for key in ("axis", "start", "step"))
            return _narrow(node.inputs[0], axis, start, node.shape[axis], step)
        case "concat":
            return _concat(node)
        case "get" if node.inputs[0].op == "scan":
            return _scan_result(node)
    return node


def _is(x: Node, value: float) -> bool:
    return x.op == "full" and x.attrs["value"] == value


def _is_positive(x: Node) -> bool:
    return x.op == "full" and x.attrs["value"] > 0


def _remade(node: Node, inputs: list[Node]) -> Node:
    """A pointwise op again, on inputs of another shape."""
    return _map(ops.cast(inputs[0], node.dtype) if node.op == "cast" else apply(node.op, *inputs))


def _scalar(x: Node) -> Node:
    """One element of a `full`."""
    return make("full", (), (), x.dtype, **x.attrs)


def _map(node: Node) -> Node:
    if node.op not in MAPS:
        return node
    if all(x.op == "full" for x in node.inputs):
        on_scalars = make(node.op, [_scalar(x) for x in node.inputs], (), node.dtype)
        return ops.broadcast(interpreter.folded(on_scalars), node.shape)
    full_sized = [x for x in node.inputs if not x.is_repetition]
    if not full_sized:  # f(broadcast(x)) = broadcast(f(x))
        small = [_scalar(x) if x.op == "full" else x.inputs[0] for x in node.inputs]
        if ops.broadcast_shapes(*(x.shape for x in small)) != node.shape:
            return ops.broadcast(_remade(node, small), node.shape)
    laid_out = [x for x in full_sized if not _is_pattern(x)]
    if order := _common_order(laid_out):  # f(permute(x)) = permute(f(x))
        unpermuted = [_permute(x, ops.inverse(order)) for x in node.inputs]
        return ops.permute(_remade(node, unpermuted), order)
    return _algebra(node)


def _algebra(node: Node) -> Node:
    a, b = node.inputs[0], node.inputs[-1]
    match node.op:
        case "add" if _is(a, 0):  # 0 + x = x
            return b
        case "mul" if _is(a, 1):  # 1 * x = x
            return b
        case "add" | "sub" if _is(b, 0):  # x + 0 = x - 0 = x
            return a
        case "mul" | "div" | "pow" if _is(b, 1):  # x * 1 = x / 1 = x ** 1 = x
            return a
        case "div" if a.op == "cast" and a.inputs[0].dtype == torch.bool and _is_positive(b):
            return ops.where(a.inputs[0], _map(ops.full(b.shape, 1, b.dtype) / b), 0)  # dropout's scaled mask
        case "div" if _has_exact_reciprocal(b):  # x / 2^n = x * 2^-n
            return a * (1 / b.attrs["value"])
        case "pow" if b.op == "full":
            return _power(a, b.attrs["value"]) or node
        case "neg" if a.op == "neg":  # --x = x
            return a.inputs[0]
        case "cast" if _undoes_widening(node):  # half(float(x)) = x
            return a.inputs[0]
        case "where" if a.op == "full":
            return node.inputs[1] if a.attrs["value"] else b
        case "and" if node.dtype == torch.bool and (_is(a, True) or _is(b, True)):  # true & x = x
            return b if _is(a, True) else a
    return node


def _undoes_widening(cast: Node) -> bool:
    wide = cast.inputs[0]
    is_widened = wide.op == "cast" and wide.dtype == torch.float32 and wide.inputs[0].dtype in HALVES
    return is_widened and cast.dtype == wide.inputs[0].dtype


def _has_exact_reciprocal(x: Node) -> bool:
    if x.op != "full" or x.dtype not in (torch.float32, torch.float64):
        return False
    mantissa, exponent = math.frexp(x.attrs["value"])
    return mantissa == 0.5 and abs(exponent) < 64


def _power(x: Node, exponent: float) -> Node | None:
    """The exponents that PyTorch, too, computes without `pow`."""
    match exponent:
        case 0:
            return ops.full(x.shape, 1, x.dtype)
        case 0.5:
            return apply("sqrt", x)
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case -0.5 | -1 | -2:
            power = _power(x, -exponent)
            return power and 1 / power
    return None


def _common_order(nodes: list[Node]) -> tuple[int, ...] | None:
    """The order by which all of `nodes` are permutes, if they are."""
    orders = {x.attrs["order"] if x.op == "permute" else None for x in nodes}
    return orders.pop() if len(orders) == 1 else None


def _is_pattern(x: Node, depth: int = _DEEPEST_PATTERN) -> bool:
    """Whether it only selects among repetitions, as a one-hot gradient does. Then any layout suits it."""
    if x.is_repetition:
        return True
    return depth > 0 and x.op in _PATTERN_OPS and all(_is_pattern(y, depth - 1) for y in x.inputs)


def _permute(x: Node, order: tuple[int, ...] | list[int]) -> Node:
    if x.op == "broadcast":
        return ops.broadcast(_permute(x.inputs[0], order), [x.shape[axis] for axis in order])
    if x.op in MAPS and _is_pattern(x):
        return _remade(x, [_permute(y, order) for y in x.inputs])
    return ops.permute(x, order)


def _reshape(x: Node, shape: tuple[int, ...]) -> Node:
    if x.op == "broadcast" and x.inputs[0].size == 1:
        return ops.broadcast(ops.reshape(x.inputs[0], ()), shape)
    if x.op == "reshape":
        x = x.inputs[0]
    if x.shape != shape and x.op != "full" and _is_pattern(x) and _squeezed(x.shape) == _squeezed(shape):
        return _with_other_unit_axes(x, shape)
    if x.op == "permute" and x.shape != shape and (moved := _reshaped_before_permute(x, shape)):
        return moved
    return ops.reshape(x, shape)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _with_other_unit_axes(pattern: Node, shape: tuple[int, ...]) -> Node:
    if pattern.op != "broadcast":
        return _remade(pattern, [_reshape(x, shape) for x in pattern.inputs])
    (source,) = pattern.inputs
    sizes = (own for own, size in zip(source.shape, pattern.shape) if size != 1)
    return ops.broadcast(_reshape(source, tuple(1 if size == 1 else next(sizes) for size in shape)), shape)


def _reshaped_before_permute(x: Node, shape: tuple[int, ...]) -> Node | None:
    """reshape(permute(y)) = permute(reshape(y)), if the axes that merge are neighbours in y as well."""
    source, order = x.inputs[0], x.attrs["order"]
    places: list[tuple[int, int]] = []  # each new axis, after the axis of `source` at which its run starts
    for old_axes, new_axes in _regrouping(x.shape, shape):
        first = order[old_axes[0]]
        if [order[axis] for axis in old_axes] != list(range(first, first + len(old_axes))):
            return None
        places += [(first, axis) for axis in new_axes]
    if len(places) < len(shape):  # it is not clear where in memory a new last axis of size one belongs
        return None
    in_memory = [axis for _, axis in sorted(places)]
    return ops.permute(ops.reshape(source, [shape[axis] for axis in in_memory]), ops.inverse(in_memory))


def _regrouping(old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements in two shapes of one size."""
    old_start = new_start = 0
    while old_start < len(old) and new_start < len(new):
        old_end, new_end = old_start + 1, new_start + 1
        while (excess := math.prod(old[:old_end]) - math.prod(new[:new_end])) != 0:
            old_end, new_end = (old_end, new_end + 1) if excess > 0 else (old_end + 1, new_end)
        yield range(old_start, old_end), range(new_start, new_end)
        old_start, new_start = old_end, new_end


def _reduce(op: str, x: Node, axes: tuple[int, ...]) -> Node:
    if x.op == "permute":
        order = x.attrs["order"]
        return ops.permute(ops.reduce(op, x.inputs[0], [order[axis] for axis in axes]), order)
    if x.op == "full":
        count = math.prod(x.shape[axis] for axis in axes) if op == "sum" else 1
        return ops.full(ops.reduce(op, x, axes).shape, x.attrs["value"] * count, x.dtype)
    return ops.reduce(op, x, axes)


def _narrow(x: Node, axis: int, start: int, size: int, step: int) -> Node:
    if x.op == "permute":
        order = x.attrs["order"]
        return ops.permute(_narrow(x.inputs[0], order[axis], start, size, step), order)
    if x.op == "broadcast" and x.inputs[0].shape[axis] == 1:
        return ops.broadcast(x.inputs[0], ops.resized(x.shape, axis, size))
    return ops.narrow(x, axis, start, size, step)


def _concat(node: Node) -> Node:
    axis, first = node.attrs["axis"], node.inputs[0]
    if first.op == "full" and all(_is(x, first.attrs["value"]) for x in node.inputs):
        return ops.full(node.shape, first.attrs["value"], node.dtype)
    if order := _common_order([x for x in node.inputs if x.op != "full"]):
        unpermuted = [_permute(x, ops.inverse(order)) for x in node.inputs]
        return ops.permute(ops.concat(unpermuted, order[axis]), order)
    return node


def _scan_result(node: Node) -> Node:
    """An output that an earlier result also stacks, such as a carry, is read from that one's stack."""
    scan = Scan.of(node.inputs[0])
    own = scan.results[node.attrs["position"]]
    first = next(x for x in scan.results if x.value is own.value)
    if own.carry or first is own:
        return node
    return ops.narrow(scan.stack(first), 0, first.offset, scan.length)
