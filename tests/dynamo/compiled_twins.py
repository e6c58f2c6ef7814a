"""Runs the same code through the torch.compile back end and in eager PyTorch."""

import copy
import warnings

import pytest
import torch

from nnf_trainer import FallbackWarning
from nnf_trainer.dynamo import backend, dispatching
from nnf_trainer.dynamo.compiled_piece import CompiledPiece
from nnf_trainer.support.trees import tensors_in


def compiled(function, strict=True, **arguments):
    return torch.compile(function, backend=backend, options={"strict": strict}, **arguments)


def weighted_sum(results):
    """A loss whose cotangents are random, and the same each time."""
    generator = torch.Generator().manual_seed(1)
    tensors = [x for x in tensors_in(results) if x.requires_grad]
    return sum((x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in tensors)


def train_once(call, *args):
    results = call(*args)
    weighted_sum(results).backward()
    return results


def assert_alike(function, *args, job=train_once, rtol=1e-4, atol=1e-5, **arguments):
    """Runs `job(function, *args)` on copies, compiled and not, and compares what it returns or changes."""

    def outcome(wrap):
        own_function, own_args = copy.deepcopy((function, args))
        results = tensors_in(job(wrap(own_function), *own_args))
        state = tensors_in(own_args)
        if isinstance(function, torch.nn.Module):
            state += [*own_function.parameters(), *own_function.buffers()]
        return {
            "results": results,
            "requires_grad": [x.requires_grad for x in results],
            "state": state,
            "gradients": [x.grad for x in state if x.is_leaf],
        }

    ours, expected = outcome(lambda f: compiled(f, **arguments)), outcome(lambda f: f)
    torch.testing.assert_close(ours, expected, rtol=rtol, atol=atol, equal_nan=True)
    return ours["results"], expected["results"]


@pytest.fixture(autouse=True)
def specializations(monkeypatch):
    """Those that the test compiles, from an empty Dynamo. Any warning of a fallback must be expected."""
    made = []

    def making(*arguments):
        made.append(CompiledPiece(*arguments))
        return made[-1]

    torch.compiler.reset()
    monkeypatch.setattr(dispatching, "CompiledPiece", making)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        yield made
