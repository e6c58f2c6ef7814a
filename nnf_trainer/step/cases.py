"""Carries out the calls of one mode of a Trainer, compiled or in eager PyTorch."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..binding.batches import Batch
from ..binding.config import Config, Mode
from ..binding.wrappers import scaler_of
from ..frontend.exporter import same_draws
from ..pipeline import Averager
from ..runtime import REHEARSAL_SEED, Step, WrongGuessError
from ..support import trees
from ..support.interrupts import Uninterrupted
from . import eager
from .checked import CheckedStep
from .double_steps import DoubleStepCheck
from .finding import Finder, Record
from .updating import Updater


class Cases:
    def __init__(self, config: Config, mode: Mode, record: Record, averager: Averager | None = None) -> None:
        self.config, self.mode, self.record = config, mode, record
        self.finder = Finder(config, mode, record, averager)
        self.updater = Updater(config, record.gradients, Cases)
        self._forward = functools.partial(eager.forward, config, mode)
        self._refusing_double_steps = DoubleStepCheck(config)
        self._differentiate = eager.Differentiator(config)
        self._loss_position: int | None = None  # among the leaves of the last result
        self._recent: CheckedStep | None = None  # the last step, if it took its arguments as they were

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The hot path: most calls are like the last one, and go straight to its step."""
        step = self._recent
        if step is None or kwargs or step.runs >= step.next_check or not step.takes_again(args):
            return self.run(Batch(args, kwargs))
        try:
            if step.plan is not None or self.mode is not Mode.TRAIN:
                return step.run(args)
            with self._stepping():
                result = step.run(args)
                self.wait()
                self.updater()
            return result
        except WrongGuessError as error:
            miss = error
        self.finder.note_miss(miss, batch := Batch(args, kwargs))
        return self.run(batch)

    def run(self, batch: Batch, scale: Any = None) -> Any:
        """Does what the mode stands for, compiled if possible."""
        return self.finder.retrying(batch, lambda: self._try(batch, scale))

    def _try(self, batch: Batch, scale: Any) -> Any:
        self._recent = None
        step, args = self._find(batch), batch.plain_arguments()
        may_be_direct = self.mode is not Mode.BACKWARD and not self._needs_closure()
        if may_be_direct and step is not None and args is not None and step.takes_directly(args):
            self._recent = step
        if self.mode is Mode.TRAIN and (step is None or step.plan is None):
            return self.optimize(step, batch)
        return self._apply(step, batch, scale)

    def _needs_closure(self) -> bool:
        """An optimizer that does is the only one."""
        return self.mode is Mode.TRAIN and eager.needs_closure(self.config.optimizers[0])

    def optimize(self, step: Step | None, batch: Batch) -> Any:
        """Gradients, compiled or not, and then the optimizer's own `step`."""
        with self._stepping():
            if self._needs_closure():
                return self._with_closure(step, batch)
            result = self._gradients_for(step, batch)
            self._update(step)
        return result

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        gradients = self.record.gradients
        if any(map(scaler_of, self.config.optimizers)):
            raise ValueError(
                "this optimizer unscales gradients, so the loss must be scaled: call "
                "backward(..., loss_scale=optimizer.scaler.scale(torch.ones(()))), and then step()"
            )
        with Uninterrupted():
            gradients.before_step()
            try:
                yield
            except BaseException:
                gradients.after_failure()
                raise
            gradients.after_step()

    def _gradients_for(self, step: Step | None, batch: Batch) -> Any:
        result = self._apply(step, batch)
        self.wait()  # the optimizer must not step after a failure that the device has yet to report
        return result

    def _with_closure(self, step: Step | None, batch: Batch) -> Any:
        gradients = self.record.gradients
        results: list[Any] = []

        def attempt() -> Any:
            return self._gradients_for(self._find(batch) if results or batch.missed else step, batch)

        def closure() -> torch.Tensor:
            gradients.discard()
            batch.missed, batch.compiled = [], None  # the weights have moved
            results.append(self.finder.retrying(batch, attempt))
            gradients.clip()
            return self.loss_in(results[-1])

        self.config.optimizers[0].step(closure)  # type: ignore[arg-type]
        return results[0]

    def _find(self, batch: Batch) -> CheckedStep | None:
        return self.finder.find(batch)

    def _apply(self, step: Step | None, batch: Batch, scale: Any = None) -> Any:
        if step is not None:
            self._loss_position = step.loss_position
            return step.apply(batch, 1.0 if scale is None else scale)
        with nullcontext() if torch.is_grad_enabled() else torch.enable_grad(), _draws_for(batch):
            objective = functools.partial(batch.call, self._forward, self.config.current_device())
            if not self.mode.differentiates:
                return eager.detached(objective())
            start = self._differentiate.now()
            result = self._refusing_double_steps(objective)
            loss = eager.loss_of(result)
            if loss is not result:
                self._loss_position = [leaf is loss for leaf in trees.flatten(result)[0]].index(True)
            self._differentiate(loss if scale is None else loss * scale, batch, start)
        return eager.detached(result)

    def _update(self, step: Step | None) -> None:
        if step is None:
            eager.update(self.config, self.record.gradients)
        else:
            self.updater()

    def loss_in(self, result: Any) -> torch.Tensor:
        """The loss in a detached result. Where that is ambiguous, it is where the last step had it."""
        try:
            return trees.find_loss(result)
        except ValueError:
            if self._loss_position is None:
                raise
            return trees.flatten(result)[0][self._loss_position]

    def repeatable(self, batch: Batch) -> CheckedStep | None:
        """A step that can run batches like this one in a single call, until its next spot check."""
        step = None if batch.requiring_grad() else self.finder.ready(batch)
        return step if step is not None and step.is_repeatable() else None

    def wait(self) -> None:
        """Raises any failure that a device has yet to report."""
        for step in self.finder.steps():
            step.executable.wait()

    def apply_gradients(self) -> None:
        """Clips, updates the weights from `.grad`, and clears it."""
        self.wait()
        with Uninterrupted():
            eager.update(self.config, self.record.gradients)
            self.record.gradients.after_step()

    def preparing(self) -> AbstractContextManager[None]:
        """Surrounds the work that leads up to a call. To other ranks, a failure there is that call's."""
        return nullcontext()


def _draws_for(batch: Batch) -> AbstractContextManager[None]:
    """After a wrong guess about random draws, new ones would make the guessed branch likelier than it is."""
    if not any(step.exported.seed for step in batch.missed):
        return nullcontext()
    return same_draws(torch.empty_like(REHEARSAL_SEED).random_())
