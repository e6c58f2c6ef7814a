"""Assignment to `.data`, which points a tensor at other memory and writes nothing.

While tracing we do just that, so older views keep the old numbers. A program cannot: it copies the last
numbers of a weight or buffer into the memory that it had. That comes to the same unless memory is shared.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ...support.private.autograd import clock
from ...support.private.dispatch import FakeTensor, without_function_modes
from . import frames
from .aliasing import Location, Memory, Storage
from .batch import FedTensors
from .captures import Captures
from .fakes import Layout


@dataclass
class _History:
    tensor: Tensor
    line: str = ""  # of the last assignment
    # For each assignment: autograd's clock, and the place that the tensor left.
    left: list[tuple[int, Location]] = field(default_factory=list)

    @property
    def first_place(self) -> Location:
        return self.left[0][1]


class _Copy(NamedTuple):
    """Memory of its own for a real tensor that was given data with other strides."""

    storage: Storage
    source: Location
    source_writes: int  # how many the source had had by then

    @property
    def is_outdated(self) -> bool:
        """Whether one of the two has been written, which in PyTorch would have changed both."""
        return self.storage.writes > 0 or self.source.storage.writes > self.source_writes


class Rebindings:
    def __init__(self, memory: Memory, captures: Captures, fed: FedTensors) -> None:
        self._memory, self._captures, self._fed = memory, captures, fed
        self._histories: dict[int, _History] = {}  # by the `id` of the tensor
        self._copies: dict[Storage, _Copy] = {}
        self.are_strides_shown = False  # whether the objective asks for any tensor's strides

    def __bool__(self) -> bool:
        return bool(self._histories)

    def note(self, tensor: Tensor) -> None:
        """Notes that the tensor is about to leave its place."""
        history = self._histories.setdefault(id(tensor), _History(tensor))
        history.line = frames.user_line()
        history.left.append((clock(), self._place(tensor)))

    def rebind_real(self, tensor: Tensor, data: Tensor) -> None:
        """Gives a real tensor a fake over the memory of the fake `data`.

        Torch's functions go on seeing the real tensor's strides, so the fake must have those too.
        """
        source = self._memory.place(data)
        if source.layout.steps_like(Layout.of(tensor)):
            fake = self._memory.fakes.view(data, source.layout)
        else:
            fake = self._memory.new(self._memory.read(data), tensor.device, tensor.stride())
            storage = self._memory.storage(fake)
            self._copies[storage] = _Copy(storage, source, source.storage.writes)
        self._captures.replace_fake(tensor, fake)

    def places(self) -> dict[int, Location]:
        """Where each tensor that has ever been assigned to is now, by `id`."""
        with without_function_modes():
            return {key: self._place(history.tensor) for key, history in self._histories.items()}

    def moved_since(self, places: Mapping[int, Location]) -> bool:
        """Whether a weight or buffer is elsewhere than it was when `places` was asked for."""
        for key, place in self.places().items():
            history = self._histories[key]
            is_new_fake = isinstance(history.tensor, FakeTensor) and key not in places
            if not is_new_fake and place != places.get(key, history.first_place):
                return True
        return False

    def moved_after(self, tensor: Tensor, time: int) -> str | None:
        """The line of an assignment, if the tensor is not where it was when autograd's clock said `time`."""
        history = self._histories.get(id(tensor))
        if history is None:
            return None
        then = next((place for left_at, place in history.left if left_at > time), None)
        return None if then is None or then == self._place(tensor) else history.line

    def conflicts(self) -> Iterator[str]:
        """Why copying numbers would not have the effect of the assignments."""
        if self._copies and self.are_strides_shown:
            yield "a tensor's .data is replaced by one with other strides, and the objective reads strides"
        if any(copy.is_outdated for copy in self._copies.values()):
            yield "a tensor's .data is replaced by one with other strides, and is then written"
        for history in self._histories.values():
            has_moved = self._place(history.tensor) != history.first_place
            if has_moved and (fault := self._fault(history.tensor, history.first_place)):
                yield f"{fault} ({history.line})"

    def _fault(self, tensor: Tensor, first_place: Location) -> str | None:
        """What is wrong, if anything, with this tensor ending the step in another place."""
        if isinstance(tensor, FakeTensor):
            is_fed = any(tensor is fed.fake for fed in self._fed.inputs.values())
            return "the .data of a tensor of the batch is replaced" if is_fed else None
        if not self._captures.has_memory_to_itself(tensor):
            return "the .data of a tensor that shares its memory with another is replaced"
        name = self._captures.inputs[id(tensor)].name
        others = [x for x in self._captures.used() if x is not tensor]
        others += [fed.fake for fed in self._fed.inputs.values()]
        theirs = [place for other in others for place in self._true_places(other)]
        if any(a.overlaps(b) for a, b in itertools.product(self._true_places(tensor), theirs)):
            return f"{name}.data is replaced by memory that a weight, a buffer or the batch still has"
        copy = self._copies.get(self._place(tensor).storage)
        if copy is None:
            return None
        # In PyTorch the next step would find the new strides, which decide what a write reaches.
        if first_place.storage.writes or not tensor.is_contiguous() or copy.source.layout.may_overlap:
            return f"{name}.data is replaced by a tensor with other strides"
        return None

    def _place(self, tensor: Tensor) -> Location:
        return self._memory.place(self._captures.fake(tensor))

    def _true_places(self, tensor: Tensor) -> Iterator[Location]:
        """The tensor's place, and those of which that is only our own copy."""
        place = self._place(tensor)
        yield place
        while place.storage in self._copies:
            place = self._copies[place.storage].source
            yield place
