"""Checks that what `torch.utils.checkpoint` runs again in the backward pass makes no difference.

A program repeats only the arithmetic of checkpointed code, and eager PyTorch all of it. So the trace
runs it twice. The second run must write nothing that is older than itself, and compute the saved tensors just
as the first did. What it does to Python values, the guards see for themselves.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...onnx_io.values import Value
from ...support.private.autograd import CheckpointCall, SavedTensorHooks
from ...support.private.dispatch import without_function_modes
from ..scalars.equivalence import Equivalence
from ..tracing import frames
from ..tracing.trace import Trace
from .checkpoint_edges import Spans
from .saved_tensors import ancestors, slots_of


@dataclass(eq=False)
class _Region:
    """One call of `checkpoint`."""

    line: str
    first_stream: int | None  # of its random draws, if the second run is to repeat them
    recomputed: bool = False


@dataclass(eq=False)
class _Saved:
    """Takes the place of a saved tensor's metadata, which torch compares with the recomputed tensor's."""

    value: Value
    compare: Callable[[Value, Value], None]

    def __ne__(self, other: object) -> bool:
        if isinstance(other, _Saved):
            self.compare(self.value, other.value)
        return False  # a difference is ours to report


class Checkpoints:
    def __init__(self, trace: Trace, equivalence: Equivalence) -> None:
        self._trace, self._equivalence = trace, equivalence
        self.spans = Spans()
        self._regions: dict[Any, _Region] = {}  # by the hook that unpacks what they saved

    def follow(self, hooks: SavedTensorHooks | None) -> None:
        """Is told before each of the objective's calls whether it is in a checkpoint, and by which hooks."""
        if hooks is not None:
            self._notice(hooks)
        self.spans.enter(hooks and self._regions.get(hooks[1]))

    def _notice(self, hooks: SavedTensorHooks) -> None:
        """Starts to follow the call of `checkpoint` that has entered these hooks, if it is a new one."""
        _, unpack = hooks
        if unpack in self._regions or (call := CheckpointCall.behind(hooks)) is None:
            return
        region = _Region(frames.user_line(), self._trace.draws if call.repeats_draws else None)
        self._regions[unpack] = region
        call.intercept(functools.partial(self._describe, region), functools.partial(self._recompute, region))

    def recompute_all(self, loss: Tensor) -> None:
        """Has each region that the loss's gradient needs run again, by unpacking a tensor that it saved."""
        if not self._regions or loss.grad_fn is None:
            return
        for node in ancestors(loss.grad_fn):
            for slot in slots_of(node):
                region = self._regions.get(slot.unpack_hook)
                if region is not None and not region.recomputed:
                    slot.unpack_hook(slot.data)

    def _describe(self, region: _Region, tensor: Tensor) -> _Saved:
        with without_function_modes():
            value = self._trace.memory.read(self._trace.captures.fake(torch.func.debug_unwrap(tensor)))
        return _Saved(value, functools.partial(self._compare, region))

    def _recompute(self, region: _Region, function: Callable[..., None], *args: Any) -> None:
        trace, region.recomputed = self._trace, True
        writes = trace.memory.write_counts()
        places, exchanged = trace.rebindings.places(), trace.exchanged
        draws = (
            contextlib.nullcontext()
            if region.first_stream is None
            else trace.drawing_again(region.first_stream)
        )
        try:
            with draws:
                function(*args)
        finally:  # torch ends the run with an exception, once it has the last saved tensor
            wrote = any(storage.writes != count for storage, count in writes.items())
            if wrote or trace.rebindings.moved_since(places):
                self._refuse(region, "changes a tensor from outside it, which recomputing would do again")
            if trace.exchanged is not exchanged:
                self._refuse(region, "calls a collective, which recomputing would do again")

    def _compare(self, region: _Region, first: Value, second: Value) -> None:
        if not self._equivalence.holds(first, second):
            self._refuse(region, "gives other values when it is recomputed for the backward pass")

    def _refuse(self, region: _Region, fault: str) -> None:
        self._trace.causes.append(f"checkpointed code {fault} ({region.line})")
