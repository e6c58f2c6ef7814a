"""Finds the compiled step for a call, compiles one if that will pay, or decides to fall back."""

import functools
import textwrap
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from .. import pipeline
from ..binding.batches import Batch
from ..binding.config import Config, Mode
from ..binding.gradients import Gradients
from ..binding.optimizer import plan_update
from ..binding.state import NoMemoryError
from ..binding.variants import Variant
from ..errors import FallbackWarning, UnsupportedError
from ..frontend.dynamism import Dynamism
from ..frontend.exporter import Exported
from ..guards.python.places import Place
from ..guards.refusals import require_affordable
from ..guards.retrace import Traced
from ..runtime import WrongGuessError, next_seed
from ..support.notices import announced_if_slow, log, warn
from . import rehearsal, spot_checks
from .budget import Budget
from .catalog import Case, Catalog, Miss
from .checked import CheckedStep
from .costs import Costs
from .dry_runs import raise_users_error
from .fallback import Fallback, LastingFallback
from .families import Envelope
from .verification import Parity, compare_if_it_fits

MOST_STALE = 3  # a mode whose steps have gone stale this often is left to eager PyTorch
FEWEST_TRIES = 2  # of steps that guess wrong. More are tried only while that costs less than an eager step

_Result = TypeVar("_Result")


@dataclass
class Record:
    """What has happened to a Trainer so far, in all its modes."""

    gradients: Gradients
    compilations: list[str] = field(default_factory=list)  # why each one happened
    fallbacks: list[str] = field(default_factory=list)  # the causes that the user has been warned of
    is_quiet: bool = False  # whether those are only noted, even by a strict Trainer


