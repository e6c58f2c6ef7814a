"""Values whose gradient is not that of the operators that computed them.

Their backward functions are traced at each backward pass, and only where its gradient reaches them.
"""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...errors import UnsupportedError
from ...graph.traversal import postorder
from ...onnx_io import values
from ...onnx_io.serialize import Subgraph
from ...onnx_io.values import OnnxNode, Value
from ..tracing import frames

# From the cotangent of each value that the gradient reaches to the gradient, if any, of each source.
Backward = Callable[[Sequence[Value | None]], Sequence[Value | None]]


class _TracedBackward(NamedTuple):
    cotangents: Sequence[Value]
    gradients: Sequence[Value | None]


class CustomGradients:
    def __init__(self) -> None:
        self.backward_of = ""  # while a backward function is traced, the source line of its forward
        self._functions: dict[OnnxNode, tuple[Backward, str]] = {}
        self._traced: dict[OnnxNode, _TracedBackward] = {}

    def attach(self, results: Sequence[Value], sources: Sequence[Value], backward: Backward) -> list[Value]:
        """`results`, none of which is live, with a gradient that `backward` sends to `sources`."""
        node = OnnxNode("CustomGradient", [*results, *sources], [x.type for x in results])
        self._functions[node] = backward, frames.user_line()
        return node.outputs

    def fill(self, attached: Value, numbers: Value) -> None:
        """Gives one of the values from `attach` other numbers than it was attached with."""
        node = attached.node
        node.inputs[node.outputs.index(attached)] = values.stopped(numbers)

    def passing(self, value: Value, source: Value) -> Value:
        """`value`, with its gradient sent unchanged to `source`."""
        if value.type != source.type:
            raise UnsupportedError("a tensor that requires grad changes its shape or dtype behind autograd")
        value = values.stopped(value)
        if not source.live:
            return value
        return self.attach([value], [source], backward=lambda cotangents: cotangents)[0]

    def trace_backwards(self, outputs: Sequence[Value], are_equal: Callable[[Value, Value], bool]) -> None:
        """Traces the backward functions that one pass needs.

        A node has one backward graph. So in a later pass its function must compute the same as in the first.
        """
        reached = reached_from(outputs)
        for node, (backward, line) in reversed(list(self._functions.items())):
            if reached.isdisjoint(node.outputs):
                continue
            self.backward_of = line
            values.origin.set(node.origin)
            first = self._traced.get(node)
            cotangents = first.cotangents if first else [values.placeholder(*x.type) for x in node.outputs]
            found = backward([g if x in reached else None for x, g in zip(node.outputs, cotangents)])
            if first is None:
                self._traced[node] = _TracedBackward(cotangents, found)
                _close(node, cotangents, found)
            elif not all(a is b or (a and b and are_equal(a, b)) for a, b in zip(first.gradients, found)):
                raise UnsupportedError(f"a custom backward differs between two backward passes ({line})")
        self.backward_of = ""

    def finish(self) -> None:
        """The nodes that no pass has reached come to stop gradients."""
        for node in self._functions.keys() - self._traced.keys():
            _stop(node)


def sparse_receivers(outputs: Sequence[Value]) -> set[Value]:
    """The values that get their whole gradient from sparse lookups. Any other term would make it dense."""
    readers = {x.node for x in reached_from(outputs)}
    sparse = {x for node in readers if node.op == "SparseGather" for x in _sources(node)}
    return sparse.difference(x for node in readers if node.op != "SparseGather" for x in _sources(node))


def reached_from(outputs: Sequence[Value]) -> set[Value]:
    """The values to which their gradients flow."""
    return set(postorder([x for x in outputs if x.live], lambda x: _sources(x.node)))


def _sources(node: OnnxNode) -> list[Value]:
    """The operands to which the node passes a gradient."""
    operands = [] if node.op in values.STOPS_GRADIENTS else node.inputs
    if node.op == "CustomGradient" and "backward" in node.attrs:
        operands = operands[len(node.outputs) :][: len(node.attrs["backward"].results)]
    return [x for x in operands if x is not None and x.live]


def as_it_stands(node: OnnxNode) -> OnnxNode:
    """A custom gradient has no backward graph until a pass reaches it, and so far only passes numbers on."""
    if node.op != "CustomGradient" or "backward" in node.attrs:
        return node
    stopped = copy.copy(node)
    _stop(stopped)
    return stopped


def _stop(node: OnnxNode) -> None:
    node.op, node.inputs = "StopGradient", node.inputs[: len(node.outputs)]


def _close(node: OnnxNode, cotangents: Sequence[Value], found: Sequence[Value | None]) -> None:
    """Gives the node its backward graph, and as further inputs the older values which that reads."""
    since = cotangents[0].node.serial  # the nodes from here on belong to the backward
    results, sources = node.inputs[: len(cotangents)], node.inputs[len(cotangents) :]
    gradients = [g for g in found if g is not None]
    if not gradients:
        _stop(node)
        return
    receivers = [x for x, g in zip(sources, found, strict=True) if g is not None]
    body = list(map(as_it_stands, values.toposort([g.node for g in gradients], since)))
    operands = [x for inner in body for x in inner.inputs if x is not None]

    def is_saved(x: Value) -> bool:
        # A tensor that only the backward uses is captured late, and is still an input of the whole model.
        from_outside = x.node.serial < since or x.node.op == "Input"
        return from_outside and x not in cotangents and x.node.op != "Constant"

    saved = [x for x in dict.fromkeys([*operands, *gradients]) if is_saved(x)]
    node.inputs = [*results, *receivers, *saved]
    node.attrs["backward"] = Subgraph([*saved, *cotangents], body, gradients)
