"""A tensor with its padded axes, and the few things from which the rules for operators are made."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...onnx_io import values
from ..tracing.trace import Trace
from . import symbolic
from .axes import Axis
from .extents import Extent, formula


class NeedsExactSizes(Exception):
    """A rule cannot serve this call. Any message says why."""


@dataclass(frozen=True, eq=False)
class Padded:
    """`tensor` has the shape of the axes' capacities. Any of the axes, or all, may be full."""

    tensor: Tensor
    axes: tuple[Axis, ...]
    trace: Trace

    @staticmethod
    def whole(tensor: Tensor, trace: Trace) -> "Padded":
        return Padded(tensor, tuple(map(Axis.of, tensor.shape)), trace)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> list[Extent]:
        return [axis.extent for axis in self.axes]

    @property
    def is_full(self) -> bool:
        return all(axis.is_full for axis in self.axes)

    @property
    def needs_grad(self) -> bool:
        return self.tensor.requires_grad and torch.is_grad_enabled()

    def holding(self, tensor: Tensor) -> "Padded":
        return replace(self, tensor=tensor)

    def result(self, tensor: Tensor, axes: Iterable[Axis | Extent]) -> "Padded":
        """Another tensor of the same trace. An extent stands for a compact axis of the tensor's own size."""
        pairs = zip(axes, tensor.shape, strict=True)
        wanted = [axis if isinstance(axis, Axis) else Axis.of(axis, capacity) for axis, capacity in pairs]
        assert [axis.capacity for axis in wanted] == list(tensor.shape)
        for dim, axis in enumerate(wanted):
            if isinstance(axis.extent, int) and not axis.is_full:  # a fixed size needs no padding
                tensor, wanted[dim] = tensor.narrow(dim, 0, axis.extent), Axis.of(axis.extent)
        return Padded(tensor, tuple(wanted), self.trace)

    def dims(self, dims: int | Iterable[int] | None) -> list[int]:
        """These axes, counted from the front. None means all."""
        if dims is None or not self.rank:
            return list(range(self.rank))
        return [range(self.rank)[dim] for dim in ([dims] if isinstance(dims, int) else dims)]

    def axes_with(self, dim: int, *others: Axis | Extent) -> list[Axis | Extent]:
        """Its axes, with `others` in place of one."""
        (dim,) = self.dims(dim)
        return [*self.axes[:dim], *others, *self.axes[dim + 1 :]]

    def require_full(self, dims: int | Iterable[int] | None) -> None:
        if not all(self.axes[dim].is_full for dim in self.dims(dims)):
            raise NeedsExactSizes

    # Scalars and positions, on its device.

    def scalar(self, extent: Extent) -> Any:
        """An int, or a tensor that holds one."""
        if isinstance(extent, int):
            return extent
        return self.trace.memory.new(symbolic.as_value(extent), self.tensor.device)

    def count(self, dims: int | Iterable[int] | None) -> Any:
        return self.scalar(math.prod(self.axes[dim].extent for dim in self.dims(dims)))

    def positions(self, count: int) -> Tensor:
        return torch.arange(count, device=self.tensor.device)

    def _coordinates(self, axis: Axis) -> list[Tensor]:
        """For each position of the axis, where it is along each factor."""
        ranges = [self.positions(factor.capacity) for factor in axis.factors]
        return ranges if axis.is_compact else [x.flatten() for x in torch.meshgrid(*ranges, indexing="ij")]

    def order(self, axis: Axis) -> Tensor:
        """For each real position of the axis, where it would be with no padding."""
        order, *inner = self._coordinates(axis)
        for coordinate, factor in zip(inner, axis.factors[1:]):
            order = order * self.scalar(factor.extent) + coordinate
        return order

    def located(self, axis: Axis, order: Tensor) -> Tensor:
        """The inverse of `order`."""
        position, stride = torch.zeros_like(order), 1
        for factor in reversed(axis.factors[1:]):
            extent = self.scalar(factor.extent)
            extent = extent.clamp(min=1) if isinstance(extent, Tensor) else extent
            position, order = position + order % extent * stride, order // extent
            stride *= factor.capacity
        return position + order * stride

    @contextlib.contextmanager
    def drawing(self, axes: Sequence[Axis]) -> Iterator[None]:
        """Inside, a random tensor with these axes has in each real element what it would with no padding."""

        def order() -> Tensor:
            found = self.positions(1).int().squeeze()
            for axis in axes:
                found = found.unsqueeze(-1) * self.scalar(axis.extent) + self.order(axis).int()
            return found

        count = values.cast(symbolic.as_value(math.prod(axis.extent for axis in axes)), torch.int32)
        self.trace.unpadded_order = self._once(("order", *(axis.key for axis in axes)), order), count
        try:
            yield
        finally:
            self.trace.unpadded_order = None

    def is_real(self, dims: int | Iterable[int] | None = None) -> Tensor | None:
        """A mask that broadcasts to the tensor, or None if these axes have no padding.

        It is made of views of one comparison for each size, however axes have been merged, so that later
        stages can tell where two masks are the same.
        """
        padded = [dim for dim in self.dims(dims) if not self.axes[dim].is_full]
        if not padded:
            return None
        key = "mask", *((self.rank - dim, self.axes[dim].key) for dim in padded)
        return self.trace.memory.new(self._once(key, lambda: self._mask(padded)), self.tensor.device)

    def _mask(self, dims: Iterable[int]) -> Tensor:
        parts = []
        for dim in dims:
            axis, outer = self.axes[dim], 1
            for factor in axis.factors:
                if not factor.is_full:
                    run = math.gcd(factor.capacity, *(weight for _, weight in formula(factor.extent))) or 1
                    count = factor.capacity // run
                    part = (self.positions(count) < self.scalar(factor.extent // run)).view(1, count, 1)
                    part = part.expand(outer, count, axis.capacity // (outer * count or 1))
                    parts.append(part.reshape(axis.capacity, *[1] * (self.rank - dim - 1)))
                outer *= factor.capacity
        return functools.reduce(operator.and_, parts)

    def _once(self, key: Hashable, make: Callable[[], Tensor]) -> values.Value:
        """A value that follows from sizes alone. Every layer asks for the same few."""
        made = self.trace.made_of_sizes
        if key not in made:
            made[key] = self.trace.memory.read(make())
        return made[key]

    # Hiding and moving the padding.

    def masked(self, dims: int | Iterable[int] | None = None, fill: Any = 0) -> Tensor:
        """With `fill` in the padding of these axes, where the gradient then is zero."""
        mask = self.is_real(dims)
        return self.tensor if mask is None else self.tensor.masked_fill(~mask, fill)

    def with_fill(self, dims: int | Iterable[int] | None = None, fill: Any = 0) -> "Padded":
        return self.holding(self.masked(dims, fill))

    def grad_masked(self, dims: int | Iterable[int] | None = None) -> "Padded":
        """The same tensor, with a gradient that is zero in the padding of these axes."""
        return self.with_fill(dims) if self.needs_grad else self

    def taken(self, dim: int, index: Tensor, axis: Axis | Extent) -> "Padded":
        """Its elements at these positions, which make up `axis`. In its padding `index` may be anything."""
        index = index.clamp(0, self.tensor.shape[dim] - 1)
        return self.result(self.tensor.index_select(dim, index), self.axes_with(dim, axis)).grad_masked(dim)

    def fitted(self, dim: int, axis: Axis) -> "Padded":
        """The same elements, laid out along `dim` as `axis` says."""
        own = self.axes[dim]
        if own.key == axis.key:
            return self
        if own.extent != axis.extent:
            raise RuntimeError(f"the sizes {own.extent} and {axis.extent} do not match")
        if not (own.is_compact and axis.is_compact):
            return self.taken(dim, self.located(own, self.order(axis)), axis)
        return self.result(resized(self.tensor, dim, axis.capacity), self.axes_with(dim, axis))

    def compacted(self, dims: int | Iterable[int] | None = None) -> "Padded":
        for dim in self.dims(dims):
            self = self.fitted(dim, self.axes[dim].compacted())
        return self

    def aligned(self, axes: Sequence[Axis]) -> "Padded":
        """Ready to be broadcast to `axes`. The gradient of that is a sum, which must see no padding."""
        first = len(axes) - self.rank
        for dim, own in enumerate(self.axes):
            if not own.is_one:
                self = self.fitted(dim, axes[first + dim])
        lacking = [
            dim
            for dim, axis in enumerate(axes)
            if not axis.is_full and (dim < first or self.axes[dim - first].is_one)
        ]
        if not (lacking and self.needs_grad):
            return self
        wanted = [Axis.of(1)] * first + list(self.axes)
        wanted = [axes[dim] if dim in lacking else axis for dim, axis in enumerate(wanted)]
        return self.result(self.tensor.expand([axis.capacity for axis in wanted]), wanted).with_fill(lacking)


def resized(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Cut off, or extended with zeros."""
    growth = size - tensor.shape[dim]
    if growth <= 0:
        return tensor.narrow(dim, 0, size) if growth else tensor
    return torch.constant_pad_nd(tensor, [0, 0] * (tensor.dim() - 1 - dim % tensor.dim()) + [0, growth])


def common_axis(axes: Iterable[Axis]) -> Axis:
    """A layout for axes that are to have one extent. It is the least work for most of them."""
    return min(axes, key=lambda axis: (not axis.is_full, axis.is_compact, axis.capacity))


def broadcast_axes(shapes: Iterable[Sequence[Axis]]) -> list[Axis]:
    shapes = list(shapes)
    found = []
    for dim in range(-max(map(len, shapes), default=0), 0):
        wide = [axes[dim] for axes in shapes if len(axes) >= -dim and not axes[dim].is_one]
        found.append(common_axis(wide) if wide else Axis.of(1))
    return found


def least(dtype: torch.dtype) -> Any:
    return -math.inf if dtype.is_floating_point else False if dtype == torch.bool else torch.iinfo(dtype).min


def greatest(dtype: torch.dtype) -> Any:
    return math.inf if dtype.is_floating_point else True if dtype == torch.bool else torch.iinfo(dtype).max
