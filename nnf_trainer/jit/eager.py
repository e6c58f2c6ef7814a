"""What an eager run needs in order to look like a compiled one, as a fallback or as the reference."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..guards.python.introspection import is_atom
from ..support import trees
from ..support.private.autograd import is_freed


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_enabled else nullcontext()


def detached(result: Any) -> Any:
    """`result` as a program would return it."""
    if isinstance(result, torch.Tensor):
        return result.detach()
    leaves, structure = trees.flatten(result)
    plain = [x.detach() if isinstance(x, torch.Tensor) else x if is_atom(x) else None for x in leaves]
    return trees.unflatten(structure, plain)


def without_used_history(result: Any) -> Any:
    """A step function's result, with each tensor detached that `backward()` could no longer go through."""
    leaves, structure = trees.flatten(result)
    tensors = {id(x): x for x in leaves if isinstance(x, torch.Tensor)}
    used_up = {key: x.detach() for key, x in tensors.items() if any(map(is_freed, history([x])))}
    return trees.unflatten(structure, [used_up.get(id(x), x) for x in leaves]) if used_up else result


def loss_of(result: Any) -> torch.Tensor:
    loss = trees.find_loss(result)
    if not loss.requires_grad:
        raise RuntimeError("the loss does not require grad: it depends on no trainable parameter")
    return loss


def history(tensors: Sequence[torch.Tensor]) -> Iterator[Any]:
    """The nodes of the autograd graph behind `tensors`."""
    stack: list[Any] = [x.grad_fn for x in tensors]
    seen = {None}
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            stack.extend(source for source, _ in node.next_functions)
            yield node
