"""What a team of threads does to run some statements: who takes which parts, and where all must wait.

The result is a list of actions, which is verified and then written out one for one, on top of team.h.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...schedule.program import Buffer, Call, Kernel, Loop, Require, Statement
from ...schedule.verify import Activity, verify_concurrent, verify_independent_parts
from .barriers import Barriers, Touch, barriers_in_loop, touches_of
from .cores import core_of
from .kernels import KernelCode, render_kernel, work_of
from .machine import Grid, Machine, Split
from .tiling import FEWEST_BALANCED

_WORK_FOR_A_THREAD = 1_000_000  # multiply-adds, or the like: for less, waking a thread does not pay
_AMPLE_WORK = 8_000_000  # beside which the cost of one more thread is small
_MOST_PARTS_FOR_A_THREAD = 4  # of a loop that each goes through alone


@dataclass(frozen=True)
class Barrier:
    """Each thread waits until all have come this far."""


@dataclass(frozen=True)
class SharedKernel:
    """If `owned`, thread `i` runs part `i`. Otherwise each part goes to whichever thread gets to it."""

    code: KernelCode
    owned: bool

    @property
    def division(self) -> Split | None:
        """None if a thread has no rows of its own."""
        split, limit = self.code.split, isinstance(self.code.kernel, Kernel) and self.code.kernel.limit
        moves = limit and limit.variable == split.variable and split.parts > 1
        return split if self.owned and not isinstance(split, Grid) and not moves else None


@dataclass(frozen=True)
class LockstepLoop:
    """Every thread goes through every iteration."""

    loop: Loop
    body: tuple[Barrier | SharedKernel, ...]


@dataclass(frozen=True)
class IndependentLoop:
    """Whichever thread gets to a part takes it through all iterations, and waits for no other."""

    loop: Loop
    body: tuple[KernelCode, ...]


Action = Barrier | SharedKernel | LockstepLoop | IndependentLoop | Require  # every thread makes each check


def useful_threads(statements: Sequence[Statement], most: int) -> int:
    """Each thread adds a fixed cost and divides the work. The sum is least at the root of their ratio.

    A large step takes every thread to which it can give ample work.
    """
    work = sum(map(work_of, statements))
    wanted = max(round(math.sqrt(work / _WORK_FOR_A_THREAD)), work // _AMPLE_WORK)
    return max(1, min(most, wanted))


def plan_actions(
    statements: Sequence[Statement], machine: Machine, offsets: Mapping[Buffer, int]
) -> list[Action]:
    """`statements` holds no library call."""
    barriers = Barriers()
    actions: list[Action] = []
    for statement in statements:
        action, touches = _action_for(statement, machine, offsets)
        if barriers.needed_before(touches):
            actions.append(Barrier())
        actions.append(action)
    return actions


def _action_for(
    statement: Statement, machine: Machine, offsets: Mapping[Buffer, int]
) -> tuple[Action, list[Touch]]:
    if isinstance(statement, Require):
        return statement, touches_of(statement, None, offsets)
    if isinstance(statement, Kernel | Call):
        code = render_kernel(statement, machine)
        shared = SharedKernel(code, owned=code.split.parts <= machine.threads)
        return shared, touches_of(statement, shared.division, offsets)
    assert isinstance(statement, Loop)
    if independent := _independent_loop(statement, machine, offsets):
        return independent, touches_of(statement, None, offsets)
    return _lockstep_loop(statement, machine, offsets)


def _independent_loop(loop: Loop, machine: Machine, offsets: Mapping[Buffer, int]) -> IndependentLoop | None:
    """None unless the loop is heavy, and has enough rows for more parts than threads, that never meet."""
    rows = min((kernel.outer[1].extent for kernel in loop.body if kernel.operands), default=0)
    parts = min(rows // core_of(machine).loop_rows, _MOST_PARTS_FOR_A_THREAD * machine.threads)
    if machine.threads == 1 or parts <= machine.threads or work_of(loop) < FEWEST_BALANCED:
        return None
    a_thread_for_each_part = dataclasses.replace(machine, threads=parts)
    body = [render_kernel(kernel, a_thread_for_each_part, in_loop=True) for kernel in loop.body]
    if any(code.split.parts != parts for code in body):
        return None
    if any(barriers_in_loop([touches_of(code.kernel, code.split, offsets) for code in body])):
        return None
    return IndependentLoop(loop, tuple(body))


def _lockstep_loop(
    loop: Loop, machine: Machine, offsets: Mapping[Buffer, int]
) -> tuple[LockstepLoop, list[Touch]]:
    kernels = [render_kernel(kernel, machine, in_loop=True) for kernel in loop.body]
    touches = [touches_of(code.kernel, code.split, offsets) for code in kernels]
    body: list[Barrier | SharedKernel] = []
    for code, must_wait in zip(kernels, barriers_in_loop(touches)):
        if must_wait:
            body.append(Barrier())
        body.append(SharedKernel(code, owned=True))
    return LockstepLoop(loop, tuple(body)), [touch for own in touches for touch in own]


def verify_actions(actions: Sequence[Action], offsets: Mapping[Buffer, int]) -> None:
    """Raises unless all that lies between two barriers can run at once. It knows nothing of barriers.py."""
    since_barrier: list[Activity] = []
    for action in (*_unrolled(actions), Barrier()):
        match action:
            case Barrier():
                verify_concurrent(since_barrier, offsets)
                since_barrier = []
            case SharedKernel(code=code):
                since_barrier.append(Activity([code.kernel], action.division))
            case IndependentLoop(body=body):
                verify_independent_parts([Activity([code.kernel], code.split) for code in body], offsets)
                since_barrier.append(Activity([code.kernel for code in body]))
            case Require():
                since_barrier.append(Activity([action]))


def _unrolled(actions: Sequence[Action]) -> Iterator[Action]:
    """Two iterations stand for all, since an access in a loop is taken to reach as far as it ever does."""
    for action in actions:
        if isinstance(action, LockstepLoop):
            yield from (*action.body, *action.body)
        else:
            yield action
