"""Checks many facts at once, with one generated function."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any

import torch

from ..support.private.objects import TensorGuards, dict_version
from .facts import TEST_GLOBALS, Fact, Holds, Untouched
from .python.introspection import NUMBERS, equivalent, is_frozen
from .python.places import Place
from .python.structure import counterparts

Rebind = Callable[[torch.Tensor, torch.Tensor], bool]
_STALE = object()  # fails a line's test, until the line is armed again


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = tensor.stride() if tensor.layout == torch.strided else None
    return type(tensor), tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick check that its arguments have the layouts of `tensors`."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.lru_cache(maxsize=64)
def _guard_code(tests: tuple[tuple[str, str], ...]) -> CodeType:
    """Defines `first_failure`. Each test comes with the assignments that it needs, on a line before it.

    A test that raises has failed too, and its line number tells which it was.
    """
    head = ["def first_failure():", "  try:"]
    body = [f"    {before}\n    if not ({test}): return {i}" for i, (before, test) in enumerate(tests)]
    tail = [
        "    return None",
        f"  except Exception as error: return (error.__traceback__.tb_lineno - {len(head) + 1}) // 2",
    ]
    return compile("\n".join([*head, *body, *tail]), "<nnf_trainer guard>", "exec")


class Guard:
    """Checks facts with one generated function, a line for each. Those of one `table` share a line."""

    def __init__(self, facts: Iterable[Fact]) -> None:
        self.facts = list(facts)
        self._scope = dict(TEST_GLOBALS)
        self._names: dict[int, str] = {}  # of the objects in the scope, by `id`
        self._tables: dict[Place, list[Fact]] = defaultdict(list)
        self._lines: list[Fact] = []
        for fact in self.facts:
            if fact.table is None:
                self._lines.append(fact)
                continue
            if fact.table not in self._tables:
                self._lines.append(Untouched(fact.path, fact.table, table=fact.table))
            self._tables[fact.table].append(fact)
        places = [x for line in self._lines for x in (line.owner, line.key) if type(x) is Place]
        self._uses = Counter(prefix for place in places for prefix in place.prefixes())
        self._variables: dict[Place, str] = {}  # for the places that several tests go through
        self._renewed: list[int] = []  # the lines that failed harmlessly at the last call
        tests = tuple(self._test(position, line) for position, line in enumerate(self._lines))
        exec(_guard_code(tests), self._scope)
        # The position of the first line whose test fails.
        self.first_failure: Callable[[], int | None] = self._scope.pop("first_failure")
        for position, line in enumerate(self._lines):
            if line.table is None or self._first_broken(line, None) is None:
                self._arm(position)

    def broken(self, rebind: Rebind | None = None) -> Fact | None:
        """The first fact that no longer holds. `rebind(old, new)` may agree to take another tensor."""
        self._renew_as_before(rebind)
        armed = None
        while (position := self.first_failure()) is not None:
            line = self._lines[position]
            if position == armed:
                return line
            if fact := self._first_broken(line, rebind):
                return fact
            self._arm(position)
            armed = position
            self._renewed += [position] if line.table is None else []
        return None

    def _renew_as_before(self, rebind: Rebind | None) -> None:
        """What each call replaces is seen to first. The generated function would start anew after each."""
        positions, self._renewed = self._renewed, []
        for position in positions:
            line = self._lines[position]
            if self._first_broken(line, rebind) is None and line.value is not self._scope[f"v{position}"]:
                self._arm(position)
                self._renewed.append(position)

    def moved_numbers(self) -> list[Place]:
        """The places of the ints and floats that differ from those of the trace."""
        return [
            place
            for fact in self.facts
            if type(fact) is Holds and fact.owner.is_writable() and is_frozen(fact.value)
            for place, old, new in counterparts(fact.owner, fact.value, fact.owner.held())
            if type(old) in NUMBERS and type(new) in NUMBERS and not equivalent(old, new)
        ]

    def _test(self, position: int, line: Fact) -> tuple[str, str]:
        assignments: list[str] = []
        operands = {
            name: x for name, x in (("owner", line.owner), ("key", line.key)) if f"{{{name}}}" in line.test
        }
        sources = {name: self._source(x, assignments) for name, x in operands.items()}
        self._scope[f"v{position}"] = None
        return "; ".join(assignments), line.test.format(value=f"v{position}", **sources)

    def _source(self, operand: Any, assignments: list[str]) -> str:
        if type(operand) is not Place:
            return self._name(operand)
        if operand in self._variables:
            return self._variables[operand]
        if len(operand.keys) > 1:
            source = f"{self._source(operand.parent(), assignments)}[{self._name(operand.keys[-1])}]"
        else:
            source = operand.source(self._name)
        if self._uses[operand] < 2:
            return source
        variable = self._variables[operand] = f"x{len(self._variables)}"
        assignments.append(f"{variable} = {source}")
        return variable

    def _name(self, value: Any) -> str:
        if type(value) in (str, int) or value is None:
            return ascii(value)
        name = self._names.setdefault(id(value), f"o{len(self._names)}")
        self._scope[name] = value
        return name

    def _arm(self, position: int) -> None:
        """Gives the generated function the value that this line now compares with."""
        line = self._lines[position]
        if line.table is not None:
            line.value = dict_version(line.table.held())
        self._scope[f"v{position}"] = line.value

    def _first_broken(self, line: Fact, rebind: Rebind | None) -> Fact | None:
        for fact in [line] if line.table is None else self._tables[line.table]:
            if not fact.holds() and not (rebind and self._follow(fact, rebind)):
                return fact
        return None

    def _follow(self, fact: Fact, rebind: Rebind) -> bool:
        """Accepts a new tensor that has the old one's layout, and has replaced it in every place."""
        if type(fact) is not Holds:
            return False
        old, new = fact.value, fact.owner.held()
        if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
            return False
        if old.is_leaf != new.is_leaf or layout_of(old) != layout_of(new):
            return False
        holders = [other for other in self._about_tensors if other.value is old]
        if any(type(holder) is not Holds or holder.owner.held() is not new for holder in holders):
            return False
        if not rebind(old, new):
            return False
        for holder in holders:
            holder.value = new
            if (position := self._about_tensors[holder]) is not None:
                self._scope[f"v{position}"] = _STALE
        return True

    @functools.cached_property
    def _about_tensors(self) -> dict[Fact, int | None]:
        """With the position of each that has a line to itself."""
        positions = {line: position for position, line in enumerate(self._lines)}
        return {x: positions.get(x) for x in self.facts if issubclass(type(x.value), torch.Tensor)}
