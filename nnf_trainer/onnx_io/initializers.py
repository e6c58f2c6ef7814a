"""Tells a file's weights from its other initializers. ONNX itself does not."""

import enum

import onnx
from onnx import TensorProto

from .element_types import to_torch
from .files import inlined
from .importer import all_nodes
from .provenance import Provenance

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
# For each op, the first of the inputs that configure it. A float there is a setting, and not a weight.
_FIRST_SETTING = {
    "Clip": 1,
    "Dropout": 1,
    "OneHot": 1,
    "Pad": 1,
    "Pow": 1,
    "Range": 0,
    "Resize": 1,
    "Upsample": 1,
}
_LEARNABLE_SETTINGS = ("Clip", "Pow")  # a bound or an exponent may have been a parameter


class Role(enum.Enum):
    """What an initializer is to a module."""

    WEIGHT = enum.auto()
    BUFFER = enum.auto()
    UNDECIDED = enum.auto()  # a scalar or a setting that may have been a weight or a buffer


def module_state(model: onnx.ModelProto) -> dict[str, Role]:
    """The initializers that a module should hold. The others are constants."""
    provenance = Provenance(model)
    fixed = set(provenance.fixed)
    settings: set[str] = set()
    constants: set[str] = set()
    for node in all_nodes(inlined(model).graph):
        if node.op_type in _FIRST_SETTING:
            found = node.input[_FIRST_SETTING[node.op_type] :]
            (settings if node.op_type in _LEARNABLE_SETTINGS else constants).update(found)
        if node.op_type == "BatchNormalization":
            fixed.update(node.input[3:])  # its mean and variance
    roles = {}
    for tensor in model.graph.initializer:
        if tensor.data_type not in _FLOATS or (name := tensor.name) in constants:
            continue
        if name in provenance.declared or name in provenance.derived:
            roles[name] = Role.WEIGHT
        elif tensor.dims and name not in settings:
            is_mask = bool(to_torch(tensor).isinf().any())
            roles[name] = Role.BUFFER if name in fixed or is_mask else Role.WEIGHT
        elif name in provenance.undecided:
            roles[name] = Role.UNDECIDED
    return roles


def separate_copies(graph: onnx.GraphProto) -> dict[str, str]:
    """Makes each Identity of a weight an initializer of its own, and returns the original of each.

    torch's older exporter writes equal weights in that way, though they should train apart.
    """
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type in _FLOATS}
    outputs = {info.name for info in graph.output}
    originals = {}
    for node in list(graph.node):
        if node.op_type != "Identity":
            continue
        original, copy = node.input[0], node.output[0]
        if original in weights and copy not in outputs:
            graph.initializer.append(weights[original])
            graph.initializer[-1].name = copy
            originals[copy] = original
            graph.node.remove(node)
    return originals
