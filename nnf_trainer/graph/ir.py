"""The graph: immutable, interned nodes with static shapes.

Building the same op on the same inputs twice returns the same `Node`, so `is` means "provably equal"
and common subexpressions never arise. Build nodes with `ops` and `composites`, which check their types.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .op_table import ARITHMETIC, BITWISE, COMPARISONS, FLOAT_MAPS, MAPS, VIEWS
from .operators import Operators, Scalar
from .traversal import postorder

Shape = tuple[int, ...]

HALVES = (torch.float16, torch.bfloat16)
_MIRRORED = {"gt": "lt", "ge": "le"}  # a > b is b < a


class SymbolicDim:
    """A size that is not an int. A graph that has one is never compiled, and only runs as torch ops."""


class Node(Operators):
    """One value of a graph."""

    __slots__ = ("__weakref__", "attrs", "dtype", "inputs", "op", "origin", "serial", "shape")
    op: str  # a key of `op_table.OPS`
    inputs: tuple[Node, ...]
    attrs: Mapping[str, Any]
    shape: Shape
    dtype: torch.dtype
    origin: str  # the module that first needed this value; it never changes a result but for rounding
    serial: int  # greater than that of every input

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_repetition(self) -> bool:
        """Whether it only repeats a number or a smaller value, and so costs next to nothing to read."""
        return self.op in ("full", "broadcast")

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        """The same op on other inputs of the same types."""
        if tuple(inputs) == self.inputs:
            return self
        return make(self.op, inputs, self.shape, self.dtype, **self.attrs)

    def over(self, new: Mapping[Node, Node]) -> Node:
        """The same op on what `new` has in place of each input."""
        for x in self.inputs:
            if new[x] is not x:
                return make(self.op, [new[x] for x in self.inputs], self.shape, self.dtype, **self.attrs)
        return self

    def __repr__(self) -> str:
        return f"<{self.op} {type_name(self.shape, self.dtype)}>"

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __invert__(self) -> Node:
        return apply("xor", self, True if self.dtype == torch.bool else -1)

    def _pointwise(self, op: str, a: Operand, b: Operand) -> Node:
        return apply(_MIRRORED[op], b, a) if op in _MIRRORED else apply(op, a, b)


Operand = Node | Scalar


@dataclass(frozen=True)
class Body:
    """A closed function of `param` nodes: the step of a scan, or a custom backward."""

    params: tuple[Node, ...]
    results: tuple[Node, ...]

    def __call__(self, *arguments: Node) -> list[Node]:
        return substitute(self.results, dict(zip(self.params, arguments, strict=True)))


@dataclass(frozen=True)
class Data:
    """The contents of a constant, compared by its bytes."""

    digest: str
    tensor: torch.Tensor = field(compare=False, repr=False)

    @staticmethod
    def of(tensor: torch.Tensor) -> Data:
        tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return Data(hashlib.sha256(tensor.view(-1).view(torch.uint8).numpy().data).hexdigest(), tensor)


@dataclass(frozen=True)
class Slot:
    """Stands for a call's input in its arguments."""

    position: int


@dataclass(frozen=True)
class Check:
    """Unless the scalar `holds` is true, the step raises `error(message)` and writes no state."""

    holds: Node
    error: type[Exception]
    message: str


@dataclass(frozen=True)
class Graph:
    """A pure function of its inputs. `updates` gives the next value of the inputs that are state."""

    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    updates: Mapping[str, Node] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()

    @property
    def roots(self) -> list[Node]:
        return [*(check.holds for check in self.checks), *self.outputs.values(), *self.updates.values()]

    def with_roots(self, roots: Iterable[Node]) -> Graph:
        """`roots` replace `self.roots`, in order. Checks that become equal are merged."""
        new = iter(roots)
        checks = tuple(dict.fromkeys(replace(check, holds=next(new)) for check in self.checks))
        outputs = {name: next(new) for name in self.outputs}
        updates = {name: next(new) for name in self.updates}
        return Graph(self.inputs, outputs, updates, checks)

    def rebuilt(self, build: Callable[[Node, Mapping[Node, Node]], Node]) -> Graph:
        return self.with_roots(rebuild(self.roots, build, {}))

    def rewritten(self, replacement: Rewrite) -> Graph:
        return self.with_roots(rewrite(self.roots, replacement))


_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_serials = itertools.count()
_serial_of = operator.attrgetter("serial")
_origin = ContextVar("origin", default="")


