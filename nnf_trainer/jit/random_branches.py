"""Tells when Python branches on so many random draws, as LayerDrop does, that no few programs would serve."""

import torch

from ..errors import UnsupportedError
from ..frontend.dynamism import WRONG_GUESS
from ..frontend.exporter import Exported
from ..graph.interpreter import evaluate
from ..graph.ir import toposort
from ..onnx_io.importer import to_graph

_FEWEST_GUESSES = 4  # fewer have too few combinations to matter
_TRIALS = 32
_MOST_COMBINATIONS = 10  # among the trials


def refusal_of_random_branches(exported: Exported) -> UnsupportedError | None:
    """The seeds that it tries are fixed, so that the answer is the same at any step of a run."""
    if exported.seed is None or len(exported.guesses) < _FEWEST_GUESSES:
        return None
    graph, cpu = to_graph(exported.model), torch.device("cpu")
    seed = graph.inputs[exported.seed]
    guesses = [check.holds for check in graph.checks if WRONG_GUESS in check.message]
    on_draws = [x for x in guesses if {node for node in toposort([x]) if node.op == "input"} == {seed}]
    if len(on_draws) < _FEWEST_GUESSES:
        return None
    seeds = (torch.tensor([trial, 1], dtype=torch.int32, device=cpu) for trial in range(_TRIALS))
    combinations = {tuple(map(bool, evaluate(on_draws, {seed: x}, cpu))) for x in seeds}
    if len(combinations) <= _MOST_COMBINATIONS:
        return None
    return UnsupportedError(
        "Python branches on many random draws, and each combination of branches would need its own program. "
        "Choose between the branches with torch.where, or with a mask"
    )
