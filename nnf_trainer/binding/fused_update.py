"""An update that a program carries out itself, with a stock optimizer's own options and state as inputs."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter, call, itemgetter
from types import FunctionType
from typing import Any

import numpy
import torch

from ..graph.ir import Node
from ..graph.optimizers import (
    COUNTER,
    MAX_NORM,
    RULES,
    STARTED,
    STATE,
    Algorithm,
    UpdatePlan,
    WeightGroup,
    scalar_name,
    state_name,
)
from ..graph.outline import Outline
from ..guards.facts import Attribute, Fact, Item, Lacks, Length, Untouched
from ..support.private.objects import step_hooks
from .optimizers import Optimizers

_BETAS = ("beta1", "beta2")
_METHODS = ("step", "zero_grad")
_TORCH = os.path.dirname(torch.__file__) + os.sep


def _options(rule: Algorithm, group: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(key for key in rule.options if isinstance(group[key], torch.Tensor) or group[key])


def _is_torchs_own(function: Any) -> bool:
    """Whether torch wrote this function, and all that it wraps."""
    while function is not None:
        if not isinstance(function, FunctionType) or not function.__code__.co_filename.startswith(_TORCH):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def has_stock_method(optimizer: torch.optim.Optimizer, name: str) -> bool:
    """Whether no subclass or patch has replaced the method. A scheduler's wrapper is torch's own."""
    return _is_torchs_own(vars(optimizer).get(name, getattr(type(optimizer), name)))


def _is_stock(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step` and `zero_grad` do what torch wrote, and nothing more."""
    if not all(has_stock_method(optimizer, name) for name in _METHODS) or any(step_hooks(optimizer)):
        return False
    return not any(group.get("differentiable") for group in optimizer.param_groups)


def _state_fits(rule: Algorithm, weight: torch.Tensor, state: Mapping[str, Any]) -> bool:
    if not state:
        return rule.starts_from_zero
    kind = attrgetter("shape", "dtype", "device", "layout")
    moments = [x for key, x in state.items() if key != COUNTER and isinstance(x, torch.Tensor)]
    count_fits = COUNTER not in state or isinstance(state[COUNTER], int if rule.only_sparse else torch.Tensor)
    return count_fits and all(kind(x) == kind(weight) for x in moments)


def trained_among(optimizers: Optimizers, captured: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    trained = set(map(id, optimizers.trained()))
    return {name: tensor for name, tensor in captured.items() if id(tensor) in trained}


def plan_update(
    optimizers: Optimizers, captured: Mapping[str, torch.Tensor], keeps_norm: bool = True
) -> UpdatePlan | None:
    """How to update the trained tensors by our own rules, or None if those do not cover every optimizer."""
    parameters = optimizers.parameters()
    if not optimizers.given or not all(type(x) in RULES and _is_stock(x) for x in optimizers):
        return None
    if len(set(map(id, parameters))) < len(parameters):
        return None
    names = {id(weight): name for name, weight in trained_among(optimizers, captured).items()}
    groups = []
    for optimizer, group in optimizers.groups():
        rule = RULES[type(optimizer)]
        members = {names[id(weight)]: weight for weight in group["params"] if id(weight) in names}
        if not all(_state_fits(rule, weight, optimizer.state.get(weight, {})) for weight in members.values()):
            return None
        doubled = torch.get_default_dtype() == torch.float64 and not group.get("fused")
        counter = torch.float64 if doubled or rule.only_sparse else torch.float32
        on_cpu = all(weight.is_cpu for weight in members.values())
        groups.append(WeightGroup(rule, tuple(members), _options(rule, group), counter, on_cpu))
    return UpdatePlan(tuple(groups), clips=optimizers.max_grad_norm is not None, keeps_norm=keeps_norm)


def _members(container: Sequence[Any]) -> Iterator[Fact]:
    yield Length("the optimizer", container, value=len(container))
    for key in range(len(container)):
        yield Item("the optimizer", container, key, container[key])


def parameter_facts(optimizers: Optimizers) -> Iterator[Fact]:
    """While these hold, there are the same optimizers, with the same groups and parameters."""
    yield Item("the optimizer", vars(optimizers), "given", optimizers.given)
    if isinstance(optimizers.given, list):
        yield from _members(optimizers.given)
    for optimizer in optimizers:
        yield Attribute("the optimizer", optimizer, "param_groups", optimizer.param_groups)
        yield from _members(optimizer.param_groups)
        for group in optimizer.param_groups:
            yield Item("the optimizer", group, "params", group["params"])
            yield from _members(group["params"])


def method_facts(optimizer: torch.optim.Optimizer) -> Iterator[Fact]:
    """While these hold, `step` and `zero_grad` run the same code."""
    namespace, kind = vars(optimizer), type(optimizer)
    for key in _METHODS:
        if key in namespace:
            yield Item("the optimizer", namespace, key, namespace[key])
        else:
            yield Lacks("the optimizer", namespace, value=key)
    yield from (Attribute("the optimizer", kind, name, getattr(kind, name)) for name in _METHODS)
    yield from (Length("the optimizer", hooks, value=len(hooks)) for hooks in step_hooks(optimizer))


def _state_facts(optimizer: torch.optim.Optimizer) -> Iterator[Fact]:
    """While these hold, the optimizer has the same state tensors."""
    yield Item("the optimizer", vars(optimizer), "state", optimizer.state)
    yield Untouched.of("the optimizer", optimizer.state)
    for state in optimizer.state.values():
        if isinstance(state.get(COUNTER), int):  # each step replaces it: see `PlainCounts`
            yield Length("the optimizer", state, value=len(state))
            yield from (Item("the optimizer", state, key, state[key]) for key in state if key != COUNTER)
        else:
            yield Untouched.of("the optimizer", state)


def _number(key: str, value: Any) -> Any:
    """NumPy would take `None` for NaN, and parse a string."""
    is_number = value.numel() == 1 if isinstance(value, torch.Tensor) else hasattr(value, "__float__")
    if not is_number:
        raise TypeError(f"the optimizer's {key} must be a number, not {value!r}")
    return value


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, int | float | numpy.number | numpy.bool_)


