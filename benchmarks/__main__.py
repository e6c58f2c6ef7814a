"""Measures CPU speed, start-up time and memory. Run it with nothing else running."""

import argparse
import platform
from pathlib import Path

import torch

from . import (
    arithmetic,
    costs,
    jobs,
    libraries,
    peak_memory,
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
    parts = {
        "whole-jobs": lambda: whole_jobs.against_eager(args.only or list(whole_jobs.JOBS)),
        "race": lambda: speed.workloads(
            args.only or list(MODELS), args.rounds, args.chart, not args.no_peers
        ),
        "autocast": lambda: speed.under_autocast(args.only or CAST, args.rounds // 3 + 1),
        "share-of-peak": lambda: arithmetic.share_of_peak(
            args.only or arithmetic.DENSE, args.rounds // 6 + 1
        ),
        "without-mkl": lambda: arithmetic.without_mkl(
            args.only or arithmetic.MOSTLY_MATMULS, args.rounds // 6 + 1
        ),
        "steps": lambda: steps.against_eager(
            args.only or list(steps.STEPS), args.rounds // 3 + 1, not args.no_peers
        ),
        "text": lambda: text.real_against_full(
            args.only or list(text.TEXT), args.rounds // 6 + 1, not args.no_peers
        ),
        "threads": lambda: threads.by_counting(args.only or list(FIELD)),
        "sweep": lambda: speed.sweep(args.rounds // 4 + 1),
        "lstm": lambda: speed.lstm(args.rounds // 3 + 1),
        "busy": lambda: speed.busy(args.only or list(WORKLOADS), args.rounds // 3 + 1),
        "fit": lambda: speed.fit(args.rounds),
        "jobs": lambda: jobs.whole_jobs(args.only or list(jobs.JOBS)),
        "decoder": jobs.decoder_with_every_length,
        "fine-tuning": jobs.fine_tuning,
        "libraries": libraries.whole_jobs,
        "optimizers": lambda: speed.optimizers(args.rounds // 3 + 1),
        "startup": lambda: startup.ours(args.only or list(MODELS)),
        "peer-startup": lambda: startup.against_torch_compile(args.only or startup.PEER_MODELS),
        "scaling": costs.scaling,
        "memory": lambda: costs.memory(args.only or list(MODELS)),
        "job-memory": lambda: costs.memory_of_jobs(args.only or RANGED),
        "peak-memory": lambda: peak_memory.against_eager(args.only or list(FIELD)),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    workloads = [*MODELS, *jobs.JOBS, *whole_jobs.JOBS, *text.TEXT, *steps.STEPS]
    parser.add_argument("--only", nargs="+", choices=workloads, help="the workloads to run")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--chart", type=Path, default=Path("speed.png"), help="where to draw the race")
    parser.add_argument("--no-peers", action="store_true", help="race only eager PyTorch, and draw no chart")
    args = parser.parse_args()
    capability, count = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {count} threads, {capability}")
    for part in args.parts:
        parts[part]()


if __name__ == "__main__":
    main()
