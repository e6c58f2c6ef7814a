"""Convolutions, norms and long sums in the forms that the CPU gives them, against the interpreter."""

import math

import pytest
import torch
from graphs import assert_agrees
from test_cpu_kernels import CPU, graph_of, harsh  # noqa: F401  (a fixture)

from nnf_trainer.backends import cpu
from nnf_trainer.backends.base import Options
from nnf_trainer.backends.cpu import cycles, phases, rewrites, tiling, winograd
from nnf_trainer.graph import composites, convolution, ops
from nnf_trainer.graph.autodiff import gradients
from nnf_trainer.graph.ir import apply, toposort
from nnf_trainer.schedule.scheduler import to_primitives


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(winograd, "_LEAST_SAVING", -math.inf)
    monkeypatch.setattr(rewrites, "_SMALLEST_BORDERED", 0)


def with_gradients(function, **tensors):
    """The graph of a result and of its gradients, for a random cotangent."""
    y = function(*(ops.placeholder(name, x.shape, x.dtype) for name, x in tensors.items()))

    def results(g, **inputs):
        y = function(*inputs.values())
        return {"y": y, **dict(zip((f"d{name}" for name in inputs), gradients([y], [g], [*inputs.values()])))}

    return graph_of(results, g=torch.randn(y.shape, dtype=y.dtype), **tensors)


def convolving(padding, stride=(1, 1), dilation=(1, 1), groups=1):
    return lambda x, w: convolution.conv(x, w, stride, padding, dilation, groups)


@pytest.mark.parametrize(
    ("source", "outputs", "padding"),
    [((2, 16, 6, 4), 8, (1, 1)), ((1, 7, 5, 8), 17, (0, (3, 1))), ((3, 2, 1, 2), 1, (1, 2))],
)
def test_winograd(source, outputs, padding):
    graph, tensors = with_gradients(
        convolving(padding), x=torch.randn(source), w=torch.randn(outputs, source[1], 3, 3)
    )
    products = [x for x in toposort(graph.rewritten(winograd.by_winograd).roots) if x.op == "matmul"]
    assert [x.shape[0] for x in products] == [16] * 3
    assert_agrees(cpu.build, graph, tensors, tolerance=2e-6)


def test_winograd_keeps_each_result_to_its_own_window():
    x, w = torch.zeros(1, 8, 12, 12), torch.randn(8, 8, 3, 3)
    x[0, 0, 2, 3], x[0, 1, 7, 2], x[0, 2, 8, 9] = 1e6, math.nan, math.inf
    graph, tensors = graph_of(lambda x, w: {"y": convolving((1, 1))(x, w)}, x=x, w=w)
    program = cpu.build(graph, Options(CPU))
    program.bind(tensors)
    (actual,), expected = program(()), torch.conv2d(x, w, padding=1)
    assert torch.equal(actual == 0, expected == 0)
    assert torch.equal(actual.isfinite(), expected.isfinite())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("channels", "taps", "stride"), [(16, (3, 3), (1, 2)), (32, (2, 6), (1, 1)), (48, (1, 1), (2, 2))]
)
def test_a_weight_gradient_reads_windows_in_place(monkeypatch, channels, taps, stride, dtype):
    plans, cheapest = [], tiling._cheapest.__wrapped__
    monkeypatch.setattr(cycles, "estimate", lambda plan, *_: plan.steps[1] is not None)
    monkeypatch.setattr(tiling, "_cheapest", lambda *x: plans.append(cheapest(*x)) or plans[-1])

    def channels_last(x, w):
        return ops.move_axis(convolving((1, 1), stride)(ops.move_axis(x, -1, 1), w), 1, -1)

    x, w = torch.randn(3, 9, 13, channels, dtype=dtype), torch.randn(7, channels, *taps, dtype=dtype)
    assert_agrees(cpu.build, *with_gradients(channels_last, x=x, w=w))
    assert dtype == torch.float64 or any(plan.steps[1] is None for plan in plans)  # whose tiles may not fit


