"""Decides from two attempts whether an objective's writes to Python values settle, repeat or do neither.

A write settles if a second trace writes nothing and is the same program. It is then simply kept. A write
repeats if it can be replayed after each run, as `self.hidden = h`, `self.calls += 1` and
`log.append(loss.item())` can. Any other is a side effect that only eager PyTorch can have.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ...frontend.exporter import Exported
from ...frontend.scalars.symbolic_numbers import is_symbolic
from ..attempts import Attempt
from ..facts import Contents, Fact, Holds, Length, Metadata
from ..python.bytecode import UseKind
from ..python.introspection import ABSENT, CONTAINERS, NUMBERS, is_plain
from ..python.places import Place
from .effects import Effect, Message, appended
from .journal import Change
from .templates import metadata_of, tensors_within
from .traced_values import Materializer


class Placeholder(NamedTuple):
    """Zeros that replace a fake tensor which an attempt stored."""

    path: str
    zeros: torch.Tensor
    has_history: bool  # whether eager's tensor would lead back into the call that made it


def materialize(attempt: Attempt) -> list[Placeholder] | None:
    """Puts zeros where the attempt left fake tensors, or returns None if some cannot be replaced."""
    materializer = Materializer(attempt.watch.walker.is_known)
    placeholders: list[Placeholder] = []
    for change in attempt.changes:
        if change.key is ABSENT:
            materializer.fill(change.holder)
        elif (real := materializer.real(change.new)) is not change.new:
            change.store(real)
        made = materializer.made[len(placeholders) :]
        placeholders += [Placeholder(change.path, zeros, fake.requires_grad) for fake, zeros in made]
    return None if attempt.left_behind(attempt.watch.journal.changes()) else placeholders


@dataclass(frozen=True)
class Writes:
    """What an attempt wrote, and what a `second` one then wrote, if it was safe to make one."""

    first: Attempt
    second: Attempt | None = None
    placeholders: Sequence[Placeholder] = ()  # that the second one started from

    def settled(self) -> Attempt | None:
        """The attempt whose program serves every call, if the first one's writes can simply be kept."""
        first, second = self.first, self.second
        if not _is_program(first):
            return None
        if not first.changes:
            return first
        if second is None or not _is_program(second) or second.changes or self.placeholders:
            return None
        is_kept = not any(map(is_symbolic, first.traced_values))  # the next call's number would be another
        return (
            second if is_kept and second.computes_the_same_as(first) and self._first_emits_no_less() else None
        )

    def _first_emits_no_less(self) -> bool:
        """Whether the first attempt's messages are the second's, and perhaps others that hold no tensor."""
        emitted_once = self.emitted_once()
        assert self.second is not None
        is_superset = len(self.first.loggings) == len(emitted_once) + len(self.second.loggings)
        return is_superset and is_plain([message.arguments for message in emitted_once])

    def emitted_once(self) -> list[Message]:
        """The messages that only the first attempt has, such as a warning that sets a flag."""
        lasting = {effect.message.line for effect in (self.second or self.first).loggings}
        messages = self.first.watch.capture.messages if self.first.loggings else []
        return [message for message in messages if message.line not in lasting]

    def counters(self) -> list[Place]:
        """The places whose numbers the objective reads and keeps changing, which should be inputs."""
        second = self.second
        changes = [x for x in second.changes if _is_count(x)] if second and _is_program(self.first) else []
        places = [self.first.places_at(x)[:1] for x in changes if not _is_only(UseKind.STORE, self.first, x)]
        return [x for found in places for x in found if x.is_writable() and type(x.held()) in NUMBERS]

    def can_be_repeated(self) -> bool:
        """Whether the first attempt's writes can be replayed, and its program then serve the next call."""
        first, second = self.first, self.second
        if second is None or not (_is_program(first) and _is_program(second)):
            return False
        return not self.unrepeatable() and all(_is_steady(second, change) for change in second.changes)

    def unrepeatable(self) -> list[Change]:
        """The first attempt's writes that cannot be replayed."""
        with_history = self._paths_with_history()
        return [x for x in self.first.changes if not _is_repeatable(self.first, x) or x.path in with_history]

    def lasting(self) -> list[Change]:
        """The writes that cannot be replayed, and that every call would make."""
        second = self.second
        if second is None:
            return [change for change in self.first.changes if change.is_draw]
        written_twice = {change.path for change in self.first.changes}
        with_history = self._paths_with_history()

        def lasts(change: Change) -> bool:
            if _is_steady(second, change):
                return not _is_repeatable(second, change) or change.path in with_history
            return change.path in written_twice or not _looks_like_initialization(change)

        return list(filter(lasts, second.changes))

    def _paths_with_history(self) -> set[str]:
        """The paths at which the second attempt reads a stored tensor that would have a `grad_fn`."""
        if self.second is None:
            return set()
        read = _tensors_read(self.second)
        return {x.path for x in self.placeholders if x.has_history and id(x.zeros) in read}

    def repetition(self) -> tuple[list[Fact], list[Effect], list[str]]:
        """The facts, the side effects and the carried paths of a program that replays the writes."""
        first, second = self.first, self.second
        assert second is not None
        effects = [
            *(effect for change in first.changes if (effect := first.effects[change])),
            *first.loggings,
        ]
        read_next = _tensors_read(second)
        never_read = {
            change.location()
            for change in second.changes
            if (old := tensors_within(change.old)) and read_next.isdisjoint(map(id, old))
        }
        carried = [change.path for change in first.changes if change.location() not in never_read]
        return _facts_for_repeating(first), effects, carried


