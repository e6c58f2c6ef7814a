"""Batches whose sizes change give what eager PyTorch gives, from a few compiled steps."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp
from poisoning import poison  # noqa: F401
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from benchmarks import varying
from nnf_trainer import Trainer
from nnf_trainer.jit import costs, ranges


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        self.into = nn.Linear(4, 4)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        y = self.function(self, self.into(x))
        return {"loss": (y * (y.detach() + 1).cos()).sum() / max(y.numel(), 1) / 100, "y": y}


def twins(function, **layers):
    return Twins(Net(function, **layers).double(), engine="reference", rtol=1e-8, atol=1e-9)


def ranged_steps(trainer):
    return [step for step in trainer._main.programs() if step.ranges]


def assert_one_range_serves(pair, shapes):
    """The first two shapes get steps of their own, and the third sets the capacities."""
    for shape in shapes:
        pair.step(torch.randn(*shape, 4).double())
    step = max(ranged_steps(pair.trainer), key=lambda step: step.runs)
    assert not step.exported.dynamism.exact_axes and not step.exported.dynamism.exact_lines
    assert step.runs >= 2


def packed(m, x, layer):
    lengths = (x.detach()[:, 0, 0].abs() * 100).long() % x.shape[1] + 1
    rows, state = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    y, found = pad_packed_sequence(rows, batch_first=True, padding_value=0.5, total_length=x.shape[1])
    return (
        y * found[:, None, None]
        + (state if torch.is_tensor(state) else state[1]).sum(0).sum(1)[:, None, None]
    )


def written(m, x):
    out = x.new_zeros(len(x), x.shape[1] + 2, 4)
    out[:, 1:-1] = x
    out[:, 0] = x[:, -1]
    out[out > 0.5] = 0.25
    return out.mul_(out.sum(1, keepdim=True))


def attention(m, x, **options):
    q = x.view(*x.shape[:2], 2, 2).transpose(1, 2)
    return (
        F.scaled_dot_product_attention(q, q[:, :, 1:].sin(), q[:, :, 1:], **options)
        .transpose(1, 2)
        .flatten(2)
    )


SEQUENCES = {
    "means": (lambda m, x: x - x.mean() - x.mean(0) * x.var(1, keepdim=True) + x.flatten(0, 1).std(0), {}),
    "softmax": (lambda m, x: x.softmax(1) + x.flatten(0, 1).log_softmax(0).view_as(x), {}),
    "flip and cumsum": (lambda m, x: x.flip(0, 1).cumsum(1).roll(1, 0), {}),
    "from the end": (lambda m, x: x[:, -2:].sum(1) * x[-1, -1] + x[:, :-1:2].amax(1), {}),
    "cat": (lambda m, x: torch.cat([x[:, :1], x, x.sin()[:, 1:], x[:, :1]], 1).cumsum(1), {}),
    "sizes as numbers": (
        lambda m, x: x * len(x) / math.sqrt(x.size(1)) + torch.arange(x.size(1))[:, None],
        {},
    ),
    "positions": (lambda m, x: x + m.table.weight[: x.shape[1]], {"table": nn.Embedding(11, 4)}),
    "writes": (written, {}),
    "contrastive": (lambda m, x: F.cross_entropy(x[:, 0] @ x[:, -1].T, torch.arange(len(x))), {}),
    "attention": (attention, {}),
    "causal attention": (lambda m, x: attention(m, x, is_causal=True), {}),
    "transformer": (
        lambda m, x: m.layer(x, src_key_padding_mask=(x[..., 0] > 0.3) & (torch.arange(x.shape[1]) > 0)),
        {"layer": nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)},
    ),
    "batch norm": (lambda m, x: m.norm(x.mT) + m.norm(x[:, 0])[..., None], {"norm": nn.BatchNorm1d(4)}),
    "instance norm": (lambda m, x: m.norm(x.mT), {"norm": nn.InstanceNorm1d(4, affine=True)}),
    "layer norm": (lambda m, x: m.norm(x) + m.rms(x), {"norm": nn.LayerNorm(4), "rms": nn.RMSNorm(4)}),
    "convolution": (lambda m, x: F.max_pool1d(m.conv(x.mT), 2), {"conv": nn.Conv1d(4, 3, 3, 1, 2)}),
    "lstm": (
        lambda m, x: (lambda y, state: y + torch.cat(list(state[1][-2:]), 1)[:, None])(*m.rnn(x)),
        {"rnn": nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)},
    ),
    "gru": (lambda m, x: m.rnn(x)[1], {"rnn": nn.GRU(4, 3)}),
    "cell": (lambda m, x: m.cell(x[:, -1], m.cell(x[:, 0])), {"cell": nn.GRUCell(4, 3)}),
    "checkpoint": (lambda m, x: checkpoint(lambda y: m.into(y).softmax(1), x, use_reentrant=False), {}),
    "distribution": (lambda m, x: torch.distributions.Normal(x, x.exp()).log_prob(x.sin()), {}),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_batch_size_and_length_change_together(name):
    function, layers = SEQUENCES[name]
    assert_one_range_serves(
        twins(function, **copy.deepcopy(layers)), [(3, 5), (5, 9), (4, 7), (6, 11), (3, 4), (4, 6)]
    )


@pytest.mark.parametrize("layer", [nn.LSTM(4, 3, 2, bidirectional=True), nn.GRU(4, 3)], ids=["lstm", "gru"])
def test_packed_sequences(layer):
    pair = twins(lambda m, x: packed(m, x, m.rnn), rnn=layer)
    assert_one_range_serves(pair, [(6, length) for length in (5, 9, 7, 12, 8, 6, 10)])


IMAGES = {
    "strided": lambda m, x: m.conv(x),
    "pools": lambda m, x: F.avg_pool2d(F.max_pool2d(x, 3, 2, 1), 2, ceil_mode=True),
    "adaptive": lambda m, x: F.adaptive_avg_pool2d(x, (3, 2)) + F.adaptive_max_pool2d(x, (3, 2)),
    "nearest": lambda m, x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda m, x: F.interpolate(
        F.pad(x, (1, 2, 2, 0), "reflect"), scale_factor=2, mode="bilinear"
    ),
    "group norm": lambda m, x: F.group_norm(x, 2, m.conv.bias),
    "tokens": lambda m, x: x.flatten(2).mT.cumsum(1)[:, -3:],
}


@pytest.mark.parametrize("name", IMAGES)
def test_image_sizes_change(name):
    pair = twins(lambda m, x: IMAGES[name](m, x.movedim(-1, 1)), conv=nn.Conv2d(4, 4, 3, 2, 1))
    assert_one_range_serves(pair, [(2, 7, 9), (2, 11, 6), (2, 8, 10), (2, 12, 12), (2, 5, 7), (2, 6, 8)])


def segments(m, x):
    owner = (x.detach()[:, 0].abs() * 100).long() % (len(x) - 1)
    counts = owner.bincount()
    return x.new_zeros(int(owner.max()) + 1, 4).index_add(0, owner, x) / counts.clamp(min=1)[:, None]


def masked_write(m, x):
    out, chosen = x.clone(), x[:, 0] > 0
    out[chosen] = m.into(x[chosen])
    return out


BY_VALUES = {
    "mask": lambda m, x: x[x[:, 0] > 0].softmax(0),
    "two masks": lambda m, x: x[x[:, 0] > 0] * x.flip(0)[(x[:, 0] > 0).flip(0)],
    "nonzero": lambda m, x: x[tuple((x > 0).nonzero().T)].cumsum(0),
    "where": lambda m, x: x[torch.where(x > 0)].flip(0),
    "masked_select": lambda m, x: x.masked_select(x[:, :1] > 0),
    "masked write": masked_write,
    "segments": segments,
    "repeats": lambda m, x: x.repeat_interleave((x.detach()[:, 0].abs() * 100).long() % 3, 0).cumsum(0),
}


@pytest.mark.parametrize("name", BY_VALUES)
def test_sizes_that_depend_on_values(name):
    pair = twins(BY_VALUES[name])
    for rows in [20, 20, 20, 23, 18, 21, 24, 19, 22, 20, 23, 17]:
        pair.step(torch.randn(rows, 4).double())
    assert compilations(pair.trainer) <= 8
    assert max(step.runs for step in ranged_steps(pair.trainer)) >= 3


def test_a_selection_may_be_empty_or_outgrow_its_room():
    pair = Twins(
        nn.Linear(4, 4), lambda y, mask: (y[mask].cumsum(0).sin().sum() / 999, y[mask]), engine="reference"
    )
    for count in (10, 0, 1, 2, 32, 33, 200, 0, 10):
        pair.step(torch.randn(200, 4), torch.randperm(200) < count)
    assert compilations(pair.trainer) == 5  # for 0, for 1, and for three capacities


def reshaped(x):
    return x.flatten(0, 1).roll(1, 0).view_as(x)


LINKS = [
    *(torch.tanh, reshaped, lambda x: x.flip(1), lambda x: x.cumsum(0) / 3, lambda x: x.softmax(1)),
    *(lambda x: x - x.mean(0), lambda x: x.transpose(0, 1), lambda x: x[:, 1:], lambda x: x[:-1]),
    *(lambda x: torch.cat([x, x.sin()], 1), lambda x: x @ x.mT @ x / 9, lambda x: x.repeat(2, 1, 1)),
    *(lambda x: x / (1 + x.square().sum(1, keepdim=True)), lambda x: F.pad(x, (0, 0, 1, 2), value=0.5)),
    *(
        lambda x: x.flatten(0, 1)[None],
        lambda x: x[:, ::2],
        lambda x: x.sort(1).values,
        lambda x: x.clone().relu_(),
    ),
    *(lambda x: x[x[..., 0] > 0][None], lambda x: x[:, x.sum((0, 2)) > 0], lambda x: F.layer_norm(x, (4,))),
    *(lambda x: x * x.logsumexp(0), lambda x: x[:, -2:], lambda x: x[torch.arange(len(x)).flip(0)]),
]


def check_random_program(seed, **options):
    chance = random.Random(seed)
    links = chance.choices(LINKS, k=4)

    def program(m, x):
        for link in links:
            x = link(x) + m.into.bias
        return x

    pair = Twins(Net(program).double(), rtol=1e-7, atol=1e-8, **options)
    # The capacities are 6 and 8. Then come those, one past them, and the sizes that are always exact.
    for shape in [(3, 5), (5, 7), (4, 4), (6, 8), (2, 2), (5, 3), (7, 9), (1, 4), (3, 0)]:
        pair.step(torch.randn(*shape, 4).double())
    return len(ranged_steps(pair.trainer))


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    assert check_random_program(seed, engine="reference")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 80))
def test_more_random_programs(seed):
    check_random_program(seed, engine="native" if seed % 8 == 0 else "reference")


def check_job(name, batches, **options):
    """In float64, since in float32 a unit at a kink soon takes the two runs apart."""
    model, _, draw = varying.JOBS[name]()
    pair = Twins(model.double(), optimizer=lambda x: torch.optim.SGD(x, 0.01, momentum=0.9), **options)
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        for _ in range(batches):
            pair.step(*draw())
    finally:
        torch.set_default_dtype(default)
    return pair


@pytest.mark.parametrize("name", [name for name in varying.JOBS if name != "decoder"])
def test_the_benchmarks_jobs(name):
    assert compilations(check_job(name, 5, engine="reference").trainer) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("name", varying.JOBS)
def test_the_benchmarks_jobs_for_50_batches(name):
    assert compilations(check_job(name, 50).trainer) <= (50 if name == "decoder" else 8)


def test_every_mode_takes_ranges(device):
    pair = Twins(nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)), F.cross_entropy, device=device)
    trainer = pair.trainer
    for rows in (5, 7, 6, 8, 4):
        x, y = labelled(rows)
        pair.step(x, y)
        trainer.backward(x, y)
        trainer.step()
        pair.eager_step(x, y)
        pair.both(lambda model, _: model.eval())
        expected = pair.twin(x.to(device)).detach()
        torch.testing.assert_close(trainer.predict(x), expected, **pair.tolerance)
        torch.testing.assert_close(
            trainer.evaluate(x, y), F.cross_entropy(expected, y.to(device)), **pair.tolerance
        )
        pair.both(lambda model, _: model.train())
    assert compilations(trainer) == 4 * 3
    batches = [labelled(rows) for rows in (3, 8, 2)]
    history = trainer.fit(batches, progress=False)
    torch.testing.assert_close(
        history.losses, [pair.eager_step(*x).item() for x in batches], **pair.tolerance
    )
    assert compilations(trainer) == 4 * 3


def test_dropout_draws_do_not_depend_on_the_padding():
    model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.5))
    ranged, exact = (Trainer(model, torch.dist, engine="reference", strict=True) for _ in range(2))
    for shape in [(2, 3), (5, 7), (3, 4)]:
        ranged.predict(torch.randn(*shape, 5))
    x = torch.randn(4, 5, 5)
    results = [(torch.manual_seed(1), trainer.predict(x))[1] for trainer in (ranged, exact)]
    torch.testing.assert_close(*results)
    assert compilations(ranged) == 2


def test_an_index_past_the_extent_is_out_of_range():
    pair = Twins(nn.Linear(4, 2), lambda y, index: y[index].sum(), engine="reference")
    for rows in (5, 7, 6):
        pair.step(torch.randn(rows, 4), torch.tensor([-1, 2]))
    with pytest.raises(IndexError):
        pair.trainer(torch.randn(4, 4), torch.tensor([4, 2]))
    pair.assert_same_state()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: x.median(0).values, "aten.median.dim cannot take a size that changes"),
        (lambda m, x: sum(x[i] * i for i in range(len(x))), "Python needs the size"),
        (lambda m, x: x * int(torch.arange(len(x)).numpy().sum()), "Python reads a whole tensor"),
    ],
)
def test_what_cannot_take_a_range_gets_exact_sizes_and_is_named(function, cause):
    pair = twins(function)
    for rows in (5, 7, 6, 4):
        pair.step(x := torch.randn(rows, 3, 4).double())
    assert compilations(pair.trainer) == 4
    summary = pair.trainer.explain(x).summary
    assert "It takes one size along axis 0 of argument 0" in summary and cause in summary


def test_explain_shows_the_ranges():
    pair = Twins(mlp(), F.cross_entropy, engine="reference")
    for rows in (5, 9, 7):
        pair.step(*labelled(rows))
    text = str(pair.trainer.explain(*labelled(3)))
    assert "any size from 2 to 12 along axis 0 of argument 0 and axis 0 of argument 1" in text


def test_a_size_that_keeps_coming_back_gets_a_step_with_no_padding(monkeypatch):
    monkeypatch.setattr(ranges, "_FUTURE", 10**6)
    monkeypatch.setattr(costs, "_NEARLY_FREE", 0)
    pair = Twins(mlp(), F.cross_entropy, engine="reference")
    for rows in (50, 90, 70, *[20] * 70):
        pair.trainer(*labelled(rows))
    assert compilations(pair.trainer) == 4 and not pair.trainer._main.specializer.latest.ranges


def test_a_program_that_skips_its_padding_gets_no_tighter_one(monkeypatch):
    monkeypatch.setattr(ranges, "_FUTURE", 10**6)
    trainer = Trainer(mlp(64, 2048, 64), lambda y, _: y.square().mean(), strict=True, verify=False)
    for length in (30, 40, *[10] * 40, 50, *[10] * 40):
        trainer(torch.randn(4, length, 64), torch.zeros(()))
    assert compilations(trainer) == 3 and trainer._main.specializer.latest.ranges


def test_a_kept_tensor_has_its_real_size_and_causes_no_recompiling():
    def keep(m, x):
        m.weights = x.softmax(0)
        return m.weights * x

    pair = twins(keep)
    for rows in (5, 7, 6, 4, 8, 3):
        pair.step(torch.randn(rows, 4).double())
        torch.testing.assert_close(pair.model.weights, pair.twin.weights)
    assert compilations(pair.trainer) == 3


@pytest.mark.parametrize("return_indices", [False, True])
def test_a_result_that_a_rule_leaves_out_is_never_made_up(return_indices):
    def pooled(m, x):
        found = F.adaptive_max_pool1d(x.T, 3, return_indices=return_indices)
        return found[0] * found[1] if return_indices else found

    pair = twins(pooled)
    for rows in (5, 8, 7, 6):
        pair.step(torch.randn(rows, 4).double())
    assert bool(ranged_steps(pair.trainer)) != return_indices


def test_the_number_of_pieces_may_come_from_a_tensor():
    pair = twins(lambda m, x: x.tensor_split((x[0, 0] > 0) + 2)[0])
    for rows in (5, 8, 7, 6):
        pair.step(torch.randn(rows, 4).double())
