"""Recurrent cells in ordinary operators. On CUDA torch would call a fused kernel at each step of a loop."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention_rnn import autocast


def _projections(x: Tensor, h: Tensor, weights: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
    """What the input and the state each add to the gates. `weights` may leave out the two biases."""
    input_weight, state_weight, input_bias, state_bias = (*weights, None, None)[:4]
    assert input_weight is not None and state_weight is not None
    if x.shape[0] != h.shape[0]:
        raise RuntimeError(f"a recurrent cell's input has {len(x)} rows, but its state has {len(h)}")
    return F.linear(x, input_weight, input_bias), F.linear(h, state_weight, state_bias)


def lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Tensor | None) -> tuple[Tensor, Tensor]:
    h, c = autocast(*state) if x.is_cuda else state
    write, keep, new, show = torch.add(*_projections(x, h, weights)).chunk(4, 1)
    c = keep.sigmoid() * c + write.sigmoid() * new.tanh()
    return show.sigmoid() * c.tanh(), c


def gru_cell(x: Tensor, h: Tensor, *weights: Tensor | None) -> Tensor:
    h = autocast(h)[0] if x.is_cuda else h
    from_input, from_state = (gates.chunk(3, 1) for gates in _projections(x, h, weights))
    reset = (from_input[0] + from_state[0]).sigmoid()
    keep = (from_input[1] + from_state[1]).sigmoid()
    new = (from_input[2] + reset * from_state[2]).tanh()
    return (h - new) * keep + new
