"""The insides of modules and optimizers, and Dynamo's quick checks of Python objects."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .dispatch import dispatch_modes
from .lookup import lookup, require

_GUARDS = "torch._C._dynamo.guards"
TensorGuards: Any = lookup(f"{_GUARDS}.TensorGuards")
GlobalStateGuard: Any = lookup(f"{_GUARDS}.GlobalStateGuard")
_storage_use_count = lookup("torch._C._storage_Use_Count")
require("torch.Tensor", "_use_count")
dict_version = lookup(f"{_GUARDS}.dict_version")
function_mode_count = lookup("torch._C._len_torch_function_stack")
dispatch_mode_count = lookup("torch._C._len_torch_dispatch_stack")
_function_modes = lookup("torch.overrides._get_current_function_mode_stack")

# Keys of a module's `__dict__`.
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_HOOK_OPTIONS = ("_forward_hooks_always_called", "_forward_hooks_with_kwargs")
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
# Globals of `torch.nn.modules.module`.
GLOBAL_MODULE_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)
require("torch.nn.modules.module", *GLOBAL_MODULE_HOOKS)
MODULE_CALL = lookup("torch.nn.Module._call_impl.__code__")  # in whose frame every module's forward runs

_GLOBAL_STEP_HOOKS = [
    lookup("torch.optim.optimizer:_global_optimizer_pre_hooks"),
    lookup("torch.optim.optimizer:_global_optimizer_post_hooks"),
]
copy_each = lookup("torch._foreach_copy_")  # one launch, if all the tensors are dense and of one dtype

zero_all = lookup("torch._foreach_zero_")

if torch.backends.cuda.is_built():
    clear_cublas_workspaces = lookup("torch._C._cuda_clearCublasWorkspaces")


class LookingMode(torch.overrides.TorchFunctionMode):
    """A mode that changes no call, and so does not count as active."""


def active_modes() -> list[Any]:
    return [x for x in (*_function_modes(), *dispatch_modes()) if not isinstance(x, LookingMode)]


def storage_users(tensor: torch.Tensor) -> int:
    """A count that rises with each further tensor over this one's memory."""
    return _storage_use_count(tensor.untyped_storage()._cdata)


def storage_counter(tensor: torch.Tensor) -> Callable[[], int]:
    """A quick `storage_users` for the memory that the tensor has now, which this keeps alive."""
    storage = tensor.untyped_storage()
    counter: Any = functools.partial(_storage_use_count, storage._cdata)
    counter.storage = storage
    return counter


# A count that rises with each reference to this very tensor from C++, such as a `.grad` is.
tensor_users = lookup("torch.Tensor._use_count")


def first_parameter(module: torch.nn.Module) -> torch.Tensor | None:
    """What `next(module.parameters())` gives, in a tenth of the time."""
    for parameter in module._parameters.values():
        if parameter is not None:
            return parameter
    for child in module._modules.values():
        if child is not None and (found := first_parameter(child)) is not None:
            return found
    return None


def pass_for_parameter(tensor: Any) -> None:
    """Makes `isinstance(tensor, Parameter)` true."""
    tensor._is_param = True


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    """The tables of the hooks that run around the optimizer's `step`."""
    return [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks, *_GLOBAL_STEP_HOOKS]


def mark_stepped(optimizer: Any) -> None:
    """Tells schedulers that the optimizer has stepped. They warn if they come first."""
    optimizer._opt_called = True
