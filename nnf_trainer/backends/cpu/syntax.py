"""Types, numbers and blocks, as C++ writes them."""

import math
from collections.abc import Sequence

import torch

from ...graph.ir import Scalar

TYPES = {
    **{torch.float32: "f32", torch.float64: "f64", torch.float16: "u16", torch.bfloat16: "u16"},
    **{torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"},
    **{torch.uint8: "u8", torch.uint16: "u16", torch.bool: "u8"},
}


def literal(value: Scalar, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        return f"{TYPES[dtype]}({value}ll)" if value > -(2**63) else "i64(1ull << 63)"
    if math.isnan(value):
        return f'{TYPES[dtype]}(__builtin_nan(""))'
    if math.isinf(value):
        return f"{TYPES[dtype]}({'-' if value < 0 else ''}__builtin_inf())"
    return f"{TYPES[dtype]}({value})"


def block(header: str, body: Sequence[str], end: str = "}") -> list[str]:
    return [f"{header} {{", *(f"  {line}" for line in body), end]
