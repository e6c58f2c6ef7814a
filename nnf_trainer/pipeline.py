"""The order of the stages, from an objective to a program. Nothing here knows of a Trainer or runs a step."""

import dataclasses
import functools
import hashlib
import importlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from .backends import cache
from .backends.base import Executable, Interlock, Options
from .backends.host_state import WithHostState
from .codegen_flags import Flags
from .errors import UnsupportedError
from .frontend.autograd.grads import gradient_name
from .frontend.dynamism import WRONG_GUESS
from .frontend.exporter import Exported, Output
from .frontend.tracing.captures import in_memory_order
from .graph import autodiff, ops, optimizers, training_ops
from .graph.checkpoints import Checkpoint
from .graph.forward import streamline
from .graph.ir import Graph, Node, full, substitute, toposort
from .graph.liveness import layouts
from .graph.liveness.keepers import keepers
from .graph.liveness.needs import Liveness
from .graph.liveness.packing import pack_live_rows
from .graph.optimizers import UpdatePlan
from .graph.outline import Outline
from .graph.tables import AddedRows, sparse_parts
from .graph.text import format_graph
from .graph.verify import verify_graph
from .guards.retrace import Traced
from .onnx_io.files import write_traced_model
from .onnx_io.importer import origin_of, to_graph
from .support.files import write_file
from .support.fingerprint import FINGERPRINT
from .support.process import compiling

ENGINES = ("native", "reference", "onnxruntime")
# The back end of the native engine for each type of device.
BACKENDS = {"cpu": "cpu", "cuda": "cuda"}
LOSS_SCALE = "loss_scale"
_FEWEST_OPERATORS_TO_CACHE = 100  # a smaller model gets from ONNX to C++ in a fraction of a second

Captured = Mapping[str, torch.Tensor]  # the tensors that an objective turned out to use, by input name
# Adds the averaging of gradients over ranks to a graph, or returns None to leave that and the update outside.
Averager = Callable[[Captured, Graph, Mapping[str, Node]], tuple[Graph, dict[str, Node]] | None]


@dataclass(frozen=True)
class Goal:
    """What to make of an objective. Gradients that no optimizer in the graph consumes become outputs."""

    differentiate: bool = False
    accumulates: bool = False  # whether it may add those to `.grad` itself, as updated inputs
    scaled: bool = False  # whether gradients are multiplied by the input LOSS_SCALE
    planner: Callable[[Captured], UpdatePlan | None] | None = None  # says how the graph is to update weights
    averager: Averager | None = None
    interlock: Interlock | None = None  # between programs that give gradients and one that applies them


@dataclass(frozen=True)
class Toolchain:
    """How to generate code."""

    engine: str
    flags: Flags
    workdir: Path | None = None
    background: bool = False  # whether a program may be returned while its compiler is still at work

    def runs_cpp_compiler(self, device: torch.device) -> bool:
        return self.engine == "native" and BACKENDS.get(device.type) == "cpu"

    def prepare(self, device: torch.device) -> None:
        """Starts on the code that any program needs, which another core can compile during the trace."""
        if self.runs_cpp_compiler(device):
            backend("cpu").prepare()


@dataclass(frozen=True)
class Compiled:
    """A program, with what its caller needs to know of its inputs and outputs."""

    exported: Exported
    outline: Outline
    graph_of: Callable[[], Graph]  # a program from the cache has no graph until it is asked for one
    executable: Executable
    options: Options
    staged: Sequence[str]  # captured tensors that it cannot point at, which are copied and fed on each call
    plan: UpdatePlan | None  # the update that it carries out


def positions_name(weight: str) -> str:
    """The output that says which rows the values of a sparse gradient belong to."""
    return f"{weight}.grad.positions"


def compile_trace(
    traced: Traced, device: torch.device, goal: Goal, toolchain: Toolchain
) -> Compiled | Exception:
    """A program, or the reason for none."""
    if isinstance(traced.outcome, Exception):
        return traced.outcome
    try:
        with compiling(), torch.autocast(device.type, enabled=False):
            return _compile(traced.outcome, device, goal, toolchain, traced.keeps_results)
    except Exception as error:
        return error


