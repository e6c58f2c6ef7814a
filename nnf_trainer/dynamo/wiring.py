"""How a piece's results relate to a program's outputs, each of which is contiguous and has its own memory.

In eager PyTorch a result may have any strides, and may share memory with an argument or another result, so
that a later write to one shows in the other. Such results are made again as views, after the program has run.
"""

import collections
import math
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..errors import UnsupportedError
from ..frontend.tracing.fakes import Layout, memory_order
from ..graph.ops import inverse
from ..support.private.autograd import root_of
from ..support.private.dispatch import storage_id

Viewer = Callable[[Tensor], Tensor]


class Pick(NamedTuple):
    """An output: one of the results, or the tensor that it is a view of, with its axes in memory order."""

    result: int
    of_base: bool
    order: list[int]
    layout: Layout | None  # that of eager PyTorch, unless it is the output's own

    def owner_among(self, results: Sequence[Any]) -> Tensor:
        return root_of(results[self.result]) if self.of_base else results[self.result]

    def as_output(self, tensor: Tensor) -> Tensor:
        """The owner, or its cotangent, with the axes that the programs have."""
        return tensor if self.order == sorted(self.order) else tensor.permute(self.order)

    def laid_out(self, output: Tensor) -> Tensor:
        """With eager's strides. It is no view, since autograd forbids writes to a view that a node gave."""
        if (layout := self.layout) is None:
            return output
        if layout.is_dense and output.numel() < math.prod(layout.shape):  # its padding has been cut off
            return output.permute(inverse(self.order)).detach()
        if layout.is_dense:
            return output.as_strided(layout.shape, layout.strides).detach()
        return output.new_empty_strided(layout.shape, layout.strides).copy_(output)


class Wire(NamedTuple):
    """A result: an argument, an output or another result, or a view of one."""

    source: Literal["argument", "output", "result"]
    position: int
    view: Viewer | None = None


@dataclass(frozen=True)
class Wiring:
    picks: Sequence[Pick]
    wires: Sequence[Wire | None]  # None for a result that is not a tensor

    @staticmethod
    def of(args: Sequence[Any], results: Sequence[Any]) -> "Wiring":
        """From a traced call, whose arguments share no memory with each other."""
        arguments = {memory_of(x): i for i, x in enumerate(args) if isinstance(x, Tensor)}
        sharers: dict[int, list[int]] = collections.defaultdict(list)
        for i, result in enumerate(results):
            if isinstance(result, Tensor):
                sharers[memory_of(result)].append(i)

        picks: list[Pick] = []
        wires: dict[int, Wire] = {}
        for memory, positions in sharers.items():
            if memory in arguments:
                owner = args[arguments[memory]]
                whole = Wire("argument", arguments[memory])
            else:
                owner, pick = _owner(results, positions)
                whole = Wire("output", len(picks))
                picks.append(pick)
            for i in positions:
                if results[i] is owner:
                    wires[i] = whole
                    continue
                view = _viewer(owner, results[i])
                if (parent := _parent(results, positions, i, owner)) is None:
                    wires[i] = whole._replace(view=view)
                elif results[parent] is results[i]:
                    wires[i] = Wire("result", parent)
                else:
                    wires[i] = Wire("result", parent, _view_like(results[parent], results[i]))
        return Wiring(picks, [wires.get(i) for i in range(len(results))])

    def has_views_of(
        self, is_chosen: Callable[[Tensor], bool], args: Sequence[Any], results: Sequence[Any]
    ) -> bool:
        """Whether a result is a view of a chosen tensor, other than one that only reorders its axes."""
        owners = [pick.owner_among(results) for pick in self.picks]
        gapped = [x for x, pick in zip(owners, self.picks) if pick.layout and not pick.layout.is_dense]
        sources = {"argument": args, "output": owners, "result": results}
        viewed = [sources[wire.source][wire.position] for wire in self.wires if wire and wire.view]
        return any(is_chosen(x) or is_chosen(root_of(x)) for x in (*gapped, *viewed))

    def is_like(self, other: "Wiring") -> bool:
        """Whether the two differ in nothing but sizes."""

        def outline(wiring: Wiring) -> list[Any]:
            picks = [
                (x.result, x.of_base, x.order, x.layout is None or x.layout.is_dense) for x in wiring.picks
            ]
            return [*picks, *(x and (x.source, x.position, x.view is None) for x in wiring.wires)]

        return outline(self) == outline(other)

    def result(
        self, position: int, args: Sequence[Any], outputs: Sequence[Tensor], made: MutableMapping[int, Tensor]
    ) -> Tensor:
        """`made` has the results that this call has made so far, each of which must stay one object."""
        if position not in made:
            wire = self.wires[position]
            assert wire is not None
            if wire.source == "result":
                source = self.result(wire.position, args, outputs, made)
            else:
                source = (args if wire.source == "argument" else outputs)[wire.position]
            made[position] = wire.view(source) if wire.view else source
        return made[position]


