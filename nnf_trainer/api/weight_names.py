"""Finds the modules and tensors that a plain callable uses, so that its weights can have the user's names."""

import collections
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CellType, CodeType
from typing import Any

import torch
from torch import nn

_DEEPEST = 4  # references, from the callable to a module
_LONGEST = 256  # a longer container holds data, and no model


class Holdings:
    """The holders of the `used` tensors, among what `roots` refer to and the modules that they `called`."""

    def __init__(
        self, roots: Iterable[Any], called: Iterable[nn.Module], used: Iterable[torch.Tensor]
    ) -> None:
        wanted, called = set(map(id, used)), list(called)
        self._found = {id(x): (name, x) for name, x in reversed(list(_reachable(roots)))}
        self._order = [x for _, x in reversed(self._found.values())]
        for module in called:
            if id(module) not in self._found:
                self._found[id(module)] = type(module).__name__.lower(), module
                self._order.append(module)
        self._tensors = [x for x in self._order if id(x) in wanted]
        holders = [
            x for x in self._order if isinstance(x, nn.Module) and wanted & set(map(id, _state(x).values()))
        ]
        inner = {id(x) for module in holders for x in module.modules() if x is not module}
        self.outermost = [x for x in holders if id(x) not in inner]
        self.modules = [*self.outermost, *called]

    def names(self, prefixed: bool) -> dict[int, str]:
        """By `id`. A lone module's tensors are named as in its `state_dict`, unless `prefixed`."""
        named: list[tuple[str, torch.Tensor]] = []
        taken: collections.Counter[str] = collections.Counter()
        for module in self.outermost:
            variable = self._found[id(module)][0]
            prefix = f"{variable}_{taken[variable]}." if taken[variable] else f"{variable}."
            taken[variable] += 1
            has_prefix = prefixed or len(self.outermost) > 1
            named += [(prefix * has_prefix + name, x) for name, x in _state(module).items()]
        named += [self._found[id(x)] for x in self._tensors]
        return {id(x): name for name, x in reversed(named)}


def _state(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _reachable(roots: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Modules and tensors, the nearest first, each with the name by which code refers to it."""
    level = [("model", x) for x in roots]
    seen: set[int] = set()
    for _ in range(_DEEPEST + 1):
        fresh = {id(x): (name, x) for name, x in reversed(level) if id(x) not in seen}
        seen.update(fresh)
        level = []
        for name, value in reversed(fresh.values()):
            if isinstance(value, nn.Module | torch.Tensor):
                yield name, value
            else:
                level += _references(name, value)


def _references(name: str, value: Any) -> list[tuple[str, Any]]:
    if inspect.ismethod(value):
        return [(name, value.__self__), (name, value.__func__)]
    if isinstance(value, functools.partial):
        return [(name, value.func), *((name, x) for x in value.args), *value.keywords.items()]
    if inspect.isfunction(value):
        parameters = inspect.signature(value, follow_wrapped=False).parameters
        cells = zip(value.__code__.co_freevars, value.__closure__ or ())
        return [
            *((key, cell.cell_contents) for key, cell in cells if cell != CellType()),
            *((key, x.default) for key, x in parameters.items()),
            *((key, value.__globals__[key]) for key in _names_in(value.__code__) if key in value.__globals__),
        ]
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}.{key}", x) for key, x in items] if len(value) <= _LONGEST else []
    is_object = not (
        inspect.ismodule(value) or inspect.isclass(value) or isinstance(value, torch.optim.Optimizer)
    )
    return list(getattr(value, "__dict__", {}).items()) if is_object else []


def _names_in(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x)),
    ]
