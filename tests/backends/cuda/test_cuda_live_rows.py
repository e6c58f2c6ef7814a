"""The plan that gathers the live rows, whose kernels read on the device where to stop."""

import itertools

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import pretend_gpu
from cuda_helpers import CUDA, compile_for, counts_calls, cuda_back_end, to_cuda
from helpers import Twins
from padded_text import Net, at_any_size, awkward_batches, cases  # noqa: F401
from torch import nn

from nnf_trainer import Trainer
from nnf_trainer.backends.cuda import tuning
from nnf_trainer.backends.cuda.launches import launches_of
from nnf_trainer.backends.cuda.planning import Plan

pytestmark = pytest.mark.cuda
SKIPPING = Plan(skips_rows=True, largest_matmul=0)


def matmuls(step):
    kernels = [task.kernel for launch in launches_of(step.runner.layout.stages) for task in launch.tasks]
    return [x for x in kernels if x.operands]


def with_labels(count):
    labels = torch.randint(24, (70,)).masked_fill(torch.randperm(70) >= count, -100)
    return to_cuda([torch.randn(70, 20), labels])


def mlp(dtype=torch.float32):
    return nn.Sequential(nn.Linear(20, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 24)).to(CUDA, dtype)


@pytest.mark.parametrize(("masking", "head"), cases([], [("keys", "mean"), ("lowest", "logits")]))
def test_awkward_batches_follow_eager(masking, head):
    with torch.device(CUDA), cuda_back_end(SKIPPING) as built:
        twins = Twins(Net(masking, head, depth=1).eval(), rtol=2e-4, atol=2e-5, device=CUDA)
        for batch in itertools.islice(awkward_batches(), 0, None, 2):
            twins.step(*batch)
    assert any(x.limit for x in matmuls(built[-1]))


@pytest.mark.parametrize("dtype", cases([(torch.float32,)], [(torch.float32,), (torch.float64,)]))
def test_ignored_labels_are_skipped(dtype):
    """Matmuls in float64 are reductions, which must stop just as exactly."""
    with cuda_back_end(SKIPPING) as built:
        twins = Twins(mlp(dtype), F.cross_entropy, device=CUDA)
        for count in (70, 17, 0):
            x, labels = with_labels(count)
            twins.step(x.to(dtype), labels)
    assert all(x.limit for x in matmuls(built[-1]))
    assert len(matmuls(built[-1])) == (5 if dtype == torch.float32 else 0)


@counts_calls
def test_it_never_waits_for_the_count():
    with cuda_back_end(SKIPPING):
        trainer = Trainer(mlp(), F.cross_entropy, strict=True)
        batches = [with_labels(count) for count in (70, 30, 20, 10)]
        for batch in batches[:-1]:
            trainer(*batch)
        with pretend_gpu.counting() as counts:
            trainer(*batches[-1])
    assert not counts["waits"]


@pytest.mark.slow
def test_the_tuner_takes_it_if_it_is_faster(monkeypatch, tmp_path):
    def seconds(runner, tensors):
        return 1.0 if any(x.limit for x in runner.layout.program.steps if x.kind == "matmul") else 2.0

    monkeypatch.setenv("NNF_TRAINER_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "PLAIN", Plan(persistent=False, wavefront=False, largest_matmul=0))
    monkeypatch.setattr(tuning, "_seconds", seconds)
    monkeypatch.setattr(tuning.Tuner, "_break_even", lambda *_: 1)
    with cuda_back_end(None) as built:
        twins = Twins(mlp(), F.cross_entropy, device=CUDA)
        for count in (70, 30, 20, 10):
            twins.step(*with_labels(count))
    assert matmuls(built[-1]) and all(x.limit for x in matmuls(built[-1]))


@pytest.mark.slow
def test_its_kernels_compile_in_half_precision():
    with cuda_back_end(SKIPPING) as built, torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        Twins(mlp(), F.cross_entropy, rtol=2e-2, atol=4e-3, device=CUDA).step(*with_labels(17))
    assert len(matmuls(built[-1])) == 5 and all(x.limit for x in matmuls(built[-1]))
    compile_for(built[-1].runner.layout, 80)