def memory_of(tensor: Tensor) -> int:
    return storage_id(tensor.detach())  # in a trace, that gives the fake of a real tensor


def _owner(results: Sequence[Any], positions: Sequence[int]) -> tuple[Tensor, Pick]:
    """The tensor to compute for results that share memory, with each other or within one of them."""
    first = max(positions, key=lambda i: results[i].requires_grad)
    is_shared = any(results[i] is not results[first] for i in positions)
    is_shared |= Layout.of(results[first]).may_overlap
    owner = root_of(results[first]) if is_shared else results[first]
    whole = Layout.of(owner)
    if is_shared:
        spans = [Layout.of(results[i]).span or whole.span for i in positions]
        if whole.may_overlap or any(x.start < whole.span.start or x.stop > whole.span.stop for x in spans):
            raise UnsupportedError("its results share memory, and are not views of one tensor")
    is_in_order = owner.is_contiguous() or not whole.is_dense
    order = list(range(owner.dim())) if is_in_order else memory_order(owner.stride())
    return owner, Pick(first, is_shared, order, None if whole.strides == _row_major(whole.shape) else whole)


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _parent(results: Sequence[Any], sharers: Sequence[int], position: int, owner: Tensor) -> int | None:
    """An earlier result that is the same tensor, or else the nearest one that its gradient flows through."""
    view = results[position]
    if (first := next(i for i in sharers if results[i] is view)) != position:
        return first
    others = {(x.grad_fn, x.output_nr): i for i in sharers if (x := results[i]) is not owner}
    node = view.grad_fn
    while node is not None and node is not owner.grad_fn and node.next_functions:
        if (edge := node.next_functions[0]) in others and not Layout.of(results[others[edge]]).may_overlap:
            return others[edge]
        node = edge[0]
    return None


def _viewer(owner: Tensor, view: Tensor) -> Viewer:
    """Like `_view_like`, if that gives all that there is to `view`."""
    if view.dtype != owner.dtype or view.is_conj() or view.is_neg():
        raise UnsupportedError("a result reinterprets the memory of an argument or of another result")
    if view.grad_fn is not None and (
        root_of(view) is not root_of(owner) or _has_custom_gradient(view, owner)
    ):
        raise UnsupportedError("a result shares memory with another tensor, but has a gradient of its own")
    return _view_like(owner, view)


def _view_like(owner: Tensor, view: Tensor) -> Viewer:
    """Makes `view` from any tensor that lies in memory as `owner` does."""
    layout, has_history = Layout.of(view), view.grad_fn is not None
    offset = layout.offset - owner.storage_offset()

    def viewer(source: Tensor) -> Tensor:
        source = source if has_history else source.detach()
        with torch.enable_grad():
            return source.as_strided(layout.shape, layout.strides, source.storage_offset() + offset)

    return viewer


def _has_custom_gradient(view: Tensor, base: Tensor) -> bool:
    node = view.grad_fn
    while node is not None and node is not base.grad_fn and node.next_functions:
        if isinstance(node, BackwardCFunction):
            return True
        node = node.next_functions[0][0]
    return False