@contextmanager
def originating(origin: str) -> Iterator[None]:
    """Attributes the nodes built inside to the module named `origin`."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def exact_key(value: Any) -> Any:
    """A key that tells 0.0 from -0.0 and 1 from 1.0, and takes NaN to equal itself."""
    if isinstance(value, tuple):
        return tuple(map(exact_key, value))
    return repr(value) if isinstance(value, (float, bool)) else value


def make(op: str, inputs: Sequence[Node], shape: Sequence[int], dtype: torch.dtype, **attrs: Any) -> Node:
    """The one node with this op, inputs, type and attributes. Nothing is checked."""
    named = [(name, exact_key(attrs[name])) for name in sorted(attrs)] if attrs else ()
    key = (op, tuple(shape), dtype, *map(_serial_of, inputs), *named)
    with _interning:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = Node()
            node.op, node.inputs, node.attrs = op, tuple(inputs), attrs
            node.shape, node.dtype = tuple(shape), dtype
            node.origin, node.serial = _origin.get(), next(_serials)
        return node


def result(source: Node, position: int) -> Node:
    """One result of a node that has several."""
    return make("get", (source,), *source.attrs["types"][position], position=position)


def full(shape: Sequence[int], value: Scalar, dtype: torch.dtype) -> Node:
    """`value` is rounded or wrapped to `dtype`."""
    element = value if isinstance(value, SymbolicDim) else _as_element(value, dtype, repr(value))
    return make("full", (), shape, dtype, value=element)


@functools.lru_cache(maxsize=1024)
def _as_element(value: Scalar, dtype: torch.dtype, text: str) -> Scalar:
    """Its `text` keeps 0.0 and -0.0 apart in the cache."""
    if dtype.is_floating_point:
        return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
    return torch.tensor(int(value), device="cpu").to(dtype).item()


def reshape(x: Node, shape: Sequence[int]) -> Node:
    if math.prod(shape) != x.size or any(size < 0 for size in shape):
        raise ValueError(f"cannot reshape {x.shape} to {tuple(shape)}")
    if x.op == "reshape":
        x = x.inputs[0]
    if x.op == "full":
        return make("full", (), shape, x.dtype, **x.attrs)
    return x if x.shape == tuple(shape) else make("reshape", (x,), shape, x.dtype)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    """Repeats axes of size one, after adding leading ones as NumPy does."""
    if x.shape == tuple(shape):
        return x
    if broadcast_shapes(x.shape, tuple(shape)) != tuple(shape):
        raise ValueError(f"cannot broadcast {x.shape} to {tuple(shape)}")
    if x.op == "full":
        return make("full", (), shape, x.dtype, **x.attrs)
    x = behind_broadcast(x)
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return x if x.shape == tuple(shape) else make("broadcast", (x,), shape, x.dtype)


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(ranked := set(filter(None, shapes))) <= 1:  # as beside scalars
        return tuple(max(ranked, default=()))
    last_axis_first = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        other_than_one = set(sizes) - {1}
        if len(other_than_one) > 1:
            raise ValueError(f"shapes {shapes} do not broadcast")
        last_axis_first.append(max(other_than_one, default=1))
    return tuple(reversed(last_axis_first))


def is_defined_on(op: str, dtype: torch.dtype) -> bool:
    if op in FLOAT_MAPS:
        return dtype.is_floating_point
    if op in BITWISE:
        return not dtype.is_floating_point
    return op not in ARITHMETIC or dtype != torch.bool


def apply(op: str, *operands: Operand) -> Node:
    """A pointwise op. There is no type promotion: operands, a condition aside, share one dtype."""
    condition, values = (operands[:1], operands[1:]) if op == "where" else ((), operands)
    dtypes = {x.dtype for x in values if isinstance(x, Node)}
    if op not in MAPS or len(dtypes) != 1:
        raise TypeError(f"{op} cannot be applied to {operands}")
    (dtype,) = dtypes
    if not is_defined_on(op, dtype):
        raise TypeError(f"{op} is not defined on {dtype}")
    nodes = [x if isinstance(x, Node) else full((), x, dtype) for x in (*condition, *values)]
    shape = nodes[0].shape
    if any(x.shape != shape for x in nodes):
        shape = broadcast_shapes(*(x.shape for x in nodes))
    return make(op, [broadcast(x, shape) for x in nodes], shape, torch.bool if op in COMPARISONS else dtype)


def behind_views(x: Node) -> Node:
    while x.op in VIEWS:
        x = x.inputs[0]
    return x


def behind_broadcast(x: Node) -> Node:
    return x.inputs[0] if x.op == "broadcast" else x


def toposort(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Every node that the roots need, inputs first. Nodes in `stop` are neither listed nor entered."""
    return postorder(roots, operator.attrgetter("inputs"), stop.__contains__ if stop else None)


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """The distinct users of each of `nodes`, which are in topological order."""
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        users[node] = []
        for x in dict.fromkeys(node.inputs):
            users.setdefault(x, []).append(node)
    return users


Rewrite = Callable[[Node], Node | None]  # gives a node's replacement, or None to leave it


def rebuild(
    roots: Sequence[Node], build: Callable[[Node, Mapping[Node, Node]], Node], given: Mapping[Node, Node]
) -> list[Node]:
    """Makes each node anew with `build(node, new)`, where `new` has the earlier ones and those `given`."""
    new = dict(given)
    with originating(""):  # which restores the origin at the end, and is too slow to enter for each node
        for node in toposort(roots, stop=given):
            _origin.set(node.origin)
            new[node] = build(node, new)
    return [new[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    return rebuild(roots, Node.over, replacements)


def rewrite(roots: Sequence[Node], replacement: Rewrite, stop: Iterable[Node] = ()) -> list[Node]:
    """Offers each node, with its inputs already rewritten, to `replacement`. Scans' bodies are included."""

    def build(node: Node, new: Mapping[Node, Node]) -> Node:
        node = node.over(new)
        if node.op == "scan":
            old: Body = node.attrs["body"]
            body = Body(old.params, tuple(rewrite(old.results, replacement)))
            node = make("scan", node.inputs, node.shape, node.dtype, **{**node.attrs, "body": body})
        return replacement(node) or node

    return rebuild(roots, build, {x: x for x in stop})


def type_name(shape: Shape, dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
