"""The `.grad` and `requires_grad` of each leaf that a step function uses, as traced state.

A gradient that stays in `.grad` when the call ends is an updated input of the model, like a buffer. One that
is cleared by then is only a value, and need never be stored.
"""

import contextlib
import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...graph.ops import inverse
from ...onnx_io import values
from ...onnx_io.values import Value
from ...support.private.dispatch import FakeTensor, without_dispatch_modes
from ..scalars import reads_in_torch
from ..tracing import frames
from ..tracing.aliasing import Location, Storage
from ..tracing.captures import Capture, in_memory_order
from ..tracing.fakes import Layout
from ..tracing.trace import Handlers, Trace

_GRAD: Any = Tensor.grad
_REQUIRES_GRAD: Any = Tensor.requires_grad


class Before(enum.Enum):
    """What a program assumes of a `.grad` when a call begins."""

    ANYTHING = enum.auto()
    NONE = enum.auto()
    TENSOR = enum.auto()


class After(enum.Enum):
    """What is there when it ends."""

    SAME = enum.auto()  # though its numbers may have changed
    NONE = enum.auto()
    NEW = enum.auto()
    ADDED = enum.auto()  # what was there, if anything, plus a gradient. The function never looked at it


@dataclass(frozen=True)
class GradUse:
    """What a step function does with the `.grad` of one input."""

    before: Before
    after: After


ONLY_ADDS = GradUse(Before.ANYTHING, After.ADDED)


def gradient_name(leaf: str) -> str:
    """The input for the `.grad` of a captured tensor."""
    return f"{leaf}.grad"


def next_name(name: str) -> str:
    """The output with the last value of an input."""
    return f"{name}.next"


def replaced_name(leaf: str) -> str:
    """The output with the last value of a `.grad` that is written to, and then replaced by a new one."""
    return f"{leaf}.grad.replaced"


def is_laid_out_like(grad: Tensor, leaf: Tensor) -> bool:
    """Whether it is the plain, dense gradient that autograd would have given the leaf."""
    is_plain = type(grad) is Tensor and grad.layout == torch.strided and not grad.requires_grad
    return is_plain and grad.dtype == leaf.dtype and Layout.of(grad).steps_like(Layout.of(leaf))


@dataclass
class _Slot:
    leaf: Tensor
    is_open: bool = False  # until it is, `current` is only what is to be added to the real `.grad`
    before: Before = Before.ANYTHING
    first: Tensor | None = None  # the fake for what `.grad` held when the call began
    given: Value | None = None  # and its input
    place: Location | None = None  # and where it was
    current: Tensor | None = None


@dataclass
class TracedGrads:
    """What the model gains for them. All is keyed by name."""

    uses: dict[str, GradUse] = field(default_factory=dict)
    inputs: dict[str, Value] = field(default_factory=dict)
    updates: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    requires_grad: dict[str, bool] = field(default_factory=dict)  # of the inputs that end otherwise


