"""Turns an objective into an ONNX model that says everything training needs to know."""

import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import onnx
import torch

from ..errors import UnsupportedError
from ..onnx_io import serialize
from ..onnx_io.data_parallel import wrappers_bypassed
from ..support import trees
from ..support.private.autograd import unwinding_checkpoints
from ..support.private.dispatch import without_dispatch_modes
from .autograd import hooks
from .autograd.backward import BackwardPasses
from .autograd.checkpoints import Checkpoints
from .autograd.custom_gradients import reached_from, sparse_receivers
from .autograd.gradient_hooks import run_hooks
from .autograd.grads import GradUse, next_name
from .dynamism import Catching, Dynamism, RetraceError
from .layers import optimizers
from .objective import Objective
from .padding.custom_functions import wrap_backward
from .padding.mode import Padder
from .padding.sizes import ShapeEnv
from .results import as_tree, evaluator
from .returned import Returned
from .scalars import symbolic_numbers
from .scalars.caught_errors import ErrorGuessingMode
from .scalars.equivalence import Equivalence
from .scalars.formulas import Assumption, Formula
from .scalars.guesses import EarlyGuesses
from .scalars.symbolic_numbers import NumberInputs
from .tracing import frames
from .tracing.batch import FedTensor
from .tracing.tracer import Tracer


@dataclass(frozen=True)
class Exported:
    """An objective as ONNX. Each input of `model` is fed, captured or the seed, and none has data.

    A leaf's position is its place in `trees.flatten((args, kwargs))`. The values of formulas come after them.
    """

    model: onnx.ModelProto
    # Input -> position. Tensors are taken contiguous, and a number as a float64 or int64 scalar.
    fed: Mapping[str, int]
    # Position -> the strides that the tensor there must have. Those that are not listed may have any.
    strides: Mapping[int, tuple[int, ...]]
    # What Python computes from the symbolic numbers, and what the model assumes of them.
    script: Sequence[Formula | Assumption]
    # Input -> the real tensor that the objective used. The input is `in_memory_order(tensor)`.
    captured: Mapping[str, torch.Tensor]
    # Real tensors that were read as views of a captured one. The model holds while they stay in place.
    aliases: Sequence[torch.Tensor]
    # Guesses about captured tensors, as in `if self.enabled:`. The caller checks them before each run.
    early_guesses: EarlyGuesses | None
    # The captured inputs to differentiate by. A trained tensor that the objective never used is absent.
    trained: Sequence[str]
    sparse: Sequence[str]  # those of them whose gradients are sparse tensors in eager PyTorch
    # For each checkpoint, the outputs that stand for the values which enter it, and for those which leave it.
    checkpoints: Sequence[tuple[Sequence[str], Sequence[str]]]
    # Input that the objective writes to -> the output with its next value, in the input's own layout.
    # It may be a batch tensor, or a trained one, whose optimizer then starts from that value.
    updates: Mapping[str, str]
    # Those of the updated inputs whose `.data` the objective replaces. In eager PyTorch, whoever holds the
    # memory that they had before the step goes on seeing the old numbers.
    rebound: Sequence[str]
    # Captured input that the objective gives another shape -> the output with the tensor that it becomes.
    resized: Mapping[str, str]
    # Output that in eager PyTorch shares its storage with a fed or captured input -> that input.
    output_aliases: Mapping[str, str]
    communicates: bool  # whether it calls collectives
    seed: str | None  # the int32[2] input behind all random draws
    loss: str | None  # the output to differentiate: it has one element, and is also part of the result
    structure: trees.Structure
    leaves: Sequence[Any]  # of the result: an `Output`, a `HostNumber`, a `Computed` or a plain value
    dynamism: Dynamism | None = None  # what the trace left open. Its ranges say which inputs are padded
    guesses: Sequence[str] = ()  # the other guesses, in words. The model checks them
    used_ids: frozenset[int] = frozenset()  # the `id` of each real tensor that it used, if only for its shape
    # The other inputs that the loss's gradient reaches, fed or captured. Autograd takes it on from there.
    autograd_inputs: Sequence[str] = ()
    masked_outputs: Sequence[str] = ()  # those that have zeros for padding, and are cropped after each run
    zero_offsets: Sequence[int] = ()  # the positions of the leaves whose storage offset it took to be zero
    written_arrays: Sequence[int] = ()  # an address in each array to which it wrote through a tensor
    returns_inputs: bool = False  # whether any result is made from an `InputTensor`
    runs_hooks: bool = False  # whether it has the hooks of the loss's backward pass, which must not be scaled
    # What a step function does with the `.grad` of these inputs, and the flags that it leaves changed.
    grads: Mapping[str, GradUse] = field(default_factory=dict)
    requires_grad: Mapping[str, bool] = field(default_factory=dict)
    # The device of each input and output that in eager PyTorch is not on the objective's own.
    elsewhere: Mapping[str, torch.device] = field(default_factory=dict)

    def result(self, outputs: Mapping[str, torch.Tensor], given: Sequence[Any] = ()) -> Any:
        """What the objective returns, from the model's outputs and the values at all positions."""
        return evaluator(as_tree(self.structure, self.leaves), {x: x for x in outputs})(outputs, given)


