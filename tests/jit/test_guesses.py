"""Branches on tensors' values, and the bookkeeping that objectives do with those values."""

import collections
import math
import types

import pytest
import torch
from helpers import Twins, compilations, mlp, sgd, training_state
from torch import nn
from torch.utils import _pytree as pytree

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError


class Net(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.net, self.function = mlp(), function
        vars(self).update(attributes)

    def forward(self, x):
        return self.function(self, x, self.net(x).square().mean())


def batches(count):
    """Their first elements have alternating signs."""
    for i in range(count):
        x = torch.randn(4, 5)
        x[0, 0] = (-1) ** i * (1 + i / count)
        yield x


BRANCHES = {
    "tensor": lambda m, x, loss: loss.sqrt() if x[0, 0] > 0 else loss,
    "item": lambda m, x, loss: loss.sqrt() if x[0, 0].item() / 2 > 0 else loss,
    "float": lambda m, x, loss: loss * max(float(x[0, 0]), 1) * min(loss.item(), 0.2) / math.exp(loss.item()),
    "any": lambda m, x, loss: loss if (x[:1, :1] < 0).any() and not math.isnan(loss.item()) else -loss,
    "equal": lambda m, x, loss: loss if torch.equal(x[0, :1], x[0, :1].abs()) else loss * 3,
    "loop": lambda m, x, loss: sum(loss * i for i in range(2 + int(x[0, 0] > 0))),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_each_branch_gets_a_step(name, device):
    pair = Twins(Net(BRANCHES[name]), device=device)
    for x in batches(6):
        pair.step(x)
    assert compilations(pair.trainer) == 2
    assert "It guesses" in pair.trainer.explain(x).summary and pair.trainer.check(-x)


def test_a_closure_may_take_another_branch_each_time():
    def objective(m, x, loss):
        return loss * 2 if loss > 0.05 else loss

    pair = Twins(
        Net(objective).double(), optimizer=lambda x: torch.optim.LBFGS(x, max_iter=8), engine="reference"
    )
    x = torch.randn(4, 5).double()

    def closure():
        pair.twin_optimizer.zero_grad()
        (loss := pair.twin(x)).backward()
        return loss

    pair.trainer(x)
    pair.twin_optimizer.step(closure)
    torch.testing.assert_close(pair.model.state_dict(), pair.twin.state_dict())
    assert compilations(pair.trainer) == 2


@pytest.mark.parametrize("strict", [True, False])
def test_a_failed_assertion_raises_the_users_error_and_changes_nothing(strict, device):
    def objective(m, x, loss):
        m.calls += 1
        assert not x.isnan().any(), "the batch has a NaN"
        return loss

    pair = Twins(Net(objective, calls=0), strict=strict, device=device).train(torch.randn(4, 5))
    before = training_state(pair.model, pair.optimizer)
    with pytest.raises(AssertionError, match="the batch has a NaN"):
        pair.trainer(torch.full((4, 5), math.nan))
    torch.testing.assert_close(training_state(pair.model, pair.optimizer), before)
    assert pair.model.calls == 3
    pair.step(torch.randn(4, 5))
    assert compilations(pair.trainer) == 1


def test_a_branch_protects_what_follows_it():
    def objective(y, index):
        return y[index].sum() if index.max() < len(y) else y.sum() / (1 / y[0, 0].item())

    pair = Twins(nn.Linear(5, 3), objective, engine="reference")
    for index in (1, 9, 2, 9):
        pair.step(torch.randn(4, 5), torch.tensor([index]))
    with pytest.raises(IndexError):
        pair.trainer(torch.randn(4, 5), torch.tensor([-9]))


def test_pythons_own_errors_are_raised():
    pair = Twins(Net(lambda m, x, loss: loss * (1 / x[0, 0].item())), engine="reference").train(
        torch.ones(4, 5)
    )
    with pytest.raises(ZeroDivisionError):
        pair.trainer(torch.zeros(4, 5))
    pair.assert_same_state()


def test_a_rare_branch_that_cannot_compile_leaves_the_other_compiled(capsys):
    def objective(m, x, loss):
        if x[0, 0] < 0:
            print("negative")
        return loss

    pair = Twins(Net(objective), engine="reference", strict=False)
    with pytest.warns(FallbackWarning, match="print"):
        for x in batches(6):
            pair.trainer(x)
    assert [step.runs for step in pair.trainer._main.programs()] == [3]


def test_a_branch_on_a_draw_is_taken_as_often_as_it_should_be():
    weight = nn.Parameter(torch.ones(()))

    def objective():
        return weight * (1 if torch.rand(()) < 0.3 else 0)

    trainer = Trainer(objective, optimizer=torch.optim.SGD([weight], lr=0), engine="reference", strict=True)
    taken = torch.stack([trainer() for _ in range(600)])
    assert 0.24 < taken.mean() < 0.36
    assert 0.2 < taken[1:][taken[:-1] == 1].mean() < 0.4


def count(m, x, loss):
    m.calls += 1
    return loss * min(m.calls / 3, 1)


def average(m, x, loss):
    m.average = 0.9 * m.average + 0.1 * loss.item()
    return loss / m.average


def log(m, x, loss):
    m.log.append(loss.item())
    m.history["loss"].append((x.shape[0], {"loss": float(loss.detach()), "hits": (x > 0).sum().item()}))
    m.recent.append(loss.detach())
    m.last = round(loss.item(), 2)
    return loss


def total(m, x, loss):
    m.totals["seen"] += len(x)
    m.totals["hits"] += int((x > 0).sum())
    return loss


def carry(m, x, loss):
    h, c = m.state
    m.state = (h.tanh() + loss.detach(), c * 0.5)
    return loss * (h + c).sum()


def distribution(m, x, loss):
    m.policy = torch.distributions.Normal(m.net(x), 1.0)
    return -m.policy.log_prob(x[:, :3]).mean()


BOOKS = {
    count: {"calls": 0},
    average: {"average": 1.0},
    log: {"log": [], "history": {"loss": []}, "recent": collections.deque(maxlen=3), "last": None},
    total: {"totals": {"seen": 0, "hits": 0}},
    carry: {"state": (torch.zeros(3), torch.ones(3))},
    distribution: {"policy": None},
}


@pytest.mark.parametrize("objective", BOOKS, ids=lambda x: x.__name__)
def test_bookkeeping_happens_once_a_step(objective, device):
    def books(model, _):
        kept = {name: getattr(model, name) for name in BOOKS[objective]}
        return {
            name: list(x) if name == "recent" else x.mean if name == "policy" else x
            for name, x in kept.items()
        }

    on_device = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), BOOKS[objective])
    pair = Twins(Net(objective, **on_device), device=device)
    for x in batches(6):
        pair.step(x)
        pair.trainer.check(x)
        torch.testing.assert_close(*pair.both(books), check_device=False)
    assert compilations(pair.trainer) <= 3


