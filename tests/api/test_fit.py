import copy
import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, labelled, mlp, training_state
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nnf_trainer import Trainer, runtime


def dropping():
    return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3))


def adam_trainer(model, loss=F.cross_entropy, **options):
    return Trainer(model, loss, optimizer=torch.optim.Adam(model.parameters()), strict=True, **options)


@pytest.mark.parametrize("shuffle", [True, False])
def test_fit_in_memory_equals_a_loop_in_the_same_order(shuffle, device, monkeypatch):
    def counted(step, stacks, repeat=runtime.BoundProgram.repeat):
        bursts.append(len(stacks[0]))
        return repeat(step, stacks)

    monkeypatch.setattr(runtime.BoundProgram, "repeat", counted)
    monkeypatch.setattr("nnf_trainer.api.fitting.BURST_SECONDS", 1e6)  # however slow a step is
    model, (x, y), bursts = dropping().to(device), labelled(202), []
    fitted, looped = adam_trainer(model), adam_trainer(copy.deepcopy(model))
    torch.manual_seed(1)
    history = fitted.fit((x, y.numpy()), 2, batch_size=4, shuffle=shuffle)
    torch.manual_seed(1)
    losses = []
    for _ in range(2):
        order = torch.randperm(202) if shuffle else torch.arange(202)
        losses += [looped(x[rows], y[rows]).item() for rows in order.split(4)]
    assert history.losses == losses
    states = [training_state(trainer.model, trainer.optimizer) for trainer in (fitted, looped)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert max(bursts) > 1


def test_a_bad_label_stops_fit_after_the_steps_before_it():
    pair, (x, y) = Twins(mlp(), F.cross_entropy, torch.optim.Adam), labelled(80)
    y[21] = 3
    with pytest.raises(IndexError):
        pair.trainer.fit((x, y), batch_size=4, shuffle=False)
    for batch in zip(x[:20].split(4), y[:20].split(4)):
        pair.eager_step(*batch)
    pair.assert_same_state()


def with_accuracy(out, y):
    return (out.argmax(1) == y).float().mean(), F.cross_entropy(out, y)


@pytest.mark.parametrize("in_memory", [True, False])
def test_validation_is_a_mean_over_rows_in_eval_mode(in_memory):
    model, data, held_out = dropping(), labelled(8), labelled(7)
    model[2].eval()
    trainer = adam_trainer(model, with_accuracy, engine="reference")
    if in_memory:
        history = trainer.fit(data, 2, batch_size=4, validation=held_out)
    else:
        loaders = [DataLoader(TensorDataset(*tensors), 4) for tensors in (data, held_out)]
        history = trainer.fit(loaders[0], 2, validation=loaders[1])
    assert (len(history.losses), len(history.validation_losses)) == (4, 2)
    assert [module.training for module in model] == [True, True, False, True]
    expected = F.cross_entropy(model.eval()(held_out[0]), held_out[1])
    assert history.validation_losses[-1] == pytest.approx(expected.item())


def test_mappings_are_keywords_and_a_callables_modules_are_validated_in_eval_mode():
    def objective(*, x, y):
        return {"loss": F.cross_entropy(model(x), y)}

    model, (x, y) = dropping(), labelled()
    trainer = Trainer(
        objective, optimizer=torch.optim.SGD(model.parameters()), engine="reference", strict=True
    )
    history = trainer.fit([{"x": x, "y": y}] * 3, validation=[{"x": x, "y": y}])
    assert model.training
    assert history.validation_losses == [pytest.approx(F.cross_entropy(model.eval()(x), y).item())]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": labelled()}, "needs a batch_size"),
        ({"data": labelled(), "batch_size": 0}, "positive integer"),
        ({"data": (torch.ones(3, 5), torch.ones(4)), "batch_size": 2}, r"rows, but have \[3, 4\]"),
        ({"data": DataLoader(TensorDataset(*labelled())), "batch_size": 2}, "batches itself"),
        ({"data": TensorDataset(*labelled())}, "DataLoader"),
        ({"data": iter([labelled()]), "epochs": 2}, "one epoch only"),
        ({"data": [], "epochs": -1}, "epochs"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adam_trainer(mlp()).fit(**arguments)


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    fit = functools.partial(adam_trainer(mlp(), engine="reference").fit, labelled(8), batch_size=4)
    fit()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fit(progress=False)
    assert capsys.readouterr().err == ""
    fit(validation=labelled())
    assert "validation=" in capsys.readouterr().err


def test_a_distributed_sampler_moves_on():
    data = TensorDataset(*labelled(8))
    sampler = torch.utils.data.DistributedSampler(data, 2, 0)
    sampler.set_epoch(5)
    adam_trainer(mlp(), engine="reference").fit(DataLoader(data, 4, sampler=sampler), 2)
    assert sampler.epoch == 7


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    history = adam_trainer(mlp(), engine="reference").fit(labelled(100), batch_size=1, validation=labelled())
    history.plot(tmp_path / "loss.png")
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def resume(path):
    """Trains for one more epoch from a checkpoint, and saves over it."""
    trainer, checkpoint = adam_trainer(dropping()), torch.load(path)
    torch.set_num_threads(checkpoint["threads"])
    trainer.model.load_state_dict(checkpoint["model"])
    trainer.optimizer.load_state_dict(checkpoint["optimizer"])
    torch.set_rng_state(checkpoint["generator"])
    trainer.fit(checkpoint["data"], batch_size=4)
    torch.save(training_state(trainer.model, trainer.optimizer), path)


def test_a_run_resumed_in_a_new_process_is_bit_identical(tmp_path):
    trainer, data, path = adam_trainer(dropping()), labelled(40), tmp_path / "checkpoint.pt"
    trainer.fit(data, batch_size=4)
    states = {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
    torch.save(
        {**states, "generator": torch.get_rng_state(), "data": data, "threads": torch.get_num_threads()}, path
    )
    trainer.fit(data, batch_size=4)
    script = "import sys; sys.path += ['tests', 'tests/api']; import test_fit; test_fit.resume(sys.argv[1])"
    subprocess.run(
        [sys.executable, "-c", script, path], cwd=Path(__file__).parents[2], check=True, timeout=250
    )
    expected = training_state(trainer.model, trainer.optimizer)
    torch.testing.assert_close(torch.load(path), expected, rtol=0, atol=0)