def export(
    objective: Objective,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    numbers: NumberInputs,
    catching: Callable[[], Catching] = lambda: Catching.NO,
) -> Exported:
    """Traces the objective once on fake tensors, with grad enabled and the caller's autocast.

    No real tensor is written, and no random number is drawn. The leaves that `numbers` lists become inputs,
    but for those that Python reads, which are baked in and noted in `numbers`. `catching` tells of the `try`
    blocks that the objective is in.

    Raises `UnsupportedError`, which lists every cause with its source line. The objective's own errors,
    such as a wrong shape, pass through, and a missing or non-scalar loss is a `ValueError`.
    A `RetraceError` asks for another call, with less dynamism or more.
    """
    if causes := list(hooks.surrounding_causes()):
        raise UnsupportedError("\n".join(causes))
    leaves, structure = trees.flatten((args, kwargs))
    exporter = _Exporter(objective, leaves, numbers)
    exporter.trace.catching = catching
    return contextvars.copy_context().run(exporter.run, structure)


class _Exporter:
    def __init__(self, objective: Objective, leaves: Sequence[Any], numbers: NumberInputs) -> None:
        self.objective, self.leaves, self.numbers = objective, leaves, numbers
        self.tracer = Tracer(objective)
        self.trace = self.tracer.trace
        self.recorder = symbolic_numbers.NumberRecorder(self.trace, leaves, numbers, objective.standalone)
        equivalence = Equivalence()
        checkpoints = Checkpoints(self.trace, equivalence)
        autograd = self.autograd = hooks.AutogradUses(self.trace, checkpoints)
        self.passes = BackwardPasses(self.trace, autograd, checkpoints, equivalence)
        dynamism = objective.dynamism
        self.padder = None if dynamism is None else Padder(self.trace, ShapeEnv(self.recorder, dynamism))
        if self.padder:
            self.trace.edges.on_function = functools.partial(wrap_backward, self.padder)
        handlers = self.passes.handlers() if objective.is_step else {run_hooks: self.passes.run_hooks}
        self.functions = ErrorGuessingMode(self.trace, autograd, self.padder, handlers)
        self.passes.function_mode = self.functions
        self._fakes_by_id: dict[int, torch.Tensor] = {}  # a tensor that is given twice is one tensor

    def run(self, batch: trees.Structure) -> Exported:
        """If anything fails while sizes are left open, this asks for a trace with exact ones."""
        try:
            return self._run(batch)
        except Exception as error:
            if self.trace.retrace is not None:
                raise self.trace.retrace from None
            if self.padder is None or not (sizes := self.padder.sizes).origins:
                raise
            cause = str(error)
            if not isinstance(error, UnsupportedError):
                line = self.trace.gradients.backward_of or frames.line_of(error) or frames.user_line()
                cause = f"with a range it raises {type(error).__name__}: {error} ({line})"
            raise RetraceError(sizes.after_failure(cause)) from error

    def _run(self, batch: trees.Structure) -> Exported:
        trace, has_symbolic = self.trace, self.numbers.positions or self.padder
        failure: Exception | None = None
        try:
            with (
                _traceable(torch.is_grad_enabled() or not self.objective.is_step),
                self.passes.grads.restoring(),
                symbolic_numbers.symbolic_math() if has_symbolic else nullcontext(),
            ):
                returned = self._trace_step(batch)
                with trace.recording():
                    trace.causes.extend(self._conflicts(returned))
                    if not trace.causes and trace.retrace is None:
                        return self._exported(returned)
        except Exception as error:
            if not trace.causes:
                raise
            # It may be only a consequence of the refusal, or else an error whose message reads a tensor.
            failure = None if isinstance(error, UnsupportedError) else error
        finally:
            trace.exits.close()
            for tensor in trace.edges.given_history:
                tensor.detach_()
        raise UnsupportedError("\n".join(dict.fromkeys(trace.causes))) from failure

    def _trace_step(self, batch: trees.Structure) -> Returned:
        """Traces the objective, and then the Python that eager PyTorch would run in the backward pass."""
        trace, grad_enabled = self.trace, torch.is_grad_enabled()
        given = [self._traced_leaf(position) for position in range(len(self.leaves))]
        args, kwargs = trees.unflatten(batch, given)
        following = self.functions.following(self.objective)
        updates = optimizers.recorded_whole(trace) if self.objective.is_step else nullcontext()
        wrappers = wrappers_bypassed(self.passes.wrappers.forward)
        with updates, wrappers, self.tracer, self.padder or nullcontext(), following:
            with unwinding_checkpoints():
                result = self.objective.function(*args, **kwargs)
            trace.copied_views.refresh(result)
            if not trees.is_made_of((args, kwargs), batch, given):
                trace.causes.append("it writes to a list, dict or dataclass of the batch")
            returned = Returned(result, self.objective, trace, self.padder)
            losses = [name for name in returned.tensors if name == "loss"]
            self.passes.follow([returned.tensors[x] for x in losses], [returned.outputs[x] for x in losses])
            trace.gradients.finish()
            if torch.is_grad_enabled() != grad_enabled and self.objective.is_step:
                trace.causes.append("it leaves torch's grad mode changed")
        return returned

    def _traced_leaf(self, position: int) -> Any:
        leaf = self.leaves[position]
        if position in self.numbers.positions:
            return self.recorder.symbolic(position)
        if not isinstance(leaf, torch.Tensor | numpy.ndarray):
            return leaf
        if id(leaf) not in self._fakes_by_id or self.recorder.standalone:
            add = self.padder.add_leaf if self.padder else self.trace.fed.add
            fake = self._fakes_by_id[id(leaf)] = add(position, leaf)
            if self.objective.differentiates_inputs and fake.requires_grad:
                self.trace.edges.differentiate_by(fake, self.trace.fed.inputs[position].input)
        return self._fakes_by_id[id(leaf)]

    def _conflicts(self, returned: Returned) -> Iterator[str]:
        """What only the finished trace shows to be beyond a program."""
        trace = self.trace
        changing = list(trace.guesses.conflicts())
        if changing and trace.dynamism and not trace.dynamism.symbolic_buffers:
            trace.start_again(replace(trace.dynamism, symbolic_buffers=True))
        if trace.dynamism and trace.captures.should_join_slices():
            trace.start_again(replace(trace.dynamism, joins_slices=True))
        for part in (trace.captures, trace.fed, trace.rebindings, self.autograd.hooks):
            yield from part.conflicts()
        yield from (*changing, *self._conflicts_with_dynamism(), *self._writes_through_arrays())
        if self.objective.is_step:
            yield from self._conflicts_of_a_step(returned)

    def _conflicts_of_a_step(self, returned: Returned) -> Iterator[str]:
        """A step function's caller must not be able to tell our results and gradients from eager's."""
        trace, results = self.trace, list(returned.tensors.values())
        yield from self.passes.conflicts(results)
        if any(x.fake.grad_fn and x.storage.writes for x in trace.fed.inputs.values()):
            yield "it writes to an argument that has a history"
        outliving = dict.fromkeys(trace.captures.names_by_storage(), "a weight or a buffer")
        outliving |= {x.storage: "an argument" for x in trace.fed.inputs.values()}
        outliving |= {trace.memory.storage(trace.captures.fake(x)): "returned or kept" for x in results}
        yield from self.passes.grads.conflicts(outliving)

    def _writes_through_arrays(self) -> Iterator[str]:
        with without_dispatch_modes():
            copies = self.trace.numpy_copies
            if not all(copy.isclose(numbers, 0, 0, equal_nan=True).all() for copy, numbers in copies):
                yield "it writes to a tensor through a NumPy array"

    def _conflicts_with_dynamism(self) -> Iterator[str]:
        trace = self.trace
        claims, ranges = trace.guesses.claims, trace.dynamism.ranges if trace.dynamism else ()
        if claims and trace.exchanged is not None:  # a rank that guessed wrong would call them again
            yield f"it calls a collective, and would have to guess {claims[0]}"
        padded = {position for each in ranges for position, _ in each.axes}
        if padded & trace.strides.depended_on():
            yield "it writes to a tensor of the batch, or depends on its strides"

    def _exported(self, returned: Returned) -> Exported:
        trace, captures = self.trace, self.trace.captures.inputs.values()
        given = {position: x.input for position, x in trace.fed.inputs.items()} | self.recorder.fed()
        fed = {f"input_{i}": position for i, position in enumerate(sorted(given))}
        fed_tensors = {name: trace.fed.inputs[i] for name, i in fed.items() if i in trace.fed.inputs}

        inputs = {name: given[position] for name, position in fed.items()}
        inputs |= {capture.name: capture.input for capture in captures}
        grads = self.passes.grads.traced({id(x.fake): name for name, x in fed_tensors.items()})
        inputs |= grads.inputs
        if trace.draws:
            inputs["seed"] = trace.seed

        updates = {name: x.storage.contents for name, x in fed_tensors.items() if x.storage.writes}
        updates |= trace.captures.updates() | grads.updates
        resized = trace.captures.resized_values()
        next_values = {next_name(name): value for name, value in (updates | resized).items()}
        losses = [x for name, x in returned.outputs.items() if name == "loss"]
        has_spare_outputs = not self.objective.standalone
        crossings = self.passes.crossings(losses) if has_spare_outputs else []
        checkpoints = [(returned.add_outputs(x.inputs), returned.add_outputs(x.outputs)) for x in crossings]
        sparse, reached = sparse_receivers(losses), reached_from(losses)
        trained = [x.name for x in captures if x.input.live and id(x.real) in trace.captures.trained]
        tensors = {name: x.fake for name, x in fed_tensors.items()}
        tensors |= {next_name(name): tensors[name] for name in updates if name in tensors}
        tensors |= {**returned.tensors, **{capture.name: capture.real for capture in captures}}
        elsewhere = {name: x.device for name, x in tensors.items() if x.device != self.objective.device}
        return Exported(
            elsewhere=elsewhere,
            model=serialize.to_model(inputs, returned.outputs | next_values | grads.outputs, trace.checks),
            fed=fed,
            strides={i: trace.fed.inputs[i].strides for i in sorted(trace.strides.depended_on())},
            script=self.recorder.script,
            captured={capture.name: capture.real for capture in captures},
            aliases=trace.captures.aliases,
            early_guesses=trace.guesses.early(),
            trained=trained,
            sparse=[name for name, x in inputs.items() if x in sparse],
            checkpoints=checkpoints,
            updates={name: next_name(name) for name in updates},
            rebound=[capture.name for capture in captures if trace.captures.is_rebound(capture)],
            resized={name: next_name(name) for name in resized},
            output_aliases=self._output_aliases(returned.tensors, fed_tensors),
            communicates=trace.exchanged is not None,
            seed="seed" if trace.draws else None,
            loss="loss" if "loss" in returned.outputs else None,
            structure=returned.structure,
            leaves=returned.leaves,
            masked_outputs=returned.masked,
            dynamism=self.padder.sizes.dynamism() if self.padder else None,
            guesses=trace.guesses.claims,
            used_ids=frozenset(self.functions.touched),
            written_arrays=[address for address, storage in trace.borrowed.items() if storage.writes],
            zero_offsets=sorted(trace.strides.offsets_shown),
            returns_inputs=returned.has_inputs,
            grads=grads.uses,
            runs_hooks=self.passes.hooks_assume_a_seed_of_one,
            requires_grad=grads.requires_grad,
            autograd_inputs=[name for name, x in inputs.items() if x in reached and name not in trained],
        )

    def _output_aliases(
        self, results: Mapping[str, torch.Tensor], fed: Mapping[str, FedTensor]
    ) -> dict[str, str]:
        memory, captures = self.trace.memory, self.trace.captures
        owners = {x.storage: name for name, x in fed.items()} | captures.names_by_storage()
        return {
            name: owners[storage]
            for name, result in results.items()
            for storage in memory.storage(captures.fake(result)).with_mirrors()
            if storage in owners
        }


@contextmanager
def _traceable(grad_enabled: bool) -> Iterator[None]:
    """Autograd stays in this thread, and autocast neither reuses real casts nor keeps fake ones."""
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_enabled),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(caching)
