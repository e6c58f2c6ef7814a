"""Fake tensors: they have shapes, strides and devices, but no data."""

import contextlib
import itertools
import logging
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...graph.ir import Shape
from ...onnx_io.torch_calls import Args, Kwargs, is_random, mapped, seedable
from ...support import trees
from ...support.private.dispatch import (
    NEEDS_VALUES,
    NO_FAKE_KERNEL,
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    fake_log,
    fake_mode,
    schema,
    without_dispatch,
    without_function_modes,
)

# They share memory with their operand, though their schemas do not say so.
_UNMARKED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")
# Their fake kernels give a wrong shape for some operands, such as one with no batch axis.
_WRONG_FAKES = ("aten::multilabel_margin_loss_forward",)
# Torch's fake kernels are Python, and take milliseconds. On small operands the real kernel is quicker, for
# views, for pointwise operators and for these, whose results are no larger than their operands.
_QUICK = re.compile(
    r"aten::(native_(batch|layer|group)_norm|_(log_)?softmax|nll_loss_forward|mse_loss|sum|mean"
    r"|hard(swish|sigmoid)(_backward)?)"
)
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")
_SMALL, _SMALL_PRODUCT = 1 << 19, 1 << 17  # elements


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill one block of memory, each in a place of its own."""
        if 0 in self.shape:
            return True
        step = 1
        for axis in reversed(memory_order(self.strides)):
            if self.shape[axis] > 1 and self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return True

    @property
    def span(self) -> range:
        """The bytes of the storage from the first element to the last."""
        if 0 in self.shape:
            return range(0)
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return range(self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize)

    def steps_like(self, other: "Layout") -> bool:
        """Whether another layout of this shape has the same strides, on the axes where they mean anything."""
        return all(a == b for size, a, b in zip(self.shape, self.strides, other.strides) if size > 1)

    @property
    def may_overlap(self) -> bool:
        """Whether two elements may have one address, as after `expand` or `unfold`."""
        reach = 0  # of the faster axes, from their first element to their last
        for axis in reversed(memory_order(self.strides)):
            if self.shape[axis] > 1 and self.strides[axis] <= reach:
                return 0 not in self.shape
            reach += (self.shape[axis] - 1) * self.strides[axis]
        return False


class _Result(NamedTuple):
    layout: Layout
    device: torch.device


def intersect(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes, from the slowest to the fastest."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def is_view(op: OpOverload) -> bool:
    return op.is_view or schema(op).name in _UNMARKED_VIEWS


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Inside, no mode sees what is called."""
    with without_dispatch(), without_function_modes():
        yield


