"""The stages from a training graph to launches and their source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from ...graph.ir import Graph, Shape, toposort
from ...schedule.arena import Uses, plan_arena
from ...schedule.program import Buffer, Call, Kernel, Loop, Program, Require
from ...schedule.scheduler import schedule, to_primitives
from ..base import Options
from . import hazards, library, wavefront
from .attention import library_streams
from .capturing import is_capturable
from .launches import Launch, Repeat, Stage, Task, launch_count, launches_of, points
from .persistent import persistent
from .render import KernelText, render
from .rewrites import with_deferred_checks, with_half_operands, with_wide_atomics
from .sharing import into_launches
from .tiling import tiled
from .wavefront import Runnable, Wavefront


@dataclass(frozen=True)
class Plan:
    """The choices that only timing can settle. The defaults are a guess at the best."""

    persistent: bool = True  # for narrow loops
    wavefront: bool = True  # for the other loops
    largest_matmul: int = 2**26  # multiplications: anything larger goes to cuBLAS
    fused_attention: bool = True
    matmul_programs: int = 96  # tiles shrink until a matmul has this many
    skips_rows: bool = False  # whether it gathers the live rows, and its kernels stop after them


PLAIN = Plan(persistent=False, wavefront=False)


@dataclass(frozen=True)
class LaunchOrder:
    """A step, ready to compile."""

    program: Program  # what the scheduler made, before launches were formed
    stages: tuple[Stage, ...]
    kernels: Mapping[Launch, KernelText]
    offsets: Mapping[Buffer, int]  # in the arena. A temporary that is not here is a library's own result
    arena_bytes: int

    @property
    def outputs(self) -> tuple[tuple[Buffer, Shape], ...]:
        return self.program.outputs

    @property
    def is_capturable(self) -> bool:
        """Whether one CUDA graph can hold all of it."""
        return all(map(is_capturable, self.stages))

    @property
    def pooled_bytes(self) -> int:
        """At most so many are taken by the results that libraries allocate."""
        return sum(x.nbytes for x in self.program.buffers if x.kind == "arena" and x not in self.offsets)

    @property
    def launch_count(self) -> int:
        return sum(map(launch_count, self.stages))


def lay_out(graph: Graph, options: Options, plan: Plan) -> LaunchOrder:
    merges = options.block_fusion  # whether one launch may do the work of several kernels
    overlaps_loops = merges and plan.wavefront
    streams = library_streams(graph, options)
    skips_rows = plan.skips_rows and can_skip_rows(graph, options)
    graph = _packed(graph, options) if skips_rows else graph
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    origins = frozenset() if tf32 else options.tf32_origins
    calls = library.library_calls(
        graph, plan.largest_matmul, plan.fused_attention, overlaps_loops, streams, origins, skips_rows
    )
    graph = to_primitives(graph, calls).rewritten(with_half_operands).rewritten(with_wide_atomics)
    program = schedule(graph, options.fusion_level, limited=skips_rows)
    runnables: list[Runnable] = []
    for statement in program.steps:
        if isinstance(statement, Loop):
            in_one_launch = persistent(statement) if merges and plan.persistent else None
            runnables.append(in_one_launch or Wavefront.of(statement, rotate=overlaps_loops))
        elif not isinstance(statement, Require):  # see `rewrites.with_deferred_checks`
            runnables.append(statement)
    if overlaps_loops:
        runnables = wavefront.merged(runnables)
    stages = into_launches([_as_task(runnable, plan, merges) for runnable in runnables], merges)
    outside = _left_in_place(stages)
    offsets, arena_bytes = plan_arena([_in_arena(stage, outside) for stage in stages])
    hazards.verify(stages, offsets)
    shortened = library.products_from(graph, origins) if origins else set()

    def is_tf32(matmul: Kernel) -> bool:
        return tf32 or (points(matmul.outer), points(matmul.inner)) in shortened

    kernels = {launch: render(launch, is_tf32) for launch in launches_of(stages)}
    return LaunchOrder(program, tuple(stages), kernels, offsets, arena_bytes)


def can_skip_rows(graph: Graph, options: Options) -> bool:
    """A wavefront takes kernels apart by time steps, and so could not keep their limits."""
    return options.packed is not None and all(x.op != "scan" for x in toposort(graph.roots))


def _packed(graph: Graph, options: Options) -> Graph:
    assert options.packed
    packed = with_deferred_checks(options.packed(), options)
    is_alike = list(packed.outputs) == list(graph.outputs) and packed.updates.keys() == graph.updates.keys()
    return packed if is_alike else graph


def _as_task(runnable: Runnable, plan: Plan, share: bool) -> Task | Repeat | Call:
    if isinstance(runnable, Kernel):
        return tiled(runnable, plan.matmul_programs)
    if not isinstance(runnable, Wavefront):
        return runnable
    programs = max(1, plan.matmul_programs // len(runnable.layers))
    tasks = [tiled(member.kernel, programs, member.time, member.start) for member in runnable.members]
    return Repeat(tuple(launches_of(into_launches(tasks, share))))


def _left_in_place(stages: Sequence[Stage]) -> set[Buffer]:
    """The library results that are used where the library allocates them, which saves a copy each.

    That memory is known only to CUDA graphs, so a call that runs between them cannot read it.
    """
    allocating = set(library.FUNCTIONS).difference(library.TAKE_OUT)
    library_calls = [x for x in stages if isinstance(x, Call) and x.attrs["target"] in allocating]
    results = {view.buffer for call in library_calls for view in call.results if view}
    read_outside = {access.buffer for stage in stages if not is_capturable(stage) for access in stage.reads}
    return {buffer for buffer in results - read_outside if buffer.kind == "arena"}


def _in_arena(stage: Stage, outside: set[Buffer]) -> Uses:
    reads, writes = ([x for x in part if x.buffer not in outside] for part in (stage.reads, stage.writes))
    return SimpleNamespace(reads=reads, writes=writes)
