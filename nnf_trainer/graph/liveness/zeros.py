"""Finds where a value is exactly zero, from masks that are known before any costly work."""

from collections.abc import Container, Sequence

import torch

from .. import ops
from ..attention import visible
from ..ir import Node, apply, behind_broadcast, users_of
from ..op_table import CONTRACTIONS, CONVOLUTIONS, OPS, VIEWS, OpKind
from ..traversal import postorder
from .masks import NO_MASKS, Term, behind, number, where_is

_COSTLY = CONTRACTIONS | CONVOLUTIONS | {"attention", "scan"}
_KEEPS_VALUES = frozenset({"cast", "autocast", "stop_gradient"})
_KEEPS_ZEROS = _KEEPS_VALUES | {"neg", "div"}  # those of its first operand
_LONGEST_CHAIN = 32  # ops
_LARGEST_SCALE = 1e3  # a larger factor makes a mask of a product, where a smaller one leaves it a score


class Zeros:
    """`data` are the floating-point inputs that may be masks: they come with the batch, untrained."""

    def __init__(self, nodes: Sequence[Node], roots: Container[Node], data: Container[Node]) -> None:
        self._roots, self._data, self._users = roots, data, users_of(nodes)
        # Masks must be known before the work that they save, so only these nodes can be masks.
        self.early: set[Node] = set()
        self._random: set[Node] = set()
        for node in nodes:
            is_cheap = node.op not in _COSTLY and (OPS[node.op].kind is not OpKind.TUPLE or node.op == "call")
            if is_cheap and self.early.issuperset(node.inputs):
                self.early.add(node)
            if node.op == "mix" or not self._random.isdisjoint(node.inputs):
                self._random.add(node)
        self._nonzeros: dict[Node, Term] = {}
        self._biases: dict[Node, Node | None] = {}

    def nonzero(self, x: Node, depth: int = 0) -> Term:
        """Masks outside of which `x` is zero, and passes no gradient on to a weight."""
        if x not in self._nonzeros:
            # The caller may ask for a result's own gradient.
            is_opaque = depth > _LONGEST_CHAIN or (x in self._roots and x not in self.early)
            is_drawn = x in self.early and x in self._random
            self._nonzeros[x] = NO_MASKS if is_opaque or is_drawn else self._find_nonzero(x, depth + 1)
        return self._nonzeros[x]

    def _find_nonzero(self, x: Node, depth: int) -> Term:
        if x.dtype == torch.bool:
            return where_is(x, True) if x in self.early else NO_MASKS
        if x.op in VIEWS:
            return behind(x, self.nonzero(x.inputs[0], depth)) or NO_MASKS
        if x.op in _KEEPS_ZEROS:
            return self.nonzero(x.inputs[0], depth)
        if x.op == "mul":
            return self.nonzero(x.inputs[0], depth) | self.nonzero(x.inputs[1], depth)
        if x.op == "softmax":
            return self.visible(x.inputs[0], x.attrs["axis"])
        if x in self._data or (x in self.early and not x.dtype.is_floating_point and x.op != "full"):
            return where_is(apply("ne", x, 0), True)
        for wanted, other in zip((False, True), x.inputs[1:]) if x.op == "where" else ():
            if number(other) == 0:
                is_mask = x.inputs[0] in self.early and x.inputs[0] not in self._random
                chosen = where_is(x.inputs[0], wanted) if is_mask else NO_MASKS
                return chosen | self.nonzero(x.inputs[2 - wanted], depth)
        return NO_MASKS

    def visible(self, scores: Node, axis: int) -> Term:
        """Masks outside of which a softmax of the scores is zero."""
        bias = self.bias_in(scores)
        if bias is None or bias.shape[axis] == 1 or not self._may_hide(bias):
            return NO_MASKS
        return where_is(ops.broadcast(visible(bias, axis), scores.shape), True)

    def _may_hide(self, bias: Node) -> bool:
        """Whether a mask is likely to be in it. Weights and noise leave all scores visible."""
        floats = set(postorder([bias], lambda x: [y for y in x.inputs if y.dtype.is_floating_point]))
        return any(
            x in self._data or x.op in ("where", "constant") or (x.op == "cast" and x.inputs[0] not in floats)
            for x in floats
            if x not in self._random
        )

    def unhidden(self, addition: Node, position: int) -> Term:
        """Masks outside of which a bias hides this term of the scores from a softmax, their only reader."""
        bias, x = self.bias_in(addition.inputs[position]), addition
        if bias is None or number(bias) != 0:
            return NO_MASKS
        while x not in self._roots and len(self._users[x]) == 1:
            (reader,) = self._users[x]
            if reader.op == "softmax":
                return self.visible(x, reader.attrs["axis"])
            if reader.op not in _KEEPS_VALUES | {"reshape", "add", "where"}:
                break
            x = reader
        return NO_MASKS

    def bias_in(self, x: Node, depth: int = 0) -> Node | None:
        """What is left of scores whose products are zero, if that is known early. It broadcasts to them."""
        if x not in self._biases:
            self._biases[x] = None if depth > _LONGEST_CHAIN else self._find_bias(x, depth + 1)
        return self._biases[x]

    def _find_bias(self, x: Node, depth: int) -> Node | None:
        none = ops.full((1,) * x.rank, 0, x.dtype)
        if x in self.early:
            return ops.full(none.shape, x.attrs["value"], x.dtype) if x.op == "full" else behind_broadcast(x)
        if x.op in ("matmul", "tanh"):
            return none
        if x.op not in VIEWS | _KEEPS_VALUES | {"gather", "add", "sub", "biased", "where", "mul", "div"}:
            return None
        found = [self.bias_in(y, depth) for y in x.inputs]
        parts = [part for part in found if part]
        if len(parts) < len(found):
            return None
        are_products = all(y in self.early or number(part) == 0 for y, part in zip(x.inputs, parts))
        match x.op:
            case "mul" | "div" if (factor := number(x.inputs[1])) is not None:
                scale = abs(factor) if x.op == "mul" else 1 / abs(factor or 1 / _LARGEST_SCALE / 2)
                if not scale <= _LARGEST_SCALE:
                    return None
                return none if are_products else apply(x.op, *parts)
            case "mul":
                return none if are_products else None
            case "div" | "gather":
                return none if are_products and x.inputs[1] in self.early else None
            case "where" if x.inputs[0] not in self.early:
                return None
            case "biased":
                is_plain = x.attrs["beta"] == 1 and abs(x.attrs["alpha"]) <= 1 and number(parts[0]) == 0
                return parts[1] if is_plain else None
            case "add" | "sub" if number(parts[1]) == 0:
                return parts[0]
            case "add" if number(parts[0]) == 0:
                return parts[1]
            case "add" | "sub" | "where":
                return apply(x.op, *parts)
        if number(parts[0]) == 0:
            return none
        if x.op in _KEEPS_VALUES:
            return ops.cast(parts[0], x.dtype)
        return behind_broadcast(x.with_inputs([ops.broadcast(parts[0], x.inputs[0].shape)]))
