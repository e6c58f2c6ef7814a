"""The table of padding rules, and what holds for all of them: writes, views and fresh results."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ....onnx_io import torch_calls
from ....onnx_io.torch_calls import Args, Kwargs
from ....support.private.dispatch import OpOverload, schema, storage_id
from ...tracing.fakes import is_view
from ...tracing.trace import Trace
from ..arguments import leaves_of, mapped
from ..extents import Polynomial
from ..padded import NeedsExactSizes, Padded
from ..sizes import ShapeEnv

# A rule takes the operation and then its arguments, with `Padded` for tensors and extents for sizes.
PaddingRule = Callable[..., Any]
RULES: dict[str, PaddingRule] = {}  # by the operator's name, with or without its overload
ALWAYS: set[PaddingRule] = set()  # those that are needed even where no operand is padded
# Functions whose C++ code would ask for plain sizes, in terms of ones that do not.
REWRITTEN: dict[Any, Callable[..., Any]] = {}
UNKNOWN: Any = object()  # in place of a result that a rule leaves out, since layers do not use it
POINTWISE = "pointwise"  # the name under which stands the rule for all operators that have this tag


def rule(*names: str, always: bool = False) -> Callable[[PaddingRule], PaddingRule]:
    def register(function: PaddingRule) -> PaddingRule:
        RULES.update(dict.fromkeys(names, function))
        if always:
            ALWAYS.add(function)
        return function

    return register


@dataclass(frozen=True)
class Operation:
    """The operator that a rule is applied to, and the trace in which that happens."""

    op: OpOverload
    trace: Trace
    sizes: ShapeEnv
    working: Callable[..., Any]  # calls a function that works on padded tensors, outside any rule

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The operator itself, on tensors as they are, padding included."""
        args, kwargs = mapped(_unwrapped, (args, kwargs))
        return self.op(*args, **kwargs)

    def whole(self, results: Any) -> Any:
        return mapped(lambda x: Padded.whole(x, self.trace) if isinstance(x, Tensor) else x, results)

    def other(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        """Another operator, by its own rule."""
        return apply(replace(self, op=op), args, kwargs)


def padded_in(tree: Any) -> list[Padded]:
    return [x for x in leaves_of(tree) if type(x) is Padded]


def _unwrapped(leaf: Any) -> Any:
    if type(leaf) is Polynomial:
        raise NeedsExactSizes
    return leaf.tensor if type(leaf) is Padded else leaf


def _find(op: OpOverload) -> PaddingRule | None:
    if op.namespace != "aten":
        return None
    found = RULES.get(op.__name__) or RULES.get(op.overloadpacket.__name__)
    return found or (
        RULES[POINTWISE] if torch.Tag.pointwise in op.tags and not schema(op).is_mutable else None
    )


def apply(operation: Operation, args: Args, kwargs: Kwargs) -> Any:
    op, leaves = operation.op, list(leaves_of((args, kwargs)))
    found = _find(op)
    is_fixed = not any(type(x) is Polynomial or (type(x) is Padded and not x.is_full) for x in leaves)
    if is_fixed and found not in ALWAYS:
        return operation.whole(operation(*args, **kwargs))
    if any(argument.is_out for argument in schema(op).arguments) or torch.Tag.inplace_view in op.tags:
        raise NeedsExactSizes
    if found is None:
        return _in_place(operation, args, kwargs)
    try:
        results = found(operation, *args, **kwargs)
    except NeedsExactSizes:
        if not is_fixed:
            raise
        return operation.whole(operation(*args, **kwargs))
    if schema(op).is_mutable:
        return results
    if not is_view(op):
        return mapped(lambda x: _with_own_memory(x, padded_in(leaves)), results)

    def view(position: int, tensor: Tensor) -> Padded:
        return padded_in(found(operation, args[0].holding(tensor), *args[1:], **kwargs))[position]

    positions = itertools.count()
    return mapped(
        lambda x: _as_view(operation, x, args[0], functools.partial(view, next(positions))), results
    )


def _in_place(operation: Operation, args: Args, kwargs: Kwargs) -> Padded:
    pure = torch_calls.functional(operation.op)
    if pure is None or _find(pure) is None or type(args[0]) is not Padded:
        raise NeedsExactSizes
    target = args[0]
    before = target.with_fill() if target.needs_grad else target
    before = before.holding(before.tensor.clone())  # the backward pass may need it
    return written(target, operation.other(pure, before, *args[1:], **kwargs))


def written(target: Padded, values: Padded) -> Padded:
    """Writes `values` to the real elements of `target`. The padding of a view may be real in its base."""
    new, is_real = values.aligned(target.axes).tensor, target.is_real()
    if is_real is not None:
        new = torch.where(is_real, new.to(target.tensor.device, target.tensor.dtype), target.tensor)
    target.tensor.copy_(new)
    return target


def _share_memory(a: Padded, b: Padded) -> bool:
    fake = a.trace.captures.fake
    return storage_id(fake(a.tensor)) == storage_id(fake(b.tensor))


def _with_own_memory(result: Any, operands: list[Padded]) -> Any:
    """Copies a result that shares memory with an operand, since torch's would not."""
    is_shared = type(result) is Padded and any(_share_memory(result, x) for x in operands)
    return result.holding(result.tensor.clone()) if is_shared else result


def _as_view(operation: Operation, result: Padded, base: Padded, view: Callable[[Tensor], Padded]) -> Padded:
    """Makes the result act as a view, even if the rule copied. `view` applies the rule to another base."""
    if result.tensor is base.tensor:
        return result.holding(result.tensor.view_as(result.tensor))
    if _share_memory(result, base):
        return result

    def pull() -> None:
        result.tensor.copy_(view(base.tensor).tensor)

    def push() -> None:
        places = view(base.positions(base.tensor.numel()).view(base.tensor.shape))
        base.tensor.copy_(_replaced(base, places, result.tensor))

    trace = operation.trace
    trace.copied_views.note_other_strides(result.tensor)
    if operation.name == "expand":  # a write to one element would have to reach its repetitions
        trace.memory.mirror(result.tensor, trace.captures.fake(base.tensor))
    else:
        steps = (functools.partial(operation.working, step) for step in (pull, push))
        trace.copied_views.add(result.tensor, base.tensor, *steps)
    return result


def _replaced(base: Padded, places: Padded, values: Tensor) -> Tensor:
    """`base`, with `values` at the real ones of `places`, which are distinct positions in its flat form."""
    numbers = places.holding(places.positions(values.numel()).view(values.shape) + 1).masked().flatten()
    nothing = numbers.new_zeros(base.tensor.numel())
    sources = nothing.index_add(0, places.masked().flatten(), numbers).view(base.tensor.shape)
    return torch.where(sources > 0, values.flatten()[(sources - 1).clamp(min=0)], base.tensor)
