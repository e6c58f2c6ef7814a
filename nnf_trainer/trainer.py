"""The public face of the package."""

import math
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .api.explanation import Explanation, explain
from .api.fitting import FitLoop, History, fit
from .binding.batches import Batch
from .binding.config import Config, Mode, Optimizers
from .binding.gradients import Gradients
from .codegen_flags import make_optimizer, parse_flags
from .distributed.replicas import ReplicatedCases, refuse_sharding
from .export import export_step
from .pipeline import ENGINES, backend
from .runtime import Step
from .step import eager
from .step.cases import Cases
from .step.finding import Record
from .step.verification import Parity, compare


class Trainer:
    """Compiles the whole training step of a PyTorch model.

    `trainer(*batch)` has the effect of `optimizer.zero_grad(); loss.backward(); optimizer.step()`, with
    clipping if asked, or it says why it cannot. Weights, buffers and optimizer state stay where they are,
    so checkpoints, schedulers and eager steps in between work as usual.

    Args:
        model: A module, or any callable. A callable needs `optimizer`.
        loss_func: Called as `loss_func(model(*inputs, **kwargs), target)`, where the target is the last
            positional argument. Without it the model returns the loss.
        device: Where the model, the loss and each batch are moved. `None` leaves the model where it is.
        codegen_flags: NNFusion's flags.
        optimizer: A `torch.optim` optimizer, or a list of them over separate parameters, in place of the
            `training_optimizer` flag.
        max_grad_norm: Clips as `clip_grad_norm_` does.
        engine: "native", "reference" or "onnxruntime".
        strict: Always compile, and raise `UnsupportedError` in place of falling back to eager PyTorch.
        verify: Check each compiled step against eager PyTorch, when it is new and now and then after that.
        workdir: A folder in which to keep the ONNX file, the graphs and the generated source.
    """

    def __init__(
        self,
        model: nn.Module | Callable[..., Any],
        loss_func: Callable[..., Any] | None = None,
        device: str | int | torch.device | None = None,
        codegen_flags: Mapping[str, Any] | None = None,
        *,
        optimizer: Optimizers | None = None,
        max_grad_norm: float | None = None,
        engine: str = "native",
        strict: bool = False,
        verify: bool = True,
        workdir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a module or a callable, not {type(model).__name__}")
        if loss_func is not None and not callable(loss_func):
            raise TypeError(f"loss_func must be callable or None, not {type(loss_func).__name__}")
        if engine not in ENGINES:
            raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, not {engine!r}")
        if engine == "onnxruntime":
            backend(engine)  # says at once if it is not installed
        flags = parse_flags(codegen_flags)
        if optimizer is not None and flags.training_optimizer is not None:
            raise ValueError("give either optimizer or the training_optimizer flag, not both")
        if optimizer is None and flags.autodiff and not isinstance(model, nn.Module):
            raise ValueError(
                "a model that is not an nn.Module needs an optimizer, which names its parameters"
            )
        folder = None if workdir is None else Path(workdir).absolute()
        self._config = config = Config(
            model, loss_func, _resolve(device), flags, None, None, engine, strict, verify, folder
        )
        self.max_grad_norm = max_grad_norm
        if optimizer is None and flags.autodiff:
            parameters = list(config.modules().parameters())
            if not parameters:
                raise ValueError("the model has no parameters to train")
            optimizer = make_optimizer(flags, parameters)
        if optimizer is not None:
            self.optimizer = optimizer
        refuse_sharding(config)
        if config.device is not None and isinstance(model, nn.Module):
            config.modules().to(config.device)
        self._start_afresh(Record(Gradients(config)))

    def _start_afresh(self, record: Record) -> None:
        self._record = record
        self._turn = threading.RLock()  # threads that share a Trainer take turns
        _trainers.add(self)
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._cases = {mode: _cases_for(self._config, mode, self._record) for mode in Mode}
        self._main = self._cases[Mode.TRAIN if self._config.flags.autodiff else Mode.EVALUATE]

    def close(self) -> None:
        """Frees the compiled steps, with their device graphs and memory. A later call compiles again.

        It raises any failure that the device has yet to report, and frees them even then.
        """
        with self._turn, ExitStack() as closing:
            closing.callback(self._forget_steps)
            for cases in self._cases.values():
                for step in (*cases.finder.steps(), *cases.updater.steps()):
                    closing.callback(step.executable.close)
                closing.callback(cases.wait)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles for itself."""
        record, passing = self._record, ("_record", "_turn", "_cases", "_main")
        state = {name: value for name, value in vars(self).items() if name not in passing}
        past = record.gradients.accumulated, record.compilations, record.fallbacks
        return state | {"_past": past, "_norm": self.grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        past = vars(self).pop("_past", None)
        if past is None:  # version 0.1 kept these in the config
            past = [vars(self._config).pop(name) for name in ("accumulated", "compilations", "fallbacks")]
        accumulated, compilations, fallbacks = past
        gradients = Gradients(self._config, accumulated, vars(self).pop("_norm", None))
        self._start_afresh(Record(gradients, compilations, fallbacks))

    @property
    def model(self) -> Any:
        return self._config.model

    @property
    def loss_func(self) -> Any:
        return self._config.loss_func

    @property
    def device(self) -> torch.device:
        return self._config.current_device()

    @property
    def optimizer(self) -> Any:
        return self._config.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizers) -> None:
        _require_optimizers(optimizer)
        self._config.optimizer = optimizer

    @property
    def max_grad_norm(self) -> float | None:
        return self._config.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        if norm is not None and (not isinstance(norm, numbers.Real) or math.isnan(norm) or norm <= 0):
            raise ValueError(f"max_grad_norm must be a positive number or None, not {norm!r}")
        self._config.max_grad_norm = None if norm is None else float(norm)

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's norm before clipping, as `clip_grad_norm_` returns it. None if it did not clip."""
        with self._turn:
            norm = self._record.gradients.norm
            return None if norm is None or self.max_grad_norm is None else norm.clone()

    def __call__(self, /, *batch: Any, **kwargs: Any) -> Any:
        """Runs one training step, and returns the objective's result, detached."""
        with self._turn:
            return self._main.call(batch, kwargs)

    run_by_nnf = __call__

    def evaluate(self, /, *batch: Any, **kwargs: Any) -> Any:
        """The objective, with no update, in the module's current mode."""
        with self._turn:
            return self._cases[Mode.EVALUATE].call(batch, kwargs)

    def predict(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """The model's output, in the module's current mode."""
        with self._turn:
            return self._cases[Mode.PREDICT].call(inputs, kwargs)

    def backward(self, /, *batch: Any, loss_scale: float | torch.Tensor = 1.0, **kwargs: Any) -> Any:
        """Adds `loss_scale` times the gradient to each `.grad`, and returns the unscaled result."""
        self._require_autodiff("backward")
        with self._turn:
            cases = self._cases[Mode.BACKWARD]
            with cases.preparing():
                if not _is_one_number(loss_scale):
                    raise ValueError(
                        f"loss_scale must be a number or a tensor with one element, not {loss_scale!r}"
                    )
                arguments = Batch(batch, kwargs)
            result = cases.run(arguments, loss_scale)
            self._record.gradients.accumulated = True
        return result

    def step(self) -> None:
        """Clips, updates the weights from `.grad`, and clears it."""
        self._require_autodiff("step")
        with self._turn:
            self._cases[Mode.BACKWARD].apply_gradients()

    def _require_autodiff(self, method: str) -> None:
        if not self._config.flags.autodiff:
            raise ValueError(f"{method}() needs gradients, but the autodiff flag is false")

    def run_by_pytorch(self, /, *batch: Any, **kwargs: Any) -> Any:
        """The eager result, with its autograd graph. Buffers and the random generator stay as they were."""
        with self._turn, eager.scratch_buffers(self._config):
            arguments = Batch(batch, kwargs).arguments(self.device, copy=True)
            return eager.forward(self._config, Mode.EVALUATE, arguments)

    def check(self, /, *batch: Any, **kwargs: Any) -> Parity:
        """Compares the results and every gradient with eager PyTorch's. Changes nothing."""
        arguments = Batch(batch, kwargs)
        with self._turn:
            case = self._main.finder.lookup(arguments)
            if isinstance(case, Step):
                return compare(case, arguments).parity
        if case.parity is None:
            raise case.refuse()
        return case.parity

    def explain(self, /, *batch: Any, **kwargs: Any) -> Explanation:
        """Kernels, memory and time of the step, and why anything recompiled or fell back. Changes nothing."""
        with self._turn:
            return explain(self._main, Batch(batch, kwargs))

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        validation: Any = None,
        progress: bool = True,
    ) -> History:
        """Trains for whole epochs over a loader, or over a tuple of tensors with `batch_size`.

        A loader's tuples are arguments and its mappings are keywords. Tensors are shuffled by one
        `torch.randperm` an epoch. `validation`, of either kind, is evaluated after each epoch in eval mode.
        """
        loop = FitLoop(self._main, self._cases[Mode.EVALUATE], self._turn)
        return fit(loop, data, epochs, batch_size, shuffle, validation, progress)

    def export(
        self, path: str | os.PathLike[str], /, *batch: Any, format: str = "onnx", **kwargs: Any
    ) -> None:
        """Writes the whole step as standard ONNX, or with `format="c"` as the source of a library."""
        with self._turn:
            export_step(self._config, self._main.mode, Path(path), Batch(batch, kwargs), format)


_trainers: weakref.WeakSet[Trainer] = weakref.WeakSet()


def _end_all_turns() -> None:
    """In a forked child, where a thread that had a turn no longer exists."""
    for trainer in _trainers:
        trainer._turn = threading.RLock()


os.register_at_fork(after_in_child=_end_all_turns)


def _cases_for(config: Config, mode: Mode, record: Record) -> Cases:
    kind = ReplicatedCases if config.is_replicated and mode.differentiates else Cases
    return kind(config, mode, record)


def _require_optimizers(given: Any) -> None:
    optimizers = given if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(isinstance(x, torch.optim.Optimizer) for x in optimizers):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer instance or a list of them, not {given!r}"
        )
    owners: dict[int, int] = {}
    for position, optimizer in enumerate(optimizers):
        if len(optimizers) > 1 and eager.needs_closure(optimizer):
            raise ValueError(f"{type(optimizer).__name__} needs a closure, so it must be the only optimizer")
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if (first := owners.setdefault(id(parameter), position)) != position:
                raise ValueError(
                    f"optimizers {first} and {position} share a parameter, of shape {tuple(parameter.shape)}"
                )


def _is_one_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, numbers.Real)


def _resolve(device: str | int | torch.device | None) -> torch.device | None:
    if device is None:
        return None
    resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if resolved.type != "cuda":
        return torch.device("cpu") if resolved.type == "cpu" else resolved
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"device {str(resolved)!r} needs a CUDA GPU, but PyTorch finds none on this machine"
        )
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    if index >= torch.cuda.device_count():
        raise RuntimeError(
            f"device 'cuda:{index}' does not exist: there are {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", index)
