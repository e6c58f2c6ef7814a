"""What it takes to open the objects that users have stored with `torch.save`.

A stored object names the module of its class. So each such class keeps one stored name, whatever file its
code is in, and a module of that name holds nothing else.
"""

import sys
from types import ModuleType
from typing import Any

from ..jit.verification.comparison import Parity, Row
from .explanation import Explanation
from .fitting import History
from .onnx_module import OnnxModule


class Config:
    """The attributes of a Trainer that version 0.1 stored."""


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


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a Trainer's stored state, in today's form."""
    state = dict(state)
    if "_config" in state:
        old = vars(state.pop("_config"))
        if "_past" in state:
            old = old | dict(zip(("accumulated", "compilations", "fallbacks"), state.pop("_past")))
        given = ("model", "loss_func", "device", "optimizer", "max_grad_norm")
        state["_stored"] = {name: old[name] for name in (*given, "accumulated", "compilations", "fallbacks")}
        state["_stored"]["options"] = {x: old[x] for x in ("flags", "engine", "strict", "verify", "workdir")}
        state["_stored"]["grad_norm"] = state.pop("_norm", None)
    return state
