"""The passes over the forward graph. They come before autodiff, so that the backward pass gains as much."""

from .handwritten import with_attention
from .ir import Graph
from .pruning import prune
from .rolling import roll


def streamline(graph: Graph, rolls: bool) -> Graph:
    # Pruning first could make a loop's last iteration differ from the others.
    return prune(with_attention(roll(graph) if rolls else graph))
