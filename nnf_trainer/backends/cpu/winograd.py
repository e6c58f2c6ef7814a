"""Winograd's F(2x2, 3x3): a 3x3 convolution with 16 multiplications for each 2x2 tile of results, not 36.

Tiles and filters are transformed by additions alone, into 16 planes each, and one batch of 16 matmuls sums
over the channels. Larger tiles would save more. But with this one each result is made only from the inputs in
its own window, so a NaN spreads no further than it should, and errors are about those of a direct sum. Where
an infinite input would give an infinite result, it may give NaN.
"""

import math
from collections.abc import Callable, Sequence

import torch

from ...graph import ops
from ...graph.convolution import Geometry, interleaved
from ...graph.ir import Node, apply
from ...graph.op_table import CONVOLUTIONS
from .machine import Machine

Patches = Sequence[Sequence[Node]]  # rows of values of one shape
_PLANES = 16
_GAP = 16  # elements after each plane: a cache line, so that the planes do not compete for the same sets

# Costs in multiply-adds, of writing one element of a plane and reading it back.
_ACTIVATION_COST = 25
_FILTER_COST = 20
# AMD's last cache is quick, so planes that fit in it cost less.
_CACHED_ACTIVATION_COST, _MOST_CACHED = 14, 1 << 22  # elements
_LEAST_SAVING = 1 << 23  # less is not worth the time that the further kernels take to compile
_NOISE = 2.0**-20  # of the magnitudes of a result's terms: a bound on their rounding errors


def by_winograd(node: Node, machine: Machine | None = None) -> Node | None:
    """A rewrite, of a convolution and of both its gradients."""
    if (
        node.op not in CONVOLUTIONS
        or node.dtype != torch.float32
        or not _pays(node.attrs["geometry"], machine)
    ):
        return None
    return _RULES[node.op](*node.inputs, node.attrs["geometry"])


