"""The engine compiles any Python function, with no Trainer."""

import types

import torch

from nnf_trainer.binding.target import JitOptions, JitTarget, PythonFunction
from nnf_trainer.codegen_flags import Flags
from nnf_trainer.jit.fallback import Record
from nnf_trainer.jit.function import JitFunction


class Plain(PythonFunction):
    def __init__(self, function):
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)

    @property
    def roots(self):
        return {"function": self.function}

    def current_device(self):
        return torch.device("cpu")


def test_a_function_follows_its_tensors_its_numbers_and_its_branches():
    state, expected = types.SimpleNamespace(average=torch.zeros(3), decay=0.5), torch.zeros(3)

    def update(x):
        state.average.lerp_(x if x.sum() > 0 else -x, 1 - state.decay)
        return state.average.norm()

    record, options = Record(), JitOptions(Flags(), "reference", strict=True)
    compiled = JitFunction(JitTarget("update", Plain(update), options), record)
    for step in range(8):
        x, state.decay = torch.rand(3) * (-1) ** step, 0.5 + step / 20
        expected = expected.lerp(x.abs(), 1 - state.decay)
        torch.testing.assert_close((compiled.call([x], {}), state.average), (expected.norm(), expected))
    assert len(record.compilations) == 3
