"""Every sample of PyTorch's own `ModuleInfo` database trains through a strict Trainer as in eager PyTorch."""

import pytest
import torch
from helpers import SeededTwins, Twins
from torch import nn
from torch.testing._internal.common_modules import module_db

from nnf_trainer.support import trees

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
TOGETHER = 16  # samples in one program


class Sample(nn.Module):
    """The arguments that take a gradient are its weights, and `batch` has the others."""

    def __init__(self, info, sample, training):
        super().__init__()
        made, called = sample.constructor_input, sample.forward_input
        self.module = info.module_cls(*made.args, **made.kwargs).double().train(training)
        leaves, self.structure = trees.flatten((called.args, called.kwargs))
        self.is_trained = [isinstance(x, torch.Tensor) and x.requires_grad for x in leaves]
        self.inputs = nn.ParameterList(x.detach().clone() for x, y in zip(leaves, self.is_trained) if y)
        self.batch = [None if y else x for x, y in zip(leaves, self.is_trained)]

    def forward(self, leaves):
        trained = iter(self.inputs)
        leaves = [next(trained) * 1 if y else x for x, y in zip(leaves, self.is_trained)]
        args, kwargs = trees.unflatten(self.structure, leaves)
        return trees.tensors_in(self.module(*args, **kwargs))


class Together(nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples, self.offset = nn.ModuleList(samples), nn.Parameter(torch.zeros(()))

    def forward(self, batches):
        results = [y for sample, batch in zip(self.samples, batches) for y in sample(batch)]
        weighted = [y * torch.arange(1, y.numel() + 1).sin().view(y.shape) for y in results]
        return {"loss": sum(y.sum() for y in weighted) + self.offset, "results": results}


def samples_of(info, training):
    samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=training)
    return [Sample(info, x, training) for x in samples if x.forward_input is not None]


class LazyTwins(SeededTwins):
    """Each side draws its weights from torch's own generator, at its first call."""

    def eager_step(self, *batch):
        torch.set_rng_state(self.generator_state)
        return Twins.eager_step(self, *batch)


def assert_trains(samples):
    kind = LazyTwins if isinstance(samples[0].module, nn.modules.lazy.LazyModuleMixin) else SeededTwins
    twins = kind(Together(samples), engine="reference", verify=False, rtol=1e-6, atol=1e-6)
    twins.step([x.batch for x in samples])


CASES = [(x, mode) for x in module_db for mode in ([True, False] if x.train_and_eval_differ else [True])]


@pytest.mark.parametrize(
    ("info", "training"), CASES, ids=[f"{x.name}-{'train' if mode else 'eval'}" for x, mode in CASES]
)
def test_module(info, training):
    samples = samples_of(info, training)
    for start in range(0, len(samples), TOGETHER):
        assert_trains(samples[start : start + TOGETHER])