def _looks_like_initialization(change: Change) -> bool:
    """Whether the write looks like one that is made once, as to `None` or a flag."""
    return change.key is not ABSENT and (change.old is None or type(change.old) is bool)


def _is_program(attempt: Attempt) -> bool:
    return isinstance(attempt.outcome, Exported) and not attempt.watch.refusals


def _tensors_read(attempt: Attempt) -> set[int]:
    exported = attempt.outcome
    if not isinstance(exported, Exported):
        return set()
    return {id(tensor) for tensor in (*exported.captured.values(), *exported.aliases)}


def _is_count(change: Change) -> bool:
    is_number = type(change.new) in NUMBERS or is_symbolic(change.new)
    return change.key is not ABSENT and type(change.old) in NUMBERS and is_number


def _is_only(action: UseKind, attempt: Attempt, change: Change) -> bool:
    """Whether code does nothing else with what changed, so that its value before cannot matter."""
    uses = attempt.watch.walker.value_facts.uses
    found = {use for place in attempt.places_at(change) for use in uses[place]}
    return found == {(action,)}


def _is_steady(attempt: Attempt, change: Change) -> bool:
    """Whether the program that makes this write is still valid after it."""
    if appended(change) is not None:
        return _is_only(UseKind.APPEND, attempt, change)
    if change.key is ABSENT:
        return False
    if change.location() in attempt.symbolic_locations or (
        attempt.left_behind([change]) and _is_only(UseKind.STORE, attempt, change)
    ):
        return True
    old = tensors_within(change.old)
    is_in_object = not isinstance(change.old, (torch.Tensor, *CONTAINERS))  # then a guard cannot follow it
    if is_in_object and not _tensors_read(attempt).isdisjoint(map(id, old)):
        return False
    return bool(old) and metadata_of(change.old, False) == metadata_of(change.new, False)


def _is_repeatable(attempt: Attempt, change: Change) -> bool:
    if appended(change) is not None and not _is_only(UseKind.APPEND, attempt, change):
        return False
    if isinstance(attempt.outcome, Exported):
        return attempt.effects[change] is not None
    return not change.is_draw  # there is no telling, and the attempt has a cause of its own


def _facts_for_repeating(attempt: Attempt) -> list[Fact]:
    tables = {id(change.table): change.table for change in attempt.changes}
    logs = {id(x.holder): x.holder for x in attempt.changes if x.key is ABSENT}

    def untabled(fact: Fact) -> Fact:
        is_in_written_table = fact.table is not None and id(fact.table.held()) in tables
        return replace(fact, table=None) if is_in_written_table else fact

    # Side effects write to these very containers, so an equal one cannot take the place of any.
    homes = filter(None, map(attempt.watch.walker.value_facts.home_of, (tables | logs).values()))
    pins = [Holds(home.path, home, value=home.held()) for home in homes if home.keys]
    return [*pins, *map(untabled, _lasting_facts(attempt, logs))]


def _lasting_facts(attempt: Attempt, logs: dict[int, Any]) -> Iterator[Fact]:
    """The attempt's facts, less what they say of old values that it never looked at."""
    assert isinstance(attempt.outcome, Exported)
    read, touched = _tensors_read(attempt), attempt.outcome.used_ids
    replaced = {x.location() for x in attempt.changes if x.key is not ABSENT}
    ignored = {
        x.location() for x in attempt.changes if x.key is not ABSENT and _is_only(UseKind.STORE, attempt, x)
    }
    for fact in attempt.facts:
        prefixes = fact.owner.prefixes() if type(fact.owner) is Place else []
        locations = {prefix.location() for prefix in prefixes}
        is_of_entry = any(holder in logs for holder, _ in locations)
        is_of_log = isinstance(fact, Length | Contents) and bool(prefixes) and id(fact.owner.held()) in logs
        if locations & ignored or is_of_entry or is_of_log:
            continue
        tensors = tensors_within(fact.value) if type(fact) is Holds and locations & replaced else []
        if tensors and read.isdisjoint(map(id, tensors)):
            with_layouts = not touched.isdisjoint(map(id, tensors))
            yield Metadata(fact.path, fact.owner, with_layouts, metadata_of(fact.value, with_layouts))
        else:
            yield fact
