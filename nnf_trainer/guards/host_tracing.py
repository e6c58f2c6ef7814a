"""Decides, during a trace, whether each host call is to be made before the program or after it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ..frontend.results import Output
from ..frontend.scalars.symbolic_numbers import is_symbolic
from ..frontend.tracing.tracer import current_trace
from ..support import trees
from ..support.notices import warn
from ..support.private.dispatch import FakeTensor
from .facts import Fact, Holds, Lacks, Number
from .host_calls import HostCall
from .python.bytecode import Line, UseKind
from .python.introspection import ABSENT, equivalent, is_atom, is_frozen, is_named_tuple
from .python.places import Place, reader_of
from .watch import StopObjective, Watch
from .writes.effects import Message
from .writes.journal import Change
from .writes.traced_values import traced_values_in


class EndOfPrefix(BaseException):
    """Ends the objective at a host call that has to be made before the trace can go on."""


# By the line of a host call: why it may not be put off again.
_CHANGES_WHAT_IS_READ: dict[str, str] = {}


class _PutOff:
    """Makes a call after the program, and notices if the rest of the step should have seen its writes."""

    def __init__(self, emit: Callable[..., object], line: str) -> None:
        self._emit, self._line = emit, line
        self.names = set[Any]()  # that the step reads after the call

    def watch(self, places: Sequence[Place]) -> None:
        self._places, self._read = places, reader_of(places)

    def __call__(self, *arguments: Any) -> None:
        before = self._read()
        self._emit(*arguments)
        for place, old, new in zip(self._places, before, self._read()):
            if not equivalent(old, new) and self._line not in _CHANGES_WHAT_IS_READ:
                cause = f"a host function changes {place.path}, which the step then reads ({self._line})"
                _CHANGES_WHAT_IS_READ[self._line] = cause
                warn(f"This one step has used an old value, and later ones run in eager PyTorch: {cause}")


class HostCallTracer:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._leaves: Sequence[Any] = ()
        self.request: Message | None = None  # the call at which the trace has ended
        self._earliest: Message | str | None = None  # the first call as a request, or why it cannot be one
        self._put_off: list[_PutOff] = []

    def start(self, leaves: Sequence[Any]) -> None:
        """`leaves` are those of the batch, as the objective gets them."""
        self._leaves = leaves

    def leaf_templates(self) -> dict[int, Output]:
        """A request has the batch's leaves in place of a program's outputs."""
        return {id(x): Output(str(i)) for i, x in enumerate(self._leaves) if type(x) is FakeTensor}

    def take(self, call: HostCall) -> None:
        """A call is put off only if its result is unused, and the step has already computed something.

        Calls keep their order. So one that is needed first has all earlier ones made before the program too.
        """
        with self._watch.paused():
            writes = self._watch.changes()
        self._earliest = self._earliest or self._as_request(call, writes)
        can_be_exact = isinstance(self._earliest, Message) and not current_trace().operators
        if call.is_result_used or can_be_exact:
            self._end(self._earliest, call.line)
        if call.line in _CHANGES_WHAT_IS_READ:
            self._watch.refuse(_CHANGES_WHAT_IS_READ[call.line])
            raise StopObjective
        self._watch.walker.state(
            Lacks("what a host function changes", _CHANGES_WHAT_IS_READ, value=call.line)
        )
        arguments = self._copied((call.args, call.kwargs), lambda x: x.detach().clone())
        message = _message(call, arguments, writes)
        self._put_off.append(put_off := _PutOff(message.emit, call.line))
        self._watch.capture.messages.append(message._replace(emit=put_off))
        self._watch.on_line = self._note_reads

    def _note_reads(self, line: Line) -> None:
        reads = [x for x in line.references if x.use[-1:] != (UseKind.STORE,)]
        for put_off in self._put_off:
            put_off.names.update(name for x in reads for name in (x.name, *x.use) if type(name) is str)

    def finish(self, facts: Sequence[Fact]) -> None:
        """Tells each call that was put off which of the guarded values the rest of the step has read."""
        plain = [x.owner for x in facts if type(x) is Number or (type(x) is Holds and is_atom(x.value))]
        for put_off in self._put_off:
            put_off.watch([x for x in plain if x.keys and put_off.names & {x.keys[-1], x.path}])

    def _end(self, earliest: Message | str, line: str) -> NoReturn:
        if isinstance(earliest, Message) and current_trace().guesses.claims:
            earliest = f"it first has to guess {current_trace().guesses.claims[0]}"
        if isinstance(earliest, str):
            self._watch.refuse(f"it needs the result of a host call ({line}), but {earliest}")
            raise StopObjective
        self.request = earliest
        raise EndOfPrefix

    def _as_request(self, call: HostCall, writes: Sequence[Change]) -> Message | str:
        arguments = self._copied((call.args, call.kwargs), lambda x: x)
        if self._needs_program((call.function if call.is_marked_here else None, arguments)):
            return f"a host call's arguments depend on the step's tensors ({call.line})"
        shown = [
            x for x in writes if x.key is not ABSENT and is_frozen(x.key) and not self._needs_program(x.new)
        ]
        if len(shown) < len(writes) and not call.is_result_used:  # it may be there to look at them
            return f"an earlier one has to wait for the step's writes to Python values ({call.line})"
        return _message(call, arguments, shown)

    def _needs_program(self, value: Any) -> bool:
        trace, given = current_trace(), self.leaf_templates()
        traced = list(traced_values_in(value, self._watch.walker.is_known))
        if any(x.is_data_dependent if is_symbolic(x) else id(x) not in given for x in traced):
            return True
        with trace.recording():
            fakes = map(trace.captures.fake_if_any, trees.tensors_in([traced, value]))
            return any(type(x) is FakeTensor and trace.memory.storage(x).writes for x in fakes)

    def _copied(self, value: Any, of_tensor: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """The value as it is now, though the objective may go on to change the containers that it made."""
        kind, copied = type(value), functools.partial(self._copied, of_tensor=of_tensor)
        if issubclass(kind, torch.Tensor):
            return of_tensor(value)
        if self._watch.walker.is_known(value):
            return value
        if kind is dict:
            return {key: copied(item) for key, item in value.items()}
        if is_named_tuple(value):
            return kind(*map(copied, value))
        return kind(map(copied, value)) if kind in (list, tuple) else value


def _message(call: HostCall, arguments: Any, writes: Sequence[Change]) -> Message:
    if not call.is_marked_here:  # no template may look into it, since guards have not
        return Message(
            functools.partial(_make, call.function), arguments, call.line, contextlib.nullcontext, writes
        )
    return Message(_make, (call.function, *arguments), call.line, contextlib.nullcontext, writes)


def _make(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
