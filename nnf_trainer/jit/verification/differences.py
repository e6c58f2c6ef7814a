"""Measures how far one run's values are from another's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

_CHUNK = 1 << 18  # elements. Differences are taken in pieces, whose memory the allocator can use again


@dataclass
class Outcome:
    """The values of a dry run, in memory order. Of large gradients and written tensors it has sketches."""

    results: list[Any]
    written: dict[str, torch.Tensor] = field(default_factory=dict)  # the next values of buffers and the like
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    # A program that updates its weights never stores their gradients, so we read how far they moved. This has
    # where each ended, and the multiple of its gradient by which it moved.
    descended: dict[str, tuple[torch.Tensor, float]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # of the elements behind each sketch


@dataclass(frozen=True)
class Bound:
    """The error that is allowed, in three parts that add up."""

    relative: float
    per_element: float  # an absolute allowance for values, which may be rounding noise around zero
    of_all_gradients: float  # the same for gradients, as a share of their joint norm


@dataclass(frozen=True)
class Gap:
    """How far one of our values is from eager's. With a NaN for its error, the two are not even alike."""

    size: float
    error: float
    count: int = 1  # of its elements
    drift: float = 0.0  # the difference of the two norms
    all_gradients: float | None = None  # their joint norm, if it is one
    blur: float = 0.0  # the error of our own measurement
    is_blind: bool = False  # whether eager's value is one that a wrong program would give too

    def allowed(self, bound: Bound) -> float:
        if self.all_gradients is None:
            floor = bound.per_element * math.sqrt(self.count)
        else:
            floor = bound.of_all_gradients * self.all_gradients
        return bound.relative * self.size + floor + self.blur


OVERFLOWED = Gap(math.inf, 0.0, is_blind=True)


def gaps(ours: Outcome, expected: Outcome) -> Iterator[tuple[str, Gap]]:
    """By the name of a row."""
    if len(ours.results) != len(expected.results):
        yield "the number of results", Gap(len(expected.results), math.nan)
    for i, (a, b) in enumerate(zip(ours.results, expected.results)):
        name = f"result {i}" if len(expected.results) > 1 else "loss"
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            yield name, _value_gap(a, b)
        elif isinstance(a, float) and type(b) is type(a):  # it may be a tensor's item
            yield name, _value_gap(*torch.tensor([a, b], dtype=torch.float64, device="cpu"))
        elif type(a) is not type(b) or repr(a) != repr(b):
            yield name, Gap(math.nan, math.nan)
    for name, value in ours.written.items():
        yield name, _value_gap(value, expected.written[name], expected.counts.get(name))
    total = math.hypot(*map(norm, expected.gradients.values()))
    for name in dict.fromkeys([*expected.gradients, *ours.gradients]):
        actual, wanted = ours.gradients.get(name), expected.gradients.get(name)
        if actual is None or wanted is None:
            yield f"{name}.grad", Gap(0.0 if wanted is None else norm(wanted), math.nan)
        elif math.isfinite(total):
            gap = _gap(actual, wanted, expected.counts.get(name))
            is_blind = gap.size == 0 and wanted.numel() > 0
            yield f"{name}.grad", replace(gap, all_gradients=total, blur=1e-8, is_blind=is_blind)
        else:  # eager overflowed somewhere, and the rest of its gradients mean nothing
            yield f"{name}.grad", OVERFLOWED


def _value_gap(actual: torch.Tensor, expected: torch.Tensor, count: int | None = None) -> Gap:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Gap(norm(expected), math.nan)
    if math.isfinite(norm(expected)):
        return _gap(actual, expected, count)
    finite = expected.isfinite()  # there is nothing to be near where eager overflowed
    if not finite.any():
        return OVERFLOWED
    gap = _gap(actual.to(expected.device)[finite].double(), expected[finite].double(), count)
    return replace(gap, is_blind=bool(expected.isnan().any()))  # an infinity may be a mask's


def _gap(actual: torch.Tensor, expected: torch.Tensor, count: int | None) -> Gap:
    """`count` is that of the tensors' elements, if these are their sketches."""
    actual, expected = widened(actual).to(expected.device), widened(expected)
    pairs = zip(pieces(actual), pieces(expected))
    size, error = norm(expected), math.hypot(*(norm(a - b) for a, b in pairs))
    error = error if math.isfinite(error) else math.inf
    return Gap(size, error, max(1, count or expected.numel()), abs(norm(actual) - size))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def norm(tensor: torch.Tensor) -> float:
    return math.hypot(*(torch.linalg.vector_norm(widened(x)).item() for x in pieces(tensor)))


def pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.flatten().split(_CHUNK)
