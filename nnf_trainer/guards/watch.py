"""The watch: profile and trace hooks that see an objective's Python code, which a trace of ops cannot.

Each line of the user's is seen just before it runs, and a `Walker` follows the names in it. So is each call,
and the objective is stopped before one that no program could repeat.
"""

import copy
import dataclasses
import inspect
import logging
import pickle
import sys
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from ..frontend.dynamism import Dynamism
from ..frontend.scalars.symbolic_numbers import MATH, SymbolicNumber
from ..frontend.tracing.frames import user_line
from ..support.private.dispatch import FakeTensor, without_dispatch_modes, without_function_modes
from ..support.profile_hooks import Unobserved, is_observing, observe, observed_by
from .arguments import ArgumentUses
from .calls import Calls
from .facts import Fact
from .host_calls import HostCall, call_marked, plainly_called, taken_by
from .python import origins
from .python.bytecode import WHOLE, Line, Reference, UseKind, summarize
from .python.expressions import container_searched
from .python.introspection import ABSENT, are_atoms, builtin_of, is_plain, stored
from .python.places import Place
from .reads.builtin_overrides import DUMPS, REFLECTIVE_BUILTINS, BuiltinOverrides, dumps
from .reads.caches import Cache
from .reads.reachability import OnModule, Walker
from .reads.scopes import Scopes
from .try_blocks import TryBlocks
from .writes.journal import Change
from .writes.messages import REPLACED_FUNCTIONS, MessageCapture
from .writes.substitutions import Substitutions
from .writes.texts import Texts
from .writes.traced_values import has_traced_values

Frame = types.FrameType

# These read every attribute of their first argument.
_COPYING: tuple[Any, ...] = (copy.copy, copy.deepcopy, dataclasses.replace)
_LOAD_MODULE = vars(sys.modules["importlib._bootstrap"])["_find_and_load"]
_SHOW_WARNING = vars(warnings)["_showwarnmsg"]
_MAKE_RECORD = vars(logging.Logger)["_log"]


class StopObjective(BaseException):
    """Ends the objective before it does what could not be undone. It passes any `except Exception`."""


