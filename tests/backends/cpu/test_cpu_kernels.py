"""Generated C++ against the reference interpreter, with the arena filled with NaN."""

import math
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from graphs import assert_agrees, random_graph
from poisoning import harsh  # noqa: F401

from nnf_trainer.backends import cpu
from nnf_trainer.backends.base import Options
from nnf_trainer.backends.cpu import compiler, cycles, library, matmul, team, tiling
from nnf_trainer.backends.cpu.cores import core_of
from nnf_trainer.backends.cpu.machine import Grid, Machine
from nnf_trainer.backends.cpu.panels import share_packing
from nnf_trainer.backends.cpu.source import render
from nnf_trainer.graph import composites, ops, randomness
from nnf_trainer.graph.autodiff import gradients
from nnf_trainer.graph.interpreter import evaluate
from nnf_trainer.graph.ir import Check, Graph, Slot, apply
from nnf_trainer.graph.op_table import ARITHMETIC, COMPARISONS, FLOAT_MAPS

CPU = torch.device("cpu")
BINARY = {"pow", "add", "sub", "mul", "div", "rem", "maximum", "minimum", *COMPARISONS}


def graph_of(function, **tensors):
    inputs = {name: ops.placeholder(name, x.shape, x.dtype) for name, x in tensors.items()}
    return Graph(inputs, function(**inputs)), tensors


@pytest.mark.parametrize("first", range(0, 24, 8))
def test_random_graphs(first):
    assert_agrees(cpu.build, *random_graph(range(first, first + 8)))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 500, 8))
def test_many_random_graphs(first):
    assert_agrees(cpu.build, *random_graph(range(first, first + 8), count=10), tolerance=1e-4)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_random_graphs_with_less_fusion(level):
    assert_agrees(cpu.build, *random_graph(range(30 + 3 * level, 33 + 3 * level)), fusion_level=level)


def test_random_graphs_in_double_precision():
    assert_agrees(cpu.build, *random_graph(range(40, 46), torch.float64), tolerance=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_float_ops_at_their_edges(dtype):
    edges = [
        0.0,
        -0.0,
        1,
        -1,
        0.5,
        1.5,
        -2.5,
        1e-6,
        1e-40,
        88.5,
        100,
        -100,
        3e4,
        1e30,
        math.inf,
        -math.inf,
        math.nan,
    ]
    values = torch.tensor(edges).to(dtype)

    def every_op(a, b):
        found = {
            op: apply(op, a, b) if op in BINARY else apply(op, a)
            for op in FLOAT_MAPS | ARITHMETIC | COMPARISONS
        }
        return {**found, "max": ops.reduce("max", a + b, [1]), "min": ops.reduce("min", a * b, [0])}

    graph, tensors = graph_of(
        every_op, a=values.expand(17, 17).clone(), b=values.expand(17, 17).T.contiguous()
    )
    program = cpu.build(graph, Options(CPU))
    program.bind(tensors)
    # Against float64, because PyTorch's narrow erf and fmod are themselves off at some of these points.
    exact, wide = graph_of(every_op, **{name: x.double() for name, x in tensors.items()})
    expected = evaluate(list(exact.outputs.values()), {exact.inputs[name]: x for name, x in wide.items()})
    for name, actual, wanted in zip(graph.outputs, program(()), expected):
        wanted = wanted.to(actual.dtype)
        bounds = {"rtol": 4 * torch.finfo(dtype).eps, "atol": torch.finfo(dtype).tiny}
        torch.testing.assert_close(
            actual, wanted, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}", **bounds
        )


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float32, 80), (torch.float64, 700)])
def test_vector_functions_are_within_four_ulp(dtype, largest):
    """For float64 the reference is libm, which is itself within one or two."""
    generator = torch.Generator().manual_seed(0)
    x, scale = (draw(100_000, generator=generator, dtype=dtype) for draw in (torch.randn, torch.rand))
    x = (x * 10 ** (scale * 9 - 6.5)).clamp(-largest, largest)
    names = ["exp", "expm1", "tanh", "sigmoid", "erf", "sin", "cos", "log", "log1p"]
    graph, tensors = graph_of(
        lambda x, y: {op: apply(op, y if "log" in op else x) for op in names}, x=x, y=x.abs()
    )
    program = cpu.build(graph, Options(CPU))
    program.bind(tensors)
    for name, actual in zip(names, program(())):
        exact = getattr(torch, name)(tensors["y" if "log" in name else "x"].double())
        ulp = 2 ** exact.abs().log2().floor() * torch.finfo(dtype).eps
        assert ((actual - exact).abs() / ulp).max() <= 4, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_vector_functions_where_they_saturate(dtype):
    info = torch.finfo(dtype)
    ends = torch.tensor([info.max, info.tiny, info.tiny * info.eps, info.eps], dtype=torch.float64).log()
    x = (ends.view(4, 1, 1) * torch.tensor([[1], [-1], [0.5]]) + torch.linspace(-3, 3, 64)).to(dtype)
    names = ["exp", "expm1", "tanh", "sigmoid", "erf"]
    graph, tensors = graph_of(
        lambda x, y: {op: apply(op, x) for op in names} | {"log": apply("log", y)}, x=x, y=x.exp()
    )
    program = cpu.build(graph, Options(CPU))
    program.bind(tensors)
    expected = [*(getattr(torch, name)(x) for name in names), x.exp().log()]
    torch.testing.assert_close(program(()), expected, rtol=4 * info.eps, atol=4 * info.tiny * info.eps)


