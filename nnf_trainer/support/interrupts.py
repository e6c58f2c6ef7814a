"""Keeps Ctrl-C, other signals and the garbage collector from landing in the middle of other work."""

import _signal as signal  # type: ignore[import-not-found]  # its wrapper `signal` is ten times slower
import gc
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

GRACE = 2.0  # seconds
_NEVER = 2**31 - 1  # as a threshold of the collector


class Uninterrupted:
    """Holds a signal until the block ends. Another one, after a grace period, breaks a step that hangs."""

    def __init__(self, number: int = signal.SIGINT) -> None:
        self._number = number

    def __enter__(self) -> None:
        self._received: float | None = None
        handler = signal.getsignal(self._number)
        is_held = type(getattr(handler, "__self__", None)) is Uninterrupted  # by a block around this one
        can_hold = callable(handler) and not is_held and threading.current_thread() is threading.main_thread()
        self._handler = handler if can_hold else None
        if self._handler:
            signal.signal(self._number, self._hold)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._received is None:
            self._received = time.monotonic()
        elif self._handler and time.monotonic() - self._received > GRACE:
            self._received = None
            self._handler(number, frame)

    def __exit__(self, *exception: object) -> None:
        if self._handler:
            signal.signal(self._number, self._handler)
            if self._received is not None:
                self._handler(self._number, None)


@contextmanager
def signals_held() -> Iterator[None]:
    """Holds every signal that Python handles. An exception in a callback of torch's may end the process."""
    with ExitStack() as stack:
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                stack.enter_context(Uninterrupted(number))
        yield


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def full_collections_held() -> Iterator[None]:
    """Inside, the collector leaves the oldest generation alone."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # or else another block holds them, and restores this
            gc.set_threshold(young, middle, old)
