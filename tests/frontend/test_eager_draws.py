"""Under `program_draws`, eager PyTorch draws what a program draws, and uses torch's generator as it does."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from nnf_trainer import Trainer
from nnf_trainer.frontend import eager_draws
from nnf_trainer.frontend.eager_draws import program_draws
from nnf_trainer.frontend.tracing import draws
from nnf_trainer.graph import ops, randomness
from nnf_trainer.graph.interpreter import evaluate


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)
        self.lstm = nn.LSTM(4, 4, 3, dropout=0.4, batch_first=True)
        self.gru = nn.GRU(4, 2, 2, dropout=0.4, bidirectional=True)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3)

    def forward(self, x):
        y = self.function(self, self.linear(x))
        return (y * torch.arange(y.numel()).view(y.shape).cos()).sum()


def twice(x):
    return F.dropout(F.dropout(x, 0.3).sin(), 0.2).exp()


def nested(x):
    return twice(checkpoint(twice, x, use_reentrant=False))


def after_a_dead_draw(m, x):
    torch.randn(7), F.dropout(x, 0.5)
    return F.dropout(x, 0.5)


def grouped_attention(m, x):
    q, k = x.view(1, 6, 5, 2), x.view(1, 6, 5, 2)[:, :2]
    return F.scaled_dot_product_attention(q, k, k, dropout_p=0.3, is_causal=True, enable_gqa=True)


def packed(m, x):
    lengths = x[:, 0, 0].isfinite() * torch.tensor([5, 3, 2])
    return pad_packed_sequence(m.lstm(pack_padded_sequence(x, lengths, True))[0], total_length=5)[0]


LAYERS = {
    "attention": lambda m, x: m.layer(x),
    "grouped attention": grouped_attention,
    "lstm": lambda m, x: m.lstm(x)[0],
    "gru": lambda m, x: m.gru(x)[0],
    "packed": packed,
}
FUNCTIONS = {
    **LAYERS,
    "no draw": lambda m, x: F.dropout(x, 0.0) + F.dropout(x, 0.5, training=False),
    "only a dead draw": lambda m, x: (torch.rand(3), x)[1],
    "after a dead draw": after_a_dead_draw,
    "dropouts": lambda m, x: F.dropout1d(F.alpha_dropout(F.dropout(x.mT, 0.3), 0.2, True), 0.5),
    "native dropout": lambda m, x: torch.native_dropout(x, 0.3, True)[0],
    "samplers": lambda m, x: x * torch.randn_like(x) + x.detach().sigmoid().bernoulli() * torch.rand(4),
    "seeded": lambda m, x: F.rrelu(x[torch.randperm(3)], training=True) * torch.empty(4).geometric_(0.5),
    "vmap": lambda m, x: torch.vmap(lambda r: r * torch.rand_like(r), randomness="different")(x),
    "checkpoints": lambda m, x: checkpoint(nested, twice(x), use_reentrant=False),
}


def outcome(model, step):
    torch.manual_seed(3)
    return step().detach(), [x.grad for x in model.parameters()], torch.get_rng_state()


def assert_eager_draws_as_compiled(function, backward_inside=True):
    torch.manual_seed(0)
    x, model = torch.randn(3, 5, 4), Net(function)
    other = copy.deepcopy(model)
    trainer = Trainer(other, engine="reference", strict=True)

    def eager():
        with contextlib.ExitStack() as stack:
            stack.enter_context(program_draws())
            loss = model(x)
            if not backward_inside:
                stack.close()
            loss.backward()
        return loss

    expected = outcome(other, lambda: trainer.backward(x))
    torch.testing.assert_close(outcome(model, eager), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_loss_the_gradients_and_the_generator_are_the_programs(name):
    assert_eager_draws_as_compiled(FUNCTIONS[name])


def test_a_checkpoint_may_be_recomputed_after_the_block():
    assert_eager_draws_as_compiled(FUNCTIONS["checkpoints"], backward_inside=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_taken_apart_where_their_kernels_draw(name, monkeypatch):
    monkeypatch.setattr(eager_draws, "_fuses_dropout", lambda operand: True)
    assert_eager_draws_as_compiled(LAYERS[name])


@pytest.mark.parametrize("surround", ["reentrant", "around the block", "save_on_cpu"])
def test_the_backward_pass_has_the_masks_of_the_forward_pass(surround):
    def drop(x):
        return F.dropout(torch.native_dropout(x, 0.3, True)[0], 0.3)

    x = torch.ones(200, requires_grad=True)
    with program_draws() if surround != "around the block" else contextlib.nullcontext():
        if surround == "reentrant":
            y = checkpoint(drop, x, use_reentrant=True)
        elif surround == "around the block":
            y = checkpoint(lambda x: program_draws()(drop)(x), x, use_reentrant=False)
        else:
            with torch.autograd.graph.save_on_cpu():
                y = drop(x)
        y.sum().backward()
    assert 0 < y.count_nonzero() < 200
    torch.testing.assert_close(x.grad, y)


def test_code_that_seeds_the_generator_repeats_its_draws():
    def noise():
        with program_draws():
            first = torch.rand(5)
            with torch.random.fork_rng():
                torch.manual_seed(1)
                fixed = torch.rand(5)
            return first, fixed, torch.rand(5)

    (a, fixed, b), (c, again, d) = noise(), noise()
    assert torch.equal(fixed, again) and len(torch.cat([a, b, c, d, fixed]).unique()) == 25


def test_own_generators_and_other_threads_are_left_alone():
    def draw():
        torch.manual_seed(0)
        return torch.rand(3)

    with ThreadPoolExecutor(1) as thread, program_draws():
        drawn = thread.submit(draw).result(), torch.rand(3, generator=torch.Generator().manual_seed(0))
    assert all(torch.equal(x, draw()) for x in drawn)


def test_torchs_errors_are_raised():
    with program_draws(), pytest.raises(RuntimeError, match="bernoulli_ expects p"):
        torch.empty(3).bernoulli_(1.5)


@pytest.mark.parametrize("count", [0, 1, 1000, 2**17 + 5])
def test_the_hash_in_numpy_is_the_graphs(count):
    seed, node = [-(2**31) + 12345, 987654321], ops.placeholder("seed", (2,), torch.int32)
    given, cpu = {node: torch.tensor(seed, dtype=torch.int32)}, torch.device("cpu")
    expected = evaluate([randomness.uniform(node, 7, (count,))], given, cpu)[0]
    assert torch.equal(eager_draws._uniform(seed, 7, cpu, (count,)), expected)


def test_every_operator_that_takes_a_generator_is_listed():
    schemas = [x for x in torch._C._jit_get_all_schemas() if x.name.startswith("aten::")]
    names = {
        x.name.removeprefix("aten::") for x in schemas if any(a.name == "generator" for a in x.arguments)
    }
    composites = {"rrelu", "rrelu_", "_no_grad_uniform_", "_no_grad_normal_"}
    assert names - composites <= {*draws.SAMPLED, *eager_draws.SEEDED}


def test_a_higher_order_operator_runs_as_usual():
    class Doubled(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    x = torch.randn(3, 2)
    with program_draws():
        torch.testing.assert_close(torch.vmap(Doubled.apply)(x), 2 * x)
