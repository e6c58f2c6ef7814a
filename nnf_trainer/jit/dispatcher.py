"""Chooses for each call between a specialization from the cache, a new one, and eager PyTorch."""

import abc
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.nn.parameter import is_lazy

from ..frontend.dynamism import Dynamism
from ..support.notices import announced_if_slow, log
from . import account
from .budget import Budget
from .cache import CachedT, CallArguments, Miss, SpecializationCache
from .fallback import Fallback, Record, Refusal
from .ranges import SAMPLE

CallT = TypeVar("CallT", bound=CallArguments)

_STEPS_BEFORE_A_LOG, _STEPS_BETWEEN_LOGS = 32, 200  # that wait in eager PyTorch
LARGE_MODEL = 1 << 22  # elements of weights. Such a model takes seconds to compile


def is_large(weights: Iterable[Tensor]) -> bool:
    return sum(x.numel() for x in weights if not is_lazy(x)) >= LARGE_MODEL


def has_tokens(leaves: Iterable[Any]) -> bool:
    """Whether a batch holds sequences of indices, which mostly change in length."""
    return any(isinstance(x, Tensor) and x.dim() >= 2 and not x.is_floating_point() for x in leaves)


class Dispatcher(abc.ABC, Generic[CallT, CachedT]):
    """The policy that every compiled function shares. A subclass says how to compile and how to verify."""

    may_rest = True  # whether, after many eager steps in a row, most calls skip the search
    waits_for_others = True  # whether the debts of other functions hold back the first programs

    def __init__(self, record: Record, strict: bool) -> None:
        self.cache: SpecializationCache[CachedT] = SpecializationCache()
        self.record, self.budget, self.strict = record, Budget(), strict
        self.final_fallback: Fallback | None = None  # once this is set, nothing more is compiled
        self.is_refused = False  # whether the last call that was looked at cannot be compiled
        self._has_complained = False
        self._next_log = _STEPS_BEFORE_A_LOG

    def find(self, call: CallT, insist: bool = False) -> CachedT | None:
        """A specialization to run, or None after any warning that is due. To insist overrides the budget.

        The caller tells the budget of the hit, once it knows that no guess was wrong.
        """
        insist = insist or self.strict
        if insist or not (self.may_rest and self.budget.is_resting()):
            found = self._choose(call, insist)
            self.is_refused = isinstance(found, Fallback) and not found.is_passing
            if found is not None and not isinstance(found, Fallback):
                return found
            if found is not None and self.is_refused:
                self.record.note_fallback(found, self.strict)
        self.budget.note_eager_step(not self.is_refused, len(call.missed))
        return None

    def _choose(self, call: CallT, insist: bool) -> CachedT | Fallback | None:
        found = self._search(call)
        if not isinstance(found, Miss):
            return found if isinstance(found, Fallback) else self._checked(found, call)
        if (history := self.cache.history(call)).calls == 1:
            history.may_skip_padding = self._may_skip_padding(call)
        if insist or found.is_paid_for or self._will_pay(call, found):
            made = self._compile(call, found)
        elif (reused := self._without_compiling(call, found)) is not None:
            made = reused
        elif found.near and all(isinstance(x, Refusal) for x in found.near):
            made = found.near[0]  # which stands until another trace can be paid for
        else:
            self._explain_waiting(call, found)
            return None
        return made if isinstance(made, Fallback) else self._checked(made, call)

    def _search(self, call: CallT) -> CachedT | Fallback | Miss:
        found = self.cache.search(call)
        return self.final_fallback if self.final_fallback and isinstance(found, Miss) else found

    def _will_pay(self, call: CallT, miss: Miss) -> bool:
        history, budget = self.cache.history(call), self.budget
        is_first_range = miss.bounds is not None and not history.has_tried_ranges
        if is_first_range or budget.awaits_first_program():
            wanted = SAMPLE if is_first_range else self._calls_before_compiling(call)
            return history.calls >= wanted and (not self.waits_for_others or budget.allows_first())
        # One more exact size is most often a short last batch, or the first of many that a range will serve.
        is_another_size = not miss.near and history.calls > 1 and not miss.is_outgrown
        return (not is_another_size and budget.allows_at_once()) or budget.allows_after_sighting(miss.key)

    def _compile(self, call: CallT, miss: Miss) -> CachedT | Fallback:
        with announced_if_slow("nnf_trainer: compiling. Later runs will find the code in the cache."):
            found = call.compiled = self._specialize(call, miss)
        return found

    def _keep(self, call: CallT, specialization: CachedT, dynamism: Dynamism | None) -> CachedT:
        """`dynamism` is what its trace left open."""
        if dynamism is not None:
            sizes, history = tuple(call.sizes().values()), self.cache.history(call)
            specialization.bounds = history.note_compiled(dynamism, sizes, specialization.costs)
        self.cache.add(call, specialization, for_other_sizes=specialization.bounds is not None)
        self.budget.charge(specialization, is_forced=self.strict)
        return specialization

    def _explain_waiting(self, call: CallT, miss: Miss) -> None:
        """Logs the reason now and then, and warns once when calls keep changing or have waited for long."""
        if self._has_complained:
            return
        if is_due := self.budget.eager_steps >= self._next_log:
            self._next_log = self.budget.eager_steps + _STEPS_BETWEEN_LOGS
        say = log.info if is_due else log.debug
        say("running in eager PyTorch until compiling will pay: %s", miss.reason)
        compiled = self.cache.specializations()
        if compiled and self.budget.has_given_up(compiled):
            cause = (
                f"compiling is not paying, since calls keep needing another program ({miss.reason}). "
                f"{self._advice(call, miss)}. A call that comes back often will still be compiled"
            )
        elif account.ACCOUNT.ends_long_wait():
            cause = (
                f"compiling has not yet paid for itself in this process, so it is put off ({miss.reason}). "
                "It follows if the job goes on. Pass strict=True to compile at once"
            )
        else:
            return
        self._has_complained = True
        self.report(Fallback(cause))

    def _advice(self, call: CallT, miss: Miss) -> str:
        if call.missed:
            return "Choose between the branches with torch.where, or with a mask"
        if miss.near:
            return "Keep that value the same, or keep it in a tensor"
        if cause := self.cache.history(call).why_exact():
            return f"Each size needs its own, because {cause}"
        return "Pad batches to a few shapes, and pass only tensors and numbers that change"

    def report(self, fallback: Fallback) -> None:
        self.record.note_fallback(fallback, self.strict)

    @abc.abstractmethod
    def _specialize(self, call: CallT, miss: Miss) -> CachedT | Fallback:
        """Traces and compiles. A new specialization is to be passed to `_keep`."""

    @abc.abstractmethod
    def _checked(self, specialization: CachedT, call: CallT) -> CachedT | Fallback | None:
        """What is to run, after any comparison with eager PyTorch that is due."""

    @abc.abstractmethod
    def _calls_before_compiling(self, call: CallT) -> int:
        """How many to see, this one included, lest the first program serve only sizes that never return."""

    @abc.abstractmethod
    def _may_skip_padding(self, call: CallT) -> bool:
        """A bet before any trace. If it is wrong, a tighter range follows once that pays."""

    def _without_compiling(self, call: CallT, miss: Miss) -> CachedT | Fallback | None:
        """What can be found out about the call for less than a compilation costs."""
        return None
