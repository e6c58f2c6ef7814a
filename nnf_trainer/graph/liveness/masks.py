"""Sets of a value's elements that are known only at run time, as formulas that can be compared before."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .. import ops
from ..ir import Node, Scalar, Shape, behind_views
from ..op_table import VIEWS
from .coordinates import AxisMap, Coordinate, Coordinates, axes_of, axis_map, merged, pieces_of, shape_around

_MOST_TERMS = 16


class Mask(NamedTuple):
    """The elements at whose coordinates `dims` the vector `source` is true."""

    source: Node
    dims: Coordinates

    @staticmethod
    def of(condition: Node) -> Mask:
        return Mask(ops.reshape(condition, (condition.size,)), merged([Coordinate(1, condition.size)]))

    def through(self, relation: AxisMap) -> Mask | None:
        """The target's elements that go with any of these. None stands for all."""
        if (dims := relation(self.dims)) is not None:
            return Mask(self.source, dims)
        pieces = pieces_of(self.dims, relation.source) or []
        moved = [relation.moved(piece) for piece in pieces]
        if not any(moved):
            return None
        lost = [axis for axis, dim in enumerate(moved) if dim is None]
        anywhere = ops.reduce("sum", ops.reshape(self.source, [piece.size for piece in pieces]), lost)
        return Mask(Mask.of(anywhere).source, merged([dim for dim in moved if dim]))

    def value(self, size: int) -> Node:
        """As a vector, with an entry for each of `size` elements."""
        shape, axes = shape_around(self.dims, size)
        source = ops.reshape(self.source, [dim.size for dim in self.dims])
        source = ops.permute(source, ops.inverse(axes))
        source = ops.reshape(source, [n if axis in axes else 1 for axis, n in enumerate(shape)])
        return ops.reshape(ops.broadcast(source, shape), (size,))


Term = frozenset[Mask]  # the elements that are in all of the masks
NO_MASKS: Term = frozenset()


def _in_order(masks: Iterable[Mask]) -> list[Mask]:
    """The same in every process, unlike the order of a set."""
    return sorted(masks, key=_age)


def _age(mask: Mask) -> tuple[int, Coordinates]:
    return mask.source.serial, mask.dims


@dataclass(frozen=True)
class Live:
    """The elements that are in any of the terms. No term contains another, so equal formulas are equal."""

    terms: frozenset[Term]

    @staticmethod
    def of(terms: Iterable[Term]) -> Live:
        distinct = set(terms)
        widest = [term for term in distinct if not any(other < term for other in distinct)]
        return Live(frozenset([frozenset.intersection(*widest)] if len(widest) > _MOST_TERMS else widest))

    def __or__(self, other: Live) -> Live:
        return self if self == other else Live.of(self.terms | other.terms)

    def __and__(self, term: Term) -> Live:
        """Masks of one element are left out: they would have all the work gathered for the sake of a flag."""
        term = frozenset(mask for mask in term if mask.dims)
        return Live.of(own | term for own in self.terms) if term else self

    def within(self, other: Live) -> Live:
        return Live.of(own | term for own in self.terms for term in other.terms)

    def __le__(self, other: Live) -> bool:
        """Whether it is sure to be a subset."""
        return all(any(wider <= term for wider in other.terms) for term in self.terms)

    @property
    def masks(self) -> list[Mask]:
        return _in_order({mask for term in self.terms for mask in term})

    @property
    def ordered(self) -> list[list[Mask]]:
        """The terms, in the same order in every process."""
        return sorted(map(_in_order, self.terms), key=lambda term: list(map(_age, term)))

    def mapped(self, change: Callable[[Mask], Mask | None]) -> Live:
        """With other masks. One that becomes None is left out, which only adds elements."""
        new = {mask: change(mask) for mask in self.masks}
        return Live.of(frozenset(filter(None, map(new.get, term))) for term in self.terms) if new else self

    def through(self, relation: AxisMap | None) -> Live:
        return self.mapped(lambda mask: mask.through(relation)) if relation else ALL

    def value(self, size: int) -> Node:
        values = [functools.reduce(operator.and_, (x.value(size) for x in term)) for term in self.ordered]
        return functools.reduce(operator.or_, values)


