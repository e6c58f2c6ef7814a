"""Times plausible plans, one choice at a time, once a job has run long enough to pay for that."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...graph.ir import Graph, Slot, toposort
from ...graph.outline import Census
from ...schedule.program import Call, format_program
from ...support import memory
from .. import cache, cuda_costs
from ..base import Options
from . import library
from .frames import Frame
from .gpu import Gpu
from .launches import Stage, describe
from .planning import PLAIN, LaunchOrder, Plan, can_skip_rows, lay_out
from .runner import Runner

_log = logging.getLogger(__name__)
_MARGIN = 0.98  # a plan must win by more than noise
_SECONDS_A_TRIAL = 0.02
_MOST_REPLAYS = 200
_LIKELY_GAIN = 0.1  # the share of a step's time that another plan saves, beside most launches of its loops
_NEW_KERNELS = 0.4  # the share of a plan's kernels that the plain one lacks


class Tuner:
    """The plan of one program. Plans round differently, so with deterministic algorithms it stays plain."""

    def __init__(self, graph: Graph, options: Options, gpu: Gpu) -> None:
        self._graph, self._options, self._gpu = graph, options, gpu
        self._plan, self._key = PLAIN, list[str]()
        self.runs_before_search = math.inf

    def first_runner(self) -> Runner:
        """Of the plan that an earlier search found, or else of the plain one."""
        options, plain = self._options, lay_out(self._graph, self._options, PLAIN)
        if not torch.are_deterministic_algorithms_enabled():
            settings = options.fusion_level, options.block_fusion, torch.backends.cuda.matmul.fp32_precision
            self._key = [
                self._gpu.identity,
                repr(settings),
                format_program(plain.program),
                *_fingerprint(plain),
            ]
            if files := cache.read(self._key):
                plan = Plan(**json.loads(files["plan.json"]))
                if plan != PLAIN and (runner := _attempt(plan, functools.partial(self._runner, plan))):
                    return runner
            else:
                self.runs_before_search = self._break_even(plain)
        return Runner(plain, options, self._gpu)

    def _runner(self, plan: Plan) -> Runner:
        return Runner(lay_out(self._graph, self._options, plan), self._options, self._gpu)

    def _break_even(self, plain: LaunchOrder) -> float:
        """The runs after which a search would have paid for itself, had it come first."""
        plans, kernels = len(list(_choices(self._graph, self._options))), len(set(plain.kernels.values()))
        cost = plans * cuda_costs.COMPILING_A_KERNEL * _NEW_KERNELS * kernels
        step = cuda_costs.work(Census.of(self._graph)) + cuda_costs.CAPTURED_LAUNCH * len(plain.stages)
        gain = _LIKELY_GAIN * step + cuda_costs.CAPTURED_LAUNCH * (plain.launch_count - len(plain.stages))
        return math.ceil(cost / gain) if cost else math.inf

    def fastest(self, plain: Runner, tensors: Mapping[str, Tensor]) -> Runner:
        """`tensors` are the inputs of a dry run. Those that it writes are left as they were."""
        fastest, seen = plain, {_fingerprint(plain.layout)}
        times: dict[Runner, float] = {}

        def challenger(plan: Plan) -> Runner | None:
            """The plan's runner, if it is new, and faster than the fastest so far."""
            layout = lay_out(self._graph, self._options, plan)
            if _fingerprint(layout) in seen:
                return None
            seen.add(_fingerprint(layout))
            runner = Runner(layout, self._options, self._gpu)
            times.update({x: _seconds(x, tensors) for x in (plain, runner) if x not in times})
            _log.debug("%s takes %.1f us", plan, times[runner] * 1e6)
            return runner if times[runner] < _MARGIN * times[fastest] else None

        with memory.set_aside([tensors[name] for name in self._graph.updates]):
            for choice in _choices(self._graph, self._options):
                plan = dataclasses.replace(self._plan, **choice)
                if winner := _attempt(plan, functools.partial(challenger, plan)):
                    self._plan, fastest = plan, winner
        return fastest

    def remember(self) -> None:
        """Has later runs start with the fastest plan."""
        cache.write(self._key, {"plan.json": json.dumps(dataclasses.asdict(self._plan)).encode()})


def _fingerprint(layout: LaunchOrder) -> tuple[str, ...]:
    return (*(kernel.name for kernel in layout.kernels.values()), *(describe(x)[1] for x in layout.stages))


def _attempt(plan: Plan, make: Callable[[], Runner | None]) -> Runner | None:
    try:
        return make()
    except Exception:  # whatever stops a plan, from the compiler to a lack of memory, the plain one remains
        _log.info("giving up %s", plan, exc_info=True)
        return None


def _choices(graph: Graph, options: Options) -> Iterator[dict[str, Any]]:
    """The changes to a plan that can matter to this graph."""
    nodes = toposort(graph.roots)
    present = {node.op for node in nodes}
    products = [math.prod(library.size_and_depth(node)) for node in nodes if node.op == "matmul"]
    if "scan" in present:
        yield from ({"persistent": persistent, "wavefront": True} for persistent in (True, False))
    if can_skip_rows(graph, options) and any(size > PLAIN.largest_matmul for size in products):
        yield {"skips_rows": True}
    if "attention" in present:
        yield {"fused_attention": False}
    for limit in (PLAIN.largest_matmul // 16, PLAIN.largest_matmul * 16):
        moves_a_matmul = any((size > limit) != (size > PLAIN.largest_matmul) for size in products)
        if moves_a_matmul:
            yield {"largest_matmul": limit}
    if "scan" in present or any(size <= PLAIN.largest_matmul * 16 for size in products):
        yield from ({"matmul_programs": programs} for programs in (24, 256))


def _seconds(runner: Runner, tensors: Mapping[str, Tensor]) -> float:
    gpu, stages = runner.gpu, runner.layout.stages
    Frame(runner, tensors).run(stages, _harmless)  # the warm-up that capture needs
    frame = Frame(runner, tensors, gpu.arena(runner.layout.arena_bytes))
    replay = gpu.capture(functools.partial(frame.run, stages, _harmless))
    count = max(1, min(_MOST_REPLAYS, int(_SECONDS_A_TRIAL / gpu.seconds(replay, 2))))
    return min(gpu.seconds(replay, count) for _ in range(3))


def _harmless(stage: Stage) -> Stage:
    """A call that is not ours may wait for other ranks, or refuse capture. So it gets a stand-in."""
    if not isinstance(stage, Call) or stage.attrs["target"] in library.FUNCTIONS:
        return stage
    given = {(x.shape, x.buffer.dtype): Slot(i) for i, x in enumerate(stage.arguments)}
    args = tuple(given.get(result) for result in stage.attrs["types"])
    return dataclasses.replace(
        stage, attrs={"target": _stand_in, "args": args, "kwargs": (("device", None),)}
    )


def _stand_in(*alike: Tensor | None, device: torch.device) -> list[Tensor]:
    """For each result an argument of its type, or else ones."""
    return [torch.ones((), device=device) if x is None else x for x in alike]
