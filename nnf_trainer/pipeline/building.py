"""Makes a program of a trace: from the disk cache, or through the stages and a back end."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..backends import cache
from ..backends.base import Executable, Options
from ..backends.host_state import WithHostState
from ..codegen_flags import Flags
from ..errors import UnsupportedError
from ..frontend.exporter import Exported
from ..frontend.tracing.captures import in_memory_order
from ..graph.ir import Graph
from ..graph.optimizers import UpdatePlan
from ..graph.outline import Outline
from ..guards.retrace import Traced
from ..onnx_io.importer import origin_of
from ..support.process import compiling
from .cache_keys import cache_key
from .goal import LOSS_SCALE, Goal, differentiated
from .stages import step_graph
from .toolchain import Toolchain, backend, backend_for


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

    key = cache_key(exported, goal, wanted, toolchain, options)
    if key and (files := cache.read(key)):
        source = replace(exported, captured={})  # the graph is built from the model alone
        graph_of = functools.cache(lambda: step_graph(source, goal, wanted, toolchain, staged, device)[0])
        outline = Outline.from_json(json.loads(files["outline.json"]))
        executable = backend("cpu").restored(files, graph_of, options)
        return Compiled(exported, outline, graph_of, executable, options, staged, wanted)

    graph, plan = step_graph(exported, goal, wanted, toolchain, staged, device)
    if toolchain.engine == "onnxruntime" and goal.differentiate:
        objective = (exported.model, exported.loss, differentiated(exported), exported.updates)
        executable = backend(toolchain.engine).build(*objective, plan, graph, options)
    else:
        packed = _with_live_rows(exported, goal, wanted, toolchain, staged, device)
        executable = _build(graph, options, exported, toolchain.engine, packed)
    outline = Outline.of(graph)
    if key and (files := backend("cpu").stored(executable)):
        cache.write(key, files | {"outline.json": json.dumps(outline.to_json()).encode()})
    return Compiled(exported, outline, lambda: graph, executable, options, staged, plan)


def _with_live_rows(
    exported: Exported,
    goal: Goal,
    plan: UpdatePlan | None,
    toolchain: Toolchain,
    staged: Sequence[str],
    device: torch.device,
) -> Callable[[], Graph] | None:
    """For CUDA, which may ask much later. So the graph must follow from the model alone."""
    if device.type != "cuda" or goal.averager or not toolchain.flags.training_mode:
        return None
    source, quiet = replace(exported, captured={}), replace(toolchain, workdir=None)

    def build() -> Graph:
        with compiling(), torch.autocast(device.type, enabled=False):
            return step_graph(source, goal, plan, quiet, staged, device, as_alternative=True)[0]

    return functools.cache(build)


def _build(
    graph: Graph, options: Options, exported: Exported, engine: str, packed: Callable[[], Graph] | None
) -> Executable:
    build, state = backend_for(engine, options.device).build, _host_state(exported, options.device)
    if any(x.type != "cpu" for x in exported.elsewhere.values()):
        raise UnsupportedError(f"it runs on {options.device}, and uses another device too")
    results = [name for name in graph.outputs if name in exported.elsewhere]
    if not (state or results):
        return build(graph, replace(options, packed=packed))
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
