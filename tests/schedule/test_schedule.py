"""Index arithmetic, fusion and the memory plan."""

import itertools
import random

import pytest
import torch

from benchmarks.workloads import WORKLOADS
from nnf_trainer import Trainer
from nnf_trainer.graph import composites, ops
from nnf_trainer.graph.ir import Graph, apply
from nnf_trainer.schedule.index import Index, Var, digit, total
from nnf_trainer.schedule.program import Loop, format_program, kernels_of
from nnf_trainer.schedule.scheduler import schedule, to_primitives


def value(index, point):
    return index.substitute({variable: Index((), at) for variable, at in point.items()}).constant


@pytest.mark.parametrize("seed", range(60))
def test_simplified_indices_keep_their_values(seed):
    choose = random.Random(seed).choice
    variables = [Var(name, choose([2, 3, 4, 6])) for name in "abc"]
    points = [dict(zip(variables, at)) for at in itertools.product(*(range(v.extent) for v in variables))]
    index = total(Index.of(v) * choose([-2, 1, 2, 3, 4, 12]) for v in variables)
    index += choose([0, 1, 5]) - index.bounds[0]
    expected = [value(index, point) for point in points]
    for _ in range(3):
        divisor, low, high, weight = (
            choose([1, 2, 3]),
            choose([2, 3, 4]),
            choose([2, 3, 50]),
            choose([1, 2, 3, 4]),
        )
        index = digit(index, divisor, low) + digit(index, divisor * low, high) * weight
        expected = [x // divisor % low + x // (divisor * low) % high * weight for x in expected]
        assert [value(index, point) for point in points] == expected
        assert index.bounds[0] <= min(expected) <= max(expected) <= index.bounds[1]


def training_program(name, level=3):
    w = WORKLOADS[name]()
    trainer = Trainer(w.model, w.loss, optimizer=w.optimizer, engine="reference", strict=True, verify=False)
    trainer(*w.batch)
    return schedule(to_primitives(trainer._main.programs()[0].graph), level)


@pytest.mark.parametrize(("name", "most"), [("mlp_b5", 15), ("tabular_adam", 13), ("lstm_small", 33)])
def test_kernel_counts(name, most):
    assert len(list(kernels_of(training_program(name).steps))) <= most


def test_weight_gradients_are_never_stored():
    program = training_program("mlp_b5")
    updaters = {x.buffer.name: kernel.kind for kernel in kernels_of(program.steps) for x in kernel.writes}
    assert [updaters[f"{layer}.weight"] for layer in (1, 3, 5)] == ["matmul"] * 3
    assert program.arena_bytes < 64_000
    assert "'1.weight'[784 * m + n] = " in format_program(program)


def test_each_stacked_layer_is_one_loop_forward_and_one_backward():
    loops = [step for step in training_program("lstm_small").steps if isinstance(step, Loop)]
    assert [(loop.reverse, len(loop.body)) for loop in loops] == [(False, 2)] * 2 + [(True, 2)] * 2


def test_a_softmax_is_one_kernel():
    x = ops.placeholder("x", (17, 65), torch.float32)
    assert len(schedule(to_primitives(Graph({"x": x}, {"y": composites.softmax(x * 2, 1) + 1}))).steps) == 1


def test_the_arena_reuses_memory():
    y = x = ops.placeholder("x", (64, 64), torch.float32)
    for _ in range(20):
        y = apply("tanh", ops.matmul(y, x))
    assert schedule(Graph({"x": x}, {"y": y})).arena_bytes == 2 * 64 * 64 * 4


def test_a_small_piece_does_not_keep_its_concatenation_alive():
    y = x = ops.placeholder("x", (128, 128), torch.float32)
    row = ops.placeholder("row", (1, 128), torch.float32)
    for _ in range(40):
        y = ops.matmul(ops.concat([ops.narrow(y, 0, 1, 127), row], 0), x)
    assert schedule(Graph({"x": x, "row": row}, {"y": y})).arena_bytes <= 5 * 128 * 128 * 4


@pytest.mark.parametrize("positions", [(7,), (3, 5)])
def test_logits_that_are_transposed_for_the_loss_keep_their_layout(tmp_path, positions):
    class Tagger(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).movedim(-1, 1)

    trainer = Trainer(Tagger(6, 48), torch.nn.functional.cross_entropy, workdir=tmp_path, strict=True)
    trainer(torch.randn(4, *positions, 6), torch.randint(48, (4, *positions)))
    lines = (tmp_path / "primitives.txt").read_text().splitlines()
    differences = [line for line in lines if " = sub(" in line]
    assert any(", 48] = " in line for line in differences)
    assert not any("[4, 48, " in line for line in differences)
