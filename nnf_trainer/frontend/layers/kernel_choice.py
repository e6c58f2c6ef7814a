"""Finds out whether torch gives an attention to one of its fused kernels."""

from typing import Any

from ...support.private.dispatch import OpOverload, TorchDispatchMode


class KernelChoice(TorchDispatchMode):
    """Watches a call of `scaled_dot_product_attention`, whose choice depends on strides, flags and more."""

    fused = False

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.fused |= "attention" in str(op)
        return op(*args, **kwargs or {})
