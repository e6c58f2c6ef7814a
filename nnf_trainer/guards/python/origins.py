"""Tells the user's code from that of libraries, whose globals are taken to be constant.

Everything but Python, this package and its dependencies is the user's, installed packages too.
"""

import os
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
from google import protobuf

from ...support.notices import PACKAGE

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGES = (
    *(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, np, onnx, protobuf)),
    *(PACKAGE, "<nnf_trainer"),
)
_LIBRARIES = (*_PACKAGES, "<frozen ")
_TRUSTED = (PACKAGE, "<nnf_trainer", _TORCH)
# The parts of torch that deal with files, devices, other processes and the settings of this one.
_BEYOND_TENSORS = """__init__.py accelerator backends cuda distributed export futures hub.py monitor
    onnx multiprocessing package profiler random.py serialization.py utils/benchmark
    utils/data utils/tensorboard"""
_TORCH_BEYOND_TENSORS = tuple(_TORCH + name for name in _BEYOND_TENSORS.split())
# This code names every attribute of a module, but only to set up a new one, so its names are not followed.
MODULE_SETUP = torch.nn.Module.__init__.__code__
_STANDARD = sysconfig.get_path("stdlib")
_LAYER_PACKAGES = ("nn", "ao", "distributions")
_LAYER_FOLDERS = tuple(_TORCH + name + os.sep for name in _LAYER_PACKAGES)
_LAYER_MODULES = tuple(f"torch.{name}." for name in _LAYER_PACKAGES)


def is_library(filename: str) -> bool:
    is_installed = "site-packages" in filename or "dist-packages" in filename
    return filename.startswith(_LIBRARIES) or (filename.startswith(_STANDARD) and not is_installed)


def is_library_module(name: str) -> bool:
    filename = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if filename:
        return is_library(filename)
    package = name.rpartition(".")[0]  # an extension's submodules have no file of their own
    return is_library_module(package) if package else name in sys.builtin_module_names


def is_library_code(code: types.CodeType, namespace: Mapping[str, Any]) -> bool:
    """Generated code, such as a dataclass's `__init__`, belongs to the module whose globals it has."""
    if is_library(code.co_filename):
        return True
    module = str(namespace.get("__name__"))
    return code.co_filename.startswith("<") and (
        module.startswith("namedtuple_") or is_library_module(module)
    )


def is_trusted(filename: str) -> bool:
    """Whether a library's file is one whose calls are not judged: ours, or a part of torch that computes.

    Any effect that such code has is on tensors, where the tracer sees it, or on caches of its own.
    """
    return filename.startswith(_TRUSTED) and not filename.startswith(_TORCH_BEYOND_TENSORS)


def is_standard(filename: str) -> bool:
    return is_library(filename) and not filename.startswith(_PACKAGES)


def is_library_object(value: Any) -> bool:
    """Whether `value` is a library's Python module."""
    return issubclass(type(value), types.ModuleType) and is_library_module(value.__name__)


def is_layer(filename: str) -> bool:
    """Whether a file has torch's layers, whose code reads the user's modules as the user's own code does."""
    return filename.startswith(_LAYER_FOLDERS)


def is_optimizer(filename: str) -> bool:
    return filename.startswith(f"{_TORCH}optim{os.sep}")


def is_layer_class(kind: type) -> bool:
    return str(kind.__module__).startswith(_LAYER_MODULES) and not issubclass(kind, torch.Tensor)


def is_seen_by_tracer(kind: type) -> bool:
    """Whether it is a class of tensors or of operators, all of whose methods end in the dispatcher."""
    return issubclass(kind, torch.Tensor) or str(kind.__module__).startswith(("torch._ops", "torch._library"))


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]
