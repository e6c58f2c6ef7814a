"""The engines and back ends, and the choice of them for one program."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch

from ..codegen_flags import Flags
from ..errors import UnsupportedError

ENGINES = ("native", "reference", "onnxruntime")
# The back end of the native engine for each type of device.
BACKENDS = {"cpu": "cpu", "cuda": "cuda"}


@dataclass(frozen=True)
class Toolchain:
    """How to generate code."""

    engine: str
    flags: Flags
    workdir: Path | None = None
    background: bool = False  # whether a program may be returned while its compiler is still at work

    def runs_cpp_compiler(self, device: torch.device) -> bool:
        return self.engine == "native" and BACKENDS.get(device.type) == "cpu"

    def prepare(self, device: torch.device) -> None:
        """Starts on the code that any program needs, which another core can compile during the trace."""
        if self.runs_cpp_compiler(device):
            backend("cpu").prepare()


def backend_for(engine: str, device: torch.device) -> ModuleType:
    if engine != "native":
        return backend("reference")
    if device.type not in BACKENDS:
        raise UnsupportedError(f"there is no back end for the device {device}")
    return backend(BACKENDS[device.type])


def backend(name: str) -> ModuleType:
    """Imported on first use, since Triton and onnxruntime are slow to load or absent."""
    return importlib.import_module(f"..backends.{name}", __package__)
