"""The two ways out of the package: an objective as ONNX, and a whole step as ONNX or C (`Trainer.export`)."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .api import portable
from .api.discovery import Holdings
from .backends.standalone import write_library
from .binding.batches import Batch
from .binding.config import Config, Mode
from .errors import UnsupportedError
from .frontend import exporter
from .frontend.exporter import Exported, Output, same_draws
from .frontend.objective import Objective
from .frontend.scalars.symbolic_numbers import NumberInputs
from .frontend.tracing.captures import in_memory_order
from .graph import optimizers
from .onnx_io.writer import write_onnx
from .runtime import Step
from .support import trees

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
    floats = NumberInputs.floats_in(trees.flatten((args, kwargs))[0])
    try:
        return exporter.export(described, args, kwargs, floats)
    except Exception:
        if not floats.positions:
            raise
    # A float's stand-in may have been the cause.
    return exporter.export(described, args, kwargs, NumberInputs())


def export_step(config: Config, mode: Mode, path: Path, batch: Batch, format: str) -> None:
    """What `Trainer.export` does."""
    if format not in FORMATS:
        raise ValueError(f"format must be 'onnx' or 'c', not {format!r}")
    step, called = portable.interpreted(config, mode, batch)
    holdings = portable.holdings_of(step, called)
    if mode.differentiates and step.plan is None:
        name = config.optimizer_names()
        raise UnsupportedError(f"the step cannot be exported, because {name} runs its own step in torch")
    if format == "onnx":
        _write_model(path, step, holdings)
    else:
        _write_library(path, step, holdings, batch)


def _write_model(path: Path, step: Step, holdings: Holdings) -> None:
    """Programs feed and fetch by our names, so those stay."""
    graph, tensors = portable.step_graph(step)
    names = _names(step, holdings, tensors, [*graph.inputs, *graph.outputs], ours_yield=False)
    write_onnx(path, portable.renamed_graph(graph, names), portable.renamed(tensors, names))


def _write_library(path: Path, step: Step, holdings: Holdings, batch: Batch) -> None:
    """Its weights are loaded from a `state_dict` and into one, so the user's names stay."""
    (graph, tensors), (predict, more) = (
        portable.step_graph(step),
        portable.prediction_graph(step, holdings, batch),
    )
    tensors, model = more | tensors, step.config.model
    names = _names(step, holdings, tensors, [*graph.inputs, *predict.inputs], ours_yield=True)
    rates = [optimizers.scalar_name(i, "lr") for i in range(len(step.plan.groups) if step.plan else 0)]
    trained = [names.get(name, name) for name in step.exported.trained]
    write_library(
        path,
        portable.renamed_graph(graph, names),
        portable.renamed_graph(predict, names),
        portable.renamed(tensors, names),
        rates=[names.get(name, name) for name in rates if name in tensors],
        required=model.state_dict() if isinstance(model, nn.Module) else trained,
        aliases={names[name]: name for name in portable.found_names(step, holdings, tensors)},
    )


def _names(
    step: Step, holdings: Holdings, tensors: Collection[str], others: Collection[str], ours_yield: bool
) -> dict[str, str]:
    """The name in the file of each tensor that has another in the step."""
    found = portable.found_names(step, holdings, tensors)
    plain = portable.users_names([found.get(name, name) for name in tensors], others, ours_yield)
    return plain | {name: plain.get(new, new) for name, new in found.items()}
