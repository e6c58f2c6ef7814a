"""Padding and memory that do harm if anything looks at them."""

import math

import pytest
import torch

from nnf_trainer import runtime
from nnf_trainer.backends.cpu import team, workspace
from nnf_trainer.frontend.tracing import batch


def poisoned(tensor, capacities):
    """NaN, an index that is far out of range, or true."""
    is_bool, is_float = tensor.dtype == torch.bool, tensor.is_floating_point()
    fill = True if is_bool else math.nan if is_float else torch.iinfo(tensor.dtype).max // 2
    padded = tensor.new_full(tuple(capacities), fill)
    padded[tuple(map(slice, tensor.shape))] = tensor.detach()
    return padded


@pytest.fixture(autouse=True)
def poison(monkeypatch):
    for module in (runtime, batch):
        monkeypatch.setattr(module, "padded", poisoned)


@pytest.fixture(autouse=True)
def harsh(monkeypatch):
    """Three threads on even the smallest program, and memory that shows any read before a write."""

    def borrow(nbytes):
        memory = workspace.Workspace(nbytes)
        memory.bytes = torch.full((max(nbytes, 1),), 255, dtype=torch.uint8)  # from malloc, for the sanitizer
        memory.address = memory.bytes.data_ptr()
        return memory

    monkeypatch.setattr(workspace, "borrow", borrow)
    monkeypatch.setattr(workspace, "give_back", lambda memory: None)
    monkeypatch.setattr(team, "_WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
