"""Graphs that carry all their state with them, so that they can run without this package."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from ..binding.batches import Batch
from ..binding.gradients import Gradients
from ..binding.names import escaped, unescaped
from ..binding.target import JitTarget
from ..errors import UnsupportedError
from ..frontend.tracing.captures import in_memory_order
from ..graph import ops, optimizers
from ..graph.ir import Check, Graph, apply, substitute, toposort
from ..jit.fallback import Fallback, Record
from ..jit.specializer import Specializer
from ..runtime import BoundProgram
from ..training.model import ModelAndLoss
from .weight_names import Holdings

Tensors = dict[str, torch.Tensor]
_Value = TypeVar("_Value")


def interpreted(target: JitTarget, batch: Batch) -> tuple[BoundProgram, list[nn.Module]]:
    """A verified program that leaves no mark on the Trainer, and the modules that it calls."""
    options = replace(target.options, engine="reference", workdir=None)
    gradients = target.gradients and Gradients(target.gradients.optimizers)
    target = replace(target, options=options, gradients=gradients, averager=None, standalone=True)
    specializer = Specializer(target, Record())
    found = specializer.verified(batch)
    if isinstance(found, Fallback):
        raise found.refuse()
    if found.carried:
        raise UnsupportedError(f"the step cannot be exported: it carries {found.carried[0]} by assignment")
    return found, list(specializer.builder.modules)


def holdings_of(program: BoundProgram, called: Iterable[nn.Module]) -> Holdings:
    """What the model and the loss use, where those are plain callables."""
    function = program.target.function
    named = set(map(id, function.named_tensors().values()))
    unnamed = [x for x in program.state.captured.values() if id(x) not in named]
    inside = set(function.modules().modules())
    outside = sorted((x for x in called if x not in inside), key=lambda x: _first_use(x, unnamed))
    return Holdings([x for x in function.roots.values() if not isinstance(x, nn.Module)], outside, unnamed)


def _first_use(module: nn.Module, tensors: Sequence[torch.Tensor]) -> int:
    own = set(map(id, module.state_dict(keep_vars=True).values()))
    return next((i for i, x in enumerate(tensors) if id(x) in own), len(tensors))


def found_names(program: BoundProgram, holdings: Holdings, tensors: Collection[str]) -> dict[str, str]:
    """New names for the `tensors` that the tracer could only number, and for their optimizer state."""
    found = holdings.names(prefixed=program.target.function.is_module)
    named = program.target.function.named_tensors()
    new: dict[str, str] = {}
    taken = set(tensors)
    for name, tensor in program.state.captured.items():
        if name not in named and id(tensor) in found and (wanted := escaped(found[id(tensor)])) not in taken:
            new[name] = wanted
            taken.add(wanted)
    return _with_optimizer_state(new, tensors)


def step_graph(program: BoundProgram) -> tuple[Graph, Tensors]:
    """The step's graph, and the current value of each input that is not part of the batch."""
    return _with_running_seed(*_with_state_inputs(program, program))


def _checking_early_guesses(program: BoundProgram, training: BoundProgram) -> Graph:
    """The step's graph, which checks what Python read of tensors, since whoever runs it may load others.

    It has only the branch that Python took. So it is refused if `training` changes one of those tensors.
    """
    graph, guesses, captured = program.graph, program.exported.early_guesses, program.state.captured
    if guesses is None:
        return graph
    changed = {id(x) for name, x in training.state.captured.items() if name in training.graph.updates}
    for name in guesses.graph.inputs:
        if id(captured[name]) in changed:
            raise UnsupportedError(
                f"the step cannot be exported: Python branches on the value of {unescaped(name)}, which the "
                "step changes, and an export has only one branch. Choose with torch.where"
            )
    frozen = {
        x: ops.constant(in_memory_order(captured[name].detach()))
        for name, x in guesses.graph.inputs.items()
        if name not in graph.inputs
    }
    checks = []
    for value, expected in zip(guesses.graph.outputs.values(), guesses.expected):
        names = ", ".join(unescaped(x.attrs["name"]) for x in toposort([value]) if x.op == "input")
        differs = ~apply("eq", substitute([value], frozen)[0], ops.constant(expected))
        holds = apply("eq", ops.reduce("sum", ops.cast(differs, torch.int32), keepdims=False), 0)
        checks.append(Check(holds, ValueError, f"the step was exported for another value of {names}"))
    return replace(graph, checks=(*checks, *graph.checks))


