"""Verification is tight where the batch is well conditioned, and spot checks find what guards miss."""

import logging
import math
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp
from torch import nn

import nnf_trainer
from nnf_trainer import FallbackWarning, Trainer, UnsupportedError
from nnf_trainer.binding import variants
from nnf_trainer.graph import autodiff
from nnf_trainer.graph.ir import apply
from nnf_trainer.guards.guard import Guard
from nnf_trainer.jit import costs
from nnf_trainer.jit.verification import comparison, dry_runs, schedule

QUICK = {"engine": "reference", "strict": True}


def scale_a_gradient(monkeypatch, position, factor):
    def wrong(*arguments, correct=autodiff.gradients):
        return [x * factor if i == position else x for i, x in enumerate(correct(*arguments))]

    monkeypatch.setattr(autodiff, "gradients", wrong)


@pytest.mark.parametrize(
    "optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.Adagrad, torch.optim.Adadelta]
)
@pytest.mark.parametrize("position", range(4))
def test_a_tenth_of_a_percent_is_caught(monkeypatch, position, optimizer):
    scale_a_gradient(monkeypatch, position, 1.001)
    model = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 3))
    trainer = Trainer(model, F.cross_entropy, optimizer=optimizer(model.parameters()), **QUICK)
    assert sum(not row.ok for row in trainer.check(*labelled(16)).rows) == 1


def test_an_ill_conditioned_batch_is_judged_by_eagers_own_error():
    """Each layer multiplies the last one's rounding error."""
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(7))

    def objective(x):
        for layer in layers:
            x = (12 * layer(x)).sin()
        return x.sum()

    parity = Trainer(objective, optimizer=torch.optim.SGD(layers.parameters()), strict=True).check(
        torch.randn(8, 16)
    )
    assert parity.ok, parity
    assert max(row.error / row.size for row in parity.rows) > comparison.FULL_PRECISION.tight.relative


def test_a_step_that_meets_the_tight_bound_runs_eagerly_once(monkeypatch):
    monkeypatch.setattr(comparison, "_nudged_run", None)
    assert Trainer(mlp(), F.cross_entropy, **QUICK).check(*labelled()).ok


class Rebinding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("count", torch.zeros(()))

    def forward(self):
        self.count.data = self.count.data + 1
        return self.weight * self.count


def test_checking_undoes_an_assignment_to_data():
    model = Rebinding()
    trainer, address = Trainer(model, **QUICK), model.count.data_ptr()
    assert trainer.check().ok
    assert (model.count.item(), model.count.data_ptr()) == (0, address)
    assert [trainer().item() for _ in range(2)] == pytest.approx([2.0, 1.99 * 2])


def test_a_fallback_is_not_logged_as_compiled(monkeypatch, caplog):
    scale_a_gradient(monkeypatch, 0, 2)
    for loss in (F.cross_entropy, lambda out, y: out[y > 0].sum()):
        with caplog.at_level(logging.INFO, "nnf_trainer"), pytest.warns(FallbackWarning):
            Trainer(mlp(), loss, engine="reference")(*labelled())
    assert caplog.text
    assert "compiled" not in caplog.text


# Batches that cannot tell


def zero_head():
    model = mlp()
    nn.init.zeros_(model[2].weight)
    return model


UNTELLING = {
    "nan": (mlp, lambda x, y: (x * math.nan, y)),
    "every_label_ignored": (mlp, lambda x, y: (x, torch.full_like(y, -100))),
    "zero_head": (zero_head, lambda x, y: (x, y)),
}


@pytest.mark.parametrize("is_right", [True, False])
@pytest.mark.parametrize("kind", UNTELLING)
def test_the_next_batch_decides_where_one_could_not(monkeypatch, kind, is_right):
    scale_a_gradient(monkeypatch, 0, 1.0 if is_right else 1.01)
    (make, spoil), batch = UNTELLING[kind], labelled()
    trainer = Trainer(make(), F.cross_entropy, **QUICK)
    trainer.backward(*spoil(*batch))
    trainer.model.zero_grad() if kind == "nan" else trainer.step()
    if not is_right:
        with pytest.raises(UnsupportedError, match=r"differs from eager PyTorch in 0\.weight\.grad"):
            trainer.backward(*batch)
        return
    trainer.backward(*batch)
    monkeypatch.setattr(dry_runs, "compiled", None)  # it is confirmed, and not verified again
    for _ in range(20):
        trainer.backward(*batch)
    assert compilations(trainer) == 1


