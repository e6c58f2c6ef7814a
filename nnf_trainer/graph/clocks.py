"""Finds where an unrolled loop may be.

A clock is a list of values, its ticks, of which each iteration of the loop would compute one.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence

from .ir import Node, Shape, exact_key, toposort, users_of
from .op_table import VIEWS
from .stacking import FEWEST_STEPS, find_partial_sums

Clock = Sequence[Node]

_PRODUCTS = ("matmul", "conv")
_CONVERSIONS = ("stop_gradient", "cast", "autocast")
_FEWEST_STEPS_WITHOUT_PRODUCT = 16  # a shorter chain of maps fuses into one kernel, and stores nothing
_LONGEST_PERIOD = 1024  # nodes of the path in one iteration


def of_weights(roots: Sequence[Node]) -> list[Clock]:
    """For each weight that is applied again and again, oldest first, the values that it is applied to."""
    uses: dict[tuple[Node, int, Shape], list[Node]] = collections.defaultdict(list)
    for node in toposort(roots):
        if node.op in _PRODUCTS:
            for side in (0, 1):
                weight, operand = node.inputs[side], node.inputs[1 - side]
                uses[weight, side, node.shape].append(_source(operand))
    oldest_first = sorted(uses, key=lambda use: use[0].serial)
    return [uses[use] for use in oldest_first if len(uses[use]) >= FEWEST_STEPS]


def _source(x: Node) -> Node:
    """The value of which `x` is only another form."""
    while x.op in VIEWS or x.op in _CONVERSIONS:
        x = x.inputs[0]
    return x


def of_longest_path(roots: Sequence[Node]) -> list[Clock]:
    """A clock for each stretch of the graph's longest path along which the same ops repeat, first to last.

    This finds the loops that apply no weight, or apply one several times in an iteration.
    """
    path = _longest_path(roots)
    stretches = _periodic_stretches([_label(x) for x in path])
    users = users_of(toposort(roots)) if stretches else {}
    found: list[Clock] = []
    for start, stop, period in stretches:
        has_product = any(x.op in _PRODUCTS for x in path[start : start + period])
        if has_product or (stop - start) // period >= _FEWEST_STEPS_WITHOUT_PRODUCT:
            # The loop's state is taken to be its most used value. Cutting there leaves the fewest carries.
            phase = max(range(period), key=lambda i: len(users[path[start + period + i]]))
            found.append(path[start + phase : stop : period])
    return found


def _longest_path(roots: Sequence[Node]) -> list[Node]:
    """From its start. A running total adds no length, since one reduction does better than a loop there."""
    partial_sums = find_partial_sums(roots)
    length: dict[Node, int] = {}
    for node in toposort(roots):
        length[node] = max((length[x] for x in node.inputs), default=0) + (node not in partial_sums)
    path, candidates = [], roots
    while candidates:
        node = max(candidates, key=length.__getitem__)
        candidates = node.inputs
        if node not in partial_sums:
            path.append(node)
    return path[::-1]


def _label(node: Node) -> Hashable:
    """Equal for the same op in each iteration, but not in layers that have weights of their own."""
    weights = tuple(x for x in map(_whole_source, node.inputs) if x.op == "input")
    return node.op, node.shape, node.dtype, exact_key(tuple(node.attrs.items())), weights


def _whole_source(x: Node) -> Node:
    """As `_source`, but it stops at a slice, which may be one step of a sequence."""
    while x.op in ("reshape", "permute", "broadcast", *_CONVERSIONS):
        x = x.inputs[0]
    return x


def _periodic_stretches(labels: Sequence[Hashable]) -> list[tuple[int, int, int]]:
    """The start, stop and period of stretches that do not overlap, in order.

    Of an outer loop and the loops inside it, the period that saves more of the path wins.
    """
    numbers: dict[Hashable, int] = {}
    text = [numbers.setdefault(label, len(numbers)) for label in labels]
    periods = range(1, min(len(text) // FEWEST_STEPS, _LONGEST_PERIOD) + 1)
    runs = {period: list(_runs(text, period)) for period in periods}

    def saved(period: int) -> int:
        return sum(len(run) - period for run in runs[period])

    taken: set[int] = set()
    stretches = []
    for period in sorted(periods, key=saved, reverse=True):
        for run in runs[period]:
            # Neighbouring loops may both claim the nodes at their border.
            if taken.isdisjoint(run[period:-period]):
                taken.update(run)
                stretches.append((run.start, run.stop, period))
    return sorted(stretches)


def _runs(text: Sequence[int], period: int) -> Iterator[range]:
    """The longest ranges in which `text` repeats with this period, at least `FEWEST_STEPS` times."""
    blocks = range(0, len(text) - period + 1, period)
    for _, group in itertools.groupby(blocks, key=lambda i: text[i : i + period]):
        starts = list(group)
        if len(starts) < FEWEST_STEPS - 1:
            continue
        start, stop = starts[0], starts[-1] + period
        while start > 0 and text[start - 1] == text[start - 1 + period]:
            start -= 1
        while stop < len(text) and text[stop] == text[stop - period]:
            stop += 1
        if stop - start >= FEWEST_STEPS * period:
            yield range(start, stop)
