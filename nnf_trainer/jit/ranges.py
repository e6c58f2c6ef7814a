"""Chooses the ranges of sizes to compile for, from the sizes that calls have had."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from ..frontend.dynamism import SMALLEST, Dynamism, LeafAxis, Range, rounded_up
from .costs import Costs

BatchSizes = tuple[int, ...]  # of every axis of every tensor of a batch

FEWEST_SHAPES = 3  # two that differ in their rows are common where shapes are fixed: the last batch is short
SAMPLE = 6  # calls, from which the spread of a size can be told
_DEVIATIONS = 2  # of a size's logarithm, for which a range has room above their mean
_MOST_ROOM = 1.5  # times the largest size, on the strength of that spread alone
# Where padding is skipped, room costs next to nothing. A small sample often shows half the true spread.
_AMPLE_DEVIATIONS, _AMPLE_ROOM = 8, 2
_LEAST_CEILING = 128  # a smaller size too often looks like one by chance, and its room takes little memory
_GROWTHS = (2, 4, 16)  # the factors by which a range that was outgrown may leave room
_CHEAP_PADDING = 0.25  # of an eager step's time
_LARGE_STEP = 0.01  # seconds. A shorter step's temporaries are small beside the process
_REMEMBERED = 256
_FIRST_REVIEW = 16  # calls. Each later one comes when there have been half as many again
_CANDIDATES = 16  # the latest calls, around whose sizes a tighter program might be made
_MASKING = 1.15  # how much longer a program takes for having ranges, apart from the padding itself
# The cost of padding is known only roughly. So only a job of so many calls risks more than so many ranges.
_LONG_JOB, _MOST_EARLY_PROGRAMS = 1000, 3
_FUTURE = 2  # a job is expected to go on for this many times as long as it has


@dataclass(frozen=True)
class SizeBounds:
    """The sizes that one program takes. Each group has the axes that share a size which may change."""

    most: BatchSizes
    groups: tuple[tuple[int, ...], ...]
    volume: float  # stands for the program's time

    def admits(self, sizes: BatchSizes) -> bool:
        expected = list(self.most)
        for group in self.groups:
            size = min(max(sizes[group[0]], SMALLEST), self.most[group[0]])
            for axis in group:
                expected[axis] = size
        return tuple(expected) == sizes


class SizeHistory:
    """The sizes of the calls that differ in nothing else."""

    def __init__(self, axes: Sequence[LeafAxis]) -> None:
        self._axes = axes
        self.may_skip_padding = False  # what to expect along inner axes, until a program shows it
        self._seen: dict[BatchSizes, None] = {}
        self._exact: frozenset[int] = frozenset()  # the axes that the last trace could not leave open
        self._why_exact: str | None = None
        self.refusal: str | None = None  # why no ranges are to be tried
        self.calls, self._programs, self.has_tried_ranges = 0, 0, False
        self._latest: deque[BatchSizes] = deque(maxlen=_REMEMBERED)
        self._widest: SizeBounds | None = None  # of the programs so far
        self._widest_costs: Costs | None = None
        # The calls that programs with ranges have served, and the volume of the best program for each.
        self._served_count, self._next_review = 0, _FIRST_REVIEW
        self._served: deque[tuple[BatchSizes, float]] = deque(maxlen=_REMEMBERED)
        self._wanted: SizeBounds | None = None

    def note(self, sizes: BatchSizes) -> None:
        self.calls += 1
        self._latest.append(sizes)
        self._seen[sizes] = None
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]

    def _bounds(self, most: Sequence[int], groups: Sequence[Sequence[int]]) -> SizeBounds:
        shapes = defaultdict(list)
        for (position, _), size in zip(self._axes, most):
            shapes[position].append(size)
        changing = {self._axes[axis][0] for axis in self._varying()}
        volume = sum(math.prod(shapes[position]) for position in changing) * (_MASKING if groups else 1)
        return SizeBounds(tuple(most), tuple(map(tuple, groups)), volume)

    def _varying(self) -> dict[int, tuple[int, ...]]:
        """The sizes that each axis has had, if it has had several."""
        return {axis: past for axis, past in enumerate(zip(*self._seen)) if len(set(past)) > 1}

    def bounds_for(self, sizes: BatchSizes) -> SizeBounds | None:
        """The ranges to compile for, if any. Axes that have always been equal are taken to stay so."""
        varying = self._varying()
        only_rows_vary = all(self._axes[axis][1] == 0 for axis in varying)
        if len(self._seen) < FEWEST_SHAPES and only_rows_vary:
            return None
        groups, most = defaultdict(list), list(sizes)
        for axis, past in varying.items():
            if sizes[axis] >= SMALLEST:
                groups[past].append(axis)
                most[axis] = self._capacity(axis, max(past))
        return self._bounds(most, list(groups.values())) if groups else None

    def _capacity(self, axis: int, largest: int) -> int:
        """Room for the largest size so far, and for those that are likely to come."""
        sizes = [each[axis] for each in self._latest]
        if self._widest is None or not any(axis in group for group in self._widest.groups):
            skips_padding = self._widest_costs.skips_padding if self._widest_costs else self.may_skip_padding
            if skips_padding and self._axes[axis][1] > 0:
                return rounded_up(_ample_limit(sizes, largest), rungs=4)
            return rounded_up(_likely_limit(sizes, largest))
        if largest <= self._widest.most[axis]:
            return self._widest.most[axis]
        room = self._room(_keeps_growing(sizes))
        return rounded_up(max(round(room * largest), _likely_limit(sizes, largest)))

    def _room(self, keeps_growing: bool) -> float:
        """The factor by which the widest program could grow, and its padding still cost next to nothing."""
        widest, costs = self._widest, self._widest_costs
        assert widest is not None and costs is not None
        if costs.skips_padding and costs.compiled_step >= _LARGE_STEP:  # then memory bounds the room
            return _GROWTHS[1] if keeps_growing else _MOST_ROOM
        # Work grows with the number of rows, and maybe with the square of another size, as in attention.
        power = sum(1 if self._axes[group[0]][1] == 0 else 2 for group in widest.groups)
        cheap = [x for x in _GROWTHS if x**power * costs.padded_work <= _CHEAP_PADDING * costs.eager_step]
        return max(cheap, default=_GROWTHS[0] if keeps_growing else 1)

    def is_outgrown(self, sizes: BatchSizes) -> bool:
        widest = self._widest
        return widest is not None and any(sizes[group[0]] > widest.most[group[0]] for group in widest.groups)

    def key_of(self, bounds: SizeBounds, sizes: BatchSizes) -> Hashable:
        """Equal for calls that one program will probably serve."""
        exact = range(len(sizes)) if self.refusal else self._exact
        ranged = {axis for group in bounds.groups for axis in group}.difference(exact)
        return tuple(None if axis in ranged else size for axis, size in enumerate(sizes))

    def why_exact(self) -> str | None:
        """Why a size that changes has no range, and what to do about that."""
        return f"{self.refusal}. Pad batches to a few shapes" if self.refusal else self._why_exact

    def with_ranges(self, dynamism: Dynamism, bounds: SizeBounds | None) -> Dynamism:
        """Asks a trace for these bounds. After a refusal their axes are exact, and say why."""
        groups = {group: bounds.most[group[0]] for group in bounds.groups} if bounds else {}
        ranges = tuple(Range(tuple(self._axes[i] for i in group), most) for group, most in groups.items())
        dynamism = replace(dynamism, ranges=ranges)
        return dynamism.narrowed(ranges, self.refusal) if self.refusal else dynamism

    def note_compiled(self, dynamism: Dynamism, sizes: BatchSizes, costs: Costs) -> SizeBounds | None:
        """The bounds of a program that a trace gave with this dynamism, unless it has only exact sizes."""
        groups = [list(map(self._axes.index, each.axes)) for each in dynamism.ranges]
        capacities = {axis: each.capacity for each, group in zip(dynamism.ranges, groups) for axis in group}
        bounds = self._bounds([capacities.get(axis, size) for axis, size in enumerate(sizes)], groups)
        if dynamism.ranges or dynamism.exact_axes:
            self.has_tried_ranges = True
            self._exact = frozenset(map(self._axes.index, dynamism.exact_axes))
            self._why_exact = next(iter(dynamism.exact_axes.values()), None)
        if groups and (self._widest is None or bounds.volume > self._widest.volume):
            self._widest, self._widest_costs = bounds, costs
        self._programs, self._wanted = self._programs + bool(groups), None
        return bounds if groups else None

    # A program with less padding is compiled once it would have paid for itself.

    def tighter(self, sizes: BatchSizes, bounds: SizeBounds, costs: Costs) -> SizeBounds | None:
        """Counts a call that a program with these bounds and these costs is about to serve."""
        self._served_count += 1
        self._served.append((sizes, bounds.volume))
        if self._served_count >= self._next_review:
            self._next_review += self._served_count // 2
            best = max(self._candidates(bounds), key=self._saving)
            seconds = self._saving(best) * costs.padded_work / bounds.volume
            will_pay = _FUTURE * self._served_count * seconds >= costs.compiling
            is_worth_a_risk = self._programs < _MOST_EARLY_PROGRAMS and not costs.skips_padding
            is_allowed = is_worth_a_risk or self._served_count >= _LONG_JOB
            self._wanted = best if will_pay and is_allowed else None
        if self._wanted is None or not self._wanted.admits(sizes):
            return None
        wanted, self._wanted = self._wanted, None
        served = [
            (x, min(volume, wanted.volume) if wanted.admits(x) else volume) for x, volume in self._served
        ]
        self._served = deque(served, maxlen=_REMEMBERED)
        return wanted

    def _candidates(self, like: SizeBounds) -> list[SizeBounds]:
        changing = {axis for group in like.groups for axis in group}
        latest = dict.fromkeys(sizes for sizes, _ in list(self._served)[-_CANDIDATES:] if like.admits(sizes))
        rounded = dict.fromkeys(
            tuple(rounded_up(size, rungs=4) if axis in changing else size for axis, size in enumerate(sizes))
            for sizes in latest
        )
        return [*(self._bounds(x, ()) for x in latest), *(self._bounds(x, like.groups) for x in rounded)]

    def _saving(self, candidate: SizeBounds) -> float:
        """The volume that it would have saved in an average call."""
        saved = (volume - candidate.volume for sizes, volume in self._served if candidate.admits(sizes))
        return sum(max(x, 0) for x in saved) / len(self._served)


def _likely_limit(sizes: Sequence[int], largest: int) -> int:
    # A size that is the largest and comes first, or comes again, is a full batch or a limit on lengths.
    has_ceiling = sizes[0] == largest or sizes.count(largest) > 1
    return largest if has_ceiling else _with_room(sizes, largest, _DEVIATIONS, _MOST_ROOM)


def _ample_limit(sizes: Sequence[int], largest: int) -> int:
    """One that few jobs outgrow. A length that comes again, or is a power of two, is where texts are cut."""
    has_ceiling = (sizes.count(largest) > 1 or largest.bit_count() == 1) and largest >= _LEAST_CEILING
    return largest if has_ceiling else _with_room(sizes, largest, _AMPLE_DEVIATIONS, _AMPLE_ROOM)


def _with_room(sizes: Sequence[int], largest: int, deviations: float, most_room: float) -> int:
    if len(sizes) < SAMPLE:
        return largest
    logarithms = [math.log(max(size, 1)) for size in sizes]
    likely = math.exp(statistics.fmean(logarithms) + deviations * statistics.stdev(logarithms))
    return max(largest, round(min(likely, most_room * largest)))


def _keeps_growing(sizes: Sequence[int]) -> bool:
    """Whether the later sizes are clearly larger than the earlier ones, and not only a rare long one."""
    half = len(sizes) // 2
    return half >= SAMPLE and statistics.median(sizes[half:]) >= 1.5 * statistics.median(sizes[:half])
