"""Decides from two attempts whether an objective's writes to Python values settle, repeat or do neither.

A write settles if a second trace writes nothing and is the same program. It is then simply kept. A write
repeats if it can be replayed after each run, as `self.hidden = h`, `self.calls += 1` and
`log.append(loss.item())` can. Any other is a side effect that only eager PyTorch can have.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ...frontend.exporter import Exported
from ...frontend.results import all_of, evaluator
from ...frontend.scalars.symbolic_numbers import is_symbolic
from ..attempts import Attempt
from ..facts import Contents, Fact, Has, Holds, Length, Metadata
from ..python.bytecode import UseKind
from ..python.introspection import ABSENT, CONTAINERS, NUMBERS, equivalent, is_frozen, is_plain
from ..python.places import Place
from ..python.structure import counterparts, metadata_of, tensors_within
from .effects import Message, appended
from .journal import Change, refill
from .templates import Templates, UnrepeatableError
from .traced_values import has_traced_values


class Placeholder(NamedTuple):
    """Zeros that replace a fake tensor which an attempt stored."""

    path: str
    zeros: torch.Tensor
    has_history: bool  # whether eager's tensor would lead back into the call that made it


def materialize(attempt: Attempt) -> list[Placeholder] | None:
    """Puts zeros where the attempt left fake tensors, or returns None if some cannot be replaced."""
    reals: dict[int, Any] = {}
    placeholders: list[Placeholder] = []
    changes = [change for change in attempt.changes if attempt.left_behind([change])]
    for change in changes:
        for x in attempt.left_behind([change]):
            if is_symbolic(x):
                reals[id(x)] = x.number
            elif id(x) not in reals:
                reals[id(x)] = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
                placeholders.append(Placeholder(change.path, reals[id(x)], x.requires_grad))
    is_old = attempt.watch.walker.is_known
    templates = Templates(reals, lambda x: ABSENT if has_traced_values(x, is_old) else x)
    try:
        written = [(None if change.key is ABSENT else change.key, change.new) for change in changes]
        rebuilt = evaluator(all_of(map(templates.of, written)))()
    except UnrepeatableError:
        return None
    for change, (key, new) in zip(changes, rebuilt):
        if change.key is ABSENT:
            refill(change.holder, new)
            continue
        if not is_frozen(change.key):
            change.store(ABSENT)
        replace(change, key=key).store(new)
    return placeholders


@dataclass(frozen=True)
class Writes:
    """What an attempt wrote, and what a `second` one then wrote, if it was safe to make one."""

    first: Attempt
    second: Attempt | None = None
    placeholders: Sequence[Placeholder] = ()  # that the second one started from

    def settled(self, must_repeat: Callable[[Change], bool]) -> Attempt | None:
        """The attempt whose program serves every call, if the first one's writes can simply be kept.

        A write `must_repeat`, where it can, if other code undoes it, as a rollout does that to `training`.
        """
        first, second = self.first, self.second
        if not first.is_program():
            return None
        if not first.changes:
            return first
        if second is None or not second.is_program() or second.changes or self.placeholders:
            return None
        if first.repeatable.issuperset(first.changes) and any(map(must_repeat, first.changes)):
            return None
        is_kept = not any(map(is_symbolic, first.traced_values))  # the next call's number would be another
        return (
            second if is_kept and second.computes_the_same_as(first) and self._first_emits_no_less() else None
        )

    def _first_emits_no_less(self) -> bool:
        """Whether the first attempt's messages are the second's, and perhaps others that hold no tensor."""
        emitted_once = self.emitted_once()
        assert self.second is not None
        is_superset = len(self.first.messages) == len(emitted_once) + len(self.second.messages)
        are_plain = all(is_plain(x.arguments) and x.earlier_writes is None for x in emitted_once)
        return is_superset and are_plain

    def emitted_once(self) -> list[Message]:
        """The messages that only the first attempt has, such as a warning that sets a flag."""
        lasting = {message.line for message in (self.second or self.first).messages}
        return [message for message in self.first.messages if message.line not in lasting]

    def created(self) -> list[Place]:
        """The places in which the first attempt put a tensor where there had been nothing."""
        paths = {x.path for x in self.placeholders}
        filled = [x for x in self.first.changes if x.old is ABSENT or x.old is None]
        return [
            x.place() for x in filled if x.path in paths and not self.first.replay.replaced_home(x.holder)
        ]

    def counters(self) -> list[Place]:
        """The places whose numbers the objective reads and keeps changing, which should be inputs."""
        first, second = self.first, self.second
        if second is None or not second.changes or not first.is_program():
            return []
        found = [*_counters(second), *_counters(first)]  # some change only now and then
        return list(
            {x.location(): x for x in found if x.is_writable() and type(x.held()) in NUMBERS}.values()
        )

    def can_be_repeated(self) -> bool:
        """Whether the first attempt's writes can be replayed, and its program then serve the next call."""
        first, second = self.first, self.second
        if second is None or not (first.is_program() and second.is_program()):
            return False
        changes = [x for x in second.changes if not self._is_initialization(x)]
        return not self.unrepeatable() and all(map(self._is_steady, changes))

    def unrepeatable(self) -> list[Change]:
        """The first attempt's writes that cannot be replayed."""
        with_history = self._paths_with_history()
        return [x for x in self.first.changes if not _is_repeatable(self.first, x) or x.path in with_history]

    def lasting(self) -> list[Change]:
        """The writes that cannot be replayed, and that every call would make."""
        second = self.second
        if second is None:
            return [change for change in self.first.changes if change.is_draw]
        with_history = self._paths_with_history()

        def lasts(change: Change) -> bool:
            if self._is_steady(change):
                return not _is_repeatable(second, change) or change.path in with_history
            return not self._is_initialization(change)

        return list(filter(lasts, second.changes))

    def _is_initialization(self, change: Change) -> bool:
        """Whether a write of the second attempt's looks as if it is made once, as to `None` or a flag."""
        was_unset = change.old is None or change.old is ABSENT or type(change.old) is bool
        is_new = all(x.path != change.path for x in self.first.changes)
        return change.key is not ABSENT and was_unset and is_new

    def _is_steady(self, change: Change) -> bool:
        """Whether a few programs serve all calls, though each makes this write of the second attempt's."""
        assert self.second is not None
        earlier = (x.old for x in self.first.changes if x.location() == change.location())
        alternates = is_frozen(change.new) and any(equivalent(old, change.new) for old in earlier)
        return alternates or _keeps_facts(self.second, change)

    def _paths_with_history(self) -> set[str]:
        """The paths at which the second attempt reads a stored tensor that would have a `grad_fn`."""
        if self.second is None:
            return set()
        read = _tensors_read(self.second)
        return {x.path for x in self.placeholders if x.has_history and id(x.zeros) in read}

    def repetition(self) -> tuple[list[Fact], list[str]]:
        """The facts and the carried paths of a program that replays the writes."""
        first, second = self.first, self.second
        assert second is not None
        read_next = _tensors_read(second)
        never_read = {
            change.location()
            for change in second.changes
            if (old := tensors_within(change.old)) and read_next.isdisjoint(map(id, old))
        }
        carried = [change.path for change in first.changes if change.location() not in never_read]
        return facts_for_repeating(first), carried


