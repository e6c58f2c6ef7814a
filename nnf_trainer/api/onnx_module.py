"""An ONNX file as an `nn.Module`."""

import functools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto
from torch import Tensor, nn

from ..graph import as_torch, ops
from ..graph.ir import Graph, Shape
from ..onnx_io.element_types import to_proto, to_torch, torch_dtype
from ..onnx_io.files import damaged, inlined, read_model, write_model
from ..onnx_io.importer import to_graph
from ..onnx_io.initializers import Role, module_state, separate_copies
from ..onnx_io.provenance import Provenance, listed
from ..support.notices import warn
from .onnx_sizes import Dim, graph_shape, import_symbolically

_Declared = tuple[str, torch.dtype, tuple[int | str, ...]]  # an input, whose symbolic sizes are text
_Signature = tuple[tuple[str, Shape, torch.dtype], ...]


def load_onnx(path: str | os.PathLike[str]) -> "OnnxModule":
    """The model in an ONNX file, as a module whose parameters are the file's weights.

    Raises `ValueError` for a damaged file, and `UnsupportedError` with a list of the ops that have no rule.
    Warns where the file shows that its weights may not be those of the module that was exported.
    """
    model, external = read_model(Path(path))
    copies = separate_copies(model.graph)
    external |= {copy for copy, original in copies.items() if original in external}
    doubts = list(Provenance(model).doubts(copies))
    module = OnnxModule(model, external)
    try:
        module._import_declared_shapes()
    except ValueError as error:
        raise damaged(Path(path), error) from error
    if frozen := [name for name, weight in module.named_parameters() if not weight.requires_grad]:
        doubts.append(
            f"it does not say whether {listed(frozen)} were parameters or buffers. "
            "They are frozen, and train once you call requires_grad_() on them"
        )
    for doubt in doubts:
        warn(f"{path} may not train as the original module would: {doubt}")
    return module


