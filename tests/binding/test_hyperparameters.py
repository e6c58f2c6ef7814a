"""A hyperparameter that is changed in place takes effect at the next step."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp


def halve_rate(group):
    group["lr"] *= 0.5


def halve_decay(group):
    group["weight_decay"][...] /= 2


def halve_beta(group):
    group["betas"][0][...] /= 2


@pytest.mark.parametrize("holder", [np.array, torch.tensor])
@pytest.mark.parametrize("change", [halve_rate, halve_decay, halve_beta])
def test_a_change_in_place_is_followed(change, holder):
    pair, batch = Twins(mlp(), F.cross_entropy, torch.optim.AdamW, engine="reference"), labelled()
    group, twins = pair.both(lambda _, optimizer: optimizer.param_groups[0])
    group.update(lr=holder(0.1), weight_decay=holder(0.5), betas=(holder(0.75), 0.999))
    for _ in range(3):
        betas = float(group["betas"][0]), 0.999
        twins.update(lr=float(group["lr"]), weight_decay=float(group["weight_decay"]), betas=betas)
        pair.step(*batch)
        change(group)
    assert compilations(pair.trainer) == 1
