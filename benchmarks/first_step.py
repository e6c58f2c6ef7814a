"""The wait for a model's first step, and the peak memory of a short job, in a process of their own.

Importing the compiler is a part of that wait, and eager PyTorch's process does not hold our modules.
"""

import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

from . import torch_steps
from .field import MODELS
from .timing import peak_resident_bytes
from .workloads import Workload


class Start(NamedTuple):
    seconds: float  # from a built model to the end of its first step
    peak_bytes: int


def in_new_process(contender: str, name: str, caches: str, more_steps: int = 0) -> Start:
    """`contender` is "ours", or a function of torch_steps.py."""
    folders = dict.fromkeys(("NNF_TRAINER_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), caches)
    command = [sys.executable, "-m", __name__, contender, name, str(more_steps)]
    output = subprocess.check_output(command, env=os.environ | folders, text=True)
    return Start(*json.loads(output.splitlines()[-1]))


def _with_a_trainer(w: Workload, more_steps: int) -> float:
    """Returns when its first step ended."""
    from nnf_trainer import Trainer

    trainer = Trainer(w.model, w.loss, optimizer=w.optimizer, strict=True)
    trainer(*w.batch)
    first_end = time.perf_counter()
    trainer._main.programs()[0].next_check = 2  # a longer job has spot checks, beside the optimizer's state
    for _ in range(more_steps):
        trainer(*w.batch)
    return first_end


def _with_pytorch(contender: str, w: Workload, more_steps: int) -> float:
    step = getattr(torch_steps, contender)(w)
    step()
    first_end = time.perf_counter()
    for _ in range(more_steps):
        step()
    return first_end


def main(contender: str, name: str, more_steps: int) -> None:
    w, start = MODELS[name](), time.perf_counter()
    end = _with_a_trainer(w, more_steps) if contender == "ours" else _with_pytorch(contender, w, more_steps)
    print(json.dumps(Start(end - start, peak_resident_bytes())))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
