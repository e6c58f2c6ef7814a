"""Runs the scenarios of ranks.py on loopback gloo. One launch serves them all, since starting is slow."""

import os
import subprocess
import sys
from pathlib import Path

import pretend_gpu
import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ROOT = Path(__file__).parents[2]
PATHS = filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(PATHS), "GLOO_SOCKET_IFNAME": LOOPBACK}
SCENARIOS = [
    "parity",
    "accumulation",
    "several_optimizers",
    "unused_parameters",
    "gradients_that_are_equal_or_constant",
    "one_rank_falls_back",
    "one_rank_meets_bad_input",
    "a_backward_fails",
    "an_update_fails",
    "a_closure_fails",
    "a_metric_fails",
    "a_loader_fails",
    "sparse_gradients",
    "one_rank_alone",
    "refusals",
    "wrapper_inside_a_callable",
    "step_functions",
    "changing_sizes_and_branches",
    "backend_under_ddp",
    "backend_under_fsdp2",
    "dead_rank",
]


def launch(folder, size, scenarios):
    """What each rank printed."""
    tests = Path(__file__).parent
    logs, ranks = [folder / f"{rank}.log" for rank in range(size)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, tests / "ranks.py", str(rank), str(size), folder / "store", *scenarios]
            with log.open("w") as file:
                ranks.append(
                    subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | ENVIRONMENT)
                )
        for process in ranks:
            process.wait(timeout=280)
    finally:
        for process in ranks:
            process.kill()
    return [log.read_text() for log in logs]


def assert_passed(logs, scenario):
    assert all(f"passed {scenario}\n" in log for log in logs), "\n\n".join(logs)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("ranks"), 2, SCENARIOS)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_ranks(two_ranks, scenario):
    assert_passed(two_ranks, scenario)


@pytest.mark.parametrize("scenarios", [SCENARIOS[:2], pytest.param(SCENARIOS, marks=pytest.mark.slow)])
def test_three_ranks(tmp_path, scenarios):
    assert_passed(launch(tmp_path, 3, scenarios), scenarios[-1])


@pytest.mark.cuda
@pytest.mark.slow
def test_two_ranks_on_cuda(tmp_path):
    assert_passed(launch(tmp_path, 2, ["as_on_cuda"]), "as_on_cuda")


@pytest.mark.cuda
@pytest.mark.skipif(pretend_gpu.IS_ACTIVE, reason="the pretend GPU has no NCCL")
def test_one_nccl_rank_trains_and_exits():
    assert accuracy_of_the_example(ranks=1) > 90


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    assert accuracy_of_the_example(ranks=2) > 90


def accuracy_of_the_example(ranks):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, *loopback, ROOT / "examples" / "data_parallel.py", "--steps=300"]
    result = subprocess.run(
        command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=280
    )
    assert result.returncode == 0, result.stderr
    return float(result.stdout.split("accuracy: ")[-1].strip("%\n"))
