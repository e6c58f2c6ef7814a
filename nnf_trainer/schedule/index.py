"""Integer expressions over loop variables: where a kernel reads and writes.

An `Index` is a constant plus a weighted sum of atoms, and every atom ranges over [0, extent). Those ranges
are enough to cancel nearly all the divisions that views bring.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Layers repeat, and so does all that is asked of their indices.
remembered = functools.lru_cache(maxsize=1 << 14)


class Var(NamedTuple):
    name: str
    extent: int


class Digit(NamedTuple):
    """base // divisor % extent, where base is never negative."""

    base: Index
    divisor: int
    extent: int

    @property
    def wraps(self) -> bool:
        """Whether the quotient can reach the extent. If not, the remainder need not be taken."""
        return self.base.bounds[1] // self.divisor >= self.extent


class Lookup(NamedTuple):
    """The integer that the kernel's instruction `value` computes, clamped to the extent."""

    value: int
    extent: int


Atom = Var | Digit | Lookup


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.terms, self.constant)))

    def __hash__(self) -> int:
        return self._hash

    @staticmethod
    @remembered
    def of(atom: Atom) -> Index:
        return Index(((atom, 1),) if atom.extent > 1 else ())

    @remembered
    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        return total([self, other])

    @remembered
    def __mul__(self, factor: int) -> Index:
        return _canonical({atom: weight * factor for atom, weight in self.terms}, self.constant * factor)

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        spans = [weight * (atom.extent - 1) for atom, weight in self.terms]
        return self.constant + sum(s for s in spans if s < 0), self.constant + sum(s for s in spans if s > 0)

    def atoms(self) -> Iterator[Atom]:
        """All atoms, nested ones too."""
        for atom, _ in self.terms:
            yield atom
            if isinstance(atom, Digit):
                yield from atom.base.atoms()

    @functools.cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset(atom for atom in self.atoms() if isinstance(atom, Var))

    @functools.cached_property
    def lookups(self) -> tuple[int, ...]:
        return tuple(atom.value for atom in self.atoms() if isinstance(atom, Lookup))

    @remembered
    def part(self, variable: Var) -> Index:
        """The terms that depend on `variable`."""
        return Index(tuple(term for term in self.terms if variable in Index.of(term[0]).variables))

    @remembered
    def stride(self, variable: Var) -> int | None:
        """How far one step of `variable` moves, unless that varies."""
        terms = self.part(variable).terms
        return None if any(atom != variable for atom, _ in terms) else sum(weight for _, weight in terms)

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        return self if self.variables.isdisjoint(values) else _substituted(self, *values.items())

    def render(
        self, name: Callable[[Var | Lookup], str], divide: str = "/", number: Callable[[int], str] = str
    ) -> str:
        """As source. `divide` is the language's integer division, and `number` writes the outer weights."""

        def text(atom: Atom) -> str:
            if not isinstance(atom, Digit):
                return name(atom)
            quotient = f" {divide} {atom.divisor}" if atom.divisor > 1 else ""
            remainder = f" % {atom.extent}" if atom.wraps else ""
            return f"(({atom.base.render(name, divide)}){quotient}{remainder})"

        parts = [text(x) if weight == 1 else f"{number(weight)} * {text(x)}" for x, weight in self.terms]
        if self.constant or not parts:
            parts.append(number(self.constant))
        return " + ".join(parts)

    @staticmethod
    def name_of(atom: Var | Lookup) -> str:
        return atom.name if isinstance(atom, Var) else f"%{atom.value}"

    def __str__(self) -> str:
        return self.render(self.name_of, "//")


@remembered
def _substituted(index: Index, *pairs: tuple[Var, Index]) -> Index:
    values = dict(pairs)

    def replaced(atom: Atom) -> Index:
        if isinstance(atom, Digit):
            return digit(atom.base.substitute(values), atom.divisor, atom.extent)
        return values[atom] if isinstance(atom, Var) and atom in values else Index.of(atom)

    return total(replaced(atom) * weight for atom, weight in index.terms) + index.constant


