"""Values whose gradient is not that of the operators that computed them.

Their backward functions are traced last, and only where the loss's gradient reaches them.
"""

from collections.abc import Callable, Sequence

from ...errors import UnsupportedError
from ...onnx_io import values
from ...onnx_io.serialize import Subgraph
from ...onnx_io.values import OnnxNode, Value
from ..tracing import frames

# From the cotangent of each value that the gradient reaches to the gradient, if any, of each source.
Backward = Callable[[Sequence[Value | None]], Sequence[Value | None]]


class CustomGradients:
    def __init__(self) -> None:
        self.backward_of = ""  # while a backward function is traced, the source line of its forward
        self._waiting: dict[OnnxNode, tuple[Backward, str]] = {}

    def attach(self, results: Sequence[Value], sources: Sequence[Value], backward: Backward) -> list[Value]:
        """`results`, none of which is live, with a gradient that `backward` sends to `sources`."""
        node = OnnxNode("CustomGradient", [*results, *sources], [x.type for x in results])
        self._waiting[node] = backward, frames.user_line()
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

    def trace_backwards(self, loss: Value | None) -> None:
        """Traces the backward functions that the loss needs. The other nodes come to stop gradients."""
        reached = reached_from(loss)
        for node, (backward, line) in reversed(list(self._waiting.items())):
            if not reached.isdisjoint(node.outputs):
                self.backward_of = line
                _close(node, backward, reached)
        self.backward_of = ""
        for node in self._waiting:
            if "backward" not in node.attrs:
                node.op, node.inputs = "StopGradient", node.inputs[: len(node.outputs)]


def sparse_receivers(loss: Value | None) -> set[Value]:
    """The values that get their whole gradient from sparse lookups. Any other term would make it dense."""
    readers = {x.node for x in reached_from(loss)}
    sparse = {x for node in readers if node.op == "SparseGather" for x in node.inputs if x is not None}
    return sparse.difference(x for node in readers if node.op != "SparseGather" for x in node.inputs)


def reached_from(loss: Value | None) -> set[Value]:
    """The values to which the loss's gradient flows."""
    frontier = [loss] if loss is not None and loss.live else []
    reached = set(frontier)
    while frontier:
        new = {x for x in frontier.pop().node.inputs if x is not None and x.live} - reached
        reached |= new
        frontier.extend(new)
    return reached


def _close(node: OnnxNode, backward: Backward, reached: set[Value]) -> None:
    """Gives the node its backward graph, and as further inputs the older values which that reads."""
    values.origin.set(node.origin)
    cotangents = [values.placeholder(*x.type) for x in node.outputs]
    since = cotangents[0].node.serial  # the nodes from here on belong to the backward
    results, sources = node.inputs[: len(cotangents)], node.inputs[len(cotangents) :]
    found = backward([g if x in reached else None for x, g in zip(node.outputs, cotangents)])
    gradients = [g for g in found if g is not None]
    if not gradients:
        return
    receivers = [x for x, g in zip(sources, found, strict=True) if g is not None]
    body = values.toposort([g.node for g in gradients], since)
    operands = [x for inner in body for x in inner.inputs if x is not None]

    def is_saved(x: Value) -> bool:
        # A tensor that only the backward uses is captured late, and is still an input of the whole model.
        from_outside = x.node.serial < since or x.node.op == "Input"
        return from_outside and x not in cotangents and x.node.op != "Constant"

    saved = [x for x in dict.fromkeys([*operands, *gradients]) if is_saved(x)]
    node.inputs = [*results, *receivers, *saved]
    node.attrs["backward"] = Subgraph([*saved, *cotangents], body, gradients)
