"""Decides, during a trace, whether each host call is to be made before the program or after it."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ..frontend.results import Output
from ..frontend.scalars.symbolic_numbers import is_symbolic
from ..frontend.scalars.traced_arrays import TracedArray
from ..frontend.tracing.captures import Capture
from ..frontend.tracing.tracer import current_trace
from ..support import trees
from ..support.notices import warn
from ..support.private.dispatch import FakeTensor
from .facts import Attribute, Fact, Holds, Length, Number
from .host_calls import HostCall
from .host_effects import HostEffects, storages_of
from .python.bytecode import Line, UseKind
from .python.introspection import ABSENT, equivalent, is_frozen, is_named_tuple
from .python.places import Place, reader_of
from .watch import StopObjective, Watch
from .writes.effects import Message
from .writes.journal import Change
from .writes.traced_values import traced_values_in


class EndOfPrefix(BaseException):
    """Ends the objective at a host call that has to be made before the trace can go on."""


class HostCallUnobserved(BaseException):
    """A trace has come to a host call that eager PyTorch has yet to make, and so to show what it does."""


class _PutOff:
    """Makes a call after the program, and notices if the rest of the step should have seen its writes."""

    def __init__(self, emit: Callable[..., object], line: str, effects: HostEffects) -> None:
        self._emit, self._line, self._effects = emit, line, effects
        self.names = set[Any]()  # that the step reads after the call

    def watch(self, facts: Sequence[Fact]) -> None:
        self._places = [fact.owner for fact in facts]
        self._read, self._measured = reader_of(self._places), [type(fact) is Length for fact in facts]

    def _values(self) -> list[Any]:
        return [len(x) if is_measured else x for x, is_measured in zip(self._read(), self._measured)]

    def __call__(self, *arguments: Any) -> None:
        before = self._values()
        self._emit(*arguments)
        for place, old, new in zip(self._places, before, self._values()):
            if not equivalent(old, new) and not self._effects.cause:
                cause = self._effects.cause = (
                    f"a host function changes {place.path}, which the step then reads"
                )
                warn(
                    f"This one step has used an old value, and later ones run eagerly: {cause} ({self._line})"
                )


class _Shared:
    """The tensors that a host call reaches by itself, and that the trace has too."""

    def __init__(self, call: HostCall, effects: HostEffects, passed: Any) -> None:
        self._effects, self._passed, self.line = effects, storages_of(passed), call.line
        self._when_called, self._operators = self._progress(), current_trace().operators

    def _captures(self, storages: Mapping[int, Any]) -> list[Capture]:
        captures = current_trace().captures.inputs.values() if storages else ()
        return [x for x in captures if not storages_of(x.real).keys().isdisjoint(storages)]

    def _progress(self) -> list[Any]:
        """All that the step has done so far, of what the call could tell or change."""
        trace, effects = current_trace(), self._effects
        grads = [leaf.grad for leaf in list(effects.differentiated.values())]
        with trace.recording():
            read = self._captures({key: x for key, x in effects.used.items() if key not in self._passed})
            writes: list[Any] = [(x.name, x.storage.writes) for x in read if trace.captures.is_written(x)]
            writes += [
                x is not None and (id(x), trace.memory.storage(trace.captures.fake(x)).writes) for x in grads
            ]
            may_write = self._captures(effects.written) or (effects.written and grads)
            return [*writes, *([trace.operators] if may_write else [])]

    def allows_early_call(self) -> bool:
        return not self._when_called

    def allows_late_call(self) -> bool:
        """Ask when the step has ended."""
        return self._progress() in (self._when_called, [*self._when_called, self._operators])


class HostCallTracer:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._leaves: Sequence[Any] = ()
        self.request: Message | None = None  # the call at which the trace has ended
        self._earliest: Message | str | None = None  # the first call as a request, or why it cannot be one
        self._put_off: list[_PutOff] = []
        self._shared: list[_Shared] = []  # of those calls

    def start(self, leaves: Sequence[Any]) -> None:
        """`leaves` are those of the batch, as the objective gets them."""
        self._leaves, self._modes = leaves, _Modes.now()

    def leaf_templates(self) -> dict[int, Output]:
        """A request has the batch's leaves in place of a program's outputs."""
        return {id(x): Output(str(i)) for i, x in enumerate(self._leaves) if type(x) is FakeTensor}

    def take(self, call: HostCall) -> None:
        """A call is put off only if its result is unused, and the step has already computed something.

        Calls keep their order. So one that is needed first has all earlier ones made before the program too.
        """
        effects, texts = self._effects_of(call), self._watch.texts
        call = call._replace(args=texts.opened(tuple(call.args)), kwargs=texts.opened(call.kwargs))
        with self._watch.paused():
            writes = self._watch.changes()
        self._earliest = self._earliest or self._as_request(call, writes, _Shared(call, effects, ()))
        can_be_exact = isinstance(self._earliest, Message) and not current_trace().operators
        if call.is_result_used or can_be_exact:
            self._end(self._earliest, call.line)
        if self._watch.try_blocks.has_handler():
            self._stop(
                f"it may catch an error of a host call, so catch it inside that function ({call.line})"
            )
        passed: list[torch.Tensor] = []
        self._copied((call.args, call.kwargs), passed.append)
        arguments = self._copied((call.args, call.kwargs), lambda x: x.detach().clone())
        message = self._message(call, arguments, writes)
        self._put_off.append(put_off := _PutOff(message.emit, call.line, effects))
        self._shared.append(_Shared(call, effects, [x for x in passed if type(x) is not FakeTensor]))
        self._watch.capture.messages.append(message._replace(emit=put_off))
        self._watch.on_line = self._note_reads

    def _effects_of(self, call: HostCall) -> HostEffects:
        is_new = call.line not in call.host_effects
        effects = call.host_effects.setdefault(call.line, HostEffects())
        if is_new and call.host_effects.can_wait:
            raise HostCallUnobserved
        for name in ("is_observed", "cause"):
            self._watch.walker.state(
                Attribute("what a host function does", effects, name, vars(effects)[name])
            )
        if effects.cause:
            self._stop(f"{effects.cause} ({call.line})")
        for key, argument in (*enumerate(call.args), *call.kwargs.items()):
            is_copied = isinstance(argument, torch.Tensor) or not self._watch.walker.is_known(argument)
            if is_copied and key in effects.changed_arguments:
                self._stop(f"a host function changes its argument {key}, so have it return one ({call.line})")
        return effects

    def _stop(self, cause: str) -> NoReturn:
        self._watch.refuse(cause)
        raise StopObjective

    def end(self) -> None:
        """Called when the objective has returned."""
        for shared in self._shared:
            if not shared.allows_late_call():
                self._watch.refuse(
                    "a host function reaches a tensor by itself, and the step goes on to work on it. "
                    f"Pass it as an argument, or make the call last ({shared.line})"
                )

    def _note_reads(self, line: Line) -> None:
        reads = [x for x in line.references if x.use[-1:] != (UseKind.STORE,)]
        for put_off in self._put_off:
            put_off.names.update(name for x in reads for name in (x.name, *x.use) if type(name) is str)

    def finish(self, facts: Sequence[Fact]) -> None:
        """Tells each call that was put off which of the guarded values the rest of the step has read."""
        placed = [x for x in facts if type(x) in (Number, Holds, Length) and type(x.owner) is Place]
        for put_off in self._put_off:
            put_off.watch([x for x in placed if put_off.names & {*x.owner.keys[-1:], x.path}])

    def _end(self, earliest: Message | str, line: str) -> NoReturn:
        if isinstance(earliest, Message) and current_trace().guesses.claims:
            earliest = f"it first has to guess {current_trace().guesses.claims[0]}"
        if isinstance(earliest, str):
            self._stop(f"it needs the result of a host call ({line}), but {earliest}")
        self.request = earliest
        raise EndOfPrefix

    def _as_request(self, call: HostCall, writes: Sequence[Change], shared: _Shared) -> Message | str:
        arguments = self._copied((call.args, call.kwargs), lambda x: x)
        if self._needs_program((call.function if call.is_marked_here else None, arguments)):
            return f"a host call's arguments depend on the step's tensors ({call.line})"
        if not shared.allows_early_call():
            return f"a host function reaches a tensor by itself that the step has used by then ({call.line})"
        shown = [
            x for x in writes if x.key is not ABSENT and is_frozen(x.key) and not self._needs_program(x.new)
        ]
        if len(shown) < len(writes) and not call.is_result_used:  # it may be there to look at them
            return f"an earlier one has to wait for the step's writes to Python values ({call.line})"
        return self._message(call, arguments, shown)

    def _needs_program(self, value: Any) -> bool:
        trace, given = current_trace(), self.leaf_templates()
        traced = list(traced_values_in(value, self._watch.walker.is_known))
        if any(x.is_data_dependent if is_symbolic(x) else id(x) not in given for x in traced):
            return True
        with trace.recording():
            fakes = map(trace.captures.fake_if_any, trees.tensors_in([traced, value]))
            return any(type(x) is FakeTensor and trace.memory.storage(x).writes for x in fakes)

    def _copied(self, value: Any, of_tensor: Callable[[torch.Tensor], Any]) -> Any:
        """The value as it is now, though the objective may go on to change the containers that it made."""
        kind, copied = type(value), functools.partial(self._copied, of_tensor=of_tensor)
        if issubclass(kind, torch.Tensor):
            return of_tensor(value)
        if kind is TracedArray:
            return TracedArray(of_tensor(value.tensor))
        if self._watch.walker.is_known(value):
            return value
        if kind is dict:
            return {key: copied(item) for key, item in value.items()}
        if is_named_tuple(value):
            return kind(*map(copied, value))
        return kind(map(copied, value)) if kind in (list, tuple) else value

    def _message(self, call: HostCall, arguments: Any, writes: Sequence[Change]) -> Message:
        make = _make if (modes := _Modes.now()) == self._modes else modes.make
        if call.is_marked_here:
            arguments = call.function, *arguments
        else:  # no template may look into it, since guards have not
            make = functools.partial(make, call.function)
        return Message(make, arguments, call.line, contextlib.nullcontext, writes)


def _make(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class _Modes(NamedTuple):
    """Those that a step may enter around a host call."""

    is_grad_enabled: bool
    autocasts: Mapping[str, torch.dtype | None]  # by the type of device

    @staticmethod
    def now() -> "_Modes":
        kinds = dict.fromkeys(("cpu", current_trace().device.type))
        autocasts = {x: torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in kinds}
        return _Modes(torch.is_grad_enabled(), autocasts)

    def make(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with torch.set_grad_enabled(self.is_grad_enabled), contextlib.ExitStack() as stack:
            for kind, dtype in self.autocasts.items():
                if dtype is not None or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            return function(*args, **kwargs)
