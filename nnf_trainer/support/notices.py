"""Messages to the user: warnings, the log, and a line on the terminal."""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

log = logging.getLogger("nnf_trainer")
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
PATIENCE = 2.0  # seconds


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the line that called into the package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def announced_if_slow(message: str) -> Iterator[None]:
    """Prints `message` on a terminal if the block takes longer than `PATIENCE`."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    timer = threading.Timer(PATIENCE, print, [message], {"file": sys.stderr, "flush": True})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
