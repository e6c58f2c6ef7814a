"""Rolls a Python loop over time, which arrives unrolled, back into a scan.

The loop's body is a guess, made from one of the clocks that `clocks.py` finds. The guess is then unrolled
again, and only the nodes that this rebuilds are replaced. Nodes are interned, so a bad guess cannot give a
wrong value.
"""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from . import batching, clocks, ops
from .clocks import Clock
from .ir import Graph, Node, originating, substitute, toposort, users_of
from .op_table import PROVISIONAL, TUPLES, VIEWS
from .stacking import FEWEST_STEPS, Stacker, alike, batch_across_steps, depend_on, toposort_since
from .traversal import postorder

Binding = dict[Node, Node]  # for each node of a template, the one that plays its part in some iteration


@dataclass(frozen=True)
class Template:
    """One iteration of a loop. All that its nodes read besides `carries` and `items` is invariant."""

    nodes: list[Node]
    carries: Binding  # each value of the previous iteration, and its successor among `nodes`
    items: list[Node]  # what differs between iterations, but is not computed from the previous one

    @functools.cached_property
    def inside(self) -> frozenset[Node]:
        return frozenset(self.nodes)

    @functools.cached_property
    def varying(self) -> frozenset[Node]:
        return self.inside.union(self.carries, self.items)


def roll(graph: Graph) -> Graph:
    """Stacked layers become one scan each. What does not depend on a carry is batched."""
    for find_clocks in (clocks.of_weights, clocks.of_longest_path):
        while rolled := _with_scans(graph, find_clocks(graph.roots)):
            graph = rolled
    return batch_across_steps(graph) if any(x.op == "scan" for x in toposort(graph.roots)) else graph


