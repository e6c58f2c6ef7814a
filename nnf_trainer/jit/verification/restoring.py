"""Takes back what a run in eager PyTorch did, so that it leaves no mark."""

from collections.abc import Container, Hashable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...binding.target import PythonFunction
from ...frontend.tracing.fakes import Layout
from ...guards.retrace import Arguments
from ...guards.watch import StopObjective, Watch
from ...onnx_io import torch_calls
from ...support import memory, trees
from ...support.private.autograd import root_of
from ...support.private.dispatch import TorchDispatchMode, storage_id
from ...support.private.objects import buffers_of
from ..eager import history

_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data
_REQUIRES_GRAD: Any = Tensor.requires_grad
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_SETS_GRAD = (_GRAD.__set__, _GRAD.__delete__)


class Rollback(ExitStack):
    """A context that, when it ends, puts back everything that it has been told to keep."""

    def keep_values(self, tensors: Sequence[Tensor]) -> None:
        """An eager write may also give a tensor a history, which it loses again."""
        self.callback(_forget_history, [x for x in tensors if not x.requires_grad])
        self.enter_context(memory.set_aside(tensors))

    def keep_sparse(self, tensor: Tensor) -> None:
        self.callback(torch.no_grad()(tensor.copy_), tensor.detach().clone())

    def keep_memory(self, tensors: Iterable[Tensor]) -> None:
        """Against assignment to `.data`."""
        self.callback(_point_back, [(x, x.data) for x in tensors if not nn.parameter.is_lazy(x)])

    def keep_attribute(self, name: str, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            self.callback(setattr, leaf, name, getattr(leaf, name))

    def take_gradients(self, leaves: Iterable[Tensor], copied: Container[int] = ()) -> None:
        """Until the end none of them has a `.grad`, but that those whose `id` is `copied` have a copy."""
        self.keep_attribute("grad", distinct := dict.fromkeys(leaves))
        for leaf in distinct:
            leaf.grad = leaf.grad.clone() if id(leaf) in copied and leaf.grad is not None else None

    def keep_generators(self, devices: Iterable[torch.device]) -> None:
        self.enter_context(torch.random.fork_rng([x for x in devices if x.type == "cuda"]))

    def copy_buffers(self, function: PythonFunction) -> None:
        """Until the end, the function's modules have copies of their buffers.

        Unlike `keep_values`, this leaves the run's autograd graph valid afterwards.
        """
        copies: dict[int, Tensor] = {}
        swapped = self.enter_context(ExitStack())  # which must end after the watch does

        def swap(module: nn.Module) -> None:
            buffers = buffers_of(module)
            swapped.callback(buffers.update, dict(buffers))
            for name, buffer in buffers.items():
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    buffers[name] = copies.setdefault(id(buffer), buffer.clone())

        if function.is_module:
            for module in function.modules().modules():
                swap(module)
        else:  # only running a callable shows which modules it uses
            self.enter_context(Watch(function.roots, on_module=swap, undoable=False))

    def run(self, function: PythonFunction, arguments: Arguments) -> Any:
        """Calls a function of which no trace says what it writes, and keeps each thing as it is written.

        Raises `StopObjective` before an effect that could not be taken back.
        """
        watch = Watch(function.roots)
        self.callback(watch.journal.undo)
        try:
            training = _KeepingLeaves(self) if function.is_step else _StoppingAtTraining()
            with _KeepingBeforeWrites(self), training, watch:
                return function.run_eagerly(arguments)
        except Exception:  # which ends the call, so no later run will send what was said before it
            watch.capture.send()
            raise
        raise StopObjective  # again, as the watch ends quietly


def _forget_history(tensors: Sequence[Tensor]) -> None:
    for tensor in map(root_of, tensors):
        if tensor.grad_fn is not None:
            tensor.detach_()


def _point_back(memories: Sequence[tuple[Tensor, Tensor]]) -> None:
    for tensor, own in memories:
        if tensor.dtype != own.dtype or not tensor.is_set_to(own):
            tensor.data = own


class _StoppingAtTraining(TorchFunctionMode):
    """Every update of weights begins with one of these, and a Trainer's objective is to make none."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (*_BACKWARD, *_SETS_GRAD, _GRAD.__get__):
            raise StopObjective
        return function(*args, **kwargs or {})


class _KeepingLeaves(TorchFunctionMode):
    """Has a rollback keep each `.grad`, `.data` and `requires_grad`, before a step function changes it."""

    def __init__(self, rollback: Rollback) -> None:
        super().__init__()
        self._rollback = rollback

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _BACKWARD:
            roots = trees.tensors_in(args[0])
            self._keep("grad", [*roots, *(x.variable for x in history(roots) if hasattr(x, "variable"))])
        elif function in _SETS_GRAD:
            self._keep("grad", args[:1])
        elif function in (Tensor.requires_grad_, _REQUIRES_GRAD.__set__):
            self._keep("requires_grad", args[:1])
        elif function == _DATA.__set__:
            self._rollback.keep_memory(args[:1])
        return function(*args, **kwargs or {})

    def _keep(self, attribute: str, tensors: Sequence[Tensor]) -> None:
        self._rollback.keep_attribute(attribute, [x for x in tensors if x.is_leaf])


class _KeepingBeforeWrites(TorchDispatchMode):
    """Has a rollback keep each tensor that is older than the run, before the run writes to it."""

    def __init__(self, rollback: Rollback) -> None:
        super().__init__()
        self._rollback = rollback
        self._new: set[int] = set()  # the storages that the run has made
        self._kept: set[Hashable] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = torch_calls.written(op, args, kwargs or {})
        for tensor in (
            trees.tensors_in(args) if op.is_view else written
        ):  # a view of its values may be written
            if tensor.layout != torch.strided and not tensor.is_nested and id(tensor) not in self._kept:
                self._kept.add(id(tensor))
                self._rollback.keep_sparse(tensor)
        for tensor in filter(_has_storage, written):
            region = storage_id(tensor), Layout.of(tensor)
            if storage_id(tensor) not in self._new and region not in self._kept:
                self._kept.add(region)
                self._rollback.keep_values([tensor])
        result = op(*args, **kwargs or {})
        self._new |= _storages_in(result) - _storages_in((args, kwargs))
        return result


def _storages_in(tree: Any) -> set[int]:
    return set(map(storage_id, filter(_has_storage, trees.tensors_in(tree))))


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
