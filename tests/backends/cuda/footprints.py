"""What a job allocates, copies and waits for on the pretend GPU, where its values are skipped."""

import contextlib
import gc
import math
from typing import NamedTuple
from unittest import mock

import pretend_gpu
import torch

from benchmarks import gpu_jobs
from nnf_trainer.jit.verification import comparison
from nnf_trainer.jit.verification.schedule import Retries

FIRST_STEPS, LATER_STEPS = 9, 4  # each phase of a job that updates on every fourth call comes twice at first


class Footprint(NamedTuple):
    first_peak: int  # bytes
    later_peak: int
    copies: float  # in a later step
    waits: float
    copied_bytes: float
    replays: float


def _idle_in_pools():
    """A graph's temporaries count as free between replays, though nothing else can have them."""
    segments = [x for x in torch.cuda.memory_snapshot() if x["segment_pool_id"] != (0, 0)]
    return sum(x["total_size"] - x["allocated_size"] for x in segments)


def _held(statistic="current"):
    """As it was asked for. How the allocator rounds a block depends on all that came before."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]


def _peak(step, count):
    peak = 0
    for _ in range(count):
        torch.cuda.reset_peak_memory_stats()
        with pretend_gpu.counting() as counts:
            step()
        idle = _idle_in_pools()  # during a capture, the pool's memory counts as held already
        peak = max(peak, _held("peak") + (0 if counts["captures"] else idle), _held() + idle)
    return peak


@contextlib.contextmanager
def _without_values():
    """Every read gives zero, with which a distribution's checks would fail, and verification never end.

    Here that takes its longer way, which half precision often needs: one more eager run, on nudged inputs.
    """
    with (
        pretend_gpu.skipping_values(),
        mock.patch.object(torch.distributions.Distribution, "_validate_args", False),
        mock.patch.object(Retries, "wait_after", lambda *_: math.inf),
        mock.patch.object(comparison._Noise, "note", lambda noise, gap: setattr(noise, "error", 1.0)),
        mock.patch.object(comparison, "_is_explained", lambda gap, noise, precision: noise.error > 0),
    ):
        yield


def footprint(make_step):
    """Of a job that has the GPU to itself."""
    torch.compiler.reset()
    while gc.collect():
        pass
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = _held() + _idle_in_pools()
    with _without_values():
        step = make_step()
        first = _peak(step, FIRST_STEPS)
        gc.collect()  # Dynamo's trace leaves cycles that hold the first call's tensors
        with pretend_gpu.counting() as counts:
            later = _peak(step, LATER_STEPS)
    each = (counts[name] / LATER_STEPS for name in ("copies", "waits", "copied bytes", "replays"))
    return Footprint(first - others, later - others, *each)


def of_job(name, route, halved):
    return footprint(lambda: gpu_jobs.prepared(name, route, halved))
