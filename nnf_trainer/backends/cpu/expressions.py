"""A kernel's instructions as lines of C++, vectorized along one of its variables."""

import math
from collections.abc import Iterable, Sequence

import torch

from ...graph.ir import HALVES
from ...schedule.index import Index, Lookup, Var, remembered
from ...schedule.lowering import register_type
from ...schedule.program import Access, Instruction, Kernel, Store
from .captures import CaptureList
from .syntax import TYPES, block, literal

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
# The maps that C++ has syntax for. Any other is the function of its name in pointwise.h.
BUILT_IN_MAPS = frozenset({*_OPERATORS, *_COMPARISONS, "neg", "where", "cast"})

# Rough cycles, for choosing the variable that vectors run along.
_INSTRUCTION_CYCLES = 0.5
_GATHER_CYCLES, _SCATTER_CYCLES = 0.7, 1.5  # for each lane, where the lanes are not adjacent in memory
_FOLD_CYCLES = 2  # for each halving, as the lanes of a vector are reduced to one number


@remembered
def lane_stride(index: Index, variable: Var, lanes: int) -> int | None:
    """The distance between the elements of a vector that starts at a multiple of `lanes`, if it is fixed."""
    if (stride := index.stride(variable)) is not None:
        return stride
    lane = Var("lane", min(lanes, variable.extent))
    vectors = Var("vector", -(-variable.extent // lanes))
    return index.substitute({variable: Index.of(vectors) * lanes + Index.of(lane)}).stride(lane)


def varying(kernel: Kernel, variable: Var) -> list[bool]:
    return [variable in variables for variables in kernel.dependence()]


def lane_count(kernel: Kernel, variable: Var, vector_bytes: int) -> int:
    """As many as fill a register with the widest type that varies."""
    widths = [x.dtype.itemsize for x, varies in zip(kernel.body, varying(kernel, variable)) if varies]
    return vector_bytes // max([4, *widths])


def vector_cost(kernel: Kernel, variable: Var, vector_bytes: int, extra: Iterable[Index] = ()) -> float:
    """Roughly the cycles for each element, when vectors run along `variable`."""
    lanes, varies = lane_count(kernel, variable, vector_bytes), varying(kernel, variable)
    row = math.prod(v.extent for v in kernel.inner) if kernel.kind == "reduce" else 1

    def moving(index: Index, cycles_a_lane: float) -> float:
        """The cycles to load or store one vector."""
        stride = None if any(varies[i] for i in index.lookups) else lane_stride(index, variable, lanes)
        cycles = 1.0 if stride in (0, 1) else cycles_a_lane * min(lanes, variable.extent)
        if stride is None:  # each lane computes its own index too
            cycles *= 2
        once_a_row = index.variables.isdisjoint(kernel.inner) and not index.lookups
        return cycles / row if once_a_row else cycles

    per_row = sum(variables.isdisjoint(kernel.inner) for variables in kernel.dependence())
    cost = (len(kernel.body) - per_row + per_row / row) * _INSTRUCTION_CYCLES
    cost += sum(moving(x.attr.index, _GATHER_CYCLES) for x in kernel.body if x.op == "load")
    cost += sum(moving(index, _GATHER_CYCLES) for index in extra)
    cost += sum(moving(access.index, _SCATTER_CYCLES) for access in kernel.writes)
    cost *= math.ceil(variable.extent / lanes) / variable.extent
    if variable in kernel.inner:  # each row then ends with a fold, and with its own instructions in scalars
        cost += (_FOLD_CYCLES * math.log2(lanes) + per_row * _INSTRUCTION_CYCLES) / row
    return cost


class Expressions:
    """Instruction `i` becomes the C++ variable `v<i>`: a vector if it varies along `variable`, else a scalar.

    Vector code expects `variable` to be at the first lane, and `live` to be the number of lanes in use.
    """

    def __init__(self, kernel: Kernel, variable: Var, lanes: int, captures: CaptureList) -> None:
        self.kernel, self.variable, self.lanes = kernel, variable, lanes
        self.varies = varying(kernel, variable)
        self.product = ("", Index())  # the pointer to a matmul's sums, and the index
        self.captures = captures

    def type(self, dtype: torch.dtype, vector: bool) -> str:
        if dtype == torch.bool:
            return f"mask<{self.lanes}>" if vector else "bool"
        return f"vec<{TYPES[dtype]}, {self.lanes}>" if vector else TYPES[dtype]

    def value(self, position: int, vector: bool) -> str:
        """An instruction's variable, spread over the lanes if it is a scalar and a vector is wanted."""
        if not vector or self.varies[position]:
            return f"v{position}"
        splat = "splat_mask" if self.kernel.body[position].dtype == torch.bool else "splat"
        return f"{splat}<{self.lanes}>(v{position})"

    def define(self, position: int) -> str:
        x, vector = self.kernel.body[position], self.varies[position]
        value = self._constant(position) if x.op == "const" else self._expression(x, vector)
        return f"const {self.type(x.dtype, vector)} v{position} = {value};"

    def _constant(self, position: int) -> str:
        """It is data, unless the compiler gains by knowing it."""
        x = self.kernel.body[position]
        divides = (y.op in ("div", "rem") and y.args[1] == position for y in self.kernel.body)
        if x.attr in (0, 1) or (not x.dtype.is_floating_point and any(divides)):
            return literal(x.attr, x.dtype)
        return self.captures.constant(position, x.attr, x.dtype)

    def store(self, store: Store) -> str:
        buffer, index = store.access.buffer, store.access.index
        vector = self.variable in index.variables or any(self.varies[i] for i in index.lookups)
        value = self._to_memory(self.value(store.value, vector), buffer.dtype, vector)
        pointer, assign = self.captures.pointer(buffer), "+=" if store.accumulate else "="
        if not vector:
            return f"{pointer}[{self.offset(index)}] {assign} {value};"
        if self._stride(index) != 1:
            element = f"{pointer}[{self.offset(index, lane=True)}]"
            return f"{{ const auto x = {value}; for (int l = 0; l < live; l++) {element} {assign} x[l]; }}"
        before = f"{self.read(pointer, index)} + " if store.accumulate else ""
        address = f"{pointer} + ({self.offset(index)})"
        if tail := self.variable.extent % self.lanes:
            return f"store_whole_or<{tail}>({address}, {before}{value}, live);"
        return f"store({address}, {before}{value});"

    def offset(self, index: Index, lane: bool = False) -> str:
        """The index of the first lane, or of lane `l`."""

        def name(atom: Var | Lookup) -> str:
            if isinstance(atom, Lookup):
                own_lane = "[l]" if self.varies[atom.value] else ""
                return f"clamped(v{atom.value}{own_lane}, {atom.extent})"
            return f"({atom.name} + l)" if lane and atom == self.variable else atom.name

        return self.captures.index(index, name)

    def read(self, pointer: str, index: Index) -> str:
        """A vector, as it is in memory."""
        stride = self._stride(index)
        if stride == 0:
            return f"splat<{self.lanes}>({pointer}[{self.offset(index)}])"
        if stride == 1:
            live = ", live" if self.variable.extent % self.lanes else ""
            return f"load<{self.lanes}>({pointer} + ({self.offset(index)}){live})"
        if stride is None or abs(stride) * self.lanes >= 2**31:
            return self._by_lane(f"{pointer}[{self.offset(index, lane=True)}]")
        offsets = f"lane_numbers<{self.lanes}>() * i32({self.captures.stride(stride)})"
        return f"gather<{self.lanes}>({pointer} + ({self.offset(index)}), {offsets}, live)"

    def _stride(self, index: Index) -> int | None:
        if any(self.varies[i] for i in index.lookups):
            return None
        return lane_stride(index, self.variable, self.lanes)

    def _by_lane(self, element: str) -> str:
        return f"build<{self.lanes}>(live, [&](int l) {{ return {element}; }})"

    def _load(self, access: Access, vector: bool) -> str:
        pointer = self.captures.pointer(access.buffer)
        raw = self.read(pointer, access.index) if vector else f"{pointer}[{self.offset(access.index)}]"
        return self._from_memory(raw, access.buffer.dtype, vector)

    def _index(self, index: Index, dtype: torch.dtype, vector: bool) -> str:
        first = f"{TYPES[dtype]}({self.offset(index)})"
        if not vector:
            return first
        if (stride := self._stride(index)) is None:
            return self._by_lane(f"{TYPES[dtype]}({self.offset(index, lane=True)})")
        step = f"{TYPES[dtype]}({self.captures.stride(stride)})"
        return f"convert<{TYPES[dtype]}>(lane_numbers<{self.lanes}>()) * {step} + {first}"

    def _from_memory(self, raw: str, dtype: torch.dtype, vector: bool) -> str:
        if dtype in HALVES:
            return f"from_{str(dtype).removeprefix('torch.')}({raw})"
        if dtype == torch.bool:
            return f"{_converted(raw, torch.int32, vector)} != 0"
        return raw if register_type(dtype) == dtype else _converted(raw, torch.int32, vector)

    def _to_memory(self, value: str, dtype: torch.dtype, vector: bool) -> str:
        if dtype in HALVES:  # a "narrow" instruction has rounded it
            return f"as_bfloat16({value})" if dtype == torch.bfloat16 else f"to_float16({value})"
        if dtype == torch.bool:
            return _converted(f"{value} & 1", dtype, vector)
        return value if register_type(dtype) == dtype else _converted(value, dtype, vector)

    def _expression(self, x: Instruction, vector: bool) -> str:
        args = [self.value(i, vector) for i in x.args]
        match x.op:
            case "load":
                return self._load(x.attr, vector)
            case "index":
                return self._index(x.attr, x.dtype, vector)
            case "product":
                pointer, index = self.product
                return self.read(pointer, index) if vector else f"{pointer}[{self.offset(index)}]"
            case "narrow" if x.attr == torch.bfloat16:
                return f"rounded_to_bfloat16({args[0]})"
            case "narrow":
                return self._from_memory(self._to_memory(args[0], x.attr, vector), x.attr, vector)
            case op if op in BUILT_IN_MAPS:
                return self._built_in(x, args, vector)
            case "div" if x.dtype.is_floating_point:
                return " / ".join(args)
        return f"nnf::{x.op}({', '.join(args)})"

    def _built_in(self, x: Instruction, args: Sequence[str], vector: bool) -> str:
        # A true lane of a mask is -1. So a mask is negated where it is taken as a number.
        on_masks = vector and self.kernel.body[x.args[0]].dtype == torch.bool
        numbers = [f"-{arg}" for arg in args] if on_masks else args
        match x.op:
            case "cast" if x.dtype == torch.bool:
                return _mask(f"{args[0]} != 0", vector)
            case "cast":
                return _converted(numbers[0], x.dtype, vector)
            case "where" if self.varies[x.args[0]]:
                return f"select({', '.join(args)})"
            case "where":
                return f"v{x.args[0]} ? {args[1]} : {args[2]}"
            case "neg":
                return f"-{args[0]}"
            case op if op in _COMPARISONS:
                return _mask(f" {_COMPARISONS[op]} ".join(numbers), vector)
        return f" {_OPERATORS[x.op]} ".join(args)

    def needed(self, roots: Iterable[int], defined: Iterable[int]) -> list[int]:
        """What must be computed for `roots`, in order, when `defined` already are."""
        known, wanted = set(defined), set(roots)
        for position in reversed(range(len(self.kernel.body))):
            if position in wanted and position not in known:
                wanted.update(self.kernel.body[position].needs)
        return sorted(wanted - known)

    def loop(self, variable: Var, low: str, high: str, body: Sequence[str]) -> list[str]:
        name = variable.name
        if variable != self.variable:
            return block(f"for (i64 {name} = {low}; {name} < {high}; {name}++)", body)
        vectors_are_alike = variable.extent % self.lanes == 0 or variable.extent < self.lanes
        live = (
            min(variable.extent, self.lanes) if vectors_are_alike else f"least({self.lanes}, {high} - {name})"
        )
        header = f"for (i64 {name} = {low}; {name} < {high}; {name} += {self.lanes})"
        return block(header, [f"const int live = {live};", *body])


def _converted(value: str, dtype: torch.dtype, vector: bool) -> str:
    return f"convert<{TYPES[dtype]}>({value})" if vector else f"{TYPES[dtype]}({value})"


def _mask(comparison: str, vector: bool) -> str:
    return f"convert<i32>({comparison})" if vector else comparison


def stored_values(stores: Iterable[Store]) -> list[int]:
    """The instructions that `stores` read, as values or within their indices."""
    return [i for store in stores for i in (store.value, *store.access.index.lookups)]
