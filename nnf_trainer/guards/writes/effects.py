"""The side effects that are replayed after each run of a program: writes to Python values, and messages."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...frontend.results import Computed
from ..python.introspection import ABSENT, are_identical, is_atom, is_frozen
from ..python.places import Place, place_in
from .journal import Change, Journal


class Message(NamedTuple):
    """A log record, a warning or a host call that the objective issued."""

    emit: Callable[..., object]
    arguments: tuple[Any, ...]  # of `emit`
    line: str
    withheld: Callable[[], AbstractContextManager[Any]]  # a context that silences such a message
    # If its receiver may look at Python's state: the writes that the objective had made by then.
    earlier_writes: Sequence[Change] | None = None


@dataclass(frozen=True)
class Write:
    call: Computed
    home: Place | None  # of the object that is written to. None for a container of the batch
    key: Any = ABSENT  # the one entry or attribute that is written, if there is one

    def place(self) -> Place:
        """Of its one entry or attribute."""
        assert self.home is not None
        return (
            self.home.entry(self.key)
            if self.home.keys
            else place_in(self.home.owner, self.key, str(self.key))
        )

    def keep_in(self, journal: Journal) -> None:
        """Has the journal take a snapshot of what would be written now."""
        if self.home is None:  # a dry run has copies of those
            return
        holder = self.home.held()
        if self.key is not ABSENT and is_frozen(self.key):
            journal.keep_place(place_in(holder, self.key))
        else:
            journal.keep_container("", holder)
            journal.allow_write(holder)


@dataclass(frozen=True)
class Logging:
    call: Computed
    message: Message


Effect = Write | Logging


@contextmanager
def undoing(effects: Iterable[Effect]) -> Iterator[None]:
    """Undoes these side effects if the code inside has them. No message can be undone, so it is withheld."""
    journal = Journal(lambda name: True)
    with ExitStack() as stack:
        stack.callback(journal.undo)
        for effect in effects:
            if isinstance(effect, Write):
                effect.keep_in(journal)
            else:
                stack.enter_context(effect.message.withheld())
        yield


def appended(change: Change) -> list[Any] | None:
    """The new items, if the change only added to the end of a list or deque. A full deque drops as many."""
    log, old, new = change.holder, change.old, change.new
    if type(log) not in (list, deque) or change.key is not ABSENT or change.is_refill:
        return None
    is_full = type(log) is deque and len(new) == log.maxlen
    for dropped in range(len(old) + 1 if is_full else 1):
        kept = len(old) - dropped
        if len(new) > kept and are_identical(old[dropped:], new[:kept]):
            # In a full deque, a new plain value may look like an old one.
            return None if is_full and any(map(is_atom, new[kept:])) else new[kept:]
    return None
