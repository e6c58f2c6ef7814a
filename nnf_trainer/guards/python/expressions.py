"""Evaluates simple expressions in bytecode, such as `self.start + i`, before their line runs."""

import dis
import inspect
import operator
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...frontend.scalars.symbolic_numbers import is_symbolic
from .introspection import ABSENT, namespace_of

CONSTANTS = frozenset({"LOAD_CONST", "LOAD_SMALL_INT"})
VARIABLES = frozenset({"LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"})
_NO_EFFECT = frozenset({"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "NOT_TAKEN", "TO_BOOL"})
_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
_LONGEST = 12  # instructions


class Op(NamedTuple):
    """An instruction, as it would be in any version of Python."""

    name: str
    value: Any = None
    arg: int = 0
    line: int | None = None
    offset: int = -1
    is_jump_target: bool = False
    starts_call: bool = False  # whether its value is called, or for a global perhaps an attribute of it


def instructions(code: CodeType) -> list[Op]:
    ops: list[Op] = []
    is_target = False
    originals = list(dis.get_instructions(code))
    for instruction, following in zip(originals, [*originals[1:], originals[-1]]):
        is_target |= instruction.is_jump_target
        line = instruction.positions.lineno if instruction.positions else None
        # From Python 3.13 on this follows a callee. From 3.14 on it may also stand for absent keywords.
        is_after_callee = sys.version_info >= (3, 13) and following.opname != "CALL_FUNCTION_EX"
        if instruction.opname == "PUSH_NULL" and is_after_callee:
            ops[-1] = ops[-1]._replace(starts_call=True)
        for name, value in _parts(instruction):
            arg = instruction.arg or 0
            ops.append(Op(name, value, arg, line, instruction.offset, is_target, _starts_call(name, arg)))
            is_target = False
    return ops


def _starts_call(name: str, arg: int) -> bool:
    has_flag = name == "LOAD_GLOBAL" or (name == "LOAD_ATTR" and sys.version_info >= (3, 12))
    return name == "LOAD_METHOD" or (has_flag and bool(arg & 1))


def _parts(instruction: dis.Instruction) -> Iterator[tuple[str, Any]]:
    name, value = instruction.opname.replace("_BORROW", "").replace("FAST_CHECK", "FAST"), instruction.argval
    if name.count("_FAST") == 2:  # from Python 3.13 on, one instruction may do the work of two
        first, second, _ = name.split("_FAST")
        yield from ((f"{first}_FAST", value[0]), (f"{second[1:]}_FAST", value[1]))
    elif name == "BINARY_OP":
        yield "BINARY_SUBSCR" if instruction.argrepr == "[]" else name, instruction.argrepr
    elif name == "BINARY_SLICE":
        yield from (("BUILD_SLICE", 2), ("BINARY_SUBSCR", None))
    elif name not in _NO_EFFECT:
        yield name, value


class HashableSlice(NamedTuple):
    """A slice that can be hashed."""

    start: int | None
    stop: int | None
    step: int | None = None


class Expression(NamedTuple):
    """Instructions that leave one value on the stack, and call nothing."""

    ops: tuple[Op, ...]

    def value(self, frame: FrameType, must_be_constant: bool = False) -> Any:
        """The value that they would leave, or `ABSENT` if finding it would run the user's code.

        A symbolic number counts as the number that it is in this trace, unless the value `must_be_constant`.
        """
        stack: list[Any] = []
        for op in self.ops:
            inputs = [stack.pop() for _ in range(_input_count(op) or 0)][::-1]
            result = _result(op, inputs, frame)
            if result is ABSENT or (must_be_constant and is_symbolic(result)):
                return ABSENT
            stack.append(result.number if is_symbolic(result) else result)
        return stack.pop()


def expressions_from(ops: Sequence[Op], at: int) -> Iterator[tuple[Expression, int]]:
    """Each expression that starts at `at`, and the position of the instruction after it."""
    depth = 0
    for end, op in enumerate(ops[at : at + _LONGEST], at + 1):
        count = _input_count(op)
        if count is None or count > depth:
            return
        depth += 1 - count
        if depth == 1:
            yield Expression(tuple(ops[at:end])), end


def expression_before(ops: Sequence[Op], end: int) -> Expression | None:
    """The expression whose value the instruction at `end` finds on top of the stack, on every path."""
    for start in reversed(range(max(0, end - _LONGEST), end)):
        if ops[start + 1].is_jump_target:
            return None
        for expression, stop in expressions_from(ops, start):
            if stop == end:
                return expression
    return None


def call_at(ops: Sequence[Op], call: int) -> tuple[Expression | None, list[int]]:
    """For a call like `f(a, b.c)` or `f(a)(b)`: `f`, and the position after each of the last arguments."""
    at, ends = call - (ops[call - 1].name == "KW_NAMES"), []
    for _ in range(ops[call].arg):
        if (argument := expression_before(ops, at)) is None:
            return None, []
        ends.append(at)
        at -= len(argument.ops)
    is_chained = ops[at - 1].name == "CALL" and not ops[at].is_jump_target
    return call_at(ops, at - 1)[0] if is_chained else expression_before(ops, at), ends


def container_searched(frame: FrameType) -> Any:
    """What stands after the `in` that the frame is evaluating, or `ABSENT`."""
    ops = [op for op in instructions(frame.f_code) if op.offset <= frame.f_lasti]
    is_search = ops[-1].name == "CONTAINS_OP"
    container = expression_before([*ops, Op("")], len(ops) - 1) if is_search else None
    return container.value(frame) if container else ABSENT


def is_settled(expression: Expression, ops_of_line: Sequence[Op]) -> bool:
    """Whether the expression has its value by the time that its line starts to run."""
    names = {op.value for op in expression.ops if op.name in (*VARIABLES, "LOAD_ATTR", "LOAD_METHOD")}
    if any(op.name.startswith("STORE") and op.value in names for op in ops_of_line):
        return False
    if all(op.name not in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF", "LOAD_GLOBAL") for op in expression.ops):
        return True
    end = expression.ops[-1].offset
    return not any(op.name.startswith(("CALL", "FOR_ITER")) and op.offset < end for op in ops_of_line)


def _input_count(op: Op) -> int | None:
    """How many values the instruction takes, if it can be part of an expression."""
    if op.name in CONSTANTS or op.name in VARIABLES:
        return 0
    if op.name in ("BUILD_SLICE", "BUILD_TUPLE"):
        return op.value
    if op.name == "BINARY_OP":
        return 2 if op.value in _ARITHMETIC else None
    return 1 if op.name in ("LOAD_ATTR", "LOAD_METHOD") else None


def _result(op: Op, inputs: Sequence[Any], frame: FrameType) -> Any:
    if op.name in CONSTANTS:
        value = op.value
        return HashableSlice(value.start, value.stop, value.step) if type(value) is slice else value
    if op.name == "LOAD_GLOBAL":
        return frame.f_globals.get(op.value, frame.f_builtins.get(op.value, ABSENT))
    if op.name in VARIABLES:
        return frame.f_locals.get(op.value, ABSENT)
    if op.name in ("LOAD_ATTR", "LOAD_METHOD"):
        return _plain_attribute(inputs[0], op.value)
    if op.name == "BUILD_TUPLE":
        return tuple(inputs)
    if op.name == "BUILD_SLICE":
        return HashableSlice(*inputs) if all(x is None or type(x) is int for x in inputs) else ABSENT
    are_ints = all(type(x) is int for x in inputs)
    divides_by_zero = are_ints and op.value in ("//", "%") and inputs[1] == 0
    return _ARITHMETIC[op.value](*inputs) if are_ints and not divides_by_zero else ABSENT


def _plain_attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind is not ModuleType and inspect.isfunction(kind.__getattribute__):
        return ABSENT
    member = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)
    if type(member) is FunctionType and not issubclass(kind, type):
        return namespace_of(owner).get(name, MethodType(member, owner))
    return namespace_of(owner).get(name, ABSENT) if member is ABSENT else ABSENT
