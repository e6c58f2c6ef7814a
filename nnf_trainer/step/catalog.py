"""The cases that one mode of a Trainer has met, and the search for the one that fits a call."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from ..binding.batches import Batch, Identity
from .checked import CheckedStep
from .fallback import LastingFallback
from .families import BatchSizes, Envelope, Family

MOST_CASES = 128  # past this, the one that was used longest ago is dropped
_MOST_FAMILIES = 16

Case = CheckedStep | LastingFallback
_Case = TypeVar("_Case", bound=Case)


@dataclass(frozen=True)
class Miss:
    """No case fits."""

    reason: str
    key: Hashable  # equal for calls that one new case would probably serve
    new_inputs: bool  # whether the batch is the reason
    envelope: Envelope | None = None  # the sizes that the new case should take, if not only the batch's
    is_paid_for: bool = False  # whether the padding that it will save has already cost a compilation
    similar: tuple[CheckedStep, ...] = ()  # the steps whose program a new trace might turn out to have


class _Obstacles:
    """Why each case that has been asked cannot serve a batch."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.found: list[tuple[Case, str]] = []

    def first_free(self, cases: Iterable[_Case]) -> _Case | None:
        for case in cases:
            obstacle = case.obstacle(self._batch)
            if obstacle is None and isinstance(case, CheckedStep) and case in self._batch.missed:
                self.found.insert(0, (case, f"one of its guesses was wrong, such as {case.guesses[-1]}"))
            elif obstacle is None:
                return case
            else:
                self.found.append((case, obstacle))
        return None


def _sizes_of(batch: Batch) -> BatchSizes:
    return tuple(batch.sizes().values())


class Catalog:
    def __init__(self) -> None:
        # Signatures stand in the order of their last use, and the cases of each in the reverse of that.
        self._cases: dict[Hashable, list[Case]] = {}
        # The places and argument positions of the numbers that have been seen to change, in that order.
        self.moving: dict[Any, None] = {}
        self._families: dict[Hashable, Family] = {}
        self._objects: list[Identity] = []
        self._generation = 0
        self._has_ranges = False

    def steps(self) -> list[CheckedStep]:
        return [case for cases in self._cases.values() for case in cases if isinstance(case, CheckedStep)]

    def search(self, batch: Batch) -> Case | Miss:
        """Steps come before fallbacks, one of which may stand for a branch that this call does not take."""
        signature, obstacles = batch.signature(), _Obstacles(batch)
        exact = self._cases.get(signature, [])
        if step := obstacles.first_free([x for x in exact if isinstance(x, CheckedStep)]):
            return self._used(signature, step)
        ranged = self._ranged_for(batch)
        if step := obstacles.first_free(list(ranged)):
            tighter = self._tighter(batch, ranged[step], step)
            return tighter or self._used(batch.signature(with_sizes=False), step)
        if fallback := obstacles.first_free([x for x in exact if isinstance(x, LastingFallback)]):
            return self._used(signature, fallback)

        family, sizes = self.family(batch), _sizes_of(batch)
        family.note(sizes)
        # Where the sizes are not the obstacle, the new case takes the same ones as those that are there.
        envelope = next(iter(ranged.values())) if ranged else None if exact else family.envelope(sizes)
        if envelope is None:
            return self._miss(batch, obstacles, self._key(signature), None)
        key = self._key(batch.signature(with_sizes=False)), family.served_by(envelope, sizes)
        return self._miss(batch, obstacles, key, envelope)

    def _ranged_for(self, batch: Batch) -> dict[CheckedStep, Envelope]:
        """The steps whose ranges take the batch's sizes, the smallest first."""
        if not self._has_ranges:
            return {}
        cases, sizes = self._cases.get(batch.signature(with_sizes=False), ()), _sizes_of(batch)
        found = {x: x.envelope for x in cases if isinstance(x, CheckedStep) and x.envelope}
        fitting = [step for step, envelope in found.items() if envelope.admits(sizes)]
        return {step: found[step] for step in sorted(fitting, key=lambda step: found[step].volume)}

    def _tighter(self, batch: Batch, envelope: Envelope, step: CheckedStep) -> Miss | None:
        family, sizes = self.family(batch), _sizes_of(batch)
        family.note(sizes)
        if batch.compiled is not None or (tighter := family.tighter(sizes, envelope, step.costs)) is None:
            return None
        reason = f"less padding will pay: {batch.describe()}"
        return Miss(reason, None, new_inputs=True, envelope=tighter, is_paid_for=True)

    def _miss(self, batch: Batch, obstacles: _Obstacles, key: Hashable, envelope: Envelope | None) -> Miss:
        if not obstacles.found:
            reason = f"{'new inputs' if self._cases else 'first call'}: {batch.describe()}"
            return Miss(reason, key, new_inputs=True, envelope=envelope)
        case, obstacle = obstacles.found[0]
        moved = case.moved_numbers(batch) if isinstance(case, CheckedStep) else []
        self.moving.update(dict.fromkeys(moved))
        # Whatever values these numbers take next, a step that has them as inputs will serve.
        key = key, tuple(moved) or obstacle
        steps = [x for x, _ in obstacles.found if isinstance(x, CheckedStep) and x not in batch.missed]
        similar = tuple(step for step in steps if step.can_adopt())
        return Miss(obstacle, key, new_inputs=False, envelope=envelope, similar=similar)

    def family(self, batch: Batch) -> Family:
        kind = batch.signature(with_sizes=False)
        if kind not in self._families:
            self._families[kind] = Family(list(batch.sizes()))
            if len(self._families) > _MOST_FAMILIES:
                del self._families[next(iter(self._families))]
        return self._families[kind]

    def _used(self, signature: Hashable, case: Case) -> Case:
        cases = self._cases[signature] = self._cases.pop(signature)
        cases.insert(0, cases.pop(cases.index(case)))
        return case

    def add(self, batch: Batch, case: Case) -> None:
        has_ranges = isinstance(case, CheckedStep) and case.envelope is not None
        self._has_ranges |= has_ranges
        signature = batch.signature(with_sizes=not has_ranges)
        self._cases[signature] = [case, *self._cases.pop(signature, [])]
        if sum(map(len, self._cases.values())) > MOST_CASES:
            self.remove(next(iter(self._cases.values()))[-1])

    def remove(self, case: Case) -> None:
        kept = {key: [x for x in cases if x is not case] for key, cases in self._cases.items()}
        self._cases = {key: cases for key, cases in kept.items() if cases}

    def _key(self, signature: tuple[Hashable, ...]) -> Hashable:
        """The signature, less the user's objects. Only those of the last miss are kept alive, to compare."""
        objects = [part for part in signature if isinstance(part, Identity)]
        if objects and objects != self._objects:
            self._objects, self._generation = objects, self._generation + 1
        return tuple(self._generation if isinstance(part, Identity) else part for part in signature)
