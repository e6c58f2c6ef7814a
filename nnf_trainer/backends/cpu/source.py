"""A program as C++ functions, and the data that says how to call them.

`run` in team.h runs one segment of it: the statements between two library calls. Its table points at the
arena, at scratch memory, at a `ThreadPool` if there are several threads, and then at each of
`CppSource.buffers`. The result is 0, or one more than the position of a check that failed.
"""

import dataclasses
import enum
import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from ...schedule.program import Buffer, Call, Loop, Program, Require, Statement
from .kernels import KernelCode
from .machine import PAGE, Machine, round_up
from .syntax import block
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
from .words import Image, Word, place, sequence, translation_unit

ARENA, SCRATCH, POOL, FIRST_BUFFER = range(4)  # positions in the table
_LINE_WIDTH = 110


class _Kind(enum.IntEnum):
    """Of an `Action` in team.h."""

    BARRIER, OWN_PARTS, ANY_PARTS, LOCKSTEP_LOOP, INDEPENDENT_LOOP, CHECK = range(6)


@dataclass(frozen=True)
class CppSource:
    image: Image  # whose roots are the segments
    buffers: tuple[Buffer, ...]  # those outside the arena, in the table's order
    schedule: tuple[int | Call, ...]  # segments and library calls, in order
    checks: tuple[Require, ...]
    scratch_bytes: int
    threads: int  # the most that it uses

    def whole(self, name: str) -> str:
        """A program of one segment as a file, which defines `extern "C" int name(void* const* table)`."""
        (segment,) = self.image.roots
        words = textwrap.wrap(", ".join(self.image.initializers("words")), _LINE_WIDTH)
        run = f"return run((const Segment*)(words + {segment}), table);"
        data = block(f"static const Word words[{len(self.image.words)}] =", words, "};\n")
        entry = block(f'extern "C" int {name}(Table table)', [run])
        return translation_unit(self.image.functions, [*data, *entry])


def render(program: Program, machine: Machine, one_by_one: bool = False) -> CppSource:
    """With `one_by_one`, each statement is a segment of its own, so that it can be timed."""
    machine = dataclasses.replace(machine, threads=useful_threads(program.steps, machine.threads))
    writer = _Writer(program, machine.threads)

    def segment(statements: Sequence[Statement]) -> int:
        actions = plan_actions(statements, machine, program.offsets)
        verify_actions(actions, program.offsets)
        return writer.add_segment(actions)

    schedule: list[int | Call] = []
    for are_calls, run in itertools.groupby(program.steps, lambda statement: statement.kind == "call"):
        if are_calls:
            schedule += [call for call in run if isinstance(call, Call)]
        elif one_by_one:
            schedule += [segment([statement]) for statement in run]
        else:
            schedule.append(segment(_with_checks_late(list(run))))
    return writer.finish(tuple(schedule))


def slots_of(program: Program) -> dict[Buffer, int]:
    """Where the table points at each buffer outside the arena."""
    external = [buffer for buffer in program.buffers if buffer.kind != "arena"]
    return {buffer: slot for slot, buffer in enumerate(external, FIRST_BUFFER)}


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


def _iterations(loop: Loop) -> tuple[int, int, int]:
    """The start, the stop and the step."""
    count = loop.variable.extent
    return (count - 1, -1, -1) if loop.reverse else (0, count, 1)


class _Writer:
    """Writes actions as the structs of team.h, and collects the checks and scratch memory that they need."""

    def __init__(self, program: Program, threads: int) -> None:
        self._offsets, self._threads = program.offsets, threads
        self._slots = slots_of(program)
        self._segments: list[Word] = []  # the actions of each
        self._checks: list[Require] = []
        self._scratch_bytes = 0  # for each thread, in whole pages

    def add_segment(self, actions: Sequence[Action]) -> int:
        """Returns its number."""
        self._segments.append(sequence(map(self._action, actions)))
        return len(self._segments) - 1

    def _action(self, action: Action) -> Word:
        match action:
            case Barrier():
                return (_Kind.BARRIER,)
            case SharedKernel(code=code, owned=owned):
                return _Kind.OWN_PARTS if owned else _Kind.ANY_PARTS, code.split.parts, self._kernel(code)
            case LockstepLoop():
                body = sequence(map(self._action, action.body))
                return _Kind.LOCKSTEP_LOOP, *_iterations(action.loop), body
            case IndependentLoop():
                body = sequence(map(self._kernel, action.body))
                return _Kind.INDEPENDENT_LOOP, *_iterations(action.loop), action.body[0].split.parts, body
            case Require(holds=holds):
                self._checks.append(action)
                return _Kind.CHECK, holds.buffer, holds.index.constant, len(self._checks)

    def _kernel(self, code: KernelCode) -> Word:
        self._scratch_bytes = max(self._scratch_bytes, round_up(code.scratch_bytes, PAGE))
        return code.closure

    def _place(self, buffer: Buffer) -> int:
        return (
            place(ARENA, self._offsets[buffer]) if buffer in self._offsets else place(self._slots[buffer], 0)
        )

    def finish(self, schedule: tuple[int | Call, ...]) -> CppSource:
        segments = [(self._threads, self._scratch_bytes, actions) for actions in self._segments]
        return CppSource(
            image=Image.of(segments, self._place),
            buffers=tuple(self._slots),
            schedule=schedule,
            checks=tuple(self._checks),
            scratch_bytes=self._scratch_bytes * self._threads,
            threads=self._threads,
        )
