"""Tracing leaves other threads, forks, imports and signals alone, and guards cost what was read."""

import collections
import gc
import logging
import math
import os
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from guards.watching import Remembered, traced
from helpers import compilations
from test_trust import Box, trainer_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import nnf_trainer
from nnf_trainer import FallbackWarning, UnsupportedError
from nnf_trainer.guards.guard import Guard
from nnf_trainer.guards.watch import Watch


@pytest.fixture
def meanwhile(monkeypatch):
    """Has another thread call a function in the middle of each trace, where the objective makes a tensor."""
    from nnf_trainer.frontend.tracing.tracer import Tracer

    def arrange(function):
        record = Tracer._record

        def interrupted(self, op, *arguments):
            if op is torch.ops.aten.eye.default:
                thread = threading.Thread(target=function)
                thread.start(), thread.join()
            return record(self, op, *arguments)

        monkeypatch.setattr(Tracer, "_record", interrupted)

    done = threading.Event()
    threading.Thread(target=done.wait).start()
    yield arrange
    done.set()


def test_what_another_thread_writes_meanwhile_stays(meanwhile):
    agent, sent = nn.Identity(), []
    agent.frames, agent.epsilon, agent.calls = 0, 1.0, 0
    agent.replay, agent.recent, agent.table = [], collections.deque([0]), {"lr": 1.0, "n": 0}
    agent.pixels = np.zeros(3)

    def act():
        sent.append(1)
        agent.frames += 1
        agent.epsilon += 1
        agent.table["n"] += 1
        agent.pixels[0] += 1
        agent.replay.append(1), agent.recent.append(1)
        setattr(agent, f"note_{len(sent)}", 1)

    def read():
        agent.calls += 1
        sizes = len(agent.replay) + sum(agent.recent) + agent.pixels[0] + agent.pixels.shape[0]
        return (agent.epsilon * agent.table["lr"] + sizes) * agent(torch.eye(1)).sum()

    meanwhile(act)
    trainer_of(read, strict=True, verify=False)()
    counts = agent.frames, agent.epsilon - 1, agent.table["n"], agent.pixels[0], len(agent.replay)
    assert {*counts, sum(agent.recent), sum(name.startswith("note") for name in vars(agent))} == {len(sent)}
    assert agent.calls == 1


def test_another_thread_takes_a_symbolic_number_for_its_value(meanwhile):
    box, seen = Box(rate=1.0), []
    remembered = Remembered(lambda: (box.rate * 2, torch.eye(1))[0], moves=True)
    meanwhile(lambda: seen.append((f"{box.rate:.1f}", box.rate > 2, math.exp(box.rate - box.rate))))
    for box.rate in (2.0, 3.0, 4.0):
        assert remembered() == 2 * box.rate
    assert (seen, remembered.traces) == ([("2.0", False, 1.0)], 2)


