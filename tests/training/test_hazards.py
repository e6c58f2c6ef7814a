"""The ways in which training compilers go silently wrong, tried on generated code beside eager PyTorch."""

import copy
import functools
import gc
import io
import random
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp, training_state
from torch import nn

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError

adam = functools.partial(torch.optim.Adam, lr=0.01)
adamw = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
momentum = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)


class Net(nn.Module):
    """A module whose forward is `function(self, *inputs)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture
def twins(device):
    return functools.partial(Twins, device=device)


# Gradients


def test_a_weight_is_not_updated_before_its_last_read(twins):
    layers = {name: nn.Linear(8, 8) for name in "abc"}
    model = Net(lambda m, x: m.c(m.b(m.b(m.a(x)))), **layers)
    twins(model, F.mse_loss, lambda p: torch.optim.SGD(p, lr=0.5)).train(torch.randn(8, 8), torch.randn(8, 8))


def test_stop_gradients_are_kept(twins):
    def objective(m, x):
        with torch.no_grad():
            target = m.net(x + 1)
        y = m.net(x)
        return F.mse_loss(y, target) + (y * y.detach()).mean() + (y.detach().requires_grad_() ** 2).mean()

    twins(Net(objective, net=mlp())).train(torch.randn(4, 5))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_custom_backwards_are_kept(twins):
    model = Net(
        lambda m, x: m.b(StraightThrough.apply(Reversal.apply(m.a(x)) * 3)), a=nn.Linear(5, 7), b=mlp(7, 3)
    )
    twins(model, F.cross_entropy).train(*labelled())


def test_a_tensor_hook_is_honoured_when_it_comes_and_goes(twins):
    pair, batch = twins(mlp(), F.cross_entropy), labelled()
    pair.step(*batch)
    handles = pair.both(lambda model, _: model[0].weight.register_hook(lambda gradient: gradient * 5))
    pair.train(*batch)
    for handle in handles:
        handle.remove()
    pair.train(*batch)


def test_tied_weights_are_one_and_equal_weights_are_two(twins):
    embed, head = nn.Embedding(9, 6), nn.Linear(6, 9, bias=False)
    head.weight = embed.weight
    model = nn.Sequential(embed, nn.LayerNorm(6), nn.Tanh(), nn.LayerNorm(6), head)
    twins(model, F.cross_entropy, momentum).train(torch.randint(9, (7,)), torch.randint(9, (7,)))


def test_the_padding_row_does_not_learn(twins):
    model = nn.Sequential(nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 3))
    twins(model, F.cross_entropy).train(torch.tensor([0, 2, 2, 0, 4, 2]), torch.randint(3, (6,)))
    assert not model[0].weight[0].any()


def test_ignored_labels_class_weights_and_smoothing(twins):
    pair = twins(mlp(), nn.CrossEntropyLoss(weight=torch.tensor([0.2, 1.0, 3.0]), label_smoothing=0.1))
    for labels in ([0, 1, 2, 1], [2, 2, 0, 1], [1, -100, 2, -100]):
        pair.step(torch.randn(4, 5), torch.tensor(labels))
    assert compilations(pair.trainer) == 1


def test_derivatives_do_not_overflow(twins):
    def objective(m):
        parts = [f(m.x) for f in (torch.sigmoid, torch.tanh, F.gelu, F.softplus)]
        return sum(parts).sum() + F.binary_cross_entropy_with_logits(m.x, m.target)

    model = Net(objective, x=nn.Parameter(torch.tensor([-100.0, 100, 0, -100, 100, 0])))
    model.register_buffer("target", torch.tensor([1.0, 0, 1, 0, 1, 0]))
    twins(model).train()
    assert model.x.isfinite().all()


def test_derivatives_inside_the_loss(twins):
    def residual(m, points):
        points = points.detach().requires_grad_()
        (first,) = torch.autograd.grad(m.net(points).sum(), points, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
        return (first[:, 1] - 0.1 * second[:, 0]).square().mean()

    twins(Net(residual, net=mlp(2, 8, 8, 1))).train(torch.rand(6, 2))


def test_an_unused_parameter_is_skipped(twins):
    model = Net(lambda m, x: m.used(x), used=mlp(), unused=nn.Linear(2, 2))
    before = model.unused.weight.detach().clone()
    pair = twins(model, F.cross_entropy, momentum).train(*labelled())
    assert torch.equal(model.unused.weight.cpu(), before)
    assert model.unused.weight not in pair.optimizer.state


# State


def test_hyperparameters_are_not_baked_in(twins):
    pair, batch = twins(mlp(), F.cross_entropy), labelled()
    for rate in (0.1, 0, 0.01):
        pair.both(lambda _, optimizer, rate=rate: optimizer.param_groups[0].update(lr=rate))
        pair.step(*batch)
    assert compilations(pair.trainer) == 1


def test_one_cycle_over_two_groups(twins):
    def grouped(p):
        return torch.optim.SGD([{"params": p[:2]}, {"params": p[2:]}], lr=0.1, momentum=0.9)

    pair, batch = twins(mlp(), F.cross_entropy, grouped), labelled()
    schedulers = pair.both(lambda _, x: torch.optim.lr_scheduler.OneCycleLR(x, [0.5, 0.1], total_steps=9))
    with warnings.catch_warnings(action="error"):
        for _ in range(8):
            pair.step(*batch)
            for scheduler in schedulers:
                scheduler.step()
    assert compilations(pair.trainer) == 1


def test_the_step_count_moves_on_through_eager_steps(twins):
    def eager_step(model, optimizer):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    pair = twins(mlp(), F.cross_entropy, adam)
    x, y = (tensor.to(pair.trainer.device) for tensor in labelled())
    pair.train(x, y, steps=10)
    pair.both(eager_step)
    pair.train(x, y, steps=39)
    assert [state["step"] for state in pair.optimizer.state.values()] == [50] * 4
    assert compilations(pair.trainer) == 1


def test_batch_norm_buffers_and_modes(twins):
    model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.BatchNorm1d(6), nn.Linear(6, 3))
    model[3].eval()
    pair, batch = twins(model, F.cross_entropy), labelled()
    assert pair.trainer.check(*batch).ok
    pair.assert_same_state()
    pair.train(*batch)
    assert (model[1].num_batches_tracked, model[3].num_batches_tracked) == (3, 0)
    for _ in range(2):
        pair.both(lambda model, _: model.eval())
        pair.step(*batch)
        pair.both(lambda model, _: model[1].train())
        pair.step(*batch)
    assert compilations(pair.trainer) <= 3


def test_freezing_and_thawing_a_layer(twins):
    pair, batch = twins(mlp(), F.cross_entropy, adamw), labelled()
    for trained in (False, True, False, True):
        pair.both(lambda model, _, trained=trained: model[0].requires_grad_(trained))
        pair.train(*batch, steps=2)
    assert compilations(pair.trainer) == 2


def test_replaced_tensors_are_followed(twins):
    def adopt_parameters(model, optimizer):
        optimizer.param_groups[0]["params"] = list(model.parameters())
        optimizer.state.clear()

    def replace_data(model, _):
        model[0].weight.data = model[0].weight.data * 2

    pair, (x, y) = twins(mlp(), F.cross_entropy, adam), labelled()
    pair.step(x, y)
    weights, moments = copy.deepcopy((pair.twin.state_dict(), pair.twin_optimizer.state_dict()))
    head = nn.Linear(7, 3).to(pair.trainer.device)
    changes = [
        [lambda model, _: model.load_state_dict(weights)],
        [lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(moments))],
        [replace_data],
        [lambda model, _: model.load_state_dict(copy.deepcopy(weights), assign=True), adopt_parameters],
        [lambda model, _: model.add_module("2", copy.deepcopy(head))],
        [adopt_parameters],
    ]
    for steps in changes:
        for change in steps:
            pair.both(change)
        pair.train(x, y, steps=2)
    pair.both(lambda model, _: model.double())
    pair.both(adopt_parameters)
    pair.train(x.double(), y)


WEIGHT = 1.0


def test_python_values_are_not_baked_in(twins, monkeypatch):
    factor = 1.0
    model = Net(lambda m, x: m.net(x).square().mean() * m.beta * factor * WEIGHT, net=mlp(), beta=1.0)
    pair, x = twins(model), torch.randn(4, 5)
    pair.step(x)
    pair.both(lambda model, _: setattr(model, "beta", 0.5))
    pair.step(x)
    factor = 3.0
    pair.step(x)
    monkeypatch.setitem(globals(), "WEIGHT", 0.25)
    pair.step(x)


def count_calls(m, x):
    m.calls += 1
    return m.net(x).sum() * len(range(m.calls))


def read_loss(m, x):
    loss = m.net(x).square().sum()
    return loss * 2 if str(loss.item()) > "1" else loss


@pytest.mark.parametrize("objective", [count_calls, read_loss])
def test_python_side_effects_fall_back(twins, objective):
    pair, x = twins(Net(objective, net=mlp(), calls=0), strict=False), torch.randn(4, 5)
    with pytest.warns(FallbackWarning, match=r"test_hazards\.py:\d+") as caught:
        pair.train(x)
    assert len(caught) == 1
    assert pair.model.calls == pair.twin.calls
    assert compilations(pair.trainer) == 1


def test_python_randomness_falls_back(twins):
    pair = twins(Net(lambda m, x: m.net(x).sum() * random.random(), net=mlp()), strict=False)
    x = torch.randn(4, 5)
    random.seed(1)
    with pytest.warns(FallbackWarning, match="random"):
        losses = [pair.trainer(x) for _ in range(3)]
    random.seed(1)
    torch.testing.assert_close(losses, [pair.eager_step(x) for _ in range(3)])


def test_outside_writes_are_seen(twins, device):
    def follow(model, _):
        for target, online in zip(model.target.parameters(), model.online.parameters()):
            target.data.copy_(0.5 * target.data + 0.5 * online.data)

    shift = torch.ones(3, device=device)
    members = {"online": mlp(), "target": mlp().requires_grad_(False)}
    pair = twins(Net(lambda m, x: F.mse_loss(m.online(x), m.target(x) + shift), **members))
    x = torch.randn(4, 5)
    for step in range(4):
        pair.step(x)
        pair.both(follow)
        if step % 2:
            shift.fill_(step)
        else:
            shift = torch.randn(3, device=device)
    assert compilations(pair.trainer) == 1


def test_a_compiled_model_can_be_saved_and_copied(twins):
    pair, batch = twins(mlp(), F.cross_entropy), labelled()
    pair.step(*batch)
    file = io.BytesIO()
    torch.save(pair.model, file)
    file.seek(0)
    copies = [torch.load(file, weights_only=False), copy.deepcopy(pair.model)]
    before = copy.deepcopy(pair.model.state_dict())
    pair.step(*batch)
    for model in copies:
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_distributions_validate_their_arguments(twins):
    def objective(m, x, action, scale):
        out = m.net(x)
        choice = torch.distributions.Categorical(logits=out).log_prob(action)
        return -(choice.mean() + torch.distributions.Normal(out, scale).log_prob(x[:, :3]).mean())

    pair, (x, action) = twins(Net(objective, net=mlp()), optimizer=adam), labelled()
    pair.train(x, action, torch.ones(3))
    with pytest.raises(ValueError, match=r"scale|Normal"):
        pair.trainer.fit([(x, action, -torch.ones(3))])  # which waits for the device
    pair.assert_same_state()
    pair.step(x, action, torch.ones(3))


def test_transformer_encoder_masks_are_not_baked_in(twins):
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    causal = nn.Transformer.generate_square_subsequent_mask(3).isinf()
    model = Net(
        lambda m, x, padding, mask: m.encoder(x, mask, padding)[:, :, 0].square().mean(),
        encoder=nn.TransformerEncoder(layer, 1),
    )
    pair, x = twins(model), torch.randn(2, 3, 8)
    pair.step(x, torch.zeros(2, 3, dtype=torch.bool), causal)
    pair.step(x, torch.tensor([[False, False, True], [False, True, True]]), torch.zeros_like(causal))
    assert compilations(pair.trainer) == 1


@pytest.mark.parametrize("name", ["bert", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_hugging_face_masks_are_not_baked_in(twins, name):
    transformers = pytest.importorskip("transformers")
    if name == "bert":
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=11, **sizes, **quiet)
        )
    else:
        quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, **quiet)
        model = transformers.GPT2LMHeadModel(config)
    pair, ids = twins(model), torch.randint(1, 11, (2, 4))
    labels = torch.tensor([0, 1]) if name == "bert" else ids
    for mask in ([[1, 1, 1, 1], [1, 1, 1, 1]], [[1, 1, 0, 0], [1, 1, 1, 0]]):
        pair.step(input_ids=ids, attention_mask=torch.tensor(mask), labels=labels)
    assert compilations(pair.trainer) == 1


def test_two_trainers_share_a_module(device):
    def objectives(gan):
        def critic(noise, real):
            return F.softplus(gan["d"](gan["g"](noise))).mean() + F.softplus(-gan["d"](real)).mean()

        def artist(noise, real):
            return F.softplus(-gan["d"](gan["g"](noise))).mean()

        return [(critic, adam(gan["d"].parameters())), (artist, adam(gan["g"].parameters()))]

    gan = nn.ModuleDict({"g": mlp(2, 4, 5), "d": mlp(5, 4, 1)}).to(device)
    twin = copy.deepcopy(gan)
    trainers = [Trainer(f, optimizer=optimizer, strict=True) for f, optimizer in objectives(gan)]
    eager = objectives(twin)
    for _ in range(3):
        batch = torch.randn(6, 2, device=device), torch.randn(6, 5, device=device)
        for trainer, (objective, optimizer) in zip(trainers, eager):
            trainer(*batch)
            optimizer.zero_grad()
            objective(*batch).backward()
            optimizer.step()
    torch.testing.assert_close(gan.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    assert all(parameter.grad is None for parameter in gan.parameters())


# Inputs, outputs and randomness


def test_results_are_not_overwritten(twins):
    def objective(m, x, hidden):
        hidden = m.cell(x, hidden)
        return hidden.square().mean(), hidden

    pair = twins(Net(objective, cell=nn.RNNCell(5, 3)))
    ours, theirs = [(None, torch.zeros(4, 3))], [(None, torch.zeros(4, 3))]
    for x in torch.randn(10, 4, 5):
        ours.append(pair.trainer(x, ours[-1][1]))
        theirs.append(pair.eager_step(x, theirs[-1][1].detach()))
    torch.testing.assert_close(ours[1:], theirs[1:], rtol=1e-4, atol=1e-5)


def test_strides_are_honoured(twins):
    pair = twins(nn.Sequential(nn.Flatten(), nn.Linear(18, 3)), F.cross_entropy)
    rows, y = torch.randn(12, 2, 3, 3), torch.randint(3, (8,))
    views = [rows[:4].transpose(2, 3), rows[:4].to(memory_format=torch.channels_last), rows[::3]]
    for x in (rows[:4], *views, rows[:1].expand(4, -1, -1, -1), rows[4:8]):
        pair.step(x, y[:4])
        pair.step(x, y[::2])
    assert compilations(pair.trainer) == 1


def test_a_short_last_batch_shares_optimizer_state(twins):
    pair, (x, y) = twins(mlp(), F.cross_entropy, adam), labelled(65)
    for _ in range(2):
        for batch in zip(x.split(32), y.split(32)):
            pair.step(*batch)
    assert compilations(pair.trainer) == 2


def test_randomness_is_fresh_repeatable_and_shared_with_backward(device):
    model = Net(lambda m: F.dropout(m.weight, 0.5), weight=nn.Parameter(torch.ones(200)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    trainer = Trainer(model, lambda y, _: (y.sum(), y), device, optimizer=optimizer, strict=True)
    runs = []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(torch.stack([trainer(None)[1] for _ in range(3)]))
    assert torch.equal(*runs)
    assert len(runs[0].unique(dim=0)) == 3
    optimizer.param_groups[0]["lr"] = 1.0
    _, kept = trainer(None)
    assert torch.equal(model.weight.detach(), 1 - kept)


def test_bad_input_loses_nothing(twins):
    model = nn.Sequential(nn.Embedding(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    pair, ids, y = twins(model, F.cross_entropy, adam), torch.tensor([0, 5, 2, 3]), torch.tensor([0, 1, 2, 1])
    mistakes = [
        (IndexError, (ids, torch.tensor([0, 3, 2, 1]))),
        (IndexError, (ids, torch.tensor([0, -1, 2, 1]))),
        (IndexError, (torch.tensor([0, 6, 2, 3]), y)),
        (IndexError, (torch.tensor([0, -1, 2, 3]), y)),
        (RuntimeError, (ids.float(), y)),
        (ValueError, (ids, y[:3])),
    ]
    for _ in range(2):  # before the first step, and after it
        for error, batch in mistakes:
            before = training_state(pair.model, pair.optimizer)
            with pytest.raises(error) as caught:
                pair.trainer.fit([batch])  # which waits for the device
            assert not isinstance(caught.value, UnsupportedError)
            torch.testing.assert_close(training_state(pair.model, pair.optimizer), before, rtol=0, atol=0)
        pair.step(ids, y)


def test_a_loss_must_be_a_scalar(device):
    trainer = Trainer(mlp(), nn.CrossEntropyLoss(reduction="none"), device)
    with pytest.raises(ValueError, match=r"scalar.*\(4,\)"):
        trainer(*labelled())


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_a_deleted_trainer_frees_its_memory(device):
    model = mlp()
    trainer = Trainer(model, F.cross_entropy, device, strict=True)
    trainer(*labelled())
    (step,) = trainer._main.programs()
    remains = [weakref.ref(x) for x in (trainer, step.executable, model, model[0].weight)]
    del trainer, step, model
    assert remains[1]() is None
    gc.collect()
    assert [reference() for reference in remains] == [None] * 4
