"""Makes the specializations of a Python function: it traces under guards, compiles, and verifies."""

import functools
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .. import pipeline
from ..backends.cpu.openmp import core_count
from ..binding.batches import Batch
from ..binding.fused_update import plan_update
from ..binding.numbers import BakedIntegers
from ..binding.state import NoMemoryError
from ..binding.target import JitTarget
from ..binding.variants import Variant
from ..errors import UnsupportedError
from ..frontend.dynamism import Dynamism
from ..frontend.exporter import Exported
from ..frontend.objective import Objective
from ..graph.outline import Census
from ..guards.facts import Fact
from ..guards.python.places import Place
from ..guards.reads.reachability import OnModule
from ..guards.refusals import require_affordable
from ..guards.retrace import Arguments, Traced, trace, trace_and_build
from ..onnx_io.importer import to_graph
from ..runtime import WrongGuessError, next_seed
from ..support.notices import log, warn
from . import account
from .cache import Miss
from .costs import Costs
from .dispatcher import LARGE_MODEL, Dispatcher
from .fallback import Fallback, Record, Refusal
from .specialization import Specialization
from .verification import dry_runs, spot_checks
from .verification.comparison import Parity, compare_if_it_fits

MOST_STALE = 3  # a function whose programs have gone stale this often is left to eager PyTorch
FEWEST_TRIES = 2  # of programs that guess wrong. More are tried only while that costs less than eager does
_WORTH_A_HEAD_START = 2.0  # seconds of the C++ compiler
_LONGEST_HEAD_START = 16  # calls

Found = Specialization | Fallback


