"""The onnxruntime engine: onnxruntime-training differentiates the exported model and updates the weights.

Its sessions hold no state. Each step feeds them the module's and the optimizer's own tensors.
"""

import functools
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from ..errors import UnsupportedError
from ..graph import interpreter, optimizers, randomness
from ..graph.ir import Graph, Node
from ..graph.optimizers import UpdatePlan, scalar_name, state_name
from .base import Executable, Options, Report, StepReport

try:
    import onnxruntime
    from onnxruntime.capi._pybind_state import GradientGraphBuilder, get_optimized_model
except ImportError as error:
    raise ImportError(
        "engine='onnxruntime' needs onnxruntime-training, which exists for Python up to 3.11 and cannot be "
        "installed beside plain onnxruntime. Install this package with its `ort` extra."
    ) from error

_ERRORS_ONLY = 3
_OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
_MOMENTS = ("exp_avg", "exp_avg_sq")
# Adam with no decay is AdamW too.
_ADAMW_OPTIONS = (set[str](), {"decoupled_weight_decay"}, {"decoupled_weight_decay", "weight_decay"})
_CLIPPING_EPSILON = 1e-6  # that of `clip_grad_norm_`
_LAYER_NORM_OUTPUTS = 3  # the result, the mean and the inverse deviation


def build(
    model: onnx.ModelProto,
    loss: str,
    trained: Sequence[str],
    updates: Mapping[str, str],
    plan: UpdatePlan | None,
    graph: Graph,
    options: Options,
) -> Executable:
    """`graph` is our own form of the step, and only says which inputs, outputs and checks it has.

    `updates` names the output of `model` that holds the next value of each input that it writes.
    """
    if plan:
        _require_known_optimizer(plan)
        weights = [name for name in trained if name in graph.updates]
    else:
        weights = [name for name in trained if f"{name}.grad" in graph.outputs]
    for name in weights:
        if graph.inputs[name].dtype != torch.float32 or name in updates:
            raise UnsupportedError(
                f"onnxruntime-training cannot train {name}: it is not float32, or is written to"
            )
    model, draws = _standard(model, loss, weights, graph)
    session = _gradient_session(model, loss, weights, options.device)
    written = {name: output for name, output in updates.items() if name in graph.updates}
    # With no optimizer, the one input that a step can have beyond the model's is the scale of its gradients.
    added = graph.inputs.keys() - {info.name for info in model.graph.input}
    loss_scale = None if plan else next(iter(added), None)
    return _SessionStep(session, draws, weights, written, plan, loss_scale, graph, options)


def _require_known_optimizer(plan: UpdatePlan) -> None:
    for group in plan.groups:
        function, options = group.rule.function, group.options - optimizers.IMPLEMENTATIONS
        is_plain_sgd = function is optimizers.sgd and not options
        is_adamw = function is optimizers.adam and options in _ADAMW_OPTIONS
        if not is_plain_sgd and not is_adamw:
            chosen = " with " + ", ".join(sorted(options)) if options else ""
            raise UnsupportedError(
                f"onnxruntime-training has only plain SGD and AdamW, not {function.__name__}{chosen}"
            )


def _standard(
    exported: onnx.ModelProto, loss: str, weights: Collection[str], graph: Graph
) -> tuple[onnx.ModelProto, dict[str, Node]]:
    """The model without the ops of our own domain, and the random draws that it then takes as inputs."""
    model = onnx.ModelProto.FromString(exported.SerializeToString())
    nodes, types = list(model.graph.node), {info.name: info for info in model.graph.value_info}
    differentiated = _between(weights, loss, nodes)
    producers = {name: node for node in nodes for name in node.output}
    kept, draws, foreign = [], {}, set()
    for node in nodes:
        if node.op_type == "BatchNormalization" and len(node.output) > 1:  # it overwrites its inputs
            foreign.add("BatchNormalization in training mode")
        elif not node.domain:
            kept.append(_as_cross_entropy(node, producers) or node)
        elif node.op_type == "Uniform" and len(node.input) == 2:  # a padded one has counters too
            info = types[node.output[0]]
            shape = tuple(dim.dim_value for dim in info.type.tensor_type.shape.dim)
            draws[info.name] = randomness.uniform(graph.inputs[node.input[0]], node.attribute[0].i, shape)
            model.graph.input.append(info)
        elif node.op_type == "Attention" and (plain := _unmasked_attention(node, types[node.output[0]])):
            kept += plain
        elif node.op_type == "StopGradient" and differentiated.isdisjoint(node.output):
            kept += [helper.make_node("Identity", [x], [y]) for x, y in zip(node.input, node.output)]
        elif node.op_type != "Check":  # those run before the session does
            foreign.add(node.op_type)
    if foreign:
        raise UnsupportedError(f"the onnxruntime engine cannot run {', '.join(sorted(foreign))}")
    for node in kept:
        if node.op_type == "LayerNormalization":  # whose gradient reads all its outputs
            node.output.extend(f"{node.output[0]}.{i}" for i in range(len(node.output), _LAYER_NORM_OUTPUTS))
        node.name = node.output[0]  # onnxruntime's fusions clash on nodes that have no name
    standard = helper.make_graph(
        kept, "objective", model.graph.input, model.graph.output, model.graph.initializer
    )
    return helper.make_model(standard, opset_imports=_OPSETS, ir_version=model.ir_version), draws


