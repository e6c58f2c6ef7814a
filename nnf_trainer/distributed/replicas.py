"""Keeps the ranks of a `DistributedDataParallel` module in lockstep, whatever happens to one of them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..binding.batches import Batch
from ..binding.fused_update import plan_update
from ..binding.gradients import Gradients
from ..binding.optimizers import Optimizers
from ..binding.target import JitTarget
from ..errors import UnsupportedError
from ..graph.ir import Graph, Node, toposort
from ..jit.fallback import Record
from ..jit.specialization import Specialization
from ..onnx_io.collectives import Exchange
from ..pipeline import Captured
from ..support.private.distributed import broadcast_buffers, calls_made, has_builtin_hook, options_in_use
from ..training.model import ModelAndLoss
from ..training.steps import Accumulation, TrainingStep
from ..training.update import WeightUpdate
from .averaging import Averaging, Buckets
from .outcomes import UpdateKind, reconcile

# For each wrapper whose last `backward` failed, the hooks that average `.grad` before an optimizer uses it.
_overdue: "weakref.WeakKeyDictionary[torch.nn.Module, list[Any]]" = weakref.WeakKeyDictionary()


def refuse_sharding(modules: torch.nn.Module, optimizers: Optimizers) -> None:
    """Nothing here gathers shards, and the fallback would clip each shard by itself."""
    parts = [*modules.modules(), *modules.parameters(), *optimizers.parameters()]
    kinds = {base.__name__ for kind in set(map(type, parts)) for base in kind.__mro__}
    if found := kinds & {"FullyShardedDataParallel", "FSDPModule", "DTensor"}:
        raise UnsupportedError(
            f"sharded parameters (FSDP or DTensor) are not supported, and the model has a {min(found)}. "
            "Use DistributedDataParallel"
        )


def _refuse_options(module: Any) -> None:
    if options := options_in_use(module):
        raise UnsupportedError(f"DistributedDataParallel with {options[0]} is not supported")


class ReplicatedAccumulation(Accumulation):
    """Averages the gradients over the ranks. The wrapper's own forward and reducer never run."""

    def __init__(self, target: JitTarget, record: Record, update: WeightUpdate) -> None:
        assert isinstance(target.function, ModelAndLoss) and target.gradients is not None
        self._wrapper = target.function.model
        _refuse_options(self._wrapper)
        if has_builtin_hook(self._wrapper):
            raise UnsupportedError("DistributedDataParallel with a communication hook is not supported")
        self._averaging = Averaging(self._wrapper)
        averager = functools.partial(_average_in_graph, target.gradients.optimizers, self._averaging)
        super().__init__(replace(target, averager=averager), record, update)
        update.veto = "every rank has to round alike"
        self._last_update, self._is_overdue = UpdateKind.COMPILED, False
        self._awaits_step = False  # whether all ranks have called `backward` together since the last `step`
        # The last program whose objective calls collectives, those calls, and each group's count before them.
        self._communicating: Specialization | None = None
        self._collectives: list[Node] = []
        self._counts: dict[str, int] = {}

    def call(self, args: Sequence[Any], kwargs: Any) -> Any:
        with self.preparing():
            batch = Batch(args, kwargs)
        return self.run(batch)

    def repeatable(self, batch: Batch) -> None:
        return None

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with self._lockstep():
                raise

    def run(self, batch: Batch) -> Any:
        with self._lockstep():
            result = super().run(batch)
            self.wait()  # so that every rank raises in the same call
        return result

    def apply_gradients(self) -> None:
        awaits_step, self._awaits_step = self._awaits_step, False
        self._average_overdue()
        self._last_update = UpdateKind.EAGER
        with self._reconciling(lambda: awaits_step):
            try:
                super().apply_gradients()
            except BaseException:
                self.gradients.after_failure()  # the other ranks have used theirs
                raise

    @contextlib.contextmanager
    def _lockstep(self) -> Iterator[None]:
        """One call of the wrapper. If the block fails, the other ranks still get every message of it."""
        wrapper = self._wrapper
        _refuse_options(wrapper)
        if wrapper.will_sync_module_buffers():
            broadcast_buffers(wrapper)
        wrapper.require_forward_param_sync = wrapper.require_backward_grad_sync
        if not wrapper.require_backward_grad_sync:
            yield
            return
        self._cancel_overdue()
        self._awaits_step, self._last_update = True, UpdateKind.COMPILED
        self._owe()
        try:
            with self._reconciling(self._averaging.take_need_to_reconcile), self._paying():
                yield
        except BaseException:
            if self.target.updates:
                self.gradients.after_failure()
            else:  # what was accumulated under `no_sync` has yet to be averaged
                optimizers, self._is_overdue = self.optimizers, True
                _overdue[wrapper] = [x.register_step_pre_hook(self._average_overdue) for x in optimizers]
            raise

    def _owe(self) -> None:
        self._counts = {group: calls_made(group) for group in self._counts}
        self._averaging.owed = True

    @contextlib.contextmanager
    def _paying(self) -> Iterator[None]:
        """Before a failure passes on, sends the buckets that are still owed."""
        try:
            yield
        except BaseException as error:
            if self._averaging.owed and (buckets := self._buckets()):
                with contextlib.suppress(RuntimeError):  # a dead rank must not hide this one's error
                    self._attend_collectives()
                    self._averaging.abandon(buckets, error)
            raise
        finally:
            self._averaging.owed = False

    @contextlib.contextmanager
    def _reconciling(self, is_needed: Callable[[], bool]) -> Iterator[None]:
        """Afterwards, tells the other ranks how this one's update went."""
        try:
            yield
        except BaseException:
            if is_needed():
                with contextlib.suppress(RuntimeError):
                    reconcile(self._wrapper, self.optimizers, UpdateKind.FAILED)
            raise
        if is_needed():
            reconcile(self._wrapper, self.optimizers, self._last_update)

    def _cancel_overdue(self) -> None:
        for hook in _overdue.pop(self._wrapper, []):
            hook.remove()

    def _average_overdue(self, *hook_arguments: Any) -> None:
        """The hooks stay until the next call, since an optimizer may be going through them."""
        if self._is_overdue and self._wrapper in _overdue and (buckets := self._buckets()):
            self._is_overdue = False
            self._averaging.average(buckets, then_updates=False)

    def _find(self, batch: Batch) -> Specialization | None:
        if self._averaging.take_need_to_reconcile():  # an optimizer is calling its closure again
            reconcile(self._wrapper, self.optimizers, self._last_update)
            self._owe()
        try:
            return super()._find(batch)
        finally:  # verification may be the first to meet a bad input
            self._follow_collectives(self.specializer.latest)

    def _follow_collectives(self, program: Specialization | None) -> None:
        if program is not None and program.exported.communicates and program is not self._communicating:
            nodes, self._communicating = toposort(program.graph.roots), program
            self._collectives = [x for x in nodes if isinstance(x.attrs.get("target"), Exchange)]
            groups = {call.attrs["target"].group for call in self._collectives}
            self._counts = {group: calls_made(group) for group in groups}

    def _attend_collectives(self) -> None:
        """Joins, with zeros, those of the objective's collectives that a failed step did not reach."""
        for call in self._collectives:
            exchange, sent = call.attrs["target"], call.inputs[0]
            self._counts[exchange.group] += 1
            if calls_made(exchange.group) < self._counts[exchange.group]:
                exchange(
                    torch.zeros(sent.shape, dtype=sent.dtype, device=self.target.function.current_device())
                )

    def _buckets(self) -> Buckets:
        return self._averaging.buckets(self.optimizers.trained())

    def _differentiate(self, program: Specialization | None, batch: Batch) -> Any:
        if program is not None and program.plan is not None:
            result = super()._differentiate(program, batch)
            self._averaging.owed = False
            return result
        # Earlier gradients are set aside, so that a failure on any rank leaves them as they were.
        weights = self.optimizers.trained()
        earlier = [weight.grad for weight in weights]
        try:
            _set_gradients(weights, [None] * len(weights))
            result = super()._differentiate(program, batch)
            self.wait()
            with torch.no_grad():
                _set_gradients(weights, list(map(_sum, [weight.grad for weight in weights], earlier)))
            if self._wrapper.require_backward_grad_sync and (buckets := self._buckets()):
                self._averaging.average(buckets, self.target.updates)
        except BaseException:
            _set_gradients(weights, earlier)
            raise
        return result


