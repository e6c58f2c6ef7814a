"""Runs the objective in eager PyTorch where no trace says what it will write, and takes all that back."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..binding.batches import Batch
from ..binding.config import Config, Mode
from ..frontend.tracing.fakes import Layout
from ..guards.retrace import Arguments
from ..guards.watch import StopObjective, Watch
from ..onnx_io import collectives, torch_calls
from ..support import memory, trees
from ..support.private.dispatch import TorchDispatchMode, storage_id
from . import eager, rehearsal

_GRAD: Any = Tensor.grad
# Every update of weights begins with one of these, and an optimizer's state is beyond taking back.
_TRAINING = (Tensor.backward, torch.autograd.backward, _GRAD.__get__, _GRAD.__set__)


class _StoppingAtTraining(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _TRAINING:
            raise StopObjective
        return function(*args, **kwargs or {})


class _SavingBeforeWrites(TorchDispatchMode):
    """Sets aside each tensor that is older than the run, before the run writes to it."""

    def __init__(self, restoring: ExitStack) -> None:
        super().__init__()
        self._restoring = restoring
        self._new: set[int] = set()  # the storages that the run has made
        self._saved: set[Hashable] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in torch_calls.written(op, args, kwargs or {}):
            if (
                _has_storage(tensor)
                and storage_id(tensor) not in self._new
                and _place(tensor) not in self._saved
            ):
                self._saved.add(_place(tensor))
                self._restoring.enter_context(memory.set_aside([tensor]))
                if not tensor.requires_grad:
                    self._restoring.callback(rehearsal.forget_history, [tensor])
        result = op(*args, **kwargs or {})
        given = set(map(storage_id, filter(_has_storage, trees.tensors_in((args, kwargs)))))
        self._new |= set(map(storage_id, filter(_has_storage, trees.tensors_in(result)))) - given
        return result


def _place(tensor: Tensor) -> Hashable:
    return storage_id(tensor), Layout.of(tensor)


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


@contextmanager
def forward_to_undo() -> Iterator[Any]:
    """Gives a function like `eager.forward`, whose writes to tensors and to Python end with the block."""
    with ExitStack() as restoring:

        def forward(config: Config, mode: Mode, arguments: Arguments) -> Any:
            watch = Watch(config.roots)
            try:
                with _SavingBeforeWrites(restoring), _StoppingAtTraining(), watch:
                    return eager.forward(config, mode, arguments)
            except Exception:  # which ends the call, so no later run will send what was said before it
                watch.capture.send()
                raise
            finally:
                watch.journal.undo()
            raise StopObjective  # again, as the watch ends quietly

        yield forward


def raise_users_error(config: Config, mode: Mode, batch: Batch) -> None:
    """If eager PyTorch fails too, then the input is at fault, and eager's error is the clearer one."""
    weights = [x for x in config.parameters() if not torch.nn.parameter.is_lazy(x)]
    with (
        suppress(StopObjective),
        eager.scratch_buffers(config),
        rehearsal.preserved(weights, written=()),
        forward_to_undo() as forward,
        torch.enable_grad(),
        collectives.alone(),
    ):
        result = forward(config, mode, batch.arguments(config.current_device(), copy=True))
        if mode.differentiates:
            eager.loss_of(result)
