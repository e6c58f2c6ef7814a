"""Recurrent cells in ordinary operators. On CUDA torch would call a fused kernel at each step of a loop."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import autocast


def _projections(x: Tensor, h: Tensor, weights: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
    from_input, from_state, input_bias, state_bias = (*weights, None, None)[:4]
    assert from_input is not None and from_state is not None
    if len(x) != len(h):
        raise RuntimeError(f"a recurrent cell's input has {len(x)} rows, but its state has {len(h)}")
    return F.linear(x, from_input, input_bias), F.linear(h, from_state, state_bias)


def lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Tensor | None) -> tuple[Tensor, Tensor]:
    h, c = autocast(*state) if x.is_cuda else state
    write, keep, new, show = torch.add(*_projections(x, h, weights)).chunk(4, 1)
    c = keep.sigmoid() * c + write.sigmoid() * new.tanh()
    return show.sigmoid() * c.tanh(), c


def gru_cell(x: Tensor, h: Tensor, *weights: Tensor | None) -> Tensor:
    h = autocast(h)[0] if x.is_cuda else h
    given, held = (gates.chunk(3, 1) for gates in _projections(x, h, weights))
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    new = (given[2] + reset * held[2]).tanh()
    return (h - new) * keep + new
