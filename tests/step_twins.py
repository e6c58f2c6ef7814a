"""Calls a compiled step function beside the plain one, each with a world of its own."""

import copy
import types

import pytest
import torch
from helpers import mlp
from torch import nn

from nnf_trainer.api.compiling import CompiledFunction
from nnf_trainer.binding.target import JitOptions
from nnf_trainer.codegen_flags import parse_flags


def world():
    """What most steps need. Whatever a test adds to it is compared too."""
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
    return types.SimpleNamespace(model=model, optimizer=optimizer, log=[])


def observed(value):
    """All that a caller could find in it, as dicts, lists, tensors and plain values."""
    if isinstance(value, torch.Tensor):
        flags = [value.requires_grad, observed(value.grad)] if value.is_leaf else [True]
        return [value.detach().to_dense(), value.is_sparse, *flags]
    if isinstance(value, nn.Module):
        return observed([value.state_dict(keep_vars=True), [x.training for x in value.modules()]])
    if hasattr(value, "state_dict"):
        return observed(value.state_dict())
    if isinstance(value, dict | types.SimpleNamespace):
        return {key: observed(x) for key, x in (value if isinstance(value, dict) else vars(value)).items()}
    return list(map(observed, value)) if isinstance(value, list | tuple) else value


def assert_alike(actual, expected, path="", **tolerance):
    if isinstance(expected, dict | list):
        assert type(actual) is type(expected) and len(actual) == len(expected), path
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(actual[key], expected[key], f"{path}[{key!r}]", **tolerance)
    elif isinstance(expected, torch.Tensor | float):
        assert isinstance(actual, torch.Tensor) == isinstance(expected, torch.Tensor), path
        torch.testing.assert_close(
            actual, expected, equal_nan=True, msg=lambda x: f"{path}: {x}", **tolerance
        )
    else:
        assert type(actual) is type(expected) and actual == expected, path


def _without_history(result):
    if isinstance(result, torch.Tensor):
        return result.detach()
    if isinstance(result, dict):
        return {key: _without_history(x) for key, x in result.items()}
    return list(map(_without_history, result)) if isinstance(result, list | tuple) else result


class StepTwins:
    """`build` takes a world, and returns a step function that works on it."""

    def __init__(self, build, *, engine="reference", strict=True, rtol=2e-4, atol=2e-5):
        self.ours, self.theirs, self.tolerance = None, None, {"rtol": rtol, "atol": atol}
        self.plain = build(theirs := world())
        self.compiled = CompiledFunction(
            build(ours := world()), JitOptions(parse_flags(None), engine, strict)
        )
        self.ours, self.theirs = ours, theirs

    def both(self, change):
        return change(self.ours), change(self.theirs)

    def call(self, *args):
        """Compares the results, the worlds, and what became of the arguments."""
        copies = copy.deepcopy(args)
        result, expected = self.compiled(*args), self.plain(*copies)
        self.assert_same([_without_history(result), args], [_without_history(expected), copies])
        return result

    def fail(self, *args):
        """Both raise the same error, and leave the same behind."""
        with pytest.raises(Exception) as expected:
            self.plain(*copy.deepcopy(args))
        with pytest.raises(expected.type) as raised:
            self.compiled(*args)
        assert str(raised.value).split("version")[0] == str(expected.value).split("version")[0]
        self.assert_same()

    def assert_same(self, ours=None, theirs=None):
        assert_alike(observed([ours, self.ours]), observed([theirs, self.theirs]), **self.tolerance)

    def train(self, draw, calls=6):
        for _ in range(calls):
            self.call(*draw())
        return self

    @property
    def runs(self):
        """How many calls a program has served."""
        return sum(x.runs for step in self.compiled._steps for x in step.programs())

    @property
    def compilations(self):
        return self.compiled._record.compilations
