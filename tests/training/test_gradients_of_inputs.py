"""A gradient flows out through an input that has a history, or that is a leaf which requires grad."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import compilations, labelled, mlp
from torch import nn

from nnf_trainer import FallbackWarning, Trainer
from nnf_trainer.frontend.autograd.edges import Edges
from nnf_trainer.graph import autodiff


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def plain(head, h):
    return head(h).sin().sum()


def run(make, loss, *, with_trainer, held=False, rows=(8, 8, 8), scale=None, **options):
    """Trains a head on what `make` gives, beside an encoder with its own optimizer. Returns all the state."""
    torch.manual_seed(0)
    encoder, head = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8))
    outer, inner = (torch.optim.SGD(x.parameters(), lr=0.02, momentum=0.9) for x in (encoder, head))
    box, seen = {}, []
    objective = (lambda: loss(head, box["h"])) if held else (lambda h: loss(head, h))
    options = {"engine": "reference", "strict": True, "max_grad_norm": 2.0} | options
    trainer = Trainer(objective, optimizer=inner, **options)
    for count in rows:
        x = torch.randn(count, 4, requires_grad=True)
        h = box["h"] = make(encoder, head, x)
        batch = () if held else (h,)
        if not with_trainer:
            (objective(*batch) * (scale or 1)).backward()
            nn.utils.clip_grad_norm_(head.parameters(), 2.0)
            inner.step(), inner.zero_grad()
        elif scale:
            trainer.backward(*batch, loss_scale=scale), trainer.step()
        else:
            trainer(*batch)
        seen.append((x.grad, h.detach()))
        outer.step(), outer.zero_grad()
    return trainer, (seen, dict(encoder.state_dict()), dict(head.state_dict()))


def assert_as_eager(make, loss=plain, **options):
    trainer, ours = run(make, loss, with_trainer=True, **options)
    torch.testing.assert_close(ours, run(make, loss, with_trainer=False, **options)[1], rtol=1e-4, atol=1e-4)
    return trainer


def encoded(encoder, head, x):
    return encoder(x)


HISTORIES = {
    "plain": encoded,
    "view": lambda encoder, head, x: encoder(x[None])[0],
    "transposed": lambda encoder, head, x: encoder(x).t(),
    "not_dense": lambda encoder, head, x: encoder(x).repeat(1, 2).t()[::2],
    "custom_function": lambda encoder, head, x: Tripled.apply(encoder(x)),
    "through_the_trained_model": lambda encoder, head, x: head(encoder(x)),
}


@pytest.mark.parametrize("held", [False, True], ids=["argument", "captured"])
@pytest.mark.parametrize("history", HISTORIES)
def test_a_history_gets_eagers_gradient(history, held):
    assert compilations(assert_as_eager(HISTORIES[history], held=held)) == 1


def test_a_leaf_gets_eagers_gradient():
    assert_as_eager(lambda encoder, head, x: x, lambda head, h: plain(head, h.repeat(1, 2)))


def test_the_objective_may_write_to_an_input_with_a_history():
    assert_as_eager(encoded, lambda head, h: plain(head, h.relu_()))


def test_the_loss_scale_reaches_the_history():
    assert_as_eager(encoded, scale=0.25)


def test_padding_is_left_out_of_the_gradient():
    trainer = assert_as_eager(encoded, rows=(5, 6, 11, 9, 7), engine="native")
    assert any(step.ranges and step.runs == 3 for step in trainer._main.programs())


@pytest.mark.parametrize("held", [False, True], ids=["argument", "captured"])
def test_the_fallback_lets_it_out_too_and_spares_other_leaves(held):
    other = torch.ones(8, requires_grad=True)

    def loss(head, h):
        return plain(head, h * other) + 0 * random.random()

    with pytest.warns(FallbackWarning):
        _, ours = run(encoded, loss, with_trainer=True, held=held, strict=False)
    assert other.grad is None
    torch.testing.assert_close(ours, run(encoded, loss, with_trainer=False, held=held)[1])


def test_fit_trains_data_that_requires_grad(monkeypatch):
    monkeypatch.setattr("nnf_trainer.api.fitting.BURST_SECONDS", 1e6)
    model, (x, y) = mlp(), labelled(8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    (expected,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)
    Trainer(model, F.cross_entropy, optimizer=optimizer, engine="reference", strict=True).fit(
        (x, y), batch_size=2, progress=False
    )
    torch.testing.assert_close(x.grad, 4 * expected)


def test_an_input_that_the_optimizer_holds_is_trained():
    z = torch.ones(3, requires_grad=True)
    trainer = Trainer(lambda z: z.square().sum(), optimizer=torch.optim.SGD([z], lr=0.25), strict=True)
    with warnings.catch_warnings(action="error"):
        trainer(z), trainer(z)
    torch.testing.assert_close(z.detach(), torch.full((3,), 0.25))


def test_checks_do_not_run_the_history_and_a_step_runs_it_once():
    encoder, (x, y), calls = nn.Linear(5, 5), labelled(), []
    h = encoder(x).tanh()
    h.register_hook(calls.append)
    trainer = Trainer(mlp(), F.cross_entropy, engine="reference", strict=True)
    assert "input_0.grad" in str(trainer.check(h, y))
    trainer.explain(h, y), trainer.evaluate(h, y)
    assert (calls, encoder.weight.grad) == ([], None)
    trainer(h, y)
    assert len(calls) == 1


def test_a_spent_history_raises_as_in_eager_before_any_update():
    model, (x, y) = mlp(), labelled()
    trainer, h = Trainer(model, F.cross_entropy, engine="reference", strict=True), nn.Linear(5, 5)(x).tanh()
    trainer(h, y)
    before = [weight.detach().clone() for weight in model.parameters()]
    with pytest.raises(RuntimeError, match="a second time"):
        trainer(h, y)
    assert all(map(torch.equal, before, model.parameters()))
    assert all(weight.grad is None for weight in model.parameters())


def test_an_input_that_the_objective_detaches_leaves_the_update_fused():
    model, x = mlp(), torch.randn(4, 5, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters())
    trainer = Trainer(lambda x: model(x.detach()).sum(), optimizer=optimizer, engine="reference", strict=True)
    trainer(x)
    assert x.grad is None
    assert trainer._main.specializer.latest.plan is not None


def test_a_wrong_gradient_of_an_input_is_caught(monkeypatch):
    def wrong(*arguments, correct=autodiff.gradients):
        *others, last = correct(*arguments)
        return [*others, last * 1.01]

    monkeypatch.setattr(autodiff, "gradients", wrong)
    x, y = labelled()
    parity = Trainer(mlp(), F.cross_entropy, engine="reference").check(x.requires_grad_(), y)
    assert [row.name for row in parity.rows if not row.ok] == ["input_0.grad"]


def test_a_gradient_that_the_trace_cut_is_caught(monkeypatch):
    monkeypatch.setattr(Edges, "differentiate_by", lambda *arguments: None)
    x, y = labelled()
    assert not Trainer(mlp(), F.cross_entropy, engine="reference").check(x.requires_grad_(), y).ok


def test_an_export_leaves_the_history_alone(tmp_path):
    model, (x, y) = mlp(5, 5), labelled()
    h = model(x).tanh()
    Trainer(model, F.cross_entropy).export(tmp_path / "step.onnx", h, y)
    assert model[0].weight.grad is None
    h.sum().backward()
