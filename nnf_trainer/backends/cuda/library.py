"""Hands convolutions, attention and large matmuls to cuDNN, flash attention and cuBLAS, through ATen.

Each function here returns new tensors, in the layout that its library computes them in.
"""

import math
from collections.abc import Collection

import torch

from ...graph.attention import Attention
from ...graph.ir import Graph, Node, Rewrite, Shape, toposort
from ...graph.op_table import ATTENTIONS, CONVOLUTIONS
from ...graph.scan import Scan
from ...schedule.limits import has_dead_rows
from ..aten_calls import (
    addmm,
    conv,
    conv_input_grad,
    conv_weight_grad,
    for_biased,
    for_convolution,
    for_matmul,
    matmul,
)
from .attention import as_call, attention, attention_grad

FUNCTIONS = (matmul, addmm, conv, conv_input_grad, conv_weight_grad, attention, attention_grad)
TAKE_OUT = (matmul, addmm)  # these can also write to memory that they are given


def size_and_depth(matmul_node: Node) -> Shape:
    """Identifies a matmul, even after simplification. Their product is its number of multiplications."""
    return matmul_node.size, matmul_node.inputs[0].shape[-1]


def products_from(graph: Graph, origins: Collection[str]) -> set[Shape]:
    """The size and depth of each float32 matmul, in loops too, that only these modules make."""
    nodes = toposort(graph.roots)
    for node in nodes:
        nodes += toposort(Scan.of(node).body.results) if node.op == "scan" else []
    products = [x for x in nodes if x.op == "matmul" and x.inputs[0].dtype == torch.float32]
    others = {size_and_depth(x) for x in products if x.origin not in origins}
    return set(map(size_and_depth, products)) - others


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


def library_calls(
    graph: Graph,
    largest_matmul: int,
    fused_attention: bool,
    wavefront: bool,
    streams: Collection[int],
    tf32_origins: Collection[str],
    skips_rows: bool,
) -> Rewrite:
    """Matmuls of up to `largest_matmul` multiplications stay ours, as do those that a wavefront needs.

    So do the float32 ones from `tf32_origins`, since torch has no TF32 for one call of cuBLAS alone. And with
    `skips_rows`, so do those that can stop at a count, which the host would have to wait for to tell cuBLAS.

    Attention whose dropout has one of `streams` goes to the library in any case, so all plans draw alike.
    """
    in_wavefronts = _between_loops(graph) if wavefront else set()
    differentiates_attention = any(node.op == "attention_grad" for node in toposort(graph.roots))

    def is_large(product: Node) -> bool:
        sizes = size_and_depth(product)
        is_tf32 = product.dtype == torch.float32 and product.origin in tf32_origins
        return math.prod(sizes) > largest_matmul and sizes not in in_wavefronts and not is_tf32

    def replace(node: Node) -> Node | None:
        if node.size == 0 or any(x.size == 0 for x in node.inputs):
            return None
        if node.op == "biased":
            return for_biased(node, replace)
        if node.op in CONVOLUTIONS:
            return for_convolution(node)
        if node.op in ATTENTIONS:
            is_wanted = fused_attention or Attention.of(node).kept
            return as_call(node, differentiates_attention, streams) if is_wanted else None
        if node.op == "matmul" and is_large(node) and not (skips_rows and has_dead_rows(node)):
            return for_matmul(node)
        return None

    return replace