def test_integers_bools_and_casts():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    dtypes += [torch.float16, torch.bfloat16, torch.float32, torch.float64]

    def every_op(a, b, seed):
        found = {
            f"{op}{dtype}": apply(op, ops.cast(a, dtype), ops.cast(b, dtype))
            for op in ("add", "mul", "div", "rem", "xor", "lt", "maximum")
            for dtype in dtypes[1:6:2]
        }
        sources = {dtype: ops.cast(apply("abs", b), dtype) for dtype in dtypes}
        found |= {f"{x}{y}": ops.cast(sources[x], y) for x in dtypes for y in dtypes[::3]}
        found |= {
            "bools": (a < b) < (b < 0),
            "any": ops.reduce("sum", a < -110, [1]),
            "neg": -apply("abs", a),
        }
        return {**found, "uniform": randomness.uniform(seed, 3, (7, 37)), "sum": ops.reduce("sum", a, [0])}

    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(-120, 120, (7, 37), generator=generator),
        torch.randint(-3, 4, (7, 37), generator=generator),
    )
    seed = torch.tensor([-5, 12345], dtype=torch.int32)
    assert_agrees(cpu.build, *graph_of(every_op, a=a, b=b, seed=seed), tolerance=0)


def test_transposing_copies_of_each_width():
    dtypes = [torch.int8, torch.int16, torch.float16, torch.bfloat16, torch.float32, torch.float64]
    tensors = {str(dtype): (torch.randn(3, 48, 80) * 30).to(dtype) for dtype in dtypes}
    graph, _ = graph_of(lambda **xs: {name + "y": ops.transpose(x) for name, x in xs.items()}, **tensors)
    assert_agrees(cpu.build, graph, tensors, tolerance=0)


@pytest.fixture
def choosing_by(request, monkeypatch):
    """The cost model, or else chance with that seed: whichever blocking is chosen must be right."""
    if request.param != "cost":
        rng = random.Random(request.param)
        monkeypatch.setattr(cycles, "estimate", lambda *_: rng.random())
    monkeypatch.setattr(tiling, "_cheapest", tiling._cheapest.__wrapped__)


