"""Compiles a layout, holds its memory, and makes its launches and calls."""

import tempfile
import types
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ...graph import calls
from ...schedule.arena import lifetimes
from ...schedule.program import Buffer, Call, View, format_program
from ...support.files import write_file
from ..base import Options
from . import library
from .anchoring import ALIGNMENT
from .gpu import Gpu, Signature
from .launches import Launch, Repeat, Stage, describe, launches_of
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
    """Compiled at once. It holds no memory until `allocate`, and runs after that, `place` and `bind`."""

    def __init__(self, layout: LaunchOrder, options: Options, gpu: Gpu) -> None:
        self.layout, self._options, self._gpu = layout, options, gpu
        with tempfile.TemporaryDirectory() as folder:
            self._kernels = load_kernels(layout, options.source_files, Path(folder))
            gpu.compile(signatures(layout, self._kernels))
        self._tensors: dict[Buffer, Tensor] = {}
        self._dying: dict[int, list[Buffer]] = {}  # by a stage's id, the library results that it reads last
        for buffer, (_, last) in lifetimes(layout.stages).items():
            if buffer not in layout.offsets:
                self._dying.setdefault(id(layout.stages[last]), []).append(buffer)
        self._inputs = [buffer for buffer in layout.program.buffers if buffer.kind == "input"]
        self.memory: list[Tensor] = []
        self.outputs: list[Tensor] = []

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

    def allocate(self) -> None:
        """The outputs and constants, which last from one run to the next."""
        layout, gpu = self.layout, self._gpu
        for buffer in layout.program.buffers:
            if buffer.kind == "output" or buffer.data:
                tensor = self._tensors[buffer] = gpu.empty(buffer.size, buffer.dtype)
                if buffer.data:
                    tensor.copy_(buffer.data.tensor.view(-1))
                self.memory.append(tensor)
        self.outputs = [self._tensors[buffer].view(shape) for buffer, shape in layout.outputs]

    def place(self, arena: Tensor | None) -> None:
        """Puts the temporaries in these bytes. With None it lets go of them."""
        self._tensors = {buffer: x for buffer, x in self._tensors.items() if buffer.kind != "arena"}
        if arena is not None:
            for buffer, offset in self.layout.offsets.items():
                self._tensors[buffer] = arena[offset : offset + buffer.nbytes].view(buffer.dtype)

    def release(self) -> None:
        self._tensors, self.memory, self.outputs = {}, [], []

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors.update((buffer, tensors[buffer.name].view(-1)) for buffer in self._inputs)

    def run(self, stages: Iterable[Stage]) -> None:
        for stage in stages:
            self.run_again(stage)
            for buffer in self._dying.get(id(stage), ()):
                del self._tensors[buffer]

    def run_again(self, stage: Stage) -> None:
        """Runs one stage, and keeps all that it reads."""
        if isinstance(stage, Call):
            self._call(stage)
        elif isinstance(stage, Launch):
            self._launch(stage, 0)
        else:
            self._repeat(stage)

    def _repeat(self, stage: Repeat) -> None:
        for wave in stage.waves:
            for launch in stage.body:
                if launch.runs_in(wave):
                    self._launch(launch, wave)

    def _launch(self, launch: Launch, wave: int) -> None:
        kernel, tensors = self.layout.kernels[launch], [self._tensors[buffer] for buffer in launch.buffers]
        self._gpu.launch(self._kernels[kernel.name], launch.programs, kernel.warps, [wave, *tensors])

    def _view(self, view: View) -> Tensor:
        flat = self._tensors[view.buffer]
        return flat.as_strided(view.shape, view.strides, int(flat.storage_offset()) + view.offset)

    def _call(self, call: Call) -> None:
        arguments = [self._view(x) for x in call.arguments]
        if call.attrs["target"] not in library.FUNCTIONS:  # in eager PyTorch it may have had a fresh tensor
            arguments = [x.clone() if x.data_ptr() % ALIGNMENT else x for x in arguments]
        results = calls.prepare(call.attrs, arguments, self._gpu.device)()
        for view, result in zip(call.results, results, strict=True):
            if view is None:
                continue
            stays_where_it_is = view.buffer.kind == "arena" and view.buffer not in self.layout.offsets
            if stays_where_it_is:
                self._tensors[view.buffer] = result.contiguous().view(-1)
            else:
                self._view(view).copy_(result)
