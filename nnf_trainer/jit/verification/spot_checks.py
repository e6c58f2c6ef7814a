"""Looks, now and then, for a fault of ours: a stale value that the guards have missed, or a wrong kernel.

The program's results and gradients are compared with eager's. A small difference may be only rounding, so a
second trace decides: the model comes out the same unless something that the objective reads has changed.
"""

import itertools
import math
import reprlib
from dataclasses import replace

import onnx

from ...binding.batches import Batch
from ...frontend.exporter import Exported
from ...guards.retrace import trace
from ...onnx_io.element_types import to_torch
from ...runtime import BoundProgram
from .comparison import Comparison

# The shares of verification's tight bound past which a difference gets a trace. A false alarm costs no more.
_SUSPICIOUS_VALUE = 0.02
_SUSPICIOUS_GRADIENT = 0.25
_GROWTH = 4  # over a difference that was harmless


class Rounding:
    """The largest errors of one program that were found to be harmless, as shares of the tight bound."""

    def __init__(self) -> None:
        self._values, self._gradients = 0.0, 0.0

    def note(self, comparison: Comparison) -> None:
        values, gradients = (x if math.isfinite(x) else 0.0 for x in comparison.worst_shares())
        self._values, self._gradients = max(self._values, values), max(self._gradients, gradients)

    def is_exceeded_by(self, comparison: Comparison) -> bool:
        """If it is, the comparison is noted, so that one harmless error costs only one trace."""
        values, gradients = comparison.worst_shares()
        is_further = values > max(_SUSPICIOUS_VALUE, _GROWTH * self._values)
        is_further |= gradients > max(_SUSPICIOUS_GRADIENT, _GROWTH * self._gradients)
        if is_further:
            self.note(comparison)
        return is_further


def what_went_stale(program: BoundProgram, batch: Batch) -> str | None:
    dynamism = program.exported.dynamism and replace(program.exported.dynamism, seed=program.dry_run_seed())
    objective = program.target.objective(batch.objects(), dynamism)
    fresh = trace(objective, batch.arguments(), lambda module: None, program.variant.number_inputs).outcome
    if not isinstance(fresh, Exported):
        return f"it can no longer be traced: {fresh}"
    if not _takes_the_same_way(program.exported, fresh):
        return None
    for name, tensor in fresh.captured.items():
        if program.state.captured.get(name) is not tensor:
            return f"it uses another tensor as {name}"
    if repr(fresh.leaves) != repr(program.exported.leaves):
        return "it returns another Python value"
    return _difference(program.exported.model.graph, fresh.model.graph)


def _takes_the_same_way(old: Exported, new: Exported) -> bool:
    """Another batch may be traced a little differently, though the old trace serves it too."""
    if not (old.dynamism and new.dynamism and (old.guesses or old.dynamism.ranges)):
        return True
    has_same_ranges = old.dynamism.ranges == new.dynamism.ranges
    return has_same_ranges and old.guesses == new.guesses and len(old.script) == len(new.script)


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