def _unmasked_attention(node: onnx.NodeProto, info: onnx.ValueInfoProto) -> list[onnx.NodeProto] | None:
    """In standard operators. None if it has a mask."""
    q, k, v, bias, is_kept = (*node.input, "", "")[:5]
    attrs = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    if bias or attrs["causal"]:
        return None
    result = info.type.tensor_type
    nodes: list[onnx.NodeProto] = []

    def emit(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{info.name}.{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def number(value: float) -> str:
        return emit("Constant", value=helper.make_tensor("", result.elem_type, (), [value]))

    *batch, rows, columns = range(len(result.shape.dim))
    products = emit("MatMul", q, emit("Transpose", k, perm=[*batch, columns, rows]))
    weights = emit("Softmax", emit("Mul", products, number(attrs["scale"])))
    if is_kept:
        weights = emit("Mul", weights, emit("Where", is_kept, number(1 / (1 - attrs["dropout"])), number(0)))
    return [*nodes, helper.make_node("MatMul", [weights, v], node.output)]


def _between(weights: Collection[str], loss: str, nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The values that depend on a weight, and on which the loss depends."""
    after_weights, before_loss = set(weights), {loss}
    for node in nodes:
        if not after_weights.isdisjoint(node.input):
            after_weights.update(node.output)
    for node in reversed(nodes):
        if not before_loss.isdisjoint(node.output):
            before_loss.update(node.input)
    return after_weights & before_loss


def _as_cross_entropy(node: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto]) -> onnx.NodeProto | None:
    """A log-likelihood and the LogSoftmax before it, as one node. None for any other node.

    onnxruntime can differentiate the two only together, and only if that node has both of its outputs.
    """
    if node.op_type != "NegativeLogLikelihoodLoss":
        return None
    source = producers.get(node.input[0])
    if source is None or source.op_type != "LogSoftmax":
        return None
    is_over_classes = [attribute.i for attribute in source.attribute] == [1]
    if not is_over_classes:
        return None
    inputs, outputs = [source.input[0], *node.input[1:]], [node.output[0], f"{node.output[0]}.log_prob"]
    return onnx.NodeProto(
        op_type="SoftmaxCrossEntropyLoss", input=inputs, output=outputs, attribute=node.attribute
    )


def _session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    return options


def _gradient_session(
    model: onnx.ModelProto, loss: str, weights: Collection[str], device: torch.device
) -> onnxruntime.InferenceSession:
    """A session that also gives `<weight>_grad`."""
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        tf32 = int(torch.backends.cuda.matmul.fp32_precision == "tf32")
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0, "use_tf32": tf32}))
    onnxruntime.set_default_logger_severity(_ERRORS_ONLY)  # the gradient builder has no logger of its own
    try:
        optimized = get_optimized_model(model.SerializeToString(), set(weights), _session_options())
        builder = GradientGraphBuilder(optimized, {loss}, set(weights), loss, _session_options())
        builder.build()
        return onnxruntime.InferenceSession(builder.get_model(), _session_options(), providers)
    except Exception as error:  # its errors share no narrower base class
        raise UnsupportedError(f"onnxruntime-training cannot differentiate the model: {error}") from error


@functools.lru_cache(maxsize=16)
def _optimizer_session(op: str, inputs: tuple[str, ...], **attributes: float) -> onnxruntime.InferenceSession:
    """One optimizer op. It takes tensors in sequences, and gives the new value of all but the gradient."""
    scalars = {"lr": TensorProto.FLOAT, "step": TensorProto.INT64}
    outputs = [f"{name}.next" for name in inputs if name not in (*scalars, "gradient")]

    def described(name: str) -> onnx.ValueInfoProto:
        if name in scalars:
            return helper.make_tensor_value_info(name, scalars[name], ())
        return helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)

    node = helper.make_node(op, inputs, ["done", *outputs], domain="com.microsoft", **attributes)  # type: ignore[arg-type]
    graph = helper.make_graph([node], op, list(map(described, inputs)), list(map(described, outputs)))
    model = helper.make_model(graph, opset_imports=_OPSETS, ir_version=10)
    return onnxruntime.InferenceSession(
        model.SerializeToString(), _session_options(), ["CPUExecutionProvider"]
    )


class _SessionStep(Executable):
    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        draws: Mapping[str, Node],
        weights: Sequence[str],
        written: Mapping[str, str],
        plan: UpdatePlan | None,
        loss_scale: str | None,
        graph: Graph,
        options: Options,
    ) -> None:
        self._session, self._draws, self._weights, self._written = session, draws, weights, written
        self._plan, self._loss_scale, self._graph, self._options = plan, loss_scale, graph, options
        self._bound: dict[str, torch.Tensor] = {}

    def bind(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._bound.update(tensors)

    def __call__(self, fed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = {**self._bound, **dict(zip(self._options.fed, fed, strict=True))}
        host = {name: x.detach().cpu() for name, x in tensors.items()}
        host |= self._checked_draws(host)
        names = [info.name for info in self._session.get_outputs()]
        arrays = self._session.run(names, {x.name: host[x.name].numpy() for x in self._session.get_inputs()})
        values = {name: torch.tensor(array, device="cpu") for name, array in zip(names, arrays)}
        gradients = {name: values[f"{name}_grad"] for name in self._weights}
        updates = {name: values[output] for name, output in self._written.items()}
        if self._plan:
            updates |= _optimized(self._plan, gradients, host)
        else:
            scale = host[self._loss_scale] if self._loss_scale else 1
            values |= {f"{name}.grad": x.mul_(scale) for name, x in gradients.items()}
        for name, value in updates.items():
            tensors[name].data.copy_(value)
        return [values[name].to(self._options.device) for name in self._graph.outputs]

    def _checked_draws(self, host: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Runs the step's checks, which onnxruntime lacks, and draws its random numbers."""
        checks = self._graph.checks
        given = {node: host[name] for name, node in self._graph.inputs.items() if name in host}
        values = interpreter.evaluate([*(check.holds for check in checks), *self._draws.values()], given)
        for check, holds in zip(checks, values):
            if not holds:
                raise check.error(check.message)
        return dict(zip(self._draws, values[len(checks) :]))

    def report(self, fed: Sequence[torch.Tensor]) -> Report:
        start = time.perf_counter()
        self(fed)
        return Report((StepReport("onnxruntime", "the whole step", (), time.perf_counter() - start),), 0)


def _optimized(
    plan: UpdatePlan, gradients: Mapping[str, torch.Tensor], host: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The next value of each weight and of its optimizer state."""
    updates: dict[str, torch.Tensor] = {}
    if plan.clips and gradients:
        norm = torch.nn.utils.get_total_norm(gradients.values())
        scale = (host[optimizers.MAX_NORM] / (norm + _CLIPPING_EPSILON)).clamp(max=1).float()
        gradients = {name: x * scale for name, x in gradients.items()}
        if plan.keeps_norm:
            updates[optimizers.NORM] = norm
    for index, group in enumerate(plan.groups):
        update = _sgd if group.rule.function is optimizers.sgd else _adamw
        scalars = {key: float(host.get(scalar_name(index, key), 0)) for key in group.rule.scalars}
        for name in filter(gradients.__contains__, group.weights):
            updates |= update(name, gradients[name], scalars, host)
    return updates


def _updated(op: str, feeds: Mapping[str, Any], **attributes: float) -> list[torch.Tensor]:
    """The op writes to its inputs, so it gets copies."""
    arrays = {name: [x.numpy().copy()] if isinstance(x, torch.Tensor) else x for name, x in feeds.items()}
    results = _optimizer_session(op, tuple(feeds), **attributes).run(None, arrays)
    return [torch.tensor(array, device="cpu") for (array,) in results]


def _sgd(
    name: str, gradient: torch.Tensor, scalars: Mapping[str, float], host: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    feeds = {"lr": np.array(scalars["lr"], np.float32), "weight": host[name], "gradient": gradient}
    return {name: _updated("SGDOptimizerV2", feeds)[0]}


def _adamw(
    name: str, gradient: torch.Tensor, scalars: Mapping[str, float], host: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    counter, moments = state_name(name, optimizers.COUNTER), [state_name(name, key) for key in _MOMENTS]
    count = host[counter] + 1
    feeds = {"lr": np.array(scalars["lr"], np.float32), "step": np.array(int(count), np.int64)}
    tensors = {"weight": host[name], "gradient": gradient, **{k: host[x] for k, x in zip(_MOMENTS, moments)}}
    results = _updated(
        "AdamWOptimizer",
        {**feeds, **tensors},
        alpha=scalars["beta1"],
        beta=scalars["beta2"],
        epsilon=scalars["eps"],
        weight_decay=scalars["weight_decay"],
    )
    return {counter: count, **dict(zip([name, *moments], results))}
