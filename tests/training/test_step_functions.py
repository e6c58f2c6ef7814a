"""Calling a compiled function has the effect of calling the function."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import labelled, mlp
from step_twins import StepTwins
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

STEPS = {}


def case(build):
    STEPS[build.__name__] = build
    return build


def loss_of(w, x, y):
    return F.cross_entropy(w.model(x), y)


def descend(w, loss):
    w.optimizer.zero_grad()
    loss.backward()
    w.optimizer.step()
    return loss


@case
def plain(w):
    return lambda x, y: descend(w, loss_of(w, x, y))


@case
def gradients_pile_up(w):
    return lambda x, y: loss_of(w, x, y).backward()


@case
def two_passes_through_one_graph(w):
    def step(x, y):
        w.optimizer.zero_grad(set_to_none=False)
        logits = w.model(x)
        F.cross_entropy(logits, y).backward(retain_graph=True)
        logits.backward(x[:, :3])
        w.optimizer.step()

    return step


@case
def several_roots(w):
    def step(x, y):
        logits = w.model(x)
        torch.autograd.backward([logits.sum(0), logits.square().mean()], [x[0, :3], None])

    return step


@case
def chosen_inputs(w):
    def step(x, y):
        hidden = w.model[0](x)
        w.model[1:](hidden).square().sum().backward(inputs=[w.model[2].bias, hidden])
        return hidden.grad

    return step


@case
def second_order(w):
    def step(x, y):
        loss_of(w, x, y).backward(create_graph=True)
        penalty = sum(p.grad.square().sum() for p in w.model.parameters())
        return descend(w, penalty)

    return step


@case
def retained_gradient(w):
    def step(x, y):
        logits = w.model(x)
        logits.retain_grad()
        descend(w, F.cross_entropy(logits, y))
        return logits.grad.abs().sum().item()

    return step


@case
def adversarial_input(w):
    def step(x, y):
        change = torch.zeros_like(x, requires_grad=True)
        loss_of(w, x + change, y).backward()
        return descend(w, loss_of(w, x + 0.1 * change.grad.tanh(), y))

    return step


@case
def gradient_of_an_argument(w):
    def step(x, y):
        descend(w, loss_of(w, x.requires_grad_(), y))
        return x.grad.norm()

    return step


@case
def gradients_edited(w):
    def step(x, y):
        w.model.zero_grad()
        loss_of(w, x, y).backward()
        w.model[0].weight.grad[0] = 0
        w.model[0].bias.grad = None
        w.model[2].weight.grad.data.clamp_(-0.1, 0.1)
        w.model[2].bias.grad = w.model[2].bias.grad.flip(0) + x[0, :3]
        w.optimizer.step()

    return step


@case
def gradients_assigned(w):
    def step(x, y):
        weights = list(w.model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss_of(w, x, y), weights)):
            weight.grad = gradient.contiguous()
        w.optimizer.step()

    return step


@case
def gradients_of_each_sample(w):
    def loss(weights, x, y):
        return F.cross_entropy(torch.func.functional_call(w.model, weights, x), y)

    def step(x, y):
        weights = {name: weight.detach() for name, weight in w.model.named_parameters()}
        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
        for name, weight in w.model.named_parameters():
            weight.grad = gradients[name].clamp(-0.1, 0.1).mean(0)
        w.optimizer.step()

    return step


@case
def descent_by_hand(w):
    def step(x, y):
        loss_of(w, x, y).backward()
        with torch.no_grad():
            for weight in w.model.parameters():
                weight -= 0.1 * weight.grad
                weight.grad.zero_()

    return step


@case
def clipped(w):
    def step(x, y):
        w.optimizer.zero_grad()
        loss_of(w, x, y).backward()
        nn.utils.clip_grad_value_(w.model.parameters(), 0.2)
        norm = nn.utils.clip_grad_norm_(w.model.parameters(), 0.3, error_if_nonfinite=True)
        w.optimizer.step()
        w.log.append(norm.item())

    return step


@case
def stepped_twice(w):
    def step(x, y):
        descend(w, loss_of(w, x, y))
        w.optimizer.step()
        return descend(w, loss_of(w, x, y))

    return step


@case
def with_a_closure(w):
    def step(x, y):
        def closure():
            w.optimizer.zero_grad()
            loss = loss_of(w, x, y)
            loss.backward()
            return loss

        return w.optimizer.step(closure)

    return step


@case
def two_optimizers_of_one_weight(w):
    w.other = optim.RMSprop(w.model[0].parameters(), 0.01, momentum=0.5, centered=True, eps=1e-3)

    def step(x, y):
        descend(w, loss_of(w, x, y))
        w.other.step()

    return step


@case
def groups_and_options(w):
    groups = [{"params": w.model[0].parameters(), "weight_decay": 0.1}, {"params": w.model[2].parameters()}]
    w.optimizer = optim.SGD(groups, 0.1, momentum=0.9, dampening=0.2, maximize=True)
    return plain(w)


@case
def fused_with_a_tensor_rate(w):
    w.optimizer = optim.AdamW(w.model.parameters(), torch.tensor(0.01), eps=1e-3, fused=True, amsgrad=True)
    return plain(w)


@case
def traced_optimizer(w):
    w.optimizer = optim.NAdam(w.model.parameters(), eps=1e-3)
    return plain(w)


@case
def one_cycle(w):
    w.scheduler = optim.lr_scheduler.OneCycleLR(w.optimizer, 0.05, total_steps=20)

    def step(x, y):
        descend(w, loss_of(w, x, y))
        w.scheduler.step()
        return w.scheduler.get_last_lr()

    return step


@case
def skipped_when_large(w):
    def step(x, y):
        w.optimizer.zero_grad()
        loss_of(w, x, y).backward()
        if w.model[2].bias.grad[0] > 0:
            w.optimizer.step()

    return step


@case
def frozen_for_a_while(w):
    def step(x, y):
        w.model[0].requires_grad_(False)
        descend(w, loss_of(w, x, y))
        w.model[0].requires_grad_(True)
        return descend(w, loss_of(w, x, y))

    return step


@case
def thawed_for_a_while(w):
    def step(x, y):
        w.model[0].weight.requires_grad = True
        descend(w, loss_of(w, x, y))
        w.model[0].weight.requires_grad = False

    return step


@case
def training_and_evaluating(w):
    w.model.insert(1, nn.BatchNorm1d(7))

    def step(x, y):
        w.model.train()
        descend(w, loss_of(w, x, y))
        w.model.eval()
        with torch.no_grad():
            return (w.model(x).argmax(1) == y).float().mean().item()

    return step


@case
def target_network(w):
    w.target, w.calls = copy.deepcopy(w.model), 0

    def step(x, y):
        descend(w, F.mse_loss(w.model(x), w.target(x.flip(0)).detach()))
        w.calls += 1
        if w.calls % 3 == 0:
            w.target.load_state_dict(w.model.state_dict())

    return step


@case
def tried_and_taken_back(w):
    def step(x, y):
        before = copy.deepcopy(w.model.state_dict())
        descend(w, loss_of(w, x, y))
        after = loss_of(w, x, y).item()
        w.model.load_state_dict(before)
        return after

    return step


@case
def tied_and_unused_weights(w):
    w.model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    w.model[2].weight, w.unused = w.model[0].weight, mlp()
    w.optimizer = optim.Adagrad([*w.model.parameters(), *w.unused.parameters()], eps=1e-3)
    return plain(w)


@case
def checkpointed(w):
    return lambda x, y: descend(w, F.cross_entropy(checkpoint(w.model, x, use_reentrant=False), y))


@case
def recurrent_with_carried_state(w):
    w.model, w.hidden = nn.GRU(5, 3), torch.zeros(1, 3)
    w.optimizer = optim.SGD(w.model.parameters(), 0.1)

    def step(x, y):
        outputs, hidden = w.model(x, w.hidden)
        w.hidden = hidden.detach()
        return descend(w, F.cross_entropy(outputs, y))

    return step


@case
def channels_last(w):
    w.model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    w.optimizer = optim.Adam(w.model.parameters(), eps=1e-3)
    return lambda x, y: descend(w, w.model(x.view(1, 2, 2, 5)).square().mean())


@case
def bare_tensors(w):
    w.weight, w.total = torch.ones(5, requires_grad=True), torch.zeros(())

    def step(x, y):
        loss = (x @ w.weight - y).square().mean()
        loss.backward()
        w.weight.data -= 0.1 * w.weight.grad
        w.weight.grad = None
        w.total += loss.detach()

    return step


@case
def validation(w):
    @torch.no_grad()
    def step(x, y):
        return {"loss": loss_of(w, x, y), "guesses": w.model(x).argmax(1).tolist()}

    return step


@case
def scaled(w):
    w.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=3)

    def step(x, y):
        w.optimizer.zero_grad()
        w.scaler.scale(loss_of(w, x, y)).backward()
        w.scaler.unscale_(w.optimizer)
        nn.utils.clip_grad_norm_(w.model.parameters(), 1.0)
        w.scaler.step(w.optimizer)
        w.scaler.update()

    return step


@case
def scaled_and_fused(w):
    w.optimizer = optim.Adam(w.model.parameters(), 0.01, eps=1e-3, fused=True)
    w.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=3)

    def step(x, y):
        w.optimizer.zero_grad()
        w.scaler.scale(loss_of(w, x, y)).backward()
        w.scaler.step(w.optimizer)
        w.scaler.update()

    return step


@case
def results_that_are_inputs(w):
    w.total = torch.zeros(2)

    def step(x, y):
        w.total += descend(w, loss_of(w, x, y)).detach()
        w.log.append((w.total, w.model[0].weight.detach().T[1:], x.detach()))
        return w.model[2].bias, w.total[1], y

    return step


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("name", STEPS)
def test_a_step_equals_eager(name):
    twins = StepTwins(STEPS[name]).train(labelled, calls=8)
    assert twins.runs >= 6 and len(twins.compilations) <= 3, twins.compilations


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("name", STEPS)
def test_a_step_equals_eager_as_generated_code_with_changing_sizes(name):
    sizes = iter([4] * 12 if name == "channels_last" else [4, 4, 6, 9, 3, 7, 12, 5, 8, 4, 11, 2])
    twins = StepTwins(STEPS[name], engine="native").train(lambda: labelled(next(sizes)), calls=12)
    assert twins.runs >= 10


@pytest.mark.parametrize("name", ["scaled", "scaled_and_fused"])
def test_a_scaler_skips_the_step_that_overflows(name):
    twins = StepTwins(STEPS[name]).train(labelled, calls=3)
    x, y = labelled()
    twins.call(x.index_fill(1, y[:1], torch.inf), y)
    twins.train(labelled, calls=3)
    assert twins.runs == 6


def test_a_result_that_is_an_argument_or_a_view_of_one_shares_its_memory():
    twins = StepTwins(lambda w: lambda x, y: (descend(w, loss_of(w, x, y)), y, x[1:, 2]))
    for x, y in [labelled(), labelled(), labelled(), (torch.randn(5, 5)[1:].T.contiguous().T, labelled()[1])]:
        _, same, view = twins.call(x, y)
        assert same is y and torch.equal(view, x.mul_(2)[1:, 2])
    assert twins.runs == 3


def test_a_gradient_that_the_caller_holds_is_left_as_eager_leaves_it():
    def hold(w):
        w.log.append(w.model[0].weight.grad)

    for name in ("plain", "gradients_pile_up", "two_passes_through_one_graph", "descent_by_hand"):
        twins = StepTwins(STEPS[name]).train(labelled, calls=3)
        for clears in (False, True, False):
            twins.both(hold)
            twins.both(lambda w, clears=clears: w.model.zero_grad(set_to_none=clears))
            twins.train(labelled, calls=2)


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_one_program_adds_to_whatever_a_gradient_is():
    def replace(w):
        w.model[0].weight.grad = torch.ones(5, 7).T
        w.model[0].bias.grad, w.model[2].bias.grad = torch.ones(7).to_sparse(), torch.ones(3)

    twins = StepTwins(gradients_pile_up).train(labelled, calls=2)
    for change in (lambda w: w.model.zero_grad(), replace, lambda w: w.model.zero_grad()):
        twins.both(change)
        twins.train(labelled, calls=2)
    assert (twins.runs, len(twins.compilations)) == (7, 1)


def test_an_update_follows_gradients_from_eager_pytorch_and_a_loaded_checkpoint():
    twins = StepTwins(lambda w: lambda: w.optimizer.step())
    for call in range(8):
        x, y = labelled()
        twins.both(lambda w, x=x, y=y: (w.optimizer.zero_grad(), loss_of(w, x, y).backward()))
        if call == 4:
            twins.both(lambda w: w.optimizer.load_state_dict(copy.deepcopy(w.optimizer.state_dict())))
        twins.both(lambda w, call=call: w.optimizer.param_groups[0].update(lr=0.01 / (1 + call)))
        twins.call()
    assert twins.runs == 7 and len(twins.compilations) == 1
