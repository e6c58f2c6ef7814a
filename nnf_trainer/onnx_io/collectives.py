"""The functions of `torch.distributed` that an objective may call, each as an `Exchange`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .data_parallel import wrappers_bypassed
from .exchange import Exchange, is_alone, without_other_ranks

__all__ = ["Exchange", "alone", "is_alone", "is_collective", "run"]

_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")


class _Finished:
    """What an asynchronous collective returns. Ours has finished by then."""

    def wait(self, timeout: Any = None) -> bool:
        return True

    is_completed = wait


def _all_reduce(group: Any, tensor: Tensor, op: Any, **_: Any) -> tuple[Exchange, Tensor, Any]:
    kind = next((name for name in _REDUCTIONS if op == getattr(dist.ReduceOp, name)), "")
    return Exchange(kind, group.group_name), tensor, tensor


def _broadcast(
    group: Any, tensor: Tensor, src: Any, group_src: Any, **_: Any
) -> tuple[Exchange, Tensor, Any]:
    source = dist.get_group_rank(group, src) if group_src is None else group_src
    return Exchange("broadcast", group.group_name, source), tensor, tensor


def _all_gather(group: Any, results: Any, tensor: Tensor) -> tuple[Exchange, Tensor, Any]:
    return Exchange("gather", group.group_name), tensor, results


# By name. Each gives the exchange, the tensor that is sent, and the tensor or list that takes the result.
_COLLECTIVES: dict[str, Callable[..., tuple[Exchange, Tensor, Any]]] = {
    "all_reduce": _all_reduce,
    "broadcast": _broadcast,
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_single"), _all_gather),
}


def is_collective(function: Any) -> bool:
    module = getattr(function, "__module__", None)
    return module == "torch.distributed.distributed_c10d" and function.__name__ in _COLLECTIVES


def run(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    exchange: Callable[[Exchange, Tensor], Tensor],
) -> Any:
    """Runs a collective through `exchange`, and writes the result in place, unseen by autograd."""
    options = dict(kwargs)
    group, asynchronous = options.pop("group", None) or dist.group.WORLD, options.pop("async_op", False)
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        return None
    plan, sent, targets = _COLLECTIVES[function.__name__](group, *args, **options)
    if not plan.kind:  # a reduction that we do not know
        return function(*args, **kwargs)
    with torch.no_grad():
        received = exchange(plan, sent)
        deliveries = [(targets, received)] if isinstance(targets, Tensor) else zip(targets, received)
        for target, part in deliveries:
            target.data.copy_(part.reshape(target.shape))
    return _Finished() if asynchronous else None


class _Alone(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(function):
            return run(function, args, kwargs, lambda exchange, tensor: exchange(tensor)[0])
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Inside, eager and compiled collectives need no other rank: each gets back what it sent."""
    with without_other_ranks(), wrappers_bypassed(), _Alone():
        yield
