"""Tensor values that Python may read while tracing, as in `if self.enabled:`.

Those are the ones in which neither the batch, nor a trained tensor, nor a random draw has a part. They can
be worked out before a step, so that a guard can tell whether the trace still stands.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...graph.interpreter import evaluate
from ...graph.ir import Graph
from ...onnx_io import serialize, values
from ...onnx_io.importer import to_graph
from ...onnx_io.values import Value
from ..tracing.captures import Capture, Captures, in_memory_order


@dataclass(frozen=True)
class Reading:
    """One value that Python read."""

    value: Value
    numbers: Tensor
    sources: Sequence[Capture]  # what it is computed from
    line: str


@dataclass(frozen=True)
class EarlyGuesses:
    """What a trace took for granted about the values of captured tensors."""

    graph: Graph
    expected: Sequence[Tensor]

    def hold(self, captured: Mapping[str, Tensor]) -> bool:
        return all(map(torch.equal, _evaluate(self.graph, captured), self.expected))


def sources_of(value: Value, captures: Captures) -> list[Capture] | None:
    """What the value is computed from, or None if only the running step can know it."""
    nodes = values.toposort([value.node])
    untrained = {c.input.node: c for c in captures.inputs.values() if id(c.real) not in captures.trained}
    inputs = [node for node in nodes if node.op == "Input"]
    if value.dtype.is_complex or any(node not in untrained for node in inputs):
        return None
    if any(node.op in ("CustomGradient", "Collective") for node in nodes):
        return None
    return [untrained[node] for node in inputs]


def read(value: Value, captures: Captures, line: str) -> Reading | None:
    """Works out the value now, if that can be done before each step."""
    if (sources := sources_of(value, captures)) is None:
        return None
    (numbers,) = _evaluate(_graph([value], sources), {capture.name: capture.real for capture in sources})
    return Reading(value, numbers.clone(), sources, line)


def gather(readings: Sequence[Reading]) -> EarlyGuesses | None:
    """The premises behind these readings. One of a constant needs none."""
    changeable = [reading for reading in readings if reading.sources]
    if not changeable:
        return None
    sources = [capture for reading in changeable for capture in reading.sources]
    graph = _graph([reading.value for reading in changeable], sources)
    return EarlyGuesses(graph, [reading.numbers for reading in changeable])


def _graph(results: Sequence[Value], sources: Sequence[Capture]) -> Graph:
    inputs = {capture.name: capture.input for capture in sources}
    return to_graph(serialize.to_model(inputs, {f"output_{i}": x for i, x in enumerate(results)}))


def _evaluate(graph: Graph, captured: Mapping[str, Tensor]) -> list[Tensor]:
    given = {node: in_memory_order(captured[name].detach()).cpu() for name, node in graph.inputs.items()}
    with torch.autocast("cpu", enabled=False):
        return evaluate(list(graph.outputs.values()), given, torch.device("cpu"))
