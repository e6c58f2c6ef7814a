"""A program as C++ source.

    extern "C" int nnf_run(void* const* table, int segment);

runs one segment: the statements between two library calls. `table` points at the arena, at scratch memory,
at a `ThreadPool` if there are several threads, and then at each of `CppSource.buffers`. The result is 0, or
one more than the position of a check that failed.

`nnf_repeat` runs a program of one segment many times: see `repeat` in team.h.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...schedule.program import Buffer, Call, Loop, Program, Require, Statement
from .expressions import TYPES, block
from .kernels import KernelCode
from .machine import PAGE, Machine, round_up
from .team import (
    Action,
    Barrier,
    IndependentLoop,
    LockstepLoop,
    SharedKernel,
    plan_actions,
    useful_threads,
    verify_actions,
)

ARENA, SCRATCH, POOL, FIRST_BUFFER = range(4)  # positions in the table
_ACTIONS_IN_A_FUNCTION = 64  # compilers take more than linear time over long functions
_INCLUDES = '#include "matmul.h"\n#include "pointwise.h"\n#include "team.h"\n'


@dataclass(frozen=True)
class CppSource:
    kernels: tuple[str, ...]  # each a function
    driver: str  # the functions that call them
    buffers: tuple[Buffer, ...]  # those outside the arena, in the table's order
    schedule: tuple[int | Call, ...]  # segments and library calls, in order
    checks: tuple[Require, ...]
    scratch_bytes: int
    threads: int  # the most that it uses

    def files(self, count: int) -> list[str]:
        """The source, as at most `count` translation units of about equal length."""
        count = max(1, min(count, len(self.kernels)))
        units: list[list[str]] = [[] for _ in range(count)]
        lengths = [0] * count
        for text in (self.driver, *sorted(self.kernels, key=len, reverse=True)):
            shortest = lengths.index(min(lengths))
            units[shortest].append(text)
            lengths[shortest] += len(text)
        return ["\n".join([_INCLUDES, "namespace nnf {\n", *unit, "}  // namespace nnf\n"]) for unit in units]


def render(program: Program, machine: Machine, one_by_one: bool = False) -> CppSource:
    """With `one_by_one`, each statement is a segment of its own, so that it can be timed."""
    machine = dataclasses.replace(machine, threads=useful_threads(program.steps, machine.threads))
    writer = _CppWriter(program, machine.threads)

    def segment(statements: Sequence[Statement]) -> int:
        actions = plan_actions(statements, machine, program.offsets)
        verify_actions(actions, program.offsets)
        return writer.add_segment(actions)

    schedule: list[int | Call] = []
    for are_calls, run in itertools.groupby(program.steps, lambda statement: isinstance(statement, Call)):
        if are_calls:
            schedule += [call for call in run if isinstance(call, Call)]
        elif one_by_one:
            schedule += [segment([statement]) for statement in run]
        else:
            schedule.append(segment(_with_checks_late(list(run))))
    return writer.finish(tuple(schedule))


def _with_checks_late(statements: Sequence[Statement]) -> list[Statement]:
    """Moves the checks to just before the first write to state, so that they need one barrier between them.

    The kernels that they pass are safe to run unchecked, because those clamp their indices.
    """
    checks = [x for x in statements if isinstance(x, Require)]
    others = [x for x in statements if not isinstance(x, Require)]
    first_update = next((i for i, x in enumerate(others) if _writes_state(x)), len(others))
    return [*others[:first_update], *checks, *others[first_update:]]


def _writes_state(statement: Statement) -> bool:
    return any(access.buffer.kind == "input" for access in statement.writes)


def _loop_header(loop: Loop) -> str:
    count = loop.variable.extent
    if loop.reverse:
        return f"for (i64 t = {count - 1}; t >= 0; t--)"
    return f"for (i64 t = 0; t < {count}; t++)"


class _KernelFunction(NamedTuple):
    """All but the name, so that kernels which differ only in their buffers are compiled once."""

    parameters: str
    body: tuple[str, ...]


class _CppWriter:
    """Writes actions as calls, and collects the functions, checks and scratch memory that they need."""

    def __init__(self, program: Program, threads: int) -> None:
        self._offsets, self._threads = program.offsets, threads
        external = [buffer for buffer in program.buffers if buffer.kind != "arena"]
        self._slots = {buffer: slot for slot, buffer in enumerate(external, FIRST_BUFFER)}
        self._names: dict[_KernelFunction, str] = {}
        self._segments: list[list[list[str]]] = []  # the lines of each action of each segment
        self._checks: list[Require] = []
        self._scratch_bytes = 0  # for each thread, in whole pages

    def add_segment(self, actions: Sequence[Action]) -> int:
        """Returns its number."""
        self._segments.append([self._lines(action) for action in actions])
        return len(self._segments) - 1

    def _lines(self, action: Action, in_loop: bool = False) -> list[str]:
        match action:
            case Barrier():
                return ["worker.barrier();"]
            case SharedKernel(code=code, owned=owned):
                arguments = [str(code.split.parts), "t" if in_loop else "0", self._name(code)]
                arguments += map(self._pointer, code.pointers)
                return [f"worker.{'own_parts' if owned else 'any_parts'}({', '.join(arguments)});"]
            case LockstepLoop():
                lines = [line for inner in action.body for line in self._lines(inner, in_loop=True)]
                return block(_loop_header(action.loop), lines)
            case IndependentLoop():
                parts = action.body[0].split.parts
                taking = (
                    f"for (int part = worker.start({parts}); part != NO_PART; part = worker.take({parts}))"
                )
                return block(taking, block(_loop_header(action.loop), list(map(self._call, action.body))))
            case Require(holds=holds):
                self._checks.append(action)
                return [f"if (!({self._pointer(holds.buffer)})[{holds.index}]) return {len(self._checks)};"]

    def _call(self, code: KernelCode) -> str:
        arguments = ["part", "true", "t", "worker.scratch", *map(self._pointer, code.pointers)]
        return f"{self._name(code)}({', '.join(arguments)});"

    def _name(self, code: KernelCode) -> str:
        """Of the function, which is a `Kernel` of team.h."""
        self._scratch_bytes = max(self._scratch_bytes, round_up(code.scratch_bytes, PAGE))
        parameters = ["int part", "bool first", "i64 t", "void* scratch"]
        parameters += [f"{TYPES[buffer.dtype]}* __restrict {name}" for buffer, name in code.pointers.items()]
        function = _KernelFunction(", ".join(parameters), tuple(code.lines))
        return self._names.setdefault(function, f"{code.kernel.kind}{len(self._names)}")

    def _pointer(self, buffer: Buffer) -> str:
        if buffer in self._offsets:
            return f"({TYPES[buffer.dtype]}*)(arena + {self._offsets[buffer]})"
        return f"({TYPES[buffer.dtype]}*)table[{self._slots[buffer]}]"

    def finish(self, schedule: tuple[int | Call, ...]) -> CppSource:
        declarations, definitions = [], []
        for function, name in self._names.items():
            signature = f"void {name}({function.parameters})"
            declarations.append(f"{signature};")
            definitions.append("\n".join(block(f"KERNEL {signature}", function.body, "}\n")))
        return CppSource(
            kernels=tuple(definitions),
            driver="\n".join([*declarations, *self._driver()]),
            buffers=tuple(self._slots),
            schedule=schedule,
            checks=tuple(self._checks),
            scratch_bytes=self._scratch_bytes * self._threads,
            threads=self._threads,
        )

    def _driver(self) -> list[str]:
        functions, cases = [], []
        for number, actions in enumerate(self._segments):
            calls = []
            for first in range(0, len(actions), _ACTIONS_IN_A_FUNCTION):
                name = f"segment{number}_{first}"
                functions += ["", *self._function(name, actions[first : first + _ACTIONS_IN_A_FUNCTION])]
                calls.append(f"if (int failed = {name}(table, worker)) return failed;")
            cases += block(f"if (segment == {number})", calls)
        team = f"in_team<{self._threads}>((const ThreadPool*)table[{POOL}], [=](Worker worker)"
        run = block(f"return {team}", [*cases, "return 0;"], "});")
        repeat = f"return repeat(nnf_run, table, strides, {FIRST_BUFFER + len(self._slots)}, count, done);"
        return [
            *functions,
            "",
            *block('extern "C" EXPORT int nnf_run(void* const* table, int segment)', run),
            "",
            *block(
                'extern "C" EXPORT int nnf_repeat(void** table, const i64* strides, i64 count, i64* done)',
                [repeat],
            ),
            "",
        ]

    def _function(self, name: str, actions: Sequence[Sequence[str]]) -> list[str]:
        body = [
            f"char* const arena = (char*)table[{ARENA}];",
            f"worker.scratch = (char*)table[{SCRATCH}] + worker.id * {self._scratch_bytes}ll;",
            *itertools.chain.from_iterable(actions),
            "return 0;",
        ]
        return block(f"KERNEL static int {name}(void* const* table, Worker& worker)", body)
