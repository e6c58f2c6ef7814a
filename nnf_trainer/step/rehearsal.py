"""Runs a step, compiled or in eager PyTorch, and leaves no mark. Each run gives its values by name."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..backends.cpu import workspace
from ..binding.batches import Batch, history
from ..frontend.exporter import same_draws
from ..frontend.tracing.captures import in_memory_order
from ..graph import optimizers
from ..guards.writes.effects import undoing
from ..runtime import Step, WrongGuessError
from ..support import memory, trees
from ..support.interrupts import Uninterrupted
from ..support.private.autograd import root_of
from ..support.process import forks_held
from . import eager
from .sketches import sketch

_WORTH_TRIMMING = 1 << 22  # elements in a step. With fewer, giving memory back takes longer than a check


@dataclass
class Outcome:
    """Tensors are in memory order. A rehearsal keeps only sketches of large gradients and written tensors."""

    results: list[Any]
    written: dict[str, torch.Tensor] = field(default_factory=dict)  # the next values of buffers and the like
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    # A step that updates its weights never stores their gradients, so we read how far they moved. This has
    # where each ended, and the multiple of its gradient by which it moved.
    descended: dict[str, tuple[torch.Tensor, float]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # of the elements behind each sketch


def give_memory_back(step: Step) -> None:
    """The step's arena and eager's heap cannot use each other's free memory, nor all of their own."""
    if step.outline.census.elements >= _WORTH_TRIMMING:
        workspace.release_idle()
        memory.trim_heap()


# The compiled step


def compiled(step: Step, batch: Batch, differentiate: bool) -> Outcome:
    give_memory_back(step)
    scalars, rates = _plain_descent(step) if differentiate else ({}, {})
    with on_scratch(step, scalars) as scratch:
        for name in _moments(step) if rates else ():
            scratch[name].zero_()
        try:
            outputs = step.executable(step.rehearsal_inputs(batch))
            step.executable.wait()
        except Exception as error:
            if step.guesses:
                raise WrongGuessError(step) from error
            raise
        outcome = Outcome(trees.flatten(step.result(outputs))[0])
        outcome.written = {x: sketch(scratch[x]) for x in _written(step) if not _is_moved(step, x)}
        outcome.descended = {name: (sketch(scratch[name]), rate) for name, rate in rates.items()}
    outcome.written |= {name: outputs[position] for name, position in step.resized.items()}
    for name in step.gradients if differentiate else ():
        is_laid_out = name in step.state.captured and name not in step.sparse
        gradient = (
            outputs[step.gradients[name]] if is_laid_out else step.gradient(name, batch.leaves, outputs)
        )
        outcome.gradients[name] = sketch(gradient)
    return outcome


@contextmanager
def on_scratch(step: Step, overrides: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Inside, the executable reads `overrides`, and what it writes does not last.

    It writes to copies of the weights, which another thread may be reading. Those take no more memory than
    eager's dense gradients. Eager has no room for a copy of any other large tensor, so those are borrowed.
    """
    bound, sparse = step.state.bound, step.exported.sparse
    weights = set(step.exported.trained).difference(sparse)
    writes = {name: bound[name].data for name in step.outline.updates}
    borrowed = {name: x for name, x in writes.items() if name not in weights and memory.can_be_borrowed(x)}
    with (
        Uninterrupted(),
        forks_held(),
        step.alone(),
        torch.autocast(step.device.type, enabled=False),
        memory.set_aside(list(borrowed.values())),
    ):
        copies = {name: x.clone() for name, x in writes.items() if name not in borrowed}
        scratch = bound | borrowed | copies | {name: x for name, x in overrides.items() if name in bound}
        with step.executable.rehearsing(scratch, bound):
            yield scratch


def _moments(step: Step) -> set[str]:
    return step.outline.updates.keys() - step.state.captured.keys()


def _written(step: Step) -> list[str]:
    return [name for name in step.exported.updates if name in step.state.captured]


def _is_moved(step: Step, name: str) -> bool:
    """Whether the step's own optimizer updates this tensor."""
    return step.plan is not None and any(name in group.weights for group in step.plan.groups)


def _plain_descent(step: Step) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """Inputs under which, from zero moments, each weight moves by a large multiple of its gradient.

    Also those multiples.
    """
    if step.plan is None:
        return {}, {}
    scalars = {optimizers.MAX_NORM: math.inf}
    rates: dict[str, float] = {}
    for index, group in enumerate(step.plan.groups):
        narrow = any(step.state.captured[name].dtype == torch.float16 for name in group.weights)
        rate = 2.0**4 if narrow else 2.0**30
        for key, value in group.rule.plain_descent(rate).items():
            scalars[optimizers.scalar_name(index, key)] = value
        sign = -1 if "maximize" in group.options else 1
        rates |= {name: sign * rate for name in group.weights if name in step.outline.updates}
    inputs = {name: torch.tensor(x, dtype=torch.float64, device=step.device) for name, x in scalars.items()}
    return inputs, rates


# Eager PyTorch


def in_eager(
    step: Step, batch: Batch, differentiate: bool, forward: Callable[..., Any] = eager.forward
) -> Outcome:
    """With the random draws of `compiled`. No history from before the step is run."""
    give_memory_back(step)
    captured = step.state.captured
    draws = same_draws(step.rehearsal_seed()) if step.exported.seed else nullcontext()
    # Assigning `.data` may give a tensor other strides. A compiled step keeps these.
    strides = {name: tensor.stride() for name, tensor in captured.items()}
    with Uninterrupted(), forks_held(), _restored(step), draws, torch.enable_grad(), step.alone():
        held = {name: captured[name] for name in step.autograd_inputs if name in captured}
        stand_ins = {id(x): x.detach().requires_grad_() for x in (*batch.requiring_grad(), *held.values())}
        cut = batch.mapped(lambda x: stand_ins.get(id(x), x))
        ends = {name: stand_ins[id(x)] for name, x in (held | _given_ends(step, batch)).items()}
        arguments = cut.arguments(step.device, copy=bool(step.written_leaves))
        with _Substituting({id(x): stand_ins[id(x)] for x in held.values()}) if held else nullcontext():
            result = forward(step.config, step.mode, arguments)
        outcome = Outcome([])
        if differentiate:
            give_memory_back(step)
            _differentiate(step, eager.loss_of(result), ends, strides, outcome)
        leaves = trees.flatten(eager.detached(result))[0]
        outcome.results = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]
        for name in _written(step):
            outcome.written[name] = sketch(_laid_out(captured[name], strides[name]))
            outcome.counts[name] = captured[name].numel()
        outcome.written |= {name: captured[name].detach().clone() for name in step.resized}
    return outcome


