"""The memory of one run of a program, and the launches and calls that work on it."""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from ...graph import calls
from ...graph.ir import Slot
from ...schedule.program import Buffer, Call, View
from . import library
from .anchoring import ALIGNMENT
from .launches import Launch, Stage
from .runner import Runner


class Frame:
    """A buffer comes from torch's allocator when it is first written, and goes back after its last use.

    With an `arena`, the temporaries lie there instead, and the inputs are kept, so it can run again.
    """

    def __init__(self, runner: Runner, inputs: Mapping[str, Tensor], arena: Tensor | None = None) -> None:
        self._runner, self._gpu = runner, runner.gpu
        self._tensors = runner.constants | {x: inputs[x.name].view(-1) for x in runner.inputs}
        if arena is not None:
            for buffer, offset in runner.layout.offsets.items():
                self._tensors[buffer] = arena[offset : offset + buffer.nbytes].view(buffer.dtype)
        self._is_repeated, self._fixed = arena is not None, set(self._tensors)

    def outputs(self) -> list[Tensor]:
        """Before a run, this allocates them."""
        self._fixed.update(buffer for buffer, _ in self._runner.layout.outputs)
        return [self._tensor(buffer).view(shape) for buffer, shape in self._runner.layout.outputs]

    def run(self, stages: Iterable[Stage], instead: Callable[[Stage], Stage] = lambda stage: stage) -> None:
        for stage in stages:
            self.run_again(instead(stage))
            for buffer in self._runner.dying.get(id(stage), ()):
                if not (self._is_repeated and buffer in self._fixed):
                    del self._tensors[buffer]

    def run_again(self, stage: Stage) -> None:
        """Runs one stage, and keeps all that it reads."""
        if isinstance(stage, Call):
            self._call(stage)
            return
        for buffer in self._runner.born.get(id(stage), ()):
            self._tensor(buffer)
        if isinstance(stage, Launch):
            self._runner.launch(stage, 0, self._tensors)
            return
        for wave in stage.waves:
            for launch in stage.body:
                if launch.runs_in(wave):
                    self._runner.launch(launch, wave, self._tensors)

    def _tensor(self, buffer: Buffer) -> Tensor:
        if buffer not in self._tensors:
            self._tensors[buffer] = self._gpu.empty(buffer.size, buffer.dtype)
        return self._tensors[buffer]

    def _view(self, view: View) -> Tensor:
        flat = self._tensor(view.buffer)
        return flat.as_strided(view.shape, view.strides, int(flat.storage_offset()) + view.offset)

    def _call(self, call: Call) -> None:
        arguments, target, device = (
            list(map(self._view, call.arguments)),
            call.attrs["target"],
            self._gpu.device,
        )
        if target in library.TAKE_OUT and (place := call.results[0]):
            attrs = {**call.attrs, "kwargs": (("out", Slot(len(arguments))),)}
            calls.prepare(attrs, [*arguments, self._view(place)], device)()
            return
        if target not in library.FUNCTIONS:  # in eager PyTorch it may have had a fresh tensor
            arguments = [x.clone() if x.data_ptr() % ALIGNMENT else x for x in arguments]
        results = calls.prepare(call.attrs, arguments, device)()
        for view, result in zip(call.results, results, strict=True):
            if view is None:
                continue
            if view.buffer not in self._fixed and _can_stand_for(view, result, target):
                self._tensors[view.buffer] = result.view(-1)
            else:
                self._view(view).copy_(result)


def _can_stand_for(view: View, result: Tensor, target: object) -> bool:
    """Whether a result can be its buffer, which saves a copy. Only a library's is sure to be new memory."""
    if target not in library.FUNCTIONS or result.shape != view.shape or result.numel() != view.buffer.size:
        return False
    strides = zip(view.shape, view.strides, result.stride())
    return result.is_contiguous() and all(size == 1 or wanted == found for size, wanted, found in strides)
