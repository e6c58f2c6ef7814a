"""Compiled CPU steps share their temporary memory, and let it go."""

import gc

import torch.nn.functional as F
from helpers import Twins, labelled, mlp

from nnf_trainer.backends.cpu import workspace


def test_batch_shapes_share_one_workspace_which_goes_with_the_trainer():
    gc.collect()
    workspace.release_idle()
    twins = Twins(mlp(5, 40, 3), F.cross_entropy)
    for rows in (4, 300, 4, 300, 4):
        twins.step(*labelled(rows))
    largest = max(step.executable.held_bytes for step in twins.trainer._main.programs())
    assert [memory.nbytes for memory in workspace._idle] == [largest]
    del twins
    gc.collect()
    assert not workspace._idle