def _given_ends(step: Step, batch: Batch) -> dict[str, torch.Tensor]:
    """The batch's tensors that the step should let a gradient out to, by their inputs."""
    wanted = set() if step.config.standalone else set(map(id, batch.requiring_grad()))
    leaves = dict(enumerate(batch.leaves))  # further positions are those of numbers
    return {name: leaves[i] for name, i in step.exported.fed.items() if id(leaves.get(i)) in wanted}


class _Substituting(TorchFunctionMode):
    """Gives each torch function a stand-in in place of each tensor that has one, by its `id`."""

    def __init__(self, stand_ins: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = trees.flatten((args, kwargs or {}))
        args, kwargs = trees.unflatten(structure, [self._stand_ins.get(id(x), x) for x in leaves])
        return function(*args, **kwargs)


def _differentiate(
    step: Step,
    loss: torch.Tensor,
    ends: Mapping[str, torch.Tensor],
    strides: Mapping[str, tuple[int, ...]],
    outcome: Outcome,
) -> None:
    """Each gradient is sketched and freed as soon as it is complete. `ends` stand for the inputs."""
    trained = step.config.trained()
    names = {id(x): f"parameter {i}" for i, x in enumerate(trained)}
    names |= {id(x): name for name, x in (step.state.captured | dict(ends)).items()}
    found: dict[str, torch.Tensor] = {}

    def take(leaf: torch.Tensor, *gradients: Any) -> None:
        if (gradient := leaf.grad) is not None:
            name, leaf.grad = names[id(leaf)], None
            is_laid_out = name in strides and not gradient.is_sparse
            found[name] = sketch(_laid_out(gradient, strides[name]) if is_laid_out else gradient)
            outcome.counts[name] = gradient.numel()

    receivers = {id(x): x for x in (*trained, *ends.values()) if not torch.nn.parameter.is_lazy(x)}
    with ExitStack() as hooks, eager.without_autocast(loss.device):
        for node in history([loss]):
            if id(getattr(node, "variable", None)) in receivers:
                hooks.enter_context(node.register_hook(functools.partial(take, node.variable)))
        if receivers:
            # A custom Function takes its operands past `_Substituting`, and their history must not be freed.
            is_kept = not step.state.captured.keys().isdisjoint(ends)
            loss.backward(inputs=list(receivers.values()), retain_graph=is_kept)
    if id(loss) in receivers:
        take(loss)
    outcome.gradients = {name: found[name] for name in names.values() if name in found}


def _laid_out(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Its numbers, in the order that they would have in memory with these strides."""
    tensor = tensor.detach()
    if tensor.stride() != strides and tensor.dim() == len(strides):
        tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    return in_memory_order(tensor)


@contextmanager
def _restored(step: Step) -> Iterator[None]:
    """Inside, no parameter has a `.grad`. Afterwards those, and all that the objective writes, are back."""
    captured = step.state.captured
    leaves = [x for x in (*step.config.parameters(), *captured.values()) if x.is_leaf]
    gradients = {x: x.grad for x in leaves}
    written = [captured[name] for name in _written(step)]
    try:
        with undoing(step.effects), preserved(list(captured.values()), written):
            for name in step.resized:
                captured[name].data = captured[name].data.clone()
            for parameter in gradients:
                parameter.grad = None
            yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        torch.clear_autocast_cache()


@contextmanager
def preserved(tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> Iterator[None]:
    """Afterwards each of `tensors` has its own memory again, and those that were `written` their values."""
    memories = [tensor.data for tensor in tensors]
    without_history = [tensor for tensor in written if not tensor.requires_grad]
    try:
        with memory.set_aside(written):
            yield
    finally:
        for tensor, own in zip(tensors, memories):
            if tensor.dtype != own.dtype or not tensor.is_set_to(own):
                tensor.data = own
        forget_history(without_history)


def forget_history(tensors: Sequence[torch.Tensor]) -> None:
    """A write in eager PyTorch may have given them one."""
    for tensor in map(root_of, tensors):
        if tensor.grad_fn is not None:
            tensor.detach_()
