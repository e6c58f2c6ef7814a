"""Tensors that the Trainer moves to a GPU, and that eager PyTorch needs on the host."""

from unittest import mock

import torch
from helpers import mlp
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from nnf_trainer import Trainer
from nnf_trainer.training import on_host


class Elsewhere(torch.Tensor):
    """Stands for a tensor on a GPU."""

    is_cpu = False

    def cpu(self):
        return torch.tensor(self.tolist())


def test_lengths_come_back_to_the_host_for_a_recurrent_model():
    class Packing(nn.GRU):
        def forward(self, x, lengths):
            return pack_padded_sequence(x, lengths)

    model, lengths = Trainer(Packing(2, 2))._model, torch.tensor([3, 1]).as_subclass(Elsewhere)
    with (
        mock.patch.object(model, "current_device", return_value=torch.device("cuda")),
        mock.patch.object(Elsewhere, "cpu", autospec=True, side_effect=Elsewhere.cpu) as moving,
    ):
        packed = model.run_eagerly(((torch.ones(3, 2, 2), lengths), {}))
    assert moving.called and packed.batch_sizes.tolist() == [2, 1, 1]


def test_counters_come_back_unless_the_optimizer_wants_them_there():
    model = mlp()
    first, *others = model.parameters()
    optimizer = torch.optim.Adam([{"params": [first], "capturable": True}, {"params": others}])
    for parameter in model.parameters():
        optimizer.state[parameter]["step"] = torch.tensor(3.0).as_subclass(Elsewhere)
    on_host.return_counters(Trainer(model, optimizer=optimizer)._optimizers)
    assert [x["step"].is_cpu for x in optimizer.state.values()] == [False, True, True, True]
