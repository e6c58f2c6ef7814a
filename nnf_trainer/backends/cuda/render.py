"""Writes launches as Triton: one device function for each task, and one kernel that dispatches to them."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from ...graph.op_table import REDUCTIONS
from ...schedule.index import Index
from ...schedule.program import Access, Kernel, Store
from .instructions import Function, Values, type_of
from .launches import Launch, Persistent, Task, Tiled, points, power_of_two, reads_of, writes_of
from .persistent import Piece, Source, register_sources

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from nnf_trainer.backends.cuda.prelude import maximum, minimum, mix, pick, quotient, remainder, to_tf32
"""
_LARGEST_INT32_SPACE = 2**31 - 2**20  # with room for a tile to overhang


@dataclass(frozen=True)
class KernelText:
    """A kernel `name(wave, *launch.buffers)`. Names are digests of the text, so equal ones compile once."""

    name: str
    functions: tuple[str, ...]
    warps: int


def module_text(kernels: Iterable[KernelText]) -> str:
    return "\n\n".join([_HEADER, *dict.fromkeys(text for kernel in kernels for text in kernel.functions)])


def render(launch: Launch, is_tf32: Callable[[Kernel], bool]) -> KernelText:
    pointers = {buffer: f"p{i}" for i, buffer in enumerate(launch.buffers)}
    lines, functions = ["    program = tl.program_id(0)"], []
    first = 0  # the first program of each task
    for task in launch.tasks:
        body = _task(task, is_tf32)
        name, text = _function("task", "@triton.jit", ["program", "step", *body.buffers.values()], body.lines)
        functions.append(text)
        arguments = [_less("program", first), _less("wave", task.start), *(pointers[x] for x in body.buffers)]
        call = f"{name}({', '.join(arguments)})"
        if len(launch.tasks) == 1:
            lines.append(f"    {call}")
        else:
            lines += [f"    if {_is_its_turn(task, first, launch)}:", f"        {call}"]
        first += task.programs
    # Hyperparameters are packed, so their alignment varies. It is of no use for one element anyway.
    scalars = [pointer for buffer, pointer in pointers.items() if buffer.size == 1]
    decorator = f"@triton.jit(do_not_specialize=['wave'], do_not_specialize_on_alignment={scalars})"
    name, text = _function("kernel", decorator, ["wave", *pointers.values()], lines)
    return KernelText(name, (*functions, text), launch.tasks[0].warps)


def _is_its_turn(task: Task, first: int, launch: Launch) -> str:
    """The condition under which a program of a shared launch runs `task`."""
    conditions = [f"(program >= {first})", f"(program < {first + task.programs})"]
    all_in_the_same_waves = all((x.start, x.time) == (task.start, task.time) for x in launch.tasks)
    if not all_in_the_same_waves:
        conditions += [f"(wave >= {task.start})", f"(wave < {task.start + task.time.extent})"]
    return " & ".join(conditions)


def _less(name: str, amount: int) -> str:
    return f"{name} - {amount}" if amount else name


def _function(kind: str, decorator: str, parameters: Sequence[str], lines: Sequence[str]) -> tuple[str, str]:
    """A function's name and its text."""
    rest = "\n".join([f"({', '.join(parameters)}):", *lines, ""])
    name = f"{kind}_{hashlib.sha256((decorator + rest).encode()).hexdigest()[:12]}"
    return name, f"{decorator}\ndef {name}{rest}"


def _task(task: Task, is_tf32: Callable[[Kernel], bool]) -> Function:
    sizes = [access.buffer.size for access in (*reads_of(task), *writes_of(task))]
    sizes += [points(part) for kernel in task.kernels for part in (kernel.outer, kernel.inner)]
    out = Function(torch.int64 if max(sizes) > _LARGEST_INT32_SPACE else torch.int32)
    if isinstance(task, Persistent):
        _persistent(out, task)
        return out
    if out.index_type == "tl.int64":
        out.line("program = program.to(tl.int64)")
    if task.time.extent > 1:
        out.scalar(task.time, "step")
    with _within_limit(out, task):
        values = Values(out, task.kernel, task.blocks)
        if task.kernel.operands:
            _matmul(values, task, is_tf32(task.kernel))
        else:
            _map_or_reduction(values, task)
    return out


