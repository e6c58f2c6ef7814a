"""Facts that held when a step was traced, and the check that they still do.

Every check has two speeds. The quick one runs before each step and may fail needlessly, as when a number is
replaced by an equal one. The slow one then decides, and arms the quick one again.
"""

import copy
import functools
import reprlib
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import CodeType, MethodType, NoneType
from typing import Any, ClassVar

import numpy as np
import torch
from torch._C._dynamo.guards import GlobalStateGuard, TensorGuards

from ..graph.ir import exact_key

ABSENT: Any = object()
_ATOMS = (
    *(NoneType, int, float, complex, str, bytes, range, slice, Enum, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
)


def is_atom(value: Any) -> bool:
    return issubclass(type(value), _ATOMS)


def is_plain(value: Any, depth: int = 4) -> bool:
    """Whether `value` is only numbers, strings and the like, in built-in containers."""
    if type(value) in (tuple, list, set, frozenset, deque, dict, torch.Size):
        items = value.values() if type(value) is dict else value
        keys = value if type(value) is dict else ()
        return depth > 0 and all(is_plain(item, depth - 1) for item in items) and all(map(is_atom, keys))
    return is_atom(value)


def builtin_of(container: Any) -> Any:
    """The built-in type that holds a container's items. A subclass's own methods may do anything."""
    return next(kind for kind in (OrderedDict, dict, list, tuple, set, deque) if isinstance(container, kind))


def is_customized(container: Any) -> bool:
    """Whether a subscript of `container` runs code of a subclass."""
    if not isinstance(container, dict | list | tuple | deque):
        return False
    own, builtin = type(container), builtin_of(container)
    return any(getattr(own, x, None) is not getattr(builtin, x, None) for x in ("__getitem__", "__setitem__"))


def stored(container: Any) -> Any:
    """What a container holds, as a plain dict or list."""
    builtin = builtin_of(container)
    return (
        dict(builtin.items(container)) if isinstance(container, dict) else list(builtin.__iter__(container))
    )


def equivalent(old: Any, new: Any) -> bool:
    """Whether no trace could tell the two apart."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is MethodType:
        return bool(old == new)
    return is_plain(old) and is_plain(new) and bool(exact_key(old) == exact_key(new))


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = tensor.stride() if tensor.layout == torch.strided else None
    return type(tensor), tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick check that its arguments have the layouts of `tensors`."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class Settings:
    """Those of torch's settings that a compiled step depends on, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._values = self._read()
        self.autocasts = self._values["autocast"] is not None
        self._arm()

    def _read(self) -> dict[str, Any]:
        kind = self._device.type
        return {
            "autocast": torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
            "the default dtype": torch.get_default_dtype(),
            "the number of threads": torch.get_num_threads(),
            "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
            "matmul precision": torch.backends.cuda.matmul.fp32_precision,
            "cuDNN precision": _cudnn_precision(),
        }

    def _arm(self) -> None:
        unchanged, precision = GlobalStateGuard().check, _cudnn_precision()
        self.is_current: Callable[[], bool] = unchanged
        if self._device.type == "cuda":
            self.is_current = lambda: unchanged() and _cudnn_precision() == precision

    def obstacle(self) -> str | None:
        if self.is_current():
            return None
        for name, value in self._read().items():
            if value != self._values[name]:
                return f"{name} changed from {self._values[name]} to {value}"
        self._arm()
        return None


def _cudnn_precision() -> str:
    return torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]


def _holds_exactly(container: Any, keys: list[Any] | None, values: list[Any]) -> bool:
    items = stored(container)
    found = items if keys is None else items.values()
    return len(found) == len(values) and keys in (None, list(items)) and all(map(equivalent, found, values))


_SCOPE = {"ABSENT": ABSENT, "holds_exactly": _holds_exactly}  # what the tests of facts may use


@dataclass(eq=False, slots=True)
class Fact:
    """Something true of `owner`. Each kind gives the Python expression that tests it quickly."""

    test: ClassVar[str]
    path: str  # how the user would name it
    owner: Any
    key: Any = None
    value: Any = None

    def holds(self) -> bool:
        scope = {"owner": self.owner, "key": self.key, "value": self.value, **_SCOPE}
        try:
            return bool(eval(self.test.format(owner="owner", key="key", value="value"), scope))
        except Exception:
            return False

    def renew(self) -> bool:
        """Called when the test fails. If the change is harmless, adopts it and returns true."""
        return False

    def change(self) -> str:
        return f"{self.path} changed"


class Item(Fact):
    test = "{owner}[{key}] is {value}"

    def read(self) -> Any:
        if isinstance(self.owner, Mapping):
            return self.owner.get(self.key, ABSENT)
        return self.owner[self.key] if self.key < len(self.owner) else ABSENT

    def renew(self) -> bool:
        new = self.read()
        if not equivalent(self.value, new):
            return False
        self.value = new
        return True

    def change(self) -> str:
        new = self.read()
        if is_plain(self.value) and is_plain(new):
            return f"{self.path} changed from {reprlib.repr(self.value)} to {reprlib.repr(new)}"
        return f"{self.path} was replaced"


