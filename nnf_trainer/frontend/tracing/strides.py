"""Finds out whether a trace depends on the strides of the batch.

Most operators give the same numbers whatever their operands' strides, so one trace usually serves all.
Strides show in three ways: Python asks for them; a function such as `reshape` gives a view or a copy, and
its operand or its result is then written; or elements that share an address are written or told apart.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...support import trees
from ...support.private.dispatch import OpOverload, without_function_modes
from .aliasing import Memory, Storage

aten = torch.ops.aten
Positions = frozenset[int]  # of the leaves of a batch

# These are known by name, since each may be a method, a function of `torch` or an operator.
SHOWS_STRIDES = frozenset(
    {"stride", "is_contiguous", "dim_order", "storage_offset"}
    | {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}
)
_VIEWS_OR_COPIES = frozenset({"reshape", "reshape_as", "flatten", "ravel", "contiguous"})
# Their results have the same strides whatever those of their operands.
_FIXED_LAYOUT = frozenset({aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.embedding})


class _Side(NamedTuple):
    """The operand or the result of a call that gives a view or a copy."""

    positions: Positions  # those whose strides made the choice
    storage: Storage
    writes: int  # how many the storage had had by then


class StrideUses:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._batch: dict[int, Storage] = {}
        self._origins: dict[Storage, Positions] = {}  # the leaves whose strides may have shaped its layout
        self._shown: set[int] = set()  # the leaves whose strides Python has seen
        self.offsets_shown: set[int] = set()  # the leaves whose storage offsets Python has seen
        self._sides: list[_Side] = []

    def add_leaf(self, position: int, storage: Storage) -> None:
        self._batch[position] = storage
        self._origins[storage] = frozenset([position])

    def inherit(self, results: Sequence[Tensor], operands: Any, op: OpOverload | None = None) -> None:
        """New tensors usually take their order of axes in memory from the operands."""
        with_order = [x for x in results if x.dim() > 1]
        if not with_order or (op is not None and op.overloadpacket in _FIXED_LAYOUT):
            return
        if positions := self._origins_of(operands):
            self._origins.update(dict.fromkeys(self._memory.storages_in(with_order), positions))

    def note_call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """Looks at a call that the objective has made to a torch function."""
        shows, chooses = name in SHOWS_STRIDES, views_or_copies(name, kwargs)
        if not (shows or chooses):
            return
        with without_function_modes():
            operand = trees.tensors_in((args, kwargs))[:1]
            positions = self._origins_of(operand)
            if shows:
                self._shown |= positions
                if _shows_offset(name, args, kwargs):
                    storages = self._memory.storages_in(operand)
                    self.offsets_shown |= {i for i, storage in self._batch.items() if storage in storages}
            elif positions:
                self._sides += [
                    _Side(positions, x, x.writes) for x in self._memory.storages_in((operand, result))
                ]

    def note_shown(self, tensor: Tensor) -> None:
        self._shown |= self._origins_of(tensor)

    def depended_on(self) -> set[int]:
        """The leaves that must have the same strides again for the trace to hold."""
        positions = set(self._shown)
        for side in self._sides:
            if side.storage.writes > side.writes:
                positions |= side.positions
        for position, storage in self._batch.items():
            if storage.writes or (storage.has_equal_views and storage.base.may_overlap):
                positions.add(position)
        return positions

    def _origins_of(self, tree: Any) -> Positions:
        return frozenset().union(
            *(self._origins.get(storage, ()) for storage in self._memory.storages_in(tree))
        )


def _shows_offset(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """An offset that is given to `as_strided` counts from the start of the storage, and not of the tensor."""
    position = 4 if name == "as_strided_scatter" else 3
    offset = args[position] if len(args) > position else kwargs.get("storage_offset")
    return name == "storage_offset" or (name.startswith("as_strided") and offset is not None)


def views_or_copies(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Whether the function copies its operand only if the strides call for it."""
    always_copies = name == "clone" or name.endswith("_like")
    return name in _VIEWS_OR_COPIES or ("memory_format" in kwargs and not always_copies)
