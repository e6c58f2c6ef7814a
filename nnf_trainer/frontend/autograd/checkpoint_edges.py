"""Finds the values that enter and leave each stretch of a trace that a checkpoint covers.

A checkpoint inside another cuts the outer one in two.
"""

import bisect
import collections
from collections.abc import Container, Sequence
from typing import NamedTuple

from ...onnx_io import values
from ...onnx_io.values import OnnxNode, Value


class Crossing(NamedTuple):
    inputs: list[Value]
    outputs: list[Value]  # only those that carry a gradient


class Spans:
    def __init__(self) -> None:
        self._starts = [0]  # the serial number at which each span's nodes start
        self._owners: list[object] = [None]

    def enter(self, checkpoint: object) -> None:
        """From here on, nodes are made inside this checkpoint, or outside any if it is None."""
        if checkpoint is not self._owners[-1]:
            self._starts.append(values.integers(()).node.serial)
            self._owners.append(checkpoint)

    def _span_of(self, node: OnnxNode) -> int | None:
        span = bisect.bisect_right(self._starts, node.serial) - 1
        return None if self._owners[span] is None or not node.inputs else span

    def crossings(self, outputs: Sequence[Value], weights: Container[Value]) -> list[Crossing]:
        """For each span that `outputs` need, in order. Constants and `weights` are not listed as inputs."""
        if len(self._starts) == 1:
            return []
        entering: dict[int | None, dict[Value, None]] = collections.defaultdict(dict)
        leaving: dict[int | None, dict[Value, None]] = collections.defaultdict(dict)
        for node in values.toposort([x.node for x in outputs]):
            for x in node.inputs:
                if x is None or x.node.op == "Constant" or x in weights:
                    continue
                if (source := self._span_of(x.node)) != (span := self._span_of(node)):
                    entering[span][x] = leaving[source][x] = None
        spans = sorted(span for span in leaving if span is not None)
        return [Crossing(list(entering[span]), [x for x in leaving[span] if x.live]) for span in spans]
