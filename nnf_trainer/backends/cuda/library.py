"""Hands convolutions, attention and large matmuls to cuDNN, flash attention and cuBLAS, through ATen.

Each function here returns new tensors, in the layout that its library computes them in.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph import ops
from ...graph.attention import OF_BIAS, Attention
from ...graph.ir import Graph, Node, Rewrite, Shape, Slot, toposort
from ...graph.op_table import ATTENTIONS, CONVOLUTIONS
from ...graph.scan import Scan
from ..aten_calls import (
    addmm,
    conv,
    conv_input_grad,
    conv_weight_grad,
    for_biased,
    for_convolution,
    for_matmul,
    library_call,
    matmul,
)

ALIGNMENT = 16  # bytes, the widest load of a kernel
_HEAD_ALIGNMENT = 8  # the fused attention kernels take no other head size
# The result and the operands of each attention whose gradient is still to come, by its receipt's memory.
_recorded: weakref.WeakKeyDictionary[Any, tuple[Tensor, list[Tensor]]] = weakref.WeakKeyDictionary()


def _fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _with_aligned_rows(x: Tensor) -> Tensor:
    """Torch picks a fused kernel without a look at addresses or strides, and the kernel then refuses."""
    steps = [stride * x.element_size() for stride in x.stride()[:-1]]
    fits = x.stride(-1) == 1 and all(n and n % ALIGNMENT == 0 for n in (x.data_ptr(), *steps))
    return x if fits else _fresh(x)


def attention(operands: Sequence[Tensor], scale: float, causal: bool, records: bool) -> list[Tensor]:
    """The result, and a receipt for `attention_grad`.

    Autograd keeps whatever the kernel that torch picks saves for its gradient, as long as the receipt lives.
    """
    # With `.data`, autograd does not take a write elsewhere in the arena for a change to an operand.
    q, k, v = leaves = [_with_aligned_rows(x).data.requires_grad_(records) for x in operands[:3]]
    bias = operands[3].data if len(operands) > 3 else None
    if bias is not None and (bias.data_ptr() % ALIGNMENT or bias.stride(-1) != 1):  # torch pads its rows
        bias = _fresh(bias)
    with torch.set_grad_enabled(records):
        result = F.scaled_dot_product_attention(q, k, v, bias, scale=scale, is_causal=causal)
    receipt = result.new_empty(())
    _recorded[receipt.untyped_storage()] = result, leaves
    return [result.data.transpose(1, 2), receipt]


def attention_grad(g: Tensor, receipt: Tensor) -> list[Tensor]:
    result, leaves = _recorded[receipt.untyped_storage()]
    gradients = torch.autograd.grad(result, leaves, _with_aligned_rows(g), retain_graph=True)
    return [x.transpose(1, 2) for x in gradients]


FUNCTIONS = (matmul, addmm, conv, conv_input_grad, conv_weight_grad, attention, attention_grad)


def _attention(node: Node, records: bool) -> Node | None:
    a = Attention.of(node)
    q, k, v, bias = a.q, a.k, a.v, [a.bias] if a.bias else []
    which, causal = node.attrs.get("of"), a.causal
    if a.kept or a.live or a.counted:
        return None
    shapes_fit = q.rank == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]
    heads_are_aligned = all(x.shape[-1] % _HEAD_ALIGNMENT == 0 for x in (q, v))
    if not node.attrs["fused"] or not shapes_fit or not heads_are_aligned or q.dtype == torch.float64:
        return None
    # The kernels give no gradient for a bias, and take none that has another dtype or joins a causal mask.
    if which == OF_BIAS or any(causal or x.dtype != q.dtype for x in bias):
        return None
    operands = (q, k, v, *bias)

    def heads_inside(x: Node) -> Node:
        return ops.move_axis(x, 1, 2)

    # Nodes are interned, so a gradient finds the forward pass's own call here.
    batch, heads, length, _ = q.shape
    shapes: list[Shape] = [(batch, length, heads, v.shape[-1]), ()]
    slots = tuple(map(Slot, range(len(operands))))
    y, receipt = library_call(attention, operands, shapes, slots, node.attrs["scale"], causal, records)
    if which is None:
        return heads_inside(y)
    # The operands are inputs only so that their memory, which autograd points at, is not reused before.
    shapes = [heads_inside(x).shape for x in (q, k, v)]
    gradients = library_call(attention_grad, [node.inputs[0], receipt, *operands], shapes, Slot(0), Slot(1))
    return heads_inside(gradients[which])


def size_and_depth(matmul_node: Node) -> Shape:
    """Identifies a matmul, even after simplification. Their product is its number of multiplications."""
    return matmul_node.size, matmul_node.inputs[0].shape[-1]


def _between_loops(graph: Graph) -> set[Shape]:
    """The matmuls that carry one layer's sequence to the next, each as its size and depth."""
    nodes = toposort(graph.roots)
    # The length and direction of the nearest loops that lead to each node, and of those that it leads to.
    before: dict[Node, set[tuple[int, bool]]] = {}
    after: dict[Node, set[tuple[int, bool]]] = {node: set() for node in nodes}
    scans = {node: Scan.of(node) for node in nodes if node.op == "scan"}
    own = {node: {(scan.length, scan.reverse)} for node, scan in scans.items()}
    for node in nodes:
        before[node] = set().union(*(own.get(x, before[x]) for x in node.inputs))
    for node in reversed(nodes):
        for x in node.inputs:
            after[x] |= own.get(node, after[node])
    return {size_and_depth(node) for node in nodes if node.op == "matmul" and before[node] & after[node]}


def library_calls(graph: Graph, largest_matmul: int, fused_attention: bool, wavefront: bool) -> Rewrite:
    """Matmuls of up to `largest_matmul` multiplications stay ours, as do those that a wavefront needs."""
    in_wavefronts = _between_loops(graph) if wavefront else set()
    differentiates_attention = any(node.op == "attention_grad" for node in toposort(graph.roots))

    def is_large(product: Node) -> bool:
        sizes = size_and_depth(product)
        return math.prod(sizes) > largest_matmul and sizes not in in_wavefronts

    def replace(node: Node) -> Node | None:
        if node.size == 0 or any(x.size == 0 for x in node.inputs):
            return None
        if node.op == "biased":
            return for_biased(node, replace)
        if node.op in CONVOLUTIONS:
            return for_convolution(node)
        if node.op in ATTENTIONS:
            return _attention(node, differentiates_attention) if fused_attention else None
        if node.op == "matmul" and is_large(node):
            return for_matmul(node)
        return None

    return replace
