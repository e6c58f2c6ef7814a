"""Fine-tuning as people run it: the library's default dropout, padded batches, and mostly ignored labels.

Each entry of TEXT builds a seeded model that returns its loss, an optimizer, and a function to draw a batch.
Lengths are log-normal, as in sentence and instruction data sets.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nnf_trainer import Trainer

from .timing import Step, duration, print_table, race
from .torch_steps import eager_fused, torch_compile
from .workloads import Workload

Batch = tuple[Tensor, Tensor, Tensor]  # tokens, their mask and labels
IGNORED = -100
_DRAWS = 101  # batches, of which the one with the median count of real tokens is timed


class Loss(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        return self.net(input_ids=ids, attention_mask=mask, labels=labels).loss


def _padded(rows: int, longest: int, median: int, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    lengths = (median * torch.randn(rows, 1).mul(0.55).exp()).clamp(6, longest).long()
    mask = (torch.arange(longest) < lengths).long()
    return torch.randint(5, vocabulary, (rows, longest)) * mask, mask, lengths


def _sentences() -> Batch:
    ids, mask, _ = _padded(16, 128, 40, 30522)
    return ids, mask, torch.randint(2, (16,))


def _blanks() -> Batch:
    ids, mask, _ = _padded(8, 128, 90, 30522)
    chosen = (torch.rand(ids.shape) < 0.15) & mask.bool()
    return ids.masked_fill(chosen, 3), mask, ids.masked_fill(~chosen, IGNORED)


def _answers() -> Batch:
    """Only the second half of each row, its answer, is scored."""
    ids, mask, lengths = _padded(4, 256, 130, 50257)
    return ids, mask, ids.masked_fill((mask == 0) | (torch.arange(256) < lengths // 2), IGNORED)


def _pages() -> Batch:
    """Full rows, where only the causal mask and the size of the logits leave anything to save."""
    ids = torch.randint(50257, (1, 1024))
    return ids, torch.ones_like(ids), ids.clone()


def _encoder(library: Any, dropout: float) -> Any:
    return library.BertConfig(
        hidden_size=384,
        num_hidden_layers=6,
        num_attention_heads=12,
        intermediate_size=1536,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )


def _decoder(library: Any, dropout: float) -> Any:
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return library.GPT2Config(n_layer=4, n_embd=384, n_head=6, use_cache=False, **rates)


def _job(architecture: str, config: Callable[[Any, float], Any], draw: Callable[[], Batch]) -> Callable:
    def build(dropout: float = 0.1) -> tuple[nn.Module, torch.optim.Optimizer, Callable[[], Batch]]:
        import transformers

        torch.manual_seed(0)
        model = Loss(getattr(transformers, architecture)(config(transformers, dropout))).train()
        return model, torch.optim.AdamW(model.parameters(), 5e-5), draw

    return build


TEXT = {
    "classifier": _job("BertForSequenceClassification", _encoder, _sentences),
    "masked_lm": _job("BertForMaskedLM", _encoder, _blanks),
    "instruction": _job("GPT2LMHeadModel", _decoder, _answers),
    "long_causal": _job("GPT2LMHeadModel", _decoder, _pages),
}


def typical(name: str) -> Workload:
    model, optimizer, draw = TEXT[name]()
    batches = sorted((draw() for _ in range(_DRAWS)), key=lambda batch: int(batch[1].sum()))
    return Workload(model, None, optimizer, batches[_DRAWS // 2])


def filled(batch: Sequence[Tensor]) -> Batch:
    """A batch of the same shapes with no padding, in which every label counts."""
    ids, mask, labels = batch
    ids = ids.where(mask.bool(), ids.max())
    return ids, torch.ones_like(mask), ids.clone() if labels.shape == ids.shape else labels


def real_against_full(names: Sequence[str], rounds: int, with_peers: bool) -> None:
    contenders = {"eager": eager_fused} | ({"torch.compile": torch_compile} if with_peers else {})

    def row(name: str) -> list[str]:
        w = typical(name)
        trainer, full = Trainer(w.model, optimizer=w.optimizer, strict=True), filled(w.batch)
        steps: dict[str, Step] = {"real": lambda: trainer(*w.batch), "full": lambda: trainer(*full)}
        torch.compiler.reset()
        steps |= {label: contender(typical(name)) for label, contender in contenders.items()}
        result = race(steps, rounds)
        temporaries = max(x.executable.held_bytes for x in trainer._main.programs())
        return [
            name,
            f"{w.batch[1].float().mean():.0%}",
            *(duration(result.seconds(label)) for label in steps),
            f"{result.ratio('full', 'real'):.2f}",
            f"{temporaries / 2**20:.0f}",
        ]

    header = ["job", "real tokens", "our step", "on a full batch", *contenders, "full over real"]
    print_table("Padded text", [*header, "MiB of temporaries"], map(row, names))
