"""The dispatcher of a function that we guard ourselves: what follows from a miss, a refusal or a mismatch."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..binding.batches import Batch
from ..binding.state import NoMemoryError
from ..binding.target import JitTarget
from ..errors import UnsupportedError
from ..frontend.dynamism import Dynamism
from ..frontend.exporter import Exported
from ..guards.facts import Fact
from ..guards.retrace import Traced
from ..pipeline import skips_rows
from ..runtime import WrongGuessError
from ..support.notices import log, warn
from .builder import ProgramBuilder
from .cache import Miss
from .costs import Costs
from .dispatcher import Dispatcher, has_tokens, is_large
from .fallback import Fallback, Record, Refusal
from .specialization import Specialization, Stale
from .verification import dry_runs

MOST_STALE = 3  # a function whose programs have gone stale this often is left to eager PyTorch
FEWEST_TRIES = 2  # of programs that guess wrong. More are tried only while that costs less than eager does
_MOST_SETTLING_CALLS = 8
_MOST_RECENT = 4

Found = Specialization | Fallback


class Specializer(Dispatcher[Batch, Specialization]):
    def __init__(self, target: JitTarget, record: Record) -> None:
        super().__init__(record, target.options.strict)
        self._target, self.builder = target, ProgramBuilder(target, record)
        self.latest: Specialization | None = None  # the last that was found for a call
        self._signature: Hashable = None  # of the last call
        self._recent: list[Specialization] = []  # the programs that have lately served it
        self._times_stale = 0
        self._last_refused: Any = None
        self._created, self._settling_calls = set[Any](), 0
        if complaint := target.function.unsupported_torch():
            self.final_fallback = Fallback(complaint)

    def note_wrong_guess(self, error: WrongGuessError, batch: Batch) -> None:
        """After this, `find` passes over that program for this batch."""
        if error.may_be_users:
            dry_runs.raise_users_error(self._target, batch)
        batch.missed.append(error.program)

    # Finding

    def find(self, batch: Batch, insist: bool = False) -> Specialization | None:
        """Most calls are like one of the last few, numbers and containers included, and need no search."""
        if batch.signature() != self._signature:
            self._signature, self._recent = batch.signature(), []
        likely = recent = self._recent
        if len(recent) > 1:  # programs mostly take turns by a count, which is quicker to test than the rest
            likely = [x for x in recent if not isinstance(x.variant.numbers.values_for(batch.leaves), str)]
        if likely and _still_serves(likely[0], batch):
            self.latest = likely[0]
            return self.latest
        self._recent = []
        found = super().find(batch, insist)
        if found is not None and not found.ranges:
            cached = self.cache.specializations()
            self._recent = [found, *(x for x in recent if x is not found and x in cached)][:_MOST_RECENT]
        return found

    def ready(self, batch: Batch) -> Specialization | None:
        """What `find` would return, if that takes no compiling or comparing."""
        found = self._search(batch) if self.budget.has_just_hit() else None
        if not isinstance(found, Specialization) or found.fallback_for(batch):
            return None
        return found if found.is_verified and found.runs < found.next_check else None

    def unverified(self, batch: Batch) -> Found:
        """The specialization whose guesses hold for `batch`, whatever it costs to compile."""
        while True:
            found = self._search(batch)
            found = self._usable(self._compile(batch, found) if isinstance(found, Miss) else found, batch)
            try:
                if isinstance(found, Specialization) and found.guesses:
                    dry_runs.compiled(found, batch, differentiate=False)
                return found
            except WrongGuessError as error:
                wrong_guess = error
            self.note_wrong_guess(wrong_guess, batch)

    def verified(self, batch: Batch) -> Found:
        return self._verify(self.unverified(batch), batch)

    def _search(self, batch: Batch) -> Found | Miss:
        if batch.compiled in batch.missed:
            return Fallback("Python's branch depends on how a tensor's value is rounded")
        if batch.lacks_memory():
            return Fallback("the storage of an input has been freed")
        try:
            found = super()._search(batch)
        except NoMemoryError as error:
            return Fallback(str(error))
        return self._with_cause(found, batch) if isinstance(found, Miss) and found.near else found

    def _with_cause(self, miss: Miss, batch: Batch) -> Miss:
        """Adds what changed to the key of a miss, and notes the numbers that are to become inputs."""
        nearest = next((x for x in reversed(miss.near) if x in batch.missed), miss.near[0])
        if nearest in batch.missed:
            miss = replace(miss, reason=(reason := nearest.mismatch(batch)), cause=reason)
        changed = nearest.changed_numbers(batch) if isinstance(nearest, Specialization) else []
        self.builder.expect_to_change(changed)
        # Whatever values these numbers take next, a program that has them as inputs will serve.
        return replace(miss, key=(miss.key, tuple(changed) or miss.cause))

    def _calls_before_compiling(self, batch: Batch) -> int:
        """A second call will tell whether the length changes."""
        return 2 if has_tokens(batch.leaves) and is_large(self._weights()) else 1

    def _may_skip_padding(self, batch: Batch) -> bool:
        function = self._target.function
        return (
            skips_rows(self._target.options.engine, function.current_device())
            and has_tokens(batch.leaves)
            and is_large(self._weights())
            and not any(isinstance(x, torch.nn.RNNBase) for x in function.modules().modules())
        )

    def _weights(self) -> set[torch.Tensor]:
        return {*self._target.parameters(), *self._target.function.modules().parameters()}

    # After a miss

    def _specialize(self, batch: Batch, miss: Miss) -> Found:
        def build(traced: Traced) -> Found | Exception:
            found = self._settling(traced) or self._adopting(traced, batch, miss)
            return found or self.builder.compile(traced, batch, self._times_stale > 0)

        start = time.perf_counter()
        traced, built = self.builder.trace(batch, self._dynamism(batch, miss), build)
        if isinstance(built, Exception):
            return self._refused(built, traced, batch, miss)
        if isinstance(built, Fallback) or built in miss.near:
            return built
        built.reason, built.seconds = miss.reason, time.perf_counter() - start
        self.record.compilations.append(f"{self._target.name}: {miss.reason}")
        return self._keep(batch, built, built.exported.dynamism)

    def _settling(self, traced: Traced) -> Fallback | None:
        """A call that makes a step function's state, as an optimizer's first step does, comes only once."""
        created = {place.location() for place in traced.created}
        is_new = self._target.function.is_step and not created <= self._created
        if not is_new or self._settling_calls >= _MOST_SETTLING_CALLS:
            return None
        self._created |= created
        self._settling_calls += 1
        return Fallback(
            f"it makes {traced.created[0].path}, and compiles once that is there", is_passing=True
        )

    def _dynamism(self, batch: Batch, miss: Miss) -> Dynamism:
        return self.cache.history(batch).with_ranges(self.builder.dynamism(), miss.bounds)

    def _without_compiling(self, batch: Batch, miss: Miss) -> Found | None:
        """A new trace may show that the change has left the program as it was."""
        if self.budget.costs is None:
            return self._estimate(batch, miss)
        candidates, compiled = _may_adopt(miss, batch), self.cache.specializations()
        if not (candidates and self.budget.allows_trace(miss.key, compiled)):
            return None
        traced, _ = self.builder.trace(batch, self._dynamism(batch, miss))
        adopter = batch.compiled = self._adopting(traced, batch, miss)
        if adopter is None:
            self.budget.charge_trace(miss.key, candidates[0].costs, compiled, is_new=True)
        return adopter

    def _adopting(self, traced: Traced, batch: Batch, miss: Miss) -> Specialization | None:
        """The specialization that has the trace's program already, and from now on serves its calls too."""
        if not (isinstance(traced.outcome, Exported) and (candidates := _may_adopt(miss, batch))):
            return None
        variant = self.builder.variant(traced, batch)
        adopter = next((x for x in candidates if x.adopt(variant)), None)
        if adopter is not None:
            self.budget.charge_trace(miss.key, adopter.costs, self.cache.specializations(), is_new=False)
            log.debug("kept the program of %s, though %s", self._target.name, miss.reason)
        return adopter

    def _estimate(self, batch: Batch, miss: Miss) -> Fallback | None:
        """Traces a function whose first program has to wait, so that the budget knows its costs.

        A refusal must be known from the first call too, since it decides whose random draws the call gets.
        """
        if not self.budget.allows_estimate():
            self.budget.costs = Costs.of_refusal(len(self._target.function.named_modules()))
            return None
        traced, _ = self.builder.trace(batch, self._dynamism(batch, miss))
        if settling := self._settling(traced):
            return settling
        if refusal := self.builder.refusal_of(traced):
            return self._refused(refusal, traced, batch, miss)
        self.budget.charge_estimate(self.builder.estimate(traced))
        return None

    # After a refusal

    def _refused(self, error: Exception, traced: Traced, batch: Batch, miss: Miss) -> Refusal:
        """Raises instead if the fault is the input's or the machine's."""
        if isinstance(error, OSError | ImportError):
            raise error
        function_may_have_raised = not isinstance(error, UnsupportedError) or error.__cause__ is not None
        # What a step function is refused for, such as an overwritten weight, may be an error in eager too.
        if function_may_have_raised or (self.strict and self._target.function.is_step):
            dry_runs.raise_users_error(self._target, batch)
        refusal = self._remember(Fallback.of_error(error), traced.facts, batch)
        if refusal not in miss.near:
            self.record.compilations.append(f"{self._target.name}: {miss.reason}")
            self.budget.charge_refusal(Costs.of_refusal(len(self.builder.modules)))
            log.info("left %s to eager PyTorch", self.record.compilations[-1])
        return refusal

    def _remember(self, fallback: Fallback, facts: Sequence[Fact], batch: Batch) -> Refusal:
        for earlier in self.cache.refusals(batch):
            if earlier.cause == fallback.cause and earlier.settings.is_current():
                earlier.postpone(batch)
                return earlier
        refusal = Refusal(fallback, facts, batch, self._target.function.current_device())
        # What is refused for one cause at two sizes is most likely refused at any.
        kind = batch.signature(with_sizes=False), fallback.cause
        is_for_any_size = not self.strict and fallback.parity is None and kind == self._last_refused
        self.cache.add(batch, refusal, for_other_sizes=is_for_any_size)
        self._last_refused = kind
        return refusal

    # Before a program runs

    def _checked(self, specialization: Specialization, batch: Batch) -> Found | None:
        must_try = self.strict or specialization is batch.compiled
        if not must_try and _has_tried_enough(specialization, batch):
            self._explain_waiting(batch, Miss(batch.missed[-1].mismatch(batch)))
            return None
        if specialization.head_start:
            specialization.head_start -= 1
            return None
        found = self._verify(self._usable(specialization, batch), batch)
        if isinstance(found, Fallback) or found.runs < found.next_check:
            return found
        fault = found.spot_check(batch)
        if isinstance(fault, Stale):
            return self._after_going_stale(found, batch, fault)
        return found if fault is None else self._in_place_of(found, batch, fault)

    def _usable(self, found: Found, batch: Batch) -> Found:
        """Waits for its compiler, and gives a fallback if it cannot run on this batch after all."""
        if isinstance(found, Fallback):
            return found
        if not found.is_verified and (failure := found.wait_until_built()):
            return self._in_place_of(found, batch, failure)
        return found.fallback_for(batch) or found

    def _verify(self, found: Found, batch: Batch) -> Found:
        if isinstance(found, Fallback):
            return found
        self.latest = found
        fault = None if found.is_verified else found.verify(batch)
        return found if fault is None else self._in_place_of(found, batch, fault)

    def _in_place_of(self, faulty: Specialization, batch: Batch, fault: Fallback) -> Found:
        """Where ranges differ from eager PyTorch, exact sizes may not. Any other fault is a refusal."""
        self.cache.remove(faulty)
        if not (fault.parity is not None and faulty.ranges):
            self.latest = batch.compiled = None  # an eager step may need the memory that it holds
            return self._remember(fault, faulty.facts, batch)
        self.cache.history(batch).refusal = fault.cause
        return self._replacement(batch, Miss(f"with ranges of sizes, {fault.cause}"))

    def _after_going_stale(self, stale: Specialization, batch: Batch, change: Stale) -> Found:
        self._times_stale += 1
        self.cache.remove(*self.cache.specializations())
        if self._times_stale >= MOST_STALE:
            self.final_fallback = Fallback(f"it keeps changing in a way that guards cannot see: {change}")
            return self.final_fallback
        warn(
            f"The objective changed in a way that guards cannot see: {change}. "
            f"Up to {stale.unchecked_runs} steps may have used the old value. It is being compiled again. "
            "Keep such a value in an attribute"
        )
        return self._replacement(batch, Miss(f"a spot check found that {change}", bounds=stale.bounds))

    def _replacement(self, batch: Batch, miss: Miss) -> Found:
        return self._verify(self._usable(self._compile(batch, miss), batch), batch)


def _still_serves(program: Specialization, batch: Batch) -> bool:
    if program.runs >= program.next_check or batch.missed or batch.lacks_memory():
        return False
    try:
        return program.mismatch(batch) is None and program.fallback_for(batch) is None
    except NoMemoryError:
        return False


def _may_adopt(miss: Miss, batch: Batch) -> list[Specialization]:
    """The specializations whose program a new trace might turn out to have."""
    return [x for x in miss.near if isinstance(x, Specialization) and x not in batch.missed and x.can_adopt()]


def _has_tried_enough(next_try: Specialization, batch: Batch) -> bool:
    tries = len(batch.missed)
    return tries >= FEWEST_TRIES and 2 * tries * next_try.costs.compiled_step > next_try.costs.eager_step
