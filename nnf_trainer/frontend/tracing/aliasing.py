"""Turns views and in-place writes into pure operators.

Each storage has one value, its contents. A tensor is a layout over a storage, and its value is the contents
seen through the view operators that made that layout. A write goes back through their inverses.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...graph.ops import Type, inverse
from ...onnx_io.values import Value, iota, reshape
from ...support import trees
from ...support.private.dispatch import (
    RESHAPE_ALIAS,
    UNSAFE_VIEW,
    FakeTensor,
    OpOverload,
    storage_id,
    without_function_modes,
)
from .fakes import Fakes, Layout, intersect, memory_order, unseen

aten = torch.ops.aten
Apply = Callable[[OpOverload, Sequence[Any], Mapping[str, Any], Sequence[Type]], list[Value]]

UNFOLLOWED_VIEW = "a conjugate, or a reshaped or expanded view whose place only the running step knows"
_RESHAPES = (aten.view, UNSAFE_VIEW, RESHAPE_ALIAS, aten.squeeze, aten.unsqueeze)
_SPLITS = (aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
_SCATTERS = {aten.slice: aten.slice_scatter.default, aten.select: aten.select_scatter.default}
# Views that are undone by one operator on the same arguments.
_UNDONE_BY = {
    aten.t: aten.t.default,
    aten.transpose: aten.transpose.int,
    aten.view_as_real: aten.view_as_complex.default,
    aten.view_as_complex: aten.view_as_real.default,
}


@dataclass(frozen=True)
class ViewOp:
    """One result of one view operator. `args` leaves out the tensor."""

    op: OpOverload
    args: Sequence[Any]
    types: Sequence[Type]
    position: int = 0
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def of(self, parent: Value, apply: Apply) -> Value:
        return apply(self.op, [parent, *self.args], self.kwargs, self.types)[self.position]

    def undo(self, parent: Value, part: Value) -> tuple[OpOverload, list[Any]] | None:
        """The call that gives `parent` with this view replaced by `part`, if there is a simple one."""
        kind = self.op.overloadpacket
        if kind in _RESHAPES and part.dtype == parent.dtype:
            return aten.view.default, [part, parent.shape]
        if kind in _UNDONE_BY:
            return _UNDONE_BY[kind], [part, *self.args]
        if kind is aten.permute:
            return self.op, [part, inverse([axis % part.rank for axis in self.args[0]])]
        if kind in _SCATTERS:
            return _SCATTERS[kind], [parent, part, *self.args]
        if kind is aten.unbind:
            axis = self.args[0] if self.args else 0
            return aten.select_scatter.default, [parent, part, axis, self.position]
        if kind in _SPLITS:
            axis = self.args[1] if len(self.args) > 1 else 0
            start = sum(shape[axis] for shape, _ in self.types[: self.position])
            return aten.slice_scatter.default, [parent, part, axis, start, start + part.shape[axis]]
        return None


@dataclass(eq=False)
class Storage:
    """One block of fake memory."""

    handle: torch.UntypedStorage  # held so that its address is not used again
    base: Layout  # the layout of the tensor that it was allocated for, whose value is `contents`
    contents: Value
    views: dict[Layout, tuple[ViewOp, ...]]  # the steps from `base` to each layout
    seen: dict[Layout, Value] = field(default_factory=dict)  # the views read since the last write
    writes: int = 0
    has_equal_views: bool = False  # whether different steps led to one layout, and so count as one view
    # The storages that are one memory in PyTorch, where a view was traced as a copy. They share this list.
    mirrors: list["Storage"] = field(default_factory=list)
    outdated: bool = False  # whether one of the mirrors was written

    def with_mirrors(self) -> list["Storage"]:
        """All the storages that in PyTorch are this one."""
        return self.mirrors or [self]


class Location(NamedTuple):
    """Where a tensor's numbers are."""

    storage: Storage
    layout: Layout

    def overlaps(self, other: "Location") -> bool:
        if self.storage is other.storage:
            return intersect(self.layout.span, other.layout.span)
        return other.storage in self.storage.with_mirrors()


