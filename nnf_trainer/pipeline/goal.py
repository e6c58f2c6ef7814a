"""What a program is to compute besides its objective's result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ..backends.base import Interlock
from ..frontend.exporter import Exported
from ..graph.ir import Graph, Node
from ..graph.optimizers import UpdatePlan

LOSS_SCALE = "loss_scale"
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


def differentiated(exported: Exported) -> list[str]:
    return [*exported.trained, *exported.autograd_inputs]
