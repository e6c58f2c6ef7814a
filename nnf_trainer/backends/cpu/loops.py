"""Maps, reductions and scatters: which variable fills the vectors, and which one the threads share."""

import math

from ...schedule.index import Var
from ...schedule.program import Kernel
from .captures import CaptureList
from .expressions import Expressions, lane_count, vector_cost
from .machine import Machine, Split
from .nests import nest, ranges_of, vector_last
from .reductions import render_reduction
from .syntax import TYPES, block
from .words import Word

_FEWEST_SHARED = 256  # elements
_MOST_OFFSETS_AS_DATA = 4  # each takes a register, where in the code it would be a part of an address
_PARAMETERS = "Table table, i64 t, int part, bool first, void* scratch"  # of words.h's Kernel
_ONE = Var("one", 1)


def render_loops(kernel: Kernel, machine: Machine) -> tuple[Word, Split]:
    """Its closure, and the parts that this takes."""
    offsets = {access.index.constant for access in (*kernel.reads, *kernel.writes)}
    captures = CaptureList(fixed_layout=len(offsets) > _MOST_OFFSETS_AS_DATA)
    lines, split = _transposition(kernel, captures, machine) or _loops(kernel, captures, machine)
    return captures.closure(kernel.kind, "void", _PARAMETERS, lines), split


def _loops(kernel: Kernel, captures: CaptureList, machine: Machine) -> tuple[list[str], Split]:
    outer = kernel.outer or (_ONE,)
    # A scatter's stores may collide along its inner variable, which so cannot be the lanes of a vector.
    candidates = outer if kernel.kind == "scatter" else (*outer, *kernel.inner)
    vectorized = min(reversed(candidates), key=lambda v: vector_cost(kernel, v, machine.vector_bytes))
    code = Expressions(kernel, vectorized, lane_count(kernel, vectorized, machine.vector_bytes), captures)
    size = math.prod(v.extent for v in (*outer, *kernel.inner))
    threads = machine.threads if size >= _FEWEST_SHARED else 1
    splits = [Split.even(v, threads, code.lanes if v == vectorized else 1) for v in outer]
    split = Split.first_balanced(splits)  # the outermost, so that rows stay with their thread
    # Blocks of columns are laid out for the sizes of the parts, which a limit would change.
    limit = None if kernel.inner and kernel.limit and kernel.limit.variable == vectorized else kernel.limit
    ranges = ranges_of(split, captures, {vectorized: code.lanes}, limit)
    if kernel.kind == "reduce":
        return render_reduction(code, outer, split, ranges), split
    return nest(code, vector_last(code, (*outer, *kernel.inner)), ranges, kernel.stores), split


def _transposition(kernel: Kernel, captures: CaptureList, machine: Machine) -> tuple[list[str], Split] | None:
    """A plain copy that swaps the contiguous axis, in squares of whole vectors."""
    if kernel.kind != "map" or [x.op for x in kernel.body] != ["load"] or len(kernel.stores) != 1:
        return None
    source, target = kernel.reads[0], kernel.writes[0]
    lanes = machine.vector_bytes // max(4, source.buffer.dtype.itemsize)
    affine = all(x.index.stride(v) is not None for x in (source, target) for v in kernel.outer)
    if not affine or source.buffer.dtype != target.buffer.dtype or source.buffer.size >= 2**31:
        return None
    whole_vectors = [v for v in kernel.outer if v.extent % lanes == 0]
    read_along = next((v for v in whole_vectors if source.index.stride(v) == 1), None)
    written_along = next((v for v in whole_vectors if target.index.stride(v) == 1), None)
    if read_along is None or written_along is None or read_along == written_along:
        return None
    square = (written_along, read_along)
    steps = {**{v: 1 for v in kernel.outer if v not in square}, **dict.fromkeys(square, lanes)}
    outermost = next(iter(steps))
    split = Split.even(outermost, machine.threads, steps[outermost])
    source_row = captures.stride(source.index.stride(written_along) or 0)
    target_row = captures.stride(target.index.stride(read_along) or 0)
    rows = f"lane_numbers<{lanes}>() * i32({source_row}), {lanes}, {lanes}"
    start, out = (f"{captures.pointer(x.buffer)} + ({captures.index(x.index)})" for x in (source, target))
    lines = [f"pack_square<{TYPES[source.buffer.dtype]}, {lanes}>({start}, {rows}, {out}, {target_row});"]
    ranges = ranges_of(split, captures, steps, kernel.limit)
    for v, step in reversed(steps.items()):
        low, high = ranges(v)
        lines = block(f"for (i64 {v.name} = {low}; {v.name} < {high}; {v.name} += {step})", lines)
    return lines, split
