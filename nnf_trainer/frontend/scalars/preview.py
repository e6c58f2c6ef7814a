"""Works out what traced values are for the batch in hand, so that Python can be given their numbers."""

from collections.abc import Callable, Container

import torch
from torch import Tensor

from ...graph import training_ops
from ...graph.interpreter import evaluate
from ...graph.traversal import postorder
from ...onnx_io import serialize
from ...onnx_io.exchange import without_other_ranks
from ...onnx_io.importer import to_graph
from ...onnx_io.values import OnnxNode, Value
from ...support.private.dispatch import without_dispatch_modes
from ..autograd.custom_gradients import as_it_stands, reached_from
from ..tracing.captures import Captures, in_memory_order


class Preview:
    """It runs the reference interpreter, and keeps what that computes, so that each operator runs once."""

    def __init__(self, captures: Captures, device: torch.device) -> None:
        self._captures, self._device = captures, device
        self._inputs: dict[Value, Callable[[], Tensor]] = {}
        self._known: dict[Value, Tensor] = {}  # never a constant, which the importer must see as one

    def give(self, given: Value, numbers: Callable[[], Tensor]) -> None:
        """Says how to get the numbers of an input that is not a captured tensor."""
        self._inputs[given] = numbers

    def of(self, value: Value) -> Tensor | None:
        """None if it takes another rank, or a cotangent."""
        if value in self._known:
            return self._known[value]
        nodes = self._unknown_before(value, again=())
        if passes := [node for node in nodes if node.op == "Gradient"]:  # each needs its forward pass too
            forward = reached_from([x for node in passes for x in node.inputs if x is not None])
            nodes = self._unknown_before(value, again={x.node for x in forward})
        uncast = torch.autocast(self._device.type, enabled=False)
        # Gradients are left unaveraged. That misleads no guess, as a model with exchanges may make none.
        with without_dispatch_modes(), torch.no_grad(), uncast, without_other_ranks():
            if not all(map(self._admit, nodes)):
                return None
            if value in self._known:
                return self._known[value]
            return self._evaluate([as_it_stands(node) for node in nodes if node.op != "Input"], value)

    def _unknown_before(self, value: Value, again: Container[OnnxNode]) -> list[OnnxNode]:
        return postorder([value.node], _producers, lambda x: x.outputs[0] in self._known and x not in again)

    def _admit(self, node: OnnxNode) -> bool:
        if node.op != "Input":
            return node.op != "Collective"
        (given,) = node.outputs
        if given in self._inputs:
            self._known[given] = self._inputs[given]().to(self._device)
        for capture in self._captures.inputs.values():
            if capture.input is given:
                self._known[given] = in_memory_order(capture.real.detach()).to(self._device)
        return given in self._known

    def _evaluate(self, nodes: list[OnnxNode], wanted: Value) -> Tensor:
        computed = {x for node in nodes for x in node.outputs}
        operands = {x: None for node in nodes for x in node.inputs if x in self._known and x not in computed}
        varying: dict[Value, None] = {}
        for node in nodes:
            if any(x in operands or x in varying for x in node.inputs):
                varying.update(dict.fromkeys(node.outputs))
        inputs = {f"input_{i}": x for i, x in enumerate(operands) if x is not None}
        outputs = {f"output_{i}": x for i, x in enumerate([*varying, wanted])}
        graph = training_ops.expand(to_graph(serialize.nodes_to_model(inputs, nodes, outputs)))
        given = {graph.inputs[name]: self._known[x] for name, x in inputs.items()}
        *results, numbers = evaluate([graph.outputs[name] for name in outputs], given, self._device)
        self._known.update(zip(varying, results))
        return numbers


def _producers(node: OnnxNode) -> list[OnnxNode]:
    return [x.node for x in as_it_stands(node).inputs if x is not None]
