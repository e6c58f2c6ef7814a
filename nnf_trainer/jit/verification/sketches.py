"""Count sketches: a few thousand numbers that stand for a large tensor in a comparison.

Each number is a sum of the tensor's elements, with random signs. That is linear, so the difference of two
sketches is the sketch of the difference, and it keeps a norm to within a few percent. An error in a single
element is kept exactly.
"""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

WIDTH = 1 << 12
LARGEST_KEPT = 1 << 14  # elements. A tensor with no more stands for itself
_ROWS = 64
_PIECE = _ROWS * WIDTH  # elements that are summed at a time


def sketch(tensor: Tensor) -> Tensor:
    """Of the elements in row-major order. A sparse tensor has the sketch of its dense form."""
    if tensor.numel() <= LARGEST_KEPT:
        return tensor.to_dense().clone()
    total = torch.zeros(WIDTH, dtype=torch.promote_types(tensor.dtype, torch.float32), device=tensor.device)
    most_rows = _ROWS if tensor.is_sparse else math.ceil(tensor.numel() / WIDTH)
    signs = _signs(0, _ROWS, WIDTH)[:most_rows].to(total)
    for number, piece in _sparse_pieces(tensor) if tensor.is_sparse else _pieces(tensor):
        rows = torch.constant_pad_nd(piece, (0, -len(piece) % WIDTH)).view(-1, WIDTH)
        total.addcmul_((rows * signs[: len(rows)]).sum(0), _signs(1 + number, WIDTH).to(total))
    return total


def _pieces(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    return enumerate(tensor.flatten().split(_PIECE))


def _sparse_pieces(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Those that have any entry, each made dense by itself."""
    tensor = tensor.coalesce()
    shape, values = tensor.shape, tensor.values().flatten()
    strides = [math.prod(shape[axis + 1 :]) for axis in range(tensor.sparse_dim())]
    starts = torch.stack([index * stride for index, stride in zip(tensor.indices(), strides)]).sum(0)
    places = (starts[:, None] + torch.arange(strides[-1], device=starts.device)).flatten()
    numbers, counts = (x.tolist() for x in (places // _PIECE).unique_consecutive(return_counts=True))
    for number, where, entries in zip(numbers, (places % _PIECE).split(counts), values.split(counts)):
        yield number, values.new_zeros(_PIECE).index_copy_(0, where, entries)


@functools.lru_cache
def _signs(seed: int, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
