"""Python loops over time become scans, and train as in PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins
from torch import nn

from nnf_trainer import Trainer
from nnf_trainer.graph import clocks, ops
from nnf_trainer.graph.ir import Graph, apply, toposort
from nnf_trainer.graph.rolling import roll
from nnf_trainer.schedule.program import Loop, kernels_of
from nnf_trainer.schedule.scheduler import schedule, to_primitives

WIDTH = 6


class Looped(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.joined = nn.Linear(2 * WIDTH, WIDTH)
        self.gru, self.lstm = nn.GRUCell(WIDTH, WIDTH), nn.LSTMCell(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.start = nn.Parameter(torch.randn(3, WIDTH))

    def forward(self, x):
        return self.step(self, x)


def last_state(m, x):
    h = torch.zeros(3, WIDTH)
    for row in x:
        h = torch.tanh(m.a(row) + m.b(h))
    return h


def stacked_outputs(m, x):
    h, outputs = m.start, []
    for t in range(len(x)):
        h = m.gru(x[t], h)
        outputs.append(m.c(h))
    return torch.stack(outputs, dim=1).mean(1)


def summed_outputs(m, x):
    state, total = None, 0
    for row in x.unbind(0):
        state = m.lstm(row, state)
        total = total + m.c(state[0]).square()
    return total / len(x)


def backwards_with_a_norm(m, x):
    h = m.start
    for t in reversed(range(len(x))):
        h = m.norm(m.b(h) + x[t]).relu()
    return h


def joined_input(m, x):
    h = torch.zeros(3, WIDTH)
    for row in x:
        h = torch.tanh(m.joined(torch.cat([row, h], dim=1)))
    return h


def euler_steps(m, x):
    h = x[0]
    for t in range(len(x)):
        h = h + 0.1 * m.b(torch.tanh(m.a(h) + 0.01 * (t + 2)))
    return h


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, g):
        return g / 2


def custom_backward(m, x):
    h = m.start
    for row in x:
        h = Halved.apply(m.a(h) + row)
    return h


def two_layers(m, x):
    low = high = torch.zeros(3, WIDTH)
    for row in x:
        low = torch.tanh(row + m.a(low))
        high = torch.tanh(m.c(low) + m.b(high))
    return high


def feedback_between_layers(m, x):
    low = high = m.start
    for row in x:
        low = torch.tanh(row + m.a(high))
        high = torch.tanh(m.c(low) + m.b(high))
    return high


def delayed_state(m, x):
    h = before = earlier = m.start
    for row in x:
        h, before, earlier = torch.tanh(m.a(h) + row + earlier), h, before
    return h


def truncated(m, x):
    h = m.start
    for t, row in enumerate(x):
        h = torch.tanh(m.a(h.detach() if t % 5 == 3 else h) + row)
    return h


def burnt_in(m, x):
    h = m.start
    for t, row in enumerate(x):
        h = torch.tanh(m.a(h.detach() if t == 10 else h) + row)
    return h


def detached_at_every_step(m, x):
    h, total = m.start, 0
    for row in x:
        h = torch.tanh(m.a(h.detach()) + row)
        total = total + h
    return total / len(x)


def runge_kutta(m, x):
    def slope(y):
        return m.b(torch.tanh(m.a(y)))

    y, path = x[0], []
    for _ in x:
        a = slope(y)
        b = slope(y + 0.05 * a)
        c = slope(y + 0.05 * b)
        y = y + 0.1 / 6 * (a + 2 * b + 2 * c + slope(y + 0.1 * c))
        path.append(y)
    return torch.stack(path).mean(0)


def both_directions_with_one_weight(m, x):
    forwards = backwards = m.start
    for t in range(len(x)):
        forwards = torch.tanh(m.a(forwards) + x[t])
        backwards = torch.tanh(m.a(backwards) + x[-1 - t])
    return forwards * backwards


def selective_scan(m, x):
    keep, write = m.a(x).sigmoid(), m.b(x)
    h, outputs = 0, []
    for k, w, read in zip(keep, write, m.c(x)):
        h = k * h + w
        outputs.append(h * read)
    return torch.stack(outputs).mean(0)


def running_total_of_a_scan(m, x):
    h, total = m.start, 0
    for row in m.a(x):
        h = h * row.sigmoid()
        total = total + h + h.square() + h.sin()
    return total / len(x)


def leaky_neurons(m, x):
    low = high = torch.zeros(3, WIDTH)
    for row in x:
        low = 0.9 * low + m.a(row) - low.sigmoid()
        high = 0.8 * high + m.b(low.sigmoid()) - high.tanh()
    return high


def leapfrog(m, x):
    before, now = x[0], m.a(x[0])
    for _ in x:
        before, now = now, 2 * now - before - 0.01 * now.sin()
    return now / len(x)


def spring(m, x):
    position, velocity = m.start, m.a(x[0])
    for _ in x:
        velocity = velocity - 0.1 * position.sin()
        position = position + 0.1 * velocity
    return position


def trained(step, length):
    torch.manual_seed(0)
    twins = Twins(Looped(step), F.mse_loss)
    twins.train(torch.randn(length, 3, WIDTH), torch.randn(3, WIDTH))
    return twins.trainer._main.programs()[0].executable.program.steps


def scheduled(step, length):
    trainer = Trainer(Looped(step), F.mse_loss, engine="reference", strict=True)
    trainer(torch.randn(length, 3, WIDTH), torch.randn(3, WIDTH))
    return schedule(to_primitives(trainer._main.programs()[0].graph)).steps


REGULAR = [last_state, stacked_outputs, summed_outputs, backwards_with_a_norm, joined_input, euler_steps]
REGULAR += [custom_backward, two_layers, feedback_between_layers, runge_kutta]
REGULAR += [both_directions_with_one_weight]
WITHOUT_WEIGHTS = [selective_scan, running_total_of_a_scan, leaky_neurons, leapfrog, spring]


@pytest.mark.parametrize("step", REGULAR + WITHOUT_WEIGHTS)
def test_the_program_does_not_grow_with_the_sequence(step):
    length = 8 if step in REGULAR else 20
    short, long = trained(step, length), scheduled(step, length + 16)
    assert any(isinstance(x, Loop) for x in short)
    assert len(list(kernels_of(long))) <= len(list(kernels_of(short))) + 2


@pytest.mark.parametrize("step", [delayed_state, truncated])
def test_irregular_loops_match_eager(step):
    assert trained(step, 12)


@pytest.mark.parametrize("step", [truncated, burnt_in, detached_at_every_step])
def test_an_initial_state_that_has_no_gradient_does_not_decay(step):
    torch.manual_seed(0)
    twins = Twins(
        Looped(step), F.mse_loss, lambda p: torch.optim.SGD(p, 0.1, weight_decay=1), engine="reference"
    )
    twins.train(torch.randn(31, 3, WIDTH), torch.randn(3, WIDTH))
    assert any(x.op == "scan" for x in toposort(twins.trainer._main.programs()[0].graph.roots))


def scan_lengths(result):
    graph = roll(Graph({}, {"result": result}))
    return [x.attrs["length"] for x in toposort(graph.roots) if x.op == "scan"]


def matrix(name):
    return ops.placeholder(name, (4, 4), torch.float32)


def iterated(x, count):
    for _ in range(count):
        x = apply("sin", x) * x
    return x


def test_stacked_layers_that_start_from_one_state_roll_whole():
    states = [ops.zeros_like(matrix("x"))] * 3
    for t in range(9):
        x = ops.select(ops.placeholder("sequence", (9, 4, 4), torch.float32), 0, t)
        for layer, h in enumerate(states):
            total = ops.matmul(x, matrix(f"input{layer}")) + ops.matmul(h, matrix(f"state{layer}"))
            x = states[layer] = apply("tanh", total)
    assert scan_lengths(x) == [9, 9, 9]


def test_a_stack_of_distinct_layers_stays_unrolled():
    x = matrix("x")
    for layer in range(40):
        x = x + apply("tanh", ops.matmul(x, ops.transpose(matrix(f"weight{layer}"))))
    assert scan_lengths(x) == []


def test_a_few_iterations_of_maps_stay_unrolled():
    assert scan_lengths(iterated(matrix("x"), 10)) == []


def test_a_running_total_stays_unrolled():
    assert scan_lengths(sum(ops.select(ops.iota(40, torch.float32), 0, t) for t in range(40))) == []


@pytest.mark.parametrize(("outer", "inner", "expected"), [(30, 5, [30]), (5, 30, [30] * 5)])
def test_of_nested_loops_the_longer_one_rolls(outer, inner, expected):
    x = matrix("x")
    for _ in range(outer):
        x = apply("tanh", iterated(x, inner))
    assert scan_lengths(x) == pytest.approx(expected, abs=1)


def test_many_loops_roll_in_one_round(monkeypatch):
    x, rounds, find = matrix("x"), [], clocks.of_longest_path
    for layer in range(25):
        x = iterated(x * matrix(f"weight{layer}"), 20)
    monkeypatch.setattr(clocks, "of_longest_path", lambda roots: rounds.append(roots) or find(roots))
    assert len(scan_lengths(x)) == 25
    assert len(rounds) == 2  # the second finds nothing
