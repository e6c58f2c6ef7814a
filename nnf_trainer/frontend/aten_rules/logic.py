"""Comparisons, logic and selection."""

import functools
from collections.abc import Iterable

import torch

from ...onnx_io.values import COMPARISONS, Value, ValueLike, apply, cast, compare, lifted, where, widened
from .table import Site, rule


def _kind(dtype: torch.dtype) -> int:
    """Booleans rank below integers, those below floats, and those below complex numbers."""
    if dtype.is_floating_point or dtype.is_complex:
        return 2 + dtype.is_complex
    return 0 if dtype == torch.bool else 1


def result_type(operands: Iterable[tuple[torch.dtype, int]]) -> torch.dtype:
    """`torch.result_type` for tensors of these dtypes and ranks. A Python number has the rank -1.

    Tensors with axes decide. A scalar tensor, and after it a number, counts only if it is of a higher kind.
    """
    (dtype, rank), *others = sorted(operands, key=lambda operand: -operand[1])
    for other, other_rank in others:
        are_peers = min(other_rank, 1) == min(rank, 1)
        if not are_peers and other.is_complex and dtype.is_floating_point:
            dtype = dtype.to_complex()
        elif are_peers or _kind(other) > _kind(dtype):
            dtype, rank = torch.promote_types(dtype, other), other_rank
    return dtype


def _compared(op: str, site: Site, a: Value, b: ValueLike) -> Value:
    of_number = {bool: torch.bool, int: torch.int64}.get(type(b), torch.get_default_dtype())
    dtype = result_type([(a.dtype, a.rank), (b.dtype, b.rank) if isinstance(b, Value) else (of_number, -1)])
    return compare(op, widened(cast(a, dtype)), widened(lifted(b, dtype)))


for _name, _op in COMPARISONS.items():
    rule(_name)(functools.partial(_compared, _op))


@rule("ne")
def ne(site: Site, a: Value, b: ValueLike) -> Value:
    return ~_compared("Equal", site, a, b)


@rule("isnan")
def isnan(site: Site, x: Value) -> Value:
    return ne(site, x, x)


def _logical(op: str, site: Site, *operands: ValueLike) -> Value:
    return apply(op, *(lifted(x, torch.bool) for x in operands))


def _bitwise(op: str, site: Site, *operands: ValueLike) -> Value:
    op = op if site.dtype == torch.bool else f"Bitwise{op}"
    return apply(op, *(lifted(x, site.dtype) for x in operands))


for _op in ("And", "Or", "Xor", "Not"):
    rule(f"logical_{_op.lower()}")(functools.partial(_logical, _op))
    rule(f"bitwise_{_op.lower()}")(functools.partial(_bitwise, _op))


@rule("where.self")
def choose(site: Site, condition: Value, a: ValueLike, b: ValueLike) -> Value:
    return where(cast(condition, torch.bool), lifted(a, site.dtype), lifted(b, site.dtype))


@rule("masked_fill")
def masked_fill(site: Site, x: Value, mask: Value, value: ValueLike) -> Value:
    return choose(site, mask, value, x)
