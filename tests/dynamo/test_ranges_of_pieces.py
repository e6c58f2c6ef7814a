"""Sizes that change behind torch.compile."""

import copy
import logging
import random

import pytest
import torch
import torch.nn.functional as F
from compiled_twins import assert_alike, compiled, specializations, train_once, weighted_sum  # noqa: F401
from torch import nn

from nnf_trainer import FallbackWarning
from nnf_trainer.dynamo import dispatching


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 8), nn.Embedding(64, 8)
        self.mix, self.norm, self.head = nn.Linear(8, 24), nn.LayerNorm(8), nn.Linear(8, 5)

    def forward(self, ids):
        rows, length = ids.shape
        x = self.words(ids) + self.places(torch.arange(length))
        q, k, v = self.mix(x).view(rows, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        logits = self.head(self.norm(x + seen))
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten() % 5) / length, logits


def test_changing_lengths_soon_take_one_range(specializations):
    choose, model = random.Random(0), Tagger()
    twin, call = copy.deepcopy(model), compiled(model, strict=False)
    for _ in range(40):
        ids = torch.randint(50, (3, choose.randrange(10, 50)))
        ours, expected = call(ids), twin(ids)
        torch.testing.assert_close(ours, expected, check_stride=True)
        for loss, _ in (ours, expected):
            loss.backward()
    torch.testing.assert_close(
        *([x.grad for x in m.parameters()] for m in (model, twin)), rtol=1e-4, atol=1e-5
    )
    assert len(specializations) == 2 and specializations[1].runs >= 33


def test_a_range_needs_no_look_at_each_weight(specializations, monkeypatch):
    model, looked_at = Tagger(), []
    call = compiled(model)
    for length in (9, 12, 20, 14, 11):
        call(torch.randint(50, (3, length)))
    monkeypatch.setattr(dispatching, "require_plain", looked_at.append)
    call(torch.randint(50, (3, 13)))
    assert specializations[-1].bounds and [x.shape for x in looked_at] == [(3, 13)]
    model.mix.weight.data = model.mix.weight.data.T.contiguous().T  # which is still noticed
    ids = torch.randint(50, (3, 13))
    torch.testing.assert_close(call(ids), model(ids))


def test_a_padded_argument_that_is_overwritten_raises_as_in_eager(specializations):
    call, w = compiled(lambda x, w: (x * w).sin().sum()), nn.Parameter(torch.randn(3))
    for length in (9, 12, 20, 14, 11):
        x = torch.randn(2, length, 3)
        loss = call(x, w)
    assert specializations[-1].bounds
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def at_many_sizes(call, w):
    generator, outcomes = torch.Generator().manual_seed(0), []
    for rows, length in ((4, 7), (5, 9), (3, 12), (6, 5), (2, 11), (6, 12), (4, 2)):
        x = torch.randn(rows, length, 3, generator=generator).requires_grad_()
        results = call(x * 1, w)
        weighted_sum(results).backward()
        outcomes += [*results, x.grad, torch.tensor([y for result in results for y in result.stride()])]
    return outcomes


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ((x * w).sin().mean(1), x.tanh() * x.shape[1]),
        lambda x, w: ((x * w).sin().transpose(0, 1).cos(), (x.sum() * w).exp().log()),
    ],
    ids=["several results", "other strides"],
)
def test_an_argument_with_two_ranges_gets_its_gradient(function, specializations):
    assert_alike(function, torch.randn(3, requires_grad=True), job=at_many_sizes, dynamic=True)
    assert len(specializations[-1].bounds.groups) == 2 and specializations[-1].runs >= 4


def test_results_that_share_memory_keep_exact_sizes(specializations):
    def function(x, w):
        y = (x * w).sin().cos()
        return y, y[:, 1:]

    def job(call, w):
        outcomes = []
        for length in (5, 7, 6):
            whole, part = call(torch.ones(2, length, 3), w)
            part.zero_()
            outcomes.append(whole)
        return outcomes

    assert_alike(function, torch.randn(3), job=job)
    assert [x.bounds for x in specializations] == [None] * 3


def test_a_watched_result_with_a_range_still_sees_its_gradient():
    def function(x, w):
        y = (x * w).sin()
        return y, y.cos().sum()

    def job(call, w):
        for length in range(5, 13):
            y, loss = call(torch.ones(2, 17 - length, 3), w)
            if length == 12:
                y.retain_grad()
            loss.backward()
        return y.grad

    with pytest.warns(FallbackWarning, match="its sizes change"):
        assert_alike(function, torch.randn(3, requires_grad=True), job=job, strict=False)


def test_draws_do_not_depend_on_which_calls_are_compiled(specializations):
    def masks(strict):
        torch.compiler.reset()
        torch.manual_seed(1)
        call = compiled(lambda x: F.dropout(x.exp() + 1, 0.5), strict)
        return [call(torch.zeros(3, length)) for length in (9, 7, 12, 5, 11, 10, 8, 6, 9)]

    torch.testing.assert_close(masks(strict=False), masks(strict=True))
    assert specializations[-1].bounds


def test_the_log_names_a_piece_that_has_no_line_of_the_users(caplog):
    with caplog.at_level(logging.INFO, "nnf_trainer"):
        model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        torch.compile(model, backend="nnf")(torch.randn(16, 2))
    assert "compiled the piece at a Sequential module" in caplog.text
