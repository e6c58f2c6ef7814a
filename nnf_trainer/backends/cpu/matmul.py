"""A matmul kernel: its plan, operands and epilogue, as the data that matmul.h takes."""

import math

from ...schedule.index import Index, Var
from ...schedule.program import Buffer, Kernel
from .blocking import Blocking, Factor, Part
from .captures import CaptureList
from .cycles import CACHED
from .expressions import Expressions, lane_count, lane_stride, vector_cost
from .machine import CACHE_LINE, Machine, round_up
from .nests import nest
from .syntax import TYPES
from .words import CppFunction, Word, sequence

_LARGEST_PREFETCHED = 64 << 10  # bytes of an operand that waits in cache beside those in use
_SHORTEST_RUN = 2 * CACHE_LINE  # of its adjacent bytes, for listing their lines to pay
_FEWEST_WITH_OWN_TILES = 1 << 21  # multiply-adds in a part, for tiles with fixed strides to repay compiling
_IRREGULAR = 1 - 2**63  # as in tile.h
_PRODUCT = "Table table, i64 t, i64 b"  # the parameters that say which product is meant
_BAND = ("rows.start", "rows.end"), ("columns.start", "columns.end")  # as the two callbacks get it
_COST_OF_A_PACKER, _COST_OF_A_TILE, _COST_OF_A_SUM = 45, 25, 0.6


def multiplier(element: str, by_dots: bool = False) -> CppFunction:
    """The kernel that computes every matmul of one type."""
    method, cost = ("ByDots", 50) if by_dots else ("ByTiles", 350)
    return CppFunction(f"multiply<{element}, {method}<{element}>>", cost)


def packer(element: str, lanes: int, method: str) -> CppFunction:
    """One of those that serve panels of any width."""
    return CppFunction(f"pack_by_{method}<{element}, {lanes}>", 2 * _COST_OF_A_PACKER)


def render_matmul(kernel: Kernel, plan: Blocking, machine: Machine) -> Word:
    """A closure whose data is a `Matmul`."""
    assert kernel.operands
    a, b, split = plan.part.a, plan.part.b, plan.part.split
    element = TYPES[kernel.operands[0].buffer.dtype]
    variables = kernel.outer[0], a.outer, b.outer
    parts = (bound for part in range(split.parts) for v in variables for bound in split.range_of(v, part))
    # An update starts with the weights that were read last, which are the likeliest to be in cache.
    upwards = any(access.buffer.kind == "input" for access in kernel.writes)
    result, vectorized = _plain_result(kernel, plan), _epilogue_variable(kernel, plan, machine)
    unit = _unit_of_limit(kernel, plan, vectorized, machine)
    return (
        multiplier(element, plan.dots),
        *_plan(plan, element, upwards, unit),
        *_batch(a, kernel, plan, a.tile_stride(split, plan.mr)),
        *_batch(b, kernel, plan, b.outer_stride),
        tuple(parts),
        plan.shares_b,
        *_limit(kernel, plan, unit),
        *(result or (None, 0)),
        _foresight(kernel, plan),
        None if result else _epilogue(kernel, plan, vectorized, machine),
    )


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _locator(buffer: Buffer, start: Index) -> Word:
    captures = CaptureList()
    element = f"{captures.pointer(buffer)} + ({captures.index(start)})"
    return captures.closure("locate", "void*", _PRODUCT, [f"return {element};"])


def _batch(x: Factor, kernel: Kernel, plan: Blocking, outer_stride: int | None) -> list[Word]:
    assert kernel.operands
    start = _locator(kernel.operands[x.side].buffer, _start(x))
    axes = *_axis(x, x.outer, outer_stride), *_axis(x, x.depth, x.depth_stride)
    return [start, *axes, kernel.outer[0].extent if _prefetches_next(x, kernel, plan) else 0]


def _axis(x: Factor, variable: Var, stride: int | None) -> tuple[Word, Word]:
    offset = None
    if x.index.stride(variable) is None:
        captures = CaptureList()
        value = captures.index(x.index.part(variable))
        offset = captures.closure("offset", "i64", f"u64 {variable.name}", [f"return {value};"])
    return _IRREGULAR if stride is None else stride, offset


def _start(x: Factor) -> Index:
    """Of the operand of one product of the batch."""
    return x.index + x.index.part(x.outer) * -1 + x.index.part(x.depth) * -1


def _prefetches_next(x: Factor, kernel: Kernel, plan: Blocking) -> bool:
    """Whether to ask early for the next product's operand: if it is small, and all outgrow the cache."""
    batch = kernel.outer[0]
    axes = (x.outer, x.outer_stride), (x.depth, x.depth_stride)
    is_in_runs = any(stride == 1 and axis.extent * x.itemsize >= _SHORTEST_RUN for axis, stride in axes)
    is_worth_it = x.nbytes <= _LARGEST_PREFETCHED and x.nbytes * batch.extent > CACHED
    return plan.unrolled > 1 and batch in x.index.variables and is_in_runs and is_worth_it


