"""Reverse-mode differentiation. `None` stands for a gradient that is zero because nothing flows."""

import collections
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence

from ..errors import UnsupportedError
from . import batching, calls, ops
from .derivatives import RULES, Cotangents, Region
from .ir import Body, Node, originating, substitute, toposort


def gradients(outputs: Sequence[Node], cotangents: Sequence[Node], wrt: Sequence[Node]) -> list[Node | None]:
    """The gradient of sum(output * cotangent) with respect to each of `wrt`."""
    nodes = toposort(outputs)
    active = _active(nodes, set(wrt))
    incoming: dict[Node, list[Node | Region]] = collections.defaultdict(list)
    projected: dict[Node, dict[int, Node]] = collections.defaultdict(dict)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        incoming[output].append(cotangent)
    for node in reversed(nodes):
        if node not in active or not node.inputs or not (node in incoming or node in projected):
            continue
        with originating(node.origin):
            if node.op == "get":
                projected[node.inputs[0]][node.attrs["position"]] = _total(node, incoming[node])
                continue
            if node.op == "scan":
                parts = _scan_gradient(node, projected[node], [x in active for x in node.inputs])
            elif node.op == "custom_gradient":
                parts = _custom_gradient(node, projected[node])
            elif node.op in RULES:
                parts = RULES[node.op](_total(node, incoming[node]), node, *node.inputs)
            else:
                raise UnsupportedError(f"{calls.name_of(node.attrs.get('target', node.op))} has no gradient")
        for x, part in zip(node.inputs, parts):
            if part is not None and x in active:
                incoming[x].append(part)
    return [_total(x, incoming[x]) if x in incoming and x in active else None for x in wrt]


def _active(nodes: Sequence[Node], wrt: set[Node]) -> set[Node]:
    """The nodes through which a gradient can reach `wrt`."""
    active = {x for x in wrt if x.dtype.is_floating_point}
    for node in nodes:
        differentiable = node.op != "stop_gradient" and (
            node.dtype.is_floating_point or "types" in node.attrs
        )
        if differentiable and any(x in active for x in node.inputs):
            active.add(node)
    return active


def _total(x: Node, parts: Sequence[Node | Region]) -> Node:
    """Adds cotangents up. The regions of one axis make one concatenation, however many they are."""
    terms = [part for part in parts if isinstance(part, Node)]
    regions = [part for part in parts if isinstance(part, Region)]
    for axis in sorted({region.axis for region in regions}):
        along = [region for region in regions if region.axis == axis]
        cuts = sorted({0, x.shape[axis], *(r.start for r in along), *(r.stop for r in along)})
        following = dict(itertools.pairwise(cuts))
        pieces: dict[int, Node] = {}
        for region in along:
            start = region.start
            while start < region.stop:
                piece = ops.narrow(region.value, axis, start - region.start, following[start] - start)
                pieces[start] = pieces[start] + piece if start in pieces else piece
                start = following[start]
        zeros = ops.zeros_like(x)
        tiled = [pieces.get(a) or ops.narrow(zeros, axis, a, b - a) for a, b in following.items()]
        terms.append(ops.concat(tiled, axis))
    return functools.reduce(operator.add, terms)


def _custom_gradient(node: Node, given: Mapping[int, Node]) -> Cotangents:
    backward: Body = node.attrs["backward"]
    count = len(node.attrs["types"])
    saved = node.inputs[count + len(backward.results) :]
    cotangents = [given.get(i) or ops.zeros_like(value) for i, value in enumerate(node.inputs[:count])]
    return [*[None] * count, *backward(*saved, *cotangents)]


