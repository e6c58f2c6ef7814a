"""Traces a function under guards, and compiles the trace. Whether to do either is not decided here."""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from .. import pipeline
from ..backends.cpu.openmp import core_count
from ..binding.batches import Batch
from ..binding.fused_update import plan_update
from ..binding.numbers import BakedIntegers
from ..binding.target import JitTarget
from ..binding.variants import Variant
from ..errors import UnsupportedError
from ..frontend.dynamism import Dynamism
from ..frontend.exporter import Exported
from ..graph import training_ops
from ..graph.outline import Census
from ..guards.refusals import require_affordable
from ..guards.retrace import Traced, trace_and_build
from ..onnx_io.importer import to_graph
from ..runtime import next_seed
from . import account
from .costs import Costs
from .fallback import Record
from .random_branches import refusal_of_random_branches
from .specialization import Specialization

_WORTH_A_HEAD_START = 0.4  # seconds of eager steps
_LONGEST_HEAD_START = 16  # calls


class ProgramBuilder:
    """It keeps what each trace has learnt of the function, for the next one."""

    def __init__(self, target: JitTarget, record: Record) -> None:
        self._target, self._record = target, record
        self.modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # that the function has reached
        # The places and argument positions of the numbers that have been seen to change, in that order.
        self._changing: dict[Any, None] = {}
        self._learnt = Dynamism(next_seed())

    def expect_to_change(self, numbers: Iterable[Any]) -> None:
        """From the next trace on, the numbers at these places or argument positions are inputs."""
        self._changing.update(dict.fromkeys(numbers))

    def dynamism(self) -> Dynamism:
        """For the next trace, before ranges are added."""
        return replace(self._learnt, seed=next_seed())

    def trace(
        self, batch: Batch, dynamism: Dynamism, then: Callable[[Traced], Any] = lambda traced: None
    ) -> tuple[Traced, Any]:
        """A trace, and what `then` makes of it. If that is an exception, it tries again with no ranges."""
        self._toolchain().prepare(self._target.function.current_device())
        self.expect_to_change(self._target.function.changing_numbers())
        objective = self._target.objective(batch.objects(), dynamism)

        def unless_it_moves(traced: Traced) -> Any:
            met = traced.outcome.elsewhere.values() if isinstance(traced.outcome, Exported) else ()
            return None if self._target.function.move_to(met) else then(traced)

        traced, built = trace_and_build(
            objective, batch.arguments(), self.modules.add, self._number_inputs(batch), unless_it_moves
        )
        if self._target.function.current_device() != objective.device:
            return self.trace(batch, dynamism, then)
        self.expect_to_change([*traced.places, *traced.settled])
        return traced, built

    def refusal_of(self, traced: Traced) -> Exception | None:
        """Why a trace cannot be compiled, or should not be."""
        if isinstance(traced.outcome, Exception):
            return traced.outcome
        return None if self._target.options.strict else refusal_of_random_branches(traced.outcome)

    def _number_inputs(self, batch: Batch) -> tuple[Any, ...]:
        integers = BakedIntegers(batch.leaves).values
        return tuple(x for x in self._changing if not isinstance(x, int) or x in integers)

    def variant(self, traced: Traced, batch: Batch) -> Variant:
        return Variant(traced, batch, self._number_inputs(batch))

    def estimate(self, traced: Traced) -> Costs:
        """What a trace would cost if it were compiled."""
        exported = traced.outcome
        assert isinstance(exported, Exported)
        census = Census.of(training_ops.expand(to_graph(exported.model)))
        if self._target.differentiates:  # the backward pass does about twice the work of the forward one
            census = replace(census, elements=3 * census.elements, multiply_adds=3 * census.multiply_adds)
        return Costs.of_step(len(exported.model.graph.node), census, self._target.function.current_device())

    def compile(self, traced: Traced, batch: Batch, is_suspect: bool) -> Specialization | Exception:
        """A program, or the reason for none."""
        if refusal := self.refusal_of(traced):
            return refusal
        device, toolchain = self._target.function.current_device(), self._toolchain()
        compiled = pipeline.compile_trace(traced, device, self._goal(), toolchain)
        if isinstance(compiled, Exception):
            return compiled
        try:
            built = Specialization(self._target, self.variant(traced, batch), compiled, is_suspect)
            if not self._target.options.strict:
                require_affordable(traced.facts, built.costs.eager_step)
                built.head_start = _head_start(built.costs) if toolchain.runs_cpp_compiler(device) else 0
            if not built.head_start:
                built.executable.wait_until_built()
        except UnsupportedError as error:
            return error
        if (left := built.exported.dynamism) is not None:
            self._learnt = replace(
                self._learnt, data_sizes=left.data_sizes, conversion_files=left.conversion_files
            )
        return built

    def _goal(self) -> pipeline.Goal:
        target, planner = self._target, None
        if target.gradients and target.updates:
            optimizers = target.gradients.optimizers
            planner = functools.partial(plan_update, optimizers, keeps_norm=not target.standalone)
        accumulates = target.averager is None and target.options.engine != "onnxruntime"
        return pipeline.Goal(
            target.differentiates, accumulates, target.scales_loss, planner, target.averager, target.interlock
        )

    def _toolchain(self) -> pipeline.Toolchain:
        options, earlier = self._target.options, len(self._record.compilations)
        workdir = options.workdir
        if workdir is not None and earlier:
            workdir = workdir / f"{earlier + 1}_{self._target.name}"
        return pipeline.Toolchain(options.engine, options.flags, workdir, background=True)


def _head_start(costs: Costs) -> int:
    """How many calls run eagerly while a spare core compiles. It is a count, so that a seeded run repeats.

    With the code in the disk cache these calls are a loss, so they cover only a part of the wait.
    """
    building = account.ACCOUNT.price_of(costs) - costs.compiling
    calls = min(_LONGEST_HEAD_START, round(building / 2 / costs.eager_step))
    has_spare_core = core_count() > torch.get_num_threads()
    return calls if has_spare_core and calls * costs.eager_step >= _WORTH_A_HEAD_START else 0
