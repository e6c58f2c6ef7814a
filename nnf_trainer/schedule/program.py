"""A program: what the scheduler hands to a renderer. Plain data, in the order that it runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..graph import calls
from ..graph.ir import Data, Shape, type_name
from ..graph.op_table import REDUCTIONS
from .index import Index, Var, ravel


@dataclass(frozen=True, eq=False)
class Buffer:
    """Flat memory. Inputs and outputs have the graph's names, and a store to an input updates state."""

    kind: Literal["input", "output", "constant", "arena"]
    name: str
    dtype: torch.dtype
    size: int
    data: Data | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Access:
    buffer: Buffer
    index: Index  # in elements


@dataclass(frozen=True)
class Instruction:
    """One value of a kernel. `args` are the positions of earlier instructions.

    `dtype` is that of a register: bool, int32, int64, float32 or float64. Narrower types widen when loaded.

    | op                  | attr    | value                                                   |
    |---------------------|---------|---------------------------------------------------------|
    | any map             |         | the op on `args`                                        |
    | "load"              | Access  | an element                                              |
    | "const"             | number  | the number                                              |
    | "index"             | Index   | the index                                               |
    | "narrow"            | dtype   | the argument, rounded or wrapped to that narrower type  |
    | "sum", "max", "min" |         | the argument, reduced over the kernel's inner variables |
    | "product"           |         | the sum over the inner variable of `operands`' product  |
    """

    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    attr: Any = None

    @property
    def index(self) -> Index | None:
        if self.op == "load":
            return self.attr.index
        return self.attr if self.op == "index" else None

    @property
    def needs(self) -> list[int]:
        """The earlier instructions that it reads, as arguments or within its index."""
        return [*self.args, *(self.index.lookups if self.index else ())]


@dataclass(frozen=True)
class Store:
    access: Access
    value: int
    accumulate: bool = False


@dataclass(frozen=True)
class Limit:
    """Where a loop may stop, which is known only at run time.

    The integer at `count`, less `start` and clamped, says how many of `size` equal parts of `variable` count.
    """

    variable: Var
    count: Access
    start: int
    size: int


@dataclass(frozen=True)
class Kernel:
    """Computes `body` at every point of `outer`, in any order or at once.

    - A map has no `inner` variables.
    - A reduction has. A store whose index has none of them is made once for each point of `outer`.
    - A matmul has `operands`, `outer` = (batch, row, column) and `inner` = (depth,). Each term of an
      operand's index depends on one variable. The body is the epilogue.
    - A scatter has one store, whose elements collide only along `inner`. Unless it accumulates, any of the
      values for an element may be the one that stays.

    An element that is both loaded and stored is so at one point only, and the load comes first.

    Points past a `limit` on an outer variable may be skipped. Past one on a matmul's depth, terms must be.
    """

    outer: tuple[Var, ...]
    inner: tuple[Var, ...]
    body: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    operands: tuple[Access, Access] | None = None
    origins: tuple[str, ...] = ()
    limit: Limit | None = None

    @property
    def kind(self) -> str:
        if self.operands:
            return "matmul"
        if self.stores[0].accumulate or self.stores[0].access.index.lookups:
            return "scatter"
        return "reduce" if self.inner else "map"

    @functools.cached_property
    def reads(self) -> list[Access]:
        return [*(self.operands or ()), *self.loads, *([self.limit.count] if self.limit else ())]

    @property
    def loads(self) -> list[Access]:
        return [x.attr for x in self.body if x.op == "load"]

    @property
    def writes(self) -> list[Access]:
        return [store.access for store in self.stores]

    def dependence(self) -> list[frozenset[Var]]:
        """The variables on which each instruction's value depends."""
        return self._dependence

    @functools.cached_property
    def _dependence(self) -> list[frozenset[Var]]:
        found: list[frozenset[Var]] = []
        for x in self.body:
            variables = frozenset().union(x.index.variables if x.index else (), *(found[i] for i in x.needs))
            if x.op in REDUCTIONS:
                variables -= set(self.inner)
            found.append(ravel(self.outer).variables if x.op == "product" else variables)
        return found


@dataclass(frozen=True)
class View:
    """A strided tensor within a buffer, as a library takes it."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @property
    def access(self) -> Access:
        axes = enumerate(zip(self.shape, self.strides))
        terms = tuple((Var(f"d{axis}", size), stride) for axis, (size, stride) in axes if size > 1)
        return Access(self.buffer, Index(terms, self.offset))


@dataclass(frozen=True)
class Call:
    """A `call` node, for `graph.calls.prepare`. A result that nothing reads has no view."""

    attrs: Mapping[str, Any]
    arguments: tuple[View, ...]
    results: tuple[View | None, ...]
    origins: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        """It is "call" if torch runs it. A routine of the back end's own has its name."""
        target = self.attrs["target"]
        return target.name if isinstance(target, calls.Routine) else "call"

    @property
    def reads(self) -> list[Access]:
        return [view.access for view in self.arguments]

    @property
    def writes(self) -> list[Access]:
        return [view.access for view in self.results if view]


