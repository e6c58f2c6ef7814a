"""`Trainer`: a model, a loss and an optimizer, with each whole step compiled."""

import math
import numbers
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .api import released
from .api.explanation import Explanation, explain
from .api.fitting import FitLoop, History, fit
from .binding.batches import Batch
from .binding.gradients import Gradients
from .binding.optimizers import OneOrMoreOptimizers, Optimizers
from .binding.target import JitOptions, JitTarget
from .codegen_flags import make_optimizer, parse_flags
from .distributed.replicas import ReplicatedAccumulation, ReplicatedStep, refuse_sharding
from .export import export_step
from .jit.fallback import Record
from .jit.function import JitFunction
from .jit.verification.comparison import Parity
from .jit.verification.restoring import Rollback
from .pipeline import ENGINES, backend
from .support.process import Turn
from .training import on_host
from .training.model import ModelAndLoss
from .training.steps import Accumulation, Evaluation, TrainingStep
from .training.update import WeightUpdate, needs_closure

# The attributes that a copy makes anew. Any others are a subclass's, or the user's.
_OWN = {"_optimizers", "_model", "_options", "_gradients", "_record", "_turn"}
_OWN |= {"_train", "_backward", "_update", "_evaluate", "_predict", "_main"}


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
        optimizer: OneOrMoreOptimizers | None = None,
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
        self._assemble(model, loss_func, _resolve(device), JitOptions(flags, engine, strict, verify, folder))
        self.max_grad_norm = max_grad_norm
        modules = self._model.modules()
        if optimizer is None and flags.autodiff:
            if not (parameters := list(modules.parameters())):
                raise ValueError("the model has no parameters to train")
            optimizer = make_optimizer(flags, parameters)
        if optimizer is not None:
            self.optimizer = optimizer
        refuse_sharding(modules, self._optimizers)
        if self._model.device is not None and isinstance(model, nn.Module):
            modules.to(self._model.device)
            on_host.move_moments(self._optimizers)
        self._forget_programs()

    def _assemble(self, model: Any, loss_func: Any, device: torch.device | None, options: JitOptions) -> None:
        self._optimizers, self._options, self._record = Optimizers(), options, Record()
        self._model = ModelAndLoss(model, loss_func, device, self._optimizers)
        self._gradients = Gradients(self._optimizers)
        self._turn = Turn()  # threads that share a Trainer take turns

    def _forget_programs(self) -> None:
        model, record = self._model, self._record
        evaluate = JitTarget("evaluate", model, self._options)
        backward = replace(evaluate, name="backward", gradients=self._gradients)
        train = replace(backward, name="train", updates=True)
        self._evaluate = Evaluation(evaluate, record)
        self._predict = JitFunction(
            JitTarget("predict", replace(model, applies_loss=False), self._options), record
        )
        self._update = WeightUpdate(self._gradients, self._options)
        accumulation = ReplicatedAccumulation if model.is_replicated else Accumulation
        self._backward = accumulation(backward, record, self._update)
        self._train = (ReplicatedStep if model.is_replicated else TrainingStep)(train, record, self._update)
        self._main = self._train if self._options.flags.autodiff else self._evaluate

    def close(self) -> None:
        """Frees the compiled programs, with their device graphs and memory. A later call compiles again.

        It raises any failure that the device has yet to report, and frees them even then.
        """
        with self._turn.lock, ExitStack() as closing:
            closing.callback(self._forget_programs)
            for function in (self._train, self._backward, self._update, self._evaluate, self._predict):
                closing.callback(function.close)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles for itself."""
        stored = released.Config(**vars(self._options), device=self._model.device)
        stored.model, stored.loss_func = self.model, self.loss_func
        stored.optimizer, stored.max_grad_norm = self.optimizer, self.max_grad_norm
        past = self._gradients.accumulated, self._record.compilations, self._record.fallbacks
        others = {name: x for name, x in vars(self).items() if name not in _OWN}
        return others | {"_config": stored, "_past": past, "_norm": self.grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        stored, norm = vars(self).pop("_config"), vars(self).pop("_norm", None)
        # The first release kept these with the arguments.
        past = vars(self).pop("_past", None) or (stored.accumulated, stored.compilations, stored.fallbacks)
        options = JitOptions(stored.flags, stored.engine, stored.strict, stored.verify, stored.workdir)
        self._assemble(stored.model, stored.loss_func, stored.device, options)
        self._optimizers.given, self._optimizers.max_grad_norm = stored.optimizer, stored.max_grad_norm
        self._gradients.accumulated, self._record.compilations, self._record.fallbacks = past
        self._gradients.norm = norm
        self._forget_programs()

    @property
    def model(self) -> Any:
        return self._model.model

    @property
    def loss_func(self) -> Any:
        return self._model.loss_func

    @property
    def device(self) -> torch.device:
        return self._model.current_device()

    @property
    def optimizer(self) -> Any:
        return self._optimizers.given

    @optimizer.setter
    def optimizer(self, optimizer: OneOrMoreOptimizers) -> None:
        _require_optimizers(optimizer)
        self._optimizers.given = optimizer

    @property
    def max_grad_norm(self) -> float | None:
        return self._optimizers.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        if norm is not None and (not isinstance(norm, numbers.Real) or math.isnan(norm) or norm <= 0):
            raise ValueError(f"max_grad_norm must be a positive number or None, not {norm!r}")
        self._optimizers.max_grad_norm = None if norm is None else float(norm)

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's norm before clipping, as `clip_grad_norm_` returns it. None if it did not clip."""
        with self._turn.lock:
            norm = self._gradients.norm
            return None if norm is None or self.max_grad_norm is None else norm.clone()

    def __call__(self, /, *batch: Any, **kwargs: Any) -> Any:
        """Runs one training step, and returns the objective's result, detached."""
        with self._turn.lock:
            return self._main.call(batch, kwargs)

    run_by_nnf = __call__

    def evaluate(self, /, *batch: Any, **kwargs: Any) -> Any:
        """The objective, with no update, in the module's current mode."""
        with self._turn.lock:
            return self._evaluate.call(batch, kwargs)

    def predict(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """The model's output, in the module's current mode."""
        with self._turn.lock:
            return self._predict.call(inputs, kwargs)

    def backward(self, /, *batch: Any, loss_scale: float | torch.Tensor = 1.0, **kwargs: Any) -> Any:
        """Adds `loss_scale` times the gradient to each `.grad`, and returns the unscaled result."""
        self._require_autodiff("backward")
        with self._turn.lock:
            if not _is_one_number(loss_scale):
                with self._backward.preparing():
                    raise ValueError(
                        f"loss_scale must be a number or a tensor with one element, not {loss_scale!r}"
                    )
            result = self._backward.scaled(batch, kwargs, loss_scale)
            self._gradients.accumulated = True
        return result

    def step(self) -> None:
        """Clips, updates the weights from `.grad`, and clears it."""
        self._require_autodiff("step")
        with self._turn.lock:
            self._backward.apply_gradients()

    def _require_autodiff(self, method: str) -> None:
        if not self._options.flags.autodiff:
            raise ValueError(f"{method}() needs gradients, but the autodiff flag is false")

    def run_by_pytorch(self, /, *batch: Any, **kwargs: Any) -> Any:
        """The eager result, with its autograd graph. Buffers and the random generator stay as they were."""
        with self._turn.lock, Rollback() as rollback:
            rollback.keep_generators([self.device])
            rollback.copy_buffers(self._model)
            return self._model.run_eagerly(Batch(batch, kwargs).arguments(self.device, copy=True))

    def check(self, /, *batch: Any, **kwargs: Any) -> Parity:
        """Compares the results and every gradient with eager PyTorch's. Changes nothing."""
        with self._turn.lock:
            return self._main.check(Batch(batch, kwargs))

    def explain(self, /, *batch: Any, **kwargs: Any) -> Explanation:
        """Kernels, memory and time of the step, and why anything recompiled or fell back. Changes nothing."""
        with self._turn.lock:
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
        loop = FitLoop(self._model, self._main, self._evaluate, self._turn.lock)
        return fit(loop, data, epochs, batch_size, shuffle, validation, progress)

    def export(
        self, path: str | os.PathLike[str], /, *batch: Any, format: str = "onnx", **kwargs: Any
    ) -> None:
        """Writes the whole step as standard ONNX, or with `format="c"` as the source of a library."""
        with self._turn.lock:
            export_step(self._main.target, Path(path), Batch(batch, kwargs), format)


def _require_optimizers(given: Any) -> None:
    optimizers = given if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(isinstance(x, torch.optim.Optimizer) for x in optimizers):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer instance or a list of them, not {given!r}"
        )
    owners: dict[int, int] = {}
    for position, optimizer in enumerate(optimizers):
        if len(optimizers) > 1 and needs_closure(optimizer):
            raise ValueError(f"{type(optimizer).__name__} needs a closure, so it must be the only optimizer")
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if (first := owners.setdefault(id(parameter), position)) != position:
                raise ValueError(
                    f"optimizers {first} and {position} share a parameter, of shape {tuple(parameter.shape)}"
                )


def _is_one_number(value: Any) -> bool:
    if isinstance(value, float):  # the other two tests are slow
        return True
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
