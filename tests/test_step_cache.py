"""Everything after the ONNX model is cached by its hash."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins
from torch import nn

from nnf_trainer.backends import cache
from nnf_trainer.graph import optimizers
from nnf_trainer.pipeline import cache_keys, stages

adam = functools.partial(torch.optim.Adam, eps=1e-3)


class Net(nn.Module):
    """It has a constant, a check, a call of torch's and fused attention."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        h = self.layer(x) * torch.tensor([1.0, 2.0, 0.5, 3.0])
        return F.scaled_dot_product_attention(h, h, h)[0, 0].sort().values


@pytest.fixture
def imports(monkeypatch, tmp_path):
    """The models that have been imported as graphs."""
    found = []
    monkeypatch.setenv("NNF_TRAINER_CACHE", str(tmp_path))
    monkeypatch.setattr(cache_keys, "_FEWEST_OPERATORS_TO_CACHE", 0)
    monkeypatch.setattr(stages, "to_graph", lambda x, real=stages.to_graph: found.append(x) or real(x))
    return found


def test_a_second_trainer_starts_from_the_cache(imports):
    x, y = torch.randn(1, 1, 256, 4), torch.randint(4, (256,))
    first = Twins(Net(), F.cross_entropy, adam).train(x, y)
    second = Twins(Net(), F.cross_entropy, adam, verify=False).train(x, y)
    assert len(imports) == 1
    with pytest.raises(IndexError):
        second.trainer(x, y + 4)
    kinds = [[step.kind for step in pair.trainer.explain(x, y).steps] for pair in (first, second)]
    assert kinds[0] == kinds[1]
    assert {"call", "attention"} <= set(kinds[0])


def test_whatever_decides_the_code_is_in_the_key(imports, monkeypatch):
    def train(optimizer=adam, bias=True, **options):
        model = nn.Linear(3, 2)
        model.bias.requires_grad_(bias)
        Twins(model, F.mse_loss, optimizer, verify=False, **options).train(
            torch.randn(4, 3), torch.randn(4, 2)
        )
        return len(imports)

    assert [train(), train()] == [1, 1]
    assert train(functools.partial(adam, amsgrad=True)) == 2
    assert train(max_grad_norm=0.1) == 3
    assert train(bias=False) == 4
    assert train(codegen_flags={"kernel_fusion_level": 1}) == 5
    monkeypatch.setattr(cache_keys, "FINGERPRINT", "of other source")
    assert train() == 6
    for manifest in cache.root().glob("*/manifest.json"):
        manifest.write_text("{")
    assert [train(), train()] == [7, 7]


def test_the_key_has_no_address_and_no_set_order():
    rule = optimizers.RULES[torch.optim.Adam]
    plan = optimizers.WeightGroup(rule, ("w",), frozenset("abcdefgh"), torch.float32)
    text = cache_keys._canonical(plan)
    assert "0x" not in text
    assert str(list("abcdefgh")) in text