class Specializer(Dispatcher[Batch, Specialization]):
    def __init__(self, target: JitTarget, record: Record) -> None:
        super().__init__(record, target.options.strict)
        self._target = target
        self.modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # that the function has reached
        self.latest: Specialization | None = None  # the last that was found for a call
        # The places and argument positions of the numbers that have been seen to change, in that order.
        self._changing: dict[Any, None] = {}
        self._dynamism = Dynamism(next_seed())  # what traces so far have learnt of the function
        self._times_stale = 0
        self._last_refused: Any = None
        if complaint := target.function.unsupported_torch():
            self.final_fallback = Fallback(complaint)

    def expect_to_change(self, places: Iterable[Place]) -> None:
        """Their numbers are inputs from the first compilation on."""
        self._changing.update(dict.fromkeys(places))

    def note_wrong_guess(self, error: WrongGuessError, batch: Batch) -> None:
        """After this, `find` passes over that program for this batch."""
        if error.may_be_users:
            dry_runs.raise_users_error(self._target, batch)
        batch.missed.append(error.program)

    # Finding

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
            found = self._compile(batch, found) if isinstance(found, Miss) else found
            found = self._usable(found, batch)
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
        reason = nearest.mismatch(batch) if nearest in batch.missed else miss.reason
        changed = nearest.changed_numbers(batch) if isinstance(nearest, Specialization) else []
        self._changing.update(dict.fromkeys(changed))
        # Whatever values these numbers take next, a program that has them as inputs will serve.
        return replace(miss, reason=reason, key=(miss.key, tuple(changed) or reason))

    def _without_compiling(self, batch: Batch, miss: Miss) -> Found | None:
        """A new trace may show that the change has left the program as it was."""
        if self.budget.costs is None:
            return None if self.budget.allows_first() else self._estimate(batch, miss)
        candidates, compiled = _may_adopt(miss, batch), self.cache.specializations()
        if not (candidates and self.budget.allows_trace(miss.key, compiled)):
            return None
        adopter = batch.compiled = self._adopting(trace(*self._to_trace(batch, miss)), batch, miss)
        if adopter is None:
            self.budget.charge_trace(miss.key, candidates[0].costs, compiled, is_new=True)
        return adopter

    def _estimate(self, batch: Batch, miss: Miss) -> Refusal | None:
        """Tells the budget what a function costs whose first program has to wait, unless it is refused."""
        target = self._target
        if not self.budget.allows_estimate():
            self.budget.costs = Costs.of_refusal(len(target.function.named_modules()))
            return None
        traced = trace(*self._to_trace(batch, miss))
        if isinstance(traced.outcome, Exception):
            return self._refused(traced.outcome, traced, batch, miss)
        model, device = traced.outcome.model, target.function.current_device()
        census = Census.of(to_graph(model))
        if target.differentiates:  # the backward pass does about twice the work of the forward one
            census = replace(census, elements=3 * census.elements, multiply_adds=3 * census.multiply_adds)
        self.budget.charge_estimate(Costs.of_step(len(model.graph.node), census, device))
        return None

    def _calls_before_compiling(self, batch: Batch) -> int:
        """Sequences of indices, such as tokens, mostly change in length. A second call will tell."""
        tensors = [x for x in batch.leaves if isinstance(x, torch.Tensor)]
        if not any(x.dim() >= 2 and not x.is_floating_point() for x in tensors):
            return 1
        weights = {*self._target.parameters(), *self._target.function.modules().parameters()}
        return 2 if sum(x.numel() for x in weights if not is_lazy(x)) >= LARGE_MODEL else 1

    # Tracing and compiling

    def _specialize(self, batch: Batch, miss: Miss) -> Found:
        start = time.perf_counter()
        self._toolchain().prepare(self._target.function.current_device())
        traced, built = trace_and_build(
            *self._to_trace(batch, miss),
            lambda traced: self._adopting(traced, batch, miss) or self._build(traced, batch, miss),
        )
        if isinstance(built, Exception):
            return self._refused(built, traced, batch, miss)
        if built in miss.near:
            return built
        if (dynamism := built.exported.dynamism) is not None:
            sizes, files = dynamism.data_sizes, dynamism.conversion_files
            self._dynamism = replace(self._dynamism, data_sizes=sizes, conversion_files=files)
            built.bounds = self.cache.history(batch).note_compiled(
                dynamism, tuple(batch.sizes().values()), built.costs
            )
        built.seconds = time.perf_counter() - start
        self.record.compilations.append(f"{self._target.name}: {miss.reason}")
        return self._keep(batch, built)

    def _number_inputs(self, batch: Batch) -> tuple[Any, ...]:
        """The places and positions of the numbers that a trace is to take as inputs."""
        integers = BakedIntegers(batch.leaves).values
        return tuple(x for x in self._changing if not isinstance(x, int) or x in integers)

    def _to_trace(self, batch: Batch, miss: Miss) -> tuple[Objective, Arguments, OnModule, tuple[Any, ...]]:
        """The arguments of `trace`."""
        dynamism = self.cache.history(batch).with_ranges(
            replace(self._dynamism, seed=next_seed()), miss.bounds
        )
        objective = self._target.objective(batch.objects(), dynamism)
        return objective, batch.arguments(), self.modules.add, self._number_inputs(batch)

    def _adopting(self, traced: Traced, batch: Batch, miss: Miss) -> Specialization | None:
        """The specialization that has the trace's program already, and from now on serves its calls too."""
        if not (isinstance(traced.outcome, Exported) and (candidates := _may_adopt(miss, batch))):
            return None
        variant = Variant(traced, batch, self._number_inputs(batch))
        adopter = next((x for x in candidates if x.adopt(variant)), None)
        if adopter is not None:
            self.budget.charge_trace(miss.key, adopter.costs, self.cache.specializations(), is_new=False)
            log.debug("kept the program of %s, though %s", self._target.name, miss.reason)
        return adopter

    def _build(self, traced: Traced, batch: Batch, miss: Miss) -> Specialization | Exception:
        device = self._target.function.current_device()
        compiled = pipeline.compile_trace(traced, device, self._goal(), self._toolchain())
        if isinstance(compiled, Exception):
            return compiled
        variant = Variant(traced, batch, self._number_inputs(batch))
        try:
            built = Specialization(self._target, variant, compiled, miss.reason, self._times_stale > 0)
            if not self.strict:
                require_affordable(traced.facts, built.costs.eager_step)
            if not self.strict and self._toolchain().runs_cpp_compiler(device):
                built.head_start = _head_start(built.costs)
            if not built.head_start:
                built.executable.wait_until_built()
        except UnsupportedError as error:
            return error
        return built

    def _goal(self) -> pipeline.Goal:
        target, planner = self._target, None
        if target.gradients and target.updates:
            optimizers = target.gradients.optimizers
            planner = functools.partial(plan_update, optimizers, keeps_norm=not target.standalone)
        return pipeline.Goal(target.differentiates, target.scales_loss, planner, target.averager)

    def _toolchain(self) -> pipeline.Toolchain:
        options, earlier = self._target.options, len(self.record.compilations)
        workdir = options.workdir
        if workdir is not None and earlier:
            workdir = workdir / f"{earlier + 1}_{self._target.name}"
        return pipeline.Toolchain(options.engine, options.flags, workdir, background=True)

    def _refused(self, error: Exception, traced: Traced, batch: Batch, miss: Miss) -> Refusal:
        """Raises instead if the fault is the input's or the machine's."""
        if isinstance(error, OSError | ImportError):
            raise error
        function_may_have_raised = not isinstance(error, UnsupportedError) or error.__cause__ is not None
        if function_may_have_raised:
            dry_runs.raise_users_error(self._target, batch)
        refusal = self._remember(Fallback.of_error(error), traced.facts, batch)
        if refusal not in miss.near:
            self.record.compilations.append(f"{self._target.name}: {miss.reason}")
            self.budget.charge_refusal(Costs.of_refusal(len(self.modules)))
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

    # Comparing with eager PyTorch

    def _checked(self, specialization: Specialization, batch: Batch) -> Found | None:
        if (
            not self.strict
            and specialization is not batch.compiled
            and _has_tried_enough(specialization, batch)
        ):
            return None
        if specialization.head_start:
            specialization.head_start -= 1
            return None
        found = self._verify(self._usable(specialization, batch), batch)
        if isinstance(found, Fallback) or found.runs < found.next_check:
            return found
        return self._spot_check(found, batch)

    def _usable(self, found: Found, batch: Batch) -> Found:
        """Waits for its compiler, and gives a fallback if it cannot run on this batch after all."""
        if isinstance(found, Fallback):
            return found
        if not found.is_verified:
            try:
                found.executable.wait_until_built()
            except UnsupportedError as error:
                return self._refuse(found, batch, Fallback.of_error(error))
            found.head_start = 0
        return found.fallback_for(batch) or found

    def _verify(self, found: Found, batch: Batch) -> Found:
        if isinstance(found, Fallback):
            return found
        self.latest = found
        if found.is_verified:
            return found
        if self._target.options.verify:
            comparison = compare_if_it_fits(found, batch)
            if comparison is None:
                self.latest = batch.compiled = None  # the eager step needs the memory of its new moments
                return self._refuse(found, batch, Fallback("there is not enough memory to verify it"))
            if not comparison.parity.ok:
                return self._in_place_of(found, batch, comparison.parity)
            found.rounding.note(comparison)
            found.note_check(comparison.parity)
        found.is_verified = True
        log.info("compiled %s: %s in %.2f s", self._target.name, found.reason, found.seconds)
        if found.trains_nothing:
            warn("the loss depends on none of the optimizer's parameters, so nothing will be trained")
        return found

    def _in_place_of(self, wrong: Specialization, batch: Batch, parity: Parity) -> Found:
        """For a program that differs from eager PyTorch: one with exact sizes, or a fallback."""
        log.info("verification failed:\n%s", parity)
        fallback = Fallback.of_mismatch(parity)
        if not wrong.ranges:
            return self._refuse(wrong, batch, fallback)
        self.cache.remove(wrong)
        self.cache.history(batch).refusal = fallback.cause
        return self._replacement(batch, Miss(f"with ranges of sizes, {fallback.cause}"))

    def _refuse(self, specialization: Specialization, batch: Batch, fallback: Fallback) -> Fallback:
        self.cache.remove(specialization)
        return self._remember(fallback, specialization.facts, batch)

    def _replacement(self, batch: Batch, miss: Miss) -> Found:
        return self._verify(self._usable(self._compile(batch, miss), batch), batch)

    def _spot_check(self, checked: Specialization, batch: Batch) -> Found:
        comparison = compare_if_it_fits(checked, batch)
        checked.note_check(comparison.parity if comparison else None)
        if comparison is None:
            return checked
        parity = comparison.parity
        is_suspicious = checked.rounding.is_exceeded_by(comparison) or not parity.ok
        change = spot_checks.what_went_stale(checked, batch) if is_suspicious else None
        if change is None:
            return checked if parity.ok else self._in_place_of(checked, batch, parity)
        self._times_stale += 1
        self.cache.remove(*self.cache.specializations())
        if self._times_stale >= MOST_STALE:
            self.final_fallback = Fallback(f"it keeps changing in a way that guards cannot see: {change}")
            return self.final_fallback
        warn(
            f"The objective changed in a way that guards cannot see: {change}. "
            f"Up to {checked.unchecked_runs} steps may have used the old value. It is being compiled again. "
            "Keep such a value in an attribute"
        )
        return self._replacement(batch, Miss(f"a spot check found that {change}", bounds=checked.bounds))


def _head_start(costs: Costs) -> int:
    """How many calls run eagerly while a spare core compiles. It is a count, so that a seeded run repeats.

    With the code in the disk cache these calls are a loss, so they cover only a part of the wait.
    """
    building = account.ACCOUNT.price_of(costs) - costs.compiling
    if core_count() <= torch.get_num_threads() or building < _WORTH_A_HEAD_START:
        return 0
    return min(_LONGEST_HEAD_START, round(building / 2 / costs.eager_step))


def _may_adopt(miss: Miss, batch: Batch) -> list[Specialization]:
    """The specializations whose program a new trace might turn out to have."""
    return [x for x in miss.near if isinstance(x, Specialization) and x not in batch.missed and x.can_adopt()]


def _has_tried_enough(next_try: Specialization, batch: Batch) -> bool:
    tries = len(batch.missed)
    return tries >= FEWEST_TRIES and 2 * tries * next_try.costs.compiled_step > next_try.costs.eager_step
