"""Writes through views whose place depends on a size that changes, or on a tensor, are as in eager."""

import random

import pytest
import torch
from helpers import Twins, compilations, sgd
from poisoning import poison  # noqa: F401
from torch import nn

from nnf_trainer import Trainer


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.into = function, nn.Linear(4, 4)
        self.register_buffer("table", torch.randn(4, 4))

    def forward(self, x, i):
        results = self.function(self, self.into(x), i)
        return {"loss": sum((y * 1.0).sin().sum() for y in results) / 100, "results": results}


def train(function, shapes):
    twins = Twins(Net(function).double(), engine="reference", verify=False, rtol=1e-9, atol=1e-9)
    for step, shape in enumerate(shapes):
        twins.step(torch.randn(*shape, 4).double(), torch.tensor([1, -1, 0, 2, -2][step % 5]))
    return twins


def is_ranged(twins):
    return any(x.ranges and not x.exported.dynamism.exact_axes for x in twins.trainer._main.programs())


FIXED = [(5, 6)] * 3
CHANGING = [(9, 12), (10, 9), (12, 14), (11, 13), (9, 10)]


def corner_of_a_mask(m, h, i):
    mask = (h.detach() > 9).clone()
    mask[:, -1, -1] = True
    return [h * mask]


def diagonal_element(m, h, i):
    keep = torch.zeros(4, 4, dtype=h.dtype)
    keep[i][i].fill_(1)
    return [h @ keep]


def column_of_a_buffer(m, h, i):
    m.table[:, i].mul_(0.5).add_(h.detach().mean())
    m.table[1:, i] = 3
    return [h * m.table[0].clone()]


def old_view_sees_a_later_write(m, h, i):
    row, last = h[i], h[:, -1]
    h[:, -2:].mul_(3)
    h[i, -1] += last[0].sum()
    return [row, last, h]


def position_changes_later(m, h, i):
    i = i.clone()
    row = h[i]
    i += 1
    row.relu_()
    return [h, row]


def write_without_history(m, h, i):
    with torch.no_grad():
        h[-1][i].mul_(2)
    h[i].detach()[-1].add_(1)
    return [h]


def pieces_of_a_split(m, h, i):
    counts = torch.ones_like(h)
    head, tail = counts.split([h.shape[1] - 2, 2], 1)
    tail[-1].mul_(3)
    head[i].zero_()
    return [h * counts, tail]


@pytest.mark.parametrize(
    "function",
    [
        *(corner_of_a_mask, diagonal_element, column_of_a_buffer, old_view_sees_a_later_write),
        *(position_changes_later, write_without_history, pieces_of_a_split),
    ],
)
def test_a_write_arrives(function):
    assert is_ranged(train(function, CHANGING[:4]))


def test_a_write_to_a_chosen_row_of_the_batch():
    def function(x, i):
        x[i].mul_(2)
        return {"loss": layer(x).sum()}

    layer, x = nn.Linear(4, 4), torch.ones(3, 4)
    trainer = Trainer(function, optimizer=sgd(layer.parameters()), strict=True, engine="reference")
    trainer(x, torch.tensor(0)), trainer(x, torch.tensor(2))
    assert x[:, 0].tolist() == [2, 1, 2] and compilations(trainer) == 1


@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, torch.Tensor.flatten])
@pytest.mark.parametrize("view", [lambda h: h[:, -1], lambda h: h[-1], lambda h: h.transpose(0, 1)])
def test_a_reshape_shares_memory_only_where_it_does_in_eager(view, copy):
    train(lambda m, h, i: [copy(view(h)).mul_(2), h], CHANGING[:3])


def random_program(seed, reshapes):
    """Takes views of views, and writes to and reads any of them, with the same choices for any sizes."""

    def function(m, h, i):
        chance = random.Random(seed)
        roots = [h, h.detach() * 2, m.table]
        # With each view, how many more elements each of its axes can lose.
        views, reads = [(x, [5, 5, 1][-x.dim() :] if x is not m.table else [1, 1]) for x in roots], []
        for _ in range(14):
            x, spare = chance.choice(views[-3:] if chance.random() < 0.6 else views)
            action = chance.random()
            if action < 0.5 and x.dim():
                views.append(random_view(chance, x, spare, i, reshapes))
            elif action < 0.85:
                random_write(chance, x, chance.choice(views)[0], i)
            else:
                reads.append(x.clone())
        return [*reads, *(x.clone() for x, _ in views)]

    return function


def random_view(chance, x, spare, i, reshapes):
    axis = chance.randrange(x.dim())
    before, others = [slice(None)] * axis, [*spare[:axis], *spare[axis + 1 :]]
    shorter = [*spare[:axis], spare[axis] - 1, *spare[axis + 1 :]]
    options = [
        lambda: (x[(*before, chance.choice([0, -1, -2]))], others),
        lambda: (x[(*before, i)], others),
        lambda: (x.movedim(axis, 0), [spare[axis], *others]),
        lambda: (x[(*before, slice(-3, None))], [*spare[:axis], 0, *spare[axis + 1 :]]),
    ]
    if spare[axis]:
        options += [
            lambda: (x[(*before, chance.choice([slice(1, None), slice(-1)]))], shorter),
            lambda: (x.narrow(axis, 1, x.shape[axis] - 1), shorter),
        ]
    if spare[axis] > 3:
        options.append(
            lambda: (x[(*before, slice(x.shape[axis] // 2, None))], [*spare[:axis], 0, *spare[axis + 1 :]])
        )
    if reshapes:
        options += [lambda: (x.contiguous(), spare), lambda: (x.flatten(), [0])]
    return chance.choice(options)()


def random_write(chance, x, other, i):
    amount = (other.mean() * 3).sin()
    amount = amount if x.requires_grad else amount.detach()
    options = [
        lambda: x.mul_(-1.5),
        lambda: x.add_(amount),
        lambda: x.fill_(0.25),
        lambda: x.copy_(x * 1 + amount),
    ]
    if x.dim():
        options += [lambda: x.__setitem__(i, amount), lambda: x.__setitem__((..., -1), 2.0)]
    if x.dim() > 1:
        options.append(lambda: x.__setitem__((slice(1, None), i), amount))
    chance.choice(options)()


def seeds(quick, wide):
    return [*range(quick), *(pytest.param(x, marks=pytest.mark.slow) for x in range(quick, wide))]


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_random_programs_with_tensor_indices(seed):
    assert compilations(train(random_program(seed, reshapes=False), FIXED).trainer) == 1


@pytest.mark.parametrize("seed", seeds(4, 50))
def test_random_programs_with_changing_sizes(seed):
    assert is_ranged(train(random_program(1000 + seed, reshapes=False), CHANGING))


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_random_programs_with_reshapes(seed):
    """These may need exact sizes, where only the strides say what shares memory."""
    train(random_program(2000 + seed, reshapes=True), CHANGING)
