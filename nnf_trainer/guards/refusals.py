"""Why an objective cannot be compiled, and the facts for as long as which it is not worth trying again.

No wrong result can come of these facts, only lost time. So they are few and quick. They leave out what every
eager step changes, and keep what the first eager step changes for good, such as a cache that it fills.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from types import FunctionType
from typing import Any

from ..errors import UnsupportedError
from .attempts import Attempt
from .facts import Class, Empty, Fact, Holds, Keys, Length, Number, Order
from .guard import Guard
from .python.bytecode import Use, UseKind
from .python.introspection import ABSENT, NUMBERS, is_atom
from .python.places import Place
from .writes.journal import Change
from .writes.settling import Writes, fills_a_blank

_UNIT = 50e-9  # seconds, roughly, for each unit of a fact's cost
_NOTICEABLE = 2e-4  # seconds
BUDGET = 400  # for the costs of all the facts of a refusal
COSTLY = 64  # for one of them
FIRST_WAIT = 16  # calls
PATIENCE = 16  # checks without a change, after which a counter or a log is taken to have come to rest


def refusal_of(writes: Writes) -> Exception:
    """Lists the causes that will last if there are any, so that the text is the same at every call."""
    first, second = writes.first, writes.second
    lasting = writes.lasting()
    steady = second if second is not None and (lasting or _is_unsupported(second)) else first
    causes = [*_described(steady, lasting), *steady.watch.refusals]
    if isinstance(steady.outcome, UnsupportedError):
        causes += str(steady.outcome).splitlines()
    if not causes and isinstance(first.outcome, Exception):
        return first.outcome
    causes = causes or _described(first, writes.unrepeatable() or first.changes)
    refusal = UnsupportedError("\n".join(dict.fromkeys(causes)))
    refusal.__cause__ = first.outcome.__cause__ if isinstance(first.outcome, UnsupportedError) else None
    return refusal


def _is_unsupported(attempt: Attempt) -> bool:
    return isinstance(attempt.outcome, UnsupportedError) or bool(attempt.watch.refusals)


def _described(attempt: Attempt, changes: Iterable[Change]) -> list[str]:
    causes = []
    for path, is_draw in dict.fromkeys((change.path, change.is_draw) for change in changes):
        names = re.findall(r"\w+", re.sub(r"\[.*?\]", "", path))
        line = attempt.watch.source_line(names[-1]) if names else None
        action = "draws from" if is_draw else "changes the Python value"
        path = re.sub(r"\[\d+\]", "[...]", path)
        causes.append(f"it {action} {path} ({line})" if line else f"it {action} {path}")
    return causes


def refusal_facts(writes: Writes, changing: Collection[Any]) -> list[Fact]:
    """To be called with Python's state as it was before the attempts."""
    first, lasting = writes.first, writes.lasting()
    restless = _Written(_restless_changes(writes, lasting))
    written = _Written(first.changes)
    settling: list[Fact] = []
    others: list[Fact] = []
    for fact in first.facts:
        if restless.touches(fact):
            continue
        if written.touches(fact):
            settling.append(fact)
        elif type(fact) is Holds and type(fact.value) in NUMBERS and fact.owner in changing:
            others.append(Number(fact.path, fact.owner))
        elif not _will_be_written(first, fact):
            others.append(fact)
    facts = _within_budget([*settling, *sorted(others, key=_is_structural)])
    return [*facts, *_Progress.facts_for(lasting)]


def affordable(facts: Iterable[Fact]) -> list[Fact]:
    """Those of a trace's facts that a fallback has the time to check."""
    return _within_budget(sorted(facts, key=_is_structural))


class Retry:
    """Says when a refused call is worth tracing again: after a wait that doubles, or once a fact breaks.

    A mistake here costs only time. So it checks a few cheap facts, with options before a model's structure.
    """

    def __init__(self, facts: Iterable[Fact]) -> None:
        self._guard = Guard(_within_budget(sorted(facts, key=_is_structural)))
        self._calls, self._wait = 0, FIRST_WAIT

    def note_call(self) -> None:
        """Counts a call that ran in eager PyTorch because of this refusal."""
        self._calls += 1

    def reason(self) -> str | None:
        """Why the call should be traced again now, if it should."""
        if fact := self._guard.broken(lambda old, new: True):
            return fact.change()
        return "it may have settled since it was refused" if self._calls >= self._wait else None

    def postpone(self) -> None:
        """Called when a new trace was refused for the same cause. The facts that broke did not matter."""
        self._guard = Guard(fact for fact in self._guard.facts if fact.holds())
        if self._calls >= self._wait:
            self._calls, self._wait = 0, 2 * self._wait