def test_another_threads_messages_go_out(meanwhile, caplog):
    logger = logging.getLogger("threads")
    meanwhile(lambda: (logger.warning("theirs"), warnings.warn("theirs", stacklevel=1)))

    def read():
        logger.warning("ours")
        return torch.ones(2).unique().sum() + torch.rand(2).unique().sum() + torch.eye(1).sum()

    with pytest.warns(UserWarning, match="theirs"):
        assert isinstance(traced(read).outcome, UnsupportedError)
    assert set(caplog.messages) == {"theirs"} and not logger.filters


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_inherits_nothing_of_another_threads_trace(monkeypatch):
    from nnf_trainer.frontend.tracing.tracer import Tracer

    record, inside, forked = Tracer._record, threading.Event(), threading.Event()

    def slow(self, *arguments):
        if not inside.is_set():
            inside.set(), forked.wait(0.3)
        return record(self, *arguments)

    monkeypatch.setattr(Tracer, "_record", slow)
    thread = threading.Thread(target=trainer_of(lambda k: math.exp(k) * len([k])), args=(1.0,))
    thread.start(), inside.wait()
    if not (child := os.fork()):
        os._exit(not (gc.isenabled() and type(math.exp) is type(abs) and "len" not in globals()))
    forked.set(), thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_is_handled_outside_the_trace(number, monkeypatch):
    from nnf_trainer.frontend.tracing.tracer import Tracer

    box, record, seen = Box(last=None), Tracer._record, []

    def handler(*_):
        seen.append((type(torch.ones(1)), box.last))
        raise KeyboardInterrupt

    def signalled(self, *arguments):
        monkeypatch.setattr(Tracer, "_record", record)
        signal.raise_signal(number)
        return record(self, *arguments)

    def read():
        box.last = torch.ones(1)
        return box.last.sum()

    monkeypatch.setattr(Tracer, "_record", signalled)
    trainer, before = trainer_of(read, strict=True), signal.signal(number, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer()
    finally:
        signal.signal(number, before)
    assert seen == [(torch.Tensor, None)] and trainer() == 1


@pytest.mark.parametrize(
    "statement", ["from late import TABLE", "TABLE = importlib.import_module('late').TABLE"]
)
def test_a_module_that_the_objective_imports_runs_for_real(statement, tmp_path, monkeypatch):
    source = "import host, torch\nTABLE = torch.tensor([1.0, 2.0]) * 2\nhost.REGISTRY['late'] = 1\n"
    (tmp_path / "late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "host", host := type(sys)("host"))
    body = f"list(REGISTRY); {statement}; return TABLE.sum()"
    exec(f"import importlib\nREGISTRY = {{}}\ndef read(): {body}", vars(host))
    try:
        trainer = trainer_of(host.read, strict=True)
        assert (trainer(), type(sys.modules["late"].TABLE), host.REGISTRY) == (6, torch.Tensor, {"late": 1})
        sys.modules["late"].TABLE = torch.ones(3)
        assert trainer() == 3
    finally:
        del sys.modules["late"]


def test_a_debugger_is_put_back():
    def debugger(*_):
        pass

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        trainer_of(lambda: 1.0)()
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)


class Dataset:
    def __init__(self, rows):
        self.rows, self.position = rows, 3

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def some_rows(data):
    total, rows = 0, data.rows
    for i in range(3):
        total += data.rows[i + 2][0] / len(rows)
    return total


def containers():
    yield from (np.ones((50_000, 4)), [[1.0, 1.0] for _ in range(50_000)], {i: [1.0] for i in range(50_000)})


@pytest.mark.parametrize("rows", list(containers()), ids=type)
@pytest.mark.parametrize(
    "read",
    [
        len,
        lambda data: data[3][0],
        lambda data: data.rows[data.position][0] + (data.rows is not None),
        some_rows,
    ],
)
def test_a_guard_costs_in_proportion_to_what_was_read(read, rows):
    data = Dataset(rows)
    remembered = Remembered(lambda: float(read(data)))
    assert sum(fact.cost() for fact in remembered.traced.facts) < 200
    rows[40][0] += 1
    assert (remembered(), remembered.traces) == (read(data), 1)
    rows[3][0] += 1
    assert remembered() == read(data)


@pytest.mark.parametrize("members", [set(range(50_000)), dict.fromkeys(range(50_000), 1)], ids=type)
def test_a_search_guards_one_key(members):
    facts = traced(lambda key=-1: (key in members) + (5 in members)).facts
    guard = Guard(facts)
    members.update({-2: 1})
    assert sum(fact.cost() for fact in facts) < 200 and guard.broken() is None
    members.update({-1: 1})
    assert guard.broken() is not None


def test_a_branch_that_is_not_taken_is_neither_guarded_nor_refused():
    box = Box(verbose=False, file=sys.stderr, scale=1.0)

    def read():
        if box.verbose:
            box.file.write(str(box.scale))
        return 1.0

    trainer = trainer_of(read, strict=True)
    for box.scale in (1.0, 2.0):
        trainer()
    assert compilations(trainer) == 1


def test_a_guard_that_would_outweigh_the_step_gives_way_to_eager():
    rows = np.ones((50_000, 64))
    trainer = trainer_of(lambda: float(np.take(rows, 3)))
    with pytest.warns(FallbackWarning, match="any part of rows"):
        assert trainer() == 1
    rows[0, 3] = 2
    assert trainer() == 2


def test_compiling_does_not_rewind_another_threads_draws(meanwhile):
    drawn = []

    def draw():
        drawn.append(torch.rand(()).item())

    def read():
        return torch.eye(1).sum()

    meanwhile(draw)
    trainer_of(read, strict=True)()
    draw()
    assert len(set(drawn)) == len(drawn) > 1


class Position:
    def __init__(self, state):
        self.state = state

    def __index__(self):
        return self.state.where


class Scaling(TorchDispatchMode):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {}) * (self.state.where + 1)


@pytest.mark.parametrize("through", ["an index", "a size", "a dispatch mode"])
def test_users_code_that_torch_calls_from_c_is_watched(through):
    state = Box(where=0)

    def read():
        if through == "an index":
            return torch.arange(1.0, 4.0).select(0, Position(state))
        if through == "a size":
            return torch.ones(4).narrow(0, 0, Position(state)).sum() + 1
        with torch.no_grad(), Scaling(state):
            return torch.ones(())

    trainer = trainer_of(read)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        for state.where in (0, 1, 2):
            assert trainer() == state.where + 1


def test_a_trace_that_loses_its_hooks_is_refused(monkeypatch):
    monkeypatch.setattr(Watch, "_line", lambda watch, frame: sys.settrace(None))
    step = nnf_trainer.compile(lambda x: x + 1, strict=True)
    step(torch.ones(2))
    with pytest.raises(UnsupportedError, match="hook was lost"):
        step(torch.ones(2))