@pytest.mark.parametrize(
    "choosing_by",
    ["cost", 0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))],
    indirect=True,
)
def test_matmuls_that_need_blocking_and_packing(choosing_by):
    shapes = [(70, 300, 900), (300, 70, 450), (5, 130, 790), (16, 10, 4096), (700, 3, 33), (1, 600, 600)]
    shapes += [(65, 37, 5), (7, 500, 12), (33, 17, 1)]
    tensors, outputs = {}, {}
    generator = torch.Generator().manual_seed(0)

    def operand(name, rows, columns, transposed):
        shape = (columns, rows) if transposed else (rows, columns)
        tensors[name] = torch.randn(shape, generator=generator)
        x = ops.placeholder(name, shape, torch.float32)
        return ops.transpose(x) if transposed else x

    for m, n, k in shapes:
        for left, right in [(0, 0), (0, 1), (1, 0)]:
            name = f"{m}x{n}x{k}:{left}{right}"
            outputs[name + "y"] = ops.matmul(
                operand(name + "a", m, k, left), operand(name + "b", k, n, right)
            )
    inputs = {name: ops.placeholder(name, x.shape, x.dtype) for name, x in tensors.items()}
    assert_agrees(cpu.build, Graph(inputs, outputs), tensors)


@pytest.mark.parametrize("choosing_by", [0], indirect=True)
def test_any_blocking_stores_a_wide_result_by_whole_vectors(choosing_by):
    """Scattered, rows that lie a power of two apart would evict each other from the cache."""
    x, w = (ops.placeholder(name, (n, 576), torch.float32) for name, n in (("x", 192), ("w", 49152)))
    graph = Graph({"x": x, "w": w}, {"y": ops.matmul(x, ops.transpose(w)) * 2})
    (kernel,) = (step for step in cpu.lower(graph, Options(CPU)).steps if step.operands)
    machine = Machine(vector_bytes=64, registers=32, threads=2)
    for _ in range(50):
        plan = tiling.choose_tiling(kernel, machine, in_loop=False)
        assert matmul._epilogue_variable(kernel, plan, machine).extent == 49152


