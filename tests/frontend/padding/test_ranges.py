"""What real models do along a changing axis keeps its range, and gives eager's values at every size."""

import random

import pytest
import torch
import torch.nn.functional as F
from poisoning import poison  # noqa: F401
from ranged import Ranged, interpreted
from torch import nn
from torch.utils.checkpoint import checkpoint

CAPACITY = 24


def rows(length):
    return torch.randn(3, length, 4, dtype=torch.float64)


def ranged(function, length=12, capacity=CAPACITY):
    """`function` gets a tensor of [3, length, 4] and a weight of [4]."""
    torch.manual_seed(0)
    layer = nn.Linear(4, 4).double()

    def objective(x):
        y = function(layer(x), layer.bias)
        return {"loss": (y * (y.detach() + 1).cos()).sum(), "y": y}

    return Ranged(objective, layer, [rows(length)], {((0, 1),): capacity})


def served(trace):
    return [length for length in range(2, CAPACITY + 1) if trace.takes(rows(length))]


class Centred(torch.autograd.Function):
    """Saves its result, and reads the changing axis and its size in both passes."""

    @staticmethod
    def forward(ctx, x, scale, weight):
        y = (x - x.mean(1, keepdim=True)).tanh()
        ctx.save_for_backward(x, y, weight)
        ctx.scale = scale
        return y * weight

    @staticmethod
    def backward(ctx, g):
        x, y, weight = ctx.saved_tensors
        return (g * y).softmax(1) * weight / g.shape[1] * ctx.scale + x.flip(1), None, g * y


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return -g.cumsum(0)


class Pooled(torch.autograd.Function):
    """Its result has no padding, and its gradient has."""

    @staticmethod
    def forward(x):
        return x.amax(1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.shape = inputs[0].shape

    @staticmethod
    def backward(ctx, g):
        return g[:, None].expand(ctx.shape) * torch.arange(ctx.shape[1])[:, None]


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x[:, 1:] * 2, x * 3

    @staticmethod
    def backward(ctx, short, whole):
        return whole + short.sum(1, keepdim=True) + short.shape[1]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return g / g.norm() - g.mean()


class Signed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, reads_zeros):
        signs = x[:, 1:].sign()
        ctx.mark_non_differentiable(signs)
        ctx.reads_zeros = reads_zeros
        return x.abs(), signs

    @staticmethod
    def backward(ctx, g, zeros):
        return g * (zeros.shape[1] if ctx.reads_zeros else 2), None


def cached(x, weight):
    """As a key-value cache begins, grows, and keeps a window."""
    keys = torch.cat([torch.tensor([], dtype=x.dtype), x], dim=-2)
    return torch.cat([keys[:, -7:], keys.sin()], 1).cumsum(1)


def chunked(x, weight):
    chunks = F.pad(x, (0, 0, 0, (8 - x.shape[1] % 8) % 8)).reshape(3, -1, 8, 4)
    return (chunks.cumsum(2) + chunks.sum(2, keepdim=True).cumsum(1)).flatten(1, 2)[:, : x.shape[1]]


def loop_over_chunks(x, weight):
    chunks, state, results = F.pad(x, (0, 0, 0, -x.shape[1] % 8)).unflatten(1, (-1, 8)), weight, []
    for i in range(chunks.shape[1]):
        results.append(chunks[:, i] * state)
        state = results[-1].mean(1, keepdim=True).tanh()
    return torch.cat(results, 1)[:, : x.shape[1]]


def top_with_ties(x, weight):
    values, positions = x.round().detach().topk(min(9, x.shape[1]), 1)
    return x.gather(1, positions) * values


def rotated(x, weight):
    angles = torch.arange(x.shape[1])[:, None] * weight[:2]
    turns = torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(torch.view_as_complex(x.unflatten(2, (2, 2))) * turns).flatten(2)


def searched(x, weight):
    """Among rows that are sorted, rows that are not, and rows of a fixed size."""
    rows, wanted = x.detach().round().mT, x.detach().round().flip(1).mT
    found = torch.searchsorted(rows.sort().values, wanted, right=True) + torch.searchsorted(rows, wanted)
    return x * (found.mT + torch.bucketize(x.detach(), torch.tensor([-1.0, 0, 1]).double()))


