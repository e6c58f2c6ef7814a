"""Arithmetic on sizes that change: polynomials with integer coefficients, over symbols that have bounds."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Union

from ..dynamism import Range

Extent = Union[int, "Polynomial"]
Monomial = tuple["Symbol", ...]  # in the order of their ranks


@dataclass(frozen=True, eq=False)
class Symbol:
    """A size that is not a polynomial of others. It is never negative."""

    rank: int  # among the symbols of its trace
    number: Any  # the symbolic number that has its value
    low: int
    high: int
    origins: frozenset[Range | str]  # the ranges of the batch, and the source lines, that it comes from
    shape_env: Any  # the `sizes.ShapeEnv` that made it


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
    if isinstance(divisor, int):  # the terms that it divides need no new symbol
        whole = _sum((monomial, x // divisor) for monomial, x in formula(dividend) if x % divisor == 0)
        if isinstance(rest := dividend - whole * divisor, int):
            return whole + rest // divisor
    if dividend < 0:
        return -shape_env.quotient(divisor - 1 - dividend, divisor)
    return shape_env.quotient(dividend, divisor)
