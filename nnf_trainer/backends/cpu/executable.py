"""Runs a compiled program: one native call, or native segments with library calls between them."""

import ctypes
import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...graph import calls
from ...schedule.program import Kernel, Program, Statement, summary
from ...support.memory import ALWAYS_MAPPED, in_huge_pages
from ..base import Executable, Options, Report, StepReport
from . import openmp, workspace
from .building import Builder
from .loading import LoadedProgram
from .manifest import LibraryCall, Manifest, StridedMemory
from .source import ARENA, FIRST_BUFFER, POOL, SCRATCH, CppSource, slots_of
from .workspace import Workspace

_TIMED_RUNS = 5

_LARGEST_TEMPLATE = 1 << 14  # elements


@dataclass(frozen=True, eq=False)
class _Binding:
    """The bound tensors and constants, by slot. A new one outdates the prepared calls."""

    tensors: dict[int, Tensor]


def _result(shape: Sequence[int], dtype: torch.dtype, is_template: bool) -> Tensor:
    """`empty_like` of a template is the quickest way to a new tensor. A large template has no memory."""
    if is_template and math.prod(shape) > _LARGEST_TEMPLATE:
        return torch.empty((), dtype=dtype, device="cpu").expand(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")


def _multiply_adds(statement: Statement) -> int:
    if not isinstance(statement, Kernel) or not statement.operands:
        return 0
    return math.prod(variable.extent for variable in (*statement.outer, *statement.inner))


class Native(Executable):
    """Generated code finds all memory through one table of pointers, whose slots source.py describes.

    Running takes only the manifest, which may have come from the cache. `builder` is for reports.
    """

    def __init__(self, manifest: Manifest, options: Options, builder: Builder) -> None:
        self.manifest, self._options, self._builder = manifest, options, builder
        self._code = LoadedProgram(manifest.image, builder.compiler, options.source_files)
        is_one_native_call = list(manifest.schedule) == [0]
        self.interruptible = not is_one_native_call
        self.held_bytes = manifest.arena_bytes + manifest.scratch_bytes
        self._table = (ctypes.c_void_p * manifest.slots)()
        self._pool = openmp.thread_pool() if manifest.threads > 1 else None
        if self._pool is not None:
            self._table[POOL] = ctypes.addressof(self._pool)
        self._binding = _Binding({})
        self._point(dict(manifest.constants))
        self._inputs = manifest.inputs
        self._fed = [(i, self._inputs[name]) for i, name in enumerate(options.fed) if name in self._inputs]
        self._results = [_result(*kind, is_template=options.fresh_results) for kind in manifest.results]
        self._huge = [i for i, x in enumerate(self._results) if x.nbytes >= ALWAYS_MAPPED]
        weakref.finalize(self, workspace.release_idle)
        if not options.background:
            self.wait_until_built()

    def wait_until_built(self) -> None:
        self._code.link()

    @property
    def program(self) -> Program:
        return self._builder.program

    @property
    def _source(self) -> CppSource:
        return self._builder.source()

    def _point(self, tensors: Mapping[int, Tensor]) -> None:
        self._binding = _Binding({**self._binding.tensors, **tensors})
        for slot, tensor in tensors.items():
            self._table[slot] = tensor.data_ptr()

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        self._point({self._inputs[name]: x.detach() for name, x in tensors.items() if name in self._inputs})

    def _begin(self, fed: Sequence[Tensor], results: Sequence[Tensor]) -> Workspace:
        """Completes the table, with a workspace that the caller must give back."""
        if not self._code.is_linked:
            self._code.link()
        table, memory = self._table, workspace.borrow(self.held_bytes)
        # Both are set at every run. Ctrl-C may have come between the two in the last one.
        table[ARENA] = memory.address
        table[SCRATCH] = memory.address + self.manifest.arena_bytes
        if self._pool is not None:
            self._pool.size = openmp.pool_size(self.manifest.threads)
        for position, slot in self._fed:
            table[slot] = fed[position].data_ptr()
        for slot, result in enumerate(results, FIRST_BUFFER):
            table[slot] = result.data_ptr()
        return memory

    def __call__(self, fed: Sequence[Tensor]) -> list[Tensor]:
        results = [*map(torch.empty_like, self._results)] if self._options.fresh_results else [*self._results]
        for position in self._huge:
            in_huge_pages(results[position])
        memory = self._begin(fed, results)
        if self.interruptible:
            for _ in self._run_parts(self.manifest, self._code, memory, fed, results):
                pass
        elif status := self._code.run(self._code.segments[0], self._table):
            raise self._failure(status)
        # After a failure the memory is not reused: a collective may still be writing to it.
        workspace.give_back(memory)
        return results

    def _failure(self, status: int) -> Exception:
        error, message = self.manifest.checks[status - 1]
        return error(message)

    def _run_parts(
        self,
        manifest: Manifest,
        code: LoadedProgram,
        memory: Workspace,
        fed: Sequence[Tensor],
        results: Sequence[Tensor],
    ) -> Iterator[None]:
        """Runs the segments and library calls in turn, and yields after each."""
        passing = self._passing(fed, results)
        for part in manifest.schedule:
            if isinstance(part, LibraryCall):
                self._prepared(part, memory, passing)()
            elif status := code.run(code.segments[part], self._table):
                raise self._failure(status)
            yield

    def _passing(self, fed: Sequence[Tensor], results: Sequence[Tensor]) -> dict[int, Tensor]:
        """The tensors that are new in each step, by slot."""
        inputs = {slot: fed[position] for position, slot in self._fed}
        return inputs | dict(enumerate(results, FIRST_BUFFER))

    def _prepared(
        self, call: LibraryCall, memory: Workspace, passing: dict[int, Tensor]
    ) -> Callable[[], None]:
        """A library call with its arguments. It is kept for later steps, unless it uses a passing tensor."""
        kept = memory.calls.setdefault(self._binding, {})
        if call in kept:
            return kept[call]
        prepared = self._prepare(call, memory, self._binding.tensors | passing)
        slots = {region.slot for region in (*call.arguments, *call.results) if region}
        if slots.isdisjoint(passing):
            kept[call] = prepared
        return prepared

    def _prepare(
        self, call: LibraryCall, memory: Workspace, tensors: Mapping[int, Tensor]
    ) -> Callable[[], None]:
        def tensor(region: StridedMemory) -> Tensor:
            if 0 in region.shape:
                return torch.empty(region.shape, dtype=region.dtype, device="cpu")
            if region.slot is None:
                whole = memory.bytes[slice(*region.buffer_bytes)].view(region.dtype)
            else:
                whole = tensors[region.slot].detach()
            return whole.as_strided(region.shape, region.strides, whole.storage_offset() + region.offset)

        places = [tensor(region) if region else None for region in call.results]
        return calls.prepare_into(call.attrs, list(map(tensor, call.arguments)), places, self._options.device)

    def repeat(self, fed: Sequence[Tensor], count: int) -> list[Tensor]:
        if self.interruptible:
            return super().repeat(fed, count)
        results = [x.new_empty((count, *x.shape)) for x in self._results]
        memory = self._begin(fed, results)
        table = type(self._table)(*self._table)  # a copy, whose pointers move on with each step
        strides = (ctypes.c_int64 * len(table))()
        for slot, stack in self._passing(fed, results).items():
            strides[slot] = stack.stride(0) * stack.element_size()
        done = ctypes.c_int64()
        try:
            status = self._code.repeat(table, strides, count, done)
        finally:
            self.completed = done.value
        workspace.give_back(memory)
        if status:
            raise self._failure(status)
        return results

    def report(self, fed: Sequence[Tensor]) -> Report:
        manifest = self._builder.manifest(one_by_one=True)
        code = LoadedProgram(manifest.image, self._builder.compiler, self._options.source_files)
        code.link()
        results = list(map(torch.empty_like, self._results))
        memory = self._begin(fed, results)
        runs: list[list[float]] = []
        shares: list[float] = []  # of each statement, in the first run
        for _ in range(_TIMED_RUNS):
            parts, seconds = self._run_parts(manifest, code, memory, fed, results), []
            try:
                for statement in self.program.steps:
                    shares += [] if runs else [self._share_to_run(statement)]
                    start = time.perf_counter()
                    next(parts)
                    seconds.append(time.perf_counter() - start)
            except Exception:
                if not runs:
                    raise
                break  # each run moves the state on, and a check need only hold for the first
            runs.append(seconds)
        workspace.give_back(memory)
        reports = [
            StepReport(statement.kind, summary(statement), statement.origins, min(seconds))
            for statement, *seconds in zip(self.program.steps, *runs)
        ]
        work = list(map(_multiply_adds, self.program.steps))
        skipped = sum(whole * (1 - share) for whole, share in zip(work, shares))
        return Report(tuple(reports), self.held_bytes, skipped / max(sum(work), 1))

    def _share_to_run(self, statement: Statement) -> float:
        """What its limit leaves of a statement that is about to run."""
        if not isinstance(statement, Kernel) or (limit := statement.limit) is None:
            return 1.0
        buffer, program = limit.count.buffer, self.program
        slot = ARENA if buffer in program.offsets else slots_of(program)[buffer]
        address = (self._table[slot] or 0) + program.offsets.get(buffer, 0)
        integer = ctypes.c_int32 if buffer.dtype == torch.int32 else ctypes.c_int64
        count = integer.from_address(address + limit.count.index.constant * buffer.dtype.itemsize).value
        return min(max(count - limit.start, 0), limit.size) / limit.size
