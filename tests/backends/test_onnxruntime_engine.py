"""The onnxruntime engine, which is also an independent check on our own gradients."""

import copy
import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, labelled, mlp, training_state
from torch import nn

from benchmarks.workloads import WORKLOADS
from nnf_trainer import Trainer, UnsupportedError

installed = importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxruntime.training")
needs_engine = pytest.mark.skipif(not installed, reason="needs onnxruntime-training")


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, betas=(0.8, 0.99), weight_decay=0.1)


@needs_engine
@pytest.mark.parametrize("name", ["mlp_b5", "rnn"])
def test_twenty_steps_match_eager(name, capfd):
    workload = WORKLOADS[name]()
    twins = Twins(workload.model, workload.loss, lambda p: torch.optim.SGD(p, 0.001), engine="onnxruntime")
    for _ in range(20):
        twins.step(torch.randn(5, 1, 28, 28), torch.randint(10, (5,)))
    assert "onnxruntime" not in capfd.readouterr().err


@needs_engine
def test_adamw_follows_a_schedule_with_clipping_and_eager_steps_between():
    twins = Twins(mlp(), F.cross_entropy, adamw, engine="onnxruntime", max_grad_norm=0.1)
    schedulers = twins.both(lambda _, optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 10))
    batch = labelled()

    def eager_step(model, optimizer):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(4):
        twins.step(*batch)
        twins.both(eager_step)
        for scheduler in schedulers:
            scheduler.step()


@needs_engine
@pytest.mark.parametrize("name", ["mlp_b5", "lstm_small", "tabular_adam", "lenet"])
def test_its_gradients_are_ours(name):
    workload = WORKLOADS[name]()
    model, batch = workload.model, [x[:5] for x in workload.batch]
    gradients = []
    for engine in ("onnxruntime", "reference"):
        own = copy.deepcopy(model)
        Trainer(own, workload.loss, engine=engine, strict=True).backward(*batch, loss_scale=3.0)
        gradients.append([x.grad for x in own.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@needs_engine
def test_layer_norm_and_ignored_labels():
    model = nn.Sequential(mlp(), nn.LayerNorm(3), nn.GELU())
    Twins(model, nn.CrossEntropyLoss(torch.rand(3), ignore_index=1), engine="onnxruntime").train(*labelled(9))


@needs_engine
@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.TransformerEncoderLayer(3, 1, 4, dropout=0.3)])
def test_dropout_draws_the_same_masks_as_the_other_engines(layer):
    model, batch = nn.Sequential(mlp(), layer()), labelled(16)
    losses = []
    for engine in ("onnxruntime", "reference"):
        trainer = Trainer(copy.deepcopy(model), F.cross_entropy, engine=engine, strict=True)
        torch.manual_seed(1)
        losses.append([trainer(*batch) for _ in range(3)])
    torch.testing.assert_close(*losses)


@needs_engine
def test_a_bad_label_changes_nothing():
    twins = Twins(mlp(), F.cross_entropy, adamw, engine="onnxruntime").train(*labelled())
    before = training_state(twins.model, twins.optimizer)
    with pytest.raises(IndexError):
        twins.trainer(torch.randn(4, 5), torch.tensor([0, 1, 3, 2]))
    torch.testing.assert_close(training_state(twins.model, twins.optimizer), before, rtol=0, atol=0)
    twins.step(*labelled())


@needs_engine
@pytest.mark.parametrize(
    ("loss", "optimizer", "cause"),
    [
        (F.cross_entropy, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), "sgd with momentum"),
        (F.cross_entropy, lambda p: torch.optim.Adam(p, weight_decay=0.1), "adam with weight_decay"),
        (lambda y, _: (y * y.detach()).sum(), adamw, "StopGradient"),
        (lambda y, _: F.batch_norm(y, None, None, training=True).square().sum(), adamw, "BatchNormalization"),
        (lambda y, _: y.amin(), adamw, "cannot differentiate"),
    ],
)
def test_what_it_lacks_is_named(loss, optimizer, cause):
    with pytest.raises(UnsupportedError, match=cause):
        Twins(mlp(), loss, optimizer, engine="onnxruntime").step(*labelled())


def test_a_missing_package_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "nnf_trainer.backends.onnxruntime", raising=False)
    with pytest.raises(ImportError, match="`ort` extra"):
        Trainer(mlp(), F.cross_entropy, engine="onnxruntime")(*labelled())
