"""What the Python stack says about the operator that is being traced."""

import contextlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType

import torch

from ...support.private.objects import MODULE_CALL

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = (_PACKAGE, _TORCH, "<frozen", contextlib.__file__)
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "stdlib"))


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_path(paths: Mapping[int, str]) -> str:
    """The path of the innermost running module. `paths` is keyed by `id`."""
    for frame in _stack():
        if frame.f_code is MODULE_CALL and (path := paths.get(id(frame.f_locals["self"]))) is not None:
            return path
    return ""


def caller() -> FrameType:
    """The innermost frame outside this package."""
    return next(frame for frame in _stack() if not frame.f_code.co_filename.startswith(_PACKAGE))


def is_torchs(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def user_line() -> str:
    """The innermost line outside torch, and the user's own line too if that one is a library's."""
    return _described((frame, frame.f_lineno) for frame in _stack())


def line_of(error: BaseException) -> str:
    """The same, for the place where an error was raised."""
    return _described(reversed(list(traceback.walk_tb(error.__traceback__))))


def _described(stack: Iterable[tuple[FrameType, int]]) -> str:
    places = [(frame.f_code.co_filename, line) for frame, line in stack]
    outside_torch = [(file, line) for file, line in places if not file.startswith(_PLUMBING)]
    users_own = [(file, line) for file, line in outside_torch if not file.startswith(_LIBRARIES)]
    shown = dict.fromkeys(outside_torch[:1] + users_own[:1])
    return ", called from ".join(f"{file}:{line}" for file, line in shown)
