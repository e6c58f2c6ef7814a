"""Compares how the ranks' updates went, where an optimizer ran outside the program, and makes them equal."""

import enum
from typing import Any

import torch
import torch.distributed as dist

from ..binding.optimizers import Optimizers
from ..frontend.tracing.captures import in_memory_order
from ..support import trees
from ..support.private.distributed import reduced_parameters


class UpdateKind(enum.IntEnum):
    """How a rank updated its weights, from the best to the worst. The first two may round differently."""

    COMPILED = 0
    EAGER = 1
    FAILED = 2


def reconcile(wrapper: Any, optimizers: Optimizers, update: UpdateKind) -> None:
    """Every rank calls it. Unless all did the same, each takes the weights and the state of the best one."""
    group = wrapper.process_group
    updates = torch.zeros(group.size(), dtype=torch.int32, device=optimizers.parameters()[0].device)
    updates[group.rank()] = int(update)
    dist.all_reduce(updates, group=group)
    everyones = updates.tolist()
    if min(everyones) == max(everyones) != UpdateKind.FAILED:
        return
    source = everyones.index(min(everyones))
    _copy_from(source, wrapper, optimizers)
    if update is not UpdateKind.FAILED and UpdateKind.FAILED in everyones:
        raise RuntimeError(
            f"the update failed on rank {everyones.index(UpdateKind.FAILED)}, "
            f"so every rank now has the weights and the optimizer state that rank {source} reached"
        )


def _copy_from(source: int, wrapper: Any, optimizers: Optimizers) -> None:
    """A weight that the wrapper does not average is each rank's own, and stays."""
    group, trained = wrapper.process_group, set(map(id, optimizers.trained()))
    weights = [x for x in reduced_parameters(wrapper) if id(x) in trained]
    for weight in weights:
        received = in_memory_order(weight.detach()).contiguous()
        dist.broadcast(received, group=group, group_src=source)
        in_memory_order(weight.detach()).copy_(received)
    # A rank that failed may have no state yet, so the structure is sent too.
    owners = {id(x): optimizer for optimizer, members in optimizers.groups() for x in members["params"]}
    sent: list[Any] = [
        [owners[id(x)].state.get(x) for x in weights],
        [_numbers_in(members) for _, members in optimizers.groups()],
    ]
    dist.broadcast_object_list(sent, group=group, group_src=source)
    if group.rank() == source:
        return
    for weight, state in zip(weights, sent[0]):
        owners[id(weight)].state.pop(weight, None)
        if state:
            owners[id(weight)].state[weight] = _on(weight.device, state)
    for (_, members), numbers in zip(optimizers.groups(), sent[1]):
        members.update(numbers)


def _numbers_in(options: dict[str, Any]) -> dict[str, Any]:
    """Some optimizers keep running numbers among a group's options."""
    return {key: x for key, x in options.items() if isinstance(x, int | float)}


def _on(device: torch.device, state: Any) -> Any:
    """Step counts that were on the host stay there."""
    leaves, structure = trees.flatten(state)
    moved = [x.to(device) if isinstance(x, torch.Tensor) and not x.is_cpu else x for x in leaves]
    return trees.unflatten(structure, moved)
