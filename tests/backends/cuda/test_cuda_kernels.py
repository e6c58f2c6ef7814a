"""Generated Triton against the reference interpreter."""

import functools
import math

import pytest
import torch

pytest.importorskip("triton")

from cuda_helpers import CUDA, DEFAULT_PLAN, SHARED_MEMORY, build, compile_for
from graphs import assert_agrees, random_graph

from nnf_trainer.backends.base import Options
from nnf_trainer.backends.cuda import render
from nnf_trainer.backends.cuda.launches import Persistent, Repeat, launches_of
from nnf_trainer.backends.cuda.persistent import register_sources
from nnf_trainer.backends.cuda.planning import PLAIN, Plan, lay_out
from nnf_trainer.graph import composites, convolution, ops, randomness
from nnf_trainer.graph.attention import Attention
from nnf_trainer.graph.autodiff import gradients
from nnf_trainer.graph.ir import Graph, apply
from nnf_trainer.graph.op_table import FLOAT_MAPS

pytestmark = pytest.mark.cuda
OPTIONS = Options(CUDA)
LIBRARY = Plan(largest_matmul=0)
WAVEFRONT = Plan(persistent=False)
EDGES = [0.0, -0.0, 1e-6, -1e-6, 0.5, 1.5, 2.5, -2.0, 3.0, 100.0, -100.0, math.inf, -math.inf, math.nan]


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def agrees(graph, tensors, plan=DEFAULT_PLAN, **options):
    assert_agrees(functools.partial(build, plan=plan), graph, tensors, device=CUDA, **options)


def graph_of(function, *tensors, differentiate=False):
    """The function's results as outputs, with the gradients of the first if asked."""
    given = {f"x{i}": x for i, x in enumerate(tensors)}
    inputs = {name: ops.placeholder(name, x.shape, x.dtype) for name, x in given.items()}
    results = list(function(*inputs.values()))
    if differentiate:
        y, wrt = results[0], list(inputs.values())
        given["g"], inputs["g"] = torch.randn(y.shape).to(y.dtype), ops.placeholder("g", y.shape, y.dtype)
        results += filter(None, gradients([y], [inputs["g"]], wrt))
    return Graph(inputs, {f"y{i}": y for i, y in enumerate(results)}), given


def float_ops(dtype):
    def function(a, b):
        yield from (apply(op, a) for op in sorted(FLOAT_MAPS - {"pow"} | {"neg", "abs"}))
        binary = ("add", "sub", "mul", "div", "rem", "pow", "maximum", "minimum", "lt", "le", "eq", "ne")
        yield from (apply(op, a, b) for op in binary)
        yield from (ops.reduce(op, a * b, [1]) for op in ("max", "min"))
        yield apply("maximum", ops.full((), 0.5, dtype), b)
        yield from (1 / -a, 1 / ops.where(a < b, -0.0, a), ops.cast(a, torch.bool))

    values = torch.tensor(EDGES, dtype=dtype)
    return graph_of(function, *(x.contiguous() for x in torch.meshgrid(values, values, indexing="ij")))


def integer_ops():
    def function(a, b, seed, places):
        for dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
            x, y = ops.cast(a, dtype), ops.cast(b, dtype)
            yield from (apply(op, x, y) for op in ("add", "mul", "div", "rem", "maximum", "xor", "lt"))
            yield from (-x, apply("abs", x), ops.reduce("min", x), ops.scatter_add(x, places, y, 0))
        p, q = a < 0, b < 1
        yield from (p & q, p | q, ~p, p < q, apply("eq", p, q), ops.cast(p, torch.float32), ops.every(p))
        yield from (randomness.uniform(seed, 3, (5, 7)), ops.take(a, b, 0))

    a, b = torch.randint(-200, 200, (33,)), torch.randint(-3, 40, (33,))
    return graph_of(function, a, b, torch.tensor([-5, 77], dtype=torch.int32), torch.randint(33, (33,)))


def long_rows():
    def function(x, w):
        y = composites.log_softmax(x, 1) + composites.normalize(x, [1], 0.1)
        return [y, ops.reduce("max", w, [0]), ops.matmul(x, w), composites.softmax(w, 0)]

    return graph_of(function, torch.randn(3, 2311), torch.randn(2311, 17) / 50, differentiate=True)


def products(dtype):
    def function(a, b, bias, c):
        return [apply("tanh", ops.matmul(a, b) + bias), ops.matmul(c, ops.transpose(c))]

    shapes = ((33, 65), (65, 17), (17,), (3, 17, 40))
    if dtype == torch.float64:  # summed without `tl.dot`, which takes long to interpret
        shapes = ((7, 17), (17, 5), (5,), (3, 2, 7))
    return graph_of(function, *((torch.randn(x) / 4).to(dtype) for x in shapes), differentiate=True)