def _compile(
    exported: Exported, device: torch.device, goal: Goal, toolchain: Toolchain, assigns: bool
) -> Compiled:
    staged = _staged(exported, device)
    wanted = _plan(exported, goal)
    keeps_outputs = assigns or goal.averager is not None or (goal.differentiate and wanted is None)
    options = _options(exported, device, goal, toolchain, staged, keeps_outputs)
    if device.type == "cuda" and wanted is None:
        trips, obeys = (goal.interlock, None) if goal.differentiate else (None, goal.interlock)
        options = replace(options, trips=trips, obeys=obeys)

    key = _cache_key(exported, goal, wanted, toolchain, options)
    if key and (files := cache.read(key)):
        source = replace(exported, captured={})  # the graph is built from the model alone
        graph_of = functools.cache(lambda: _step_graph(source, goal, wanted, toolchain, staged, device)[0])
        outline = Outline.from_json(json.loads(files["outline.json"]))
        executable = backend("cpu").restored(files, graph_of, options)
        return Compiled(exported, outline, graph_of, executable, options, staged, wanted)

    graph, plan = _step_graph(exported, goal, wanted, toolchain, staged, device)
    if toolchain.engine == "onnxruntime" and goal.differentiate:
        objective = (exported.model, exported.loss, _differentiated(exported), exported.updates)
        executable = backend(toolchain.engine).build(*objective, plan, graph, options)
    else:
        executable = _build(graph, options, exported, toolchain.engine)
    outline = Outline.of(graph)
    if key and (files := backend("cpu").stored(executable)):
        cache.write(key, files | {"outline.json": json.dumps(outline.to_json()).encode()})
    return Compiled(exported, outline, lambda: graph, executable, options, staged, plan)


def _build(graph: Graph, options: Options, exported: Exported, engine: str) -> Executable:
    build, state = backend_for(engine, options.device).build, _host_state(exported, options.device)
    if any(x.type != "cpu" for x in exported.elsewhere.values()):
        raise UnsupportedError(f"it runs on {options.device}, and uses another device too")
    results = [name for name in graph.outputs if name in exported.elsewhere]
    if not (state or results):
        return build(graph, options)
    fed = [name for name in exported.fed if name in exported.elsewhere or graph.inputs[name].rank == 0]
    constants = [name for name, x in exported.captured.items() if x.is_cpu and name in options.fed]
    on_host = backend_for(engine, torch.device("cpu")).build
    return WithHostState(graph, options, state, results, [*fed, *constants], on_host, build)


def _plan(exported: Exported, goal: Goal) -> UpdatePlan | None:
    # A history that the gradient flows on to may reach the weights, read their old values, or raise.
    plan = goal.planner(exported.captured) if goal.planner and not exported.autograd_inputs else None
    # An average over ranks is dense, and has to wait until each rank has found the step that it needs.
    if plan is None or (goal.averager and (exported.sparse or exported.guesses)):
        return None
    return plan.for_sparse(exported.sparse, {name: x.dtype for name, x in exported.captured.items()})


def _step_graph(
    exported: Exported,
    goal: Goal,
    plan: UpdatePlan | None,
    toolchain: Toolchain,
    staged: Sequence[str],
    device: torch.device,
) -> tuple[Graph, UpdatePlan | None]:
    """The graph of the whole step, and `plan` if that graph carries it out."""
    flags, record = toolchain.flags, _recorder(toolchain.workdir, exported)
    graph = record("imported", _with_state(to_graph(exported.model), exported))
    if not flags.training_mode:
        graph = record("frozen", _freeze(graph, exported, staged))
    graph = record("rolled", _streamlined(graph, exported, rolls=flags.blockfusion_level > 0))
    if skips_rows(toolchain.engine, device):
        graph = record("packed", _packed(graph, exported, _losses(graph, exported, goal)))
    graph, checkpoints = _without_checkpoints(graph, exported)
    graph = training_ops.expand(graph)
    if goal.differentiate:
        graph, gradients = _differentiate(graph, exported, goal.scaled, checkpoints)
        record("differentiated", _with_gradients(graph, gradients, exported.sparse))
        graph, plan = _optimize(graph, gradients, plan, goal.averager, exported)
        if plan is None and goal.accumulates and not exported.autograd_inputs:
            graph = _accumulating(graph, [x for x in exported.trained if x not in exported.sparse])
    if device.type == "cuda":  # which reports the first check that fails: after a wrong guess, any other may
        graph = replace(graph, checks=tuple(sorted(graph.checks, key=lambda x: WRONG_GUESS not in x.message)))
    return record("step", graph), plan


