"""The arguments of one call, flattened into leaves."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..graph.ir import exact_key
from ..guards.python.introspection import is_atom
from ..support import trees

_COMMON = frozenset({torch.Tensor, int, float, bool, str, type(None)})


class Identity:
    """A key that keeps an object alive, and equals only a key of the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class Batch:
    """NumPy arrays count as tensors. It lasts for one call, and notes what has been tried for that call."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.given = tuple(args), dict(kwargs)
        self.given_leaves, self.structure = trees.flatten(self.given)
        is_plain = _COMMON.issuperset(map(type, leaves := self.given_leaves))
        self.leaves = leaves if is_plain else _mapped(_from_numpy, (np.ndarray, np.floating), leaves)
        self._signatures: dict[bool, tuple[Hashable, ...]] = {}
        self._sizes: dict[tuple[int, int], int] | None = None
        self.missed: list[Any] = []  # the programs that have guessed wrong about it
        self.compiled: Any = None  # the program that was compiled for it

    def plain_arguments(self) -> Sequence[torch.Tensor] | None:
        """The positional arguments, if the batch is nothing but those and each is a tensor."""
        args, kwargs = self.given
        return args if not kwargs and all(isinstance(x, torch.Tensor) for x in args) else None

    def containers(self) -> list[Any]:
        """The caller's own lists, dicts and the like, in which the leaves came."""
        args, kwargs = self.given
        return [node for argument in (*args, *kwargs.values()) for node in trees.containers_in(argument)]

    def signature(self, with_sizes: bool = True) -> tuple[Hashable, ...]:
        """Equal for batches that one trace may serve. It leaves out the values of ints and floats."""
        if with_sizes not in self._signatures:
            self._signatures[with_sizes] = self._signature(with_sizes)
        return self._signatures[with_sizes]

    def _signature(self, with_sizes: bool) -> tuple[Hashable, ...]:
        first_seen: dict[int, int] = {}
        repeats = [
            first_seen.setdefault(id(leaf), position)
            for position, leaf in enumerate(self.leaves)
            if isinstance(leaf, torch.Tensor)
        ]
        keys = map(_leaf_key if with_sizes else _key_without_sizes, self.leaves)
        return (self.structure, with_sizes, tuple(repeats), *keys)

    def sizes(self) -> dict[tuple[int, int], int]:
        """By the position of a leaf and one of its axes. A tensor that is given twice counts once."""
        if self._sizes is None:
            tensors = {id(x): (i, x) for i, x in reversed(list(enumerate(self.leaves))) if _is_dense(x)}
            axes = ((i, dim, size) for i, x in reversed(tensors.values()) for dim, size in enumerate(x.shape))
            self._sizes = {(i, dim): size for i, dim, size in axes}
        return self._sizes

    def lacks_memory(self) -> bool:
        return any(isinstance(leaf, torch.Tensor) and not has_memory(leaf) for leaf in self.leaves)

    def describe(self) -> str:
        return ", ".join(map(leaf_text, self.leaves))

    def objects(self) -> dict[str, Any]:
        """The leaves whose attributes the objective might read."""
        keys = enumerate(map(_leaf_key, self.leaves))
        return {f"argument {i}": key.value for i, key in keys if isinstance(key, Identity)}

    def arguments(self, device: torch.device | None = None, copy: bool = False) -> Any:
        """`(args, kwargs)` in containers of their own, with tensors on `device`, or where they are."""
        return trees.unflatten(self.structure, self._moved(device, copy))

    def call(self, function: Callable[[Any], Any], device: torch.device) -> Any:
        """`function((args, kwargs))` with tensors on `device`. Its writes reach the caller's containers."""
        are_there = all(x.device == device for x in self.leaves if isinstance(x, torch.Tensor))
        if are_there and self.leaves is self.given_leaves:
            return function(self.given)
        arguments = self.arguments(device)
        with trees.written_back(arguments, self.given):
            return function(arguments)

    def call_as_given(self, function: Callable[..., Any]) -> Any:
        return function(*self.given[0], **self.given[1])

    def mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        return Batch(*trees.unflatten(self.structure, _mapped(function, torch.Tensor, self.leaves)))

    def _moved(self, device: torch.device | None, copy: bool) -> list[Any]:
        return _mapped(lambda x: x.to(device, copy=copy), torch.Tensor, self.leaves)

    def requiring_grad(self) -> list[torch.Tensor]:
        return [x for x in self.leaves if isinstance(x, torch.Tensor) and x.requires_grad]

    def is_shared(self, position: int) -> bool:
        """Whether another leaf has the same storage as the one at `position`."""
        storages = [x.untyped_storage().data_ptr() for x in self.leaves if isinstance(x, torch.Tensor)]
        return storages.count(self.leaves[position].untyped_storage().data_ptr()) > 1


def has_memory(tensor: torch.Tensor) -> bool:
    """False if the tensor's storage has been shrunk under it, as offloading libraries do."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return True
    if tensor.is_contiguous():
        last = tensor.numel() - 1
    else:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (
        int(tensor.storage_offset() + last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()
    )


def _mapped(function: Callable[[Any], Any], kinds: Any, leaves: list[Any]) -> list[Any]:
    """Applies `function` once to each leaf of these kinds, so that those which were one object still are."""
    done: dict[int, Any] = {}
    for leaf in leaves:
        if isinstance(leaf, kinds) and id(leaf) not in done:
            done[id(leaf)] = function(leaf)
    return [done.get(id(leaf), leaf) for leaf in leaves] if done else leaves


def _from_numpy(array: np.ndarray | np.floating) -> Any:
    if not isinstance(array, np.ndarray):
        return float(array)
    if array.dtype.kind not in "biufc":  # no tensor can hold it
        return array
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.copy())


def _leaf_key(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return type(leaf), leaf.layout, None if leaf.is_nested else leaf.shape, leaf.dtype, _role(leaf)
    if isinstance(leaf, float):
        return float
    if type(leaf) is int:
        return int
    if type(leaf) in _COMMON:
        return type(leaf), leaf
    if is_atom(leaf):
        return type(leaf), repr(leaf) if isinstance(leaf, slice) else exact_key(leaf)
    return Identity(leaf)


def _role(tensor: torch.Tensor) -> tuple[bool, bool]:
    """What the tensor is to autograd."""
    return tensor.requires_grad, tensor.is_leaf


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def _key_without_sizes(leaf: Any) -> Any:
    return (type(leaf), leaf.dim(), leaf.dtype, _role(leaf)) if _is_dense(leaf) else _leaf_key(leaf)


def leaf_text(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return repr(leaf) if is_atom(leaf) else f"a {type(leaf).__name__}"
