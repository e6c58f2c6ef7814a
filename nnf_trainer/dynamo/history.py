"""What the autograd graph that eager PyTorch builds for a piece looks like from outside."""

import collections
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..frontend.autograd.saved_tensors import ancestors, slots_of
from ..support import trees
from ..support.private.dispatch import storage_id
from .wiring import memory_of

# The autograd nodes whose gradients take what they saved as an operand, just as ours do.
_DIRECT_READERS = re.compile(
    r"(Mm|Addmm|Bmm|Baddbmm|Convolution|Mul|Where|MaskedFill|ScaledDotProduct\w+|(Native|Cudnn)\w+Norm)"
    r"Backward0"
)


class EagerSave(NamedTuple):
    """A tensor that the caller holds, and whose memory eager PyTorch saves for the backward pass."""

    role: Literal["argument", "written argument", "output"]
    position: int
    as_itself: bool  # and not as a view, which stays with the old memory if it gets another `.data`
    readers: frozenset[int]  # the outputs whose backward passes read it
    is_read_directly: bool

    def among(self, args: Sequence[Any], outputs: Sequence[Tensor]) -> Tensor:
        return (outputs if self.role == "output" else args)[self.position]


def eager_saves(args: Sequence[Any], results: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[EagerSave]:
    """Among `args` and `results`, for the gradients of `outputs`."""
    graphs = [set(ancestors(x.grad_fn)) for x in outputs]
    by_identity, by_memory = collections.defaultdict(set), collections.defaultdict(set)  # the saving nodes
    for node in set().union(*graphs):
        for tensor in trees.tensors_in([x.data for x in slots_of(node) if not x.unpack_hook]):
            by_identity[id(tensor)].add(node)
            by_memory[storage_id(tensor)].add(node)

    def saves(role: Any, tensors: Sequence[Any]) -> list[EagerSave]:
        return [
            EagerSave(
                role,
                position,
                as_itself=bool(by_identity[id(x)]),
                readers=frozenset(j for j, graph in enumerate(graphs) if graph & nodes),
                is_read_directly=all(_DIRECT_READERS.fullmatch(node.name()) for node in nodes),
            )
            for position, x in enumerate(tensors)
            if isinstance(x, Tensor) and (nodes := by_identity[id(x)] | by_memory[memory_of(x)])
        ]

    return saves("argument", args) + saves("output", results)


@dataclass(frozen=True)
class EagerHistory:
    """Its sequences have an entry for each output that requires grad.

    An exposed tensor is one with a history from the piece that the caller gets to see, and may hook.
    """

    # The arguments whose memory is saved for the backward pass, and whether as themselves or as a view.
    saved: Mapping[int, bool]
    upstream: Sequence[tuple[int, ...]]  # the exposed tensors through which the output's gradient flows
    reached: Sequence[frozenset[int]]  # the arguments at which it arrives
    spent: Sequence[frozenset[int]]  # the outputs that lose a saved tensor in its backward pass

    @staticmethod
    def of(
        args: Sequence[Any],
        edges: Mapping[int, Any],
        outputs: Sequence[Tensor],
        exposed: Mapping[int, Tensor],
    ) -> "EagerHistory":
        """From a traced call. `edges` are those that the arguments had before it."""
        graphs = [set(ancestors(x.grad_fn)) for x in outputs]
        savers = {node for node in set().union(*graphs) if any(x.data is not None for x in slots_of(node))}
        saving = [nodes & savers for nodes in graphs]
        inner = [{edge for node in nodes for edge in node.next_functions} for nodes in graphs]
        exposed_edges = {i: edge_of(x) for i, x in exposed.items()}
        return EagerHistory(
            {save.position: save.as_itself for save in eager_saves(args, (), outputs)},
            [tuple(i for i, edge in exposed_edges.items() if edge in each) for each in inner],
            [frozenset(i for i, edge in edges.items() if edge in each) for each in inner],
            [frozenset(i for i, other in enumerate(saving) if own & other) for own in saving],
        )


def edge_of(tensor: Tensor) -> tuple[Any, int]:
    """Where the tensor's gradient goes, as `next_functions` lists it."""
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr
