"""A training compiler for PyTorch: each whole step runs as generated code."""

from .api import released
from .api.compiling import compile
from .api.onnx_module import load_onnx
from .errors import FallbackWarning, UnsupportedError
from .guards.host_calls import host
from .trainer import Trainer
from .version import __version__

PTTrainer = Trainer
released.install(__name__)

__all__ = [
    "FallbackWarning",
    "PTTrainer",
    "Trainer",
    "UnsupportedError",
    "__version__",
    "compile",
    "host",
    "load_onnx",
]
