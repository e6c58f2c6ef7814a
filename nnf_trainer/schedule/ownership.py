"""Tells when kernels can follow each other with no barrier, because each worker stays with its own rows."""

from dataclasses import dataclass

from .index import Index, Var
from .program import Access


@dataclass(frozen=True)
class Rows:
    """A buffer, seen as rows: the element at `offset` belongs to row (offset - start) // stride % count."""

    start: int
    stride: int
    count: int


def rows_of(access: Access, variable: Var) -> Rows | None:
    """The rows of which the access touches only the one that `variable` names, if there are such."""
    stride = access.index.stride(variable)
    if stride is None or stride <= 0:
        return None
    period = stride * variable.extent
    within = tuple(term for term in access.index.terms if term[0] != variable and term[1] % period)
    low, high = Index(within, access.index.constant % period).bounds
    row = low // stride
    return Rows(row * stride, stride, variable.extent) if high // stride == row else None
