"""The first and last of the three ways to export an operator: a direct rule, and an opaque call."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from ...errors import UnsupportedError
from ...graph.ops import Type
from .. import aten_rules, domain, operators, values
from ..onnx_types import onnx_dtype
from ..values import Node, Value


def by_rule(
    rule: aten_rules.Rule,
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    site: aten_rules.Site,
) -> list[Value] | None:
    """The results, or `None` if the rule declines."""
    emitted = rule.emit(site, *args, **kwargs)
    if emitted is NotImplemented:
        return None
    results = [emitted] if isinstance(emitted, Value) else emitted
    if None in results:
        fallbacks = opaque(op, *operators.mapped(values.stopped, Value, (args, kwargs)), site)
        results = [x or fallback for x, fallback in zip(results, fallbacks, strict=True)]
    pairs = zip(results, site.types, strict=True)
    return [values.cast(values.reshape(x, shape), dtype) for x, (shape, dtype) in pairs]


def opaque(
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    site: aten_rules.Site,
    draws: Value | None = None,
) -> list[Value]:
    try:
        description, inputs = operators.describe(op, args, kwargs, draws)
    except TypeError as error:
        raise UnsupportedError(str(error)) from None
    types: Sequence[Type] = site.types or [((), torch.bool)]
    shapes, dtypes = zip(*map(domain.as_real, types))
    attrs = {
        "description": description,
        "shapes": json.dumps(shapes),
        "dtypes": list(map(onnx_dtype, dtypes)),
    }
    results = Node("Call", inputs, types, **attrs).outputs
    if site.types:
        return results
    site.check(results[0], RuntimeError, f"{op} failed")  # it is run for the error that it may raise
    return []