class Finder:
    """Serves one mode of a Trainer."""

    def __init__(
        self, config: Config, mode: Mode, record: Record, averager: pipeline.Averager | None
    ) -> None:
        self._config, self._mode, self._record = config, mode, record
        planner = functools.partial(plan_update, config) if mode is Mode.TRAIN else None
        self._goal = pipeline.Goal(mode.differentiates, mode is Mode.BACKWARD, planner, averager)
        self._catalog, self._budget = Catalog(), Budget()
        self.steps = self._catalog.steps
        self.modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # that the objective has reached
        self.latest: CheckedStep | None = None  # the last step that was found for a batch
        self._dynamism = Dynamism(next_seed())  # what traces so far have learnt of the objective
        self._times_stale = 0
        self._has_complained = False
        complaint = config.unsupported_torch()
        self._for_good = Fallback(complaint) if complaint else None

    def expect_to_move(self, places: Iterable[Place]) -> None:
        """Their numbers are inputs from the first compilation on."""
        self._catalog.moving.update(dict.fromkeys(places))

    def retrying(self, batch: Batch, attempt: Callable[[], _Result]) -> _Result:
        """Calls `attempt`, which finds a step and runs it, until it has found one that guesses right."""
        while True:
            try:
                return attempt()
            except WrongGuessError as error:
                miss = error
            self.note_miss(miss, batch)

    def note_miss(self, error: WrongGuessError, batch: Batch) -> None:
        if error.may_be_users:
            raise_users_error(self._config, self._mode, batch)
        batch.missed.append(error.step)

    def find(self, batch: Batch) -> CheckedStep | None:
        """A step to run on this batch, or None after any warning that is due."""
        case = None if self._budget.is_resting() else self._within_budget(batch)
        if isinstance(case, CheckedStep) and case.runs >= case.next_check:
            case = self._spot_checked(case, batch)
        if isinstance(case, CheckedStep):
            self._budget.eager_streak = 0
            return case
        if case is not None:
            self._fall_back(case)
        self._budget.note_eager_step()
        return None

    def ready(self, batch: Batch) -> CheckedStep | None:
        """What `find` would return, if that takes no compiling, verifying or checking."""
        case = self._search(batch) if self._budget.eager_streak == 0 else None
        return (
            case if isinstance(case, CheckedStep) and case.verified and case.runs < case.next_check else None
        )

    def lookup(self, batch: Batch) -> CheckedStep | Fallback:
        """The case for `batch`, whatever it costs. It may not have been verified yet."""

        def attempt() -> CheckedStep | Fallback:
            case = self._search(batch)
            case = self._compile(batch, case) if isinstance(case, Miss) else case
            if isinstance(case, CheckedStep) and case.guesses:
                rehearsal.compiled(case, batch, differentiate=False)
            return case

        return self.retrying(batch, attempt)

    def verified(self, batch: Batch) -> CheckedStep | Fallback:
        return self._verify(self.lookup(batch), batch)

    def _within_budget(self, batch: Batch) -> CheckedStep | Fallback | None:
        case, strict = self._search(batch), self._config.strict
        if isinstance(case, Miss):
            if strict or case.is_paid_for or self._budget.allows(case.key, self.steps()):
                case = self._compile(batch, case)
            elif step := self._retraced(batch, case):
                case = _applied_to(step, batch)
            else:
                return self._complaint(case)
        elif not strict and isinstance(case, CheckedStep) and _has_tried_enough(case, batch):
            return None
        return self._verify(case, batch)

    def _search(self, batch: Batch) -> CheckedStep | Fallback | Miss:
        if self._for_good:
            return self._for_good
        if batch.compiled in batch.missed:
            return Fallback("Python's branch depends on how a tensor's value is rounded")
        if batch.lacks_memory():
            return Fallback("the storage of an input has been freed")
        try:
            case = self._catalog.search(batch)
        except NoMemoryError as error:
            return Fallback(str(error))
        return case if isinstance(case, Miss) else _applied_to(case, batch)

    def _fall_back(self, fallback: Fallback) -> None:
        if self._config.strict and not self._record.is_quiet:
            raise fallback.refuse()
        if fallback.cause not in self._record.fallbacks:
            self._record.fallbacks.append(fallback.cause)
            if self._record.is_quiet:
                return
            warn(
                f"This step runs in eager PyTorch:\n{textwrap.indent(fallback.cause, '  ')}", FallbackWarning
            )

    def _complaint(self, miss: Miss) -> Fallback | None:
        """Once, when it is clear that compiling does not pay. With no step at all, the user knows why."""
        steps = [] if self._has_complained else self.steps()
        if not steps or not self._budget.has_given_up(steps):
            return None
        self._has_complained = True
        advice = (
            "Pad batches to a few shapes, and pass only tensors and numbers that change"
            if miss.new_inputs
            else "Keep that value the same, or keep it in a tensor"
        )
        return Fallback(
            f"compiling is not paying, since calls keep needing another step ({miss.reason}). {advice}. "
            "A case that comes back often will still be compiled"
        )

    # Compiling

    def _compile(self, batch: Batch, miss: Miss) -> CheckedStep | Fallback:
        start = time.perf_counter()
        with announced_if_slow("nnf_trainer: compiling the step. Later runs will find it in the cache."):
            case = batch.compiled = self._build(batch, miss, self._dynamism_for(batch, miss))
        if case in miss.similar:
            return _applied_to(case, batch)
        self._catalog.add(batch, case)
        self._record.compilations.append(f"{self._mode.value}: {miss.reason}")
        if isinstance(case, CheckedStep):
            self._budget.charge(case.costs, case)
            case.seconds = time.perf_counter() - start
        else:
            self._budget.charge(Costs.of_refusal(len(self.modules)), None)
            log.info("left %s to eager PyTorch", self._record.compilations[-1])
        return _applied_to(case, batch)

    def _retraced(self, batch: Batch, miss: Miss) -> CheckedStep | None:
        """A step that a new trace shows to serve the batch, if a trace is worth trying."""
        if not (miss.similar and self._budget.allows_trace(miss.key, self.steps())):
            return None
        step = batch.compiled = self._adopting(
            self._trace(batch, self._dynamism_for(batch, miss)), batch, miss
        )
        if step is None:
            self._budget.charge_trace(miss.key, miss.similar[0].costs, self.steps(), is_new=True)
        return step

    def _dynamism_for(self, batch: Batch, miss: Miss) -> Dynamism:
        family = self._catalog.family(batch)
        dynamism = replace(self._dynamism, seed=next_seed(), ranges=family.ranges(miss.envelope))
        return family.heeding_refusal(dynamism)

    def _moving(self, batch: Batch) -> tuple[Any, ...]:
        """The numbers that a trace is to take as inputs."""
        integers = batch.integers()
        return tuple(x for x in self._catalog.moving if not isinstance(x, int) or x in integers)

    def _trace(self, batch: Batch, dynamism: Dynamism) -> Traced:
        objective = self._config.objective(self._mode, batch.objects(), dynamism)
        return pipeline.trace_objective(objective, batch.arguments(), self._moving(batch), self.modules.add)

    def _adopting(self, traced: Traced, batch: Batch, miss: Miss) -> CheckedStep | None:
        """The step that has the trace's program already, and from now on its facts too."""
        if not (miss.similar and isinstance(traced.outcome, Exported)):
            return None
        variant = Variant(traced, batch, self._moving(batch))
        step = next((step for step in miss.similar if step.adopt(variant)), None)
        if step is not None:
            self._budget.charge_trace(miss.key, step.costs, self.steps(), is_new=False)
            log.debug("kept the program of %s, though %s", self._mode.value, miss.reason)
        return step

    def _build(self, batch: Batch, miss: Miss, dynamism: Dynamism) -> Case:
        """A step that takes as much of the dynamism as the objective lets it."""
        config, device = self._config, self._config.current_device()
        traced = self._trace(batch, dynamism)
        if step := self._adopting(traced, batch, miss):
            return step
        outcome = pipeline.compile_trace(traced, device, self._goal, self._toolchain())
        if isinstance(outcome, pipeline.Compiled):
            variant = Variant(traced, batch, self._moving(batch))
            parts = (config, self._mode, self._record.gradients, variant, outcome)
            try:
                step = CheckedStep(*parts, reason=miss.reason, suspect=self._times_stale > 0)
                if not config.strict:
                    require_affordable(traced.facts, step.costs.eager_step)
            except UnsupportedError as error:
                outcome = error
            else:
                self._learn_from(step, batch)
                return step
        if isinstance(traced.outcome, Exported) and (left := traced.outcome.dynamism) and left.ranges:
            return self._build(batch, miss, left.narrowed(left.ranges, str(outcome)))
        return LastingFallback(self._explained(outcome, batch), traced.facts, batch, device)

    def _toolchain(self) -> pipeline.Toolchain:
        workdir, earlier = self._config.workdir, len(self._record.compilations)
        if workdir is not None and earlier:
            workdir = workdir / f"{earlier + 1}_{self._mode.value}"
        return pipeline.Toolchain(self._config.engine, self._config.flags, workdir)

    def _learn_from(self, step: CheckedStep, batch: Batch) -> None:
        if (left := step.exported.dynamism) is not None:
            self._dynamism = replace(
                self._dynamism, data_sizes=left.data_sizes, conversion_files=left.conversion_files
            )
            step.envelope = self._catalog.family(batch).note_compiled(left, tuple(batch.sizes().values()))

    def _explained(self, error: Exception, batch: Batch) -> Fallback:
        if isinstance(error, UnsupportedError):
            if error.__cause__ is not None:  # the objective raised, too
                raise_users_error(self._config, self._mode, batch)
            return Fallback(str(error))
        if isinstance(error, OSError | ImportError):
            raise error
        raise_users_error(self._config, self._mode, batch)
        cause = f"the compiler failed, on torch {torch.__version__}, with {type(error).__name__}: {error}"
        return Fallback(cause, error=error)

    # Comparing with eager PyTorch

    def _verify(self, case: CheckedStep | Fallback, batch: Batch) -> CheckedStep | Fallback:
        if isinstance(case, Fallback):
            return case
        self.latest = case
        if case.verified:
            return case
        if self._config.verify:
            comparison = compare_if_it_fits(case, batch)
            if comparison is None:
                self.latest = batch.compiled = None  # the eager step needs the memory of its new moments
                return self._given_up(case, batch, Fallback("there is not enough memory to verify it"))
            if not comparison.parity.ok:
                return self._in_place_of(case, batch, comparison.parity)
            spot_checks.note_rounding(case, comparison)
            case.note_check(comparison.parity)
        case.verified = True
        log.info("compiled %s: %s in %.2f s", self._mode.value, case.reason, case.seconds)
        if case.trains_nothing:
            warn("the loss depends on none of the optimizer's parameters, so nothing will be trained")
        return case

    def _in_place_of(self, step: CheckedStep, batch: Batch, parity: Parity) -> CheckedStep | Fallback:
        """For a step that differs from eager PyTorch: one with exact sizes, or a fallback."""
        log.info("verification failed:\n%s", parity)
        names = textwrap.shorten(", ".join(row.name for row in parity.rows if not row.ok), 200)
        fallback = Fallback(f"compiled, it differs from eager PyTorch in {names}", parity=parity)
        if not step.ranges:
            return self._given_up(step, batch, fallback)
        self._catalog.remove(step)
        self._catalog.family(batch).refusal = fallback.cause
        return self._replacement(batch, f"with ranges of sizes, {fallback.cause}", None)

    def _given_up(self, step: CheckedStep, batch: Batch, fallback: Fallback) -> Fallback:
        self._catalog.remove(step)
        self._catalog.add(batch, LastingFallback(fallback, step.facts, batch, step.device))
        return fallback

    def _replacement(self, batch: Batch, reason: str, envelope: Envelope | None) -> CheckedStep | Fallback:
        return self._verify(self._compile(batch, Miss(reason, None, False, envelope)), batch)

    def _spot_checked(self, step: CheckedStep, batch: Batch) -> CheckedStep | Fallback:
        comparison = compare_if_it_fits(step, batch)
        step.note_check(comparison.parity if comparison else None)
        if comparison is None:
            return step
        parity = comparison.parity
        is_suspicious = spot_checks.is_suspicious(step, comparison) or not parity.ok
        change = spot_checks.what_went_stale(step, batch) if is_suspicious else None
        if change is None:
            return step if parity.ok else self._in_place_of(step, batch, parity)
        self._times_stale += 1
        for stale in self.steps():
            self._catalog.remove(stale)
        if self._times_stale >= MOST_STALE:
            self._for_good = Fallback(f"it keeps changing in a way that guards cannot see: {change}")
            return self._for_good
        warn(
            f"The objective changed in a way that guards cannot see: {change}. Up to {step.unchecked_runs} "
            "steps may have used the old value. It is being compiled again. Keep such a value in an attribute"
        )
        return self._replacement(batch, f"a spot check found that {change}", step.envelope)


def _has_tried_enough(step: CheckedStep, batch: Batch) -> bool:
    tries = len(batch.missed)
    return tries >= FEWEST_TRIES and 2 * tries * step.costs.compiled_step > step.costs.eager_step


def _applied_to(case: Case, batch: Batch) -> CheckedStep | Fallback:
    if isinstance(case, LastingFallback):
        return case.fallback
    if any(map(batch.is_shared, case.written_leaves)):
        return Fallback("it writes to an input that shares memory with another")
    if (guard := case.argument_guard) and (obstacle := guard.mismatch(batch.leaves, batch.containers())):
        return Fallback(obstacle)
    return case