def forward_graph(exported: Exported, flags: Flags, device: torch.device) -> tuple[Graph, list[Checkpoint]]:
    """For a caller that differentiates by itself. The next values of written inputs are outputs."""
    graph = _streamlined(to_graph(exported.model), exported, rolls=flags.blockfusion_level > 0)
    graph = _packed(graph, exported, losses=()) if skips_rows("native", device) else graph
    return _without_checkpoints(graph, exported)


def _options(
    exported: Exported,
    device: torch.device,
    goal: Goal,
    toolchain: Toolchain,
    staged: Sequence[str],
    keeps_outputs: bool,
) -> Options:
    last_inputs = [name for name in (LOSS_SCALE if goal.scaled else None, exported.seed) if name]
    options = options_for(device, (*exported.fed, *staged, *last_inputs), toolchain.flags)
    fresh_results = toolchain.flags.extern_result_memory or keeps_outputs
    if device.type == "cuda":
        options = replace(options, tf32_origins=_tf32_origins(exported))
    options = replace(options, may_draw=not (exported.checkpoints or exported.guesses))
    return replace(
        options, fresh_results=fresh_results, workdir=toolchain.workdir, background=toolchain.background
    )


def _tf32_origins(exported: Exported) -> frozenset[str]:
    """The modules that have a recurrent layer and no other product, if cuDNN would use TF32 for those."""
    cudnn: Any = torch.backends.cudnn
    if not cudnn.enabled or cudnn.rnn.fp32_precision != "tf32":
        return frozenset()

    def origins(*op_types: str) -> frozenset[str]:
        return frozenset(origin_of(x) for x in exported.model.graph.node if x.op_type in op_types)

    return origins("LSTM", "GRU", "RNN") - origins("MatMul", "Gemm", "Einsum", "Attention", "Conv")


def options_for(device: torch.device, fed: tuple[str, ...], flags: Flags) -> Options:
    return Options(device, fed, flags.kernel_fusion_level, flags.blockfusion_level > 0, flags.source_files)


def _cache_key(
    exported: Exported, goal: Goal, plan: UpdatePlan | None, toolchain: Toolchain, options: Options
) -> list[str] | None:
    """All that the stages after the ONNX model depend on, or None for a program that is not cached whole.

    Frozen weights are in the graph and not in the model, and averaging calls into live objects.
    """
    on_cpu = toolchain.runs_cpp_compiler(options.device)
    is_self_contained = toolchain.flags.training_mode and goal.averager is None and not exported.communicates
    is_worth_it = len(exported.model.graph.node) >= _FEWEST_OPERATORS_TO_CACHE
    if not (on_cpu and is_self_contained and is_worth_it) or toolchain.workdir:
        return None
    model = hashlib.sha256(exported.model.SerializeToString(deterministic=True)).hexdigest()
    results = [leaf.name for leaf in exported.leaves if isinstance(leaf, Output)]
    roles = results, exported.loss, _differentiated(exported), exported.updates, list(exported.fed)
    backward = exported.sparse, exported.checkpoints
    padding = exported.masked_outputs, _pads_inner_axes(exported)
    settings = torch.__version__, torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    parts = (
        roles,
        backward,
        padding,
        goal.differentiate,
        goal.accumulates,
        goal.scaled,
        plan,
        replace(options, background=False),
        settings,
    )
    return [FINGERPRINT, model, _canonical(parts), *backend("cpu").surroundings()]


def _canonical(value: Any) -> str:
    """Like `repr`, but the same in every process: with no addresses, and with sets in order."""
    if dataclasses.is_dataclass(value):
        return _canonical([(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)])
    if isinstance(value, list | tuple | frozenset):
        items = list(map(_canonical, value))
        return f"[{', '.join(sorted(items) if isinstance(value, frozenset) else items)}]"
    return value.__qualname__ if isinstance(value, FunctionType) else repr(value)


def _host_state(exported: Exported, device: torch.device) -> list[str]:
    """The tensors on the host that a device's program writes."""
    written = [
        name for name in exported.updates if name in exported.captured and name not in exported.trained
    ]
    return [] if device.type == "cpu" else [name for name in written if exported.captured[name].is_cpu]


