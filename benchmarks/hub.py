"""Pretrained models, fine-tuned with every default of their library: padding collators, caches, checkpoints.

The lines under `if ours` are all that a user changes. The models download by name, so no test runs these.
"""

import tempfile
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.utils.data import DataLoader

from .timing import Step

STEPS, ROWS = 300, 8
ACCUMULATED = 2  # batches for each update, in `sentiment`


def _texts(steps: int) -> list[list[int]]:
    lengths = (30 * torch.randn(steps * ROWS).mul(0.55).exp()).clamp(4, 128).long()
    return [torch.randint(1000, 20000, (n,)).tolist() for n in lengths.tolist()]


def _typical(batches: Iterable[dict]) -> dict:
    ordered = sorted(batches, key=lambda batch: batch["input_ids"].numel() + batch["labels"].numel())
    return ordered[len(ordered) // 2]


def _classifier(ours: bool, steps: int) -> tuple[nn.Module, Callable, list[dict]]:
    import transformers

    torch.manual_seed(0)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    collator = transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(name))
    rows = [{"input_ids": ids, "labels": len(ids) % 2} for ids in _texts(steps)]
    if ours:
        model.compile(backend="nnf")
    return model, collator, rows


class Sentiment:
    """MiniLM in `transformers.Trainer`, with accumulation and checkpoints."""

    steps = STEPS

    def run(self, ours: bool, steps: int, step_done: Step) -> float:
        import transformers

        class Progress(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                step_done()

            on_substep_end = on_step_end

        model, collator, rows = _classifier(ours, steps)
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                num_train_epochs=1,
                gradient_accumulation_steps=ACCUMULATED,
                save_steps=50,
                logging_steps=25,
                use_cpu=True,
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(model, arguments, collator, rows, callbacks=[Progress])
            trainer.remove_callback(transformers.PrinterCallback)
            return trainer.train().training_loss

    def fixed_step(self, ours: bool) -> Step:
        """What that Trainer does for one update."""
        model, collator, rows = _classifier(ours, STEPS)
        batch = _typical(DataLoader(rows, ROWS, collate_fn=collator))
        optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5, fused=True)

        def step() -> None:
            for _ in range(ACCUMULATED):
                model(**batch).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return step


def _step_of(model: nn.Module, ours: bool) -> Callable:
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], 1e-4)
    if ours:
        import nnf_trainer

        return nnf_trainer.Trainer(model, optimizer=optimizer)

    def step(**batch):
        result = model(**batch)
        result.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return result

    return step


class OwnLoop:
    """A loop of the user's own, over the model and the batches that `build(steps)` gives."""

    steps = STEPS

    def __init__(self, build: Callable[[int], tuple[nn.Module, DataLoader]]) -> None:
        self._build = build

    def run(self, ours: bool, steps: int, step_done: Step) -> float:
        model, batches = self._build(steps)
        step, losses = _step_of(model, ours), []
        with tempfile.TemporaryDirectory() as folder:
            for i, batch in enumerate(batches, 1):
                losses.append(step(**batch)["loss"].item())
                step_done()
                if i % 100 == 0:
                    model.save_pretrained(folder)
        return sum(losses) / len(losses)

    def fixed_step(self, ours: bool) -> Step:
        model, batches = self._build(STEPS)
        step, batch = _step_of(model, ours), _typical(batches)
        return lambda: step(**batch)


def _collated(name: str, rows: list[dict]) -> DataLoader:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return DataLoader(rows, ROWS // 2, collate_fn=transformers.DataCollatorForSeq2Seq(tokenizer))


def _summaries(steps: int) -> tuple[nn.Module, DataLoader]:
    """T5, with two lengths that change apart from each other."""
    import transformers

    torch.manual_seed(0)
    name = "google-t5/t5-small"
    rows = [{"input_ids": ids, "labels": ids[: 3 + len(ids) // 4 + ids[0] % 5]} for ids in _texts(steps)[::2]]
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), _collated(name, rows)


def _adapters(steps: int) -> tuple[nn.Module, DataLoader]:
    """LoRA on a decoder, with the prompt left unscored."""
    import peft
    import transformers

    torch.manual_seed(0)
    name = "distilbert/distilgpt2"
    rows = [
        {"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]}
        for ids in _texts(steps)[::2]
    ]
    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")), _collated(name, rows)


JOBS = {"sentiment": Sentiment(), "summaries": OwnLoop(_summaries), "adapters": OwnLoop(_adapters)}