def test_a_log_that_the_user_replaces_or_clears_is_followed():
    state, weight = types.SimpleNamespace(log=[]), nn.Parameter(torch.ones(()))

    def objective():
        state.log.append(weight.item())
        return weight * 1

    trainer = Trainer(objective, optimizer=sgd([weight]), engine="reference", strict=True)
    trainer()
    old, state.log = state.log, []
    trainer()
    state.log.clear()
    trainer()
    assert (old, state.log) == ([1.0], [pytest.approx(0.8)])


def test_numbers_in_the_result_are_each_steps_own():
    def objective(m, x, loss):
        return {"loss": loss, "perplexity": math.exp(loss.item()), "positive": (x > 0).sum().item()}

    pair = Twins(Net(objective), engine="reference")
    for x in batches(3):
        result, expected = pair.trainer(x), pair.eager_step(x)
        assert result["perplexity"] == pytest.approx(expected["perplexity"])
        assert type(result["positive"]) is int and result["positive"] == expected["positive"]
    assert compilations(pair.trainer) == 1


@pytest.mark.parametrize(
    "objective",
    [
        lambda m, x, loss: m.log.append(len(m.log)) or loss,
        lambda m, x, loss: m.log.append(f"{loss.item():.2f}") or loss,
        lambda m, x, loss: loss * loss.item().as_integer_ratio()[0],
    ],
)
def test_what_a_step_cannot_repeat_is_refused(objective):
    model = Net(objective, log=[])
    with pytest.raises(UnsupportedError):
        Trainer(model, strict=True)(torch.randn(4, 5))
    assert model.log == []


def test_builtins_are_themselves_again_after_a_trace():
    Trainer(Net(lambda m, x, loss: loss * float(loss.detach()) * len(x)), engine="reference")(
        torch.randn(4, 5)
    )
    assert globals().keys().isdisjoint({"len", "int", "float"})
