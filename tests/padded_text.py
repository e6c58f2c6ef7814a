"""A small transformer with every kind of mask and of loss, and batches that are padded in awkward ways."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from nnf_trainer.graph.liveness import layouts
from nnf_trainer.schedule import limits

ROWS, LENGTH, WIDTH, HEADS, WORDS, IGNORED = 4, 24, 16, 2, 40, -100


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    for name in ("FOR_MASKS", "FOR_PADDING"):
        monkeypatch.setattr(layouts, name, layouts.Threshold(1, 8))
    monkeypatch.setattr(limits, "LEAST_WORK", 1)


def earlier(mask):
    return torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool).tril() & mask[:, None, None, :]


def additive(visible, lowest):
    return torch.zeros(visible.shape).masked_fill(~visible, lowest)


# The arguments of attention, given which tokens are real.
MASKS = {
    "keys": lambda mask: {"attn_mask": mask[:, None, None, :]},
    "causal": lambda mask: {"attn_mask": earlier(mask)},
    "infinite": lambda mask: {"attn_mask": additive(earlier(mask), -math.inf)},
    # A query that sees no key then attends to all alike.
    "lowest": lambda mask: {"attn_mask": additive(earlier(mask), torch.finfo(torch.float32).min)},
    "mild": lambda mask: {"attn_mask": additive(mask[:, None, None, :], -3.0)},
    "flag": lambda mask: {"is_causal": True},
    # These hide no pad, but no query with a label looks at one on the right.
    "triangle": lambda mask: {"attn_mask": earlier(torch.ones_like(mask[:1]))},
    "window": lambda mask: {"attn_mask": earlier(torch.ones_like(mask[:1])).triu(-3)},
    "pairs": lambda mask: {"attn_mask": additive(mask[:, None, None, :] & mask[:, None, :, None], -1e9)},
}


def fused(q, k, v, dropout, **masking):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, enable_gqa=True, **masking)


def by_hand(q, k, v, dropout, attn_mask):
    """With a cap on its scores, which no fused kernel has."""
    scores = (q @ k.mT / 2).tanh() * 5
    scores = scores.masked_fill(~attn_mask, -1e9) if attn_mask.dtype == torch.bool else scores + attn_mask
    return F.dropout(scores.softmax(-1), dropout) @ v


def relative(q, k, v, dropout, attn_mask):
    """With a bias that depends on the keys."""
    return fused(q, k, v, dropout, attn_mask=(q.flip(-1) @ k.mT).masked_fill(~attn_mask, -1e9))


def fewer_keys(q, k, v, dropout, **masking):
    """`is_causal` aligns them at the top left."""
    return fused(q, k[..., :-5, :], v[..., :-5, :], dropout, **masking)


class Block(nn.Module):
    """With grouped heads, rotated queries and keys, and dropout everywhere."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.norm, self.q, self.kv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH // HEADS))
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Dropout(0.2))

    def forward(self, x, **masking):
        h = self.norm(x)
        q = F.normalize(self.q(h).unflatten(-1, (HEADS, -1)).transpose(1, 2), dim=-1) * self.gain
        k, v = self.kv(h).unsqueeze(1).chunk(2, -1)
        angles = torch.arange(x.shape[1])[:, None] * 0.1
        q, k = (y * angles.cos() + torch.cat(y.chunk(2, -1)[::-1], -1) * angles.sin() for y in (q, k))
        y = self.attend(q, k, v, 0.2 * self.training, **masking)
        x = x + y.transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def next_token(net, h, mask, labels, **options):
    """The last pad on the left then has a label."""
    targets = F.pad(labels, (0, 1), value=IGNORED)[:, 1:]
    return F.cross_entropy(net.head(h).flatten(0, 1), targets.flatten(), **options)


