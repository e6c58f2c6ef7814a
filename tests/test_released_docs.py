"""Programs that follow an earlier release's docs still run, and the objects that it saved train on.

Each folder of `released/` is named for a commit. `released/save_objects.py`, run there, wrote its objects.
`examples/` has the code of that commit's docs, a page to a file.
"""

import io
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from nnf_trainer import Trainer, load_onnx

RELEASED = Path(__file__).with_name("released")
EXAMPLES = RELEASED / "ac6099a" / "examples"

pytestmark = pytest.mark.filterwarnings("error::nnf_trainer.FallbackWarning")


def run(example):
    namespace = {"__name__": "example"}
    exec(compile(example.read_text(), example.name, "exec"), namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.txt")), ids=lambda path: path.stem)
def test_an_example_runs_without_falling_back(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(example)


@pytest.mark.slow
def test_the_c_example_trains_and_python_loads_its_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = run(EXAMPLES / "c-export.txt")["model"]
    shutil.copy(EXAMPLES / "main.c", tmp_path)
    subprocess.run(["sh", "-e", EXAMPLES / "build.sh"], check=True)
    x, y = torch.zeros(8, 4), torch.zeros(8, dtype=torch.long)
    x[0], y[0] = torch.tensor([1, 2, 3, 4]), 2  # the batch of main.c
    before = F.cross_entropy(model(x), y)
    model.load_state_dict(safetensors.torch.load_file("trained.safetensors"), strict=False)
    assert F.cross_entropy(model(x), y) < 0.8 * before


@pytest.fixture(params=["049c95f", "ac6099a"])
def stored(request):
    return lambda name: torch.load(RELEASED / request.param / f"{name}.pth", weights_only=False)


def assert_trains_on(trainer, expected, name):
    losses = [trainer(expected["x"], expected["y"]) for _ in range(3)]
    torch.testing.assert_close(torch.stack(losses), expected[name])


def test_a_trainer_that_has_stepped_trains_on(stored):
    trainer, expected = stored("stepped"), stored("expected")
    assert (type(trainer), trainer.max_grad_norm) == (Trainer, 0.5)
    torch.testing.assert_close(trainer.grad_norm, expected["grad_norm"])
    saved_again = io.BytesIO()
    torch.save(trainer, saved_again)
    saved_again.seek(0)
    for copy in (trainer, torch.load(saved_again, weights_only=False)):
        assert_trains_on(copy, expected, "stepped")


def accumulating_trainer(stored):
    trainer, gradients = stored("accumulating")
    for weight, gradient in zip(trainer.model.parameters(), gradients, strict=True):
        weight.grad = gradient
    return trainer


def test_a_trainer_that_was_accumulating_finishes_its_step(stored):
    trainer, expected = accumulating_trainer(stored), stored("expected")
    trainer.backward(expected["x"].flip(1), expected["y"], loss_scale=0.5)
    trainer.step()
    assert_trains_on(trainer, expected, "accumulating")


def test_a_trainer_that_was_accumulating_warns_before_it_drops_the_gradients(stored):
    trainer, expected = accumulating_trainer(stored), stored("expected")
    with pytest.warns(UserWarning, match="backward"):
        trainer(expected["x"], expected["y"])


def test_a_history_keeps_its_losses(stored):
    history = stored("history")
    assert (history.losses, history.validation_losses) == stored("expected")["history"]


def test_reports_print_as_they_did(stored):
    parity, explanation = stored("reports")
    assert parity.ok and explanation.steps
    assert [str(parity), str(explanation)] == stored("expected")["reports"]


def test_an_onnx_module_trains_on_and_saves(stored, tmp_path):
    module, expected = stored("onnx_module"), stored("expected")
    x = expected["x"]
    torch.testing.assert_close(module(x), expected["output"])
    assert_trains_on(Trainer(module, F.cross_entropy, strict=True), expected, "onnx_module")
    module.save(tmp_path / "model.onnx")
    torch.testing.assert_close(load_onnx(tmp_path / "model.onnx")(x[:3]), module(x[:3]))
