"""Guards the global settings of torch on which a program depends."""

from collections.abc import Callable
from typing import Any

import torch

from ..support.private.autograd import has_saved_tensor_hooks
from ..support.private.objects import GlobalStateGuard, active_modes, dispatch_mode_count, function_mode_count


class Settings:
    """The settings as they were when it was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._values = self._read()
        self.autocasts = self._values["autocast"] is not None
        self._arm()

    def _read(self) -> dict[str, Any]:
        kind = self._device.type
        return {
            "autocast": torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
            "the default dtype": torch.get_default_dtype(),
            "the number of threads": torch.get_num_threads(),
            "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
            "matmul precision": torch.backends.cuda.matmul.fp32_precision,
            "cuDNN precision": _cudnn_precision(),
            **_interceptors(),
        }

    def _arm(self) -> None:
        """Makes `is_current`, the quick check, which may fail for a change that does not matter."""
        unchanged, interceptors, precision = GlobalStateGuard().check, _interceptors(), _cudnn_precision()

        def is_current_without_interceptors() -> bool:
            return unchanged() and not (
                has_saved_tensor_hooks()
                or torch.is_anomaly_enabled()
                or function_mode_count()
                or dispatch_mode_count()
            )

        def is_current_with_interceptors() -> bool:
            return unchanged() and _interceptors() == interceptors

        check = (
            is_current_with_interceptors if any(interceptors.values()) else is_current_without_interceptors
        )
        self.is_current: Callable[[], bool] = check
        if self._device.type == "cuda":
            self.is_current = lambda: check() and _cudnn_precision() == precision

    def mismatch(self) -> str | None:
        if self.is_current():
            return None
        for name, value in self._read().items():
            if value != self._values[name]:
                return f"{name} changed from {self._values[name]} to {value}"
        self._arm()
        return None


def _interceptors() -> dict[str, Any]:
    """What may change the meaning of any operator. `torch.set_default_device` works by a mode too."""
    modes = [(type(mode).__name__, getattr(mode, "device", None)) for mode in active_modes()]
    return {
        "the use of saved-tensor hooks": has_saved_tensor_hooks(),
        "anomaly detection": torch.is_anomaly_enabled() and ("on", torch.is_anomaly_check_nan_enabled()),
        "torch's active modes": [name if device is None else f"{name}({device})" for name, device in modes],
    }


def _cudnn_precision() -> tuple[str, str | bool]:
    """For convolutions, and for recurrent layers."""
    cudnn: Any = torch.backends.cudnn
    return cudnn.conv.fp32_precision, cudnn.enabled and cudnn.rnn.fp32_precision
