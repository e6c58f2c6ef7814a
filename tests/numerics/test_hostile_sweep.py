"""Generated code on later batches that are saturated, huge, tiny, equal, masked or empty."""

import itertools
import random
import re

import pytest
import torch
from sweeping import PRECISIONS, faults
from swept_functions import SINGLES, at_a_threshold, pairs

from nnf_trainer import Trainer
from nnf_trainer.graph import derivatives
from nnf_trainer.graph.ir import apply

pytestmark = pytest.mark.filterwarnings("ignore")
EVERY_FUNCTION = {name: function for group in SINGLES.values() for name, function in group.items()}

# Patterns of "precision | case | batch | tensor" in which we differ from eager, and why that is no fault.
EXCUSED = {
    r"attention \| equal \| gradient of [qk]": "noise in both, which eager happens to round away",
    r"bfloat16 .*softsign.* \| (huge|near overflow) \| gradient": "eager rounds two terms before they cancel",
    r"^float64 .*(hardsigmoid|binary_cross_entropy|its loss).* gradient": "eager has a float32 constant",
    r"^float64 .*expm1.* gradient": "libm and torch round to -1 a last place apart",
    r"^float64 \| (squashed|log of softmax).* gradient|tanhshrink, then": "it magnifies a last place",
    r"^float64 \| tanh \| in the \w+ tail \| gradient": "eager fuses the multiply-add of 1 - y * y",
    r"attention \| not finite .* for nan": "eager multiplies a NaN that the mask hides by a weight of zero",
    r"(float32|bfloat16) \| causal attention \| near overflow \| gradient": "scores overflow in both",
    r"^float16 \| causal attention \| far from zero \| gradient of [qk]": "float32's noise, times 200",
    r"max_pool \| masked \| gradient": "a window of -inf alone may give its gradient to the padding",
}


def assert_no_faults(cases, precision, **options):
    found = faults(cases, PRECISIONS[precision], **options)
    lines = [" | ".join((precision, *where, problem)) for where, problem in found.items()]
    lines = [line for line in lines if not any(re.search(pattern, line) for pattern in EXCUSED)]
    assert not lines, "\n".join(lines)


def some_functions(count, seed):
    return dict(random.Random(seed).sample(sorted(EVERY_FUNCTION.items()), count))


@pytest.mark.parametrize("precision", ["float32", "float16", "autocast_bfloat16"])
def test_a_slice(precision):
    assert_no_faults(some_functions(16, precision) | pairs(4, precision), precision)


def test_the_sweep_sees_a_fault_that_an_ordinary_batch_hides(monkeypatch):
    monkeypatch.setitem(
        derivatives.RULES, "sin", lambda g, y, x: (g * apply("cos", apply("minimum", x, 20)),)
    )
    found = faults({"sin": EVERY_FUNCTION["sin"]}, PRECISIONS["float32"], engine="reference")
    assert ("sin", "saturated", "gradient of x") in found
    assert all(batch != "ordinary" for _, batch, _ in found)


def combinations(groups, precisions):
    """Autocast changes the dtypes of layers and losses. The other groups meet those dtypes without it."""
    both = itertools.product(groups, precisions)
    return [(group, name) for group, name in both if group in ("layers", "losses") or "autocast" not in name]


@pytest.mark.slow
@pytest.mark.parametrize(("group", "precision"), combinations([*SINGLES, "pairs"], PRECISIONS))
def test_fixed_sizes(group, precision):
    assert_no_faults(SINGLES.get(group) or pairs(40, precision), precision)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "precision"),
    [
        *combinations(SINGLES, ["float16"]),
        ("reductions", "float32"),
        ("layers", "float32"),
        ("layers", "autocast_bfloat16"),
    ],
)
def test_ranges(group, precision):
    """Ranges end in the front end, so the interpreter will do."""
    unrolled = ["gru"] if "autocast" in precision else []  # which needs an exact length
    cases = {name: function for name, function in SINGLES[group].items() if name not in unrolled}
    assert_no_faults(cases, precision, ranges=True, engine="reference")


@pytest.mark.slow
def test_ranges_in_generated_code():
    assert_no_faults(some_functions(8, "ranges"), "float16", ranges=True)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "autocast_bfloat16"])
@pytest.mark.parametrize("past", [False, True], ids=["short of it", "past it"])
def test_both_sides_of_each_threshold(past, precision):
    functions, operands = at_a_threshold(past)
    assert_no_faults(functions, precision, operands=operands)


@pytest.mark.cuda
@pytest.mark.slow
def test_cuda_code():
    batches = ["saturated", "far from zero", "huge", "equal", "masked"]
    assert_no_faults(SINGLES["layers"] | SINGLES["losses"], "float16", batches=batches, device="cuda")


WHOLE_NUMBERS = {
    "sums": lambda a, b: torch.stack([a + b, a - b, -a, a.abs(), a * b, a * a * a, a.add(b, alpha=3)]),
    "what wraps, compared": lambda a, b: torch.stack([a + b < a, a * b == 0, a - b > 0, a.abs() < 0]),
    "what wraps, divided": lambda a, b: torch.stack([(a + b) // 3, (a * b) % 7, (a - b).fmod(5)]),
    "quotients": lambda a, b: torch.stack([a // (b | 1).clamp(min=3), a % (b | 1).clamp(min=3)]),
    "true quotients": lambda a, b: a / b,
    "bits": lambda a, b: torch.stack([a & b, a | b, a ^ b, ~a, a >> 1, a << 3]),
    "extremes": lambda a, b: torch.stack([a.maximum(b), a.clamp(1, 100), a.sign(), a.amax().expand_as(a)]),
    "totals": lambda a, b: torch.stack([a.cumsum(0), a.sum().expand_as(a), a.argmin().expand_as(a)]),
    "a total that wraps": lambda a, b: a.sum(dtype=a.dtype) < 0,
    "floats": lambda a, b: torch.stack([x.double() for x in (a.half(), a.bfloat16(), a.float(), a * 0.5)]),
    "narrower": lambda a, b: torch.stack([x.long() for x in (a.byte(), a.char(), a.short(), a.bool())]),
    "beside a half": lambda a, b: torch.stack([a + b.half(), a * b.half(), (a > b.half()).half()]),
}


@pytest.mark.parametrize(
    "dtype",
    [
        torch.int8,
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (torch.uint8, torch.int16, torch.int32, torch.int64)
        ),
    ],
    ids=str,
)
def test_integers_at_their_limits(dtype):
    def results(a, b):
        return {name: function(a, b) for name, function in WHOLE_NUMBERS.items()}

    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    edges = [low, low + 1, max(low, -1), 0, 1, 2, 100, high // 2 + 1, high - 1, high]
    a, b = torch.tensor(list(itertools.product(edges, edges)), dtype=dtype).T.contiguous()
    unused = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0)
    trainer = Trainer(results, optimizer=unused, strict=True, verify=False)
    trainer.predict(torch.ones_like(a), torch.ones_like(b))
    torch.testing.assert_close(trainer.predict(a, b), results(a, b), rtol=0, atol=0, equal_nan=True)
