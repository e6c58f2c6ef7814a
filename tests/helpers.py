"""Trains a model through a Trainer beside an eager copy of it."""

import copy
import itertools

import torch
from torch import nn

from nnf_trainer import Trainer
from nnf_trainer.export import same_draws
from nnf_trainer.support.trees import find_loss, tensors_in


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def mlp(*widths):
    widths = widths or (5, 7, 3)
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def labelled(rows=4, features=5, classes=3):
    return torch.randn(rows, features), torch.randint(classes, (rows,))


def compilations(trainer):
    return len(trainer._record.compilations)


def training_state(model, optimizer):
    """A copy of the weights, the buffers and the optimizer's state."""
    return copy.deepcopy({"model": dict(model.state_dict()), "optimizer": optimizer.state_dict()["state"]})


class Twins:
    """`model`, trained by a strict Trainer, and `twin`, a copy trained by eager PyTorch.

    `optimizer` makes one from parameters. Other keywords go to the Trainer.
    """

    def __init__(self, model, loss_func=None, optimizer=sgd, *, rtol=1e-4, atol=1e-5, **options):
        self.model, self.loss_func = model, loss_func
        self.twin, self.twin_loss_func = copy.deepcopy((model, loss_func))
        if device := options.get("device"):
            self._modules(self.twin, self.twin_loss_func).to(device)
        self.optimizer = optimizer(list(self._modules(model, loss_func).parameters()))
        self.twin_optimizer = optimizer(list(self._modules(self.twin, self.twin_loss_func).parameters()))
        self.trainer = Trainer(model, loss_func, optimizer=self.optimizer, **{"strict": True, **options})
        self.tolerance = {"rtol": rtol, "atol": atol, "equal_nan": True, "check_device": False}

    @staticmethod
    def _modules(*parts):
        return nn.ModuleList(x for x in parts if isinstance(x, nn.Module))

    def both(self, change):
        """Calls `change(model, optimizer)` on each side."""
        return change(self.model, self.optimizer), change(self.twin, self.twin_optimizer)

    def eager_step(self, *batch, **kwargs):
        def moved(x):
            return x.to(self.trainer.device) if isinstance(x, torch.Tensor) else x

        batch, kwargs = [moved(x) for x in batch], {key: moved(x) for key, x in kwargs.items()}
        self.twin_optimizer.zero_grad()
        if self.twin_loss_func is None:
            result = self.twin(*batch, **kwargs)
        else:
            result = self.twin_loss_func(self.twin(*batch[:-1], **kwargs), batch[-1])
        find_loss(result).backward()
        if self.trainer.max_grad_norm is not None:
            parameters = [p for group in self.twin_optimizer.param_groups for p in group["params"]]
            nn.utils.clip_grad_norm_(parameters, self.trainer.max_grad_norm)
        self.twin_optimizer.step()
        return result

    def step(self, *batch, **kwargs):
        """One step on each side. Compares results, weights, buffers and optimizer state."""
        result = self.trainer(*batch, **kwargs)
        expected = self.eager_step(*batch, **kwargs)
        torch.testing.assert_close(
            tensors_in(result), [x.detach() for x in tensors_in(expected)], **self.tolerance
        )
        self.assert_same_state()
        return result

    def train(self, *batch, steps=3, **kwargs):
        for _ in range(steps):
            self.step(*batch, **kwargs)
        return self

    def assert_same_state(self):
        torch.testing.assert_close(*self.both(training_state), **self.tolerance)


class SeededTwins(Twins):
    """The eager twin draws the random numbers that the compiled step drew."""

    def step(self, *batch, **kwargs):
        self.generator_state = torch.get_rng_state()
        return super().step(*batch, **kwargs)

    def eager_step(self, *batch, **kwargs):
        generator = torch.Generator().set_state(self.generator_state)
        with same_draws(torch.zeros(2, dtype=torch.int32).random_(generator=generator)):
            return super().eager_step(*batch, **kwargs)
