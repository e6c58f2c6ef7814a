"""A step function with its host calls."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..binding.batches import Batch
from ..binding.target import JitOptions
from ..errors import UnsupportedError
from ..guards.host_calls import HostOutcome
from ..guards.host_tracing import HostCallUnobserved
from ..guards.retrace import HostCallNeeded
from ..jit.fallback import Fallback, Record
from ..jit.host_requests import HostRequests
from .host_inputs import with_host_inputs
from .step_function import StepFunction, WholeStep


class HostedStep(WholeStep):
    """Makes the host calls that come before the program, one by one, and adds their outcomes to the batch."""

    def __init__(self, function: StepFunction, options: JitOptions, record: Record) -> None:
        super().__init__(function, options, record)
        self._requests = HostRequests(self.specializer.builder.expect_to_change, options.strict)
        self._last_outcomes: list[HostOutcome] = []

    def run(self, given: Batch) -> Any:
        outcomes = self._last_outcomes = []
        batch = with_host_inputs(given, outcomes)
        while True:
            performed = self._requests.perform_next(batch)
            if isinstance(performed, str):
                return self._run_in_eager(batch, performed)
            if performed:
                outcomes.append(performed.outcome)
                batch = with_host_inputs(given, outcomes)
                if performed.cause or performed.outcome.error is not None:
                    return self._run_in_eager(batch, performed.cause)
                continue
            try:
                return super().run(batch)
            except HostCallUnobserved:
                return self._run_in_eager(batch, None)
            except HostCallNeeded as needed:
                cause = self._requests.add(needed, batch, len(outcomes))
            if cause:
                return self._run_in_eager(batch, cause)

    def _run_in_eager(self, batch: Batch, cause: str | None) -> Any:
        if cause:
            self.specializer.report(Fallback(cause))
        return self._execute(None, batch)

    def like_the_last(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch:
        """A batch for a run that may make no host call. It has the outcomes that the last call had."""
        return with_host_inputs(Batch(args, kwargs), self._last_outcomes)

    @contextlib.contextmanager
    def settled(self, batch: Batch) -> Iterator[WholeStep]:
        self._function.host_effects.can_wait = False
        try:
            with super().settled(batch) as step:
                yield step
        except HostCallNeeded:
            raise UnsupportedError(
                "it needs the result of a host call, which only a real call may make. Call it twice first"
            ) from None
        finally:
            self._function.host_effects.can_wait = True
