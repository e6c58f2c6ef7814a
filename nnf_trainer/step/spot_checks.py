"""Looks, now and then, for a fault of ours: a stale value that the guards have missed, or a wrong kernel.

The step's results and gradients are compared with eager's. A small difference may be only rounding, so a
second trace decides: the model comes out the same unless something that the objective reads has changed.
"""

import itertools
import math
import reprlib
from dataclasses import replace

import onnx

from ..binding.batches import Batch
from ..frontend.exporter import Exported
from ..guards.retrace import trace
from ..onnx_io.element_types import to_torch
from .checked import CheckedStep
from .verification import Comparison

# The shares of verification's tight bound past which a difference gets a trace. A false alarm costs no more.
_SUSPICIOUS_VALUE = 0.02
_SUSPICIOUS_GRADIENT = 0.25
_GROWTH = 4  # over a difference that was harmless


def is_suspicious(step: CheckedStep, comparison: Comparison) -> bool:
    """Whether the step is further from eager on this batch than it has ever been found to be harmlessly."""
    values, gradients = comparison.worst_shares()
    is_further = values > max(_SUSPICIOUS_VALUE, _GROWTH * step.value_rounding)
    is_further |= gradients > max(_SUSPICIOUS_GRADIENT, _GROWTH * step.gradient_rounding)
    if is_further:
        note_rounding(step, comparison)
    return is_further


def note_rounding(step: CheckedStep, comparison: Comparison) -> None:
    values, gradients = (x if math.isfinite(x) else 0.0 for x in comparison.worst_shares())
    step.value_rounding = max(step.value_rounding, values)
    step.gradient_rounding = max(step.gradient_rounding, gradients)


def what_went_stale(step: CheckedStep, batch: Batch) -> str | None:
    dynamism = step.exported.dynamism and replace(step.exported.dynamism, seed=step.rehearsal_seed())
    objective = step.config.objective(step.mode, batch.objects(), dynamism)
    fresh = trace(objective, batch.arguments(), lambda module: None, step.variant.moving).outcome
    if not isinstance(fresh, Exported):
        return f"it can no longer be traced: {fresh}"
    if not _takes_the_same_way(step.exported, fresh):
        return None
    for name, tensor in fresh.captured.items():
        if step.state.captured.get(name) is not tensor:
            return f"it uses another tensor as {name}"
    if repr(fresh.leaves) != repr(step.exported.leaves):
        return "it returns another Python value"
    return _difference(step.exported.model.graph, fresh.model.graph)


def _takes_the_same_way(old: Exported, new: Exported) -> bool:
    """Another batch may be traced a little differently, though the old trace serves it too."""
    if not (old.dynamism and new.dynamism and (old.guesses or old.dynamism.ranges)):
        return True
    return (old.guesses, old.dynamism.ranges, len(old.script)) == (
        new.guesses,
        new.dynamism.ranges,
        len(new.script),
    )


def _difference(old: onnx.GraphProto, new: onnx.GraphProto) -> str | None:
    if old == new:
        return None
    before, after = ({tensor.name: tensor for tensor in graph.initializer} for graph in (old, new))
    for was, now in itertools.zip_longest(old.node, new.node, fillvalue=onnx.NodeProto()):
        module = next((entry.value for entry in now.metadata_props if entry.key == "module"), "")
        place = f"{now.op_type} in {module or 'the objective'}"
        if was.op_type != now.op_type or was.attribute != now.attribute:
            return f"its operators differ, from {place} on"
        for a, b in zip(was.input, now.input):
            if a in before and b in after and before[a].raw_data != after[b].raw_data:
                return f"a constant of {place} changed from {_shown(before[a])} to {_shown(after[b])}"
    return "its operators are connected differently"


def _shown(tensor: onnx.TensorProto) -> str:
    values = to_torch(tensor)
    return f"{values.item():.6g}" if values.numel() == 1 else reprlib.repr(values.flatten()[:8].tolist())
