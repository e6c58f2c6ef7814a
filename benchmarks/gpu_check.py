"""Checks the CUDA back end on a real GPU and races it against its peers: `make gpu-check`.

Every part is a process with its own time limit, so that a crash or a hang hides nothing else. Processes
compile side by side, wait, and are then timed one at a time. There are two rounds, of up to 8 minutes each,
and all that is printed also goes to one report.
"""

import argparse
import contextlib
import importlib.metadata
import inspect
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import nnf_trainer
from nnf_trainer import Trainer

from .field import FIELD, MODELS
from .workloads import WORKLOADS, Workload

ROOT = Path(__file__).parent.parent
REPORT = Path("gpu-report.txt")
FIRST_TESTS = {
    "kernels": ["tests/backends/cuda/test_cuda_kernels.py", "-k", "not real_chips and not random"],
    "random graphs": ["tests/backends/cuda/test_cuda_kernels.py", "-k", "not real_chips and random"],
    "runtime": ["tests/backends/cuda/test_cuda_runtime.py"],
    "small workloads": ["tests/backends/cuda/test_cuda_workloads.py"],
    "hazards": ["tests/training/test_hazards.py", "-k", "cuda"],
}
SECOND_TESTS = {
    "changing sizes": ["tests/jit/test_changing_sizes.py", "tests/jit/test_guesses.py", "-k", "cuda"],
    "torch.compile back end": ["tests/dynamo/test_on_a_device.py"],
    "one NCCL rank": ["tests/distributed/test_distributed.py", "-k", "nccl"],
    "small field models and jobs": ["tests/backends/cuda/test_cuda_field.py"],
    "traced optimizers": ["tests/training/test_traced_optimizers.py", "-k", "cuda"],
}
ROUNDS = {"1": (FIRST_TESTS, list(WORKLOADS)), "2": (SECOND_TESTS, list(FIELD))}  # the most valuable first
PREPARATION_SECONDS = (200, 180)  # for our side, and then for the peers
TIMING_SECONDS = 10  # for one process
TOTAL_SECONDS = 465
READY, RESULT = "gpu_check: ready", "gpu_check: seconds "

Step = Callable[[], object]


def _loss(workload: Workload) -> Callable[..., torch.Tensor]:
    if workload.loss is None:
        return workload.model
    return lambda *batch: workload.loss(workload.model(*batch[:-1]), batch[-1])


def _fused(optimizer: torch.optim.Optimizer, capturable: bool = False) -> torch.optim.Optimizer:
    options = {**optimizer.defaults, "fused": True, "capturable": capturable}
    accepted = inspect.signature(type(optimizer)).parameters
    return type(optimizer)(
        optimizer.param_groups[0]["params"], **{key: x for key, x in options.items() if key in accepted}
    )


def _torch_step(loss: Callable[..., torch.Tensor], optimizer: torch.optim.Optimizer, batch: Sequence) -> Step:
    def step() -> torch.Tensor:
        optimizer.zero_grad()
        value = loss(*batch)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def ours(name: str, device: str) -> Step:
    """Checks every gradient, and then the losses of several steps, against eager PyTorch."""
    workload, baseline = MODELS[name](device), MODELS[name](device)
    trainer = Trainer(workload.model, workload.loss, optimizer=workload.optimizer, strict=True)
    parity = trainer.check(*workload.batch)
    if not parity.ok:
        raise AssertionError(str(parity))
    eager_step = _torch_step(_loss(baseline), baseline.optimizer, baseline.batch)
    for _ in range(5):  # cuDNN defaults to TF32, and a deep network magnifies its rounding
        tolerance = 3e-2 if any(x.dim() > 2 for x in baseline.model.parameters()) else 1e-4
        torch.testing.assert_close(trainer(*workload.batch), eager_step(), rtol=tolerance, atol=0)
    return lambda: trainer(*workload.batch)


def eager(name: str, device: str) -> Step:
    workload = MODELS[name](device)
    return _torch_step(_loss(workload), _fused(workload.optimizer), workload.batch)


def reduce_overhead(name: str, device: str) -> Step:
    workload = MODELS[name](device)
    loss = torch.compile(_loss(workload), mode="reduce-overhead")
    step = _torch_step(loss, _fused(workload.optimizer), workload.batch)
    return lambda: (torch.compiler.cudagraph_mark_step_begin(), step())


def captured(name: str, device: str) -> Step:
    """torch.compile and a fused optimizer, captured whole by hand. Like us, it copies its batch in."""
    workload = MODELS[name](device)
    static = [x.clone() for x in workload.batch]
    step = _torch_step(torch.compile(_loss(workload)), _fused(workload.optimizer, capturable=True), static)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        loss = step()

    def replay(keep: object = step) -> object:  # `step` holds the tensors that the graph points at
        for target, source in zip(static, workload.batch):
            target.copy_(source)
        graph.replay()
        return loss

    return replay


CONTENDERS = {"ours": ours, "eager": eager, "reduce-overhead": reduce_overhead, "captured": captured}


