"""The reference engine: the training graph, interpreted op by op."""

import time
from collections.abc import Mapping, Sequence

import torch

from ..graph import composites, interpreter
from ..graph.ir import Graph
from .base import Executable, Options, Report, StepReport


class Interpreted(Executable):
    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph = graph.rewritten(composites.expand)
        self._options = options
        self._bound: dict[str, torch.Tensor] = {}

    def bind(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._bound.update(tensors)

    def __call__(self, fed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        graph, device = self._graph, self._options.device
        tensors = {**self._bound, **dict(zip(self._options.fed, fed, strict=True))}
        given = {
            graph.inputs[name]: x.detach().to(device) for name, x in tensors.items() if name in graph.inputs
        }
        values = iter(interpreter.run(graph.roots, given, device))
        for check in graph.checks:
            if not next(values):
                raise check.error(check.message)
        results = [value.clone(memory_format=torch.contiguous_format) for value in values]
        for name, value in zip(graph.updates, results[len(graph.outputs) :]):
            tensors[name].data.copy_(value)
        return results[: len(graph.outputs)]

    def report(self, fed: Sequence[torch.Tensor]) -> Report:
        start = time.perf_counter()
        self(fed)
        return Report((StepReport("interpreter", "the whole graph", (), time.perf_counter() - start),), 0)


def build(graph: Graph, options: Options) -> Interpreted:
    return Interpreted(graph, options)
