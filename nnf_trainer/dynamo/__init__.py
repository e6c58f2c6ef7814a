"""`torch.compile(..., backend="nnf")`: our compiler behind PyTorch's own front end, Dynamo.

Dynamo guards the Python, and hands over each piece between two graph breaks. A piece becomes a program for
the forward pass and another for the backward pass, which `nodes.py` puts into autograd's graph.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..codegen_flags import parse_flags, require_defaults
from .fx_code import FxCode, with_held_tensors_first
from .piece import DynamoPiece
from .routes import Routes

# The caller's own loop decides what these flags decide for a Trainer.
_TRAINER_FLAGS = ("autodiff", "training_mode", "training_optimizer", "extern_result_memory")


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Sequence[Any]]:
    """The entry point. Compiling waits for a call, as only that has real tensors of definite sizes."""
    if mode is not None:
        raise ValueError(f'backend="nnf" has no mode {mode!r}. Its options are codegen flags')
    given = dict(options or {})
    strict = given.pop("strict", False)
    if not isinstance(strict, bool):
        raise ValueError(f"the option strict must be True or False, not {strict!r}")
    flags = parse_flags(given)
    require_defaults(flags, _TRAINER_FLAGS, 'backend="nnf"')
    lifted, held = with_held_tensors_first(module)
    piece = DynamoPiece(FxCode(lifted, [*held, *example_inputs]), Routes.of(module), flags, strict)
    return functools.partial(piece, *held) if held else piece
