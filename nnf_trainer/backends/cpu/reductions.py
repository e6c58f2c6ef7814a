"""Reductions: row by row, or down a block of columns at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...graph import ops
from ...graph.op_table import FLOAT_MAPS, REDUCTIONS
from ...schedule.index import Var
from ...schedule.program import Access, Kernel, Store
from .expressions import Expressions, stored_values
from .machine import PAGE, Split, pieces
from .nests import Ranges, nest_around, vector_last
from .syntax import block, literal

# How each reduction takes in one more term.
COMBINE = {"sum": "{} + {}", "max": "maximum({}, {})", "min": "minimum({}, {})"}
_COSTLY = FLOAT_MAPS | {"mix"}  # worth keeping from one pass over a row to the next
_LONGEST_STASH = 1024  # elements of a row, for such values to be kept on the stack
_BLOCK_VECTORS = 32  # of adjacent columns that are reduced together
_VECTORS_IN_REGISTERS = 6  # a block of no more is unrolled, if its loop is short
_SHORT_LOOP = 6  # instructions
_FEWEST_REREADS = 2  # of each element, for a reduction to wait on arithmetic rather than on memory
_MOST_TERMS_IN_TURN = 31  # the processor overlaps such short sums by itself


def render_reduction(code: Expressions, outer: Sequence[Var], split: Split, ranges: Ranges) -> list[str]:
    outer = vector_last(code, outer)
    if _gains_by_blocks(code):
        return _reduction_by_blocks(code, _ColumnBlock(code, outer, split, ranges), ranges)
    return _reduction(code, outer, ranges)


def _rounds(kernel: Kernel) -> list[int]:
    """How many passes over a row must be over before each value is known."""
    rounds: list[int] = []
    for x in kernel.body:
        rounds.append(max((rounds[i] for i in x.needs), default=0) + (x.op in REDUCTIONS))
    return rounds


def _reduction(code: Expressions, outer: Sequence[Var], ranges: Ranges) -> list[str]:
    """For each row, one pass for each round of reductions that wait for earlier ones, then one to store."""
    kernel, dependence = code.kernel, code.kernel.dependence()
    inner = vector_last(code, kernel.inner)
    rounds = _rounds(kernel)
    per_row = [i for i, variables in enumerate(dependence) if variables.isdisjoint(inner)]
    row_stores = [store for store in kernel.stores if store.access.index.variables.isdisjoint(inner)]
    element_stores = [store for store in kernel.stores if store not in row_stores]
    lines: list[str] = []
    stashed: dict[int, str] = {}  # costly values of earlier passes, and where they are
    for now in range(max(rounds) + 1):
        known = [i for i in per_row if rounds[i] <= now]
        if now > 0:  # those of round 0 are defined outside, and a pass defines its own reductions
            lines += [
                code.define(i) for i in known if rounds[i] == now and kernel.body[i].op not in REDUCTIONS
            ]
        reductions = [i for i, x in enumerate(kernel.body) if x.op in REDUCTIONS and rounds[i] == now + 1]
        stores = [store for store in element_stores if rounds[store.value] == now]
        if reductions or stores:
            lines += _pass_over_row(code, ranges, reductions, stores, known, stashed)
    before_any_pass = [i for i in per_row if rounds[i] == 0]
    return nest_around(code, outer, ranges, before_any_pass, [*lines, *map(code.store, row_stores)])


def _pass_over_row(
    code: Expressions,
    ranges: Ranges,
    reductions: Sequence[int],
    stores: Sequence[Store],
    known: Sequence[int],
    stashed: dict[int, str],
) -> list[str]:
    """Computes `reductions` and makes `stores`. The costly values on the way are added to `stashed`."""
    kernel = code.kernel
    inner = vector_last(code, kernel.inner)
    roots = [*(kernel.body[i].args[0] for i in reductions), *stored_values(stores)]
    values = code.needed(roots, [*known, *stashed])
    body = [f"const auto v{i} = {place};" for i, place in stashed.items()]
    body += [*map(code.define, values), *map(code.store, stores)]
    declarations = []
    if len(inner) == 1 and inner[0].extent <= _LONGEST_STASH:
        (row,) = inner
        step = code.lanes if row == code.variable else 1
        for i in (i for i in values if kernel.body[i].op in _COSTLY):
            stashed[i] = f"stash{i}[u64({row.name}) / {step}]"
            element_type = code.type(kernel.body[i].dtype, code.varies[i])
            declarations.append(f"{element_type} stash{i}[{_LONGEST_STASH // step}];")
            body.append(f"{stashed[i]} = v{i};")
    totals = [_accumulation(code, i) for i in reductions]
    loop = nest_around(code, inner, ranges, [], [*body, *(total.inside for total in totals)])
    return [*declarations, *(total.before for total in totals), *loop, *(total.after for total in totals)]


class _Accumulation(NamedTuple):
    """A reduction's lines of C++, by where they go with respect to the pass over the row."""

    before: str
    inside: str
    after: str


