"""Turns the units of one kernel into instructions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import torch

from ..graph.ir import HALVES, Node, exact_key
from ..graph.op_table import OPS, REDUCTIONS, VIEWS
from . import views
from .index import Index, Lookup, Var, digit, ravel, total
from .program import Access, Instruction
from .units import Unit


@functools.cache
def register_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which a kernel computes on `dtype`: nothing but bool is narrower than 32 bits."""
    if dtype in HALVES:
        return torch.float32
    return torch.int32 if dtype != torch.bool and dtype.itemsize < 4 else dtype


@dataclass(frozen=True)
class Space:
    """A kernel's loop variables, in the order of its elements' layout. `inner` are summed over."""

    variables: tuple[Var, ...]
    inner: tuple[Var, ...] = ()

    @staticmethod
    def of(unit: Unit) -> Space:
        node = unit.node
        if unit.kind == "matmul":
            return Space(views.matmul_space(node).outer)
        if unit.kind == "map":
            return Space((Var("i0", node.size),))
        # A reduction runs over its input, and a scatter over its values. Adjacent axes of one role merge.
        source = node.inputs[-1]
        inner_axes = node.attrs["axes"] if unit.kind == "reduce" else (node.attrs["axis"],)
        axes = [axis for axis, size in enumerate(source.shape) if size > 1]
        variables, inner = [], []
        for number, (is_inner, run) in enumerate(itertools.groupby(axes, inner_axes.__contains__)):
            name = f"r{number}" if is_inner else f"i{number}"
            variables.append(Var(name, math.prod(source.shape[axis] for axis in run)))
            if is_inner:
                inner.append(variables[-1])
        return Space(tuple(variables), tuple(inner))

    @functools.cached_property
    def outer(self) -> tuple[Var, ...]:
        return tuple(v for v in self.variables if v not in self.inner)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(v.extent for v in self.variables)

    def position(self, node: Node) -> Index | None:
        """Where a node with one value for each element, or for each row, is at a point of this space."""
        if node.size == self.size:
            return ravel(self.variables)
        return ravel(self.outer) if node.size == math.prod(v.extent for v in self.outer) else None


class Lowering:
    """Builds one kernel's body. `locate` gives the memory of a kept node that another kernel made."""

    def __init__(self, space: Space, kept: Container[Node], locate: Callable[[Node], Access]) -> None:
        self.space = space
        self.body: list[Instruction] = []
        self.loads: list[tuple[Node, Index]] = []
        self.operands: tuple[Access, Access] | None = None
        self._kept, self._locate = kept, locate
        self._values: dict[tuple[Node, Index], int] = {}
        self._numbers: dict[object, int] = {}

    def _emit(self, op: str, dtype: torch.dtype, args: Sequence[int] = (), attr: object = None) -> int:
        """The position of this instruction, which is added unless the body has it already."""
        dtype, args = register_type(dtype), tuple(args)
        position = self._numbers.setdefault((op, dtype, args, exact_key(attr)), len(self.body))
        if position == len(self.body):
            self.body.append(Instruction(op, dtype, args, attr))
        return position

    def _access(self, node: Node, position: Index) -> Access:
        self.loads.append((node, position))
        home = self._locate(node)
        return Access(home.buffer, home.index + position)

    def add(self, unit: Unit) -> tuple[int, Index]:
        """The unit's value and its position. Later units find the value in its register."""
        node = unit.node
        if unit.kind == "scatter_add":
            position = ravel(self.space.variables)
            _, index, values = node.inputs
            return self.read(values, position), self._indirect(node, index, position, node.attrs["axis"])
        at = self.space.position(node)
        assert at is not None
        if unit.target:
            return self.read(node, at), at
        self._values[node, at] = self._compute(node, at)
        return self._values[node, at], at

    def read(self, node: Node, position: Index) -> int:
        value = self._values.get((node, position))
        if value is None:
            if node in self._kept:
                value = self._emit("load", node.dtype, attr=self._access(node, position))
            else:
                value = self._compute(node, position)
            self._values[node, position] = value
        return value

    def _indirect(self, source: Node, index: Node, position: Index, axis: int) -> Index:
        """`position` in `index`, moved along `axis` of `source` to where `index` points."""
        inner, extent = math.prod(source.shape[axis + 1 :]), source.shape[axis]
        outer = digit(position, inner * index.shape[axis], math.prod(source.shape[:axis]))
        pointed = Index.of(Lookup(self.read(index, position), extent))
        return total([outer * (extent * inner), pointed * inner, digit(position, 1, inner)])

    def _compute(self, node: Node, position: Index) -> int:
        match node.op:
            case "full":
                return self._emit("const", node.dtype, attr=node.attrs["value"])
            case op if op in VIEWS:
                return self.read(node.inputs[0], views.source_position(node, position))
            case "gather":
                source, index = node.inputs
                return self.read(source, self._indirect(source, index, position, node.attrs["axis"]))
            case "iota":
                value = self._emit("index", torch.int32 if node.size < 2**31 else torch.int64, attr=position)
                value = self._cast(value, node.dtype)
            case "cast":
                value = self._cast(self.read(node.inputs[0], position), node.dtype)
            case "matmul":
                a, b = views.matmul_operands(node, self._kept)
                self.operands = (self._access(*a), self._access(*b))
                value = self._emit("product", node.dtype)
            case op if op in REDUCTIONS:
                value = self._emit(op, node.dtype, [self.read(node.inputs[0], ravel(self.space.variables))])
            case op:
                value = self._emit(op, node.dtype, [self.read(x, position) for x in node.inputs])
        fits_its_dtype = register_type(node.dtype) == node.dtype or OPS[node.op].selects
        return value if fits_its_dtype else self._emit("narrow", node.dtype, [value], node.dtype)

    def _cast(self, value: int, dtype: torch.dtype) -> int:
        return value if self.body[value].dtype == register_type(dtype) else self._emit("cast", dtype, [value])