@dataclass(frozen=True)
class Loop:
    """Runs `body` for each value of `variable`, downwards if `reverse`."""

    variable: Var
    reverse: bool
    body: tuple[Kernel, ...]
    origins: tuple[str, ...] = ()
    kind = "loop"

    @property
    def reads(self) -> list[Access]:
        return [access for kernel in self.body for access in kernel.reads]

    @property
    def writes(self) -> list[Access]:
        return [access for kernel in self.body for access in kernel.writes]


@dataclass(frozen=True)
class Require:
    """Ends the step with `error(message)` unless the bool at `holds` is true."""

    holds: Access
    error: type[Exception]
    message: str
    origins: tuple[str, ...] = ()
    kind = "check"

    @property
    def reads(self) -> list[Access]:
        return [self.holds]

    @property
    def writes(self) -> list[Access]:
        return []


Statement = Kernel | Call | Loop | Require


@dataclass(frozen=True)
class Program:
    steps: tuple[Statement, ...]
    outputs: tuple[tuple[Buffer, Shape], ...]
    offsets: Mapping[Buffer, int]  # of the arena's buffers, in bytes
    arena_bytes: int

    @property
    def buffers(self) -> list[Buffer]:
        """All buffers, outputs first and then in order of first use."""
        used = (access.buffer for statement in self.steps for access in (*statement.reads, *statement.writes))
        return list(dict.fromkeys([*(buffer for buffer, _ in self.outputs), *used]))


def kernels_of(statements: Sequence[Statement]) -> Iterator[Kernel]:
    for statement in statements:
        if isinstance(statement, Loop):
            yield from statement.body
        elif isinstance(statement, Kernel):
            yield statement


# The instructions that tell a reader of a report which kernel is which, and what to call them.
_LANDMARKS = {op: op for op in (*REDUCTIONS, "exp", "log", "tanh", "sigmoid", "erf", "sqrt")} | {
    "mix": "random"
}


def summary(statement: Statement) -> str:
    """One line on what a statement does."""
    match statement:
        case Call(kind="call"):
            return calls.name_of(statement.attrs["target"])
        case Call():
            return ", ".join("x".join(map(str, view.shape)) for view in statement.arguments[:2])
        case Require():
            return statement.message
        case Loop():
            return f"{statement.variable.extent} x ({'; '.join(map(summary, statement.body))})"
    sizes = "x".join(str(v.extent) for v in (*statement.outer, *statement.inner) if v.extent > 1) or "1"
    words = [sizes, *dict.fromkeys(_LANDMARKS[x.op] for x in statement.body if x.op in _LANDMARKS)]
    if any(access.buffer.kind == "input" for access in statement.writes):
        words.append("update")
    return " ".join(words)


def _access_text(access: Access) -> str:
    return f"{access.buffer.name!r}[{access.index}]"


def _ranges_text(variables: Sequence[Var]) -> str:
    return ", ".join(f"{v.name} < {v.extent}" for v in variables)


def _instruction_text(x: Instruction, kernel: Kernel) -> str:
    if x.op == "load":
        details = [_access_text(x.attr)]
    elif x.op == "product":
        details = [_access_text(access) for access in kernel.operands or ()]
    else:
        details = [f"%{i}" for i in x.args]
        details += [] if x.attr is None else [str(x.attr)]
    return f"{str(x.dtype).removeprefix('torch.')} = {x.op}({', '.join(details)})"


def _kernel_lines(kernel: Kernel) -> Iterator[str]:
    over = f" over {_ranges_text(kernel.inner)}" if kernel.inner else ""
    yield f"for {_ranges_text(kernel.outer)}{over}"
    if limit := kernel.limit:
        share = f"({_access_text(limit.count)} - {limit.start}) / {limit.size}"
        yield f"stopping {limit.variable.name} at {share}"
    for position, x in enumerate(kernel.body):
        yield f"%{position}: {_instruction_text(x, kernel)}"
    for store in kernel.stores:
        yield f"{_access_text(store.access)} {'+=' if store.accumulate else '='} %{store.value}"


def _statement_lines(statement: Statement) -> list[str]:
    if isinstance(statement, Loop):
        details = [line for kernel in statement.body for line in _statement_lines(kernel)]
    elif isinstance(statement, Kernel):
        details = list(_kernel_lines(statement))
    else:
        details = [f"reads {_access_text(access)}" for access in statement.reads]
        details += [f"writes {_access_text(access)}" for access in statement.writes]
    heading = f"{statement.kind} {summary(statement)!r} from {list(statement.origins)}"
    return [heading, *(f"    {line}" for line in details)]


def format_program(program: Program) -> str:
    lines = [f"arena of {program.arena_bytes} bytes"]
    lines += [f"    {b.name!r}: {type_name((b.size,), b.dtype)} at {at}" for b, at in program.offsets.items()]
    lines += [line for statement in program.steps for line in _statement_lines(statement)]
    return "\n".join([*lines, ""])
