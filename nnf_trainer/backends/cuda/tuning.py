"""Times plausible plans on scratch state, one choice at a time, and remembers the fastest."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ... import cache
from ...graph.ir import HALVES, Graph
from ...schedule.program import Call, format_program
from ..base import Options
from . import library
from .gpu import Gpu
from .launches import describe
from .planning import PLAIN, Layout, Plan, lay_out
from .runner import Runner

_log = logging.getLogger(__name__)
_CHOICES: tuple[dict[str, int], ...] = (
    {"persistent": True, "wavefront": True},
    {"persistent": False, "wavefront": True},
    {"fused_attention": False},
    {"largest_matmul": 2**22},
    {"largest_matmul": 2**30},
    {"matmul_programs": 24},
    {"matmul_programs": 256},
)
_MARGIN = 0.98  # a plan must win by more than noise
_SECONDS_A_TRIAL = 0.02


def best_runner(
    graph: Graph, options: Options, gpu: Gpu, plain: Runner, tensors: Mapping[str, Tensor]
) -> Runner:
    """`plain` runs the plain plan. `tensors` are real inputs, which are left as they are."""
    found: list[Runner] = []

    def fill(folder: Path) -> None:
        plan, runner = _search(graph, options, gpu, plain, tensors)
        (folder / "plan.json").write_text(json.dumps(dataclasses.asdict(plan)))
        found.append(runner)

    settings = (options.fusion_level, options.block_fusion, torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    key = [gpu.identity, repr(settings), format_program(plain.layout.program), *_fingerprint(plain.layout)]
    with cache.entry(key, fill) as folder:
        plan = Plan(**json.loads((folder / "plan.json").read_text()))
    if found or plan == PLAIN:
        return found[0] if found else plain
    return _attempt(plan, lambda: Runner(lay_out(graph, options, plan), options, gpu)) or plain


def _fingerprint(layout: Layout) -> tuple[str, ...]:
    return (*(kernel.name for kernel in layout.kernels.values()), *(describe(x)[1] for x in layout.stages))


def _attempt(plan: Plan, make: Callable[[], Runner | None]) -> Runner | None:
    try:
        return make()
    except Exception:  # whatever stops a plan, from the compiler to a lack of memory, the plain one remains
        _log.info("giving up %s", plan, exc_info=True)
        return None


def _search(
    graph: Graph, options: Options, gpu: Gpu, plain: Runner, tensors: Mapping[str, Tensor]
) -> tuple[Plan, Runner]:
    best, fastest, seen = PLAIN, plain, {_fingerprint(plain.layout)}
    times: dict[Runner, float] = {}
    expected: list[Tensor] = []

    def challenger(plan: Plan) -> Runner | None:
        layout = lay_out(graph, options, plan)
        if _fingerprint(layout) in seen:
            return None
        seen.add(_fingerprint(layout))
        runner = Runner(layout, options, gpu)
        if plain not in times:
            expected[:], times[plain] = _trial(graph, plain, gpu, tensors)
        results, times[runner] = _trial(graph, runner, gpu, tensors)
        _require_close(results, expected)
        _log.debug("%s takes %.1f us", plan, times[runner] * 1e6)
        return runner if times[runner] < _MARGIN * times[fastest] else None

    for choice in _CHOICES:
        plan = dataclasses.replace(best, **choice)  # type: ignore[arg-type]
        if winner := _attempt(plan, lambda plan=plan: challenger(plan)):  # type: ignore[misc]
            best, fastest = plan, winner
    return best, fastest


def _trial(
    graph: Graph, runner: Runner, gpu: Gpu, tensors: Mapping[str, Tensor]
) -> tuple[list[Tensor], float]:
    """One step's results and changes to state, and the time of a step.

    Calls that are not ours are left out, since they may wait for other ranks or reject what they are given.
    """
    scratch = {name: tensors[name].clone() for name in graph.updates}
    stages = [
        x for x in runner.layout.stages if not isinstance(x, Call) or x.attrs["target"] in library.FUNCTIONS
    ]
    try:
        runner.allocate()
        runner.memory[0].zero_()  # what the calls that are left out would have written
        runner.bind({**tensors, **scratch})
        gpu.run(lambda: runner.run(stages))
        results = [x.clone() for x in runner.outputs]
        results += [x.float() - tensors[name].float() for name, x in scratch.items()]
        replay = gpu.capture(lambda: runner.run(stages))
        count = max(1, min(200, int(_SECONDS_A_TRIAL / gpu.seconds(replay, 2))))
        return results, min(gpu.seconds(replay, count) for _ in range(3))
    finally:
        runner.release()


def _require_close(results: list[Tensor], expected: list[Tensor]) -> None:
    """A wrong kernel is a gross error. Plans round differently, and Adam magnifies that, so this is loose."""
    tolerance = 0.25 if any(x.dtype in HALVES for x in expected) else 0.1
    sizes = [x.double().nan_to_num(0, 0, 0).norm().item() for x in expected]
    for result, wanted, size in zip(results, expected, sizes, strict=True):
        error = (result.double() - wanted.double()).where(wanted.isfinite(), 0).norm().item()
        if not error <= tolerance * size + 1e-3 * max(sizes):
            raise ArithmeticError(f"a result of norm {size} is {error} away from the plain plan's")
