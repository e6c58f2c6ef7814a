"""The key under which a whole program is kept in the disk cache."""

import dataclasses
import hashlib
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch

from ..backends.base import Options
from ..frontend.exporter import Exported
from ..frontend.results import Output
from ..graph.optimizers import UpdatePlan
from ..support.fingerprint import FINGERPRINT
from .goal import Goal, differentiated
from .live_rows import pads_inner_axes
from .toolchain import Toolchain, backend

_FEWEST_OPERATORS_TO_CACHE = 100  # a smaller model gets from ONNX to C++ in a fraction of a second


def cache_key(
    exported: Exported, goal: Goal, plan: UpdatePlan | None, toolchain: Toolchain, options: Options
) -> list[str] | None:
    """All that the stages after the ONNX model depend on, or None for a program that is not cached whole.

    Frozen weights are in the graph and not in the model, and averaging calls into live objects.
    """
    on_cpu = toolchain.runs_cpp_compiler(options.device)
    is_self_contained = toolchain.flags.training_mode and goal.averager is None and not exported.communicates
    is_worth_it = len(exported.model.graph.node) >= _FEWEST_OPERATORS_TO_CACHE
    if not (on_cpu and is_self_contained and is_worth_it) or toolchain.workdir:
        return None
    model = hashlib.sha256(exported.model.SerializeToString(deterministic=True)).hexdigest()
    results = [leaf.name for leaf in exported.leaves if isinstance(leaf, Output)]
    roles = results, exported.loss, differentiated(exported), exported.updates, list(exported.fed)
    backward = exported.sparse, exported.checkpoints
    padding = exported.masked_outputs, pads_inner_axes(exported)
    settings = torch.__version__, torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    parts = (
        roles,
        backward,
        padding,
        goal.differentiate,
        goal.accumulates,
        goal.scaled,
        plan,
        replace(options, background=False),
        settings,
    )
    return [FINGERPRINT, model, _canonical(parts), *backend("cpu").surroundings()]


def _canonical(value: Any) -> str:
    """Like `repr`, but the same in every process: with no addresses, and with sets in order."""
    if dataclasses.is_dataclass(value):
        return _canonical([(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)])
    if isinstance(value, list | tuple | frozenset):
        items = list(map(_canonical, value))
        return f"[{', '.join(sorted(items) if isinstance(value, frozenset) else items)}]"
    return value.__qualname__ if isinstance(value, FunctionType) else repr(value)
