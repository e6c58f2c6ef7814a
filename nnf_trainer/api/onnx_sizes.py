"""Symbolic sizes in an imported ONNX graph, so that a module from `load_onnx` can take a range of sizes.

While a trace has such sizes, the file is imported with a `Dim` for each. The importer's rules only do
arithmetic on sizes, so they need no second form. One that needs the number itself makes that axis exact.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..frontend.padding import extents, symbolic
from ..frontend.padding.extents import Extent, Polynomial
from ..graph import composites
from ..graph.ir import Data, Graph, Node, SymbolicDim, toposort
from ..onnx_io.importer import current_node
from ..support.private.dispatch import without_dispatch_modes, without_function_modes
from ..support.profile_hooks import Unobserved


def _arithmetic(function: Callable[[Any, Any], Extent]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A method of `Dim`, and its reflection."""

    def method(a: Any, b: Any) -> Any:
        if not (isinstance(a, int | Dim) and isinstance(b, int | Dim)):
            return NotImplemented if Node in (type(a), type(b)) else function(_plain(a), _plain(b))
        return _dim(function(_extent(a), _extent(b)))

    return method, lambda b, a: method(a, b)


def _ordering(relation: Callable[[Any, Any], bool]) -> Callable[..., bool]:
    """Where the range does not settle a comparison, the program is guarded by it."""
    return lambda a, b: relation(a.extent, _extent(b)) if isinstance(b, int | Dim) else NotImplemented


class Dim(SymbolicDim):
    """A size that changes, in a node's shape or attributes."""

    def __init__(self, extent: Polynomial) -> None:
        self.extent, self.largest = extent, extents.highest(extent)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __divmod__, __rdivmod__ = lambda a, b: (a // b, a % b), lambda b, a: (a // b, a % b)
    __lt__, __le__, __gt__, __ge__ = map(_ordering, (operator.lt, operator.le, operator.gt, operator.ge))

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def __neg__(self) -> Any:
        return 0 - self

    def __eq__(self, other: object) -> bool:
        """Whether the two are always equal. Only a comparison with 0 or 1 becomes a guard.

        The graph's constructors ask only to take a shortcut or to raise, except about those two sizes.
        """
        if isinstance(other, Dim):
            return extents.formula(self.extent) == extents.formula(other.extent)
        return other in (0, 1) and self.extent == other

    def __hash__(self) -> int:
        return hash(extents.formula(self.extent))

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return symbolic.exactly(self.extent, f"the ONNX node {current_node.get()} needs a fixed size")

    def __repr__(self) -> str:
        return f"up to {self.largest}"


def _dim(extent: Extent) -> Any:
    return extent if isinstance(extent, int) else Dim(extent)


def _extent(size: Any) -> Extent:
    return size.extent if isinstance(size, Dim) else size


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, Dim) else number


def graph_shape(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Its shape, with a `Dim` for each symbolic size."""
    return tuple(Dim(x.extent) if type(x) is symbolic.SymbolicSize else x for x in tensor.shape)


def import_symbolically(dims: Sequence[Dim], import_graph: Callable[[], Graph]) -> Graph:
    """The graph for inputs that have these sizes, with the trace's own symbolic sizes in place of them."""
    with _outside_the_trace():
        try:
            graph = import_graph()
        except ValueError as error:
            # Sizes may match in this batch without being always equal. If they do not, the next trace raises.
            symbols = [symbol for dim in dims for symbol in dim.extent.symbols]
            dims[0].extent.shape_env.specialize(symbols, str(error))
        return _for_the_trace(graph.rewritten(_without_symbolic_norm), {})


def _without_symbolic_norm(node: Node) -> Node | None:
    """A norm runs as `layer_norm`, whose axes must have fixed sizes. Over others it is spelled out."""
    is_symbolic = node.op == "normalize" and any(isinstance(node.shape[i], Dim) for i in node.attrs["axes"])
    return composites.expand(node) if is_symbolic else None


@contextmanager
def _outside_the_trace() -> Iterator[None]:
    """Importing folds constants with torch. A trace's sizes belong to its thread, so no other can do it."""
    with Unobserved(), without_dispatch_modes(), without_function_modes():
        yield


def _for_the_trace(value: Any, copies: dict[Node, Node]) -> Any:
    """A copy of a graph, or of any part of one. Its nodes are not interned, as such sizes have no hash."""
    match value:
        case Dim(extent=extent):
            return extent.shape_env.symbolic_size(extent)
        case Node():
            for node in toposort([value], stop=copies):
                copies[node] = Node()
                for name in set(Node.__slots__) - {"__weakref__"}:
                    setattr(copies[node], name, _for_the_trace(getattr(node, name), copies))
            return copies[value]
        case tuple():
            return tuple(_for_the_trace(item, copies) for item in value)
        case dict():
            return {key: _for_the_trace(item, copies) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, Data | type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **_for_the_trace(fields, copies))
    return value
