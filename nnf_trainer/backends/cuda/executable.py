"""Runs a step: the first time launch by launch, and from then on as CUDA graphs."""

import functools
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...graph.ir import Graph
from ...support.interrupts import Uninterrupted
from ..base import Executable, Options, Report, StepReport
from . import rewrites, tuning
from .anchoring import Anchors, misaligned
from .attention import library_streams, without_dropout
from .capturing import is_capturable
from .gpu import Gpu, Thunk
from .launches import Stage, describe
from .planning import PLAIN, Plan, lay_out
from .runner import Runner

_TIMED_RUNS = 10


class _Stretch(NamedTuple):
    """Consecutive stages. Calls that cannot be captured cut the step into stretches."""

    run: Thunk
    capturable: bool


class CapturedStep(Executable):
    """Without a `plan`, the first call chooses one.

    A check that fails on the device sets a status there, which the step copies to a mailbox on the host.
    The next call finds it and raises, so no step has to wait for the device.
    """

    interruptible = False  # one replay writes all state, and any other way to run shields itself

    def __init__(self, graph: Graph, options: Options, gpu: Gpu, plan: Plan | None = None) -> None:
        self._checks, self._options, self.gpu = graph.checks, options, gpu
        self._graph = rewrites.with_deferred_checks(graph)
        self.runner = Runner(lay_out(self._graph, options, plan or PLAIN), options, gpu)
        self._chosen = plan is not None
        self.library_streams = library_streams(self._graph, options)
        with torch.inference_mode(False):
            inputs = [graph.inputs[name] for name in options.fed]
            self._fed = [gpu.empty(x.size, x.dtype).view(x.shape) for x in inputs]
            self._status = gpu.empty(1, torch.int64).zero_().view(())
            self._mailbox = gpu.mailbox()
        self._posted = self._mailbox.numpy()  # the same memory, and quicker to read
        self._reported = 0  # the status that was last raised
        self._may_have_failed = False  # whether a run with checks may still be on the device
        self._inputs = Anchors(gpu, graph.updates)
        self._scratch: Mapping[str, Tensor] | None = None  # what a dry run has in their place
        self._arena: Tensor | None = None
        self._stream: Any = None  # the last one that the allocator was told of
        self._warmed = threading.local()  # libraries keep their handles for each thread
        self._replays: list[Thunk] = []
        if options.workdir:
            self.runner.dump(options.workdir)

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        with torch.inference_mode(False):
            self._inputs.bind({name: x for name, x in tensors.items() if name not in self._options.fed})

    @contextmanager
    def dry_running(self, scratch: Mapping[str, Tensor], bound: Mapping[str, Tensor]) -> Iterator[None]:
        """A dry run runs launch by launch, and leaves the graphs as they are."""
        self._scratch = scratch
        try:
            with without_dropout():
                yield
        finally:
            self._scratch = None
            self.runner.bind(self._tensors())

    def _tensors(self) -> dict[str, Tensor]:
        bound = self._inputs.tensors if self._scratch is None else self._scratch
        return {**bound, **dict(zip(self._options.fed, self._fed)), rewrites.STATUS: self._status}

    def __call__(self, fed: Sequence[Tensor]) -> list[Tensor]:
        self._raise_failure()
        with self.gpu.tenancy:
            self._feed(fed)
            self._may_have_failed = bool(self._checks)
            if self._scratch is None:
                self._run()
            else:
                self._run_directly()
            outputs = self.runner.outputs
            return [x.clone() for x in outputs] if self._options.fresh_results else list(outputs)

    def _feed(self, fed: Sequence[Tensor]) -> None:
        if (stream := self.gpu.follow()) is not self._stream:
            arena = [] if self._arena is None else [self._arena]
            own = [*self._fed, self._status, *self._inputs.anchors.values(), *self.runner.memory]
            self.gpu.mark_used([*own, *arena])
            self._stream = stream
        for target, source in zip(self._fed, fed, strict=True):
            self.gpu.upload(target, source)

    def _run(self) -> None:
        inputs = self._inputs
        inputs.before_run()
        if inputs.has_moved:
            inputs.has_moved, self._replays = False, []
        if not self._replays and self._is_warm():
            self._capture()
        if len(self._replays) == 1 and not inputs.anchors:
            self._replays[0]()
            return
        with Uninterrupted():
            for replay in self._replays or [self._run_directly]:
                replay()
            inputs.after_run()

    def _is_warm(self) -> bool:
        """Whether this thread has made the same launches and calls before, as capture demands."""
        return misaligned(self._tensors()) in vars(self._warmed).get("alignments", ())

    def _run_directly(self) -> None:
        with self._ready():
            for stretch in self._stretches():
                if stretch.capturable:
                    self.gpu.run(stretch.run)
                else:
                    stretch.run()
        if self._scratch is None or not self.library_streams:  # without dropout, torch runs other kernels
            vars(self._warmed).setdefault("alignments", set()).add(misaligned(self._tensors()))

    def _capture(self) -> None:
        with self._ready():
            self._replays = [
                self.gpu.capture(x.run, pooled=True) if x.capturable else x.run for x in self._stretches()
            ]

    @contextmanager
    def _ready(self) -> Iterator[None]:
        """Inside, the runner has its plan, its memory and its inputs."""
        with torch.inference_mode(False), torch.no_grad():
            if not self._chosen:
                self._choose_plan()
            if not self.runner.memory:
                self.runner.allocate()
            if self._arena is None:
                allocate = functools.partial(self.gpu.empty, dtype=torch.uint8)
                self._arena = self.gpu.tenancy.admit(self, self.runner.layout.arena_bytes, allocate)
                self.gpu.mark_used([self._arena])
                self.runner.place(self._arena)
            self.runner.bind(self._tensors())
            yield

    def _choose_plan(self) -> None:
        with without_dropout():
            tensors = self._tensors()
            self.runner = tuning.best_runner(self._graph, self._options, self.gpu, self.runner, tensors)
        self._chosen = True
        if self._options.workdir:
            self.runner.dump(self._options.workdir)

    def _stretches(self) -> list[_Stretch]:
        # The functions must not refer to `self`: with that cycle, memory would wait for the collector.
        runner, mailbox, status = self.runner, self._mailbox, self._status

        def run(stages: Sequence[Stage], posts_status: bool) -> None:
            runner.run(stages)
            if posts_status:
                mailbox.copy_(status, non_blocking=True)

        groups = [
            (list(group), kind) for kind, group in itertools.groupby(runner.layout.stages, is_capturable)
        ]
        stretches = []
        for number, (stages, capturable) in enumerate(groups, 1):
            posts_status = bool(self._checks) and number == len(groups)
            stretches.append(_Stretch(functools.partial(run, stages, posts_status), capturable))
        return stretches

    def _raise_failure(self) -> None:
        status = self._posted.item()
        if status != self._reported:
            self._reported = status
            raise rewrites.failure(self._checks, status)

    def wait(self) -> None:
        if self._may_have_failed:
            self.gpu.synchronize()
            self._may_have_failed = False
        self._raise_failure()

    def vacate(self) -> None:
        self._replays, self._arena = [], None
        self.runner.place(None)

    def close(self) -> None:
        with self.gpu.tenancy:
            self.gpu.tenancy.dismiss(self)
        self.runner.release()
        self._fed, self._inputs = [], Anchors(self.gpu, ())

    def report(self, fed: Sequence[Tensor]) -> Report:
        with self.gpu.tenancy:
            self._feed(fed)
            with self._ready():
                status = self._status.clone()
                reports = [StepReport(*describe(x), self._seconds_of(x)) for x in self.runner.layout.stages]
                self._status.copy_(status)
        return Report(tuple(reports), self.runner.layout.arena_bytes)

    def _seconds_of(self, stage: Stage) -> float:
        """Times a stage whose inputs are ready, and leaves ready those of the next."""
        gpu, for_good = self.gpu, functools.partial(self.runner.run, [stage])
        if not is_capturable(stage):  # it may have an effect, as the start of an all-reduce has
            return gpu.seconds(for_good, 1)
        again = functools.partial(self.runner.run_again, stage)
        gpu.run(again)  # the warm-up that capture needs
        seconds = gpu.seconds(gpu.capture(again), _TIMED_RUNS)
        gpu.run(for_good)  # which frees what it was the last to read
        return seconds
