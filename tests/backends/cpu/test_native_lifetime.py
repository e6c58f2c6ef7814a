"""What a compiled step takes from the process, and gives back: threads, and its library."""

import gc
import os
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, labelled, mlp

from nnf_trainer.backends import cpu
from nnf_trainer.backends.base import Options
from nnf_trainer.backends.cpu import openmp, source
from nnf_trainer.graph import ops
from nnf_trainer.graph.ir import Graph, Slot

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's /proc")
X = ops.placeholder("x", (64, 64), torch.float32)


@pytest.fixture(autouse=True)
def two_of_five_threads(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NNF_TRAINER_CACHE", str(tmp_path_factory.getbasetemp() / "lifetime"))
    monkeypatch.setattr(source, "useful_threads", lambda program, most: min(2, most))
    monkeypatch.setattr(openmp, "core_count", lambda: 5)
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    yield
    torch.set_num_threads(before)


def built(y=None):
    y = ops.matmul(X, ops.matmul(X, X)) if y is None else y
    return cpu.build(Graph({"x": X}, {"y": y}), Options(torch.device("cpu"), fed=("x",)))


def loaded_libraries():
    gc.collect()
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    return {line.split(maxsplit=5)[-1] for line in lines if os.environ["NNF_TRAINER_CACHE"] in line}


def test_no_thread_is_made_again_between_steps_and_torch_ops():
    def threads_after_a_step():
        step([x])
        large.add_(1)
        return set(os.listdir("/proc/self/task"))

    step, x, large = built(), torch.randn(64, 64), torch.zeros(1 << 18)
    first = threads_after_a_step()
    assert (step._source.threads, step._pool.size) == (2, 5)
    assert all(threads_after_a_step() <= first for _ in range(10))


def test_results_do_not_depend_on_how_many_threads_torch_has_by_now():
    step, x = built(), torch.randn(64, 64) / 8
    (first,) = step([x])
    torch.testing.assert_close(first, x @ (x @ x))
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        assert torch.equal(step([x])[0], first)


def test_with_more_threads_than_cores_only_a_small_step_runs_alone(monkeypatch):
    assert [openmp.pool_size(useful) for useful in (2, 5)] == [5, 5]
    monkeypatch.setattr(openmp, "core_count", lambda: 4)
    assert [openmp.pool_size(useful) for useful in (2, 5)] == [1, 5]


def test_a_torch_without_openmp_gets_one_thread(monkeypatch):
    monkeypatch.setattr(openmp, "_runtime", lambda: None)
    step, x = built(), torch.randn(64, 64) / 8
    assert step._source.threads == 1
    torch.testing.assert_close(step([x])[0], x @ (x @ x))


def test_a_library_goes_with_the_last_trainer_that_uses_it():
    first, second = (Twins(mlp(5, 3), F.cross_entropy).train(*labelled()) for _ in range(2))
    shared = loaded_libraries()
    first.trainer.explain(*labelled())  # which loads them once more for a moment
    del first
    assert shared and loaded_libraries() == shared
    second.train(*labelled())
    del second
    assert not loaded_libraries()
    Twins(mlp(5, 3), F.cross_entropy).train(*labelled())


def test_a_library_stays_while_a_call_is_in_it():
    def paused(x):
        inside.set()
        assert dropped.wait(60)
        return x.clone()

    inside, dropped, results = threading.Event(), threading.Event(), []
    (middle,) = ops.call(paused, [X + 1], [(X.shape, X.dtype)], (Slot(0),))
    steps = [built(middle * 2)]
    thread = threading.Thread(target=lambda: results.extend(steps.pop()([torch.ones(64, 64)])))
    thread.start()
    assert inside.wait(60)
    during = loaded_libraries()
    dropped.set()
    thread.join()
    assert during
    assert results[0].eq(4).all()
    assert not loaded_libraries()


def test_a_forked_child_unloads_only_its_own_copy():
    step, x = built(), torch.randn(64, 64)
    (expected,) = step([x])
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)  # as a loader's worker does
            agrees = torch.equal(step([x])[0], expected)
            del step
            os._exit(0 if agrees and not loaded_libraries() else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(step([x])[0], expected)
