"""Measures CPU speed, start-up time and memory, as tables in Markdown. Run it on an idle machine."""

import argparse
import compileall
import platform
from collections.abc import Iterable
from pathlib import Path

import torch

import nnf_trainer

from . import (
    arithmetic,
    costs,
    jobs,
    libraries,
    library_steps,
    models,
    ranges,
    speed,
    startup,
    steps,
    text,
    threads,
    whole_jobs,
)
from .field import FIELD, MODELS
from .workloads import WORKLOADS

CAST = ("mlp_b256", "char_gpt", "resnet18", "vit_tiny", "minilm", "unet")  # raced under autocast
RANGED = ("encoder", "tagger", "molecules", "experts")  # the jobs whose steps take ranges of sizes


def main() -> None:
    def only(names: Iterable[str]) -> list[str]:
        return args.only or list(names)

    usual = {
        "whole-jobs": lambda: whole_jobs.against_eager(only(whole_jobs.JOBS)),
        "models": lambda: models.against_eager(only(FIELD), args.rounds),
        "steps": lambda: steps.against_eager(only(steps.STEPS), args.rounds, not args.no_peers),
        "text": lambda: text.real_against_full(only(text.TEXT), args.rounds, not args.no_peers),
        "ranges": lambda: ranges.against_exact(only(ranges.NAMES), args.rounds),
        "library-steps": lambda: library_steps.library_steps(args.rounds),
    }
    parts = usual | {
        "race": lambda: speed.workloads(only(MODELS), args.rounds, args.chart, not args.no_peers),
        "autocast": lambda: speed.under_autocast(only(CAST), args.rounds),
        "share-of-peak": lambda: arithmetic.share_of_peak(only(arithmetic.DENSE), args.rounds),
        "without-mkl": lambda: arithmetic.without_mkl(only(arithmetic.MOSTLY_MATMULS), args.rounds),
        "threads": lambda: threads.by_counting(only(FIELD)),
        "sweep": lambda: speed.sweep(args.rounds),
        "lstm": lambda: speed.lstm(args.rounds),
        "busy": lambda: speed.busy(only(WORKLOADS), args.rounds),
        "fit": lambda: speed.fit(args.rounds),
        "jobs": lambda: jobs.against_eager(only(jobs.JOBS)),
        "libraries": libraries.whole_jobs,
        "optimizers": lambda: speed.optimizers(args.rounds),
        "peer-startup": lambda: startup.against_torch_compile(only(startup.PEER_MODELS)),
        "scaling": costs.scaling,
        "memory": lambda: costs.memory(only(MODELS)),
        "job-memory": lambda: costs.memory_of_jobs(only(RANGED)),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(usual))
    workloads = [*MODELS, *jobs.JOBS, *whole_jobs.JOBS, *text.TEXT, *steps.STEPS]
    parser.add_argument("--only", nargs="+", choices=workloads, help="the workloads to run")
    parser.add_argument("--rounds", type=int, default=7, help="how many turns each contender has in a race")
    parser.add_argument("--chart", type=Path, default=Path("speed.png"), help="where to draw the race")
    parser.add_argument("--no-peers", action="store_true", help="race only eager PyTorch, and draw no chart")
    args = parser.parse_args()
    compileall.compile_dir(nnf_trainer.__path__[0], quiet=1)  # as pip does, or each new process might have to
    capability, count = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {count} threads, {capability}")
    for part in args.parts:
        parts[part]()


if __name__ == "__main__":
    main()
