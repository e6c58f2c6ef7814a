"""The torch.compile back end on each device."""

import pytest
import torch
from compiled_twins import assert_alike, specializations  # noqa: F401
from torch import nn

MODELS = {
    "norms": (lambda: nn.Sequential(nn.Linear(8, 9), nn.BatchNorm1d(9), nn.GELU(), nn.Linear(9, 3)), (5, 8)),
    "attention": (lambda: nn.TransformerEncoderLayer(16, 2, 8, dropout=0, batch_first=True), (2, 5, 16)),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2)), (2, 3, 6, 6)),
}


def two_forwards_and_one_backward(call, x):
    results = call(x), call(x.flip(0) * 2)
    sum(y.sin().sum() for y in results).backward()
    return results


@pytest.mark.slow
def test_a_watched_result_and_a_second_loss(device):
    def function(x, a, b):
        features = (x @ a).tanh()
        return features, features.square().sum(), (x @ b).sin().sum()

    def job(call, *args):
        features, score, other = call(*args)
        features.retain_grad()
        score.backward()
        other.backward()
        return features.grad

    weights = [nn.Parameter(torch.randn(4, 4, device=device)) for _ in range(2)]
    assert_alike(function, torch.randn(3, 4, device=device), *weights, job=job)


@pytest.mark.parametrize("name", MODELS)
def test_two_forwards_before_one_backward(name, device, specializations):
    model, shape = MODELS[name]
    assert_alike(model().to(device), torch.randn(shape, device=device), job=two_forwards_and_one_backward)
    assert specializations
