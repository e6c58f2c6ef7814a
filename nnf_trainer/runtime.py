"""A program at run time: the guards that say which calls it serves, and the work around each run."""

import functools
from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy
import torch

from .backends.base import is_reported_by_device
from .binding.batches import Batch
from .binding.fused_update import PlainCounts, plainly_counted
from .binding.grad_memory import accumulate
from .binding.gradients import Gradients
from .binding.optimizers import Optimizers
from .binding.state import State, address
from .binding.target import JitTarget
from .binding.variants import Variant
from .frontend.autograd.grads import gradient_name
from .frontend.dynamism import WRONG_GUESS
from .frontend.results import Output, cropped
from .frontend.tracing.batch import padded
from .frontend.tracing.captures import in_memory_order
from .frontend.tracing.fakes import memory_order
from .graph.ir import Graph
from .graph.ops import inverse
from .guards.guard import layout_guard
from .guards.settings import Settings
from .onnx_io import collectives
from .pipeline import Compiled, positions_name
from .support.interrupts import Uninterrupted
from .support.private.autograd import is_profiling, mark_written

MOST_VARIANTS = 8  # of one program. Past this, the one that was used longest ago is dropped
DRY_RUN_SEED = torch.tensor([0x2545F491, 0x4F6CDD1D], dtype=torch.int32, device="cpu")


def draw_seed(generator: torch.Generator | None = None) -> torch.Tensor:
    """The seed of all the random numbers of one run."""
    return torch.empty_like(DRY_RUN_SEED).random_(generator=generator)


def next_seed() -> torch.Tensor:
    """The seed that a program would draw now. Torch's generator stays as it is."""
    return draw_seed(torch.default_generator.clone_state())


class WrongGuessError(Exception):
    """A program has failed where another, or eager PyTorch, is to take over. It has changed nothing."""

    def __init__(self, program: "BoundProgram") -> None:
        self.program = program

    @property
    def may_be_users(self) -> bool:
        """Whether another check failed first, either for its own sake or because a guess was wrong."""
        return WRONG_GUESS not in str(self.__cause__)


def is_users(error: Exception) -> bool:
    """Whether a program that guesses has surely failed for the input's sake.

    A device reports a wrong guess before any other failure.
    """
    return is_reported_by_device(error) and WRONG_GUESS not in str(error)