def _staged(exported: Exported, device: torch.device) -> list[str]:
    staged, on_host = [], set(_host_state(exported, device))
    for name, tensor in exported.captured.items():
        if (tensor.device == device or name in on_host) and in_memory_order(tensor).is_contiguous():
            continue
        if name in exported.updates or name in exported.trained:
            raise UnsupportedError(f"{name} is trained or written, but is not dense on {device}")
        staged.append(name)
    return staged


def backend_for(engine: str, device: torch.device) -> ModuleType:
    if engine != "native":
        return backend("reference")
    if device.type not in BACKENDS:
        raise UnsupportedError(f"there is no back end for the device {device}")
    return backend(BACKENDS[device.type])


def backend(name: str) -> ModuleType:
    """Imported on first use, since Triton and onnxruntime are slow to load or absent."""
    return importlib.import_module(f".backends.{name}", __package__)


def _recorder(workdir: Path | None, exported: Exported) -> Callable[[str, Graph], Graph]:
    """A function that verifies each stage's graph, and keeps it in `workdir`."""
    if workdir is not None:
        workdir.mkdir(parents=True, exist_ok=True)
        write_traced_model(exported.model, workdir / "model.onnx")

    def record(stage: str, graph: Graph) -> Graph:
        if workdir is not None:
            write_file(workdir / f"graph_{stage}.txt", format_graph(graph))
        if workdir is not None or stage == "step":
            verify_graph(graph)
        return graph

    return record


def _with_state(graph: Graph, exported: Exported) -> Graph:
    """Next values of captured tensors become updates. Those that cannot be written in place stay outputs."""
    results = [leaf.name for leaf in exported.leaves if isinstance(leaf, Output)]
    outputs = {name: graph.outputs[name] for name in (*results, *graph.outputs)}
    updates = {name: outputs.pop(x) for name, x in exported.updates.items() if name not in exported.fed}
    return replace(graph, outputs=outputs, updates=updates)


def _freeze(graph: Graph, exported: Exported, staged: Sequence[str]) -> Graph:
    """Parameters that the objective only reads become constants."""
    tensors = {
        name: in_memory_order(tensor.detach())
        for name, tensor in exported.captured.items()
        if isinstance(tensor, torch.nn.Parameter) and name not in exported.updates and name not in staged
    }
    constants = {graph.inputs[name]: ops.constant(tensor) for name, tensor in tensors.items()}
    inputs = {name: node for name, node in graph.inputs.items() if name not in tensors}
    return replace(graph.with_roots(substitute(graph.roots, constants)), inputs=inputs)


def _streamlined(graph: Graph, exported: Exported, rolls: bool) -> Graph:
    """A scan gives a table one dense gradient. So a loop that chooses rows of a sparse one stays unrolled."""
    streamlined, tables = streamline(graph, rolls), {graph.inputs[name] for name in exported.sparse}
    if tables and any(x.op == "scan" and tables.intersection(x.inputs) for x in toposort(streamlined.roots)):
        return streamline(graph, rolls=False)
    return streamlined


def skips_rows(engine: str, device: torch.device) -> bool:
    """Whether loops can stop at a count, without which gathering the live rows would only add work."""
    return engine == "native" and BACKENDS.get(device.type) == "cpu"


def _losses(graph: Graph, exported: Exported, goal: Goal) -> list[Node]:
    own = [graph.outputs[exported.loss]] if goal.differentiate and exported.loss else []
    return [*own, *training_ops.losses(graph.roots)]


def _packed(graph: Graph, exported: Exported, losses: Sequence[Node]) -> Graph:
    edges = [name for checkpoint in exported.checkpoints for names in checkpoint for name in names]
    return pack_live_rows(graph, _liveness(graph, exported, losses), exported.masked_outputs, edges)


def _liveness(graph: Graph, exported: Exported, losses: Sequence[Node]) -> Liveness:
    names = set(exported.fed).difference(_differentiated(exported))
    data = {x for name, x in graph.inputs.items() if name in names}
    threshold = layouts.FOR_PADDING if _pads_inner_axes(exported) else layouts.FOR_MASKS
    return Liveness(_without_checkpoints(graph, exported)[0].roots, losses, data, threshold)


