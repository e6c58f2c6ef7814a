"""Behind torch.compile, both programs skip dead rows, and what they save holds none."""

import contextlib
import copy
import math

import pytest
import torch
from compiled_twins import compiled, specializations, weighted_sum  # noqa: F401
from padded_text import LENGTH, ROWS, Net, at_any_size, awkward_batches, cases  # noqa: F401
from poisoning import harsh  # noqa: F401

from nnf_trainer.backends.cpu import executable

EXACT, RANGE = (LENGTH,), (LENGTH, 9, 17)


@pytest.fixture(autouse=True)
def results_begin_as_nan(monkeypatch):
    monkeypatch.setattr(executable, "ALWAYS_MAPPED", 1)
    monkeypatch.setattr(executable, "in_huge_pages", lambda x: x.is_floating_point() and x.fill_(math.nan))


def copied(tensor):
    """As a hook that moves saved tensors elsewhere."""
    assert not tensor.isnan().any()
    return tensor.clone()


@pytest.mark.parametrize(
    ("head", "lengths"),
    cases(
        [("next token", EXACT), ("logits", RANGE)],
        [
            *((head, lengths) for head in ("next token", "mean") for lengths in (EXACT, RANGE)),
            ("logits", RANGE),
        ],
    ),
)
def test_both_programs_skip_dead_rows(head, lengths, specializations):
    model = Net("causal", head).eval()
    twin, call = copy.deepcopy(model), compiled(model, dynamic=len(lengths) > 1)
    hooks = torch.autograd.graph.saved_tensors_hooks(copied, lambda x: x)
    for number, batches in enumerate(zip(*map(awkward_batches, lengths))):
        batch = batches[number % len(lengths)]
        with hooks if lengths == EXACT else contextlib.nullcontext():  # under hooks, sizes are exact
            ours, expected = call(*batch), twin(*batch)
        torch.testing.assert_close(ours, expected, rtol=2e-4, atol=2e-5, equal_nan=True, check_stride=True)
        for result in (ours, expected):
            weighted_sum(result).backward()
        gradients = ([x.grad for x in each.parameters()] for each in (model, twin))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    programs = max(specializations, key=lambda x: bool(x.bounds)).programs
    for program in (programs._forward, programs.backward(programs.likely_request()).program):
        products = [x for x in program.executable.program.steps if x.kind == "matmul"]
        of_all_tokens = [x for x in products if ROWS * LENGTH in (x.outer[1].extent, x.inner[0].extent)]
        assert of_all_tokens and all(x.limit for x in of_all_tokens)
