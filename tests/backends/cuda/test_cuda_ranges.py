"""Ranges of sizes that only a GPU's paths could lose."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import pretend_gpu
from cuda_helpers import CUDA, counts_calls
from helpers import SeededTwins
from torch import nn

from nnf_trainer import Trainer

pytestmark = pytest.mark.cuda


class Applying(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 8)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x)).square().mean()


def attend(x, dropout=0.0):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=dropout)


def written_at_a_host_index(x):
    y = x.clone()
    y[:, torch.arange(x.shape[1])] = x.sin()
    return y


FUNCTIONS = {
    "attention with dropout": lambda x: attend(x, 0.25),
    "a host index": lambda x: x[:, torch.arange(x.shape[1])].cumsum(1),
    "a write at a host index": written_at_a_host_index,
    "two host indices": lambda x: x[torch.arange(2)[:, None], torch.arange(x.shape[1]).flip(0)].cumsum(1),
    "a factory on the host": lambda x: x * torch.arange(x.shape[1]).to(x.device)[:, None],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_program_serves_a_range(name):
    pair = SeededTwins(Applying(FUNCTIONS[name]), device=CUDA)
    for length in (3, 7, 5, 4, 6):
        pair.step(torch.randn(2, length, 8))
    assert max(program.runs for program in pair.trainer._main.programs()) >= 3


@counts_calls
def test_padding_never_gives_cudnn_a_mask():
    """It can give NaN for one whose length is 64 modulo 128."""
    trainer = Trainer(Applying(attend), device=CUDA, strict=True, verify=False)
    with pretend_gpu.skipping_values(), pretend_gpu.noting_calls() as kernels, torch.autocast("cuda"):
        for length in (50, 55, 60, 52):
            for call in (trainer, trainer.evaluate):
                call(torch.randn(2, length, 8))
    assert any("attention" in name for name in kernels) and not any("cudnn" in name for name in kernels)
