"""The pretend driver's counters and switches."""

import collections
import contextlib
import ctypes
import itertools
import os

import torch

FOLDER = os.environ["PRETEND_GPU"]  # of the two libraries
COUNTERS = (
    "waits",  # of the host, for all that a stream has been given
    "event waits",  # which leave the device whatever was queued later
    "kernels",
    "Triton kernels",
    "copies",
    "copied bytes",
    "replays",
    "captures",
    "assertions",  # on a GPU, one of these leaves the process unusable
)

_library = ctypes.CDLL(f"{FOLDER}/libcuda.so.1")
_library.pretend_refuse_in_capture.restype = ctypes.c_bool
_counts = (ctypes.c_long * len(COUNTERS)).in_dll(_library, "pretend_counts")
_skips_values = ctypes.c_bool.in_dll(_library, "pretend_skips_values")
_captured, _numbers = {}, itertools.count()
_errors = []


@contextlib.contextmanager
def counting():
    """Gives the counts of what happens inside, once it has ended."""
    counts, before = collections.Counter(), list(_counts)
    try:
        yield counts
    finally:
        counts.update({name: now - then for name, now, then in zip(COUNTERS, _counts, before)})


@contextlib.contextmanager
def skipping_values():
    """Inside, nothing is computed and every read gives zeros. So a model of any size takes only seconds."""
    before, _skips_values.value = _skips_values.value, True
    try:
        yield
    finally:
        _skips_values.value = before


def skips_values():
    return _skips_values.value


def _stream():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def count(name):
    _library.pretend_count(_stream(), COUNTERS.index(name))


def refuse_in_capture(cause):
    if _library.pretend_refuse_in_capture(cause.encode()):
        raise RuntimeError(f"{cause} is not permitted during capture")


def on_host(x):
    """A CPU tensor over the same memory. Like a CUDA graph, it does not keep that memory allocated."""
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype, device="cpu")
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    memory = (ctypes.c_char * (span * x.element_size())).from_address(x.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride())


@contextlib.contextmanager
def unobserved():
    """Hides work on the host from autograd, from autocast and from every mode."""
    with (
        torch._C.DisableTorchFunction(),
        torch.utils._python_dispatch._disable_current_modes(),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
    ):
        yield


def enqueue(work):
    """Calls `work` now, or at each replay if the current stream is being captured."""
    if torch.cuda.is_current_stream_capturing():
        _captured[number := next(_numbers)] = work
        _library.pretend_call(_stream(), _replay, ctypes.c_long(number))
    else:
        with unobserved():
            work()


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def _replay(number):
    try:
        with unobserved():
            _captured[number]()
    except BaseException as error:  # which cannot pass through the driver
        _errors.append(error)


def raise_errors_of_replays():
    if _errors:
        first, _errors[:] = _errors[0], []
        raise first
