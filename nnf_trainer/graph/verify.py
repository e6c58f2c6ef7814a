"""Checks what every pass may assume of a graph, and that each node is what `op_table` says of its op."""

from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch

from .calls import Routine
from .convolution import Geometry
from .ir import Body, Data, Graph, Node, is_defined_on, toposort
from .op_table import COMPARISONS, MAPS, OPS, TUPLES, VIEWS, AttrType
from .scan import Scan


def _is_axis(value: Any, node: Node) -> bool:
    return isinstance(value, Integral) and value in range(node.inputs[0].rank)


def _are_axes(value: Any, node: Node) -> bool:
    return isinstance(value, tuple) and all(_is_axis(axis, node) for axis in value)


def _are_types(value: Any, node: Node) -> bool:
    return isinstance(value, tuple) and all(
        isinstance(shape, tuple) and isinstance(dtype, torch.dtype) for shape, dtype in value
    )


# Whether a value suits an attribute of a node.
ATTRIBUTE_TESTS: Mapping[AttrType, Callable[[Any, Node], bool]] = {
    AttrType.BOOL: lambda value, node: isinstance(value, bool),
    AttrType.INT: lambda value, node: isinstance(value, Integral),
    AttrType.NUMBER: lambda value, node: isinstance(value, Real),
    AttrType.TEXT: lambda value, node: isinstance(value, str),
    AttrType.AXIS: _is_axis,
    AttrType.AXES: _are_axes,
    AttrType.TUPLE: lambda value, node: isinstance(value, tuple),
    AttrType.TYPES: _are_types,
    AttrType.DATA: lambda value, node: isinstance(value, Data),
    AttrType.BODY: lambda value, node: isinstance(value, Body),
    AttrType.GEOMETRY: lambda value, node: isinstance(value, Geometry),
    AttrType.TARGET: lambda value, node: isinstance(value, str | Routine) or callable(value),
}


def _malformed(problem: str) -> AssertionError:
    return AssertionError(f"malformed graph: {problem}")


def _same_type(a: Node, b: Node) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def verify_graph(graph: Graph) -> None:
    _verify_scope(graph.roots, set(graph.inputs.values()))
    for name, value in graph.updates.items():
        if not _same_type(value, graph.inputs[name]):
            raise _malformed(f"{name!r} is updated with {value}")
    for check in graph.checks:
        if (check.holds.size, check.holds.dtype) != (1, torch.bool):
            raise _malformed(f"a check tests {check.holds}")


def _verify_scope(roots: Sequence[Node], arguments: Collection[Node]) -> None:
    """`arguments` are a graph's inputs, or a body's parameters."""
    for node in toposort(roots):
        _verify_signature(node)
        _verify_types(node)
        if node.op == "input" and node not in arguments:
            raise _malformed(f"the input {node.attrs} is not declared")
        if node.op == "param" and node not in arguments:
            raise _malformed("a body's parameter is used outside it")
        if node.op == "scan":
            _verify_scan(Scan.of(node))


def _verify_signature(node: Node) -> None:
    spec = OPS.get(node.op)
    if spec is None:
        raise _malformed(f"{node.op!r} is not in the table of ops")
    if not spec.takes(len(node.inputs)):
        raise _malformed(f"{node} has {len(node.inputs)} inputs")
    if missing := spec.attrs.keys() - node.attrs.keys():
        raise _malformed(f"{node} lacks the attribute {min(missing)!r}")
    for name, value in node.attrs.items():
        expected = spec.attrs.get(name) or spec.optional_attrs.get(name)
        if expected is None:
            raise _malformed(f"{node} has the unknown attribute {name!r}")
        if not ATTRIBUTE_TESTS[expected](value, node):
            raise _malformed(f"{node} has {name}={value!r}, which is no valid {expected.name.lower()}")


def _verify_types(node: Node) -> None:
    if not is_defined_on(node.op, node.dtype):
        raise _malformed(f"{node.op} is not defined on {node.dtype}")
    if node.op == "get":
        _verify_get(node)
    elif any(x.op in TUPLES for x in node.inputs):
        raise _malformed(f"{node} reads a node with several results")
    elif node.op in MAPS:
        _verify_map(node)
    elif node.op in VIEWS and node.dtype != node.inputs[0].dtype:
        raise _malformed(f"{node} is a view of {node.inputs[0]}")


def _verify_get(node: Node) -> None:
    source, position = node.inputs[0], node.attrs["position"]
    types = source.attrs["types"] if source.op in TUPLES else ()
    if not 0 <= position < len(types) or tuple(types[position]) != (node.shape, node.dtype):
        raise _malformed(f"{node} is not result {position} of {source}")


def _verify_map(node: Node) -> None:
    if any(x.shape != node.shape for x in node.inputs):
        raise _malformed(f"{node} has inputs of other shapes")
    if node.op == "cast":
        return
    values = node.inputs[1:] if node.op == "where" else node.inputs
    dtype = values[0].dtype if node.op in COMPARISONS else node.dtype
    if any(x.dtype != dtype for x in values):
        raise _malformed(f"{node} has inputs of other dtypes")


def _verify_scan(scan: Scan) -> None:
    for carry in scan.carries:
        if not (_same_type(carry.source, carry.param) and _same_type(carry.successor, carry.param)):
            raise _malformed(f"a scan's carry goes from {carry.source} to {carry.successor}")
    for sequence in scan.sequences:
        if sequence.source.shape != (scan.length, *sequence.param.shape):
            raise _malformed(f"a scan of {scan.length} steps runs along {sequence.source}")
    _verify_scope(scan.body.results, set(scan.body.params))
