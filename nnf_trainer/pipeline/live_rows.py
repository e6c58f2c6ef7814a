"""Where a step's graph meets liveness by rows: what is data, what is a loss, and what is cropped."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..frontend.exporter import Exported
from ..graph import training_ops
from ..graph.checkpoints import Checkpoint
from ..graph.ir import Graph, Node
from ..graph.liveness import layouts
from ..graph.liveness.needs import Liveness
from ..graph.liveness.packing import pack_live_rows
from .goal import Goal, differentiated
from .toolchain import BACKENDS


def skips_rows(engine: str, device: torch.device) -> bool:
    """Whether every loop can stop at a count. cuBLAS cannot, so CUDA times the step both ways."""
    return engine == "native" and BACKENDS.get(device.type) == "cpu"


def losses_of(graph: Graph, exported: Exported, goal: Goal) -> list[Node]:
    own = [graph.outputs[exported.loss]] if goal.differentiate and exported.loss else []
    return [*own, *training_ops.losses(graph.roots)]


def with_packed_rows(graph: Graph, exported: Exported, losses: Sequence[Node], crops: bool = True) -> Graph:
    edges = [name for checkpoint in exported.checkpoints for names in checkpoint for name in names]
    masked = exported.masked_outputs if crops else ()
    return pack_live_rows(graph, liveness_of(graph, exported, losses), masked, edges)


def liveness_of(graph: Graph, exported: Exported, losses: Sequence[Node]) -> Liveness:
    names = set(exported.fed).difference(differentiated(exported))
    data = {x for name, x in graph.inputs.items() if name in names}
    threshold = layouts.FOR_PADDING if pads_inner_axes(exported) else layouts.FOR_MASKS
    return Liveness(without_checkpoints(graph, exported)[0].roots, losses, data, threshold)


def pads_inner_axes(exported: Exported) -> bool:
    """Padding along a first axis lies behind the real rows already."""
    ranges = exported.dynamism.ranges if exported.dynamism else ()
    return any(axis > 0 for each in ranges for _, axis in each.axes)


def without_checkpoints(graph: Graph, exported: Exported) -> tuple[Graph, list[Checkpoint]]:
    """The values at the edges of checkpoints are outputs only so that earlier passes keep track of them."""
    outputs, checkpoints = dict(graph.outputs), []
    for inputs, results in exported.checkpoints:
        checkpoints.append(Checkpoint(tuple(map(outputs.pop, inputs)), tuple(map(outputs.pop, results))))
    return replace(graph, outputs=outputs), checkpoints