def _scan_gradient(node: Node, given: Mapping[int, Node], wanted: Sequence[bool]) -> Cotangents:
    """A scan in the other direction, which holds only the recurrence.

    All else is done for every step at once, after it: a weight's gradient becomes one long contraction.
    """
    body: Body = node.attrs["body"]
    count, length, reverse = (node.attrs[key] for key in ("carries", "length", "reverse"))
    first_invariant = count + node.attrs["sequences"]
    before, after, initial = (1, 0, length) if reverse else (0, 1, 0)

    # Differentiate one step, at stand-ins for the cotangents of its results.
    fresh = itertools.count(len(body.params))

    def stand_in(x: Node) -> Node:
        return ops.param(next(fresh), x.shape, x.dtype)

    stacks = {
        p: ops.narrow(ops.result(node, i), 0, before, length) for i, p in enumerate(body.params[:count])
    }
    stacks.update(zip(body.params[count:first_invariant], node.inputs[count:]))
    seeds: dict[int, Node] = {}
    for i, stack in given.items():
        seeds[i] = stand_in(body.results[i])
        stacks[seeds[i]] = ops.narrow(stack, 0, after if i < count else 0, length)
    carried: dict[int, Node] = {}
    wrt = [p for i, p in enumerate(body.params) if i < count or wanted[i]]
    while True:  # until no further carry receives a gradient
        flows = [*seeds.items(), *carried.items()]
        step = dict(zip(wrt, gradients([body.results[i] for i, _ in flows], [g for _, g in flows], wrt)))
        reached = [i for i in range(count) if step[body.params[i]] and i not in carried]
        if not reached:
            break
        carried.update((i, stand_in(body.results[i])) for i in reached)

    # What the forward scan can keep is read back, not computed again.
    invariants = dict(zip(body.params[first_invariant:], node.inputs[first_invariant:]))
    kept = {*body.results[:count], *ops.worth_keeping(body.results)}
    for i, value in enumerate(body.results):
        if value in kept and value not in stacks and value not in invariants and value.op != "full":
            stacks[value] = ops.narrow(ops.result(node, i), 0, after if i < count else 0, length)
    recurrence = [g for i in carried if (g := step[body.params[i]])]
    rest = {p: g for p in wrt[count:] if (g := step[p])}
    emitted = _left_in_loop(recurrence, rest, {*stacks, *invariants})
    emitted += [g for g in carried.values() if g not in emitted]
    read = (
        [x for x in toposort([*recurrence, *emitted], stop=stacks) for x in x.inputs] + recurrence + emitted
    )
    items = [x for x in dict.fromkeys(read) if x in stacks]

    def backward_step(carries: list[Node], values: list[Node]) -> list[Node]:
        arguments = {**invariants, **dict(zip(carried.values(), carries)), **dict(zip(items, values))}
        return substitute([*recurrence, *emitted], arguments)

    zeros = [ops.zeros_like(body.results[i]) for i in carried]
    results = ops.scan(backward_step, zeros, [stacks[x] for x in items], length, not reverse)
    stacks.update(zip(emitted, results[len(carried) :]))
    stacks.update((p, ops.unsqueeze(x, 0)) for p, x in invariants.items())

    parts: list[Node | None] = [None] * len(node.inputs)
    for i in range(count):
        ends = [ops.select(results[j], 0, initial) for j, carry in enumerate(carried) if carry == i]
        ends += [ops.select(given[i], 0, initial)] if i in given else []
        parts[i] = functools.reduce(operator.add, ends) if ends else None
    for i, p in enumerate(body.params):
        if p in rest and i < first_invariant:
            parts[i] = batching.every_step(batching.stacked(rest[p], stacks), length)
        elif p in rest:
            parts[i] = batching.summed(rest[p], stacks, length)
    return parts


def _left_in_loop(recurrence: Sequence[Node], rest: Mapping[Node, Node], known: set[Node]) -> list[Node]:
    """The values that the backward scan must emit, for `rest` to be computed outside it."""
    inside = {x for x in toposort(recurrence, stop=known) if x.op != "full"}
    summands = {x for g in rest.values() for x in batching.summands(g)}
    emitted, seen, stack = [], set(known), list(rest.values())
    while stack:
        x = stack.pop()
        if x in seen:
            continue
        seen.add(x)
        movable = x.op in batching.BATCHABLE or (x in summands and x.op in batching.CONTRACTIONS)
        if x in inside or (x.inputs and not movable):
            emitted.append(x)
        else:
            stack.extend(x.inputs)
    return emitted
