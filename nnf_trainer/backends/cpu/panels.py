"""Shares the packing of a matmul's operand among the threads, or among the iterations of a loop.

The packing becomes a kernel of its own, which copies the whole operand to panels in the arena. The matmul
then reads those in place, so memory, barriers and their verification need know nothing of it.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from ...schedule.index import Index, Var, digit
from ...schedule.lowering import register_type
from ...schedule.program import Access, Buffer, Instruction, Kernel, Loop, Statement, Store
from . import cycles
from .blocking import SPARE_DEPTHS, Blocking, Factor, per_term
from .cores import core_of
from .machine import Machine
from .team import useful_threads
from .tiling import FEWEST_BALANCED, choose_tiling, estimate

_LARGEST = 8 << 20  # bytes of panels: more would outgrow the last cache, and add to a step's peak
_MOST_PANELS_IN_PLACE = 4  # a narrower weight is read as it lies
_LEAST_GAIN = 0.01  # of a product's time


def share_packing(statements: Sequence[Statement], machine: Machine | None) -> list[Statement]:
    """With no `machine`, the number of threads is not known, and only loops share."""
    if machine:
        machine = dataclasses.replace(machine, threads=useful_threads(statements, machine.threads))
    names = (f"panels{number}" for number in itertools.count())
    result: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Loop):
            result += _packed_before(statement, core_of(machine).loop_panel, names)
        elif machine and isinstance(statement, Kernel) and _may_gain(statement):
            result += _cheapest_form(statement, machine, names)
        else:
            result.append(statement)
    return result


def _packed_before(loop: Loop, width: int, names: Iterator[str]) -> list[Statement]:
    """The loop, after a copy of each wide weight that all its iterations multiply by."""
    copies, body, written = [], list(loop.body), {access.buffer for access in loop.writes}
    for position, kernel in enumerate(loop.body):
        if kernel.operands and kernel.outer[0].extent == 1:
            weight, columns = kernel.operands[1], kernel.outer[2].extent
            is_invariant = weight.buffer not in written and loop.variable not in weight.index.variables
            is_wide = columns > _MOST_PANELS_IN_PLACE * width and columns % width == 0
            if is_invariant and is_wide and kernel.inner[0].extent % per_term(weight.buffer.dtype) == 0:
                copy, body[position] = _in_panels(kernel, 1, width, next(names))
                copies.append(copy)
    return [*copies, dataclasses.replace(loop, body=tuple(body))]


def _may_gain(kernel: Kernel) -> bool:
    """Only a single, large product does."""
    work = math.prod(v.extent for v in (*kernel.outer, *kernel.inner))
    return bool(kernel.operands) and kernel.outer[0].extent == 1 and work >= FEWEST_BALANCED


def _cheapest_form(matmul: Kernel, machine: Machine, names: Iterator[str]) -> list[Kernel]:
    """The matmul, after a copy of each operand for which that pays, the smaller first."""
    copies, weights = [], core_of(machine).weights
    for side in sorted((0, 1), key=lambda side: matmul.outer[1 + side].extent):
        plan, present = choose_tiling(matmul, machine, in_loop=False), estimate(matmul, machine)
        x = plan.part.a if plan.part.a.side == side else plan.part.b
        to_beat = present * (1 - _LEAST_GAIN) - cycles.shared_packing(x, machine.threads, weights)
        if plan.dots or x.nbytes > _LARGEST or to_beat < cycles.least(plan, machine.threads, weights):
            continue
        if width := _panel_width(x, plan):
            copy, on_panels = _in_panels(matmul, side, width, next(names))
            if estimate(on_panels, machine) < to_beat:
                copies.append(copy)
                matmul = on_panels
    return [*copies, matmul]


def _panel_width(x: Factor, plan: Blocking) -> int | None:
    """One that suits the tiles and divides the operand, if that can be copied by whole vectors."""
    if not (x.outer_is_vector or x.depth_is_vector) or x.depth.extent % x.per_term:
        return None
    suited = plan.nr if x is plan.part.b else math.lcm(plan.mr, x.lanes)
    widths = (width for width in (suited, 2 * x.lanes) if width >= 2 * x.lanes)
    return next((width for width in widths if x.outer.extent % width == 0 and x.outer.extent > width), None)


def _in_panels(matmul: Kernel, side: int, width: int, name: str) -> tuple[Kernel, Kernel]:
    """The copy of one operand, and the matmul that reads it."""
    assert matmul.operands
    operand, outer, (depth,) = matmul.operands[side], matmul.outer[1 + side], matmul.inner
    panel, lane = Var("panel", outer.extent // width), Var("column", width)
    dtype = operand.buffer.dtype
    together = per_term(dtype)
    panel_size = (depth.extent + SPARE_DEPTHS * together) * width
    panels = Buffer("arena", name, dtype, panel.extent * panel_size)

    def element(position: Index) -> Access:
        which, within = digit(position, width, panel.extent), digit(position, 1, width)
        term, half = (
            digit(Index.of(depth), together, depth.extent // together),
            digit(Index.of(depth), 1, together),
        )
        return Access(panels, which * panel_size + (term * width + within) * together + half)

    position = Index.of(panel) * width + Index.of(lane)
    source = Access(operand.buffer, operand.index.substitute({outer: position}))
    as_it_lies = (depth, panel, lane) if source.index.stride(lane) == 1 else (panel, depth, lane)
    load = Instruction("load", register_type(dtype), attr=source)
    copy = Kernel(as_it_lies, (), (load,), (Store(element(position), 0),), origins=matmul.origins)
    if matmul.limit and (variable := {outer: panel, depth: depth}.get(matmul.limit.variable)):
        copy = dataclasses.replace(copy, limit=dataclasses.replace(matmul.limit, variable=variable))
    left, right = (element(Index.of(outer)) if i == side else x for i, x in enumerate(matmul.operands))
    return copy, dataclasses.replace(matmul, operands=(left, right))
