"""Under DistributedDataParallel too, a gradient flows out through an input that has a history."""

import copy
import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import labelled, mlp, sgd
from torch.nn.parallel import DistributedDataParallel

from nnf_trainer import Trainer


def train(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=90), 2, rank)
    torch.manual_seed(rank)
    pair = mlp(5, 5), mlp()
    encoder, head, twin_encoder, twin_head = map(DistributedDataParallel, (*pair, *copy.deepcopy(pair)))
    trainer, optimizer = (
        Trainer(head, F.cross_entropy, optimizer=sgd(head.parameters()), strict=True),
        sgd(twin_head.parameters()),
    )
    for step in range(3):
        x, y = labelled()
        if step < 2:  # the encoder's own wrapper averages its gradients
            ours, theirs = encoder(x), twin_encoder(x)
        else:  # only one rank's step lets a gradient out
            ours, theirs = (x.clone().requires_grad_(rank == 0) for _ in range(2))
        trainer(ours, y)
        F.cross_entropy(twin_head(theirs), y).backward()
        optimizer.step(), optimizer.zero_grad()
        torch.testing.assert_close(*([x.grad for x in m.parameters()] for m in (encoder, twin_encoder)))
        torch.testing.assert_close(head.state_dict(), twin_head.state_dict())
    torch.testing.assert_close(ours.grad, theirs.grad)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_each_ranks_history_gets_its_gradient(tmp_path):
    torch.multiprocessing.spawn(train, (tmp_path / "store",), nprocs=2)
