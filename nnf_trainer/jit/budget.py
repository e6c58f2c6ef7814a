"""Decides whether a call that no program serves is worth compiling one.

Compiling spends from a balance. That starts with an allowance, and earns a share of the time of eager steps
and all that programs save. While the allowance lasts, every call is compiled at once. After that calls like
it must have come back often enough, and the balance must not be overdrawn. So a job loses at most the
allowance, that share, and one compilation.

A trace alone costs much less, and may show that a change has left the program as it was. Traces have an
account of their own, so that a debt for compilations does not keep a program that exists from running.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from .cache import Cached
from .costs import Costs

ALLOWANCE = 2.5  # seconds, as `Costs` counts them
SHARE = 0.05
# A call has come back often enough once its eager steps have cost this share of a compilation.
EVIDENCE = 0.5
FREE_TRACES = 4
_SAVINGS_FOR_TRACES = 0.5  # the share of what programs save that traces may spend
_FEWEST_SIGHTINGS = 3
_MOST_REMEMBERED = 1024
# After this many eager steps in a row, only one call in `STRIDE` looks for a program. The stride is a
# prime, so that it does not keep time with a loader.
PATIENCE = 32
STRIDE = 13


class Budget:
    def __init__(self, has_allowance: bool = True) -> None:
        self._allowance, self._balance = ALLOWANCE if has_allowance else 0.0, 0.0
        self._costs: Costs | None = None  # of the last compilation, which the next one will resemble
        self._sightings: dict[Hashable, int] = {}
        self._waited = 0  # how many steps have run eagerly for want of budget
        self._wasted = 0  # how many programs in a row were compiled late, and then not used again
        self._last: Cached | None = None
        # The first program is never refused. It may take a second try, once eager has filled a cache.
        self._free_tries = 2
        self.eager_streak = 0
        self._free_traces, self._trace_balance = FREE_TRACES, 0.0
        self._new_programs: dict[Hashable, None] = {}  # the calls that a trace has shown to need compiling

    def is_resting(self) -> bool:
        """Whether this call should run eagerly without even looking."""
        return self.eager_streak >= PATIENCE and self.eager_streak % STRIDE != 0

    def note_eager_step(self) -> None:
        self.eager_streak += 1
        earned = SHARE * self._costs.eager_step if self._costs else 0.0
        self._balance, self._trace_balance = self._balance + earned, self._trace_balance + earned

    def allows(self, key: Hashable, programs: Sequence[Cached]) -> bool:
        """Counts a sighting of `key`, and says whether to compile it. `programs` are those made so far."""
        if self._costs is None or self._free_tries or self._allowance >= self._costs.compiling:
            return True
        calls = STRIDE if self.eager_streak >= PATIENCE else 1  # for which this sighting stands
        sightings = self._sightings[key] = self._sightings.pop(key, 0) + 1
        _forget_oldest(self._sightings)
        wasted = self._wasted + 1 if self._last is None or self._last.runs <= 1 else 0
        wanted = EVIDENCE * self._costs.compiling / self._costs.eager_step * 2 ** max(0, wasted - 1)
        if sightings >= _FEWEST_SIGHTINGS and sightings * calls >= wanted and self._is_solvent(programs):
            del self._sightings[key]
            self._wasted = wasted
            return True
        self._waited += calls
        return False

    def _is_solvent(self, programs: Sequence[Cached]) -> bool:
        return self._balance + _saved_by(programs) >= 0

    def allows_trace(self, key: Hashable, programs: Sequence[Cached]) -> bool:
        """Whether to trace a call that may not be compiled, in the hope that it has one of these programs."""
        return key not in self._new_programs and self._can_pay_for_trace(programs)

    def _can_pay_for_trace(self, programs: Sequence[Cached]) -> bool:
        return self._free_traces > 0 or self._trace_balance + _SAVINGS_FOR_TRACES * _saved_by(programs) >= 0

    def charge_trace(self, key: Hashable, costs: Costs, programs: Sequence[Cached], is_new: bool) -> None:
        """For a trace after which nothing was compiled. `is_new` says that none has its program."""
        if self._free_traces:
            self._free_traces -= 1
        elif self._can_pay_for_trace(programs):
            self._trace_balance -= costs.tracing
        else:  # it was allowed as the start of a compilation
            self._pay(costs.tracing)
        if is_new:
            self._new_programs[key] = None
            _forget_oldest(self._new_programs)
        else:
            self._sightings.pop(key, None)

    def charge(self, costs: Costs, program: Cached | None) -> None:
        """For a compilation, which gave `program`. One that the user asked for leaves no debt."""
        self._pay(costs.compiling)
        self._free_tries = 0 if program else max(0, self._free_tries - 1)
        self._costs, self._last = costs, program
        self._new_programs.clear()

    def _pay(self, seconds: float) -> None:
        if self._free_tries or self._allowance >= seconds:
            self._allowance -= seconds
        else:
            self._allowance, self._balance = 0.0, self._balance - seconds

    def has_given_up(self, programs: Sequence[Cached]) -> bool:
        """Whether calls keep changing. A short last batch, or one new phase of training, is not that."""
        keeps_changing = len(self._sightings) >= 4 or self._wasted >= 2
        return keeps_changing and self._waited * 4 >= sum(program.runs for program in programs)


def _saved_by(programs: Sequence[Cached]) -> float:
    return sum(x.runs * (x.costs.eager_step - x.costs.compiled_step) for x in programs)


def _forget_oldest(keys: dict[Hashable, Any]) -> None:
    if len(keys) > _MOST_REMEMBERED:
        del keys[next(iter(keys))]