def _reader(rule: Algorithm) -> Callable[[Mapping[str, Any]], Any]:
    """A function that gives all that the rule uses of a group."""
    keys = ["betas" if key in _BETAS else key for key in (*rule.scalars, *rule.options)]
    return itemgetter(*dict.fromkeys(keys))


class Hyperparameters:
    """One float64 tensor on the program's device, rewritten only when the optimizer's values change."""

    def __init__(self, optimizers: Optimizers, plan: UpdatePlan, device: torch.device) -> None:
        self._optimizers, self._plan = optimizers, plan
        self._readers = [_reader(group.rule) for group in plan.groups]
        self._groups: list[dict[str, Any]] = []
        names = [scalar_name(i, key) for i, group in enumerate(plan.groups) for key in group.rule.scalars]
        self._buffer = torch.zeros(len(names) + 1, dtype=torch.float64, device=device)
        self._on_host = self._buffer.numpy() if device.type == "cpu" else None
        self._seen: list[Any] | None = None
        self.tensors = dict(zip([*names, MAX_NORM], self._buffer.unbind()))

    def follow(self) -> None:
        """Takes the groups that the optimizers have now."""
        self._groups = [group for _, group in self._optimizers.groups()]
        self.refresh()

    def refresh(self) -> bool:
        """Uploads what has changed. False if the change needs another plan."""
        max_norm = self._optimizers.max_grad_norm
        seen = [*map(call, self._readers, self._groups), max_norm]
        return seen == self._seen or self._upload(seen, self._groups, max_norm)

    def _upload(self, seen: list[Any], groups: list[dict[str, Any]], max_norm: float | None) -> bool:
        plan, values = self._plan, []
        if plan.clips != (max_norm is not None):
            return False
        for group, planned in zip(groups, plan.groups, strict=True):
            scalars = group | dict(zip(_BETAS, group.get("betas", ())))
            values += [_number(key, scalars[key]) for key in planned.rule.scalars]
            if _options(planned.rule, group) != planned.options:
                return False
        values.append(max_norm or 0.0)
        tensors = {i: value for i, value in enumerate(values) if isinstance(value, torch.Tensor)}
        numbers = [0.0 if i in tensors else value for i, value in enumerate(values)]
        if self._on_host is not None:
            self._on_host[:] = numbers
        else:  # from fresh memory, which the host cannot overwrite while it runs ahead
            self._buffer.copy_(torch.tensor(numbers, dtype=torch.float64, device="cpu"), non_blocking=True)
        for i, tensor in tensors.items():
            self._buffer[i] = tensor.detach().reshape(())
        mutable = not all(map(_is_immutable, seen))
        self._seen = None if mutable else seen  # what can change in place is uploaded every time
        return True


