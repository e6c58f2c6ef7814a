"""Writes a kernel's instructions as lines of Triton."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from ...errors import UnsupportedError
from ...graph import ops
from ...graph.ir import Scalar
from ...graph.op_table import REDUCTIONS
from ...schedule.index import Index, Lookup, Var
from ...schedule.program import Access, Buffer, Instruction, Kernel, Limit, Store

_TYPES = {
    torch.bool: "tl.int1",
    **{getattr(torch, name): f"tl.{name}" for name in ("uint8", "int8", "int16", "int32", "int64")},
    **{getattr(torch, name): f"tl.{name}" for name in ("float16", "bfloat16", "float32", "float64")},
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_ON_ANY = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    "neg": "{0} * -1",  # Triton's own negation subtracts from zero, and so loses a zero's sign
    "abs": "tl.abs({0})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
}
_ON_INTEGERS = _ON_ANY | {"div": "quotient({0}, {1})", "rem": "remainder({0}, {1})", "mix": "mix({0})"}
_IN_LIBDEVICE = ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "floor")
_ON_DOUBLES = {
    **_ON_ANY,
    **{op: f"libdevice.{op}({{0}})" for op in _IN_LIBDEVICE},
    "round": "libdevice.rint({0})",
    "pow": "libdevice.pow({0}, {1})",
    "rem": "libdevice.fmod({0}, {1})",
    "div": "{0} / {1}",
    "sigmoid": "1 / (1 + libdevice.exp(-{0}))",
}
# In single precision Triton's division and square root are approximate unless asked.
_ON_FLOATS = _ON_DOUBLES | {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
# The template of each map but `cast`, for each type of register that it gives.
TEMPLATES = {
    **dict.fromkeys((torch.bool, torch.int32, torch.int64), _ON_INTEGERS),
    torch.float32: _ON_FLOATS,
    torch.float64: _ON_DOUBLES,
}
# The map by which each reduction takes in one more term.
COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}


def type_of(dtype: torch.dtype) -> str:
    if dtype not in _TYPES:
        raise UnsupportedError(f"the CUDA back end cannot compute on {dtype}")
    return _TYPES[dtype]


def _filled(shape: Sequence[int], value: Scalar, dtype: torch.dtype) -> str:
    if value == 0 and math.copysign(1, value) < 0:  # Triton takes a literal -0.0 for 0.0
        return f"(tl.full({list(shape)}, 0, {type_of(dtype)}) * -1)"
    literal = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full({list(shape)}, {literal}, {type_of(dtype)})"


class Function:
    """The body of a device function. Its buffers are its parameters, so equal tasks get equal text."""

    def __init__(self, index_type: torch.dtype) -> None:
        self.index_type = type_of(index_type)
        self.lines: list[str] = []
        self.buffers: dict[Buffer, str] = {}
        self.bounded: set[Var] = set()  # the variables whose tiles overhang, and so have a mask
        self._stop: Var | None = None  # the variable that ends at a count
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def pointer(self, buffer: Buffer) -> str:
        type_of(buffer.dtype)  # raises for one that Triton lacks
        return self.buffers.setdefault(buffer, f"p{len(self.buffers)}")

    def scalar(self, variable: Var, value: str) -> None:
        self.line(f"{variable.name} = {value}" + self._widening())

    def tile(self, variable: Var, block: int, axis: int, start: str | None = None) -> None:
        """Defines a variable as `block` values from `start`, along the first or second axis."""
        values = f"tl.arange(0, {block})[{('None, :' if axis else ':, None')}]{self._widening()}"
        self.line(f"{variable.name} = {start} + {values}" if start else f"{variable.name} = {values}")
        if variable.extent % block or variable == self._stop:
            self.bounded.add(variable)
            self.line(f"{variable.name}_ok = {variable.name} < {self.end(variable)}")

    def stop_at(self, limit: Limit) -> None:
        """Reads the count from the device's memory, so that the host need not know it."""
        count = self.load(limit.count.buffer, str(limit.count.index.constant), ())
        parts = f"tl.minimum(tl.maximum({count} - {limit.start}, 0), {limit.size})"
        self.line(f"end = {parts}.to({self.index_type}) * {limit.variable.extent // limit.size}")
        self._stop = limit.variable

    def end(self, variable: Var) -> str:
        return "end" if variable == self._stop else str(variable.extent)

    def _widening(self) -> str:
        return " + tl.full([], 0, tl.int64)" if self.index_type == "tl.int64" else ""

    def mask(self, variables: Iterable[Var]) -> str:
        return " & ".join(sorted(f"{v.name}_ok" for v in self.bounded.intersection(variables)))

    def load(self, buffer: Buffer, offset: str, variables: Iterable[Var]) -> str:
        mask = self.mask(variables)
        masking = f", mask={mask}, other=0" if mask else ""
        return f"tl.load({self.pointer(buffer)} + ({offset}){masking})"


