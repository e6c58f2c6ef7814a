"""Rolls a Python loop over time, which arrives unrolled, back into a scan.

The loop's body is a guess, made from the repeated use of one weight. The guess is then unrolled again, and
only the nodes that this rebuilds are replaced. Nodes are interned, so a bad guess cannot give a wrong value.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from . import batching, ops
from .ir import VIEWS, Graph, Node, exact_key, originating, substitute, toposort, users_of

FEWEST_STEPS = 4
Binding = dict[Node, Node]


@dataclass(frozen=True)
class Template:
    """One iteration of a loop. All that its nodes read besides `carries` and `items` is invariant."""

    nodes: list[Node]
    carries: Binding  # each value of the previous iteration, and its successor among `nodes`
    items: list[Node]


def roll(graph: Graph) -> Graph:
    """Stacked layers become one scan each, first to last. What does not depend on a carry is batched."""
    tried: set[Node] = set()
    while clock := next(_clocks(toposort(graph.roots), tried), None):
        nodes = toposort(graph.roots)
        template = _guess(nodes, clock)
        iterations = _iterations(template, users_of(nodes)) if template else []
        if template and len(iterations) >= FEWEST_STEPS - 1:
            graph = graph.with_roots(substitute(graph.roots, _scanned(template, iterations)))
    return (
        graph.rewritten(_batch_across_steps) if any(x.op == "scan" for x in toposort(graph.roots)) else graph
    )


def _source(x: Node) -> Node:
    while x.op in VIEWS or x.op in ("stop_gradient", "cast"):
        x = x.inputs[0]
    return x


def _clocks(nodes: Sequence[Node], tried: set[Node]) -> Iterator[list[Node]]:
    """For each weight that is applied again and again, the values that it is applied to."""
    uses: dict[tuple[Node, int, tuple[int, ...]], list[Node]] = collections.defaultdict(list)
    for node in nodes:
        if node.op in ("matmul", "conv"):
            for side in (0, 1):
                uses[node.inputs[side], side, node.shape].append(node.inputs[1 - side])
    for (weight, _, _), operands in sorted(uses.items(), key=lambda use: use[0][0].serial):
        if len(operands) >= FEWEST_STEPS and weight not in tried:
            tried.add(weight)
            yield [_source(x) for x in operands]


def _alike(a: Node, b: Node) -> bool:
    same_type = (a.op, a.shape, a.dtype, len(a.inputs)) == (b.op, b.shape, b.dtype, len(b.inputs))
    return same_type and exact_key(tuple(a.attrs.items())) == exact_key(tuple(b.attrs.items()))


def _guess(nodes: Sequence[Node], clock: Sequence[Node]) -> Template | None:
    """Compares the last two iterations that the clock spans. The earlier one is the template."""
    ticks = set(clock)
    time: dict[Node, int] = {}  # the most ticks on a path to a node, itself apart
    for node in nodes:
        time[node] = max((time[x] + (x in ticks) for x in node.inputs), default=0)
    by_time = {time[x]: x for x in clock}
    now = max(by_time)
    if now < FEWEST_STEPS - 1 or now - 1 not in by_time or len(by_time) < len(ticks) - 1:
        return None
    carries: Binding = {}
    items: dict[Node, None] = {}
    seen: set[Node] = set()
    pairs = [(by_time[now], by_time[now - 1])]
    while pairs:
        late, early = pairs.pop()
        if late is early or early in seen:
            continue
        seen.add(early)
        if time[late] == now and _alike(late, early):
            pairs.extend(zip(late.inputs, early.inputs))
        elif (late.shape, late.dtype) != (early.shape, early.dtype) or time[late] == now:
            return None
        elif time[late] == now - 1:
            carries[early] = late
        else:
            items[early] = None
    # A carry need not lead to the clock within one iteration, so its own producers may still be unseen.
    leaves = {*carries, *items}
    body = [x for x in toposort(carries.values(), stop=leaves) if time[x] == now - 1]
    closed = all(x in leaves or x in seen or time[x] == 0 for node in body for x in node.inputs)
    regular = all(x in seen and "types" not in x.attrs for x in body)
    return Template(body, carries, list(items)) if carries and closed and regular else None


def _match(template: Template, pattern: Node, node: Node, binding: Binding) -> Binding | None:
    """`binding`, extended so that `pattern` stands for `node`."""
    inside, leaves = set(template.nodes), {*template.carries, *template.items}
    binding, pairs = dict(binding), [(pattern, node)]
    while pairs:
        pattern, node = pairs.pop()
        if pattern in binding or not (pattern in inside or pattern in leaves):
            if binding.get(pattern, pattern) is not node:
                return None
            continue
        if pattern in inside and not _alike(pattern, node):
            return None
        if (pattern.shape, pattern.dtype) != (node.shape, node.dtype):
            return None
        binding[pattern] = node
        pairs.extend(zip(pattern.inputs, node.inputs) if pattern in inside else ())
    return binding


def _previous(template: Template, iteration: Binding) -> Binding | None:
    binding: Binding | None = {}
    for carry, successor in template.carries.items():
        binding = None if binding is None else _match(template, successor, iteration[carry], binding)
    return binding


def _next(template: Template, iteration: Binding, users: Mapping[Node, list[Node]]) -> Binding | None:
    if any(successor not in iteration for successor in template.carries.values()):
        return None
    binding = {carry: iteration[successor] for carry, successor in template.carries.items()}
    for pattern in template.nodes:
        bound = [users.get(binding[x], []) for x in pattern.inputs if x in binding]
        candidates = [] if pattern in binding else min(bound, key=len, default=[])
        binding = next(filter(None, (_match(template, pattern, x, binding) for x in candidates)), binding)
    complete = all(x in binding for x in template.items) and any(
        x in binding for x in template.carries.values()
    )
    return binding if complete else None


def _iterations(template: Template, users: Mapping[Node, list[Node]]) -> list[Binding]:
    iterations = collections.deque([{x: x for x in (*template.nodes, *template.carries, *template.items)}])
    while (earlier := _previous(template, iterations[0])) and all(x in earlier for x in template.carries):
        iterations.appendleft(earlier)
    while later := _next(template, iterations[-1], users):
        iterations.append(later)
    return list(iterations)


def _scanned(template: Template, iterations: Sequence[Binding]) -> Binding:
    """Each node of each iteration, as an element of a scan's result."""
    carries, successors = list(template.carries), list(template.carries.values())
    replacements: Binding = {}
    stacks = _Stacker(replacements)
    columns = [[iteration[item] for iteration in iterations] for item in template.items]
    sequences = [batching.every_step(stacks.stack(column), len(iterations)) for column in columns]
    others = [x for x in template.nodes if x not in successors]

    def step(state: Sequence[Node], items: Sequence[Node]) -> list[Node]:
        return substitute([*successors, *others], dict(zip([*carries, *template.items], [*state, *items])))

    state = [iterations[0][carry] for carry in carries]
    with originating(successors[0].origin):
        results = ops.scan(step, state, sequences, len(iterations))
    for t in range(len(iterations)):
        values = step(state, [column[t] for column in columns])
        for i, (value, stack) in enumerate(zip(values, results)):
            replacements.setdefault(value, ops.select(stack, 0, t + (i < len(carries))))
        state = values[: len(carries)]
    return replacements