def _owners(optimizers: Optimizers, plan: UpdatePlan) -> dict[str, torch.optim.Optimizer]:
    """The optimizer of each weight."""
    pairs = zip(optimizers.groups(), plan.groups, strict=True)
    return {name: optimizer for (optimizer, _), group in pairs for name in group.weights}


def plainly_counted(plan: UpdatePlan) -> list[str]:
    """The weights whose step counts the optimizer keeps as Python's integers."""
    return [name for group in plan.groups if group.rule.only_sparse for name in group.weights]


class Moments:
    """The optimizer's state tensors. New ones stay private until the first step has succeeded."""

    def __init__(self, optimizers: Optimizers, plan: UpdatePlan, outline: Outline) -> None:
        self._optimizers, self._plan, self._plainly_counted = optimizers, plan, set(plainly_counted(plan))
        weights = {name for group in plan.groups for name in group.weights}
        self._inputs: dict[str, tuple[str, str, Node]] = {}
        for name, node in outline.updates.items():
            weight, _, key = name.removeprefix(STATE).rpartition(".")
            if name.startswith(STATE) and weight in weights:
                self._inputs[name] = weight, key, node
        self._private: dict[str, torch.Tensor] = {}  # for what the optimizer keeps in no tensor
        self._unpublished: list[tuple[torch.optim.Optimizer, torch.Tensor, str, torch.Tensor]] = []

    def facts(self) -> Iterator[Fact]:
        for optimizer in self._optimizers:
            yield from (*method_facts(optimizer), *_state_facts(optimizer))

    def existing(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those of the inputs' tensors that the optimizer already has."""
        owners = _owners(self._optimizers, self._plan)
        found = {
            name: owners[weight].state.get(weights[weight], {}).get(key)
            for name, (weight, key, _) in self._inputs.items()
        }
        return {name: tensor for name, tensor in found.items() if isinstance(tensor, torch.Tensor)}

    def collect(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The tensor behind each input, as the optimizer has it now."""
        owners, self._unpublished = _owners(self._optimizers, self._plan), []
        tensors = {}
        for name, (weight_name, key, node) in self._inputs.items():
            weight, optimizer = weights[weight_name], owners[weight_name]
            state = optimizer.state.get(weight, {})
            tensor = state.get(key)
            if key == STARTED:
                tensor = self._private.setdefault(name, weight.new_zeros((), dtype=node.dtype))
                tensor.fill_(state.get("momentum_buffer") is not None)
            elif key == COUNTER and weight_name in self._plainly_counted:
                tensor = self._private.setdefault(name, weight.new_zeros((), dtype=node.dtype))
                tensor.fill_(state.get(COUNTER, 0))
            elif tensor is None:
                tensor = (
                    weight.new_zeros((), dtype=node.dtype) if key == COUNTER else torch.zeros_like(weight)
                )
                self._unpublished.append((optimizer, weight, key, tensor))
            elif key == COUNTER:  # it moves to the device, where a failed step can leave it unchanged
                tensor = state[key] = tensor.to(weight.device, node.dtype)
            elif tensor.stride() != weight.stride():
                tensor.data = torch.empty_like(weight).copy_(tensor)
            tensors[name] = tensor
        return tensors

    def publish(self) -> None:
        for optimizer, weight, key, tensor in sorted(
            self._unpublished, key=lambda entry: entry[2] != COUNTER
        ):
            optimizer.state[weight][key] = tensor
        self._unpublished = []


class PlainCounts:
    """Step counts that the optimizer keeps as Python's integers, and a program as tensors."""

    def __init__(self, optimizers: Optimizers, plan: UpdatePlan) -> None:
        self._optimizers, self._plan = optimizers, plan
        self._inputs = {name: state_name(name, COUNTER) for name in plainly_counted(plan)}

    @contextlib.contextmanager
    def lent(self, weights: Mapping[str, torch.Tensor], bound: Mapping[str, torch.Tensor]) -> Iterator[None]:
        owners = _owners(self._optimizers, self._plan)
        counters = [
            (owners[weight].state, weights[weight], bound[name])
            for weight, name in self._inputs.items()
            if name in bound
        ]
        for states, weight, counter in counters:
            counter.fill_(states.get(weight, {}).get(COUNTER, 0))
        try:
            yield
        finally:  # some of several steps may have been taken, and a step that failed has not counted
            for states, weight, counter in counters:
                if (count := int(counter)) or weight in states:
                    states[weight][COUNTER] = count