class Memory:
    """The ONNX value that each fake tensor holds. `Edges` decides whether a read passes a gradient on."""

    def __init__(self, apply: Apply) -> None:
        self.fakes = Fakes()
        self._apply = apply
        self._storages: dict[int, Storage] = {}
        self.written_mirrors: list[Storage] = []  # until `CopiedViews` has passed those writes on

    def new(self, value: Value, device: torch.device, strides: Sequence[int] | None = None) -> Tensor:
        """A fake tensor of its own that holds `value`."""
        tensor = self.fakes.new(value.shape, value.dtype, device, strides)
        with unseen():
            self.hold(tensor, value)
        return tensor

    def hold(self, tensor: Tensor, value: Value) -> None:
        """Takes note of a newly allocated tensor."""
        handle, layout = tensor.untyped_storage(), Layout.of(tensor)
        self._storages[storage_id(tensor)] = Storage(handle, layout, value, {layout: ()})

    def mirror(self, copy: Tensor, original: Tensor) -> None:
        """Takes note of a copy that in PyTorch is a view. It is right until one of the two is written."""
        ours, theirs = self.storage(copy), self.storage(original)
        theirs.mirrors = theirs.with_mirrors()
        for storage in [] if ours.mirrors is theirs.mirrors else ours.with_mirrors():
            storage.mirrors = theirs.mirrors
            theirs.mirrors.append(storage)

    def find(self, tensor: Tensor) -> Storage | None:
        return self._storages.get(storage_id(tensor))

    def storages_in(self, tree: Any, fake_of: Callable[[Tensor], Tensor] = lambda x: x) -> list[Storage]:
        """Those of the fake tensors in `tree`, which may be wrapped by `vmap` and its like."""
        with without_function_modes():
            tensors = [fake_of(torch.func.debug_unwrap(x)) for x in trees.tensors_in(tree)]
            return [storage for x in tensors if isinstance(x, FakeTensor) and (storage := self.find(x))]

    def storage(self, tensor: Tensor) -> Storage:
        """The storage of a tensor that is to be read or written."""
        storage = self.find(tensor)
        if storage is None:
            raise UnsupportedError("a tensor is kept from one step to the next outside a parameter or buffer")
        if storage.outdated:
            raise UnsupportedError(f"{UNFOLLOWED_VIEW}, is used after a write")
        return storage

    def place(self, tensor: Tensor) -> Location:
        return Location(self.storage(tensor), Layout.of(tensor))

    def write_counts(self) -> dict[Storage, int]:
        return {storage: storage.writes for storage in self._storages.values()}

    def add_view(self, view: Tensor, parent: Layout, step: ViewOp, value: Value) -> None:
        """Takes note that `step` made `view` from the layout `parent`, and that it holds `value` now."""
        storage, layout = self.storage(view), Layout.of(view)
        steps = (*self._steps(storage, parent), step)
        if storage.views.setdefault(layout, steps) != steps:
            storage.has_equal_views = True
        storage.seen.setdefault(layout, value)

    def read(self, tensor: Tensor) -> Value:
        storage, layout = self.storage(tensor), Layout.of(tensor)
        if layout not in storage.seen:
            storage.seen[layout] = self._viewed(storage, layout, storage.contents)
        return storage.seen[layout]

    def write(self, tensor: Tensor, value: Value) -> None:
        storage, layout = self.storage(tensor), Layout.of(tensor)
        storage.contents = self._replaced(storage, layout, value)
        storage.seen = {layout: value}
        storage.writes += 1
        for mirror in storage.mirrors:
            mirror.outdated = mirror is not storage
        if storage.mirrors:
            self.written_mirrors.append(storage)

    def derived(self, view: Tensor, parent: Layout, value: Value) -> Value:
        """What `view` would hold if `parent`, over the same storage, held `value`."""
        storage = self.storage(view)
        return self._viewed(storage, Layout.of(view), self._replaced(storage, parent, value))

    def _viewed(self, storage: Storage, layout: Layout, contents: Value) -> Value:
        for step in self._steps(storage, layout):
            contents = step.of(contents, self._apply)
        return contents

    def _replaced(self, storage: Storage, layout: Layout, part: Value) -> Value:
        """The contents, with the elements at `layout` replaced by `part`."""
        steps, parents, value = self._steps(storage, layout), [storage.contents], part
        for step in steps[:-1]:
            parents.append(step.of(parents[-1], self._apply))
        for step, parent in zip(reversed(steps), reversed(parents)):
            call = step.undo(parent, value)
            if call is None:
                return self._scattered(storage, layout, part)
            (value,) = self._apply(*call, {}, [parent.type])
        return value

    def _scattered(self, storage: Storage, layout: Layout, part: Value) -> Value:
        """`_replaced` for any view: the same view of each element's position says where `part` goes."""
        contents = storage.contents
        positions = reshape(iota(contents.size), contents.shape)
        for step in _strided(storage.base, layout, torch.int64):
            positions = step.of(positions, self._apply)
        flat_type = ((contents.size,), contents.dtype)
        (flat,) = self._apply(aten.view.default, [contents, (contents.size,)], {}, [flat_type])
        (flat,) = self._apply(aten.index_put.default, [flat, [positions], part], {}, [flat_type])
        return self._apply(aten.view.default, [flat, contents.shape], {}, [contents.type])[0]

    def _steps(self, storage: Storage, layout: Layout) -> tuple[ViewOp, ...]:
        if layout not in storage.views:
            storage.views[layout] = _strided(storage.base, layout, layout.dtype)
        return storage.views[layout]


def _strided(base: Layout, layout: Layout, dtype: torch.dtype) -> tuple[ViewOp, ...]:
    """The steps to a layout that no known view made: flatten the base as it lies in memory, then stride."""
    if not base.is_dense or base.dtype != layout.dtype:
        raise UnsupportedError("a tensor's memory is reinterpreted in a way that cannot be followed")
    order, size = memory_order(base.strides), torch.Size(base.shape).numel()
    geometry = [layout.shape, layout.strides, layout.offset - base.offset]
    return (
        ViewOp(aten.permute.default, [order], [(tuple(base.shape[axis] for axis in order), dtype)]),
        ViewOp(aten.view.default, [[size]], [((size,), dtype)]),
        ViewOp(aten.as_strided.default, geometry, [(layout.shape, dtype)]),
    )
