"""Says which coordinates of each value number its rows. They spread out from the rows of large matmuls."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..ir import Body, Node, toposort, users_of
from ..selections import keeps_zeros
from .coordinates import Coordinate, Coordinates, axis_map, has_own_gradient, operands, pieces_of


class Threshold(NamedTuple):
    """The smallest matmul that repays the gathering of its rows."""

    work: int  # multiply-adds
    side: int

    def admits(self, node: Node) -> bool:
        if node.op != "matmul" or node.rank != 2:
            return False
        depth = node.inputs[0].shape[1]
        return min(*node.shape, depth) >= self.side and node.size * depth >= self.work


# A mask may turn out to hide nothing, and gathering must then cost next to nothing. Padding is a safer bet.
FOR_MASKS, FOR_PADDING = Threshold(1 << 22, 64), Threshold(1 << 17, 16)


def rows_of_operands(node: Node, rows: Coordinates) -> list[Coordinates] | None:
    """If each row comes from the same row of each operand, theirs. One that all rows share has none."""
    pieces = pieces_of(rows, node.shape)
    if not node.inputs or node.op in ("attention", "window") or pieces is None:
        return None
    if has_own_gradient(node):
        return _rows_in_backward(node.inputs[0].attrs["backward"], rows)
    relations = [axis_map(node, position) for position in range(len(operands(node)))]
    found = [relation and relation(rows) for relation in relations]
    if node.op == "matmul":
        return [found[0], ()] if node.rank == 2 and found[0] else None
    if node.op == "broadcast" and relations[0] and not any(map(relations[0].moved, pieces)):
        return [()]
    return [dims for dims in found if dims] if all(found) else None


def _rows_in_backward(backward: Body, rows: Coordinates) -> list[Coordinates] | None:
    """Those of a custom gradient's value, sources and saved values, if its backward works row by row."""
    *saved, cotangent = backward.params
    nodes, found = toposort(backward.results), {cotangent: rows}
    for node in nodes:
        if x := next((x for x in node.inputs if x in found), None):
            found[node] = rows_of_user(node, x, found[x]) or ()
    if not (all(map(found.get, backward.results)) and keeps_zeros(backward)):
        return None
    for node in (x for x in reversed(nodes) if x.op not in ("param", "full")):
        of_inputs = rows_of_operands(node, found[node]) if found.get(node) else [()] * len(node.inputs)
        if of_inputs is None or has_own_gradient(node):
            return None
        if any(
            x.op != "full" and found.setdefault(x, dims) != dims for x, dims in zip(node.inputs, of_inputs)
        ):
            return None
    return [rows, *(found[x] for x in backward.results), *(found.get(x, ()) for x in saved)]


def rows_of_user(user: Node, x: Node, rows: Coordinates) -> Coordinates | None:
    """Where the rows of its operand `x` lie in `user`, if it keeps them apart."""
    relation = axis_map(user, operands(user).index(x)) if x in operands(user) else None
    return relation and relation.inverse()(rows)


def row_layouts(nodes: Sequence[Node], anchors: Iterable[Node]) -> dict[Node, Coordinates]:
    """For the nodes that work row by row, and that are connected in that way to one of these matmuls."""
    users, layouts = users_of(nodes), {}
    for anchor in anchors:
        pending: list[tuple[Node, Coordinates]] = [(anchor, (Coordinate(anchor.shape[1], anchor.shape[0]),))]
        while pending:
            node, rows = pending.pop()
            if node in layouts or not (of_operands := rows_of_operands(node, rows)):
                continue
            if not any(of_operands):  # a repeated weight suits any rows
                continue
            layouts[node] = rows
            pending += [(x, dims) for x, dims in zip(operands(node), of_operands) if dims]
            pending += [(user, dims) for user in users[node] if (dims := rows_of_user(user, node, rows))]
    return layouts
