"""Where torch's result is exact, so is ours: a floor or a comparison would magnify the last bit."""

import math

import pytest
import torch
import torch.nn.functional as F
from exporting import Probe, assert_exports_faithfully, batch
from helpers import Twins, mlp
from torch import nn

from nnf_trainer import Trainer
from nnf_trainer.frontend import aten_rules

ENGINES = pytest.mark.parametrize("engine", ["native", "reference"])
INF, NAN = math.inf, math.nan


def assert_exact(cases, dtype, engine, signed_zeros=False):
    """Each case is a function and its operands. All are compiled as one program."""

    class Cases(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Parameter(torch.ones(1))

        def forward(self, operands):
            return {name: function(*operands[name]) for name, (function, *_) in cases.items()}

    operands = {
        name: [torch.as_tensor(x, dtype=torch.float64).to(dtype) for x in numbers]
        for name, (_, *numbers) in cases.items()
    }
    got = Trainer(Cases(), engine=engine, strict=True, verify=False).predict(operands)
    wanted = Cases()(operands)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    for name in cases if signed_zeros else ():
        zeros = wanted[name] == 0
        assert torch.equal(got[name].signbit()[zeros], wanted[name].signbit()[zeros]), name


def pairs(first, second):
    return torch.cartesian_prod(*(torch.tensor(x, dtype=torch.float64) for x in (first, second))).unbind(1)


@ENGINES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_results(dtype, engine):
    lowest, highest = (-149, 127) if dtype == torch.float32 else (-1074, 1023)
    exponents, edges = list(range(lowest, highest + 1)), [0.0, -0.0, INF, -INF, NAN, -1.0]
    counts = list(range(1, 66))
    equal_rows = (torch.rand(65, 1, dtype=torch.float64) * 100).repeat(1, 7)
    whole_means = torch.randint(9, (40, 1, 6, 7)).double()
    whole_means[:, :, 0, 0] -= whole_means.sum((2, 3)) % 42
    cases = {
        "log2": (torch.log2, [2.0**n for n in exponents] + edges),
        "log10": (torch.log10, [float(f"1e{n}") for n in range(-30, 31)] + edges),
        "exp2": (torch.exp2, exponents + edges),
        "powers of two": (lambda x: 2**x, list(range(-60, 60))),
        "powers of ten": (lambda x: 10**x, list(range(11))),
        "whole powers": (torch.pow, *pairs([-3, 0, 1, 2, 5, 10], [0, 1, 2, 3, 4, 7])),
        "roots": (lambda x: x**0.5, [n * n for n in counts] + edges),
        "rsqrt": (torch.rsqrt, [4.0**n for n in range(-20, 20)] + edges),
        "reciprocal": (torch.reciprocal, [2.0**n for n in range(-20, 20)] + edges),
        "multiples": (lambda x: x / 49, [49 * n for n in counts]),
        "exp": (torch.exp, [0, -INF, INF, NAN] * 5),
        "log": (torch.log, [1, *edges] * 3),
        "tanh": (torch.tanh, [0, 30, -30, INF, -INF, NAN] * 3),
        "sigmoid": (torch.sigmoid, [0, 50, -800, INF, -INF, NAN] * 3),
        "tan": (lambda x: x.tan().float(), [0, math.pi / 4, -math.pi / 4, INF, NAN] * 4),
        "cosh": (lambda x: x.cosh(), [0, INF, -INF, NAN] * 5),
        "hypot": (torch.hypot, [3, 5, 0, INF], [4, 12, 0, NAN]),
        "logaddexp": (torch.logaddexp, [3, -INF, INF, INF, NAN], [-INF, -INF, INF, -INF, 0]),
        "logaddexp2": (torch.logaddexp2, counts, counts),
        "xlogy": (torch.xlogy, *pairs([0, 2, INF], [0, 1, INF, NAN, -1])),
        "lerp to an end": (torch.lerp, *pairs([0.1, 1e9, -7.3], [0.3, 5]), [0, 1] * 3),
        "var": (lambda x: x.var(1), equal_rows),
        "std": (lambda x: x.std(1), equal_rows),
        "var_mean": (lambda x: torch.stack(torch.var_mean(x, 1)), equal_rows),
        "std_mean": (lambda x: torch.stack(torch.std_mean(x)), [0.1] * 1001),
        "mean": (lambda x: x.mean(1), [[n - 1, n, n + 1] * 7 for n in counts]),
        "adaptive mean": (lambda x: F.adaptive_avg_pool2d(x.repeat(1, 1, 2, 1), (2, 1)), whole_means),
        "norm": (lambda x: x.norm(dim=1), [[3, 4], [5, -12], [0, 0], [INF, 1]]),
        "norm of one": (lambda x: x.norm(dim=1), [[1e30], [-1e-30], [0.1]]),
        "linspace": (lambda x: x + torch.linspace(-1, 2, 31, dtype=x.dtype), [0]),
        "logspace": (lambda x: x + torch.logspace(-3, 3, 19, dtype=x.dtype), [0]),
        "arange": (lambda x: x + torch.arange(-1, 4, 0.1, dtype=x.dtype), [0]),
        "hann_window": (lambda x: x + torch.hann_window(24, dtype=x.dtype), [0]),
    }
    assert_exact(cases, dtype, engine)


@ENGINES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_division_and_rounding_at_ties_and_signed_zeros(dtype, engine):
    numbers = [sign * x for x in (0.0, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 6.0, 49.0, INF) for sign in (1, -1)] + [
        NAN
    ]
    binary = (torch.floor_divide, torch.remainder, torch.fmod, torch.div)
    unary = (torch.round, torch.floor, torch.ceil, torch.trunc, torch.frac, torch.sign, torch.neg)
    cases = {function.__name__: (function, *pairs(numbers, numbers)) for function in binary}
    cases |= {function.__name__: (function, numbers) for function in unary}
    cases["by a number"] = (lambda x: x // 0.1, numbers)
    assert_exact(cases, dtype, engine, signed_zeros=True)


@ENGINES
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="torch does not fuse here")
def test_a_fused_multiply_add_rounds_once(engine):
    operands = pairs([n / 4 for n in range(-16, 16)], list(range(-32, 32)))
    cases = {
        "lerp": (lambda a, b: a.lerp(b, 0.3), *operands),
        "add": (lambda a, b: a.add(b, alpha=0.1), *operands),
        "sub": (lambda a, b: a.sub(b, alpha=0.1), *operands),
    }
    assert_exact(cases, torch.float32, engine)


@ENGINES
def test_half_precision_rounds_a_number_before_it_uses_it(engine):
    numbers = [0.1, 0.3, 1, 3, 10, 100, 1000, 8192, -7]
    cases = {
        "remainder": (lambda x: x % 0.1, numbers),
        "remainder of a number": (lambda x: 0.3 % x, numbers),
        "fmod": (lambda x: x.fmod(0.1), numbers),
        "pow": (lambda x: x ** (1 / 3), numbers),
        "log2": (torch.log2, [2.0**n for n in range(-100, 100)]),
    }
    assert_exact(cases, torch.bfloat16, engine)


def test_the_floor_of_a_logarithm_in_a_later_batch():
    twins = Twins(mlp(), lambda y, size: y.square().mean() * size.log2().floor().sum())
    for size in (100.0, 8192.0):
        twins.step(torch.randn(4, 5), torch.full((17,), size))


FORMULAS = {
    "log2": lambda y: (y.abs() + 1).log2() + (y.abs() + 1).log10(),
    "var": lambda y: y.var(1) + torch.var_mean(y, 1)[1],
    "fused": lambda y: y.add(y * y, alpha=0.1).addcmul(y, y, value=0.3),
    "tan": lambda y: (y / 4).tan() + y.sinh() + y.cosh(),
    "pool": lambda y: F.adaptive_avg_pool2d(y[None], (2, 2)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_their_gradients(dtype):
    def function(m, x):
        y = m.a(x)
        results = [f(y) for f in FORMULAS.values()] + [y.lerp(m.b(x), y.sigmoid()), *torch.std_mean(y, 0)]
        return torch.cat([result.flatten() for result in results])

    tolerance = 1e-4 if dtype == torch.float32 else 1e-12
    assert_exports_faithfully(Probe(function).to(dtype), batch().to(dtype), tolerance=tolerance)


@pytest.mark.parametrize("name", ["log2", "var", "fused", "pool"])
def test_onnxruntime_differentiates_them(name):
    pytest.importorskip("onnxruntime.training")
    twins = Twins(mlp(), lambda y, _: FORMULAS[name](y).sum(), engine="onnxruntime")
    twins.train(torch.randn(4, 5), None)


def test_onnxruntime_runs_an_exported_step_that_has_them(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    x = torch.randn(4, 5)
    trainer = Trainer(mlp(), lambda y, _: sum(f(y).sum() for f in FORMULAS.values()), engine="reference")
    trainer.export(tmp_path / "step.onnx", x, None)
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx", providers=["CPUExecutionProvider"])
    (loss,) = session.run(["loss"], {"input_0": x.numpy()})
    torch.testing.assert_close(torch.tensor(loss), trainer(x, None))


TENSOR_OVERLOADS = {
    "clamp.Tensor": lambda y, n: y.clamp(-n, n) + y.clamp(max=n) + y.clamp(n, -n),
    "clamp_min.Tensor": lambda y, n: y.clamp_min(n),
    "clamp_max.Tensor": lambda y, n: y.clamp_max(n),
    "pow.Tensor_Tensor": lambda y, n: (y.abs() + 1) ** n + n**y,
    "lerp.Tensor": lambda y, n: y.lerp(y * y, n),
    "where.self": lambda y, n: torch.where(y > n, y, n),
    "masked_fill.Tensor": lambda y, n: y.masked_fill(y > 0, n),
    "fill.Tensor": lambda y, n: y.clone().fill_(n) * y,
    "remainder.Tensor": lambda y, n: y % n,
    "fmod.Tensor": lambda y, n: y.fmod(n),
}


@pytest.mark.parametrize("name", TENSOR_OVERLOADS)
def test_a_number_as_a_tensor_of_no_axes_has_a_direct_rule(name, monkeypatch):
    packet, overload = name.split(".")
    found = aten_rules.find(getattr(getattr(torch.ops.aten, packet), overload))
    answers = []
    emit = found.emit
    monkeypatch.setitem(vars(found), "emit", lambda *a, **k: answers.append(emit(*a, **k)) or answers[-1])

    def function(m, x, number):
        y = m.a(x)
        tied = y - y.detach() + (x * 2).round() / 2  # some elements equal the number
        return TENSOR_OVERLOADS[name](tied, number)

    assert_exports_faithfully(Probe(function), batch(), torch.tensor(0.5, dtype=torch.float64))
    assert answers and NotImplemented not in answers