def shifted_logits(net, h, mask, labels):
    return F.cross_entropy(net.head(h)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def mean_pooled(net, h, mask, labels):
    weights = mask.unsqueeze(-1).expand(h.shape).float()
    return net.head((h * weights).sum(1) / weights.sum(1).clamp(min=1e-9)).square().mean()


def weighted_tokens(net, h, mask, labels):
    """The square root has no finite slope at zero, which is what dead rows hold."""
    return (net.head(h).square().sum(-1).sqrt() * net.scale * mask).sum() / 100


def last_token(net, h, mask, labels):
    return net.head(h)[torch.arange(len(h)), mask.sum(1) - 1].square().mean()


def pooled_by_weights(net, h, mask, labels):
    weights = net.router(h)[..., :1].masked_fill(~mask[..., None], -1e9).softmax(1)
    return (weights * h).sum(1).square().mean()


class Penalty(torch.autograd.Function):
    """Gives every row a gradient, whether or not it has a cotangent."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent + 0.01 * ctx.saved_tensors[0]


def with_logits(net, h, mask, labels):
    logits = net.head(h)
    return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def beside(term):
    return lambda net, h, mask, labels: next_token(net, h, mask, labels) + 0.1 * term(net, h)


# What is made of the last layer.
SKIPPING_HEADS = {
    "next token": next_token,
    "smoothed": lambda *args: next_token(*args, label_smoothing=0.1),
    "shifted logits": shifted_logits,
    "first token": lambda net, h, mask, labels: net.head(h[:, 0]).square().mean(),
    "mean": mean_pooled,
    "maximum": lambda net, h, mask, labels: h.masked_fill(~mask[..., None], -10).amax(1).mean(),
    "weighted": weighted_tokens,
    "last token": last_token,
    "product": lambda net, h, mask, labels: (mask[:, None].float() @ h).square().mean() / LENGTH,
    "softmax": pooled_by_weights,
}
# These read padded rows too. Each has a word of what `explain` then says.
READING_HEADS = {
    "logits": (with_logits, "returning the float32[4, 24, 40] from head"),
    "z-loss": (beside(lambda net, h: net.head(h).logsumexp(-1).square().mean()), "sum"),
    "router": (beside(lambda net, h: net.router(h).softmax(-1).mean((0, 1)).square().sum()), "sum"),
    "distilled": (
        beside(
            lambda net, h: F.kl_div(net.head(h).log_softmax(-1), net.teacher(h).softmax(-1), reduction="sum")
        ),
        "sum",
    ),
    "pooled": (beside(lambda net, h: h.mean(1).square().mean()), "sum"),
    "batch norm": (lambda net, h, *rest: next_token(net, net.norm(h.flatten(0, 1)).view_as(h), *rest), None),
    "penalty": (lambda net, h, *rest: next_token(net, Penalty.apply(h), *rest), None),
    "penalty on the first": (lambda net, h, *rest: net.head(Penalty.apply(h)[:, 0]).square().mean(), None),
    "convolution": (lambda net, h, *rest: next_token(net, net.conv(h.mT).mT, *rest), None),
}
ALL_HEADS = SKIPPING_HEADS | {name: head for name, (head, _) in READING_HEADS.items()}


class Net(nn.Module):
    def __init__(self, masking, head, depth=2, attend=fused, checkpointed=False):
        super().__init__()
        self.masking, self.finish = MASKS[masking], ALL_HEADS[head]
        self.checkpointed = checkpointed
        self.embedding = nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.blocks = nn.ModuleList(Block(attend) for _ in range(depth))
        self.head, self.teacher, self.router = (nn.Linear(WIDTH, n) for n in (WORDS, WORDS, 8))
        self.norm, self.conv = nn.BatchNorm1d(WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, ids, mask, labels):
        h = self.embedding(ids)
        for block in self.blocks:
            call = functools.partial(checkpoint, block, use_reentrant=False) if self.checkpointed else block
            h = call(h, **self.masking(mask))
        return self.finish(self, h, mask, labels)


class Encoder(nn.Module):
    """Its attention is time-major, so the rows of one layer lie in two orders."""

    def __init__(self, hidden=None):
        super().__init__()
        self.hidden = hidden  # the bias of a pad, if the mask is to be added
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, 0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids, mask, labels):
        pads = ~mask if self.hidden is None else ~mask * self.hidden
        return mean_pooled(self, self.layers(self.embedding(ids), src_key_padding_mask=pads), mask, labels)


def batch_of(mask):
    ids = torch.randint(1, WORDS, mask.shape) * mask
    return ids, mask, ids.masked_fill(~mask, IGNORED)


def right_padded(length=LENGTH, share=0.25):
    return torch.arange(length) < torch.randint(1, max(2, int(2 * share * length)), (ROWS, 1))


def awkward_batches(length=LENGTH):
    """After a harmless one."""
    yield batch_of(torch.ones(ROWS, length, dtype=torch.bool))
    yield batch_of(right_padded(length))
    yield batch_of(right_padded(length).flip(1))
    yield batch_of(holes := torch.rand(ROWS, length) < 0.5)
    yield batch_of(holes & (torch.arange(ROWS) != 1)[:, None])
    ids, mask, labels = batch_of(right_padded(length, 0.5))
    yield (
        ids,
        mask,
        torch.where(torch.rand(ids.shape) < 0.2, torch.randint_like(ids, WORDS), IGNORED),
    )  # on pads too
    yield ids, mask, torch.full_like(labels, IGNORED)  # the loss is NaN, and the gradients are zero
    yield batch_of(torch.zeros(ROWS, length, dtype=torch.bool))
    yield batch_of(torch.ones(ROWS, length, dtype=torch.bool))


def cases(quick, everything):
    return [pytest.param(*x, marks=() if x in quick else pytest.mark.slow) for x in everything]
