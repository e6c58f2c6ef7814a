"""The two ways out of the package: an objective as ONNX, and a whole step as ONNX or C (`Trainer.export`)."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .api import portable
from .api.weight_names import Holdings
from .backends.standalone import write_library
from .binding.batches import Batch
from .binding.target import JitTarget
from .errors import UnsupportedError
from .frontend.eager_draws import same_draws
from .frontend.exporter import Exported
from .frontend.objective import Objective
from .frontend.results import Output
from .frontend.tracing.captures import in_memory_order
from .graph import optimizers
from .guards.retrace import trace_unguarded
from .onnx_io.writer import write_onnx
from .runtime import BoundProgram
from .training.model import ModelAndLoss

__all__ = ["Exported", "Output", "export", "in_memory_order", "same_draws"]

FORMATS = ("onnx", "c")


def export(
    objective: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    device: torch.device,
    trained: Sequence[torch.Tensor] = (),
    names: Mapping[str, torch.Tensor] | None = None,
    modules: Mapping[str, nn.Module] | None = None,
    needs_loss: bool = True,
) -> Exported:
    """`objective(*args, **kwargs)` as an ONNX model, with no guards. Keywords are those of `Objective`."""
    described = Objective(
        objective, device, trained, needs_loss, standalone=True, names=names or {}, modules=modules or {}
    )
    return trace_unguarded(described, (tuple(args), dict(kwargs)))


def export_step(target: JitTarget, path: Path, batch: Batch, format: str) -> None:
    """What `Trainer.export` does."""
    if format not in FORMATS:
        raise ValueError(f"format must be 'onnx' or 'c', not {format!r}")
    program, called = portable.interpreted(target, batch)
    holdings = portable.holdings_of(program, called)
    if target.gradients and program.plan is None:
        name = target.gradients.optimizers
        raise UnsupportedError(f"the step cannot be exported, because {name} runs its own step in torch")
    if format == "onnx":
        _write_model(path, program, holdings)
    else:
        _write_library(path, program, holdings, batch)


def _write_model(path: Path, program: BoundProgram, holdings: Holdings) -> None:
    """Programs feed and fetch by our names, so those stay."""
    graph, tensors = portable.step_graph(program)
    names = _names(program, holdings, tensors, [*graph.inputs, *graph.outputs], ours_yield=False)
    write_onnx(path, portable.renamed_graph(graph, names), portable.renamed(tensors, names))


def _write_library(path: Path, program: BoundProgram, holdings: Holdings, batch: Batch) -> None:
    """Its weights are loaded from a `state_dict` and into one, so the user's names stay."""
    function = program.target.function
    assert isinstance(function, ModelAndLoss)
    graph, tensors = portable.step_graph(program)
    predict, more = portable.prediction_graph(program, function, holdings, batch)
    tensors, model = more | tensors, function.model
    names = _names(program, holdings, tensors, [*graph.inputs, *predict.inputs], ours_yield=True)
    rates = [optimizers.scalar_name(i, "lr") for i in range(len(program.plan.groups) if program.plan else 0)]
    trained = [names.get(name, name) for name in program.exported.trained]
    write_library(
        path,
        portable.renamed_graph(graph, names),
        portable.renamed_graph(predict, names),
        portable.renamed(tensors, names),
        rates=[names.get(name, name) for name in rates if name in tensors],
        required=model.state_dict() if isinstance(model, nn.Module) else trained,
        aliases={names[name]: name for name in portable.found_names(program, holdings, tensors)},
    )


def _names(
    program: BoundProgram,
    holdings: Holdings,
    tensors: Collection[str],
    others: Collection[str],
    ours_yield: bool,
) -> dict[str, str]:
    """The name in the file of each tensor that has another in the program."""
    found = portable.found_names(program, holdings, tensors)
    plain = portable.users_names([found.get(name, name) for name in tensors], others, ours_yield)
    return plain | {name: plain.get(new, new) for name, new in found.items()}
