"""Times whole jobs as a user would run them: each in a new process, from an empty cache, with every default.

Eager PyTorch's process and ours take turns. A job's time has all but the import of torch, so loading the
model, our import, compiling and checkpoints count.
"""

import argparse
import itertools
import json
import logging
import logging.handlers
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from . import hub, trials
from .timing import Step, duration, peak_resident_bytes, print_table, race

SIDES = ("eager", "ours")
# An eager step makes an autograd node for each operator. One that makes under this share of them is compiled.
_FEW_NODES = 0.2


class Job(Protocol):
    steps: int

    def run(self, ours: bool, steps: int, step_done: Step) -> float:
        """The whole job, which calls `step_done` after each batch. Returns a mean loss."""

    def fixed_step(self, ours: bool) -> Step:
        """The job's step, on one batch of typical size."""


JOBS: dict[str, Job] = {**hub.JOBS, **trials.JOBS}


@dataclass(frozen=True)
class Run:
    seconds: float
    loss: float
    peak_bytes: int
    nodes: list[int]  # how many autograd nodes each step made
    fallbacks: list[str]
    log: list[str]


def _run(job: Job, ours: bool, steps: int) -> dict[str, Any]:
    nodes_so_far = torch.autograd._get_sequence_nr
    counts, records = [nodes_so_far()], logging.handlers.BufferingHandler(sys.maxsize)
    logger = logging.getLogger("nnf_trainer")
    logger.setLevel(logging.INFO)
    logger.addHandler(records)
    with warnings.catch_warnings(record=True, action="always") as caught:
        start = time.perf_counter()
        loss = job.run(ours, steps, lambda: counts.append(nodes_so_far()))
        seconds = time.perf_counter() - start
    nodes = [after - before for before, after in itertools.pairwise(counts)]
    fallbacks = [str(x.message) for x in caught if x.category.__name__ == "FallbackWarning"]
    log = [record.getMessage() for record in records.buffer]
    return vars(Run(seconds, loss, peak_resident_bytes(), nodes, fallbacks, log))


def _gain_on_a_fixed_batch(job: Job) -> float:
    steps = {side: job.fixed_step(side == "ours") for side in SIDES}
    for step in [*steps.values()] * 3:
        step()
    return race(steps, rounds=7).speedup("ours")


def _measure(output: str, name: str, what: str, steps: str) -> None:
    job = JOBS[name]
    result = _run(job, what == "ours", int(steps)) if what in SIDES else _gain_on_a_fixed_batch(job)
    Path(output).write_text(json.dumps(result))


def _in_new_process(name: str, what: str, steps: int = 0) -> Any:
    """Not through multiprocessing, which would import our package into eager's process too."""
    code = "import sys, benchmarks.whole_jobs as jobs; jobs._measure(*sys.argv[1:])"
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "result.json")
        caches = {
            cache: str(Path(folder, cache)) for cache in ("NNF_TRAINER_CACHE", "TORCHINDUCTOR_CACHE_DIR")
        }
        command = [sys.executable, "-c", code, output, name, what, str(steps)]
        subprocess.run(command, env=os.environ | caches, stdout=sys.stderr, check=True)
        return json.loads(output.read_text())


def _one_side(name: str, side: str, steps: int | None) -> Run:
    run = Run(**_in_new_process(name, side, steps or JOBS[name].steps))
    summary = f"{name}, {side}: {duration(run.seconds)}, loss {run.loss:.4f}, {run.peak_bytes / 1e6:.0f} MB"
    deciles = statistics.quantiles(run.nodes, n=10, method="inclusive")
    nodes = f"autograd nodes in a step, by deciles: {[round(x) for x in deciles]}"
    print(summary, nodes, *run.log, *run.fallbacks, sep="\n  ", file=sys.stderr, flush=True)
    return run


def _share_compiled(eager: Run, ours: Run) -> float:
    """A step that traces, verifies or makes a spot check counts as eager."""
    return statistics.mean(count < _FEW_NODES * statistics.median(eager.nodes) for count in ours.nodes)


def _row(name: str, steps: int | None, rounds: int, has_fixed_batch: bool) -> list[str]:
    pairs = [[_one_side(name, side, steps) for side in SIDES] for _ in range(rounds)]
    eager, ours = sorted(pairs, key=lambda pair: pair[0].seconds / pair[1].seconds)[(rounds - 1) // 2]
    return [
        f"`{name}`",
        duration(eager.seconds),
        duration(ours.seconds),
        f"{eager.seconds / ours.seconds:.2f}",
        f"{_in_new_process(name, 'fixed batch'):.2f}" if has_fixed_batch else "",
        f"{_share_compiled(eager, ours):.0%}",
        str(sum(line.startswith("compiled") for line in ours.log)),
        str(len(ours.fallbacks)),
        f"{ours.peak_bytes / eager.peak_bytes:.2f}",
    ]


def against_eager(
    names: Sequence[str], steps: int | None = None, rounds: int = 1, has_fixed_batch: bool = True
) -> None:
    header = ["job", "eager", "ours", "speed-up", "on a fixed batch", "steps compiled"]
    header += ["compilations", "fallbacks", "peak memory over eager's"]
    rows = [_row(name, steps, rounds, has_fixed_batch) for name in names]
    print_table("Whole jobs", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_jobs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(JOBS), default=list(JOBS), help="the jobs to run")
    parser.add_argument("--side", choices=SIDES, help="run only this side, and print no table")
    parser.add_argument("--steps", type=int, help="of a job or of each trial, in place of 300 or 1,000")
    parser.add_argument("--rounds", type=int, default=1, help="how often each side runs. The median counts")
    parser.add_argument("--no-fixed-batch", action="store_true", help="do not time a step on a fixed batch")
    args = parser.parse_args()
    if args.side is None:
        against_eager(args.only, args.steps, args.rounds, not args.no_fixed_batch)
        return
    for name in args.only:
        _one_side(name, args.side, args.steps)


if __name__ == "__main__":
    main()
