"""The fused kernel reads and writes the live rows where they are packed, with NaN in all other memory."""

import pytest
from helpers import SeededTwins
from padded_text import Net, at_any_size, awkward_batches  # noqa: F401
from poisoning import harsh  # noqa: F401

from nnf_trainer.backends.cpu import attention


@pytest.mark.parametrize(("masking", "head"), [("lowest", "next token"), ("keys", "mean")])
def test_awkward_batches_follow_eager(masking, head, monkeypatch):
    monkeypatch.setattr(attention, "_pays", lambda a: True)
    monkeypatch.setattr(attention, "_SHORTEST_STRIPE", 8)
    twins = SeededTwins(Net(masking, head), rtol=2e-4, atol=2e-5)
    for batch in awkward_batches(length=40):
        twins.step(*batch)
    steps = twins.trainer._main.programs()[0].executable.program.steps
    roles = {role for step in steps if step.kind == "attention" for role in step.attrs["target"].operands}
    assert {"q_slots", "k_slots", "v_slots", "g_slots"} <= roles
