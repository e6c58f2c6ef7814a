"""Writes a graph, such as a whole training step, as a model of standard ONNX ops."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper

from ..errors import UnsupportedError
from ..graph import calls, composites, ops
from ..graph.convolution import Geometry
from ..graph.interpreter import MIX_FACTORS
from ..graph.ir import Data, Graph, Node, Scalar, apply, behind_broadcast, rewrite, toposort
from ..graph.op_table import COMPOSITES
from ..graph.scan import Scan
from .element_types import onnx_dtype, to_proto, value_info
from .files import write_model
from .serialize import IR_VERSION, OPSET

_INLINE_BYTES = 1 << 30  # past this, tensors go into a file of their own: protobuf holds 2 GiB
# The maps that are one ONNX op of the same meaning.
_PLAIN_MAPS = {
    **{op: op.title() for op in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos", "floor", "round", "pow")},
    **{op: op.title() for op in ("neg", "abs", "add", "sub", "mul", "where")},
    **{"maximum": "Max", "minimum": "Min", "lt": "Less", "le": "LessOrEqual", "eq": "Equal"},
}
_REDUCTIONS = {"sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}
_BEFORE_THE_START = -(2**62)  # as the end of a backward slice, where -1 would mean the last element
_CALLS = {f"aten.{op.lower()}.default": op for op in ("Asin", "Acos", "Atan", "Asinh", "Acosh")}


def write_onnx(path: Path, graph: Graph, tensors: Mapping[str, torch.Tensor]) -> None:
    """`tensors` are the defaults of the inputs that they name. Each update is an output `<name>.next`."""
    large = sum(x.nbytes for x in tensors.values()) > _INLINE_BYTES
    external = {name for name, x in tensors.items() if large and x.dim()}
    write_model(to_onnx(graph, tensors), Path(path), external)


def to_onnx(graph: Graph, tensors: Mapping[str, torch.Tensor]) -> onnx.ModelProto:
    graph = graph.rewritten(_lowered)
    missing = {calls.name_of(node.attrs["target"]) for node in _calls(graph.roots)} - set(_CALLS)
    if missing:
        raise UnsupportedError(f"these ops need torch, and have no ONNX form: {', '.join(sorted(missing))}")
    writer = _GraphWriter({node: name for name, node in graph.inputs.items()}, itertools.count())
    writer.write(graph.roots)
    results = {**graph.outputs, **{f"{name}.next": node for name, node in graph.updates.items()}}
    for position, (name, node) in enumerate(results.items()):
        value = writer.names[node]
        if position == 0:  # one result is enough to make a run depend on the checks
            for check in graph.checks:
                value = writer.guarded(value, check.holds, check.message)
        writer.nodes.append(helper.make_node("Identity", [value], [name]))
    inputs: dict[str, Node | torch.Tensor] = {**tensors, **graph.inputs}
    required_first = sorted(inputs, key=tensors.__contains__)
    proto = helper.make_graph(
        _needed(writer.nodes, results),
        "step",
        [value_info(name, inputs[name].shape, inputs[name].dtype) for name in required_first],
        [value_info(name, node.shape, node.dtype) for name, node in results.items()],
        [to_proto(tensor, name) for name, tensor in tensors.items()],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(proto, producer_name="nnf_trainer", opset_imports=opsets, ir_version=IR_VERSION)


def _calls(roots: Sequence[Node]) -> Iterator[Node]:
    for node in toposort(roots):
        if node.op == "call":
            yield node
        elif node.op == "scan":
            yield from _calls(Scan.of(node).body.results)


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Drops the nodes that nothing reads, such as a broadcast that its users make for themselves."""
    read, kept = set(outputs), []
    for node in reversed(nodes):
        if read.intersection(node.output):
            kept.append(node)
            inside = [x for attribute in node.attribute for x in attribute.g.node]
            read.update(name for x in (node, *inside) for name in x.input)
    return kept[::-1]


def _log1p(x: Node) -> Node:
    """Kahan's correction for the rounding of 1 + x."""
    u = x + 1
    return ops.where(apply("eq", u, 1) | apply("eq", u, math.inf), x, apply("log", u) * (x / (u - 1)))


def _expm1(x: Node) -> Node:
    """Kahan's correction for the rounding of exp(x)."""
    u = apply("exp", x)
    near_zero = ops.where(apply("eq", u, 1), x, (u - 1) * (x / apply("log", u)))
    return ops.where(apply("abs", x) < 1, near_zero, u - 1)


