"""What a step on a GPU does with tensors and Python state on the host, and that it never waits for them."""

import pretend_gpu
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from cuda_helpers import CUDA, counts_calls, to_cuda
from helpers import Twins, labelled, mlp
from step_twins import StepTwins
from torch import nn

import nnf_trainer
from nnf_trainer import Trainer

pytestmark = pytest.mark.cuda


def counts_of(step, calls=2):
    with pretend_gpu.counting() as counts:
        for _ in range(calls):
            step()
    return {name: count / calls for name, count in counts.items()}


class Bookkeeping(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.calls, self.written, self.replaced = 0, torch.zeros(()), torch.zeros(2, dtype=torch.int64)

    def forward(self, x, y):
        self.calls += 1
        self.written += 1
        self.replaced = self.replaced + 2
        loss = F.cross_entropy(super().forward(x) / self.written, y)
        self.last = loss.detach()
        return loss


@counts_calls
def test_counters_on_the_host_stay_there_and_cost_no_wait():
    pair, batch = Twins(Bookkeeping(), device=CUDA), to_cuda(labelled())
    pair.train(*batch, steps=4)
    counts = counts_of(lambda: pair.trainer(*batch))
    assert counts["waits"] == 0 and counts["copies"] <= 6
    for _ in range(2):
        pair.eager_step(*batch)
    pair.assert_same_state()
    names = "calls", "written", "replaced", "last"
    torch.testing.assert_close(*pair.both(lambda model, _: [getattr(model, name) for name in names]))


class Subclass(torch.optim.AdamW):
    pass


@counts_calls
@pytest.mark.parametrize("optimizer", [Subclass, pytest.param(torch.optim.NAdam, marks=pytest.mark.slow)])
def test_a_traced_optimizer_does_not_wait_and_skips_a_step_that_failed(optimizer):
    pair, (x, y) = Twins(mlp(), F.cross_entropy, optimizer, device=CUDA), to_cuda(labelled())
    pair.train(x, y, steps=3)
    counts = counts_of(lambda: pair.trainer(x, y))
    assert counts["waits"] == 0 and counts["replays"] == 2 and counts["copies"] <= 6
    weights = [weight.clone() for weight in pair.model.parameters()]
    assert pair.trainer(x, y + 3).isnan()
    with pytest.raises(IndexError):
        pair.trainer(x, y)
    torch.testing.assert_close(list(pair.model.parameters()), weights, rtol=0, atol=0)
    pair.trainer(x, y)
    assert not pair.model[0].weight.equal(weights[0])


class Branching(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.count = torch.zeros(())

    def forward(self, x, y):
        self.count += 1
        loss = F.cross_entropy(super().forward(x), y)
        return loss * 2 if x.sum() > 0 else loss


@counts_calls
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_bad_label_in_a_step_that_guesses_never_reaches_eager_pytorch(steps_before):
    pair, (x, y) = Twins(Branching(), device=CUDA), labelled()
    pair.train(x.abs(), y, steps=steps_before)
    for features in (x.abs(), -x.abs()):
        with pretend_gpu.counting() as counts, pytest.raises(IndexError):
            pair.trainer(features, y + 3)
        assert not counts["assertions"]
    pair.step(-x.abs(), y)
    pair.step(x.abs(), y)
    assert pair.model.count == pair.twin.count == steps_before + 2


def on_cuda(world):
    world.model.to(CUDA)
    return world


def test_a_step_function_sees_its_arguments_where_they_are():
    def build(w):
        on_cuda(w).total = torch.zeros(())

        def step(x, y, seen):
            seen += 1
            loss = F.cross_entropy(w.model(x.to(CUDA)), y.to(CUDA))
            w.optimizer.zero_grad()
            loss.backward()
            w.optimizer.step()
            w.total += loss.detach().cpu()
            return loss.detach(), x.sum(), x.to(CUDA), x.is_cuda, loss.detach().cpu()

        return step

    twins = StepTwins(build, engine="native")
    for device in ("cpu", "cpu", "cpu", CUDA, CUDA, "cpu"):
        x, y = labelled()
        twins.call(x.to(device), y, torch.zeros(2))
    assert twins.runs == 5


@counts_calls
def test_a_step_function_finds_a_device_that_only_its_tensors_have():
    hidden = {"deep": [{"weight": torch.ones(3, device=CUDA, requires_grad=True)}]}

    @nnf_trainer.compile(strict=True)
    def step(x):
        weight = hidden["deep"][0]["weight"]
        return torch.autograd.grad((weight * x.to(weight.device)).square().sum(), weight)[0]

    for _ in range(3):
        torch.testing.assert_close(step(torch.full((3,), 2.0)), torch.full((3,), 8.0, device=CUDA))
    assert counts_of(lambda: step(torch.ones(3)))["replays"] == 1


def test_a_compiled_step_says_that_it_cannot_go_into_a_graph_of_the_users():
    trainer, batch = Trainer(mlp(), F.cross_entropy, device=CUDA, strict=True), to_cuda(labelled())
    trainer(*batch)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        batch[0].mul_(1)
        with pytest.raises(nnf_trainer.UnsupportedError, match=r"torch\.cuda\.graph"):
            trainer(*batch)


@counts_calls
@pytest.mark.parametrize("calls_before", [1, 3])
def test_a_bad_label_in_a_step_function_never_reaches_eager_pytorch(calls_before):
    model, (x, y) = Branching().to(CUDA), to_cuda(labelled())
    step = nnf_trainer.compile(lambda x, y: model(x, y).backward(), strict=True)
    for _ in range(calls_before):
        step(x, y)
    with pretend_gpu.counting() as counts, pytest.raises(IndexError):
        step(x, y + 3)
    assert not counts["assertions"] and model.count == calls_before
