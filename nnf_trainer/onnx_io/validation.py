"""Finds the damage in a model that onnx's checker lets through, before the model is first called."""

import math

import onnx
from onnx import AttributeProto, TensorProto, helper

from .element_types import to_torch
from .importer import all_nodes

_POSITIVE = (
    *("strides", "dilations", "kernel_shape", "group", "hidden_size", "blocksize", "num_groups"),
    *("num_outputs", "q_num_heads", "kv_num_heads", "size"),
)
_PADDINGS = (b"", b"NOTSET", b"SAME_UPPER", b"SAME_LOWER", b"VALID")
_LARGEST_SETTING = 64  # elements of a tensor whose values may decide a shape


def validate(model: onnx.ModelProto) -> None:
    """Raises `ValueError` with the cause. The model has all its data, and no functions."""
    for node in all_nodes(model.graph):
        for attribute in node.attribute:
            _validate_attribute(f"{node.op_type} {node.name or node.output[0]!r}", attribute)
    for tensor in model.graph.initializer:
        _validate_data(tensor.name, tensor)
    try:
        onnx.shape_inference.infer_shapes(_outline(model), check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        raise ValueError(str(error)) from error


def _validate_attribute(node: str, attribute: AttributeProto) -> None:
    if attribute.type == AttributeProto.TENSOR:
        _validate_data(node, attribute.t)
    if attribute.name == "auto_pad" and attribute.s not in _PADDINGS:
        raise ValueError(f"the auto_pad of {node} is {attribute.s!r}")
    numbers = [attribute.i] if attribute.type == AttributeProto.INT else list(attribute.ints)
    if attribute.name in _POSITIVE and min(numbers, default=1) < 1:
        raise ValueError(
            f"the {attribute.name} of {node} must be positive, not {helper.get_attribute_value(attribute)}"
        )


def _validate_data(name: str, tensor: TensorProto) -> None:
    try:
        to_torch(tensor)
    except ValueError as error:
        raise ValueError(f"the data of {name!r} is damaged: {error}") from error


def _outline(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model without its weights' data or its recorded shapes, which tools often leave stale."""
    graph = model.graph
    small = [x for x in graph.initializer if math.prod(x.dims) <= _LARGEST_SETTING]
    inputs = {x.name: x for x in graph.input}
    inputs |= {x.name: helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer}
    outputs = [onnx.ValueInfoProto(name=x.name) for x in graph.output]
    outline = helper.make_graph(graph.node, graph.name, list(inputs.values()), outputs, small)
    return helper.make_model(outline, opset_imports=model.opset_import, ir_version=model.ir_version)
