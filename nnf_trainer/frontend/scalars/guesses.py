"""Guesses: what a trace assumes about tensors' values, so that Python can read them and branch on them.

The trace works a value out for the batch in hand, and each later call checks it before anything is written.
Most checks are part of the program. A value that comes only from buffers and other untrained tensors is
checked *early*, before the program starts. That costs no run of the program, works beside collectives, and
does not wait for a GPU if the tensor is on the host, as an optimizer's step count is.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...graph import composites
from ...graph.interpreter import evaluate, value_of
from ...graph.ir import Graph, rewrite, toposort
from ...onnx_io import serialize, values
from ...onnx_io.importer import to_graph
from ...onnx_io.values import OnnxNode, Value
from ...support.python_source import PythonSource
from ..aten_rules import Site
from ..autograd.custom_gradients import CustomGradients
from ..dynamism import WRONG_GUESS
from ..tracing import frames
from ..tracing.captures import Capture, Captures, in_memory_order
from .preview import Preview

_MOST_PREVIEWS = 1000  # `tolist` reads each element by itself
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class EarlyGuesses:
    """The guesses that are checked before the program: each output of `graph` must be as expected."""

    graph: Graph
    expected: Sequence[Tensor]

    def hold(self, captured: Mapping[str, Tensor]) -> bool:
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self._test(captured)
        return self._test(captured)

    @functools.cached_property
    def _test(self) -> Callable[[Mapping[str, Tensor]], bool]:
        """The interpreter's work on this graph, in a straight line, since every call repeats it."""
        source, roots = (
            PythonSource("captured"),
            rewrite(list(self.graph.outputs.values()), composites.expand),
        )
        names = {
            node: source.variable(source.call(_on_host, [f"captured[{source.name(name)}]"]))
            for name, node in self.graph.inputs.items()
        }
        for node in toposort(roots, stop=set(names)):
            operands = f"[{', '.join(names[x] for x in node.inputs)}]"
            value = source.call(value_of, [source.name(node), operands, source.name(_HOST)])
            names[node] = source.variable(value) if node.inputs else source.name(value_of(node, [], _HOST))
        tests = (source.call(torch.equal, [names[x], source.name(y)]) for x, y in zip(roots, self.expected))
        return source.returning(" and ".join(tests))


class _EarlyRead(NamedTuple):
    value: Value
    numbers: Tensor
    sources: Sequence[Capture]
    line: str


class Guesses:
    def __init__(
        self, captures: Captures, preview: Preview, gradients: CustomGradients, can_check: Callable[[], bool]
    ) -> None:
        """`can_check` says whether the program could check a guess that is made now."""
        self.checks: list[OnnxNode] = []  # all of the program's, in order, with those behind guesses
        self.claims: list[str] = []  # each guess that the program checks, in words, with its source line
        self._captures, self._preview, self._gradients = captures, preview, gradients
        self._can_check, self._previews = can_check, 0
        self._early: list[_EarlyRead] = []

    def preview(self, value: Value) -> Tensor | None:
        """The numbers of `value` for this batch, if the program could check a guess about them."""
        if self._gradients.backward_of or not self._can_check():
            return None
        self._previews += 1
        return self._preview.of(value) if self._previews <= _MOST_PREVIEWS else None

    def claim(self, claim: str) -> None:
        self.claims.append(f"{claim} ({frames.user_line()})")

    def guess(self, holds: Value, claim: str) -> None:
        """Goes on as if `holds` were true. If it is not, the program writes nothing, and another runs."""
        if self._gradients.backward_of:
            raise UnsupportedError("a custom backward reads a tensor's value in Python")
        Site((), self.checks).check(holds, AssertionError, WRONG_GUESS)
        self.claim(claim)

    def guess_exactly(self, value: Value, number: int) -> None:
        shown = bool(number) if value.dtype == torch.bool else number
        self.guess(values.equal(values.cast(value, torch.int64), int(number)), f"that a value is {shown}")

    def read(self, value: Value) -> Tensor | None:
        """The numbers of `value`, as a guess. The program itself checks only one truth value or integer."""
        numbers = self._read_early(value)
        is_discrete = value.size == 1 and not values.is_inexact(value.dtype)
        if numbers is None and is_discrete and (numbers := self.preview(value)) is not None:
            self.guess_exactly(value, int(numbers))
        return numbers

    def _read_early(self, value: Value) -> Tensor | None:
        if (sources := self._early_sources(value)) is None:
            return None
        numbers = _evaluate(_graph([value], sources), {x.name: x.real for x in sources})[0].clone()
        if sources:  # a constant needs no check
            self._early.append(_EarlyRead(value, numbers, sources, frames.user_line()))
        return numbers

    def _early_sources(self, value: Value) -> list[Capture] | None:
        """The untrained tensors that the value comes from, or None if it needs the program to run."""
        nodes, captures = values.toposort([value.node]), self._captures
        untrained = {c.input.node: c for c in captures.inputs.values() if id(c.real) not in captures.trained}
        inputs = [node for node in nodes if node.op == "Input"]
        needs_program = any(
            node.op in ("CustomGradient", "Collective", "DataParallel", "Gradient", "Update")
            for node in nodes
        )
        if needs_program or value.dtype.is_complex or any(node not in untrained for node in inputs):
            return None
        return [untrained[node] for node in inputs]

    def is_known_early(self, value: Value) -> bool:
        """Whether the value comes only from untrained tensors that are so far unchanged."""
        sources = self._early_sources(value)
        return sources is not None and not any(map(self._captures.is_written, sources))

    def conflicts(self) -> Iterator[str]:
        """Reads of a number that each step changes, which would need a new program every time."""
        for read in self._early:
            is_truth_value = read.value.dtype == torch.bool and read.value.size <= 1
            for capture in [] if is_truth_value else filter(self._captures.is_written, read.sources):
                yield f"{capture.name}, which the step changes, is read in Python ({read.line})"

    def early(self) -> EarlyGuesses | None:
        if not self._early:
            return None
        graph = _graph([x.value for x in self._early], [each for x in self._early for each in x.sources])
        return EarlyGuesses(graph, [x.numbers for x in self._early])


def _graph(results: Sequence[Value], sources: Sequence[Capture]) -> Graph:
    inputs = {capture.name: capture.input for capture in sources}
    return to_graph(serialize.to_model(inputs, {f"output_{i}": x for i, x in enumerate(results)}))


def _on_host(tensor: Tensor) -> Tensor:
    return in_memory_order(tensor.detach()).cpu()


def _evaluate(graph: Graph, captured: Mapping[str, Tensor]) -> list[Tensor]:
    given = {node: _on_host(captured[name]) for name, node in graph.inputs.items()}
    with torch.autocast("cpu", enabled=False):
        return evaluate(list(graph.outputs.values()), given, _HOST)
