"""The specializations and refusals of one function, and the search for the one that serves a call."""

import abc
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from ..binding.batches import Identity
from ..binding.numbers import OtherBranch
from ..frontend.dynamism import LeafAxis
from .account import Account
from .costs import Costs
from .fallback import Refusal
from .ranges import BatchSizes, SizeBounds, SizeHistory

MOST_ENTRIES = 128  # past this, the one that was used longest ago is dropped
_MOST_HISTORIES = 16


class CallArguments(Protocol):
    """The arguments of a call, as the cache looks them up. `Batch` has the meaning of each member."""

    compiled: Any
    missed: list[Any]

    def signature(self, with_sizes: bool = True) -> tuple[Hashable, ...]: ...
    def sizes(self) -> dict[LeafAxis, int]: ...
    def describe(self) -> str: ...


class Cached(abc.ABC):
    """A specialization, as the cache and the budget see it."""

    costs: Costs
    runs: int
    account: Account | None = None  # which has paid for it
    bounds: SizeBounds | None = None  # the sizes that it takes, if it has ranges

    def __del__(self) -> None:
        if self.account is not None:
            self.account.settle(self)

    @abc.abstractmethod
    def mismatch(self, call: Any) -> str | None:
        """Why it cannot serve a call that has its signature. If it can, it is now ready to."""


CachedT = TypeVar("CachedT", bound=Cached)
_EntryT = TypeVar("_EntryT", bound=Cached | Refusal)


@dataclass(frozen=True)
class Miss:
    """Nothing in the cache serves a call."""

    reason: str
    key: Hashable = None  # equal for calls that one new specialization would probably serve
    bounds: SizeBounds | None = None  # the sizes that it should take, if more than the call's own
    near: tuple[Any, ...] = ()  # the entries that take the call's arguments, but whose guards fail
    is_outgrown: bool = False  # whether a size is past the capacity of a range
    cause: Hashable = None  # why the first of `near` fails, equal where one program would cure it
    is_paid_for: bool = False  # whether the padding that it will save has already cost a compilation


def _room(bounds: SizeBounds | None) -> str:
    capacities = [str(bounds.most[group[0]]) for group in bounds.groups] if bounds else []
    return f", for sizes up to {' and '.join(capacities)}" if capacities else ""


def _sizes_of(call: CallArguments) -> BatchSizes:
    return tuple(call.sizes().values())


class SpecializationCache(Generic[CachedT]):
    """An entry that serves other sizes too is filed under a signature without sizes."""

    def __init__(self) -> None:
        # Signatures stand in the order of their last use, and the entries of each in the reverse of that.
        self._entries: dict[Hashable, list[CachedT | Refusal]] = {}
        self._histories: dict[Hashable, SizeHistory] = {}
        self._objects: list[Identity] = []
        self._generation = 0
        self._has_ranges = False

    def specializations(self) -> list[CachedT]:
        return [x for entries in self._entries.values() for x in entries if not isinstance(x, Refusal)]

    def refusals(self, call: CallArguments) -> list[Refusal]:
        keys = call.signature(), call.signature(with_sizes=False)
        return [x for key in keys for x in self._entries.get(key, ()) if isinstance(x, Refusal)]

    def search(self, call: CallArguments) -> CachedT | Refusal | Miss:
        """Refusals come last, since one may stand for a branch that this call does not take."""
        signature = call.signature()
        mismatches: dict[Any, str] = {}

        def first_match(entries: Iterable[_EntryT]) -> _EntryT | None:
            for entry in entries:
                if (mismatch := entry.mismatch(call)) is None:  # type: ignore[arg-type]
                    return entry
                mismatches[entry] = mismatch
            return None

        exact = self._entries.get(signature, [])
        if found := first_match(x for x in exact if not isinstance(x, Refusal)):
            return self._used(signature, found)
        ranged = self._ranged_for(call)
        if found := first_match(ranged):
            return self._tighter(call, found) or self._used(call.signature(with_sizes=False), found)
        if refusal := first_match(self.refusals(call)):
            return self._used(signature if refusal in exact else call.signature(with_sizes=False), refusal)

        history, sizes = self.history(call), _sizes_of(call)
        history.note(sizes)
        if mismatches:  # the sizes are not the reason, so the new entry takes the same ones as the old
            reason, bounds = next(iter(mismatches.values())), ranged[0].bounds if ranged else None
        else:
            reason = f"{'new inputs' if self._entries else 'first call'}: {call.describe()}"
            bounds = history.bounds_for(sizes)
        key = self._key(call.signature(with_sizes=bounds is None)), bounds and history.key_of(bounds, sizes)
        cause = reason.key if isinstance(reason, OtherBranch) else reason
        return Miss(reason + _room(bounds), key, bounds, tuple(mismatches), history.is_outgrown(sizes), cause)

    def _ranged_for(self, call: CallArguments) -> list[CachedT]:
        """The specializations whose ranges take the call's sizes, the smallest first."""
        if not self._has_ranges:
            return []
        entries, sizes = self._entries.get(call.signature(with_sizes=False), ()), _sizes_of(call)
        volumes = {
            x: x.bounds.volume
            for x in entries
            if not isinstance(x, Refusal) and x.bounds and x.bounds.admits(sizes)
        }
        return sorted(volumes, key=volumes.__getitem__)

    def _tighter(self, call: CallArguments, found: CachedT) -> Miss | None:
        """Asks for a specialization with less padding than the one that was found, once that will pay."""
        history, sizes = self.history(call), _sizes_of(call)
        history.note(sizes)
        assert found.bounds is not None
        if call.compiled is not None or not (tighter := history.tighter(sizes, found.bounds, found.costs)):
            return None
        return Miss(
            f"less padding will pay: {call.describe()}{_room(tighter)}", bounds=tighter, is_paid_for=True
        )

    def history(self, call: CallArguments) -> SizeHistory:
        """Of the calls that differ from this one in their sizes alone."""
        signature = call.signature(with_sizes=False)
        if signature not in self._histories:
            self._histories[signature] = SizeHistory(list(call.sizes()))
            if len(self._histories) > _MOST_HISTORIES:
                del self._histories[next(iter(self._histories))]
        return self._histories[signature]

    def _used(self, signature: Hashable, entry: CachedT | Refusal) -> CachedT | Refusal:
        entries = self._entries[signature] = self._entries.pop(signature)
        entries.insert(0, entries.pop(entries.index(entry)))
        return entry

    def add(self, call: CallArguments, entry: CachedT | Refusal, for_other_sizes: bool) -> None:
        self._has_ranges |= for_other_sizes
        signature = call.signature(with_sizes=not for_other_sizes)
        self._entries[signature] = [entry, *self._entries.pop(signature, [])]
        if sum(map(len, self._entries.values())) > MOST_ENTRIES:
            self.remove(next(iter(self._entries.values()))[-1])

    def remove(self, *removed: CachedT | Refusal) -> None:
        kept = {key: [x for x in entries if x not in removed] for key, entries in self._entries.items()}
        self._entries = {key: entries for key, entries in kept.items() if entries}

    def _key(self, signature: tuple[Hashable, ...]) -> Hashable:
        """The signature, less the user's objects. Only those of the last miss are kept alive, to compare."""
        objects = [part for part in signature if isinstance(part, Identity)]
        if objects and objects != self._objects:
            self._objects, self._generation = objects, self._generation + 1
        return tuple(self._generation if isinstance(part, Identity) else part for part in signature)
