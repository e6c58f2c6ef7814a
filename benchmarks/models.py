"""What a Trainer does for each model: its speed over eager, the wait for its first step, and its memory."""

import os
import tempfile
from collections.abc import Sequence
from unittest import mock

from .contenders import AGAINST_EAGER, OURS, prepared
from .field import MODELS
from .first_step import in_new_process
from .timing import duration, print_table, race

_MORE_STEPS = 3  # after the first, for the peak of memory


def _row(name: str, rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as caches, mock.patch.dict(os.environ, NNF_TRAINER_CACHE=caches):
        eager, cold = (in_new_process(x, name, caches, _MORE_STEPS) for x in ("eager", "ours"))
        warm = in_new_process("ours", name, caches)
        result = race(prepared(MODELS[name], AGAINST_EAGER), rounds)
    eager_step, our_step = result.seconds(result.eager), result.seconds(OURS)
    saving = eager_step - our_step
    return [
        name,
        *map(duration, (eager_step, our_step)),
        f"{result.speedup(OURS):.2f}",
        *map(duration, (cold.seconds, warm.seconds)),
        f"{max(1, (cold.seconds - eager.seconds) / saving):,.0f}" if saving > 0 else "never",
        f"{eager.peak_bytes / 1e6:,.0f} MB",
        f"{cold.peak_bytes / eager.peak_bytes:.2f}",
    ]


def against_eager(names: Sequence[str], rounds: int) -> None:
    header = [
        "model",
        "eager step",
        "our step",
        "speed-up",
        "first step",
        "with a warm cache",
        "steps to pay",
    ]
    header += ["eager's peak memory", "ours over that"]
    print_table("Everyday models", header, (_row(name, rounds) for name in names))
