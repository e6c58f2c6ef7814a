"""Runs a `call` node's target on real tensors."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from .ir import Slot

_Definition = TypeVar("_Definition", bound=Callable[..., Any])
_STORABLE: dict[str, Any] = {}


class Routine:
    """A target that is a back end's own code, and no call into torch."""

    name: ClassVar[str]


def _filled(template: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """An argument as torch takes it: with a tensor for each slot, and a list for each tuple."""
    if isinstance(template, Slot):
        return tensors[template.position]
    return [_filled(item, tensors) for item in template] if isinstance(template, tuple) else template


def _tensors_in(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, tuple | list):
        for item in result:
            yield from _tensors_in(item)


def name_of(target: str | Callable[..., Any]) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)


def storable(target: _Definition) -> _Definition:
    """Lets a cached program name this function, or an instance of this dataclass whose fields are text."""
    _STORABLE[target.__name__] = target
    return target


def stored_form(target: Any) -> list[Any] | None:
    if target in _STORABLE.values():
        return [target.__name__, None]
    if type(target) in _STORABLE.values():
        return [type(target).__name__, dataclasses.astuple(target)]
    return None


def from_stored_form(form: Sequence[Any]) -> Any:
    name, fields = form
    return _STORABLE[name] if fields is None else _STORABLE[name](*fields)


def prepare(
    attrs: Mapping[str, Any], tensors: Sequence[torch.Tensor], device: torch.device
) -> Callable[[], list[torch.Tensor]]:
    """The call with these attributes on these inputs, ready to be made any number of times."""
    target = attrs["target"]
    if isinstance(target, str):
        target = functools.reduce(getattr, target.split("."), torch.ops)
    args = _filled(attrs["args"], tensors)
    kwargs = {key: device if key == "device" else _filled(value, tensors) for key, value in attrs["kwargs"]}

    def run() -> list[torch.Tensor]:
        # The graph has its casts spelled out, so a caller's autocast must not add more.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return list(_tensors_in(target(*args, **kwargs)))

    return run


def prepare_into(
    attrs: Mapping[str, Any],
    tensors: Sequence[torch.Tensor],
    places: Sequence[torch.Tensor | None],
    device: torch.device,
) -> Callable[[], None]:
    """As `prepare`, but the results are copied to `places`, or dropped where there is none."""
    call = prepare(attrs, tensors, device)

    def run() -> None:
        for place, result in zip(places, call()):
            if place is not None:
                place.copy_(result)

    return run
