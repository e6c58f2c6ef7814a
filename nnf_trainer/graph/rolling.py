"""Rolls a Python loop over time, which arrives unrolled, back into a scan.

The loop's body is a guess, made from the repeated use of one weight. The guess is then unrolled again, and
only the nodes that this rebuilds are replaced. Nodes are interned, so a bad guess cannot give a wrong value.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from . import batching, ops
from .ir import VIEWS, Graph, Node, originating, substitute, toposort, users_of
from .stacking import FEWEST_STEPS, Stacker, alike, batch_across_steps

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
    return batch_across_steps(graph) if any(x.op == "scan" for x in toposort(graph.roots)) else graph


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
        if time[late] == now and alike(late, early):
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
    regular = all(x in seen and _fits_in_a_loop(x) for x in body)
    return Template(body, carries, list(items)) if carries and closed and regular else None


def _fits_in_a_loop(node: Node) -> bool:
    """Loops run in generated code alone, and do not nest."""
    if node.op == "custom_gradient":
        return all(map(_fits_in_a_loop, toposort(node.attrs["backward"].results)))
    return node.op not in ("call", "scan")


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
        if pattern in inside and not alike(pattern, node):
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
    stacks = Stacker(replacements)
    columns = [[iteration[item] for iteration in iterations] for item in template.items]
    sequences = [batching.every_step(stacks.stack(column), len(iterations)) for column in columns]
    others = [x for x in template.nodes if x not in successors and "types" not in x.attrs]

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
