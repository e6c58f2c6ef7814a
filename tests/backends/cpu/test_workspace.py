"""Compiled CPU steps share their temporary memory, and let it go."""

import gc

import torch
import torch.nn.functional as F
from helpers import Twins, labelled, mlp
from torch import nn

from nnf_trainer import Trainer
from nnf_trainer.backends.cpu import workspace
from nnf_trainer.backends.cpu.source import SCRATCH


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


def test_a_program_keeps_no_memory_for_large_results():
    model, x = nn.Sequential(nn.Linear(3, 200), nn.Tanh()), torch.randn(5, 1, 40, 3)
    trainer = Trainer(model, strict=True)
    torch.testing.assert_close(trainer.predict(x), model(x), check_stride=True)
    (program,) = trainer._predict.programs()
    assert [x.untyped_storage().nbytes() for x in program.executable._results] == [4]


def test_a_run_does_not_trust_the_pointers_that_an_interrupted_one_left():
    twins = Twins(mlp(), F.cross_entropy).train(*labelled())
    executable = twins.trainer._main.programs()[0].executable
    executable._table[SCRATCH] = None
    twins.step(*labelled())
    assert executable._table[SCRATCH] == workspace._idle[-1].address + executable.manifest.arena_bytes
