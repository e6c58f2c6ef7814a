import copy
import dataclasses
import logging
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp, training_state
from torch import nn

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError
from nnf_trainer.backends import reference
from nnf_trainer.graph import autodiff

QUICK = {"engine": "reference", "strict": True}


def stateful():
    return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"engine": "tvm"}, ValueError, "engine must be one of"),
        ({"max_grad_norm": 0}, ValueError, "positive"),
        ({"optimizer": torch.optim.SGD}, TypeError, "Optimizer instance"),
        ({"model": torch.sin}, ValueError, "needs an optimizer"),
        ({"model": nn.ReLU()}, ValueError, "no parameters"),
        ({"loss_func": "cpu"}, TypeError, "loss_func"),
        ({"device": f"cuda:{torch.cuda.device_count()}"}, RuntimeError, "GPU"),
        (
            {"optimizer": torch.optim.SGD(mlp().parameters()), "codegen_flags": {"training_optimizer": {}}},
            ValueError,
            "not both",
        ),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Trainer(**{"model": mlp(), **options})


@pytest.mark.parametrize("method", ["run_by_pytorch", "check", "explain"])
@pytest.mark.parametrize("as_callable", [False, True])
def test_inspection_changes_nothing(method, as_callable):
    model, batch = stateful(), labelled()
    optimizer = torch.optim.Adam(model.parameters())
    trainer = Trainer(
        (lambda x: model(x)) if as_callable else model, F.cross_entropy, optimizer=optimizer, **QUICK
    )
    model[0].weight.grad = gradient = torch.ones(6, 5)
    before, generator = training_state(model, optimizer), torch.get_rng_state()
    getattr(trainer, method)(*batch)
    torch.testing.assert_close(training_state(model, optimizer), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert [p.grad for p in model.parameters() if p.grad is not None] == [gradient]


def test_run_by_pytorch_can_be_differentiated():
    trainer = Trainer(stateful(), F.cross_entropy, **QUICK)
    trainer.run_by_pytorch(*labelled()).backward()
    assert trainer.model[0].weight.grad.any()


def test_check_lists_the_loss_buffers_and_gradients():
    parity = Trainer(stateful(), F.cross_entropy, **QUICK).check(*labelled())
    assert parity.ok
    assert {"loss", "1.running_var", "0.weight.grad", "3.bias.grad"} <= {row.name for row in parity.rows}
    assert "matches eager" in repr(parity)


@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.Adadelta],
)
def test_verification_catches_a_wrong_gradient(monkeypatch, optimizer):
    def doubled(*arguments, correct=autodiff.gradients):
        first, *rest = correct(*arguments)
        return [first * 2, *rest]

    monkeypatch.setattr(autodiff, "gradients", doubled)
    pair, batch = Twins(mlp(), F.cross_entropy, optimizer, engine="reference"), labelled()
    assert [row.name for row in pair.trainer.check(*batch).rows if not row.ok] == ["0.weight.grad"]
    with pytest.raises(UnsupportedError, match=r"differs from eager PyTorch in 0\.weight\.grad"):
        pair.trainer(*batch)
    pair.assert_same_state()
    with pytest.warns(FallbackWarning):
        Twins(mlp(), F.cross_entropy, optimizer, engine="reference", strict=False).train(*batch)
    Trainer(mlp(), F.cross_entropy, verify=False, **QUICK)(*batch)


def test_a_fault_in_the_compiler_falls_back(monkeypatch):
    monkeypatch.setattr(reference, "build", lambda graph, options: 1 / 0)
    with pytest.warns(FallbackWarning, match="ZeroDivisionError"):
        Twins(mlp(), F.cross_entropy, engine="reference", strict=False).train(*labelled())


def test_a_wrong_dtype_gets_eagers_error():
    x, y = labelled()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeError, match="dtype") as caught:
        Trainer(mlp(), F.cross_entropy, **QUICK)(x.double(), y)
    assert not isinstance(caught.value, UnsupportedError)


def test_backward_accumulates_and_step_applies():
    pair = Twins(mlp(), F.cross_entropy, torch.optim.Adam, max_grad_norm=0.1, **QUICK)
    for scale in (0.5, torch.tensor(0.25), 3):
        x, y = labelled()
        loss = F.cross_entropy(pair.twin(x), y)
        (loss * scale).backward()
        torch.testing.assert_close(pair.trainer.backward(x, y, loss_scale=scale), loss)
    torch.testing.assert_close(*pair.both(lambda model, _: [p.grad for p in model.parameters()]))
    pair.trainer.step()
    nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.1)
    pair.twin_optimizer.step()
    pair.assert_same_state()
    assert all(parameter.grad is None for parameter in pair.model.parameters())
    assert compilations(pair.trainer) == 1


def test_autocast_may_span_steps():
    trainer, batch = (
        Trainer(mlp(), F.cross_entropy, codegen_flags={"training_optimizer": {"lr": 1}}, **QUICK),
        labelled(),
    )
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(3):
            torch.testing.assert_close(trainer.run_by_pytorch(*batch), trainer(*batch), rtol=0.02, atol=0)


def test_grad_scaler_skips_an_overflow():
    trainer, scaler = (
        Trainer(mlp(), F.cross_entropy, **QUICK),
        torch.amp.GradScaler("cpu", 2.0**40, 2, 2.0**-32),
    )
    moved = []
    for _ in range(2):
        before = trainer.model[0].weight.clone()
        with torch.autocast("cpu", torch.float16):
            trainer.backward(*labelled(), loss_scale=scaler.scale(torch.ones(())))
        scaler.step(trainer.optimizer)
        scaler.update()
        trainer.optimizer.zero_grad()
        moved.append(not torch.equal(trainer.model[0].weight, before))
    assert moved == [False, True]


