"""Reads from a function's bytecode which names each line uses, and how much of each value.

`self.options["beta"]` uses one entry of `options`, and `self.log.append(x)` none of `log`. A pattern that is
not recognised counts as a use of the whole value, so a new version of Python can only cause more guards.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .expressions import (
    CONSTANTS,
    VARIABLES,
    Expression,
    HashableSlice,
    Op,
    call_at,
    expression_before,
    expressions_from,
    instructions,
    is_settled,
)
from .stack import start_of_values


class UseKind(Enum):
    """A use of a value that needs fewer guards than an arbitrary one."""

    STORE = "x = ..."
    UPDATE = "x += ..."
    APPEND = "x.append(...)"
    CLEAR = "x.clear()"
    CALL = "x(...)"
    OPEN = "x.__dict__"
    IDENTIFY = "x is None"
    CONTAIN = "... in x"  # it follows the key that is sought
    COMPARE = "x == ..., repr(x)"  # all of it, and of some objects all their attributes
    MEASURE = "len(x), x.shape, if x"
    READ = "for ... in x, sum(x), x[...]"  # all of it, but without changing which entries it has


# The keys by which code subscripts a value, and then perhaps a `UseKind` on what it finds.
Use = tuple[Any, ...]
WHOLE: Use = ()
READS_NOTHING: tuple[Use, ...] = (
    (UseKind.IDENTIFY,),
    (UseKind.STORE,),
)  # these see nothing of what a value holds
WRITES: tuple[Use, ...] = ((UseKind.STORE,), (UseKind.UPDATE,))


class Scope(Enum):
    ATTRIBUTE = "attribute"
    GLOBAL = "global"
    CELL = "cell"
    NAMESPACE = "the result of globals()"


class Reference(NamedTuple):
    """One use of an attribute, a global or a cell in the code."""

    scope: Scope
    name: str
    use: Use  # in which a key may still be an `Expression`
    line: int | None
    receiver: tuple[str, ...] = ()  # for `c` in `a.b.c`, where `a` is a global: ("a", "b")
    is_called: bool = False  # whether the line calls it, should it be callable
    is_dotted: bool = False  # whether the next reference has this one as its receiver
    passed_to: Expression | None = None  # the callee, if its value is an argument and has no other use
    owner: Expression | None = None  # the `a` of `a.b`, if that is a local variable
    maker: Expression | None = None  # the `f` of `f(a).b`

    def within(self, frame: FrameType | None) -> "Reference":
        """The reference with its keys evaluated in this frame, as far as they can be."""
        use: list[Any] = []
        for position, part in enumerate(self.use, 1):
            rest = self.use[position:]
            key = (
                part.value(frame, rest == (UseKind.CONTAIN,)) if frame and type(part) is Expression else part
            )
            if not (is_key(key) or type(key) is UseKind):
                return self._replace(use=(*use, *_with_any_key(rest)))
            use.append(key)
        return self._replace(use=tuple(use))


def _with_any_key(use: Use) -> Use:
    """The use of a container, when `use` is that of an entry whose key cannot be told."""
    return WHOLE if use in WRITES else (UseKind.READ,)


@dataclass
class Line:
    """What some instructions may read and write."""

    references: list[Reference] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)  # its constants, which may name attributes too
    imports: set[str] = field(default_factory=set)
    # The two sides of each `is` that has no constant for one. A side is None if it is not a simple one.
    identities: list[tuple[Expression | None, Expression | None]] = field(default_factory=list)
    classes_asked: list[Expression] = field(default_factory=list)  # the `x` of each `x.__class__`

    @functools.cached_property
    def globals_used(self) -> tuple[set[str], set[str]]:
        """The globals that it calls, and those that it uses in another way."""
        found = [reference for reference in self.references if reference.scope is Scope.GLOBAL]
        return {x.name for x in found if x.is_called}, {x.name for x in found if not x.is_called}


@dataclass
class Summary:
    """What one code object may read and write."""

    lines: dict[int | None, Line] = field(default_factory=lambda: defaultdict(Line))
    opened_arguments: set[str] = field(default_factory=set)  # those whose whole `__dict__` it uses
    opens_anything: bool = False  # whether it may read any attribute of objects that cannot be told
    # The offsets of each call whose result is only asked for one name, as in `vars(x)["a"]`.
    picking_calls: list[range] = field(default_factory=list)

    @property
    def references(self) -> list[Reference]:
        return [reference for line in self.lines.values() for reference in line.references]


_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"})
_OF_ATTRIBUTES = {
    "clear": UseKind.CLEAR,
    **dict.fromkeys(("append", "extend"), UseKind.APPEND),
    **dict.fromkeys(("shape", "ndim", "size", "dtype"), UseKind.MEASURE),
    **dict.fromkeys(("keys", "values", "items", "get", "copy", "index", "count"), UseKind.READ),
}
_OF_FUNCTIONS = {
    "len": UseKind.MEASURE,
    **dict.fromkeys(("str", "repr"), UseKind.COMPARE),
    **dict.fromkeys(
        ("sum", "min", "max", "any", "all", "sorted", "list", "tuple", "enumerate"), UseKind.READ
    ),
}
# These read attributes whose names they are given, where no hook can see it.
_BY_NAME = frozenset({"attrgetter", "methodcaller", "__getattribute__"})
# These give dicts whose keys are the names of attributes or globals.
_NAMESPACES = frozenset({"__dict__", "vars", "globals"})
_READS_LOCALS = frozenset({"locals", "vars", "eval", "exec", "f_locals"})
_LOOKAHEAD = 5  # the longest pattern


def is_key(value: Any) -> bool:
    """Whether a use can name one entry of a container, or one part of an array, by this."""
    return all(map(is_key, value)) if type(value) is tuple else type(value) in (str, int, HashableSlice)


@functools.lru_cache(maxsize=4096)
def summarize(code: CodeType) -> Summary:
    return _Reader(code).summary()


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def names_in(text: str) -> list[str]:
    """The attributes that a string may name: "a", "a.b" for `attrgetter`, or "{0.a}" for `format`."""
    is_path = "." in text and (" " not in text or "{" in text)
    return [text, *re.findall(r"\w+", text)] if is_path else [text]


def _strings_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield from names_in(constant)
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _strings_in(item)


def _scope_of(op: Op) -> Scope | None:
    if op.name in _ATTRIBUTE_LOADS or op.name in ("STORE_ATTR", "DELETE_ATTR"):
        return Scope.ATTRIBUTE
    if op.name.endswith(("_GLOBAL", "_GLOBALS")) or op.name == "LOAD_NAME":
        return Scope.GLOBAL
    return Scope.CELL if op.name.endswith("DEREF") else None


def _is_constant_key(op: Op) -> bool:
    return op.name in CONSTANTS and type(op.value) in (str, int)


class _Reader:
    """Summarizes one code object. Positions such as `at` are indices into its instructions."""

    def __init__(self, code: CodeType) -> None:
        self._code, ops = code, instructions(code)
        self._count, self._ops = len(ops), ops + [Op("")] * _LOOKAHEAD
        self._follows_alias = False  # an alias of an alias is not followed
        self._by_line: dict[int | None, list[Op]] = defaultdict(list)
        for op in ops:
            self._by_line[op.line].append(op)
        calls = {at: call_at(ops, at) for at, op in enumerate(ops) if op.name == "CALL"}
        self._callees = {
            at: callee for at, (callee, _) in calls.items() if callee and self._is_settled(callee)
        }
        self._extending = {end for at in range(len(ops)) for end in self._ends_of_extension(at)}
        self._passed_to = {end: callee for at, callee in self._callees.items() for end in calls[at][1]}

    def summary(self) -> Summary:
        summary, ops = Summary(), self._ops
        has_namespaces = not _NAMESPACES.isdisjoint(self._code.co_names)
        receiver: tuple[str, ...] = ()
        for at, op in enumerate(ops[: self._count]):
            scope, line = _scope_of(op), summary.lines[op.line]
            if scope is not None:
                line.references.append(reference := self._reference(at, scope, receiver))
                self._note_reflection(summary, at)
                if op.value == "__class__" and (owner := expression_before(ops, at)):
                    line.classes_asked.append(owner)
                receiver = (*receiver, op.value) if reference.is_dotted else ()
            elif op.name in CONSTANTS and (has_namespaces or not self._is_subscript(at)):
                line.strings.update(_strings_in(op.value))
            elif op.name == "CALL" and has_namespaces and self._picks_by_name(at + 1):
                summary.picking_calls.append(range(op.offset, ops[at + 1].offset))
            elif op.name == "IMPORT_NAME":
                line.imports.add(op.value)
            elif op.name == "MATCH_CLASS":
                line.strings.add("__match_args__")
            elif op.name == "IS_OP" and ops[at - 1].name not in CONSTANTS:
                line.identities.append(self._sides_of(at))
        summary.lines = dict(summary.lines)
        return summary

    def _reference(self, at: int, scope: Scope, receiver: tuple[str, ...]) -> Reference:
        op, after = self._ops[at : at + 2]
        if scope is Scope.GLOBAL and op.value == "globals" and after.name == "CALL":
            return Reference(Scope.NAMESPACE, op.value, self._use_of(at, at + 2), op.line)
        start = self._start_of_chain(at)
        is_in_callee = op.starts_call or (start is not None and self._ops[start].starts_call)
        is_called = is_in_callee and after.name not in _ATTRIBUTE_LOADS
        is_in_chain = op.name == "LOAD_GLOBAL" or (bool(receiver) and op.name == "LOAD_ATTR")
        is_dotted = is_in_chain and _scope_of(after) is Scope.ATTRIBUTE and not after.is_jump_target
        reference = Reference(scope, op.value, self._use_at(at), op.line, receiver, is_called, is_dotted)
        reference = reference._replace(passed_to=self._passed_to.get(at + 1))
        if scope is Scope.ATTRIBUTE and not op.is_jump_target:
            local = Expression((self._ops[at - 1],))
            is_local = self._ops[at - 1].name == "LOAD_FAST" and self._is_settled(local)
            reference = reference._replace(owner=local if is_local else None, maker=self._callees.get(at - 1))
        has_key_elsewhere = any(
            type(key) is Expression and key.ops[0].line != op.line for key in reference.use
        )
        return reference.within(None) if has_key_elsewhere else reference

    def _ends_of_extension(self, at: int) -> tuple[int, ...]:
        """The load and the store of `log += [entry]`, if `at` is its operator."""
        ops = self._ops
        if (ops[at - 1].name, ops[at].name, ops[at].value) != ("BUILD_LIST", "BINARY_OP", "+="):
            return ()
        start, store = start_of_values(ops, at, 1), at + 1 + (ops[at + 1].name == "SWAP")
        is_named = start and _scope_of(ops[store]) and ops[start - 1].value == ops[store].value
        return (start - 1, store) if start and is_named else ()

    def _use_at(self, at: int) -> Use:
        op = self._ops[at]
        if at in self._extending:
            return (UseKind.APPEND,)
        if op.name.startswith(("STORE", "DELETE")):
            return (UseKind.UPDATE if self._stores_in_place(at) else UseKind.STORE,)
        if op.starts_call and op.name in _ATTRIBUTE_LOADS:
            return (UseKind.CALL,)
        return self._use_of(self._start_of_chain(at), at + 1)

    def _stores_in_place(self, at: int) -> bool:
        before = self._ops[at - 2] if self._ops[at - 1].name == "SWAP" else self._ops[at - 1]
        return before.name == "BINARY_OP" and before.value.endswith("=")

    def _start_of_chain(self, at: int) -> int | None:
        """Where `a.b.c` starts, if `at` is its end."""
        while self._ops[at].name in ("LOAD_ATTR", "LOAD_METHOD") and not self._ops[at].is_jump_target:
            at -= 1
        return at if self._ops[at].name in VARIABLES else None

    def _use_of(self, start: int | None, at: int) -> Use:
        """What the instructions from `at` on do with the value that those from `start` on have computed."""
        first, second, third = self._ops[at : at + 3]
        for key, end in expressions_from(self._ops, at):
            if self._ops[end].name == "BINARY_SUBSCR":
                return self._entry(key, self._use_of(start, end + 1))
            if self._ops[end].name == "STORE_SUBSCR":
                return self._entry(key, (UseKind.STORE,))
            if self._ops[end].name == "COMPARE_OP":
                return (UseKind.COMPARE,)
        if first.name in ("COMPARE_OP", "FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE"):
            return (UseKind.COMPARE,)
        if _is_constant_key(first) and (second.name, second.arg, third.name, third.arg) == ("COPY", 2) * 2:
            return (first.value, UseKind.UPDATE)
        if first.name in ("LOAD_ATTR", "LOAD_METHOD"):
            return self._use_by_attribute(at)
        if first.name.endswith("_NONE") or (first.name in CONSTANTS and second.name == "IS_OP"):
            return (UseKind.IDENTIFY,)
        if first.name == "UNARY_NOT" or first.name.startswith("POP_JUMP"):
            return (UseKind.MEASURE,)
        if first.name == "CONTAINS_OP":
            is_only_way = start is not None and not (self._ops[start].is_jump_target or first.is_jump_target)
            sought = expression_before(self._ops, start) if start and is_only_way else None
            return self._entry(sought, (UseKind.CONTAIN,))
        if first.name == "CALL" and start is not None:
            return self._use_as_argument(start, at)
        if first.name == "STORE_FAST" and not self._follows_alias:
            return self._use_of_local(first.value)
        return (UseKind.READ,) if first.name == "GET_ITER" else WHOLE

    def _use_of_local(self, name: str) -> Use:
        """The use of a value that is put in a local, as in `rows = self.rows` and then `len(rows)`."""
        loads = [
            at for at, op in enumerate(self._ops) if op.value == name and op.name.startswith("LOAD_FAST")
        ]
        if not _READS_LOCALS.isdisjoint(self._code.co_names):
            return WHOLE
        self._follows_alias = True
        uses = {self._use_of(at, at + 1) for at in loads}
        self._follows_alias = False
        return (UseKind.MEASURE,) if uses <= {(UseKind.MEASURE,), (UseKind.IDENTIFY,)} else WHOLE

    def _entry(self, key: Expression | None, use: Use) -> Use:
        if key is not None and len(key.ops) == 1 and _is_constant_key(key.ops[0]):
            return (key.ops[0].value, *use)
        is_known = key is not None and self._is_settled(key)
        return (key, *use) if is_known else _with_any_key(use)

    def _is_settled(self, expression: Expression) -> bool:
        lines = {op.line for op in expression.ops}
        return len(lines) == 1 and is_settled(expression, self._by_line[lines.pop()])

    def _use_by_attribute(self, at: int) -> Use:
        name = self._ops[at].value
        if name == "get":
            for key, end in expressions_from(self._ops, at + 1):
                if self._ends_call_of_get(end):
                    return self._entry(key, WHOLE)
        if name == "__dict__":
            return WHOLE if self._picks_by_name(at + 1) else (UseKind.OPEN,)
        return (_OF_ATTRIBUTES[name],) if name in _OF_ATTRIBUTES else WHOLE

    def _use_as_argument(self, start: int, call: int) -> Use:
        callee = self._ops[start - 1]
        is_alone = self._ops[call].arg == 1 and not any(
            op.is_jump_target for op in self._ops[start : call + 1]
        )
        is_known = callee.name == "LOAD_GLOBAL" and callee.starts_call and callee.value in _OF_FUNCTIONS
        return (_OF_FUNCTIONS[callee.value],) if is_alone and is_known else WHOLE

    def _sides_of(self, at: int) -> tuple[Expression | None, Expression | None]:
        right = expression_before(self._ops, at)
        left = expression_before(self._ops, at - len(right.ops)) if right else None
        left, right = (x if x and self._is_settled(x) else None for x in (left, right))
        return left, right

    def _is_subscript(self, at: int) -> bool:
        """Whether the constant at `at` is the key of an entry, and so names no attribute."""
        is_for_get = self._ops[at - 1].value == "get" and self._ends_call_of_get(at + 1)
        return is_for_get or self._ops[at + 1].name in ("BINARY_SUBSCR", "STORE_SUBSCR")

    def _ends_call_of_get(self, at: int) -> bool:
        """Whether no more than a constant default comes before the call."""
        has_default = self._ops[at].name in CONSTANTS
        call = self._ops[at + has_default]
        return call.name == "CALL" and call.arg == 1 + has_default

    def _picks_by_name(self, at: int) -> bool:
        """Whether the namespace on top of the stack is only asked for one name."""
        use = self._use_of(None, at)
        return self._ops[at].name == "CONTAINS_OP" or (bool(use) and isinstance(use[0], str))

    def _note_reflection(self, summary: Summary, at: int) -> None:
        ops, code = self._ops, self._code
        name, before, after = ops[at].value, ops[at - 1], ops[at + 1]
        if name in _BY_NAME and code.co_name not in ("__getattribute__", "__getattr__"):
            summary.opens_anything |= not (_is_constant_key(after) and ops[at + 2].name == "CALL")
        elif name == "__dict__" and not self._picks_by_name(at + 1):
            if self._is_argument(before):
                summary.opened_arguments.add(before.value)
            elif before.name not in ("LOAD_ATTR", "LOAD_GLOBAL") and before.value not in code.co_freevars:
                summary.opens_anything = True  # for those three, `UseKind.OPEN` tells which object it is

    def _is_argument(self, op: Op) -> bool:
        """Whether `op` loads an argument whose name the code never binds again."""
        arguments = self._code.co_varnames[: self._code.co_argcount + self._code.co_kwonlyargcount]
        stored = (x.value for x in self._ops if x.name in ("STORE_FAST", "STORE_DEREF"))
        return op.name in ("LOAD_FAST", "LOAD_DEREF") and op.value in arguments and op.value not in stored
