"""Attention whose dropout torch's own kernel draws."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from cuda_helpers import CUDA, cuda_back_end
from helpers import SeededTwins
from torch import nn
from torch.profiler import ProfilerActivity
from torch.utils.checkpoint import checkpoint

from nnf_trainer import Trainer
from nnf_trainer.backends.cuda import attention
from nnf_trainer.frontend import eager_draws

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def rates(monkeypatch):
    """The dropout of each call that a program makes of the kernel."""
    found = []

    class Functional:
        @staticmethod
        def scaled_dot_product_attention(q, k, v, bias, dropout, *rest, **options):
            assert not torch.backends.cuda.cudnn_sdp_enabled()
            found.append(round(dropout, 6))
            return F.scaled_dot_product_attention(q, k, v, bias, dropout, *rest, **options)

    monkeypatch.setattr(attention, "F", Functional)
    for module in (attention, eager_draws):
        monkeypatch.setattr(module, "FEWEST_DRAWN_BY_LIBRARY", 50)
    with cuda_back_end():
        yield found
    assert torch.backends.cuda.cudnn_sdp_enabled()


class Attending(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.weight, self.attend = nn.Parameter(torch.randn(3, 1, 2, 1, 8)), attend

    def forward(self, x):
        return F.dropout(self.attend(*(x * self.weight))).square().mean()


def dropping(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, 0.25)


def test_it_is_verified_without_dropout_and_trains_with_it(rates):
    def twice_and_a_small_one(q, k, v):
        return dropping(q, k, v) - dropping(q, k, v) / 2 + dropping(q[:, :, :1], k, v)

    model = Attending(twice_and_a_small_one)
    trainer = Trainer(model, optimizer=torch.optim.SGD(model.parameters(), 0.1), device=CUDA, strict=True)
    trainer(torch.randn(7, 8))
    assert rates == [0, 0, 0.25, 0.25]
    assert not attention._recorded


def penalized(q, k, v):
    y = dropping(q, k, v)
    return y + torch.autograd.grad(y.square().sum(), q, create_graph=True)[0]


@pytest.mark.parametrize(
    "attend",
    [
        penalized,
        lambda q, k, v: checkpoint(dropping, q, k, v, use_reentrant=False),
        lambda q, k, v: dropping(q, k, v, q[..., :7]),
    ],
    ids=["a gradient in the objective", "a checkpoint", "a trained bias"],
)
def test_draws_that_something_else_needs_stay_ours(attend, rates):
    SeededTwins(Attending(attend), device=CUDA).step(torch.randn(7, 8))
    assert not rates


def test_eager_pytorch_draws_the_same_on_the_device_as_on_the_host(monkeypatch):
    def draws(device):
        torch.manual_seed(0)
        with eager_draws.program_draws():
            return torch.rand(5, 7, device=device)

    monkeypatch.setattr(eager_draws, "_DEVICE_CHUNK", 16)
    expected = draws("cpu")
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = draws(CUDA)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(found.cpu(), expected)


def test_a_step_that_waits_leaves_large_attention_whole_and_keeps_count_of_streams():
    def draws(length):
        torch.manual_seed(0)
        with (
            eager_draws.program_draws(),
            torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profile,
        ):
            dropping(*torch.ones(3, 1, 2, length, 8, device=CUDA))
            later = torch.rand(5)
        return later, any("efficient_attention" in event.name for event in profile.events())

    (after_small, small_is_whole), (after_large, large_is_whole) = draws(3), draws(7)
    assert large_is_whole
    assert not small_is_whole
    assert torch.equal(after_small, after_large)
