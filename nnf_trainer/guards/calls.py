"""Judges the calls that an objective makes out of its own code: each is pure, or guarded, or refused."""

import functools
import inspect
import logging
import os
import re
import traceback
import warnings
from collections.abc import Callable, Container, Hashable, Mapping
from random import Random, SystemRandom
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from . import purity
from .facts import Fact, Returns
from .python import origins
from .python.expressions import Op, expression_before, instructions
from .python.introspection import is_frozen

# Calls that are refused, though the rest of their module is not looked at.
_CAUSES: dict[Any, str] = {
    torch.manual_seed: "it sets torch's random state",
    torch.seed: "it sets torch's random state",
    torch.set_rng_state: "it sets torch's random state",
}
_REFUSED = {inspect.unwrap(function).__code__: cause for function, cause in _CAUSES.items()}
_FAST_PATHS = torch.backends.mha.get_fastpath_enabled  # which torch's own layers ask
_ENVIRON: Any = type(os.environ)
_LOGGER_QUERIES = {x.__code__: x for x in (logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel)}
_ENVIRONMENT_QUERIES = {_ENVIRON.__getitem__.__code__, _ENVIRON.__iter__.__code__, _ENVIRON.__len__.__code__}
_ALWAYS_JUDGED = {*_REFUSED, *_ENVIRONMENT_QUERIES, _FAST_PATHS.__code__, Random.seed.__code__}
_TORCH_QUERY = re.compile(r"(is|are|has|get)_\w+|\w+_enabled|(current_)?device(_count)?|initial_seed")
# What the objective may call of `logging`. Anything else configures it.
_LOGGING = re.compile(
    r"debug|info|warn(ing)?|error|exception|critical|fatal|log|process|get\w+|is\w+|__\w+__"
)
_MESSAGE_MODULES = ("logging", "warnings", "_py_warnings")  # whose messages are captured
_IMPORTING = "importlib._bootstrap"  # whose frames the watch skips
_SETS_FILTERS = ("simplefilter", "filterwarnings", "resetwarnings")
_SCOPES = ("__enter__", "__exit__", "__init__")  # in which a context manager may change a setting


