"""A number that changes at every step is an input of the step, whatever is done with it."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations
from torch import nn

from nnf_trainer import Trainer


class Uses(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.layer = use, nn.Linear(4, 4)

    def forward(self, x, k):
        return (self.use(self.layer(x), x, k) * torch.arange(4.0).cos()).sum()


def assigned(y, x, k):
    y = y * 1
    y[:, 1] = k
    return y.square()


USES = {
    "clamp": lambda y, x, k: y.clamp(1 - k, 1 + k) + y.clamp(max=k) + torch.clip(y, -1, k) + y.clamp_min(k),
    "alpha": lambda y, x, k: torch.add(x, y, alpha=k) * y.sub(y.sin(), alpha=2 * k),
    "value": lambda y, x, k: torch.addcmul(y, y, x, value=k).addcdiv(y, x.exp(), value=-k),
    "math": lambda y, x, k: y * math.cos(math.pi * k) + y**2 * math.sqrt(k) / math.log(2 + k, 3),
    "numpy": lambda y, x, k: y * np.exp(-k) * np.maximum(k, 0.4),
    "python": lambda y, x, k: y * (0.9**k + k % 0.3 + abs(-k) + round(k, 1) + k // 0.25 + math.floor(4 * k)),
    "same_branch": lambda y, x, k: y * min(k, 5.0) if k > 0 else y,
    "where": lambda y, x, k: torch.where(x > k, y, k) * y.where(x < 0, -k),
    "filled": lambda y, x, k: y * torch.tensor(k) * torch.full((4,), k) * torch.full_like(x, fill_value=k),
    "assigned": assigned,
    "remainder": lambda y, x, k: y * (x % k) + y * x.div(k, rounding_mode="floor"),
    "matmul": lambda y, x, k: torch.addmm(y, y, x.T @ x, alpha=k, beta=2 * k),
    "index_add": lambda y, x, k: y.index_add(0, torch.tensor([0, 0, 2]), y, alpha=k),
    "half": lambda y, x, k: y * x.round().half().sub(x.sign().half(), alpha=k // 0.25).float(),
    "hardtanh": lambda y, x, k: F.hardtanh(y, -k, k),
    "smoothing": lambda y, x, k: F.cross_entropy(
        y, torch.tensor([0, -100, 3]), x[0].exp(), label_smoothing=k
    ),
    "schedule": lambda y, x, k: y * np.clip(2 * k, 0, 1) * np.interp(k, [0, 1], [2, 3]),
    "slope": lambda y, x, k: F.leaky_relu(y, k),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_float_argument_compiles_once(use):
    pair = Twins(Uses(use), engine="reference")
    for k in (0.3, 0.45, 0.8, 0.11):
        pair.step(torch.randn(3, 4), k)
    assert compilations(pair.trainer) == 1


@pytest.mark.parametrize(
    "use",
    [lambda y, x, k: F.dropout(F.dropout(y, k), 0.5), lambda y, x, k: y * torch.normal(k, 2 * k, (3, 4))],
)
def test_the_rate_of_a_draw_is_an_input(use):
    """`check` gives eager PyTorch the same draws."""
    trainer = Trainer(Uses(use), engine="reference", strict=True)
    assert all(trainer.check(torch.randn(3, 4), k).ok for k in (0.3, 0.6, 0.1))
    assert compilations(trainer) == 1


def test_another_numpy_function_bakes_the_number_in():
    pair = Twins(Uses(lambda y, x, k: y * np.mean([k, 1.0]) * np.sum(k)), engine="reference")
    for k in (0.3, 0.6):
        pair.step(torch.randn(3, 4), k)


def test_each_branch_compiles_once():
    pair = Twins(Uses(lambda y, x, k: y * min(1, k) / k if k else y), engine="reference")
    for k in (0.3, 0.0, 1.5, 0.6, 2.0, 0.0):
        pair.step(torch.randn(3, 4), k)
    assert compilations(pair.trainer) == 3


def test_pythons_errors_are_raised_and_can_be_caught():
    def careful(y, x, k):
        try:
            return y * math.sqrt(k)
        except ValueError:
            return -y

    pair = Twins(Uses(careful), engine="reference")
    for k in (2.0, -1.0, 3.0):
        pair.step(torch.randn(3, 4), k)
    pair = Twins(Uses(lambda y, x, k: y * math.sqrt(k)), engine="reference").train(torch.randn(3, 4), 1.0)
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        pair.trainer(torch.randn(3, 4), -1.0)
    pair.assert_same_state()


def test_math_is_left_as_it_was():
    before = dict(vars(math))
    Twins(Uses(USES["math"]), engine="reference").step(torch.randn(3, 4), 0.5)
    assert vars(math) == before


def test_a_number_in_the_result_follows():
    class Reporting(Uses):
        def forward(self, x, k):
            return {"loss": super().forward(x, k), "weight": math.exp(k)}

    pair = Twins(Reporting(lambda y, x, k: y * k), engine="reference")
    for k in (0.3, 0.6):
        assert pair.step(torch.randn(3, 4), k)["weight"] == math.exp(k)
    assert compilations(pair.trainer) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda w, k: w.clamp(-k, k),
        lambda w, k: w.clamp_min(k) + torch.clamp_max(w, k),
        lambda w, k: (w * 1).clip_(max=k),
        lambda w, k: w.clamp(k, -k) + w.clamp(min=-math.inf, max=k),
    ],
)
def test_clamp_has_eagers_gradient_at_ties(use):
    weight = torch.tensor([-2.0, -1.0, 0.0, 1.0, 2.0], requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    trainer = Trainer(lambda k: use(weight, k).sum(), optimizer=optimizer, engine="reference", strict=True)
    for k in (0.5, 1.0, 2.0):
        optimizer.zero_grad()
        expected = use(weight, k).sum()
        assert trainer.backward(k) == expected
        assert torch.equal(weight.grad, torch.autograd.grad(expected, weight)[0])
    assert compilations(trainer) == 1
