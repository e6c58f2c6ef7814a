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
        self._earners: weakref.WeakSet[Earner] = weakref.WeakSet()
        self._is_new = True
        self._built: set[Hashable] = set()  # the kinds of program so far
        # The eager steps since a program was last found, which only the budget has kept from compiling.
        self.steps_waited, self.seconds_waited = 0, 0.0

    def balance(self) -> float:
        earners = list(self._earners)  # first, since one that is collected meanwhile adds to the ticks
        return (self._ticks + sum(round(saved_by(x) * _TICKS) for x in earners)) / _TICKS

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
        self._earners.add(earner)


ACCOUNT = Account()
