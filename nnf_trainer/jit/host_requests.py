"""Makes the host calls whose results a step needs, before its program is looked for.

A trace that comes to such a call ends there. What it has found by then is a *request*: while these facts
hold, the step's next host call is this one. The outcome joins the batch, and the next trace gets further.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..binding.batches import Batch
from ..binding.numbers import Numbers
from ..errors import UnsupportedError
from ..frontend.exporter import Exported
from ..frontend.results import all_of, evaluator
from ..guards.facts import Holds, Length
from ..guards.guard import Guard
from ..guards.host_calls import HostOutcome
from ..guards.python.introspection import are_identical, equivalent
from ..guards.python.places import Place, reader_of
from ..guards.retrace import HostCallNeeded
from ..guards.writes.effects import Logging, Write
from ..guards.writes.journal import Journal

_MOST_ALIKE = 16  # requests for one signature
_MOST_SIGNATURES = 512
_MOST_CALLS = 8  # in one step. Each has all that comes before it traced once more
_WORTH_A_TRACE = 8  # uses of a request
_FIRST_REST = 1024  # calls


class Performed(NamedTuple):
    outcome: HostOutcome
    cause: str | None  # for which the step must now run in eager PyTorch


class HostRequest:
    def __init__(self, needed: HostCallNeeded, batch: Batch) -> None:
        traced = needed.prefix
        *writes, call = traced.effects
        assert isinstance(traced.outcome, Exported) and isinstance(call, Logging)
        self.line, self._emit = call.message.line, call.call.function
        self._guard, self._numbers = Guard(traced.facts), Numbers(traced.outcome, traced.places, batch.leaves)
        self._early_guesses, self._captured = traced.outcome.early_guesses, traced.outcome.captured
        leaves = {str(position): position for position in range(len(batch.leaves))}
        self._write = evaluator(None, leaves, [write.call for write in writes])
        self._operands = evaluator(all_of(call.call.operands), leaves)
        self._places = [*(x.place() for x in writes if isinstance(x, Write)), *traced.places]
        self._read = reader_of(self._places)
        self._journal: Journal | None = needed.journal  # which is up to date only at the first call
        for fact in (x for x in traced.facts if type(x) is Length and type(x.owner) is Place):
            if isinstance(measured := fact.owner.held(), list | dict | set | deque):
                needed.journal.keep_container(fact.path, measured)
        self.lasting_cause: str | None = None  # for never making the call early again
        self.follows_operators, self.uses = bool(traced.outcome.captured), 0

    def numbers_for(self, batch: Batch) -> list[Any] | None:
        """The values of its formulas, if it applies."""
        if self._guard.broken(lambda old, new: self._early_guesses is None):
            return None
        if self._early_guesses and not self._early_guesses.hold(self._captured):
            return None
        values = self._numbers.values_for(batch.leaves)
        return None if isinstance(values, str) else values

    def changed_numbers(self, batch: Batch) -> list[Any]:
        return [*self._guard.moved_numbers(), *self._numbers.baked.changed(batch.leaves)]

    def change(self) -> str | None:
        """The value for which it no longer applies."""
        fact = self._guard.broken()
        return f"{fact.path} changed" if fact else None

    def perform(self, batch: Batch, numbers: list[Any]) -> Performed:
        """Makes the call. For that time, Python's state has the assignments that the step makes before it."""
        journal, self._journal, self.uses = self._journal, None, self.uses + 1
        operands, before = self._operands(batch.leaves, numbers, batch.containers), self._read()
        try:
            self._write(batch.leaves, numbers, batch.containers)
            shown = self._read()
            try:
                outcome = HostOutcome(self.line, self._emit(*operands))
            except Exception as error:  # which the step may catch
                outcome = HostOutcome(self.line, None, error)
            after = self._read()
            writes = {} if are_identical(shown, after) else self._differences(shown, after)
        finally:
            for place, value, now in zip(self._places, before, self._read()):
                if value is not now:
                    place.put(value)
        fact = self._guard.broken()
        if not (writes or fact):
            return Performed(outcome, None)
        path = fact.path if fact else next(iter(writes)).path
        cause = f"a host function changes {path}, which the step uses before that call ({self.line})"
        redo = self._take_back(writes, journal, cause)
        return Performed(outcome._replace(redo=redo), cause)

    def _differences(self, old: Sequence[Any], new: Sequence[Any]) -> dict[Place, Any]:
        return {place: b for place, a, b in zip(self._places, old, new) if not equivalent(a, b)}

    def _take_back(self, writes: dict[Place, Any], journal: Journal | None, cause: str) -> Callable[[], None]:
        """Undoes the call's other writes that the step would see too early. The result redoes all."""
        redo_journaled = journal.take_back() if journal else None
        self.lasting_cause = cause if journal else None
        while fact := self._guard.broken():
            if type(fact) is not Holds or not fact.owner.is_writable():
                raise UnsupportedError(f"{cause}. Use it only inside the host function, or after the call")
            writes[fact.owner] = fact.owner.held()
            fact.owner.put(fact.value)

        def redo() -> None:
            if redo_journaled:
                redo_journaled()
            for place, value in writes.items():
                place.put(value)

        return redo


class HostRequests:
    """Those of one function. Each costs a trace, so it rests in eager PyTorch where they would not pay."""

    def __init__(self, expect_to_change: Callable[[Sequence[Any]], None], strict: bool) -> None:
        self._by_signature: dict[Hashable, list[HostRequest]] = {}
        self._expect_to_change, self._strict = expect_to_change, strict
        self._cause, self._rest, self._next_rest = "", 0, _FIRST_REST  # the last two count calls

    def perform_next(self, batch: Batch) -> Performed | str | None:
        """Makes the host call that follows those whose outcomes the batch has, if one is known to.

        Gives a cause instead, if the step has to run in eager PyTorch and make the call itself.
        """
        if self._rest:
            self._rest -= 1
            return self._cause
        requests = self._by_signature.get(batch.signature(), ()) if self._by_signature else ()
        for request in requests:
            if request.lasting_cause:
                return request.lasting_cause
            if (numbers := request.numbers_for(batch)) is not None:
                return request.perform(batch, numbers)
        for request in requests:
            self._expect_to_change(request.changed_numbers(batch))
        return None

    def add(self, needed: HostCallNeeded, batch: Batch, earlier_calls: int) -> str | None:
        """Gives a cause for falling back instead."""
        requests, request = self._by_signature.setdefault(batch.signature(), []), HostRequest(needed, batch)
        if request.follows_operators and earlier_calls >= _MOST_CALLS and not self._strict:
            return self._rest_for(f"it needs the results of over {_MOST_CALLS} host calls ({request.line})")
        if len(requests) >= _MOST_ALIKE and sum(x.uses for x in requests) < _MOST_ALIKE * _WORTH_A_TRACE:
            change = requests[0].change() or "a number changed"
            cause = f"what it does before a host call keeps changing ({request.line}): {change}"
            requests.clear()
            return self._rest_for(cause)
        requests[:] = request, *requests[: _MOST_ALIKE - 1]
        if len(self._by_signature) > _MOST_SIGNATURES:
            self._by_signature.clear()
            return self._rest_for(f"its arguments or host results keep changing in size ({request.line})")
        return None

    def _rest_for(self, cause: str) -> str:
        self._cause, self._rest, self._next_rest = cause, self._next_rest, 2 * self._next_rest
        return cause
