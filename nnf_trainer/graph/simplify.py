"""Local rewrites of a graph of primitives. None changes what NaN or infinity does.

Permutes and broadcasts move towards the outputs. So work is done before a value is repeated, and in the
layout that its producer chose, and the permutes between two channels-last layers meet and cancel.
"""

import dataclasses
import math

import torch

from . import interpreter, ops
from .ir import MAPS, REDUCTIONS, Graph, Node, apply, make


def simplify(graph: Graph) -> Graph:
    graph = graph.rewritten(_simplified)
    updates = {name: value for name, value in graph.updates.items() if value is not graph.inputs[name]}
    checks = tuple(check for check in graph.checks if not _is(check.holds, True))
    return dataclasses.replace(graph, updates=updates, checks=checks)


def _simplified(node: Node) -> Node:
    if node.size == 0 or (node.op == "gather" and node.inputs[0].size == 0):  # every index is out of range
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


def _remade(node: Node, inputs: list[Node]) -> Node:
    """A pointwise op again, on inputs of another shape."""
    return _map(ops.cast(inputs[0], node.dtype) if node.op == "cast" else apply(node.op, *inputs))


def _map(node: Node) -> Node:
    if node.op not in MAPS:
        return node
    varied = [x for x in node.inputs if x.op not in ("full", "broadcast")]
    if all(x.op == "full" for x in node.inputs):
        scalars = [make("full", (), (), x.dtype, **x.attrs) for x in node.inputs]
        return ops.broadcast(interpreter.folded(make(node.op, scalars, (), node.dtype)), node.shape)
    if not varied:
        small = [x.inputs[0] if x.inputs else make("full", (), (), x.dtype, **x.attrs) for x in node.inputs]
        if ops.broadcast_shapes(*(x.shape for x in small)) != node.shape:
            return ops.broadcast(_remade(node, small), node.shape)
    if order := _common_order(varied):
        return ops.permute(_remade(node, [_permute(x, ops.inverse(order)) for x in node.inputs]), order)
    return _algebra(node)


def _algebra(node: Node) -> Node:
    a, b = node.inputs[0], node.inputs[-1]
    match node.op:
        case "add" | "mul" if _is(a, node.op == "mul"):  # 0 + x = 1 * x = x
            return b
        case "add" | "sub" | "mul" | "div" | "pow" if _is(b, node.op not in ("add", "sub")):
            return a
        case "div" if b.op == "full" and b.dtype in (torch.float32, torch.float64):
            mantissa, exponent = math.frexp(b.attrs["value"])  # x / 2^n = x * 2^-n, exactly
            return a * (1 / b.attrs["value"]) if mantissa == 0.5 and abs(exponent) < 64 else node
        case "pow" if b.op == "full":
            return _power(a, b.attrs["value"]) or node
        case "neg" if a.op == "neg":
            return a.inputs[0]
        case "where" if a.op == "full":
            return node.inputs[1] if a.attrs["value"] else b
        case "and" if node.dtype == torch.bool and (_is(a, True) or _is(b, True)):
            return b if _is(a, True) else a
    return node


def _power(x: Node, exponent: float) -> Node | None:
    """The exponents that PyTorch, too, computes without `pow`."""
    if exponent < 0:
        return 1 / power if exponent >= -2 and (power := _power(x, -exponent)) else None
    return {0: ops.full(x.shape, 1, x.dtype), 0.5: apply("sqrt", x), 1: x, 2: x * x, 3: x * x * x}.get(
        exponent
    )


def _common_order(nodes: list[Node]) -> tuple[int, ...] | None:
    orders = {x.attrs["order"] if x.op == "permute" else None for x in nodes}
    return orders.pop() if len(orders) == 1 else None


def _permute(x: Node, order: tuple[int, ...] | list[int]) -> Node:
    if x.op == "broadcast":
        return ops.broadcast(_permute(x.inputs[0], order), [x.shape[axis] for axis in order])
    return ops.permute(x, order)


def _reshape(x: Node, shape: tuple[int, ...]) -> Node:
    if x.op == "broadcast" and x.inputs[0].size == 1:
        return ops.broadcast(ops.reshape(x.inputs[0], ()), shape)
    return ops.reshape(x, shape)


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
        return ops.permute(
            ops.concat([_permute(x, ops.inverse(order)) for x in node.inputs], order[axis]), order
        )
    return node


def _scan_result(node: Node) -> Node:
    """A result that is also a carry is read from the carry's stack."""
    scan, position = node.inputs[0], node.attrs["position"]
    results, carries = scan.attrs["body"].results, scan.attrs["carries"]
    first = results.index(results[position])
    if position < carries or first == position:
        return node
    start = int(first < carries and not scan.attrs["reverse"])
    return ops.narrow(ops.result(scan, first), 0, start, scan.attrs["length"])
