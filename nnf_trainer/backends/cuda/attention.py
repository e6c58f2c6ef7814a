"""Hands attention to torch's fused kernels, which never store the scores.

With dropout, such a kernel draws from torch's CUDA generator, and not what the graph says. So it serves only
where no part of the graph has to repeat those draws, and runs without dropout whenever its results are
compared. Two programs can share such draws, by seeding the generator alike.
"""

import math
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...errors import UnsupportedError
from ...graph import ops
from ...graph.attention import FEWEST_DRAWN_BY_LIBRARY, OF_BIAS, Attention
from ...graph.ir import Graph, Node, Shape, Slot, toposort, users_of
from ...graph.op_table import ATTENTIONS
from ...graph.randomness import RandomMask
from ..aten_calls import library_call
from ..base import Options
from .anchoring import ALIGNMENT

_HEAD_ALIGNMENT = 8  # the fused kernels take no other head size
# Torch may reuse cuDNN's backward plan for a later call whose cotangent has other strides. Ours need not be
# eager's, so a plan that either had made would give the other wrong gradients. And with a mask
# whose length is 64 modulo 128, as a range may make it, cuDNN can give NaN.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The result and the operands of each attention whose gradient is still to come, by its receipt's memory.
_recorded: weakref.WeakKeyDictionary[Any, tuple[Tensor, list[Tensor]]] = weakref.WeakKeyDictionary()
_generator_in_use = threading.Lock()
_drops = ContextVar("drops", default=True)
_shared_seed: ContextVar[int | None] = ContextVar("shared_seed", default=None)


@contextmanager
def without_dropout() -> Iterator[None]:
    token = _drops.set(False)
    try:
        yield
    finally:
        _drops.reset(token)


@contextmanager
def drawing_from(seed: Tensor) -> Iterator[None]:
    """Inside, each stream's dropout follows from this seed, which is on the host."""
    token = _shared_seed.set(hash(tuple(seed.tolist())))
    try:
        yield
    finally:
        _shared_seed.reset(token)


@contextmanager
def _seeded(device: torch.device, stream: int | None) -> Iterator[None]:
    generator, seed = torch.cuda.default_generators[device.index], _shared_seed.get()
    if seed is None or stream is None:
        yield
        return
    with _generator_in_use:
        state = generator.get_state()
        generator.manual_seed(hash((seed, stream)))
        try:
            yield
        finally:
            generator.set_state(state)


def _fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _with_aligned_rows(x: Tensor) -> Tensor:
    """Torch picks a fused kernel without a look at addresses or strides, and the kernel then refuses."""
    steps = [stride * x.element_size() for stride in x.stride()[:-1]]
    fits = x.stride(-1) == 1 and all(n and n % ALIGNMENT == 0 for n in (x.data_ptr(), *steps))
    return x if fits else _fresh(x)


def attention(
    operands: Sequence[Tensor], scale: float, causal: bool, records: bool, dropout: float, stream: int | None
) -> list[Tensor]:
    """The result, and a receipt for `attention_grad`. `stream` is that of the dropout.

    Autograd keeps whatever the kernel that torch picks saves for its gradient, as long as the receipt lives.
    """
    records |= stream is not None  # torch's choice of a kernel, and so its draws, may depend on this
    # With `.data`, autograd does not take a write elsewhere in the arena for a change to an operand.
    q, k, v = leaves = [_with_aligned_rows(x).data.requires_grad_(records) for x in operands[:3]]
    bias = operands[3].data if len(operands) > 3 else None
    if bias is not None and (bias.data_ptr() % ALIGNMENT or bias.stride(-1) != 1):  # torch pads its rows
        bias = _fresh(bias)
    with torch.set_grad_enabled(records), sdpa_kernel(_WITHOUT_CUDNN), _seeded(q.device, stream):
        result = F.scaled_dot_product_attention(q, k, v, bias, dropout * _drops.get(), causal, scale=scale)
    receipt = result.new_empty(())
    _recorded[receipt.untyped_storage()] = result, leaves
    return [result.data.transpose(1, 2), receipt]


