"""What every back end offers. Each has a function `build(graph, options) -> Executable`."""

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from ..graph.ir import Check, Graph


class Interlock:
    """Lets a program that fails on a device stop the next, so that the host need not wait between the two."""

    def __init__(self) -> None:
        self._flags: dict[torch.device, torch.Tensor] = {}

    def flag(self, device: torch.device) -> torch.Tensor:
        if device not in self._flags:
            with torch.inference_mode(False):
                self._flags[device] = torch.zeros((), dtype=torch.bool, device=device)
        return self._flags[device]


@dataclass(frozen=True)
class Options:
    device: torch.device
    fed: tuple[str, ...] = ()  # the inputs that each call passes; all others are bound
    fusion_level: int = 3  # from 0, for a kernel for each op
    block_fusion: bool = True  # whether loops are rolled, and kernels may share a launch
    source_files: int | None = None  # None leaves the number to the back end
    fresh_results: bool = True  # if not, each call may overwrite the results of the one before
    workdir: Path | None = None  # where to keep what each stage made, as text
    background: bool = False  # whether `build` may return while a compiler is still at work
    may_draw: bool = False  # whether a library may replace draws with its own, as nothing has to repeat them
    # The dropouts that a library draws in another program too. Both repeat them, from the same seed.
    shared_streams: frozenset[int] = frozenset()
    # The modules whose float32 products cuDNN would make in TF32, whatever the setting for matmuls says.
    tf32_origins: frozenset[str] = frozenset()
    among_eager: bool = False  # whether eager PyTorch runs between its calls, and needs the memory then
    packed: Callable[[], Graph] | None = None  # builds the same step with its live rows gathered
    trips: Interlock | None = None  # which a run that fails sets
    obeys: Interlock | None = None  # if that is set, a run does nothing but clear it


@dataclass(frozen=True)
class StepReport:
    """One kernel, library call or loop of a program, for `explain`."""

    kind: str
    summary: str
    origins: tuple[str, ...]
    seconds: float | None


@dataclass(frozen=True)
class Report:
    steps: tuple[StepReport, ...]
    arena_bytes: int
    skipped: float = 0.0  # the share of its matmuls' multiply-adds that dead rows of this batch saved


def reported_by_device(error: Exception) -> Exception:
    """Marks a check's error. Eager PyTorch must not be given the same input: there it ends the process."""
    vars(error)["is_from_device"] = True
    return error


def is_reported_by_device(error: BaseException | None) -> bool:
    return getattr(error, "is_from_device", False)


class Executable(abc.ABC):
    """A graph, ready to run. Tensors are contiguous and of the graph's types: the caller sees to that."""

    interruptible = True  # whether Python runs, and so may handle a signal, in the middle of a step
    completed = 0  # how many steps the last `repeat` applied
    library_streams: frozenset[int] = frozenset()  # the dropouts that a library draws, but not in a dry run
    late_checks: Sequence[Check] = ()  # those whose failure may show only at a later call, or at `wait`
    runs_before_tuning: float = math.inf  # after so many, `tune` is worth what it costs
    can_be_captured = False  # whether a call may go into a CUDA graph of the user's

    @abc.abstractmethod
    def bind(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Points the inputs that are not fed at these tensors. Updates are written into them in place."""

    @abc.abstractmethod
    def __call__(self, fed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Runs once and returns the outputs. A failed check or call raises, with no state written."""

    def consume(self, fed: list[torch.Tensor]) -> list[torch.Tensor]:
        """As a call, but it may empty the list, in order to free each tensor after its last use."""
        return self(fed)

    @abc.abstractmethod
    def report(self, fed: Sequence[torch.Tensor]) -> Report:
        """Runs and times each statement. That writes state, so bind scratch copies first."""

    def wait_until_built(self) -> None:  # noqa: B027
        """Waits for a compiler in the background, and raises its failure. Running does that too."""

    @contextmanager
    def dry_running(
        self, scratch: Mapping[str, torch.Tensor], bound: Mapping[str, torch.Tensor]
    ) -> Iterator[None]:
        """Inside it is bound to `scratch`, and afterwards to `bound` again."""
        try:
            self.bind(scratch)
            yield
        finally:
            self.bind(bound)

    def wait(self) -> None:  # noqa: B027
        """Raises any failure that is not yet reported, for which it may have to wait for the device."""

    def tune(self, is_right: Callable[[], bool]) -> None:  # noqa: B027
        """Looks for faster code. `is_right` must make a dry run, and says whether to keep what that ran."""

    def release_memory(self) -> None:  # noqa: B027
        """Gives back what it holds between runs, as eager PyTorch is about to need it."""

    def close(self) -> None:  # noqa: B027
        """Frees what must not wait for the garbage collector. It is never run again."""

    def repeat(self, fed: Sequence[torch.Tensor], count: int) -> list[torch.Tensor]:
        """Runs `count` times. Each fed tensor and each result has a first axis of that size."""
        results: list[list[torch.Tensor]] = []
        self.completed = 0
        for step in range(count):
            results.append([x.clone() for x in self([x[step] for x in fed])])
            self.completed += 1
        return [torch.stack(column) for column in zip(*results)]
