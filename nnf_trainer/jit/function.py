"""A compiled Python function. Every call comes through here."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from ..binding.batches import Batch
from ..binding.target import JitTarget
from ..frontend.eager_draws import program_draws
from ..runtime import WrongGuessError
from . import eager
from .fallback import Fallback, Record
from .specialization import Specialization
from .specializer import Specializer
from .verification.comparison import Parity, compare
from .verification.dry_runs import give_memory_back

_LARGE_STEP = 1 << 26  # elements


class JitFunction:
    """Calling it has the effect of calling the function: by a program if one can serve, and else eagerly.

    A call first finds its program (`_find`), and then runs it (`_execute`). A subclass adds what its target
    wants besides the function's result, where there is no program or the program leaves that out.
    """

    def __init__(self, target: JitTarget, record: Record) -> None:
        self.target, self.record = target, record
        self.specializer = Specializer(target, record)
        self._recent: Specialization | None = None  # the last program, if it took its arguments as they were
        self._was_eager = False

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The hot path: most calls are like the last one, and go straight to its program."""
        program = self._recent
        if program is None or kwargs or program.runs >= program.next_check or not program.takes_again(args):
            return self.run(Batch(args, kwargs))
        try:
            return self._execute_directly(program, args)
        except WrongGuessError as error:
            wrong_guess = error
        self._note_wrong_guess(wrong_guess, batch := Batch(args, kwargs))
        return self.run(batch)

    def run(self, batch: Batch) -> Any:
        """Tries programs until one guesses right."""
        while True:
            try:
                result = self._execute(program := self._find(batch), batch)
            except WrongGuessError as error:
                wrong_guess = error
            else:
                if program is not None:
                    self.specializer.budget.note_hit()
                return result
            self._note_wrong_guess(wrong_guess, batch)  # outside the handler, as it may raise

    def _note_wrong_guess(self, error: WrongGuessError, batch: Batch) -> None:
        self.specializer.note_wrong_guess(error, batch)

    def _find(self, batch: Batch) -> Specialization | None:
        self._recent = None
        program, args = self.specializer.find(batch), batch.plain_arguments()
        if program is None or args is None or not self._may_go_directly(program):
            return program
        if program.takes_directly(args):
            self._recent = program
        return program

    def _may_go_directly(self, program: Specialization) -> bool:
        """Whether the next call could be given to the same program with nothing but its arguments."""
        return True

    def _execute_directly(self, program: Specialization, args: Sequence[Any]) -> Any:
        return program.run(args)

    def _execute(self, program: Specialization | None, batch: Batch) -> Any:
        if (program is None) != self._was_eager:
            self._change_over()
        if program is not None:
            return program.apply(batch)
        with self._drawing():
            return self._fall_back(batch)

    def _fall_back(self, batch: Batch) -> Any:
        """The result of a run in eager PyTorch, as a program would give it."""
        with nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
            return eager.detached(self._run_eagerly(batch))

    def _change_over(self) -> None:
        """Between eager and compiled steps. With a large model, the job must not hold the memory of both."""
        self._was_eager = not self._was_eager
        if large := [x for x in self.programs() if x.outline.census.elements >= _LARGE_STEP]:
            give_memory_back(large[0].outline.census)
            large[0].executable.release_memory()

    def _drawing(self) -> AbstractContextManager[None]:
        """No draw may depend on which steps are compiled. A function that never is keeps torch's draws."""
        return nullcontext() if self._is_always_eager() else program_draws()

    def _is_always_eager(self) -> bool:
        return self.specializer.is_refused and not self.programs()

    def _run_eagerly(self, batch: Batch) -> Any:
        function = self.target.function
        return batch.call(function.run_eagerly, function.current_device())

    def programs(self) -> list[Specialization]:
        return self.specializer.cache.specializations()

    def wait(self) -> None:
        """Raises any failure that a device has yet to report."""
        for program in self.programs():
            program.executable.wait()

    def close(self) -> None:
        """Frees its programs, even if it raises such a failure. It is never called again."""
        with ExitStack() as closing:
            for program in self.programs():
                closing.callback(program.executable.close)
            self.wait()

    def check(self, batch: Batch) -> Parity:
        found = self.specializer.unverified(batch)
        if not isinstance(found, Fallback):
            return compare(found, batch).parity
        if found.parity is None:
            raise found.refuse(self.record.subject)
        return found.parity
