"""Rough times, worked out from counts and sizes. No decision reads the clock, so a seeded run repeats."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from ..backends import cuda_costs
from ..graph.outline import Census

# In seconds, on two cores. Only their ratios matter, and only to a factor of two.
_COMPILING_START = 0.05
_TRACING_AN_OPERATOR = 1e-3
_COMPILING_A_NODE = 6e-3
_SIMPLE_NODES = 90  # so many are inputs and scalars in any program, and cost next to nothing
_BUILDING_START = 0.3
_BUILDING_A_NODE = 5e-3
_REFUSING = 0.02
_TRACING_A_MODULE = 8e-3
_EAGER_START = 1.5e-4
_EAGER_OPERATOR = 1e-5  # dispatch and autograd, for the operator and its gradient
_EAGER_UPDATE = 2e-5  # for each tensor of weights or state that a step writes
_EAGER_MODULE = 5e-5
_COMPILED_START = 2e-5
_CHECK_START = 6e-4
_OPERATORS_OF_AN_UPDATE = 10  # for each parameter
_MULTIPLY_ADD = {"cpu": 2e-11, "cuda": cuda_costs.MULTIPLY_ADD}
_SKIPPED = {"cpu": 0.97, "cuda": 0.0}  # the share of the time on masked rows that is saved
_NEARLY_FREE = 0.1
_ELEMENT = {"cpu": 1e-10, "cuda": cuda_costs.ELEMENT}


@dataclass(frozen=True)
class Costs:
    """In seconds."""

    compiling: float
    eager_step: float
    compiled_step: float
    padded_work: float = 0.0  # the part of `compiled_step` that would grow with padding
    tracing: float = _REFUSING  # the part of `compiling` that gives the ONNX model
    # What the C++ compiler adds the first time. Programs of one `kind` share most of their compiled code.
    building: float = 0.0
    kind: Hashable = None
    recapturing: float = 0.0  # what a check adds on a GPU

    @property
    def spot_check(self) -> float:
        """One run of the program on copies of the state, and one in eager PyTorch."""
        return _CHECK_START + 2 * self.compiled_step + self.eager_step + self.recapturing

    @property
    def skips_padding(self) -> bool:
        """Whether a step takes about as long at any capacity."""
        return self.padded_work <= _NEARLY_FREE * self.compiled_step

    @staticmethod
    def of_step(operators: int, census: Census, device: torch.device, updates: int = 0) -> "Costs":
        """`operators` counts the nodes of the exported objective, and `updates` the tensors written."""
        kind = "cuda" if device.type == "cuda" else "cpu"
        products, traffic = _MULTIPLY_ADD[kind] * census.multiply_adds, _ELEMENT[kind] * census.elements
        # Maps and norms skip the same rows as the matmuls between them.
        skipped = _SKIPPED[kind] * census.masked_multiply_adds / max(census.multiply_adds, 1)
        tracing = _REFUSING + _TRACING_AN_OPERATOR * operators
        dispatching = _EAGER_START + _EAGER_OPERATOR * operators + _EAGER_UPDATE * updates
        building = _BUILDING_START + _BUILDING_A_NODE * census.distinct_nodes
        verifying = 4 * (products + traffic)
        generating = _COMPILING_A_NODE * max(0, census.distinct_nodes - _SIMPLE_NODES)
        compiling = _COMPILING_START + tracing + generating + verifying
        launching = recapturing = 0.0
        if kind == "cuda":  # Triton compiles each kernel for its own sizes, so programs share no code
            compiling, building = compiling + cuda_costs.compiling(census.distinct_nodes), 0.0
            launching, recapturing = cuda_costs.launching(operators), cuda_costs.recapturing(operators)
        return Costs(
            compiling,
            eager_step=dispatching + products + traffic,
            compiled_step=_COMPILED_START + launching + products + traffic / 4,
            padded_work=(products + traffic / 4) * (1 - skipped),
            tracing=tracing,
            building=building,
            kind=(operators, census.ops),
            recapturing=recapturing,
        )

    @staticmethod
    def of_update(gradients: Sequence[torch.Tensor]) -> "Costs":
        """Of a typical optimizer's step, before it has been traced."""
        kind, operators = "cuda" if gradients[0].is_cuda else "cpu", _OPERATORS_OF_AN_UPDATE * len(gradients)
        traffic = _ELEMENT[kind] * _OPERATORS_OF_AN_UPDATE * sum(x.numel() for x in gradients)
        building = _BUILDING_START + _BUILDING_A_NODE / 2 * operators
        if kind == "cuda":
            building = cuda_costs.compiling(_OPERATORS_OF_AN_UPDATE * len({x.shape for x in gradients}))
        return Costs(
            compiling=building + _TRACING_AN_OPERATOR * operators,
            eager_step=_EAGER_START + _EAGER_OPERATOR / 2 * operators + traffic,
            compiled_step=_COMPILED_START + traffic / 4,
        )

    @staticmethod
    def of_refusal(modules: int) -> "Costs":
        """With no graph to go by, the number of modules stands for the objective's size."""
        eager_step = _EAGER_START + _EAGER_MODULE * modules
        return Costs(_REFUSING + _TRACING_A_MODULE * modules, eager_step, eager_step)
