"""Rough times on a GPU of the H100's class, in seconds. They are apart from `cuda/`, which needs Triton.

Triton's time and the counts of kernels were measured. The GPU's own times are estimates.
"""

from ..graph.outline import Census

COMPILING_A_KERNEL = 0.18  # on two cores
CAPTURED_LAUNCH = 2e-6  # of a small kernel in a CUDA graph
MULTIPLY_ADD = 4e-14  # in float32
ELEMENT = 2e-12  # that is written and read again
_CHECK_START, _CHECKING_AN_OPERATOR = 0.03, 2e-4
_FEWEST_KERNELS = 6
_SIMPLE_NODES = 70  # so many are inputs and scalars in any program
_KERNELS_FOR_A_NODE = 0.22
_LAUNCHES_FOR_AN_OPERATOR = 0.3  # of the objective, with its gradient


def compiling(distinct_nodes: int) -> float:
    return COMPILING_A_KERNEL * max(_FEWEST_KERNELS, _KERNELS_FOR_A_NODE * (distinct_nodes - _SIMPLE_NODES))


def launching(operators: int) -> float:
    return CAPTURED_LAUNCH * _LAUNCHES_FOR_AN_OPERATOR * operators


def recapturing(operators: int) -> float:
    """A check frees the graph and the allocator's cache, and waits for each value that it compares."""
    return _CHECK_START + _CHECKING_AN_OPERATOR * operators


def work(census: Census) -> float:
    """Of a compiled step, apart from its launches. Fusion leaves about a quarter of the traffic."""
    return MULTIPLY_ADD * census.multiply_adds + ELEMENT * census.elements / 4
