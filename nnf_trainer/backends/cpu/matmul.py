"""A matmul kernel: its plan, operands and epilogue, for the templates of matmul.h."""

from collections.abc import Mapping

from ...schedule.index import Index, Var
from ...schedule.program import Buffer, Kernel
from .blocking import Blocking, Operand
from .expressions import Expressions, block, lane_count, vector_cost
from .loops import nest
from .machine import Machine


def render_matmul(
    kernel: Kernel, plan: Blocking, pointers: Mapping[Buffer, str], machine: Machine
) -> list[str]:
    assert kernel.operands
    a, b, split = plan.part.a, plan.part.b, plan.part.split
    arguments = [f"{pointers[kernel.operands[x.side].buffer]} + ({_text(_start(x))})" for x in (a, b)]
    arguments += [*split.range_of(a.outer), *split.range_of(b.outer), "scratch"]
    if not plan.dots:
        arguments.append("!first" if plan.shares_b else "false")
    arguments.append("[&](const auto* __restrict sums, i64 i0, i64 i1, i64 j0, i64 j1)")
    header = f"{'multiply_by_dots' if plan.dots else 'multiply'}<Plan, A, B>({', '.join(arguments)}"
    product = block(header, _epilogue(kernel, plan, pointers, machine), "});")
    low, high = split.range_of(kernel.outer[0])
    # An update starts with the weights that were read last, which are the likeliest to be in cache.
    upwards = any(access.buffer.kind == "input" for access in kernel.writes)
    return [
        *split.declaration(),
        _plan(plan, upwards),
        *_operand("A", a, a.tile_stride(split, plan.mr)),
        *_operand("B", b, b.outer_stride),
        *block(f"for (i64 b = {low}; b < {high}; b++)", product),
    ]


def _plan(plan: Blocking, upwards: bool) -> str:
    def tiles(variable: Var, size: int) -> str:
        counts = plan.part.split.sizes_of(variable)
        found = {size for count in counts if count >= size} | {count % size for count in counts} - {0}
        return f"indices<{', '.join(map(str, sorted(found, reverse=True)))}>"

    sizes = (plan.part.a.lanes, plan.part.a.depth.extent, plan.mr, plan.nr, plan.mc, plan.nc, plan.kc)
    arguments = [str(x).lower() for x in (*sizes, plan.pack_a, plan.pack_b, upwards)]
    arguments += [tiles(plan.part.a.outer, plan.mr), tiles(plan.part.b.outer, plan.nr)]
    return f"using Plan = Blocking<{', '.join(arguments)}>;"


def _text(index: Index) -> str:
    return str(index).replace("//", "/")


def _start(x: Operand) -> Index:
    return x.index + x.index.part(x.outer) * -1 + x.index.part(x.depth) * -1


def _operand(name: str, x: Operand, outer_stride: int | None) -> list[str]:
    strides = ["IRREGULAR" if stride is None else str(stride) for stride in (outer_stride, x.depth_stride)]
    roles = {"outer": x.outer, "depth": x.depth}
    flags = [str(flag).lower() for flag in (x.outer_is_vector, x.depth_is_vector)]
    functions = [
        f"static i64 {role}(u64 {v.name}) {{ return {_text(x.index.part(v))}; }}" for role, v in roles.items()
    ]
    return block(f"struct {name} : Layout<{', '.join([*strides, *flags])}>", functions, "};")


def _epilogue(kernel: Kernel, plan: Blocking, pointers: Mapping[Buffer, str], machine: Machine) -> list[str]:
    i, j = plan.part.a.outer, plan.part.b.outer
    in_block = Index.of(i) * plan.nc + Index.of(j)

    def starts_on_a_vector(variable: Var) -> bool:
        lanes, size = (
            lane_count(kernel, variable, machine.vector_bytes),
            plan.mc if variable == i else plan.nc,
        )
        one_block = size >= max(plan.part.split.sizes_of(variable))
        return plan.part.split.cuts_at_multiples(variable, lanes) and (one_block or size % lanes == 0)

    choices = [v for v in (j, i) if starts_on_a_vector(v)]
    vectorized = min(choices, key=lambda v: vector_cost(kernel, v, machine.vector_bytes, [in_block]))
    code = Expressions(kernel, vectorized, lane_count(kernel, vectorized, machine.vector_bytes), pointers)
    code.product = (f"(sums - {plan.nc} * i0 - j0)", in_block)
    order = [i, j] if vectorized == j else [j, i]
    return nest(code, order, lambda v: ("i0", "i1") if v == i else ("j0", "j1"), kernel.stores)
