"""Refusals: the message that says why an objective cannot be compiled, and when to try it again."""

import re
from collections.abc import Iterable
from types import FunctionType

from ..errors import UnsupportedError
from .attempts import Attempt
from .facts import Class, Empty, Fact, Holds, Keys, Order
from .guard import Guard
from .python.introspection import is_atom
from .writes.journal import Change
from .writes.settling import Writes

_UNIT = 50e-9  # seconds, roughly, for each unit of a fact's cost
_NOTICEABLE = 2e-4  # seconds
BUDGET = 400  # for the costs of all the facts of a refusal
COSTLY = 64  # for one of them
FIRST_WAIT = 16  # calls


def refusal_of(writes: Writes) -> Exception:
    """The error for a refused trace. It lists the lasting causes if there are any, so its text is stable."""
    first, second = writes.first, writes.second
    lasting = writes.lasting()
    is_refused_again = second and (isinstance(second.outcome, UnsupportedError) or second.watch.refusals)
    steady = second if second and (lasting or is_refused_again) else first
    causes = [*_described(steady, lasting), *steady.watch.refusals]
    if isinstance(steady.outcome, UnsupportedError):
        causes += str(steady.outcome).splitlines()
    if not causes and isinstance(first.outcome, Exception):
        return first.outcome
    causes = causes or _described(first, writes.unrepeatable() or first.changes)
    refusal = UnsupportedError("\n".join(dict.fromkeys(causes)))
    if isinstance(first.outcome, Exception):  # which may be the objective's own error
        is_ours = isinstance(first.outcome, UnsupportedError)
        refusal.__cause__ = first.outcome.__cause__ if is_ours else first.outcome
    return refusal


def _described(attempt: Attempt, changes: Iterable[Change]) -> list[str]:
    causes = []
    for path, is_draw in dict.fromkeys((change.path, change.is_draw) for change in changes):
        names = re.findall(r"\w+", re.sub(r"\[.*?\]", "", path))
        line = attempt.watch.source_line(names[-1]) if names else None
        action = "draws from" if is_draw else "changes the Python value"
        path = re.sub(r"\[\d+\]", "[...]", path)
        causes.append(f"it {action} {path} ({line})" if line else f"it {action} {path}")
    return causes


class Retry:
    """Says when a refused call is worth tracing again: after a wait that doubles, or once a fact breaks.

    A mistake here costs only time, so it checks only a few cheap facts.
    """

    def __init__(self, facts: Iterable[Fact]) -> None:
        self._guard = Guard(cheap_facts(facts))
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
    """Refuses a program with a fact that would take longer to check than `eager_step` seconds."""
    dearest = max(facts, key=lambda fact: fact.cost(), default=None)
    if dearest is not None and dearest.cost() * _UNIT > max(eager_step, _NOTICEABLE):
        raise UnsupportedError(
            f"it may read any part of {dearest.path}, and checking all of that would take longer than an "
            "eager step. Keep it in a tensor, or pass the part that is needed as an argument"
        )


def _is_structural(fact: Fact) -> bool:
    """Whether the fact is of the many that describe a model, and not an option that a user might flip."""
    if type(fact) is Holds:
        return not is_atom(fact.value) or type(fact.owner.owner) is FunctionType
    return type(fact) in (Class, Empty, Keys) or (type(fact) is Order and fact.table is not None)


def cheap_facts(facts: Iterable[Fact]) -> list[Fact]:
    """As many as `BUDGET` allows, with options before a model's structure."""
    chosen, left = [], BUDGET
    for fact in sorted(facts, key=_is_structural):
        if fact.cost() <= min(left, COSTLY):
            chosen.append(fact)
            left -= fact.cost()
    return chosen
