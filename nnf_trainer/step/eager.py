"""The same step in eager PyTorch: the fallback, and the reference for verification."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ..binding.batches import Batch, history
from ..binding.config import Config, Mode
from ..binding.gradients import Gradients
from ..binding.wrappers import unwrapped
from ..guards.python.introspection import is_atom
from ..guards.retrace import Arguments
from ..guards.watch import Watch
from ..support import trees
from ..support.private.autograd import clock, made_at
from ..support.private.objects import buffers_of
from . import on_host

_STEPS_BETWEEN_WALKS = 12


def forward(config: Config, mode: Mode, arguments: Arguments) -> Any:
    torch.clear_autocast_cache()  # it may hold weights from before an update
    with on_host.lengths(config):
        return config.compute(mode, *arguments[0], **arguments[1])


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return (
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else nullcontext()
    )


def same_generators(device: torch.device) -> AbstractContextManager[Any]:
    """Afterwards torch's random generators are as before."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def detached(result: Any) -> Any:
    """`result` as a compiled step would return it."""
    if isinstance(result, torch.Tensor):
        return result.detach()
    leaves, structure = trees.flatten(result)
    plain = [x.detach() if isinstance(x, torch.Tensor) else x if is_atom(x) else None for x in leaves]
    return trees.unflatten(structure, plain)


def loss_of(result: Any) -> torch.Tensor:
    loss = trees.find_loss(result)
    if not loss.requires_grad:
        raise RuntimeError("the loss does not require grad: it depends on no trainable parameter")
    return loss


def backward(loss: torch.Tensor, receivers: Sequence[torch.Tensor], batch: Batch, start: int | None) -> bool:
    """Adds the gradient of `loss` to `receivers`, and lets it out through the batch and older histories.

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


class Differentiator:
    """Calls `backward` for one step after another, without walking autograd's graph each time.

    While the graph has had no other leaves, a plain `loss.backward()` does the same. If one turns up between
    two walks, it gets a gradient, as it would in the user's own loop.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._plain_steps_left = config, 0
        self._has_clock = config.unsupported_torch() is None

    def now(self) -> int | None:
        """Autograd's clock, if this torch lets us read it."""
        return clock() if self._has_clock else None

    def __call__(self, loss: torch.Tensor, batch: Batch, start: int | None) -> None:
        if self._plain_steps_left:
            self._plain_steps_left -= 1
            with without_autocast(loss.device):
                loss.backward()
        else:
            has_others = backward(loss, self._config.trained(), batch, start)
            self._plain_steps_left = 0 if has_others else _STEPS_BETWEEN_WALKS


def update(config: Config, gradients: Gradients) -> None:
    """Clips, and updates from `.grad`."""
    parameters = config.optimizers[0].param_groups[0]["params"]
    device = parameters[0].device if parameters else config.current_device()
    if device.type == "cuda":
        on_host.return_counters(config)
    with without_autocast(device):
        gradients.clip()
        for optimizer in config.optimizers:
            optimizer.step()


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer computes gradients when it wants them, as L-BFGS does."""
    return _requires_closure(type(unwrapped(optimizer)).step)


@functools.lru_cache
def _requires_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


@contextmanager
def scratch_buffers(config: Config) -> Iterator[None]:
    """Inside, modules have copies of their buffers. Afterwards the random generators are as before."""
    originals: list[tuple[dict[str, Any], dict[str, Any]]] = []
    copies: dict[int, torch.Tensor] = {}

    def swap(module: nn.Module) -> None:
        buffers = buffers_of(module)
        if buffers:
            originals.append((buffers, dict(buffers)))
        for name, buffer in buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                buffers[name] = copies.setdefault(id(buffer), buffer.clone())

    device = config.current_device()
    with ExitStack() as stack:
        stack.enter_context(same_generators(device))
        stack.callback(lambda: [buffers.update(before) for buffers, before in originals])
        if isinstance(config.model, nn.Module):
            for module in config.modules().modules():
                swap(module)
        else:  # only running a callable shows which modules it uses
            stack.enter_context(Watch(config.roots, on_module=swap, undoable=False))
        yield
