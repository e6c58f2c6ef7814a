"""Dry runs: a program, compiled or in eager PyTorch, that leaves no mark and gives its values by name."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...backends.cpu import workspace
from ...binding.batches import Batch
from ...binding.target import JitTarget
from ...frontend.autograd.grads import After, Before, gradient_name
from ...frontend.eager_draws import same_draws_but
from ...frontend.tracing.captures import in_memory_order
from ...graph import optimizers
from ...graph.outline import Census
from ...guards.watch import StopObjective
from ...guards.writes.effects import undoing
from ...onnx_io import collectives
from ...runtime import BoundProgram, WrongGuessError, is_users
from ...support import memory, trees
from ...support.interrupts import Uninterrupted
from ...support.process import forks_held
from .. import eager
from .differences import Outcome
from .restoring import Rollback
from .sketches import sketch

_WORTH_TRIMMING = 1 << 22  # elements in a step. With fewer, giving memory back takes longer than a check


def give_memory_back(census: Census) -> None:
    """The program's arena and eager's heap cannot use each other's free memory, nor all of their own."""
    if census.elements >= _WORTH_TRIMMING:
        workspace.release_idle()
        memory.trim_heap()


# The program


def compiled(program: BoundProgram, batch: Batch, differentiate: bool) -> Outcome:
    give_memory_back(program.outline.census)
    scalars, rates = _plain_descent(program) if differentiate else ({}, {})
    with on_scratch(program, scalars) as scratch:
        grads = program.state.grads
        for name in _moments(program) if rates else map(gradient_name, grads.added_to if grads else ()):
            scratch[name].zero_()
        try:
            outputs = program.executable(program.dry_run_inputs(batch))
            program.executable.wait()
        except Exception as error:
            if program.guesses and not is_users(error):
                raise WrongGuessError(program) from error
            raise
        inputs = functools.partial(_input_afterwards, program, batch, scratch, outputs)
        outcome = Outcome(trees.flatten(program.result(outputs, inputs))[0])
        outcome.written = {x: sketch(scratch[x]) for x in _written(program) if not _is_moved(program, x)}
        outcome.descended = {name: (sketch(scratch[name]), rate) for name, rate in rates.items()}
        left = grads.left() if grads and (differentiate or program.target.function.is_step) else ()
        outcome.gradients = {name: sketch(scratch[gradient_name(name)]) for name in left}
    outcome.gradients |= (
        {name: sketch(x) for name, x in grads.of_batch(batch.leaves, outputs).items()} if grads else {}
    )
    outcome.written |= {name: outputs[position] for name, position in program.resized.items()}
    for name in program.gradients if differentiate else ():
        is_laid_out = name in program.state.captured and name not in program.sparse
        gradient = (
            outputs[program.gradients[name]] if is_laid_out else program.gradient(name, batch.leaves, outputs)
        )
        outcome.gradients[name] = sketch(gradient)
    return outcome


def _input_afterwards(
    program: BoundProgram,
    batch: Batch,
    scratch: Mapping[str, torch.Tensor],
    outputs: Sequence[torch.Tensor],
    key: int | str,
) -> torch.Tensor:
    """What the user's tensor would hold, had the run been a real one."""
    if isinstance(key, int):
        given, written = batch.leaves[key].detach(), program.written_leaves.get(key)
        return given if written is None else torch.empty_like(given).copy_(outputs[written])
    if key in program.resized:
        return outputs[program.resized[key]]
    given = program.state.captured[key].detach()
    if key not in program.outline.updates:
        return given
    return scratch[key].clone().as_strided(given.shape, given.stride())


@contextmanager
def on_scratch(
    program: BoundProgram, overrides: Mapping[str, torch.Tensor]
) -> Iterator[dict[str, torch.Tensor]]:
    """Inside, the executable reads `overrides`, and what it writes does not last.

    It writes to copies of the weights, which another thread may be reading. Those take no more memory than
    eager's dense gradients. Eager has no room for a copy of any other large tensor, so those are borrowed.
    """
    bound, sparse = program.state.bound, program.exported.sparse
    weights = set(program.exported.trained).difference(sparse)
    writes = {name: bound[name].data for name in program.outline.updates}
    borrowed = {name: x for name, x in writes.items() if name not in weights and memory.can_be_borrowed(x)}
    with (
        Uninterrupted(),
        forks_held(),
        program.alone(),
        torch.autocast(program.device.type, enabled=False),
        memory.set_aside(list(borrowed.values())),
    ):
        copies = {name: x.clone() for name, x in writes.items() if name not in borrowed}
        scratch = bound | borrowed | copies | {name: x for name, x in overrides.items() if name in bound}
        with program.executable.dry_running(scratch, bound):
            yield scratch