def require_affordable(facts: Iterable[Fact], eager_step: float) -> None:
    """Refuses a step one of whose facts would take longer to check than `eager_step` seconds."""
    dearest = max(facts, key=lambda fact: fact.cost(), default=None)
    if dearest is not None and dearest.cost() * _UNIT > max(eager_step, _NOTICEABLE):
        raise UnsupportedError(
            f"it may read any part of {dearest.path}, and checking all of that would take longer than an "
            "eager step. Keep it in a tensor, or pass the part that is needed as an argument"
        )


def _restless_changes(writes: Writes, lasting: Sequence[Change]) -> list[Change]:
    """The writes after which there is no reason to try again."""
    if writes.second is None:
        return [change for change in writes.first.changes if not fills_a_blank(change)]
    return [*writes.second.changes, *(writes.first.changes if lasting else ())]


class _Written:
    """Tells which facts some changes bear on."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self._locations = {change.location() for change in changes}
        self._reshaped = {id(x.holder) for x in changes if any(y is ABSENT for y in (x.key, x.old, x.new))}

    def touches(self, fact: Fact) -> bool:
        if not self._locations:
            return False
        place = fact.owner
        if type(place) is not Place:
            return id(place) in self._reshaped
        for holder, key in (step.location() for step in place.prefixes()):
            if (holder, key) in self._locations or (holder, ABSENT) in self._locations:
                return True
        return id(place.held()) in self._reshaped


def _will_be_written(attempt: Attempt, fact: Fact) -> bool:
    """Whether the code counts, logs or records in the fact's place, in lines that the trace did not reach."""
    is_still_empty = type(fact) is Length and fact.value == 0  # it may be a cache, and it breaks only once
    if type(fact.owner) is not Place or is_still_empty:
        return False
    uses = attempt.watch.walker.value_facts.uses
    return any(_keeps_writing(uses.get(step, set())) for step in fact.owner.prefixes())


def _keeps_writing(uses: set[Use]) -> bool:
    return uses == {(UseKind.STORE,)} or (UseKind.UPDATE,) in uses or (UseKind.APPEND,) in uses


def _is_structural(fact: Fact) -> bool:
    """Whether the fact is of the many that describe a model, and not an option that a user might flip."""
    if type(fact) is Holds:
        return not is_atom(fact.value) or type(fact.owner.owner) is FunctionType
    return type(fact) in (Class, Empty, Keys) or (type(fact) is Order and fact.table is not None)


def _within_budget(facts: Iterable[Fact]) -> list[Fact]:
    chosen, left = [], BUDGET
    for fact in facts:
        if fact.cost() <= min(left, COSTLY):
            chosen.append(fact)
            left -= fact.cost()
    return chosen


class Restless(Fact):
    """The counters and logs that the objective writes have not come to rest, as a warm-up's counter does."""

    test = "{owner}.goes_on()"

    def change(self) -> str:
        return f"{self.path} stopped changing"


class _Progress:
    """Follows the numbers, and the lengths of the containers, that some changes were to."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self._counters = [(change.table, change.key) for change in changes if _is_count(change)]
        self._logs = [change.holder for change in changes if not _is_count(change)]
        self._start = self._last = self._measure()
        self._idle_checks = 0

    @staticmethod
    def facts_for(changes: Sequence[Change]) -> list[Fact]:
        changes = changes[:COSTLY]
        if not changes or not all(_is_count(x) or type(x.holder) is list for x in changes):
            return []
        return [Restless(changes[0].path, _Progress(changes))]

    def _measure(self) -> list[Any]:
        return [*(table.get(key) for table, key in self._counters if table), *map(len, self._logs)]

    def goes_on(self) -> bool:
        """State that is as it was at the trace has not settled: the trace would change it again."""
        last, self._last = self._last, self._measure()
        self._idle_checks = self._idle_checks + 1 if self._last == last else 0
        return self._idle_checks < PATIENCE or self._last == self._start


def _is_count(change: Change) -> bool:
    return change.table is not None and type(change.old) in NUMBERS and type(change.new) in NUMBERS
