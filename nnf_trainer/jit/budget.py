"""Decides whether a call that no program serves is worth compiling one.

Compiling spends from the process's account, which earns all that programs save and a share of the time of
eager steps. A function's first program, and its first with ranges, need only that others have left no debt
that its own eager steps have yet to match. A change is compiled at once while that is cheap and there is
money for it. Any other call must have come back often enough, with the account out of debt.

A trace alone costs much less, and may show that a change has left the program as it was. Each function pays
for those by itself, so that a debt for compilations does not keep a program that exists from running.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from . import account
from .account import Earner, saved_by
from .costs import Costs

# A call has come back often enough once its eager steps have cost this share of a compilation.
EVIDENCE = 0.5
FREE_TRACES = 4
_MOST_CHANGES_AT_ONCE = 4
_SAVINGS_FOR_TRACES = 0.5  # the share of what programs save that traces may spend
_FEWEST_SIGHTINGS = 3
_MOST_REMEMBERED = 1024
_MOST_DEBT_FOR_ESTIMATES = 10.0  # seconds
# After this many eager steps, only one call in `STRIDE` looks for a program. The stride is a prime, so that
# it does not keep time with a loader.
PATIENCE = 32
STRIDE = 13
_WORTH_OF_A_HIT = 4  # the eager steps that one call which finds a program makes up for
_HITS_TO_END_A_REST = 3
_MISGUESSES_TO_GIVE_UP = 8


class Budget:
    """One function's part of the decision."""

    def __init__(self) -> None:
        self.costs: Costs | None = None  # of the last compilation, which the next one will resemble
        self._spent, self._eager_seconds = 0.0, 0.0
        self._sightings: dict[Hashable, int] = {}
        self._waited = 0  # how many steps have run eagerly for want of budget
        self._wasted = 0  # how many programs in a row were compiled late, and then not used again
        self._last: Earner | None = None
        self._has_compiled, self._refusals, self._changes_at_once = False, 0, 0
        self._eager_streak, self._hits_in_a_row = 0, 0
        self.eager_steps, self._misguessed = 0, 0  # the second counts those that came after a wrong guess
        self._free_traces, self._trace_balance = FREE_TRACES, 0.0
        self._new_programs: dict[Hashable, None] = {}  # the calls that a trace has shown to need compiling

    # Whether to look for a program at all

    def is_resting(self) -> bool:
        """Whether this call should run eagerly without even looking."""
        return self._eager_streak >= PATIENCE and self._eager_streak % STRIDE != 0 and not self.has_just_hit()

    def has_just_hit(self) -> bool:
        return self._hits_in_a_row > 0

    def note_hit(self) -> None:
        """A call has found a program. During a rest, the next call then looks too."""
        self._hits_in_a_row += 1
        if self._eager_streak < PATIENCE:
            self._eager_streak = max(0, self._eager_streak - _WORTH_OF_A_HIT)
        elif self._hits_in_a_row >= _HITS_TO_END_A_REST:
            self._eager_streak = 0
        account.ACCOUNT.end_wait()

    def note_eager_step(self, is_waiting: bool, wrong_guesses: int) -> None:
        """`is_waiting` says that it could have been compiled. Each wrong guess has cost a part of a step."""
        self.eager_steps, self._hits_in_a_row = self.eager_steps + 1, 0
        self._misguessed += wrong_guesses > 0
        self._eager_streak += 1 + (wrong_guesses if self._eager_streak < PATIENCE else 0)
        seconds, shared = self.costs.eager_step if self.costs else 0.0, account.ACCOUNT
        self._eager_seconds += seconds
        self._trace_balance += account.SHARE * seconds
        shared.add(account.SHARE * seconds)
        if is_waiting:
            shared.note_waiting(seconds)

    # Whether to compile

    def awaits_first_program(self) -> bool:
        """That may take a second try, once an eager step has filled a cache."""
        return not self._has_compiled and self._refusals < 2

    def allows_first(self) -> bool:
        """For the function's first program, or its first with ranges. Its own debts do not count."""
        return account.ACCOUNT.balance() + self._spent + self._eager_seconds >= 0

    def allows_at_once(self) -> bool:
        """For a function's first few changes, while they are cheap. It counts this one if it says yes."""
        cost = self.costs.compiling if self.costs else 0.0
        is_cheap = self._spent + cost <= account.ALLOWANCE and cost <= account.ACCOUNT.balance()
        if is_allowed := is_cheap and self._changes_at_once < _MOST_CHANGES_AT_ONCE:
            self._changes_at_once += 1
        return is_allowed

    def allows_after_sighting(self, key: Hashable) -> bool:
        """Counts a call with this key, and says whether such calls have now come often enough."""
        calls = STRIDE if self._eager_streak >= PATIENCE else 1  # for which this sighting stands
        sightings = self._sightings[key] = self._sightings.pop(key, 0) + 1
        _forget_oldest(self._sightings)
        wasted = self._wasted + 1 if self._last is None or self._last.runs <= 1 else 0
        steps_per_compilation = self.costs.compiling / self.costs.eager_step if self.costs else 0.0
        wanted = EVIDENCE * steps_per_compilation * 2 ** max(0, wasted - 1)
        if sightings >= _FEWEST_SIGHTINGS and sightings * calls >= wanted and account.ACCOUNT.balance() >= 0:
            del self._sightings[key]
            self._wasted = wasted
            return True
        self._waited += calls
        return False

    def charge(self, program: Earner, is_forced: bool) -> None:
        self._spent += account.ACCOUNT.price_of(program.costs)
        account.ACCOUNT.pay_for(program, is_forced)
        self.costs, self._last, self._has_compiled = program.costs, program, True
        self._new_programs.clear()

    def charge_refusal(self, costs: Costs) -> None:
        self._spend(costs.compiling)
        self.costs, self._last, self._refusals = costs, None, self._refusals + 1

    def allows_estimate(self) -> bool:
        """Whether to trace a function whose first program must wait, to learn its costs or its refusal."""
        return account.ACCOUNT.balance() > -_MOST_DEBT_FOR_ESTIMATES

    def charge_estimate(self, costs: Costs) -> None:
        self._spend(costs.tracing)
        self.costs = costs

    def _spend(self, seconds: float) -> None:
        account.ACCOUNT.add(-seconds)
        self._spent += seconds

    # Whether to trace

    def allows_trace(self, key: Hashable, programs: Sequence[Earner]) -> bool:
        """Whether to trace a call that may not be compiled, in the hope that it has one of these programs."""
        return key not in self._new_programs and self._can_pay_for_trace(programs)

    def _can_pay_for_trace(self, programs: Sequence[Earner]) -> bool:
        savings = _SAVINGS_FOR_TRACES * sum(map(saved_by, programs))
        return self._free_traces > 0 or self._trace_balance + savings >= 0

    def charge_trace(self, key: Hashable, costs: Costs, programs: Sequence[Earner], is_new: bool) -> None:
        """For a trace after which nothing was compiled. `is_new` says that none has its program."""
        if self._free_traces:
            self._free_traces -= 1
        elif self._can_pay_for_trace(programs):
            self._trace_balance -= costs.tracing
        else:  # it was allowed as the start of a compilation
            self._spend(costs.tracing)
        if is_new:
            self._new_programs[key] = None
            _forget_oldest(self._new_programs)
        else:
            self._sightings.pop(key, None)

    # When to tell the user

    def has_given_up(self, programs: Sequence[Earner]) -> bool:
        """Whether calls keep changing. A short last batch, or one new phase of training, is not that."""
        runs = sum(program.runs for program in programs)
        keeps_changing = len(self._sightings) >= 4 or self._wasted >= 2
        guesses_fail = self._misguessed >= _MISGUESSES_TO_GIVE_UP and self.eager_steps >= 2 * runs
        return guesses_fail or (keeps_changing and self._waited * 4 >= runs)


def _forget_oldest(keys: dict[Hashable, Any]) -> None:
    if len(keys) > _MOST_REMEMBERED:
        del keys[next(iter(keys))]
