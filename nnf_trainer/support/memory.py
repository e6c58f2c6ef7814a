"""Ways to work on a job's large tensors without raising its peak memory, or waiting for new pages."""

import contextlib
import ctypes
import errno
import mmap
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

_LARGE = 1 << 18  # bytes of one tensor
ALWAYS_MAPPED = 1 << 25  # bytes. For so many, glibc takes new pages from the system every time
_WORTH_A_FILE = 1 << 23  # bytes of all the large ones


def can_be_borrowed(tensor: Tensor) -> bool:
    """Whether to overwrite a tensor that is `set_aside`, rather than to work on a copy of it.

    Shared memory has users in other processes, and memory that torch did not allocate may be read-only.
    """
    is_private = tensor.untyped_storage().resizable() and not (tensor.is_cpu and tensor.is_shared())
    return tensor.nbytes >= _LARGE and is_private and _is_dense(tensor)


@contextlib.contextmanager
def set_aside(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Saves the tensors' values, and afterwards writes them back to the same memory, unseen by autograd.

    The values of large tensors wait on the host if they are from a GPU, and otherwise in a temporary file.
    Zeros, such as an optimizer's first moments, need no saving.
    """
    memories = [tensor.data for tensor in tensors]
    large = [x for x in memories if x.is_cpu and x.nbytes >= _LARGE and _is_dense(x)]
    zeros = {id(x) for x in large if not np.frombuffer(_bytes_of(x), np.bool_).any()}
    large = [x for x in large if id(x) not in zeros]
    with contextlib.ExitStack() as restoring:
        is_filed = sum(x.nbytes for x in large) >= _WORTH_A_FILE and _file(large, restoring)
        filed = set(map(id, large)) if is_filed else set()
        for memory in memories:
            if id(memory) in zeros:
                restoring.callback(memory.zero_)
            elif id(memory) not in filed:
                saved = memory.to("cpu", copy=True) if memory.nbytes >= _LARGE else memory.clone()
                restoring.callback(memory.copy_, saved)
        yield


def _file(tensors: Sequence[Tensor], restoring: contextlib.ExitStack) -> bool:
    """Writes them to a file, which `restoring` will read back. False if there is no room for one."""
    try:
        with contextlib.ExitStack() as closing:
            file = closing.enter_context(tempfile.TemporaryFile())
            file.writelines(map(_bytes_of, tensors))
            file.flush()
            restoring.push(closing.pop_all())
    except OSError:
        return False
    restoring.callback(_read_back, file, tensors)
    return True


def _read_back(file: IO[bytes], tensors: Sequence[Tensor]) -> None:
    file.seek(0)
    for tensor in tensors:
        file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]


def _bytes_of(tensor: Tensor) -> Any:
    """A buffer over the tensor's memory. One from NumPy would leave its storage unable to be resized."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def in_huge_pages(fresh: Tensor) -> Tensor:
    """Asks Linux to back a large, new tensor by huge pages. Touching it then takes far less time."""
    if fresh.is_cpu and fresh.nbytes >= ALWAYS_MAPPED:
        start = fresh.data_ptr() - fresh.data_ptr() % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(fresh.nbytes), mmap.MADV_HUGEPAGE)
    return fresh


def trim_heap() -> None:
    """Has glibc give freed memory back. It otherwise keeps that for reuse, which an arena cannot make."""
    trim: Callable[[int], int] | None = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


def is_exhausted(error: BaseException) -> bool:
    """Whether an error says that memory ran out. Torch's CPU allocator has no class for that."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
