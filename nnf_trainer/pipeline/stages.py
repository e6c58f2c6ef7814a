"""The order of the stages from an ONNX model to the graph of a whole step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..codegen_flags import Flags
from ..frontend.dynamism import WRONG_GUESS
from ..frontend.exporter import Exported
from ..frontend.results import Output
from ..frontend.tracing.captures import in_memory_order
from ..graph import ops, training_ops
from ..graph.checkpoints import Checkpoint
from ..graph.forward import streamline
from ..graph.ir import Graph, Node, substitute, toposort
from ..graph.liveness.keepers import keepers
from ..graph.optimizers import UpdatePlan
from ..graph.text import format_graph
from ..graph.verify import verify_graph
from ..onnx_io.files import write_traced_model
from ..onnx_io.importer import to_graph
from ..support.files import write_file
from .goal import Goal
from .gradients import accumulating, add_gradients, add_update, with_gradients
from .live_rows import liveness_of, losses_of, skips_rows, with_packed_rows, without_checkpoints
from .toolchain import Toolchain


def step_graph(
    exported: Exported,
    goal: Goal,
    plan: UpdatePlan | None,
    toolchain: Toolchain,
    staged: Sequence[str],
    device: torch.device,
    as_alternative: bool = False,
) -> tuple[Graph, UpdatePlan | None]:
    """The graph of the whole step, and `plan` if that graph carries it out.

    `as_alternative` gathers the live rows for a back end that does not always, and leaves the outputs alike.
    """
    flags, record = toolchain.flags, _recorder(toolchain.workdir, exported)
    graph = record("imported", _with_state(to_graph(exported.model), exported))
    if not flags.training_mode:
        graph = record("frozen", _freeze(graph, exported, staged))
    graph = record("rolled", _streamlined(graph, exported, rolls=flags.blockfusion_level > 0))
    if as_alternative or skips_rows(toolchain.engine, device):
        losses = losses_of(graph, exported, goal)
        graph = record("packed", with_packed_rows(graph, exported, losses, crops=not as_alternative))
    graph, checkpoints = without_checkpoints(graph, exported)
    graph = training_ops.expand(graph)
    if goal.differentiate:
        graph, gradients = add_gradients(graph, exported, goal.scaled, checkpoints)
        record("differentiated", with_gradients(graph, gradients, exported.sparse))
        graph, plan = add_update(graph, gradients, plan, goal.averager, exported)
        if plan is None and goal.accumulates and not exported.autograd_inputs:
            graph = accumulating(graph, [x for x in exported.trained if x not in exported.sparse])
    if device.type == "cuda":  # which reports the first check that fails: after a wrong guess, any other may
        graph = replace(graph, checks=tuple(sorted(graph.checks, key=lambda x: WRONG_GUESS not in x.message)))
    return record("step", graph), plan


def forward_graph(exported: Exported, flags: Flags, device: torch.device) -> tuple[Graph, list[Checkpoint]]:
    """For a caller that differentiates by itself. The next values of written inputs are outputs."""
    graph = _streamlined(to_graph(exported.model), exported, rolls=flags.blockfusion_level > 0)
    graph = with_packed_rows(graph, exported, losses=()) if skips_rows("native", device) else graph
    return without_checkpoints(graph, exported)


def keepers_of_rows(exported: Exported, flags: Flags) -> dict[Node, bool]:
    """What keeps rows alive that a mask would otherwise let a step skip, and whether each is a result."""
    graph = _streamlined(to_graph(exported.model), exported, rolls=flags.blockfusion_level > 0)
    return {x: x in graph.roots and x.size > 1 for x in keepers(liveness_of(graph, exported, losses=()))}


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
