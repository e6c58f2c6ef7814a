"""Guards what a trace assumed of a call's arguments, where their fakes differ from the real ones.

A fake tensor is a new object, has no attributes of the user's, and has a storage offset of zero.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..frontend.scalars.traced_arrays import TracedArray
from ..frontend.tracing.batch import real_class
from ..support import trees
from .python.introspection import ABSENT, namespace_of
from .python.places import Place, reader_of

_MUTABLE = (list, dict, set)


@dataclass(frozen=True)
class ArgumentGuard:
    """Conditions on the arguments. A call that does not meet them has to run in eager PyTorch."""

    # If the objective compares identities: gives what it reaches in other ways, which no argument may be.
    others: Callable[[], list[Any]] | None
    attributes: frozenset[str]  # those that no tensor of the batch may have
    zero_offsets: Collection[int]  # the positions of the leaves whose storage offset must be zero

    def mismatch(self, leaves: Sequence[Any], containers: Sequence[Any]) -> str | None:
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if self.others is not None:
            identities = [id(x) for x in containers if isinstance(x, _MUTABLE)]
            is_repeated = len(set(identities)) < len(identities)
            reached = set(map(id, self.others()))
            if is_repeated or not reached.isdisjoint([*identities, *map(id, tensors)]):
                return "it asks which object a value is, and an argument is one that it also has another way"
        for tensor in tensors if self.attributes else ():
            for name in self.attributes.intersection(namespace_of(tensor)):
                return f"it reads the attribute {name} of a tensor of the batch"
        for position in self.zero_offsets:
            if leaves[position].storage_offset():
                return f"it depends on the storage offset of argument {position}, which is not zero"
        return None


class ArgumentUses:
    """Notes what code does that could tell a fake from the real argument."""

    def __init__(self) -> None:
        self.compares_identities = self.compares_containers = self.compares_arrays = False
        self._attributes: set[str] = set()
        self._given: dict[int, Any] = {}
        self._has_parameter = False  # among the arguments, whose classes are a part of the call's signature

    def note_batch(self, arguments: Sequence[Any]) -> None:
        """Notes the tensors and containers that the objective is given."""
        self._given = {id(x): x for x in (*trees.flatten(arguments)[0], *trees.containers_in(arguments))}
        self._has_parameter = any(real_class(x) is not torch.Tensor for x in trees.tensors_in(arguments))

    def note_identity_test(self, sides: Sequence[Any]) -> None:
        """Notes an `is` between two values. A side whose value is not known is `ABSENT`.

        With one side, it is a use of `id` or of a hash.
        """
        known = [type(side) for side in sides if side is not ABSENT]
        if torch.nn.Parameter in known and not self._has_parameter:
            return
        are_containers = all(issubclass(kind, _MUTABLE) for kind in known)
        self.compares_containers |= are_containers and bool(known)
        if any(side is ABSENT or id(side) in self._given for side in sides):
            self.compares_identities |= are_containers or all(
                issubclass(kind, torch.Tensor) for kind in known
            )
        self.compares_arrays |= TracedArray in known and set(known) <= {TracedArray, np.ndarray}

    def note_attribute(self, name: Any) -> None:
        if type(name) is str and not hasattr(torch.Tensor, name):
            self._attributes.add(name)

    def guard(self, holders: Iterable[Place], zero_offsets: Collection[int]) -> ArgumentGuard | None:
        """The guard, if one is needed. `holders` are the places of all objects that the objective reached."""
        if not (self.compares_identities or self._attributes or zero_offsets):
            return None
        others = [x for x in holders if issubclass(type(x.held()), (torch.Tensor, *_MUTABLE))]
        return ArgumentGuard(
            reader_of(others) if self.compares_identities else None, frozenset(self._attributes), zero_offsets
        )
