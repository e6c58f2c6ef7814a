"""Reverse-mode differentiation. `None` stands for a gradient that is zero because nothing flows."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from ..errors import UnsupportedError
from . import batching, calls, ops
from .checkpoints import Checkpoint, Replays
from .derivatives import RULES, Cotangents, Region
from .ir import Body, Node, originating, substitute, toposort
from .op_table import CONTRACTIONS, PROVISIONAL, TUPLES
from .scan import Carry, Scan, ScanResult


def gradients(
    outputs: Sequence[Node],
    cotangents: Sequence[Node],
    wrt: Sequence[Node],
    checkpoints: Sequence[Checkpoint] = (),
) -> list[Node | None]:
    """The gradient of sum(output * cotangent) with respect to each of `wrt`."""
    # In this order, all that reads a checkpoint's outputs is differentiated before any of the checkpoint.
    nodes = toposort([*(x for checkpoint in checkpoints for x in checkpoint.outputs), *outputs])
    active = _active(nodes, set(wrt))
    incoming: dict[Node, list[Node | Region]] = collections.defaultdict(list)
    # For a node with several results, the cotangent of each result that has one, by position.
    of_results: dict[Node, dict[int, Node]] = collections.defaultdict(dict)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        incoming[output].append(cotangent)
    replays = Replays(checkpoints, lambda x: _total(x, incoming[x]) if x in incoming else None)
    for node in reversed(nodes):
        has_cotangent = node in incoming or node in of_results
        if node not in active or not node.inputs or not has_cotangent:
            continue
        with originating(node.origin):
            if node.op == "get":
                of_results[node.inputs[0]][node.attrs["position"]] = _total(node, incoming[node])
                continue
            again = replays.of(node)
            if node.op in TUPLE_RULES:
                wanted = {x for x, original in zip(again.inputs, node.inputs) if original in active}
                parts = TUPLE_RULES[node.op](again, of_results[node], wanted)
            elif _is_autocast(node):
                terms = _terms(node, incoming[node])
                incoming[node.inputs[0]] += [
                    x for g in terms for x in RULES[node.op](g, node, *node.inputs) if x
                ]
                continue
            elif node.op in RULES:
                parts = RULES[node.op](_total(node, incoming[node]), again, *again.inputs)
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
        may_hold_floats = node.dtype.is_floating_point or node.op in TUPLES
        stops = node.op == "stop_gradient" or node.op in PROVISIONAL
        if may_hold_floats and not stops and any(x in active for x in node.inputs):
            active.add(node)
    return active


def _is_autocast(x: Node) -> bool:
    """Whether `x` is a wider value's copy in half precision, in whatever layout.

    Autocast makes such a copy for each reader, so eager adds their gradients up in the wider type. Here the
    copies are one node, which therefore passes each term of its cotangent on by itself.
    """
    while x.op in ("reshape", "permute"):
        x = x.inputs[0]
    return x.op == "autocast"


def _total(x: Node, parts: Sequence[Node | Region]) -> Node:
    return functools.reduce(operator.add, _terms(x, parts))


def _terms(x: Node, parts: Sequence[Node | Region]) -> list[Node]:
    """Whole cotangents to add up. The regions of one axis make one concatenation, however many they are."""
    terms = [part for part in parts if isinstance(part, Node)]
    regions = [part for part in parts if isinstance(part, Region)]
    for axis in sorted({region.axis for region in regions}):
        terms.append(_joined(x, axis, [region for region in regions if region.axis == axis]))
    return terms


def _joined(x: Node, axis: int, regions: Sequence[Region]) -> Node:
    """The axis is cut wherever a region starts or stops. Each piece is the sum of the regions over it."""
    cuts = sorted({0, x.shape[axis], *(r.start for r in regions), *(r.stop for r in regions)})
    next_cut = dict(itertools.pairwise(cuts))
    sums: dict[int, Node] = {}  # by where the piece starts
    for region in regions:
        start = region.start
        while start < region.stop:
            piece = ops.narrow(region.value, axis, start - region.start, next_cut[start] - start)
            sums[start] = sums[start] + piece if start in sums else piece
            start = next_cut[start]
    zeros = ops.zeros_like(x)
    pieces = [
        sums.get(start) or ops.narrow(zeros, axis, start, stop - start) for start, stop in next_cut.items()
    ]
    return ops.concat(pieces, axis)


def _custom_gradient(node: Node, given: Mapping[int, Node], active: Container[Node]) -> Cotangents:
    """The node's inputs are its values, then the sources that get gradients, then what the backward saved."""
    backward: Body = node.attrs["backward"]
    values = node.inputs[: len(node.attrs["types"])]
    saved = node.inputs[len(values) + len(backward.results) :]
    cotangents = [given.get(i) or ops.zeros_like(value) for i, value in enumerate(values)]
    return [*(None for _ in values), *backward(*saved, *cotangents)]


@dataclass(frozen=True)
class _StepGradient:
    """The gradient of one step of a scan, in terms of stand-ins for the cotangents that reach the step."""

    from_outside: dict[ScanResult, Node]  # stand-ins for one entry of a result's cotangent
    from_next_step: dict[Carry, Node]  # stand-ins for the cotangents of successors
    of_params: dict[Node, Node]  # the parameters that no gradient reaches are left out