def _identity(code: Expressions, position: int, vector: bool) -> str:
    x = code.kernel.body[position]
    number = literal(ops.identity_of(x.op, x.dtype), x.dtype)
    return f"splat<{code.lanes}>({number})" if vector else number


def _accumulation(code: Expressions, position: int) -> _Accumulation:
    x, name = code.kernel.body[position], f"total{position}"
    across_lanes = code.variable in code.kernel.inner
    vector = across_lanes or code.varies[position]
    identity = _identity(code, position, vector)
    term, result = code.value(x.args[0], vector), name
    if across_lanes:
        result = f"fold({name}, [](auto a, auto b) {{ return {COMBINE[x.op].format('a', 'b')}; }})"
        if code.variable.extent % code.lanes:
            term = f"select(lane_numbers<{code.lanes}>() < live, {term}, {identity})"
    step = f"{name} = {COMBINE[x.op].format(name, term)};"
    return _Accumulation(f"auto {name} = {identity};", step, f"const auto v{position} = {result};")


def _gains_by_blocks(code: Expressions) -> bool:
    """Whether a reduction runs down columns, of which there are several vectors."""
    terms = math.prod(v.extent for v in code.kernel.inner)
    down_columns = code.variable in code.kernel.outer
    looks_up_rows = any(access.index.lookups for access in code.kernel.reads)  # then once for a whole block
    is_slow_in_turn = terms > _MOST_TERMS_IN_TURN or looks_up_rows or _rereads(code.kernel)
    return down_columns and code.variable.extent > code.lanes and is_slow_in_turn


def _rereads(kernel: Kernel) -> bool:
    """Whether a reduction's terms come from far fewer elements, as those of overlapping windows do."""
    terms = math.prod(v.extent for v in (*kernel.outer, *kernel.inner))
    return all(terms >= _FEWEST_REREADS * access.buffer.size for access in kernel.reads)


def _reduction_by_blocks(code: Expressions, columns: "_ColumnBlock", ranges: Ranges) -> list[str]:
    """As `_reduction`, but each step down the columns takes a block of vectors.

    So memory is read in order, and no addition waits for the one before.
    """
    kernel, dependence, rounds = code.kernel, code.kernel.dependence(), _rounds(code.kernel)
    row_stores = [store for store in kernel.stores if store.access.index.variables.isdisjoint(kernel.inner)]
    lines: list[str] = []
    for now in range(max(rounds) + 1):
        reductions = [i for i, x in enumerate(kernel.body) if x.op in REDUCTIONS and rounds[i] == now + 1]
        stores = [store for store in kernel.stores if store not in row_stores and rounds[store.value] == now]
        roots = [*(kernel.body[i].args[0] for i in reductions), *stored_values(stores)]
        if not roots:
            continue
        values = code.needed(roots, columns.held)
        per_element = [i for i in values if not dependence[i].isdisjoint(kernel.inner)]
        read = {*roots, *(j for i in per_element for j in kernel.body[i].needs)}
        per_column = [i for i in values if i in read and i not in per_element]
        start = [f"{columns.place(i)} = v{i};" for i in per_column]
        start += [f"{columns.place(i)} = {_identity(code, i, code.varies[i])};" for i in reductions]
        lines += columns.sweep(per_column, start)
        columns.held += per_column
        step = list(map(code.store, stores))
        for i in reductions:
            total, term = columns.place(i), code.value(kernel.body[i].args[0], code.varies[i])
            step.append(f"{total} = {COMBINE[kernel.body[i].op].format(total, term)};")
        lines += nest_around(code, kernel.inner, ranges, [], columns.sweep(roots, step, is_hot=True))
        columns.held += reductions
    lines += columns.sweep(stored_values(row_stores), list(map(code.store, row_stores)))
    return nest_around(code, columns.outside, ranges, [], columns.for_each_block(lines))


