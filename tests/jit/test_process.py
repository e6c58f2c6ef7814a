"""A Trainer among signals, threads and forked workers, and over a long run."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp
from torch.utils.data import DataLoader, TensorDataset

from nnf_trainer import Trainer
from nnf_trainer.support import notices

STEP_FILES = (
    "runtime.py",
    "optimizer.py",
    "reference.py",
    "executable.py",
    "jit/function.py",
    "training/steps.py",
    "update.py",
    "gradients.py",
    "eager.py",
    "adadelta.py",
)


def interrupted_at(position, function):
    """Sends SIGINT at the `position`-th line that `function` runs of a step. False if it has fewer."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.endswith(STEP_FILES):
            return None
        lines += event == "line"
        if lines == position and event == "line":
            signal.raise_signal(signal.SIGINT)
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(outer)
    assert lines < position, "the interrupt was lost"
    return False


@pytest.mark.parametrize(
    ("engine", "optimizer"),
    [("native", torch.optim.Adam), ("reference", torch.optim.Adam), ("reference", torch.optim.Adadelta)],
)
def test_ctrl_c_leaves_a_step_boundary(engine, optimizer):
    pair, batch = Twins(mlp(), F.cross_entropy, optimizer, engine=engine), labelled()
    pair.train(*batch, steps=2)
    state, position = pair.optimizer.state[pair.model[0].weight], 1
    while True:
        before = state["step"].item()
        interrupted = interrupted_at(position, lambda: pair.trainer(*batch))
        if state["step"] > before:
            pair.eager_step(*batch)
        pair.assert_same_state()
        if not interrupted:
            break
        position += 1 if engine == "native" else 5
    assert position > 10
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_during_the_first_step_keeps_new_optimizer_state():
    pair, batch = Twins(mlp(), F.cross_entropy, torch.optim.Adam), labelled()
    pair.trainer.check(*batch)
    (step,) = pair.trainer._main.programs()
    step.is_verified, executable = True, step.executable

    def interrupting(fed):
        results = executable(fed)
        signal.raise_signal(signal.SIGINT)
        return results

    step.executable = interrupting
    with pytest.raises(KeyboardInterrupt):
        pair.trainer(*batch)
    pair.eager_step(*batch)
    pair.assert_same_state()


def test_two_trainers_in_two_threads():
    def train(pair, batches):
        barrier.wait()
        for batch in batches:
            pair.step(*batch)

    pairs = [Twins(mlp(5, width, 3), F.cross_entropy, torch.optim.Adam) for width in (7, 9)]
    barrier = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, pairs, [[labelled() for _ in range(30)] for _ in pairs]))


def test_threads_that_share_a_trainer_take_turns():
    def train(_):
        barrier.wait()
        for _ in range(10):
            pair.trainer(*batch)

    pair, batch = Twins(mlp(), F.cross_entropy, torch.optim.Adam), labelled()
    barrier = threading.Barrier(4, timeout=60)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))
    for _ in range(40):
        pair.eager_step(*batch)
    pair.assert_same_state()
    assert compilations(pair.trainer) == 1


def test_one_trainer_predicts_from_two_threads():
    trainer, inputs = Trainer(mlp(), strict=True), torch.randn(400, 4, 5)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(
            torch.stack(list(pool.map(trainer.predict, inputs))), trainer.model(inputs)
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_loader_workers():
    pair = Twins(mlp(), F.cross_entropy, torch.optim.Adam)
    loader = DataLoader(
        TensorDataset(*labelled(12)), 4, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    for _ in range(2):  # the second fork is of a process that has run generated code
        for batch in loader:
            pair.step(*batch)


def growth_over_100_000_steps():
    def resident_after(steps):
        for step in range(steps):
            trainer.optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step // 10)
            trainer(*batch)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    model, batch = mlp(), labelled()
    trainer = Trainer(model, F.cross_entropy, optimizer=torch.optim.Adam(model.parameters()), strict=True)
    before = resident_after(2_000)
    return resident_after(100_000) - before


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")
def test_memory_is_flat_over_100_000_steps():
    """In a new process, where nothing that other tests left behind can move the resident size."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(growth_over_100_000_steps) < 1 << 20


def test_a_slow_compilation_says_so_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(notices, "PATIENCE", 0.0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    deadline, shown = time.monotonic() + 30, ""
    with notices.announced_if_slow("compiling"):
        while not shown and time.monotonic() < deadline:
            time.sleep(0.01)
            shown = capsys.readouterr().err
    assert shown.startswith("compiling")
