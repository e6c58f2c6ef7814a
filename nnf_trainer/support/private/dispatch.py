"""Operators, modes and fake tensors."""

import functools
from typing import Any

import torch

from ..profile_hooks import Unobserved
from .lookup import lookup, require

OpOverload: Any = lookup("torch._ops.OpOverload")
TorchDispatchMode: Any = lookup("torch.utils._python_dispatch.TorchDispatchMode")
without_dispatch_modes = lookup("torch.utils._python_dispatch._disable_current_modes")
without_dispatch = lookup("torch._C._DisableTorchDispatch")
without_function_modes = lookup("torch._C.DisableTorchFunction")
NO_TORCH_FUNCTION = lookup("torch._C._disabled_torch_function_impl")
dispatch_modes = lookup("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
DefaultDeviceMode: Any = lookup("torch.utils._device.DeviceContext")
new_wrapper = lookup("torch.Tensor._make_wrapper_subclass")  # a tensor of a subclass, with no elements
# The functions that do to each tensor of a list what a method of this name does to one.
LIST_FUNCTIONS = {
    getattr(torch, name): name.removeprefix("_foreach_")
    for name in dir(torch)
    if name.startswith("_foreach_")
}
DECOMPOSITIONS = lookup("torch._decomp.decomposition_table")
assert_now = lookup("torch._assert")
assert_later = lookup("torch._assert_async")

_FAKES = "torch._subclasses.fake_tensor"
FakeTensor: Any = lookup(f"{_FAKES}.FakeTensor")
FakeTensorMode: Any = lookup(f"{_FAKES}.FakeTensorMode")
fake_log = lookup(f"{_FAKES}.log")
NEEDS_VALUES = (
    lookup(f"{_FAKES}.DynamicOutputShapeException"),
    lookup(f"{_FAKES}.DataDependentOutputException"),
)
NO_FAKE_KERNEL = (
    lookup(f"{_FAKES}.UnsupportedOperatorException"),
    lookup(f"{_FAKES}.UnsupportedFakeTensorException"),
)

UNSAFE_VIEW = lookup("torch.ops.aten._unsafe_view")
TO_COPY = lookup("torch.ops.aten._to_copy.default")
RESHAPE_ALIAS = lookup("torch.ops.aten._reshape_alias")
LAZY_CONJUGATE = lookup("torch.ops.aten._conj.default")
CONJUGATE = lookup("torch.ops.aten._conj_physical.default")
LAZY_NEGATION = lookup("torch.ops.aten._neg_view.default")
PACK_SEQUENCES = lookup("torch._pack_padded_sequence")
UNPACK_SEQUENCES = lookup("torch._pad_packed_sequence")
CTC_LOSS = lookup("torch.ops.aten._ctc_loss")
CTC_LOSS_BACKWARD = lookup("torch.ops.aten._ctc_loss_backward")

_COMPOSITE = lookup("torch._C.DispatchKey.CompositeImplicitAutograd")
_has_kernel = lookup("torch._C._dispatch_has_kernel_for_dispatch_key")
require("torch.ops.aten.add.Tensor", "_schema", "_op_dk")
require("torch.UntypedStorage", "_cdata")


def schema(op: OpOverload) -> Any:
    return op._schema


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether torch defines `op` in terms of other operators."""
    return _has_kernel(op.name(), _COMPOSITE)


def run_composite(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


class _DriverNeutralMode(FakeTensorMode):
    # With no GPU, torch's own mode installs a pretend CUDA device for the whole process. Autograd then starts
    # a thread for that device, and refuses to run in any forked child.
    avoid_device_init = False


def fake_mode() -> Any:
    """A mode in which an extension that reads a fake tensor's address raises, and does not crash."""
    with Unobserved():  # it takes a stack trace, which is slow under the guards' hooks
        mode = _DriverNeutralMode(allow_fallback_kernels=False)
    mode._allow_unsafe_data_ptr_access = False
    return mode


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage. Unlike an address, it exists for fake tensors."""
    return tensor.untyped_storage()._cdata


UNSCALE_GRADIENTS = lookup("torch._amp_foreach_non_finite_check_and_unscale_")
UPDATE_SCALE = lookup("torch._amp_update_scale_")
