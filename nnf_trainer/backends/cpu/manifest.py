"""All that running a compiled program takes, as plain data that can be written to files and read back."""

import builtins
import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ...graph import calls
from ...graph.ir import Shape, Slot
from ...graph.outline import dtype_name
from ...schedule.program import Call, Program, View
from .source import FIRST_BUFFER, CppSource
from .words import CppFunction, Image


@dataclass(frozen=True)
class StridedMemory:
    """A strided tensor in the memory at `slot` of the table, or with no slot in the arena."""

    slot: int | None
    buffer_bytes: tuple[int, int]  # where its buffer begins and ends in the arena
    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: Shape


@dataclass(frozen=True, eq=False)
class LibraryCall:
    attrs: Mapping[str, Any]  # for `graph.calls.prepare`
    arguments: Sequence[StridedMemory]
    results: Sequence[StridedMemory | None]


@dataclass(frozen=True)
class Manifest:
    """Slots are positions in the table of pointers that source.py describes."""

    image: Image
    schedule: Sequence[int | LibraryCall]  # segments and library calls, in order
    checks: Sequence[tuple[type[Exception], str]]
    slots: int
    inputs: Mapping[str, int]
    constants: Sequence[tuple[int, Tensor]]
    results: Sequence[tuple[Shape, torch.dtype]]
    arena_bytes: int
    scratch_bytes: int
    threads: int

    @staticmethod
    def of(program: Program, source: CppSource) -> "Manifest":
        slots = {buffer: slot for slot, buffer in enumerate(source.buffers, FIRST_BUFFER)}

        def region(view: View) -> StridedMemory:
            buffer, start = view.buffer, program.offsets.get(view.buffer, 0)
            span = (start, start + buffer.nbytes)
            return StridedMemory(slots.get(buffer), span, buffer.dtype, view.offset, view.shape, view.strides)

        def library_call(call: Call) -> LibraryCall:
            results = [region(view) if view else None for view in call.results]
            return LibraryCall(call.attrs, [region(view) for view in call.arguments], results)

        return Manifest(
            image=source.image,
            schedule=[library_call(part) if isinstance(part, Call) else part for part in source.schedule],
            checks=[(check.error, check.message) for check in source.checks],
            slots=FIRST_BUFFER + len(slots),
            inputs={buffer.name: slot for buffer, slot in slots.items() if buffer.kind == "input"},
            constants=[(slot, buffer.data.tensor) for buffer, slot in slots.items() if buffer.data],
            results=[(shape, buffer.dtype) for buffer, shape in program.outputs],
            arena_bytes=program.arena_bytes,
            scratch_bytes=source.scratch_bytes,
            threads=source.threads,
        )

    def to_files(self) -> dict[str, bytes] | None:
        """None if it calls something that cannot be named, such as a method of a live object."""
        data = bytearray()
        try:
            text = json.dumps(_encoded(self, data))
        except TypeError:
            return None
        return {"manifest.json": text.encode(), "constants": bytes(data)}

    @staticmethod
    def from_files(files: Mapping[str, bytes]) -> "Manifest":
        return _decoded(json.loads(files["manifest.json"]), files["constants"])


# In JSON, everything but a list or a plain value is an object with one key, which says what it is.
_RECORDS: dict[str, Any] = {
    kind.__name__: kind for kind in (StridedMemory, LibraryCall, Manifest, Image, CppFunction, Slot)
}


def _encoded(value: Any, data: bytearray) -> Any:
    """The bytes of tensors are appended to `data`."""
    match value:
        case None | int() | float() | str():
            return value
        case list():
            return [_encoded(item, data) for item in value]
        case tuple():
            return {"tuple": _encoded(list(value), data)}
        case dict():
            return {"dict": {key: _encoded(item, data) for key, item in value.items()}}
        case torch.dtype():
            return {"dtype": dtype_name(value)}
        case Tensor():
            start = len(data)
            data += value.flatten().view(torch.uint8).numpy().tobytes()
            return {"tensor": [dtype_name(value.dtype), start, len(data)]}
        case type() if issubclass(value, Exception) and value.__module__ == "builtins":
            return {"error": value.__name__}
        case array():
            return {"words": value.tolist()}
        case _ if type(value) in _RECORDS.values():
            values = [getattr(value, field.name) for field in fields(value)]
            return {"record": [type(value).__name__, _encoded(values, data)]}
    if (form := calls.stored_form(value)) is not None:
        return {"target": form}
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _decoded(value: Any, data: bytes) -> Any:
    match value:
        case list():
            return [_decoded(item, data) for item in value]
        case {"tuple": items}:
            return tuple(_decoded(items, data))
        case {"dict": entries}:
            return {key: _decoded(item, data) for key, item in entries.items()}
        case {"dtype": name}:
            return getattr(torch, name)
        case {"tensor": [dtype, start, stop]}:
            tensor = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
            tensor.numpy().data[:] = data[start:stop]
            return tensor.view(getattr(torch, dtype))
        case {"words": words}:
            return array("q", words)
        case {"error": name}:
            return getattr(builtins, name)
        case {"target": form}:
            return calls.from_stored_form(form)
        case {"record": [kind, values]}:
            return _RECORDS[kind](*_decoded(values, data))
    return value
