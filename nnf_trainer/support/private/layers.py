"""The fused kernels of torch's attention modules, tensor subclasses, and the hooks of lazy modules."""

from collections.abc import Callable
from typing import Any

import torch

from .dispatch import NO_TORCH_FUNCTION
from .lookup import lookup

MULTI_HEAD_ATTENTION = lookup("torch._native_multi_head_attention")
ENCODER_LAYER = lookup("torch._transformer_encoder_layer_fwd")
NESTED_FROM_MASK = lookup("torch._nested_tensor_from_mask")
IS_LEFT_ALIGNED = lookup("torch._nested_tensor_from_mask_left_aligned")
are_subclasses_heeded = lookup("torch._C._is_torch_function_enabled")  # not while one's own override runs


def overrides_functions(x: Any) -> bool:
    """What `has_torch_function` says of `x` when no mode is active."""
    override = getattr(x, "__torch_function__", NO_TORCH_FUNCTION)
    return type(x) is not torch.Tensor and override is not NO_TORCH_FUNCTION


def own_pre_hooks(module: torch.nn.Module) -> list[tuple[Callable[..., Any], bool]]:
    """Those that are the module's own methods, and whether each takes keywords."""
    hooks, with_keywords = module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
    return [(x, key in with_keywords) for key, x in hooks.items() if getattr(x, "__self__", None) is module]


def awaits_first_call(module: torch.nn.Module) -> bool:
    """Whether a `LazyModuleMixin` has yet to become an ordinary module, even if its weights were loaded."""
    return "_initialize_hook" in vars(module)
