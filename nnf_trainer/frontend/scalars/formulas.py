"""Formulas: what Python computed from symbolic numbers, to be done again on the host before each step.

A trace that takes a number as an input still runs Python code on it: `math.cos(step / total)`, or
`if weight > 0`. Doing the same on the host gives exactly Python's results, and tells whether the trace's
branches are still the ones that Python would take.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...graph.ir import exact_key
from ...support.python_source import PythonSource

_FEW = 8  # programs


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

    def holds_for(self, value: Any) -> bool:
        return type(value) is type(self.value) and exact_key(value) == exact_key(self.value)


Script = Sequence[Formula | Assumption]


class AssumptionError(Exception):
    """These numbers need another trace."""

    def __init__(self, assumption: Assumption, found: Any) -> None:
        self.assumption, self.found = assumption, found


def shapes_for_tensors(leaves: Sequence[Any]) -> list[Any]:
    return [leaf.shape if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def script_function(script: Script, leaf_count: int) -> Callable[[list[Any]], list[Any]]:
    """A function of the leaves, with shapes for tensors, that gives them and then each formula's value.

    An assumption stands before the formulas that it protects, as `if n:` does before `1 / n`.
    """
    source = PythonSource("leaves")
    names = [f"leaves[{position}]" for position in range(leaf_count)]
    for line in script:
        if isinstance(line, Assumption):
            name = names[line.position]
            holds = f"{name} is {source.name(line.value)} or {source.call(line.holds_for, [name])}"
            source.add(f"if not ({holds}): raise {source.call(AssumptionError, [source.name(line), name])}")
        elif line.operands:
            names.append(source.variable(source.call(line.function, [names[i] for i in line.operands])))
        else:
            names.append(source.name(line.function()))
    return source.returning(f"[*leaves, {', '.join(names[leaf_count:])}]")


def with_formulas(leaves: Sequence[Any], script: Script) -> list[Any]:
    """`leaves`, with the shape of each tensor in its place, and after them the value of each formula."""
    return script_function(script, len(leaves))(shapes_for_tensors(leaves))


def needed_exactly(script: Script, leaf_count: int) -> Iterator[int]:
    """The leaves that would need a trace for each of their values.

    `count % 2` needs only two, and under `if count == 100:` there is only one.
    """
    formulas = dict(enumerate((line for line in script if isinstance(line, Formula)), leaf_count))
    constants = {
        position: formula.function() for position, formula in formulas.items() if not formula.operands
    }
    few = {
        position
        for position, formula in formulas.items()
        if formula.function is operator.mod and constants.get(formula.operands[1]) in range(_FEW + 1)
    }
    for line in (line for line in script if isinstance(line, Assumption)):
        test = formulas.get(line.position)
        if line.value is True and test and test.function is operator.eq and test.operands[1] in constants:
            few.add(test.operands[0])
        elif (
            isinstance(line.value, int | float) and type(line.value) is not bool and line.position not in few
        ):
            yield from line.sources
