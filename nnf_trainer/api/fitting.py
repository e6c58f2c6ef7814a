"""Epochs over a loader, or over tensors in memory."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from ..binding.batches import Batch
from ..support import trees
from ..support.files import replacing
from ..training.model import ModelAndLoss
from ..training.steps import Evaluation

BURST_SECONDS = 0.05  # how long one return to Python may take, so that Ctrl-C is prompt
_READING_SECONDS = 0.2  # between two readings of the losses
BURST_BYTES = 1 << 20  # of rows gathered ahead, which should stay in cache


@dataclass
class History:
    """What `fit` saw: a loss for each step, and a validation loss for each epoch."""

    losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)

    def __repr__(self) -> str:
        last = f", last loss {self.losses[-1]:.4g}" if self.losses else ""
        held_out = (
            f", last validation loss {self.validation_losses[-1]:.4g}" if self.validation_losses else ""
        )
        return f"<History of {len(self.losses)} steps{last}{held_out}>"

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the loss curves into an image file."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("History.plot needs matplotlib: pip install 'nnf_trainer[plot]'") from error
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        steps, window = np.arange(1, len(self.losses) + 1), len(self.losses) // 50
        axes.plot(steps, self.losses, "C0", linewidth=1, alpha=0.3 if window > 1 else 1, label="training")
        if window > 1:
            means = np.convolve(self.losses, np.full(window, 1 / window), mode="valid")
            axes.plot(steps[window // 2 :][: len(means)], means, "C0", label=f"mean of {window} steps")
        if self.validation_losses:
            ends = np.linspace(0, len(self.losses), len(self.validation_losses) + 1)[1:]
            axes.plot(ends, self.validation_losses, "C1o-", label="validation")
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        axes.legend()
        with replacing(path) as new:
            figure.savefig(new, dpi=150)


class TensorsInMemory:
    """Tensors in memory, batched along their first axis."""

    def __init__(self, data: Any, batch_size: int, shuffle: bool) -> None:
        if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")
        whole = _as_batch(data)
        if not whole.leaves or not all(isinstance(x, torch.Tensor) and x.dim() for x in whole.leaves):
            raise TypeError(
                "with batch_size, data must be a tuple of tensors or arrays; a loader batches itself"
            )
        lengths = [len(x) for x in whole.leaves]
        if len(set(lengths)) > 1 or not lengths[0]:
            raise ValueError(f"the tensors must have the same, positive number of rows, but have {lengths}")
        self._tensors, self._structure = whole.leaves, whole.structure
        self._size, self._shuffle, self._rows = batch_size, shuffle, lengths[0]
        fitting = BURST_BYTES * self._rows // max(1, sum(x.nbytes for x in whole.leaves) * batch_size)
        # The batches of one stack would share a history, which can be run backward only once.
        self.longest_burst = 1 if whole.requiring_grad() else max(1, fitting)

    def __len__(self) -> int:
        return -(-self._rows // self._size)

    def bursts(self, wanted: Callable[[], int]) -> Iterator[list[torch.Tensor]]:
        """One epoch, as stacks of up to `wanted()` batches of equal size."""
        order = torch.randperm(self._rows) if self._shuffle else torch.arange(self._rows)
        while len(order):
            size = min(self._size, len(order))
            count = min(wanted(), self.longest_burst, len(order) // size)
            rows, order = order[: count * size], order[count * size :]
            yield [x.index_select(0, rows.to(x.device)).unflatten(0, (count, size)) for x in self._tensors]

    def batch(self, stacks: Sequence[torch.Tensor], position: int) -> Batch:
        return Batch(*trees.unflatten(self._structure, [x[position] for x in stacks]))

    def __iter__(self) -> Iterator[Batch]:
        return (self.batch(stacks, 0) for stacks in self.bursts(lambda: 1))


def _as_batch(item: Any) -> Batch:
    if isinstance(item, Batch):
        return item
    if isinstance(item, Mapping):
        return Batch((), item)
    return Batch(item if isinstance(item, tuple | list) else (item,), {})


def _is_in_memory(data: Any) -> bool:
    parts = list(data.values()) if isinstance(data, Mapping) else data if isinstance(data, tuple) else [data]
    return bool(parts) and all(isinstance(x, torch.Tensor | np.ndarray) for x in parts)


def _source(name: str, data: Any, epochs: int, batch_size: int | None, shuffle: bool) -> Iterable[Any]:
    if _is_in_memory(data) or (batch_size is not None and name == "data"):
        if batch_size is None and name == "data":
            raise ValueError("data in memory needs a batch_size")
        return TensorsInMemory(
            data, len(_as_batch(data).leaves[0]) if batch_size is None else batch_size, shuffle
        )
    if isinstance(data, Iterator) and epochs > 1:
        raise ValueError(f"{name} is an iterator, which lasts for one epoch only; pass a loader or a list")
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        raise TypeError(f"{name} is a Dataset; wrap it in a DataLoader")
    return data


@dataclass(frozen=True)
class FitLoop:
    """Runs the steps of `fit`. Other threads get their turn between them."""

    model: ModelAndLoss
    training: Evaluation
    evaluation: Evaluation
    turn: AbstractContextManager[Any]

    def epoch(self, source: Iterable[Any]) -> Iterator[torch.Tensor]:
        """The losses, a few at a time."""
        if isinstance(source, TensorsInMemory):
            yield from self._in_bursts(source)
        else:
            yield from map(self._step, self._batches(source))
        with self.turn:
            self.training.wait()

    def _batches(self, source: Iterable[Any]) -> Iterator[Batch]:
        batches = map(_as_batch, itertools.chain(source))  # which starts the loader only in `next`
        while True:
            with self.training.preparing():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _step(self, batch: Batch) -> torch.Tensor:
        with self.turn:
            return self.training.loss_in(self.training.run(batch)).reshape(1).clone()

    def _in_bursts(self, rows: TensorsInMemory) -> Iterator[torch.Tensor]:
        """A burst is several steps in one native call. Its length follows the clock."""
        wanted = 1
        for stacks in rows.bursts(lambda: wanted):  # noqa: B023
            count, done, start = len(stacks[0]), 0, time.monotonic()
            while done < count:
                losses = self._some_of(rows, [stack[done:] for stack in stacks] if done else stacks)
                done += len(losses)
                yield losses
            in_time = int(count * BURST_SECONDS / (time.monotonic() - start + 1e-9))
            wanted = max(1, min(8 * count, in_time))

    def _some_of(self, rows: TensorsInMemory, stacks: Sequence[torch.Tensor]) -> torch.Tensor:
        """Runs one or more of the batches. No user code comes between, so one check of the guards serves."""
        first, count = rows.batch(stacks, 0), len(stacks[0])
        with self.turn:
            program = self.training.repeatable(first) if count > 1 else None
            if program is None:
                return self._step(first)
            count = int(min(count, program.next_check - program.runs))
            return program.repeat([stack[:count] for stack in stacks])

    def validate(self, source: Iterable[Any]) -> float:
        """The mean loss in eval mode, with each batch weighted by its rows."""
        losses, weights = [], []
        with self.turn, self.model.in_eval_mode(list(self.training.specializer.builder.modules)):
            for batch in map(_as_batch, source):
                losses.append(self.training.loss_in(self.evaluation.run(batch)).reshape(()).clone())
                weights.append(_rows_in(batch))
            self.evaluation.wait()
        if not losses:
            raise ValueError("validation has no batches")
        return float(np.average(torch.stack(losses).tolist(), weights=weights))


def _rows_in(batch: Batch) -> int:
    return next((len(x) for x in batch.leaves if isinstance(x, torch.Tensor) and x.dim()), 1)


def fit(
    loop: FitLoop,
    data: Any,
    epochs: int,
    batch_size: int | None,
    shuffle: bool,
    validation: Any,
    progress: bool,
) -> History:
    if isinstance(epochs, bool) or not isinstance(epochs, int) or epochs < 0:
        raise ValueError(f"epochs must be a non-negative integer, not {epochs!r}")
    source: Any = _source("data", data, epochs, batch_size, shuffle)
    held_out = None if validation is None else _source("validation", validation, epochs, batch_size, False)
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    quiet = not progress or (distributed and torch.distributed.get_rank() != 0)
    history = History()
    for epoch in range(epochs):
        with _progress_bar(source, f"epoch {epoch + 1}/{epochs}", quiet) as bar:
            pending: list[torch.Tensor] = []  # reading a loss waits for the device, so that is done rarely
            read_at = time.monotonic()
            for losses in loop.epoch(source):
                pending.append(losses)
                if time.monotonic() - read_at > _READING_SECONDS:
                    _record(pending, history, bar)
                    read_at = time.monotonic()
            _record(pending, history, bar)
            if held_out is not None:
                with loop.training.preparing() if epoch + 1 < epochs else nullcontext():
                    history.validation_losses.append(loop.validate(held_out))
                if bar is not None:
                    bar.set_postfix_str(f"{bar.postfix}, validation={history.validation_losses[-1]:.4g}")
        if isinstance(sampler := getattr(source, "sampler", None), torch.utils.data.DistributedSampler):
            sampler.set_epoch(sampler.epoch + 1)  # or every epoch would have the same order
    return history


@contextmanager
def _progress_bar(source: Any, title: str, quiet: bool) -> Iterator[Any]:
    if quiet:
        yield None
        return
    try:
        total = len(source)
    except TypeError:
        total = None
    with tqdm(total=total, desc=title, unit="step", disable=None) as bar:  # None: only on a terminal
        yield None if bar.disable else bar


def _record(pending: list[torch.Tensor], history: History, bar: Any) -> None:
    losses = torch.cat(pending).tolist() if pending else []
    pending.clear()
    history.losses += losses
    if bar is not None and losses:
        bar.set_postfix_str(f"loss={sum(losses) / len(losses):.4g}", refresh=False)
        bar.update(len(losses))