def _scan_gradient(node: Node, given: Mapping[int, Node], active: Container[Node]) -> Cotangents:
    """A scan in the other direction, which holds only the recurrence.

    All else is done for every step at once, after it: a weight's gradient becomes one long contraction.
    """
    scan = Scan.of(node)
    cotangents = {scan.results[position]: g for position, g in given.items()}
    step = _step_gradient(scan, list(cotangents), active)
    stacks = _known_stacks(scan)
    for result, stand_in in step.from_outside.items():
        stacks[stand_in] = ops.narrow(cotangents[result], 0, result.offset, scan.length)
    carried = _scan_backwards(scan, step, stacks)
    stacks.update((x.param, ops.unsqueeze(x.source, 0)) for x in scan.invariants)

    parts: list[Node | None] = []
    for carry, result in zip(scan.carries, scan.carry_results):
        # An initial value is read by the first step, and is also an entry of the carry's stack.
        sources = [x for x in (carried.get(carry), cotangents.get(result)) if x]
        terms = [ops.select(x, 0, scan.initial_entry) for x in sources]
        parts.append(functools.reduce(operator.add, terms) if terms else None)
    for sequence in scan.sequences:
        g = step.of_params.get(sequence.param)
        parts.append(g and batching.every_step(batching.stacked(g, stacks), scan.length))
    for invariant in scan.invariants:
        g = step.of_params.get(invariant.param)
        parts.append(g and batching.summed(g, stacks, scan.length))
    return parts


def _step_gradient(
    scan: Scan, with_cotangents: Sequence[ScanResult], active: Container[Node]
) -> _StepGradient:
    unused_positions = itertools.count(len(scan.inputs))

    def stand_in(x: Node) -> Node:
        return ops.param(next(unused_positions), x.shape, x.dtype)

    from_outside = {result: stand_in(result.value) for result in with_cotangents}
    from_next_step: dict[Carry, Node] = {}
    wrt = [x.param for x in scan.inputs if isinstance(x, Carry) or x.source in active]
    # A carry that gets a gradient passes it to the step before, where it may reach further carries.
    while True:
        outputs = [*(x.value for x in from_outside), *(x.successor for x in from_next_step)]
        found = gradients(outputs, [*from_outside.values(), *from_next_step.values()], wrt)
        of_params = {param: g for param, g in zip(wrt, found) if g}
        reached = [x for x in scan.carries if x.param in of_params and x not in from_next_step]
        if not reached:
            return _StepGradient(from_outside, from_next_step, of_params)
        from_next_step.update((carry, stand_in(carry.successor)) for carry in reached)


def _known_stacks(scan: Scan) -> dict[Node, Node]:
    """The nodes of the body that the gradient reads from memory, each with its values at all steps."""
    stacks = {x.param: x.source for x in scan.sequences}
    for carry, result in zip(scan.carries, scan.carry_results):
        stacks[carry.param] = ops.narrow(scan.stack(result), 0, scan.carry_offset, scan.length)
    kept = {*(x.successor for x in scan.carries), *ops.worth_keeping(scan.body.results)}
    kept -= {x.param for x in scan.invariants}
    for result in scan.results:
        if result.value in kept and result.value not in stacks and result.value.op != "full":
            stacks[result.value] = ops.narrow(scan.stack(result), 0, result.offset, scan.length)
    return stacks


def _scan_backwards(scan: Scan, step: _StepGradient, stacks: dict[Node, Node]) -> dict[Carry, Node]:
    """The stack of each carry's cotangents. What else the new scan emits is added to `stacks`."""
    invariants = {x.param: x.source for x in scan.invariants}
    stand_ins = list(step.from_next_step.values())
    recurrence = [step.of_params[carry.param] for carry in step.from_next_step]
    others = [
        step.of_params[x.param] for x in (*scan.sequences, *scan.invariants) if x.param in step.of_params
    ]
    emitted = _left_in_loop(recurrence, others, {*stacks, *invariants})
    emitted += [x for x in stand_ins if x not in emitted]
    results = [*recurrence, *emitted]
    read = [x for node in toposort(results, stop=stacks) for x in node.inputs]
    items = [x for x in dict.fromkeys([*read, *results]) if x in stacks]

    def backward_step(carries: list[Node], entries: list[Node]) -> list[Node]:
        return substitute(
            results, {**invariants, **dict(zip(stand_ins, carries)), **dict(zip(items, entries))}
        )

    zeros = [ops.zeros_like(x) for x in stand_ins]
    stacked = ops.scan(backward_step, zeros, [stacks[x] for x in items], scan.length, not scan.reverse)
    stacks.update(zip(emitted, stacked[len(recurrence) :]))
    return dict(zip(step.from_next_step, stacked))


def _left_in_loop(recurrence: Sequence[Node], others: Sequence[Node], known: set[Node]) -> list[Node]:
    """The values that the backward scan must emit, for the `others` gradients to be computed outside it."""
    computed_anyway = {x for x in toposort(recurrence, stop=known) if x.op != "full"}
    summands = {x for g in others for x in batching.summands(g)}
    emitted, seen, pending = [], set(known), list(others)
    while pending:
        x = pending.pop()
        if x in seen:
            continue
        seen.add(x)
        can_leave = not x.inputs or x.op in batching.RULES or (x in summands and x.op in CONTRACTIONS)
        if x in computed_anyway or not can_leave:
            emitted.append(x)
        else:
            pending.extend(x.inputs)
    return emitted


# Each takes a node with several results, their cotangents by position, and the nodes that need gradients.
TUPLE_RULES: dict[str, Callable[[Node, Mapping[int, Node], Container[Node]], Cotangents]] = {
    "scan": _scan_gradient,
    "custom_gradient": _custom_gradient,
}
