"""The rule of docs/precision.md, and the other promises there, each on a case that once broke it."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from exporting import CPU, interpret
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nnf_trainer import Trainer
from nnf_trainer.export import export, same_draws
from nnf_trainer.graph.ir import toposort
from nnf_trainer.graph.rolling import roll
from nnf_trainer.onnx_io.importer import to_graph

attention = F.scaled_dot_product_attention


def ours_and_eagers(cases, device="cpu", autocast=None, **options):
    """Each case is a function and its operands. Gives its value and gradients, from a step and from eager."""
    leaves = {
        name: [x.clone().to(device).requires_grad_() for x in operands]
        for name, (_, *operands) in cases.items()
    }
    optimizer = torch.optim.SGD([x for operands in leaves.values() for x in operands], 0)

    def objective():
        values = {name: function(*leaves[name]) for name, (function, *_) in cases.items()}
        return {"loss": sum(x.double().sum() for x in values.values()), "values": values}

    def collected(result):
        found = {name: [result["values"][name].detach(), *(x.grad for x in leaves[name])] for name in cases}
        optimizer.zero_grad()
        return found

    trainer = Trainer(objective, optimizer=optimizer, strict=True, verify=False, **options)
    with torch.autocast(device, autocast, enabled=autocast is not None):
        ours, result = collected(trainer.backward()), objective()
    result["loss"].backward()
    return ours, collected(result)


def test_a_derivative_reads_the_result_as_it_was_rounded(device):
    x = torch.linspace(7, 12, 19).bfloat16()

    def wrong_label(p):
        return F.binary_cross_entropy(p.float(), torch.zeros_like(p).float())

    cases = {
        "sigmoid": (lambda x: wrong_label(x.sigmoid()), x),
        "softmax": (lambda x: wrong_label(torch.stack([x, x * 0]).softmax(0)[0]), x),
        "tanh": (lambda x: (1 + 1e-6 - x.tanh().float() ** 2).log(), x),
        "expm1": (lambda x: (1 + 1e-6 + (-x).expm1().float()).log(), x),
    }
    ours, eagers = ours_and_eagers(cases, device)
    torch.testing.assert_close(ours, eagers)
    assert not any(ours[name][1].any() for name in ("sigmoid", "tanh", "expm1"))


def test_an_operator_rounds_only_its_result(device):
    """Each of these passes float16's largest number half way."""
    large, ones = torch.full((1, 17, 32), 2500.0).half(), torch.ones(1, 32, 17).half()
    shift, keys = torch.full((17,), -60000.0).half(), torch.randn(1, 17, 32).half() + 200
    cases = {
        "linear": (F.linear, large, ones[0].T.contiguous(), shift),
        "baddbmm": (lambda a, b: torch.baddbmm(a[..., :17], a, b, beta=0, alpha=0.125), large, ones),
        "convolution": (F.conv1d, large.mT.contiguous(), ones.permute(2, 1, 0).contiguous(), shift),
        "pooling": (lambda x: F.avg_pool1d(x, 32), large),
        "attention": (lambda k: attention(k[None], k[None], k[None, ..., :3] - 200), keys),
    }
    ours, _ = ours_and_eagers(cases, device)
    _, exact = ours_and_eagers(
        {name: (f, *(x.double() for x in rest)) for name, (f, *rest) in cases.items()}, engine="reference"
    )
    for name in cases:
        torch.testing.assert_close(ours[name][0].double().cpu(), exact[name][0], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("length", [32, pytest.param(255, marks=pytest.mark.slow)])
def test_attention_keeps_its_scores_in_float32(length, device):
    q, k, v = torch.randn(3, 1, 2, length, 12).bfloat16()
    q[..., 0] = k[..., 0] = 50
    ours, _ = ours_and_eagers({"attention": (attention, q, k, v)}, device)
    exact = attention(q.double(), k.double(), v.double())
    assert (ours["attention"][0].cpu() - exact).norm() < 0.004 * exact.norm()


def test_the_readers_of_an_autocast_value_add_its_gradient_up_in_float32():
    def read_twice(x, a, b):
        return (F.linear(x * 1, a) + F.linear(x * 1, b)) * 40000

    cases = {"x": (read_twice, torch.full((2, 3, 1), 0.01), torch.ones(1, 1), torch.ones(1, 1))}
    ours, eagers = ours_and_eagers(cases, autocast=torch.float16, engine="reference")
    torch.testing.assert_close(ours, eagers)
    assert (ours["x"][1] == 80000).all()


def test_a_cotangent_from_several_readers_is_rounded_before_it_is_used():
    """Through an open gate, `old` gets it and its negation, which must cancel."""

    def gated(old, new, w):
        h = old + torch.ones_like(old) * (new - old)
        return h @ w + h.sin()

    cases = {"gate": (gated, *torch.randn(3, 8, 8).bfloat16())}
    ours, eagers = ours_and_eagers(cases, engine="reference")
    assert not eagers["gate"][1].any() and not ours["gate"][1].any()


def test_attention_takes_the_fused_kernel_only_where_eager_does():
    """That kernel's gradient is 256 times too large where a bias swamps the logarithm of a row's length."""
    q, lowest = torch.zeros(1, 1, 256, 8), torch.full((256, 256), torch.finfo(torch.float32).min)

    def by_choice(v):
        with sdpa_kernel(SDPBackend.MATH):
            return attention(q, q, v, lowest)

    cases = {
        "trained bias": (lambda v, bias: attention(q, q, v, bias + lowest), q + 1, torch.zeros(256)),
        "strided": (lambda v: attention(q, q, v.mT, lowest), q.mT.contiguous() + 1),
        "by choice": (by_choice, q + 1),
    }
    ours, eagers = ours_and_eagers(cases)
    torch.testing.assert_close(ours, eagers)
    for name in cases:
        torch.testing.assert_close(ours[name][1], torch.ones_like(ours[name][1]))


def test_what_is_not_selected_gets_a_gradient_of_zero():
    x, labels = torch.tensor([[1.0, 2], [3, 5]]), torch.tensor([-100, 1])
    wild = torch.tensor([math.inf, math.nan, -1, 0.5])
    cases = {
        "ignored row": (lambda x: F.cross_entropy(x, labels, torch.tensor([math.inf, 1])), x),
        "prelu": (F.prelu, wild[[0, 2]], torch.ones(1)),
        "clamp": (lambda x: x.clamp(0, 1), wild),
        "maximum": (lambda x: x.max().nan_to_num(), wild),
        "floor": (lambda a, b: a.div(b, rounding_mode="floor"), x, x * 0),
        "trunc": (lambda a, b: a.div(b, rounding_mode="trunc"), x, x * 0),
    }
    ours, eagers = ours_and_eagers(cases)
    torch.testing.assert_close(ours, eagers, equal_nan=True)
    assert not any(g.isnan().any() for _, *gradients in ours.values() for g in gradients)


def test_equal_values_have_no_spread(device):
    rows, gain = (torch.rand(19) * 100).repeat(7, 1), torch.ones(19)
    cases = {
        "std": (lambda x: x.std(0), rows),
        "var": (lambda x: x.var(0), rows),
        "layer_norm": (lambda x: F.layer_norm(x.T, [7]) ** 2, rows),
        "batch_norm": (lambda gain: F.batch_norm(rows.to(device), None, None, gain, None, True), gain),
    }
    ours, _ = ours_and_eagers(cases, device)
    assert [name for name, found in ours.items() if any(x.any() for x in found)] == []


def test_winograd_leaves_exact_zeros():
    def sparse(*shape):
        return torch.randn(shape) * (torch.rand(shape) < 0.02)

    x, g, identity = sparse(4, 64, 32, 32), sparse(4, 64, 32, 32), nn.init.dirac_(torch.empty(64, 64, 3, 3))
    cases = {"conv": (lambda x, w: F.conv2d(x, w * 0.7, padding=1) * g, x + sparse(*x.shape), identity)}
    ours, eagers = ours_and_eagers(cases)
    torch.testing.assert_close(ours, eagers)
    for got, wanted in zip(ours["conv"], eagers["conv"]):
        assert (wanted == 0).any() and not got[wanted == 0].any()


def drawn(function):
    return interpret(export(function, (), {}, device=CPU, needs_loss=False))[0]


def has_bits_below(x, unit):
    return ((x / unit).frac() != 0).float().mean() > 0.4


def test_draws_are_as_fine_as_their_dtype():
    doubles = drawn(lambda: torch.rand(4000, dtype=torch.float64))
    assert has_bits_below(doubles, 2**-52) and doubles.max() < 1
    assert has_bits_below(-(-drawn(lambda: torch.empty(4000).double().exponential_())).expm1(), 2**-30)
    waits = drawn(lambda: torch.empty(100_000).exponential_()).double()
    assert ((-(-waits[waits < 1e-3]).expm1() * 2**24 + 0.1).frac() > 0.2).float().mean() > 0.5
    for dtype in (torch.bfloat16, torch.float16):
        halves = drawn(lambda dtype=dtype: torch.rand(100_000, dtype=dtype))
        assert halves.max() < 1 and len(halves.unique()) > 0.9 * len(
            torch.rand(100_000, dtype=dtype).unique()
        )


def test_a_rare_event_is_as_rare_as_asked():
    """From this seed the first 24 bits are all zero, which is less than any chance."""
    seed = torch.zeros(2, dtype=torch.int32)
    with same_draws(seed):
        assert torch.rand(1) == 0
    with same_draws(seed):
        assert torch.empty(1).bernoulli_(1e-12) == 0
    with same_draws(seed):
        assert torch.rand(1, dtype=torch.float64) > 0


@pytest.mark.parametrize("draws_after", [False, True])
def test_repeating_our_draws_does_not_rewind_another_threads(draws_after):
    with ThreadPoolExecutor(1) as thread:
        with same_draws(torch.ones(2, dtype=torch.int32)):
            first = thread.submit(torch.rand, 8).result()
            if draws_after:
                torch.rand(3)
        assert not torch.equal(thread.submit(torch.rand, 8).result(), first)


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_loop_is_still_rolled_under_autocast(state_dtype):
    layer, read = nn.Linear(4, 16), nn.Linear(4, 16)

    def objective(x):
        h = c = torch.zeros(3, 4, dtype=state_dtype)
        for row in x:
            write, keep, new, show = (read(row) + layer(h)).chunk(4, 1)
            c = keep.sigmoid() * c + write.sigmoid() * new.tanh()
            h = show.sigmoid() * c.tanh()
        return h.sum()

    trained = [*layer.parameters(), *read.parameters()]
    with torch.autocast("cpu", torch.bfloat16):
        exported = export(objective, [torch.randn(9, 3, 4)], {}, device=CPU, trained=trained)
    ops = [x.op for x in toposort(roll(to_graph(exported.model)).roots)]
    assert ops.count("scan") == 1 and ops.count("matmul") <= 6
