"""A matmul kernel: its plan, operands and epilogue, as the data that matmul.h takes."""

from collections.abc import Mapping

from ...schedule.index import Index, Var
from ...schedule.program import Buffer, Kernel
from .blocking import Blocking, Factor
from .cycles import CACHED
from .expressions import TYPES, Expressions, block, lane_count, lane_stride, vector_cost
from .machine import CACHE_LINE, Machine, round_up
from .nests import nest

_LARGEST_PREFETCHED = 64 << 10  # bytes of an operand that waits in cache beside those in use
_SHORTEST_RUN = 2 * CACHE_LINE  # of its adjacent bytes, for listing their lines to pay
_BAND = ("rows.start", "rows.end"), ("columns.start", "columns.end")  # as the two callbacks get it


def render_matmul(
    kernel: Kernel, plan: Blocking, pointers: Mapping[Buffer, str], machine: Machine
) -> list[str]:
    assert kernel.operands
    a, b, split = plan.part.a, plan.part.b, plan.part.split
    element = TYPES[kernel.operands[0].buffer.dtype]
    result = _plain_result(kernel, plan, pointers)
    fields = [
        "plan",
        _operand(a, pointers[kernel.operands[a.side].buffer], a.tile_stride(split, plan.mr)),
        _operand(b, pointers[kernel.operands[b.side].buffer], b.outer_stride),
        ", ".join(_next_in_batch(x, kernel, plan, pointers) for x in (a, b)),
        f"{_braces(*split.range_of(a.outer))}, {_braces(*split.range_of(b.outer))}",
        f"scratch, {'!first' if plan.shares_b else 'false'}, {_mask(kernel, plan, pointers)}",
        result or "nullptr, 0",
        "foresee, epilogue",
    ]
    foresight = _foresight(kernel, plan, pointers)
    epilogue = [] if result else _epilogue(kernel, plan, pointers, machine)
    product = [
        *block("const auto foresee = [=](Wanted& wanted, Range rows, Range columns)", foresight, "};"),
        *block(
            f"const auto epilogue = [=](const {element}* sums, Range rows, Range columns)", epilogue, "};"
        ),
        *block(f"const Product<{element}> product =", [f"{field}," for field in fields], "};"),
        f"{'ByDots' if plan.dots else 'ByTiles'}<{element}>::multiply(product);",
    ]
    first_batch, end_batch = split.range_of(kernel.outer[0])
    # An update starts with the weights that were read last, which are the likeliest to be in cache.
    upwards = any(access.buffer.kind == "input" for access in kernel.writes)
    return [
        *split.declaration(),
        *_plan(plan, element, upwards),
        *block(f"for (i64 b = {first_batch}; b < {end_batch}; b++)", product),
    ]


def _braces(*items: object) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _text(index: Index) -> str:
    return str(index).replace("//", "/")


def _operand(x: Factor, pointer: str, outer_stride: int | None) -> str:
    def axis(variable: Var, stride: int | None) -> str:
        offset = f"[](u64 {variable.name}) -> i64 {{ return {_text(x.index.part(variable))}; }}"
        is_regular = x.index.stride(variable) is not None
        return _braces("IRREGULAR" if stride is None else stride, "nullptr" if is_regular else offset)

    data = f"{pointer} + ({_text(_start(x))})"
    return _braces(data, axis(x.outer, outer_stride), axis(x.depth, x.depth_stride))


def _start(x: Factor) -> Index:
    """Of the operand of one product of the batch."""
    return x.index + x.index.part(x.outer) * -1 + x.index.part(x.depth) * -1


def _next_in_batch(x: Factor, kernel: Kernel, plan: Blocking, pointers: Mapping[Buffer, str]) -> str:
    """Where the next product has this operand, if it is small and the whole batch outgrows the cache."""
    assert kernel.operands
    batch, buffer = kernel.outer[0], kernel.operands[x.side].buffer
    axes = (x.outer, x.outer_stride), (x.depth, x.depth_stride)
    is_in_runs = any(stride == 1 and axis.extent * x.itemsize >= _SHORTEST_RUN for axis, stride in axes)
    is_worth_it = x.nbytes <= _LARGEST_PREFETCHED and x.nbytes * batch.extent > CACHED
    if not (plan.unrolled > 1 and batch in x.index.variables and is_in_runs and is_worth_it):
        return "nullptr"
    offset = _start(x).render(lambda atom: "(b + 1)" if atom == batch else str(Index.of(atom)))
    return f"b + 1 < {batch.extent} ? {pointers[buffer]} + ({offset}) : nullptr"


def _plain_result(kernel: Kernel, plan: Blocking, pointers: Mapping[Buffer, str]) -> str | None:
    """Where the result starts and how far apart its rows are, if tiles can store their sums there."""
    a, b, (result, *others) = plan.part.a, plan.part.b, kernel.writes
    is_plain = len(kernel.body) == 1 and not others and not kernel.mask
    is_one_pass = not plan.dots and plan.kc >= plan.part.depth
    row = result.index.stride(a.outer)
    takes_whole_vectors = result.index.stride(b.outer) == 1 and b.outer.extent % b.lanes == 0
    if not (is_plain and is_one_pass and takes_whole_vectors and row):
        return None
    start = result.index.substitute({a.outer: Index(), b.outer: Index()})
    return f"{pointers[result.buffer]} + ({_text(start)}), {row}"


def _mask(kernel: Kernel, plan: Blocking, pointers: Mapping[Buffer, str]) -> str:
    part, mask = plan.part, kernel.mask
    axes = {part.a.outer: "ROWS", part.b.outer: "COLUMNS", part.a.depth: "DEPTHS"}
    for variable, name in axes.items():
        if mask and variable in mask.index.variables:
            start = mask.index.substitute({variable: Index()})
            return _braces(f"Along::{name}", f"{pointers[mask.buffer]} + ({_text(start)})")
    return _braces("Along::NOTHING")