def _pads_inner_axes(exported: Exported) -> bool:
    """Padding along a first axis lies behind the real rows already."""
    ranges = exported.dynamism.ranges if exported.dynamism else ()
    return any(axis > 0 for each in ranges for _, axis in each.axes)


def keepers_of_rows(exported: Exported, flags: Flags) -> dict[Node, bool]:
    """What keeps rows alive that a mask would otherwise let a step skip, and whether each is a result."""
    graph = _streamlined(to_graph(exported.model), exported, rolls=flags.blockfusion_level > 0)
    return {x: x in graph.roots and x.size > 1 for x in keepers(_liveness(graph, exported, losses=()))}


def _without_checkpoints(graph: Graph, exported: Exported) -> tuple[Graph, list[Checkpoint]]:
    """The values at the edges of checkpoints are outputs only so that earlier passes keep track of them."""
    outputs, checkpoints = dict(graph.outputs), []
    for inputs, results in exported.checkpoints:
        checkpoints.append(Checkpoint(tuple(map(outputs.pop, inputs)), tuple(map(outputs.pop, results))))
    return replace(graph, outputs=outputs), checkpoints


def _differentiate(
    graph: Graph, exported: Exported, scaled: bool, checkpoints: Sequence[Checkpoint]
) -> tuple[Graph, dict[str, Node]]:
    assert exported.loss is not None
    loss = graph.outputs[exported.loss]
    cotangent = full(loss.shape, 1, loss.dtype)
    if scaled:
        scale = ops.placeholder(LOSS_SCALE, (), torch.float64)
        graph = replace(graph, inputs={**graph.inputs, LOSS_SCALE: scale})
        cotangent = ops.reshape(ops.cast(scale, loss.dtype), loss.shape)
    names = _differentiated(exported)
    found = autodiff.gradients([loss], [cotangent], [graph.inputs[name] for name in names], checkpoints)
    return graph, {name: x for name, x in zip(names, found) if x is not None}


def _differentiated(exported: Exported) -> list[str]:
    return [*exported.trained, *exported.autograd_inputs]


def _with_gradients(graph: Graph, gradients: Mapping[str, Node], sparse: Collection[str]) -> Graph:
    return replace(graph, outputs={**graph.outputs, **gradient_outputs(gradients, sparse)})


def _accumulating(graph: Graph, weights: Sequence[str]) -> Graph:
    """The gradients of these weights are added to their `.grad`, and are no longer outputs."""
    inputs, outputs, updates = dict(graph.inputs), dict(graph.outputs), dict(graph.updates)
    for name in filter(graph.outputs.__contains__, map(gradient_name, weights)):
        gradient = outputs.pop(name)
        inputs[name] = ops.placeholder(name, gradient.shape, gradient.dtype)
        updates[name] = inputs[name] + gradient
    return replace(graph, inputs=inputs, outputs=outputs, updates=updates)


def gradient_outputs(gradients: Mapping[str, Node], sparse: Collection[str]) -> dict[str, Node]:
    outputs = {}
    for name, gradient in gradients.items():
        if name not in sparse:
            outputs[gradient_name(name)] = gradient
        elif rows := AddedRows.of_gradient(gradient):
            outputs[positions_name(name)], outputs[gradient_name(name)] = sparse_parts(rows)
        else:
            raise UnsupportedError(f"{name} has sparse gradients that do not come from its lookups alone")
    return outputs


def _optimize(
    graph: Graph,
    gradients: Mapping[str, Node],
    plan: UpdatePlan | None,
    averager: Averager | None,
    exported: Exported,
) -> tuple[Graph, UpdatePlan | None]:
    """The graph with the update, or else with the gradients as outputs, and the plan that it carries out."""
    averaged = averager(exported.captured, graph, gradients) if plan and averager else (graph, gradients)
    if plan is None or averaged is None:
        return _with_gradients(graph, gradients, exported.sparse), None
    graph, gradients = averaged
    weights = {name: graph.updates.get(name, graph.inputs[name]) for name in gradients}
    inputs, updates = optimizers.optimize(plan, weights, gradients)
    return replace(graph, inputs={**graph.inputs, **inputs}, updates={**graph.updates, **updates}), plan