def _pays(geometry: Geometry, machine: Machine | None) -> bool:
    if (geometry.taps, geometry.stride, geometry.dilation, geometry.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    (outputs, channels), tiles = geometry.weight[:2], math.prod(_tile_counts(geometry.result))
    direct = math.prod(geometry.result) * channels * 9
    plane = tiles * (channels + outputs)
    is_cached = machine and machine.amd and _PLANES * plane <= _MOST_CACHED
    moving = (
        _CACHED_ACTIVATION_COST if is_cached else _ACTIVATION_COST
    ) * plane + _FILTER_COST * channels * outputs
    return direct - _PLANES * (tiles * channels * outputs + moving) >= _LEAST_SAVING


# The transforms along one axis: result = _results(_inputs(d) * _filter(g)). The other two are transposes.


def _inputs(d0: Node, d1: Node, d2: Node, d3: Node) -> Sequence[Node]:
    return d0 - d2, d1 + d2, d2 - d1, d3 - d1


def _filter(g0: Node, g1: Node, g2: Node) -> Sequence[Node]:
    return g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2


def _results(m0: Node, m1: Node, m2: Node, m3: Node) -> Sequence[Node]:
    return m0 + m1 + m2, m1 - m2 + m3


def _results_bound(m0: Node, m1: Node, m2: Node, m3: Node) -> Sequence[Node]:
    return m0 + (m1 + m2), m3 + (m1 + m2)


def _results_transposed(y0: Node, y1: Node) -> Sequence[Node]:
    return y0, y0 + y1, y0 - y1, y1


def _filter_transposed(u0: Node, u1: Node, u2: Node, u3: Node) -> Sequence[Node]:
    return u0 + (u1 + u2) * 0.5, (u1 - u2) * 0.5, u3 + (u1 + u2) * 0.5


def _filter_transposed_bound(u0: Node, u1: Node, u2: Node, u3: Node) -> Sequence[Node]:
    return u0 + (u1 + u2), u1 + u2, u3 + (u1 + u2)


def _along_both_axes(transform: Callable[..., Sequence[Node]], grid: Patches) -> Patches:
    columns = [transform(*column) for column in zip(*grid)]
    return [transform(*row) for row in zip(*columns)]


def _without_noise(
    transform: Callable[..., Sequence[Node]], bound: Callable[..., Sequence[Node]], products: Patches
) -> Patches:
    """The last transform. `bound` is the same one with additions for its subtractions.

    Where each term of a direct sum is zero, as with sparse activations or a masked filter, these terms only
    cancel. Their rounding errors are taken for the zero that they stand for, or Adam would scale them up.
    """
    results = _along_both_axes(transform, products)
    sizes = _along_both_axes(bound, [[apply("abs", x) for x in row] for row in products])
    return [
        [ops.where(apply("abs", x) < size * _NOISE, 0, x) for x, size in zip(*rows)]
        for rows in zip(results, sizes)
    ]


def _mirrored(grid: Patches) -> Patches:
    """A filter's planes as those of the flipped filter, and back: the first and last of each axis swap."""
    order = (3, 1, 2, 0)
    return [[grid[i][j] for j in order] for i in order]


# Memory.


def _tile_counts(shape: Sequence[int]) -> tuple[int, int, int]:
    """The images of a channels-last value, and the tiles down and across each."""
    return shape[0], (shape[1] + 1) // 2, (shape[2] + 1) // 2


def _tiles(x: Node, size: int, before: Sequence[int], counts: Sequence[int]) -> Patches:
    """Each position in a square of `size`, as [tiles, channels]. Tiles start at every other padded pixel."""
    for axis in (2, 1):
        length = 2 * (counts[axis] - 1) + size
        x = ops.pad(x, axis, before[axis - 1], length - before[axis - 1] - x.shape[axis])

    def at(i: int, j: int) -> Node:
        pixels = ops.narrow(ops.narrow(x, 1, i, counts[1], 2), 2, j, counts[2], 2)
        return ops.reshape(pixels, (math.prod(counts), x.shape[-1]))

    return [[at(i, j) for j in range(size)] for i in range(size)]


def _spaced(rows: Sequence[Node], shape: Sequence[int]) -> Node:
    """[16, *shape], stored with gaps. Each of `rows` is a matrix, with a row for each of its planes."""
    stored = ops.concat([ops.pad(x, 1, 0, _GAP) for x in rows], 0)
    size = math.prod(shape)
    planes = ops.window(ops.reshape(stored, (stored.size,)), 0, size, size + _GAP)
    return ops.reshape(planes, (_PLANES, *shape))


def _stacked(grid: Patches) -> Node:
    return _spaced([ops.reshape(x, (1, x.size)) for row in grid for x in row], grid[0][0].shape)


def _products(a: Node, b: Node) -> Patches:
    product = ops.matmul(a, b)
    size = product.size // _PLANES
    stored = ops.pad(ops.reshape(product, (_PLANES, size)), 1, 0, _GAP)
    flat = ops.reshape(stored, (stored.size,))
    planes = [ops.reshape(ops.narrow(flat, 0, i * (size + _GAP), size), product.shape[1:]) for i in range(16)]
    return [planes[i : i + 4] for i in range(0, _PLANES, 4)]


def _image(products: Patches, shape: Sequence[int]) -> Node:
    results = _without_noise(_results, _results_bound, products)
    phases = [ops.reshape(x, (*_tile_counts(shape), shape[-1])) for row in results for x in row]
    return ops.narrow(ops.narrow(interleaved(phases, (2, 2)), 1, 0, shape[1]), 2, 0, shape[2])


def _filter_planes(w: Node) -> Node:
    """[16, outputs, channels]."""
    taps = [[ops.select(ops.select(w, 2, i), 2, j) for j in range(3)] for i in range(3)]
    return _stacked(_along_both_axes(_filter, taps))


def _cotangent_planes(g: Node, geometry: Geometry) -> Node:
    """[16, tiles of the source, outputs], in the flipped filter's order. Both gradients read it."""
    before = [2 - amount for amount, _ in geometry.padding]
    tiles = _tiles(g, 4, before, _tile_counts(geometry.source))
    return _stacked(_mirrored(_along_both_axes(_inputs, tiles)))


# The three ops.


def _convolve(x: Node, w: Node, geometry: Geometry) -> Node:
    tiles = _tiles(x, 4, [amount for amount, _ in geometry.padding], _tile_counts(geometry.result))
    planes = _stacked(_along_both_axes(_inputs, tiles))
    return _image(_products(planes, ops.transpose(_filter_planes(w))), geometry.result)


def _input_gradient(g: Node, w: Node, geometry: Geometry) -> Node:
    """The convolution of the cotangent with the flipped filter."""
    return _image(_mirrored(_products(_cotangent_planes(g, geometry), _filter_planes(w))), geometry.source)


def _weight_gradient(g: Node, x: Node, geometry: Geometry) -> Node:
    """The transpose of `_input_gradient` as a function of the filter, applied to `x`."""
    tiles = _tiles(x, 2, (0, 0), _tile_counts(geometry.source))
    planes = _stacked(_mirrored(_along_both_axes(_results_transposed, tiles)))
    products = _products(ops.transpose(_cotangent_planes(g, geometry)), planes)
    taps = [
        tap for row in _without_noise(_filter_transposed, _filter_transposed_bound, products) for tap in row
    ]
    return ops.reshape(ops.stack(taps, -1), geometry.weight)


_RULES: dict[str, Callable[..., Node]] = {
    "conv": _convolve,
    "conv_input_grad": _input_gradient,
    "conv_weight_grad": _weight_gradient,
}