class Calls:
    """Judges the calls of one trace, and keeps a fact for each query of a setting."""

    def __init__(self, user_codes: Container[int]) -> None:
        """`user_codes` has the `id` of each of the user's code objects that has run."""
        self._user_codes = user_codes
        self._queries: dict[Hashable, tuple[str, Callable[[], Any]]] = {}
        self._guarded: FrameType | None = None
        self._filters = warnings.filters

    def facts(self) -> list[Fact]:
        """The answers to the queries. Ask after the trace, when any `with` that changed one has ended."""
        return [Returns.of(path, functools.partial(_answer, query)) for path, query in self._queries.values()]

    def guard(self, path: str, function: Callable[..., Any], *arguments: Any) -> None:
        key = function, *(x if is_frozen(x) else id(x) for x in arguments)
        self._queries.setdefault(key, (path, functools.partial(function, *arguments)))

    def has_own_filters(self) -> bool:
        """Whether the objective is inside a `catch_warnings` of its own."""
        return warnings.filters is not self._filters

    def frames_from_user(self, frame: FrameType | None) -> list[FrameType] | None:
        """The frames between the user's code and `frame`, unless a trusted one is among them."""
        frames: list[FrameType] = []
        for caller, _ in traceback.walk_stack(frame) if frame else ():
            if id(caller.f_code) in self._user_codes:
                return frames
            if origins.is_trusted(caller.f_code.co_filename):
                return None
            frames.append(caller)
        return None

    # Functions that are written in C

    def judge_builtin(self, frame: FrameType, function: Any) -> str | None:
        """The cause for refusing the call that `frame` is about to make, if there is one."""
        if (frames := self.frames_from_user(frame)) is None or purity.is_pure_builtin(function):
            return None
        if any(_module_of(caller) in (*_MESSAGE_MODULES, _IMPORTING) for caller in frames):
            return None
        draws_a_seed = bool(frames) and frames[-1].f_code is SystemRandom.getrandbits.__code__
        if draws_a_seed and _seeds_at_once(frames[-1].f_back):
            return None
        name, module = function.__name__, purity.module_of(function)
        if str(module).partition(".")[0] == "torch":
            if purity.is_torch_switch(name) and any(caller.f_code.co_name in _SCOPES for caller in frames):
                return None
            answer = _answer(function) if purity.is_torch_query(name) else "TypeError"
            if is_frozen(answer) and answer != "TypeError":  # which it raises if it needs arguments
                self.guard(f"torch's setting {name}", function)
                return None
        return f"it calls {frames[-1].f_code.co_qualname if frames else _name_of(function)}"

    # Functions of libraries that are written in Python

    @staticmethod
    def needs_judging(code: CodeType, namespace: Mapping[str, Any]) -> bool:
        if code in _ALWAYS_JUDGED:
            return True
        module, is_function = str(namespace.get("__name__")), code.co_qualname.isidentifier()
        if module == _IMPORTING:
            return False
        if origins.is_standard(code.co_filename):
            return module == "logging" or (is_function and not purity.is_pure_function(module, code.co_name))
        is_query = is_function and bool(_TORCH_QUERY.fullmatch(code.co_name))
        return is_query and module.startswith("torch") and not origins.is_trusted(code.co_filename)

    def is_guarded(self, frame: FrameType) -> bool:
        """Whether `judge_function` has just guarded this call, so that its insides do not matter."""
        guarded, self._guarded = self._guarded, None
        return guarded is frame

    def judge_function(self, frame: FrameType) -> str | None:
        """The cause for refusing the call that has just begun, if there is one."""
        code = frame.f_code
        if code in _REFUSED:
            return None if self._is_replaying_draws(frame) else _REFUSED[code]
        if code is _FAST_PATHS.__code__:
            self._torch_query(frame)
        if (frames := self.frames_from_user(frame)) is None:
            return None
        if code in _ENVIRONMENT_QUERIES:
            self._environment(frame)
            return None
        if code in _LOGGER_QUERIES:
            logger, *level = _arguments_of(frame)
            self._guarded = frame
            self.guard(f"the level of the logger {logger.name}", _LOGGER_QUERIES[code], logger, *level)
            return None
        if code is Random.seed.__code__:
            return "it seeds a generator from the system" if frame.f_locals["a"] is None else None
        if len(frames) > 1:  # the function that the user called has been judged
            return None
        if not origins.is_standard(code.co_filename):
            self._torch_query(frame)
            return None
        if _module_of(frame) == "logging":
            is_allowed = bool(_LOGGING.fullmatch(code.co_name))
        else:
            is_allowed = _module_of(frame) in _MESSAGE_MODULES and (
                code.co_name not in _SETS_FILTERS or self.has_own_filters()
            )
        return None if is_allowed else f"it calls {_module_of(frame)}.{code.co_qualname}"

    def _environment(self, frame: FrameType) -> None:
        environment, *name = _arguments_of(frame)
        if name:
            self.guard(f"the environment variable {name[0]}", _ENVIRON.get, environment, *name)
        else:
            self.guard("the environment", _ENVIRON.copy, environment)

    def _torch_query(self, frame: FrameType) -> None:
        """Guards a call that asks for a setting of torch's. If it cannot, its own calls are judged."""
        name, arguments = frame.f_code.co_name, _arguments_of(frame)
        function = frame.f_globals.get(name)
        are_constant = all(is_frozen(x) or purity.is_handle(type(x)) for x in arguments)
        if are_constant and function and is_frozen(_answer(functools.partial(function, *arguments))):
            self._guarded = frame
            self.guard(f"the result of {_module_of(frame)}.{name}", function, *arguments)

    def _is_replaying_draws(self, frame: FrameType) -> bool:
        for caller, _ in traceback.walk_stack(frame):
            if id(caller.f_code) in self._user_codes:
                return False
            if caller.f_globals is vars(torch.utils.checkpoint):
                return True
        return False


def _answer(query: Callable[[], Any]) -> Any:
    try:
        return query()
    except Exception as error:  # which the objective may catch
        return type(error).__name__


def _seeds_at_once(frame: Any) -> bool:
    """Whether the frame is calling `RandomState(n)`, which draws a seed from the system and then drops it."""
    ops = [op for op in instructions(frame.f_code) if op.offset <= frame.f_lasti]
    seed = expression_before([*ops, Op("")], len(ops) - 1)
    is_alone = ops[-1].name.startswith("CALL") and ops[-1].arg == 1
    names_it = any(op.value == "RandomState" and op.line == frame.f_lineno for op in ops)
    return is_alone and names_it and seed is not None and type(seed.value(frame)) is int


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _arguments_of(frame: FrameType) -> list[Any]:
    return [frame.f_locals[name] for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]]


def _name_of(function: Any) -> str:
    module = purity.module_of(function)
    is_builtin = module in (None, "builtins", "io", "_io")
    return function.__qualname__ if is_builtin else f"{module}.{function.__name__}"
