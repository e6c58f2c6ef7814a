"""Loops around a kernel's instructions."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from ...schedule.index import Var
from ...schedule.program import Limit, Store
from .captures import LARGEST_LITERAL, CaptureList
from .expressions import Expressions, stored_values
from .machine import Split

Ranges = Callable[[Var], tuple[str, str]]


def ranges_of(split: Split, captures: CaptureList, steps: Mapping[Var, int], limit: Limit | None) -> Ranges:
    """Where the part numbered `part` starts and stops each variable. `steps` has those that skip."""

    def whole_range_of(variable: Var) -> tuple[str, str]:
        # Even a long loop with one part has bounds, so that its code serves any number of threads.
        if variable == split.variable and (split.parts > 1 or variable.extent > LARGEST_LITERAL):
            return captures.bounds(split.bounds)
        return "0", captures.extent(variable, steps.get(variable, 1))

    def range_of(variable: Var) -> tuple[str, str]:
        low, high = whole_range_of(variable)
        if limit is None or variable != limit.variable:
            return low, high
        return captures.limited(limit, low, high, steps.get(variable, 1))

    return range_of


def vector_last(code: Expressions, variables: Iterable[Var]) -> list[Var]:
    return sorted(variables, key=lambda v: v == code.variable)


def nest(code: Expressions, variables: Sequence[Var], ranges: Ranges, stores: Sequence[Store]) -> list[str]:
    values = code.needed(stored_values(stores), ())
    return nest_around(code, variables, ranges, values, [code.store(store) for store in stores])


def nest_around(
    code: Expressions,
    variables: Sequence[Var],
    ranges: Ranges,
    values: Sequence[int],
    innermost: Sequence[str],
) -> list[str]:
    """Loops over `variables`, with each of `values` defined in the outermost loop that can hold it."""
    dependence = code.kernel.dependence()
    levels: list[list[str]] = [[] for _ in range(len(variables) + 1)]
    for i in values:
        level = max((depth for depth, v in enumerate(variables, 1) if v in dependence[i]), default=0)
        levels[level].append(code.define(i))
    lines = [*levels.pop(), *innermost]
    for variable in reversed(variables):
        lines = [*levels.pop(), *code.loop(variable, *ranges(variable), lines)]
    return lines
