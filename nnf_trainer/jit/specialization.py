"""A program as the engine keeps it: with its costs, and the times at which to compare it with eager."""

import functools
import math

from ..binding.batches import Batch
from ..binding.target import JitTarget
from ..binding.variants import Variant
from ..errors import UnsupportedError
from ..pipeline import Compiled
from ..runtime import BoundProgram
from ..support.notices import log, warn
from .cache import Cached
from .costs import Costs
from .fallback import Fallback
from .verification import dry_runs
from .verification.comparison import Parity, compare_if_it_fits
from .verification.schedule import Retries, spot_check_times
from .verification.spot_checks import Rounding, what_went_stale


class Stale(str):
    """Says what the objective reads that has changed, though no guard saw it."""


class Specialization(BoundProgram, Cached):
    """It is verified before its first run, and spot-checked whenever `runs` reaches `next_check`."""

    def __init__(self, target: JitTarget, variant: Variant, compiled: Compiled, is_suspect: bool) -> None:
        """`is_suspect` says that it replaces one that went stale, and so needs watching from the start."""
        super().__init__(target, variant, compiled)
        operators = len(self.exported.model.graph.node)
        self.costs = Costs.of_step(operators, self.outline.census, self.device, len(self.outline.updates))
        self.reason, self.seconds = "", 0.0  # why it was compiled, and how long that took, for the log alone
        self.head_start = 0  # the calls that are still to run eagerly, while its compiler works
        self.is_verified = False
        self._rounding, self._retries = Rounding(), Retries()
        self.unchecked_runs, self._checked_at = 0, 0  # between the last two checks, and at the last one
        # Frozen weights are constants of the program, so it rightly differs from eager once they change.
        self._is_watched = target.options.verify and target.options.flags.training_mode
        self._spot_checks = spot_check_times(self.costs, is_suspect)
        self._next_spot_check: float = next(self._spot_checks) if self._is_watched else math.inf
        self.next_check = min(self._next_spot_check, self.executable.runs_before_tuning)

    def mismatch(self, batch: Batch) -> str | None:
        if self in batch.missed:
            return f"one of its guesses was wrong, such as {self.guesses[-1]}"
        return super().mismatch(batch)

    def fallback_for(self, batch: Batch) -> Fallback | None:
        """Why a call that passes the guards must still run eagerly. No other program would do better."""
        if any(map(batch.is_shared, self.written_leaves)):
            return Fallback("it writes to an input that shares memory with another")
        if self.target.function.is_step and any(map(self.state.is_changed_or_trained, batch.leaves)):
            return Fallback("an argument is also reached in another way, by which it is trained or written")
        if self.state.grads and (cause := self.state.grads.why_not_for(batch.leaves)):
            return Fallback(cause)
        if (guard := self.argument_guard) and (cause := guard.mismatch(batch.leaves, batch.containers())):
            return Fallback(cause)
        return None

    def wait_until_built(self) -> Fallback | None:
        """The failure of a compiler in the background, if it has failed."""
        self.head_start = 0
        try:
            self.executable.wait_until_built()
        except UnsupportedError as error:
            return Fallback.of_error(error)
        return None

    def verify(self, batch: Batch) -> Fallback | None:
        """Why it must not be used, if there is a reason."""
        if self.target.options.verify:
            if (comparison := compare_if_it_fits(self, batch)) is None:
                return Fallback("there is not enough memory to verify it")
            if not comparison.parity.ok:
                return Fallback.of_mismatch(comparison.parity)
            self._rounding.note(comparison)
            self._note_check(comparison.parity)
        self.is_verified = True
        log.info("compiled %s: %s in %.2f s", self.target.name, self.reason, self.seconds)
        if self.trains_nothing:
            warn("the loss depends on none of the optimizer's parameters, so nothing will be trained")
        return None

    def spot_check(self, batch: Batch) -> Fallback | Stale | None:
        """Why it must no longer be used, if there is a reason."""
        if self.runs >= self.executable.runs_before_tuning:
            self.executable.tune(functools.partial(self._is_right, batch))
            self.next_check = self._next_spot_check
            return None
        comparison = compare_if_it_fits(self, batch)
        self._note_check(comparison.parity if comparison else None)
        if comparison is None:
            return None
        is_suspicious = self._rounding.is_exceeded_by(comparison) or not comparison.parity.ok
        if is_suspicious and (change := what_went_stale(self, batch)):
            return Stale(change)
        return None if comparison.parity.ok else Fallback.of_mismatch(comparison.parity)

    def _is_right(self, batch: Batch) -> bool:
        """Makes a dry run, and compares it with eager PyTorch if the user wants that."""
        if not self._is_watched:
            dry_runs.compiled(self, batch, differentiate=False)
            return True
        comparison = compare_if_it_fits(self, batch)
        return comparison is not None and comparison.parity.ok

    def _note_check(self, parity: Parity | None) -> None:
        """Plans the next one. `parity` is what this one found, unless there was no memory for it."""
        self.unchecked_runs, self._checked_at = self.runs - self._checked_at, self.runs
        while self._next_spot_check <= self.runs:
            self._next_spot_check = next(self._spot_checks)
        self.next_check = self._next_spot_check
        if parity is not None and math.isfinite(self.next_check):
            self.next_check = min(self.next_check, self.runs + self._retries.wait_after(parity))
        self.next_check = min(self.next_check, self.executable.runs_before_tuning)
