"""Text that a trace makes of symbolic numbers for a message, as in `log.info(f"loss {loss:.3f}")`.

The trace gets a placeholder, and each run formats the real number. Code could tell the two apart, so this is
done only where the bytecode shows that the text goes straight to a logger or a host function.
"""

import logging
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType, MethodType
from typing import Any

from ...frontend.scalars.symbolic_numbers import is_symbolic
from ..host_calls import is_host
from ..python import origins
from ..python.expressions import CONSTANTS, Op, expression_before, instructions
from ..python.stack import CALLS, COLLECTING, start_of_arguments, taken_by

_PLACEHOLDER = re.compile(r"<a number of the trace, (\d+)>")
_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
_LOGGING = [getattr(owner, name) for owner in (logging, logging.Logger) for name in _LEVELS]

_FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")


class Text:
    """`function(*operands)`, which each run is to call with its real numbers."""

    def __init__(self, function: Callable[..., str], operands: tuple[Any, ...]) -> None:
        self.function, self.operands = function, operands


class Texts:
    def __init__(self, is_known: Callable[[Any], bool]) -> None:
        self._is_known = is_known
        self._parts: list[Text] = []

    def placeholder(self, function: Callable[..., str], number: Callable[[], Any], *more: Any) -> str | None:
        """For `function(number(), *more)`, if the user's running line makes that text for a message."""
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        frame = next(x for x in stack if not origins.is_trusted(x.f_code.co_filename))
        if origins.is_library(frame.f_code.co_filename) or not _is_for_message(frame, function is format):
            return None
        value = number()
        text = function(value.number if is_symbolic(value) else value, *more)  # which may raise
        if not is_symbolic(value):
            return text
        self._parts.append(Text(function, (value, *more)))
        return f"<a number of the trace, {len(self._parts) - 1}>"

    def opened(self, value: Any) -> Any:
        """A message's arguments, with a `Text` in place of each string that has a placeholder."""
        if not self._parts or (type(value) is not str and self._is_known(value)):
            return value
        if type(value) is str and len(pieces := _PLACEHOLDER.split(value)) > 1:
            return Text(_joined, tuple(self._parts[int(x)] if i % 2 else x for i, x in enumerate(pieces)))
        if type(value) is dict:
            return dict(map(self.opened, value.items()))
        return type(value)(map(self.opened, value)) if type(value) in (list, tuple) else value


def _joined(*pieces: str) -> str:
    return "".join(pieces)


def _is_for_message(frame: FrameType, takes_specification: bool) -> bool:
    ops = [op for op in instructions(frame.f_code) if op.name != "KW_NAMES"]
    at = next(i for i, op in enumerate(ops) if op.offset >= frame.f_lasti)
    if ops[at].name in CALLS:
        makes_text = _is_plain_formatting(ops, at, frame)
    else:  # `f"{x!r:>9}"` would pad the placeholder
        makes_text = ops[at].name in _FORMATS and (takes_specification or taken_by(ops[at]) == 1)
    call = _receiving_call(ops, at) if makes_text else None
    callee = None if call is None else _callee(ops, call, frame)
    return is_host(callee) or any(
        (callee.__func__ if type(callee) is MethodType else callee) is x for x in _LOGGING
    )


def _is_plain_formatting(ops: Sequence[Op], call: int, frame: FrameType) -> bool:
    """Whether it calls `str`, or `format` on a constant that has no conversion such as `{!r:>9}`."""
    start = start_of_arguments(ops, call)
    if start is not None and ops[start - 1].value == "format" and ops[start - 2].name in CONSTANTS:
        return not ops[start - 1].is_jump_target and "!" not in str(ops[start - 2].value)
    return _callee(ops, call, frame) is str


def _receiving_call(ops: Sequence[Op], at: int) -> int | None:
    """The call that takes the text which `at` makes, if that is only joined and collected on its way."""
    above = 0  # how many values lie on top of it
    for position, op in enumerate(ops[at + 1 :], at + 1):
        if (taken := taken_by(op)) is None:
            return None
        if taken <= above:
            above += 1 - taken
        elif op.name in CALLS:
            return position
        elif op.name in (*COLLECTING, "FORMAT_SIMPLE") or (op.name, op.value) == ("BINARY_OP", "+"):
            above = 0
        else:
            return None
    return None


def _callee(ops: Sequence[Op], call: int, frame: FrameType) -> Any:
    """What is called. For `host(function)(...)` it is `host`."""
    if (start := start_of_arguments(ops, call)) is None or ops[start].is_jump_target:
        return None
    if ops[start - 1].name in CALLS:
        return maker if is_host(maker := _callee(ops, start - 1, frame)) else None
    callee = expression_before(ops, start)
    return callee.value(frame) if callee else None
