"""The one loop that traces an objective again and again, until it has a program or a cause for refusing."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..frontend.dynamism import Dynamism, RetraceError
from ..frontend.exporter import Exported, export
from ..frontend.objective import Objective
from ..frontend.scalars.symbolic_numbers import NumberInputs
from ..support import trees
from ..support.process import tracing
from .arguments import ArgumentGuard
from .attempts import Arguments, Attempt, SymbolicInputs
from .facts import Fact
from .host_calls import OUTCOMES
from .python.introspection import ABSENT, NUMBERS, is_frozen
from .python.places import Place
from .reads.reachability import OnModule
from .refusals import refusal_of
from .writes.effects import Effect
from .writes.journal import Change, Journal
from .writes.settling import Writes, facts_for_repeating, materialize

_Built = TypeVar("_Built")


@dataclass(frozen=True)
class Traced:
    """The objective as ONNX, or why there is none, and the facts on which that answer rests."""

    outcome: Exported | Exception
    facts: Sequence[Fact]
    effects: Sequence[Effect] = ()
    carried: Sequence[str] = ()  # the paths of the written values that the next call depends on
    places: Sequence[Place] = ()  # whose numbers are further leaves, after those of the arguments
    argument_guard: ArgumentGuard | None = None
    keeps_results: bool = False  # whether the side effects keep any tensor or number of the program's
    settled: Sequence[Place] = ()  # the places, other than of numbers, to which it wrote once and for all
    created: Sequence[Place] = ()  # those in which it left a tensor where there had been nothing
    result: Any = ABSENT  # its template, if the result has objects that the outcome leaves out


class HostCallNeeded(BaseException):
    """A trace cannot go on until a host call is made. That is the last side effect of its `prefix`."""

    def __init__(self, prefix: Traced, journal: Journal) -> None:
        self.prefix, self.journal = prefix, journal  # the journal has all that the prefix has reached


@tracing()
def trace(
    objective: Objective, arguments: Arguments, on_module: OnModule, changing: Collection[Place | int] = ()
) -> Traced:
    """Traces the objective under a watch of the Python values that it reads and writes.

    Float arguments become inputs of the program where they can, as do the ints and places in `changing`.
    `on_module` is told of each module that is reached. Python's state is left as it was, but for writes that
    every later call would find already made, which none to a place in `changing` is taken to be.
    """
    inputs = _inputs(arguments, changing)
    tried = set(inputs.places)
    reset = {x.location() for x in changing if isinstance(x, Place) and not objective.standalone}

    def must_repeat(change: Change) -> bool:
        """Should the call run eagerly after all, it must make the same host calls as the trace."""
        return change.location() in reset or OUTCOMES in arguments[1]

    while True:
        try:
            writes = _writes(objective, arguments, inputs, on_module)
        except RetraceError as request:
            request.prepare()
            objective = replace(objective, dynamism=request.dynamism)
            continue
        inputs = writes.first.inputs
        if not writes.first.host_calls.request and (settled := writes.settled(must_repeat)):
            for message in writes.emitted_once():
                message.emit(*message.arguments)
            flags = [
                x.place() for x in writes.first.changes if is_frozen(x.new) and type(x.new) not in NUMBERS
            ]
            return replace(_program(settled, settled.facts), settled=flags)
        writes.first.undo()
        counters = [place for place in writes.counters() if place not in tried]
        if not counters or objective.standalone:
            break
        tried.update(counters)
        inputs = replace(inputs, places=(*inputs.places, *counters))
    first, created = writes.first, writes.created()
    if first.host_calls.request and first.is_program():
        raise HostCallNeeded(_program(first, facts_for_repeating(first)), first.watch.journal)
    if writes.can_be_repeated():
        facts, carried = writes.repetition()
        return replace(_program(writes.first, facts), carried=carried, created=created)
    return Traced(refusal_of(writes), first.facts, created=created)


def _program(attempt: Attempt, facts: Sequence[Fact]) -> Traced:
    places, guard = attempt.inputs.places, attempt.argument_guard()
    keeps_results = bool(attempt.traced_values)
    return Traced(
        attempt.outcome, facts, attempt.effects, (), places, guard, keeps_results, result=attempt.result
    )


def trace_and_build(
    objective: Objective,
    arguments: Arguments,
    on_module: OnModule,
    changing: Collection[Place | int],
    build: Callable[[Traced], _Built | Exception],
) -> tuple[Traced, _Built | Exception]:
    """A trace, and what `build` makes of it. If that is an error, a trace with ranges gives them up."""
    traced = trace(objective, arguments, on_module, changing)
    built = build(traced)
    dynamism = traced.outcome.dynamism if isinstance(traced.outcome, Exported) else None
    if isinstance(built, Exception) and dynamism and dynamism.ranges:
        exact = replace(objective, dynamism=dynamism.narrowed(dynamism.ranges, str(built)))
        return trace_and_build(exact, arguments, on_module, changing, build)
    return traced, built


def with_fewer_ranges(build: Callable[[Dynamism], _Built], dynamism: Dynamism) -> _Built:
    """For code that someone else guards: calls `build` until it succeeds, or has no range left to give up."""
    while True:
        try:
            return build(dynamism)
        except RetraceError as request:
            request.prepare()
            dynamism = request.dynamism
        except Exception as error:
            if not dynamism.ranges:
                raise
            dynamism = dynamism.narrowed(dynamism.ranges, str(error))


def trace_unguarded(objective: Objective, arguments: Arguments) -> Exported:
    """A trace with no watch. Float arguments become inputs, unless the objective then fails."""
    floats = NumberInputs.floats_in(trees.flatten(arguments)[0])
    with tracing():
        try:
            return export(objective, *arguments, floats)
        except Exception:
            if not floats.positions:
                raise
        return export(objective, *arguments, NumberInputs())


def _writes(
    objective: Objective, arguments: Arguments, inputs: SymbolicInputs, on_module: OnModule
) -> Writes:
    """Makes one attempt or two. Python's state stays as the first left it, with zeros for its tensors."""
    first = Attempt(objective, arguments, inputs, on_module)
    while positions := first.numbers_to_specialize():
        first.undo()
        inputs = inputs.without(positions)
        first = Attempt(objective, arguments, inputs, on_module)

    # A second attempt, from the state that the first one left, shows which writes would go on.
    try:
        if not first.changes or first.watch.refusals or (placeholders := materialize(first)) is None:
            _refuse_locks(first)
            return Writes(first)
        second = Attempt(objective, arguments, inputs, on_module)
        second.undo()
    except BaseException:
        first.undo()
        raise
    _refuse_locks(second)
    return Writes(first, second, placeholders)


def _refuse_locks(attempt: Attempt) -> None:
    """A program takes no lock. So only the first call may take one, as it does to fill a cache."""
    for path in attempt.watch.walker.locks:
        attempt.watch.refuse(f"it takes the lock {path}")


def _inputs(arguments: Arguments, changing: Collection[Place | int]) -> SymbolicInputs:
    leaves = trees.flatten(arguments)[0]
    ints = {i for i, leaf in enumerate(leaves) if i in changing and type(leaf) is int}
    places = [x for x in changing if isinstance(x, Place) and type(x.held()) in NUMBERS]
    by_location = {place.location(): place for place in sorted(places, key=lambda place: place.path)}
    return SymbolicInputs(
        len(leaves), NumberInputs.floats_in(leaves).positions | ints, tuple(by_location.values())
    )
