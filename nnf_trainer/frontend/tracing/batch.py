"""The tensors of a batch, and the fake tensors that the objective gets in their place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...onnx_io import values
from ...onnx_io.values import Value
from ...support.private.objects import pass_for_parameter
from ..scalars.preview import Preview
from .aliasing import UNFOLLOWED_VIEW, Memory, Storage
from .captures import require_plain
from .fakes import Layout
from .strides import StrideUses

_REAL_CLASS = "nnf_trainer_class"  # an attribute of the fake of each tensor of the batch


@dataclass(frozen=True)
class FedTensor:
    """A tensor of the batch that has become an input of the model."""

    input: Value
    fake: Tensor
    storage: Storage  # the one that `fake` began with
    strides: tuple[int, ...]  # those of the real tensor


def real_class(fake: Tensor) -> type:
    """The class that the tensor has in eager PyTorch."""
    return vars(fake).get(_REAL_CLASS, Tensor)


def padded(tensor: Tensor, capacities: Sequence[int]) -> Tensor:
    """A contiguous copy that has this shape. No result depends on what the padding holds."""
    after = [x for size, capacity in zip(tensor.shape, capacities) for x in (capacity - size, 0)]
    return torch.constant_pad_nd(tensor.detach(), after[::-1]).contiguous()


class FedTensors:
    def __init__(
        self, memory: Memory, strides: StrideUses, preview: Preview, device: torch.device | None
    ) -> None:
        """`device` is where the tensors are moved before the objective sees them, if anywhere."""
        self.inputs: dict[int, FedTensor] = {}  # by position among the leaves of the batch
        self._memory, self._strides, self._preview, self._device = memory, strides, preview, device

    def add(self, position: int, leaf: Tensor | numpy.ndarray, capacities: Sequence[int] = ()) -> Tensor:
        """A fake with the strides that eager PyTorch would see, once the leaf has been moved.

        With `capacities`, it stands for the leaf padded to that shape.
        """
        kind = type(leaf) if isinstance(leaf, Tensor) else Tensor
        if isinstance(leaf, numpy.ndarray):
            leaf = torch.from_numpy(numpy.empty_like(leaf))
        require_plain(leaf)
        if leaf.is_complex():
            raise UnsupportedError("a tensor of the batch is complex: pass torch.view_as_real of it")
        real, leaf = leaf, padded(leaf, capacities) if capacities else leaf
        device = self._device or leaf.device
        moved = leaf if leaf.device == device else torch.empty_like(leaf, device="meta")
        given = values.placeholder(leaf.shape, leaf.dtype)
        self._preview.give(given, leaf.detach)
        fake = self._memory.new(given, device, moved.stride())
        vars(fake)[_REAL_CLASS] = kind
        if issubclass(kind, torch.nn.Parameter):
            pass_for_parameter(fake)
        storage = self._memory.storage(fake)
        self.inputs[position] = FedTensor(given, fake, storage, real.stride())
        self._strides.add_leaf(position, storage)
        if real.is_leaf or Layout.of(fake).may_overlap:
            return fake.requires_grad_(real.requires_grad)
        source = self._memory.fakes.new(given.shape, given.dtype, device).requires_grad_()
        return fake.copy_(source)  # which gives it a history too, so that the objective may write to it

    def conflicts(self) -> Iterator[str]:
        """What the objective did to the batch that copying new values into it would not repeat."""
        for fed in self.inputs.values():
            if (fed.fake.shape, fed.fake.stride()) != (fed.storage.base.shape, fed.storage.base.strides):
                yield "it changes the shape or strides of a tensor of the batch in place"
            if fed.storage.outdated:
                yield f"it writes to the batch through {UNFOLLOWED_VIEW}"
            if fed.storage.writes and fed.storage.base.may_overlap:
                yield "it writes to a tensor of the batch whose elements share memory"
