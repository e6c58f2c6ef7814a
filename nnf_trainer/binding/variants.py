"""Variants: traces that read different Python values, but give the same program and so share it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ..frontend.exporter import Exported
from ..frontend.results import Evaluate, Output, as_tree, evaluator
from ..guards.guard import Guard
from ..guards.python.introspection import ABSENT, are_identical
from ..guards.retrace import Traced
from .batches import Batch
from .numbers import LatestNumbers


class Variant:
    """What one trace says of the Python around a program: when it applies, and what it then does."""

    def __init__(self, traced: Traced, batch: Batch, number_inputs: Collection[Any]) -> None:
        """`number_inputs` lists the numbers that the trace was asked to take as inputs."""
        assert isinstance(traced.outcome, Exported)
        self.exported = replace(traced.outcome, captured={})
        self.traced = replace(traced, outcome=self.exported)
        self.captured = dict(traced.outcome.captured)  # `State` replaces tensors in here
        self.guard, self.number_inputs = Guard(traced.facts), number_inputs
        self.numbers = LatestNumbers(self.exported, traced.places, batch.leaves)
        self.returns_objects = traced.result is not ABSENT
        self._evaluators: tuple[Evaluate, Evaluate] | None = None

    def evaluators(self, outputs: Mapping[str, int]) -> tuple[Evaluate, Evaluate]:
        """Two functions from a run to its result. The second has all its objects, and the side effects."""
        if self._evaluators is None:
            tree, effects = as_tree(self.exported.structure, self.exported.leaves), self.traced.effects
            whole = self.traced.result if self.returns_objects else tree
            self._evaluators = evaluator(tree, outputs), evaluator(whole, outputs, [x.call for x in effects])
        return self._evaluators

    def has_the_program_of(self, other: "Variant") -> bool:
        ours, theirs = self.exported, other.exported
        return (
            _roles(self) == _roles(other)
            and self.traced.keeps_results == other.traced.keeps_results
            and are_identical(ours.aliases, theirs.aliases)
            and ours.model == theirs.model
        )


def _roles(variant: Variant) -> tuple[Any, ...]:
    """All that a program and its binding take from a trace, besides the model."""
    exported = variant.exported
    fed = {name: None if i in variant.numbers.inputs else i for name, i in exported.fed.items()}
    results = [leaf for leaf in exported.leaves if isinstance(leaf, Output)]
    ranges = exported.dynamism.ranges if exported.dynamism else ()
    backward = (
        exported.loss,
        exported.trained,
        exported.autograd_inputs,
        exported.sparse,
        exported.checkpoints,
    )
    writes = exported.updates, exported.rebound, exported.resized, exported.grads, exported.requires_grad
    return fed, exported.seed, ranges, bool(exported.guesses), results, backward, writes, exported.elsewhere
