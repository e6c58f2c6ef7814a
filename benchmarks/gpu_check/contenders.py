"""One contender on one job, as a process of its own. It prints each fact as soon as it has it."""

import inspect
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

import nnf_trainer
from nnf_trainer.backends import cuda_costs
from nnf_trainer.support.trees import flatten

from .. import gpu_jobs
from ..gpu_jobs import Step
from ..steps import STEPS
from .parts import FACT, READY

FIRST_STEPS = 5
_ROUNDS, _SECONDS_A_ROUND = 5, 0.1


def _with_fused_optimizer(name: str, capturable: bool = False) -> Any:
    job = gpu_jobs.workload(name)
    kind, options = type(job.optimizer), {**job.optimizer.defaults, "fused": True, "capturable": capturable}
    accepted = {key: x for key, x in options.items() if key in inspect.signature(kind).parameters}
    job.optimizer = kind(job.optimizer.param_groups[0]["params"], **accepted)
    return job


def eager(name: str, halved: bool) -> Step:
    if name in STEPS:
        return gpu_jobs.prepared(name, "eager", halved)
    return gpu_jobs.step_of(_with_fused_optimizer(name), "eager", halved)


def tuned(name: str, halved: bool) -> Step:
    """Ours, as a long job has it: with the fastest plan."""
    cuda_costs.COMPILING_A_KERNEL = 1e-12  # so that a search pays after one step
    return gpu_jobs.prepared(name, gpu_jobs.routes_of(name)[0], halved)


def reduce_overhead(name: str, halved: bool) -> Step:
    if name in STEPS:
        step, batch = gpu_jobs.whole_step(name, halved)
        step = torch.compile(step, mode="reduce-overhead")
    else:
        job = _with_fused_optimizer(name)
        loss = torch.compile(gpu_jobs.loss_of(job), mode="reduce-overhead")
        step, batch = gpu_jobs.training_step(loss, job.optimizer, halved), job.batch

    def marked() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return step(*batch)

    return marked


def captured(name: str, halved: bool) -> Step:
    """torch.compile and a fused optimizer, captured whole by hand. Like us, it copies its batch in."""
    job = _with_fused_optimizer(name, capturable=True)
    static = [x.clone() for x in job.batch]
    step = gpu_jobs.training_step(torch.compile(gpu_jobs.loss_of(job)), job.optimizer, halved)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(*static)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        loss = step(*static)

    def replay(keep: object = step) -> object:  # `step` holds the tensors that the graph points at
        for target, source in zip(static, job.batch):
            target.copy_(source)
        graph.replay()
        return loss

    return replay


OTHERS: dict[str, Callable[[str, bool], Step]] = {
    "eager": eager,
    "tuned": tuned,
    "captured": captured,
    "reduce-overhead": reduce_overhead,
}


def say(**facts: object) -> None:
    print(FACT + json.dumps(facts), flush=True)


def _seconds(step: Step, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def _started(step: Step) -> Step:
    """The slowest of the first steps is the one that compiles, which need not be the very first."""
    slowest = max(_seconds(step, 1) for _ in range(FIRST_STEPS - 1))
    loss = next(x for x in flatten(step())[0] if isinstance(x, torch.Tensor | float))
    say(first_step=slowest, first_peak=torch.cuda.max_memory_reserved(), loss=float(loss))
    return step


def _ours(name: str, route: str, halved: bool) -> Step:
    """Verification compares every gradient with eager PyTorch's. A program that fails it is still timed."""
    try:
        step = _started(gpu_jobs.prepared(name, route, halved))
    except nnf_trainer.UnsupportedError:
        if route == "back end":  # which cannot do without verification
            raise
        traceback.print_exc()
    else:
        say(parity="ok")
        return step
    say(parity="MISSED")
    return _started(gpu_jobs.prepared(name, route, halved, verify=False))


def contend(name: str, contender: str, halved: bool) -> None:
    """Prepares, waits for its turn, and times a step."""
    is_ours = contender in gpu_jobs.ROUTES
    step = _ours(name, contender, halved) if is_ours else _started(OTHERS[contender](name, halved))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    _seconds(step, 4)
    say(later_peak=torch.cuda.max_memory_reserved())
    print(READY, flush=True)
    sys.stdin.readline()
    say(step=(roughly := _seconds(step, 1)))
    if roughly < _SECONDS_A_ROUND * _ROUNDS:
        count = max(1, int(_SECONDS_A_ROUND / roughly))
        say(step=statistics.median(_seconds(step, count) for _ in range(_ROUNDS)))


if __name__ == "__main__":
    job, contender, precision = sys.argv[1:]
    contend(job, contender, precision == "bfloat16")
