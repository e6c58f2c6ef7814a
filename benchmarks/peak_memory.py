"""A whole job's peak memory, in a process of its own: `python -m benchmarks.peak_memory NAME eager|ours`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from .field import MODELS
from .timing import peak_resident_bytes, print_table
from .torch_steps import eager
from .workloads import Workload

STEPS = 8


def _train_eagerly(w: Workload) -> None:
    step = eager(w)
    for _ in range(STEPS):
        step()


def _train_compiled(w: Workload) -> None:
    from nnf_trainer import Trainer  # here, so that eager's process does not hold our modules

    trainer = Trainer(w.model, w.loss, optimizer=w.optimizer, strict=True)
    for done in range(STEPS):
        if done == STEPS // 2:  # a longer job would have a spot check, beside the optimizer's state
            trainer._main.programs()[0].next_check = done
        trainer(*w.batch)


_JOBS = {"eager": _train_eagerly, "ours": _train_compiled}


def _in_new_process(name: str, job: str) -> int:
    with tempfile.TemporaryDirectory() as cache:  # compiling takes more memory than loading
        command = [sys.executable, "-m", __name__, name, job]
        return int(subprocess.check_output(command, env=os.environ | {"NNF_TRAINER_CACHE": cache}))


def against_eager(names: Sequence[str]) -> None:
    def row(name: str) -> list[str]:
        theirs, ours = (_in_new_process(name, job) for job in _JOBS)
        return [name, f"{theirs / 1e6:.0f}", f"{ours / 1e6:.0f}", f"{ours / theirs:.2f}"]

    print_table("The process's peak over a job, in MB", ["model", "eager", "ours", "ratio"], map(row, names))


if __name__ == "__main__":
    _JOBS[sys.argv[2]](MODELS[sys.argv[1]]())
    print(peak_resident_bytes())
