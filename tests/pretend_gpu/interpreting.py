"""Runs a Triton kernel on CPU tensors, under Triton's interpreter.

The interpreter runs programs one after another, which hides races, so every address that a launch touches is
recorded and checked. Nothing here sets TRITON_INTERPRET, and every patch ends with its launch.
"""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import core  # noqa: F401  (the interpreter patches the modules that it finds here)
from triton.language.extra import libdevice
from triton.runtime import interpreter


def interpret(kernel, programs, arguments):
    log = _AccessLog()
    with _interpreting(log):
        values = [interpreter._implicit_cvt(x) for x in arguments]
        interpreter.interpreter_builder.set_grid_dim(programs, 1, 1)
        for log.program in range(programs):
            interpreter.interpreter_builder.set_grid_idx(log.program, 0, 0)
            kernel.fn(*values)
    log.check(arguments[1:])


class _AccessLog:
    """Which program touched which addresses, and between which of its barriers."""

    def __init__(self):
        self.program = self.barriers = 0
        self._accesses = {"load": [], "store": [], "atomic": []}

    def record(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        self._accesses[kind].append((addresses.astype(np.int64), self.program, self.barriers))

    def _table(self, kind):
        entries = self._accesses[kind] or [(np.zeros(0, np.int64), 0, 0)]
        addresses, programs, barriers = zip(*entries)
        counts = [len(x) for x in addresses]
        return np.concatenate(addresses), np.repeat(programs, counts), np.repeat(barriers, counts)

    def check(self, tensors):
        loads, stores, atomics = map(self._table, self._accesses)
        touched = np.concatenate([loads[0], stores[0], atomics[0]])
        starts, stops = (np.sort([x.data_ptr() + end * x.nbytes for x in tensors]) for end in (0, 1))
        inside = np.searchsorted(starts, touched, "right") > np.searchsorted(stops, touched, "right")
        assert inside.all(), "a kernel leaves its buffers"
        assert not np.isin(atomics[0], np.concatenate([loads[0], stores[0]])).any(), "an atomic races"
        both = [np.concatenate(pair) for pair in zip(loads, stores)]
        is_store = np.arange(len(both[0])) >= len(loads[0])
        contested = np.isin(both[0], stores[0])
        address, program, barrier, is_store = (x[contested] for x in (*both, is_store))
        order = np.lexsort((is_store, barrier, address))
        address, program, barrier, is_store = (x[order] for x in (address, program, barrier, is_store))
        same = address[1:] == address[:-1]
        assert not (same & (program[1:] != program[:-1])).any(), "two programs of one launch race"
        unordered = same & (barrier[1:] == barrier[:-1]) & is_store[1:]
        assert not unordered.any(), "the threads of one program race"


def _from_torch(function):
    def apply(*operands):
        largest = max(operands, key=lambda x: (len(x.shape), x.handle.data.size))
        result = function(*(torch.tensor(x.handle.data) for x in operands)).numpy()
        shape = list(result.shape) if largest.shape else []
        return tl.tensor(
            interpreter.TensorHandle(result, largest.dtype),
            tl.block_type(largest.dtype, shape) if shape else largest.dtype,
        )

    return apply


_NAMES = ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "floor", "pow", "fmod")
_LIBDEVICE = {name: _from_torch(getattr(torch, name)) for name in _NAMES} | {"rint": _from_torch(torch.round)}


def _halving_reduce(self, operands):
    """The interpreter's own reduction with a custom function takes one element at a time."""
    (x,) = operands
    while x.handle.data.shape[self.axis] > 1:
        x = self.combine_fn.fn(
            *(self.to_tensor(half, x.dtype) for half in np.split(x.handle.data, 2, self.axis))
        )
    return self.to_tensor(x.handle.data.squeeze(self.axis), x.dtype)


def _widened(handle):
    """The interpreter holds bfloat16 as raw bits, which it truncates to and multiplies as integers."""
    if handle.dtype != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cut_to_tf32(handle):
    """Tensor cores ignore the last 13 bits of a float32."""
    if handle.dtype != tl.float32:
        return handle
    return interpreter.TensorHandle((handle.data.view(np.int32) & -0x2000).view(np.float32), tl.float32)


def _builder_patches(log):
    builder = interpreter.interpreter_builder
    load, store, atomic = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw
    cast, dot = builder.cast_impl, builder.create_dot

    def create_masked_load(pointers, mask, *rest):
        log.record("load", pointers, mask)
        return load(pointers, mask, *rest)

    def create_masked_store(pointers, value, mask, *rest):
        log.record("store", pointers, mask)
        return store(pointers, value, mask, *rest)

    def create_atomic_rmw(op, pointers, value, mask, *rest):
        log.record("atomic", pointers, mask)
        return atomic(op, pointers, value, mask, *rest)

    def create_barrier():
        log.barriers += 1

    def cast_impl(source, target):
        if target.scalar != tl.bfloat16:
            return cast(_widened(source), target)
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    def create_splat(block, scalar):  # the interpreter gives a comparison the type of its operands
        dtype = tl.int1 if scalar.data.dtype == bool else scalar.dtype.scalar
        return interpreter.TensorHandle(np.full(block.shape, scalar.data), dtype)

    def create_dot(a, b, total, precision, *rest):
        if precision.name == "TF32":
            a, b = _cut_to_tf32(a), _cut_to_tf32(b)
        return dot(_widened(a), _widened(b), total, precision, *rest)

    patches = (
        create_masked_load,
        create_masked_store,
        create_atomic_rmw,
        create_barrier,
        cast_impl,
        create_splat,
        create_dot,
    )
    quick = dataclasses.replace(builder.options, sanitize_overflow=False)  # only debug builds assert on that
    return {"options": quick, **{patch.__name__: patch for patch in patches}}


@contextlib.contextmanager
def _interpreting(log):
    with (
        triton.knobs.runtime.scope(),
        mock.patch.multiple(libdevice, **_LIBDEVICE),
        mock.patch.multiple(interpreter.interpreter_builder, **_builder_patches(log)),
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", _halving_reduce),
        mock.patch.object(triton.JITFunction, "__call__", lambda self, *a, **k: self.fn(*a, **k)),
        np.errstate(all="ignore"),
    ):
        triton.knobs.runtime.interpret = True
        language = interpreter._patch_lang(_interpreting.__wrapped__)
        language.set_attr(tl.tensor, "__index__", lambda x: x.handle.data.item())  # for Triton 3.6
        try:
            yield
        finally:
            language.restore()
