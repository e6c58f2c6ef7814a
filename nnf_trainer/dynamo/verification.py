"""Compares a piece's programs with eager PyTorch, on one call's arguments and random cotangents."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..frontend.eager_draws import same_draws
from ..frontend.tracing.captures import in_memory_order
from ..jit.fallback import Fallback
from ..jit.verification.comparison import Gap, Nudge, Parity, gaps, judge, precision_for
from ..jit.verification.differences import Outcome
from ..jit.verification.dry_runs import give_memory_back
from ..jit.verification.sketches import sketch
from ..runtime import DRY_RUN_SEED
from .programs import BackwardPass, Programs, Request
from .recording import Inspection, Recording, argument_name


def verify(
    recording: Recording,
    programs: Programs,
    backward: BackwardPass | None,
    request: Request,
    args: Sequence[Any],
    values: Sequence[Any],
    numbers: Sequence[Tensor],
    inspect: Inspection | None,
) -> Parity:
    """Raises `UnsupportedError` if they differ. Nothing is written, and no random number is drawn."""
    give_memory_back(programs.census)
    with torch.no_grad():
        outputs, saved = programs.forward(args, [*numbers, DRY_RUN_SEED])
        programs.wait()  # before eager CUDA meets a bad index, which is fatal to it
        outputs = programs.cropped(outputs, values)
        generator = torch.Generator().manual_seed(0)
        chosen = {i: outputs[recording.differentiable[i]] for i in request.used}
        cotangents = {
            i: torch.randn(x.shape, generator=generator, device="cpu").to(x) for i, x in chosen.items()
        }
        gradients = backward(saved.__getitem__, list(cotangents.values()), args) if backward else []
        seeds = {i: recording.as_owner(recording.differentiable[i], x) for i, x in cotangents.items()}
    ours = _outcome(programs, outputs, recording.with_owners_axes(gradients, request.cut))
    del saved, gradients

    def in_eager(nudged: Nudge, inspect: Inspection | None = None) -> Outcome:
        copies = [nudged(x).requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in args]
        for i in recording.written:
            copies[i] = copies[i].detach().clone().requires_grad_(args[i].requires_grad)
        give_memory_back(programs.census)
        draws = same_draws(DRY_RUN_SEED) if recording.exported.seed else contextlib.nullcontext()
        with torch.enable_grad(), draws:
            outputs, found = recording.in_eager(copies, programs.trained, seeds, request.cut, False, inspect)
        return _outcome(
            programs, [*outputs, *(in_memory_order(copies[i]) for i in programs.overwritten)], found
        )

    def eagers_own(nudged: Nudge) -> Iterator[tuple[str, Gap]]:
        with contextlib.suppress(Exception):  # the code insists on exact values
            yield from gaps(in_eager(nudged), expected)

    expected = in_eager(Tensor.detach, inspect)
    with recording.as_when_traced():
        precision = precision_for(programs.census, recording.device)
    parity = judge(dict(gaps(ours, expected)), precision, eagers_own)
    give_memory_back(programs.census)
    if not parity.ok:
        raise UnsupportedError(Fallback.of_mismatch(parity).cause)
    return parity


def _outcome(programs: Programs, outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Outcome:
    values = [x.detach() for x in outputs]
    written = dict(zip(map(argument_name, programs.overwritten), values[programs.output_count :]))
    names = [*map(argument_name, programs.trained), *(f"result_{i}" for i in range(len(gradients)))]
    found = {name: x for name, x in zip(names, gradients) if x is not None}
    counts = {name: x.numel() for name, x in found.items()}
    sketches = {name: sketch(x) for name, x in found.items()}
    return Outcome(values[: programs.output_count], written, sketches, counts=counts)