def _with_state_inputs(program: BoundProgram, training: BoundProgram) -> tuple[Graph, Tensors]:
    """The graph with all state as inputs, in `state_dict` layout, and the current value of each."""
    graph = _checking_early_guesses(program, training)
    tensors = {name: x.detach() for name, x in (program.state.bound | program.state.held).items()}
    if program.target.options.flags.training_mode:
        named = program.target.function.named_tensors()
        used = set(map(id, program.state.captured.values()))
        tensors |= {name: x.detach() for name, x in named.items() if id(x) not in used}
    inputs, updates, views = dict(graph.inputs), dict(graph.updates), {}
    for name, tensor in tensors.items():
        inputs[name] = ops.placeholder(name, tensor.shape, tensor.dtype)
        if name in graph.inputs and not tensor.is_contiguous():
            order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
            views[graph.inputs[name]] = ops.permute(inputs[name], order)
            if name in updates:
                updates[name] = ops.permute(updates[name], ops.inverse(order))
    graph = replace(graph, inputs=inputs, updates=updates)
    return graph.with_roots(substitute(graph.roots, views)), {k: x.contiguous() for k, x in tensors.items()}


def prediction_graph(
    program: BoundProgram, model: ModelAndLoss, holdings: Holdings, batch: Batch
) -> tuple[Graph, Tensors]:
    """The model in eval mode, with the names that `program` has for the tensors that both use."""
    args, kwargs = batch.arguments()
    target = JitTarget("predict", replace(model, applies_loss=False), program.target.options)
    with model.in_eval_mode(holdings.modules):
        prediction, _ = interpreted(target, Batch(args[:-1] if model.loss_func is not None else args, kwargs))
    graph, tensors = _with_state_inputs(prediction, program)
    shared = {id(x): name for name, x in (model.named_tensors() | program.state.captured).items()}
    names = {name: shared.get(id(x), f"predict.{name}") for name, x in prediction.state.captured.items()}
    return _with_running_seed(renamed_graph(graph, names), renamed(tensors, names))


def users_names(tensors: Collection[str], others: Collection[str], ours_yield: bool) -> dict[str, str]:
    """New names that undo `names.escaped`, among `tensors` and the `others` that a file uses.

    Where the user's name is also one of ours, either ours gives way, or theirs stays escaped.
    """
    wanted = {name: unescaped(name) for name in sorted(tensors, key=len) if unescaped(name) != name}
    taken = {*tensors, *others}
    new: dict[str, str] = {}
    for name, plain in wanted.items():
        is_ours = plain in taken and plain not in new
        if is_ours and not ours_yield:
            continue
        if is_ours:
            new[plain] = f"nnf_trainer.{plain}"
        new[name] = plain
    return _with_optimizer_state(new, tensors)


def _with_optimizer_state(weights: Mapping[str, str], tensors: Collection[str]) -> dict[str, str]:
    """The new names of `weights`, and those that follow for their optimizer state among `tensors`."""
    new = dict(weights)
    for name in tensors:
        weight, _, key = name.removeprefix(optimizers.STATE).rpartition(".")
        if name.startswith(optimizers.STATE) and weight in new:
            new[name] = optimizers.state_name(new[weight], key)
    return new


def renamed(values: Mapping[str, _Value], names: Mapping[str, str]) -> dict[str, _Value]:
    return {names.get(name, name): x for name, x in values.items()}


def renamed_graph(graph: Graph, names: Mapping[str, str]) -> Graph:
    inputs = {
        name: ops.placeholder(name, x.shape, x.dtype) for name, x in renamed(graph.inputs, names).items()
    }
    graph = graph.with_roots(substitute(graph.roots, dict(zip(graph.inputs.values(), inputs.values()))))
    return replace(graph, inputs=inputs, updates=renamed(graph.updates, names))


def _with_running_seed(graph: Graph, tensors: Tensors) -> tuple[Graph, Tensors]:
    """With no generator to draw from, the seed is state. It starts from torch's, which is left as it was."""
    if "seed" not in graph.inputs:
        return graph, tensors
    generator = torch.default_generator.clone_state()
    seed = torch.empty(2, dtype=torch.int32, device="cpu").random_(generator=generator)
    updates = {**graph.updates, "seed": graph.inputs["seed"] + 1}
    return replace(graph, updates=updates), {**tensors, "seed": seed}