class OnnxModule(nn.Module):
    """Takes the file's inputs by position or by name, and returns its output, or a tuple of several."""

    def __init__(self, model: onnx.ModelProto, external: set[str]) -> None:
        super().__init__()
        graph = model.graph
        defaulted = {tensor.name for tensor in graph.initializer}
        self._inputs = tuple(_declared(info) for info in graph.input if info.name not in defaulted)
        self._external = frozenset(external)
        self._structure = b""  # the file, less the data of the tensors that the module holds
        self._keys: dict[str, str] = {}  # from the name in the file to the name in `state_dict`
        roles = module_state(model)
        for proto in graph.initializer:
            if proto.name in roles:
                self._adopt(proto, roles[proto.name])
        self._structure = model.SerializeToString()

    def _adopt(self, proto: TensorProto, role: Role) -> None:
        """Moves a tensor's data into the module, under the file's name as far as `nn.Module` allows."""
        tensor = to_torch(proto)
        *parents, name = proto.name.split(".")
        owner: nn.Module = self
        path = []
        for parent in parents:
            path.append(_add_submodule(owner, parent))
            owner = owner.get_submodule(path[-1])
        while not name or hasattr(owner, name):
            name += "_"
        if role is Role.BUFFER:
            owner.register_buffer(name, tensor)
        else:
            owner.register_parameter(name, nn.Parameter(tensor, requires_grad=role is Role.WEIGHT))
        self._keys[proto.name] = ".".join([*path, name])
        for field in ("raw_data", "float_data", "double_data", "int32_data"):
            proto.ClearField(field)

    def _state(self) -> dict[str, Tensor]:
        return {name: operator.attrgetter(key)(self) for name, key in self._keys.items()}

    def _import_declared_shapes(self) -> None:
        """If the file fixes every size, this raises whatever the first call would."""
        if all(isinstance(size, int) for _, _, sizes in self._inputs for size in sizes):
            inputs = [(name, tuple(map(int, sizes)), dtype) for name, dtype, sizes in self._inputs]
            _imported(self._structure, (*inputs, *_signature_of(self._state())), self.training)

    def _graph_for(self, signature: _Signature) -> Graph:
        arguments = self._structure, signature, self.training
        if dims := [size for _, shape, _ in signature for size in shape if isinstance(size, Dim)]:
            return import_symbolically(dims, lambda: _import(*arguments))
        return _imported(*arguments)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        tensors = {**_bound(self._inputs, inputs, named), **self._state()}
        graph = self._graph_for(_signature_of(tensors))
        device = next((x.device for x in tensors.values()), torch.device("cpu"))
        for seed_name in graph.inputs.keys() - tensors.keys():  # the input that the importer adds, if any
            tensors[seed_name] = torch.randint(2**31, (2,), device=device).int()
        given = {node: tensors[name] for name, node in graph.inputs.items()}
        values = iter(as_torch.run(graph.roots, given, device))  # the checks, outputs and updates, in turn
        for check in graph.checks:
            as_torch.require(next(values), check.error, check.message)
        outputs = tuple(next(values).contiguous() for _ in graph.outputs)
        with torch.no_grad():
            for name in graph.updates:
                tensors[name].copy_(next(values))
        return outputs[0] if len(outputs) == 1 else outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file again with the current weights. What was external data goes to `<path>.data`."""
        model, state = onnx.ModelProto.FromString(self._structure), self._state()
        for proto in model.graph.initializer:
            if proto.name in state:
                _fill(proto, state[proto.name])
        write_model(model, Path(path), self._external)


def _signature_of(tensors: Mapping[str, Tensor]) -> _Signature:
    return tuple((name, graph_shape(x), x.dtype) for name, x in tensors.items())


def _add_submodule(owner: nn.Module, name: str) -> str:
    """Makes sure of a submodule, and returns its name. A name that means something else gains a `_`."""
    while not name or (hasattr(owner, name) and not isinstance(getattr(owner, name), nn.Module)):
        name += "_"
    if not hasattr(owner, name):
        owner.add_module(name, nn.Module())
    return name


def _fill(proto: TensorProto, tensor: Tensor) -> None:
    current = to_proto(tensor.to(torch_dtype(proto.data_type)))
    if current.dims != proto.dims:
        raise ValueError(f"the weight {proto.name!r} had the shape {proto.dims}, and now has {current.dims}")
    proto.raw_data = current.raw_data


def _declared(info: onnx.ValueInfoProto) -> _Declared:
    tensor = info.type.tensor_type
    sizes = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in tensor.shape.dim)
    return info.name, torch_dtype(tensor.elem_type), sizes


def _bound(
    declared: Sequence[_Declared], inputs: Sequence[Tensor], named: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A call's tensors by name, once they are seen to be what the file declares."""
    names = [name for name, _, _ in declared]
    left_to_name = set(names[len(inputs) :])
    if len(inputs) > len(names) or set(named) != left_to_name:
        raise TypeError(
            f"the model takes {names}, but got {len(inputs)} by position and {list(named)} by name"
        )
    tensors = {**dict(zip(names, inputs)), **named}
    for name, dtype, sizes in declared:
        x = tensors[name]
        if x.dtype != dtype or not _fits(x.shape, sizes):
            raise ValueError(
                f"the input {name!r} must be {dtype} {list(sizes)}, not {x.dtype} {list(x.shape)}"
            )
    return tensors


def _fits(shape: Sequence[int], declared: Sequence[int | str]) -> bool:
    if len(shape) != len(declared):
        return False
    return all(isinstance(wanted, str) or wanted == size for size, wanted in zip(shape, declared))


@functools.lru_cache(maxsize=32)
def _imported(structure: bytes, signature: _Signature, training: bool) -> Graph:
    # Importing folds constants with torch. On a thread of its own it is out of reach of a tracer or autocast.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_import, structure, signature, training).result()


def _import(structure: bytes, signature: _Signature, training: bool) -> Graph:
    """Nodes that the file has in training mode follow the module's mode, and update their statistics."""
    model = inlined(onnx.ModelProto.FromString(structure))
    model.ClearField("producer_name")  # whoever wrote the file, its indices are checked
    inputs = {name: ops.placeholder(name, shape, dtype) for name, shape, dtype in signature}
    results = [info.name for info in model.graph.output]
    if not training:
        _leave_training_mode(model.graph)
    successors = {old: new for old, new in _running_statistics(model.graph) if old in inputs}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in successors.values())
    graph = to_graph(model, inputs)
    updates = {old: graph.outputs[new] for old, new in successors.items()}
    return replace(graph, outputs={name: graph.outputs[name] for name in results}, updates=updates)


def _leave_training_mode(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        if node.op_type == "Dropout":
            del node.input[2:]  # training_mode
        elif node.op_type == "BatchNormalization":
            del node.output[1:]  # the next statistics
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.i = 0


def _running_statistics(graph: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    """The name of each mean and variance that a BatchNormalization updates, and that of its next value."""
    for node in graph.node:
        if node.op_type == "BatchNormalization":
            yield from ((old, new) for old, new in zip(node.input[3:], node.output[1:]) if new)
