"""Products of bfloat16 operands. Their sums are float32, so they are held to float32's tolerance."""

import math

import pytest
import torch
from graphs import assert_agrees
from test_cpu_kernels import CPU, choosing_by, graph_of, harsh  # noqa: F401  (two fixtures)

from nnf_trainer.backends import cpu
from nnf_trainer.backends.base import Options
from nnf_trainer.backends.cpu import compiler, cycles
from nnf_trainer.graph import composites, convolution, ops
from nnf_trainer.graph.autodiff import gradients
from nnf_trainer.graph.ir import apply
from nnf_trainer.schedule.program import kernels_of

HAS_DOTS = compiler.find_compiler().machine(1).bfloat16_dots
SEEDS = ["cost", 0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))]


def halves(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def widened_graph(function, tensors):
    return graph_of(lambda **xs: function(**{name: ops.widened(x) for name, x in xs.items()}), **tensors)[0]


def assert_agrees_in_pairs(graph, tensors, **options):
    """Also that no operand is widened, if the processor has the instruction."""
    matmuls = [x for x in kernels_of(cpu.build(graph, Options(CPU)).program.steps) if x.operands]
    expected = torch.bfloat16 if HAS_DOTS else torch.float32
    assert {x.buffer.dtype for kernel in matmuls for x in kernel.operands} == {expected}
    assert_agrees(cpu.build, graph, tensors, **options)
    return matmuls


@pytest.mark.parametrize("choosing_by", SEEDS, indirect=True)
def test_every_layout_with_even_and_odd_depths(choosing_by):  # noqa: F811
    sizes = [
        (70, 130, 900),
        (131, 70, 451),
        (5, 130, 790),
        (1, 97, 333),
        (200, 3, 33),
        (65, 37, 5),
        (99, 50, 1),
    ]
    shapes = {}
    for i, (m, n, k) in enumerate(sizes):
        shapes |= {f"a{i}": (m, k), f"at{i}": (k, m), f"b{i}": (k, n), f"bt{i}": (n, k)}

    def products(**xs):
        found = {}
        for i in range(len(sizes)):
            a, at, b, bt = xs[f"a{i}"], ops.transpose(xs[f"at{i}"]), xs[f"b{i}"], ops.transpose(xs[f"bt{i}"])
            found |= {f"y{i}": ops.matmul(a, bt), f"dx{i}": ops.matmul(a, b), f"dw{i}": ops.matmul(at, b)}
        return found

    tensors = halves(**shapes)
    assert_agrees_in_pairs(widened_graph(products, tensors), tensors)


@pytest.mark.parametrize("choosing_by", SEEDS, indirect=True)
def test_an_odd_depth_reads_nothing_past_its_end(choosing_by):  # noqa: F811
    def products(a, b):
        a, b = ops.narrow(a, 1, 1, 77), ops.narrow(b, 1, 1, 77)
        return {
            "y": ops.matmul(a, ops.transpose(b)),
            "z": ops.matmul(ops.transpose(a), ops.narrow(b, 0, 0, 45)),
        }

    tensors = halves(a=(45, 79), b=(46, 79))
    for x in tensors.values():
        x[:, 0] = x[:, -1] = math.nan
    tensors["b"][45] = math.inf
    assert_agrees_in_pairs(widened_graph(products, tensors), tensors)


@pytest.mark.parametrize("choosing_by", SEEDS, indirect=True)
@pytest.mark.parametrize(("channels", "taps", "stride"), [(3, 3, 1), (16, 3, 1), (34, 4, 2)])
def test_convolutions(channels, taps, stride, choosing_by):  # noqa: F811
    def with_gradients(x, w, g):
        y = convolution.conv(ops.move_axis(x, -1, 1), w, (stride, stride), (1, 1), (1, 1), 1)
        g = ops.move_axis(ops.narrow(ops.narrow(g, 1, 0, y.shape[2]), 2, 0, y.shape[3]), -1, 1)
        return dict(zip(["y", "dx", "dw"], [y, *gradients([y], [g], [x, w])]))

    tensors = halves(x=(3, 9, 11, channels), w=(20, channels, taps, taps), g=(3, 9, 11, 20))
    assert_agrees_in_pairs(widened_graph(with_gradients, tensors), tensors)


@pytest.mark.skipif(not HAS_DOTS, reason="needs bfloat16 dot products")
def test_operands_that_are_packed_beforehand(monkeypatch):
    monkeypatch.setattr(cycles, "shared_packing", lambda *_: -math.inf)

    def products(x, w, rows):
        def iteration(_, row):
            return [apply("tanh", ops.widened(ops.matmul(row[0], w)) / 20)]

        (states,) = ops.scan(iteration, [ops.full((9, 384), 0, torch.float32)], [rows], 3)
        return {"states": states, "y": ops.matmul(ops.widened(x), ops.widened(w))}

    graph, tensors = graph_of(products, **halves(x=(192, 250), w=(250, 384), rows=(3, 9, 250)))
    for matmul in assert_agrees_in_pairs(graph, tensors, tolerance=8e-3):
        assert any(x.buffer.name.startswith("panels") for x in matmul.operands)


@pytest.mark.parametrize(("has_matrix_units", "calls"), [(False, 0), (True, 3)])
def test_only_matrix_units_take_products_to_the_library(monkeypatch, has_matrix_units, calls):
    monkeypatch.setattr(compiler.Compiler, "has_matrix_units", has_matrix_units)

    def layer(x, w, bias):
        y = composites.biased(ops.matmul(x, ops.transpose(w)), bias)
        return dict(zip(["y", "dx", "dw"], [y, *gradients([y], [y], [x, w])]))

    graph, tensors = graph_of(layer, **halves(x=(300, 200), w=(150, 200), bias=(150,)))
    assert [step.kind for step in cpu.build(graph, Options(CPU)).program.steps].count("call") == calls
    assert_agrees(cpu.build, graph, tensors, tolerance=8e-3)