ALL = list(range(2, CAPACITY + 1))
FUNCTIONS = {
    "a cache": (cached, ALL),
    "a head and a tail": (
        lambda x, w: torch.cat([x[:, 9:], x[:, :9].sin(), x[:, :-10]], 1).cumsum(1),
        ALL[9:],
    ),
    "min and max": (lambda x, w: x[:, : min(x.shape[1], 10)] * torch.ones(max(6, x.shape[1])).sum(), ALL),
    "a fixed tail": (lambda x, w: F.conv1d(x[:, -6:], w.expand(2, 6, 4)), ALL[4:]),
    "chunks": (chunked, ALL),
    "a loop over chunks": (loop_over_chunks, list(range(9, 17))),
    "split": (lambda x, w: torch.cat([y.softmax(1) for y in x.split(8, 1)], 1), list(range(9, 17))),
    "topk": (lambda x, w: x.topk(2, 1).values + x.flatten(0, 1).topk(3, 0, False).values[:, None], ALL),
    "topk with ties": (top_with_ties, ALL),
    "a changing k": (lambda x, w: x.flatten().topk(x.shape[1] // 2).values, ALL),
    "arange of floats": (lambda x, w: x * torch.arange(0, 2 * x.shape[1], 2.0)[:, None], ALL),
    "a flattened result": (lambda x, w: x.flatten(0, 1), ALL),
    "unfold": (lambda x, w: F.unfold(x[:, None], (3, 2), (1, 2), (1, 0), (2, 1)), ALL),
    "a transposed fixed factor": (
        lambda x, w: x[:, None, None] @ w.sin().expand(2, 3, 4).transpose(0, 1)[:, :, None, :, None],
        ALL,
    ),
    "complex rotations": (rotated, ALL),
    "a histogram of one bin": (lambda x, w: x * x.detach().histc(1), ALL),
    "searchsorted": (searched, ALL),
    "a custom function": (lambda x, w: Centred.apply(x, 0.5, w), ALL),
    "custom functions in a row": (lambda x, w: Reversed.apply(Centred.apply(x, 2, w).flatten(0, 1)), ALL),
    "a custom function of another": (lambda x, w: Centred.apply(Reversed.apply(x), 2, w), ALL),
    "a custom reduction": (lambda x, w: Pooled.apply(x), ALL),
    "an unused result": (lambda x, w: Pair.apply(x)[1], ALL),
    "a custom write": (lambda x, w: Doubled.apply(x * 1).sin_(), ALL),
    "a result with no gradient": (lambda x, w: Signed.apply(x, False)[0], ALL),
}


QUICK = ("a cache", "a loop over chunks", "topk with ties", "a custom function", "the same", "grad")


def names(table):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in table]


@pytest.mark.parametrize("name", names(FUNCTIONS))
def test_one_trace_serves_many_lengths(name):
    function, lengths = FUNCTIONS[name]
    trace = ranged(function)
    assert not trace.causes
    assert served(trace) == lengths
    for length in (lengths[0], lengths[len(lengths) // 3], lengths[-1]):
        trace.assert_follows_eager(rows(length))


def masked_in_a_checkpoint(x, weight):
    return checkpoint(lambda y: y[y[..., 0] > 0].sin(), x, use_reentrant=False)


MASKS = {
    "the same": lambda x, w: x[x[..., 0] > 0] * x[x[..., 0] > 0].sin(),
    "written another way": lambda x, w: x[x[..., 0] > 0] * x[~(x[..., 0] <= 0)].sin(),
    "different": lambda x, w: x[x[..., 0] > 0].sum(0) * x[x[..., 1] > 0],
    "a slice of a selection": lambda x, w: (y := x[:, x[0, :, 0] > -2][:, 1:]) + x[:, : y.shape[1]],
    "recomputed": masked_in_a_checkpoint,
}


@pytest.mark.parametrize("name", names(MASKS))
def test_two_masks(name):
    trace = ranged(MASKS[name])
    for length in (7, 15):
        trace.assert_follows_eager(rows(length))


def test_a_mask_that_is_computed_twice_is_one_guess():
    assert len(ranged(MASKS["the same"]).exported.guesses) == 1


@pytest.mark.slow
def test_two_lengths_change_apart():
    layer = nn.TransformerDecoderLayer(4, 2, 8, batch_first=True).double()

    def objective(source, target):
        distances = torch.arange(source.shape[1]) - torch.arange(target.shape[1])[:, None]
        return layer(target, source, memory_mask=distances.abs().double()).square().sum(1).sin().sum()

    trace = Ranged(objective, layer, [rows(6), rows(6)], {((0, 1),): 12, ((1, 1),): 8})
    for lengths in ((12, 2), (3, 8)):
        trace.assert_follows_eager(*map(rows, lengths))


def test_a_packed_sequence_whose_lengths_are_a_list():
    layer = nn.LSTM(4, 3).double()

    def objective(x):
        return layer(nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2], batch_first=True))[0].data.sin().sum()

    Ranged(objective, layer, [rows(5)], {}).assert_follows_eager(rows(5))


def drawn(x, weight):
    attended = F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)
    noise = (
        torch.randn_like(x)
        + torch.rand(x.shape[1], 4)
        + torch.randint(5, x.shape)
        + x.detach().sigmoid().bernoulli()
    )
    flat = F.dropout(x.transpose(0, 1).flatten(0, 1), 0.4).view(-1, 3, 4).transpose(0, 1)
    picked = F.dropout(x[x[..., 0] > 0], 0.5).sum(0)
    return F.gumbel_softmax(x) + attended * noise + flat + picked + torch.native_dropout(x, 0.2, True)[0]


