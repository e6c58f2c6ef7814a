"""The real tensors that an objective uses, such as weights and buffers, and the fake tensor for each."""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...graph.ops import inverse
from ...onnx_io import values
from ...onnx_io.values import Value
from ...support.private.autograd import base_of, root_of
from ...support.private.dispatch import FakeTensor, storage_id
from ..objective import Objective
from .aliasing import UNFOLLOWED_VIEW, Memory, Storage
from .fakes import Layout, intersect, memory_order, unseen


@dataclass(frozen=True)
class Capture:
    """A real tensor that has become an input of the model."""

    name: str
    real: Tensor
    fake: Tensor  # the first, until an assignment to `.data` gives it another
    storage: Storage  # the fake's
    input: Value  # its axes are in memory order
    order: list[int]  # which of the tensor's axes each axis of `input` is
    initial: Value  # `input`, with its axes in the tensor's own order


def _axis_order(tensor: Tensor) -> list[int]:
    if tensor.is_contiguous() or tensor.is_complex():
        return list(range(tensor.dim()))
    return memory_order(tensor.stride())


def in_memory_order(tensor: Tensor) -> Tensor:
    """A captured tensor, or one with its strides, as the model takes it: contiguous, if it is dense."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.is_contiguous() else tensor.permute(_axis_order(tensor))


def _span(tensor: Tensor) -> range:
    """The addresses from the tensor's first byte to its last."""
    start = tensor.data_ptr()
    return range(start, start + len(Layout.of(tensor).span))


def _contains(owner: Tensor, tensor: Tensor) -> bool:
    """Whether `tensor` can be read as a view of `owner`."""
    outer, inner = _span(owner), _span(tensor)
    inside = bool(inner) and outer.start <= inner.start and inner.stop <= outer.stop
    return inside and owner.dtype == tensor.dtype and Layout.of(owner).is_dense


def _is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    return ordinary and tensor.layout == torch.strided and not special


def require_plain(tensor: Tensor) -> None:
    if not _is_plain(tensor):
        raise UnsupportedError(f"a {type(tensor).__name__} that is not a plain strided tensor is used")


