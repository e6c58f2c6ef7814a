"""A whole step that runs without this package: as standard ONNX, or as a C library."""

from dataclasses import replace
from pathlib import Path

import torch

from .binding.batches import Batch
from .cases import Cases, Fallback
from .config import Config, Mode
from .errors import UnsupportedError
from .frontend.graph_to_onnx import write_onnx
from .graph import ops, optimizers
from .graph.ir import Graph, substitute
from .runtime import Step

FORMATS = ("onnx", "c")


def export_step(config: Config, mode: Mode, path: Path, batch: Batch, format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"format must be 'onnx' or 'c', not {format!r}")
    step = _interpreted(config, mode, batch)
    if mode.differentiates and step.plan is None:
        name = type(config.optimizer).__name__
        raise UnsupportedError(f"the step cannot be exported, because {name} runs its own step in torch")
    graph, tensors = _standalone(step)
    if format == "onnx":
        write_onnx(path, graph, tensors)
        return
    from .backends.standalone import write_library

    args, kwargs = batch.arguments()
    inputs = Batch(args if config.loss_func is None else args[:-1], kwargs)
    predict, constants = _standalone(_interpreted(config, Mode.PREDICT, inputs))
    rates = [optimizers.scalar_name(i, "lr") for i in range(len(step.plan.groups) if step.plan else 0)]
    write_library(path, graph, predict, constants | tensors, [name for name in rates if name in tensors])


def _interpreted(config: Config, mode: Mode, batch: Batch) -> Step:
    """A verified step that leaves no mark on the Trainer."""
    private = replace(config, engine="reference", workdir=None, compilations=[])
    case = Cases(private, mode).verified(batch)
    if isinstance(case, Fallback):
        raise case.refuse()
    return case


def _standalone(step: Step) -> tuple[Graph, dict[str, torch.Tensor]]:
    """The graph with all state as inputs, in `state_dict` layout, and the current value of each."""
    graph = step.graph
    tensors = {name: x.detach() for name, x in (step.bound | step.held).items()}
    if step.config.flags.training_mode:
        named = step.config.named_tensors()
        used = set(map(id, step.captured.values()))
        tensors |= {name: x.detach() for name, x in named.items() if id(x) not in used}
    inputs, updates, views = dict(graph.inputs), dict(graph.updates), {}
    for name, tensor in tensors.items():
        inputs[name] = ops.placeholder(name, tensor.shape, tensor.dtype)
        if name in graph.inputs and not tensor.is_contiguous():
            order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
            views[graph.inputs[name]] = ops.permute(inputs[name], order)
            if name in updates:
                updates[name] = ops.permute(updates[name], ops.inverse(order))
    graph = replace(graph, inputs=inputs, updates=updates)
    return graph.with_roots(substitute(graph.roots, views)), {k: x.contiguous() for k, x in tensors.items()}
