"""Turns what a trace wrote, and the messages that it issued, into the side effects of its program."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...frontend.results import BatchContainer, Computed
from ...support import trees
from ..python.introspection import ABSENT, builtin_of, is_copy, is_customized, is_held_by_place
from ..python.places import Accessor, Place, set_attribute
from ..reads.reachability import Walker
from .effects import Effect, Logging, Message, Write, appended
from .journal import Change, refill
from .templates import Templates, UnrepeatableError


class BatchWrites:
    """Tells what an objective does to the lists, dicts and dataclasses of its batch."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._containers = [
            x for argument in (*args, *kwargs.values()) for x in trees.containers_in(argument)
        ]
        self._before = list(map(trees.entries, self._containers))

    def written(self) -> dict[int, dict[Any, Any]]:
        """The entries of each container that has changed, by its position."""
        now = dict(enumerate(map(trees.entries, self._containers)))
        return {i: new for i, new in now.items() if not is_copy(self._before[i], new)}

    def templates(self) -> dict[int, BatchContainer]:
        """Of the containers themselves, by `id`. An empty tuple is also any other."""
        return {id(x): BatchContainer(i) for i, x in enumerate(self._containers) if type(x) is not tuple}

    def originals(self) -> dict[int, Any]:
        """By `id`, a template that finds each entry among the caller's containers."""
        return {
            id(item): Computed(_entry, (BatchContainer(position), key))
            for position, entries in enumerate(self._before)
            for key, item in entries.items()
        }

    def new_items(self) -> list[Any]:
        originals = self.originals()
        return [x for entries in self.written().values() for x in entries.values() if id(x) not in originals]


def _entry(container: Any, key: Any) -> Any:
    return trees.entries(container)[key]


def _refill_batch(container: Any, keys: Sequence[Any], *items: Any) -> None:
    trees.refill(container, dict(zip(keys, items)))


def _store_at(home: Place, store: Any, *operands: Any) -> None:
    store(home.held(), *operands)


class Replay:
    """Each method raises `UnrepeatableError` if no side effect can do what the trace did."""

    def __init__(self, walker: Walker, changes: Sequence[Change], results: Mapping[int, Any]) -> None:
        """`results` has the program's result for each fake tensor and symbolic number, by `id`."""
        self._walker = walker
        self._written = {change.location() for change in changes}
        self._templates = Templates(results, self._reference)
        self.template = self._templates.of
        self._places: dict[Place, Computed] = {}

    def _reference(self, value: Any) -> Any:
        """What guards may let another object replace is found by its place."""
        origin = self._walker.value_facts.origins.get(id(value))
        if origin is not None and (is_held_by_place(value) or not self._walker.has_visited(value)):
            return self._held(origin)
        if not self._walker.is_known(value):
            return ABSENT
        if issubclass(type(value), torch.Tensor) or not self._walker.has_visited(value):
            raise UnrepeatableError
        return value

    def replaced_home(self, container: Any) -> Place | None:
        """The place in which the objective found the container, if it leaves another one there."""
        home = self._walker.value_facts.home_of(container)
        is_replaced = home is not None and any(x.location() in self._written for x in home.prefixes())
        return home if is_replaced else None

    def write(self, change: Change, follows_host_call: bool = False) -> Write:
        """It goes to whichever container then has the place of the trace's, even from a host call."""
        home = self._walker.value_facts.home_of(change.holder) or Place("", change.holder)
        store, *operands = self._storing(change)
        if follows_host_call and home.keys and not self.replaced_home(change.holder):
            return Write(Computed(_store_at, (home, store, *operands)), home, change.key)
        return Write(Computed(store, (self._held(home), *operands)), home, change.key)

    def _held(self, place: Place) -> Any:
        """A template for what the place holds before any write. Guards have seen that it is there."""
        if place.keys and place not in self._places:
            is_entry = len(place.keys) > 1 or place.accessor is Accessor.ITEM
            entry = Computed(operator.getitem, (self._held(place.parent()), place.keys[-1]))
            self._places[place] = entry if is_entry else Computed(place.held, ())
        return self._places.get(place, place.owner)

    def _storing(self, change: Change) -> tuple[Any, ...]:
        """A function that makes the change, and its operands after the holder."""
        template = self.template
        if change.is_refill:
            return refill, template(change.new)
        if (items := appended(change)) is not None:
            return type(change.holder).extend, template(tuple(items))
        if change.key is ABSENT or change.new is ABSENT or is_customized(change.holder):
            raise UnrepeatableError
        is_entry = isinstance(change.holder, dict) or (
            type(change.holder) is list and type(change.key) is int
        )
        store = builtin_of(change.holder).__setitem__ if is_entry else set_attribute
        return store, template(change.key), template(change.new)

    def batch_writes(self, batch: BatchWrites) -> Iterator[Write]:
        originals = batch.originals()
        for position, entries in batch.written().items():
            items = [originals.get(id(x)) or self._templates.of(x) for x in entries.values()]
            keys = self._templates.of(tuple(entries))
            yield Write(Computed(_refill_batch, (BatchContainer(position), keys, *items)), None)

    def logging(self, message: Message) -> Logging:
        call = Computed(message.emit, tuple(map(self._templates.of, message.arguments)))
        return Logging(call, message._replace(arguments=(), earlier_writes=None))

    def in_order(self, changes: Sequence[Change], messages: Sequence[Message]) -> Iterator[Effect]:
        """All writes and messages. A message that needs them comes after exactly the writes that it did."""
        made: Sequence[Change] = ()
        waiting: list[Message] = []
        write = self.write
        for message in messages:
            waiting.append(message)
            if message.earlier_writes is not None:
                yield from map(write, _since(made, message.earlier_writes))
                yield from map(self.logging, waiting)
                made, waiting = message.earlier_writes, []
                write = functools.partial(self.write, follows_host_call=True)
        yield from map(write, _since(made, changes))
        yield from map(self.logging, waiting)


def _since(earlier: Sequence[Change], later: Sequence[Change]) -> Iterator[Change]:
    """What leads from one state to another, when each is given by its changes from a third."""
    before = {change.location(): change for change in earlier}
    for change in later:
        if (made := before.pop(change.location(), None)) is None:
            yield change
        elif made.new is not change.new and not (change.key is ABSENT and is_copy(made.new, change.new)):
            yield replace(change, old=made.new)
    yield from (replace(change, old=change.new, new=change.old) for change in before.values())