def _moments(program: BoundProgram) -> set[str]:
    return program.outline.updates.keys() - program.state.captured.keys()


def _written(program: BoundProgram) -> list[str]:
    return [name for name in program.exported.updates if name in program.state.captured]


def _is_moved(program: BoundProgram, name: str) -> bool:
    """Whether the program's own optimizer updates this tensor."""
    return program.plan is not None and any(name in group.weights for group in program.plan.groups)


def _plain_descent(program: BoundProgram) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """Inputs under which, from zero moments, each weight moves by a large multiple of its gradient.

    Also those multiples.
    """
    if program.plan is None:
        return {}, {}
    scalars = {optimizers.MAX_NORM: math.inf}
    rates: dict[str, float] = {}
    for index, group in enumerate(program.plan.groups):
        narrow = any(program.state.captured[name].dtype == torch.float16 for name in group.weights)
        rate = 2.0**4 if narrow else 2.0**30
        for key, value in group.rule.plain_descent(rate).items():
            scalars[optimizers.scalar_name(index, key)] = value
        sign = -1 if "maximize" in group.options else 1
        rates |= {name: sign * rate for name in group.weights if name in program.outline.updates}
    inputs = {
        name: torch.tensor(x, dtype=torch.float64, device=program.device) for name, x in scalars.items()
    }
    return inputs, rates


# Eager PyTorch


def in_eager(program: BoundProgram, batch: Batch, differentiate: bool, may_branch: bool = False) -> Outcome:
    """With the random draws of `compiled`. No history from before the step is run.

    `may_branch` says that Python may take a way that was not traced, and so write to anything.
    """
    give_memory_back(program.outline.census)
    captured = program.state.captured
    undrawn = program.executable.library_streams
    draws = same_draws_but(program.dry_run_seed(), undrawn) if program.exported.seed else nullcontext()
    # Assigning `.data` may give a tensor other strides. A program keeps these.
    strides = {name: tensor.stride() for name, tensor in captured.items()}
    with (
        Uninterrupted(),
        forks_held(),
        _rollback(program) as rollback,
        draws,
        _grad_mode(program.target),
        program.alone(),
    ):
        held = {name: captured[name] for name in program.autograd_inputs if name in captured}
        substitutes = {id(x): x.detach().requires_grad_() for x in (*batch.requiring_grad(), *held.values())}
        cut = (
            _isolated(batch)
            if program.target.function.is_step
            else batch.mapped(lambda x: substitutes.get(id(x), x))
        )
        inputs = {
            name: substitutes[id(x)] for name, x in (held | _inputs_needing_grad(program, batch)).items()
        }
        arguments = cut.arguments(
            program.target.function.device_of_batch(),
            copy=bool(program.written_leaves) and not program.target.function.is_step,
        )
        with _Substituting({id(x): substitutes[id(x)] for x in held.values()}) if held else nullcontext():
            function = program.target.function
            result = rollback.run(function, arguments) if may_branch else function.run_eagerly(arguments)
        outcome = Outcome([])
        if differentiate:
            give_memory_back(program.outline.census)
            _differentiate(program, eager.loss_of(result), inputs, strides, outcome)
        if program.exported.grads:
            _read_grads(program, cut, strides, outcome)
        leaves = trees.flatten(eager.detached(result))[0]
        outcome.results = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]
        for name in _written(program):
            outcome.written[name] = sketch(_laid_out(captured[name], strides[name]))
            outcome.counts[name] = captured[name].numel()
        outcome.written |= {name: captured[name].detach().clone() for name in program.resized}
    return outcome


def _grad_mode(target: JitTarget) -> AbstractContextManager[Any]:
    return nullcontext() if target.function.is_step else torch.enable_grad()


def _isolated(batch: Batch) -> Batch:
    """Copies for a step function, which may change its arguments' numbers, flags and gradients."""
    return batch.mapped(lambda x: x.detach().clone().requires_grad_(x.requires_grad))


