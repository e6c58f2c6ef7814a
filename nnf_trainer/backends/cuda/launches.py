"""A step as the GPU sees it: launches, each of which runs one or more independent tasks side by side."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...schedule.conflicts import ONCE
from ...schedule.editing import substituted
from ...schedule.index import Index, Var, digit
from ...schedule.program import Access, Buffer, Call, Kernel, summary


@dataclass(frozen=True, eq=False)
class Tiled:
    """A kernel, cut into tiles of `blocks`, with a program for each tile of its outer variables.

    In a `Repeat`, it takes one step of `time` in each wave, from the wave `start`.
    """

    kernel: Kernel
    blocks: Mapping[Var, int]
    time: Var = ONCE
    start: int = 0
    warps = 4

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def tiles(self, variable: Var) -> int:
        return -(-variable.extent // self.blocks[variable])

    @property
    def programs(self) -> int:
        return math.prod(map(self.tiles, self.kernel.outer))


@dataclass(frozen=True, eq=False)
class Persistent:
    """A whole loop over `step`. Each program takes one `row` through all of it.

    A row of a kernel is a single tile, so the weights that it reads can stay in registers.
    """

    step: Var
    row: Var
    kernels: tuple[Kernel, ...]
    warps: int
    time = ONCE
    start = 0

    @property
    def programs(self) -> int:
        return self.row.extent


Task = Tiled | Persistent


def reads_of(task: Task) -> list[Access]:
    return [access for kernel in task.kernels for access in kernel.reads]


def writes_of(task: Task) -> list[Access]:
    return [access for kernel in task.kernels for access in kernel.writes]


@dataclass(eq=False)
class Launch:
    """One Triton kernel, whose programs are shared out among tasks that do not depend on each other."""

    tasks: list[Task]

    @property
    def programs(self) -> int:
        return sum(task.programs for task in self.tasks)

    @property
    def reads(self) -> list[Access]:
        return [access for task in self.tasks for access in reads_of(task)]

    @property
    def writes(self) -> list[Access]:
        return [access for task in self.tasks for access in writes_of(task)]

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(access.buffer for access in (*self.reads, *self.writes)))

    def runs_in(self, wave: int) -> bool:
        return any(0 <= wave - task.start < task.time.extent for task in self.tasks)


@dataclass(frozen=True, eq=False)
class Repeat:
    """Makes its launches, in order, once for each wave."""

    body: tuple[Launch, ...]

    @property
    def waves(self) -> range:
        return range(max(task.start + task.time.extent for launch in self.body for task in launch.tasks))

    @property
    def reads(self) -> list[Access]:
        return [access for launch in self.body for access in launch.reads]

    @property
    def writes(self) -> list[Access]:
        return [access for launch in self.body for access in launch.writes]


Stage = Launch | Repeat | Call


def launches_of(stages: Sequence[Stage]) -> Iterator[Launch]:
    for stage in stages:
        if isinstance(stage, Repeat):
            yield from stage.body
        elif isinstance(stage, Launch):
            yield stage


def may_fail(stage: Stage) -> bool:
    """Whether it is a call that can raise. Such a call precedes every write to state."""
    return isinstance(stage, Call) and stage.attrs["fallible"]


def launch_count(stage: Stage) -> int:
    """A library call counts as one."""
    if isinstance(stage, Repeat):
        return sum(launch.runs_in(wave) for wave in stage.waves for launch in stage.body)
    return 1


def describe(stage: Stage) -> tuple[str, str, tuple[str, ...]]:
    """A stage's kind, one line on what it does, and the modules that it came from."""
    if isinstance(stage, Call):
        return stage.kind, summary(stage), stage.origins
    tasks = [task for launch in launches_of([stage]) for task in launch.tasks]
    kernels = [kernel for task in tasks for kernel in task.kernels]
    origins = tuple(dict.fromkeys(name for kernel in kernels for name in kernel.origins))
    text = " | ".join(dict.fromkeys(map(_task_summary, tasks)))
    if isinstance(stage, Repeat):
        return "loop", f"{launch_count(stage)} launches of ({text})", origins
    kinds = {"loop" if isinstance(task, Persistent) else task.kernel.kind for task in tasks}
    kind = kinds.pop() if len(kinds) == 1 else "shared"
    return kind, text, origins


def _task_summary(task: Task) -> str:
    text = "; ".join(map(summary, task.kernels))
    return f"persistent {task.step.extent} x ({text})" if isinstance(task, Persistent) else text


def unravelled(position: Index, variables: Sequence[Var]) -> dict[Var, Index]:
    """Each variable's value at a row-major position in their space."""
    extents = [variable.extent for variable in variables]
    return {v: digit(position, math.prod(extents[i + 1 :]), v.extent) for i, v in enumerate(variables)}


def points(variables: Sequence[Var]) -> int:
    return math.prod(variable.extent for variable in variables)


def flattened(kernel: Kernel, suffix: str = "") -> Kernel:
    """A kernel that is no matmul, over one outer variable `x` and at most one inner variable `r`."""
    x, r = Var(f"x{suffix}", points(kernel.outer)), Var(f"r{suffix}", points(kernel.inner))
    values = unravelled(Index.of(x), kernel.outer) | unravelled(Index.of(r), kernel.inner)
    if limit := kernel.limit:  # which is on the outermost of its variables
        limit = dataclasses.replace(limit, variable=r if limit.variable in kernel.inner else x)
    inner = (r,) if kernel.inner else ()
    return dataclasses.replace(substituted(kernel, values), outer=(x,), inner=inner, limit=limit)


def power_of_two(count: int) -> int:
    """The least power of two that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()
