"""Checks the CUDA back end on a GPU and races it against its peers, in rounds of at most eight minutes.

In each round, our steps and eager's are timed first. The tests come next, and the peers last.
"""

import argparse
import importlib.metadata
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import nnf_trainer

from .. import gpu_jobs
from ..field import FIELD
from ..steps import STEPS
from ..text import TEXT
from ..workloads import WORKLOADS
from .parts import Part, run_in_waves
from .report import RoundReport

START = time.monotonic()
ROUND_SECONDS = 455  # which leaves time to import torch and to stop the last parts
_ENDS = 0.55, 0.8, 1.0  # the shares of a round after which its three phases must have ended
_CUDA_TESTS = "tests/backends/cuda/test_cuda_{}.py".format


class Race(NamedTuple):
    job: str
    precision: str
    routes: Sequence[str]


class Round(NamedTuple):
    races: Sequence[Race]
    tests: Mapping[str, Sequence[str]]  # pytest's arguments, by label


def _races(jobs: Sequence[str], precision: str, *routes: str) -> list[Race]:
    return [Race(job, precision, [x for x in routes if x in gpu_jobs.routes_of(job)]) for job in jobs]


ROUNDS = {
    "1": Round(
        [*_races([*WORKLOADS], "float32", "Trainer"), *_races([*STEPS], "float32", "compile")],
        {
            "kernels": [_CUDA_TESTS("kernels"), "-k", "not real_chips and not random"],
            "random graphs": [_CUDA_TESTS("kernels"), "-k", "test_random_graphs"],
            "runtime": [_CUDA_TESTS("runtime")],
            "small workloads": [_CUDA_TESTS("workloads"), "-k", "smaller"],
            "host state": [_CUDA_TESTS("host")],
            "hazards": ["tests/training/test_hazards.py"],
            "one NCCL rank": ["tests/distributed/test_distributed.py", "-k", "nccl"],
        },
    ),
    "2": Round(
        [
            *_races([*TEXT], "bfloat16", "Trainer", "back end"),
            *_races(["char_gpt", "rnn", "resnet50", "vit_tiny", "llama_lora"], "bfloat16", "Trainer"),
            *_races(["supervised", "accumulating"], "bfloat16", "compile", "back end"),
        ],
        {
            "attention with dropout": [_CUDA_TESTS("attention")],
            "pieces": [_CUDA_TESTS("pieces"), "tests/dynamo/test_on_a_device.py"],
            "ranges": [_CUDA_TESTS("ranges")],
            "changing sizes": ["tests/jit/test_changing_sizes.py"],
            "guesses": ["tests/jit/test_guesses.py"],
            "precision": ["tests/numerics/test_precision.py"],
        },
    ),
    "3": Round(
        [
            *_races([*FIELD], "float32", "Trainer"),
            *_races(["classifier", "instruction"], "float32", "compile"),
        ],
        {
            "small field models": [_CUDA_TESTS("field"), "-k", "smaller_field"],
            "small jobs": [_CUDA_TESTS("field"), "-k", "smaller_job"],
            "traced optimizers": ["tests/training/test_traced_optimizers.py"],
            "models": ["tests/training/test_models.py"],
        },
    ),
}


def _small(whole: Round) -> Round:
    """One small job in place of all of each kind, and the first test of each group."""
    races = {}
    for job, precision, routes in whole.races:
        small = "supervised" if job in STEPS else gpu_jobs.SMALL
        races[small, precision] = sorted({*races.get((small, precision), ()), *routes})
    tests = {label: [*arguments, "--first-only"] for label, arguments in whole.tests.items()}
    return Round([Race(*key, routes) for key, routes in races.items()], tests)


def run(chosen: Round, report: RoundReport, start: float) -> bool:
    """Whether our side passed. A peer that fails is reported, but is not our failure."""

    def part(label: str, *arguments: str) -> Part:
        return Part(label, arguments, report.folder, report.write)

    def racing(race: Race, contender: str) -> Part:
        arguments = race.job, contender, race.precision
        return part(
            f"{race.job} {race.precision}: {contender}", "-m", f"{__package__}.contenders", *arguments
        )

    first = [racing(race, x) for race in chosen.races for x in (*race.routes, "eager")]
    # A step function reads values, so it cannot be captured by hand.
    peers = [
        racing(race, contender)
        for contender in ("tuned", "captured", "reduce-overhead")
        for race in chosen.races
        if not (contender == "captured" and race.job in STEPS)
    ]
    pytest = (
        "-m",
        "pytest",
        "-v",
        "--tb=short",
        "--show-capture=stderr",
        "-m",
        "cuda",
        "-p",
        "no:cacheprovider",
    )
    report.tests = [
        part(f"tests: {label}", *pytest, "-p", "benchmarks.gpu_check.plugin", *x)
        for label, x in chosen.tests.items()
    ]
    report.races = [*first, *peers]
    with tempfile.TemporaryDirectory() as caches:
        for parts, share in zip((first, report.tests, peers), _ENDS):
            print(f"Running {len(parts)} parts. Their results go to {report.folder}", flush=True)
            run_in_waves(parts, start + share * ROUND_SECONDS, Path(caches))
    print(report, flush=True)
    return not any("problem" in x.facts or x.facts.get("parity") == "MISSED" for x in (*first, *report.tests))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("jobs", nargs="*", help="race only these, and run no tests")
    parser.add_argument("--round", choices=ROUNDS, help="run only this one")
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="gets a folder for each round")
    parser.add_argument("--small", action="store_true", help="try the check itself out, on tiny jobs")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(gpu_jobs.JOBS):
        parser.error(f"unknown jobs {sorted(unknown)}; choose from {gpu_jobs.JOBS}")
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA GPU, and torch finds none. `make test` uses a pretend one.")
    rounds = {f"round-{x}": ROUNDS[x] for x in ([arguments.round] if arguments.round else ROUNDS)}
    if arguments.jobs:
        rounds = {"jobs": Round(_races(arguments.jobs, "float32", *gpu_jobs.ROUTES), {})}
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "onnx")]
    host = [torch.cuda.get_device_name(), f"CUDA {torch.version.cuda}", *versions]
    heading = ", ".join([*host, f"nnf_trainer {nnf_trainer.__version__}"])
    passed, start = True, START
    for name, chosen in rounds.items():
        report = RoundReport(arguments.out.resolve(), name, heading)
        passed &= run(_small(chosen) if arguments.small else chosen, report, start)
        start = time.monotonic()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
