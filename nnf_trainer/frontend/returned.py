"""Takes apart what an objective has returned: into the model's outputs, and how Python is to get the rest."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from ..errors import UnsupportedError
from ..onnx_io.values import Value
from ..support import trees
from .aliased_results import alias_of_input
from .objective import Objective
from .padding.mode import Padder
from .results import Computed, HostNumber, InputTensor, Output, cropped
from .scalars import symbolic_numbers
from .tracing.trace import Trace

_PLAIN = (bool, int, float, complex, str, bytes, enum.Enum, numpy.generic, torch.dtype, torch.device)


class Returned:
    def __init__(self, result: Any, objective: Objective, trace: Trace, padder: Padder | None) -> None:
        self._objective, self._trace = objective, trace
        leaves, self.structure = trees.flatten(result)
        described = self._aliases_among(leaves) if objective.is_step else {}
        self.has_inputs = bool(described)
        with trace.recording():
            loss = trees.find_loss(result) if objective.needs_loss else None
            own = {
                id(x): x for x in (loss, *leaves) if isinstance(x, torch.Tensor) and id(x) not in described
            }
            if any(x.is_complex() for x in own.values()):
                raise UnsupportedError("a result is complex: return torch.view_as_real of it")
            # By the name of their output.
            self.tensors = {"loss" if x is loss else f"output_{i}": x for i, x in enumerate(own.values())}
            padded = {name: padder.for_output(x) if padder else (x, None) for name, x in self.tensors.items()}
            trace.edges.settle()
            self.outputs = {name: trace.edges.read(x) for name, (x, _) in padded.items()}
            for name, (_, shape) in padded.items():
                whole, sizes = Output(name), map(self._plain, shape or ())
                described[id(self.tensors[name])] = Computed(cropped, (whole, *sizes)) if shape else whole
            self.leaves = [described.get(id(x)) or self._plain(x) for x in leaves]
        self.masked = [name for name, (_, shape) in padded.items() if shape]  # the outputs that have padding

    def _aliases_among(self, leaves: Sequence[Any]) -> dict[int, Any]:
        """By `id`. A view with a history is left to be an output, which has to have used its history up."""
        tensors = {id(x): x for x in leaves if isinstance(x, torch.Tensor)}
        aliases = {key: alias for key, x in tensors.items() if (alias := alias_of_input(self._trace, x))}
        return {
            key: x for key, x in aliases.items() if type(x) is InputTensor or not tensors[key].requires_grad
        }

    def _plain(self, leaf: Any) -> Any:
        """Describes a result that is no tensor. A data-dependent number adds its scalars to the outputs."""
        if not symbolic_numbers.is_symbolic(leaf) or self._objective.standalone:
            if self._objective.is_step and not (leaf is None or isinstance(leaf, _PLAIN)):
                self._trace.causes.append(f"it returns a {type(leaf).__name__}, which a program cannot make")
            return symbolic_numbers.baked(leaf) if isinstance(leaf, _PLAIN) else None
        if not leaf.is_data_dependent:
            return HostNumber(leaf.origin)
        return Computed(leaf.origin.function, tuple(map(self._operand, leaf.origin.operands)))

    def _operand(self, operand: Any) -> Any:
        if type(operand) is Value:
            return Output(*self.add_outputs([operand]))
        return self._plain(operand) if symbolic_numbers.is_symbolic(operand) else operand

    def add_outputs(self, values: Sequence[Value]) -> list[str]:
        """Gives their names."""
        named = {f"output_{i}": x for i, x in enumerate(values, len(self.outputs))}
        self.outputs |= named
        return list(named)