@pytest.mark.parametrize(
    ("taps", "padding", "stride", "dilation"),
    [
        ((5, 3), (2, 1), (2, 2), (1, 1)),
        ((2, 3), (0, (3, 0)), (3, 2), (1, 2)),
        ((1, 4), (1, 0), (2, 1), (1, 1)),
    ],
)
def test_strided_depthwise_gradients(taps, padding, stride, dilation):
    function = convolving(padding, stride, dilation, groups=9)
    assert_agrees(cpu.build, *with_gradients(function, x=torch.randn(2, 9, 8, 7), w=torch.randn(9, 1, *taps)))


@pytest.mark.parametrize(
    ("sizes", "taps", "padding", "stride"),
    [
        ((8, 11), (4, 4), (1, 1), (2, 2)),
        ((17, 6), (6, 3), ((0, 4), 0), (3, 1)),
        ((21,), (8,), ((9, 2),), (4,)),
        ((9, 9), (4, 2), (3, 0), (2, 2)),
    ],
)
def test_strided_gradients_by_phases(sizes, taps, padding, stride):
    function = convolving(padding, stride, dilation=(1,) * len(sizes))
    graph, tensors = with_gradients(function, x=torch.randn(2, 17, *sizes), w=torch.randn(5, 17, *taps))
    convolutions = [x for x in toposort(graph.rewritten(phases.by_phases).roots) if x.op == "conv"]
    assert len(convolutions) == 1 + math.prod(stride)
    assert_agrees(cpu.build, graph, tensors)


@pytest.mark.parametrize("channels", [16, 96])
def test_depthwise_sums_in_registers(channels):
    x, w = torch.randn(3, channels, 6, 7), torch.randn(channels, 1, 5, 3)
    assert_agrees(cpu.build, *with_gradients(convolving((2, 1), groups=channels), x=x, w=w))


@pytest.mark.parametrize("batch", [1, 2])
def test_group_norm_stays_channels_last(batch):
    def block(x, w):
        y = convolving((0, 0))(x, w)
        normalized = composites.normalize(ops.reshape(y, (batch, 4, y.size // (4 * batch))), [-1], 1e-5)
        return convolving((0, 0))(apply("tanh", ops.reshape(normalized, y.shape)), w)

    graph, tensors = with_gradients(block, x=torch.randn(batch, 12, 9, 8), w=torch.randn(12, 12, 1, 1))
    (tanh,) = (x for x in toposort(to_primitives(graph).roots) if x.op == "tanh")
    assert tanh.shape == (batch, 9, 8, 12)
    assert_agrees(cpu.build, graph, tensors)


@pytest.mark.parametrize("columns", [9, 32, 811])
def test_reductions_down_blocks_of_columns(columns):
    def norms(x, scale):
        return composites.softmax(composites.normalize(x, [0], 1e-5) * scale, 0)

    assert_agrees(cpu.build, *with_gradients(norms, x=torch.randn(37, columns), scale=torch.randn(columns)))


def test_long_sums_of_awkward_sizes():
    def sums(x, w, prime, tall):
        return {
            "outer": ops.mean(apply("abs", ops.unsqueeze(x, 1) * w)),
            "sum": ops.reduce("sum", prime * prime),
            "max": ops.reduce("max", prime),
            "columns": ops.reduce("sum", tall, [0]),
        }

    shapes = {"x": [331], "w": [1655], "prime": [40_009], "tall": [4099, 11]}
    graph, tensors = graph_of(sums, **{name: torch.randn(shape) for name, shape in shapes.items()})
    assert_agrees(cpu.build, graph, tensors)
    kernels = cpu.lower(graph, Options(CPU)).steps
    assert not any("//" in str(x.index) or "%" in str(x.index) for kernel in kernels for x in kernel.reads)