def test_a_step_that_no_batch_can_tell_is_tried_ever_more_rarely(monkeypatch):
    runs, real = [], dry_runs.compiled
    monkeypatch.setattr(dry_runs, "compiled", lambda step, *rest: runs.append(step.runs) or real(step, *rest))
    trainer, batch = Trainer(mlp(), lambda out, y: 0 * out.sum(), **QUICK), labelled()
    for _ in range(100):
        trainer(*batch)
    assert runs == [0, 1, 9, 73]


def chaotic():
    """So deep that rounding leaves nothing of the gradients but their size."""
    layers = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(16))

    def objective(x):
        for layer in layers:
            x = (8 * layer(x)).sin()
        return 1e-8 * x.sum()

    return Trainer(objective, optimizer=torch.optim.SGD(layers.parameters(), lr=0.0), strict=True)


@pytest.mark.parametrize("factor", [1, 0, 3])
def test_in_chaos_a_step_is_neither_refused_nor_confirmed_unless_its_size_is_wrong(monkeypatch, factor):
    scale_a_gradient(monkeypatch, 0, factor)
    parity = chaotic().check(torch.randn(64, 32))
    assert (parity.ok, parity.conclusive) == (factor == 1, False), parity


def test_a_gradient_that_is_only_rounding_is_no_mismatch():
    x, y = torch.randn(200, 3), 1000 * torch.randn(200, 1)
    weight = nn.Parameter(torch.linalg.lstsq(x.double(), y.double()).solution.float())
    trainer = Trainer(
        lambda x, y: F.mse_loss(x @ weight, y), optimizer=torch.optim.Adam([weight]), strict=True
    )
    for _ in range(20):
        order = torch.randperm(200)
        assert trainer.check(x[order], y[order]).ok


SATURATING = {
    "cross-entropy": F.cross_entropy,
    "by hand": lambda logits, y: -logits.softmax(1)[torch.arange(len(y)), y].log().mean(),
    "binary": lambda logits, y: F.binary_cross_entropy_with_logits(logits, F.one_hot(y, 10).float()),
    "squared": lambda logits, y: F.mse_loss(logits.softmax(1), F.one_hot(y, 10).float()),
}


def fitted(margin):
    """A classifier whose right class leads by about this much, and its batch."""
    torch.manual_seed(margin)
    model, y = nn.Linear(10, 10), torch.arange(64) % 10
    with torch.no_grad():
        model.weight.mul_(0.1).add_(torch.eye(10) * margin / 2)
    return model, (F.one_hot(y) * 2 - 1 + torch.randn(64, 10) / 50, y)


@pytest.mark.parametrize("loss", SATURATING)
def test_a_model_that_fits_its_data_is_no_mismatch(loss):
    for margin in (12, 15, 18, 24, 30):
        model, batch = fitted(margin)
        assert Trainer(model, SATURATING[loss], strict=True).check(*batch).ok, margin


def test_nor_is_it_in_a_step_function():
    model, batch = fitted(15)
    step = nnf_trainer.compile(lambda x, y: F.cross_entropy(model(x), y).backward(), strict=True)
    assert step.check(*batch).ok


def test_a_wrong_gradient_of_such_a_model_is_still_caught(monkeypatch):
    scale_a_gradient(monkeypatch, 0, 1.02)
    model, batch = fitted(10)
    assert not Trainer(model, F.cross_entropy, strict=True, verify=False).check(*batch).ok


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e12), (torch.float16, 2e4)])
def test_a_gradient_too_large_to_read_from_the_update_is_no_mismatch(dtype, size):
    weight = nn.Parameter(torch.full((3,), 1e-2, dtype=dtype))
    trainer = Trainer(lambda x: (weight * x).sum(), optimizer=torch.optim.Adam([weight]), **QUICK)
    assert trainer.check(torch.full((3,), size, dtype=dtype)).ok


@pytest.mark.slow
def test_a_fresh_resnet_compiles_in_bfloat16():
    model = pytest.importorskip("torchvision").models.resnet34(num_classes=10)
    with torch.autocast("cpu", torch.bfloat16):
        loss = Trainer(model, F.cross_entropy, strict=True)(
            torch.randn(8, 3, 64, 64), torch.randint(10, (8,))
        )
    assert loss.isfinite()


def test_explain_times_a_step_whose_guess_holds_for_one_run():
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(5, 3)
            self.register_buffer("ring", torch.zeros(36, 3))
            self.register_buffer("pointer", torch.zeros((), dtype=torch.int64))

        def forward(self, x):
            out, start = self.net(x), int(self.pointer)
            self.ring[start : start + 9] = out.detach()
            self.pointer.copy_((self.pointer + 9) % 36)
            return out.square().mean()

    pair, x = Twins(Queue()), torch.randn(9, 5)
    pair.train(x, steps=4)
    assert all(step.seconds > 0 for step in pair.trainer.explain(x).steps)
    pair.step(x)