def total(indices: Iterable[Index]) -> Index:
    """The sum, in which adjacent digits of one number are joined again."""
    weights: dict[Atom, int] = {}
    constant = 0
    for index in indices:
        constant += index.constant
        for atom, weight in index.terms:
            weights[atom] = weights.get(atom, 0) + weight
    digits = [atom for atom in weights if isinstance(atom, Digit)]
    for low in digits:
        for high in digits:  # x % m + x // m * m = x
            adjacent = high.divisor == low.divisor * low.extent and high.base == low.base
            if adjacent and weights[high] == weights[low] * low.extent:
                del weights[high]
                joined = digit(low.base, low.divisor, low.extent * high.extent) * weights.pop(low)
                return total([joined, _canonical(weights, constant)])
    return _canonical(weights, constant)


def _canonical(weights: Mapping[Atom, int], constant: int) -> Index:
    """Terms go by falling weight, and then by their text, so that equal sums are equal indices."""
    terms = [term for term in weights.items() if term[1]]
    tied = len({weight for _, weight in terms}) < len(terms)
    terms.sort(key=lambda term: (-term[1], repr(term[0]) if tied else ""))
    return Index(tuple(terms), constant)


def _separate(index: Index, unit: int) -> tuple[Index, Index]:
    """(high, low) with index = high * unit + low, and the least value of low in [0, unit)."""
    high = tuple((atom, weight // unit) for atom, weight in index.terms if weight % unit == 0)
    low = Index(tuple(term for term in index.terms if term[1] % unit), index.constant)
    carry = low.bounds[0] // unit
    return Index(high, carry), low + -carry * unit


def _factor(index: Index, unit: int) -> tuple[int, Index, Index] | None:
    """(factor, high, low) for a factor of `unit` below which `index` never carries."""
    for factor in sorted({math.gcd(weight, unit) for _, weight in index.terms} - {1}, reverse=True):
        high, low = _separate(index, factor)
        if low.bounds[1] < factor:
            return factor, high, low
    return None


def _lone_digit(index: Index, unit: int) -> Digit | None:
    """The digit that `index` is, if it can be cut at `unit`."""
    atom, weight = index.terms[0]
    alone = len(index.terms) == 1 and weight == 1 and not index.constant
    if not alone or not isinstance(atom, Digit):
        return None
    return atom if atom.extent % unit == 0 or not atom.wraps else None


def _quotient(index: Index, divisor: int) -> Index:
    high, low = _separate(index, divisor)
    if low.bounds[1] < divisor:
        return high
    if factored := _factor(low, divisor):
        factor, multiple, _ = factored  # (m * f + r) // d = m // (d / f), since r < f
        return high + _quotient(multiple, divisor // factor)
    extent = low.bounds[1] // divisor + 1
    if inner := _lone_digit(low, divisor):  # x // a // b = x // (a * b)
        return high + Index.of(Digit(inner.base, inner.divisor * divisor, extent))
    return high + Index.of(Digit(low, divisor, extent))


def _remainder(index: Index, modulus: int) -> Index:
    _, low = _separate(index, modulus)
    if low.bounds[1] < modulus:
        return low
    if factored := _factor(low, modulus):
        factor, multiple, rest = factored  # (m * f + r) % n = m % (n / f) * f + r, since r < f
        return _remainder(multiple, modulus // factor) * factor + rest
    if inner := _lone_digit(low, modulus):  # x % (a * b) % b = x % b
        return Index.of(Digit(inner.base, inner.divisor, modulus))
    return Index.of(Digit(low, 1, modulus))


@remembered
def digit(index: Index, divisor: int, extent: int) -> Index:
    """index // divisor % extent."""
    return _remainder(_quotient(index, divisor), extent)


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def ravel(variables: Sequence[Var]) -> Index:
    """The row-major position of a point in the space of `variables`."""
    return _raveled(*variables)


@remembered
def _raveled(*variables: Var) -> Index:
    strides = contiguous_strides([variable.extent for variable in variables])
    return total(Index.of(variable) * stride for variable, stride in zip(variables, strides))


@remembered
def strided(position: Index, shape: tuple[int, ...], strides: tuple[int, ...]) -> Index:
    """The offset, under `strides`, of the element at a row-major `position` in `shape`."""
    runs: list[tuple[int, int]] = []  # (size, stride), innermost first, with adjacent axes merged
    for size, stride in zip(reversed(shape), reversed(strides)):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size > 1:
            runs.append((size, stride))
    parts, divisor = [], 1
    for size, stride in runs:
        parts.append(digit(position, divisor, size) * stride if stride else Index())
        divisor *= size
    return total(parts)
