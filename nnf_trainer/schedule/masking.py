"""Finds the work of a matmul that a `where` makes needless, as padding does, so that the kernel may skip it.

Such a matmul gets a third input, a mask of [batch, rows] or of [batch, depths], which is true for those that
count. Rows do not count if every use of them is replaced, and depths do not if both factors are zero there.
"""

import functools
import operator
from collections.abc import Container, Mapping, Sequence

from ..graph import ops
from ..graph.ir import Graph, Node, behind_views, make, originating, toposort, users_of
from ..graph.op_table import MAPS
from ..graph.traversal import postorder
from . import views
from .index import ravel
from .recomputation import matmul_levels

_LEAST_WORK = 1 << 17  # multiply-adds: to skip some of fewer would not pay for storing the mask
_LONGEST_SEARCH = 24  # nodes between a product and the selections from it


def with_masks(graph: Graph) -> Graph:
    nodes = toposort(graph.roots)
    users, roots, level = users_of(nodes), set(graph.roots), matmul_levels(nodes)
    masked: dict[Node, tuple[str, Node]] = {}
    for node in nodes:
        if node.op != "matmul" or node.size * node.inputs[0].shape[-1] < _LEAST_WORK:
            continue
        selections = _selections_from(node, users, roots)
        # A condition that comes after more matmuls than this one might depend on it.
        if selections and all(level[condition] < level[node] for condition, _ in selections):
            masked[node] = "rows", _union([_at_first(x, -1, keeps, node.shape) for x, keeps in selections])
        elif depths := _nonzero_depths(node):
            masked[node] = "depths", depths
    return graph.with_roots(_rebuilt(graph.roots, masked)) if masked else graph


def _rebuilt(roots: Sequence[Node], masked: Mapping[Node, tuple[str, Node]]) -> list[Node]:
    def inputs_of(node: Node) -> Sequence[Node]:
        return (*node.inputs, masked[node][1]) if node in masked else node.inputs

    new: dict[Node, Node] = {}
    for node in postorder(roots, inputs_of):
        with originating(node.origin):
            if node in masked:
                inputs = [new[x] for x in inputs_of(node)]
                new[node] = make("matmul", inputs, node.shape, node.dtype, masked=masked[node][0])
            else:
                new[node] = node.over(new)
    return [new[root] for root in roots]


def _selections_from(
    product: Node, users: Mapping[Node, Sequence[Node]], roots: Container[Node]
) -> list[tuple[Node, bool]] | None:
    """If all uses end in a choice of whole rows: each condition, and the value for which it keeps a row."""
    space = views.matmul_space(product)
    selections, reached = [], [product]
    for value in reached:
        if value in roots or len(reached) > _LONGEST_SEARCH:
            return None
        for user in users[value]:
            if user.op == "where" and user.inputs.count(value) == 1 and user.inputs[0] is not value:
                _, at = views.resolve(user.inputs[0], ravel(space.outer))
                if space.outer[-1] not in at.variables:
                    selections.append((user.inputs[0], user.inputs[1] is value))
                    continue
            if user.op not in MAPS and user.op != "reshape":
                return None
            if user not in reached:
                reached.append(user)
    return selections


def _nonzero_depths(product: Node) -> Node | None:
    space = views.matmul_space(product)
    masks = []
    for factor, position, outer, axis in zip(product.inputs, space.positions, space.outer[1:], (-2, -1)):
        source, at = views.resolve(factor, position)
        zeros = [_is_zero(x) for x in source.inputs[1:]] if source.op == "where" else []
        if not any(zeros) or outer in views.resolve(source.inputs[0], at)[1].variables:
            return None
        masks.append(_at_first(ops.under_views(factor, source.inputs[0]), axis, zeros[1], factor.shape))
    return _union(masks)


def _is_zero(x: Node) -> bool:
    source = behind_views(x)
    return source.op == "full" and source.attrs["value"] == 0


def _at_first(condition: Node, axis: int, wanted: bool, shape: Sequence[int]) -> Node:
    """Where a condition on a batch of matrices is `wanted`, given that it is the same all along `axis`."""
    matrices = ops.reshape(condition, (condition.size // (shape[-2] * shape[-1]), *shape[-2:]))
    first = ops.select(matrices, 3 + axis, 0)
    return first if wanted else ~first


def _union(masks: Sequence[Node]) -> Node:
    return functools.reduce(operator.or_, dict.fromkeys(masks))
