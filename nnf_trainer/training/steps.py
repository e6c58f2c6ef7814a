"""A Trainer's two calls that differentiate, as users of the engine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..binding.batches import Batch
from ..binding.target import JitTarget
from ..binding.wrappers import scaler_of
from ..jit import eager
from ..jit.fallback import Fallback, Record
from ..jit.function import JitFunction
from ..jit.specialization import Specialization
from ..runtime import WrongGuessError
from ..support import trees
from ..support.interrupts import Uninterrupted
from .backward import EagerBackward
from .double_steps import DoubleStepCheck
from .update import WeightUpdate, needs_closure


class Evaluation(JitFunction):
    """Computes a result that has a loss in it."""

    _loss_position: int | None = None  # among the leaves of the last result

    def loss_in(self, result: Any) -> torch.Tensor:
        """The loss in a detached result. Where that is ambiguous, it is where the last step had it."""
        try:
            return trees.find_loss(result)
        except ValueError:
            if self._loss_position is None:
                raise
            return trees.flatten(result)[0][self._loss_position]

    def repeatable(self, batch: Batch) -> Specialization | None:
        """A program that can run many batches like this one in a single call, until its next spot check."""
        program = None if batch.requiring_grad() else self.specializer.ready(batch)
        return program if program is not None and program.is_repeatable() else None

    def preparing(self) -> AbstractContextManager[None]:
        """Surrounds the work that leads up to a call. To other ranks, a failure there is that call's."""
        return nullcontext()


class Accumulation(Evaluation):
    """`Trainer.backward`: adds the loss's gradient to each `.grad`."""

    def __init__(self, target: JitTarget, record: Record, update: WeightUpdate) -> None:
        super().__init__(target, record)
        assert target.gradients is not None
        self.update = update
        self.gradients, self.optimizers = target.gradients, target.gradients.optimizers
        self._refusing_double_steps = DoubleStepCheck(self.optimizers)
        self._backward = EagerBackward(self.optimizers, has_clock=target.function.unsupported_torch() is None)

    def scaled(self, args: Sequence[Any], kwargs: Mapping[str, Any], scale: Any) -> Any:
        """A call whose gradients are multiplied by `scale`."""
        outer, self.gradients.scale = self.gradients.scale, scale
        try:
            return self.call(args, kwargs)
        finally:
            self.gradients.scale = outer

    def _may_go_directly(self, program: Specialization) -> bool:
        return not program.exported.runs_hooks

    def _execute(self, program: Specialization | None, batch: Batch) -> Any:
        scale = self.gradients.scale
        is_scaled = isinstance(scale, torch.Tensor) or scale not in (None, 1)
        if is_scaled and program is not None and program.exported.runs_hooks:
            self.specializer.report(
                Fallback("gradient hooks would see a loss_scale. Use nnf_trainer.compile")
            )
            program = None
        return self._differentiate(program, batch)

    def _differentiate(self, program: Specialization | None, batch: Batch) -> Any:
        if program is not None:
            self._loss_position = program.loss_position
        return super()._execute(program, batch)

    def _run_eagerly(self, batch: Batch) -> Any:
        start, forward = self._backward.now(), super()._run_eagerly
        result = self._refusing_double_steps(lambda: forward(batch))
        loss = eager.loss_of(result)
        if loss is not result:
            self._loss_position = [leaf is loss for leaf in trees.flatten(result)[0]].index(True)
        scale = self.gradients.scale
        self._backward(loss if scale is None else loss * scale, batch, start)
        return result

    def apply_gradients(self) -> None:
        """`Trainer.step`: clips, updates the weights from `.grad`, and clears it."""
        with Uninterrupted():
            self.update(self.wait)
            self.gradients.after_step()


class TrainingStep(Accumulation):
    """A whole step. Where its program has no update, or there is no program, the optimizers then step."""

    def _may_go_directly(self, program: Specialization) -> bool:
        return self.target.updates and not any(map(needs_closure, self.optimizers))

    def _execute_directly(self, program: Specialization, args: Sequence[Any]) -> Any:
        if program.plan is not None:
            return program.run(args)
        with self._stepping():
            result = program.run(args)
            self.update(self.wait)
        return result

    def _execute(self, program: Specialization | None, batch: Batch) -> Any:
        if program is not None and program.plan is not None:
            return self._differentiate(program, batch)
        with self._stepping():
            if any(map(needs_closure, self.optimizers)):
                return self._with_closure(program, batch)
            result = self._differentiate(program, batch)
            self._update(program)
        return result

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Does what `zero_grad` does, before and after."""
        if any(map(scaler_of, self.optimizers)):
            raise ValueError(
                "this optimizer unscales gradients, so the loss must be scaled: call "
                "backward(..., loss_scale=optimizer.scaler.scale(torch.ones(()))), and then step()"
            )
        with Uninterrupted():
            self.gradients.before_step()
            try:
                yield
            except BaseException:
                self.gradients.after_failure()
                raise
            self.gradients.after_step()

    def _gradients_for(self, program: Specialization | None, batch: Batch) -> Any:
        result = self._differentiate(program, batch)
        self.wait()  # the optimizer must not step after a failure that the device has yet to report
        return result

    def _with_closure(self, first: Specialization | None, batch: Batch) -> Any:
        """An optimizer that needs a closure is the only one. It asks for gradients as often as it likes."""
        results: list[Any] = []

        def attempt(program: Specialization | None) -> Any:
            try:
                return self._gradients_for(program, batch)
            except WrongGuessError as error:
                wrong_guess = error
            self.specializer.note_wrong_guess(wrong_guess, batch)
            return attempt(self._find(batch))

        def closure() -> torch.Tensor:
            self.gradients.discard()
            batch.missed, batch.compiled = [], None  # the weights have moved
            results.append(attempt(self._find(batch) if results else first))
            self.gradients.clip()
            return self.loss_in(results[-1])

        next(iter(self.optimizers)).step(closure)  # type: ignore[arg-type]
        return results[0]

    def _update(self, program: Specialization | None) -> None:
        if program is not None:
            self.update(self.wait)
            return
        self.wait()
        with self._drawing():
            self.update.in_eager()
