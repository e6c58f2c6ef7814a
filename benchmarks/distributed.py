"""Races eager DistributedDataParallel on two ranks of one thread each, over gloo on loopback.

python -m benchmarks.distributed
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .contenders import AGAINST_EAGER, OURS, prepared
from .timing import Race, duration, print_table
from .workloads import WORKLOADS, Workload

RANKS = 2
ROUND_SECONDS = 0.3


def _replica(name: str) -> Workload:
    """The same weights on every rank, and a batch of the rank's own."""
    workload = WORKLOADS[name]()
    workload.model = DistributedDataParallel(workload.model)
    workload.batch = (workload.batch[0].roll(dist.get_rank(), 0), *workload.batch[1:])
    return workload


def _seconds(step: Callable[[], object], count: int) -> float:
    """For one step, on the slowest rank, so that all ranks agree."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / count)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def _row(name: str, rounds: int) -> list[str]:
    contenders = prepared(functools.partial(_replica, name), AGAINST_EAGER)
    counts = {key: max(2, round(ROUND_SECONDS / _seconds(step, 3))) for key, step in contenders.items()}
    times: dict[str, list[float]] = {key: [] for key in contenders}
    for _ in range(rounds):
        for key, step in contenders.items():
            times[key].append(_seconds(step, counts[key]))
    race = Race(times)
    medians = [duration(race.seconds(key)) for key in (race.eager, OURS)]
    return [name, *medians, f"{race.speedup(OURS):.2f}x"]


def _rank(rank: int, store: str, names: Sequence[str], rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    rows = [_row(name, rounds) for name in names]
    if rank == 0:
        print_table(f"{RANKS} ranks of one thread", ["workload", "eager DDP", OURS, "speed-up"], rows)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=["mlp_b256", "lstm_small"])
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (os.path.join(folder, "store"), args.only, args.rounds), RANKS)


if __name__ == "__main__":
    main()
