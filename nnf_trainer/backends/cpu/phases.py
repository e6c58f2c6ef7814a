"""A strided convolution's input gradient, and so a transposed convolution, as several of stride one.

A phase's sums are complete in its matmul, where the general expansion stores each tap's share and then adds
those up.
"""

from collections.abc import Sequence

from ...graph import ops
from ...graph.convolution import Geometry, Readers, convolve, phase_by_phase
from ...graph.ir import Node, Shape

_FEWEST_CHANNELS = 16  # with fewer, it takes the taps to fill the vectors
_FEWEST_WINDOWS = 4  # along each axis: with fewer, a phase would mostly read padding


def by_phases(node: Node) -> Node | None:
    """A rewrite."""
    if node.op != "conv_input_grad" or not _pays(node.attrs["geometry"]):
        return None
    g, w = map(ops.widened, node.inputs)
    return ops.cast(_input_gradient(g, w, node.attrs["geometry"]), node.dtype)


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
    ones, no_padding = (1,) * len(geometry.taps), ((0, 0),) * len(geometry.taps)

    def phase(nearby: Node, counts: Shape, readers: Sequence[Readers]) -> Node:
        filters = ops.move_axis(w, 1, 0)
        for axis, of_axis in enumerate(readers):
            taps, (last_tap, least_shift) = len(of_axis), of_axis[-1]
            nearby = ops.narrow(nearby, 1 + axis, least_shift, counts[axis] + taps - 1)
            filters = ops.narrow(filters, 2 + axis, last_tap, taps, -geometry.stride[axis])
        return convolve(nearby, filters, Geometry(nearby.shape, filters.shape, ones, no_padding, ones, 1))

    return phase_by_phase(g, geometry, phase)
