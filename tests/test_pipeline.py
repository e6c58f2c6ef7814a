"""An objective compiles to a program with no Trainer."""

import torch

from nnf_trainer import UnsupportedError, pipeline
from nnf_trainer.codegen_flags import Flags
from nnf_trainer.frontend.objective import Objective
from nnf_trainer.guards.retrace import trace

CPU, TOOLCHAIN = torch.device("cpu"), pipeline.Toolchain("native", Flags())


def compile_for(objective, x, goal):
    return pipeline.compile_trace(trace(objective, ((x,), {}), lambda module: None), CPU, goal, TOOLCHAIN)


def test_a_function_becomes_a_program_with_gradients():
    weight, x = torch.randn(3, requires_grad=True), torch.randn(3)
    objective = Objective(lambda x: (weight * x).sin().sum(), CPU, [weight], names={"weight": weight})
    compiled = compile_for(objective, x, pipeline.Goal(differentiate=True))
    compiled.executable.bind({"weight": weight.detach()})
    outputs = dict(zip(compiled.outline.outputs, compiled.executable([x])))
    expected = {"loss": (weight * x).sin().sum(), "weight.grad": (weight * x).cos() * x}
    torch.testing.assert_close(outputs, expected)


def test_a_refusal_is_returned():
    objective = Objective(lambda x: x.nonzero(), CPU, needs_loss=False)
    outcome = compile_for(objective, torch.ones(3), pipeline.Goal())
    assert isinstance(outcome, UnsupportedError)