def contend(contender: str, name: str, device: str) -> None:
    """One process: prepares, waits for its turn, and prints the median time of a step."""
    step = CONTENDERS[contender](name, device)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    seconds(5)
    print(READY, flush=True)
    sys.stdin.readline()
    count = max(3, int(0.1 / seconds(5)))
    print(f"{RESULT}{statistics.median(seconds(count) for _ in range(7))}", flush=True)


class Part:
    """A process. `problem` says why it failed, and `seconds` is its result if it was timed."""

    def __init__(self, label: str, arguments: Sequence[str]) -> None:
        self.label, self._arguments = label, arguments
        self.problem: str | None = None
        self.seconds: float | None = None
        self.output: list[str] = []
        self._process: subprocess.Popen[str] | None = None

    def prepare(self, deadline: float) -> None:
        """Runs until the process is ready to be timed, or ends."""
        if time.monotonic() >= deadline:
            self.problem = "no time left"
            return
        self._process = subprocess.Popen(
            [sys.executable, *self._arguments],
            cwd=ROOT,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its compilers end with it
        )
        self._read_until(READY, deadline)

    def measure(self, deadline: float) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()
            if line := self._read_until(RESULT, deadline):
                self.seconds = float(line.removeprefix(RESULT))

    def _read_until(self, marker: str, deadline: float) -> str | None:
        process = self._process
        assert process and process.stdout
        timer = threading.Timer(deadline - time.monotonic(), self.stop)
        timer.start()
        try:
            for line in process.stdout:
                if line.startswith(marker):
                    return line
                self.output.append(line)
            if process.wait():
                self.problem = "timed out" if time.monotonic() >= deadline else "failed"
            self._process = None
            return None
        finally:
            timer.cancel()

    def stop(self) -> None:
        if process := self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_together(parts: Sequence[Part], preparation: float, deadline: float) -> None:
    ready_by = min(deadline, time.monotonic() + preparation)
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        list(pool.map(lambda part: part.prepare(ready_by), parts))
        for part in parts:
            part.measure(min(deadline, time.monotonic() + TIMING_SECONDS))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for part in parts:
            part.stop()


def table(races: dict[str, dict[str, Part]]) -> str:
    rows, ratios = [["µs a step", "parity", *CONTENDERS, "captured / ours"]], []
    for name, parts in races.items():
        cells = [
            f"{part.seconds * 1e6:.1f}" if part.seconds else str(part.problem) for part in parts.values()
        ]
        own, peer = parts["ours"].seconds, parts["captured"].seconds
        ratios += [peer / own] if own and peer else []
        rows.append(
            [name, parts["ours"].problem or "ok", *cells, f"{ratios[-1]:.2f}" if own and peer else ""]
        )
    if ratios:
        mean = f"{statistics.geometric_mean(ratios):.2f}"
        rows.append([f"geometric mean of {len(ratios)}", *[""] * (len(rows[0]) - 2), mean])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
    return "\n".join("  ".join(line) for line in lines)


def say(text: str) -> None:
    print(text, flush=True)
    with REPORT.open("a", encoding="utf-8") as report:
        print(text, file=report)


def check(selections: Mapping[str, Sequence[str]], names: Sequence[str], device: str) -> bool:
    """Whether our side passed. A peer that fails is reported, but is not our failure."""
    deadline = time.monotonic() + TOTAL_SECONDS
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    tests = [Part(f"tests: {label}", [*pytest, *selection]) for label, selection in selections.items()]
    itself = ["-m", "benchmarks.gpu_check", "--device", device]
    races = {
        name: {x: Part(f"{name}: {x}", [*itself, "--contender", x, name]) for x in CONTENDERS}
        for name in names
    }
    own = [*tests, *(parts["ours"] for parts in races.values())]
    peers = [parts[x] for x in reversed(CONTENDERS) if x != "ours" for parts in races.values()]
    for parts, preparation in zip((own, peers), PREPARATION_SECONDS):
        print(f"Running {len(parts)} parts, for up to {preparation} s", flush=True)
        run_together(parts, preparation, deadline)
    for part in (part for part in (*own, *peers) if part.problem):
        say(f"\n{part.label}: {part.problem}\n{''.join(part.output[-40:])}")
    say(f"\n{table(races)}\n")
    for part in tests:
        say(f"{part.label}: {part.problem or part.output[-1].strip()}")
    return not any(part.problem for part in own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="race only these, and run no tests")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out"
    )
    parser.add_argument("--round", choices=ROUNDS, help="run only this one")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(MODELS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(MODELS)}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA GPU, and torch finds none. `make test` emulates the CUDA back end.")
    if arguments.contender:
        contend(arguments.contender, arguments.workloads[0], arguments.device)
        return
    rounds = [ROUNDS[arguments.round]] if arguments.round else ROUNDS.values()
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "onnx")]
    REPORT.unlink(missing_ok=True)
    say(", ".join([card, f"CUDA {torch.version.cuda}", *versions, f"nnf_trainer {nnf_trainer.__version__}"]))
    with tempfile.TemporaryDirectory() as cache:  # plans timed on a busy GPU should not be remembered
        os.environ["NNF_TRAINER_CACHE"] = cache
        chosen = [({}, arguments.workloads)] if arguments.workloads else rounds
        passed = [check(tests, names, arguments.device) for tests, names in chosen]
    print(f"The report is in {REPORT}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
