"""The table of direct rules.

A rule takes a `Site` and the operator's arguments, with a `Value` for each tensor. It returns a value for
each result, which is then reshaped and cast to that result's type. In place of a rarely used result it may
give `None`, which torch computes if it is needed. It returns `NotImplemented` to decline the whole call.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ...graph.ir import Shape
from ...graph.ops import Type
from ...onnx_io.values import OnnxNode, Value, every
from ...support.private.dispatch import OpOverload, schema

Emitter = TypeVar("Emitter", bound=Callable[..., Any])


@dataclass(frozen=True)
class Site:
    """One call of an operator: the types of its results, and the checks of the step."""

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
