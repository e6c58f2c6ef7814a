"""A CUDA graph holds addresses. An input that keeps moving is given a fixed one, and copied there."""

import math
from collections.abc import Container, Mapping

from torch import Tensor

from .gpu import Gpu

ALIGNMENT = 16  # bytes, the widest load of a kernel

_RESTLESS = 16  # runs. An input that moves twice within so many is anchored, which costs less than captures
_SETTLED = 1024  # runs without a move, after which it is used in place again


class Anchors:
    """The bound inputs of a step. `has_moved` is set whenever a graph of the old `tensors` is no good."""

    def __init__(self, gpu: Gpu, written: Container[str]) -> None:
        self._gpu, self._written = gpu, written
        self._given: dict[str, Tensor] = {}
        self._addresses: dict[str, int] = {}  # as they were when bound: a storage can be resized
        self._last_moves: dict[str, int] = {}  # how many runs had been made by then
        self._runs = 0
        self.anchors: dict[str, Tensor] = {}
        self.has_moved = False

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self._given | self.anchors

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if name in self._addresses and tensor.data_ptr() != self._addresses[name]:
                self._note_move(name, tensor)
            self._given[name], self._addresses[name] = tensor, tensor.data_ptr()

    def _note_move(self, name: str, tensor: Tensor) -> None:
        runs_since_last = self._runs - self._last_moves.get(name, -math.inf)
        self._last_moves[name] = self._runs
        if name not in self.anchors:
            self.has_moved = True
            if 0 < runs_since_last <= _RESTLESS:
                self.anchors[name] = self._gpu.empty(tensor.numel(), tensor.dtype).view(tensor.shape)

    def before_run(self) -> None:
        self._runs += 1
        for name in list(self.anchors):
            if self._runs - self._last_moves[name] > _SETTLED:
                del self.anchors[name]
                self.has_moved = True
            else:
                self.anchors[name].copy_(self._given[name])

    def after_run(self) -> None:
        for name, anchor in self.anchors.items():
            if name in self._written:
                self._given[name].data.copy_(anchor)


def misaligned(tensors: Mapping[str, Tensor]) -> frozenset[str]:
    """Triton and the libraries choose other kernels for these, which they cannot do while capturing."""
    return frozenset(name for name, x in tensors.items() if x.numel() > 1 and x.data_ptr() % ALIGNMENT)
