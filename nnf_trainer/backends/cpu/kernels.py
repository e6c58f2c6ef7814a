"""One kernel as a closure of words.h, by whichever generator suits it."""

import dataclasses
import math
from dataclasses import dataclass

from ...schedule.program import Call, Kernel, Loop, Statement
from .attention import render_attention, work_of_attention
from .loops import render_loops
from .machine import Machine, Split
from .matmul import render_matmul
from .shallow import as_map
from .tiling import FEWEST_SPLIT, choose_tiling
from .words import Word

_WORK_OF_AN_INSTRUCTION = 2  # in multiply-adds


@dataclass(frozen=True)
class KernelCode:
    """`closure` runs any one part of `split`."""

    kernel: Kernel | Call
    closure: Word
    split: Split
    scratch_bytes: int = 0  # for each thread


def work_of(statement: Statement) -> int:
    """Roughly, in multiply-adds. A library call is not our threads' work."""
    if isinstance(statement, Loop):
        return statement.variable.extent * sum(map(work_of, statement.body))
    if isinstance(statement, Call) and statement.kind == "attention":
        return work_of_attention(statement)
    if not isinstance(statement, Kernel):
        return 0
    points = math.prod(variable.extent for variable in statement.outer)
    depth = math.prod(variable.extent for variable in statement.inner)
    body = _WORK_OF_AN_INSTRUCTION * len(statement.body)
    if statement.operands:  # the body is an epilogue, which runs once for each sum
        return points * (depth + body)
    return points * depth * body


def render_kernel(kernel: Kernel | Call, machine: Machine, in_loop: bool = False) -> KernelCode:
    if isinstance(kernel, Call):
        return KernelCode(kernel, *render_attention(kernel, machine))
    if not kernel.operands:
        return KernelCode(kernel, *render_loops(kernel, machine))
    if shallow := as_map(kernel, machine.vector_bytes):
        if work_of(kernel) < FEWEST_SPLIT:
            machine = dataclasses.replace(machine, threads=1)
        return KernelCode(kernel, *render_loops(shallow, machine))
    blocking = choose_tiling(kernel, machine, in_loop)
    closure = render_matmul(kernel, blocking, machine)
    return KernelCode(kernel, closure, blocking.part.split, blocking.scratch_bytes)
