"""What a step loses by taking a range of lengths, against one that is compiled for the exact length."""

from collections.abc import Sequence

from torch import Tensor

from nnf_trainer import Trainer

from . import text
from .timing import Step, duration, print_table, race

NAMES = ("classifier", "masked_lm", "instruction")
LENGTH = 60
_LONGEST = (64, 128, 256)  # of the batches that came before


def _resized(batch: Sequence[Tensor], length: int) -> list[Tensor]:
    """Its rows, repeated or cut to that length."""
    return [x.repeat(1, 1 + length // x.shape[1])[:, :length].clone() if x.dim() == 2 else x for x in batch]


def _step_after(name: str, earlier_lengths: Sequence[int]) -> tuple[Step, int]:
    """A step on rows that have no padding of their own, and its capacity."""
    w = text.typical(name)
    trainer, full = Trainer(w.model, optimizer=w.optimizer, strict=True), text.filled(w.batch)
    for length in (*earlier_lengths, LENGTH):
        trainer(*(batch := _resized(full, length)))
    ranges = trainer._main.specializer.latest.ranges
    return lambda: trainer(*batch), ranges[0].capacity if ranges else LENGTH


def against_exact(names: Sequence[str], rounds: int) -> None:
    def row(name: str) -> list[str]:
        exact, _ = _step_after(name, ())
        ranged = {str(x): _step_after(name, (x, x - 1)) for x in _LONGEST}
        result = race({"exact": exact} | {label: step for label, (step, _) in ranged.items()}, rounds)
        costs = (f"{result.ratio(label, 'exact'):.2f} at {most}" for label, (_, most) in ranged.items())
        return [name, duration(result.seconds("exact")), *costs]

    header = ["job", "exact step", *(f"after a length of {x}" for x in _LONGEST)]
    print_table(
        f"A range's time over the exact size's, for {LENGTH} tokens, at each capacity",
        header,
        map(row, names),
    )
