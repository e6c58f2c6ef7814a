"""Jobs whose shapes or branches change from batch to batch, written as their users write them.

Each entry of JOBS builds a seeded model that returns its loss, an optimizer, and a function to draw a batch.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def _sentences(rows=16, longest=96):
    lengths = torch.randint(2, int(torch.randint(8, longest + 1, ())) + 1, (rows,))
    keep = torch.arange(int(lengths.max())) < lengths[:, None]
    return torch.randint(1, 1000, keep.shape) * keep, lengths


class Encoder(nn.Module):
    """Hugging Face BERT on batches padded to their longest row."""

    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.BertConfig(
            vocab_size=1000,
            hidden_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=128,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.net = transformers.BertForSequenceClassification(config)

    def forward(self, ids, lengths):
        return self.net(input_ids=ids, attention_mask=ids != 0, labels=ids[:, 0] % 2).loss


class Tagger(nn.Module):
    """Packed sequences, and a loss over the rows that a mask selects."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 32, padding_idx=0), nn.Linear(96, 9)
        self.lstm = nn.LSTM(32, 48, batch_first=True, bidirectional=True)

    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.embed(ids), lengths, batch_first=True, enforce_sorted=False)
        states = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]
        real = ids != 0
        return F.cross_entropy(self.head(states[real]), ids[real] % 9)


class Decoder(nn.Module):
    """A Python loop whose length is the batch's."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(1000, 32), nn.GRUCell(32, 48), nn.Linear(48, 50)

    def forward(self, ids, lengths):
        h, logits = torch.zeros(len(ids), 48, device=ids.device), []
        for t in range(ids.shape[1] - 1):
            h = self.cell(self.embed(ids[:, t]), h)
            logits.append(self.head(h))
        return F.cross_entropy(torch.stack(logits, 2), ids[:, 1:] % 50, ignore_index=0)


class Molecules(nn.Module):
    """Message passing over a batch of graphs, with BatchNorm over all of its nodes."""

    def __init__(self):
        super().__init__()
        self.into, self.head = nn.Linear(9, 64), nn.Linear(64, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()) for _ in range(3)
        )

    def forward(self, x, edges, owner, target):
        h = self.into(x)
        for layer in self.layers:
            h = layer(h.index_add(0, edges[1], h[edges[0]]))
        pooled = h.new_zeros(int(owner.max()) + 1, 64).index_add(0, owner, h)
        return F.mse_loss(self.head(pooled / owner.bincount()[:, None])[:, 0], target)


def _graphs():
    owner = torch.arange(32).repeat_interleave(torch.randint(6, 30, (32,)))
    nodes = len(owner)
    edges = torch.randint(nodes, (2, 2 * nodes + int(torch.randint(100, ()))))
    return torch.randn(nodes, 9), edges, owner, torch.randn(32)


class Experts(nn.Module):
    """Top-2 routing, where each expert takes only its own rows."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(64, 8)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64)) for _ in range(8)
        )

    def forward(self, x):
        weight, chosen = self.gate(x).softmax(1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, rank = torch.where(chosen == number)
            if len(rows):
                out.index_add_(0, rows, expert(x[rows]) * weight[rows, rank, None])
        return F.mse_loss(out, x.sin())


class Chatty(nn.Module):
    """An assertion, a branch on the loss, a step counter and a log, all inside the objective."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
        self.calls, self.log = 0, []

    def forward(self, x, y):
        assert not x.isnan().any()
        loss = F.mse_loss(self.net(x), y)
        if loss > 1:
            loss = 1 + loss.log()
        self.calls += 1
        self.log.append(loss.item())
        return loss


def _job(model, draw):
    def build():
        torch.manual_seed(0)
        net = model()
        return net, torch.optim.SGD(net.parameters(), 0.01, momentum=0.9), draw

    return build


JOBS = {
    "encoder": _job(Encoder, _sentences),
    "tagger": _job(Tagger, _sentences),
    "decoder": _job(Decoder, _sentences),
    "molecules": _job(Molecules, _graphs),
    "experts": _job(Experts, lambda: (torch.randn(256, 64),)),
    "chatty": _job(Chatty, lambda: (torch.randn(64, 17), torch.randn(64, 6))),
}
