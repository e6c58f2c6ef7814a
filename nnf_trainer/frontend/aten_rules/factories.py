"""Operators that make a tensor from sizes and numbers alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...graph.ir import Data, Scalar
from ...onnx_io.values import OnnxNode, Value, cast, equal, full, iota, unsqueeze
from .table import Site, rule


@rule("zeros", "zeros_like", "new_zeros", "_efficientzerotensor")
@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def zeros(site: Site, *args: Any, **options: Any) -> Value:
    return full(site.shape, 0, site.dtype)


@rule("ones", "ones_like", "new_ones")
def ones(site: Site, *args: Any, **options: Any) -> Value:
    return full(site.shape, 1, site.dtype)


@rule("full", "full_like", "new_full", "scalar_tensor")
def filled(site: Site, *args: Any, **options: Any) -> Value:
    return full(site.shape, args[-1], site.dtype)


@rule("eye")
def eye(site: Site, *sizes: int, **options: Any) -> Value:
    return equal(unsqueeze(iota(site.shape[0]), 1), iota(site.shape[1]))


def _as_torch_makes_it(
    factory: Callable[..., torch.Tensor], site: Site, *numbers: Any, **options: Any
) -> Value:
    """A table that numbers alone decide, as a constant. No formula rounds each element as the kernel does."""
    table = factory(*numbers, dtype=site.dtype, device="cpu")
    return OnnxNode("Constant", (), site.types, data=Data.of(table)).outputs[0]


rule("linspace.default")(functools.partial(_as_torch_makes_it, torch.linspace))
rule("logspace.default")(functools.partial(_as_torch_makes_it, torch.logspace))
rule("hann_window")(functools.partial(_as_torch_makes_it, torch.hann_window))


@rule("arange")
def arange(site: Site, *bounds: Scalar, **options: Any) -> Value:
    """`bounds` is (end), (start, end) or (start, end, step)."""
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    if not (float(start).is_integer() and float(step).is_integer()):
        return _as_torch_makes_it(torch.arange, site, *bounds)
    counts = cast(iota(site.shape[0]), torch.float64 if site.dtype.is_floating_point else torch.int64)
    return counts if (start, step) == (0, 1) else counts * step + start
