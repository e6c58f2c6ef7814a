"""Arithmetic on sizes that change: polynomials with integer coefficients, over symbols that have bounds."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Union

from ..dynamism import Range

Extent = Union[int, "Polynomial"]
Monomial = tuple["Symbol", ...]  # in the order of their ranks


# A guard that shuts out only so many sizes is better than a symbol. It lets `x[:, -3:]` keep a fixed size.
_FEW = 3


@dataclass(frozen=True, eq=False)
class Symbol:
    """A size that is not a polynomial of others. It is never negative."""

    rank: int  # among the symbols of its trace
    name: Hashable  # the same in each trace of the objective
    number: Any  # the symbolic number that has its value
    low: int
    high: int
    origins: frozenset[Range | str]  # the ranges of the batch, and the source lines, that it comes from
    shape_env: Any  # the `sizes.ShapeEnv` that made it
    # The names of the nearest *coarse* symbols among it and its sources. Many sizes of the batch give such a
    # symbol one value, as they do a count of chunks, so it can be guarded on that value.
    coarse: frozenset[Hashable]


def _order(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [symbol.rank for symbol in reversed(monomial)]


def _monomial(symbols: Iterable[Symbol]) -> Monomial:
    return tuple(sorted(symbols, key=lambda symbol: symbol.rank))


def _terms(extent: Extent) -> Mapping[Monomial, int]:
    return extent.terms if isinstance(extent, Polynomial) else {(): extent}


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    total: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        total[monomial] += coefficient
    kept = {monomial: total[monomial] for monomial in sorted(total, key=_order) if total[monomial]}
    return Polynomial(kept) if any(kept) else total[()]


def certain(relation: Callable[[int, int], bool], difference: Extent) -> bool | None:
    """`relation(difference, 0)`, if that is the same within all bounds."""
    low, high = lowest(difference), highest(difference)
    answers = {relation(x, 0) for x in (low, high, min(max(low, 0), high))}
    return answers.pop() if len(answers) == 1 else None


def _comparison(relation: Callable[[int, int], bool]) -> Any:
    def method(self: "Polynomial", other: Extent) -> bool:
        difference = self - other
        if (answer := certain(relation, difference)) is not None:
            return answer
        assert isinstance(difference, Polynomial)
        return self.shape_env.assume(relation, difference)

    return method


class Polynomial:
    """A size that changes. Arithmetic whose result is constant gives an int. A comparison adds a guard."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms  # from the lowest to the leading one
        self.symbols = _monomial({symbol for monomial in terms for symbol in monomial})
        self.shape_env = self.symbols[0].shape_env

    def __add__(self, other: Extent) -> Extent:
        return _sum([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Extent) -> Extent:
        pairs = ((ours, theirs) for ours in self.terms.items() for theirs in _terms(other).items())
        return _sum((_monomial(a + b), x * y) for (a, x), (b, y) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: int) -> Extent:
        return -self + other

    def __floordiv__(self, divisor: Extent) -> Extent:
        return _floor_divided(self, divisor, self.shape_env)

    def __rfloordiv__(self, dividend: int) -> Extent:
        return _floor_divided(dividend, self, self.shape_env)

    def __mod__(self, divisor: Extent) -> Extent:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> Extent:
        return dividend - dividend // self * self

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        """Errors show this batch's size."""
        return str(hint(self))


def formula(extent: Extent) -> tuple[tuple[Monomial, int], ...]:
    """Equal for extents that are always equal. Comparing these assumes nothing."""
    return tuple(_terms(extent).items())


def evaluated(extent: Extent, value_of: Callable[[Symbol], Any]) -> Any:
    return sum(math.prod(map(value_of, monomial), start=x) for monomial, x in _terms(extent).items())


def hint(extent: Extent) -> int:
    """Its value for the batch that is being traced."""
    return evaluated(extent, lambda symbol: symbol.number.number)


def highest(extent: Extent) -> int:
    terms = _terms(extent).items()
    return sum(x * math.prod(s.high if x > 0 else s.low for s in monomial) for monomial, x in terms)


def lowest(extent: Extent) -> int:
    return -highest(-extent)


def exact_quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    """By long division, or None if that leaves a remainder."""
    quotient: Extent = 0
    leading, scale = formula(divisor)[-1]
    while isinstance(dividend, Polynomial) or dividend:
        monomial, coefficient = formula(dividend)[-1]
        if coefficient % scale or Counter(leading) - Counter(monomial):
            return None
        term = _sum([(_monomial((Counter(monomial) - Counter(leading)).elements()), coefficient // scale)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _floor_divided(dividend: Extent, divisor: Extent, shape_env: Any) -> Extent:
    if divisor == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    if divisor < 0:
        dividend, divisor = -dividend, -divisor
    if isinstance(divisor, int):
        return _divided_by_number(dividend, divisor)
    if dividend < 0:
        return -shape_env.quotient(divisor - 1 - dividend, divisor)
    return shape_env.quotient(dividend, divisor)


def _divided_by_number(dividend: Extent, divisor: int) -> Extent:
    """Divides in a normal form, so that the ways to round a size up to a multiple all share one symbol."""
    whole = _sum((monomial, x // divisor) for monomial, x in formula(dividend) if x % divisor == 0)
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole + rest // divisor
    if formula(rest)[-1][1] < 0:  # floor(a / d) = -floor((d - 1 - a) / d)
        return whole - _divided_by_number(divisor - 1 - rest, divisor)
    shift = min(rest.terms.get((), 0), lowest(rest)) // divisor  # a symbol is never negative
    return whole + shift + rest.shape_env.quotient(rest - shift * divisor, divisor)


def guarded_choice(choose: Callable[[Any, Any], Any], a: Extent, b: Extent) -> Extent:
    """The operand that `min` or `max` gives for this batch, behind a guard that also lets them be equal."""
    is_first_greater = a >= b if hint(a) >= hint(b) else a > b
    return a if is_first_greater == (choose is max) else b


def extreme(choose: Callable[[Any, Any], Any], a: Extent, b: Extent) -> Extent:
    """`choose(a, b)`, for `min` or `max`. Where either may be chosen, the result is a new symbol."""
    difference = a - b
    if isinstance(difference, int):
        return choose(a, b)
    other_side = -lowest(difference) if hint(difference) >= 0 else highest(difference)
    if other_side <= _FEW:
        return guarded_choice(choose, a, b)
    shift = min(0, choose(lowest(a), lowest(b)))
    return difference.shape_env.extreme(choose, a - shift, b - shift) + shift
