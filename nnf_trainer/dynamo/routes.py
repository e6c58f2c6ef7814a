"""Remembers whether a call was compiled or ran in eager PyTorch, so that its recomputation does the same.

The two routes save other tensors, and a checkpoint needs the same ones both times. A recomputation may go to
another piece, since Dynamo has one for each grad mode and kind of size.
"""

import collections
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_REMEMBERED = 4096
_of_frames: "weakref.WeakValueDictionary[Hashable, Routes]" = weakref.WeakValueDictionary()


class Routes:
    """All the pieces that Dynamo makes of one frame share one."""

    def __init__(self) -> None:
        self._was_compiled: collections.OrderedDict[Hashable, bool] = collections.OrderedDict()

    @classmethod
    def of(cls, module: torch.fx.GraphModule) -> "Routes":
        if (compilation := module.meta.get("dynamo_compile_id")) is None:
            return cls()
        routes = _of_frames.get(compilation.frame_id)
        if routes is None or not compilation.frame_compile_id:  # ids start again when Dynamo is reset
            routes = _of_frames[compilation.frame_id] = cls()
        return routes

    def was_compiled(self, call: Hashable) -> bool | None:
        return self._was_compiled.get(call)

    def note(self, call: Hashable, is_compiled: bool) -> None:
        self._was_compiled[call] = is_compiled
        self._was_compiled.move_to_end(call)
        if len(self._was_compiled) > _MOST_REMEMBERED:
            self._was_compiled.popitem(last=False)


def shapes_of(args: Sequence[Any]) -> Hashable:
    """The same for any piece. Each orders its arguments in its own way, and may take a number as a scalar."""
    return frozenset([x.shape for x in args if isinstance(x, Tensor) and x.dim() and not x.is_nested])