def _plain_result(kernel: Kernel, plan: Blocking) -> tuple[Word, int] | None:
    """Where the result starts and how far apart its rows are, if tiles can store their sums there."""
    a, b, (result, *others) = plan.part.a, plan.part.b, kernel.writes
    is_plain = len(kernel.body) == 1 and not others
    is_one_pass = not plan.dots and plan.kc >= plan.part.depth
    row = result.index.stride(a.outer)
    takes_whole_vectors = result.index.stride(b.outer) == 1 and b.outer.extent % b.lanes == 0
    if not (is_plain and is_one_pass and takes_whole_vectors and row):
        return None
    start = result.index.substitute({a.outer: Index(), b.outer: Index()})
    return _locator(result.buffer, start), row


def _unit_of_limit(kernel: Kernel, plan: Blocking, vectorized: Var, machine: Machine) -> int:
    """The multiples at which a limit may cut its variable, so that tiles and vectors stay whole."""
    a, b = plan.part.a, plan.part.b
    lanes = math.lcm(a.lanes, lane_count(kernel, vectorized, machine.vector_bytes))
    if a.limited == a.outer:
        return math.lcm(plan.mr, lanes) if vectorized == a.outer or a.outer_stride is None else plan.mr
    if b.limited == b.outer:
        return math.lcm(plan.nr, lanes) if b.outer_stride is None else lanes
    return 1


def _limit(kernel: Kernel, plan: Blocking, unit: int) -> list[Word]:
    limit, part, captures = kernel.limit, plan.part, CaptureList()
    if limit is None:
        return [0, None, 0, 0, False]
    axis = [None, kernel.outer[0], part.a.outer, part.b.outer, part.a.depth].index(limit.variable)
    share = captures.closure("share", "Share", "Table table", [f"return {captures.share(limit)};"])
    adds_in_place = (
        sorted(x.op for x in kernel.body) == ["add", "load", "product"] and kernel.loads == kernel.writes
    )
    return [axis, share, limit.variable.extent, unit, adds_in_place]


def _plan(plan: Blocking, element: str, upwards: bool, unit: int) -> list[Word]:
    part = plan.part

    def tile_sizes(variable: Var, size: int) -> list[int]:
        """Each that occurs in any part, largest first."""
        extents = part.split.sizes_of(variable)
        if (
            variable == part.a.limited
        ):  # a part may have any number of units, and perhaps what is left after them
            extents += [n + rest for n in range(0, size + unit, unit) for rest in (0, variable.extent % unit)]
        whole = {size for extent in extents if extent >= size}
        tails = {extent % size for extent in extents if extent % size}
        return sorted(whole | tails, reverse=True)

    tilers = sequence(
        (height, width, _tiler(plan, element, height, width))
        for height in tile_sizes(part.a.outer, plan.mr)
        for width in tile_sizes(part.b.outer, plan.nr)
    )
    lanes, kc, room = (terms * part.a.per_term for terms in (part.a.lanes, plan.kc, plan.room))
    return [
        *(lanes, part.a.depth.extent, plan.mr, plan.nr, plan.mb, plan.mc, plan.nc, kc, room, plan.strip),
        *(_IRREGULAR if step is None else step for step in plan.steps),
        _packer_of_a(plan, element) if plan.pack_a else None,
        _packer_of(part.b, part, plan.nr, element) if plan.pack_b else None,
        plan.prefetch_a,
        upwards,
        tilers,
    ]


def _packer_of_a(plan: Blocking, element: str) -> CppFunction:
    if plan.part.a.per_term > 1:
        return _packer_of(plan.part.a, plan.part, plan.strip, element)
    return CppFunction(f"pack_strips<{element}, {plan.mr}, {_flag(not plan.prefetch_a)}>", _COST_OF_A_PACKER)


def _packer_of(x: Factor, part: Part, width: int, element: str) -> CppFunction:
    if part.packing(x) == "vectors":
        return CppFunction(f"pack_by_vectors<{element}, {x.lanes}, {width}>", _COST_OF_A_PACKER)
    return packer(element, x.lanes, part.packing(x))