class Attribute(Item):
    test = "getattr({owner}, {key}, ABSENT) is {value}"

    def read(self) -> Any:
        try:
            return getattr(self.owner, self.key)
        except (AttributeError, ValueError):  # an empty cell raises the second
            return ABSENT


class Stored(Fact):
    """A customized container has the same keys and the same objects, which `key` and `value` list."""

    test = "holds_exactly({owner}, {key}, {value})"


class Contents(Item):
    """A container of plain values, of which `value` is a copy."""

    test = "{owner}[{key}] == {value}"

    def renew(self) -> bool:
        return False

    def change(self) -> str:
        return super().change() if is_plain(self.read()) else f"{self.path} changed"


class Array(Fact):
    """A NumPy array, which a trace takes as a constant."""

    test = "{owner}.shape == {key} and {owner}.tobytes() == {value}"


class Shaped(Fact):
    test = "{owner}[{key}].shape == {value}"


class Empty(Fact):
    test = "not {owner}[{key}]"


class Unhooked(Fact):
    test = "not ({owner}._backward_hooks or {owner}._post_accumulate_grad_hooks)"

    def change(self) -> str:
        return f"{self.path} gained a hook"


class Length(Fact):
    test = "len({owner}) == {value}"


class Keys(Fact):
    """A namespace has gained no name that the trace looked for. `key` is (its names, those looked for)."""

    test = "len({owner}) == {value}"

    def renew(self) -> bool:
        before, wanted = self.key
        self.value, length = len(self.owner), self.value
        if any(name in wanted for name in self.owner.keys() - before):
            self.value = length
            return False
        return True

    def change(self) -> str:
        return f"{self.path} gained an attribute"


def item_fact(path: str, owner: Any, key: Any) -> Item:
    value = owner[key]
    if not is_atom(value) and is_plain(value):
        return Contents(path, owner, key, copy.deepcopy(value))
    return Item(path, owner, key, value)


def keys_fact(path: str, namespace: Mapping[str, Any], wanted: Container[str]) -> Keys:
    return Keys(path, namespace, (frozenset(namespace), wanted), len(namespace))


@functools.lru_cache(maxsize=64)
def _guard_code(tests: tuple[str, ...]) -> CodeType:
    lines = ["def first_doubt():", "  try:"]
    for i, test in enumerate(tests):
        lines.append(f"    if not ({test}): return {i}")
    lines += ["    return None", "  except Exception as error: return error.__traceback__.tb_lineno - 3"]
    return compile("\n".join(lines), "<nnf_trainer guard>", "exec")


class Guard:
    """Checks facts with one generated function, a line for each."""

    def __init__(self, facts: Iterable[Fact]) -> None:
        self.facts = list(facts)
        self._scope = dict(_SCOPE)
        owners: dict[int, str] = {}
        tests = []
        for i, fact in enumerate(self.facts):
            owner = owners.setdefault(id(fact.owner), f"o{i}")
            key = ascii(fact.key) if type(fact.key) in (str, int) else f"k{i}"
            self._scope |= {owner: fact.owner, f"k{i}": fact.key, f"v{i}": fact.value}
            tests.append(fact.test.format(owner=owner, key=key, value=f"v{i}"))
        exec(_guard_code(tuple(tests)), self._scope)
        # The position of the first fact whose test fails or raises.
        self.first_doubt: Callable[[], int | None] = self._scope.pop("first_doubt")

    def broken(self, rebind: Callable[[torch.Tensor, torch.Tensor], bool] | None = None) -> Fact | None:
        """The first fact that no longer holds. `rebind(old, new)` may agree to take another tensor."""
        renewed = None
        while (position := self.first_doubt()) is not None:
            fact = self.facts[position]
            if position != renewed and fact.renew():
                self._scope[f"v{position}"], renewed = fact.value, position
            elif not (rebind and self._follow(fact, rebind)):
                return fact
        return None

    def _follow(self, fact: Fact, rebind: Callable[[torch.Tensor, torch.Tensor], bool]) -> bool:
        """Follows a tensor that was replaced, everywhere, by a like one."""
        if not isinstance(fact, Item):
            return False
        old, new = fact.value, fact.read()
        if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor) or old is new:
            return False
        if not (old.is_leaf and new.is_leaf) or layout_of(old) != layout_of(new):
            return False
        holders = {i: x for i, x in enumerate(self.facts) if isinstance(x, Item) and x.value is old}
        if any(holder.read() is not new for holder in holders.values()) or not rebind(old, new):
            return False
        for position, holder in holders.items():
            holder.value = self._scope[f"v{position}"] = new
        return True
