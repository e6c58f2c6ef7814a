"""`torch.utils.checkpoint` saves memory, and changes no result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins
from torch import nn
from torch.utils.checkpoint import checkpoint

from nnf_trainer import Trainer


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(16), nn.Linear(16, 128), nn.GELU(), nn.Dropout(dropout), nn.Linear(128, 16)
        )

    def forward(self, x):
        change = self.layers(x)
        return x + change, change.square().mean()


class Stack(nn.Module):
    """Each block also adds to the loss directly, by a path whose gradient is known from the start."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks, self.checkpoints = nn.ModuleList(blocks), True

    def forward(self, x):
        penalty = 0
        for block in self.blocks:
            x, more = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
            penalty = penalty + more
        return x.square().mean() + penalty


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_a_stack_of_checkpoints_holds_the_values_of_one(dropout):
    model, x = Stack(Block(dropout) for _ in range(8)), torch.randn(256, 16)
    plain = copy.deepcopy(model)
    plain.checkpoints = False
    arenas = []
    for side in (model, plain):
        trainer = Trainer(side, optimizer=torch.optim.SGD(side.parameters(), lr=0.1), strict=True)
        torch.manual_seed(1)
        trainer(x), trainer(x)
        arenas.append(trainer._main.programs()[0].executable.program.arena_bytes)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert arenas[0] < arenas[1] / 3


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.cell = nn.GRU(16, 16), nn.RNNCell(16, 16)

    def forward(self, x):
        """One loop lies inside the checkpoint, and the other has a checkpoint in each iteration."""
        state, states = x[0], []
        for item in self.gru(x)[0]:
            state = checkpoint(self.cell, item, state, use_reentrant=False)
            states.append(state)
        return torch.stack(states), state.mean()


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0)
        self.table = nn.Embedding(8, 16, sparse=True)

    def forward(self, x):
        x = self.layer(x) + self.table(torch.arange(3, device=x.device))
        return x.sort(-1).values, F.softplus(x).mean()


def test_loops_calls_and_nesting_inside_checkpoints(device):
    model = Stack([Attends(), Recurrent(), Block()])
    Twins(model, device=device).train(torch.randn(8, 3, 16), steps=2)
