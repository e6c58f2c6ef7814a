"""A cast to float8 and straight back, as fake quantization makes. No program holds a float8 tensor."""

import math
from typing import Any

import torch

from ...onnx_io.serialize import Subgraph
from ...onnx_io.values import (
    OnnxNode,
    Value,
    apply,
    cast,
    equal,
    placeholder,
    scalar,
    stopped,
    toposort,
    where,
)
from .pointwise import clone
from .table import Site, rule

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@rule("_to_copy.default")
def to_copy(site: Site, x: Value, **options: Any) -> Value:
    source = x.node.inputs[0] if x.dtype in _FLOAT8 and x.node.op in ("Cast", "StopGradient") else None
    if source is None:
        return clone(site, x, **options)
    if x.node.op == "StopGradient":
        return stopped(to_copy(site, source, **options))
    source = cast(source, torch.float32)
    y = _rounded(stopped(source), x.dtype)
    if not source.live:
        return y
    cotangent = placeholder(*y.type)
    gradient = _rounded(cotangent, x.dtype)  # the gradient of a float8 tensor is float8 too
    backward = Subgraph([cotangent], toposort([gradient.node], since=cotangent.node.serial + 1), [gradient])
    return OnnxNode("CustomGradient", [y, source], [y.type], backward=backward).outputs[0]


def _rounded(x: Value, dtype: torch.dtype) -> Value:
    """The nearest number of `dtype`, with ties to even. Each step is exact in float32."""
    info, size = torch.finfo(dtype), apply("Abs", x)
    spacing = scalar(info.smallest_normal * info.eps, x.dtype)
    for exponent in range(int(math.log2(info.smallest_normal)) + 1, int(math.log2(info.max)) + 1):
        spacing = where(size >= 2.0**exponent, 2.0**exponent * info.eps, spacing)
    nearest = apply("Round", x / spacing) * spacing
    # Whether a number that is too large saturates depends on the dtype, and on torch's version.
    large, infinite = torch.tensor([2 * info.max, math.inf], device="cpu").to(dtype).float().tolist()
    beyond = where(equal(size, math.inf), scalar(infinite, x.dtype), large)
    return where(apply("Abs", nearest) > info.max, where(x < 0, -beyond, beyond), nearest)
