"""Finds what keeps rows alive that a mask would otherwise let a step skip."""

from ..ir import Node
from .masks import ALL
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
        is_decided_by_one = any(liveness.needs[x] <= live for _, live in requests)
        is_overruled = any(not liveness.needs[x] <= live for _, live in requests)
        is_needless = liveness.needs[x] == ALL or source[x].op not in _CHOOSING
        if (
            is_needless
            and x in liveness.layouts
            and x not in liveness.early
            and is_decided_by_one
            and is_overruled
        ):
            found[source[x]] = None
    return list(found)
