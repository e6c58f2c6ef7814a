"""Coordinates of a value's elements that mean the same under any reshape, and how each op passes them on."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..ir import Node, Shape
from ..op_table import REDUCTIONS
from ..selections import POINTWISE

_ALONG_AXES = REDUCTIONS | {"softmax", "log_softmax", "normalize", "first_max", "slice", "concat", "gather"}
_REMEMBERED = 4096  # answers. Every layer asks about the same few shapes


class Coordinate(NamedTuple):
    """The coordinate `position // stride % size` of the element at a row-major position."""

    stride: int
    size: int


Coordinates = tuple[
    Coordinate, ...
]  # several coordinates, which number a space of their own, the outermost first


def volume(dims: Coordinates) -> int:
    return math.prod(dim.size for dim in dims)


def merged(dims: Sequence[Coordinate]) -> Coordinates:
    """The one way to write them: with none of size one, and with neighbours joined."""
    joined: list[Coordinate] = []
    for dim in dims:
        if joined and joined[-1].stride == dim.stride * dim.size:
            joined[-1] = Coordinate(dim.stride, dim.size * joined[-1].size)
        elif dim.size > 1:
            joined.append(dim)
    return tuple(joined)


@functools.lru_cache(_REMEMBERED)
def axes_of(shape: Shape) -> Coordinates:
    return tuple(Coordinate(math.prod(shape[axis + 1 :]), size) for axis, size in enumerate(shape))


def shape_around(dims: Coordinates, size: int) -> tuple[Shape, list[int]]:
    """A shape for `size` elements in which each of `dims` is an axis, and those axes."""
    shape: list[int] = []
    axes = {}
    for dim in sorted(dims, reverse=True):
        shape += [size // (dim.stride * dim.size), dim.size]
        axes[dim], size = len(shape) - 1, dim.stride
    return (*shape, size), [axes[dim] for dim in dims]


class AxisPart(NamedTuple):
    """The part of a `Coordinate` that lies within one axis. Its stride counts steps along that axis."""

    axis: int
    stride: int
    size: int


def pieces_of(dims: Coordinates, shape: Shape) -> list[AxisPart] | None:
    """None if an edge of some axis does not divide them."""
    pieces = []
    for dim in dims:
        for axis, own in enumerate(axes_of(shape)):
            ends = dim.stride * dim.size, own.stride * own.size
            low, high = max(dim.stride, own.stride), min(ends)
            if high <= low:
                continue
            if high % low or low % dim.stride or low % own.stride or max(ends) % high:
                return None
            pieces.append(AxisPart(axis, low // own.stride, high // low))
    return pieces


def without(dims: Coordinates, shape: Shape) -> Shape:
    """What is left of `shape` once the coordinates are fixed."""
    pieces = pieces_of(dims, shape)
    assert pieces is not None
    return tuple(n // math.prod(x.size for x in pieces if x.axis == axis) for axis, n in enumerate(shape))


class AxisMap(NamedTuple):
    """Relates two values. Each axis of `source` goes with an axis of `target`, or with None."""

    source: Shape
    target: Shape
    axes: Sequence[int | None]

    @staticmethod
    def identity(size: int) -> "AxisMap":
        return AxisMap((size,), (size,), [0])

    @staticmethod
    def to_rows(rows: Coordinates, size: int) -> "AxisMap":
        """From a value of `size` elements to the space that `rows` number."""
        shape, places = shape_around(rows, size)
        axes = [places.index(axis) if axis in places else None for axis in range(len(shape))]
        return AxisMap(shape, tuple(dim.size for dim in rows), axes)

    def inverse(self) -> "AxisMap":
        axes = [self.axes.index(axis) if axis in self.axes else None for axis in range(len(self.target))]
        return AxisMap(self.target, self.source, axes)

    def moved(self, piece: AxisPart) -> Coordinate | None:
        axis = self.axes[piece.axis]
        return (
            None if axis is None else Coordinate(axes_of(self.target)[axis].stride * piece.stride, piece.size)
        )

    def __call__(self, dims: Coordinates) -> Coordinates | None:
        """The same coordinates in the target, if it has them all."""
        return _mapped(dims, self.source, self.target, tuple(self.axes))


@functools.lru_cache(_REMEMBERED)
def _mapped(
    dims: Coordinates, source: Shape, target: Shape, axes: Sequence[int | None]
) -> Coordinates | None:
    pieces = pieces_of(dims, source)
    found = [dim for piece in pieces or () if (dim := AxisMap(source, target, axes).moved(piece))]
    return merged(found) if pieces is not None and len(found) == len(pieces) else None


def operands(node: Node) -> Sequence[Node]:
    """What it is computed from. A value with a gradient of its own counts as one op."""
    if node.op == "reshape":  # the scheduler may have given it more inputs, which it only waits for
        return node.inputs[:1]
    return node.inputs[0].inputs if has_own_gradient(node) else node.inputs


def has_own_gradient(node: Node) -> bool:
    return (
        node.op == "get"
        and node.inputs[0].op == "custom_gradient"
        and len(node.inputs[0].attrs["types"]) == 1
    )


def axis_map(node: Node, position: int) -> AxisMap | None:
    """From `node` to an operand: an element reads only those that agree with it along the paired axes."""
    x = operands(node)[position]
    if not x.size or not node.size:
        return None
    axes: list[int | None] = list(range(node.rank))
    match node.op:
        case op if op in POINTWISE or op == "reshape":
            return AxisMap.identity(node.size)
        case "permute":
            axes = list(node.attrs["order"])
        case "broadcast":
            axes = [axis if size > 1 else None for axis, size in enumerate(x.shape)]
        case "window":
            axis = node.attrs["axis"]
            axes = [*range(axis), None, None, *range(axis + 1, x.rank)]
        case "gather" if position == 1:
            pass
        case op if op in _ALONG_AXES:
            mixed = node.attrs.get("axes") or [node.attrs["axis"]]
            axes = [None if axis in mixed else axis for axis in axes]
        case "matmul" if position < 2:
            axes[-1 - position] = None
        case "attention" if position < 3:
            axes[-2:] = (node.rank - 2 if position == 0 else None), None
        case _:
            return None
    return AxisMap(node.shape, x.shape, axes)
