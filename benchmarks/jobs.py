"""Whole jobs whose batches differ, from an empty cache, against eager PyTorch.

These Trainers are not strict, since when they choose to compile is part of what is measured.
"""

import functools
import itertools
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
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


class Pretrained(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        name = "sentence-transformers/all-MiniLM-L6-v2"
        self.net = transformers.AutoModelForSequenceClassification.from_pretrained(name).train()

    def forward(self, ids):
        return self.net(input_ids=ids, attention_mask=ids != 0, labels=ids[:, 0] % 2).loss


def _minilm():
    """Eight rows, padded to the longest, which has from 8 to 128 tokens."""

    def draw():
        longest = int(torch.randint(8, 129, ()))
        lengths = torch.randint(4, longest + 1, (8,)).index_fill(0, torch.tensor(0), longest)
        return (torch.randint(1000, 30000, (8, longest)) * (torch.arange(longest) < lengths[:, None]),)

    torch.manual_seed(0)
    model = Pretrained()
    return model, torch.optim.AdamW(model.parameters(), 2e-5, fused=True), draw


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


def _run(build: Callable[[], tuple] | str, steps: int, strict: bool = False) -> Times:
    build = JOBS[build] if isinstance(build, str) else build
    (baseline, baseline_optimizer, draw), (model, optimizer, _) = build(), build()
    trainer, times = Trainer(model, optimizer=optimizer, strict=strict), Times()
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
        for _ in range(steps // CHUNK):
            batches = [draw() for _ in range(CHUNK)]
            for step, seconds in ((eager_step, times.eager), (trainer, times.ours)):
                start = time.perf_counter()
                for batch in batches:
                    step(*batch)
                seconds.append(time.perf_counter() - start)
    times.warnings = len(caught)
    return times


def _table(title: str, runs: dict[str, Callable[[], Times]]) -> None:
    def rows() -> Iterator[list[str]]:
        for name, run in runs.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                times = pool.apply(run)
            eager, ours = sum(times.eager), sum(times.ours)
            late = list(zip(times.eager, times.ours))[-len(times.eager) // 3 :]
            compiling = f"{sum(times.compiling):.1f} s for {len(times.compiling)}"
            speed = f"{statistics.median(a / b for a, b in late):.2f}"
            yield [
                name,
                *map(duration, (eager, ours, 1.15 * eager + 5)),
                compiling,
                speed,
                str(times.warnings),
            ]

    header = ["job", "eager", "with a Trainer", "allowed", "compiling", "speed in the last third", "warnings"]
    print_table(title, header, rows())


def whole_jobs(names: Sequence[str]) -> None:
    runs = {name: functools.partial(_run, name, STEPS) for name in names}
    _table(f"{STEPS:,} batches that differ", runs)


def decoder_with_every_length() -> None:
    _table("A step for each length", {"decoder, strict": functools.partial(_run, "decoder", STEPS, True)})


def fine_tuning() -> None:
    """It downloads the model."""
    _table("500 steps of a pretrained model", {"MiniLM": functools.partial(_run, _minilm, 500)})