def _sigmoid(x: Node) -> Node:
    """The plain formula, since onnxruntime's Sigmoid loses small results: it gives zero below -18."""
    return 1 / (apply("exp", -x) + 1)


# The maps that are written as other maps, computed in at least single precision.
FORMULAS: dict[str, Callable[[Node], Node]] = {"log1p": _log1p, "expm1": _expm1, "sigmoid": _sigmoid}


def _lowered(node: Node) -> Node | None:
    """The node in ops that ONNX has, or None if it has this one. Float32 composites may stay whole."""
    if node.op in COMPOSITES and node.op in RULES and node.dtype == torch.float32:
        return None
    if node.op in COMPOSITES or node.op == "get":
        expansion = composites.expand(node)
        return expansion and rewrite([expansion], _lowered, stop=set(node.inputs))[0]
    if node.op in FORMULAS:
        return ops.cast(FORMULAS[node.op](ops.widened(node.inputs[0])), node.dtype)
    if node.op == "where" and node.dtype == torch.bool:
        condition, a, b = node.inputs
        return (condition & a) | (~condition & b)
    return None


class _GraphWriter:
    """The ONNX nodes of one graph or scan body. Each method returns the name of the value that it adds."""

    def __init__(self, names: Mapping[Node, str], serials: Iterator[int]) -> None:
        self.names: dict[Node, Any] = dict(names)  # a list of names for a node with several results
        self.nodes: list[onnx.NodeProto] = []
        self._serials = serials
        self._constants: dict[bytes, str] = {}

    def write(self, roots: Sequence[Node]) -> None:
        for node in toposort(roots, stop=self.names):
            operands = [self.names[x] for x in node.inputs]
            self.names[node] = RULES[node.op](self, node, *operands, **node.attrs)

    def guarded(self, value: str, holds: Node, message: str) -> str:
        """`value`, if `holds`. ONNX has no assertion, so a Gather named `message` goes out of range."""
        position = self._op("Cast", self._op("Not", self.names[holds]), to=TensorProto.INT64)
        guarded = self._op("Gather", self._op("Unsqueeze", value, self._ints([0])), position)
        self.nodes[-1].name = f"{message} ({guarded})"
        return guarded

    def _fresh(self) -> str:
        return f"/{next(self._serials)}"

    def _op(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh()  # onnxruntime's fusions clash on nodes that have none
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def _tensor(self, tensor: torch.Tensor) -> str:
        proto = to_proto(tensor)
        key = proto.SerializeToString()
        if key not in self._constants:
            self._constants[key] = self._op("Constant", value=proto)
        return self._constants[key]

    def _scalar(self, value: Scalar, dtype: torch.dtype) -> str:
        return self._tensor(torch.tensor(value, dtype=dtype, device="cpu"))

    def _ints(self, values: Sequence[int]) -> str:
        return self._tensor(torch.tensor(values, dtype=torch.int64, device="cpu"))

    def _map_operands(self, node: Node) -> list[str]:
        """ONNX broadcasts for itself, so operands stay small as long as one of them has the full shape."""
        if all(x.is_repetition for x in node.inputs):
            return [self.names[x] for x in node.inputs]
        return [self._unexpanded(x) for x in node.inputs]

    def _unexpanded(self, x: Node) -> str:
        if x.op == "full":
            return self._scalar(x.attrs["value"], x.dtype)
        return self.names[behind_broadcast(x)]

    def _plain_map(self, node: Node, *_: str) -> str:
        return self._op(_PLAIN_MAPS[node.op], *self._map_operands(node))

    def _cast(self, node: Node, x: str) -> str:
        return self._op("Cast", x, to=onnx_dtype(node.dtype))

    def _not_equal(self, node: Node, *_: str) -> str:
        return self._op("Not", self._op("Equal", *self._map_operands(node)))

    def _bitwise(self, node: Node, *_: str) -> str:
        prefix = "" if node.dtype == torch.bool else "Bitwise"
        return self._op(prefix + node.op.title(), *self._map_operands(node))

    def _division(self, node: Node, *_: str) -> str:
        a, b = self._map_operands(node)
        if node.dtype.is_floating_point:
            return self._op("Div", a, b) if node.op == "div" else self._op("Mod", a, b, fmod=1)
        zero = self._scalar(0, node.dtype)
        by_zero = self._op("Equal", b, zero)
        b = self._op("Where", by_zero, self._scalar(1, node.dtype), b)
        quotient = self._op("Div", a, b)
        result = quotient if node.op == "div" else self._op("Sub", a, self._op("Mul", quotient, b))
        return self._op("Where", by_zero, zero, result)

    def _mix(self, node: Node, x: str) -> str:
        """Shifts are done on unsigned integers, and products on signed ones, which wrap to the same bits."""

        def unsigned(value: int) -> str:
            return self._op("Constant", value=helper.make_tensor("", TensorProto.UINT32, [], [value]))

        def folded(bits: str, shift: int) -> str:
            shifted = self._op("BitShift", bits, unsigned(shift), direction="RIGHT")
            return self._op("BitwiseXor", bits, shifted)

        bits = self._op("Cast", x, to=TensorProto.UINT32)
        for shift, factor in zip((16, 15), MIX_FACTORS):
            signed = self._op("Cast", folded(bits, shift), to=TensorProto.INT32)
            product = self._op("Mul", signed, self._scalar((factor + 2**31) % 2**32 - 2**31, torch.int32))
            bits = self._op("Cast", product, to=TensorProto.UINT32)
        return self._op("Cast", folded(bits, 16), to=TensorProto.INT32)

    def _full(self, node: Node, value: Scalar) -> str:
        return self._op("Expand", self._scalar(value, node.dtype), self._ints(node.shape))

    def _constant(self, node: Node, data: Data) -> str:
        return self._tensor(data.tensor)

    def _iota(self, node: Node) -> str:
        bounds = [self._scalar(bound, torch.int64) for bound in (0, node.size, 1)]
        return self._op("Cast", self._op("Range", *bounds), to=onnx_dtype(node.dtype))

    def _reshaped(self, x: str, shape: Sequence[int]) -> str:
        return self._op("Reshape", x, self._ints(shape), allowzero=int(0 in shape))

    def _reshape(self, node: Node, x: str) -> str:
        return self._reshaped(x, node.shape)

    def _permute(self, node: Node, x: str, order: Sequence[int]) -> str:
        return self._op("Transpose", x, perm=order)

    def _broadcast(self, node: Node, x: str) -> str:
        return self._op("Expand", x, self._ints(node.shape))

    def _slice(self, node: Node, x: str, axis: int, start: int, step: int) -> str:
        end = start + node.shape[axis] * step
        bounds = [start, end if end >= 0 else _BEFORE_THE_START, axis, step]
        return self._op("Slice", x, *(self._ints([bound]) for bound in bounds))

    def _window(self, node: Node, x: str, axis: int, stride: int, dilation: int) -> str:
        starts, taps = (torch.arange(size, device="cpu") for size in node.shape[axis : axis + 2])
        return self._op("Gather", x, self._tensor(starts[:, None] * stride + taps * dilation), axis=axis)

    def _concat(self, node: Node, *pieces: str, axis: int) -> str:
        return self._op("Concat", *pieces, axis=axis)

    def _reduce(self, node: Node, x: str, axes: Sequence[int]) -> str:
        return self._op(_REDUCTIONS[node.op], x, self._ints(axes))

    def _matmul(self, node: Node, a: str, b: str) -> str:
        return self._op("MatMul", a, b)

    def _clamped(self, node: Node, index: str, axis: int) -> str:
        bounds = [self._scalar(bound, torch.int64) for bound in (0, node.inputs[0].shape[axis] - 1)]
        return self._op("Clip", self._op("Cast", index, to=TensorProto.INT64), *bounds)

    def _gather(self, node: Node, x: str, index: str, axis: int) -> str:
        if source := ops.index_column(node):
            column = self._reshaped(self.names[source], [source.size])
            return self._op("Gather", x, self._clamped(node, column, axis), axis=axis)
        return self._op("GatherElements", x, self._clamped(node, index, axis), axis=axis)

    def _scatter_add(self, node: Node, base: str, index: str, values: str, axis: int) -> str:
        positions = self._clamped(node, index, axis)
        return self._op("ScatterElements", base, positions, values, axis=axis, reduction="add")

    def _relu(self, node: Node, x: str) -> str:
        return self._op("Relu", x)

    def _softmax(self, node: Node, x: str, axis: int) -> str:
        return self._op("Softmax" if node.op == "softmax" else "LogSoftmax", x, axis=axis)

    def _conv(self, node: Node, x: str, w: str, geometry: Geometry) -> str:
        pads = [pair[side] for side in (0, 1) for pair in geometry.padding]
        attributes = {"strides": geometry.stride, "dilations": geometry.dilation, "group": geometry.groups}
        transposed = node.op == "conv_input_grad"
        if transposed:
            attributes["output_padding"] = _unreached(geometry)
        channels_first = self._op("Transpose", x, perm=[0, node.rank - 1, *range(1, node.rank - 1)])
        y = self._op("ConvTranspose" if transposed else "Conv", channels_first, w, pads=pads, **attributes)
        return self._op("Transpose", y, perm=[0, *range(2, node.rank), 1])

    def _get(self, node: Node, results: Sequence[str], position: int) -> str:
        return results[position]

    def _call(self, node: Node, x: str, target: str, **arguments: Any) -> list[str]:
        return [self._op(_CALLS[target], x)]

    def _scan(self, node: Node, *operands: str, **attributes: Any) -> list[str]:
        """ONNX's Scan gives each carry's final value, and then the stacks, which lack the initial values."""
        scan = Scan.of(node)
        body = self._scan_body(scan)
        finals = [self._fresh() for _ in scan.carries]
        stacks = [self._fresh() for _ in scan.results]
        initial_values = [self.names[x.source] for x in scan.carries]
        # Scan needs at least one sequence, so it always gets the iteration numbers too.
        sequences = [*(self.names[x.source] for x in scan.sequences), self._ints(range(scan.length))]
        loop = helper.make_node(
            "Scan",
            [*initial_values, *sequences],
            [*finals, *stacks],
            body=body,
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(scan.reverse)] * len(sequences),
            scan_output_directions=[int(scan.reverse)] * len(stacks),
        )
        self.nodes.append(loop)
        for i, initial in enumerate(initial_values):
            entry = self._op("Unsqueeze", initial, self._ints([0]))
            pieces = (stacks[i], entry) if scan.reverse else (entry, stacks[i])
            stacks[i] = self._op("Concat", *pieces, axis=0)
        return stacks

    def _scan_body(self, scan: Scan) -> onnx.GraphProto:
        varying = [x.param for x in (*scan.carries, *scan.sequences)]
        inner = _GraphWriter({x: self._fresh() for x in varying}, self._serials)
        inner.names.update((x.param, self.names[x.source]) for x in scan.invariants)  # of the outer scope
        inner.write(scan.body.results)
        inputs = [value_info(inner.names[x], x.shape, x.dtype) for x in varying]
        inputs.append(value_info(self._fresh(), (), torch.int64))  # the iteration number
        results = [*(x.successor for x in scan.carries), *scan.body.results]
        outputs = [value_info(inner._op("Identity", inner.names[x]), x.shape, x.dtype) for x in results]
        return helper.make_graph(_needed(inner.nodes, [x.name for x in outputs]), "loop", inputs, outputs)


