"""The graph's own stages, on the reference interpreter: derivatives, convolutions and simplification."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from graphs import Builder, assert_agrees, random_graph

from nnf_trainer.backends import reference
from nnf_trainer.errors import UnsupportedError
from nnf_trainer.graph import composites, convolution, ops
from nnf_trainer.graph.attention import Attention
from nnf_trainer.graph.autodiff import gradients
from nnf_trainer.graph.interpreter import evaluate
from nnf_trainer.graph.ir import Graph, Slot, full, toposort
from nnf_trainer.graph.simplify import simplify
from nnf_trainer.graph.verify import verify_graph
from nnf_trainer.schedule.scheduler import to_primitives


def assert_matches_torch(ours, theirs, *tensors):
    """Values, and gradients for a random cotangent."""
    inputs = [ops.placeholder(f"x{i}", x.shape, x.dtype) for i, x in enumerate(tensors)]
    leaves = [x.clone().requires_grad_() for x in tensors]
    result, expected = ours(*inputs), theirs(*leaves)
    cotangent = torch.randn_like(expected)
    found = gradients([result], [ops.constant(cotangent)], inputs)
    actual = evaluate([result, *found], dict(zip(inputs, tensors)))
    torch.testing.assert_close(actual, [expected, *torch.autograd.grad(expected, leaves, cotangent)])


@pytest.mark.parametrize("seed", range(40))
def test_gradients_of_random_graphs_along_a_random_direction(seed):
    builder = Builder(seed, torch.float64)
    builder.grow(8)
    result = builder.values[-1]
    weights = [x for x in builder.inputs.values() if x.dtype == torch.float64]
    cotangent = builder.input(result.shape)
    given = {builder.inputs[name]: x for name, x in builder.tensors.items()}
    direction = {x: torch.randn(x.shape, dtype=x.dtype, generator=builder.generator) for x in weights}
    loss = ops.reduce("sum", result * cotangent)
    up, down = (
        evaluate([loss], {**given, **{x: given[x] + h * d for x, d in direction.items()}})[0]
        for h in (1e-7, -1e-7)
    )
    found = {x: g for x, g in zip(weights, gradients([result], [cotangent], weights)) if g}
    slope = sum((g * direction[x]).sum().item() for x, g in zip(found, evaluate(list(found.values()), given)))
    assert slope == pytest.approx((up - down).item() / 2e-7, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    rank, groups, channels, outputs = (
        choose([1, 2, 2, 3]),
        choose([1, 1, 3]),
        choose([1, 2, 16, 64]),
        choose([1, 2, 32]),
    )
    taps, stride, dilation, padding = (
        [choose(c) for _ in range(rank)] for c in ([1, 2, 3], [1, 1, 2, 3], [1, 2], [0, 1, 3])
    )
    sizes = [max(choose([1, 2, 5]), d * (k - 1) + 1 - 2 * p) for k, d, p in zip(taps, dilation, padding)]
    x = torch.randn(2, groups * channels, *sizes, dtype=torch.float64)
    w = torch.randn(groups * outputs, channels, *taps, dtype=torch.float64)

    def theirs(x, w, transposed=False, extra=(0,) * rank):
        return torch.convolution(x, w, None, stride, padding, dilation, transposed, extra, groups)

    assert_matches_torch(lambda x, w: convolution.conv(x, w, stride, padding, dilation, groups), theirs, x, w)
    extra = [s - 1 for s in stride]
    assert_matches_torch(
        lambda y, w: convolution.conv_transpose(y, w, stride, padding, dilation, groups, extra),
        lambda y, w: theirs(y, w, True, extra),
        theirs(x, w),
        w,
    )


@pytest.mark.parametrize(("taps", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (3, 1, 1), (2, 3, 0)])
def test_the_first_of_tied_maxima_takes_the_gradient(taps, stride, padding):
    assert_matches_torch(
        lambda x: convolution.max_pool(x, [taps] * 2, [stride] * 2, [padding] * 2, [1, 1]),
        lambda x: F.max_pool2d(x, taps, stride, padding),
        torch.randint(3, (2, 3, 7, 8)).double(),
    )


def test_attention_with_a_row_that_is_wholly_masked():
    q, k, v = torch.randn(3, 2, 2, 5, 4, dtype=torch.float64)
    bias = torch.randn(2, 1, 5, 5, dtype=torch.float64)
    bias[0, :, 2] = -math.inf
    assert_matches_torch(
        lambda q, k, v, bias: Attention(q, k, v, 0.5, bias=bias).node(),
        F.scaled_dot_product_attention, q, k, v, bias,
    )  # fmt: skip


@pytest.mark.parametrize("first", range(200, 240, 10))
def test_simplification_keeps_values(first):
    graph, tensors = random_graph(range(first, first + 10), torch.float64)
    verify_graph(to_primitives(graph))
    assert_agrees(
        lambda graph, options: reference.build(to_primitives(graph), options), graph, tensors, 1e-12
    )


def test_permutes_between_convolutions_cancel():
    x, w = (
        ops.placeholder("x", (2, 4, 6, 6), torch.float32),
        ops.placeholder("w", (4, 4, 3, 3), torch.float32),
    )
    hidden = composites.relu(
        composites.normalize(convolution.conv(x, w, [1, 1], [1, 1], [1, 1], 1), [0, 2, 3], 1e-5)
    )
    y = convolution.conv(hidden, w, [1, 1], [1, 1], [1, 1], 1)
    nodes = toposort(simplify(Graph({"x": x, "w": w}, {"y": y}).rewritten(composites.expand)).roots)
    assert {node.shape for node in nodes if node.op == "maximum"} == {(2, 6, 6, 4)}


def test_equal_nodes_are_one_but_zeros_of_either_sign_are_not():
    x = ops.placeholder("x", (3,), torch.float32)
    assert x * math.nan is x * math.nan
    assert x * 0.0 is not x * -0.0


def test_a_deep_graph_needs_no_recursion():
    y = x = ops.placeholder("x", (), torch.float64)
    for _ in range(5000):
        y = y * 1.0001
    (slope,) = evaluate(gradients([y], [full((), 1, y.dtype)], [x]))
    assert slope.item() == pytest.approx(1.0001**5000)


def test_an_op_with_no_gradient_is_named():
    x = ops.placeholder("x", (3,), torch.float32)
    (y,) = ops.call("aten.lgamma.default", [x], [(x.shape, x.dtype)], (Slot(0),))
    with pytest.raises(UnsupportedError, match=r"aten\.lgamma"):
        gradients([y], [y], [x])