def stacked_cells(layers, gated, reverse=False, batch=3, width=5, steps=7):
    def layer(x, w, u):
        def step(carries, items):
            z = items[0] + ops.matmul(carries[0], u)
            if not gated:
                return [apply("tanh", z)]
            keep, new = (ops.narrow(z, 1, start, width) for start in (0, width))
            c = apply("sigmoid", keep) * carries[1] + apply("tanh", new)
            return [apply("tanh", c), c]

        start = [ops.full((batch, width), 0, x.dtype)] * (1 + gated)
        states = ops.scan(step, start, [ops.matmul(x, w)], steps, reverse)[0]
        return ops.narrow(states, 0, 1 - reverse, steps)

    def function(x, *weights):
        for w, u in zip(weights[::2], weights[1::2]):
            x = layer(x, w, u)
        return [x]

    weights = [torch.randn(width, width * (1 + gated)) / width**0.5 for _ in range(2 * layers)]
    return graph_of(function, torch.randn(steps, batch, width), *weights, differentiate=True)


def tasks_of(layout):
    return [task for launch in launches_of(layout.stages) for task in launch.tasks]


@pytest.mark.parametrize("seed", range(0, 12, 3))
def test_random_graphs(seed):
    agrees(*random_graph(range(seed, seed + 3)))


@pytest.mark.parametrize(
    "options",
    [
        {"fusion_level": 0},
        {"fusion_level": 2},
        {"block_fusion": False},
        {"plan": LIBRARY},
        {"plan": WAVEFRONT},
    ],
    ids=["unfused", "no epilogues", "no sharing", "library", "wavefront"],
)
def test_random_graphs_under_other_choices(options):
    agrees(*random_graph(range(30, 33)), **options)


def test_a_library_call_on_a_broadcast_view():
    agrees(*random_graph([170, 1170], torch.float64), plan=LIBRARY)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 250))
def test_many_random_graphs(seed):
    dtype = torch.float64 if seed % 5 == 0 else torch.float32
    agrees(*random_graph([seed, seed + 1000], dtype), plan=[Plan(), WAVEFRONT, LIBRARY][seed % 3])


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-6), (torch.float64, 1e-14), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)],
)
def test_floating_point_ops_at_their_edges(dtype, tolerance):
    agrees(*float_ops(dtype), tolerance=tolerance)


def test_integer_and_bool_ops():
    agrees(*integer_ops(), tolerance=0)


def test_rows_longer_than_a_tile():
    agrees(*long_rows())


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 2e-5), (torch.float64, 1e-12), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)],
)
def test_matmuls(dtype, tolerance):
    agrees(*products(dtype), tolerance=tolerance)


def test_wide_offsets(monkeypatch):
    monkeypatch.setattr(render, "_LARGEST_INT32_SPACE", 0)
    agrees(*stacked_cells(1, gated=True))
    agrees(*random_graph(range(3)), plan=WAVEFRONT)