class ReplicatedStep(ReplicatedAccumulation, TrainingStep):
    """A whole step, whose update rounds alike on every rank."""

    def __init__(self, target: JitTarget, record: Record, update: WeightUpdate) -> None:
        super().__init__(target, record, update)
        self._unsynchronized = TrainingStep(replace(target, name="backward", updates=False), record, update)
        # A step whose gradients are given. Its program is nothing but the compiled update.
        self._weights: list[torch.Tensor] = []
        function = ModelAndLoss(functools.partial(_paired, self._weights), None, None, self.optimizers)
        options = replace(target.options, strict=True, verify=False, workdir=None)
        alone = JitTarget("update", function, options, Gradients(self.optimizers), updates=True)
        self._update_alone = TrainingStep(alone, Record(), update)

    def run(self, batch: Batch) -> Any:
        if self._wrapper.require_backward_grad_sync:
            return super().run(batch)
        with self._lockstep():
            return self._unsynchronized.run(batch)

    def _update(self, program: Specialization | None) -> None:
        """Other ranks may be running the compiled update. This one must round as they do, or drift away."""
        self._weights[:] = [weight for weight in self.optimizers.parameters() if weight.grad is not None]
        gradients: list[Any] = [weight.grad for weight in self._weights]
        is_dense = gradients and not any(x.is_sparse for x in gradients)
        has_rules = (
            plan_update(self.optimizers, {}) is not None and self.target.options.engine != "onnxruntime"
        )
        self._last_update = UpdateKind.EAGER
        if not (is_dense and has_rules):
            super()._update(program)
            return
        with torch.autocast(self.target.function.current_device().type, enabled=False):
            try:
                self._update_alone.run(Batch(gradients, {}))
            except UnsupportedError:
                super()._update(program)
            else:
                self._last_update = UpdateKind.COMPILED
                self.gradients.norm = self._update_alone.gradients.norm


def _set_gradients(weights: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]) -> None:
    for weight, gradient in zip(weights, gradients):
        weight.grad = gradient


def _sum(new: torch.Tensor | None, earlier: torch.Tensor | None) -> torch.Tensor | None:
    """It may write to `new`."""
    if new is None or earlier is None:
        return earlier if new is None else new
    return earlier + new if new.is_sparse else new.add_(earlier)


def _average_in_graph(
    optimizers: Optimizers,
    averaging: Averaging,
    captured: Captured,
    graph: Graph,
    gradients: Mapping[str, Node],
) -> tuple[Graph, dict[str, Node]] | None:
    buckets = averaging.buckets(optimizers.trained())
    if not buckets:
        return graph, dict(gradients)
    return averaging.in_graph(buckets, {id(x): name for name, x in captured.items()}, graph, gradients)


def _paired(weights: Sequence[torch.Tensor], *gradients: torch.Tensor) -> Any:
    """An objective whose gradients are exactly `gradients`."""
    return sum((weight * gradient).sum() for weight, gradient in zip(weights, gradients))
