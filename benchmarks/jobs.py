"""Whole jobs whose batches differ, from an empty cache, against eager PyTorch.

These Trainers are not strict, since when they choose to compile is part of what is measured.
"""

import itertools
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

from nnf_trainer import Trainer

from . import varying
from .timing import duration, print_table

STEPS, CHUNK = 1500, 25


class Unsettled(nn.Module):
    """A small regression, whose loss is scaled by `weigh` of a further argument."""

    def __init__(self, weigh: Callable[[object], float]) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
        self.weigh = weigh

    def forward(self, x, y, extra):
        return F.mse_loss(self.net(x), y) * self.weigh(extra)


def _unsettled(weigh: Callable[[object], float], extra: Callable[[int], object]):
    def build():
        torch.manual_seed(0)
        model, count = Unsettled(weigh), itertools.count()
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        return model, optimizer, lambda: (torch.randn(64, 17), torch.randn(64, 6), extra(next(count)))

    return build


JOBS = {
    **varying.JOBS,
    "a new string": _unsettled(lambda tag: 1 / len(tag), lambda i: f"batch {i}"),
    "a new structure": _unsettled(len, lambda i: {f"key {i}": None}),
    "a Python draw": _unsettled(lambda _: random.random(), lambda i: None),
}


@dataclass
class Times:
    """The seconds of each chunk of steps, and of each compilation."""

    eager: list[float] = field(default_factory=list)
    ours: list[float] = field(default_factory=list)
    compiling: list[float] = field(default_factory=list)
    warnings: int = 0


class _Compilations(logging.Handler):
    def __init__(self, seconds: list[float]) -> None:
        super().__init__()
        self._seconds = seconds

    def emit(self, record: logging.LogRecord) -> None:
        if record.msg.startswith("compiled"):
            self._seconds.append(record.args[-1])


def _run(name: str) -> Times:
    (baseline, baseline_optimizer, draw), (model, optimizer, _) = JOBS[name](), JOBS[name]()
    trainer, times = Trainer(model, optimizer=optimizer), Times()
    log = logging.getLogger("nnf_trainer")
    log.setLevel(logging.INFO)
    log.addHandler(_Compilations(times.compiling))

    def eager_step(*batch: object) -> None:
        baseline_optimizer.zero_grad()
        baseline(*batch).backward()
        baseline_optimizer.step()

    with (
        tempfile.TemporaryDirectory() as cache,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        os.environ["NNF_TRAINER_CACHE"] = cache
        for _ in range(STEPS // CHUNK):
            batches = [draw() for _ in range(CHUNK)]
            for step, seconds in ((eager_step, times.eager), (trainer, times.ours)):
                start = time.perf_counter()
                for batch in batches:
                    step(*batch)
                seconds.append(time.perf_counter() - start)
    times.warnings = len(caught)
    return times


def _row(name: str) -> list[str]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        times = pool.apply(_run, [name])
    late = list(zip(times.eager, times.ours))[-len(times.eager) // 3 :]
    return [
        name,
        *(duration(sum(seconds)) for seconds in (times.eager, times.ours, times.compiling)),
        f"{statistics.median(a / b for a, b in late):.2f}",
        str(times.warnings),
    ]


def against_eager(names: Sequence[str]) -> None:
    header = ["job", "eager", "with a Trainer", "of which compiling", "speed in the last third", "warnings"]
    print_table("Jobs whose batches differ", header, map(_row, names))