def test_scatter_adds_in_order_when_determinism_is_asked_for():
    base, places, values = torch.randn(4, 7), torch.randint(4, (17, 1)), torch.randn(17, 7)
    graph, tensors = graph_of(lambda *operands: [ops.scatter_add(*operands, 0)], base, places, values)
    torch.use_deterministic_algorithms(True)
    try:
        agrees(graph, tensors, tolerance=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("sizes", "taps", "stride", "padding", "groups"),
    [
        ((9,), (3,), (2,), [(2, 0)], 1),
        ((7, 6), (3, 2), (1, 2), [1, (-1, 2)], 2),
        ((4, 5, 3), (2, 3, 1), (1, 1, 1), [1, 0, 0], 4),
    ],
)
def test_convolutions_call_the_library(sizes, taps, stride, padding, groups):
    def function(x, w):
        return [convolution.conv(x, w, stride, padding, [1] * len(taps), groups)]

    x, w = torch.randn(2, 4, *sizes), torch.randn(8, 4 // groups, *taps)
    graph, tensors = graph_of(function, x, w, differentiate=True)
    assert sum(step.kind == "call" for step in lay_out(graph, OPTIONS, Plan()).program.steps) == 3
    agrees(graph, tensors)


@pytest.mark.parametrize(("causal", "masked"), [(True, False), (False, True), (True, True)])
def test_attention(causal, masked):
    def function(q, k, v, bias):
        return [Attention(q, k, v, 0.3, causal, ops.stop_gradient(bias) if masked else None).node()]

    bias = torch.randn(2, 1, 5, 7)
    bias[0, 0, 2] = bias[1, 0, :, 4:] = -math.inf
    operands = [torch.randn(2, 3, length, 8) for length in (5, 7, 7)]
    graph, tensors = graph_of(function, *operands, bias, differentiate=True)
    calls = sum(step.kind == "call" for step in lay_out(graph, OPTIONS, Plan()).program.steps)
    assert calls == (0 if causal and masked else 2)
    agrees(graph, tensors)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_narrow_loop_is_one_kernel_with_its_state_in_registers(gated, batch):
    graph, tensors = stacked_cells(2, gated, reverse=batch == 1, batch=batch)
    loops = [task for task in tasks_of(lay_out(graph, OPTIONS, Plan())) if isinstance(task, Persistent)]
    assert len(loops) == 4
    assert all(map(register_sources, loops))
    agrees(graph, tensors)


def test_a_loop_whose_rows_meet_is_not_cut_by_rows():
    def function(x, w):
        def step(carries, items):
            return [composites.normalize(ops.matmul(carries[0], w) + items[0], [0], 0.5)]

        return ops.scan(step, [ops.select(x, 0, 0)], [x], 5)

    graph, tensors = graph_of(function, torch.randn(5, 4, 6), torch.randn(6, 6), differentiate=True)
    assert not any(isinstance(task, Persistent) for task in tasks_of(lay_out(graph, OPTIONS, Plan())))
    agrees(graph, tensors)


@pytest.mark.parametrize(("gated", "reverse"), [(False, True), (True, False)])
def test_stacked_loops_run_as_one_wavefront_each_way(gated, reverse):
    graph, tensors = stacked_cells(3, gated, reverse)
    layout = lay_out(graph, OPTIONS, WAVEFRONT)
    assert sum(isinstance(stage, Repeat) for stage in layout.stages) == 2
    assert layout.launch_count < 0.7 * lay_out(graph, OPTIONS, PLAIN).launch_count
    agrees(graph, tensors, plan=WAVEFRONT)


def test_source_does_not_grow_with_the_length_of_a_loop():
    for plan in (Plan(), WAVEFRONT):
        layouts = [lay_out(stacked_cells(2, True, steps=n)[0], OPTIONS, plan) for n in (16, 160)]
        short, long = (len(render.module_text(layout.kernels.values())) for layout in layouts)
        assert long < 1.3 * short


@pytest.fixture
def precision(request):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, request.param
    yield request.param
    matmul.fp32_precision = before


@pytest.mark.parametrize("precision", ["tf32", "ieee"], indirect=True)
def test_tf32_follows_torch(precision):
    text = render.module_text(lay_out(products(torch.float32)[0], OPTIONS, Plan()).kernels.values())
    assert text.count("tl.dot(") == text.count(f'input_precision="{precision}"') > 0


@pytest.mark.parametrize("precision", ["tf32"], indirect=True)
def test_tf32_rounds_its_operands_to_the_nearest(precision):
    near_a_step = 1 + 2.0**-10 - 2.0**-13
    x = torch.tensor([near_a_step, -near_a_step, 1 + 2.0**-13, math.inf, math.nan] + [0] * 11)
    graph, tensors = graph_of(lambda a, b: [ops.matmul(a, b)], x.diag(), torch.ones(16, 16))
    step = build(graph, Options(CUDA))
    step.bind({name: x.to(CUDA) for name, x in tensors.items()})
    rounded = torch.tensor([1 + 2.0**-10, -1 - 2.0**-10, 1, math.inf, math.nan])
    torch.testing.assert_close(step([])[0][:5, 0].cpu(), rounded, rtol=0, atol=0, equal_nan=True)


COMPILED = {
    "float32 ops": lambda: float_ops(torch.float32),
    "bfloat16 matmuls": lambda: products(torch.bfloat16),
    "persistent loop": lambda: stacked_cells(1, gated=True),
}
COMPILED_SLOWLY = {
    "float64 ops": lambda: float_ops(torch.float64),
    "float16 ops": lambda: float_ops(torch.float16),
    "integer ops": integer_ops,
    "long rows": long_rows,
    "float64 matmuls": lambda: products(torch.float64),
    **{f"random {seed}": functools.partial(random_graph, range(seed, seed + 3)) for seed in range(0, 36, 3)},
}


@pytest.mark.parametrize(
    "capability",
    [x if x in (80, 90) else pytest.param(x, marks=pytest.mark.slow) for x in SHARED_MEMORY],
)
@pytest.mark.parametrize(
    "name", [*COMPILED, *(pytest.param(x, marks=pytest.mark.slow) for x in COMPILED_SLOWLY)]
)
def test_kernels_compile_for_real_chips(name, capability):
    graph, _ = (COMPILED | COMPILED_SLOWLY)[name]()
    assert compile_for(lay_out(graph, OPTIONS, Plan()), capability)
