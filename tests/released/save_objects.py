"""Saves one of each object that a user may store, with what the release that runs this makes of it.

Run it in a release's own tree: `PYTHONPATH=. python save_objects.py FOLDER`.
"""

import copy
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from nnf_trainer import Trainer, load_onnx


def trainer_after_two_steps(x, y):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    trainer = Trainer(model, F.cross_entropy, optimizer=optimizer, max_grad_norm=0.5, strict=True)
    for _ in range(2):
        trainer(x, y)
    return trainer


def three_losses(trainer, x, y):
    return torch.stack([trainer(x, y) for _ in range(3)])


def main(folder):
    torch.manual_seed(0)
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    expected = {"x": x, "y": y}

    trainer = trainer_after_two_steps(x, y)
    torch.save(trainer, folder / "stepped.pth")
    expected["grad_norm"] = getattr(trainer, "grad_norm", None)
    expected["stepped"] = three_losses(trainer, x, y)

    reports = trainer.check(x, y), trainer.explain(x, y)
    torch.save(reports, folder / "reports.pth")
    expected["reports"] = [str(report) for report in reports]

    history = trainer.fit((x, y), 2, batch_size=8, validation=(x, y), progress=False)
    torch.save(history, folder / "history.pth")
    expected["history"] = history.losses, history.validation_losses

    trainer = trainer_after_two_steps(x, y)
    trainer.backward(x, y, loss_scale=0.5)
    gradients = [weight.grad for weight in trainer.model.parameters()]  # torch saves no `.grad` by itself
    torch.save((trainer, gradients), folder / "accumulating.pth")
    trainer.backward(x.flip(1), y, loss_scale=0.5)
    trainer.step()
    expected["accumulating"] = three_losses(trainer, x, y)

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
        torch.onnx.export(copy.deepcopy(trainer.model), (x,), path, dynamo=False, **axes)
        module = load_onnx(path)
    expected["output"] = module(x).detach()
    torch.save(module, folder / "onnx_module.pth")
    expected["onnx_module"] = three_losses(Trainer(module, F.cross_entropy, strict=True), x, y)

    torch.save(expected, folder / "expected.pth")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
