"""When the C++ compiler runs, what it is given, and waiting for it in the background."""

import gc
import os
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import labelled
from torch import nn

from nnf_trainer import Trainer, UnsupportedError
from nnf_trainer.backends import cpu
from nnf_trainer.backends.base import Options
from nnf_trainer.backends.cpu.compiler import Compiler
from nnf_trainer.graph import ops
from nnf_trainer.graph.ir import Graph, apply
from nnf_trainer.support.process import OWN_THREAD

CPU = torch.device("cpu")
X = ops.placeholder("x", (37,), torch.float32)


def finish_compiling():
    for thread in threading.enumerate():
        if thread.name == OWN_THREAD:
            thread.join()


@pytest.fixture
def sources(monkeypatch):
    """One for each run of the compiler."""

    def recording(self, source, library):
        found.append(source)
        build(self, source, library)

    finish_compiling()
    found, build = [], Compiler.build
    monkeypatch.setattr(Compiler, "build", recording)
    return found


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """With an empty cache, the compiler starts only once this is set."""

    def waiting(*arguments):
        assert os.getpid() != parent or event.wait(60)
        build(*arguments)

    finish_compiling()
    event, build, parent = threading.Event(), Compiler.build, os.getpid()
    monkeypatch.setenv("NNF_TRAINER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Compiler, "build", waiting)
    yield event
    event.set()
    finish_compiling()


def built(y=X * 3 + 2, background=False):
    return cpu.build(Graph({"x": X}, {"y": y}), Options(CPU, fed=("x",), background=background))


def works(step):
    x = torch.randn(37)
    return torch.equal(step([x])[0], x * 3 + 2)


def test_new_rates_and_constants_run_no_compiler(sources):
    """The first step of each is verified against eager PyTorch."""

    def train(rate, slope, smoothing):
        model = nn.Sequential(nn.Linear(5, 32), nn.LeakyReLU(slope), nn.Dropout(rate), nn.Linear(32, 3))
        Trainer(model, nn.CrossEntropyLoss(label_smoothing=smoothing), strict=True)(*labelled())

    train(0.1, 0.01, 0.05)
    sources.clear()
    train(0.5, 0.2, 0.15)
    train(0.37, 0.3, 0.07)
    assert not sources


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_constants_are_exact_and_share_their_code(dtype, sources):
    extremes = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    special = [torch.inf, -torch.inf, torch.nan, 1e-44, 1 / 3] if dtype.is_floating_point else [-1, 2**53 + 1]
    x = torch.arange(37.0) - 5
    for value in (7, extremes.min, extremes.max, *special):
        (y,) = built(ops.where(X < 0, ops.full((), value, dtype), ops.cast(X, dtype)))([x])
        expected = torch.where(x < 0, torch.tensor(value, dtype=dtype), x.to(dtype))
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    assert len(sources) <= 1


def test_other_sizes_share_every_generated_function():
    def generated(rows, width):
        x, w = (ops.placeholder(*pair, torch.float32) for pair in (("x", (rows, 48)), ("w", (48, width))))
        y = apply("tanh", ops.matmul(x, w))
        outputs = {"y": y / ops.reduce("sum", y * y, [1]), "sums": ops.reduce("sum", y, [0])}
        step = cpu.build(Graph({"x": x, "w": w}, outputs), Options(CPU, fed=("x", "w")))
        a, b = torch.randn(rows, 48), torch.randn(48, width) / 7
        z = (a @ b).tanh()
        expected = [z / z.square().sum(1, keepdim=True), z.sum(0, keepdim=True)]
        torch.testing.assert_close(step([a, b]), expected, rtol=1e-4, atol=1e-4)
        return {function for function in step.manifest.image.functions if function.definition}

    assert generated(256, 320) == generated(384, 416)


def test_a_new_step_compiles_only_what_no_other_had(gate, sources):
    gate.set()
    first = apply("exp", X)
    built(first)
    built(apply("tanh", ops.reduce("sum", first, [0])))
    assert [source.count("extern") for source in sources] == [3, 1]


def test_a_change_of_flags_compiles_again(gate, sources, monkeypatch):
    gate.set()
    for command in ("c++", "c++ -DMARK", "c++"):
        monkeypatch.setenv("CXX", command)
        assert works(built())
    assert len(sources) == 2


def test_steps_in_the_background_share_one_run_and_wait_when_called(gate, sources):
    first, second = built(background=True), built(background=True)
    gate.set()
    assert works(second) and works(first)
    assert len(sources) == 1


def test_a_failure_in_the_background_is_raised_by_the_wait_and_does_not_last(gate, monkeypatch):
    def failing(*_):
        raise UnsupportedError("the C++ compiler failed")

    gate.set()
    with monkeypatch.context() as patch:
        patch.setattr(Compiler, "build", failing)
        step = built(background=True)
        with pytest.raises(UnsupportedError, match="compiler failed"):
            step.wait_until_built()
    assert works(step)


def test_an_interrupted_wait_can_be_taken_up_again(gate):
    step = built(background=True)
    interrupt = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        interrupt.start()
        step.wait_until_built()
    gate.set()
    assert works(step)


def test_a_dropped_step_leaves_only_its_entry_in_the_cache(gate, sources, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    built(background=True)
    gc.collect()
    gate.set()
    finish_compiling()
    assert not list(temporary.iterdir())
    assert works(built()) and len(sources) == 1


def test_a_child_that_is_forked_meanwhile_runs_the_step_too(gate):
    step = built(background=True)
    threading.Timer(0.05, gate.set).start()
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            os._exit(0 if works(step) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert works(step)


def test_preparing_never_raises(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    cpu.prepare()
    with pytest.raises(UnsupportedError, match="compiler was found"):
        Trainer(nn.Linear(5, 3), F.cross_entropy, strict=True)(*labelled())
