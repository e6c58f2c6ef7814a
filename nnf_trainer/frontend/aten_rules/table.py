"""The table of direct rules.

A rule takes a `Site` and the operator's arguments, with a `Value` for each tensor. It returns a value for
each result, which is then reshaped and cast to that result's type. In place of a rarely used result it may
give `None`, which torch computes if it is needed. It returns `NotImplemented` to decline the whole call.
"""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ...graph.ir import Shape
from ...graph.ops import Type
from ...onnx_io import domain, torch_calls
from ...onnx_io.element_types import onnx_dtype
from ...onnx_io.torch_calls import Args, Kwargs
from ...onnx_io.values import OnnxNode, Value, every
from ...support.private.dispatch import OpOverload, schema

Emitter = TypeVar("Emitter", bound=Callable[..., Any])


@dataclass(frozen=True)
class Site:
    """One call of an operator: the types of its results, and the checks of the program."""

    types: Sequence[Type]
    checks: list[OnnxNode]
    strides: Sequence[Sequence[int]] = ()  # that its tensor operands have in eager PyTorch, if they are known

    @property
    def shape(self) -> Shape:
        return self.types[0][0]

    @property
    def dtype(self) -> torch.dtype:
        return self.types[0][1]

    def check(self, holds: Value, error: type[Exception], message: str) -> None:
        self.checks.append(OnnxNode("Check", [every(holds)], [], error=error.__name__, message=message))


@dataclass(frozen=True)
class AtenRule:
    emit: Callable[..., Any]
    # Whether the gradient of what it emits is PyTorch's, at ties and edges too. If not, torch's is attached.
    differentiable: bool


RULES: dict[str, AtenRule] = {}


def rule(*names: str, differentiable: bool = True) -> Callable[[Emitter], Emitter]:
    """Registers a rule for ATen operators, each named as "add" for all its overloads or as "max.dim"."""

    def register(function: Emitter) -> Emitter:
        RULES.update({f"aten.{name}": AtenRule(function, differentiable) for name in names})
        return function

    return register


@functools.cache
def find(op: OpOverload) -> AtenRule | None:
    name = str(op)
    if any(argument.is_out for argument in schema(op).arguments):
        return None
    return RULES.get(name) or RULES.get(name.rpartition(".")[0])


def opaque_call(
    op: OpOverload, args: Args, kwargs: Kwargs, site: Site, draws: Value | None = None
) -> list[Value]:
    """The results of calling torch's own kernel. One without results is called for the error it may raise."""
    description, inputs = torch_calls.describe(op, args, kwargs, draws, site.strides)
    types: Sequence[Type] = site.types or [((), torch.bool)]
    shapes, dtypes = zip(*map(domain.as_real, types))
    codes = [onnx_dtype(dtype) for dtype in dtypes]
    call = OnnxNode("Call", inputs, types, description=description, shapes=json.dumps(shapes), dtypes=codes)
    if site.types:
        return call.outputs
    site.check(call.outputs[0], RuntimeError, f"{op} failed")  # a check keeps the call in the graph
    return []
