"""Results of a step function that share memory with an input, as a weight's `detach()` does.

In eager PyTorch such a tensor goes on following the input. So it is made from the input, and is no output.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..errors import UnsupportedError
from .results import Computed, InputTensor
from .tracing.fakes import Layout
from .tracing.trace import Trace


def alias_of_input(trace: Trace, result: Tensor) -> InputTensor | Computed | None:
    """How to make the result, or None if its memory is its own."""
    with trace.recording():
        trace.captures.fake(result)  # a real tensor may be used for nothing else
        found = [x for x in _inputs(trace) if _shares_memory(trace, result, x[1])]
    for key, given in found:
        if result is given:
            return InputTensor(key)
    if not found:
        return None
    key, given = found[0]
    with trace.recording():
        ours, theirs = (trace.memory.place(trace.captures.fake(x)) for x in (result, given))
    if ours == theirs and result.shape == given.shape:  # with padding, the places have only capacities
        return Computed(Tensor.detach, (InputTensor(key),))
    trace.require_exact((result, given), "a view of it is returned or kept")
    with trace.recording():
        is_resized = id(given) in trace.captures.resized
        if ours.storage is not theirs.storage or result.dtype != given.dtype or is_resized:
            raise UnsupportedError("it returns or keeps a view that cannot be followed: clone it")
        trace.strides.note_shown(given)
    return Computed(_view, (InputTensor(key), *_relative(ours.layout, theirs.layout)))


def _inputs(trace: Trace) -> Iterator[tuple[int | str, Tensor]]:
    """Each tensor as the function sees it."""
    yield from ((position, x.fake) for position, x in trace.fed.inputs.items())
    yield from ((x.name, x.real) for x in list(trace.captures.inputs.values()))


def _shares_memory(trace: Trace, result: Tensor, given: Tensor) -> bool:
    ours, theirs = (trace.memory.find(trace.captures.fake(x)) for x in (result, given))
    return ours is not None and theirs in ours.with_mirrors()


def _relative(view: Layout, base: Layout) -> tuple[Sequence[int], Sequence[int], int]:
    return view.shape, view.strides, view.offset - base.offset


def _view(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.detach().as_strided(shape, strides, base.storage_offset() + offset)
