"""What autograd's engine is doing in the backward pass that is running, and whether forward mode is on."""

import torch
from torch.autograd import forward_ad

from .lookup import lookup, require

backward_pass_id = lookup("torch._C._current_graph_task_id")
will_reach = lookup("torch._C._will_engine_execute_node")  # true also if it only takes the node's cotangent
# False in `autograd.grad` and `backward(inputs=...)`, which run only a part of the graph.
runs_whole_graph = lookup("torch.autograd._is_checkpoint_valid")
_is_legacy_batched = lookup("torch._C._functorch.is_legacy_batchedtensor")
_is_wrapped = lookup("torch._C._functorch.is_functorch_wrapped_tensor")
require("torch.autograd.forward_ad", "_current_level")


def is_in_backward_pass() -> bool:
    return backward_pass_id() != -1


def is_in_forward_mode() -> bool:
    """Whether a tensor may have a tangent, as inside `dual_level`."""
    return forward_ad._current_level >= 0


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether `vmap` or another of torch's transforms has wrapped it, so that it has no memory of its own."""
    return _is_legacy_batched(tensor) or _is_wrapped(tensor)
