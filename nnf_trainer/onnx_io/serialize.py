"""Writes the graph of `values` as an ONNX model."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import helper

from ..errors import UnsupportedError
from ..graph.ir import Data
from . import domain
from .element_types import onnx_dtype, to_proto, value_info
from .notes import Note, write_note
from .values import OnnxNode, Value, toposort

OPSET, IR_VERSION = 21, 10  # the newest that onnxruntime-training reads


@dataclass(frozen=True)
class Subgraph:
    """A graph that is a node's attribute. It reads nothing but its `params` and constants."""

    params: Sequence[Value]
    nodes: Sequence[OnnxNode]
    results: Sequence[Value]


def to_model(
    inputs: Mapping[str, Value], outputs: Mapping[str, Value], checks: Sequence[OnnxNode] = ()
) -> onnx.ModelProto:
    return nodes_to_model(inputs, toposort([*checks, *(x.node for x in outputs.values())]), outputs)


def nodes_to_model(
    inputs: Mapping[str, Value], nodes: Sequence[OnnxNode], outputs: Mapping[str, Value]
) -> onnx.ModelProto:
    """A model of these nodes, which are in order. Its inputs may be the results of others."""
    writer = _Writer({*inputs, *outputs})
    graph = writer.graph("objective", inputs, nodes, outputs)
    graph.initializer.extend(writer.initializers.values())
    opsets = [helper.make_opsetid("", OPSET)]
    if any(node.op in domain.RULES for node in nodes):
        opsets.append(helper.make_opsetid(domain.DOMAIN, 1))
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name=domain.DOMAIN)


class _Writer:
    """Names the values of a model and its subgraphs, and gathers the constants that they share."""

    def __init__(self, reserved: set[str]) -> None:
        numbered = (f"%{n}" for n in itertools.count())
        self.names = (name for name in numbered if name not in reserved)
        self.initializers: dict[Hashable, onnx.TensorProto] = {}

    def graph(
        self, title: str, inputs: Mapping[str, Value], nodes: Iterable[OnnxNode], outputs: Mapping[str, Value]
    ) -> onnx.GraphProto:
        graph = onnx.GraphProto(name=title)
        graph.input.extend(_described(name, x) for name, x in inputs.items())
        graph.output.extend(_described(name, x) for name, x in outputs.items())
        scope = {x: name for name, x in inputs.items()}
        for node in nodes:
            if node.op not in ("Input", "Constant"):
                self._add_node(graph, node, scope)
        for name, x in outputs.items():
            graph.node.add(op_type="Identity", input=[self._name(x, scope)], output=[name])
        return graph

    def _add_node(self, graph: onnx.GraphProto, node: OnnxNode, scope: dict[Value, str]) -> None:
        """Appends `node`, and enters the names of its results in `scope`."""
        arguments = ["" if x is None else self._name(x, scope) for x in node.inputs]
        scope.update(zip(node.outputs, self.names))
        proto = graph.node.add(op_type=node.op, input=arguments, output=[scope[x] for x in node.outputs])
        name_of = functools.partial(self._name, scope=scope)
        for key, value in node.attrs.items():
            if isinstance(value, Note):
                write_note(proto, key, value.content, name_of)
                continue
            proto.attribute.append(self._attribute(key, value))
            if isinstance(value, float):  # the attribute keeps only single precision
                write_note(proto, key, value, name_of)
        if node.origin:
            proto.metadata_props.add(key="module", value=node.origin)
        if node.op in domain.RULES:
            proto.domain = domain.DOMAIN
            # ONNX cannot infer the types of an op that it does not know.
            graph.value_info.extend(_described(scope[x], x) for x in node.outputs)

    def _name(self, x: Value, scope: Mapping[Value, str]) -> str:
        if x in scope:
            return scope[x]
        if x.node.op != "Constant":
            cause = "a custom backward uses a value that depends on its own result or gradient"
            raise UnsupportedError(cause)
        data = x.node.attrs["data"]
        contents = data if isinstance(data, Data) else repr(data)  # text keeps 0.0 and -0.0 apart
        key = (contents, x.type)
        if key not in self.initializers:
            self.initializers[key] = _tensor(next(self.names), data, x.dtype)
        return self.initializers[key].name

    def _attribute(self, key: str, value: Any) -> onnx.AttributeProto:
        if isinstance(value, torch.dtype):
            value = onnx_dtype(value)
        elif isinstance(value, Subgraph):
            params = {name: x for x, name in zip(value.params, self.names)}
            results = {name: x for x, name in zip(value.results, self.names)}
            value = self.graph(key, params, value.nodes, results)
        return helper.make_attribute(key, value)


def _described(name: str, x: Value) -> onnx.ValueInfoProto:
    return value_info(name, *domain.as_real(x.type))


def _tensor(name: str, data: Any, dtype: torch.dtype) -> onnx.TensorProto:
    if isinstance(data, Data):
        tensor = data.tensor
    else:
        # A cast wraps or rounds a number that does not fit `dtype`, where `torch.tensor` would raise.
        is_real = isinstance(data, float) or dtype.is_floating_point
        widest = torch.float64 if is_real else torch.int64
        tensor = torch.tensor(data, dtype=widest, device="cpu").to(dtype)
    return to_proto(torch.view_as_real(tensor) if tensor.is_complex() else tensor, name)
