"""At full size, no job needs more memory than in eager PyTorch, nor many copies, nor a wait of ours."""

import functools

import pytest
import torch

pytest.importorskip("triton")

import footprints
from cuda_helpers import CUDA, counts_calls
from torch import nn

from benchmarks import gpu_jobs, text, workloads

pytestmark = [pytest.mark.cuda, counts_calls]

MOST_COPIES = 20
SLACK = 4 << 20  # bytes, for verification's own buffers and a pool's first two segments
SHORTFALLS = {("rnn", "back end"): 10 << 20}  # the slack of the one job that docs/cuda.md excepts
QUICK = {("lenet", False), ("supervised", True)}


def assert_is_within(ours, eager, slack=SLACK):
    assert ours.first_peak <= 1.25 * eager.first_peak + slack
    assert ours.later_peak <= eager.later_peak + slack
    assert ours.copies <= MOST_COPIES
    assert ours.waits <= eager.waits


@pytest.mark.parametrize(
    ("name", "halved", "route"),
    [
        pytest.param(name, halved, route, marks=[] if (name, halved) in QUICK else pytest.mark.slow)
        for name in gpu_jobs.JOBS
        for halved in (False, True)
        for route in gpu_jobs.routes_of(name)
    ],
)
def test_a_job(name, halved, route):
    ours = footprints.of_job(name, route, halved)
    assert_is_within(ours, in_eager(name, halved), SHORTFALLS.get((name, route), SLACK))


@functools.cache
def in_eager(name, halved):
    return footprints.of_job(name, "eager", halved)


def long_encoder():
    layers = [nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(3)]
    return nn.Sequential(*layers), nn.MSELoss(), [torch.empty(8, 1536, 512, device=CUDA) for _ in range(2)]


def gpt2_small():
    transformers = pytest.importorskip("transformers")
    with torch.device(CUDA):
        net, ids = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), torch.ones(8, 1024)
    return text.Loss(net.train()), None, [ids.long() for _ in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("route", gpu_jobs.ROUTES)
@pytest.mark.parametrize("build", [long_encoder, gpt2_small])
def test_long_attention_with_dropout(build, route):
    def step_by(route):
        model, loss, batch = build()
        job = workloads.Workload(model.to(CUDA), loss, torch.optim.AdamW(model.parameters()), tuple(batch))
        return gpu_jobs.step_of(job, route, halved=True)

    ours, eager = (footprints.footprint(functools.partial(step_by, x)) for x in (route, "eager"))
    print(ours, eager)
    assert_is_within(ours, eager)
    assert ours.copied_bytes < 64 << 20
