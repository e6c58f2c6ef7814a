"""Keeps the ranks of a `DistributedDataParallel` module in lockstep, whatever happens to one of them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..binding.batches import Batch
from ..binding.config import Config, Mode
from ..binding.gradients import Gradients
from ..binding.optimizer import plan_update
from ..errors import UnsupportedError
from ..graph.ir import Graph, Node, toposort
from ..onnx_io.collectives import Exchange
from ..pipeline import Captured
from ..runtime import Step
from ..step.cases import Cases
from ..step.checked import CheckedStep
from ..step.finding import Record
from ..support.private.distributed import broadcast_buffers, calls_made, has_builtin_hook, options_in_use
from .averaging import Averaging, Buckets
from .outcomes import UpdateKind, reconcile

# For each wrapper whose last `backward` failed, the hooks that average `.grad` before an optimizer uses it.
_overdue: "weakref.WeakKeyDictionary[torch.nn.Module, list[Any]]" = weakref.WeakKeyDictionary()


def refuse_sharding(config: Config) -> None:
    """Nothing here gathers shards, and the fallback would clip each shard by itself."""
    parts = [*config.modules().modules(), *config.modules().parameters(), *config.parameters()]
    kinds = {base.__name__ for kind in set(map(type, parts)) for base in kind.__mro__}
    if found := kinds & {"FullyShardedDataParallel", "FSDPModule", "DTensor"}:
        raise UnsupportedError(
            f"sharded parameters (FSDP or DTensor) are not supported, and the model has a {min(found)}. "
            "Use DistributedDataParallel"
        )


def _refuse_options(module: Any) -> None:
    if options := options_in_use(module):
        raise UnsupportedError(f"DistributedDataParallel with {options[0]} is not supported")


class ReplicatedCases(Cases):
    """The cases of `TRAIN` or `BACKWARD`. The wrapper's own forward and reducer never run."""

    def __init__(self, config: Config, mode: Mode, record: Record) -> None:
        averaging = Averaging(config.model)
        super().__init__(config, mode, record, functools.partial(_average_in_graph, config, averaging))
        self._wrapper = config.model
        _refuse_options(self._wrapper)
        if has_builtin_hook(self._wrapper):
            raise UnsupportedError("DistributedDataParallel with a communication hook is not supported")
        self._averaging = averaging
        self._last_update, self._is_overdue = UpdateKind.COMPILED, False
        self._awaits_step = False  # whether all ranks have called `backward` together since the last `step`
        # The objective's own collectives in the last compiled step, and how many calls their groups had made.
        self._scripted: Step | None = None
        self._collectives: list[Node] = []
        self._counts: dict[str, int] = {}
        self._local = Cases(config, Mode.BACKWARD, record)  # for `no_sync`
        self._weights: list[torch.Tensor] = []
        objective = functools.partial(_paired, self._weights)
        paired = replace(config, model=objective, loss_func=None, strict=True, verify=False, workdir=None)
        self._updates = Cases(paired, Mode.TRAIN, Record(Gradients(paired)))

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

    def run(self, batch: Batch, scale: Any = None) -> Any:
        with self._lockstep():
            if self.mode is Mode.TRAIN and not self._wrapper.require_backward_grad_sync:
                finder = self._local.finder
                return finder.retrying(batch, lambda: self._local.optimize(finder.find(batch), batch))
            result = super().run(batch, scale)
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
                self.record.gradients.after_failure()  # the other ranks have used theirs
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
            if self.mode is Mode.TRAIN:
                self.record.gradients.after_failure()
            else:  # what was accumulated under `no_sync` has yet to be averaged
                optimizers, self._is_overdue = self.config.optimizers, True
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
                    reconcile(self.config, UpdateKind.FAILED)
            raise
        if is_needed():
            reconcile(self.config, self._last_update)

    def _cancel_overdue(self) -> None:
        for hook in _overdue.pop(self._wrapper, []):
            hook.remove()

    def _average_overdue(self, *hook_arguments: Any) -> None:
        """The hooks stay until the next call, since an optimizer may be going through them."""
        if self._is_overdue and self._wrapper in _overdue and (buckets := self._buckets()):
            self._is_overdue = False
            self._averaging.average(buckets, then_updates=False)

    def _find(self, batch: Batch) -> CheckedStep | None:
        if self._averaging.take_need_to_reconcile():  # an optimizer is calling its closure again
            reconcile(self.config, self._last_update)
            self._owe()
        try:
            return super()._find(batch)
        finally:  # verification may be the first to meet a bad input
            self._follow_collectives(self.finder.latest)

    def _follow_collectives(self, case: Step | None) -> None:
        if case is not None and case.exported.communicates and case is not self._scripted:
            nodes, self._scripted = toposort(case.graph.roots), case
            self._collectives = [x for x in nodes if isinstance(x.attrs.get("target"), Exchange)]
            groups = {call.attrs["target"].group for call in self._collectives}
            self._counts = {group: calls_made(group) for group in groups}

    def _attend_collectives(self) -> None:
        """Joins, with zeros, those of the objective's collectives that a failed step did not reach."""
        for call in self._collectives:
            exchange, sent = call.attrs["target"], call.inputs[0]
            self._counts[exchange.group] += 1
            if calls_made(exchange.group) < self._counts[exchange.group]:
                exchange(torch.zeros(sent.shape, dtype=sent.dtype, device=self.config.current_device()))

    def _buckets(self) -> Buckets:
        return self._averaging.buckets(self.config.trained())

    def _apply(self, step: Step | None, batch: Batch, scale: Any = None) -> Any:
        if step is not None and step.plan is not None:
            result = super()._apply(step, batch, scale)
            self._averaging.owed = False
            return result
        # Earlier gradients are set aside, so that a failure on any rank leaves them as they were.
        weights = self.config.trained()
        earlier = [weight.grad for weight in weights]
        try:
            _set_gradients(weights, [None] * len(weights))
            result = super()._apply(step, batch, scale)
            self.wait()
            with torch.no_grad():
                _set_gradients(weights, list(map(_sum, [weight.grad for weight in weights], earlier)))
            if self._wrapper.require_backward_grad_sync and (buckets := self._buckets()):
                self._averaging.average(buckets, self.mode is Mode.TRAIN)
        except BaseException:
            _set_gradients(weights, earlier)
            raise
        return result

    def _update(self, step: Step | None) -> None:
        """Other ranks may be running the compiled update. This one must round as they do, or drift away."""
        config, paired = self.config, self._updates.config
        self._weights[:] = [weight for weight in config.parameters() if weight.grad is not None]
        is_dense = self._weights and not any(x.grad is not None and x.grad.is_sparse for x in self._weights)
        self._last_update = UpdateKind.EAGER
        if not is_dense or plan_update(config, {}) is None or config.engine == "onnxruntime":
            super()._update(step)
            return
        paired.optimizer, paired.max_grad_norm = config.optimizer, config.max_grad_norm
        with torch.autocast(config.current_device().type, enabled=False):
            try:
                self._updates.run(Batch([weight.grad for weight in self._weights], {}))
            except UnsupportedError:
                super()._update(step)
            else:
                self._last_update = UpdateKind.COMPILED
                self.record.gradients.norm = self._updates.record.gradients.norm


def _set_gradients(weights: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]) -> None:
    for weight, gradient in zip(weights, gradients):
        weight.grad = gradient


def _sum(new: torch.Tensor | None, earlier: torch.Tensor | None) -> torch.Tensor | None:
    """It may write to `new`."""
    if new is None or earlier is None:
        return earlier if new is None else new
    return earlier + new if new.is_sparse else new.add_(earlier)


def _average_in_graph(
    config: Config, averaging: Averaging, captured: Captured, graph: Graph, gradients: Mapping[str, Node]
) -> tuple[Graph, dict[str, Node]] | None:
    buckets = averaging.buckets(config.trained())
    if not buckets:
        return graph, dict(gradients)
    return averaging.in_graph(buckets, {id(x): name for name, x in captured.items()}, graph, gradients)


def _paired(weights: Sequence[torch.Tensor], *gradients: torch.Tensor) -> Any:
    """An objective whose gradients are exactly `gradients`."""
    return sum((weight * gradient).sum() for weight, gradient in zip(weights, gradients))
