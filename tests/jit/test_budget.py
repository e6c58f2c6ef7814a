"""Compiling stops where it cannot pay, and numbers that keep changing become inputs."""

import math
import random
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp
from torch import nn

from nnf_trainer import FallbackWarning, Trainer
from nnf_trainer.jit import account, budget, cache

LENIENT = {"engine": "reference", "strict": False}
FEW = 5


def compiled_runs(trainer):
    return sum(step.runs for step in trainer._main.programs())


def row_by_row(out, y):
    """It needs a program for each size."""
    return sum(map(F.cross_entropy, out, y)) / len(y)


def test_ever_new_shapes_stop_compiling_after_one_warning():
    pair = Twins(mlp(), row_by_row, **LENIENT)
    with pytest.warns(FallbackWarning, match=r"(?s)not paying.*new inputs.*pad this axis") as caught:
        for rows in range(1, 41):
            pair.step(*labelled(rows))
    assert len(caught) == 1
    assert compilations(pair.trainer) <= FEW
    assert "is compiled" in str(pair.trainer.explain(*labelled(1)))


@pytest.mark.filterwarnings("ignore::nnf_trainer.FallbackWarning")
def test_a_case_that_comes_back_often_is_compiled_later():
    trainer = Trainer(mlp(), row_by_row, **LENIENT)
    for rows in range(1, 20):
        trainer(*labelled(rows))
    before, batch = compilations(trainer), labelled(21)
    for _ in range(3000):
        trainer(*batch)
        if compilations(trainer) > before:
            break
    runs = compiled_runs(trainer)
    trainer(*batch)
    assert (compilations(trainer), compiled_runs(trainer)) == (before + 1, runs + 1)


@pytest.mark.filterwarnings("error")
def test_a_short_last_batch_is_no_cause_for_a_warning(monkeypatch):
    monkeypatch.setattr(account, "ALLOWANCE", 0.0)
    trainer = Trainer(mlp(), F.cross_entropy, **LENIENT)
    trainer.fit(labelled(18), epochs=5, batch_size=4)
    assert (compilations(trainer), compiled_runs(trainer)) == (1, 20)


def test_a_strict_trainer_always_compiles_and_keeps_the_latest(monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 8)
    pair = Twins(nn.Linear(5, 3), lambda out, y: sum(map(F.cross_entropy, out, y)), engine="reference")
    for rows in [*range(1, 36), 30]:
        pair.step(*labelled(rows))
    assert (compilations(pair.trainer), len(pair.trainer._main.programs())) == (35, 8)


class Tagged(nn.Module):
    def __init__(self, weigh):
        super().__init__()
        self.net, self.weigh, self.tag = mlp(), weigh, None

    def forward(self, x, extra=None):
        return self.net(x).square().mean() * self.weigh(self, extra)


@pytest.mark.parametrize(
    ("weigh", "tag", "extra"),
    [
        (lambda m, extra: len(extra) % 3, lambda i: None, lambda i: "x" * i),
        (lambda m, extra: len(extra) % 3, lambda i: None, lambda i: {f"key {i}": None}),
        (lambda m, extra: extra.size, lambda i: None, lambda i: types.SimpleNamespace(size=i % 3)),
        (lambda m, extra: len(m.tag) % 3, lambda i: "x" * i, lambda i: None),
        (lambda m, extra: float.fromhex(m.tag.hex()), lambda i: 1 / (i + 1), lambda i: None),
    ],
    ids=["string", "structure", "object", "attribute", "number_that_python_needs"],
)
def test_an_objective_that_never_settles_gets_one_warning(weigh, tag, extra):
    pair = Twins(Tagged(weigh), **LENIENT)
    with pytest.warns(FallbackWarning, match="not paying") as caught:
        for i in range(60):
            pair.model.tag = pair.twin.tag = tag(i)
            pair.step(torch.randn(4, 5), extra(i))
    assert len(caught) == 1
    assert compilations(pair.trainer) <= FEW


def test_a_long_fallback_rarely_looks_for_a_step(monkeypatch):
    searches = []
    monkeypatch.setattr(
        cache.SpecializationCache,
        "search",
        lambda *a, real=cache.SpecializationCache.search: searches.append(1) or real(*a),
    )
    trainer, x = Trainer(Tagged(lambda m, extra: random.random()), **LENIENT), torch.randn(4, 5)
    with pytest.warns(FallbackWarning) as caught:
        for _ in range(400):
            trainer(x)
    assert (len(caught), compilations(trainer)) == (1, 1)
    assert len(searches) <= budget.PATIENCE + 400 // budget.STRIDE


@pytest.mark.filterwarnings("ignore::nnf_trainer.FallbackWarning")
def test_a_seeded_run_repeats_bit_for_bit(monkeypatch):
    monkeypatch.setattr(budget, "EVIDENCE", 0.002)

    def run():
        monkeypatch.setattr(account, "ACCOUNT", account.Account())
        torch.manual_seed(5)
        trainer = Trainer(nn.Sequential(nn.Dropout(0.2), mlp()), F.cross_entropy, **LENIENT)
        losses = [trainer(*labelled(int(torch.randint(1, 12, ())))).item() for _ in range(120)]
        return losses, trainer._record.compilations, compiled_runs(trainer)

    first = run()
    assert first == run()
    assert 0 < first[2] < 120


ENTROPY = 0.0


def test_numbers_that_move_at_every_step_compile_twice(monkeypatch):
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.clip, self.updates = mlp(), 0.2, 0

        def forward(self, x, step):
            ratio = self.net(x).exp().clamp(1 - self.clip, 1 + self.clip)
            entropy = torch.add(ratio.mean(), self.net(x).square().mean(), alpha=ENTROPY)
            return entropy * math.cos(step / 100) * warmth / (1 + self.updates)

    pair, warmth = Twins(Policy(), engine="reference"), 1.0
    for step in range(12):
        monkeypatch.setitem(globals(), "ENTROPY", 0.9**step)
        warmth = 1 + step / 7
        for model in (pair.model, pair.twin):
            model.clip, model.updates = 0.2 + step / 20, step
        pair.step(torch.randn(4, 5), step)
    assert compilations(pair.trainer) == 2


def test_a_number_that_moves_once_an_epoch_keeps_the_quick_paths():
    pair, (x, y) = Twins(Tagged(lambda m, extra: m.tag)), labelled(16)
    for weight in (0.5, 0.7, 0.9):
        pair.model.tag = pair.twin.tag = weight
        pair.train(x[:4], y[:4])
        assert pair.trainer._main._recent is not None
        pair.trainer.fit((x, y), batch_size=4, shuffle=False)
        for batch in zip(x.split(4), y.split(4)):
            pair.eager_step(*batch)
        pair.assert_same_state()
    assert compilations(pair.trainer) == 2


def test_an_int_that_is_a_size_or_a_choice_gets_a_step_for_each_value():
    pair = Twins(Tagged(lambda m, k: torch.ones(k).sum() * [1.0, 2.0, 3.0][k]), engine="reference")
    for k in (0, 1, 2, 1, 0, 2):
        pair.step(torch.randn(4, 5), k)
    assert compilations(pair.trainer) == 3
