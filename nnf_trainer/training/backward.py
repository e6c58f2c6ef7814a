"""The backward pass of a step that runs in eager PyTorch. It reaches the same tensors as a program's does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..binding.batches import Batch
from ..binding.optimizers import Optimizers
from ..jit.eager import history, without_autocast
from ..support.private.autograd import clock, made_at

_STEPS_BETWEEN_WALKS = 12


def backward(loss: torch.Tensor, receivers: Sequence[torch.Tensor], batch: Batch, start: int | None) -> bool:
    """Adds the gradient of `loss` to `receivers`, and to the leaves behind the batch and older tensors.

    `start` is autograd's clock from before the objective ran. Says whether the loss has other leaves.
    """
    nodes, given = list(history([loss])), batch.requiring_grad()
    older = [] if start is None else _made_outside(nodes, range(start, clock()))
    behind = [*(source for node in older for source, _ in node.next_functions), *history(given)]
    wanted = {id(x): x for x in (*receivers, *(x for x in given if x.is_leaf), *_leaves_among(behind))}
    has_others = not all(id(leaf) in wanted for leaf in _leaves_among(nodes))
    # Reentrant checkpointing refuses `inputs`, and hides the leaves that it reaches.
    is_reentrant = any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes)
    with without_autocast(loss.device):
        if is_reentrant or not (has_others or loss.is_leaf):
            loss.backward()
        elif wanted:
            loss.backward(inputs=[x for x in wanted.values() if not nn.parameter.is_lazy(x)])
    return has_others


def _made_outside(nodes: Sequence[Any], times: range) -> list[Any]:
    return [node for node in nodes if not hasattr(node, "variable") and made_at(node) not in times]


def _leaves_among(nodes: Sequence[Any]) -> list[torch.Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]


class EagerBackward:
    """Calls `backward` for one step after another, without walking autograd's graph each time.

    While the graph has had no other leaves, a plain `loss.backward()` does the same. If one turns up between
    two walks, it gets a gradient, as it would in the user's own loop.
    """

    def __init__(self, optimizers: Optimizers, has_clock: bool) -> None:
        self._optimizers, self._has_clock = optimizers, has_clock
        self._plain_steps_left = 0

    def now(self) -> int | None:
        """Autograd's clock, if this torch lets us read it."""
        return clock() if self._has_clock else None

    def __call__(self, loss: torch.Tensor, batch: Batch, start: int | None) -> None:
        if self._plain_steps_left:
            self._plain_steps_left -= 1
            with without_autocast(loss.device):
                loss.backward()
        else:
            has_others = backward(loss, self._optimizers.trained(), batch, start)
            self._plain_steps_left = 0 if has_others else _STEPS_BETWEEN_WALKS
