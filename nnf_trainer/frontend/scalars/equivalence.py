"""Tells whether two traced values are sure to be equal, because they are computed in the same way."""

from typing import Any

from ...graph.ir import exact_key
from ...onnx_io.notes import Note
from ...onnx_io.values import Value
from .formulas import Formula
from .symbolic_numbers import NumberRecorder


class Equivalence:
    def __init__(self, recorder: NumberRecorder) -> None:
        self._recorder = recorder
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
        if node.op == "Input":  # a number that Python computes is another input each time
            positions = {number: position for position, number in self._recorder.inputs.items()}
            return self._formula_at(positions[value]) if value in positions else node
        # A note only says again, in another form, what the operands and other attributes do.
        attributes = {name: exact_key(x) for name, x in node.attrs.items() if not isinstance(x, Note)}
        return node.op, attributes, node.outputs.index(value), value.type, [x is None for x in node.inputs]

    def _formula_at(self, position: int) -> tuple[Any, ...]:
        """How Python computes the number at this position from the leaves of the batch."""
        if position < self._recorder.leaf_count:
            return "leaf", position
        formulas = [line for line in self._recorder.script if isinstance(line, Formula)]
        formula = formulas[position - self._recorder.leaf_count]
        if not formula.operands:
            return "constant", exact_key(formula.function())
        return formula.function, *map(self._formula_at, formula.operands)


def _numbers_of(value: Value) -> Value:
    """Looks through the operators that change only a gradient."""
    while value.node.op in ("StopGradient", "CustomGradient"):
        operand = value.node.inputs[value.node.outputs.index(value)]
        assert operand is not None
        value = operand
    return value
