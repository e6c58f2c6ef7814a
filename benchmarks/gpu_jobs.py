"""The jobs that are run on a GPU, in eager PyTorch and by each of our three routes."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import nnf_trainer
from nnf_trainer.dynamo import backend

from . import text
from .field import FIELD, MODELS
from .steps import STEPS
from .workloads import WORKLOADS, Workload, entry, sgd

Step = Callable[[], Any]
JOBS = [*WORKLOADS, *FIELD, *text.TEXT, *STEPS]
ROUTES = ("Trainer", "compile", "back end")
SMALL = "small_encoder"  # a job for trying a harness out
DEVICE = "cuda"
_BACK_END = {"backend": backend, "options": {"strict": True}}  # its name works only where we are installed
# Behind torch.compile these run in eager PyTorch: gradients of gradients, and an nn.GRU.
_BEYOND_DYNAMO = ("pinn", "gan", "gru_forecast")


def routes_of(name: str) -> tuple[str, ...]:
    lacking = {"Trainer": name in STEPS, "back end": name in _BEYOND_DYNAMO}
    return tuple(route for route in ROUTES if not lacking.get(route))


def autocast(enabled: bool) -> contextlib.AbstractContextManager:
    return torch.autocast(DEVICE, torch.bfloat16) if enabled else contextlib.nullcontext()


def _small_encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    return nn.Sequential(nn.Embedding(11, 16), layer, nn.Flatten(), nn.Linear(4 * 16, 3))


def _tokens() -> tuple[Tensor, Tensor]:
    return torch.randint(11, (2, 4)), torch.randint(3, (2,))


def workload(name: str) -> Workload:
    if name == SMALL:
        return entry(_small_encoder, nn.functional.cross_entropy, sgd(0.01), _tokens)(DEVICE)
    if name in MODELS:
        return MODELS[name](DEVICE)
    job = text.typical(name)
    return Workload(job.model.to(DEVICE), None, job.optimizer, tuple(x.to(DEVICE) for x in job.batch))


def loss_of(job: Workload) -> Callable[..., Tensor]:
    if job.loss is None:
        return job.model
    return lambda *batch: job.loss(job.model(*batch[:-1]), batch[-1])


def training_step(loss: Callable[..., Tensor], optimizer: torch.optim.Optimizer, halved: bool) -> Callable:
    def step(*batch: Tensor) -> Tensor:
        with autocast(halved):
            value = loss(*batch)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


def whole_step(name: str, halved: bool, compiling: Mapping[str, Any] | None = None) -> tuple[Callable, tuple]:
    """One of STEPS and its batch. `compiling` has the arguments of torch.compile for each of its networks."""
    with torch.device(DEVICE):
        step, draw, owners = STEPS[name]()
    batch = tuple(x.to(DEVICE) for x in draw())
    modules = [x for owner in owners if isinstance(owner, nn.Module) for x in _networks(owner)]
    for module in modules if compiling is not None else ():
        module.forward = torch.compile(module.forward, **compiling)  # as `.compile` skips it on 2.11

    def in_half_precision(*batch: Tensor) -> Any:
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):  # as weights change inside
            return step(*batch)

    return in_half_precision if halved else step, batch


def _networks(owner: nn.Module) -> list[nn.Module]:
    return list(owner) if isinstance(owner, nn.ModuleList) else [owner]


def step_of(job: Workload, route: str, halved: bool, verify: bool = True) -> Step:
    """`route` is one of ROUTES, or "eager"."""
    loss = torch.compile(loss_of(job), **_BACK_END) if route == "back end" else loss_of(job)
    step = training_step(loss, job.optimizer, halved)
    if route == "compile":
        step = nnf_trainer.compile(step, strict=True, verify=verify)
    elif route == "Trainer":
        trainer = nnf_trainer.Trainer(
            job.model, job.loss, optimizer=job.optimizer, strict=True, verify=verify
        )
        step = torch.autocast(DEVICE, torch.bfloat16)(trainer.__call__) if halved else trainer
    return lambda: step(*job.batch)


def prepared(name: str, route: str, halved: bool = False, verify: bool = True) -> Step:
    """A function that takes one step of a new job."""
    if name not in STEPS:
        return step_of(workload(name), route, halved, verify)
    step, batch = whole_step(name, halved, _BACK_END if route == "back end" else None)
    step = nnf_trainer.compile(step, strict=True, verify=verify) if route == "compile" else step
    return lambda: step(*batch)
