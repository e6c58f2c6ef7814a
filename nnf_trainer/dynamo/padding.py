"""How the arguments and results of a piece that has ranges differ from those of its programs."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..frontend.dynamism import LeafAxis, Range
from ..frontend.tracing.batch import padded


class PaddedArguments:
    """The arguments that have a range, and the ints that stand for their sizes.

    Dynamo passes a size that changes as an int of its own. An int that equals such a size at the first call
    is taken to be that size, and each later call is checked for that.
    """

    def __init__(self, args: Sequence[Any], ranges: Sequence[Range]) -> None:
        capacities = {axis: each.capacity for each in ranges for axis in each.axes}
        self.shapes = {
            i: [capacities.get((i, dim), size) for dim, size in enumerate(args[i].shape)]
            for i in dict.fromkeys(position for position, _ in capacities)
        }
        axes = {args[i].shape[dim]: (i, dim) for i, dim in capacities}
        self.sizes: Mapping[int, LeafAxis] = {
            i: axes[x] for i, x in enumerate(args) if type(x) is int and x in axes
        }

    def __bool__(self) -> bool:
        return bool(self.shapes)

    def mismatch(self, args: Sequence[Any]) -> str | None:
        for position, (i, dim) in self.sizes.items():
            if args[position] != args[i].shape[dim]:
                return f"argument {position} is no longer a size of argument {i}"
        return None

    def without_sizes(self, args: Sequence[Any]) -> Sequence[Any]:
        return [None if i in self.sizes else x for i, x in enumerate(args)] if self.sizes else args

    def with_sizes(self, args: Sequence[Any]) -> list[Any]:
        """The reverse of `without_sizes`. In a trace, the sizes are symbolic."""
        sizes = {position: args[i].shape[dim] for position, (i, dim) in self.sizes.items()}
        return [sizes.get(i, x) for i, x in enumerate(args)]

    def pad(self, args: Sequence[Any]) -> Sequence[Any]:
        if not self.shapes:
            return args
        return [padded(x, self.shapes[i]) if i in self.shapes else x for i, x in enumerate(args)]
