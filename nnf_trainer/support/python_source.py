"""Generates straight-line Python functions, for work on the host that every step repeats."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_INFIX = {id(getattr(operator, name)): sign for name, sign in _SIGNS.items()}


def as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<nnf_trainer generated>", "exec")


class PythonSource:
    """The body of a function, and the objects that it refers to. No text of the user's becomes code."""

    def __init__(self, *parameters: str) -> None:
        self._scope: dict[str, Any] = {}  # the function's globals
        self._lines = [f"def generated({', '.join(parameters)}):"]
        self._names: dict[int, str] = {}  # of the objects in the scope, by `id`

    def name(self, value: Any) -> str:
        """An expression for this very object."""
        name = self._names.setdefault(id(value), f"o{len(self._names)}")
        self._scope[name] = value
        return name

    def call(self, function: Callable[..., Any], operands: Sequence[str]) -> str:
        """An expression that calls `function`. Each operand is a name or a subscript."""
        if id(function) in _INFIX:
            return f" {_INFIX[id(function)]} ".join(operands)
        if function is as_tuple:
            return f"({''.join(f'{x}, ' for x in operands)})"
        if function is operator.getitem:
            return f"{operands[0]}[{operands[1]}]"
        return f"{self.name(function)}({', '.join(operands)})"

    def add(self, statement: str) -> None:
        self._lines.append(f"    {statement}")

    def variable(self, expression: str) -> str:
        """Assigns the expression to a new variable, and gives its name."""
        name = f"x{len(self._lines)}"
        self.add(f"{name} = {expression}")
        return name

    def returning(self, expression: str) -> Callable[..., Any]:
        """The finished function."""
        self.add(f"return {expression}")
        exec(_compiled("\n".join(self._lines)), self._scope)
        return self._scope.pop("generated")
