"""Finds what keeps rows alive that a mask would otherwise let a step skip."""

from ..ir import Node
from .coordinates import AxisMap, Coordinates
from .masks import ALL, Live
from .needs import Liveness

_CHOOSING = (
    "slice",
    "gather",
    "attention",
    "matmul",
    "softmax",
)  # with a mask, these take just what they need


def keepers(liveness: Liveness) -> list[Node]:
    """The results, and the ops that read across rows, which need more rows of a value than another reader."""
    # For each value, where the widest need for it begins, on the way back from the results.
    source: dict[Node, Node] = {}
    found: dict[Node, None] = {}
    for x in sorted(liveness.requests, key=lambda node: node.serial, reverse=True):
        requests = liveness.requests[x]
        widest = next((reader for reader, live in requests if liveness.needs[x] <= live), requests[0][0])
        if widest is None:
            source[x] = x
        else:
            is_query = widest.op == "attention" and x is widest.inputs[0]
            mixes_rows = x in liveness.layouts and widest not in liveness.layouts and not is_query
            source[x] = widest if mixes_rows else source[widest]
        if x not in liveness.layouts or x in liveness.early:
            continue
        is_decided_by_one = any(liveness.needs[x] <= live for _, live in requests)
        is_overruled = any(
            not liveness.needs[x] <= live and _masks_rows(live, x, liveness.layouts[x])
            for _, live in requests
        )
        is_needless = liveness.needs[x] == ALL or source[x].op not in _CHOOSING
        if is_decided_by_one and is_overruled and is_needless:
            found[source[x]] = None
    return list(found)


def _masks_rows(live: Live, x: Node, rows: Coordinates) -> bool:
    """A factor with a value for each element, such as noise, could be a mask but hardly is one."""
    return any(AxisMap.to_rows(rows, x.size)(mask.dims) for mask in live.masks)
