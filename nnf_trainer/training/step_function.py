"""A user's own step function, with `backward()` and the optimizers inside, as a user of the engine."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..backends.base import is_reported_by_device
from ..binding.batches import Batch
from ..binding.target import JitOptions, JitTarget, PythonFunction
from ..errors import UnsupportedError
from ..guards.host_effects import EffectsByLine
from ..guards.python.introspection import namespace_of
from ..guards.python.places import Place
from ..guards.watch import StopObjective
from ..jit import eager
from ..jit.fallback import Fallback, Record
from ..jit.function import JitFunction
from ..jit.specialization import Specialization
from ..jit.verification import dry_runs
from ..jit.verification.restoring import Rollback
from ..runtime import WrongGuessError
from ..support import trees
from .host_inputs import call_step

_LONGEST_SEARCHED = 16  # entries of a list that may hold modules or optimizers


class StepFunction(PythonFunction):
    is_step = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self.device, self.host_effects = torch.device("cpu"), EffectsByLine()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_step(self.function, args, kwargs, self.host_effects)

    @property
    def roots(self) -> dict[str, Any]:
        return {self.name: self.function}

    def current_device(self) -> torch.device:
        return self.device

    def device_of_batch(self) -> None:
        return None

    def move_to(self, devices: Iterable[torch.device]) -> bool:
        before = self.device
        self.device = next((x for x in (before, *devices) if x.type != "cpu"), before)
        return self.device != before

    def named_roots(self) -> dict[str, nn.Module]:
        return {name: x for name, x in _within_reach(self.function) if isinstance(x, nn.Module)}

    def changing_numbers(self) -> Iterator[Place]:
        for name, optimizer in _within_reach(self.function):
            for i, group in enumerate(
                optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else ()
            ):
                yield Place(f"{name}.param_groups[{i}]['lr']", group, ("lr",))


def _within_reach(function: Any) -> list[tuple[str, Any]]:
    """What the function names, and what is one attribute or entry away. It need not be all that is used."""
    named: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        named |= {f"argument {i}": x for i, x in enumerate(function.args)} | function.keywords
        function = function.func
    if inspect.isfunction(inner := inspect.unwrap(getattr(function, "__func__", function))):
        with contextlib.suppress(ValueError):  # a variable of the closure is not yet set
            variables = inspect.getclosurevars(inner)
            named |= {**variables.globals, **variables.nonlocals}
    if not inspect.isfunction(function):
        named["self"] = getattr(function, "__self__", function)
    return [*named.items(), *(part for name, x in named.items() for part in _parts(name, x))]


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) in (list, tuple) and len(value) <= _LONGEST_SEARCHED:
        yield from ((f"{name}[{i}]", x) for i, x in enumerate(value))
    elif not (inspect.ismodule(value) or inspect.isclass(value)):
        yield from ((f"{name}.{key}", x) for key, x in namespace_of(value).items())


class WholeStep(JitFunction):
    """A call that raises runs in eager PyTorch, which alone knows what it would have done before that."""

    def __init__(self, function: StepFunction, options: JitOptions, record: Record) -> None:
        super().__init__(JitTarget(function.name, function, options), record)
        self._function = function
        self._has_run = False
        self._error: Exception | None = None  # that the present call is expected to raise

    def prepare(self, batch: Batch) -> None:
        """Finds the function's device, which must be known before it is traced."""
        modules = self._function.named_roots().values()
        tensors = [*trees.tensors_in(batch.leaves), *(x for module in modules for x in module.parameters())]
        self._function.device = next((x.device for x in tensors if not x.is_cpu), self._function.device)

    @contextlib.contextmanager
    def settled(self, batch: Batch) -> Iterator["WholeStep"]:
        """Inside, the function has run once. If that has to be made so, it is taken back afterwards."""
        with Rollback() as rollback:
            if not self._has_run:
                with contextlib.suppress(StopObjective):  # which a trace will explain
                    dry_runs.unseen_run(self.target, batch, rollback)
            self.prepare(batch)
            yield self

    def _find(self, batch: Batch) -> Specialization | None:
        """The first call is eager, so that imports, caches and the optimizers' state can settle."""
        if self._has_run and self._error is None:
            if not self.record.compilations:
                self.prepare(batch)
            try:
                return super()._find(batch)
            except Exception as error:
                self._expect(error)
        self._recent = None
        return None

    def _note_wrong_guess(self, error: WrongGuessError, batch: Batch) -> None:
        try:
            if not error.program.guesses:
                raise error.__cause__ or error
            super()._note_wrong_guess(error, batch)
        except Exception as failure:
            self._expect(failure)

    def _expect(self, error: Exception) -> None:
        """Has eager PyTorch run the call, if it may raise this error too."""
        if isinstance(error, UnsupportedError | WrongGuessError | Warning) or is_reported_by_device(error):
            raise error
        self._error = error

    def _fall_back(self, batch: Batch) -> Any:
        error, self._error = self._error, None
        result = self._run_eagerly(batch)
        self._has_run = True
        if error is not None:  # it was not the function's own
            self.specializer.final_fallback = Fallback.of_error(error)
            self.specializer.report(self.specializer.final_fallback)
        return eager.without_used_history(result)

    def _run_eagerly(self, batch: Batch) -> Any:
        return batch.call_as_given(self._function)
