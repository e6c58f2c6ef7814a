"""Values whose gradient is not that of the operators that computed them.

Their backward functions are traced last, and only where the loss's gradient reaches them.
"""

from collections.abc import Callable, Sequence

from ...errors import UnsupportedError
from .. import values
from ..serialize import Subgraph
from ..values import Node, Value

# From the cotangents of the values to the gradient, if any, of each source.
Backward = Callable[[list[Value]], Sequence[Value | None]]


class CustomGradients:
    def __init__(self) -> None:
        self.closing = False  # whether the objective has returned, and backward functions are running
        self._waiting: dict[Node, Backward] = {}

    def attach(self, results: Sequence[Value], sources: Sequence[Value], backward: Backward) -> list[Value]:
        """`results`, none of which is live, with a gradient that `backward` sends to `sources`."""
        node = Node("CustomGradient", [*results, *sources], [x.type for x in results])
        self._waiting[node] = backward
        return node.outputs

    def passing(self, value: Value, source: Value) -> Value:
        """`value`, with its gradient sent unchanged to `source`."""
        if value.type != source.type:
            raise UnsupportedError("a tensor that requires grad changes its shape or dtype behind autograd")
        value = values.stopped(value)
        return self.attach([value], [source], list)[0] if source.live else value

    def trace_backwards(self, loss: Value | None) -> None:
        self.closing = True
        frontier = [loss.node] if loss is not None and loss.live else []
        reached = set(frontier)
        while frontier:
            node = frontier.pop()
            if node in self._waiting:
                _close(node, self._waiting.pop(node))
            following = node.inputs
            if node.op == "CustomGradient":
                following = following[len(node.outputs) :][: len(node.attrs["backward"].results)]
            for x in following:
                if x is not None and x.live and x.node not in reached:
                    reached.add(x.node)
                    frontier.append(x.node)
        for node in self._waiting:
            node.op, node.inputs = "StopGradient", node.inputs[: len(node.outputs)]
        self._waiting.clear()


def _close(node: Node, backward: Backward) -> None:
    """Gives the node its backward graph, and as further inputs the older values which that reads."""
    values.origin.set(node.origin)
    cotangents = [values.placeholder(*x.type) for x in node.outputs]
    since = cotangents[0].node.serial
    results, sources = node.inputs[: len(cotangents)], node.inputs[len(cotangents) :]
    pairs = [(x, g) for x, g in zip(sources, backward(cotangents), strict=True) if g is not None]
    gradients = [g for _, g in pairs]
    body = values.toposort([g.node for g in gradients], since)
    read = dict.fromkeys(
        x for x in (*(x for inner in body for x in inner.inputs), *gradients) if x is not None
    )
    # A tensor that only the backward uses is captured late, and is still an input of the whole model.
    saved = [x for x in read if x not in cotangents and (x.node.serial < since or x.node.op == "Input")]
    saved = [x for x in saved if x.node.op != "Constant"]
    node.inputs = [*results, *(x for x, _ in pairs), *saved]
    node.attrs["backward"] = Subgraph([*saved, *cotangents], body, gradients)
    if not pairs:
        node.op, node.inputs, node.attrs = "StopGradient", results, {}
