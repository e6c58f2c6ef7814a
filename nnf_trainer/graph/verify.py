"""Checks what every pass may assume of a graph."""

import torch

from .ir import MAPS, Graph, toposort


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(f"malformed graph: {problem}")


def verify_graph(graph: Graph) -> None:
    declared = set(graph.inputs.values())
    for node in toposort(graph.roots):
        _require(node.op != "input" or node in declared, f"the input {node.attrs} is not declared")
        _require(node.op != "param", "a body's parameter is used outside it")
        if node.op in MAPS:
            _require(all(x.shape == node.shape for x in node.inputs), f"{node} has inputs of other shapes")
        if any("types" in x.attrs for x in node.inputs):
            _require(node.op == "get", f"{node} reads a node with several results")
    for name, value in graph.updates.items():
        state = graph.inputs[name]
        _require(
            (value.shape, value.dtype) == (state.shape, state.dtype), f"{name!r} is updated with {value}"
        )
    for check in graph.checks:
        _require((check.holds.size, check.holds.dtype) == (1, torch.bool), f"a check tests {check.holds}")
