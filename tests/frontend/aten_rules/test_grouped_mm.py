"""`grouped_mm` is generated code, whatever the division of its rows."""

import random

import pytest
import torch
import torch.nn.functional as F
from exporting import export_module, operators_in
from helpers import Twins, compilations
from poisoning import poison  # noqa: F401
from torch import nn

from nnf_trainer.graph.ir import toposort
from nnf_trainer.onnx_io.importer import to_graph


class Grouped(nn.Module):
    def __init__(self, product, *shapes):
        super().__init__()
        self.product, self.factors = product, nn.ParameterList(torch.randn(shape) / 4 for shape in shapes)

    def forward(self, ends):
        y = self.product(*self.factors, ends)
        return {"loss": y.sin().sum(), "y": y}


def product(a, b, ends):
    return F.grouped_mm(a, b, offs=ends)


def divisions(size, count):
    """All in the first group, all in the last, and then at random."""
    chance = random.Random(size)
    drawn = [sorted(chance.randrange(size + 1) for _ in range(count - 1)) for _ in range(5)]
    return [torch.tensor([*ends, size]).int() for ends in ([size] * (count - 1), [0] * (count - 1), *drawn)]


@pytest.mark.parametrize(
    ("function", "shapes", "size", "engine"),
    [
        (product, [(37, 8), (5, 8, 12)], 37, "native"),
        (lambda a, b, ends: product(a, b.mT, ends), [(3, 8), (5, 4, 8)], 3, "reference"),
        (product, [(5, 4, 8), (8, 36)], 36, "reference"),
        (product, [(4, 36), (36, 8)], 36, "reference"),
        (lambda a, b, ends: product(a, b, None), [(5, 4, 8), (5, 8, 4)], 4, "reference"),
    ],
    ids=["rows", "few rows, transposed", "columns", "depths", "batch"],
)
def test_any_division(function, shapes, size, engine):
    twins = Twins(Grouped(function, *shapes), engine=engine)
    for ends in divisions(size, 5):
        twins.step(ends)
    assert compilations(twins.trainer) == 1
    assert "Call" not in operators_in(export_module(twins.model, ends))


def test_a_group_is_not_reached_by_the_nan_of_another():
    twins = Twins(Grouped(product, (9, 4), (3, 4, 4)), engine="reference")
    twins.step(torch.tensor([3, 6, 9]).int())
    twins.both(lambda model, _: model.factors[0].data[0].fill_(torch.nan))
    twins.step(torch.tensor([7, 8, 9]).int())
    assert twins.model.factors[1][1:].isfinite().all()


def test_offsets_that_decrease_are_an_error():
    twins = Twins(Grouped(product, (9, 4), (3, 4, 4)), engine="reference")
    twins.step(torch.tensor([3, 6, 9]).int())
    with pytest.raises(RuntimeError, match="must not decrease"):
        twins.trainer(torch.tensor([6, 3, 9]).int())


def test_the_work_does_not_grow_with_the_number_of_groups():
    rows, depth, width, count = 4096, 128, 256, 32
    model = Grouped(product, (rows, depth), (count, depth, width))
    graph = to_graph(export_module(model, divisions(rows, count)[0]).model)
    products = [x for x in toposort([graph.outputs["loss"]]) if x.op == "matmul"]
    assert rows <= sum(x.size for x in products) / width <= 2 * rows


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 4), nn.Parameter(torch.randn(4, 8, 8) / 3)

    def forward(self, x):
        x = x.flatten(0, 1)
        shares, chosen = self.router(x).softmax(-1).topk(2)
        chosen, order = chosen.flatten().sort()
        ends = torch.histc(chosen.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
        rows = product(x[order // 2], self.experts, ends)
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        return (rows.view(-1, 2, 8) * shares[..., None]).sum(1).sin().mean()


def test_a_mixture_of_experts_with_changing_lengths():
    twins = Twins(Experts(), engine="reference")
    for length in (5, 7, 10, 9, 8):
        twins.step(torch.randn(3, length, 8))
    assert compilations(twins.trainer) == 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_each_device(dtype, device):
    tolerance = {"rtol": 0.03, "atol": 0.03} if dtype == torch.bfloat16 else {}
    twins = Twins(Grouped(product, (24, 8), (3, 8, 16)).to(dtype), device=device, **tolerance)
    for ends in divisions(24, 3)[:3]:
        twins.step(ends)
