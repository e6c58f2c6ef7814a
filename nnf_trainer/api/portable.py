"""Graphs that carry all their state with them, so that they can run without this package."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from ..binding.batches import Batch
from ..binding.config import Config, Mode
from ..binding.gradients import Gradients
from ..binding.names import escaped, unescaped
from ..errors import UnsupportedError
from ..frontend.tracing.captures import in_memory_order
from ..graph import ops, optimizers
from ..graph.ir import Check, Graph, apply, substitute, toposort
from ..runtime import Step
from ..step.fallback import Fallback
from ..step.finding import Finder, Record
from .discovery import Holdings

Tensors = dict[str, torch.Tensor]
_Value = TypeVar("_Value")


def interpreted(config: Config, mode: Mode, batch: Batch) -> tuple[Step, list[nn.Module]]:
    """A verified step that leaves no mark on the Trainer, and the modules that it calls."""
    private = replace(config, engine="reference", workdir=None, standalone=True)
    finder = Finder(private, mode, Record(Gradients(private)), None)
    case = finder.verified(batch)
    if isinstance(case, Fallback):
        raise case.refuse()
    if case.carried:
        raise UnsupportedError(f"the step cannot be exported: it carries {case.carried[0]} by assignment")
    return case, list(finder.modules)


def holdings_of(step: Step, called: Iterable[nn.Module]) -> Holdings:
    """What the model and the loss use, where those are plain callables."""
    named = set(map(id, step.config.named_tensors().values()))
    unnamed = [x for x in step.state.captured.values() if id(x) not in named]
    roots = step.config.roots.values()
    inside = set(step.config.modules().modules())
    outside = sorted((x for x in called if x not in inside), key=lambda x: _first_use(x, unnamed))
    return Holdings([x for x in roots if not isinstance(x, nn.Module)], outside, unnamed)


def _first_use(module: nn.Module, tensors: Sequence[torch.Tensor]) -> int:
    own = set(map(id, module.state_dict(keep_vars=True).values()))
    return next((i for i, x in enumerate(tensors) if id(x) in own), len(tensors))


def found_names(step: Step, holdings: Holdings, tensors: Collection[str]) -> dict[str, str]:
    """New names for the `tensors` that the tracer could only number, and for their optimizer state."""
    found = holdings.names(prefixed=isinstance(step.config.model, nn.Module))
    named = step.config.named_tensors()
    new: dict[str, str] = {}
    taken = set(tensors)
    for name, tensor in step.state.captured.items():
        if name not in named and id(tensor) in found and (wanted := escaped(found[id(tensor)])) not in taken:
            new[name] = wanted
            taken.add(wanted)
    return _with_optimizer_state(new, tensors)


def step_graph(step: Step) -> tuple[Graph, Tensors]:
    """The step's graph, and the current value of each input that is not part of the batch."""
    return _with_running_seed(*_with_state_inputs(step, step))


def _checking_premises(step: Step, training: Step) -> Graph:
    """The step's graph, which checks what Python read of tensors, since whoever runs it may load others.

    It has only the branch that Python took. So it is refused if `training` changes one of those tensors.
    """
    graph, premises, captured = step.graph, step.exported.early_guesses, step.state.captured
    if premises is None:
        return graph
    changed = {id(x) for name, x in training.state.captured.items() if name in training.graph.updates}
    for name in premises.graph.inputs:
        if id(captured[name]) in changed:
            raise UnsupportedError(
                f"the step cannot be exported: Python branches on the value of {unescaped(name)}, which the "
                "step changes, and an export has only one branch. Choose with torch.where"
            )
    frozen = {
        x: ops.constant(in_memory_order(captured[name].detach()))
        for name, x in premises.graph.inputs.items()
        if name not in graph.inputs
    }
    checks = []
    for value, expected in zip(premises.graph.outputs.values(), premises.expected):
        names = ", ".join(unescaped(x.attrs["name"]) for x in toposort([value]) if x.op == "input")
        differs = ~apply("eq", substitute([value], frozen)[0], ops.constant(expected))
        holds = apply("eq", ops.reduce("sum", ops.cast(differs, torch.int32), keepdims=False), 0)
        checks.append(Check(holds, ValueError, f"the step was exported for another value of {names}"))
    return replace(graph, checks=(*checks, *graph.checks))


def _with_state_inputs(step: Step, training: Step) -> tuple[Graph, Tensors]:
    """The graph with all state as inputs, in `state_dict` layout, and the current value of each."""
    graph = _checking_premises(step, training)
    tensors = {name: x.detach() for name, x in (step.state.bound | step.state.held).items()}
    if step.config.flags.training_mode:
        named = step.config.named_tensors()
        used = set(map(id, step.state.captured.values()))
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


def prediction_graph(step: Step, holdings: Holdings, batch: Batch) -> tuple[Graph, Tensors]:
    """The model in eval mode, with the names that `step` has for the tensors that both use."""
    config, (args, kwargs) = step.config, batch.arguments()
    with config.in_eval_mode(holdings.modules):
        prediction, _ = interpreted(
            config, Mode.PREDICT, Batch(args[:-1] if config.loss_func is not None else args, kwargs)
        )
    graph, tensors = _with_state_inputs(prediction, step)
    shared = {id(x): name for name, x in (config.named_tensors() | step.state.captured).items()}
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
