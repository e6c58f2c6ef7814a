"""A step function gives back the very objects that the plain function would, or objects built like them."""

import collections
import types

import pytest
import torch

import nnf_trainer
from nnf_trainer import UnsupportedError


def test_the_callers_own_objects_come_back():
    metrics, total = {}, torch.zeros(2)

    @nnf_trainer.compile(strict=True)
    def step(batch):
        metrics["sum"] = batch["x"].sum().item()
        total.add_(batch["x"])
        return metrics, batch, total

    for value in (1.0, 2.0, 3.0):
        batch = {"x": torch.full((2,), value)}
        assert list(map(id, step(batch))) == [id(metrics), id(batch), id(total)]
        assert metrics == {"sum": 2 * value}
    assert total.tolist() == [6, 6]


def test_new_objects_are_rebuilt():
    @nnf_trainer.compile(strict=True)
    def step(x):
        sums = collections.defaultdict(float, total=x.sum().item())
        return torch.distributions.Normal(x + 1, 1.0), sums, torch.tensor([sums["total"], 1])

    for value in (1.0, 2.0, 3.0):
        policy, sums, listed = step(torch.full((2,), value))
        assert policy.mean.tolist() == [value + 1] * 2 and listed.tolist() == [2 * value, 1]
        assert (sums["total"], sums["other"]) == (2 * value, 0)


def test_an_object_that_cannot_be_rebuilt_is_refused():
    step = nnf_trainer.compile(lambda x: (row for row in x + 1), strict=True)
    step(torch.ones(2))
    with pytest.raises(UnsupportedError, match="returns an object"):
        step(torch.ones(2))


def test_what_each_epoch_replaces_needs_no_new_trace(caplog):
    state = types.SimpleNamespace()

    @nnf_trainer.compile(strict=True)
    def step(rows):
        state.log += [state.data[rows].sum().item()]
        state.window.append(state.data[0] * 1)
        state.sums["all"] += 2 * state.data[rows].sum().item()

    with caplog.at_level("DEBUG", "nnf_trainer"):
        for epoch in range(4):
            state.log, state.window, state.sums = [], collections.deque(maxlen=300), {"all": 0.0}
            state.data = torch.full((2, 2), float(epoch)).reshape(-1)
            for _ in range(2):
                step(torch.tensor([0, 1]).numpy())
            assert (state.log, state.sums) == ([2 * epoch] * 2, {"all": 8 * epoch})
            assert list(state.window) == [epoch] * 2
    assert len(step._record.compilations) <= 2 and "kept the program" not in caplog.text


def test_a_slice_that_the_caller_replaces_needs_no_new_program():
    data, state = torch.arange(12.0).view(4, 3), types.SimpleNamespace()
    step = nnf_trainer.compile(lambda: state.row * 2, strict=True)
    for state.row in data:
        assert torch.equal(step(), 2 * state.row)
    assert len(step._record.compilations) == 1


def test_a_write_shows_through_slices_that_overlap():
    flat = torch.zeros(4)
    left, middle = flat[:2], flat[1:3]
    step = nnf_trainer.compile(lambda: (left.add_(1).sum() + middle.sum() + flat.sum()).item(), strict=True)
    assert [step() for _ in range(3)] == [5, 10, 15]