class Grads:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._slots: dict[int, _Slot] = {}  # by the `id` of the leaf
        self._flags: dict[int, tuple[Tensor, bool]] = {}  # likewise: a leaf, and its first `requires_grad`

    def handlers(self) -> Handlers:
        return {
            _GRAD.__get__: self._read,
            _GRAD.__set__: self._assign,
            _GRAD.__delete__: lambda function, leaf: self._assign(function, leaf, None),
            **dict.fromkeys((Tensor.requires_grad_, _REQUIRES_GRAD.__set__), self._set_flag),
        }

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Autograd has to see `requires_grad`, so the real flags change until this ends."""
        try:
            yield
        finally:
            for leaf, flag in self._flags.values():
                leaf.requires_grad_(flag)

    # While tracing

    def accumulate(self, leaf: Tensor, gradient: Tensor) -> None:
        """Adds to `.grad` as autograd does. `gradient` is the caller's own, and has the leaf's strides."""
        slot = self._open(leaf) if torch.is_grad_enabled() else self._slots.setdefault(id(leaf), _Slot(leaf))
        if slot.current is None:
            slot.current = gradient
        elif torch.is_grad_enabled():
            slot.current = slot.current + gradient
        else:
            slot.current.add_(gradient)

    def of(self, leaf: Tensor) -> Tensor | None:
        return self._open(leaf).current

    def _read(self, function: Any, leaf: Tensor) -> Tensor | None:
        caller = frames.caller()
        if reads_in_torch.is_clearing_gradients(caller):
            self._assign(function, leaf, None)
        elif reads_in_torch.is_converting_module(caller):
            return None
        return self.of(leaf)

    def _assign(self, function: Any, leaf: Tensor, grad: Tensor | None) -> None:
        if grad is not None and _kind(grad) != _kind(leaf):
            raise RuntimeError(f"a gradient of {_kind(grad)} is assigned to a tensor of {_kind(leaf)}")
        self._trace.require_exact((leaf, grad), "a .grad is assigned")
        with self._trace.recording():
            self._trace.captures.fake(leaf)
        if id(leaf) in self._slots or self._is_fed(leaf):
            self._open(leaf)  # whoever holds the old one sees what has been added to it
        self._slots.setdefault(id(leaf), _Slot(leaf, is_open=True)).current = grad

    def _open(self, leaf: Tensor) -> _Slot:
        """The slot of a leaf whose whole `.grad` is needed."""
        slot = self._slots.setdefault(id(leaf), _Slot(leaf))
        if slot.is_open:
            return slot
        slot.is_open = True
        if self._is_fed(leaf):
            slot.before = Before.NONE
        elif _is_real(leaf):
            added, slot.current = slot.current, None
            self._load(slot)
            if added is not None:
                with torch.no_grad():
                    self.accumulate(leaf, added)
        return slot

    def _load(self, slot: _Slot) -> None:
        """Makes the real `.grad` an input, if there is one."""
        trace, leaf = self._trace, slot.leaf
        with trace.recording():
            capture = self._capture(leaf)
            with without_dispatch_modes():
                real = leaf.grad if leaf.is_leaf else None
            slot.before = Before.NONE if real is None else Before.TENSOR
            if real is None:
                return
            if not is_laid_out_like(real, leaf):
                raise UnsupportedError(
                    f"{capture.name}.grad is sparse, or has a history or strides of its own"
                )
            slot.given = values.placeholder(*capture.input.type)
            trace.preview.give(slot.given, lambda: in_memory_order(real))
            initial = values.permute(slot.given, inverse(capture.order))
            slot.first = slot.current = trace.memory.new(initial, leaf.device, leaf.stride())
            slot.place = trace.memory.place(slot.first)

    def _set_flag(self, function: Any, leaf: Tensor, *args: Any, **kwargs: Any) -> Any:
        if leaf.is_leaf and (self._is_fed(leaf) or _is_real(leaf)):
            if not self._is_fed(leaf):
                with self._trace.recording():
                    self._capture(leaf)  # so that its first flag is guarded
            self._flags.setdefault(id(leaf), (leaf, leaf.requires_grad))
        return function(leaf, *args, **kwargs)

    def _capture(self, leaf: Tensor) -> Capture:
        captures = self._trace.captures
        captures.fake(leaf)
        if id(leaf) not in captures.inputs:
            raise UnsupportedError("the .grad or requires_grad of a view of another tensor is used")
        return captures.inputs[id(leaf)]

    def _is_fed(self, leaf: Tensor) -> bool:
        return any(leaf is fed.fake for fed in self._trace.fed.inputs.values())

    # When the call has ended

    def left(self) -> list[Tensor]:
        """The gradients that the caller can find in a `.grad`."""
        slots = [x for x in self._slots.values() if self._is_fed(x.leaf) or _is_real(x.leaf)]
        return [slot.current for slot in slots if slot.current is not None]

    def conflicts(self, others: Mapping[Storage, str]) -> Iterator[str]:
        """Why a gradient could not have memory of its own. `others` says what else outlives the call."""
        memory, places = self._trace.memory, list[Location]()
        firsts = {memory.storage(x.first): x.first for x in self._slots.values() if x.first is not None}
        if any(x.first is not None and memory.place(x.first) != x.place for x in self._slots.values()):
            yield "it assigns the .data of a .grad from an earlier call. Use copy_, or assign the .grad"
        for storage in firsts.keys() & others.keys():
            yield f"the .grad from an earlier call is also {others[storage]}: clone it"
        for grad in self.left():
            place = memory.place(self._trace.captures.fake(grad))
            if place.storage in others:
                yield f"a tensor that stays in .grad is also {others[place.storage]}: clone it"
            elif firsts.get(place.storage, grad) is not grad or any(map(place.overlaps, places)):
                yield "a tensor that stays in .grad shares its memory with another .grad: clone it"
            places.append(place)

    def traced(self, fed_names: Mapping[int, str]) -> TracedGrads:
        """`fed_names` has the name of each tensor of the batch, by the `id` of its fake."""
        traced, trace = TracedGrads(), self._trace
        for key, (leaf, first) in self._flags.items():
            if leaf.requires_grad != first:
                traced.requires_grad[fed_names.get(key) or self._capture(leaf).name] = leaf.requires_grad
        for key, slot in self._slots.items():
            if key in fed_names:
                name = fed_names[key]
                traced.uses[name] = GradUse(slot.before, After.SAME if slot.current is None else After.ADDED)
                if slot.current is not None:
                    traced.outputs[next_name(gradient_name(name))] = trace.value_of(slot.current)
            elif _is_real(slot.leaf):
                self._add_captured(traced, self._capture(slot.leaf), slot)
        return traced

    def _add_captured(self, traced: TracedGrads, capture: Capture, slot: _Slot) -> None:
        def last_value(grad: Tensor) -> Value:
            return values.permute(values.stopped(self._trace.value_of(grad)), capture.order)

        name = gradient_name(capture.name)
        if slot.current is not None and not slot.is_open:
            traced.uses[capture.name] = ONLY_ADDS
            traced.inputs[name] = values.placeholder(*capture.input.type)
            traced.updates[name] = values.apply("Add", traced.inputs[name], last_value(slot.current))
            return
        is_same = slot.current is slot.first and slot.before is not Before.ANYTHING
        after = After.SAME if is_same else After.NONE if slot.current is None else After.NEW
        traced.uses[capture.name] = GradUse(slot.before, after)
        if slot.given is not None or after is After.NEW:
            traced.inputs[name] = slot.given or values.placeholder(*capture.input.type)
        if slot.first is not None and self._trace.memory.storage(slot.first).writes:
            if after is After.NEW:
                traced.outputs[replaced_name(capture.name)] = last_value(slot.first)
            else:
                traced.updates[name] = last_value(slot.first)
        if slot.current is not None and after is After.NEW:
            traced.updates[name] = last_value(slot.current)


def _is_real(tensor: Tensor) -> bool:
    """`torch.func` wraps the fakes that it transforms."""
    return not isinstance(torch.func.debug_unwrap(tensor), FakeTensor)


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