ALL = Live.of([NO_MASKS])


def number(x: Node) -> Scalar | None:
    """What every element is, if that is known."""
    source = behind_views(x)
    return source.attrs["value"] if source.op == "full" else None


def where_is(condition: Node, wanted: bool) -> Term:
    """Exactly the elements at which a bool has this value. Its conjunctions and views are taken apart."""
    if number(condition) == wanted:
        return NO_MASKS
    match condition.op:
        case "xor" if number(condition.inputs[1]):
            return where_is(condition.inputs[0], not wanted)
        case "and" | "or" if wanted == (condition.op == "and"):
            return where_is(condition.inputs[0], wanted) | where_is(condition.inputs[1], wanted)
        case "where" if number(condition.inputs[2]) == (not wanted):
            return where_is(condition.inputs[0], True) | where_is(condition.inputs[1], wanted)
        case "where" if number(condition.inputs[1]) == (not wanted):
            return where_is(condition.inputs[0], False) | where_is(condition.inputs[2], wanted)
        case op if op in VIEWS and (term := behind(condition, where_is(condition.inputs[0], wanted))):
            return term
    whole = Mask.of(condition if wanted else ~condition)
    if condition.op == ("ne" if wanted else "eq") and (value := number(condition.inputs[1])) is not None:
        return differing(condition.inputs[0], value) | {whole}
    return frozenset([whole])


def behind(view: Node, term: Term) -> Term | None:
    """The same masks for a view of their value, if it keeps their coordinates."""

    def moved(mask: Mask) -> Mask | None:
        if view.op == "slice" and view.attrs["step"] == 1:
            axis = view.attrs["axis"]
            return shifted(mask, view.inputs[0].shape, axis, -view.attrs["start"], view.shape[axis])
        dims = relation.inverse()(mask.dims) if (relation := axis_map(view, 0)) else None
        return None if dims is None else Mask(mask.source, dims)

    masks = list(map(moved, _in_order(term))) if view.size else [None]
    return frozenset(filter(None, masks)) if all(masks) else None


def differing(x: Node, value: Scalar) -> Term:
    """Masks outside of which a `where` has made `x` equal to `value`."""
    if x.op in VIEWS:
        return behind(x, differing(x.inputs[0], value)) or NO_MASKS
    if x.op == "where":
        for wanted, other in zip((False, True), x.inputs[1:]):
            if number(other) == value:
                return where_is(x.inputs[0], wanted) | differing(x.inputs[2 - wanted], value)
    return NO_MASKS


def shifted(mask: Mask, shape: Shape, axis: int, before: int, size: int) -> Mask | None:
    """For a value whose `axis` has `size` elements, of which those of `shape` begin at `before`."""
    after = size - before - shape[axis]
    return changed_along(mask, shape, axis, size, lambda x, at: ops.pad(x, at, before, after))


def changed_along(
    mask: Mask, shape: Shape, axis: int, size: int, change: Callable[[Node, int], Node]
) -> Mask | None:
    """`change` takes the mask's source and the place of `axis` in it, and gives that `size` elements."""
    pieces = pieces_of(mask.dims, shape)
    if pieces is None or any(x.axis == axis and x.size != shape[axis] for x in pieces):
        return None
    source = ops.reshape(mask.source, [piece.size for piece in pieces])
    for at, piece in enumerate(pieces):
        source = change(source, at) if piece.axis == axis else source
    axes = axes_of(ops.resized(shape, axis, size))
    dims = [Coordinate(axes[x.axis].stride * x.stride, n) for x, n in zip(pieces, source.shape)]
    return Mask(Mask.of(source).source, merged(dims))
