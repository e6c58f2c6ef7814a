"""Gradient hooks see and change what they do in eager PyTorch, in its order."""

import random
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import compilations
from torch import nn

import nnf_trainer
from nnf_trainer import FallbackWarning, Trainer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 4)
        self.register_buffer("energy", torch.zeros(()))
        self.log, self.options, self.on_hidden, self.kept = [], types.SimpleNamespace(limit=0.05), [], None

    def forward(self, x):
        hidden = self.first(x).tanh()
        for hook in self.on_hidden:
            hidden.register_hook(hook)
        return self.last(self.norm(hidden)) + self.first.weight[0]


def warn_of_nan(gradient):
    if gradient.isnan().any():
        warnings.warn("a gradient is NaN", stacklevel=1)


def log_norms(net):
    for weight in net.parameters():
        weight.register_hook(lambda g: net.log.append(g.norm().item()))


def clamp_weights(net):
    for weight in net.first.parameters():
        weight.register_hook(lambda g: g.clamp(-net.options.limit, net.options.limit))


def add_energy(net):
    def hook(gradient):
        net.energy += gradient.square().sum()

    net.last.bias.register_hook(hook)


def update_at_once(net):
    def hook(weight):
        net.log.append(weight.grad.sum().item())
        weight.data.sub_(weight.grad, alpha=0.1)
        weight.grad = None

    for weight in net.last.parameters():
        weight.register_post_accumulate_grad_hook(hook)


HOOKS = [
    log_norms,
    clamp_weights,
    add_energy,
    lambda net: net.on_hidden.append(lambda g: -net.options.limit * g),
    lambda net: net.on_hidden.append(lambda g: net.log.append(g.abs().max().item())),
    lambda net: net.on_hidden.append(warn_of_nan),
    lambda net: net.last.register_full_backward_hook(lambda _, ins, outs: setattr(net, "kept", outs[0])),
    lambda net: net.norm.register_full_backward_hook(lambda _, ins, outs: (2 * ins[0],)),
    lambda net: net.norm.register_full_backward_pre_hook(lambda _, outs: (outs[0].tanh(),)),
]


def build(hooks, way, strict=True):
    torch.manual_seed(0)
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    for add in hooks:
        add(net)

    def step(x, y):
        loss = F.mse_loss(net(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    if way == "trainer":
        return net, Trainer(net, F.mse_loss, optimizer=optimizer, strict=strict)
    return net, nnf_trainer.compile(step, strict=True) if way == "function" else step


def assert_like_eager(hooks, way, rows=(3,) * 5, change=lambda net: None):
    (ours, step), (theirs, eager_step) = build(hooks, way), build(hooks, "eager")
    for call, count in enumerate(rows):
        batch = torch.randn(2, count, 4)
        results = step(*batch), eager_step(*batch)
        states = [(net.state_dict(), net.log, net.kept) for net in (ours, theirs)]
        torch.testing.assert_close(*zip(results, states), rtol=1e-4, atol=1e-5)
        if call == 2:
            change(ours), change(theirs)
    return step


@pytest.mark.parametrize("way", ["trainer", "function"])
@pytest.mark.parametrize("seeds", [range(0, 9, 2), pytest.param(range(9, 45), marks=pytest.mark.slow)])
def test_random_hooks(way, seeds):
    for seed in seeds:
        others = random.Random(seed).sample(HOOKS + [update_at_once] * 3 * (way == "function"), seed % 3)
        hooks = list(dict.fromkeys([HOOKS[seed % len(HOOKS)], *others]))
        assert_like_eager(hooks, way, change=lambda net: setattr(net.options, "limit", 0.02))


@pytest.mark.parametrize("inner", [[], HOOKS[4:5]])
def test_a_hook_after_accumulation_runs_in_the_midst_of_the_pass(inner):
    assert_like_eager([update_at_once, log_norms, *inner], "function")


@pytest.mark.parametrize("way", ["trainer", "function"])
def test_a_hook_that_comes_later_is_seen(way):
    assert_like_eager([log_norms], way, change=clamp_weights)
    assert_like_eager([], way, change=log_norms)


@pytest.mark.parametrize("way", ["trainer", "function"])
def test_hooks_on_weights_leave_sizes_open(way):
    assert compilations(assert_like_eager([log_norms, clamp_weights], way, [3, 9, *range(4, 12)])) <= 4


@pytest.mark.parametrize("way", ["trainer", "function"])
def test_a_watch_for_nan_warns_when_there_is_one(way):
    _, step = build([HOOKS[5]], way)
    x = torch.randn(3, 4)
    with warnings.catch_warnings(action="error"):
        step(x, x), step(x, x)
    with pytest.warns(UserWarning, match="is NaN") as caught:
        step(x, x * torch.nan)
    assert len(caught) == 1


def test_a_scaled_loss_reaches_the_hooks_scaled():
    (ours, trainer), (theirs, _) = build([log_norms], "trainer", False), build([log_norms], "eager")
    x = torch.randn(3, 4)
    trainer.backward(x, x)
    with pytest.warns(FallbackWarning, match="loss_scale"):
        trainer.backward(x, x, loss_scale=4.0)
    for scale in (1, 4):
        (scale * F.mse_loss(theirs(x), x)).backward()
    torch.testing.assert_close(ours.log, theirs.log, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("removes", [True, False])
def test_a_hook_that_a_step_puts_on_a_weight(removes):
    weight = nn.Parameter(torch.ones(()))

    @nnf_trainer.compile(strict=removes)
    def step():
        weight.grad = None
        handle = weight.register_hook(lambda g: 2 * g)
        (weight * 1).backward()
        if removes:
            handle.remove()
        return weight.grad.item()

    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        assert [step() for _ in range(3)] == ([2, 2, 2] if removes else [2, 4, 8])