class Watch:
    """Collects facts for guards, `refusals`, withheld messages, and a `journal` of the state that it sees.

    If it has to stop the code inside it, the `with` block just ends, and `refusals` says why.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        on_module: OnModule | None = None,
        undoable: bool = True,
        symbolic: Sequence[Place] = (),
        dynamism: Dynamism | None = None,
    ) -> None:
        """An `undoable` watch lets code do nothing that `journal.undo` could not take back.

        The `symbolic` places hold numbers that are inputs of the program.
        """
        self.walker = Walker(roots, on_module, symbolic)
        self.journal, self._scopes = self.walker.journal, Scopes(self.walker)
        self.substitutions, self.arguments = Substitutions(), ArgumentUses()
        self.texts = Texts(self.walker.is_known)
        self.errors: list[BaseException] = []  # that have passed through the user's code
        self._user_codes: dict[int, types.CodeType] = {}
        self._calls = Calls(self._user_codes)
        self.try_blocks = TryBlocks(self._own_frames)
        self.capture = MessageCapture(self._calls, withholds=undoable)
        self._refusals: dict[str, None] = {}
        self._undoable, self._swapped = undoable, dict(REPLACED_FUNCTIONS)
        self._overrides = BuiltinOverrides(dynamism)
        self._codes: dict[int, types.CodeType] = {}
        self._judged: set[int] = set()  # the `id` of each code object whose calls into C are looked at
        # The lines that have run, each with the references that may differ when it runs again.
        self._lines: dict[tuple[int, ...], tuple[Line, list[Reference]]] = {}
        self._caches: list[Cache] = []
        self._filling: dict[Frame, Cache] = {}
        self._each_call: dict[int, list[Callable[[Frame], None]]] = defaultdict(list)  # by the code's `id`
        self._is_open = self._has_stopped = False
        self.on_host_call: Callable[[HostCall], None] = self._skip_host_call
        self.on_line: Callable[[Line], None] | None = None  # is told of each of the user's, before it runs
        self._watch_library_functions()
        self._explore()

    def __enter__(self) -> "Watch":
        self._entry: Frame | None = sys._getframe(1)
        with ExitStack() as stack:
            stack.callback(self.substitutions.remove)
            stack.callback(self._overrides.remove)
            stack.enter_context(self.capture.active())
            stack.enter_context(DUMPS.on(pickle))
            stack.enter_context(taken_by(self.on_host_call))
            self._exits, self._is_open = stack.pop_all(), True
        self._exits.enter_context(observed_by(self._on_event))
        return self

    def __exit__(self, kind: type | None, *details: object) -> bool:
        if kind is None and not (self._has_stopped or is_observing()):
            self.refuse("Python's profile or trace hook was lost, so guards may have missed a line")
        self._is_open, self._entry = False, None
        self._exits.close()
        return kind is StopObjective

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, nothing is watched, and the user's objects hold their real values."""
        with Unobserved(), self.substitutions.lifted():
            yield

    @property
    def refusals(self) -> list[str]:
        return [*self.walker.refusals, *self._refusals, *self.capture.refusals]

    def refuse(self, cause: str) -> None:
        self._refusals[cause] = None

    def changes(self) -> list[Change]:
        """What the code has written so far."""
        self.walker.value_facts.decide_clearings()
        changes = self.journal.changes()
        # The journal does not see `count = 0` while the count is zero. As an input, it will not always be.
        written = {change.location() for change in changes}
        unseen = {x: old for x, old in self.substitutions.overwritten.items() if x.location() not in written}
        return changes + [Change(x.path, old, x.held(), x.owner, x.keys[0]) for x, old in unseen.items()]

    def facts(self) -> list[Fact]:
        caches = [fact for cache in self._caches if (fact := cache.fact())]
        if self.arguments.compares_containers:
            self.walker.value_facts.pin_containers()
        return [*caches, *self._calls.facts(), *self.walker.facts()]

    def source_line(self, name: str) -> str | None:
        """The line at which the user's code assigns to `name`, or else first uses it."""
        uses = [
            (not {UseKind.STORE, UseKind.UPDATE, UseKind.APPEND} & set(reference.use), code, reference.line)
            for code in self._user_codes.values()
            for reference in summarize(code).references
            if reference.name == name
        ]
        if not uses:
            return None
        _, code, line = min(uses, key=lambda use: use[0])
        return f"{code.co_filename}:{line}"

    def _skip_host_call(self, call: HostCall) -> None:
        if call.is_result_used:
            self.refuse(f"it needs the result of a host call ({call.line})")
            raise StopObjective

    def _own_frames(self) -> Iterator[Frame]:
        """The running frames of the objective's own code, from the innermost outwards."""
        frame: Frame | None = sys._getframe()
        while frame is not None and frame is not self._entry:
            if id(frame.f_code) in self._user_codes:
                yield frame
            frame = frame.f_back

    def _watch_library_functions(self) -> None:
        for function in _COPYING:
            self._on_each_call(function, self._open_first_argument)
        for name in ("getattr", "hasattr", "setattr"):
            self._on_each_call(REFLECTIVE_BUILTINS[name], self._named_attribute)
        self._on_each_call(REFLECTIVE_BUILTINS["id"], self._identified)
        for name in ("vars", "dir"):
            self._on_each_call(REFLECTIVE_BUILTINS[name], self._all_attributes)
        for function in (dataclasses.asdict, dataclasses.astuple):
            self._on_each_call(function, lambda frame: self._overrides.add(frame.f_globals, "getattr"))
        self._on_each_call(torch.Tensor.__hash__, self._hashed)  # a lookup in a dict or a set
        self._on_each_call(SymbolicNumber.__hash__, _number_hashed)
        self._on_each_call(call_marked, lambda x: self.walker.find("a host function", plainly_called(x)))
        self._on_each_call(dumps, self._pickling)
        self._on_each_call(_LOAD_MODULE, self._importing)
        self._on_each_call(_SHOW_WARNING, self._skip_frame)
        self._on_each_call(_MAKE_RECORD, lambda frame: self._skip_frame(frame, self.capture.logging(frame)))

    def _on_each_call(self, function: Any, handler: Callable[[Frame], None]) -> None:
        self._each_call[id(function.__code__)].append(handler)

    # Calls

    def _on_event(self, frame: Frame, event: str, argument: Any) -> None:
        """The profile hook. It runs for every call that tracing makes, so it does as little as it can."""
        if event == "call":
            code = id(frame.f_code)
            if code not in self._codes:
                self._first_call(frame)
            if code in self._user_codes:
                frame.f_trace = self._on_line
                if self._has_stopped:
                    self._note_function(frame, by_user=True)
            if code in self._each_call:
                for handler in tuple(self._each_call[code]):
                    handler(frame)
            if self.walker.has_work():
                self._explore_from(frame)
        elif event == "c_call":
            if id(frame.f_code) in self._judged:
                self._builtin_call(frame, argument)
        elif self._filling and event == "return" and frame in self._filling:
            self._cache_result(frame, argument)

    def _first_call(self, frame: Frame) -> None:
        code = frame.f_code
        self._codes[id(code)], handlers = code, []
        self.walker.references.add(code)
        if not origins.is_library_code(code, frame.f_globals):
            self._user_function(frame)
        elif origins.is_layer(code.co_filename):
            self._note_function(frame, by_user=False)
        elif origins.is_optimizer(code.co_filename):
            self._overrides.add_conversions(frame)
        if not origins.is_trusted(code.co_filename):
            self._judged.add(id(code))
            handlers += [self.try_blocks.note_call] if code.co_name in ("__enter__", "__exit__") else []
        if id(code) not in self._user_codes and self._calls.needs_judging(code, frame.f_globals):
            handlers.append(self._library_call)
        if handlers:
            self._each_call[id(code)] += handlers

    def _user_function(self, frame: Frame) -> None:
        code, summary = frame.f_code, summarize(frame.f_code)
        self._user_codes[id(code)] = code
        if None in summary.lines:
            self._scopes.note_line(code, summary.lines[None], frame, by_user=True)
        self._overrides.add_functions(frame)
        if summary.opens_anything or summary.opened_arguments:
            self._each_call[id(code)].append(self._open_arguments)
        self._explore()
        if set(code.co_freevars) - {"__class__"} and not self._has_seen_closure_of(code):
            self.walker.find_functions_of(code)

    def _has_seen_closure_of(self, code: types.CodeType) -> bool:
        """It has not if a library calls a function that it was given earlier, such as a custom gradient."""
        is_made_here = any(x is code for outer in self._user_codes.values() for x in outer.co_consts)
        return code in self.walker.functions or is_made_here

    def _note_function(self, frame: Frame, by_user: bool) -> None:
        if frame.f_code is origins.MODULE_SETUP:
            return
        for line in summarize(frame.f_code).lines.values():
            self._scopes.note_line(frame.f_code, line, frame, by_user)

    def _library_call(self, frame: Frame) -> None:
        if cause := self._calls.judge_function(frame):
            self._stop(cause, frame)
        elif self._calls.is_guarded(frame):
            self._skip_frame(frame)

    def _builtin_call(self, frame: Frame, function: Any) -> None:
        if function is id and id(frame.f_code) in self._user_codes:  # under another name
            self.arguments.note_identity_test([ABSENT])
        elif function in (setattr, delattr):
            self.walker.assigns_by_name |= id(frame.f_code) in self._user_codes
        elif cause := self._calls.judge_builtin(frame, function):
            self._stop(cause, frame)

    def _pickling(self, frame: Frame) -> None:
        if self._calls.frames_from_user(frame.f_back) is not None and not is_plain(frame.f_locals["obj"]):
            self._stop("it pickles an object", frame)

    def _identified(self, frame: Frame) -> None:
        self.arguments.note_identity_test([frame.f_locals["value"]])

    def _hashed(self, frame: Frame) -> None:
        if frame.f_back and id(frame.f_back.f_code) in self._user_codes:
            self.arguments.note_identity_test([frame.f_locals["self"]])

    def _skip_frame(self, outer: Frame, *contexts: AbstractContextManager[Any]) -> None:
        """Watches nothing until `outer` returns, and keeps the `contexts` entered until then."""
        stack = ExitStack()
        for context in contexts:
            stack.enter_context(context)

        def await_return(frame: Frame, event: str, argument: Any) -> None:
            if frame is outer and event == "return":
                stack.close()
                sys.setprofile(self._on_event)
                self._on_event(frame, event, argument)
                self._explore_from(frame)

        sys.setprofile(await_return)

    def _running_for_real(self) -> list[AbstractContextManager[None]]:
        """The contexts for code that eager PyTorch too would run only once, whose side effects are kept."""
        return [self.substitutions.lifted(), self.capture.lifted(), self.journal.ignoring()]

    def _importing(self, frame: Frame) -> None:
        """Lets an import run on real tensors. What it reads, writes and makes is no part of the program."""
        name = frame.f_locals["name"]
        finding = ExitStack()
        finding.callback(self._scopes.note_import, name, bool(self._calls.frames_from_user(frame)))
        if name in sys.modules:
            return self._skip_frame(frame, finding)
        for_real = without_dispatch_modes(), without_function_modes()
        return self._skip_frame(frame, finding, *self._running_for_real(), *for_real)

    # Lines

    def _on_line(self, frame: Frame, event: str, argument: Any) -> Callable[..., Any] | None:
        if not self._is_open:  # a generator that the trace began has outlived it
            return None
        if event == "line":
            self._line(frame)
        elif event == "return" and self._overrides.has_classes:
            callers = (caller for caller in self._own_frames() if caller is not frame)
            self._overrides.set_classes(caller := next(callers, frame), _line_of(caller))
        elif event == "exception":
            self.errors.append(argument[1])
            if sys.getprofile() is None and self._has_stopped:  # Python drops a hook that has raised
                sys.setprofile(self._on_event)
        return self._on_line

    def _line(self, frame: Frame) -> None:
        key = id(frame.f_code), frame.f_lineno, id(frame.f_globals)
        if key not in self._lines:
            line = _line_of(frame)
            self._lines[key] = (
                line,
                self._scopes.note_line(frame.f_code, line, frame, by_user=True, is_due=True),
            )
        else:
            line, variable = self._lines[key]
            variable[:] = self._scopes.note_due(variable, frame) if variable else ()
        if self.on_line:
            self.on_line(line)
        for sides in line.identities:
            self.arguments.note_identity_test([side.value(frame) if side else ABSENT for side in sides])
        if any(type(owner.value(frame)) is FakeTensor for owner in line.classes_asked):
            self._stop("it reads the __class__ of a tensor, where type() would compile", frame)
        self._overrides.set_classes(frame, line)
        if self.walker.has_work():
            self._explore_from(frame)

    def _explore_from(self, frame: Frame) -> None:
        self._explore()
        frame.f_locals  # noqa: B018  up to Python 3.12, a stale copy would be written back to the frame
        if self.walker.refusals and self._undoable:
            cause = self.walker.refusals[0]
            self.walker.refusals.clear()
            if not self._has_stopped:
                self._stop(cause, frame)

    def _explore(self) -> None:
        walker = self.walker
        if not walker.has_work():
            return
        with self.substitutions.lifted():
            walker.explore()
        while walker.caches:
            self._watch_cache(walker.caches.pop())
        self._swap_builtins()

    def swap_math(self) -> None:
        """From here on, the functions that came by `from math import cos` accept symbolic numbers."""
        self._swapped |= MATH
        self._swap_builtins()

    def _swap_builtins(self) -> None:
        places = self.walker.value_facts.builtins
        for place in [x for x in places if self._is_open and places[x] in self._swapped]:
            if place.held() is (function := places.pop(place)):
                self.substitutions.put(place, self._swapped[function])

    def _stop(self, cause: str, frame: Frame) -> None:
        if not self._undoable:
            return
        if not self._has_stopped:
            self.refuse(f"{cause} ({user_line()})")
        self._has_stopped = True
        # Python may send no more lines, though `finally` blocks are still to run.
        for running in self._own_frames():
            self._note_function(running, by_user=True)
        self._explore()
        self.walker.refusals.clear()
        frame.f_trace = self._on_line
        observe(self._on_event)
        raise StopObjective

    # Reads by names that are not in the code.

    def _open_arguments(self, frame: Frame) -> None:
        summary = summarize(frame.f_code)
        for name, value in dict(frame.f_locals).items():
            if summary.opens_anything or name in summary.opened_arguments:
                self.walker.open(value)

    def _open_first_argument(self, frame: Frame) -> None:
        self.walker.open(frame.f_locals[frame.f_code.co_varnames[0]])

    def _named_attribute(self, frame: Frame) -> None:
        arguments = frame.f_locals
        owner, name = arguments["owner"], arguments["name"]
        if type(owner) is FakeTensor:
            self.arguments.note_attribute(name)
        if type(name) is str:
            self.walker.probe(owner, name, (UseKind.STORE,) if "value" in arguments else WHOLE)

    def _all_attributes(self, frame: Frame) -> None:
        caller = frame.f_back or frame
        wants_one_name = any(caller.f_lasti in call for call in summarize(caller.f_code).picking_calls)
        if not wants_one_name:
            for owner in frame.f_locals["owners"]:
                self.walker.open(owner)

    # Nothing can take an entry out of a `functools` cache, so no fake tensor or symbolic number may get in.

    def _watch_cache(self, cache: Cache) -> None:
        self._caches.append(cache)
        function = cache.function.__wrapped__
        function = function.__func__ if isinstance(function, types.MethodType) else function
        if isinstance(function, types.FunctionType):
            self._on_each_call(function, lambda frame: self._cache_miss(cache, frame))

    def _cache_miss(self, cache: Cache, frame: Frame) -> None:
        if not cache.has_missed():  # other functions may share the code, as decorators' wrappers do
            return
        arguments = inspect.getargvalues(frame)
        names = filter(None, (*arguments.args, arguments.varargs, arguments.keywords))
        if has_traced_values([arguments.locals[name] for name in names], self.walker.is_known):
            self._stop(f"it passes a traced value to the cached function {cache.path}", frame)
        self._filling[frame] = cache
        if cache.has_room():
            frame.f_trace = None
            self._skip_frame(frame, *self._running_for_real())

    def _cache_result(self, frame: Frame, result: Any) -> None:
        cache = self._filling.pop(frame)
        if self._has_stopped:
            cache.is_unfilled = True
        elif has_traced_values(result, self.walker.is_known):
            cache.is_unfilled = True
            self._stop(f"it fills the cache of {cache.path} with a tensor", frame.f_back or frame)
        else:
            self.walker.find(f"{cache.path}(...)", result)
            self._explore_from(frame)


def _number_hashed(frame: Frame) -> None:
    """`step in milestones` does not depend on the number itself. All the container's keys are guarded."""
    container = container_searched(frame.f_back) if frame.f_back else ABSENT
    is_hashed = issubclass(type(container), dict | set | frozenset)
    if is_hashed and type(container).__contains__ is builtin_of(container).__contains__:
        keys = list(stored(container))
        if are_atoms(keys):
            frame.f_locals["self"].seek_among(frozenset(keys))


_NO_LINE = Line()


def _line_of(frame: Frame) -> Line:
    return summarize(frame.f_code).lines.get(frame.f_lineno, _NO_LINE)
