"""Traces a function that returns a Python number, and keeps the trace for as long as its guard allows."""

import torch

from nnf_trainer.frontend.objective import Objective
from nnf_trainer.frontend.scalars.formulas import AssumptionError, with_formulas
from nnf_trainer.guards.guard import Guard
from nnf_trainer.guards.retrace import trace


def traced(read, *args, moving=()):
    def function(*args):
        return torch.zeros(()), read(*args)

    objective = Objective(function, torch.device("cpu"), needs_loss=False, roots={"function": function})
    return trace(objective, (args, {}), lambda module: None, moving)


class Remembered:
    """Gives what `read()` would, without calling it. With `moves`, numbers that change become inputs."""

    def __init__(self, read, moves=False):
        self.read, self.moves = read, moves
        self.moving, self.traces = set(), 0
        self._trace()

    def _trace(self):
        self.traced = traced(self.read, moving=self.moving)
        if isinstance(self.traced.outcome, Exception):
            raise self.traced.outcome
        self.guard = Guard(self.traced.facts)
        self.traces += 1

    def __call__(self):
        if fact := self.guard.broken():
            print(fact.change())  # shown if the test fails
            self.moving.update(self.guard.moved_numbers() if self.moves else ())
            self._trace()
        try:
            return self._result()
        except AssumptionError:
            self._trace()
            return self._result()

    def _result(self):
        exported = self.traced.outcome
        numbers = with_formulas([place.read() for place in self.traced.places], exported.script)
        return exported.result({output.name: None for output in exported.model.graph.output}, numbers)[1]