def _continues_columns(code: Expressions, variable: Var) -> bool:
    """Whether `variable` leads on to the next columns, in a tensor whose rows are pages apart."""

    def does(access: Access) -> bool:
        row_bytes = (access.index.stride(code.kernel.inner[-1]) or 0) * access.buffer.dtype.itemsize
        return access.index.stride(variable) == code.variable.extent and row_bytes >= PAGE

    return any(map(does, code.kernel.reads))


class _ColumnBlock:
    """Adjacent vectors of columns. Each value that is `held` has an array, with an entry a vector.

    Where the columns come in short groups, a block takes several groups.
    """

    def __init__(self, code: Expressions, outer: Sequence[Var], split: Split, ranges: Ranges) -> None:
        self._code, self._ranges = code, ranges
        self.held: list[int] = []
        vectors = pieces(max(split.sizes_of(code.variable)), code.lanes)
        self._vectors = pieces(vectors, pieces(vectors, _BLOCK_VECTORS))
        self._fits_registers = False
        if code.variable.extent == vectors * code.lanes:  # every block is alike, if its size divides this
            few = max(n for n in range(1, _VECTORS_IN_REGISTERS + 1) if vectors % n == 0)
            if few == vectors or (few > 1 and _rereads(code.kernel)):
                self._vectors, self._fits_registers = few, True
        self._is_whole = vectors == self._vectors
        self.outside = outer[:-1]  # the variables that stand still during a block
        self._group: Var | None = None
        self._groups = _BLOCK_VECTORS // vectors
        if self._groups > 1 and self.outside and _continues_columns(code, self.outside[-1]):
            *self.outside, self._group = self.outside

    def place(self, position: int) -> str:
        group = "" if self._group is None else f"[{self._group.name} - first_group]"
        return f"held{position}{group}[u64({self._code.variable.name} - low) / {self._code.lanes}]"

    def sweep(self, roots: Sequence[int], lines: Sequence[str], is_hot: bool = False) -> list[str]:
        """A loop over the block, which runs `lines` with `roots` defined."""
        code = self._code
        values = code.needed(roots, self.held)
        read = {*roots, *(j for i in values for j in code.kernel.body[i].needs)}
        fetches = [f"const auto v{i} = {self.place(i)};" for i in self.held if i in read]
        body = [*fetches, *map(code.define, values), *lines]
        if not (is_hot and self._fits_registers and len(values) <= _SHORT_LOOP):
            return self._for_each_group(code.loop(code.variable, "low", "high", body))
        position = [
            f"const i64 {code.variable.name} = low + {code.lanes} * n;",
            f"const int live = {code.lanes};",
        ]
        header = f"UNROLL for (int n = 0; n < {self._vectors}; n++)"
        return self._for_each_group(block(header, [*position, *body]))

    def _for_each_group(self, lines: list[str]) -> list[str]:
        return (
            lines if self._group is None else self._code.loop(self._group, "first_group", "end_group", lines)
        )

    def for_each_block(self, lines: Sequence[str]) -> list[str]:
        code, width = self._code, self._vectors * self._code.lanes
        room = self._vectors if self._fits_registers else _BLOCK_VECTORS
        shape = f"[{room}]" if self._group is None else f"[{self._groups}][{self._vectors}]"
        types = {i: code.type(code.kernel.body[i].dtype, code.varies[i]) for i in self.held}
        lines = [*(f"{name} held{i}{shape};" for i, name in types.items()), *lines]
        if self._group is not None:
            lines = _in_blocks("first_group", "end_group", self._ranges(self._group), self._groups, lines)
        low, high = self._ranges(code.variable)
        if self._is_whole:
            return [f"const i64 low = {low}, high = {high};", *lines]
        size = width if self._fits_registers else code.captures.size("block", width)
        return _in_blocks("low", "high", (low, high), size, lines)


def _in_blocks(
    start: str, stop: str, whole: tuple[str, str], size: int | str, lines: Sequence[str]
) -> list[str]:
    """Runs `lines` with the variables `start` and `stop` at the ends of each block of a range."""
    low, high = whole
    header = f"for (i64 {start} = {low}; {start} < {high}; {start} += {size})"
    return block(header, [f"const i64 {stop} = least({start} + {size}, {high});", *lines])
