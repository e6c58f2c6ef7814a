"""Compiles the kernels of a layout, and launches them."""

import tempfile
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...schedule.program import Buffer, Call, format_program
from ...support.files import write_file
from ..base import Options
from .gpu import Gpu, Signature
from .launches import Launch, Stage, describe, launches_of
from .planning import LaunchOrder
from .render import KernelText, module_text


def load_kernels(layout: LaunchOrder, files: int | None, folder: Path) -> dict[str, Any]:
    """Writes the kernels to `folder`, since Triton reads their source from a file, and imports them.

    Triton's cache keys on line numbers, so by default each kernel has a file of its own.
    """
    kernels = list(dict.fromkeys(layout.kernels.values()))
    count = min(files or len(kernels), len(kernels))
    loaded: dict[str, Any] = {}
    for number in range(count):
        loaded |= _load(kernels[number::count], folder / f"kernels_{number}.py")
    return loaded


def _load(kernels: Sequence[KernelText], path: Path) -> dict[str, Any]:
    text, module = module_text(kernels), types.ModuleType("nnf_trainer_kernels")
    write_file(path, text)
    exec(compile(text, path, "exec"), vars(module))
    return {kernel.name: getattr(module, kernel.name) for kernel in kernels}


def signatures(layout: LaunchOrder, loaded: Mapping[str, Any]) -> list[Signature]:
    """Each distinct kernel, with its buffers' dtypes and its warps."""
    distinct = dict.fromkeys(
        (kernel.name, tuple(buffer.dtype for buffer in launch.buffers), kernel.warps)
        for launch, kernel in layout.kernels.items()
    )
    return [(loaded[name], dtypes, warps) for name, dtypes, warps in distinct]


class Runner:
    """A layout with its compiled kernels. The only memory that it holds is that of the constants."""

    def __init__(self, layout: LaunchOrder, options: Options, gpu: Gpu) -> None:
        self.layout, self._options, self.gpu = layout, options, gpu
        with tempfile.TemporaryDirectory() as folder:
            self._kernels = load_kernels(layout, options.source_files, Path(folder))
            gpu.compile(signatures(layout, self._kernels))
        buffers = layout.program.buffers
        with torch.inference_mode(False):
            self.constants = {x: x.data.tensor.reshape(-1).to(gpu.device) for x in buffers if x.data}
        self.inputs = [x for x in buffers if x.kind == "input"]
        self._arguments = {launch: launch.buffers for launch in layout.kernels}
        first_uses: dict[Buffer, Stage] = {}
        last_uses: dict[Buffer, Stage] = {}
        for stage in layout.stages:
            for access in (*stage.reads, *stage.writes):
                first_uses.setdefault(access.buffer, stage)
                last_uses[access.buffer] = stage
        # By a stage's id, the buffers that it is the first to use, and those that it is the last to.
        self.born = _by_stage({x: stage for x, stage in first_uses.items() if not isinstance(stage, Call)})
        self.dying = _by_stage({x: stage for x, stage in last_uses.items() if x.kind != "output"})

    def dump(self, folder: Path) -> None:
        """Writes the source, the program and the order of launches, for people to read."""
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("kernels_*.py"):
            stale.unlink()
        load_kernels(self.layout, self._options.source_files, folder)
        write_file(folder / "program.txt", format_program(self.layout.program))
        lines = []
        for stage in self.layout.stages:
            names = [self.layout.kernels[launch].name for launch in launches_of([stage])]
            kind, summary, _ = describe(stage)
            lines.append(" ".join([*names, kind, summary]) + "\n")
        write_file(folder / "launches.txt", "".join(lines))

    def launch(self, launch: Launch, wave: int, tensors: Mapping[Buffer, Tensor]) -> None:
        kernel, arguments = self.layout.kernels[launch], map(tensors.__getitem__, self._arguments[launch])
        self.gpu.launch(self._kernels[kernel.name], launch.programs, kernel.warps, [wave, *arguments])


def _by_stage(stages: Mapping[Buffer, Stage]) -> dict[int, list[Buffer]]:
    found: dict[int, list[Buffer]] = {}
    for buffer, stage in stages.items():
        found.setdefault(id(stage), []).append(buffer)
    return found
