"""A strided convolution's input gradient, and so a transposed convolution, as several of stride one.

Positions that are a stride apart are read by the same taps, and make one phase. A phase's sums are complete
in its matmul, where the general expansion stores each tap's share and then adds those up.
"""

import itertools
from collections.abc import Sequence

import torch

from ...graph import ops
from ...graph.convolution import Geometry, convolve, interleaved, phases_of
from ...graph.ir import Node

_FEWEST_CHANNELS = 16  # with fewer, it takes the taps to fill the vectors
_FEWEST_WINDOWS = 4  # along each axis: with fewer, a phase would mostly read padding


def by_phases(node: Node) -> Node | None:
    """A rewrite."""
    if node.op != "conv_input_grad" or node.dtype != torch.float32 or not _pays(node.attrs["geometry"]):
        return None
    return _input_gradient(node.inputs[0], node.inputs[1], node.attrs["geometry"])


def _pays(geometry: Geometry) -> bool:
    """Only if windows overlap, and all phases are alike. Unlike ones gain less than they take to compile."""
    axes = list(zip(geometry.taps, geometry.stride))
    is_plain = max(geometry.dilation) == 1 and geometry.groups == 1
    is_large = geometry.weight[1] >= _FEWEST_CHANNELS and min(geometry.result[1:-1]) >= _FEWEST_WINDOWS
    strided_windows_overlap = any(1 < stride < taps for taps, stride in axes)
    return (
        is_plain and is_large and strided_windows_overlap and all(taps % stride == 0 for taps, stride in axes)
    )


def _input_gradient(g: Node, w: Node, geometry: Geometry) -> Node:
    rank = len(geometry.taps)
    counts = [-(-size // stride) for size, stride in zip(geometry.source[1:-1], geometry.stride)]
    phases = [phases_of(geometry, axis) for axis in range(rank)]
    shifts = [[0, *(shift for readers in of_axis for _, shift in readers)] for of_axis in phases]
    for axis in reversed(range(rank)):
        g = ops.pad(g, 1 + axis, -min(shifts[axis]), max(shifts[axis]) + counts[axis] - g.shape[1 + axis])

    def phase(readers: Sequence[Sequence[tuple[int, int]]]) -> Node:
        nearby, filters = g, ops.move_axis(w, 1, 0)
        for axis, of_axis in enumerate(readers):
            taps, (last_tap, least_shift) = len(of_axis), of_axis[-1]
            nearby = ops.narrow(nearby, 1 + axis, least_shift - min(shifts[axis]), counts[axis] + taps - 1)
            filters = ops.narrow(filters, 2 + axis, last_tap, taps, -geometry.stride[axis])
        ones, no_padding = (1,) * rank, ((0, 0),) * rank
        return convolve(nearby, filters, Geometry(nearby.shape, filters.shape, ones, no_padding, ones, 1))

    dx = interleaved([phase(readers) for readers in itertools.product(*phases)], geometry.stride)
    for axis in range(1, 1 + rank):
        dx = ops.narrow(dx, axis, 0, geometry.source[axis])
    return dx
