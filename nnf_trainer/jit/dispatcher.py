"""Chooses for each call between a specialization from the cache, a new one, and eager PyTorch."""

import abc
from typing import Generic, TypeVar

from ..support.notices import announced_if_slow
from .budget import Budget
from .cache import CachedT, CallArguments, Miss, SpecializationCache
from .fallback import Fallback, Record

CallT = TypeVar("CallT", bound=CallArguments)


class Dispatcher(abc.ABC, Generic[CallT, CachedT]):
    """The policy that every compiled function shares. A subclass says how to compile and how to verify."""

    may_rest = True  # whether, after many eager steps in a row, most calls skip the search

    def __init__(self, record: Record, budget: Budget, strict: bool) -> None:
        self.cache: SpecializationCache[CachedT] = SpecializationCache()
        self.record, self.budget, self.strict = record, budget, strict
        self.final_fallback: Fallback | None = None  # once this is set, nothing more is compiled
        self._has_complained = False

    def find(self, call: CallT, insist: bool = False) -> CachedT | None:
        """A specialization to run, or None after any warning that is due. To insist overrides the budget."""
        insist = insist or self.strict
        is_resting = self.may_rest and not insist and self.budget.is_resting()
        found = None if is_resting else self._choose(call, insist)
        if found is not None and not isinstance(found, Fallback):
            self.budget.eager_streak = 0
            return found
        if found is not None:
            self.record.note_fallback(found, self.strict)
        self.budget.note_eager_step()
        return None

    def _choose(self, call: CallT, insist: bool) -> CachedT | Fallback | None:
        found = self._search(call)
        if isinstance(found, Miss):
            if insist or found.is_paid_for or self._will_pay(call, found):
                found = self._compile(call, found)
            elif reused := self._without_compiling(call, found):
                found = reused
            else:
                return self._complaint(found)
        return found if isinstance(found, Fallback) else self._checked(found, call)

    def _search(self, call: CallT) -> CachedT | Fallback | Miss:
        found = self.cache.search(call)
        return self.final_fallback if self.final_fallback and isinstance(found, Miss) else found

    def _will_pay(self, call: CallT, miss: Miss) -> bool:
        return self.budget.allows(miss.key, self.cache.specializations())

    def _compile(self, call: CallT, miss: Miss) -> CachedT | Fallback:
        with announced_if_slow("nnf_trainer: compiling. Later runs will find the code in the cache."):
            found = call.compiled = self._specialize(call, miss)
        return found

    def _keep(self, call: CallT, specialization: CachedT) -> CachedT:
        self.cache.add(call, specialization)
        self.budget.charge(specialization.costs, specialization)
        return specialization

    def _complaint(self, miss: Miss) -> Fallback | None:
        """Once, when it is clear that compiling does not pay. With no program at all, the user knows why."""
        compiled = [] if self._has_complained else self.cache.specializations()
        if not compiled or not self.budget.has_given_up(compiled):
            return None
        self._has_complained = True
        advice = (
            "Keep that value the same, or keep it in a tensor"
            if miss.near
            else "Pad batches to a few shapes, and pass only tensors and numbers that change"
        )
        return Fallback(
            f"compiling is not paying, since calls keep needing another program ({miss.reason}). {advice}. "
            "A call that comes back often will still be compiled"
        )

    @abc.abstractmethod
    def _specialize(self, call: CallT, miss: Miss) -> CachedT | Fallback:
        """Traces and compiles. A new specialization is to be passed to `_keep`."""

    @abc.abstractmethod
    def _checked(self, specialization: CachedT, call: CallT) -> CachedT | Fallback | None:
        """What is to run, after any comparison with eager PyTorch that is due."""

    def _without_compiling(self, call: CallT, miss: Miss) -> CachedT | None:
        """A specialization that can be made to serve the call, for less than a compilation costs."""
        return None