def attention_grad(g: Tensor, receipt: Tensor) -> list[Tensor]:
    result, leaves = _recorded[receipt.untyped_storage()]
    gradients = torch.autograd.grad(result, leaves, _with_aligned_rows(g), retain_graph=True)
    return [x.transpose(1, 2) for x in gradients]


def _suits_kernels(node: Node) -> bool:
    a = Attention.of(node)
    heads_are_aligned = all(x.shape[-1] % _HEAD_ALIGNMENT == 0 for x in (a.q, a.v))
    if not a.fused or a.counted or a.q.rank != 4 or not heads_are_aligned or a.q.dtype == torch.float64:
        return False
    # They give no gradient for a bias, and take none that has another dtype or joins a causal mask.
    return not a.bias or not (node.attrs.get("of") == OF_BIAS or a.causal or a.bias.dtype != a.q.dtype)


def library_streams(graph: Graph, options: Options) -> frozenset[int]:
    """The streams of the dropouts that the kernels take over."""
    if not options.shared_streams:
        return frozenset(drawable_masks(graph) if options.may_draw else ())
    streams = options.shared_streams.intersection(x.stream for x in _random_masks(graph))
    if not streams.issubset(drawable_masks(graph)):
        raise UnsupportedError("a gradient needs the mask of an attention's dropout, which was never stored")
    return streams


def _random_masks(graph: Graph) -> Iterator[RandomMask]:
    return filter(None, (RandomMask.of(x) for x in toposort(graph.roots) if x.dtype == torch.bool))


def seed_of(graph: Graph) -> str:
    """The input from which a graph that draws does so."""
    key = next(_random_masks(graph)).first_key
    return next(x.attrs["name"] for x in toposort([key]) if x.op == "input")


def drawable_masks(graph: Graph) -> dict[int, Node]:
    """By stream, the masks that nothing needs but attention which suits the kernels."""
    nodes, roots = toposort(graph.roots), set(graph.roots)
    users, found = users_of(nodes), {}
    for node in nodes:
        if node.op not in ATTENTIONS or not (a := Attention.of(node)).kept:
            continue
        draws, other_mask = a.kept_apart()
        is_large = math.prod(a.scores_shape) >= FEWEST_DRAWN_BY_LIBRARY
        is_private = a.kept not in roots and all(
            x.op in ATTENTIONS and Attention.of(x) == a and _suits_kernels(x) for x in users[a.kept]
        )
        if draws and not other_mask and is_large and is_private:
            found[draws.stream] = a.kept
    return found


def as_call(node: Node, records: bool, streams: Collection[int]) -> Node | None:
    """`records` says whether a gradient may follow, and `streams` are the `library_streams`."""
    a = Attention.of(node)
    draws = a.kept_apart()[0] if streams else None
    stream = draws.stream if draws else None
    if not _suits_kernels(node) or (a.kept and stream not in streams):
        return None
    operands = (a.q, a.k, a.v, *([a.bias] if a.bias else []))

    def heads_inside(x: Node) -> Node:
        return ops.move_axis(x, 1, 2)

    def where_live(x: Node) -> Node:
        return ops.where(a.live, x, 0) if a.live else x

    # Nodes are interned, so a gradient finds the forward pass's own call here.
    shapes: list[Shape] = [heads_inside(a.node()).shape, ()]
    slots = tuple(map(Slot, range(len(operands))))
    options = a.scale, a.causal, records, 1 - 1 / a.gain, stream
    y, receipt = library_call(attention, operands, shapes, slots, *options)
    if node.op == "attention":
        return where_live(heads_inside(y))
    # The operands are inputs only so that their memory, which autograd points at, is not reused before.
    inputs = [where_live(node.inputs[0]), receipt, *operands]
    shapes = [heads_inside(x).shape for x in operands[:3]]
    return heads_inside(library_call(attention_grad, inputs, shapes, Slot(0), Slot(1))[node.attrs["of"]])