# Spot checks


class Hidden(nn.Module):
    """Reads a number, to which `often` makes the guards blind."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y) * FACTOR.value


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * FACTOR.value


FACTOR = types.SimpleNamespace(value=1.0)


@pytest.fixture
def often(monkeypatch):
    """Spot checks come every few steps, and guards have a hole."""
    FACTOR.value = 1.0
    monkeypatch.setattr(schedule, "CHECKING_SHARE", 1.0)
    monkeypatch.setattr(costs.Costs, "spot_check", property(lambda self: 7.5 * self.compiled_step))
    monkeypatch.setattr(variants, "Guard", lambda facts: Guard([]))


def test_a_stale_value_that_only_the_backward_pass_reads_is_found(often):
    trainer, batch = Trainer(mlp(), lambda out, y: F.cross_entropy(Scaled.apply(out), y), **QUICK), labelled()
    trainer(*batch)
    FACTOR.value = 1.001
    with pytest.warns(UserWarning, match="guards cannot see"):
        for _ in range(9):
            trainer(*batch)
    assert compilations(trainer) == 2


def test_a_gradient_that_is_wrong_only_on_later_batches_is_found(often, monkeypatch):
    def clamping(*arguments, correct=autodiff.gradients):
        return [apply("minimum", x, 50.0) for x in correct(*arguments)]

    monkeypatch.setattr(autodiff, "gradients", clamping)
    trainer, x = Trainer(nn.Linear(5, 5), F.l1_loss, **QUICK), torch.randn(4, 5)
    for _ in range(9):
        trainer(x, x)
    with pytest.raises(UnsupportedError, match=r"differs from eager PyTorch in weight\.grad"):
        for _ in range(9):
            trainer(1e4 * x, 1e4 * x.flip(0))


@pytest.mark.parametrize("factor", [2.0, 1.0001])
def test_a_stale_value_is_found_reported_and_compiled_again(often, factor):
    trainer, batch = Trainer(Hidden(), **QUICK), labelled()
    for _ in range(5):
        trainer(*batch)
    FACTOR.value = factor
    with pytest.warns(UserWarning, match=rf"guards cannot see: a constant .* from 1 to {factor:g}") as caught:
        for _ in range(9):
            trainer(*batch)
    assert (len(caught), compilations(trainer)) == (1, 2)
    torch.testing.assert_close(trainer.run_by_pytorch(*batch), trainer(*batch), rtol=1e-6, atol=0)


def test_fit_stops_for_spot_checks(often):
    trainer, data = Trainer(Hidden(), **QUICK), labelled(160)
    trainer.fit(data, batch_size=4)
    FACTOR.value = 3.0
    with pytest.warns(UserWarning, match="guards cannot see"):
        trainer.fit(data, batch_size=4)


@pytest.mark.filterwarnings("ignore:The objective changed")
def test_a_value_that_keeps_going_stale_ends_compiling(often):
    trainer, batch = Trainer(Hidden(), **QUICK), labelled()
    with pytest.raises(UnsupportedError, match="keeps changing"):
        for step in range(12):
            FACTOR.value = step + 1.0
            trainer(*batch)


def test_spot_checks_leave_a_run_as_it_would_be_without_them(often, monkeypatch):
    def run(verify):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3))
        trainer = Trainer(model, F.cross_entropy, verify=verify, **QUICK)
        return [trainer(*labelled()).item() for _ in range(30)], model.state_dict()

    checks = []
    monkeypatch.setattr(
        dry_runs, "in_eager", lambda *a, real=dry_runs.in_eager, **k: checks.append(1) or real(*a, **k)
    )
    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
    assert len(checks) >= 5


def test_a_bad_batch_at_a_spot_check_loses_nothing(often):
    pair, (x, y) = Twins(mlp(), F.cross_entropy, engine="reference"), labelled()
    for _ in range(6):
        with pytest.raises(IndexError):
            pair.trainer(x, y + 3)
        pair.step(x, y)


def test_checks_take_their_share_at_widening_intervals():
    for estimate in (costs.Costs(0.6, 3e-4, 4e-5), costs.Costs(8.0, 1.0, 0.7)):
        times = [time for time, _ in zip(schedule.spot_check_times(estimate, is_suspect=False), range(40))]
        gaps = [b - a for a, b in zip([0, *times], times)]
        assert gaps == sorted(gaps)
        for count, time in enumerate(times, 1):
            assert count * estimate.spot_check < 0.01 * (estimate.compiling + time * estimate.compiled_step)
