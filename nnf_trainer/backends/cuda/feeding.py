"""Brings a call's tensors to a program, in few copies and with no wait."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...graph.ir import Node
from ...support.copying import copy_all
from ...support.private.objects import copy_each
from .anchoring import ALIGNMENT
from .gpu import LARGEST_PAGEABLE_COPY, Gpu

_SMALL = 4096  # bytes


class Feeder:
    """The small inputs, such as numbers and the seed, lie in one block. One copy fills that from the host."""

    def __init__(self, gpu: Gpu, inputs: Sequence[Node]) -> None:
        self._gpu, self._inputs = gpu, inputs
        offsets, end = {}, 0
        for position, x in enumerate(inputs):
            size = -(-x.size * x.dtype.itemsize // ALIGNMENT) * ALIGNMENT
            if 0 < size <= _SMALL and end + size <= LARGEST_PAGEABLE_COPY:
                offsets[position], end = end, end + size
        with torch.inference_mode(False):
            self._block, self._mirror = (
                gpu.empty(end, torch.uint8),
                torch.zeros(end, dtype=torch.uint8, device="cpu"),
            )
            self._places = {i: _within(self._block, offset, inputs[i]) for i, offset in offsets.items()}
            self._on_host = {i: _within(self._mirror, offset, inputs[i]) for i, offset in offsets.items()}

    @property
    def memory(self) -> list[Tensor]:
        return [self._block, *(x for i, x in self._places.items() if i not in self._on_host)]

    def fixed_places(self) -> list[Tensor]:
        """Where `fill` puts each input."""
        with torch.inference_mode(False):
            for position in set(range(len(self._inputs))).difference(self._places):
                self._places[position] = self._new_place(position)
        return [self._places[i] for i in range(len(self._inputs))]

    def fill(self, fed: Sequence[Tensor], places: Sequence[Tensor]) -> None:
        """For a CUDA graph, which needs its inputs in their `fixed_places`."""
        self._upload_small(fed)
        on_device = []
        for position, (place, source) in enumerate(zip(places, fed, strict=True)):
            if not source.is_cpu:
                on_device.append((place, source))
            elif position not in self._on_host:
                self._gpu.upload(place, source)
        copy_all(on_device)

    def on_device(self, fed: Sequence[Tensor]) -> list[Tensor]:
        """The inputs that are there already stay where they are."""
        if torch.cuda.is_current_stream_capturing():
            return [self._baked(i, x) if x.is_cpu else x for i, x in enumerate(fed)]
        self._upload_small(fed)
        return [self._uploaded(i, x) if x.is_cpu else x for i, x in enumerate(fed)]

    def _upload_small(self, fed: Sequence[Tensor]) -> None:
        pairs = [(mirrored, fed[i]) for i, mirrored in self._on_host.items() if fed[i].is_cpu]
        if pairs:
            copy_each(*zip(*pairs))
            self._block.copy_(self._mirror, non_blocking=True)  # which has read the mirror when it returns

    def _uploaded(self, position: int, source: Tensor) -> Tensor:
        if position in self._on_host:
            return self._places[position]
        self._gpu.upload(place := self._new_place(position), source)
        return place

    def _baked(self, position: int, number: Tensor) -> Tensor:
        """A graph of the user's keeps a number as it was at the capture, as it does in eager PyTorch."""
        return self._new_place(position).fill_(number.item())

    def _new_place(self, position: int) -> Tensor:
        x = self._inputs[position]
        return self._gpu.empty(x.size, x.dtype).view(x.shape)


def _within(block: Tensor, offset: int, x: Node) -> Tensor:
    return block[offset : offset + x.size * x.dtype.itemsize].view(x.dtype).view(x.shape)
