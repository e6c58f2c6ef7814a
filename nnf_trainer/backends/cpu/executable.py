"""Runs a compiled program: one native call, or native segments with library calls between them."""

import contextlib
import ctypes
import functools
import mmap
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from ...graph import calls
from ...schedule.program import Buffer, Call, Program, View, summary
from ..base import Executable, Options, Report, StepReport
from .source import ARENA, FIRST_BUFFER, SCRATCH, Source

_TIMED_RUNS = 5


def allocate(nbytes: int) -> torch.Tensor:
    """In huge pages where the system has them: strided passes over the arena would miss the TLB."""
    memory = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Native(Executable):
    """`load(step_by_step)` gives the program's source and its library."""

    def __init__(
        self, program: Program, options: Options, load: Callable[[bool], tuple[Source, ctypes.CDLL]]
    ) -> None:
        self.program, self._options, self._load = program, options, load
        self._source, library = load(False)
        self._run, self._repeat = library.nnf_run, library.nnf_repeat
        self.interruptible = self._source.schedule != (0,)
        self._slots = {buffer: slot for slot, buffer in enumerate(self._source.buffers, FIRST_BUFFER)}
        self._table = (ctypes.c_void_p * (FIRST_BUFFER + len(self._slots)))()
        self._tensors: dict[int, torch.Tensor] = {}  # by slot; keeps what the table points at alive
        self._point(ARENA, allocate(program.arena_bytes))
        self._point(SCRATCH, allocate(self._source.scratch_bytes))
        for buffer, slot in self._slots.items():
            if buffer.data:
                self._point(slot, buffer.data.tensor)
        self._inputs = {buffer.name: slot for buffer, slot in self._slots.items() if buffer.kind == "input"}
        self._fed = [(i, self._inputs[name]) for i, name in enumerate(options.fed) if name in self._inputs]
        self._results = [
            torch.empty(shape, dtype=buffer.dtype, device="cpu") for buffer, shape in program.outputs
        ]

    @property
    def held_bytes(self) -> int:
        return self.program.arena_bytes + self._source.scratch_bytes

    def _point(self, slot: int, tensor: torch.Tensor) -> None:
        self._tensors[slot] = tensor
        self._table[slot] = tensor.data_ptr()

    def bind(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if name in self._inputs:
                self._point(self._inputs[name], tensor.detach())

    def __call__(self, fed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        table = self._table
        results = list(map(torch.empty_like, self._results) if self._options.fresh_results else self._results)
        for position, slot in self._fed:
            table[slot] = fed[position].data_ptr()
        for slot, result in enumerate(results, FIRST_BUFFER):
            table[slot] = result.data_ptr()
        if not self.interruptible:
            if status := self._run(table, 0):
                raise self._failure(status)
        else:
            for action in self._actions(self._source, self._run, fed, results):
                action()
        return results

    def _failure(self, status: int) -> Exception:
        check = self._source.checks[status - 1]
        return check.error(check.message)

    def _actions(
        self,
        source: Source,
        run: Callable[..., int],
        fed: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
    ) -> list[Callable[[], None]]:
        tensors = {
            **self._tensors,
            **{slot: fed[i] for i, slot in self._fed},
            **dict(enumerate(results, FIRST_BUFFER)),
        }

        def native(segment: int) -> None:
            if status := run(self._table, segment):
                raise self._failure(status)

        def library(call: Call) -> None:
            arguments = [self._tensor(view, tensors) for view in call.arguments]
            places = [view and self._tensor(view, tensors) for view in call.results]
            calls.prepare_into(call.attrs, arguments, places, self._options.device)()

        return [functools.partial(library if isinstance(x, Call) else native, x) for x in source.schedule]

    def _tensor(self, view: View, tensors: Mapping[int, torch.Tensor]) -> torch.Tensor:
        buffer: Buffer = view.buffer
        if 0 in view.shape:
            return torch.empty(view.shape, dtype=buffer.dtype, device="cpu")
        if buffer.kind == "arena":
            start = self.program.offsets[buffer]
            whole = tensors[ARENA][start : start + buffer.nbytes].view(buffer.dtype)
        else:
            whole = tensors[self._slots[buffer]].detach()
        return whole.as_strided(view.shape, view.strides, whole.storage_offset() + view.offset)

    def repeat(self, fed: Sequence[torch.Tensor], count: int) -> list[torch.Tensor]:
        if self.interruptible:
            return super().repeat(fed, count)
        results = [x.new_empty((count, *x.shape)) for x in self._results]
        table = type(self._table)(*self._table)
        strides = (ctypes.c_int64 * len(table))()
        for slot, x in [*((slot, fed[i]) for i, slot in self._fed), *enumerate(results, FIRST_BUFFER)]:
            table[slot], strides[slot] = x.data_ptr(), x.stride(0) * x.element_size()
        done = ctypes.c_int64()
        try:
            status = self._repeat(table, strides, ctypes.c_int64(count), ctypes.byref(done))
        finally:
            self.completed = done.value
        if status:
            raise self._failure(status)
        return results

    def report(self, fed: Sequence[torch.Tensor]) -> Report:
        results = self(fed)
        source, library = self._load(True)
        actions = self._actions(source, library.nnf_run, fed, results)
        best = [float("inf")] * len(actions)
        for _ in range(_TIMED_RUNS):
            for position, action in enumerate(actions):
                start = time.perf_counter()
                action()
                best[position] = min(best[position], time.perf_counter() - start)
        steps = [
            StepReport(x.kind, summary(x), x.origins, seconds) for x, seconds in zip(self.program.steps, best)
        ]
        return Report(tuple(steps), self.held_bytes)
