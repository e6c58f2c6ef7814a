"""Attention and recurrent layers on padded tensors, which stay the single operators that they are."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .extents import formula
from .padded import Padded, broadcast_axes, common_axis


def attend(
    layer: Callable[..., Tensor],
    draw: Callable[[Sequence[int]], Tensor] | None,
    causal: bool,
    q: Padded,
    k: Padded,
    v: Padded,
    mask: Padded | None,
) -> Padded:
    """No query may see a key of the padding, and all else there is made finite. `draw` is dropout's."""
    batch = broadcast_axes(x.axes[:-2] for x in (q, k, v, *([mask] if mask else [])))
    queries, keys = q.axes[-2].compacted(), common_axis((k.axes[-2].compacted(), v.axes[-2].compacted()))
    q.require_full(-1)
    kept = None
    if draw:
        axes = [*broadcast_axes(x.axes[:-2] for x in (q, k)), queries, keys]
        with q.drawing(axes):
            drawn = draw([axis.capacity for axis in axes])
        kept = Padded(drawn, tuple(axes), q.trace).aligned([*batch, queries, keys]).tensor
    q, k, v = (
        x.aligned([*batch, rows, x.axes[-1]]).with_fill() for x, rows in ((q, queries), (k, keys), (v, keys))
    )
    # A query of the padding sees no key, so that it keeps none alive.
    hidden = -math.inf if mask and mask.tensor.dtype != torch.bool else False
    allowed = None if mask is None else mask.aligned([*batch, queries, keys]).masked(fill=hidden)
    is_key = k.result(k.positions(keys.capacity), [keys]).is_real()
    hides_them = causal and formula(queries.extent) == formula(keys.extent)
    if is_key is not None and not hides_them:
        if causal:
            allowed, causal = q.positions(queries.capacity)[:, None] >= k.positions(keys.capacity), False
        allowed = is_key[None] if allowed is None else allowed.where(is_key, hidden)
    y = layer(q.tensor, k.tensor, v.tensor, allowed, kept, causal=causal)
    return q.result(y, [*batch, queries, v.axes[-1]]).grad_masked()


def recur(
    layer: Callable[..., Sequence[Tensor]],
    x: Padded,
    states: Sequence[Padded],
    weights: Sequence[Padded],
    lengths: Padded | None,
) -> list[Padded]:
    """Each sequence ends at the extent of time, if it has no length of its own."""
    x.require_full(2)
    x, rows = x.compacted(0), x.axes[1]
    states = [state.fitted(1, rows) for state in states]
    for weight in weights:
        weight.require_full(None)
    ends = None if lengths is None else lengths.fitted(0, rows).masked(fill=1)
    if ends is None and not x.axes[0].is_full:
        ends = x.scalar(x.shape[0]).expand(rows.capacity)
    y, *last = layer(
        x.masked(), [state.masked() for state in states], [each.tensor for each in weights], ends
    )
    outputs = x.result(y, [*x.axes[:2], y.shape[2]])
    return [each.grad_masked() for each in (outputs, *map(Padded.holding, states, last))]