def _unreached(geometry: Geometry) -> list[int]:
    """How many positions at the end of each padded axis lie past the last window."""
    axes = zip(geometry.source[1:-1], geometry.padding, geometry.taps, geometry.dilation, geometry.stride)
    return [
        (size + sum(pad) - dilation * (taps - 1) - 1) % stride for size, pad, taps, dilation, stride in axes
    ]


# Each takes the writer, the node, the names of its operands, and its attributes as keywords.
RULES: dict[str, Callable[..., str | list[str]]] = {
    "full": _GraphWriter._full,
    "constant": _GraphWriter._constant,
    "iota": _GraphWriter._iota,
    **dict.fromkeys(_PLAIN_MAPS, _GraphWriter._plain_map),
    **dict.fromkeys(("and", "or", "xor"), _GraphWriter._bitwise),
    **dict.fromkeys(("div", "rem"), _GraphWriter._division),
    "ne": _GraphWriter._not_equal,
    "mix": _GraphWriter._mix,
    "cast": _GraphWriter._cast,
    "reshape": _GraphWriter._reshape,
    "permute": _GraphWriter._permute,
    "broadcast": _GraphWriter._broadcast,
    "slice": _GraphWriter._slice,
    "window": _GraphWriter._window,
    **dict.fromkeys(_REDUCTIONS, _GraphWriter._reduce),
    "matmul": _GraphWriter._matmul,
    "concat": _GraphWriter._concat,
    "gather": _GraphWriter._gather,
    "scatter_add": _GraphWriter._scatter_add,
    "relu": _GraphWriter._relu,
    **dict.fromkeys(("softmax", "log_softmax"), _GraphWriter._softmax),
    **dict.fromkeys(("conv", "conv_input_grad"), _GraphWriter._conv),
    "call": _GraphWriter._call,
    "scan": _GraphWriter._scan,
    "get": _GraphWriter._get,
}
