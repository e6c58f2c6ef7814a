"""What a trace may leave open, so that one program serves batches that differ in their sizes and values."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum

import torch

LeafAxis = tuple[int, int]  # the position of a leaf of the batch, and one of its axes
SizeSite = tuple[str, int]  # a source line, and how many sizes it had already taken from values in that trace

SMALLEST = 2  # a size of 0 or 1 is always exact, since torch treats those specially
WRONG_GUESS = "a guess of the compiled step is wrong"  # the message of the checks that stand behind guesses


@dataclass(frozen=True)
class Range:
    """Axes of the batch that share one size, which may be anything from `SMALLEST` to `capacity`."""

    axes: tuple[LeafAxis, ...]
    capacity: int


@dataclass(frozen=True)
class DataSize:
    """What the last trace saw of a size that comes from a tensor's values."""

    value: int
    capacity: int = 0  # for which it was compiled, unless it was taken exactly
    limit: int | None = None  # the most that it could have been, if that is known


@dataclass(frozen=True)
class Dynamism:
    """Which sizes a trace leaves open. Without one it has exact sizes, and only guesses that are early."""

    seed: torch.Tensor  # of the random draws on which guesses may depend
    ranges: tuple[Range, ...] = ()
    data_sizes: Mapping[SizeSite, DataSize] = field(default_factory=dict)
    # The axes, and the lines that take sizes from values, whose sizes are taken exactly, and why.
    exact_axes: Mapping[LeafAxis, str] = field(default_factory=dict)
    exact_lines: Mapping[str, str] = field(default_factory=dict)
    # The names of the derived sizes, such as a count of chunks, that are plain ints behind a guard.
    guarded_sizes: frozenset[Hashable] = frozenset()
    # The source files in which `int` and `float` are to keep a data-dependent number symbolic.
    conversion_files: frozenset[str] = frozenset()
    # Whether scalars that come from buffers are symbolic too, because the objective changes those buffers.
    symbolic_buffers: bool = False
    # Whether a step function's slices of one tensor are views of one input, as it writes where they overlap.
    joins_slices: bool = False

    def narrowed(self, origins: Collection[Range | str], cause: str) -> "Dynamism":
        """The same, with exact sizes for these ranges and source lines."""
        axes = {axis: cause for origin in origins if isinstance(origin, Range) for axis in origin.axes}
        lines = {origin: cause for origin in origins if isinstance(origin, str)}
        return replace(
            self,
            ranges=tuple(kept for kept in self.ranges if kept not in origins),
            exact_axes={**self.exact_axes, **axes},
            exact_lines={**self.exact_lines, **lines},
        )

    def origins(self) -> list[Range | str]:
        """Where the sizes that it leaves open come from."""
        lines = [line for (line, _), size in self.data_sizes.items() if size.capacity]
        return [*self.ranges, *(line for line in dict.fromkeys(lines) if line not in self.exact_lines)]


class Catching(IntEnum):
    """What the objective would do, where it is, about an error that a tensor's values cause."""

    NO = 0
    UNREAD = 1  # it would catch the error
    READ = 2  # and could look at its text, which may show those values


class RetraceError(Exception):
    """The objective has to be traced again, with this dynamism."""

    def __init__(self, dynamism: Dynamism) -> None:
        super().__init__("the objective has to be traced again")
        self.dynamism = dynamism

    def prepare(self) -> None:
        """Does what has to happen between the two traces, once the first one's writes are undone."""


def rounded_up(size: int, rungs: int = 2) -> int:
    """The least capacity that holds `size`. Each doubling has `rungs` evenly spaced capacities."""
    spacing = max(1, (1 << size.bit_length() - 1) // rungs)
    return -(-size // spacing) * spacing
