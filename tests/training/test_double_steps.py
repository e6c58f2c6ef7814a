"""No step is applied twice, and no extra run of the objective leaves a mark."""

import copy

import pytest
import torch
from helpers import Twins, mlp, training_state
from torch import nn

from nnf_trainer import Trainer, UnsupportedError, pipeline

pytestmark = pytest.mark.filterwarnings("ignore::nnf_trainer.FallbackWarning")


def whole_step(model, optimizer, loss):
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    return loss


def whole_step_that_returns_a_new_loss(model, optimizer, loss):
    whole_step(model, optimizer, loss)
    return model(torch.ones(5)).sum()


def step_of_another_optimizer(model, optimizer, loss):
    return whole_step(model, torch.optim.SGD(model.parameters(), lr=0.1), loss).item()


def step_by_hand(model, optimizer, loss):
    loss.backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
    model.zero_grad()
    return model(torch.ones(5)).sum()


def backward_alone(model, optimizer, loss):
    (loss / 2).backward(retain_graph=True)
    return loss


@pytest.mark.parametrize("call", ["__call__", "backward"])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "rest",
    [whole_step, whole_step_that_returns_a_new_loss, step_of_another_optimizer, step_by_hand, backward_alone],
)
def test_an_objective_that_takes_the_step_itself_is_refused_with_nothing_changed(rest, strict, call):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    before = training_state(model, optimizer)
    trainer = Trainer(lambda x: rest(model, optimizer, model(x).sum()), optimizer=optimizer, strict=strict)
    for _ in range(2):
        with pytest.raises((ValueError, UnsupportedError), match=r"backward\(\)|step\(\)"):
            getattr(trainer, call)(torch.randn(4, 5))
        torch.testing.assert_close(training_state(model, optimizer), before, rtol=0, atol=0)
        assert all(weight.grad is None for weight in model.parameters())


def test_a_step_that_the_objective_takes_only_later_is_refused_too():
    model, calls = mlp(), iter(range(10))
    optimizer = torch.optim.Adam(model.parameters())

    def objective(x):
        loss = model(x).sum()
        return whole_step(model, optimizer, loss) if next(calls) == 3 else loss

    trainer = Trainer(objective, optimizer=optimizer)
    with pytest.raises(ValueError, match=r"calls Adam\.step"):
        for _ in range(5):
            before = training_state(model, optimizer)
            trainer(torch.randn(4, 5))
    torch.testing.assert_close(training_state(model, optimizer), before, rtol=0, atol=0)
    assert before["optimizer"]


def test_an_objective_may_call_backward_on_another_loss():
    class Adversarial(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            self.net(x).square().mean().backward()
            return self.net(x + self.net[0].weight.grad[0].sign()).square().mean()

    Twins(Adversarial(), strict=False).train(torch.randn(4, 5))


class WithCritic(nn.Module):
    """Trains a critic as it goes, and then does what makes a trace raise."""

    def __init__(self):
        super().__init__()
        self.net, self.critics = mlp(), [mlp(3, 1)]
        self.optimizer = torch.optim.Adam(self.critics[0].parameters(), lr=0.1)

    def forward(self, x):
        (critic,), fake = self.critics, self.net(x)
        whole_step(critic, self.optimizer, critic(fake.detach()).mean())
        return -critic(fake).mean() * (critic[0].weight.grad.sum() > -1e9)


def test_another_models_optimizer_steps_once_a_call():
    pair = Twins(WithCritic(), strict=False).train(torch.randn(4, 5))
    torch.testing.assert_close(*pair.both(lambda m, _: training_state(m.critics[0], m.optimizer)))


def test_a_strict_refusal_leaves_another_models_optimizer_alone():
    model = WithCritic()
    before = training_state(model.critics[0], model.optimizer)
    with pytest.raises(UnsupportedError, match="backward"):
        Trainer(model, strict=True)(torch.randn(4, 5))
    torch.testing.assert_close(training_state(model.critics[0], model.optimizer), before, rtol=0, atol=0)
    assert model.critics[0][0].weight.grad is None


def test_the_run_that_looks_for_a_users_error_takes_back_its_writes(monkeypatch):
    monkeypatch.setattr(pipeline.stages, "to_graph", None)  # a fault of the compiler's
    model, count, total = mlp(), torch.zeros(2), torch.zeros(())
    twin = copy.deepcopy(model)

    def objective(x):
        count[1:].add_(1)
        model[0].weight.data.mul_(0.5)
        total.add_(loss := model(x).sum())
        return loss

    with pytest.raises(UnsupportedError, match="compiler failed"):
        Trainer(objective, optimizer=torch.optim.SGD(model.parameters()), strict=True)(torch.randn(4, 5))
    assert (count.tolist(), total.item(), total.requires_grad) == ([0, 0], 0, False)
    assert torch.equal(model[0].weight, twin[0].weight)


def test_verification_leaves_no_history_on_a_buffer():
    model, total = mlp(), torch.zeros(())

    def objective(x):
        total.add_(loss := model(x).sum())
        return loss

    trainer = Trainer(
        objective, optimizer=torch.optim.SGD(model.parameters()), engine="reference", strict=True
    )
    assert trainer.check(torch.randn(4, 5)).ok
    assert (total.item(), total.requires_grad) == (0, False)
