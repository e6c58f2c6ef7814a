"""What it takes to open the objects that users have stored with `torch.save`.

A stored object names the module of its class. So each such class keeps one stored name, whatever file its
code is in, and a module of that name holds nothing else.
"""

import sys
from types import ModuleType, SimpleNamespace

from ..jit.verification.comparison import Parity, Row
from .explanation import Explanation
from .fitting import History
from .onnx_module import OnnxModule


class Config(SimpleNamespace):
    """The arguments of a Trainer, as they are stored."""


_STORED: dict[str, list[type]] = {
    "config": [Config],
    "explanation": [Explanation],
    "fitting": [History],
    "loading": [OnnxModule],
    "verification": [Parity, Row],
}


def install(package: str) -> None:
    for name, classes in _STORED.items():
        module = sys.modules[f"{package}.{name}"] = ModuleType(f"{package}.{name}")
        setattr(sys.modules[package], name, module)
        for stored in classes:
            setattr(module, stored.__name__, stored)
            stored.__module__ = module.__name__
