"""Runs a step, launch by launch or as CUDA graphs."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...graph.ir import Graph
from ...support.copying import cloned
from ...support.interrupts import Uninterrupted
from ..base import Executable, Options, Report, StepReport
from . import rewrites, tuning
from .anchoring import Anchors, misaligned
from .attention import drawing_from, library_streams, seed_of, without_dropout
from .capturing import is_capturable
from .feeding import Feeder
from .frames import Frame
from .gpu import Gpu, Thunk
from .launches import Stage, describe
from .planning import LaunchOrder, Plan, lay_out
from .runner import Runner
from .status import Status

_TIMED_RUNS = 10
_MOST_HELD = 8 << 20  # bytes that a program's graph may hold while eager PyTorch runs
_FEWEST_LAUNCHES = 9  # with fewer, its copies in and out take about as long as a graph saves


class CudaStep(Executable):
    """A graph saves the time of the launches, but holds its memory for good and copies what it is fed.

    So a large program that runs among eager operators is never captured. Nor is a dry run, or a first one.
    """

    interruptible = False  # one replay writes all state, and any other way to run shields itself

    def __init__(self, graph: Graph, options: Options, gpu: Gpu, plan: Plan | None = None) -> None:
        """Without a `plan`, it starts with the plain one or with the one that an earlier run chose."""
        self._options, self.gpu, self.late_checks = options, gpu, graph.checks
        self._graph = rewrites.with_deferred_checks(graph, options)
        self.library_streams = library_streams(self._graph, options)
        shares_draws = self.library_streams and options.shared_streams
        self._shared_seed = options.fed.index(seed_of(graph)) if shares_draws else None
        self._status = Status(graph.checks, options, gpu)
        self._feeder = Feeder(gpu, [graph.inputs[name] for name in options.fed])
        self._inputs = Anchors(gpu, graph.updates)
        self._scratch: Mapping[str, Tensor] | None = None  # what a dry run has in their place
        self._replays: list[Thunk] = []
        self._places: list[Tensor] = []  # from which its graphs read the fed inputs
        self._outputs: list[Tensor] = []  # to which they write
        self._held: list[Tensor] = []  # what else they use outside their pool
        self._tunes_next = False
        self._stream: object = None  # the last one that the allocator was told of
        if plan is None:
            self._tuner = tuning.Tuner(self._graph, options, gpu)
            self._use(self._tuner.first_runner())
            self.runs_before_tuning = self._tuner.runs_before_search
        else:
            self._use(Runner(lay_out(self._graph, options, plan), options, gpu))

    def _use(self, runner: Runner) -> None:
        self.runner, self._stream = runner, None
        self._warmed = threading.local()  # libraries keep their handles for each thread
        draws_on_host = self._shared_seed is not None  # which a graph would not repeat
        self._is_for_graphs = not draws_on_host and _suits_a_graph(runner.layout, self._options)
        self.can_be_captured = runner.layout.is_capturable and not draws_on_host
        self.vacate()
        if self._options.workdir:
            runner.dump(self._options.workdir)

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        with torch.inference_mode(False):
            self._inputs.bind({name: x for name, x in tensors.items() if name not in self._options.fed})

    @contextmanager
    def dry_running(self, scratch: Mapping[str, Tensor], bound: Mapping[str, Tensor]) -> Iterator[None]:
        if not self._options.among_eager:
            self.release_memory()  # eager PyTorch's dry run comes next
        self._scratch = scratch
        try:
            with without_dropout():
                yield
        finally:
            self._scratch = None
            if not self._options.among_eager:
                self.gpu.release_workspaces()

    # Running

    def __call__(self, fed: Sequence[Tensor]) -> list[Tensor]:
        return self.consume(list(fed))

    def consume(self, fed: list[Tensor]) -> list[Tensor]:
        self._status.begin_run()
        with self.gpu.tenancy:
            if torch.cuda.is_current_stream_capturing():
                return self._run_in_users_graph(fed)
            self._follow_stream()
            if self._scratch is not None or not self._is_for_graphs:
                return self._run_directly(fed)
            return self._run_as_graphs(fed)

    def _run_in_users_graph(self, fed: list[Tensor]) -> list[Tensor]:
        if not self._options.among_eager:
            raise UnsupportedError(
                "a compiled step is a CUDA graph already: call it outside torch.cuda.graph"
            )
        return self._run_directly(fed)

    def _follow_stream(self) -> None:
        if (stream := self.gpu.follow()) is not self._stream:
            own = [*self._feeder.memory, *self._inputs.anchors.values(), *self.runner.constants.values()]
            self.gpu.mark_used([*own, *self._held, *self._status.inputs.values()])
            self._stream = stream

    def _tensors(self, bound: Mapping[str, Tensor], fed: Sequence[Tensor]) -> dict[str, Tensor]:
        own = self._status.inputs if self._scratch is None else self._status.for_a_dry_run()
        return {**bound, **dict(zip(self._options.fed, fed, strict=True)), **own}

    def _bound(self) -> Mapping[str, Tensor]:
        return self._inputs.tensors if self._scratch is None else self._scratch

    def _run_directly(self, fed: list[Tensor]) -> list[Tensor]:
        draws = nullcontext() if self._shared_seed is None else drawing_from(fed[self._shared_seed])
        with Uninterrupted(), self._on_device(), draws:
            tensors = self._tensors(self._bound(), self._feeder.on_device(fed))
            if self._tunes_next:
                self._tunes_next = False
                self._use(self._tuner.fastest(self.runner, tensors))
            frame, alignments = Frame(self.runner, tensors), misaligned(tensors)
            fed.clear()
            tensors.clear()
            frame.run(self.runner.layout.stages)
            self._status.post()
            if self._scratch is None or not self.library_streams:  # without dropout, torch runs other kernels
                vars(self._warmed).setdefault("alignments", set()).add(alignments)
            return [x.detach() for x in frame.outputs()]

    def _run_as_graphs(self, fed: list[Tensor]) -> list[Tensor]:
        inputs = self._inputs
        inputs.before_run()
        if inputs.has_moved:
            inputs.has_moved, self._replays = False, []
        if not self._replays:
            self._places = self._feeder.fixed_places()
        self._feeder.fill(fed, self._places)
        if not self._replays and self._is_warm():
            self._capture()
        if len(self._replays) == 1 and not inputs.anchors:
            self._replays[0]()
            return cloned(self._outputs)
        with Uninterrupted():
            for replay in self._replays:
                replay()
            outputs = cloned(self._outputs) if self._replays else self._run_directly(list(self._places))
            inputs.after_run()
        return outputs

    def _is_warm(self) -> bool:
        """Whether this thread has made the same launches and calls before, as capture demands."""
        return misaligned(self._inputs.tensors) in vars(self._warmed).get("alignments", ())

    def _capture(self) -> None:
        layout, status = self.runner.layout, self._status
        groups = [(list(group), kind) for kind, group in itertools.groupby(layout.stages, is_capturable)]
        with self._on_device():
            arena = self.gpu.tenancy.admit(self, layout.arena_bytes, self.gpu.arena)
            frame = Frame(self.runner, self._tensors(self._inputs.tensors, self._places), arena)
            # What lies in the graphs' pool is known only to them, and not to a call that runs between two.
            outputs = [] if layout.is_capturable else frame.outputs()

            # This must not refer to `self`: with that cycle, memory would wait for the collector.
            def run(stages: Sequence[Stage], is_last: bool) -> None:
                frame.run(stages)
                if is_last:
                    status.post()

            replays = []
            for number, (stages, is_captured) in enumerate(groups, 1):
                work = functools.partial(run, stages, number == len(groups))
                replays.append(self.gpu.capture(work, pooled=True) if is_captured else work)
            self._replays, self._outputs, self._held = replays, frame.outputs(), [arena, *outputs]
        self._stream = None
        self._follow_stream()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with torch.cuda.device(self.gpu.device), torch.inference_mode(False), torch.no_grad():
            yield

    def wait(self) -> None:
        self._status.wait()

    def tune(self, is_right: Callable[[], bool]) -> None:
        before, is_confirmed = self.runner, False
        self.runs_before_tuning, self._tunes_next = math.inf, True
        try:
            is_confirmed = is_right() and not self._tunes_next
        finally:
            self._tunes_next = False
            if is_confirmed:
                self._tuner.remember()
            elif self.runner is not before:
                self._use(before)

    # Memory

    def vacate(self) -> None:
        self._replays, self._outputs, self._held = [], [], []

    def release_memory(self) -> None:
        self.gpu.release_graphs()

    def close(self) -> None:
        with self.gpu.tenancy:
            self.gpu.tenancy.dismiss(self)
        self._feeder, self._places, self._inputs = Feeder(self.gpu, ()), [], Anchors(self.gpu, ())
        self.runner.constants.clear()

    # For `explain`

    def report(self, fed: Sequence[Tensor]) -> Report:
        with self.gpu.tenancy, self._on_device():
            self._follow_stream()
            tensors = self._tensors(self._bound(), self._feeder.on_device(fed))
            tensors |= {name: x.clone() for name, x in self._status.inputs.items()}
            frame, stages = Frame(self.runner, tensors), self.runner.layout.stages
            with self.gpu.on_capturing_stream():
                reports = [StepReport(*describe(x), self._seconds_of(x, frame)) for x in stages]
        return Report(tuple(reports), self.runner.layout.arena_bytes)

    def _seconds_of(self, stage: Stage, frame: Frame) -> float:
        """Times a stage whose inputs are ready, and leaves ready those of the next."""
        gpu, for_good = self.gpu, functools.partial(frame.run, [stage])
        if not is_capturable(stage):  # it may have an effect, as the start of an all-reduce has
            return gpu.seconds(for_good, 1)
        frame.run_again(stage)  # the warm-up that capture needs
        seconds = gpu.seconds(gpu.capture(functools.partial(frame.run_again, stage)), _TIMED_RUNS)
        for_good()  # which frees what it was the last to read
        return seconds


def _suits_a_graph(layout: LaunchOrder, options: Options) -> bool:
    if not layout.stages:
        return False
    buffers = [x for x in layout.program.buffers if x.kind == "output" or x.name in options.fed]
    is_small = layout.arena_bytes + layout.pooled_bytes + sum(x.nbytes for x in buffers) <= _MOST_HELD
    return not options.among_eager or (is_small and layout.launch_count >= _FEWEST_LAUNCHES)
