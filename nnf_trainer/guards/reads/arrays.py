"""States the facts that a use of an array calls for. A trace takes its numbers as constants."""

import array
import ctypes
from typing import Any

import numpy as np

from ..facts import ArrayType, Bytes, Fact, Returns
from ..python.bytecode import READS_NOTHING, WRITES, Use, UseKind, is_key
from ..python.expressions import HashableSlice
from ..writes.journal import Journal

ARRAYS = (np.ndarray, array.array, bytearray)


class Arrays:
    def __init__(self, journal: Journal) -> None:
        self.facts: list[Fact] = []
        self._journal = journal
        self._sources: dict[str, Any] = {}  # by path
        self._parts: dict[int, set[Any]] = {}  # the keys that have been read, by the `id` of the array

    def read(self, path: str, source: Any, use: Use) -> None:
        if use in READS_NOTHING:
            return
        if id(source) not in self._parts:
            self._parts[id(source)], self._sources[path] = set(), source
            self.facts.append(_type_of(path, source))
        if use == (UseKind.MEASURE,) and np.size(source) != 1:  # the truth of one element is its value
            return
        part, key = _part(source, use)
        if not self._parts[id(source)] & {key, ...}:
            self._parts[id(source)].add(key)
            self.facts.append(Bytes(path, part, value=self._journal.keep_array(path, part, source)))
        is_one_number = key is not ... and np.ndim(source[_as_index(key)]) == 0
        if not is_one_number or use[1:] in WRITES:  # any other part is a view, through which code may write
            self._journal.allow_write(source)

    def at(self, address: int) -> list[str]:
        """The paths of the arrays whose memory has this address."""
        byte = np.ctypeslib.as_array((ctypes.c_uint8 * 1).from_address(address))
        return [path for path, source in self._sources.items() if np.may_share_memory(source, byte)]


def _type_of(path: str, source: Any) -> Fact:
    if isinstance(source, np.ndarray):
        return ArrayType(path, source, value=(source.shape, source.dtype, source.strides))
    return Returns.of(path, source.__len__)


def _as_index(key: Any) -> tuple[Any, ...]:
    return tuple(
        slice(*x) if type(x) is HashableSlice else x for x in (key if type(key) is tuple else (key,))
    )


def _part(source: Any, use: Use) -> tuple[Any, Any]:
    """A view of all that the use can reach, and its key. Or else the whole array and `...`."""
    if type(source) in (np.ndarray, np.memmap) and use and is_key(use[0]) and UseKind.CONTAIN not in use[1:2]:
        try:
            part = source[(*_as_index(use[0]), ...)]
        except (IndexError, ValueError):  # which the objective will meet too
            return source, ...
        if np.may_share_memory(part, source):
            return part, use[0]
    return source, ...
