"""Captures an objective's log records and warnings. A trace withholds them, and each run emits them."""

import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

from ...frontend.scalars.symbolic_numbers import baked
from ...support.patches import Patch
from ...support.process import ignoring_warnings
from ...support.profile_hooks import Unobserved
from ..calls import Calls
from .effects import Message

_REAL_WARN = warnings.warn


def _logged(logger: logging.Logger, record: logging.LogRecord, extra: dict[str, Any] | None) -> Message:
    """A message that gives `logger` a new record like this one."""
    level, file, line, function = record.levelno, record.pathname, record.lineno, record.funcName

    def log(text: Any, args: Any, extra: Any) -> None:
        args = args if isinstance(args, tuple) else (args,)  # a record unpacks a lone dict
        logger.handle(logger.makeRecord(logger.name, level, file, line, text, args, None, function, extra))

    arguments = record.msg, record.args, extra
    return Message(log, arguments, f"{file}:{line}", lambda: intercepted(logger, lambda record: None))


@contextmanager
def intercepted(logger: logging.Logger, take: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    """Inside, the records that this thread gives to `logger` go to `take`, and to no handler."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        if threading.get_ident() == thread:
            take(record)
        return threading.get_ident() != thread

    logger.filters.insert(0, passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)


class _Warned(NamedTuple):
    """One call of `warnings.warn`."""

    text: str
    category: type[Warning]
    file: str
    line: int
    namespace: dict[str, Any]

    @staticmethod
    def by(caller: FrameType, message: Any, category: Any, stacklevel: int) -> "_Warned":
        for _ in range(1, baked(stacklevel)):
            caller = caller.f_back or caller
        category = type(message) if isinstance(message, Warning) else category or UserWarning
        return _Warned(str(message), category, caller.f_code.co_filename, caller.f_lineno, caller.f_globals)

    def action(self) -> str:
        """What the present filters do with it."""
        module = self.namespace.get("__name__", "")
        for action, text, category, name, line in warnings.filters:
            applies = issubclass(self.category, category) and line in (0, self.line)
            if applies and _matches(text, self.text) and _matches(name, module):
                return action
        return "default"

    def is_error(self) -> bool:
        return self.action() == "error"

    def emit(self) -> None:
        registry = self.namespace.setdefault("__warningregistry__", {})
        module = self.namespace.get("__name__")
        warnings.warn_explicit(self.text, self.category, self.file, self.line, module, registry)

    def withheld(self) -> AbstractContextManager[None]:
        return ignoring_warnings(self.category)


def _matches(pattern: Any, text: str) -> bool:
    return pattern is None or (pattern == text if isinstance(pattern, str) else bool(pattern.match(text)))


def _warn(message: Any, category: Any = None, stacklevel: int = 1, *more: Any, **options: Any) -> None:
    """Replaces `warnings.warn` while any thread is tracing."""
    capture = getattr(_this_thread, "capture", None)
    if not (capture and capture.takes_warning(sys._getframe(1), message, category, stacklevel)):
        _REAL_WARN(message, category, max(stacklevel, 1) + 1, *more, **options)


REPLACED_FUNCTIONS = {_REAL_WARN: _warn}
_WARN = Patch("warn", _warn)
_this_thread = threading.local()


class MessageCapture:
    """Keeps the `messages` that the user's code in this thread would emit while it is `active`."""

    def __init__(self, calls: Calls, withholds: bool) -> None:
        self.messages: list[Message] = []
        self.refusals: list[str] = []
        self._calls, self._withholds = calls, withholds

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _this_thread.capture = getattr(_this_thread, "capture", None), self
        try:
            with _WARN.on(warnings):
                yield
        finally:
            _this_thread.capture = outer

    def send(self) -> None:
        """Emits the messages after all, which is right only if they are from a run on real values."""
        for message in self.messages:
            message.emit(*message.arguments)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        withholds, self._withholds = self._withholds, False
        try:
            yield
        finally:
            self._withholds = withholds

    def _is_withheld(self, frame: FrameType) -> bool:
        return self._withholds and self._calls.frames_from_user(frame) is not None

    def logging(self, frame: FrameType) -> AbstractContextManager[Any]:
        """Surrounds the call in which a logger makes a record and hands it on."""
        if not self._is_withheld(frame):
            return nullcontext()
        logger, extra = frame.f_locals["self"], frame.f_locals["extra"]

        def take(record: logging.LogRecord) -> None:
            self.messages.append(message := _logged(logger, record, extra))
            if record.exc_info or record.stack_info:
                self.refusals.append(f"it logs a traceback ({message.line})")

        return intercepted(logger, take)

    def takes_warning(self, caller: FrameType, message: Any, category: Any, stacklevel: int) -> bool:
        """Withholds a warning, unless it raises or is under filters that the objective itself has set."""
        if not self._is_withheld(caller):
            return False
        with Unobserved():
            warned = _Warned.by(caller, message, category, stacklevel)
            line = f"{warned.file}:{warned.line}"
            if self._calls.has_own_filters():
                if warned.action() not in ("ignore", "error"):
                    self.refusals.append(f"it warns inside catch_warnings ({line})")
                return False
            self._calls.guard("the filter of a warning", _Warned.is_error, warned)
            if warned.is_error():
                return False
            self.messages.append(Message(warned.emit, (), line, warned.withheld))
        return True