def _tensors_read(attempt: Attempt) -> set[int]:
    exported = attempt.outcome
    if not isinstance(exported, Exported):
        return set()
    return {id(tensor) for tensor in (*exported.captured.values(), *exported.aliases)}


def _counters(attempt: Attempt) -> Iterator[Place]:
    uses = attempt.watch.walker.value_facts.uses
    for change in attempt.changes:
        if change.key is ABSENT or _is_only(UseKind.STORE, attempt, change):
            continue
        for outer in attempt.places_at(change)[:1]:
            for place, old, new in counterparts(outer, change.old, change.new):
                is_count = is_symbolic(new) or (type(new) in NUMBERS and not equivalent(old, new))
                if type(old) in NUMBERS and is_count and place.outside_tuples() in uses:
                    yield place


def _is_only(action: UseKind, attempt: Attempt, change: Change) -> bool:
    """Whether code does nothing else with what changed, so that its value before cannot matter."""
    uses = attempt.watch.walker.value_facts.uses
    found = {use for place in attempt.places_at(change) for use in uses[place]}
    return found == {(action,)}


def _keeps_facts(attempt: Attempt, change: Change) -> bool:
    """Whether the program that makes this write is still valid after it."""
    if change.is_refill or attempt.replay.replaced_home(change.holder):
        return True
    if appended(change) is not None:
        return _is_only(UseKind.APPEND, attempt, change)
    if change.key is ABSENT:
        return False
    if change.location() in attempt.symbolic_locations or _is_only(UseKind.STORE, attempt, change):
        return True
    is_in_object = not isinstance(change.old, (torch.Tensor, *CONTAINERS))  # then a guard cannot follow it
    if is_in_object and not _tensors_read(attempt).isdisjoint(map(id, tensors_within(change.old))):
        return False

    def is_alike(place: Place, old: Any, new: Any) -> bool:
        if place in attempt.inputs.places:
            return is_symbolic(new) or type(new) in NUMBERS
        can_be_followed = old is new or is_frozen(old) or bool(tensors_within(old))
        return can_be_followed and metadata_of(old, False) == metadata_of(new, False)

    outer = next(iter(attempt.places_at(change)), change.place())
    return all(is_alike(*each) for each in counterparts(outer, change.old, change.new))


def _is_repeatable(attempt: Attempt, change: Change) -> bool:
    is_read_log = appended(change) is not None and not _is_only(UseKind.APPEND, attempt, change)
    if is_read_log and not attempt.replay.replaced_home(change.holder):
        return False
    if isinstance(attempt.outcome, Exported):
        return change in attempt.repeatable
    return not change.is_draw  # there is no telling, and the attempt has a cause of its own


def facts_for_repeating(attempt: Attempt) -> list[Fact]:
    holders = {id(x.holder) for x in attempt.changes}
    logs = {id(x.holder) for x in attempt.changes if appended(x) and _is_only(UseKind.APPEND, attempt, x)}

    def untabled(fact: Fact) -> Fact:
        is_in_written_table = fact.table is not None and id(fact.table.held()) in holders
        return replace(fact, table=None) if is_in_written_table else fact

    home_of = attempt.watch.walker.value_facts.home_of
    # Which entry of a list an index means, and whether there is one, depends on the length.
    lists = {id(x.holder): x.holder for x in attempt.changes if type(x.key) is int and type(x.holder) is list}
    lengths = [Length(x.path, x, value=len(x.held())) for x in filter(None, map(home_of, lists.values()))]
    return [*lengths, *map(untabled, _lasting_facts(attempt, logs))]


def _lasting_facts(attempt: Attempt, logs: set[int]) -> Iterator[Fact]:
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
        is_of_key = type(fact) is Has and (id(fact.owner.held()), fact.value) in ignored
        if locations & ignored or is_of_entry or is_of_log or is_of_key:
            continue
        tensors = tensors_within(fact.value) if type(fact) is Holds and locations & replaced else []
        if tensors and read.isdisjoint(map(id, tensors)):
            with_layouts = not touched.isdisjoint(map(id, tensors))
            yield Metadata(fact.path, fact.owner, with_layouts, metadata_of(fact.value, with_layouts))
        else:
            yield fact