def _within_limit(out: Function, task: Tiled) -> AbstractContextManager[None]:
    """A program whose tile lies past the limit does nothing."""
    if limit := task.kernel.limit:
        out.stop_at(limit)
    if limit is None or limit.variable not in task.kernel.outer:
        return nullcontext()
    later = task.kernel.outer[task.kernel.outer.index(limit.variable) + 1 :]
    tile = f"program // {math.prod(map(task.tiles, later))}"
    return out.block(f"if {tile} * {task.blocks[limit.variable]} < end")


def _map_or_reduction(values: Values, task: Tiled) -> None:
    out, (x,) = values.out, task.kernel.outer
    out.tile(x, task.blocks[x], 0, f"program * {task.blocks[x]}")
    for r in task.kernel.inner:
        if task.tiles(r) > 1:
            _in_passes(values, task)
            return
        out.tile(r, task.blocks[r], 1)
    values.store(task.kernel.stores)


def _in_passes(values: Values, task: Tiled) -> None:
    """A row that is longer than a tile is read once for each level of reductions, and once to be stored."""
    out, kernel = values.out, task.kernel
    (r,) = kernel.inner

    def sweep(reductions: Sequence[int], stores: Sequence[Store]) -> None:
        wanted = [*(kernel.body[i].args[0] for i in reductions), *values.needs_of(stores)]
        values.compute(i for i in values.missing(wanted) if r not in values.dependence[i])
        for i in reductions:
            out.line(f"partial{i} = {values.identity(i)}")
        outside = set(values.known)
        with out.block(f"for first in range(0, {out.end(r)}, {task.blocks[r]})"):
            out.tile(r, task.blocks[r], 1, "first")
            values.compute(wanted)
            for i in reductions:
                out.line(f"partial{i} = {values.combined(i, f'partial{i}', values.contribution(i))}")
            values.store(stores)
        values.known = outside
        for i in reductions:
            values.define(i, values.reduced(i, f"partial{i}"))

    needed = values.missing(values.needs_of(kernel.stores))
    while pending := {i for i in needed if kernel.body[i].op in REDUCTIONS and i not in values.known}:
        ready = [i for i in sorted(pending) if pending.isdisjoint(values.missing(kernel.body[i].args))]
        sweep(ready, ())
    along_the_row = [store for store in kernel.stores if r in values.spans(store)]
    if along_the_row:
        sweep((), along_the_row)
    values.store([store for store in kernel.stores if store not in along_the_row])


def _matmul(values: Values, task: Tiled, tf32: bool) -> None:
    out, kernel, blocks = values.out, task.kernel, task.blocks
    assert kernel.operands
    (b, m, n), (k,) = kernel.outer, kernel.inner
    if b.extent > 1:
        out.scalar(b, f"program // {task.tiles(m) * task.tiles(n)}")
    out.tile(m, blocks[m], 0, f"program // {task.tiles(n)} % {task.tiles(m)} * {blocks[m]}")
    out.tile(n, blocks[n], 1, f"program % {task.tiles(n)} * {blocks[n]}")
    out.line(f"product = tl.full([{blocks[m]}, {blocks[n]}], 0, tl.float32)")
    with out.block(f"for first in range(0, {out.end(k)}, {blocks[k]})"):
        for name, operand, free, axis in zip(("left", "right"), kernel.operands, (m, n), (1, 0)):
            out.tile(k, blocks[k], axis, "first")
            offset = values.offset(operand.index, (free, k))
            out.line(f"{name} = {out.load(operand.buffer, offset, (free, k))}")
            if tf32 and operand.buffer.dtype == torch.float32:
                out.line(f"{name} = to_tf32({name})")
        out.line(f'product = tl.dot(left, right, product, input_precision="{"tf32" if tf32 else "ieee"}")')
    values.define(next(i for i, x in enumerate(kernel.body) if x.op == "product"), "product")
    values.store(kernel.stores)


def _persistent(out: Function, task: Persistent) -> None:
    """Weights are loaded once. State stays in registers if it can, and else goes through memory."""
    out.scalar(task.row, "program")
    bodies = [_before_the_loop(out, task, number) for number in range(len(task.kernels))]
    sources = register_sources(task)
    if sources is not None:
        _loop_in_registers(out, task, bodies, sources)
        return
    with out.block(f"for turn in range({task.step.extent})"):
        out.scalar(task.step, "turn")
        for values in bodies:
            values.store(values.kernel.stores)
            out.line("tl.debug_barrier()")


