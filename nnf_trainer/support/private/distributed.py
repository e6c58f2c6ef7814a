"""Process groups, and the insides of `DistributedDataParallel`."""

from typing import Any

import torch

from .lookup import lookup, require

if torch.distributed.is_available():
    group_named = lookup("torch.distributed.distributed_c10d._resolve_process_group")
    require("torch.distributed.ProcessGroup", "_get_sequence_number_for_group")

# The methods between which a wrapper's `forward` calls its module.
BEFORE_FORWARD, AFTER_FORWARD = "_pre_forward", "_post_forward"
require("torch.nn.parallel.DistributedDataParallel", BEFORE_FORWARD, AFTER_FORWARD)

_WRAPPER_ATTRIBUTES = (
    *("_module_parameters", "_sync_buffers", "_get_ddp_logging_data"),
    *("_comm_hooks", "_delay_all_reduce_params", "_join_config"),
)


def calls_made(group: str) -> int:
    """How many collectives this rank has begun in the group of that name."""
    return group_named(group)._get_sequence_number_for_group()


def missing_from(wrapper: Any) -> list[str]:
    """Those of the attributes that we read which this wrapper lacks."""
    return [f"DistributedDataParallel.{name}" for name in _WRAPPER_ATTRIBUTES if not hasattr(wrapper, name)]


def reduced_parameters(wrapper: Any) -> list[torch.Tensor]:
    return wrapper._module_parameters


def synchronized_buffers(wrapper: Any) -> list[torch.Tensor]:
    named = wrapper.module.named_buffers() if wrapper.broadcast_buffers else ()
    return [buffer for name, buffer in named if name not in wrapper.parameters_to_ignore]


def broadcast_buffers(wrapper: Any) -> None:
    wrapper._sync_buffers()


def has_builtin_hook(wrapper: Any) -> bool:
    """Whether a communication hook was registered in C++. This is too slow to ask at each step."""
    return bool(wrapper._get_ddp_logging_data().get("comm_hook"))


def options_in_use(wrapper: Any) -> list[str]:
    """The features that change how the wrapper would average gradients."""
    options = {
        "a communication hook": wrapper._comm_hooks or hasattr(wrapper, "buffer_hook"),
        "its own mixed precision": wrapper.mixed_precision,
        "delayed all-reduces": wrapper._delay_all_reduce_params,
        "join()": wrapper._join_config.enable,
    }
    return [name for name, used in options.items() if used]
