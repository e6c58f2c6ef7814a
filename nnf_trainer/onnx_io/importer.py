"""Imports an ONNX model as a `Graph`, by applying each node's rule in turn."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto

from ..errors import UnsupportedError
from ..graph import ops
from ..graph.ir import Graph, Node, originating, toposort
from . import domain
from .element_types import to_torch, torch_dtype
from .notes import read_notes
from .opsets import CONVERTED_OPSETS, OLDEST_OPSET, REPLACED_OPS, STANDARD_DOMAINS, standard_opset, upgraded
from .rules import (
    activations,
    indexing,
    losses,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    resize,
    sampling,
    shapes,
    windows,
)
from .rules.context import Context

_RULE_FILES = (
    *(activations, indexing, losses, norms, pointwise, products),
    *(recurrent, reductions, resize, sampling, shapes, windows),
)
# A rule is a function with a capitalized name, which is that of its op.
STANDARD_RULES: dict[str, Callable[..., Node | Sequence[Node]]] = {
    name: rule
    for file in _RULE_FILES
    for name, rule in vars(file).items()
    if name[0].isupper() and inspect.isfunction(rule)
}
_TABLES = {**dict.fromkeys(STANDARD_DOMAINS, STANDARD_RULES), domain.DOMAIN: domain.RULES}
current_node = ContextVar("current_node", default="")  # the one that is being imported, for messages


def to_graph(model: onnx.ModelProto, inputs: Mapping[str, Node] | None = None) -> Graph:
    """The model's function, with its names. Initializers become constants.

    `inputs` says what the named inputs or initializers are. Other inputs must state their whole shape.
    If standard random ops need a seed, the graph has one more input, of int32[2], after the model's own.
    """
    require_rules(model)
    model = upgraded(model)
    given = dict(inputs or {})
    defaulted = {tensor.name for tensor in model.graph.initializer}
    for info in model.graph.input:
        if info.name not in given and info.name not in defaulted:
            given[info.name] = _placeholder(info)
    seed_name = "seed"
    while seed_name in given:
        seed_name += "_"
    seed = ops.placeholder(seed_name, (2,), torch.int32)

    is_ours = model.producer_name == domain.DOMAIN
    ctx = Context(standard_opset(model), ChainMap(dict(given)), _convert, seed, is_ours)
    outputs = dict(zip((info.name for info in model.graph.output), _convert(ctx, model.graph)))
    placeholders = {name: x for name, x in given.items() if x.op == "input"}
    graph = Graph(placeholders, outputs, checks=tuple(dict.fromkeys(ctx.checks)))
    if seed in toposort(graph.roots):
        return replace(graph, inputs={**placeholders, seed_name: seed})
    return graph


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes of a graph, and of the graphs inside them."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from all_nodes(attribute.g)


def require_rules(model: onnx.ModelProto, domains: Container[str] = _TABLES) -> None:
    """Raises one error that lists every op with no rule in `domains`."""
    opset = standard_opset(model)
    missing = set()
    for node in all_nodes(model.graph):
        is_standard = node.domain in STANDARD_DOMAINS
        will_be_converted = is_standard and opset in CONVERTED_OPSETS
        if will_be_converted and node.op_type in (*STANDARD_RULES, *REPLACED_OPS):
            continue
        if node.domain not in domains or node.op_type not in _TABLES[node.domain]:
            missing.add(f"{node.domain}.{node.op_type}".lstrip("."))
        elif is_standard and _predates_its_rule(node.op_type, opset):
            missing.add(f"{node.op_type} before opset {CONVERTED_OPSETS.start}")
    if missing:
        raise UnsupportedError(f"unsupported ONNX ops: {', '.join(sorted(missing))}")


def origin_of(node: onnx.NodeProto) -> str:
    """The module that the node came from, or else its own name."""
    return next((entry.value for entry in node.metadata_props if entry.key == "module"), node.name)


def _predates_its_rule(op: str, opset: int) -> bool:
    """Whether the op changed between `opset` and the oldest one that the rules know."""
    if opset >= OLDEST_OPSET:
        return False
    if not onnx.defs.has(op, OLDEST_OPSET):
        return True
    return onnx.defs.get_schema(op, OLDEST_OPSET).since_version > opset


def _placeholder(info: onnx.ValueInfoProto) -> Node:
    tensor = info.type.tensor_type
    has_stated_shape = tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    if not has_stated_shape:
        raise UnsupportedError(f"the input {info.name!r} is not a tensor of a stated shape")
    shape = [dim.dim_value for dim in tensor.shape.dim]
    return ops.placeholder(info.name, shape, torch_dtype(tensor.elem_type))


def _convert(ctx: Context, graph: onnx.GraphProto) -> list[Node]:
    """The outputs of `graph`. It goes on past a node that is refused, to list every cause at once."""
    scope = ctx.values.maps[0]
    for tensor in graph.initializer:
        if tensor.name not in scope:
            scope[tensor.name] = ops.constant(to_torch(tensor))
    problems: list[str] = []
    for node in graph.node:
        follows_a_refusal = bool(problems) and any(name and name not in ctx.values for name in node.input)
        if follows_a_refusal:
            continue
        label = f"{node.op_type} {node.name!r}" if node.name else node.op_type
        current_node.set(label)
        try:
            scope.update(zip(node.output, _apply_rule(ctx, node)))
        except UnsupportedError as error:
            problems.append(f"{label}: {error}")
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise ValueError(f"cannot import the ONNX node {label}: {error}") from error
    if problems:
        raise UnsupportedError("\n".join(dict.fromkeys(problems)))
    return [ctx.values[info.name] for info in graph.output]


def _apply_rule(ctx: Context, node: onnx.NodeProto) -> Sequence[Node]:
    rule = _TABLES[node.domain][node.op_type]
    inputs = [ctx.values[name] if name else None for name in node.input]
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = {
        attribute.name: _decoded(onnx.helper.get_attribute_value(attribute)) for attribute in node.attribute
    }
    if ctx.is_ours:
        attributes |= read_notes(node, ctx.values)
    try:
        with originating(origin_of(node)):
            results = rule(replace(ctx, outputs=len(node.output)), *inputs, **attributes)
    except TypeError:
        _require_fit(rule, [ctx, *inputs], attributes)
        raise
    results = [results] if isinstance(results, Node) else results
    uncomputed = [name for name in node.output[len(results) :] if name]  # an omitted output has no name
    if uncomputed:
        raise UnsupportedError(f"only {len(results)} of its outputs can be computed")
    return results


def _require_fit(
    rule: Callable[..., object], arguments: Sequence[object], attributes: Mapping[str, Any]
) -> None:
    """Refuses a node with an input or attribute that its rule does not take, so that none is ignored."""
    try:
        inspect.signature(rule).bind(*arguments, **attributes)
    except TypeError as error:
        raise UnsupportedError(f"this form is not supported ({error})") from None


def _decoded(value: Any) -> Any:
    """An attribute as rules take it."""
    match value:
        case list():
            return tuple(map(_decoded, value))
        case bytes():
            return value.decode()
        case float():
            # Other tools' files have only the float32. It is read as it prints, as 1e-5 and not as
            # 9.99999974e-6, which is the same float32. Our own models note the exact number.
            return float(str(np.float32(value)))
        case onnx.TensorProto():
            return to_torch(value)
    return value
