"""Evaluates what a model computes from shapes, as for a `Reshape`, where some sizes are symbolic.

Values are NumPy arrays of Python objects, so that each element is a number or a symbolic size.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..graph import ops
from ..graph.interpreter import evaluate
from ..graph.ir import Node, SymbolicDim, make, toposort


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _equal(a: Any, b: Any) -> bool:
    """In this batch. `==` would tell whether two symbolic sizes are always equal."""
    return a - b == 0


_INTEGER_MAPS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "lt", "le")},
    "div": _truncated_quotient,
    "rem": lambda a, b: a - _truncated_quotient(a, b) * b,
    "eq": _equal,
    "ne": lambda a, b: not _equal(a, b),
    "abs": lambda x: -x if x < 0 else x,
    "maximum": max,
    "minimum": min,
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda x: x,
}
# Each takes the node, its operands, and its attributes as keywords.
_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "reshape": lambda node, x: x.reshape(node.shape),
    "permute": lambda node, x, order: x.transpose(order),
    "broadcast": lambda node, x: np.broadcast_to(x, node.shape),
    "slice": lambda node, x, axis, start, step: x.take(start + step * np.arange(node.shape[axis]), axis),
    "concat": lambda node, *pieces, axis: np.concatenate(pieces, axis),
    "gather": lambda node, x, index, axis: np.take_along_axis(
        x, index.astype(np.int64).clip(0, x.shape[axis] - 1), axis
    ),
    "sum": lambda node, x, axes: x.sum(axes, keepdims=True),
    "max": lambda node, x, axes: x.max(axes, keepdims=True),
    "min": lambda node, x, axes: x.min(axes, keepdims=True),
}
_SIZE_DTYPES = (torch.int64, torch.int32)


def _value(node: Node, operands: list[np.ndarray]) -> np.ndarray:
    """An op with no rule here is computed by torch, from plain sizes."""
    if node.op == "full":
        value = np.array(node.attrs["value"], object)
        if node.dtype not in _SIZE_DTYPES:  # a size stays symbolic only as an integer
            value = np.array(_tensor(value, node.dtype).item(), object)
        return np.broadcast_to(value, node.shape)
    if node.op in _MOVES:
        return _MOVES[node.op](node, *operands, **node.attrs)
    is_symbolic = any(isinstance(item, SymbolicDim) for x in operands for item in x.flat)
    if is_symbolic and node.op in _INTEGER_MAPS and (node.op != "cast" or node.dtype in _SIZE_DTYPES):
        return np.asarray(np.frompyfunc(_INTEGER_MAPS[node.op], len(operands), 1)(*operands), object)
    constants = [ops.constant(_tensor(operand, x.dtype)) for x, operand in zip(node.inputs, operands)]
    return _constant(make(node.op, constants, tuple(map(int, node.shape)), node.dtype, **node.attrs))


def _tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """Each symbolic size becomes a plain one, which makes its axis exact."""
    numbers = [x if isinstance(x, int | float) else int(x) for x in array.flat]
    return torch.tensor(numbers, dtype=dtype, device="cpu").view(array.shape)


def _has_symbolic_size(node: Node) -> bool:
    return any(isinstance(x, SymbolicDim) for x in (*node.shape, *node.attrs.values()))


def elements(x: Node) -> list[Any]:
    """The flattened value of a node that only constants and shapes decide."""
    values: dict[Node, np.ndarray] = {}
    for node in toposort([x]):
        if _has_symbolic_size(node) or any(operand in values for operand in node.inputs):
            operands = [values[y] if y in values else _constant(y) for y in node.inputs]
            values[node] = _value(node, operands)
    return list((values[x] if x in values else _constant(x)).flat)


def _constant(node: Node) -> np.ndarray:
    return np.array(evaluate([node])[0].tolist(), object).reshape(node.shape)
