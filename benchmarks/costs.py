"""What a compiled step costs besides its time: compiling at scale, and memory."""

import concurrent.futures
import ctypes
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import nn

from nnf_trainer import Trainer

from . import contenders, varying
from .field import MODELS
from .timing import Step, duration, peak_resident_bytes, print_table
from .torch_steps import objective
from .workloads import CharModel, GatedCell, RowReader, Workload, next_token_loss

Build = Callable[[], Workload]
_BATCHES = 600


def _first_step(build: Build, contender: Callable[[Workload], Step], caches: str) -> tuple[float, int]:
    for variable in ("NNF_TRAINER_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"):
        os.environ[variable] = caches
    tempfile.tempdir = caches
    workload = build()
    before, start = peak_resident_bytes(), time.perf_counter()
    contender(workload)()
    return time.perf_counter() - start, peak_resident_bytes() - before


def _in_new_process(build: Build, contender: Callable[[Workload], Step], caches: str) -> tuple[float, int]:
    """The seconds from a built model to the end of its first step, and the bytes that the process grew by."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_step, build, contender, caches).result()


def _recurrent(length: int) -> Workload:
    model = RowReader(GatedCell, 2, 32)
    batch = (torch.randn(16, 1, length, 28), torch.randint(10, (16,)))
    return Workload(model, F.nll_loss, torch.optim.SGD(model.parameters(), lr=0.01), batch)


def _transformer(layers: int) -> Workload:
    model = CharModel(65, 64, 128, 4, layers)
    return Workload(
        model, next_token_loss, torch.optim.AdamW(model.parameters()), tuple(torch.randint(65, (2, 12, 64)))
    )


def _many_tensors(count: int) -> Workload:
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count // 2)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)  # so that the gradient reaches the first layer
    return Workload(model, F.mse_loss, torch.optim.SGD(model.parameters()), tuple(torch.randn(2, 4, 8)))


def scaling() -> None:
    def row(label: str, build: Callable[[int], Workload], size: int) -> list[str]:
        with tempfile.TemporaryDirectory() as caches:
            seconds, grown = _in_new_process(functools.partial(build, size), contenders.ours, caches)
        return [label.format(size), duration(seconds), _megabytes(grown)]

    cases = [("lstm_small, {} steps", _recurrent, n) for n in (28, 280)]
    cases += [("{} parameter tensors", _many_tensors, n) for n in (500, 5000)]
    cases += [("char_gpt, {} layers", _transformer, n) for n in (4, 40)]
    print_table(
        "Compilation at ten times the size",
        ["model", "first step", "process growth"],
        (row(*x) for x in cases),
    )


def _peak_allocation(step: Step) -> int:
    """Sees tensors only, and not what MKL and oneDNN allocate for themselves."""
    os.environ["KINETO_LOG_LEVEL"] = "6"
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda x: x.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def _heap_bytes() -> int:
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _HeapInfo
    info = mallinfo()
    return info.used + info.mapped


def _heap_as_backward_starts(w: Workload) -> int:
    """No more than eager's peak. Unlike `_peak_allocation`, it counts the nodes of autograd's graph."""
    before, during = _heap_bytes(), []
    loss = objective(w)(*w.batch)
    loss.register_hook(lambda _: during.append(_heap_bytes()))
    loss.backward()
    return during[0] - before


def _megabytes(count: int) -> str:
    return f"{count / 1e6:.3g} MB" if count < 1e9 else f"{count / 1e9:.3g} GB"


def memory(names: Sequence[str]) -> None:
    def row(name: str) -> list[str]:
        w = MODELS[name]()
        step = contenders.eager(w)
        step()
        w.optimizer.zero_grad()
        tensors = _peak_allocation(step)
        w.optimizer.zero_grad()
        eager = max(tensors, _heap_as_backward_starts(w))
        w.optimizer.zero_grad()
        trainer = Trainer(w.model, w.loss, optimizer=w.optimizer, strict=True)
        trainer(*w.batch)
        executable = trainer._main.programs()[0].executable
        ours = executable.held_bytes + _peak_allocation(lambda: trainer(*w.batch))
        return [name, *map(_megabytes, (tensors, eager, ours))]

    print_table(
        "Peak memory of a step, besides weights and optimizer state",
        ["workload", "eager's tensors", "eager, at least", "ours, with packing buffers"],
        map(row, names),
    )


def memory_of_jobs(names: Sequence[str]) -> None:
    """A Trainer's steps share one block of memory, which is as large as the largest of them needs."""

    def held(trainer: Trainer) -> int:
        return max(step.executable.held_bytes for step in trainer._main.programs())

    def row(name: str) -> list[str]:
        model, optimizer, draw = varying.JOBS[name]()
        batches = [draw() for _ in range(_BATCHES)]
        largest = max(batches, key=lambda batch: sum(x.numel() for x in batch))
        step = contenders.eager(Workload(model, None, optimizer, largest))
        step()
        optimizer.zero_grad()
        eager, ours = _peak_allocation(step), []
        optimizer.zero_grad()
        trainer = Trainer(model, optimizer=optimizer, strict=True)
        for half in (batches[: _BATCHES // 2], batches[_BATCHES // 2 :]):
            for batch in (*half, largest):
                trainer(*batch)
            ours.append(held(trainer) + _peak_allocation(lambda: trainer(*largest)))
        return [name, *map(_megabytes, (eager, *ours))]

    header = ["job", "eager's tensors", f"ours after {_BATCHES // 2} steps", f"after {_BATCHES}"]
    print_table("Peak memory at the largest batch", header, map(row, names))
