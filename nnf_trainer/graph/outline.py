"""What the caller of a program needs to know of its graph. It is plain data, so it can be cached."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from . import ops
from .attention import Attention
from .ir import HALVES, Graph, Node, behind_views, toposort
from .liveness.masks import differing
from .scan import Scan


@dataclass(frozen=True)
class Census:
    """How much a graph holds."""

    ops: tuple[str, ...]
    has_halves: bool
    distinct_nodes: int  # by op and shape, since like nodes share their code
    elements: int
    multiply_adds: int
    masked_multiply_adds: int  # those of matmuls and attention, outside loops, that stop at the live rows

    @staticmethod
    def of(graph: Graph) -> "Census":
        runs = _with_repeats(graph.roots, 1)
        return Census(
            ops=tuple(sorted({node.op for node, _ in runs})),
            has_halves=any(node.dtype in HALVES for node, _ in runs),
            distinct_nodes=len({(node.op, node.shape) for node, _ in runs}),
            elements=sum(node.size * repeats for node, repeats in runs),
            multiply_adds=sum(_multiply_adds(node) * repeats for node, repeats in runs),
            masked_multiply_adds=sum(
                _multiply_adds(node) for node, repeats in runs if repeats == 1 and _skips_rows(node)
            ),
        )


def _with_repeats(roots: Any, repeats: int) -> list[tuple[Node, int]]:
    """Every node, in scans too, and how often a step computes it."""
    runs = []
    for node in toposort(roots):
        runs.append((node, repeats))
        if node.op == "scan":
            scan = Scan.of(node)
            runs += _with_repeats(scan.body.results, repeats * scan.length)
    return runs


def _skips_rows(node: Node) -> bool:
    if node.op == "attention":
        return Attention.of(node).live is not None
    return node.op == "matmul" and any(map(_has_masked_rows, node.inputs))


def _has_masked_rows(x: Node) -> bool:
    source = behind_views(x)
    if source.op in ("cast", "autocast"):
        return _has_masked_rows(source.inputs[0])
    masks = differing(source, 0)
    return bool(masks) and all(mask.dims and math.prod(mask.dims[0]) == source.size for mask in masks)


def _multiply_adds(node: Node) -> int:
    if node.op == "matmul":
        return node.size * node.inputs[0].shape[-1]
    if node.op == "attention":
        q, k = node.inputs[:2]
        return 3 * (q.size + node.size) * k.shape[-2]  # with its gradients
    if node.op == "conv":
        weight = node.inputs[1]
        return 3 * node.size * weight.size // max(1, weight.shape[0])  # with its two gradients
    return 0


@dataclass(frozen=True)
class Outline:
    inputs: dict[str, Node]
    outputs: tuple[str, ...]
    updates: dict[str, Node]  # those of the inputs that the program writes
    census: Census

    @staticmethod
    def of(graph: Graph) -> "Outline":
        updates = {name: graph.inputs[name] for name in graph.updates}
        return Outline(dict(graph.inputs), tuple(graph.outputs), updates, Census.of(graph))

    def to_json(self) -> Any:
        inputs = {name: [node.shape, dtype_name(node.dtype)] for name, node in self.inputs.items()}
        return [inputs, self.outputs, list(self.updates), vars(self.census)]

    @staticmethod
    def from_json(data: Any) -> "Outline":
        types, outputs, updates, census = data
        inputs = {
            name: ops.placeholder(name, shape, getattr(torch, dtype))
            for name, (shape, dtype) in types.items()
        }
        census = Census(**census | {"ops": tuple(census["ops"])})
        return Outline(inputs, tuple(outputs), {name: inputs[name] for name in updates}, census)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
