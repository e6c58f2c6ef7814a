"""The changing sizes of one trace: where each comes from, and what the trace has assumed of them."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from ...onnx_io.values import Value
from ..dynamism import SMALLEST, DataSize, Dynamism, Range, SizeSite, rounded_up
from ..scalars.equivalence import Equivalence
from ..scalars.symbolic_numbers import NumberRecorder, SymbolicNumber, baked
from ..tracing import frames
from . import extents
from .extents import Extent, Polynomial, Symbol
from .symbolic import SymbolicSize

FEWEST_IN_CHUNK = 8  # with chunks of this size, a program for each count of them still serves many batches
_CURE = "To share one program, write that line another way, or pad this axis to a fixed size"

# A size that comes from values gets room for more than was seen.
_HEADROOM = 1.5  # times as much, once it is known to vary
_FIRST_HEADROOM = 1.2  # before that, besides what chance may add to a count
_DEVIATIONS = 3
_SPARE = 16  # the least room to spare in a selection
_NEARLY_ALL = 0.7  # of its limit. A capacity that is past this goes all the way, and needs no guess


class ShapeEnv:
    """Makes the symbols of one trace, and answers what their bounds alone do not."""

    def __init__(self, recorder: NumberRecorder, dynamism: Dynamism) -> None:
        self._recorder, self._trace, self._dynamism = recorder, recorder.trace, dynamism
        self._count = 0
        self._derived_sizes: dict[Hashable, Extent] = {}
        self._symbolic_sizes: dict[Any, SymbolicSize] = {}
        self._assumed: dict[Any, bool] = {}
        self._sites: Counter[str] = Counter()
        self._data_sizes = dict(dynamism.data_sizes)
        self._unpinned: list[tuple[SizeSite, SymbolicNumber]] = []  # ints that may yet be needed as they are
        self._coarse: set[Hashable] = set()  # the names of the coarse symbols
        self.selections: list[Any] = []  # what each mask has picked
        self.equivalence = Equivalence()
        self.origins: dict[Range | str, None] = {}  # of all the symbols so far

    def dynamism(self) -> Dynamism:
        """What this trace leaves open. Later traces learn from it which data-dependent sizes vary."""
        pinned = {site: DataSize(x.number) for site, x in self._unpinned if x.value in self._recorder.pinned}
        return replace(self._dynamism, data_sizes=self._data_sizes | pinned)

    def _symbol(
        self,
        name: Hashable,
        number: SymbolicNumber,
        bounds: tuple[int, int],
        origins: Iterable[Range | str],
        coarse: Collection[Hashable] = (),
    ) -> Polynomial:
        self._count += 1
        symbol = Symbol(self._count, name, number, *bounds, frozenset(origins), self, frozenset(coarse))
        self._coarse.update(coarse)
        self.origins |= dict.fromkeys(symbol.origins)
        return Polynomial({(symbol,): 1})

    def of_range(self, axes: Range) -> Polynomial:
        return self._symbol(axes, self._recorder.measured(*axes.axes[0]), (SMALLEST, axes.capacity), [axes])

    def symbolic_size(self, extent: Polynomial) -> SymbolicSize:
        key = extents.formula(extent)
        if key not in self._symbolic_sizes:
            terms = tuple((tuple(map(extent.symbols.index, monomial)), x) for monomial, x in key)
            numbers = [symbol.number for symbol in extent.symbols]
            is_bare = terms == (((0,), 1),)
            number = numbers[0] if is_bare else self._recorder.derive(_evaluator(terms), *numbers)
            self._symbolic_sizes[key] = SymbolicSize(extent, number)
        return self._symbolic_sizes[key]

    def assume(self, relation: Callable[[int, int], bool], difference: Polynomial) -> bool:
        """`relation(difference, 0)` for this batch. The program is then guarded on that answer."""
        is_equation = relation in (operator.eq, operator.ne) and extents.hint(difference) == 0
        if is_equation and len(difference.symbols) == 1:
            self.specialize(difference.symbols, "it has to equal a fixed size")
        key = relation, extents.formula(difference)
        if key not in self._assumed:
            self._assumed[key] = self._recorder.derive(relation, self.symbolic_size(difference), 0)
        return self._assumed[key]

    def quotient(self, dividend: Extent, divisor: Extent) -> Extent:
        """A new symbol for a division that may leave a remainder."""
        low = max(0, extents.lowest(dividend)) // extents.highest(divisor)
        high = extents.highest(dividend) // max(1, extents.lowest(divisor))
        is_coarse = isinstance(divisor, int) and divisor >= FEWEST_IN_CHUNK
        return self._derived(operator.floordiv, dividend, divisor, (low, high), is_coarse)

    def extreme(self, choose: Callable[[Any, Any], Any], a: Extent, b: Extent) -> Extent:
        """A new symbol for the `min` or the `max` of two extents, such as a length and a window's."""
        low, high = (choose(bound(a), bound(b)) for bound in (extents.lowest, extents.highest))
        return self._derived(choose, a, b, (low, high), is_coarse=True)

    def _derived(
        self,
        function: Callable[[Any, Any], Any],
        a: Extent,
        b: Extent,
        bounds: tuple[int, int],
        is_coarse: bool,
    ) -> Extent:
        name = function, _name(a), _name(b)
        if bounds[0] == bounds[1]:
            return bounds[0]
        if name in self._dynamism.guarded_sizes and function in (min, max):
            return extents.guarded_choice(function, a, b)
        if name not in self._derived_sizes:
            number = self._recorder.derive(function, self.for_python(a), self.for_python(b))
            sources = [symbol for size in (a, b) if isinstance(size, Polynomial) for symbol in size.symbols]
            origins = [origin for symbol in sources for origin in symbol.origins]
            coarse = [name] if is_coarse else [each for symbol in sources for each in symbol.coarse]
            is_guarded = name in self._dynamism.guarded_sizes
            size = baked(number) if is_guarded else self._symbol(name, number, bounds, origins, coarse)
            self._derived_sizes[name] = size
        return self._derived_sizes[name]

    def specialize(self, symbols: Sequence[Symbol], cause: str) -> NoReturn:
        """Ends the trace, and asks for one in which these symbols are plain ints."""
        coarse = {name for symbol in symbols for name in symbol.coarse}
        origins = [origin for symbol in symbols for origin in symbol.origins]
        cause = f"{cause} ({frames.user_line()})"
        self._trace.start_again(_narrowed(self._dynamism, coarse, origins, cause))

    def after_failure(self, cause: str) -> Dynamism:
        """What to try when the trace has failed, and no one size is known to be the reason."""
        return _narrowed(self.dynamism(), self._coarse, self.origins, cause)

    def for_python(self, extent: Extent) -> Any:
        return extent if isinstance(extent, int) else self.symbolic_size(extent)

    # Sizes that come from values.

    def counted(self, count: torch.Tensor, limit: Extent, usually_all: bool = False) -> Extent:
        """The extent that a scalar holds, which is at most `limit` and is expected to vary."""
        number = self._recorder.symbolic_item(count)
        if number is None:
            return int(count)
        site, most = self._next_site(), extents.highest(limit)
        expected = number.number / max(1, extents.hint(limit)) * most
        headroom = _HEADROOM if site in self._data_sizes else _FIRST_HEADROOM
        room = max(headroom * expected + _DEVIATIONS * math.sqrt(expected), expected + _SPARE)
        wanted = rounded_up(math.ceil(room), rungs=4)
        capacity = most if usually_all or wanted > _NEARLY_ALL * most else wanted
        return self._data_size(site, number, capacity, most)

    def item(self, tensor: torch.Tensor) -> Any:
        """A symbolic `tensor.item()`, or None. An int gets a range only once it has been seen to change."""
        number = self._recorder.symbolic_item(tensor)
        if number is None or isinstance(number, float):
            return number
        site = self._next_site()
        before = self._data_sizes.get(site)
        if before is None or (not before.capacity and before.value == number.number):
            self._unpinned.append((site, number))
            return number
        capacity = rounded_up(math.ceil(_HEADROOM * max(number.number, before.value, 1)))
        return self.for_python(self._data_size(site, number, capacity, None))

    def of_scalar(self, tensor: torch.Tensor) -> Extent:
        """The extent that a scalar holds, where torch would read it as a size."""
        size = self.item(tensor)
        return size.extent if type(size) is SymbolicSize else int(tensor if size is None else size)

    def _next_site(self) -> SizeSite:
        line = frames.user_line()
        self._sites[line] += 1
        return line, self._sites[line]

    def _data_size(self, site: SizeSite, number: SymbolicNumber, capacity: int, limit: int | None) -> Extent:
        before = self._data_sizes.get(site)
        if before is not None and before.limit == limit and number.number <= before.capacity:
            capacity = before.capacity
        if number.number < SMALLEST or capacity == SMALLEST or site[0] in self._dynamism.exact_lines:
            self._data_sizes.setdefault(site, DataSize(number.number))
            return number.plain()
        self._data_sizes[site] = DataSize(number.number, capacity, limit)
        size: Value = number.as_value()
        with self._trace.recording():
            claim = f"that a size is from {SMALLEST} to {capacity}"
            self._trace.guesses.guess((size >= SMALLEST) & (size <= capacity), claim)
        return self._symbol(site, number, (SMALLEST, capacity), [site[0]])


def _narrowed(
    dynamism: Dynamism, coarse: set[Hashable], origins: Collection[Range | str], cause: str
) -> Dynamism:
    """Guards on the coarse symbols may be enough, and they keep the ranges. So those are tried first."""
    if coarse:
        return replace(dynamism, guarded_sizes=dynamism.guarded_sizes | coarse)
    return dynamism.narrowed(origins, f"{cause}. {_CURE}")


def _name(extent: Extent) -> Hashable:
    return tuple((tuple(symbol.name for symbol in monomial), x) for monomial, x in extents.formula(extent))


@functools.cache
def _evaluator(terms: tuple[tuple[tuple[int, ...], int], ...]) -> Callable[..., int]:
    """Each term is the positions of its factors among the arguments, and its coefficient."""
    return lambda *sizes: sum(math.prod([sizes[i] for i in factors], start=x) for factors, x in terms)