class Captures:
    """Each block of real memory becomes one input. A tensor inside another's block is a view of that one."""

    def __init__(self, memory: Memory, objective: Objective) -> None:
        trained, names = objective.trained, objective.names
        self.differentiates_inputs = objective.differentiates_inputs
        self.trains_all = objective.is_step  # then a leaf joins `trained` when it is first used
        dynamism = objective.dynamism
        self._takes_slices = objective.is_step and dynamism is not None and not dynamism.joins_slices
        self.inputs: dict[int, Capture] = {}  # by the `id` of the real tensor
        self.aliases: list[Tensor] = []
        self.resized: dict[int, Tensor] = {}  # the fakes that took the place of real tensors, by `id`
        self.trained = {id(tensor): tensor for tensor in trained}
        # The objective may freeze a weight for a while, as a GAN does its critic.
        self._unfrozen = {id(tensor) for tensor in trained if tensor.requires_grad}
        self._memory = memory
        self._fakes: dict[int, Tensor] = {}  # by the `id` of the real tensor
        self._names = {id(tensor): name for name, tensor in reversed(list(names.items()))}
        self._spare_names = (name for n in itertools.count() if (name := f"captured_{n}") not in names)
        # By storage, the tensors that others may be views of. Trained ones come first, then named ones.
        self._owners: dict[int, list[Tensor]] = collections.defaultdict(list)
        for tensor in filter(_is_plain, itertools.chain(trained, names.values())):
            self._owners[storage_id(tensor)].append(tensor)

    def fake(self, tensor: Tensor) -> Tensor:
        """The tensor itself if it is fake, and otherwise the fake for it, which is made on first use."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._fakes:
            with unseen():
                self._fakes[id(tensor)] = self._new_fake(tensor)
        return self._fakes[id(tensor)]

    def fake_if_any(self, tensor: Tensor) -> Tensor:
        return self._fakes.get(id(tensor), tensor)

    def replace_fake(self, tensor: Tensor, fake: Tensor) -> None:
        self._fakes[id(tensor)] = fake

    def used(self) -> list[Tensor]:
        """The real tensors that the objective has used."""
        return [*(capture.real for capture in self.inputs.values()), *self.aliases]

    def has_memory_to_itself(self, tensor: Tensor) -> bool:
        """Whether this is an input, and no other real tensor that we know of overlaps it."""
        known = [*self._owners[storage_id(tensor)], *self.aliases, root_of(tensor)]
        shared = any(x is not tensor and intersect(_span(x), _span(tensor)) for x in known)
        return id(tensor) in self.inputs and not shared

    def _new_fake(self, tensor: Tensor) -> Tensor:
        require_plain(tensor)
        if self.trains_all and tensor.requires_grad and tensor.is_leaf:
            self.trained[id(tensor)] = tensor
            self._unfrozen.add(id(tensor))
        owner = self._owner(tensor)
        if owner is tensor:
            self._owners[storage_id(tensor)].append(tensor)
            return self._capture(tensor)
        self.aliases.append(tensor)
        layout = Layout.of(tensor)
        offset = layout.offset - Layout.of(owner).offset
        return self._memory.fakes.view(self._first_fake(owner), layout._replace(offset=offset))

    def _first_fake(self, tensor: Tensor) -> Tensor:
        """The fake over the memory that the tensor had when the step began."""
        fake = self.fake(tensor)
        return self.inputs[id(tensor)].fake if id(tensor) in self.inputs else fake

    def _owner(self, tensor: Tensor) -> Tensor:
        """The tensor to capture in order to read this one. A trained one needs an input of its own."""
        if id(tensor) in self.trained:
            return tensor
        base = None if self._passes_gradient_on(tensor) else base_of(tensor)
        # Guards can follow an input that is replaced, as a slice of the data is, but not a view of one.
        is_slice = self._takes_slices and Layout.of(tensor).is_dense
        if base is not None and not base.requires_grad and (is_slice or _contains(tensor, base)):
            base = None
        candidates = [*self._owners[storage_id(tensor)], base]
        return next((x for x in candidates if x is not None and _contains(x, tensor)), tensor)

    def _passes_gradient_on(self, tensor: Tensor) -> bool:
        """Whether the tensor's gradient must be handed to autograd, for a history older than the step."""
        return self.differentiates_inputs and tensor.grad_fn is not None

    def _capture(self, tensor: Tensor) -> Tensor:
        trained = id(tensor) in self.trained
        if trained and tensor.is_complex():
            raise UnsupportedError("a trained parameter is complex")
        order = _axis_order(tensor)
        given = values.placeholder([tensor.shape[axis] for axis in order], tensor.dtype)
        given.live = id(tensor) in self._unfrozen or self._passes_gradient_on(tensor)
        initial = values.permute(given, inverse(order))
        fake = self._memory.new(initial, tensor.device, tensor.stride())
        name = self._names.get(id(tensor)) or next(self._spare_names)
        self.inputs[id(tensor)] = Capture(
            name, tensor, fake, self._memory.storage(fake), given, order, initial
        )
        return fake

    def is_rebound(self, capture: Capture) -> bool:
        """Whether an assignment to `.data` has left the tensor over other memory than it began with."""
        fake = self.fake(capture.real)
        return fake is not capture.fake and self._memory.place(fake) != self._memory.place(capture.fake)

    def is_written(self, capture: Capture) -> bool:
        """Whether the program must give the tensor new numbers."""
        return capture.storage.writes > 0 or self.is_rebound(capture)

    def updates(self) -> dict[str, Value]:
        """The next value of each input that the objective changes, and leaves its shape."""
        return {
            capture.name: values.permute(self._memory.read(self.fake(capture.real)), capture.order)
            for key, capture in self.inputs.items()
            if self.is_written(capture) and key not in self.resized
        }

    def resized_values(self) -> dict[str, Value]:
        return {
            capture.name: self._memory.read(self.resized[key])
            for key, capture in self.inputs.items()
            if key in self.resized
        }

    def names_by_storage(self) -> dict[Storage, str]:
        """The input whose memory each of these storages stands for."""
        names = {capture.storage: capture.name for capture in self.inputs.values()}
        for key, capture in self.inputs.items():
            last_fake = self.resized[key] if key in self.resized else self.fake(capture.real)
            names[self._memory.storage(last_fake)] = capture.name
        return names

    def conflicts(self) -> Iterator[str]:
        """Why the program could not change its inputs in place, each by itself."""
        for capture in self.inputs.values():
            if capture.storage.outdated:
                yield f"{capture.name} is written through {UNFOLLOWED_VIEW}"
        for capture in filter(self.is_written, self.inputs.values()):
            if capture.real.is_complex() or not Layout.of(capture.real).is_dense:
                yield f"{capture.name} is written to, but is complex or not dense in memory"
        for first, second in self._overlapping():
            if any(capture.input.live or self.is_written(capture) for capture in (first, second)):
                yield f"{first.name} and {second.name} share memory that the step changes"

    def should_join_slices(self) -> bool:
        return self._takes_slices and any(self.is_written(x) for pair in self._overlapping() for x in pair)

    def _overlapping(self) -> Iterator[tuple[Capture, Capture]]:
        by_address = sorted(self.inputs.values(), key=lambda capture: capture.real.data_ptr())
        for i, first in enumerate(by_address):
            span = _span(first.real)
            for second in itertools.islice(by_address, i + 1, None):
                if second.real.data_ptr() not in span:
                    break
                yield first, second
