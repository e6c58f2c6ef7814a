"""A change that leaves the program the same compiles nothing."""

import logging
import random

import pytest
import torch
from helpers import Twins, compilations, mlp
from torch import nn

from nnf_trainer import FallbackWarning
from nnf_trainer.guards import retrace
from nnf_trainer.jit import account, budget
from nnf_trainer.jit.verification import dry_runs


class Labelled(nn.Module):
    """Reads a label, of which only the first letter matters, and carries a tensor from step to step."""

    def __init__(self):
        super().__init__()
        self.net, self.label, self.carried = mlp(), "a", torch.zeros(3)

    def forward(self, x):
        out = self.net(x) + self.carried
        self.carried = out.detach().mean(0)
        return {"loss": out.square().mean() * (2 if self.label[0] == "b" else 1), "length": len(self.label)}


def step(pair, label):
    pair.model.label = pair.twin.label = label
    assert pair.step(torch.randn(4, 5))["length"] == len(label)


def compiled_runs(pair):
    return sum(step.runs for step in pair.trainer._main.programs())


@pytest.fixture
def traces(monkeypatch):
    made, real = [], retrace.trace
    monkeypatch.setattr(retrace, "trace", lambda *arguments: made.append(1) or real(*arguments))
    return made


@pytest.mark.parametrize("strict", [True, False])
def test_the_program_is_kept_with_no_compilation_or_verification(monkeypatch, caplog, strict):
    monkeypatch.setattr(account, "ALLOWANCE", 0.0)
    pair = Twins(Labelled(), optimizer=torch.optim.Adam, engine="reference", strict=strict)
    step(pair, "a")
    monkeypatch.setattr(dry_runs, "compiled", None)
    with caplog.at_level(logging.INFO, "nnf_trainer"):
        for label in ("aa", "aa", "aaa", "a"):
            step(pair, label)
    assert (compilations(pair.trainer), compiled_runs(pair), caplog.text) == (1, 5, "")


def test_values_that_come_back_are_not_traced_again(traces):
    pair, choices = Twins(Labelled(), engine="reference"), random.Random(0)
    for _ in range(40):
        step(pair, choices.choice(["a", "ax", "axx", "b", "bx"]))
    assert (compilations(pair.trainer), len(traces)) == (2, 5)


def test_a_value_that_keeps_changing_is_soon_left_to_eager(traces):
    pair = Twins(Labelled(), engine="reference", strict=False)
    with pytest.warns(FallbackWarning, match="not paying"):
        for i in range(150):
            step(pair, f"a{i}")
    (only,) = pair.trainer._main.programs()
    assert (len(traces) - budget.FREE_TRACES - 1) * only.costs.tracing < account.ALLOWANCE
    assert len(traces) < 100


def test_a_new_program_that_the_budget_holds_back_is_traced_once(monkeypatch, traces):
    monkeypatch.setattr(account, "ALLOWANCE", 0.0)
    pair = Twins(Labelled(), engine="reference", strict=False)
    for label in "abbbbb":
        step(pair, label)
    assert (compilations(pair.trainer), compiled_runs(pair), len(traces)) == (1, 1, 2)


def test_the_same_model_with_another_update_is_another_program():
    pair = Twins(Labelled(), engine="reference")
    step(pair, "a")
    pair.both(lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0.5))
    step(pair, "aa")
    step(pair, "a")
    assert compilations(pair.trainer) == 2
