"""Tells whether the objective would catch an error that a tensor's values cause, such as a bad index."""

import contextlib
import dis
import functools
import itertools
from collections.abc import Callable, Container, Iterable
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

from ..frontend.dynamism import Catching
from ..support.notices import PACKAGE
from ..support.profile_hooks import Unobserved
from .python import origins
from .python.expressions import CONSTANTS, Expression, expressions_from, instructions
from .python.introspection import namespace_of

_FROM_VALUES = (IndexError, RuntimeError, ValueError, AssertionError, ArithmeticError)
_MATCHES = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH")


class _Clause(NamedTuple):
    """An `except` clause."""

    kinds: Expression | None  # the classes that it names, or None if it is bare or they are not known
    catching: Catching


class TryBlocks:
    """Follows the `try` and `with` blocks that the objective is in."""

    def __init__(self, frames: Callable[[], Iterable[FrameType]]) -> None:
        """`frames` gives those of the objective's own code that are running."""
        self._frames = frames
        self._managers: list[Any] = []

    def note_call(self, frame: FrameType) -> None:
        """Notes that a context manager's `__enter__` or `__exit__` has been called."""
        code, caller = frame.f_code, frame.f_back
        if caller is None or origins.is_trusted(caller.f_code.co_filename) or not code.co_argcount:
            return
        manager = frame.f_locals[code.co_varnames[0]]
        self._managers = [other for other in self._managers if other is not manager]
        if code.co_name == "__enter__" and _may_catch(manager):
            self._managers.append(manager)

    def catching(self) -> Catching:
        with Unobserved():
            frames = [frame for frame in self._frames() if frame.f_code.co_exceptiontable]
            return max([Catching.NO, *map(_in_frame, frames), *map(_by_manager, self._managers)])

    def has_handler(self) -> bool:
        """Whether an error of some class, raised here, might be caught."""
        is_suppressed = any(type(x) is contextlib.suppress for x in self._managers)
        return (
            is_suppressed
            or bool(self.catching())
            or any(_clauses(x.f_code, x.f_lasti) for x in self._frames())
        )


def _covers_value_errors(kinds: Any) -> bool:
    if type(kinds) is tuple:
        return any(map(_covers_value_errors, kinds))
    if not isinstance(kinds, type):
        return True
    return issubclass(kinds, _FROM_VALUES) or any(issubclass(error, kinds) for error in _FROM_VALUES)


def _in_frame(frame: FrameType) -> Catching:
    clauses = _clauses(frame.f_code, frame.f_lasti)
    covering = (x for x in clauses if x.kinds is None or _covers_value_errors(x.kinds.value(frame)))
    return max((clause.catching for clause in covering), default=Catching.NO)


@functools.lru_cache(maxsize=4096)
def _clauses(code: CodeType, offset: int) -> list[_Clause]:
    """The clauses around an instruction. What a handler raises goes to the handler around its own code."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    targets: list[int] = []
    while entry := next((x for x in entries if x.start <= offset < x.end and x.target not in targets), None):
        targets.append(offset := entry.target)
    return [clause for target in targets for clause in _clauses_at(code, target)]


@functools.lru_cache(maxsize=1024)
def _clauses_at(code: CodeType, target: int) -> list[_Clause]:
    """The clauses of one handler. That of a `finally` or a `with` starts alike, but has none."""
    ops = instructions(code)

    def position(offset: int) -> int:
        return next(at for at, op in enumerate(ops) if op.offset >= offset)

    def next_of(names: Container[str], start: int) -> int:
        return next((at for at in range(start, len(ops)) if ops[at].name in names), start)

    at = position(target) + 1
    clauses: list[_Clause] = []
    if ops[at - 1].name != "PUSH_EXC_INFO":
        return []
    while ops[at].name != "POP_TOP":  # with which a bare `except` starts
        match = next_of((*_MATCHES, "RERAISE", "PUSH_EXC_INFO"), at)
        if ops[match].name not in _MATCHES:
            return clauses
        kinds = next((expression for expression, end in expressions_from(ops, at) if end == match), None)
        jump = next(i for i in range(match, len(ops)) if ops[i].name.startswith("POP_JUMP"))
        clauses.append(_Clause(kinds, Catching.UNREAD if ops[jump + 1].name == "POP_TOP" else Catching.READ))
        at = position(ops[jump].value)
    return [*clauses, _Clause(None, Catching.UNREAD)]


def _may_catch(manager: Any) -> bool:
    """False for the context managers of ours, several of which surround every trace."""
    generator = namespace_of(manager).get("gen")
    return not (isinstance(generator, GeneratorType) and generator.gi_code.co_filename.startswith(PACKAGE))


def _by_manager(manager: Any) -> Catching:
    """Whether a context manager that has been entered may swallow an error, or turn it into another."""
    if type(manager) is contextlib.suppress:
        return Catching.UNREAD if _covers_value_errors(vars(manager)["_exceptions"]) else Catching.NO
    if isinstance(generator := namespace_of(manager).get("gen"), GeneratorType):
        return _in_frame(generator.gi_frame) if generator.gi_frame else Catching.NO
    code = getattr(getattr(type(manager), "__exit__", None), "__code__", None)
    is_users = code is not None and not origins.is_library(code.co_filename)
    return Catching.READ if is_users and _may_return_true(code) else Catching.NO


@functools.lru_cache(maxsize=256)
def _may_return_true(code: CodeType) -> bool:
    pairs = itertools.pairwise(instructions(code))
    results = [before if op.name == "RETURN_VALUE" else op for before, op in pairs if "RETURN" in op.name]
    return any(op.name not in (*CONSTANTS, "RETURN_CONST") or op.value for op in results)