class BoundProgram:
    """A compiled program, bound to the user's tensors and guarded by what its traces read.

    `takes_again` and `run` are the hot path, which costs a few microseconds for a small model. A program has
    memory of its own, so callers on several threads must take turns.
    """

    def __init__(self, target: JitTarget, variant: Variant, compiled: Compiled) -> None:
        self.target = target
        self._grads = target.gradients or Gradients(Optimizers())
        self._graph_of = compiled.graph_of
        self.outline, self.executable, self.plan = compiled.outline, compiled.executable, compiled.plan
        self.options, self.device = compiled.options, compiled.options.device
        self.state = State(target, self._grads.optimizers, compiled, variant)
        self._variants = [variant]  # the one that was used last comes first
        self._use(variant)
        self.ranges = self.exported.dynamism.ranges if self.exported.dynamism else ()
        ranged = {position for each in self.ranges for position, _ in each.axes}
        inputs = compiled.outline.inputs
        self._capacities = {i: inputs[name].shape for name, i in self.exported.fed.items() if i in ranged}
        self._settings = Settings(self.device)
        self._seed = torch.zeros_like(DRY_RUN_SEED) if self.exported.seed else None
        self._scale_memory = numpy.ones(())  # which is quicker to write to than a tensor
        with torch.inference_mode(False):
            self._scale = torch.from_numpy(self._scale_memory) if target.scales_loss else None
        plan, optimizers = self.plan, self._grads.optimizers
        self._counts = PlainCounts(optimizers, plan) if plan and plainly_counted(plan) else None
        self._needs_shield = self.executable.interruptible or self._settings.autocasts or bool(self._counts)
        # Eager PyTorch would have done a part of a step function's work. On a GPU its error ends the process.
        # Nor may a rank send anything twice.
        may_repeat = self.device.type == "cpu" and not self.exported.communicates
        self._leaves_errors_to_eager = target.function.is_step and may_repeat
        self._guesses_late = any(WRONG_GUESS in x.message for x in self.executable.late_checks)
        self.runs = 0

    def _use(self, variant: Variant) -> None:
        """The hot path reads the variant's parts from attributes of the program."""
        self.variant, self.exported, traced = variant, variant.exported, variant.traced
        self.facts, self.effects, self.carried = traced.facts, traced.effects, traced.carried
        self.guesses, self._guard, self._numbers = self.exported.guesses, variant.guard, variant.numbers
        self.argument_guard = traced.argument_guard
        self.state.follow(variant)
        self._locate_outputs()
        self._argument_count = -1

    def _locate_outputs(self) -> None:
        """Finds the outputs that are not results, which `apply` delivers."""
        exported, positions = self.exported, {name: i for i, name in enumerate(self.outline.outputs)}
        gradients = {name: gradient_name(name) for name in (*exported.trained, *exported.autograd_inputs)}
        self.gradients = {name: positions[x] for name, x in gradients.items() if x in positions}
        self.autograd_inputs = [name for name in exported.autograd_inputs if name in self.gradients]
        self.sparse = {x: positions[positions_name(x)] for x in exported.sparse if x in self.gradients}
        self.resized = {name: positions[x] for name, x in exported.resized.items()}
        written = {name: x for name, x in exported.updates.items() if name in exported.fed}
        self.written_leaves = {exported.fed[name]: positions[x] for name, x in written.items()}
        to_tensors = self.gradients or self.resized or self.written_leaves or self.state.grads
        has_objects = self.variant.returns_objects or exported.returns_inputs
        self._delivers = bool(to_tensors or self.effects or has_objects)
        fed = {i: name for name, i in exported.fed.items() if i not in self._numbers.inputs}
        # Where each tensor of the batch must be. A Trainer moves it there.
        placed = fed if self.target.function.is_step else {}
        self._devices = {i: exported.elsewhere.get(name, self.device) for i, name in placed.items()}
        self._positions = positions
        self._evaluate, self._replay = self.variant.evaluators(positions)
        self._lone_result = exported.structure is None and isinstance(exported.leaves[0], Output)
        self.loss_position = exported.leaves.index(Output(exported.loss)) if exported.loss else None

    @property
    def graph(self) -> Graph:
        """For a program from the disk cache this builds it, so prefer `outline`."""
        return self._graph_of()

    @property
    def trains_nothing(self) -> bool:
        trained = self.gradients or self.state.grads or self.outline.updates.keys() & self.exported.trained
        return self.target.differentiates and not trained

    # Whether it applies

    def takes_again(self, args: Sequence[Any]) -> bool:
        """The quick check: these are like the arguments that it last took directly, and nothing changed."""
        if len(args) != self._argument_count:
            return False
        state = self.state
        try:
            for tensor in args:  # torch's check of layouts aborts on a nested tensor
                if tensor.is_nested or bisect(state.written_memory, address(tensor)) & 1:
                    return False
        except (AttributeError, RuntimeError):  # no tensor, or a sparse one
            return False
        return (
            self._same_layouts(*args)
            and self._guard.first_failure() is None
            and self._settings.is_current()
            and state.is_current()
            and (not self._numbers.exist or self._numbers.are_current())
        )

    def mismatch(self, batch: Batch) -> str | None:
        """Why this program cannot serve a batch of its signature. If it can, it is now ready to."""
        mismatch = self._mismatch(batch)
        if mismatch is None or len(self._variants) == 1:
            return mismatch
        is_served = any(self._switch(x, lambda: self._mismatch(batch)) for x in self._variants[1:])
        return None if is_served else mismatch

    def can_adopt(self) -> bool:
        """Whether a new trace might be found to have this program. Frozen weights are not in its model."""
        return self.target.options.flags.training_mode and self._settings.mismatch() is None

    def adopt(self, variant: Variant) -> bool:
        """Serves a new trace too, if that has the same program."""
        return variant.has_the_program_of(self.variant) and self._switch(variant, self.state.mismatch)

    def _switch(self, variant: Variant, mismatch: Callable[[], str | None]) -> bool:
        """Goes over to `variant`, unless there is then a mismatch."""
        try:
            self._use(variant)
            if mismatch() is None:
                self._variants = [variant, *(x for x in self._variants if x is not variant)][:MOST_VARIANTS]
        finally:
            if self._variants[0] is not variant:
                self._use(self._variants[0])
        return self.variant is variant

    def _mismatch(self, batch: Batch) -> str | None:
        if fact := self._guard.broken(self.state.replace):
            return fact.change()
        for position, device in self._devices.items():
            if (leaf := batch.leaves[position]).device != device:
                return f"argument {position} is now on {leaf.device}"
        for position, strides in self.exported.strides.items():
            if batch.leaves[position].stride() != strides:
                return f"the strides of argument {position} changed, and the objective depends on them"
        return (
            (self._numbers.refresh(batch.leaves) if self._numbers.exist else None)
            or self._settings.mismatch()
            or self.state.mismatch()
        )

    def changed_numbers(self, batch: Batch) -> list[Any]:
        """After a mismatch: the places and argument positions of the baked numbers that have changed."""
        return [*self._guard.moved_numbers(), *self._numbers.baked.changed(batch.leaves)]

    def takes_directly(self, args: Sequence[torch.Tensor]) -> bool:
        """Whether `run` can be given these arguments as they are. If so, it remembers their layouts."""
        needs_python = self.state.staged or self.written_leaves or self.ranges or self.argument_guard
        if needs_python or (self.state.grads and self.state.grads.concerns_batch):
            return False
        tensors = len(self.exported.fed) - len(self._numbers.inputs)
        if tensors != len(args) or any(self._as_fed(x) is not x for x in args):
            return False
        self._argument_count, self._same_layouts = len(args), layout_guard(args)
        return True

    def is_repeatable(self) -> bool:
        """Whether Python has nothing to look at or deliver between two steps."""
        needs_python = (
            self.state.staged or self._delivers or self.exported.early_guesses or self.argument_guard
        )
        return self.plan is not None and not (needs_python or self.guesses or self.ranges)

    # Running

    def run(self, args: Sequence[torch.Tensor]) -> Any:
        """Runs on arguments that it `takes_again`."""
        fed = [*args, *self._numbers.inputs.values()] if self._numbers.exist else args
        if self._scale is not None:
            fed = [*fed, self._scale_as_fed(self._grads.scale)]
        if self._delivers:
            return self._delivering(fed, args)
        outputs = self._execute(fed)
        return outputs[0] if self._lone_result else self.result(outputs)

    def apply(self, batch: Batch) -> Any:
        """Runs on any batch to which there is no mismatch."""
        fed = self._feed(batch, self._grads.scale)
        return (
            self._delivering(fed, batch.leaves, batch) if self._delivers else self.result(self._execute(fed))
        )

    def _delivering(
        self, fed: Sequence[torch.Tensor], leaves: Sequence[Any], batch: Batch | None = None
    ) -> Any:
        with Uninterrupted():
            outputs = self._execute(fed)
            self._deliver(leaves, outputs)
            inputs = functools.partial(self._input, leaves)
            return self._replay(outputs, self._numbers.values, batch and batch.containers, inputs)

    def _input(self, leaves: Sequence[Any], key: int | str) -> torch.Tensor:
        return leaves[key] if isinstance(key, int) else self.state.captured[key]

    def repeat(self, stacks: Sequence[torch.Tensor]) -> torch.Tensor:
        """One step for each entry along the first axis of the stacked leaves. Returns the losses."""
        count = len(stacks[0])
        numbers = {position: x.expand(count) for position, x in self._numbers.inputs.items()}
        fed = [self._as_fed(numbers[i] if i in numbers else stacks[i]) for i in self.exported.fed.values()]
        if self._seed is not None:
            fed.append(self._seed.new_empty((count, 2)).random_())
        self._prepare_state()
        with Uninterrupted():
            try:
                outputs = self._shielded(self.executable.repeat, fed, count)
            finally:
                self.runs += self.executable.completed
                if self.executable.completed:
                    self._publish()
        return outputs[self._positions[self.exported.loss or ""]].reshape(count)

    def result(self, outputs: Sequence[torch.Tensor], inputs: Any = None) -> Any:
        """`inputs` gives the tensor for the key of an `InputTensor`."""
        return (
            outputs[0] if self._lone_result else self._evaluate(outputs, self._numbers.values, None, inputs)
        )

    def _feed(self, batch: Batch, scale: Any = None) -> list[torch.Tensor]:
        """The fed inputs, but for the seed."""
        ours = self._numbers.inputs | {i: padded(batch.leaves[i], x) for i, x in self._capacities.items()}
        fed = [ours[i] if i in ours else batch.leaves[i] for i in self.exported.fed.values()]
        fed += [in_memory_order(self.state.captured[name]) for name in self.state.staged]
        fed = [self._apart(self._as_fed(tensor)) for tensor in fed]
        return fed if self._scale is None else [*fed, self._scale_as_fed(scale)]

    def _scale_as_fed(self, scale: Any) -> torch.Tensor:
        if isinstance(scale, torch.Tensor):
            return self._as_fed(scale.detach().to(torch.float64, copy=True).reshape(()))
        assert self._scale is not None
        self._scale_memory[()] = 1.0 if scale is None else scale
        return self._scale

    def _apart(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, if the program would overwrite its own input."""
        return tensor.clone() if bisect(self.state.written_memory, address(tensor)) & 1 else tensor

    def _as_fed(self, given: torch.Tensor) -> torch.Tensor:
        tensor = given.detach() if given.requires_grad else given
        if not tensor.is_cpu and tensor.device != self.device:
            tensor = tensor.to(self.device)
        if not self.options.fresh_results or tensor.is_neg():  # it may be one of our own results
            return tensor.clone(memory_format=torch.contiguous_format)
        return tensor.contiguous()

    def _execute(self, fed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not (self.guesses or self._leaves_errors_to_eager):
            self.runs += 1
            return self._run_once(fed)
        generator = None if self._seed is None else torch.get_rng_state()
        try:
            outputs = self._run_once(fed)
            if self._guesses_late:
                self.executable.wait()
        except Exception as error:
            if is_users(error):
                raise
            if generator is not None:  # a guess may be about a draw, which the next try must make again
                torch.set_rng_state(generator)
            raise WrongGuessError(self) from error
        self.runs += 1
        return outputs

    def _run_once(self, fed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        state = self.state
        self._prepare_state()
        if self._seed is not None:
            fed = (*fed, self._seed.random_())
        if self._needs_shield or state.is_new or is_profiling():
            return self._shielded(self.executable, fed)
        outputs = self.executable(fed)
        if self.plan is not None:
            self._grads.norm = state.norm
        return outputs

    def _publish(self) -> None:
        self.state.publish()
        if self.plan is not None:
            self._grads.norm = self.state.norm

    def _prepare_state(self) -> None:
        """What `zero_grad` and `step` would do besides the arithmetic."""
        state = self.state
        for parameter in state.cleared:
            if parameter.grad is not None:
                self._grads.discard()
        if state.grads:
            state.grads.prepare_run()
        if state.rebound:
            state.unshare_rebound()
        if not self.autograd_inputs:
            mark_written(state.written)

    def _shielded(self, function: Callable[..., list[torch.Tensor]], *arguments: Any) -> list[torch.Tensor]:
        """Keeps Ctrl-C and autocast from the executable, and shows it to the profiler."""
        name = f"nnf_trainer.{self.target.name}"
        profiled = torch.profiler.record_function(name) if is_profiling() else nullcontext()
        uncast = (
            torch.autocast(self.device.type, enabled=False) if self._settings.autocasts else nullcontext()
        )
        counted = self._counts.lent(self.state.captured, self.state.bound) if self._counts else nullcontext()
        with Uninterrupted(), profiled, uncast, counted:
            outputs = function(*arguments)
            self._publish()
        return outputs

    def _deliver(self, leaves: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        if self.resized:
            self.executable.wait()  # a step that failed on the device must leave these alone
        if self.written_leaves or self.resized or self.gradients:
            self._deliver_tensors(leaves, outputs)
        if self.state.grads:
            self.state.grads.deliver(leaves, outputs)

    @torch.no_grad()
    def _deliver_tensors(self, leaves: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        captured = self.state.captured
        for position, output in self.written_leaves.items():
            # A Trainer's eager step would write to a moved copy.
            if self.target.function.device_of_batch() in (None, leaves[position].device):
                leaves[position].copy_(outputs[output])
        for name, output in self.resized.items():
            captured[name].resize_(outputs[output].shape).copy_(outputs[output])
        if self.autograd_inputs:
            self._hand_to_autograd(leaves, outputs)
        for name in self.gradients:
            if name not in self.autograd_inputs:
                accumulate(captured[name], self.gradient(name, leaves, outputs))

    def _hand_to_autograd(self, leaves: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        """Has autograd take the gradients of the inputs on, through their histories."""
        tensors = [self.tensor(name, leaves) for name in self.autograd_inputs]
        gradients = [
            self.gradient(name, leaves, outputs).to(x.device)
            for name, x in zip(self.autograd_inputs, tensors)
        ]
        try:
            with torch.autocast(self.device.type, enabled=False):
                torch.autograd.backward(tensors, gradients)
        finally:  # only now: a batch norm in those histories has saved statistics that the program may share
            mark_written(self.state.written)

    def tensor(self, name: str, leaves: Sequence[Any]) -> torch.Tensor:
        """The user's tensor behind an input."""
        return leaves[self.exported.fed[name]] if name in self.exported.fed else self.state.captured[name]

    def gradient(self, name: str, leaves: Sequence[Any], outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """One of `gradients`, as eager PyTorch lays it out."""
        tensor, values = self.tensor(name, leaves), outputs[self.gradients[name]]
        if name in self.sparse:
            positions = outputs[self.sparse[name]]
            if positions.min() < 0:
                positions, values = positions[positions >= 0], values[positions >= 0]
            return torch.sparse_coo_tensor(positions[None], values, tensor.shape, check_invariants=False)
        if name in self.exported.fed:
            return values if values.shape == tensor.shape else cropped(values, *tensor.shape)
        if name in self.state.staged and not tensor.is_contiguous():
            return values.permute(inverse(memory_order(tensor.stride())))
        is_laid_out = values.shape == tensor.shape and values.stride() == tensor.stride()
        return values if is_laid_out else values.as_strided(tensor.shape, tensor.stride())

    # Dry runs

    def dry_run_seed(self) -> torch.Tensor:
        """A seed that leaves torch's generator alone. Guesses need the draws of the next real run."""
        return next_seed() if self.guesses else DRY_RUN_SEED

    def dry_run_inputs(self, batch: Batch) -> list[torch.Tensor]:
        return [*self._feed(batch), *([self.dry_run_seed()] if self.exported.seed else [])]

    def alone(self) -> AbstractContextManager[None]:
        """Inside, neither this program nor the function in eager PyTorch needs another rank."""
        communicates = self.exported.communicates or self.target.averager is not None
        return collectives.alone() if communicates else nullcontext()
