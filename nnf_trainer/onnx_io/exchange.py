"""The `Collective` operator at run time: an exchange of one tensor between ranks, as a pure function."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..support import private

_alone = ContextVar("alone", default=False)


def is_alone() -> bool:
    return _alone.get()


@contextlib.contextmanager
def without_other_ranks() -> Iterator[None]:
    """Inside, each exchange gives back what was sent."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@dataclass(frozen=True)
class Exchange:
    kind: str  # "gather", "broadcast", or the name of a reduction
    group: str
    source: int = 0  # the rank in the group that broadcasts

    @property
    def __name__(self) -> str:
        return f"collective.{self.kind.lower()}"

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (self._group().size(), *shape) if self.kind == "gather" else tuple(shape)

    def _group(self) -> Any:
        return private.distributed.group_named(self.group)

    def __call__(self, tensor: Tensor, *after: Tensor) -> list[Tensor]:
        """The result, and a token. The next exchange takes the token as `after`, which keeps the order."""
        result = tensor.expand(self.shape(tensor.shape)).clone(memory_format=torch.contiguous_format)
        if not is_alone():
            self._communicate(tensor, result)
        return [result, torch.ones((), dtype=torch.bool, device=tensor.device)]

    def _communicate(self, tensor: Tensor, result: Tensor) -> None:
        """`result` starts as a copy of `tensor`, or for a gather as one copy for each rank."""
        if self.kind == "gather":
            dist.all_gather(list(result), tensor.contiguous(), self._group())
        elif self.kind == "broadcast":
            dist.broadcast(result, group=self._group(), group_src=self.source)
        else:
            dist.all_reduce(result, getattr(dist.ReduceOp, self.kind), self._group())