def test_a_step_warns_only_of_gradients_that_backward_left():
    pair, batch = Twins(mlp(), F.cross_entropy, **QUICK), labelled()
    pair.trainer.backward(*batch)
    with pytest.warns(UserWarning, match="ignores"):
        pair.step(*batch)
    pair.trainer.run_by_pytorch(*batch).backward()
    with warnings.catch_warnings(action="error"):
        pair.step(*batch)
    assert all(parameter.grad is None for parameter in pair.model.parameters())


def test_evaluate_and_predict_follow_the_mode():
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    pair, (x, y) = Twins(model, F.cross_entropy, **QUICK), labelled()
    for training, context in [
        (True, torch.enable_grad),
        (False, torch.inference_mode),
        (False, torch.no_grad),
    ]:
        pair.both(lambda model, _, training=training: model.train(training))
        with context():
            torch.testing.assert_close(pair.trainer.evaluate(x, y), F.cross_entropy(pair.twin(x), y))
            torch.testing.assert_close(pair.trainer.predict(x), pair.twin(x))
        pair.assert_same_state()
    assert not pair.trainer.predict(x).requires_grad


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, parts, *, labels, extra=None):
        logits = self.net(parts["a"][0] + parts["a"][1] * parts["scale"])
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {
            "logits": logits,
            "loss": F.cross_entropy(logits, labels),
            "accuracy": accuracy,
            "cache": object(),
        }


@pytest.mark.parametrize("verify", [True, False])
def test_nested_inputs_and_results(verify):
    trainer, (x, y) = Trainer(Keyed(), verify=verify, **QUICK), labelled()
    for scale in (0.5, 2.0):
        arguments = {"a": [x, np.ones((4, 5), np.float32)[::-1]], "scale": scale}
        expected = trainer.run_by_pytorch(arguments, labels=y.numpy(), extra=None) | {"cache": None}
        torch.testing.assert_close(trainer(arguments, labels=y.numpy(), extra=None), expected)
    assert compilations(trainer) == 1


def test_a_dataclass_batch():
    @dataclasses.dataclass
    class Example:
        x: torch.Tensor
        y: torch.Tensor

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = Trainer(
        lambda example: F.cross_entropy(model(example.x), example.y), optimizer=optimizer, **QUICK
    )
    for _ in range(2):
        example = Example(*labelled())
        torch.testing.assert_close(trainer.run_by_pytorch(example), trainer(example))
    assert compilations(trainer) == 1


def test_the_loss_module_trains_too():
    class Weighted(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, out, y):
            return F.cross_entropy(out * self.scale, y)

    trainer = Trainer(mlp(), Weighted(), **QUICK)
    trainer(*labelled())
    assert trainer.loss_func.scale != 1


def test_a_write_to_the_batch_reaches_the_caller():
    trainer, (x, y) = (
        Trainer(nn.Sequential(nn.ReLU(inplace=True), mlp()), F.cross_entropy, **QUICK),
        labelled(),
    )
    assert trainer.check(x, y).ok
    assert x.min() < 0
    trainer(x, y)
    assert x.min() == 0


def test_a_batch_may_be_a_view_of_a_weight():
    pair, y = Twins(mlp(5, 5, 5), F.mse_loss), torch.randn(5, 5)
    for _ in range(2):
        pair.trainer(pair.model[2].weight.detach(), y)
        pair.eager_step(pair.twin[2].weight.detach(), y)
    pair.assert_same_state()


def test_a_step_invalidates_graphs_that_saved_the_weights():
    trainer, batch = Trainer(mlp(), F.cross_entropy, **QUICK), labelled()
    loss = trainer.run_by_pytorch(*batch)
    trainer(*batch)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_training_nothing_warns():
    optimizer = torch.optim.SGD(mlp().parameters())
    with pytest.warns(UserWarning, match="nothing will be trained"):
        Trainer(mlp(), F.cross_entropy, optimizer=optimizer, **QUICK)(*labelled())


def test_a_trainer_can_be_copied():
    trainer, batch = Trainer(mlp(), F.cross_entropy, **QUICK), labelled()
    trainer(*batch)
    other = copy.deepcopy(trainer)
    assert other(*batch) == trainer(*batch)
    assert other.model is not trainer.model


def test_explain_names_modules_and_reasons(caplog):
    model = nn.Sequential()
    model.add_module("encoder", nn.Linear(5, 3))
    trainer = Trainer(model, F.cross_entropy, strict=True)
    with caplog.at_level(logging.INFO, "nnf_trainer"):
        trainer(*labelled())
    text = str(trainer.explain(*labelled(2)))
    assert "encoder" in text
    assert "new inputs: float32[2, 5], int64[2]" in text
    assert "compiled train: first call" in caplog.text


def test_steps_show_in_the_profiler():
    trainer, batch = Trainer(mlp(), F.cross_entropy, strict=True), labelled()
    trainer(*batch)
    trainer(*batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer(*batch)
    assert "nnf_trainer.train" in [event.name for event in profile.events()]


def test_closing_frees_the_steps_and_a_later_call_compiles_again():
    pair, batch = Twins(mlp(), F.cross_entropy, torch.optim.Adam), labelled()
    with pair.trainer as trainer:
        pair.step(*batch)
        trainer.evaluate(*batch)
        programs = [
            weakref.ref(x.executable)
            for f in (trainer._train, trainer._backward, trainer._evaluate, trainer._predict)
            for x in f.programs()
        ]
    assert [program() for program in programs] == [None, None]
    pair.step(*batch)
    trainer.close()
    trainer.close()