class Intercepting(TorchDispatchMode):
    """Calls `handler(op, args, kwargs)` in place of each operator."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(op, args, kwargs or {})


class Fakes:
    """Makes fake tensors, and asks torch what an operator would return."""

    def __init__(self) -> None:
        self.mode = fake_mode()
        self._answers: dict[Hashable, tuple[list[Any], trees.Structure]] = {}

    def new(
        self, shape: Shape, dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
    ) -> Tensor:
        with unseen():
            if strides is None:
                meta = torch.empty(shape, dtype=dtype, device="meta")
            else:
                meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return FakeTensor(self.mode, meta, device)

    def view(self, fake: Tensor, layout: Layout) -> Tensor:
        """Another fake over the same storage."""
        with unseen():
            meta = torch.empty(0, dtype=layout.dtype, device="meta")
            meta.set_(fake.untyped_storage(), layout.offset, layout.shape, layout.strides)
            return FakeTensor(self.mode, meta, fake.device)

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Runs torch's fake kernel."""

        def quiet(record: logging.LogRecord) -> bool:
            return False

        fake_log.addFilter(quiet)  # torch logs the traceback of each error that it raises
        try:
            with self.mode:
                return op(*args, **kwargs)
        except NO_FAKE_KERNEL:
            raise UnsupportedError(f"{op} has no fake kernel to give the shapes of its results") from None
        finally:
            fake_log.removeFilter(quiet)

    def _ask(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Runs the fake kernel, or the real one on zeros if the fake one is missing, wrong or too strict."""
        if schema(op).name in _WRONG_FAKES:
            return _run_on_zeros(op, args, kwargs)
        if _is_quicker_for_real(op, trees.tensors_in((args, kwargs))):
            with contextlib.suppress(Exception), unseen():  # zeros may be at fault, as in a division
                return _run_on_zeros(op, args, kwargs)
        try:
            return self.run(op, args, kwargs)
        except NEEDS_VALUES:
            raise
        except RuntimeError:
            if not _can_run_on_zeros(op):
                raise
        return _run_on_zeros(op, args, kwargs)

    def results(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """What an operator that writes nothing returns. Unless it is a view, that shares no memory.

        Answers are remembered: a loop over time asks the same few questions, and torch is slow to answer.
        """
        key = (op, _key(args), _key(list(kwargs.items())), torch.get_default_dtype())
        if key not in self._answers:
            leaves, structure = trees.flatten(self._ask(op, args, kwargs))
            self._answers[key] = [_described(x) if isinstance(x, Tensor) else x for x in leaves], structure
        leaves, structure = self._answers[key]

        def made(result: _Result) -> Tensor:
            if is_view(op):
                return self.view(args[0], result.layout)
            return self.new(result.layout.shape, result.layout.dtype, result.device, result.layout.strides)

        return trees.unflatten(structure, [made(x) if isinstance(x, _Result) else x for x in leaves])


def _is_quicker_for_real(op: OpOverload, operands: Sequence[Tensor]) -> bool:
    name = schema(op).name
    if not operands or not _can_run_on_zeros(op) or any(x.device.type != "cpu" for x in operands):
        return False
    if any(max(x.numel(), x.untyped_storage().nbytes() // x.element_size()) > _SMALL for x in operands):
        return False
    if is_view(op) or _QUICK.fullmatch(name):
        return True
    broadcast = math.prod(map(max, itertools.zip_longest(*(x.shape[::-1] for x in operands), fillvalue=1)))
    if name in _PRODUCTS:  # which in half precision may have no quick kernel
        return broadcast <= _SMALL_PRODUCT and operands[0].element_size() >= 4
    return broadcast <= _SMALL and torch.Tag.pointwise in op.tags


def _can_run_on_zeros(op: OpOverload) -> bool:
    """Whether that would give the right shapes, and have no other effect."""
    if is_random(op) and seedable(op) is None:
        return False
    gives_tensors = all("Tensor" in str(result.type) for result in schema(op).returns)
    return op.namespace == "aten" and gives_tensors and torch.Tag.dynamic_output_shape not in op.tags


def _run_on_zeros(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = mapped(_zeros_like, Tensor, (args, kwargs))
    if not is_random(op):
        return op(*args, **kwargs)
    tensors = trees.tensors_in(args)
    device = tensors[0].device if tensors else kwargs.get("device") or "cpu"
    sampler: Any = seedable(op)
    return sampler(*args, **{**kwargs, "generator": torch.Generator(device)})  # torch's own must not advance


def _zeros_like(fake: Tensor) -> Tensor:
    size = fake.untyped_storage().nbytes() // fake.element_size()
    memory = torch.zeros(size, dtype=fake.dtype, device=fake.device)
    return memory.as_strided(fake.shape, fake.stride(), fake.storage_offset())


def _described(fake: Tensor) -> _Result:
    if fake.layout != torch.strided or fake.is_quantized or fake.is_nested:
        raise UnsupportedError("a sparse, nested or quantized tensor is made")
    return _Result(Layout.of(fake), fake.device)


def _key(argument: Any) -> tuple[Any, ...]:
    if isinstance(argument, Tensor):
        return Layout.of(argument), argument.device
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    return type(argument), argument
