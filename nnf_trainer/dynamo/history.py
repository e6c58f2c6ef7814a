"""What the autograd graph that eager PyTorch builds for a piece looks like from outside."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..frontend.autograd.saved_tensors import ancestors, slots_of
from ..support import trees
from ..support.private.dispatch import storage_id
from .wiring import memory_of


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
        slots = {node: [x for x in slots_of(node) if x.data is not None] for node in set().union(*graphs)}
        saving = [{node for node in nodes if slots[node]} for nodes in graphs]
        inner = [{edge for node in nodes for edge in node.next_functions} for nodes in graphs]
        tensors = trees.tensors_in([x.data for each in slots.values() for x in each if not x.unpack_hook])
        identities, memories = set(map(id, tensors)), set(map(storage_id, tensors))
        exposed_edges = {i: edge_of(x) for i, x in exposed.items()}
        return EagerHistory(
            {
                i: id(x) in identities
                for i, x in enumerate(args)
                if isinstance(x, Tensor) and (id(x) in identities or memory_of(x) in memories)
            },
            [tuple(i for i, edge in exposed_edges.items() if edge in each) for each in inner],
            [frozenset(i for i, edge in edges.items() if edge in each) for each in inner],
            [frozenset(i for i, other in enumerate(saving) if own & other) for own in saving],
        )


def edge_of(tensor: Tensor) -> tuple[Any, int]:
    """Where the tensor's gradient goes, as `next_functions` lists it."""
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr
