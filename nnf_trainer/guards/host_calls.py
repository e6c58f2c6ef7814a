"""`nnf_trainer.host`: Python that must really run at each call of a compiled function.

The function may run many times for one call: in traces, in dry runs, and at last in eager PyTorch. So a host
call that was made before the program is only played back, and any other is made by the last run alone.
"""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from types import CodeType, FrameType, MethodType
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar

from ..errors import UnsupportedError
from ..support.private import interception
from ..support.process import is_compiling
from ..support.profile_hooks import Unobserved
from .host_effects import EffectsByLine, HostEffects
from .python import origins
from .python.expressions import instructions

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_this_thread = threading.local()
_MOST_RESULTS = 4  # of earlier calls, that are watched for being overwritten
OUTCOMES = "the outcomes of host calls"  # a keyword argument in the batch of a step


def host(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Marks Python that must really run, exactly once, wherever a compiled function calls it.

    If its result is unused, it runs after the program, with real values: a logger. Otherwise it runs before
    the program, and its results are inputs: a replay buffer's `sample`, or `next(loader)`. Its arguments must
    then not depend on the step's tensors, or the step runs in eager PyTorch. Elsewhere it is `function`.
    """
    if not callable(function):
        raise TypeError(f"host takes a function, not {type(function).__name__}")
    unwatched = _Unwatched(function)

    @functools.wraps(function, updated=())
    def host_function(*args: Any, **kwargs: Any) -> Any:
        return call_marked(unwatched, args, kwargs)

    return host_function


def call_marked(unwatched: "_Unwatched", args: Any, kwargs: Any) -> Any:
    """The body of each host function. It is apart, since cloudpickle stores a closure with its globals."""
    playback = getattr(_this_thread, "playback", None)
    if playback is None:
        return unwatched.function(*args, **kwargs)
    return playback.call(sys._getframe(2), unwatched, args, kwargs)


class _Unwatched:
    """Guards do not follow the slots of our classes, and so know nothing of what the function reads."""

    __slots__ = ("function", "name", "run")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, _name_of(function)
        self.run = getattr(_this_thread, "playback", None)  # of the compiled function in which it is made

    def __reduce__(self) -> Any:
        return _Unwatched, (self.function,)


def _name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__qualname__", type(function).__qualname__)
    code = getattr(function, "__code__", None)  # which tells lambdas apart
    return f"{name} of line {code.co_firstlineno}" if isinstance(code, CodeType) else name


_CODE = host(print).__code__  # of every host function


def is_host(value: Any) -> bool:
    """Whether it is `host` or a function that `host` has made, in a place where that matters."""
    value = value.__func__ if type(value) is MethodType else value
    is_made = type(value) is type(host) and value.__code__ == _CODE
    return (is_made or value is host) and getattr(_this_thread, "playback", None) is not None


def plainly_called(frame: FrameType) -> Any:
    """The function behind the host function that is starting, if that will simply call it."""
    return None if is_host(host) else frame.f_locals["unwatched"].function


class HostCall(NamedTuple):
    """A host call that a watched run has come to."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    line: str
    is_result_used: bool
    is_marked_here: bool  # whether this run called `host` too, so that the function may be one that it made
    host_effects: EffectsByLine


class HostOutcome(NamedTuple):
    """What came of a host call that was made before the program. It is a part of the batch."""

    line: str
    result: Any
    # With either of these, the step runs in eager PyTorch.
    error: BaseException | None = None
    # Makes the call's writes again, if they had to be taken back because the step uses those values earlier.
    redo: Callable[[], object] | None = None


class _Playback:
    def __init__(self, outcomes: Sequence[HostOutcome], host_effects: EffectsByLine) -> None:
        self.outcomes, self._host_effects = list(reversed(outcomes)), host_effects
        self._results = deque[Any](maxlen=_MOST_RESULTS)
        self._observed: set[str] = set()  # the lines that this run is the first to call

    def call(self, caller: FrameType, marked: _Unwatched, args: Any, kwargs: Any) -> Any:
        line = f"{_call_site(caller)}, calling {marked.name}"  # one site may call several functions
        if self.outcomes and self.outcomes[-1].line == line:
            result = _played_back(self.outcomes.pop())
        elif (take := getattr(_this_thread, "take", None)) is not None:
            with Unobserved():
                is_used, is_marked_here = not _discards_result(caller), marked.run is self
                take(
                    HostCall(marked.function, args, kwargs, line, is_used, is_marked_here, self._host_effects)
                )
            return _NoResult()
        elif is_compiling():
            return _NoResult()
        else:
            result = self._make(marked.function, args, kwargs, line)
        self._results.append(result)
        return result

    def _make(self, function: Callable[..., Any], args: Any, kwargs: Any, line: str) -> Any:
        """The function gets torch's own random draws, as it does beside a program."""
        effects = self._host_effects.get(line) or self._host_effects.setdefault(line, HostEffects())
        with _setting("playback", None), interception.suspended():
            if effects.is_observed and line not in self._observed:
                return function(*args, **kwargs)
            self._observed.add(line)
            return effects.observe(function, args, kwargs, self._results)


def _call_site(frame: FrameType) -> str:
    """The source line, with a column, which tells two calls on that line apart."""
    _, _, column, _ = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return f"{frame.f_code.co_filename}:{frame.f_lineno}:{(column or 0) + 1}"


def results_to_come() -> list[Any]:
    """Those that are yet to be played back in this run."""
    return [outcome.result for outcome in _this_thread.playback.outcomes]


def _played_back(outcome: HostOutcome) -> Any:
    if outcome.redo is not None:
        outcome.redo()
    if outcome.error is not None:
        raise outcome.error
    return outcome.result


@contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    outer = getattr(_this_thread, name, None)
    setattr(_this_thread, name, value)
    try:
        yield
    finally:
        setattr(_this_thread, name, outer)


def playing_back(
    outcomes: Sequence[HostOutcome], host_effects: EffectsByLine
) -> AbstractContextManager[None]:
    """Surrounds one run of a compiled function, whose first host calls have had these outcomes."""
    return _setting("playback", _Playback(outcomes, host_effects))


def taken_by(take: Callable[[HostCall], None] | None) -> AbstractContextManager[None]:
    """Inside, the host calls that are not played back go to `take`, and are not made."""
    return _setting("take", take)


def _discards_result(frame: FrameType | None) -> bool:
    """Whether the call that the frame is making is a statement, or is returned to one."""
    while frame is not None and not origins.is_library(frame.f_code.co_filename):
        ops = instructions(frame.f_code)
        following = next(op for op in ops if op.offset > frame.f_lasti)
        while following.name == "JUMP_FORWARD":
            following = next(op for op in ops if op.offset >= following.value)
        if following.name != "RETURN_VALUE":
            return following.name == "POP_TOP"
        frame = frame.f_back
    return False


class _NoResult:
    """What a call gives that is put off. Code in C may yet take it, as in `rows.extend(map(fetch, keys))`."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise UnsupportedError("it uses the result of a host function that it does not call directly")

    __getattr__ = __bool__ = __eq__ = __hash__ = __repr__ = __iter__ = _refuse

    def __del__(self) -> None:
        """With this method, no template rebuilds it."""
