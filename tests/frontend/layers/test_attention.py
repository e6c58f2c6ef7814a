"""Attention through each front door: a Trainer, ranges of sizes, torch.compile and the other engines."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import SeededTwins, compilations
from poisoning import poison  # noqa: F401
from torch import nn

from nnf_trainer.backends.cpu import attention
from nnf_trainer.dynamo import backend
from nnf_trainer.frontend.eager_draws import program_draws
from nnf_trainer.graph import handwritten


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    """The queries of each attention that the kernel took. It takes any size."""
    taken, call = [], attention._call
    monkeypatch.setattr(handwritten, "SHORTEST_FUSED", 1)
    monkeypatch.setattr(attention, "_pays", lambda a: True)
    monkeypatch.setattr(attention, "_call", lambda a, *rest: taken.append(a.q.shape) or call(a, *rest))
    monkeypatch.setattr("nnf_trainer.pipeline.cache_keys._FEWEST_OPERATORS_TO_CACHE", 10**9)
    return taken


class Block(nn.Module):
    """Four heads of queries over `groups` heads of keys. `attend` also gets which tokens are real."""

    def __init__(self, attend, groups=4):
        super().__init__()
        self.attend, self.sizes = attend, [32, 8 * groups, 8 * groups]
        self.project, self.slopes = (
            nn.Linear(6, sum(self.sizes)),
            nn.Parameter(torch.rand(4, 1, 1)),
        )

    def forward(self, x, real, weights):
        q, k, v = (y.unflatten(-1, (-1, 8)).transpose(1, 2) for y in self.project(x).split(self.sizes, -1))
        y = self.attend(self, q, k, v, real[:, None, None]).transpose(1, 2).flatten(2)
        return (y * weights).sum() / 8


def distances(q):
    positions = torch.arange(q.shape[-2])
    return (positions[:, None] - positions).abs()


def least(real):
    return torch.where(real, 0.0, torch.finfo(torch.float32).min)


def under_autocast(m, q, k, v, real):
    with torch.autocast("cpu", torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v, least(real), 0.2).float()


sdpa = F.scaled_dot_product_attention
BLOCKS = {
    "padded": lambda: Block(lambda m, q, k, v, real: sdpa(q, k, v, real, 0.2)),
    "grouped": lambda: Block(lambda m, q, k, v, real: sdpa(q, k, v, None, 0.2, True, enable_gqa=True), 2),
    "fewer queries": lambda: Block(
        lambda m, q, k, v, real: F.pad(sdpa(q[:, :, 3:], k, v, None, 0.2, True), (0, 0, 3, 0))
    ),
    "trained bias": lambda: Block(
        lambda m, q, k, v, real: sdpa(q, k, v, least(real) - m.slopes * distances(q))
    ),
    "window": lambda: Block(lambda m, q, k, v, real: sdpa(q, k, v, real & (distances(q) < 5), 0.2)),
}


def batch(rows=3, length=37):
    """The first row is empty, and the others are padded on both sides."""
    start, stop = torch.randint(length, (2, rows, 1)).sort(0).values
    real = (
        (torch.arange(length) >= start) & (torch.arange(length) <= stop) & (torch.arange(rows) > 0)[:, None]
    )
    return torch.randn(rows, length, 6), real, torch.randn(rows, length, 32)


def harmless():
    x, real, weights = batch()
    return x, torch.ones_like(real), weights


@pytest.mark.parametrize("name", BLOCKS)
def test_awkward_batches_follow_a_harmless_one(name, fused):
    twins = SeededTwins(BLOCKS[name]())
    for each in (harmless(), batch(), batch()):
        twins.step(*each)
    assert fused


def test_scores_are_float32_under_autocast(fused):
    twins = SeededTwins(Block(under_autocast), rtol=1e-2, atol=1e-3)
    for each in (harmless(), batch()):
        twins.step(*each)
    assert fused


@pytest.mark.parametrize("name", ["padded", "grouped", "trained bias"])
def test_one_program_draws_for_any_size_what_eager_draws(name, fused):
    twins = SeededTwins(BLOCKS[name]())
    for rows, length in [(3, 37), (4, 40), (2, 13), (4, 33), (3, 5), (2, 39)]:
        twins.step(*batch(rows, length))
    assert compilations(twins.trainer) == len(set(fused)) == 2


@pytest.mark.parametrize("name", ["padded", "trained bias"])
def test_behind_torch_compile(name, fused):
    def gradients(wrap):
        torch.manual_seed(1)
        own = copy.deepcopy(model)
        call = wrap(own)
        for each in (harmless(), batch()):
            call(*each).backward()
        return [x.grad for x in own.parameters()]

    torch.compiler.reset()
    model = BLOCKS[name]()
    found = gradients(lambda x: torch.compile(x, backend=backend, options={"strict": True}))
    torch.testing.assert_close(found, gradients(lambda x: program_draws()(x)), rtol=1e-4, atol=1e-5)
    assert fused


def test_a_gradient_penalty_sees_the_same_dropout():
    def penalized(m, q, k, v, real):
        y = sdpa(q, k, v, real, 0.3)
        return y + torch.autograd.grad(y.square().sum(), q, create_graph=True)[0]

    SeededTwins(Block(penalized)).train(*batch(), steps=2)


@pytest.mark.parametrize("dropout", [1e-5, 1.0])
def test_extreme_rates_of_dropout(dropout):
    SeededTwins(Block(lambda m, q, k, v, real: F.dropout(sdpa(q, k, v, real, dropout) + q))).step(*batch())


# Attention that is written out by hand: what may happen to the scores, and then to the weights.
ON_SCORES = [
    lambda m, s, q, real: s / math.sqrt(8),
    lambda m, s, q, real: m.slopes * s,
    lambda m, s, q, real: s - m.slopes * distances(s),
    lambda m, s, q, real: least(real) + s,
    lambda m, s, q, real: s.masked_fill(~real, -1e9),
    lambda m, s, q, real: s.masked_fill(distances(s) > 6, -math.inf),
    lambda m, s, q, real: torch.where(distances(s) % 3 > 0, s, m.slopes),
    lambda m, s, q, real: s.flatten(0, 1).masked_fill(distances(s) < 2, -3.0).view_as(s),
    lambda m, s, q, real: s + q[..., :1] / q.norm(dim=-1, keepdim=True) * distances(s) / 9,  # NaN in padding
]
ON_WEIGHTS = [
    lambda w, real: F.dropout(w, 0.3),
    lambda w, real: F.dropout(w.flatten(0, 1), 0.2).view_as(w),
    lambda w, real: w.masked_fill(~real, 0),
    lambda w, real: w * real / 2,
]


def by_hand(on_scores, on_weights, by_einsum=False):
    def attend(m, q, k, v, real):
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k) if by_einsum else q @ k.mT
        for change in on_scores:
            scores = change(m, scores, q, real)
        weights = scores.softmax(-1)
        for change in on_weights:
            weights = change(weights, real)
        return torch.einsum("bhqk,bhkd->bhqd", weights, v) if by_einsum else weights @ v

    return Block(attend)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(x, marks=pytest.mark.slow) for x in range(6, 60))]
)
def test_random_attention_by_hand_is_fused(seed, fused):
    draw = random.Random(seed)
    on_scores, on_weights = (draw.sample(x, draw.randrange(4)) for x in (ON_SCORES, ON_WEIGHTS))
    on_scores.sort(key=lambda x: x is not ON_SCORES[1])  # after a huge bias, the factor's gradient is noise
    twins = SeededTwins(by_hand(on_scores, on_weights, by_einsum=seed % 3 == 2))
    for each in (harmless(), batch(), *([batch(4, 40), batch(2, 21)] if seed % 2 else [])):
        twins.step(*each)
    has_factor_with_padding = ON_SCORES[1] in on_scores  # which is then no longer the same for all keys
    assert len(set(fused)) >= (1 if has_factor_with_padding else compilations(twins.trainer))


@pytest.mark.parametrize("zeroed", [False, True])
def test_by_hand_a_row_with_no_key_is_nan_unless_it_is_zeroed(zeroed, fused):
    hide = [lambda m, s, q, real: s.masked_fill(~real, -math.inf)]
    twins = SeededTwins(by_hand(hide, [lambda w, real: w.masked_fill(~real, 0)] * zeroed))
    twins.step(*harmless())
    assert (twins.step if zeroed else twins.trainer)(*batch()).isnan() != zeroed
    assert fused


def test_weights_that_are_read_elsewhere_are_stored(fused):
    def attend(m, q, k, v, real):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v + weights.square().mean()

    SeededTwins(Block(attend)).step(*batch())
    assert not fused
