"""The keys that some queries may see, where a sequence attends to itself.

The exact set would differ from layer to layer, and each would gather its rows anew. A hull is the shortest
run of tokens that holds the queries, and from which none looks out. So it serves all the layers before.
"""

import functools
import math
from collections.abc import Callable, Sequence

from .. import ops
from ..ir import Node, Shape
from .coordinates import AxisMap, Coordinate, axes_of, merged, pieces_of, volume
from .masks import NO_MASKS, Live, Mask, Term, changed_along

_CAUSAL = NO_MASKS  # in place of the masks that link queries to keys


class Hulls:
    """Masks are over scores, whose last two axes are the queries and the keys."""

    def __init__(self) -> None:
        self._closed: set[tuple[Mask, Shape, Term]] = set()
        self._sources: set[Node] = set()
        self._hull = functools.cache(self._find_hull)

    def with_keys(self, pairs: Live, shape: Shape, causal: bool = False) -> Live:
        """Those pairs or more, with masks of the keys in place of those of the queries, where they follow."""
        if shape[-2] != shape[-1]:
            return pairs
        return Live.of(self._with_keys(masks, shape, causal) for masks in pairs.ordered)

    def _with_keys(self, masks: Sequence[Mask], shape: Shape, causal: bool) -> Term:
        *batch, queries, keys = range(len(shape))
        axes = {mask: _axes(mask, shape) for mask in masks}
        links = _CAUSAL if causal else frozenset(x for x in masks if {queries, keys} <= axes[x])
        if not (causal or links):
            return frozenset(masks)
        swapped = AxisMap(shape, shape, [*batch, keys, queries])
        seen = {x.through(AxisMap(shape, shape, [*batch, None, keys])) for x in masks if keys in axes[x]}

        def of_keys(mask: Mask) -> Mask | None:
            if axes[mask] & {queries, keys} != {queries} or mask.through(swapped) in seen:
                return None
            hull = self._hull(mask, shape, links)
            return hull and hull.through(swapped)

        return frozenset(of_keys(mask) or mask for mask in masks)

    def _find_hull(self, mask: Mask, shape: Shape, links: Term) -> Mask | None:
        """There is no hull of a hull, or layers that differ in their links would never agree on one."""
        if mask.source in self._sources:
            return mask if (mask, shape, links) in self._closed else None
        if len(shape) > 3 and 0 not in _axes(mask, shape) and any(0 in _axes(x, shape) for x in links):
            mask = _for_each(mask, axes_of(shape)[0])  # one token of all sequences has a hull in each
        widen = _to_cuts(mask, shape, links) if links else _up_to_last
        hull = widen and changed_along(mask, shape, len(shape) - 2, shape[-2], widen)
        if hull:
            self._closed.add((hull, shape, links))
            self._sources.add(hull.source)
        return hull


def _axes(mask: Mask, shape: Shape) -> set[int]:
    """Those along which it may vary."""
    pieces = pieces_of(mask.dims, shape)
    return set(range(len(shape))) if pieces is None else {piece.axis for piece in pieces}


def _for_each(mask: Mask, outer: Coordinate) -> Mask:
    repeated = ops.broadcast(mask.source, (outer.size, mask.source.size))
    return Mask(Mask.of(repeated).source, merged([outer, *mask.dims]))


def _last(x: Node, axis: int) -> Node:
    return ops.reduce("max", ops.where(x, ops.positions(x.shape, axis), -1), [axis])


def _first(x: Node, axis: int) -> Node:
    return ops.reduce("min", ops.where(x, ops.positions(x.shape, axis), x.shape[axis]), [axis])


def _up_to_last(x: Node, axis: int) -> Node:
    return ops.positions(x.shape, axis) <= _last(x, axis)


def _to_cuts(mask: Mask, shape: Shape, links: Term) -> Callable[[Node, int], Node] | None:
    """Widens the mask's source on either side, up to a token that no query looks past."""
    used = set.union(*(_axes(link, shape) for link in links))
    small = tuple(size if axis in used else 1 for axis, size in enumerate(shape))
    to_small = AxisMap(shape, small, [axis if axis in used else None for axis in range(len(shape))])
    sees = ops.reshape(Live.of([links]).through(to_small).value(math.prod(small)), small)
    query, token = ops.positions(small, -2), ops.positions(small, -1)

    def for_mask(looks_past: Node) -> Node | None:
        """Whether any query does, for each token of the mask's source."""
        crossed = ops.reduce("max", looks_past, [-2])
        *batch, queries, _ = to_small.axes
        found = Mask.of(crossed).through(AxisMap(crossed.shape, shape, [*batch, None, queries]))
        found = found and found.through(AxisMap.to_rows(mask.dims, math.prod(shape)))
        return found and found.value(volume(mask.dims))

    ahead = for_mask((query <= token) & (_last(sees, -1) > token))
    back = for_mask((query >= token) & (_first(sees, -1) < token))
    if ahead is None or back is None:
        return None

    def widen(x: Node, axis: int) -> Node:
        positions, last = ops.positions(x.shape, axis), _last(x, axis)
        end = _first(~ops.reshape(ahead, x.shape) & (positions >= last), axis)
        start = _last(~ops.reshape(back, x.shape) & (positions <= _first(x, axis)), axis)
        return (positions >= start) & (positions <= end) & (last >= 0)

    return widen
