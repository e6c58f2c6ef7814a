"""The function mode that carries out each torch call on padded tensors.

The call is made on `SymbolicTensor`s, which have the extents as their sizes. Torch takes it apart into ATen
operators, and a rule does each of those on the padded tensors, in ordinary operators that the tracer sees.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch

from ...support.private.autograd import base_of, is_in_custom_function
from ...support.private.dispatch import OpOverload, new_wrapper, schema, without_function_modes
from ...support.private.objects import active_modes
from ..autograd.edges import Edge
from ..dynamism import Range
from ..tracing.fakes import Intercepting
from ..tracing.trace import Trace
from . import extents, rules, symbolic
from .arguments import leaves_of, mapped
from .axes import Axis
from .extents import Polynomial
from .padded import NeedsExactSizes, Padded
from .sizes import ShapeEnv

# Those attributes of a tensor whose values depend on its sizes. Others are read from the padded tensor.
_SIZED_ATTRIBUTES = ("shape", "nbytes", "T", "mT", "H", "mH", "real")
# These concern a tensor's memory or history, so they run on the padded tensor. They keep its axes.
_UNSIZED = (
    *(Tensor.contiguous, Tensor.is_contiguous, Tensor.requires_grad_, Tensor.retain_grad, Tensor.detach_),
    *(Tensor.dim, Tensor.is_floating_point, Tensor.is_complex, Tensor.element_size, Tensor.__hash__),
)
_NEEDS_LAYOUT = (
    Tensor.stride,
    Tensor.storage_offset,
    Tensor.data_ptr,
    Tensor.untyped_storage,
    Tensor.__reduce_ex__,
)


class SymbolicTensor(Tensor):
    """Has the sizes that the objective should see, and no elements."""

    padded: Padded
    is_known = True

    @staticmethod
    def __new__(cls, padded: Padded) -> "SymbolicTensor":
        layout = padded.shape, symbolic.contiguous_strides(padded.shape)
        shape, strides = (list(map(symbolic.to_torch, sizes)) for sizes in layout)
        wrapper = new_wrapper(cls, shape, strides, dtype=padded.tensor.dtype, device=padded.tensor.device)
        wrapper.padded = padded
        return wrapper

    @staticmethod
    def unknown(like: Padded) -> "SymbolicTensor":
        """For a result that a rule leaves out, and for all that is made of it."""
        wrapper = SymbolicTensor(like)
        wrapper.is_known = False
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *call: Any) -> Any:  # type: ignore[override]
        raise NeedsExactSizes  # it has outlived its call


class Padder(TorchFunctionMode):
    def __init__(self, trace: Trace, sizes: ShapeEnv) -> None:
        super().__init__()
        self.trace, self.sizes = trace, sizes
        self._known: dict[int, Padded] = {}  # by the `id` of the tensor that the objective holds
        self._former_edges: dict[Edge | None, Padded] = {}
        self._forbidden: dict[int, tuple[Tensor, Sequence[Tensor], str]] = {}
        self._is_working = False  # while a rule runs, the tracer is meant to see padded tensors
        trace.require_exact, trace.note_alias = self.require_exact, self._note_alias

    def hold(self, padded: Padded) -> Tensor:
        """Remembers the axes, and gives the tensor that the objective will hold."""
        if not padded.is_full:
            self._known[id(padded.tensor)] = padded
            self.trace.copied_views.note_other_strides(padded.tensor)
            if is_in_custom_function():  # if this is an operand that it writes, its history is about to go
                with self.trace.recording():
                    self._former_edges[self.trace.edges.edge_of(padded.tensor)] = padded
        return padded.tensor

    def padded(self, tensor: Tensor) -> Padded:
        with without_function_modes():
            return self._known.get(id(tensor)) or Padded.whole(tensor, self.trace)

    def by_edge(self) -> dict[Edge | None, Padded]:
        """The padded tensors, by the place in autograd's graph to which their gradients go."""
        return self._former_edges | {self.trace.edges.edge_of(x.tensor): x for x in self._known.values()}

    def padded_tensors(self) -> Collection[Padded]:
        return self._known.values()

    def forbid(self, tensor: Tensor, padded: Sequence[Tensor], cause: str) -> None:
        """If the objective uses `tensor`, it is traced again with exact sizes for those of `padded`."""
        self._forbidden[id(tensor)] = tensor, padded, cause

    def _note_alias(self, alias: Tensor, tensor: Tensor) -> None:
        """Autograd detaches the results that a custom Function saves, and no function mode sees that."""
        if id(tensor) in self._known and not self._is_working:
            self.hold(self._known[id(tensor)].holding(alias))

    def involves(self, tree: Any) -> bool:
        return bool(self.sizes.origins) and bool(self._polynomials(tree))

    def _polynomials(self, tree: Any) -> list[Polynomial]:
        found = []
        for leaf in leaves_of(tree):
            padded = leaf.padded if type(leaf) is SymbolicTensor else self._known.get(id(leaf))
            sizes = [symbolic.from_torch(leaf)] if padded is None else padded.shape
            found += [size for size in sizes if type(size) is Polynomial]
        return found

    def require_exact(self, tree: Any, cause: str) -> None:
        if self._known and not self._is_working:
            self._specialize(tree, cause)

    def _specialize(self, tree: Any, cause: str) -> None:
        if found := self._polynomials(tree):
            self.sizes.specialize([symbol for polynomial in found for symbol in polynomial.symbols], cause)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for leaf in leaves_of((args, kwargs)) if self._forbidden else ():
            if id(leaf) in self._forbidden:
                self._specialize(*self._forbidden[id(leaf)][1:])
        args = rules.with_sizes_read(self.sizes, function, args)
        if not (self.involves((args, kwargs)) or rules.may_size_by_values(function, args, kwargs)):
            with self._seeing_padding(self._has_view_of_padded((args, kwargs))):
                return function(*args, **kwargs)
        name = getattr(function, "__name__", "a function")
        attribute = function.__self__.__name__ if name in ("__get__", "__set__") else None
        if function in _UNSIZED or attribute == "data":
            return self.run(lambda x, *rest: _like(x, function(x.tensor, *rest, **kwargs)), *args)
        if attribute is not None and attribute not in _SIZED_ATTRIBUTES:
            return self._working(function, *args)  # for a view's history, autograd may take the view again
        if function in _NEEDS_LAYOUT:
            self._specialize((args, kwargs), f"{name} is called")
        return self._call_symbolically(rules.REWRITTEN.get(function, function), args, kwargs)

    def run(self, rule: Callable[..., Any], *args: Any) -> Any:
        """Calls a function that takes and gives `Padded` for the objective's tensors."""
        operands = mapped(lambda x: self.padded(x) if isinstance(x, Tensor) else x, args)
        try:
            results = self._working(rule, *operands)
        except NeedsExactSizes as error:
            self._specialize(args, str(error) or "this layer cannot take a size that changes")
            raise
        return mapped(lambda x: self.hold(x) if type(x) is Padded else x, results)

    def _working(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._seeing_padding(), self.trace.recording():
            return function(*args)

    @contextlib.contextmanager
    def _seeing_padding(self, is_meant: bool = True) -> Iterator[None]:
        was_working, self._is_working = self._is_working, self._is_working or is_meant
        try:
            yield
        finally:
            self._is_working = was_working

    def _has_view_of_padded(self, tree: Any) -> bool:
        """Whether one of the tensors is a view of a padded one. After a write, autograd reads its base."""
        if not self._known:
            return False
        with without_function_modes():
            return any(id(base_of(x)) in self._known for x in leaves_of(tree) if isinstance(x, Tensor))

    def _call_symbolically(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        wrappers: dict[int, SymbolicTensor] = {}

        def wrapper(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return symbolic.to_torch(leaf.extent) if type(leaf) is symbolic.SymbolicSize else leaf
            if id(leaf) not in wrappers:
                wrappers[id(leaf)] = SymbolicTensor(self.padded(leaf))
            return wrappers[id(leaf)]

        args, kwargs = self._working(mapped, wrapper, (args, kwargs))
        with Intercepting(self._operator):
            returned = function(*args, **kwargs)
        if _has_unknown(returned):
            self._specialize((args, kwargs), "a result that layers do not need is asked for")
        return mapped(self._for_objective, returned)

    def _for_objective(self, leaf: Any) -> Any:
        if type(leaf) is SymbolicTensor:
            if leaf.requires_grad:  # a factory was asked for that
                leaf.padded.tensor.requires_grad_()
            return self.hold(leaf.padded)
        if type(leaf) is torch.SymBool:
            return bool(leaf)
        return self.sizes.for_python(symbolic.from_torch(leaf)) if type(leaf) is torch.SymInt else leaf

    def _operator(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].padded.tensor.device

        def operand(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.padded if type(leaf) is SymbolicTensor else Padded.whole(leaf, self.trace)
            return symbolic.from_torch(leaf)

        def apply() -> Any:
            operation = rules.Operation(op, self.trace, self.sizes, self._working)
            with enable_reentrant_dispatch(), torch.autocast(self.trace.device.type, enabled=False):
                return rules.apply(operation, *mapped(operand, (args, kwargs)))

        def result(leaf: Any) -> Any:
            if leaf is rules.UNKNOWN:
                return SymbolicTensor.unknown(args[0].padded)
            if type(leaf) is not Padded:
                return leaf
            if reads_unknown:
                return SymbolicTensor.unknown(leaf)
            return args[0] if is_in_place and leaf.tensor is args[0].padded.tensor else SymbolicTensor(leaf)

        is_in_place = schema(op).is_mutable and type(args[0]) is SymbolicTensor
        reads_unknown = _has_unknown((args, kwargs))
        try:
            if reads_unknown and schema(op).is_mutable:
                raise NeedsExactSizes
            return self._working(mapped, result, self._working(apply))
        except NeedsExactSizes:
            self._specialize((args, kwargs), f"{op} cannot take a size that changes")
            raise

    # The edges of the objective.

    def add_leaf(self, position: int, leaf: Any) -> Tensor:
        """The fake for a tensor of the batch."""
        shape = [self._extents.get((position, dim), size) for dim, size in enumerate(leaf.shape)]
        if all(isinstance(size, int) for size in shape):
            return self.trace.fed.add(position, leaf)
        fake = self.trace.fed.add(position, leaf, list(map(extents.highest, shape)))
        return self.hold(Padded(fake, tuple(map(Axis.of, shape)), self.trace))

    @functools.cached_property
    def _extents(self) -> dict[tuple[int, int], Polynomial]:
        ranges: Sequence[Range] = self.trace.dynamism.ranges if self.trace.dynamism else ()
        symbols = [self.sizes.of_range(each) for each in ranges]
        return {axis: symbol for each, symbol in zip(ranges, symbols) for axis in each.axes}

    def for_output(self, tensor: Tensor) -> tuple[Tensor, list[Any] | None]:
        """The tensor with all its padding at the ends of its axes, and its real shape if it has padding.

        That padding is replaced by zeros, which shows the compiler that it need not be computed.
        """
        if id(tensor) not in self._known:
            return tensor, None
        with torch.enable_grad():
            padded = self._working(lambda: self._known[id(tensor)].compacted().with_fill())
        return padded.tensor, list(map(self.sizes.for_python, padded.shape))


def _has_unknown(tree: Any) -> bool:
    return any(type(leaf) is SymbolicTensor and not leaf.is_known for leaf in leaves_of(tree))


def _like(padded: Padded, result: Any) -> Any:
    return padded.holding(result) if isinstance(result, Tensor) else result


@contextlib.contextmanager
def without_extents() -> Iterator[Callable[[Tensor], bool]]:
    """For an objective of ours that looks at memory and histories. Inside, torch sees the padded tensors.

    It gives a function that tells whether a tensor has padding.
    """
    padder = next((mode for mode in active_modes() if isinstance(mode, Padder)), None)
    with padder._seeing_padding() if padder else contextlib.nullcontext(), without_function_modes():
        yield lambda tensor: padder is not None and padder.involves(tensor)