def _tiler(plan: Blocking, element: str, height: int, width: int) -> CppFunction:
    """The function of tile.h for tiles of this size. It fixes only the strides that many products share."""
    a, b = plan.part.a, plan.part.b
    if plan.dots:
        strides = f"{a.outer_stride}, {b.outer_stride}"
        name = f"dot_products<{element}, {a.lanes}, {height}, {width}, {a.depth.extent}, {strides}>"
        return CppFunction(name, _COST_OF_A_TILE + _COST_OF_A_SUM * 4 * height * width)
    if plan.pack_b:  # which pads a panel to whole vectors, so that they need no mask to load
        width = round_up(width, b.lanes)
    unrolled = plan.unrolled if height == plan.mr and width > plan.nr - b.lanes else 1
    a_step, b_step = plan.steps
    is_large = (
        plan.part.batch * plan.part.rows * plan.part.columns * plan.part.depth >= _FEWEST_WITH_OWN_TILES
    )

    def step(stride: int | None, *common_terms: int) -> str:
        if stride is None:
            return "IRREGULAR"
        is_common = stride / a.per_term in common_terms
        return str(stride) if unrolled > 1 and is_large and is_common else "GIVEN"

    steps = f"{step(a_step, 1, plan.strip)}, {step(b_step, plan.nr)}"
    turns = f"{unrolled}, {_flag(plan.part.depth % unrolled > 0 or a.limited == a.depth)}"
    name = f"outer_products<{element}, {a.lanes}, {height}, {width}, {steps}, {turns}>"
    return CppFunction(name, _COST_OF_A_TILE + _COST_OF_A_SUM * unrolled * height * width / a.lanes)


def _foresight(kernel: Kernel, plan: Blocking) -> Word:
    """Lists the cache lines that the epilogue of a band touches, in tensors that outgrow the cache."""
    row, column = plan.part.a.outer, plan.part.b.outer
    ranges = dict(zip((row, column), _BAND))

    def over(variable: Var, step: int = 1) -> str:
        name, (low, high) = variable.name, ranges[variable]
        return f"for (i64 {name} = {low}; {name} < {high}; {name} += {step})"

    captures, lines = CaptureList(), []
    for access in dict.fromkeys((*kernel.loads, *kernel.writes)):
        index, per_line = access.index, CACHE_LINE // access.buffer.dtype.itemsize
        is_stream = {row, column} <= index.variables and not index.lookups and access.buffer.nbytes > CACHED
        if plan.unrolled == 1 or not is_stream:
            continue
        element = f"{captures.pointer(access.buffer)} + ({captures.index(index)})"
        for along, across in ((column, row), (row, column)):
            low, high = ranges[along]
            if index.stride(along) == 1:
                run = f"const i64 {along.name} = {low}; wanted.add({element}, {high} - {low});"
                lines.append(f"{over(across)} {{ {run} }}")
            elif lane_stride(index, along, per_line) == 1:
                lines.append(f"{over(across)} {over(along, per_line)} wanted.add({element}, 1);")
    parameters = f"{_PRODUCT}, Wanted& wanted, Range rows, Range columns"
    return captures.closure("foresee", "void", parameters, lines) if lines else None


def _place_in_block(plan: Blocking) -> Index:
    return Index.of(plan.part.a.outer) * plan.nc + Index.of(plan.part.b.outer)


def _epilogue_variable(kernel: Kernel, plan: Blocking, machine: Machine) -> Var:
    """The one that its vectors run along."""
    row, column, split = plan.part.a.outer, plan.part.b.outer, plan.part.split

    def blocks_start_on_a_vector(variable: Var, block_size: int) -> bool:
        lanes = lane_count(kernel, variable, machine.vector_bytes)
        is_one_block = block_size >= max(split.sizes_of(variable)) and variable != plan.part.a.limited
        return split.cuts_at_multiples(variable, lanes) and (is_one_block or block_size % lanes == 0)

    choices = [v for v, size in ((column, plan.nc), (row, plan.mb)) if blocks_start_on_a_vector(v, size)]
    return min(choices, key=lambda v: vector_cost(kernel, v, machine.vector_bytes, [_place_in_block(plan)]))


def _epilogue(kernel: Kernel, plan: Blocking, vectorized: Var, machine: Machine) -> Word:
    """The kernel's body, over one band of finished sums."""
    row, column, in_block = plan.part.a.outer, plan.part.b.outer, _place_in_block(plan)
    captures = CaptureList()
    code = Expressions(kernel, vectorized, lane_count(kernel, vectorized, machine.vector_bytes), captures)
    code.product = (f"(sums - {captures.stride(plan.nc)} * rows.start - columns.start)", in_block)
    order = [row, column] if vectorized == column else [column, row]
    lines = nest(code, order, dict(zip((row, column), _BAND)).__getitem__, kernel.stores)
    element = next(TYPES[x.dtype] for x in kernel.body if x.op == "product")
    parameters = f"{_PRODUCT}, const {element}* sums, Range rows, Range columns"
    return captures.closure("epilogue", "void", parameters, lines)