def _before_the_loop(out: Function, task: Persistent, number: int) -> Values:
    """Computes the values of one kernel that are the same at every step."""
    kernel, written = task.kernels[number], {access.buffer for access in writes_of(task)}
    blocks = {v: power_of_two(v.extent) for v in (*kernel.outer, *kernel.inner)}
    for axis, (variable, block) in enumerate(blocks.items()):
        out.tile(variable, block, axis)
    values = Values(out, kernel, blocks, f"k{number}v")
    varying: set[int] = set()
    for i, x in enumerate(kernel.body):
        changes = (x.op == "load" and x.attr.buffer in written) or task.step in values.dependence[i]
        if changes or not varying.isdisjoint(x.needs):
            varying.add(i)
    values.compute(i for i in range(len(kernel.body)) if i not in varying)
    return values


def _loop_in_registers(
    out: Function,
    task: Persistent,
    bodies: Sequence[Values],
    sources: Mapping[tuple[int, Access], list[Source]],
) -> None:
    everything = [source for found in sources.values() for source in found]
    names = {piece: f"piece{i}" for i, piece in enumerate(dict.fromkeys(x.piece for x in everything))}
    carried = dict.fromkeys(source.piece for source in everything if source.carried)
    for piece in carried:
        out.line(f"last_{names[piece]} = {_initial_value(task, piece, bodies[piece.kernel])}")
    # The loop loads nothing that it stores, so Triton may fetch the inputs of later steps early.
    with out.block(f"for turn in tl.range({task.step.extent}, num_stages=3)"):
        out.scalar(task.step, "turn")
        for number, values in enumerate(bodies):
            for i, x in enumerate(values.kernel.body):
                if x.op == "load" and (number, x.attr) in sources:
                    values.compute(x.needs)
                    values.define(i, _from_registers(sources[number, x.attr], names, values))
            values.compute(values.needs_of(values.kernel.stores))
            values.store([store for store in values.kernel.stores if _outlives_its_step(store, task)])
            for piece in (piece for piece in names if piece.kernel == number):
                out.line(f"{names[piece]} = {_as_vector(values.name(piece.store.value), piece, values)}")
        for piece in carried:
            out.line(f"last_{names[piece]} = {names[piece]}")


def _initial_value(task: Persistent, piece: Piece, values: Values) -> str:
    """A carried piece, loaded from where a step before the first would have stored it."""
    index = piece.start.substitute({task.step: Index() + -1}) + Index.of(piece.variable)
    offset = values.offset(index, [piece.variable])
    return _as_vector(values.out.load(piece.store.access.buffer, offset, [piece.variable]), piece, values)


def _outlives_its_step(store: Store, task: Persistent) -> bool:
    """A store to the same place at every step is a temporary, whose readers find it in registers."""
    return task.step in store.access.index.variables or task.step.extent == 1


def _as_vector(value: str, piece: Piece, values: Values) -> str:
    block, dtype = values.blocks[piece.variable], type_of(values.kernel.body[piece.store.value].dtype)
    return f"tl.reshape(tl.broadcast_to({value}.to({dtype}), {piece.variable.name}.shape), [{block}])"


def _from_registers(sources: Sequence[Source], names: dict[Piece, str], values: Values) -> str:
    """A load, as an expression in the registers that hold the pieces it reads from."""
    text = ""
    for source in sources:
        piece, position = source.piece, source.position
        vector = f"last_{names[piece]}" if source.carried else names[piece]
        along = [v for v in values.blocks if position == Index.of(v) and v.extent == piece.variable.extent]
        if along:  # the load reads the whole piece, in order
            text = f"{vector}[:, None]" if along[0] in values.kernel.outer else f"{vector}[None, :]"
            continue
        at = f"tl.full([1, 1], 0, tl.int32) + ({values.offset(position)})"
        value = f"pick({vector}, {at})"
        text = f"tl.where(({at} >= 0) & ({at} < {piece.variable.extent}), {value}, {text})" if text else value
    return text
