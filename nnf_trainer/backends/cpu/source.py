"""A program as C++ source.

    extern "C" int nnf_run(void* const* table, int segment);

runs one segment: the steps between two library calls. `table` points at the arena, at scratch memory, and
then at each of `Source.buffers`. The result is 0, or one more than the position of a check that failed.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...schedule.program import Access, Buffer, Call, Kernel, Loop, Program, Require, Step
from .barriers import Barriers, Touch, touch
from .expressions import TYPES, block
from .loops import render_loops
from .machine import Machine, Split
from .matmul import render_matmul
from .tiling import choose_tiling

ARENA, SCRATCH, FIRST_BUFFER = range(3)  # positions in the table
_WORK_FOR_A_THREAD = 400_000  # multiply-adds, or the like: for less, waking a thread does not pay
_PAGE = 4096
_STEPS_IN_A_FUNCTION = 64  # compilers take more than linear time over long functions


@dataclass(frozen=True)
class Source:
    kernels: tuple[str, ...]  # each a function
    driver: str
    buffers: tuple[Buffer, ...]
    schedule: tuple[int | Call, ...]  # segments and library calls, in order
    checks: tuple[Require, ...]
    scratch_bytes: int

    def files(self, count: int) -> list[str]:
        """The source, as at most `count` translation units of about equal work."""
        parts: list[list[str]] = [[self.driver], *([] for _ in range(min(count, len(self.kernels)) - 1))]
        for kernel in sorted(self.kernels, key=len, reverse=True):
            min(parts, key=lambda part: sum(map(len, part))).append(kernel)
        includes = "".join(f'#include "{name}.h"\n' for name in ("matmul", "pointwise", "team"))
        return ["\n".join([includes, "namespace nnf {\n", *part, "}  // namespace nnf\n"]) for part in parts]


def useful_threads(program: Program, most: int) -> int:
    def work(step: Step) -> int:
        if isinstance(step, Loop):
            return step.variable.extent * sum(map(work, step.body))
        if not isinstance(step, Kernel):
            return 0
        points = math.prod(v.extent for v in step.outer)
        depth = math.prod(v.extent for v in step.inner)
        return points * (depth + 2 * len(step.body) if step.operands else 2 * depth * len(step.body))

    return max(1, min(most, round(math.sqrt(sum(map(work, program.steps)) / _WORK_FOR_A_THREAD))))


def render(program: Program, machine: Machine, step_by_step: bool = False) -> Source:
    """With `step_by_step`, each step is a segment of its own, so that it can be timed."""
    renderer = _Renderer(
        program, dataclasses.replace(machine, threads=useful_threads(program, machine.threads))
    )
    schedule: list[int | Call] = []
    for is_call, run in itertools.groupby(program.steps, lambda step: isinstance(step, Call)):
        steps = list(run)
        if is_call:
            schedule += [step for step in steps if isinstance(step, Call)]
        else:
            schedule += map(
                renderer.segment, [[step] for step in steps] if step_by_step else [_checks_last(steps)]
            )
    return renderer.source(tuple(schedule))


def _checks_last(steps: Sequence[Step]) -> list[Step]:
    """Kernels clamp their indices, so checks can wait for the first write to state, and share its barrier."""
    rest = [step for step in steps if not isinstance(step, Require)]
    writes = (i for i, step in enumerate(rest) if any(x.buffer.kind == "input" for x in step.writes))
    first = next(writes, len(rest))
    return [*rest[:first], *(step for step in steps if isinstance(step, Require)), *rest[first:]]


class _Renderer:
    def __init__(self, program: Program, machine: Machine) -> None:
        self._program, self._machine = program, machine
        external = [buffer for buffer in program.buffers if buffer.kind != "arena"]
        self._slots = {buffer: slot for slot, buffer in enumerate(external, FIRST_BUFFER)}
        self._names: dict[tuple[str, str], str] = {}  # by parameters and body, so that equal kernels are one
        self._segments: list[list[list[str]]] = []
        self._checks: list[Require] = []
        self._scratch_bytes = 0

    def _pointer(self, buffer: Buffer) -> str:
        offsets = self._program.offsets
        address = f"(arena + {offsets[buffer]})" if buffer in offsets else f"table[{self._slots[buffer]}]"
        return f"({TYPES[buffer.dtype]}*){address}"

    def _touches(self, reads: Sequence[Access], writes: Sequence[Access], split: Split | None) -> list[Touch]:
        offsets = self._program.offsets
        return [
            touch(x, written, split, offsets) for written, xs in ((False, reads), (True, writes)) for x in xs
        ]

    def _launch(self, kernel: Kernel, in_loop: bool) -> tuple[str, list[Touch]]:
        buffers = dict.fromkeys(access.buffer for access in (*kernel.reads, *kernel.writes))
        pointers = {buffer: f"p{i}" for i, buffer in enumerate(buffers)}
        if kernel.operands:
            tiling = choose_tiling(kernel, self._machine, in_loop)
            lines, split = render_matmul(kernel, tiling, pointers, self._machine), tiling.split
            self._scratch_bytes = max(self._scratch_bytes, tiling.scratch_bytes)
        else:
            lines, split = render_loops(kernel, pointers, self._machine)
        parameters = ["int part", "i64 t", "void* scratch"]
        parameters += [f"{TYPES[buffer.dtype]}* __restrict {name}" for buffer, name in pointers.items()]
        name = self._names.setdefault(
            (", ".join(parameters), "\n".join(lines)), f"{kernel.kind}{len(self._names)}"
        )
        arguments = ", ".join(["part", "t" if in_loop else "0", "scratch", *map(self._pointer, buffers)])
        return f"PARTS({split.parts}) {name}({arguments});", self._touches(kernel.reads, kernel.writes, split)

    def _statements(self, step: Step, barriers: Barriers) -> list[str]:
        wait = ["worker.barrier();"]
        if isinstance(step, Kernel):
            launch, touches = self._launch(step, in_loop=False)
            return [*wait * barriers.needed_before(touches), launch]
        if isinstance(step, Require):
            self._checks.append(step)
            holds = f"({self._pointer(step.holds.buffer)})[{step.holds.index}]"
            needed = barriers.needed_before(self._touches(step.reads, (), None))
            return [*wait * needed, f"if (!{holds}) return {len(self._checks)};"]
        assert isinstance(step, Loop)
        launches = [self._launch(kernel, in_loop=True) for kernel in step.body]
        before, inside = barriers.in_loop([touches for _, touches in launches])
        count = step.variable.extent
        header = (
            f"for (i64 t = {count - 1}; t >= 0; t--)"
            if step.reverse
            else f"for (i64 t = 0; t < {count}; t++)"
        )
        body = [line for (launch, _), needed in zip(launches, inside) for line in (*wait * needed, launch)]
        return [*wait * before, *block(header, body)]

    def segment(self, steps: Sequence[Step]) -> int:
        barriers = Barriers()
        self._segments.append([self._statements(step, barriers) for step in steps])
        return len(self._segments) - 1

    def source(self, schedule: tuple[int | Call, ...]) -> Source:
        share = -(-self._scratch_bytes // _PAGE) * _PAGE
        headers = {key: f"void {name}({key[0]})" for key, name in self._names.items()}
        kernels = [
            block(f"KERNEL {header}", body.split("\n"), "}\n") for (_, body), header in headers.items()
        ]
        lines = [f"{header};" for header in headers.values()]
        locals_ = [
            f"char* const arena = (char*)table[{ARENA}];",
            f"void* const scratch = (char*)table[{SCRATCH}] + worker.id * {share}ll;",
        ]
        cases = []
        for number, steps in enumerate(self._segments):
            calls = []
            for first in range(0, len(steps), _STEPS_IN_A_FUNCTION):
                body = [line for step in steps[first : first + _STEPS_IN_A_FUNCTION] for line in step]
                header = f"KERNEL static int segment{number}_{first}(void* const* table, Worker& worker)"
                lines += ["", *block(header, [*locals_, *body, "return 0;"])]
                calls.append(f"if (int failed = segment{number}_{first}(table, worker)) return failed;")
            cases += block(f"if (segment == {number})", calls)
        team = block(
            f"return in_team({self._machine.threads}, [=](Worker worker)", [*cases, "return 0;"], "});"
        )
        lines += ["", *block('extern "C" EXPORT int nnf_run(void* const* table, int segment)', team), ""]
        lines += [
            'extern "C" EXPORT int nnf_repeat(void** table, const i64* strides, i64 count, i64* done) {'
        ]
        lines += [
            f"  return repeat(nnf_run, table, strides, {FIRST_BUFFER + len(self._slots)}, count, done);",
            "}",
            "",
        ]
        texts = tuple("\n".join(kernel) for kernel in kernels)
        scratch_bytes = share * self._machine.threads
        return Source(
            texts, "\n".join(lines), tuple(self._slots), schedule, tuple(self._checks), scratch_bytes
        )
