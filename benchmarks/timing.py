"""Interleaved timing, so that a noisy machine disturbs every contender alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Step = Callable[[], object]
_SETTLING_SECONDS = 0.02  # for the last contender's threads to stop spinning
_LONG_STEP_SECONDS = 0.15


@dataclass(frozen=True)
class Race:
    """Each contender's seconds for a step, in each round."""

    rounds: Mapping[str, Sequence[float]]

    def seconds(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    @property
    def eager(self) -> str:
        """The faster of the eager contenders."""
        return min((name for name in self.rounds if name.startswith("eager")), key=self.seconds)

    def ratio(self, first: str, second: str) -> float:
        """The median, over the rounds, of the first's time over the second's in the same round."""
        return statistics.median(a / b for a, b in zip(self.rounds[first], self.rounds[second]))

    def speedup(self, name: str) -> float:
        return self.ratio(self.eager, name)


def race(contenders: Mapping[str, Step], rounds: int, seconds: float = 0.15) -> Race:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, step in contenders.items():
            time.sleep(_SETTLING_SECONDS)
            # The first step warms the caches, unless it is so long that they make no difference.
            first = _mean_seconds(step, 0)
            times[name].append(first if first > _LONG_STEP_SECONDS else _mean_seconds(step, seconds))
    return Race(times)


def _mean_seconds(step: Step, seconds: float) -> float:
    """Of as many steps as begin within that time, and of one at least."""
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not count:
        step()
        count += 1
    return elapsed / count


def peak_resident_bytes() -> int:
    """Of this process alone: `getrusage` would count its parent's peak too."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.1f} s"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, each row as soon as it is measured."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
