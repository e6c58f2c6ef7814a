"""Arguments are what they are in eager PyTorch: the same objects, in the caller's own containers."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError


def trainer_of(function, **options):
    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.0)
    return Trainer(
        lambda *args, **kwargs: (weight * function(*args, **kwargs)).sum(),
        **{"optimizer": optimizer, "engine": "reference", "strict": True, **options},
    )


@pytest.mark.parametrize("make", [torch.ones, lambda n: np.ones(n, np.float32)])
@pytest.mark.parametrize("call", [lambda t, a, b: t(a, b), lambda t, a, b: t(a, b=b)])
def test_identity_of_arguments(call, make):
    trainer, x, y = trainer_of(lambda a, b: a if a is b else a + b), make(1), make(1)
    assert [call(trainer, *pair).item() for pair in [(x, y), (x, y), (x, x), (y, y), (y, x)]] == [
        2,
        2,
        1,
        1,
        2,
    ]
    assert compilations(trainer) == 2


@dataclasses.dataclass
class Record:
    x: torch.Tensor


def halve_entry(batch):
    batch["x"] = batch["x"] / 2
    return batch["x"]


def halve_field(batch):
    batch.x = batch.x / 2
    return batch.x


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (halve_entry, lambda: {"x": torch.tensor(8.0)}),
        (lambda batch: halve_entry(batch[0]), lambda: [{"x": torch.tensor(8.0)}]),
        (halve_entry, lambda: {"x": np.array(8.0, np.float32), "n": np.float64(1)}),
        (lambda batch: batch[0].pop(), lambda: ([np.array(x, np.float32) for x in (1, 2, 4)],)),
        (halve_field, lambda: Record(np.array(8.0, np.float32))),
        (halve_field, lambda: Record(torch.tensor(8.0))),
        (lambda batch: batch.pop(), lambda: [torch.tensor(x) for x in (1.0, 2.0, 4.0)]),
    ],
)
def test_writes_to_containers_reach_the_caller(function, make):
    trainer, batch = trainer_of(function), make()
    assert [trainer(batch).item() for _ in range(3)] == [4, 2, 1]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_batch_after_a_dense_one(layout):
    trainer = trainer_of(lambda x: x.unbind()[1], strict=False)
    for _ in range(2):
        assert trainer(torch.ones(2, 3)) == 3
    with pytest.warns(FallbackWarning):
        assert trainer(torch.nested.nested_tensor([torch.ones(3), torch.ones(5)], layout=layout)) == 5


def test_a_sparse_batch_after_a_dense_one():
    trainer = trainer_of(lambda x: x.to_dense(), strict=False)
    for _ in range(2):
        assert trainer(torch.ones(2, 3)) == 6
    with pytest.warns(FallbackWarning):
        assert trainer(torch.eye(2, 3).to_sparse()) == 2


@pytest.mark.parametrize("freed", ["weight", "moment", "input"])
def test_a_freed_storage_is_named_and_may_come_back(freed):
    pair, batch = Twins(mlp(), F.cross_entropy, torch.optim.Adam), labelled()
    pair.train(*batch, steps=2)
    weight = pair.model[0].weight
    tensor = {"weight": weight, "moment": pair.optimizer.state[weight]["exp_avg"], "input": batch[0]}[freed]
    values = tensor.detach().clone()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedError, match="has been freed"):
        pair.trainer(*batch)
    tensor.untyped_storage().resize_(values.nbytes)
    tensor.data.copy_(values)
    pair.step(*batch)
    assert compilations(pair.trainer) == 1
