"""A compiled step: binds the user's tensors to an executable, guards it, and runs it."""

import itertools
import threading
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch._C import _increment_version
from torch.autograd import _profiler_enabled

from . import eager, pipeline
from .backends.base import Options
from .binding import guards
from .binding.batches import Batch
from .binding.guards import Fact, Guard
from .binding.optimizer import Hyperparameters, Moments, optimizer_facts, plan_update
from .config import Config, Mode
from .errors import UnsupportedError
from .export import Exported, Output, in_memory_order
from .frontend import collectives
from .graph.ir import exact_key
from .interrupts import Uninterrupted
from .notices import warn

REHEARSAL_SEED = torch.tensor([0x2545F491, 0x4F6CDD1D], dtype=torch.int32, device="cpu")
_address = torch.Tensor.data_ptr


class Step:
    """`is_current` and `run` are the hot path. Everything that they need is laid out by `_arm`."""

    def __init__(
        self,
        config: Config,
        mode: Mode,
        batch: Batch,
        exported: Exported,
        facts: Sequence[Fact],
        workdir: Path | None,
        averager: pipeline.Averager | None,
    ) -> None:
        self.config, self.mode, self.exported = config, mode, exported
        self.device = config.current_device()
        self.captured = dict(exported.captured)
        self.exported = replace(exported, captured=self.captured)
        self.verified = not config.verify
        self.facts, self._guard = facts, Guard(facts)
        self._settings = guards.settings(self.device)
        self._layouts = self._current_layouts()
        self._offsets = self._alias_offsets()
        fed = set(exported.fed.values())
        self._baked = {
            i: exact_key(x) for i, x in enumerate(batch.leaves) if isinstance(x, float) and i not in fed
        }
        self._lock = threading.RLock()
        self._bound_addresses: dict[str, int] = {}
        with torch.autocast(self.device.type, enabled=False), torch.inference_mode(False):
            self._compile(workdir, averager)
        self._arm()

    def _compile(self, workdir: Path | None, averager: pipeline.Averager | None) -> None:
        config, exported, flags = self.config, self.exported, self.config.flags
        # What the executable cannot point at is copied and fed on each call.
        self._staged = [name for name, x in self.captured.items() if not self._is_bindable(x)]
        for name in self._staged:
            if name in exported.updates or name in exported.trained:
                raise UnsupportedError(
                    f"{name} is trained or written, but is not a dense tensor on {self.device}"
                )
        constants = [] if flags.training_mode else self.captured.keys() - {*exported.updates, *self._staged}
        frozen = {
            name: in_memory_order(self.captured[name].detach())
            for name in constants
            if isinstance(self.captured[name], torch.nn.Parameter)
        }
        self._plan = self._current_plan()
        self.plan = self._plan[1]
        task = pipeline.Task(
            self.mode.differentiates, self.mode is Mode.BACKWARD, self.plan, frozen, averager
        )
        extras = [name for name in (pipeline.LOSS_SCALE if task.scaled else None, exported.seed) if name]
        self.options = Options(
            self.device,
            fed=(*exported.fed, *self._staged, *extras),
            fusion_level=flags.kernel_fusion_level,
            block_fusion=flags.blockfusion_level > 0,
            source_files=flags.source_files,
            fresh_results=flags.extern_result_memory or (task.differentiate and self.plan is None),
            workdir=workdir,
        )
        self.graph, self.executable = pipeline.compile_step(exported, task, config.engine, self.options)
        outputs = {name: i for i, name in enumerate(self.graph.outputs)}
        self.gradients = {
            name: outputs[output]
            for name in exported.trained
            if (output := pipeline.gradient_name(name)) in outputs
        }
        if self.gradients:
            self.plan = None
        self._hyperparameters = self.plan and Hyperparameters(config, self.plan, self.device)
        self._moments = self.plan and Moments(config, self.plan, self.graph)
        self.written_leaves = {
            exported.fed[name]: outputs[output]
            for name, output in exported.updates.items()
            if name in exported.fed
        }
        self.resized = {name: outputs[output] for name, output in exported.resized.items()}
        self._delivers = bool(self.gradients or self.written_leaves or self.resized)
        self.loss_position = exported.leaves.index(Output(exported.loss)) if exported.loss else None
        self._lone_result = exported.structure is None and isinstance(exported.leaves[0], Output)
        self._seed = torch.zeros(2, dtype=torch.int32, device="cpu") if exported.seed else None
        if (
            task.differentiate
            and not self.gradients
            and self.graph.updates.keys().isdisjoint(exported.trained)
        ):
            warn("the loss depends on none of the optimizer's parameters, so nothing will be trained")

    def _is_bindable(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device and in_memory_order(tensor).is_contiguous()

    def _current_layouts(self) -> list[Any]:
        return [guards.layout_of(x) for x in (*self.captured.values(), *self.exported.aliases)]

    def _alias_offsets(self) -> list[Any]:
        """Where each alias lies among the captured tensors that share its storage."""
        return [
            [(name, _address(alias) - _address(x)) for name, x in self.captured.items() if _shares(alias, x)]
            for alias in self.exported.aliases
        ]

    def _current_plan(self) -> tuple[list[str], Any]:
        """The names of the tensors that are trained, and how the graph would update them."""
        trained = set(map(id, self.config.trained() if self.mode.differentiates else ()))
        weights = {name: x for name, x in self.captured.items() if id(x) in trained}
        return list(weights), plan_update(self.config, weights) if self.mode is Mode.TRAIN else None

    def _arm(self) -> None:
        """Binds the tensors as they are now, and builds the quick checks that they stay so."""
        graph, captured = self.graph, self.captured
        with torch.inference_mode(False), torch.no_grad():
            held = {name: x for name, x in captured.items() if name in graph.inputs}
            held |= self._moments.collect(captured) if self._moments else {}
            bound = {
                name: in_memory_order(x.detach()) for name, x in held.items() if name not in self._staged
            }
            if self._hyperparameters:
                self._hyperparameters.refresh()
                bound |= {
                    name: x for name, x in self._hyperparameters.tensors.items() if name in graph.inputs
                }
        addresses = {name: _address(x) for name, x in bound.items()}
        if addresses != self._bound_addresses or not addresses:
            _require_disjoint(bound, graph.updates)
            self.executable.bind(bound)
        self.held, self.bound, self._bound_addresses = held, bound, addresses
        self._written = [x for name, x in captured.items() if name in graph.updates]
        self._state_extents = _extents([bound[name] for name in graph.updates])
        self._parameters = self.config.parameters() if self.plan else []

        facts: list[Fact] = [guards.Unhooked(name, captured[name]) for name in self.exported.trained]
        if premises := self.exported.premises:
            facts.append(guards.Holds("a tensor that Python code reads", premises.hold, captured))
        if self.mode.differentiates:
            facts += optimizer_facts(
                self.config, with_state=self.mode is Mode.TRAIN and self.plan is not None
            )
        self._training_guard = Guard(facts)
        self._used = (*captured.values(), *self.exported.aliases)
        self._held = [*held.values(), *self.exported.aliases]
        self._addresses = list(map(_address, self._held))
        self._arm_context()
        self._plain = not (
            self.executable.interruptible
            or self._settings["autocast"]
            or (self._moments and self._moments.unpublished)
        )

    def _arm_context(self) -> None:
        """These two also notice changes that do not matter, such as `no_grad`."""
        self._same_settings = guards.settings_guard(self.device)
        self._same_layouts = guards.layout_guard(self._used)

    def is_current(self) -> bool:
        """The quick check that nothing has changed since the trace."""
        return (
            self._guard.first_doubt() is None
            and self._training_guard.first_doubt() is None
            and self._same_settings()
            and self._same_layouts(*self._used)
            and list(map(_address, self._held)) == self._addresses
            and (self._hyperparameters is None or self._hyperparameters.refresh())
        )

    def obstacle(self, batch: Batch) -> str | None:
        """Why this step cannot serve a batch of its signature. If it can, it follows whatever has moved."""
        for i, value in self._baked.items():
            if exact_key(batch.leaves[i]) != value:
                return f"a float argument that Python code reads changed from {value} to {batch.leaves[i]}"
        if self.is_current():
            return None
        if fact := self._guard.broken(self._replace):
            return fact.change()
        for name, value in guards.settings(self.device).items():
            if value != self._settings[name]:
                return f"{name} changed from {self._settings[name]} to {value}"
        for name, now, before in zip(
            itertools.chain(self.captured, itertools.repeat("a view")), self._current_layouts(), self._layouts
        ):
            if now != before:
                return f"{name} changed its shape, strides, dtype, device or requires_grad"
        if self.exported.premises and not self.exported.premises.hold(self.captured):
            return "the value of a tensor that Python code reads changed"
        if self._alias_offsets() != self._offsets:
            return "a view of a weight or buffer no longer shares its memory"
        self._arm_context()
        if self.is_current():
            return None
        if self._current_plan() != self._plan:
            return "the optimizer's parameters or options changed"
        try:
            self._arm()
        except UnsupportedError as error:
            return str(error)
        fact = self._training_guard.broken()
        return fact.change() if fact else None

    def _replace(self, old: torch.Tensor, new: torch.Tensor) -> bool:
        if any(x is old for x in self.exported.aliases) or any(x is new for x in self.captured.values()):
            return False
        for name, tensor in self.captured.items():
            if tensor is old:
                self.captured[name] = new
                self._addresses = []  # so that the quick check fails until `_arm` has run
                self._used = (*self.captured.values(), *self.exported.aliases)
        return True

    def takes_directly(self, args: Sequence[Any]) -> bool:
        """Whether `run` can be given these arguments as they are."""
        if self._staged or self._delivers or not self.options.fresh_results:
            return False
        return list(self.exported.fed.values()) == list(range(len(args))) and all(
            isinstance(x, torch.Tensor) and self._as_fed(x) is x for x in args
        )

    def _as_fed(self, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            return torch.tensor(value, dtype=torch.float64, device="cpu")
        tensor = value.detach() if value.requires_grad else value
        if tensor.device != self.device and not tensor.is_cpu:
            tensor = tensor.to(self.device)
        if not self.options.fresh_results:  # it may be one of our own results
            return tensor.clone(memory_format=torch.contiguous_format)
        return tensor.resolve_neg().contiguous()

    def feed(self, batch: Batch, scale: Any = 1.0) -> list[torch.Tensor]:
        """The fed inputs, but for the seed."""
        values = [batch.leaves[position] for position in self.exported.fed.values()]
        values += [in_memory_order(self.captured[name]) for name in self._staged]
        if self.mode is Mode.BACKWARD:
            values.append(scale.to(torch.float64).reshape(()) if isinstance(scale, torch.Tensor) else scale)
        return [self._as_fed(value) for value in values]

    def rehearsal_inputs(self, batch: Batch) -> list[torch.Tensor]:
        """All fed inputs, with a seed that leaves torch's generator alone."""
        return [*self.feed(batch), *([REHEARSAL_SEED] if self.exported.seed else [])]

    def run(self, fed: Sequence[torch.Tensor]) -> Any:
        outputs = self._execute(fed)
        return outputs[0] if self._lone_result else self.result(outputs)

    def result(self, outputs: Sequence[torch.Tensor]) -> Any:
        return self.exported.result(dict(zip(self.graph.outputs, outputs)))

    def apply(self, batch: Batch, scale: Any = 1.0) -> Any:
        """Runs on any batch, and delivers the outputs that are not results."""
        fed = self.feed(batch, scale)
        if not self._delivers:
            return self.run(fed)
        with Uninterrupted(), torch.no_grad():
            outputs = self._execute(fed)
            for position, output in self.written_leaves.items():
                if batch.leaves[position].device == self.device:  # eager would write to a moved copy
                    batch.leaves[position].copy_(outputs[output])
            for name, output in self.resized.items():
                self.captured[name].resize_(outputs[output].shape).copy_(outputs[output])
            for name, output in self.gradients.items():
                weight = self.captured[name]
                gradient = outputs[output].as_strided(weight.shape, weight.stride())
                weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        return self.result(outputs)

    def is_repeatable(self) -> bool:
        """Whether a step is a function of its batch and state alone, with nothing for Python to deliver."""
        return self.plan is not None and not (self._staged or self._delivers or self.exported.premises)

    def repeat(self, stacks: Sequence[torch.Tensor]) -> torch.Tensor:
        """One step for each entry along the first axis of the stacked leaves. Returns the losses."""
        count = len(stacks[0])
        fed = [self._as_fed(stacks[position]) for position in self.exported.fed.values()]
        if self._seed is not None:
            fed.append(self._seed.new_empty((count, 2)).random_())
        self._before_step()
        with self._lock, self._protected():
            try:
                outputs = self.executable.repeat(fed, count)
            finally:
                if self.executable.completed:
                    self._publish()
        return outputs[list(self.graph.outputs).index(self.exported.loss or "")].reshape(count)

    def _execute(self, fed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for tensor in fed:
            if bisect(self._state_extents, _address(tensor)) & 1:  # the step would overwrite its own input
                fed = [x.clone() for x in fed]
                break
        if self._seed is not None:
            fed = (*fed, self._seed.random_())
        self._before_step()
        with self._lock:
            if self._plain and not _profiler_enabled():
                return self.executable(fed)
            with self._protected():
                outputs = self.executable(fed)
                self._publish()
            return outputs

    def _before_step(self) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                eager.drop_gradients(self.config)
        if self._written:
            _increment_version(self._written)
        if self.plan:
            self.config.optimizer._opt_called = True  # type: ignore[union-attr]  # or schedulers warn

    @contextmanager
    def _protected(self) -> Iterator[None]:
        """Shields the executable from Ctrl-C and autocast, and shows it to the profiler."""
        label = f"nnf_trainer.{self.mode.value}"
        profiled = torch.profiler.record_function(label) if _profiler_enabled() else nullcontext()
        uncast = (
            torch.autocast(self.device.type, enabled=False) if self._settings["autocast"] else nullcontext()
        )
        with Uninterrupted(), profiled, uncast:
            yield

    def _publish(self) -> None:
        if self._moments and self._moments.unpublished:
            self._moments.publish()

    def alone(self) -> AbstractContextManager[None]:
        """Inside, neither this step nor its eager twin needs another rank."""
        communicates = self.exported.communicates or self.config.is_replicated
        return collectives.alone() if communicates else nullcontext()

    @contextmanager
    def on_scratch(self, overrides: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
        """Inside, the executable writes to copies of the state, or to `overrides`."""
        with self._lock, self.alone(), torch.autocast(self.device.type, enabled=False):
            copies = {name: self.bound[name].clone() for name in self.graph.updates if name not in overrides}
            scratch = self.bound | copies | {name: x for name, x in overrides.items() if name in self.bound}
            try:
                self.executable.bind(scratch)
                yield scratch
            finally:
                self.executable.bind(self.bound)


def _shares(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _extents(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Where the storages begin and end, in order. An address is inside one if an odd number are below it."""
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    return sorted(edge for start, size in storages.items() for edge in (start, start + size))


def _require_disjoint(tensors: Mapping[str, torch.Tensor], written: Mapping[str, Any]) -> None:
    spans = sorted((_address(x), _address(x) + x.nbytes, name) for name, x in tensors.items() if x.numel())
    reach, holder = 0, ""
    for start, end, name in spans:
        if start < reach and (name in written or holder in written):
            raise UnsupportedError(f"{holder} and {name} share memory, and the step writes to it")
        if end > reach:
            reach, holder = end, name
