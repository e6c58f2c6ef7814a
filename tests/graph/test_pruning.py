"""Rows that nobody reads are not computed, and nothing else changes."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins
from torch import nn

from nnf_trainer.graph import autodiff, composites, ops, randomness
from nnf_trainer.graph.attention import Attention
from nnf_trainer.graph.interpreter import evaluate
from nnf_trainer.graph.ir import Graph, apply, toposort
from nnf_trainer.graph.pruning import prune
from nnf_trainer.graph.verify import verify_graph


def multiply_adds(roots):
    return sum(x.size * x.inputs[0].shape[-1] for x in toposort(roots) if x.op == "matmul")


class RandomGraph:
    """Random ops on tensors of three axes, some of whose results are read in part."""

    def __init__(self, seed):
        self.random, self.inputs = random.Random(seed), {}
        values = [self.input((4, 6, 4))]
        for _ in range(self.random.randint(2, 8)):
            values.append(self.op(values[-1], values))
        read = [values[-1], *self.random.choices(values, k=self.random.choice([0, 0, 1]))]
        outputs = {f"y{i}": self.part(x) for i, x in enumerate(read)}
        self.graph = Graph(self.inputs, outputs)

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        return self.inputs.setdefault(name, ops.placeholder(name, shape, torch.float64))

    def part(self, x):
        axis = self.random.randrange(3)
        size = self.random.randint(1, max(1, x.shape[axis] // 2))
        start = self.random.choice([0, x.shape[axis] - size, self.random.randint(0, x.shape[axis] - size)])
        return ops.narrow(x, axis, start, size)

    def op(self, x, earlier):
        (a, b, c), axis, choose = x.shape, self.random.randrange(3), self.random.choice
        seed = ops.constant(torch.tensor([1, 2], dtype=torch.int32))

        def attention():
            bias = choose([None, (b, b), (a, 1, b), (b,)])
            q = ops.matmul(x, self.input((c, c)))
            return Attention(q, x, x, 0.5, choose([False, True]), bias and self.input(bias)).node()

        makers = [
            lambda: apply("tanh", x) * self.input(ops.resized(x.shape, axis, 1)),
            lambda: x + choose([y for y in earlier if y.shape == x.shape]),
            lambda: x * ops.cast(randomness.uniform(seed, 0, x.shape), x.dtype),
            lambda: x - ops.reduce(choose(["sum", "max"]), x, [axis]),
            lambda: composites.normalize(x, [axis], 0.1),
            lambda: composites.softmax(x, axis),
            lambda: ops.matmul(x, self.input((c, 4))),
            lambda: ops.matmul(self.input((a, 6, b)), x),
            lambda: ops.permute(x, self.random.sample(range(3), 3)),
            lambda: ops.reshape(x, choose([(a * b, 1, c), (a, c, b), (1, a, b * c), (b, a, c)])),
            lambda: ops.concat([x, self.input(x.shape)], axis),
            lambda: ops.flip(x, axis),
            lambda: self.part(x),
            attention,
        ]
        return choose(makers)()


def with_gradients(graph):
    outputs = list(graph.outputs.values())
    cotangents = [apply("sin", x) for x in outputs]
    return [*outputs, *autodiff.gradients(outputs, cotangents, list(graph.inputs.values()))]


def test_random_graphs_keep_their_results_and_gradients():
    torch.manual_seed(0)
    saved = 0
    for seed in range(300):
        graph = RandomGraph(seed).graph
        pruned = prune(graph)
        verify_graph(pruned)
        before, after = with_gradients(graph), with_gradients(pruned)
        assert [x is None for x in before] == [x is None for x in after], seed
        values = {x: torch.randn(x.shape, dtype=x.dtype) for x in graph.inputs.values()}
        expected, found = (evaluate([x for x in nodes if x], values) for nodes in (before, after))
        torch.testing.assert_close(found, expected, msg=f"seed {seed}")
        assert multiply_adds(pruned.roots) <= multiply_adds(graph.roots), seed
        saved += multiply_adds(pruned.roots) < multiply_adds(graph.roots)
    assert saved > 30


class Classifier(nn.Module):
    def __init__(self, token, causal):
        super().__init__()
        self.token, self.causal = token, causal
        self.layer = nn.TransformerEncoderLayer(8, 2, 24, 0.0, F.softplus, batch_first=True)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1]) if self.causal else None
        return self.layer(x, mask, is_causal=self.causal)[:, self.token]


@pytest.mark.parametrize(("token", "causal"), [(0, False), (-1, True)])
def test_a_classifier_runs_its_last_layer_on_one_token(token, causal):
    torch.manual_seed(0)
    twins = Twins(Classifier(token, causal), F.mse_loss).train(torch.randn(3, 7, 8), torch.randn(3, 8))
    nodes = toposort(twins.trainer._main.programs()[0].graph.roots)
    assert [x.shape for x in nodes if x.op == "attention"] == [(3, 2, 1, 4)]
    assert {x.shape for x in nodes if x.op == "normalize"} == {(3, 1, 8)}


class FirstOfJoined(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.unread, self.top = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.top(torch.cat([self.read(x), self.unread(x)], 1))[:, 0]


def test_a_weight_that_feeds_only_unread_rows_still_decays():
    twins = Twins(FirstOfJoined(), F.mse_loss, lambda p: torch.optim.AdamW(p, 0.1), engine="reference")
    before = twins.model.unread.weight.detach().clone()
    twins.train(torch.randn(3, 5, 4), torch.randn(3, 4))
    assert not torch.equal(twins.model.unread.weight, before)


def test_nan_in_an_unread_row_stays_out_of_the_gradient():
    x, w = ops.placeholder("x", (4, 2), torch.float32), ops.placeholder("w", (2, 2), torch.float32)
    graph = prune(Graph({"w": w}, {"y": ops.narrow(ops.matmul(x, w), 0, 0, 1)}))
    rows = torch.tensor([[1.0, 2.0], *[[math.nan] * 2] * 3])
    _, gradient = evaluate(with_gradients(graph), {x: rows, w: torch.eye(2)})
    torch.testing.assert_close(gradient, torch.outer(rows[0], rows[0].sin()))
