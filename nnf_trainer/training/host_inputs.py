"""The hidden keyword arguments by which a step's batch has arrays, and the outcomes of host calls."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..binding.batches import Batch
from ..frontend.scalars import traced_arrays
from ..guards.host_calls import OUTCOMES, HostOutcome, playing_back
from ..guards.host_effects import EffectsByLine
from ..support import trees
from ..support.private.dispatch import FakeTensor

_ARRAYS = "the positions of NumPy arrays"  # as text, so that it is a part of the batch's signature


def with_host_inputs(given: Batch, outcomes: Sequence[HostOutcome]) -> Batch:
    """A batch takes an array for a tensor, so this also notes which they were."""
    args, kwargs = given.given
    batch = Batch(args, {**kwargs, OUTCOMES: tuple(outcomes)}) if outcomes else given
    if batch.leaves is batch.given_leaves:
        return batch
    arrays = " ".join(str(i) for i, x in enumerate(batch.given_leaves) if isinstance(x, np.ndarray))
    return Batch(args, {**batch.given[1], _ARRAYS: arrays})


def call_step(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], host_effects: EffectsByLine
) -> Any:
    """Calls the user's function with the arguments that such a batch stands for."""
    with contextlib.ExitStack() as stack:
        if positions := kwargs.pop(_ARRAYS, ""):
            args, kwargs = _with_arrays(stack, (args, kwargs), map(int, positions.split()))
        own = {name: x for name, x in kwargs.items() if name != OUTCOMES}
        with playing_back(kwargs.get(OUTCOMES, ()), host_effects):
            return function(*args, **own)


def _with_arrays(stack: contextlib.ExitStack, arguments: Any, positions: Any) -> Any:
    leaves, structure = trees.flatten(arguments)
    tensors = {i: leaves[i] for i in positions if isinstance(leaves[i], torch.Tensor)}
    if not tensors:  # they are the caller's own arguments
        return arguments
    arrays = {
        id(x): traced_arrays.TracedArray(x) if type(x) is FakeTensor else x.cpu().numpy()
        for x in tensors.values()
    }
    copy = trees.unflatten(structure, [arrays[id(x)] if i in tensors else x for i, x in enumerate(leaves)])
    for patch in traced_arrays.LEGACY_TYPES if FakeTensor in map(type, tensors.values()) else ():
        stack.enter_context(patch.on(torch))
    stack.enter_context(trees.written_back(copy, arguments))
    return copy
