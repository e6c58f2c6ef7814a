"""The CUDA back end: generated Triton and library calls, replayed as one CUDA graph."""

from ...graph.ir import Graph
from ..base import Executable, Options
from .attention import drawable_masks
from .executable import CudaStep
from .gpu import shared_gpu

__all__ = ["build", "drawable_masks"]


def build(graph: Graph, options: Options) -> Executable:
    return CudaStep(graph, options, shared_gpu(options.device))
