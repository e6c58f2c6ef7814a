"""Tells whether two traced values are sure to be equal, because they are computed in the same way."""

from typing import Any

from ...graph.ir import exact_key
from ...onnx_io.notes import Note
from ...onnx_io.values import Value


class Equivalence:
    def __init__(self) -> None:
        self._alike: set[tuple[Value, Value]] = set()

    def holds(self, first: Value, second: Value) -> bool:
        """Whether the same operators compute both from the same inputs."""
        pairs, compared = [(first, second)], set()
        while pairs:
            a, b = map(_numbers_of, pairs.pop())
            if a is b or (a, b) in self._alike or (a, b) in compared:
                continue
            if self._signature(a) != self._signature(b):
                return False
            compared.add((a, b))
            pairs += [(x, y) for x, y in zip(a.node.inputs, b.node.inputs) if x is not None and y is not None]
        self._alike |= compared
        return True

    def _signature(self, value: Value) -> Any:
        """All that says how a value is computed, but for its operands."""
        node = value.node
        if node.op == "Input":
            return node
        # A note only says again, in another form, what the operands and other attributes do.
        attributes = {name: exact_key(x) for name, x in node.attrs.items() if not isinstance(x, Note)}
        return node.op, attributes, node.outputs.index(value), value.type, [x is None for x in node.inputs]


def _numbers_of(value: Value) -> Value:
    """Looks through the operators that change only a gradient."""
    while value.node.op in ("StopGradient", "CustomGradient"):
        operand = value.node.inputs[value.node.outputs.index(value)]
        assert operand is not None
        value = operand
    return value
