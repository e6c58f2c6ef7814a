import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp
from torch import nn
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop

VARIANTS = {
    SGD: [
        {},
        {"weight_decay": 0.1, "maximize": True},
        {"momentum": 0.9, "dampening": 0.3},
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    ],
    Adam: [{}, {"weight_decay": 0.1}, {"amsgrad": True, "betas": (0.5, 0.6)}, {"maximize": True, "eps": 0.1}],
    AdamW: [{}, {"weight_decay": 0.0}, {"weight_decay": 0.5, "amsgrad": True}, {"lr": torch.tensor(0.02)}],
    Adagrad: [{}, {"lr_decay": 0.5, "eps": 0.1}, {"weight_decay": 0.1, "maximize": True}, {"fused": True}],
    RMSprop: [
        {},
        {"centered": True},
        {"momentum": 0.7, "weight_decay": 0.1},
        {"alpha": 0.5, "maximize": True},
    ],
}


def fused(trainer):
    return all(step.plan is not None for step in trainer._main.programs())


def reference_twins(model, optimizer, **options):
    return Twins(model, F.cross_entropy, optimizer, engine="reference", **options)


@pytest.mark.parametrize("kind", VARIANTS)
@pytest.mark.parametrize("engine", ["reference", "native"])
def test_every_option_matches_torch(kind, engine, device):
    if kind is Adagrad and device != "cpu" and torch.__version__ < "2.12":
        pytest.skip("torch 2.11 has no fused Adagrad on CUDA")

    def optimizer(parameters):
        return kind([{"params": [p], **options} for p, options in zip(parameters, VARIANTS[kind])], lr=0.01)

    clip = 0.3 if kind in (SGD, AdamW) else None
    pair = Twins(mlp(), F.cross_entropy, optimizer, engine=engine, device=device, max_grad_norm=clip)
    for _ in range(6):
        pair.step(*labelled())
    assert fused(pair.trainer)
    assert compilations(pair.trainer) == 1


def test_a_dampened_buffer_restarts_when_it_is_cleared():
    pair = reference_twins(mlp(), functools.partial(SGD, lr=0.1, momentum=0.9, dampening=0.5))
    for _ in range(2):
        pair.train(*labelled())
        pair.both(lambda model, optimizer: optimizer.state.pop(model[0].weight))
    assert compilations(pair.trainer) == 1


def test_adagrad_starts_from_its_initial_sum():
    pair = reference_twins(mlp(), functools.partial(Adagrad, lr=0.1, initial_accumulator_value=0.5))
    assert fused(pair.train(*labelled()).trainer)


def test_a_tensor_rate_is_read_every_step():
    pair = reference_twins(mlp(), lambda p: Adam(p, lr=torch.tensor(0.1)))
    for _ in range(3):
        pair.step(*labelled())
        pair.both(lambda _, optimizer: optimizer.param_groups[0]["lr"].mul_(0.5))


def test_options_that_change_the_update_recompile():
    pair = reference_twins(mlp(), lambda p: SGD(p[:2], lr=0.1))
    changes = [
        lambda _, optimizer: optimizer.param_groups[0].update(momentum=0.9),
        lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0.2),
        lambda model, optimizer: optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.3}),
    ]
    pair.step(*labelled())
    for change in changes:
        pair.both(change)
        pair.train(*labelled(), steps=2)
    assert compilations(pair.trainer) == 4


def test_the_optimizer_and_the_clip_are_assignable():
    pair = reference_twins(mlp(), Adam)
    pair.step(*labelled())
    for kind in (Adam, RMSprop, Adagrad, Adadelta):
        pair.optimizer, pair.twin_optimizer = pair.both(lambda model, _, kind=kind: kind(model.parameters()))
        pair.trainer.optimizer = pair.optimizer
        for norm in (None, 0.1, 0.01):
            pair.trainer.max_grad_norm = norm
            pair.step(*labelled())


class Doubled(SGD):
    def step(self, closure=None):
        super().step()
        super().step()


@pytest.mark.parametrize("kind", [Adadelta, Doubled])
def test_other_optimizers_run_on_compiled_gradients(kind):
    pair = reference_twins(mlp(), functools.partial(kind, lr=0.1), max_grad_norm=0.5).train(*labelled())
    assert not fused(pair.trainer)
    assert all(parameter.grad is None for parameter in pair.model.parameters())


def test_step_hooks_run():
    pair, calls = reference_twins(mlp(), Adam), []
    pair.step(*labelled())
    handle = pair.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    pair.train(*labelled(), steps=2)
    handle.remove()
    pair.step(*labelled())
    assert len(calls) == 2


def test_lbfgs_gets_a_closure():
    def closure():
        pair.twin_optimizer.zero_grad()
        loss = F.cross_entropy(pair.twin(x), y)
        loss.backward()
        return loss

    pair, (x, y) = (
        reference_twins(mlp().double(), functools.partial(torch.optim.LBFGS, max_iter=4)),
        labelled(),
    )
    x = x.double()
    torch.testing.assert_close(pair.trainer(x, y), pair.twin_optimizer.step(closure))
    torch.testing.assert_close(pair.model.state_dict(), pair.twin.state_dict())


def test_weights_in_another_memory_format_keep_it():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 3))
    pair, batch = reference_twins(model, Adam), (torch.randn(4, 2, 3, 3), torch.randint(3, (4,)))
    pair.step(*batch)
    pair.both(lambda model, _: model.to(memory_format=torch.channels_last))
    pair.train(*batch)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    pair.trainer.backward(*batch)
    pair.twin.zero_grad()
    F.cross_entropy(pair.twin(batch[0]), batch[1]).backward()
    torch.testing.assert_close(model[0].weight.grad, pair.twin[0].weight.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(dtype):
    tolerance = 1e-12 if dtype == torch.float64 else 4 * torch.finfo(dtype).eps
    optimizer = functools.partial(Adam, lr=0.01, eps=1e-2)
    pair, (x, y) = reference_twins(mlp().to(dtype), optimizer, rtol=tolerance, atol=tolerance), labelled()
    pair.train(x.to(dtype), y)
