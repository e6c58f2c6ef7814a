"""Takes a very wide product, and all that is done with it, through one block of rows at a time.

A language model's logits, their loss and their gradient then never exist whole. The gradient of the weight
becomes a sum over the blocks.
"""

from collections.abc import Mapping, Sequence

from ..graph import ops
from ..graph.ir import Graph, Node, behind_views, make, originating, substitute, toposort, users_of
from ..graph.liveness.coordinates import AxisPart, Coordinate, Coordinates, pieces_of, volume, without
from ..graph.liveness.layouts import rows_of_operands, rows_of_user
from ..graph.selections import Selection, cut

SMALLEST = 64 << 20  # bytes of a product
ROWS = 256  # in a block. Each reads the weight twice and adds to its gradient, which fewer would not repay
_FEWEST_BLOCKS = 3  # fewer save no more memory than the weight's gradient takes
_MOST_BLOCKS = 16  # each has kernels of its own
LEAST_WIDENING = 8  # times its depth, for a product to dwarf the values around it

Blocked = Mapping[
    Node, Coordinates
]  # the values that are computed by blocks, each with the coordinate that numbers those


def in_blocks(graph: Graph) -> Graph:
    tried: set[Node] = set()
    while product := next((x for x in toposort(graph.roots) if _block_count(x) and x not in tried), None):
        tried.add(product)
        nodes = toposort(graph.roots)
        users = users_of(nodes)
        wide = _wide_values(product, users)
        if wide.keys().isdisjoint(graph.roots) and (region := _region(wide, nodes)):
            read_outside = [x for x in region if x in graph.roots or any(y not in region for y in users[x])]
            sums = [x for x in nodes if x not in region and not wide.keys().isdisjoint(x.inputs)]
            results = [*(x for x in read_outside if x not in wide), *sums]
            graph = graph.with_roots(substitute(graph.roots, _by_blocks(results, region)))
    return graph


def _block_count(node: Node) -> int:
    """For a matmul that is worth cutting, and otherwise 0."""
    if node.op != "matmul" or node.rank != 2 or node.size * node.dtype.itemsize < SMALLEST:
        return 0
    rows, columns = node.shape
    if columns < LEAST_WIDENING * max(node.inputs[0].shape[1], ROWS):
        return 0
    counts = [n for n in range(_FEWEST_BLOCKS, _MOST_BLOCKS + 1) if rows % n == 0 and 2 * rows >= ROWS * n]
    return min(counts, key=lambda count: abs(rows // count - ROWS), default=0)


def _wide_values(product: Node, users: Mapping[Node, Sequence[Node]]) -> Blocked:
    """Those about as large as the product, that are connected to it and work row by row."""
    count, wide = _block_count(product), {}
    pending: list[tuple[Node, Coordinates]] = [(product, (Coordinate(product.size // count, count),))]
    while pending:
        node, rows = pending.pop()
        is_wide = 2 * min(node.size, behind_views(node).size) >= product.size
        if is_wide and node not in wide and (of_operands := rows_of_operands(node, rows)):
            wide[node] = rows
            pending += [(x, dims) for x, dims in zip(node.inputs, of_operands) if dims]
            pending += [(user, dims) for user in users[node] if (dims := rows_of_user(user, node, rows))]
    return wide


def _region(wide: Blocked, nodes: Sequence[Node]) -> Blocked | None:
    """Adds the narrow values that read a wide one or lie between two, as a row's maximum does.

    None if a wide value is needed whole, or if one block would have to wait for all.
    """
    earlier, region = set(toposort(wide)), dict(wide)
    after_all_blocks: set[Node] = set()
    for node in nodes:
        inside = [x for x in node.inputs if x in region]
        is_in_a_block = node in wide or any(x in wide or node in earlier for x in inside)
        if is_in_a_block and node not in wide and (rows := rows_of_user(node, inside[0], region[inside[0]])):
            region[node] = rows
        if is_in_a_block and not (after_all_blocks.isdisjoint(node.inputs) and _of_operands(node, region)):
            return None
        if node not in region and (inside or not after_all_blocks.isdisjoint(node.inputs)):
            after_all_blocks.add(node)
    return region if all(_are_ranges(x, rows) for x, rows in region.items()) else None


def _of_operands(node: Node, region: Blocked) -> list[Coordinates] | None:
    """How the blocks lie in the operands of a node of the region, or of one that adds the blocks up."""
    found = rows_of_operands(node, region[node]) if node in region else None
    if node not in region and node.op == "matmul" and node.rank == 2:
        (a, b), count = node.inputs, volume(next(iter(region.values())))
        found = (
            None if b.shape[0] % count else [(Coordinate(n // count, count),) for n in (a.shape[1], b.size)]
        )
    if node not in region and node.op == "sum":
        rows = region[node.inputs[0]]
        found = (
            [rows]
            if all(x.axis in node.attrs["axes"] for x in pieces_of(rows, node.inputs[0].shape) or ())
            else None
        )
    return (
        found if found and all(region.get(x, dims) == dims for x, dims in zip(node.inputs, found)) else None
    )


def _are_ranges(x: Node, rows: Coordinates) -> bool:
    pieces = pieces_of(rows, x.shape)
    return pieces is not None and all(piece.stride * piece.size == x.shape[piece.axis] for piece in pieces)


def _by_blocks(results: Sequence[Node], region: Blocked) -> dict[Node, Node]:
    """Each result, from its blocks. A block's matmuls wait until the block before is done with."""
    blocks: dict[Node, list[Node]] = {x: [] for x in results}
    members = [x for x in toposort(results) if x in region or x in blocks]
    for number in range(volume(next(iter(region.values())))):
        done = [found[-1] for found in blocks.values() if found]
        own: dict[Node, Node] = {}
        for node in members:
            with originating(node.origin):
                pairs = zip(node.inputs, _of_operands(node, region) or (), strict=True)
                inputs = [own.get(x) or _block_of(x, dims, number) for x, dims in pairs]
                if node.op == "matmul" and done and region.keys().isdisjoint(node.inputs):
                    a = inputs[0]
                    inputs[0] = make("reshape", (a, *done), a.shape, a.dtype, copy="late")
                own[node] = make(
                    node.op, inputs, without(region.get(node, ()), node.shape), node.dtype, **node.attrs
                )
                if node in blocks:
                    adds_up = node not in region and number > 0
                    blocks[node].append(_stored(blocks[node][-1] + own[node]) if adds_up else own[node])
    return {
        x: _joined(own, pieces_of(region[x], x.shape) or []) if x in region else own[-1]
        for x, own in blocks.items()
    }


def _stored(x: Node) -> Node:
    """A sum that is stored at once takes the place of the one before."""
    return make("reshape", (x,), x.shape, x.dtype, copy="early")


def _block_of(x: Node, rows: Coordinates, number: int) -> Node:
    for axis, stride, size in reversed(pieces_of(rows, x.shape) or []):
        number, coordinate = divmod(number, size)
        x = cut(x, Selection(axis, 1, stride * size, coordinate * stride, stride))
    return x


def _joined(blocks: Sequence[Node], pieces: Sequence[AxisPart]) -> Node:
    if not pieces:
        return blocks[0]
    each = len(blocks) // pieces[0].size
    runs = [_joined(blocks[start : start + each], pieces[1:]) for start in range(0, len(blocks), each)]
    return ops.concat(runs, pieces[0].axis)