class Values:
    """Computes a kernel's instructions on demand, each once. A kernel's tile has two axes."""

    def __init__(self, out: Function, kernel: Kernel, blocks: Mapping[Var, int], prefix: str = "v") -> None:
        self.out, self.kernel, self.blocks = out, kernel, blocks
        self.dependence = kernel.dependence()
        self.known: set[int] = set()
        self._prefix = prefix

    def name(self, position: int) -> str:
        return f"{self._prefix}{position}"

    def define(self, position: int, text: str) -> None:
        self.out.line(f"{self.name(position)} = {text}")
        self.known.add(position)

    def missing(self, wanted: Iterable[int]) -> list[int]:
        """The instructions still to be computed for these, in order."""
        needed = set(wanted) - self.known
        for position in reversed(range(len(self.kernel.body))):
            if position in needed:
                needed.update(set(self.kernel.body[position].needs) - self.known)
        return sorted(needed)

    def compute(self, wanted: Iterable[int]) -> None:
        for position in self.missing(wanted):
            self.define(position, self._expression(position, self.kernel.body[position]))

    def offset(self, index: Index, spans: Iterable[Var] = ()) -> str:
        """The index as source, whose value is a block along each of `spans`."""

        def name(atom: Var | Lookup) -> str:
            if isinstance(atom, Var):
                return atom.name
            clamped = f"tl.minimum(tl.maximum({self.name(atom.value)}, 0), {atom.extent - 1})"
            return f"{clamped}.to({self.out.index_type})"

        absent = [f"0 * {v.name}" for v in spans if v not in self.variables(index)]
        return " + ".join([index.render(name, "//"), *absent])

    def variables(self, index: Index) -> frozenset[Var]:
        return index.variables.union(*(self.dependence[i] for i in index.lookups))

    def read(self, access: Access) -> str:
        return self.out.load(access.buffer, self.offset(access.index), self.variables(access.index))

    def _expression(self, position: int, x: Instruction) -> str:
        args, dtype = [self.name(i) for i in x.args], type_of(x.dtype)
        match x.op:
            case "load":
                return self.read(x.attr) + ("" if x.attr.buffer.dtype == x.dtype else f".to({dtype})")
            case "const":
                return _filled([], x.attr, x.dtype)
            case "index":
                return f"(tl.full([], 0, {dtype}) + ({self.offset(x.attr)})).to({dtype})"
            case "narrow":
                return f"{args[0]}.to({type_of(x.attr)}).to({dtype})"
            case "cast":
                return f"{args[0]} != 0" if x.dtype == torch.bool else f"{args[0]}.to({dtype})"
            case op if op in REDUCTIONS:
                return self.reduced(position, self.contribution(position))
            case "lt" | "le" if self.kernel.body[x.args[0]].dtype == torch.bool:  # as 0 and 1
                args = [f"{arg}.to(tl.int32)" for arg in args]
        return TEMPLATES.get(x.dtype, _ON_INTEGERS)[x.op].format(*args)

    @property
    def _shape(self) -> list[int]:
        return [self.blocks[v] for v in (*self.kernel.outer, *self.kernel.inner)]

    def identity(self, reduction: int) -> str:
        x = self.kernel.body[reduction]
        return _filled(self._shape, ops.identity_of(x.op, x.dtype), x.dtype)

    def contribution(self, reduction: int) -> str:
        """A reduction's argument over the whole tile, and its identity where the tile overhangs."""
        value, mask = self.name(self.kernel.body[reduction].args[0]), self.out.mask(self.kernel.inner)
        if mask:
            return f"tl.where({mask}, {value}, {self.identity(reduction)})"
        return f"tl.broadcast_to({value}, {self._shape})"

    def combined(self, reduction: int, a: str, b: str) -> str:
        return _ON_ANY[COMBINE[self.kernel.body[reduction].op]].format(a, b)

    def reduced(self, reduction: int, tile: str) -> str:
        op = self.kernel.body[reduction].op
        reduction_call = f"tl.sum({tile}, 1)" if op == "sum" else f"tl.reduce({tile}, 1, {COMBINE[op]})"
        return f"{reduction_call}[:, None]"

    def needs_of(self, stores: Iterable[Store]) -> list[int]:
        return [i for store in stores for i in (store.value, *store.access.index.lookups)]

    def spans(self, store: Store) -> list[Var]:
        """The variables along which a store's tile lies."""
        along_inner = store.accumulate or not self.variables(store.access.index).isdisjoint(self.kernel.inner)
        return [*self.kernel.outer[-2:], *(self.kernel.inner if along_inner else ())]

    def store(self, stores: Sequence[Store]) -> None:
        self.compute(self.needs_of(stores))
        if not set(self.kernel.reads).isdisjoint(store.access for store in stores):
            # Several threads may load one element, and only one stores it.
            self.out.line("tl.debug_barrier()")
        for store in stores:
            self._store(store)

    def _store(self, store: Store) -> None:
        buffer, spans = store.access.buffer, self.spans(store)
        address = f"{self.out.pointer(buffer)} + ({self.offset(store.access.index, spans)})"
        value = self.name(store.value)
        if buffer.dtype != self.kernel.body[store.value].dtype:
            value += f".to({type_of(buffer.dtype)})"
        mask = self.out.mask(spans)
        masking = f", mask={mask}" if mask else ""
        if store.accumulate:
            self.out.line(f'tl.atomic_add({address}, {value}{masking}, sem="relaxed")')
        else:
            self.out.line(f"tl.store({address}, {value}{masking})")
