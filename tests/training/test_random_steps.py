"""Step functions that are put together at random, and the six of the benchmark, equal eager PyTorch."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import labelled
from step_twins import StepTwins
from torch import nn, optim

from benchmarks.steps import STEPS

OPTIMIZERS = (
    lambda x: optim.SGD(x, 0.05, momentum=0.5, nesterov=True),
    lambda x: optim.AdamW(x, 0.01, eps=1e-2),
    lambda x: optim.RMSprop(x, 0.003, eps=1e-2),
    lambda x: optim.Adamax(x, 0.01, eps=1e-2),
    lambda x: optim.Adam(x, 0.01, eps=1e-2, fused=True),
)


def network():
    return nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def loss_of(w, i, x, y):
    """The second network's loss reaches the first."""
    logits = w.nets[i](x) + (w.nets[0](-x) if i else 0)
    return F.cross_entropy(logits, y)


def present(w, i):
    return [weight for weight in w.nets[i].parameters() if weight.grad is not None]


# Each part takes the world, the number of a network, a flag, and the batch.


def backward(w, i, flag, x, y):
    loss = loss_of(w, i, x, y)
    loss.backward(inputs=list(w.nets[i][3].parameters()) if flag else None)
    w.log.append(loss.item())


def backward_twice(w, i, flag, x, y):
    loss = loss_of(w, i, x, y)
    loss.backward(retain_graph=True)
    loss.square().backward(torch.tensor(0.1) if flag else x[0, 0])


def penalty(w, i, flag, x, y):
    (slope,) = torch.autograd.grad(loss_of(w, i, x, y), w.nets[i][3].weight, create_graph=True)
    slope.square().sum().backward()


def clear(w, i, flag, x, y):
    (w.nets if i else w.optimizers)[i].zero_grad(set_to_none=flag)


def edit(w, i, flag, x, y):
    for weight in present(w, i)[:2]:
        weight.grad = weight.grad.mul_(0.5) if flag else weight.grad.tanh()
    w.nets[i][3].bias.grad = None if flag else x[0, :3] / 2


def clip(w, i, flag, x, y):
    norm = nn.utils.clip_grad_norm_(w.nets[i].parameters(), 0.5, norm_type=2 if flag else torch.inf)
    w.log.append(norm.item())


def step(w, i, flag, x, y):
    w.optimizers[i].step((lambda: backward(w, i, False, x, y)) if flag else None)
    w.schedulers[i].step()


def scaled_step(w, i, flag, x, y):
    w.optimizers[i].zero_grad()
    w.scaler.scale(loss_of(w, i, x, y)).backward(inputs=list(w.nets[i][3].parameters()))
    w.scaler.step(w.optimizers[i])
    w.scaler.update()


def freeze(w, i, flag, x, y):
    w.nets[i][0].requires_grad_(flag)


def switch_mode(w, i, flag, x, y):
    w.nets[i].train(flag)


def load(w, i, flag, x, y):
    w.target.load_state_dict(w.nets[i].state_dict()) if flag else w.nets[i].load_state_dict(
        w.target.state_dict()
    )


PARTS = (backward, backward, backward_twice, penalty, clear, edit, clip, step, step, scaled_step)
PARTS += (freeze, switch_mode, load)


def random_step(seed):
    def build(w):
        choose = random.Random(seed)
        w.nets, w.calls = [network(), network()], 0
        w.target, w.scaler = copy.deepcopy(w.nets[0]), torch.amp.GradScaler("cpu", 4.0, growth_interval=3)
        w.optimizers = [choose.choice(OPTIMIZERS)(net.parameters()) for net in w.nets]
        w.schedulers = [optim.lr_scheduler.ExponentialLR(x, 0.9) for x in w.optimizers]
        plan = [
            (choose.choice(PARTS), choose.randrange(2), choose.random() < 0.5, choose.choice((1, 1, 1, 2)))
            for _ in range(choose.randrange(3, 8))
        ]

        def function(x, y):
            w.calls += 1
            for part, i, flag, period in plan:
                if w.calls % period == 0:
                    part(w, i, flag, x, y)

        return function

    return build


def meddle(w, action):
    """What a caller does between two calls."""
    if action == 0:
        w.nets[0].zero_grad()
    elif action == 1:
        w.held = [weight.grad for net in w.nets for weight in net.parameters()]
    elif action == 2:
        w.nets[1](torch.ones(2, 5).cumsum(0)).sum().backward()


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 100))]
)
def test_a_random_step_equals_eager(seed):
    engine = "native" if seed % 4 == 0 else "reference"
    twins, actions = StepTwins(random_step(seed), engine=engine, rtol=2e-3, atol=2e-4), random.Random(seed)
    for _ in range(9):
        twins.call(*labelled(8))
        twins.both(lambda w, action=actions.randrange(8): meddle(w, action))  # noqa: B008
    assert twins.runs >= 4


@pytest.mark.parametrize("name", STEPS)
def test_a_step_of_the_benchmark_equals_eager_over_thirty_calls(name):
    def build(w):
        function, _, w.owners = STEPS[name]()
        return function

    twins = StepTwins(build, engine="native", rtol=2e-3, atol=2e-4).train(STEPS[name]()[1], calls=30)
    assert twins.runs >= 28
