"""All that touches a real GPU: streams, capture, pinned memory and events."""

import collections
import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor

from ...support import private
from ...support.interrupts import collector_paused
from .tenancy import Tenancy

Thunk = Callable[[], None]
Signature = tuple[Any, Sequence[torch.dtype], int]  # a Triton kernel, its buffers' dtypes, and its warps

# Torch allows one capture at a time in a process, and may hand out one side stream twice.
_side_streams = threading.RLock()
_mailboxes: list[Tensor] = []  # never freed: the allocator cannot know of a replay that has yet to write one
# With no fused multiply-adds, a value that two kernels compute is the same in both. The gradient of a maximum
# relies on that when it compares values.
_EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
LARGEST_PAGEABLE_COPY = 64 * 1024  # bytes. From ordinary memory, a larger copy may wait for the device
_MOST_STAGED = 16  # pinned copies that the device has yet to read


def compile_kernels(kernels: Sequence[Signature]) -> list[Any]:
    """Compiles them side by side, for the current device."""

    def build() -> list[Any]:
        return [k.warmup(0, *dtypes, grid=(1,), num_warps=warps, **_EXACT) for k, dtypes, warps in kernels]

    def build_all() -> None:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool, triton.AsyncCompileMode(pool):
            build()

    with collector_paused():  # in some Pythons, a collection inside `ast.parse` lets another thread break it
        contextvars.copy_context().run(build_all)  # after an error, Triton 3.6 leaves that mode switched on
    return build()  # which finds them all in Triton's cache


@contextlib.contextmanager
def _ready_to_capture() -> Iterator[None]:
    """Makes the graph that is captured inside allocate a cuBLAS workspace of its own.

    Torch keeps one for each stream, and may free it under a graph that points at it. So we drop torch's
    before and after, as `torch.compile` does.
    """
    with collector_paused():  # a collection may destroy an old graph, which a capture does not allow
        private.objects.clear_cublas_workspaces()
        try:
            yield
        finally:
            private.objects.clear_cublas_workspaces()


class Gpu:
    """A device, as the steps that share memory on it see it. Work goes to the caller's current stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tenancy = Tenancy()
        self._side = torch.cuda.Stream(device)
        self._latest = torch.cuda.current_stream(device)
        self._pooled: weakref.WeakSet[Any] = weakref.WeakSet()  # the graphs that share one pool
        self._staged: collections.deque[Any] = collections.deque()  # an event for each recent pinned copy

    @property
    def identity(self) -> str:
        return repr((torch.cuda.get_device_name(self.device), torch.__version__, triton.__version__))

    def compile(self, kernels: Sequence[Signature]) -> None:
        with torch.cuda.device(self.device):
            for binary in compile_kernels(kernels):
                binary[1, 1, 1]  # loads it without running it, and raises if it does not fit the chip

    def launch(self, kernel: Any, programs: int, warps: int, arguments: Sequence[Any]) -> None:
        kernel[(programs,)](*arguments, num_warps=warps, **_EXACT)

    def follow(self) -> Any:
        """The current stream, ordered after our earlier work."""
        current = torch.cuda.current_stream(self.device)
        if current != self._latest:
            current.wait_stream(self._latest)
            self._latest = current
        return self._latest

    def mark_used(self, memory: Sequence[Tensor]) -> None:
        """Tells the allocator that the stream we follow uses `memory`, whichever one it was allocated on."""
        for tensor in memory:
            tensor.record_stream(self._latest)

    @contextlib.contextmanager
    def on_capturing_stream(self) -> Iterator[None]:
        """For work that is captured in parts: autograd runs a gradient on the stream of its forward pass."""
        current = torch.cuda.current_stream(self.device)
        with _side_streams, torch.cuda.stream(self._side):
            self._side.wait_stream(current)
            try:
                yield
            finally:
                current.wait_stream(self._side)

    def capture(self, work: Thunk, pooled: bool = False) -> Thunk:
        """Records `work` without running it. This thread must have run it before.

        What `pooled` graphs free, those that are captured later may use.
        """
        graph = torch.cuda.CUDAGraph()
        sibling = next(iter(self._pooled), None) if pooled else None  # a pool ends with its last graph
        pool = None if sibling is None else sibling.pool()
        recording = torch.cuda.graph(graph, pool, self._side, capture_error_mode="thread_local")
        with _side_streams, _ready_to_capture(), torch.cuda.device(self.device), recording:
            work()
        if pooled:
            self._pooled.add(graph)
        return graph.replay

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def arena(self, size: int) -> Tensor:
        torch.cuda.empty_cache()  # as the capture is about to, but now, so that this may take their place
        return self.empty(size, torch.uint8)

    def release_graphs(self) -> None:
        """Frees the arena and the pool. Each step is captured again when it next runs."""
        with self.tenancy:
            if self.tenancy.evict():
                torch.cuda.empty_cache()  # only this returns a pool's memory

    def release_workspaces(self) -> None:
        """Frees those of cuBLAS, as the capture that follows a dry run would."""
        with _side_streams:
            private.objects.clear_cublas_workspaces()

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def mailbox(self) -> Tensor:
        """An int64 on the host, into which a captured step can copy."""
        _mailboxes.append(mailbox := self.pinned((), torch.int64).zero_())
        return mailbox

    def upload(self, target: Tensor, source: Tensor) -> None:
        """Copies without waiting for the device. The caller may refill `source` at once."""
        if not source.is_cpu:
            target.copy_(source)
        elif source.nbytes > LARGEST_PAGEABLE_COPY:
            self._upload_staged(target, source)
        else:  # the driver has read pageable memory by the time it returns, but reads pinned memory later
            target.copy_(source.clone() if source.is_pinned() else source, non_blocking=True)

    def _upload_staged(self, target: Tensor, source: Tensor) -> None:
        """Torch reuses pinned memory once it has been read, so the host must not run too far ahead."""
        if len(self._staged) == _MOST_STAGED:
            self._staged.popleft().synchronize()
        target.copy_(self.pinned(source.shape, source.dtype).copy_(source), non_blocking=True)
        self._staged.append(self._latest.record_event())

    def synchronize(self) -> None:
        self._latest.synchronize()

    def seconds(self, work: Thunk, count: int) -> float:
        """The mean time of `count` runs."""
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream = torch.cuda.current_stream(self.device)
        start.record(stream)
        for _ in range(count):
            work()
        stop.record(stream)
        stop.synchronize()
        return start.elapsed_time(stop) / 1000 / count


_shared: weakref.WeakValueDictionary[Any, Gpu] = weakref.WeakValueDictionary()


def shared_gpu(device: torch.device) -> Gpu:
    """The steps that one thread compiles on one stream run in turn anyway, so they can share memory."""
    key = threading.get_ident(), torch.cuda.current_stream(device)
    return _shared.get(key) or _shared.setdefault(key, Gpu(device))