@pytest.mark.slow
def test_draws_depend_on_the_real_sizes_and_not_on_the_capacity():
    x = rows(9)
    exact = ranged(lambda y, w: drawn(y[:, : len(range(y.shape[1]))], w), length=9)
    assert exact.causes
    expected = interpreted(exact.exported, [x])
    for capacity in (12, 32):
        trace = ranged(drawn, capacity=capacity)
        trace.assert_follows_eager(x)
        torch.testing.assert_close(interpreted(trace.exported, [x]), expected)


def test_arithmetic_on_sizes():
    """Quotients, remainders and extremes of sizes are Python's, however they are nested."""
    chance = random.Random(0)
    steps = [
        lambda a, b, k: a + k * b,
        lambda a, b, k: k - a,
        lambda a, b, k: (a - k) // k,
        lambda a, b, k: (b - a) % k,
        lambda a, b, k: min(a, b, k),
        lambda a, b, k: max(a, k - b),
    ]
    plan = [
        (chance.choice(steps), chance.random(), chance.random(), chance.randint(2, 11)) for _ in range(40)
    ]

    def sizes(x, weight):
        found = [x.shape[1]]
        for step, first, second, k in plan:
            found.append(step(found[int(first**2 * len(found))], found[int(second * len(found))], k))
        return torch.stack([weight * size for size in found])

    trace = ranged(sizes)
    assert len(served(trace)) > 4
    for length in served(trace)[::3]:
        trace.assert_follows_eager(rows(length))


def gradient_inside(x, weight):
    return torch.autograd.grad((x * 2).sum(), x)[0].mean(1) * weight


CAUSES = {
    "aten._fft_r2c.default": lambda x, w: torch.view_as_real(torch.fft.rfft(x, dim=1)),
    "plain integer": lambda x, w: sum(x[:, i] for i in range(x.shape[1])),
    "unused result": lambda x, w: Signed.apply(x, True)[0],
    "grad": gradient_inside,
    "TypeError": lambda x, w: x * int.__add__(x.shape[1], 1),
}


@pytest.mark.parametrize("name", names(CAUSES))
def test_a_lost_range_names_its_cause_the_line_and_the_cure(name):
    (cause,) = ranged(CAUSES[name]).causes
    assert name in cause
    assert f"{__file__}:" in cause
    assert "pad this axis" in cause


def test_the_ignored_label_may_be_a_size():
    """As in extractive question answering, where the classes are positions."""
    scorer = nn.Linear(4, 1).double()

    def loss(x, start):
        length = x.shape[1]
        return F.cross_entropy(scorer(x)[..., 0], start.clamp(max=length), ignore_index=length)

    def batch(length, *starts):
        return torch.randn(3, length, 4).double(), torch.tensor(starts)

    trace = Ranged(loss, scorer, batch(9, 0, 4, 8), {((0, 1),): 16})
    for length in (5, 9, 16):
        trace.assert_follows_eager(*batch(length, 4, 9, 20))
    for bad in (-1, -100):
        with pytest.raises(AssertionError, match="out of"):
            interpreted(trace.exported, batch(9, 0, 4, bad))
