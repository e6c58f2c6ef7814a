"""Subscripts that hold a scalar tensor, as in `x[i]`. Torch would read it as a number, so we gather."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...onnx_io import values
from ...support.private.dispatch import without_function_modes
from ..scalars.traced_arrays import as_index
from .fakes import Layout
from .trace import Handlers, Trace


class Subscripts:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def handlers(self) -> Handlers:
        return {
            Tensor.__getitem__: lambda function, x, key: self._get_item(function, x, as_index(key)),
            Tensor.__setitem__: lambda function, x, key, value: self._set_item(
                function, x, as_index(key), value
            ),
        }

    def _is_position(self, item: Any) -> bool:
        """Whether this part of a subscript is an integer that is known only at run time."""
        if not isinstance(item, Tensor) or item.dim() or item.dtype not in (torch.int32, torch.int64):
            return False
        with self._trace.recording():
            nodes = values.toposort([self._trace.edges.read(item).node])
        return any(node.op == "Input" for node in nodes)

    def _get_item(self, function: Any, tensor: Tensor, key: Any) -> Tensor:
        return function(*self._without_positions(tensor, key))

    def _without_positions(self, tensor: Tensor, key: Any) -> tuple[Tensor, Any]:
        """Each such position is gathered into an axis of size one, from which the subscript then takes 0."""
        items = list(key) if isinstance(key, tuple) else [key]
        places = [i for i, item in enumerate(items) if self._is_position(item)]
        if not places:
            return tensor, key
        picked = tensor
        for i in places:
            picked = self._gathered(picked, _axis_of(items, i, tensor.dim()), items[i])
            items[i] = 0
        return picked, tuple(items)

    def _gathered(self, tensor: Tensor, axis: int, position: Tensor) -> Tensor:
        """In PyTorch this is a view."""
        key: Any = (*[slice(None)] * axis, position.reshape(1).clone())  # the position may be changed later
        copy, views = tensor[key], self._trace.copied_views
        with without_function_modes():
            layout = Layout.of(tensor)
        if layout.may_overlap or views.has_other_strides(tensor):
            views.note_other_strides(copy)
        else:  # with the view's strides, `reshape` and its like copy just where they do in eager PyTorch
            copy = tensor.new_empty_strided(copy.shape, layout.strides).copy_(copy)
        views.add(
            copy, tensor, pull=lambda: copy.copy_(tensor[key]), push=lambda: tensor.__setitem__(key, copy)
        )
        return copy

    def _set_item(self, function: Any, tensor: Tensor, key: Any, value: Any) -> None:
        items = key if isinstance(key, tuple) else (key,)
        rest_is_plain = all(x is Ellipsis or isinstance(x, slice | int) for x in items[1:])
        if items and rest_is_plain and self._is_position(items[0]):
            function(tensor, (items[0].reshape(1), *items[1:]), value)
        else:
            function(*self._without_positions(tensor, key), value)


def _axis_of(items: Sequence[Any], i: int, rank: int) -> int:
    """The axis to which part `i` of a subscript applies. After an ellipsis, axes count from the end."""
    if any(item is Ellipsis for item in items[:i]):
        return rank - sum(map(_axes_taken, items[i:]))
    return sum(map(_axes_taken, items[:i]))


def _axes_taken(item: Any) -> int:
    if item is None or isinstance(item, bool):
        return 0
    is_mask = isinstance(item, Tensor) and item.dtype == torch.bool
    return item.dim() if is_mask else 1