def _plan(plan: Blocking, element: str, upwards: bool) -> list[str]:
    part = plan.part

    def tile_sizes(variable: Var, size: int) -> list[int]:
        """Each that occurs in any part, largest first."""
        extents = part.split.sizes_of(variable)
        whole = {size for extent in extents if extent >= size}
        tails = {extent % size for extent in extents if extent % size}
        return sorted(whole | tails, reverse=True)

    tilers = [
        f"{_braces(height, width, _tiler(plan, element, height, width))},"
        for height in tile_sizes(part.a.outer, plan.mr)
        for width in tile_sizes(part.b.outer, plan.nr)
    ]
    sizes = part.a.lanes, part.depth, plan.mr, plan.nr, plan.mb, plan.mc, plan.nc, plan.kc, plan.room
    pack_a = f"pack_strips<{element}, {plan.mr}, {_flag(not plan.prefetch_a)}>" if plan.pack_a else "nullptr"
    pack_b = f"{_packer(part.b)}<{element}, {part.b.lanes}, {plan.nr}>" if plan.pack_b else "nullptr"
    fields = *sizes, pack_a, pack_b, _flag(plan.prefetch_a), _flag(upwards), "tilers"
    return [
        *block(f"static constexpr Tiler<{element}> tilers[] =", tilers, "};"),
        f"static constexpr Plan<{element}> plan = {_braces(*fields)};",
    ]


def _packer(x: Factor) -> str:
    if x.outer_is_vector:
        return "pack_by_vectors"
    return "pack_by_transposing" if x.depth_is_vector else "pack_by_gathering"


def _tiler(plan: Blocking, element: str, height: int, width: int) -> str:
    """The function of tile.h for tiles of this size. It fixes only the strides that many products share."""
    a, b = plan.part.a, plan.part.b
    if plan.dots:
        strides = f"{a.outer_stride}, {b.outer_stride}"
        return f"dot_products<{element}, {a.lanes}, {height}, {width}, {plan.part.depth}, {strides}>"
    if plan.pack_b:  # which pads a panel to whole vectors, so that they need no mask to load
        width = round_up(width, b.lanes)
    unrolled = plan.unrolled if height == plan.mr and width > plan.nr - b.lanes else 1
    a_step = plan.mr if plan.pack_a else a.depth_stride
    b_step = plan.nr if plan.pack_b else b.depth_stride

    def step(stride: int | None, *common: int) -> str:
        if stride is None:
            return "IRREGULAR"
        return str(stride) if unrolled > 1 and stride in common else "GIVEN"

    steps = f"{step(a_step, 1, plan.mr)}, {step(b_step, plan.nr)}"
    turns = f"{unrolled}, {_flag(plan.part.depth % unrolled > 0)}"
    return f"outer_products<{element}, {a.lanes}, {height}, {width}, {steps}, {turns}>"


def _foresight(kernel: Kernel, plan: Blocking, pointers: Mapping[Buffer, str]) -> list[str]:
    """Lists the cache lines that the epilogue of a band touches, in tensors that outgrow the cache."""
    row, column = plan.part.a.outer, plan.part.b.outer
    ranges = dict(zip((row, column), _BAND))

    def over(variable: Var, step: int = 1) -> str:
        name, (low, high) = variable.name, ranges[variable]
        return f"for (i64 {name} = {low}; {name} < {high}; {name} += {step})"

    lines = []
    for access in dict.fromkeys((*kernel.loads, *kernel.writes)):
        index, per_line = access.index, CACHE_LINE // access.buffer.dtype.itemsize
        is_stream = {row, column} <= index.variables and not index.lookups and access.buffer.nbytes > CACHED
        if plan.unrolled == 1 or not is_stream:
            continue
        element = f"{pointers[access.buffer]} + ({_text(index)})"
        for along, across in ((column, row), (row, column)):
            low, high = ranges[along]
            if index.stride(along) == 1:
                run = f"const i64 {along.name} = {low}; wanted.add({element}, {high} - {low});"
                lines.append(f"{over(across)} {{ {run} }}")
            elif lane_stride(index, along, per_line) == 1:
                lines.append(f"{over(across)} {over(along, per_line)} wanted.add({element}, 1);")
    return lines


def _epilogue(kernel: Kernel, plan: Blocking, pointers: Mapping[Buffer, str], machine: Machine) -> list[str]:
    """The kernel's body, over one band of finished sums."""
    row, column, split = plan.part.a.outer, plan.part.b.outer, plan.part.split
    in_block = Index.of(row) * plan.nc + Index.of(column)

    def blocks_start_on_a_vector(variable: Var, block_size: int) -> bool:
        lanes = lane_count(kernel, variable, machine.vector_bytes)
        is_one_block = block_size >= max(split.sizes_of(variable))
        return split.cuts_at_multiples(variable, lanes) and (is_one_block or block_size % lanes == 0)

    choices = [v for v, size in ((column, plan.nc), (row, plan.mb)) if blocks_start_on_a_vector(v, size)]
    vectorized = min(choices, key=lambda v: vector_cost(kernel, v, machine.vector_bytes, [in_block]))
    code = Expressions(kernel, vectorized, lane_count(kernel, vectorized, machine.vector_bytes), pointers)
    code.product = (f"(sums - {plan.nc} * rows.start - columns.start)", in_block)
    order = [row, column] if vectorized == column else [column, row]
    ranges = dict(zip((row, column), _BAND))
    return nest(code, order, ranges.__getitem__, kernel.stores)
