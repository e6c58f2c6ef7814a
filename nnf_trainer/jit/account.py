"""The time that compiling has cost and saved in this process, as `Costs` counts it.

There is one account for all functions, so that a search over many short jobs cannot lose a little on each.
"""

import math
import weakref
from collections.abc import Hashable
from typing import Protocol

from .costs import Costs

ALLOWANCE = 2.5  # seconds that may be spent before anything has been earned
SHARE = 0.05  # of the time of eager steps, which compiling may spend too
_LONG_WAIT_STEPS = 2000
_LONG_WAIT_SECONDS, _FEWEST_LONG_STEPS = 30.0, 32
_TICKS = 10**9  # in a second. Whole ticks add up to the same in any order, so a seeded script repeats


class Earner(Protocol):
    """Something compiled, which saves time whenever it runs."""

    costs: Costs
    runs: int
    account: "Account | None"


def saved_by(earner: Earner) -> float:
    return earner.runs * (earner.costs.eager_step - earner.costs.compiled_step)


class Account:
    def __init__(self) -> None:
        self._ticks = round(ALLOWANCE * _TICKS)
        self._earners: dict[int, weakref.ref[Earner]] = {}
        self._is_new = True
        self._built: set[Hashable] = set()  # the kinds of program so far
        # The eager steps since a program was last found, which only the budget has kept from compiling.
        self._steps_waited, self._seconds_waited = 0, 0.0

    def balance(self) -> float:
        # These are held before the ticks are read, since one that is collected moves its savings there.
        earners = [earner() for earner in list(self._earners.values())]
        return (self._ticks + sum(round(saved_by(x) * _TICKS) for x in earners if x)) / _TICKS

    def add(self, seconds: float) -> None:
        self._ticks += round(seconds * _TICKS)

    def price_of(self, costs: Costs) -> float:
        """It goes by what this process has compiled, and never by the disk cache."""
        return costs.compiling + (0.0 if costs.kind in self._built else costs.building)

    def pay_for(self, earner: Earner, is_forced: bool) -> None:
        """What the user asked for leaves no debt: the first program, and any under `strict`."""
        if not is_forced:
            self.add(-min(self.price_of(earner.costs), ALLOWANCE if self._is_new else math.inf))
            self._is_new = False
        self._built.add(earner.costs.kind)
        earner.account = self
        self._earners[id(earner)] = weakref.ref(earner)

    def settle(self, earner: Earner) -> None:
        """Keeps what it has saved, now that it is being freed."""
        self.add(saved_by(earner))
        del self._earners[id(earner)]

    def note_waiting(self, eager_step: float) -> None:
        self._steps_waited += 1
        self._seconds_waited += eager_step

    def end_wait(self) -> None:
        self._steps_waited, self._seconds_waited = 0, 0.0

    def ends_long_wait(self) -> bool:
        """Whether the wait has been long enough to tell the user of it. If so, another begins."""
        is_noticeable = (
            self._seconds_waited >= _LONG_WAIT_SECONDS and self._steps_waited >= _FEWEST_LONG_STEPS
        )
        if is_long := is_noticeable or self._steps_waited >= _LONG_WAIT_STEPS:
            self.end_wait()
        return is_long


ACCOUNT = Account()
