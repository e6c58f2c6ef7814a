"""Takes nested batches and results apart, and puts them together again."""

import contextlib
import dataclasses
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from .private.dispatch import FakeTensor


class Container(NamedTuple):
    """The outline of a list, tuple, mapping or dataclass. It is hashable, and `None` stands for a leaf."""

    kind: type
    keys: tuple[Any, ...] | None
    children: tuple["Container | None", ...]


Structure = Container | None
_COMMON_LEAVES = {
    torch.Tensor,
    torch.nn.Parameter,
    FakeTensor,
    int,
    float,
    bool,
    str,
    type(None),
    torch.dtype,
    numpy.ndarray,
}
_SEQUENCES = (tuple, list)


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, depth first, and its structure."""
    leaves: list[Any] = []
    return leaves, _outline(tree, leaves)


def _outline(tree: Any, leaves: list[Any]) -> Structure:
    keys: tuple[Any, ...] | None
    children: Iterable[Any]
    kind = type(tree)
    if kind in _COMMON_LEAVES:  # the other tests are slow
        leaves.append(tree)
        return None
    if kind is dict:
        keys, children = tuple(tree), tree.values()
    elif isinstance(tree, _SEQUENCES):
        keys, children = None, tree
    elif isinstance(tree, Mapping):
        keys, children = tuple(tree), tree.values()
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        keys = tuple(field.name for field in dataclasses.fields(tree))
        children = [getattr(tree, key) for key in keys]
    else:
        leaves.append(tree)
        return None
    outlines: list[Structure] = []
    for child in children:
        if type(child) in _COMMON_LEAVES:  # which saves a call
            leaves.append(child)
            outlines.append(None)
        else:
            outlines.append(_outline(child, leaves))
    return tuple.__new__(Container, (kind, keys, tuple(outlines)))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _fill(structure, iter(leaves))


def _fill(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, outlines = structure
    children = [_fill(outline, leaves) for outline in outlines]
    if keys is None:
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    named = dict(zip(keys, children))
    if kind is dict or kind is defaultdict:
        return named
    if not dataclasses.is_dataclass(kind):
        return kind(named)
    if issubclass(kind, Mapping):  # a Hugging Face output
        return kind(**named)
    record = object.__new__(kind)  # its `__post_init__` has already run on these values
    for key, child in named.items():
        object.__setattr__(record, key, child)
    return record


@contextlib.contextmanager
def written_back(copy: Any, original: Any) -> Iterator[None]:
    """Afterwards, what was done inside to the containers of `copy` has been done to those of `original`.

    The two have one structure.
    """
    pairs = list(_paired(copy, original))
    originals = {id(ours): theirs for ours, theirs in pairs}
    before = [(ours, theirs, entries(ours)) for ours, theirs in pairs]
    try:
        yield
    finally:
        for ours, theirs, old in before:
            new = entries(ours)
            if list(old) != list(new) or not all(map(operator.is_, old.values(), new.values())):
                refill(theirs, {key: originals.get(id(x), x) for key, x in new.items()})


def entries(tree: Any) -> dict[Any, Any]:
    """The children of a container, by key. A leaf has none."""
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return dict(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return {}


def containers_in(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list | Mapping) or dataclasses.is_dataclass(tree):
        yield tree
        for child in entries(tree).values():
            yield from containers_in(child)


def _paired(copy: Any, original: Any) -> Iterator[tuple[Any, Any]]:
    yield copy, original
    for ours, theirs in zip(entries(copy).values(), entries(original).values()):
        yield from _paired(ours, theirs)


def refill(container: Any, children: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = children.values()
    elif isinstance(container, MutableMapping):
        container.clear()
        container.update(children)
    else:
        for key, value in children.items():
            object.__setattr__(container, key, value)


def is_made_of(tree: Any, structure: Structure, leaves: Sequence[Any]) -> bool:
    """Whether `tree` has this structure, and these very objects as its leaves."""
    found, outline = flatten(tree)
    return outline == structure and all(map(operator.is_, found, leaves))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors among its leaves. The tracer asks this of every call, so the common cases come first."""
    kind = type(tree)
    if kind is tuple or kind is list or kind is dict:
        return [x for child in (tree.values() if kind is dict else tree) for x in tensors_in(child)]
    if kind in _COMMON_LEAVES:
        return [tree] if isinstance(tree, torch.Tensor) else []
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def find_loss(result: Any) -> torch.Tensor:
    """A lone result, else the entry named `loss`, else the only scalar that requires grad."""
    if isinstance(result, torch.Tensor) and result.numel() == 1:
        return result
    named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    tensors = tensors_in(result)
    if chosen := [x for x in tensors if x is named]:
        candidates = chosen[:1]
    elif len(tensors) == 1:
        candidates = tensors
    else:
        candidates = list({id(x): x for x in tensors if x.dim() == 0 and x.requires_grad}.values())
    if len(candidates) != 1:
        raise ValueError(
            f"cannot tell which result is the loss: {len(candidates)} of them are scalar tensors that "
            "require grad. Return the loss alone, or in a dict under the key 'loss'"
        )
    (loss,) = candidates
    if loss.numel() != 1:
        raise ValueError(f"the loss must be a scalar, but its shape is {tuple(loss.shape)}")
    return loss
