"""An optimizer that has no rule of ours has its own step traced."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, labelled, mlp
from torch import nn, optim


def from_library(module, name, **options):
    def make(parameters):
        optimizer = getattr(pytest.importorskip(module), name)(parameters, **options)
        if hasattr(optimizer, "train"):
            optimizer.train()
        return optimizer

    return make


OPTIMIZERS = {
    **{x.__name__: x for x in (optim.Adadelta, optim.Adafactor, optim.Adamax, optim.ASGD)},
    **{x.__name__: x for x in (optim.NAdam, optim.RAdam, optim.Rprop, optim.Muon)},
    "NAdam with foreach": functools.partial(optim.NAdam, foreach=True, weight_decay=0.1),
    "Adamax with foreach": functools.partial(optim.Adamax, foreach=True, maximize=True),
    "a subclass of AdamW": type("Mine", (optim.AdamW,), {}),
    "AdaBelief by hand": from_library("benchmarks.ada_belief", "AdaBelief"),
    "Lion": from_library("lion_pytorch", "Lion", lr=1e-3, weight_decay=0.1),
    "Lamb": from_library("timm.optim", "Lamb"),
    "schedule-free": from_library("schedulefree", "AdamWScheduleFree", warmup_steps=4),
}
BRANCHING = ("RAdam", "Lamb", "schedule-free")  # whose Python takes another way after some steps


def twins(name, **options):
    model = nn.Sequential(nn.Linear(5, 7, bias=False), nn.Tanh(), nn.Linear(7, 3, bias=name != "Muon"))
    tolerance = {"atol": 2e-3, "rtol": 1e-2} if name == "Muon" else {}  # it computes in bfloat16
    return Twins(model, F.cross_entropy, OPTIMIZERS[name], **tolerance, **options)


def scheduled(pair, steps):
    schedulers = pair.both(lambda _, optimizer: optim.lr_scheduler.ExponentialLR(optimizer, 0.95))
    for _ in range(steps):
        pair.step(*labelled())
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(
        *pair.both(lambda _, x: [y for y in x.param_groups[0].values() if type(y) is float])
    )


def compiled_updates(trainer):
    steps = trainer._update.programs()
    return len(steps), sum(step.runs for step in steps)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_scheduled_steps_match_eager(name, device):
    pair = twins(name, device=device)
    scheduled(pair, 20)
    compilations, runs = compiled_updates(pair.trainer)
    assert compilations <= (3 if name in BRANCHING else 1)
    assert runs == 19, pair.trainer.explain(*labelled()).summary


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_resumes_from_an_eager_checkpoint(name):
    pair = twins(name, engine="reference", max_grad_norm=0.5).train(*labelled())
    for _ in range(6):
        pair.eager_step(*labelled())
    pair.model.load_state_dict(pair.twin.state_dict())
    pair.optimizer.load_state_dict(copy.deepcopy(pair.twin_optimizer.state_dict()))
    pair.train(*labelled())
    assert compiled_updates(pair.trainer)[1] == 5 and pair.trainer.grad_norm > 0


class Talkative(optim.SGD):
    def step(self, closure=None):
        self.said = str(self.param_groups[0]["params"][0].grad.numpy())
        return super().step(closure)


def test_one_that_cannot_be_traced_runs_as_it_is_and_explain_says_why(recwarn):
    pair = Twins(mlp(), F.cross_entropy, lambda x: Talkative(x, lr=0.1)).train(*labelled(), steps=4)
    assert "on compiled gradients, because" in (summary := pair.trainer.explain(*labelled()).summary)
    assert "test_traced_optimizers.py" in summary and not recwarn


def test_a_parameter_without_a_gradient_is_left_alone():
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList([mlp(), mlp()])

        def forward(self, x, head):
            return self.heads[head](x).square().mean()

    pair = Twins(Either(), optimizer=optim.Adamax, engine="reference")
    for head in (0, 0, 1, 0, 1, 1, 0):
        pair.step(torch.randn(4, 5), head)
