"""Random operators in an exported model."""

import torch
import torch.nn.functional as F
from exporting import (
    CPU,
    SEED,
    Probe,
    assert_exports_faithfully,
    batch,
    cases,
    interpret,
)
from torch import distributions

from nnf_trainer.export import export, same_draws

SAMPLES = {
    "rand": lambda: torch.rand(4000),
    "rand_bfloat16": lambda: torch.rand(4000, dtype=torch.bfloat16),
    "uniform": lambda: torch.empty(4000).uniform_(-2, 5),
    "randn": lambda: torch.randn(4000, dtype=torch.float64),
    "normal": lambda: torch.normal(torch.ones(4000), torch.full((4000,), 3.0)),
    "bernoulli": lambda: torch.bernoulli(torch.full((4000,), 0.2)),
    "dropout": lambda: F.dropout(torch.ones(4000), 0.3),
    "native_dropout": lambda: torch.native_dropout(torch.ones(4000), 0.3, True)[0],
    "exponential": lambda: torch.empty(4000).exponential_(2),
    "randint": lambda: torch.randint(-3, 9, (4000,)),
    "multinomial": lambda: torch.multinomial(torch.tensor([0.1, 0, 0.6, 0.3]).expand(4000, 4), 1),
    "gamma": lambda: distributions.Gamma(torch.full((4000,), 2.0), 1).sample(),
    "randperm": lambda: torch.randperm(4000),
}


@cases(SAMPLES)
def test_draws_have_eagers_distribution_and_eager_can_repeat_them(function):
    def twice():
        return torch.stack([function().flatten(), function().flatten()]).double()

    state = torch.get_rng_state()
    drawn = interpret(export(twice, (), {}, device=CPU, needs_loss=False))[0]
    with same_draws(SEED):
        torch.testing.assert_close(drawn, twice(), rtol=1e-5, atol=1e-5)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.corrcoef(drawn)[0, 1].abs() < 0.06
    torch.manual_seed(0)
    ours, theirs = drawn.flatten().sort()[0], twice().flatten().sort()[0]
    distance = torch.searchsorted(ours, theirs) - torch.searchsorted(theirs, theirs)
    assert distance.abs().max() < 0.035 * len(ours)  # the Kolmogorov-Smirnov statistic


def test_reparameterized_draws_have_gradients():
    def function(m, x):
        return distributions.Beta(m.a(x).exp(), 2).rsample() + F.gumbel_softmax(m.b(x), hard=True)

    assert_exports_faithfully(Probe(function), batch())