def _read_grads(
    program: BoundProgram, batch: Batch, strides: Mapping[str, tuple[int, ...]], outcome: Outcome
) -> None:
    """Notes what a step function has left in each `.grad` that its trace did not leave alone."""
    assert program.state.grads is not None
    left = program.state.grads.left()
    for name, use in program.exported.grads.items():
        is_untouched = use.before is Before.TENSOR and use.after is After.SAME and name not in left
        if not is_untouched and (gradient := program.tensor(name, batch.leaves).grad) is not None:
            laid_out = _laid_out(gradient, strides[name]) if name in strides else gradient.detach()
            outcome.gradients[name], outcome.counts[name] = sketch(laid_out), gradient.numel()


def _inputs_needing_grad(program: BoundProgram, batch: Batch) -> dict[str, torch.Tensor]:
    """The batch's tensors that should get a gradient, by the names of their inputs."""
    wanted = set() if program.target.standalone else set(map(id, batch.requiring_grad()))
    leaves = dict(enumerate(batch.leaves))  # further positions are those of numbers
    return {name: leaves[i] for name, i in program.exported.fed.items() if id(leaves.get(i)) in wanted}


class _Substituting(TorchFunctionMode):
    """Replaces tensors, by their `id`, among the arguments of every torch function."""

    def __init__(self, substitutes: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._substitutes = substitutes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = trees.flatten((args, kwargs or {}))
        args, kwargs = trees.unflatten(structure, [self._substitutes.get(id(x), x) for x in leaves])
        return function(*args, **kwargs)


def _differentiate(
    program: BoundProgram,
    loss: torch.Tensor,
    inputs: Mapping[str, torch.Tensor],
    strides: Mapping[str, tuple[int, ...]],
    outcome: Outcome,
) -> None:
    """Each gradient is sketched and freed once it is complete. `inputs` get one too."""
    trained = program.target.trained()
    names = {id(x): f"parameter {i}" for i, x in enumerate(trained)}
    names |= {id(x): name for name, x in (program.state.captured | dict(inputs)).items()}
    found: dict[str, torch.Tensor] = {}

    def take(leaf: torch.Tensor, *gradients: Any) -> None:
        if (gradient := leaf.grad) is not None:
            name, leaf.grad = names[id(leaf)], None
            is_laid_out = name in strides and not gradient.is_sparse
            found[name] = sketch(_laid_out(gradient, strides[name]) if is_laid_out else gradient)
            outcome.counts[name] = gradient.numel()

    receivers = {id(x): x for x in (*trained, *inputs.values()) if not torch.nn.parameter.is_lazy(x)}
    with ExitStack() as hooks, eager.without_autocast(loss.device):
        for node in eager.history([loss]):
            if id(getattr(node, "variable", None)) in receivers:
                hooks.enter_context(node.register_hook(functools.partial(take, node.variable)))
        if receivers:
            # A custom Function takes its operands past `_Substituting`, and their history must not be freed.
            is_kept = not program.state.captured.keys().isdisjoint(inputs)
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


def _rollback(program: BoundProgram) -> Rollback:
    """Keeps all that the trace saw the function write. Meanwhile no parameter has a `.grad`."""
    captured = program.state.captured
    with Rollback() as rollback:
        rollback.callback(torch.clear_autocast_cache)
        rollback.enter_context(undoing(program.effects))
        rollback.keep_memory(captured.values())
        rollback.keep_values([captured[name] for name in _written(program)])
        leaves = [x for x in (*program.target.parameters(), *captured.values()) if x.is_leaf]
        read = {id(captured[name]) for name, x in program.exported.grads.items() if x.before is Before.TENSOR}
        rollback.take_gradients(leaves, copied=read)
        rollback.keep_attribute("requires_grad", leaves if program.target.function.is_step else ())
        for name in program.resized:
            captured[name].data = captured[name].data.clone()
        return rollback.pop_all()


def raise_users_error(target: JitTarget, batch: Batch) -> None:
    """If eager PyTorch fails too, then the input is at fault, and eager's error is the clearer one."""
    with suppress(StopObjective), Rollback() as rollback:
        result = unseen_run(target, batch, rollback)
        if target.differentiates:
            eager.loss_of(result)


def unseen_run(target: JitTarget, batch: Batch, rollback: Rollback) -> Any:
    """Runs a function that has no trace in eager PyTorch. `rollback` will take back all that it does."""
    function, device = target.function, target.function.current_device()
    rollback.keep_generators([device])
    rollback.keep_memory([*target.parameters(), *function.modules().parameters()])
    with _grad_mode(target), collectives.alone(), forks_held():
        if function.is_step:
            return rollback.run(function, _isolated(batch).arguments())
        rollback.copy_buffers(function)
        return rollback.run(function, batch.arguments(function.device_of_batch(), copy=True))