def test_products_cut_along_two_axes(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    monkeypatch.setattr(tiling, "_cheapest", tiling._cheapest.__wrapped__)
    monkeypatch.setattr(cycles, "estimate", lambda plan, *_: rng.random() - isinstance(plan.part.split, Grid))

    def products(x, w, xs, ws):
        y = apply("tanh", ops.matmul(x, w))
        return {
            "y": ops.reduce("max", y, [1]),
            "dw": ops.matmul(ops.transpose(x), y),
            "ys": ops.matmul(xs, ws),
        }

    shapes = {"x": (301, 290), "w": (290, 117), "xs": (2, 150, 131), "ws": (2, 131, 111)}
    graph, tensors = graph_of(products, **{name: torch.randn(shape) / 8 for name, shape in shapes.items()})
    assert_agrees(cpu.build, graph, tensors)
    program, machine = cpu.lower(graph, Options(CPU)), Machine(vector_bytes=32, registers=16, threads=6)
    actions = team.plan_actions(program.steps, machine, program.offsets)
    assert sum(isinstance(x.code.split, Grid) for x in actions if isinstance(x, team.SharedKernel)) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_whose_packing_is_shared(monkeypatch, dtype):
    monkeypatch.setattr(cycles, "shared_packing", lambda *_: -math.inf)

    def products(x, w, g, image):
        patches = ops.reshape(ops.window(image, 0, 3, 1, 1), (192, 3 * 64))
        return {
            "y": apply("tanh", ops.matmul(x, ops.transpose(w))),
            "dw": ops.matmul(ops.transpose(g), x),
            "convolved": ops.matmul(patches, g),
        }

    shapes = {"x": (192, 250), "w": (96, 250), "g": (192, 128), "image": (194, 64)}
    tensors = {name: torch.randn(shape, dtype=dtype) / 8 for name, shape in shapes.items()}
    graph, _ = graph_of(products, **tensors)
    matmuls = [x for x in cpu.build(graph, Options(CPU)).program.steps if x.kind == "matmul"]
    assert [any(x.buffer.name.startswith("panels") for x in y.operands) for y in matmuls] == [True] * 3
    assert_agrees(cpu.build, graph, tensors)


@pytest.mark.parametrize(("side", "threads", "is_shared"), [(2048, 64, True), (256, 1, False)])
def test_packing_is_shared_where_threads_would_repeat_it(side, threads, is_shared):
    x, w = ops.placeholder("x", (side, 512), torch.float32), ops.placeholder("w", (384, 512), torch.float32)
    program = cpu.lower(Graph({"x": x, "w": w}, {"y": ops.matmul(x, ops.transpose(w))}), Options(CPU))
    steps = share_packing(program.steps, Machine(vector_bytes=64, registers=32, threads=threads))
    assert [x.kind for x in steps] == ["map"] * is_shared + ["matmul"]


def test_a_slope_is_kept_in_place_of_its_argument():
    def with_gradients(x, w, v):
        y = ops.matmul(composites.gelu(ops.matmul(x, w)), v)
        return dict(zip(["y", "dw", "dv"], [y, *gradients([y], [y], [w, v])]))

    graph, tensors = graph_of(
        with_gradients, x=torch.randn(40, 20), w=torch.randn(20, 50), v=torch.randn(50, 30)
    )
    steps = cpu.build(graph, Options(CPU)).program.steps
    (activation,) = [x for x in steps if any(y.op in ("erf", "exp") for y in x.body)]
    assert len(activation.stores) == 2
    assert_agrees(cpu.build, graph, tensors)


def test_an_outer_product_is_not_stored():
    def function(x, w, scale):
        return {"y": ops.reduce("sum", ops.matmul(x, w) * scale, [2])}

    graph, tensors = graph_of(
        function, x=torch.randn(3, 70, 1), w=torch.randn(1, 33), scale=torch.randn(70, 33)
    )
    assert [kernel.kind for kernel in cpu.lower(graph, Options(CPU)).steps] == ["reduce"]
    assert_agrees(cpu.build, graph, tensors)


def padded_layer(x, w, g, count):
    """A layer whose rows from `count` on are padding: its three products, and the gradient of its bias."""
    real = ops.positions((x.shape[0], 1, 1), 0, count.dtype) < count
    x, g = (ops.where(real, value, 0) for value in (x, g))
    rows_of_x, rows_of_g = (
        ops.reshape(value, (value.size // value.shape[-1], value.shape[-1])) for value in (x, g)
    )
    y = apply("tanh", ops.matmul(x, w) * 0.1)
    return {
        "y": ops.where(~real, -1, y - ops.mean(y, [-1])),
        "dx": ops.where(real, ops.matmul(g, ops.transpose(w)), 0),
        "dw": ops.matmul(ops.transpose(rows_of_x), rows_of_g),
        "db": ops.reduce("sum", rows_of_g, [0]),
        "each": ops.where(real, ops.matmul(ops.transpose(x), g), 0),
    }


@pytest.mark.parametrize(
    "choosing_by",
    ["cost", 0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))],
    indirect=True,
)
@pytest.mark.parametrize("shape", [(1203, 1, 70, 90), (100, 7, 64, 33), (64, 1, 300, 500)])
def test_loops_stop_at_a_count(shape, choosing_by):
    rows, each, inputs, outputs = shape
    x, w, g = torch.randn(rows, each, inputs), torch.randn(inputs, outputs), torch.randn(rows, each, outputs)
    graph, _ = graph_of(padded_layer, x=x, w=w, g=g, count=torch.tensor(0))
    program = cpu.build(graph, Options(CPU, fed=("x", "w", "g", "count")))
    assert all(kernel.limit for kernel in program.program.steps if kernel.operands)
    for count in (-3, 0, 1, 17, 48, rows // 2 + 1, rows - 1, rows, 2**62):
        real = torch.arange(rows).view(rows, 1, 1) < count
        fed = [x.where(real, math.nan), w, g.where(real, math.nan), torch.tensor(count)]
        expected = evaluate(list(graph.outputs.values()), dict(zip(graph.inputs.values(), fed)))
        torch.testing.assert_close(program(fed), expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, real: {"whole": (y := ops.matmul(x, w)), "some": ops.where(real, y, 0)},
        lambda x, w, real: {"y": ops.where(real, y := ops.matmul(x, w), 0) + ops.reduce("sum", y, [0])},
        lambda x, w, real: {"y": ops.where(real, 0, ops.matmul(x, w))},
        lambda x, w, real: {"y": ops.where(ops.transpose(real), ops.matmul(x, w), 0)},
        lambda x, w, real: {"y": ops.matmul(ops.transpose(x), w)},  # 0 * inf is NaN
        lambda x, w, real: {"y": ops.matmul(ops.transpose(x), ops.where(real, w, 1))},
    ],
)
def test_loops_skip_nothing_that_counts(function):
    def masked(x, w, count):
        real = ops.positions((64, 1), 0, count.dtype) < count
        return function(ops.where(real, x, 0), w, real)

    graph, _ = graph_of(masked, x=torch.randn(64, 64), w=torch.randn(64, 64), count=torch.tensor(5))
    assert [kernel.limit for kernel in cpu.lower(graph, Options(CPU)).steps if kernel.operands] == [None]


@pytest.mark.parametrize("shape", [(40, 1, 70, 32), (33, 2, 57, 20), (2, 32, 45, 48)])
def test_sums_down_short_groups_of_columns(shape):
    def function(x, scale):
        scaled = x * scale
        centred = apply("exp", scaled - ops.reduce("max", scaled, [0, 1]))
        return {"centred": centred, "sum": ops.reduce("sum", centred, [0, 1])}

    graph, tensors = graph_of(function, x=torch.randn(shape), scale=torch.randn(*shape[:3], 1))
    assert "first_group" in render(cpu.lower(graph, Options(CPU)), Machine(32, 16, 3)).whole("step")
    assert_agrees(cpu.build, graph, tensors)


def test_long_sums_stay_accurate():
    tensors = {"even": torch.full((1 << 22,), 0.1), "prime": torch.full((1_000_003, 2), 0.1)}
    graph, _ = graph_of(
        lambda **xs: {name + "y": ops.reduce("sum", x, [0]) for name, x in xs.items()}, **tensors
    )
    program = cpu.build(graph, Options(CPU))
    program.bind(tensors)
    for total, x in zip(program(()), tensors.values()):
        torch.testing.assert_close(total.double(), x.double().sum(0, keepdim=True), rtol=5e-6, atol=0)


def test_updates_that_read_each_other():
    a, b, c = (ops.placeholder(name, (33, 33), torch.float32) for name in "abc")
    graph = Graph(
        {"a": a, "b": b, "c": c}, {"old": a}, {"a": b, "b": ops.transpose(b) + a, "c": ops.matmul(c, c)}
    )
    assert_agrees(cpu.build, graph, {name: torch.randn(33, 33) for name in "abc"})


def test_a_failed_check_stops_a_run_of_steps_with_earlier_ones_applied():
    total, x = (ops.placeholder(name, (300,), torch.float32) for name in ("total", "x"))
    check = Check(ops.every(x > 0), ValueError, "x is not positive")
    graph = Graph({"total": total, "x": x}, {"sum": ops.reduce("sum", total)}, {"total": total + x}, (check,))
    program, state = cpu.build(graph, Options(CPU, fed=("x",))), torch.zeros(300)
    program.bind({"total": state})
    assert program.repeat([torch.ones(3, 300)], 3)[0].flatten().tolist() == [0, 300, 600]
    batches = torch.ones(4, 300)
    batches[2, 299] = -1
    with pytest.raises(ValueError, match="x is not positive"):
        program.repeat([batches], 4)
    assert program.completed == 2
    assert state.eq(5).all()


def rerun_with(compiler, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-x", __file__]
    result = subprocess.run(
        command, env={**os.environ, "CXX": compiler, **environment}, capture_output=True, text=True
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("processor", ["haswell", "nehalem"])
def test_built_for_narrower_vectors(processor):
    """AVX2, and 16 bytes with no fused multiply-add."""
    rerun_with(f"g++ -march={processor}")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
def test_built_with_clang():
    rerun_with("clang++")


@pytest.mark.slow
def test_under_address_sanitizer():
    """Built without masked loads, which the sanitizer cannot see."""
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    flags = "-fsanitize=address -U__AVX2__ -U__AVX512BW__"
    rerun_with(f"g++ {flags}", LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0")


def test_parts_that_threads_take_as_they_go():
    rows = 8 * core_of(compiler.find_compiler().machine(3)).loop_rows
    x, w = ops.placeholder("x", (12, rows, 96), torch.float32), ops.placeholder("w", (96, 96), torch.float32)
    start = ops.full((rows, 96), 0, x.dtype)
    (states,) = ops.scan(
        lambda h, row: [apply("tanh", ops.matmul(h[0], w) + row[0])], [start], [ops.matmul(x, w)], 12
    )
    graph = Graph({"x": x, "w": w}, {"y": ops.matmul(states, ops.transpose(w))})
    tensors = {"x": torch.randn(x.shape), "w": torch.randn(w.shape) / 20}
    assert_agrees(cpu.build, graph, tensors)
    program = cpu.build(graph, Options(CPU))
    program.bind(tensors)
    actions = team.plan_actions(
        program.program.steps, compiler.find_compiler().machine(3), program.program.offsets
    )
    assert [x.body[0].split.parts for x in actions if isinstance(x, team.IndependentLoop)] == [8]
    (first,) = program(())
    assert all(torch.equal(program(())[0], first) for _ in range(20))


def test_an_empty_operand_of_a_call():
    x = ops.placeholder("x", (0, 3), torch.float32)
    (total,) = ops.call("aten.sum.dim_IntList", [x + 1], [((3,), x.dtype)], (Slot(0), (0,)))
    assert_agrees(cpu.build, Graph({"x": x}, {"y": total + 1, "z": x * 2}), {"x": torch.empty(0, 3)})


def test_a_gather_from_nothing_reads_nothing():
    graph, tensors = graph_of(lambda x, i: {"y": ops.gather(x, i, 0)}, x=torch.empty(0), i=torch.arange(3))
    program = cpu.build(graph, Options(CPU))
    program.bind(tensors)
    assert program(())[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(("amd", "calls"), [(False, 3), (True, 0)])
def test_large_products_go_to_the_library_where_it_is_faster(monkeypatch, amd, calls):
    monkeypatch.setattr(library, "_LARGE_PRODUCT", 20)
    monkeypatch.setattr(compiler.Compiler, "targets_amd", amd)

    def with_gradients(x, w):
        y = apply("tanh", ops.matmul(x, ops.move_axis(w, 0, 1)))
        return dict(zip(["y", "dx", "dw"], [y, *gradients([y], [y], [x, w])]))

    graph, tensors = graph_of(with_gradients, x=torch.randn(21, 33) / 4, w=torch.randn(20, 33) / 4)
    assert [step.kind for step in cpu.build(graph, Options(CPU)).program.steps].count("call") == calls
    assert_agrees(cpu.build, graph, tensors)


def test_wide_loop_weights_and_recomputed_norms():
    def network(x, w, scale):
        rows = ops.matmul(composites.normalize(x, [2], 1e-5) * scale, w)
        start = ops.full(x.shape[1:], 0, x.dtype)
        (h,) = ops.scan(
            lambda h, row: [apply("tanh", ops.matmul(h[0], w) + row[0])], [start], [rows], len(tensors["x"])
        )
        return dict(zip(["h", "dx", "dw", "dscale"], [h, *gradients([h], [h], [x, w, scale])]))

    tensors = {"x": torch.randn(6, 35, 320), "w": torch.randn(320, 320) / 30, "scale": torch.randn(320)}
    assert_agrees(cpu.build, *graph_of(network, **tensors))
