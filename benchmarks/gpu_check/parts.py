"""Every part of a round is a process with its own log and time limit, so a crash or a hang hides nothing."""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
READY, FACT = "gpu_check: ready", "gpu_check: fact "
TURN_SECONDS = 20  # for timing one part


class Part:
    """`facts` has what the process has found so far, and "problem" if it failed. `on_news` hears of each."""

    def __init__(
        self, label: str, arguments: Sequence[str], folder: Path, on_news: Callable[[], None] = lambda: None
    ) -> None:
        self.label, self._arguments, self._on_news = label, arguments, on_news
        self.log = folder / (re.sub(r"\W+", "-", label) + ".log")
        self.facts: dict[str, Any] = {}
        self._process: subprocess.Popen[str] | None = None

    def prepare(self, deadline: float, caches: Path) -> None:
        """Runs until the process is ready to be timed, or ends."""
        if time.monotonic() >= deadline:
            self._note(problem="no time left")
            return
        environment = {
            "NNF_TRAINER_CACHE": tempfile.mkdtemp(dir=caches),  # so that none starts with another's plan
            "TRITON_CACHE_DIR": str(caches / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", *self._arguments],
            cwd=ROOT,
            env=os.environ | environment,
            text=True,
            errors="replace",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its compilers end with it
        )
        self._follow(deadline)

    def measure(self, deadline: float) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()
            self._follow(deadline)

    def _follow(self, deadline: float) -> None:
        process = self._process
        assert process and process.stdout
        timer = threading.Timer(deadline - time.monotonic(), self.stop)
        timer.start()
        try:
            with self.log.open("a", encoding="utf-8", buffering=1) as log:
                for line in process.stdout:
                    log.write(line)
                    if line.startswith(READY):
                        return
                    if line.startswith(FACT):
                        self._note(**json.loads(line.removeprefix(FACT)))
            if process.wait():
                self._note(problem="timed out" if time.monotonic() >= deadline else "failed")
            self._process = None
            self._note(has_ended=True)
        finally:
            timer.cancel()

    def _note(self, **facts: Any) -> None:
        self.facts = self.facts | facts
        self._on_news()

    def stop(self) -> None:
        """Its log then ends with where each of its threads was."""
        if process := self._process:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                process.send_signal(signal.SIGABRT)
                process.wait(1)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_in_waves(parts: Sequence[Part], deadline: float, caches: Path) -> None:
    """A wave's processes get ready side by side, one for each core. Then each has the GPU to itself."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))  # see `stop`
    cores = len(os.sched_getaffinity(0))
    waves = [parts[start : start + cores] for start in range(0, len(parts), cores)]
    for number, wave in enumerate(waves):
        now = time.monotonic()
        # One that hangs must leave time for the others' turns, and for the waves that follow.
        ready_by = now + (deadline - now) * (0.8 if number == len(waves) - 1 else 0.55)
        pool = ThreadPoolExecutor(cores)
        try:
            for future in [pool.submit(part.prepare, ready_by, caches) for part in wave]:
                future.result()
            for part in wave:
                part.measure(min(deadline, time.monotonic() + TURN_SECONDS))
        finally:
            for part in wave:
                part.stop()
            pool.shutdown()
