"""The side effects that are replayed after each run of a program: assignments, appends and messages."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...frontend.results import Resolver
from ..python.introspection import (
    ABSENT,
    are_identical,
    is_atom,
    is_customized,
)
from .journal import Change, Journal


class Message(NamedTuple):
    """A log record or a warning that the objective issued."""

    emit: Callable[..., None]
    arguments: tuple[Any, ...]  # of `emit`
    line: str
    withheld: Callable[[], AbstractContextManager[Any]]  # a context that silences such a message


@dataclass(frozen=True)
class Assignment:
    change: Change  # says where
    value: Any  # a template

    def make(self, evaluate: Resolver) -> None:
        self.change.store(evaluate(self.value))


@dataclass(frozen=True)
class Appending:
    log: list[Any] | deque[Any]
    values: tuple[Any, ...]

    def make(self, evaluate: Resolver) -> None:
        self.log.extend(map(evaluate, self.values))


@dataclass(frozen=True)
class Logging:
    message: Message
    arguments: tuple[Any, ...]

    def make(self, evaluate: Resolver) -> None:
        self.message.emit(*map(evaluate, self.arguments))


Effect = Assignment | Appending | Logging


@contextmanager
def undoing(effects: Iterable[Effect]) -> Iterator[None]:
    """Undoes these side effects if the code inside has them. No message can be undone, so it is withheld."""
    journal = Journal(lambda name: True)
    with ExitStack() as stack:
        stack.callback(journal.undo)
        for effect in effects:
            if isinstance(effect, Assignment):
                journal.keep_place(effect.change.place())
            elif isinstance(effect, Appending):
                journal.keep_container("", effect.log)
                journal.allow_write(effect.log)
            else:
                stack.enter_context(effect.message.withheld())
        yield


def is_assignment(change: Change) -> bool:
    return change.key is not ABSENT and change.new is not ABSENT and not is_customized(change.holder)


def appended(change: Change) -> list[Any] | None:
    """The new items, if the change only added to the end of a list or deque. A full deque drops as many."""
    log, old, new = change.holder, change.old, change.new
    if type(log) not in (list, deque) or change.key is not ABSENT:
        return None
    is_full = type(log) is deque and len(new) == log.maxlen
    for dropped in range(len(old) + 1 if is_full else 1):
        kept = len(old) - dropped
        if len(new) > kept and are_identical(old[dropped:], new[:kept]):
            # In a full deque, a new plain value may look like an old one.
            return None if is_full and any(map(is_atom, new[kept:])) else new[kept:]
    return None
