"""Interpolation reads the same inputs as torch's kernels, and sends gradients to the same ones."""

import random

import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports_faithfully, operators_in
from helpers import Twins
from torch import nn

from nnf_trainer import Trainer

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


class Resizer(nn.Module):
    """Resizes weights of several shapes, each with its own keywords."""

    def __init__(self, cases):
        super().__init__()
        self.images = nn.ParameterList(torch.randn(1, 2, *shape) for shape, _ in cases)
        self.keywords = [keywords for _, keywords in cases]

    def forward(self):
        ys = [F.interpolate(x, **keywords) for x, keywords in zip(self.images, self.keywords)]
        return {"loss": sum((y.flatten() * torch.arange(y.numel()).sin()).mean() for y in ys), "images": ys}


def random_cases(mode, rank, count):
    rng = random.Random(rank)
    for _ in range(count):
        shape = [rng.choice([4, 5, 6, 7, 10] if axis else [4, 9, 10, 20, 70]) for axis in range(rank)]
        scales = [rng.choice([0.3, 0.7, 1.01, 1.1, 1.2, 1.5, 2, 2.01, 2.1, 3, 10 / 3]) for _ in shape]
        ways = [
            {"size": [rng.randint(1, 3 * size) for size in shape]},
            {"scale_factor": scales},
            {"scale_factor": scales},
            {"scale_factor": scales, "recompute_scale_factor": True},
        ]
        yield shape, {"mode": LINEAR[rank] if mode == "linear" else mode, **rng.choice(ways)}


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_a_scale_that_only_doubles_the_size(engine):
    image = torch.arange(4.0).expand(1, 1, 4, 4)
    y = Trainer(nn.Sequential(nn.Upsample(scale_factor=2.1), nn.PReLU()), engine=engine, strict=True).predict(
        image
    )
    assert y[0, 0, 0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "area"])
def test_any_size_or_scale(mode, rank, dtype):
    count = 3 if mode == "area" else 16
    assert_exports_faithfully(Resizer(list(random_cases(mode, rank, count))).to(dtype))


def test_generated_code_trains_through_them():
    cases = [case for mode in ("nearest", "nearest-exact") for case in random_cases(mode, 2, 3)]
    cases += [((4,), {"scale_factor": 2.1}), ((5, 5), {"scale_factor": 1.1})]
    cases += [((4, 5), {"scale_factor": 2.1, "mode": "bicubic"})]
    Twins(Resizer(cases)).train()


@pytest.mark.parametrize("keywords", [{"scale_factor": 2}, {"scale_factor": 3}, {"size": (7, 11)}])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_ordinary_sizes_need_no_call_to_torch(mode, keywords):
    exported = assert_exports_faithfully(Resizer([((5, 8), {"mode": mode, **keywords})]))
    assert "Call" not in operators_in(exported)
