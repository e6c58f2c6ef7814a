"""Ways to train a workload. Each gives a function that runs one step and returns its loss."""

import functools
import importlib.metadata
import math
from collections.abc import Callable, Mapping

import torch

import nnf_trainer
from nnf_trainer import Trainer

from .timing import Step
from .torch_steps import eager, eager_fused, our_backend, torch_compile
from .workloads import Workload

Contender = Callable[[Workload], Step | None]  # None where it does not apply
OURS, WHOLE, BACKEND = "Trainer", "nnf_trainer.compile", 'backend="nnf"'


def installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))


def ours(w: Workload) -> Step:
    return functools.partial(Trainer(w.model, w.loss, optimizer=w.optimizer, strict=True), *w.batch)


def whole_step(w: Workload) -> Step:
    return nnf_trainer.compile(eager(w), strict=True)


def onnxruntime(w: Workload) -> Step | None:
    if not installed("onnxruntime-training"):
        return None
    from .onnxruntime_step import training_step

    return training_step(w)


def jax(w: Workload) -> Step | None:
    if not installed("jax"):
        return None
    from .jax_models import jitted_step

    return jitted_step(w)


AGAINST_EAGER: Mapping[str, Contender] = {"eager": eager, "eager, fused": eager_fused, OURS: ours}
ALL: Mapping[str, Contender] = {
    **AGAINST_EAGER,
    BACKEND: our_backend,
    "torch.compile": torch_compile,
    "JAX": jax,
    "ONNX Runtime": onnxruntime,
}
# JAX and ONNX Runtime get the dense and recurrent models. torch.compile fails on `pinn`'s second derivatives,
# and unrolls the two long Python loops, which takes it many minutes.
_FOR_EVERY_PEER = ("mlp_b5", "mlp_b256", "rnn", "lstm_small", "tabular_adam")
_NOT_FOR_TORCH_COMPILE = ("pinn", "neural_ode", "selective_scan")


def peers_for(name: str) -> Mapping[str, Contender]:
    if name in _FOR_EVERY_PEER:
        return ALL
    if name in _NOT_FOR_TORCH_COMPILE:
        return AGAINST_EAGER if name == "pinn" else {**AGAINST_EAGER, BACKEND: our_backend}
    return {**AGAINST_EAGER, BACKEND: our_backend, "torch.compile": torch_compile}


def prepared(
    build: Callable[[], Workload], contenders: Mapping[str, Contender], tolerance: float = 5e-3
) -> dict[str, Step]:
    """Each contender's step, once its first losses have been seen to agree with eager's."""
    steps, expected = {}, None
    torch.compiler.reset()
    for name, contender in contenders.items():
        if (step := contender(build())) is None:
            continue
        losses = [float(step()) for _ in range(3)]
        expected = expected or losses
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(losses, expected)):
            raise AssertionError(f"{name} gave the losses {losses}, and eager {expected}")
        steps[name] = step
    return steps
