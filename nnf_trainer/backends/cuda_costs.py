"""Rough times on a GPU of the H100's class, in seconds. They are apart from `cuda/`, which needs Triton.

Triton's time was measured. The others come from the chip's data sheet and from torch's known overheads.
"""

from ..graph.outline import Census

COMPILING_A_KERNEL = 0.35  # of one core's time
CAPTURED_LAUNCH = 2e-6  # of a small kernel in a CUDA graph
MULTIPLY_ADD = 4e-14  # in float32. Tensor cores take a tenth of that
ELEMENT = 2e-12  # that is written and read again


def work(census: Census) -> float:
    """Of a compiled step, apart from its launches. Fusion leaves about a quarter of the traffic."""
    return MULTIPLY_ADD * census.multiply_adds + ELEMENT * census.elements / 4
