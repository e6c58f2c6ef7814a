"""Formulas: what Python computed from symbolic numbers, to be done again on the host before each step.

A trace that takes a number as an input still runs Python code on it: `math.cos(step / total)`, or
`if weight > 0`. Doing the same on the host gives exactly Python's results, and tells whether the trace's
branches are still the ones that Python would take.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...graph.ir import exact_key


@dataclass(frozen=True)
class Formula:
    """Appends `function` of the values at the positions `operands`."""

    function: Callable[..., Any]
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Assumption:
    """The value at `position` is exactly what it was when the objective was traced."""

    position: int
    value: Any
    sources: frozenset[int]  # the leaves from which it comes
    line: str  # where the objective read it

    def holds(self, values: Sequence[Any]) -> bool:
        value = values[self.position]
        if value is self.value:  # as a type or a truth value is
            return True
        return type(value) is type(self.value) and exact_key(value) == exact_key(self.value)


class AssumptionError(Exception):
    """These numbers need another trace."""

    def __init__(self, assumption: Assumption) -> None:
        self.assumption = assumption


def with_formulas(leaves: Sequence[Any], script: Sequence[Formula | Assumption]) -> list[Any]:
    """`leaves`, with the shape of each tensor in its place, and after them the value of each formula.

    An assumption stands before the formulas that it protects, as `if n:` does before `1 / n`.
    """
    values = [leaf.shape if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    for line in script:
        if isinstance(line, Formula):
            values.append(line.function(*[values[position] for position in line.operands]))
        elif not line.holds(values):
            raise AssumptionError(line)
    return values