def _with_scans(graph: Graph, candidates: Sequence[Clock]) -> Graph | None:
    """Rolls the loop of each clock that has one. None if that leaves the graph no smaller."""
    if not candidates:
        return None
    nodes = toposort(graph.roots)
    users, differentiated = users_of(nodes), _reached_by_gradients(graph)
    new: Binding = {}  # the nodes of the loops rolled so far and all that they read, in the rolled graph
    rolled: set[Node] = set()
    for clock in candidates:
        if clock[len(clock) // 2] in rolled:
            continue
        # What follows a loop may look like one more tick.
        loop = _loop_of(clock, users) or _loop_of(clock[:-1], users)
        if loop is None:
            continue
        template, iterations = loop
        for stretch in _split_where_gradients_stop(template, iterations, differentiated):
            replacements = _scanned(template, stretch, differentiated)
            for node in toposort(replacements.values(), stop=new):
                with originating(node.origin):
                    new[node] = node.over(new)
            new.update({old: new[entry] for old, entry in replacements.items()})
            rolled.update(replacements)
    roots = substitute(graph.roots, new) if new else graph.roots
    return graph.with_roots(roots) if _work(toposort(roots)) < _work(nodes) else None


def _loop_of(clock: Clock, users: Mapping[Node, list[Node]]) -> tuple[Template, list[Binding]] | None:
    template = _guess(clock)
    if template is None:
        return None
    iterations = _iterations(template, users)
    # Far fewer iterations than ticks are an inner loop, or a part of an irregular one.
    return (template, iterations) if len(iterations) >= len(clock) // 2 else None


def _work(nodes: Sequence[Node]) -> int:
    """How many of `nodes` do more than move values, as those around a scan do."""
    return sum(x.op not in VIEWS and x.op not in ("get", "concat") for x in nodes if x.inputs)


def _reached_by_gradients(graph: Graph) -> set[Node]:
    def passes_none_on(x: Node) -> bool:
        return x.op == "stop_gradient" or not (x.dtype.is_floating_point or x.op in TUPLES)

    passes = [x for x in toposort(graph.roots) if x.op == "gradient"]
    return set(postorder([*graph.outputs.values(), *passes], lambda x: x.inputs, passes_none_on))


def _split_where_gradients_stop(
    template: Template, iterations: Sequence[Binding], differentiated: set[Node]
) -> list[list[Binding]]:
    """The stretches that are long enough to roll. A scan's gradient goes back through all of its steps."""

    def has_gradients(iteration: Binding) -> list[bool]:
        ends = (template.carries.keys(), template.carries.values())
        return [any(iteration.get(x) in differentiated for x in end) for end in ends]

    stretches = [list(stretch) for _, stretch in itertools.groupby(iterations, has_gradients)]
    return [stretch for stretch in stretches if len(stretch) >= FEWEST_STEPS - 1]


def _times(clock: Clock) -> dict[Node, int]:
    """The most ticks on a path to each node that follows one, itself apart. For all others it is 0."""
    ticks, time = set(clock), collections.defaultdict[Node, int](int)
    for node in toposort_since(clock, min(x.serial for x in clock)):
        time[node] = max((time[x] + (x in ticks) for x in node.inputs), default=0)
    return time


def _guess(clock: Clock) -> Template | None:
    """Compares the last two iterations that the clock spans. The earlier one is the template."""
    time = _times(clock)
    tick_at = {time[x]: x for x in clock}
    now = max(tick_at)
    ticks_form_a_chain = now - 1 in tick_at and len(tick_at) >= len(set(clock)) - 1
    if now < FEWEST_STEPS - 1 or not ticks_form_a_chain:
        return None
    # Walk back from the last two ticks side by side, until the later walk leaves its iteration.
    carries: Binding = {}
    items: dict[Node, None] = {}
    seen: set[Node] = set()
    pairs = [(tick_at[now], tick_at[now - 1])]
    while pairs:
        late, early = pairs.pop()
        if late is early or early in seen:
            continue
        seen.add(early)
        if time[late] == now:
            if not alike(late, early):
                return None
            pairs.extend(zip(late.inputs, early.inputs))
        elif (late.shape, late.dtype) != (early.shape, early.dtype):
            return None
        elif time[late] <= 1:  # the first tick is an initial state, which other loops may start from too
            items[early] = None
        elif time[late] > time[early]:
            carries[early] = late
        else:
            return None
    # A value from further back than one iteration is handed from one carry to another.
    if any(time[late] < now - 1 and late not in carries for late in carries.values()):
        return None
    # A carry need not lead to the clock within one iteration, so its own producers may still be unseen.
    leaves = {*carries, *items}
    body = postorder(carries.values(), lambda x: x.inputs, lambda x: x in leaves or time[x] < now - 1)
    reads_are_known = all(x in seen or time[x] == 0 for node in body for x in node.inputs)
    # A half-precision state may be widened for the next iteration alone.
    seen.update(x for x in body if x.op == "cast" and x.inputs[0] in seen)
    body_repeats = all(x in seen and _fits_in_a_loop(x) for x in body)
    return Template(body, carries, list(items)) if carries and reads_are_known and body_repeats else None


def _fits_in_a_loop(node: Node) -> bool:
    """Loops run in generated code alone, and do not nest."""
    if node.op == "custom_gradient":
        return all(map(_fits_in_a_loop, toposort(node.attrs["backward"].results)))
    return node.op not in ("call", "scan", *PROVISIONAL)


def _match(template: Template, pairs: list[tuple[Node, Node]], known: Binding) -> Binding | None:
    """What must be added to `known` for the first node of each pair to stand for the second."""
    added: Binding = {}
    while pairs:
        pattern, node = pairs.pop()
        counterpart = (known.get(pattern) or added.get(pattern)) if pattern in template.varying else pattern
        if counterpart is not None:
            if counterpart is not node:
                return None
            continue
        if (pattern.shape, pattern.dtype) != (node.shape, node.dtype):
            return None
        if pattern in template.inside:
            if not alike(pattern, node):
                return None
            pairs.extend(zip(pattern.inputs, node.inputs))
        added[pattern] = node
    return added


def _previous(template: Template, iteration: Binding) -> Binding | None:
    """The iteration that computes the carries of this one."""
    binding = _match(template, [(successor, iteration[x]) for x, successor in template.carries.items()], {})
    return binding if binding and all(x in binding for x in (*template.carries, *template.items)) else None


def _next(template: Template, iteration: Binding, users: Mapping[Node, list[Node]]) -> Binding | None:
    """The iteration that reads what this one carries on. The last may lack what nothing needs."""
    successors = template.carries.values()
    if any(successor not in iteration for successor in successors):
        return None
    binding = {carry: iteration[successor] for carry, successor in template.carries.items()}
    computed = [iteration[x] for x in successors if x in template.inside]
    for pattern in template.nodes:
        if pattern in binding:
            continue
        # The pattern's counterpart reads the counterparts of its inputs. Search the fewest users.
        users_of_inputs = [users.get(binding[x], []) for x in pattern.inputs if x in binding]
        for candidate in min(users_of_inputs, key=len, default=[]):
            added = _match(template, [(pattern, candidate)], binding)
            if added and not depend_on([added[x] for x in template.items if x in added], computed):
                binding.update(added)
                break
    has_every_item = all(x in binding for x in template.items)
    advances = any(x in binding for x in successors if x in template.inside)
    return binding if has_every_item and advances else None


def _iterations(template: Template, users: Mapping[Node, list[Node]]) -> list[Binding]:
    itself = {x: x for x in template.varying}
    iterations = collections.deque([itself])
    while earlier := _previous(template, iterations[0]):
        iterations.appendleft(earlier)
    while later := _next(template, iterations[-1], users):
        iterations.append(later)
    return list(iterations)


def _scanned(template: Template, iterations: Sequence[Binding], differentiated: set[Node]) -> Binding:
    """Each node of each iteration, as an element of a scan's result."""
    carries, successors = list(template.carries), list(template.carries.values())
    replacements: Binding = {}
    stacks = Stacker(replacements)
    columns = [[iteration[item] for iteration in iterations] for item in template.items]
    sequences = [batching.every_step(stacks.stack(column), len(iterations)) for column in columns]
    others = [x for x in template.nodes if x not in successors and x.op not in TUPLES]

    def step(state: Sequence[Node], items: Sequence[Node]) -> list[Node]:
        return substitute([*successors, *others], dict(zip([*carries, *template.items], [*state, *items])))

    state = [iterations[0][carry] for carry in carries]
    # An initial value that had no gradient must not get one of zero, with which an optimizer would move it.
    initial = [x if x in differentiated else ops.stop_gradient(x) for x in state]
    with originating(successors[0].origin):
        results = ops.scan(step, initial, sequences, len(iterations))
    # Unrolling the scan again rebuilds the very nodes that it stands for.
    for t in range(len(iterations)):
        values = step(state, [column[t] for column in columns])
        for i, (pattern, value, stack) in enumerate(zip([*successors, *others], values, results)):
            entry = t + 1 if i < len(carries) else t  # a carry's stack starts with its initial value
            if pattern in template.inside:
                replacements.setdefault(value, ops.select(stack, 0, entry))
        state = values[: len(carries)]
    return replacements
