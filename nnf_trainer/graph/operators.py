"""Python's operators, for the values of both graphs: ours, and the ONNX one that the exporter builds."""

from __future__ import annotations

from typing import Self

Scalar = bool | int | float


class Operators:
    """Operators broadcast, and Python numbers take the other operand's dtype."""

    __slots__ = ()

    def _pointwise(self, op: str, a: Self | Scalar, b: Self | Scalar) -> Self:
        raise NotImplementedError

    def __add__(self, other: Self | Scalar) -> Self:
        return self._pointwise("add", self, other)

    def __sub__(self, other: Self | Scalar) -> Self:
        return self._pointwise("sub", self, other)

    def __rsub__(self, other: Scalar) -> Self:
        return self._pointwise("sub", other, self)

    def __mul__(self, other: Self | Scalar) -> Self:
        return self._pointwise("mul", self, other)

    def __truediv__(self, other: Self | Scalar) -> Self:
        return self._pointwise("div", self, other)

    def __rtruediv__(self, other: Scalar) -> Self:
        return self._pointwise("div", other, self)

    def __lt__(self, other: Self | Scalar) -> Self:
        return self._pointwise("lt", self, other)

    def __le__(self, other: Self | Scalar) -> Self:
        return self._pointwise("le", self, other)

    def __gt__(self, other: Self | Scalar) -> Self:
        return self._pointwise("gt", self, other)

    def __ge__(self, other: Self | Scalar) -> Self:
        return self._pointwise("ge", self, other)

    def __and__(self, other: Self | Scalar) -> Self:
        return self._pointwise("and", self, other)

    def __or__(self, other: Self | Scalar) -> Self:
        return self._pointwise("or", self, other)

    def __xor__(self, other: Self | Scalar) -> Self:
        return self._pointwise("xor", self, other)

    __radd__ = __add__
    __rmul__ = __mul__