class _Stacker:
    """Stacks one value of every step, by doing their common ops once on stacked inputs."""

    def __init__(self, replacements: Binding) -> None:
        self._replacements = replacements
        self._stacks: dict[tuple[Node, ...], Node] = {}

    def stack(self, nodes: Sequence[Node]) -> Node:
        pending = [tuple(nodes)]
        while pending:
            column = pending[-1]
            operands = list(zip(*(x.inputs for x in column))) if self._in_step(column) else []
            if missing := [operand for operand in operands if operand not in self._stacks]:
                pending.extend(missing)
                continue
            pending.pop()
            if not operands:
                self._stacks[column] = _stack_leaves(column)
                continue
            with originating(column[0].origin):
                whole = self._stacks[column] = batching.batched(
                    column[0], [self._stacks[x] for x in operands]
                )
            for t, x in enumerate(column):
                self._replacements.setdefault(x, ops.select(whole, 0, t))
        return self._stacks[tuple(nodes)]

    @staticmethod
    def _in_step(column: Sequence[Node]) -> bool:
        first = column[0]
        if first.op not in batching.BATCHABLE or len(set(column)) < len(column):
            return False
        if not all(_alike(first, x) for x in column):
            return False
        operands = list(zip(*(x.inputs for x in column)))
        if any(len({(x.shape, x.dtype) for x in operand}) > 1 for operand in operands):
            return False
        # A value that feeds its own next step is a recurrence, which cannot be done at once.
        return first not in toposort([column[1]], stop=_Older(first))


@dataclass(frozen=True)
class _Older:
    """The nodes that were built before `node`, and so cannot depend on it."""

    node: Node

    def __contains__(self, other: object) -> bool:
        return isinstance(other, Node) and other.serial < self.node.serial


def _stack_leaves(column: Sequence[Node]) -> Node:
    first = column[0]
    if all(x is first for x in column):
        return ops.unsqueeze(first, 0)
    if all(x.op == "full" for x in column):
        values = torch.tensor([x.attrs["value"] for x in column], dtype=first.dtype, device="cpu")
        table = ops.constant(values.reshape(-1, *[1] * first.rank))
        return ops.broadcast(table, (len(column), *first.shape))
    if all(x.op == "slice" and x.inputs == first.inputs for x in column):
        axis = first.attrs["axis"]
        starts = [x.attrs["start"] for x in column]
        strides = {b - a for a, b in itertools.pairwise(starts)}
        plain = all((x.attrs["axis"], x.attrs["step"]) == (axis, 1) for x in column)
        if plain and len(strides) == 1 and (stride := strides.pop()):
            size = first.shape[axis]
            span = ops.narrow(first.inputs[0], axis, min(starts), max(starts) - min(starts) + size)
            steps = ops.move_axis(ops.window(span, axis, size, abs(stride)), axis, 0)
            return steps if stride > 0 else ops.flip(steps, 0)
    return ops.stack(column)


def _batch_across_steps(node: Node) -> Node | None:
    """What is done to each step's result before all are concatenated, or added up, is done to all at once."""
    if node.op == "concat" and _repeats(node.inputs):
        steps = batching.every_step(_Stacker({}).stack(node.inputs), len(node.inputs))
        return ops.reshape(ops.move_axis(steps, 0, node.attrs["axis"]), node.shape)
    return None


def _repeats(nodes: Sequence[Node]) -> bool:
    return len(nodes) >= FEWEST_STEPS and len({(x.op, x.shape) for x in nodes}) == 1
