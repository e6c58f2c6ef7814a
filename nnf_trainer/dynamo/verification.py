"""Compares a piece's programs with eager PyTorch, on one call's arguments and random cotangents."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from ..frontend.eager_draws import same_draws_but
from ..frontend.tracing.captures import in_memory_order
from ..jit.fallback import Fallback
from ..jit.verification.comparison import Gap, Nudge, Parity, gaps, judge, precision_for
from ..jit.verification.differences import Outcome, pieces
from ..jit.verification.dry_runs import give_memory_back
from ..jit.verification.sketches import sketch
from ..runtime import DRY_RUN_SEED
from ..support import memory
from ..support.interrupts import Uninterrupted
from .programs import BackwardPass, Programs, Request
from .recording import Inspection, Recording, argument_name

_LARGE = 1 << 20  # bytes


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
        with programs.executable.dry_running({}, {}):
            outputs, saved = programs.forward(args, [*numbers, DRY_RUN_SEED])
        programs.executable.wait()  # before eager CUDA meets a bad index, which is fatal to it
        outputs = programs.cropped(outputs, values)
        generator = torch.Generator(recording.device).manual_seed(0)
        chosen = {i: outputs[recording.differentiable[i]] for i in request.used}
        cotangents = {i: x.new_empty(x.shape).normal_(generator=generator) for i, x in chosen.items()}
        seeds = {i: recording.as_owner(recording.differentiable[i], x) for i, x in cotangents.items()}
        ours, gradients = _values_of(programs, outputs), []
        del outputs, chosen
        if backward:
            with backward.program.executable.dry_running({}, {}):
                gradients = backward(saved, list(cotangents.values()), args)
    ours = _with_gradients(ours, programs, recording.with_owners_axes(gradients, request.cut))
    del saved, gradients

    def in_eager(nudged: Nudge, inspect: Inspection | None = None) -> Outcome:
        copies = [nudged(x).requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in args]
        for i in recording.written:
            copies[i] = copies[i].detach().clone().requires_grad_(args[i].requires_grad)
        give_memory_back(programs.census)
        draws = (
            same_draws_but(DRY_RUN_SEED, programs.library_streams)
            if recording.exported.seed
            else contextlib.nullcontext()
        )
        with torch.enable_grad(), draws:
            outputs, found = recording.in_eager(copies, programs.trained, seeds, request.cut, False, inspect)
        outputs += [in_memory_order(copies[i]) for i in programs.overwritten]
        return _with_gradients(_values_of(programs, outputs), programs, found)

    def eagers_own(nudged: Nudge) -> Iterator[tuple[str, Gap]]:
        """A GPU may have no room for a copy of the weights, so large ones are nudged where they are."""
        weights = [x for x in args if isinstance(x, nn.Parameter) and x.is_cuda and x.is_floating_point()]
        borrowed = {id(x): x for x in weights if memory.can_be_borrowed(x)}
        with contextlib.suppress(Exception):  # the code insists on exact values
            with Uninterrupted(), memory.set_aside(list(borrowed.values())):
                for weight in borrowed.values():
                    for piece in pieces(in_memory_order(weight.data)):
                        piece.copy_(nudged(piece))
                outcome = in_eager(lambda x: x.detach() if id(x) in borrowed else nudged(x))
            yield from gaps(outcome, expected)

    expected = in_eager(Tensor.detach, inspect)
    with recording.as_when_traced():
        precision = precision_for(programs.census, recording.device)
    parity = judge(dict(gaps(ours, expected)), precision, eagers_own)
    give_memory_back(programs.census)
    if not parity.ok:
        raise UnsupportedError(Fallback.of_mismatch(parity).cause)
    return parity


def _values_of(programs: Programs, outputs: Sequence[Tensor]) -> Outcome:
    """A large value waits on the host, since eager PyTorch needs the device's memory meanwhile."""
    values = [x.detach().cpu() if x.nbytes >= _LARGE else x.detach() for x in outputs]
    written = dict(zip(map(argument_name, programs.overwritten), values[programs.output_count :]))
    return Outcome(values[: programs.output_count], written)


def _with_gradients(outcome: Outcome, programs: Programs, gradients: Sequence[Tensor | None]) -> Outcome:
    names = [*map(argument_name, programs.trained), *(f"result_{i}" for i in range(len(gradients)))]
    found = {name: x for name, x in zip(names, gradients) if x is not None}
    counts = {name: x.numel() for name, x in found.items()}
    return replace(outcome, gradients={name: sketch(x) for name, x in found.items()}, counts=counts)
