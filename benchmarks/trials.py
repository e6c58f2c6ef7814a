"""Jobs of many short trials, each with a new small model: a hyperparameter search, and cross-validation."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .timing import Step

WIDTHS, DROPOUT_RATES, FOLDS = (32, 64, 128, 256), (0.0, 0.1, 0.2, 0.3, 0.5), 5
TYPICAL = 128, 0.2  # the width and the rate of a job that has only one model
FEATURES, CLASSES, BATCH = 64, 10, 64
ROWS = 1557  # four fifths of them are 19 whole batches and a short one. The folds differ by a row


@dataclass(frozen=True)
class Trial:
    width: int
    dropout: float
    fold: int = 0  # which is held out


def _data(fold: int) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    x = torch.randn(ROWS, FEATURES, generator=torch.Generator().manual_seed(0))
    y, is_held_out = x[:, :CLASSES].argmax(1), torch.arange(ROWS) % FOLDS == fold
    return (x[~is_held_out], y[~is_held_out]), (x[is_held_out], y[is_held_out])


def _batches(x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        order = torch.randperm(len(x))
        yield from zip(x[order].split(BATCH), y[order].split(BATCH))


def _model_and_step(trial: Trial, ours: bool) -> tuple[nn.Module, Callable]:
    hidden = [
        layer
        for inputs in (FEATURES, trial.width)
        for layer in (nn.Linear(inputs, trial.width), nn.ReLU(), nn.Dropout(trial.dropout))
    ]
    model = nn.Sequential(*hidden, nn.Linear(trial.width, CLASSES))
    optimizer = torch.optim.Adam(model.parameters())
    if ours:
        import nnf_trainer

        return model, nnf_trainer.Trainer(model, F.cross_entropy, optimizer=optimizer)

    def step(x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    return model, step


@dataclass(frozen=True)
class Trials:
    trials: list[Trial]
    steps = 1000  # of each trial

    def run(self, ours: bool, steps: int, step_done: Step) -> float:
        torch.manual_seed(0)
        losses = []
        for trial in self.trials:
            (model, step), (training, (x, y)) = _model_and_step(trial, ours), _data(trial.fold)
            for batch in itertools.islice(_batches(*training), steps):
                step(*batch)
                step_done()
            with torch.no_grad():
                losses.append(F.cross_entropy(model.eval()(x), y).item())
        return sum(losses) / len(losses)

    def fixed_step(self, ours: bool) -> Step:
        (_, step), (training, _) = _model_and_step(Trial(*TYPICAL), ours), _data(fold=0)
        batch = next(_batches(*training))
        return lambda: step(*batch)


JOBS = {
    "search": Trials([Trial(width, rate) for width in WIDTHS for rate in DROPOUT_RATES]),
    "cross-validation": Trials([Trial(*TYPICAL, fold) for fold in range(FOLDS)]),
}
