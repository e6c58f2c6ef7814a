"""Installs Python's profile and trace hooks, by which guards watch an objective."""

import cProfile
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

Hook = Callable[[FrameType, Any, Any], Any]


def _trace_no_frame(frame: FrameType, event: str, argument: Any) -> None:
    """While this is the trace function, Python calls each `f_trace` that the profile function has set."""


def observe(profile: Hook) -> None:
    sys.setprofile(profile)
    sys.settrace(_trace_no_frame)


def is_observing() -> bool:
    """False once either hook has raised, since Python then drops it."""
    return sys.gettrace() is _trace_no_frame and sys.getprofile() is not None


@contextmanager
def observed_by(profile: Hook) -> Iterator[None]:
    """Installs the hooks. A profiler or a debugger misses what runs inside, and goes on afterwards."""
    outer_profile, outer_trace = sys.getprofile(), sys.gettrace()
    observe(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        sys.settrace(outer_trace)
        if isinstance(outer_profile, cProfile.Profile):  # on Python 3.11, where it is not a function
            outer_profile.enable()
        elif callable(outer_profile):
            sys.setprofile(outer_profile)


class Unobserved:
    """Inside, an enclosing `observed_by` sees nothing."""

    def __enter__(self) -> None:
        self._profile = sys.getprofile() if sys.gettrace() is _trace_no_frame else None
        if self._profile:
            sys.setprofile(None)
            sys.settrace(None)

    def __exit__(self, *exception: object) -> None:
        if self._profile:
            observe(self._profile)
