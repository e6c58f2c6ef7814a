"""Symbolic numbers: what the objective gets for a Python number that is to be an input of the program.

A symbolic number records what Python computes from it. Where Python needs the number itself, it is *baked*:
the trace assumes that it will be the same again.

Most are known on the host before each step. A data-dependent one, such as `loss.item()`, is known only while
the program runs, so an assumption about it is a guess. Python's arithmetic on it is done after the program,
and inside it too where a tensor needs the result, or where it may raise.
"""

import contextlib
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch

from ...errors import UnsupportedError
from ...graph.ir import exact_key
from ...onnx_io import values
from ...onnx_io.values import Value
from ...support.patches import Patch
from ...support.private.dispatch import NO_TORCH_FUNCTION, without_dispatch_modes
from ..aten_rules import Site
from ..results import Computed
from ..tracing import frames
from ..tracing.trace import Trace
from . import device_arithmetic, host_ops, number_calls
from .formulas import Assumption, Formula

# The arithmetic on floats that the graph does for itself, where no Python runs beside it.
_IN_GRAPH = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.truediv: "Div",
    operator.neg: "Neg",
}
_OF_LISTS = (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
_NUMPY_SCHEDULES = (numpy.clip, numpy.interp)  # not ufuncs, but as common in a schedule


@dataclass
class NumberInputs:
    """The leaves of a batch that one trace tries to take as run-time inputs, by position."""

    positions: frozenset[int] = frozenset()
    baked: set[int] = field(default_factory=set)  # those that Python turned out to need as they are

    @staticmethod
    def floats_in(leaves: Sequence[Any]) -> "NumberInputs":
        return NumberInputs(frozenset(i for i, leaf in enumerate(leaves) if isinstance(leaf, float)))


def is_number(value: Any) -> bool:
    """Whether `value` can be made symbolic. An enum member or a bool selects a branch, and cannot."""
    return type(value) in (int, float, numpy.float64)


def is_symbolic(value: Any) -> bool:
    return issubclass(type(value), SymbolicNumber)


class NumberRecorder:
    """All that one trace has done with its symbolic numbers.

    With `standalone`, no Python will run beside the program. Then a number stays an input only for as long
    as the graph can do all that is done to it.
    """

    def __init__(self, trace: Trace, leaves: Sequence[Any], running: NumberInputs, standalone: bool) -> None:
        self.trace, self.standalone = trace, standalone
        self.script: list[Formula | Assumption] = []
        self.inputs: dict[int, Value] = {}  # by position, among the leaves and then the formulas
        self.pinned: set[Value] = set()  # the scalars on whose exact numbers a guess rests
        self._leaves, self._running = leaves, running
        self._positions: dict[Any, int] = {}  # of the formulas
        self._assumed: set[int] = set()
        self.leaf_count = len(leaves)
        self._thread = threading.get_ident()

    def is_recording(self) -> bool:
        """False on other threads. One that finds a symbolic number in the user's objects sees a plain one."""
        return threading.get_ident() == self._thread

    def symbolic(self, position: int) -> "SymbolicNumber":
        number = SymbolicNumber(self._leaves[position], position, frozenset([position]), self)
        self.derive(type, number)
        if self.standalone and isinstance(number.number, float):
            number.as_value()
        return number

    def symbolic_item(self, tensor: torch.Tensor) -> "SymbolicNumber | None":
        """A symbolic `tensor.item()`, if that is a data-dependent number."""
        trace = self.trace
        if trace.dynamism is None or tensor.dtype == torch.bool or tensor.is_complex() or tensor.numel() != 1:
            return None
        if not trace.dynamism.symbolic_buffers and trace.is_known_early(tensor):
            return None
        with trace.recording():
            value = values.stopped(trace.value_of(tensor))
            value = values.cast(
                values.reshape(value, ()), _dtype_of(0.0 if tensor.is_floating_point() else 0)
            )
            if (numbers := trace.guesses.preview(value)) is None:
                return None
            with without_dispatch_modes():
                number = self._data_dependent(
                    numbers.item(), Computed(torch.Tensor.item, (value,)), frozenset()
                )
        number.value = value
        return number

    def _data_dependent(self, number: Any, origin: Computed, sources: frozenset[int]) -> "SymbolicNumber":
        return (SymbolicInteger if type(number) is int else SymbolicNumber)(number, origin, sources, self)

    def measured(self, position: int, axis: int) -> "SymbolicNumber":
        """The size of an axis of the batch. Formulas find each tensor's shape at the tensor's position."""
        recorded = self._record(operator.itemgetter(axis), [position])
        return SymbolicNumber(self._leaves[position].shape[axis], recorded, frozenset([position]), self)

    def derive(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function` of symbolic and plain numbers. The result is symbolic too, if it is a number."""
        symbolic = list(filter(is_symbolic, operands))
        needs_python = function not in _IN_GRAPH and function is not type
        if not self.is_recording() or (self.standalone and needs_python):
            return function(*baked(operands))
        is_data_dependent = any(x.is_data_dependent for x in symbolic)
        try:
            result = function(*_numbers_of(operands))
        except Exception as error:  # the objective may catch it, and go another way
            if is_data_dependent and not isinstance(error, TypeError):
                self._ask_python(Computed(function, operands), error)
            else:
                baked(symbolic)
            raise
        sources = frozenset().union(*(x.sources for x in symbolic))
        if is_data_dependent:
            return self._data_dependent_result(result, Computed(function, operands), sources)
        position = self._record(function, [self._position(x) for x in operands])
        if not is_number(result):
            self._assume(position, result, sources)
            return result
        number = SymbolicNumber(result, position, sources, self)
        if self.standalone and isinstance(result, float):
            number.value = self._in_graph(_IN_GRAPH[function], operands)
        return number

    def _data_dependent_result(self, result: Any, origin: Computed, sources: frozenset[int]) -> Any:
        """Arithmetic that may raise is also done in the program, so that its error precedes all writes."""
        number = self._data_dependent(result, origin, sources)
        if not is_number(result):
            return number.plain()
        if device_arithmetic.may_raise(
            origin.function, [None if is_symbolic(x) else x for x in origin.operands]
        ):
            number.value = self._computed(origin, result)
        return number

    def _computed(self, origin: Computed, result: Any) -> Value:
        function, operands = origin.function, origin.operands
        if not device_arithmetic.is_for_the_graph(function, _numbers_of(operands), result):
            return self._ask_python(origin, result)
        scalars = [x.as_value() if is_symbolic(x) else values.scalar(x, _dtype_of(x)) for x in operands]
        with self.trace.computing():
            return device_arithmetic.in_graph(self.trace, function, scalars, _dtype_of(result))

    def _ask_python(self, origin: Computed, outcome: Any) -> Value:
        def term(x: Any) -> Any:
            if not is_symbolic(x):
                return x
            is_arithmetic = x.is_data_dependent and x.origin.function in host_ops.FUNCTIONS.values()
            return (
                Computed(x.origin.function, tuple(map(term, x.origin.operands)))
                if is_arithmetic
                else x.as_value()
            )

        whole = Computed(origin.function, tuple(map(term, origin.operands)))
        with self.trace.computing():
            return device_arithmetic.in_python(self.trace, whole, outcome, _dtype_of(outcome))

    def _record(self, function: Callable[..., Any], operands: Sequence[int], key: Any = None) -> int:
        """The position of the formula's value. What Python computes twice, as for each weight, has one."""
        formula = Formula(function, tuple(operands))
        if (key := key or formula) not in self._positions:
            self.script.append(formula)
            self._positions[key] = self.leaf_count + len(self._positions)
        return self._positions[key]

    def _position(self, operand: Any) -> int:
        if is_symbolic(operand):
            return operand.origin
        return self._record(
            lambda: operand, (), (type(operand), exact_key(operand)) if _is_scalar(operand) else None
        )

    def _assume(self, position: int, value: Any, sources: frozenset[int]) -> None:
        if position not in self._assumed:
            self._assumed.add(position)
            self.script.append(Assumption(position, value, sources, frames.user_line()))

    def _in_graph(self, op: str, operands: Sequence[Any]) -> Value:
        wide = [values.lifted(x.as_value() if is_symbolic(x) else float(x), torch.float64) for x in operands]
        if op == "Div" and is_symbolic(operands[1]):
            Site((), self.trace.checks).check(
                ~values.equal(wide[1], 0), ZeroDivisionError, "division by zero"
            )
        return values.apply(op, *wide)

    def feed(self, number: "SymbolicNumber") -> Value:
        """The number in the graph: an input if the host knows it, and otherwise computed there."""
        if isinstance(number.origin, Computed):
            return self._computed(number.origin, number.number)
        if number.origin in self.inputs:
            return self.inputs[number.origin]
        dtype = (
            torch.float64 if self.standalone or issubclass(self.derive(type, number), float) else torch.int64
        )
        given = self.inputs[number.origin] = values.placeholder((), dtype)
        self.trace.preview.give(given, lambda: torch.tensor(number.number, dtype=dtype))
        return given

    def bake(self, number: "SymbolicNumber") -> None:
        """Assumes that the number will be the same at every step."""
        if not self.is_recording():
            return
        if isinstance(number.origin, Computed):
            self._guess(number)
            return
        assumed = {number.origin: number.number}
        if self.standalone:
            assumed = {position: self._leaves[position] for position in number.sources}
        for position, value in assumed.items():
            if position in self._running.positions:
                self._running.baked.add(position)
            self._assume(position, value, number.sources)

    def _guess(self, number: "SymbolicNumber") -> None:
        if not isinstance(number.number, int | numpy.bool_):
            self.trace.refuse("a tensor's value is read in Python, and is needed there as it is")
            return
        with contextlib.suppress(UnsupportedError):  # the cause has been noted, and tracing goes on
            value = number.as_value()
            with self.trace.recording():
                self.trace.guesses.guess_exactly(value, int(number.number))
        if type(number.number) is int:
            self.pinned.update(_scalars_behind(number))

    def fed(self) -> dict[int, Value]:
        """The inputs that are left, once those of the leaves that were baked have become constants."""
        for position in self._running.baked & self.inputs.keys():
            node = self.inputs.pop(position).node
            node.op, node.attrs = "Constant", {"data": self._leaves[position]}
        return self.inputs


def ask_for_conversions(trace: Trace, name: str) -> None:
    """If the caller may have called this builtin, traces again with one that keeps numbers symbolic."""
    frame, dynamism = frames.caller(), trace.dynamism
    file = frame.f_code.co_filename
    is_watched = not frames.is_torchs(frame) or file == torch.optim.lr_scheduler.__file__
    if dynamism and is_watched and name in frame.f_code.co_names and file not in dynamism.conversion_files:
        trace.start_again(replace(dynamism, conversion_files=dynamism.conversion_files | {file}))


def _scalars_behind(number: "SymbolicNumber") -> Iterator[Value]:
    for operand in number.origin.operands if isinstance(number.origin, Computed) else ():
        if is_symbolic(operand):
            yield from _scalars_behind(operand)
        elif isinstance(operand, Value):
            yield operand


def _numbers_of(operands: Sequence[Any]) -> list[Any]:
    return [x.number if is_symbolic(x) else x for x in operands]


def _dtype_of(number: int | float) -> torch.dtype:
    if isinstance(number, bool | numpy.bool_):
        return torch.bool
    return torch.float64 if isinstance(number, float) else torch.int64


class SymbolicNumber:
    """Acts as an int or a float. It is a subclass of neither, since C code would then read it unseen."""

    def __init__(
        self, number: Any, origin: int | Computed, sources: frozenset[int], recorder: NumberRecorder
    ) -> None:
        """`origin` is its position among the host's numbers, or how it is computed from tensors."""
        self.number, self.origin, self.sources, self.recorder = number, origin, sources, recorder
        self.value: Value | None = None
        self._is_sought = False

    @property
    def is_data_dependent(self) -> bool:
        return isinstance(self.origin, Computed)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.number)

    def as_value(self) -> Value:
        if host_ops.kind_of(self.number) == host_ops.BIG_INT:
            with self.recorder.trace.recording():
                raise UnsupportedError(f"Python computes {host_ops.BIG_INT}, and the step needs it")
        if self.value is None:
            self.value = self.recorder.feed(self)
        return self.value

    def plain(self) -> Any:
        self.recorder.bake(self)
        return self.number

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Torch's functions accept us because this is here. The tracer's own handler usually comes first."""
        result = call_with_inputs(function, args, kwargs or {})
        return function(*baked(args), **baked(kwargs or {})) if result is NotImplemented else result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> numpy.ndarray:
        return numpy.array(self.plain(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(_is_scalar, operands)):
            return self.recorder.derive(ufunc, *operands)
        return getattr(ufunc, method)(*baked(operands), **options)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if function in _NUMPY_SCHEDULES and not kwargs and is_symbolic(args[0]):
            return self.recorder.derive(function, *(x if _is_scalar(x) else baked(x) for x in args))
        return numpy.ndarray.__array_function__(numpy.empty(0), function, (), baked(args), baked(kwargs))

    def __getattr__(self, name: str) -> Any:
        getattr(self.number, name)  # a failed look-up bakes nothing in
        return getattr(self.plain(), name)

    def seek_among(self, keys: frozenset[Any]) -> None:
        """Says that its next hash only serves to tell whether it is one of these keys."""
        if not self.is_data_dependent:
            self.recorder.derive(operator.contains, keys, self)
            self._is_sought = True

    def __hash__(self) -> int:
        is_sought, self._is_sought = self._is_sought, False
        return hash(self.number if is_sought else self.plain())

    def __float__(self) -> float:
        if self.recorder.is_recording() and (isinstance(self.number, float) or not self.is_data_dependent):
            ask_for_conversions(self.recorder.trace, "float")
        return float(self.plain())

    def __int__(self) -> int:
        if self.recorder.is_recording() and not self.is_data_dependent:
            ask_for_conversions(self.recorder.trace, "int")
        return baked(self.recorder.derive(int, self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __index__(self) -> int:
        operator.index(self.number)  # a float must raise, and bake nothing in
        return self.plain()


class SymbolicInteger(SymbolicNumber, torch.SymInt):  # type: ignore[misc]
    """An int that may be a size. Torch takes it for one as its own symbolic int, as in `zeros(n, 3)`."""

    __torch_function__ = NO_TORCH_FUNCTION


def _is_scalar(value: Any) -> bool:
    return type(value) is bool or is_number(value) or is_symbolic(value)


def baked(tree: Any, keep: type | None = None) -> Any:
    """The arguments of a call, with plain numbers. Symbolic ones of the type `keep` stay."""
    if is_symbolic(tree):
        return tree if type(tree) is keep else tree.plain()
    if type(tree) in (list, tuple, torch.Size):
        return type(tree)([baked(item, keep) for item in tree])
    if type(tree) is slice:
        return slice(*baked((tree.start, tree.stop, tree.step), keep))
    return {key: baked(item, keep) for key, item in tree.items()} if type(tree) is dict else tree


def call_with_inputs(function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Calls a torch function so that its symbolic numbers stay inputs, or returns `NotImplemented`."""
    listed = args[-1] if function in _OF_LISTS and args and type(args[-1]) in (list, tuple) else ()
    for argument in (*args, *kwargs.values(), *listed):
        if is_symbolic(argument) and argument.recorder.is_recording():
            recorder = argument.recorder
            call = number_calls.NumberCall(function, is_symbolic, recorder.trace, recorder.standalone)
            return call.run(args, kwargs)
    return NotImplemented


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: SymbolicNumber, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if all(map(_is_scalar, operands)):
            return self.recorder.derive(function, *operands)
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented  # the tensor's own method is tried next
        return function(*baked(operands))

    return method


def _formatting(function: Callable[..., str]) -> Callable[..., str]:
    def method(self: SymbolicNumber, *more: Any) -> str:
        recorder = self.recorder
        text = (
            recorder.trace.text_for_message(function, lambda: self, *more)
            if recorder.is_recording()
            else None
        )
        return function(self.plain(), *more) if text is None else text

    return method


for _name in host_ops.OPERATORS:
    setattr(SymbolicNumber, f"__{_name.rstrip('_')}__", _operator(getattr(operator, _name)))
for _name in host_ops.REFLECTED:
    setattr(SymbolicNumber, f"__r{_name.rstrip('_')}__", _operator(getattr(operator, _name), reflected=True))
for _function in (bool, round, divmod, math.floor, math.ceil, math.trunc):
    setattr(SymbolicNumber, f"__{_function.__name__}__", _operator(_function))
setattr(SymbolicNumber, "__rdivmod__", _operator(divmod, reflected=True))  # noqa: B010
for _formatter in (repr, str, format):
    setattr(SymbolicNumber, f"__{_formatter.__name__}__", _formatting(_formatter))


def _accepting_symbolic(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        symbolic = list(filter(is_symbolic, args))
        if symbolic and not kwargs and all(map(_is_scalar, args)):
            return symbolic[0].recorder.derive(function, *args)
        return function(*args, **kwargs)

    return wrapper


def _accepting_symbolic_items(statistic: Callable[..., Any]) -> Callable[..., Any]:
    def of_items(*numbers: Any) -> Any:
        return statistic(numbers)

    @functools.wraps(statistic)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if len(args) == 1 and not kwargs and type(args[0]) in (list, tuple) else ()
        symbolic = list(filter(is_symbolic, items))
        if symbolic and all(map(_is_scalar, items)):
            return symbolic[0].recorder.derive(of_items, *items)
        return statistic(*args, **kwargs)

    return wrapper


# The functions of `math` are written in C, and would bake a symbolic number. So would NumPy's, in a list.
STATISTICS = {
    name: _accepting_symbolic_items(getattr(numpy, name))
    for name in ("mean", "average", "median", "std", "var", "sum", "min", "max")
}
MATH = {
    function: _accepting_symbolic(function)
    for name, function in vars(math).items()
    if callable(function) and not name.startswith("_")
}
_PATCHES = [
    *((math, Patch(function.__name__, wrapper)) for function, wrapper in MATH.items()),
    *((numpy, Patch(name, wrapper)) for name, wrapper in STATISTICS.items()),
]


@contextlib.contextmanager
def symbolic_math() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, patch in _PATCHES:
            stack.enter_context(patch.on(module))
        yield
