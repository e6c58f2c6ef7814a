"""Compares a program with eager PyTorch, by the norms of the differences.

Most programs meet a tight bound. A deep network can miss it by rounding alone, and by how much depends on the
batch. So eager PyTorch is then asked how far its own values move when its inputs change in their last bits,
and at last when each of its operators rounds otherwise too.

Some batches cannot tell a right program from a wrong one: eager overflows, gives zeros, or moves as far by
itself as we are from it. Such a row is no mismatch, and no confirmation. The caller tries another batch.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ...binding.batches import Batch
from ...frontend.tracing.captures import in_memory_order
from ...graph.outline import Census
from ...guards.watch import StopObjective
from ...runtime import BoundProgram
from ...support import memory
from ...support.interrupts import Uninterrupted
from ...support.reports import Printable, table
from . import dry_runs
from .differences import OVERFLOWED, Bound, Gap, Outcome, gaps, norm, pieces, widened
from .rerounding import Rerounding
from .restoring import Rollback
from .sketches import sketch


@dataclass(frozen=True)
class Precision:
    tight: Bound  # always allowed
    wide: Bound  # exceeded only where eager's own values move nearly as far
    nudge: float  # the relative change that stands for rounding


FULL_PRECISION = Precision(Bound(2.5e-4, 1e-6, 2e-6), Bound(0.05, 1e-5, 1e-4), nudge=2.0**-19)
HALF_PRECISION = Precision(Bound(0.02, 1e-3, 2e-3), Bound(0.25, 1e-2, 3e-2), nudge=2.0**-6)
NOISE_MULTIPLE = 8
_ROUNDINGS_OF_A_WEIGHT = 4  # by which two sides may differ after a step function
_ROOM_FOR_ADAPTING = 0.1  # of the distance that all weights move
# Seeds and signs. A unit so near a kink that rounding takes it across is taken across by one of each pair.
_NUDGES = tuple((seed, sign) for seed in range(5) for sign in (1, -1))
_REROUNDED = _NUDGES[-2:]  # which are the slowest


Nudge = Callable[[torch.Tensor], torch.Tensor]  # gives a copy that differs as if by rounding


@dataclass(frozen=True)
class Row:
    name: str
    size: float  # the norm of eager's value
    error: float  # the norm of the difference
    ok: bool
    conclusive: bool = True  # if not, this batch could not have shown a small error

    @property
    def verdict(self) -> str:
        return "MISMATCH" if not self.ok else "ok" if self.conclusive else "inconclusive"


@dataclass(frozen=True, repr=False)
class Parity(Printable):
    """How far each result, written buffer and gradient is from eager PyTorch's."""

    rows: tuple[Row, ...]

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)

    @property
    def conclusive(self) -> bool:
        return all(row.conclusive for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        cells = [(x.name, f"{x.size:.4g}", f"{x.error:.2e}", x.verdict) for x in self.rows]
        verdict = "matches" if self.ok else "DIFFERS from"
        doubt = ", as far as this batch can tell" if self.ok and not self.conclusive else ""
        body = table(("tensor", "eager norm", "error", ""), cells, "<>><")
        return f"{body}\nThe step {verdict} eager PyTorch{doubt}."


@dataclass(frozen=True)
class Comparison:
    parity: Parity
    gaps: Mapping[str, Gap]
    precision: Precision

    def worst_shares(self) -> tuple[float, float]:
        """The largest errors of a value and of a gradient, as shares of the tight bound."""
        worst = [0.0, 0.0]
        for gap in (gap for gap in self.gaps.values() if gap.error):
            share, kind = gap.error / gap.allowed(self.precision.tight), gap.all_gradients is not None
            worst[kind] = math.inf if math.isnan(share) else max(worst[kind], share)
        return worst[0], worst[1]


def compare(program: BoundProgram, batch: Batch) -> Comparison:
    differentiate, precision = program.target.differentiates, precision_of(program)
    ours = dry_runs.compiled(program, batch, differentiate)  # first, since a bad index is fatal to eager CUDA
    expected = dry_runs.in_eager(program, batch, differentiate)
    found = dict(gaps(_with_gradients_read(program, ours, expected), expected))
    found |= _as_measured(program, ours, found)
    found |= _as_changes(program, expected, found) if program.target.function.is_step else {}
    parity = judge(found, precision, lambda x: gaps(_nudged_run(program, batch, expected, x), expected))
    dry_runs.give_memory_back(program.outline.census)
    return Comparison(parity, found, precision)


def compare_if_it_fits(program: BoundProgram, batch: Batch) -> Comparison | None:
    try:
        return compare(program, batch)
    except Exception as error:
        if memory.is_exhausted(error):
            return None
        raise


@dataclass
class _Noise:
    """How far one of eager's values has moved under nudges."""

    error: float = 0.0
    drift: float = 0.0
    has_overflowed: bool = False

    def note(self, gap: Gap) -> None:
        self.has_overflowed |= gap.error == math.inf
        if math.isfinite(gap.error):
            self.error, self.drift = max(self.error, gap.error), max(self.drift, gap.drift)


def judge(
    found: Mapping[str, Gap], precision: Precision, eagers_own: Callable[[Nudge], Iterator[tuple[str, Gap]]]
) -> Parity:
    """`eagers_own` says how far eager's values move when its inputs are nudged."""
    noise = {name: _Noise() for name in found}
    for seed, sign in _NUDGES:
        if all(_is_explained(gap, noise[name], precision) for name, gap in found.items()):
            break
        generator = torch.Generator().manual_seed(seed)
        with Rerounding(generator) if (seed, sign) in _REROUNDED else nullcontext():
            moved = dict(eagers_own(functools.partial(_nudged, generator, sign * precision.nudge)))
        for name in moved.keys() & noise.keys():
            noise[name].note(moved[name])

    def row(name: str, gap: Gap) -> Row:
        ok = _is_explained(gap, noise[name], precision)
        is_near = not gap.is_blind and gap.error <= gap.allowed(precision.wide)
        return Row(name, gap.size, gap.error, ok, conclusive=is_near or not ok)

    return Parity(tuple(row(name, gap) for name, gap in found.items()))


def _is_explained(gap: Gap, noise: _Noise, precision: Precision) -> bool:
    """Whether rounding accounts for the error."""
    if gap.error == 0 or (gap.error == math.inf and noise.has_overflowed):
        return True
    wide = gap.allowed(precision.wide)
    if gap.error <= wide:
        return gap.error <= gap.allowed(precision.tight) + NOISE_MULTIPLE * noise.error
    # The norm of a few random numbers varies more than that of many. And where rounding leaves nothing of a
    # tensor's direction, it still leaves the tensor's norm.
    multiple = 2 + (NOISE_MULTIPLE - 2) / math.sqrt(gap.count)
    return gap.error <= multiple * noise.error and gap.drift <= wide + 2 * multiple * noise.drift


def precision_of(program: BoundProgram) -> Precision:
    return precision_for(program.outline.census, program.device)


def precision_for(census: Census, device: torch.device) -> Precision:
    halved = torch.is_autocast_enabled(device.type) or census.has_halves
    # TF32 has float16's mantissa, and cuDNN uses it by default, for eager's recurrent layers too.
    libraries: Any = torch.backends.cudnn if device.type == "cuda" else torch.backends.mkldnn
    matmul = torch.backends.cuda.matmul if device.type == "cuda" else libraries.matmul
    settings = {"matmul": matmul, "conv": libraries.conv, "scan": libraries.rnn}
    used = settings.keys() & set(census.ops)
    shortened = any(settings[op].fp32_precision in ("tf32", "bf16") for op in used)
    return HALF_PRECISION if halved or shortened else FULL_PRECISION


def _with_gradients_read(program: BoundProgram, ours: Outcome, expected: Outcome) -> Outcome:
    gradients = dict(ours.gradients)
    for name, (end, rate) in ours.descended.items():
        start = expected.written.get(name)
        if start is None:
            start = sketch(in_memory_order(program.state.captured[name].detach()))
        elif name not in expected.gradients:  # only the objective should move it
            expected.gradients[name] = torch.zeros_like(start)
        gradients[name] = (widened(end) - start) / -rate
    return replace(ours, gradients=gradients)


def _as_measured(program: BoundProgram, ours: Outcome, found: Mapping[str, Gap]) -> Iterator[tuple[str, Gap]]:
    """A gradient that is read from a weight's movement has that weight's rounding, and its range."""
    for group in program.plan.groups if program.plan else ():
        for name in filter(ours.descended.__contains__, group.weights):
            gap, weight = found[f"{name}.grad"], in_memory_order(program.state.captured[name].detach())
            limits, rate = torch.finfo(weight.dtype), abs(ours.descended[name][1])
            if gap.error == math.inf and (gap.all_gradients or 0.0) * rate > limits.max:
                yield f"{name}.grad", OVERFLOWED
                continue
            # A rule that divides by the gradient's size plus a huge epsilon is linear only well below that.
            epsilon = group.rule.neutral.get("eps", 1.0)
            bending = gap.size**2 / epsilon if epsilon > 1 else 0.0
            yield f"{name}.grad", replace(gap, blur=gap.blur + limits.eps * norm(weight) / rate + bending)


def _as_changes(
    program: BoundProgram, expected: Outcome, found: Mapping[str, Gap]
) -> Iterator[tuple[str, Gap]]:
    """A step function moves its weights but little, so their errors are judged against how far they moved.

    An adaptive optimizer makes a whole step of a gradient that is only rounding noise. So a weight that has
    state of its own shape beside it gets more room. That state shows an error in its gradient.
    """
    written = {name: x for name, x in program.state.captured.items() if name in program.exported.updates}
    weights = {
        name: x for name, x in written.items() if isinstance(x, nn.Parameter) and x.is_floating_point()
    }
    shapes_of_state = {x.shape for name, x in written.items() if name not in weights}
    starts = {name: widened(sketch(in_memory_order(x.detach()))) for name, x in weights.items()}
    moves = {name: norm(widened(expected.written[name]) - start) for name, start in starts.items()}
    total = math.hypot(*moves.values())
    for name, weight in weights.items() if math.isfinite(total) else ():
        blur = _ROUNDINGS_OF_A_WEIGHT * torch.finfo(weight.dtype).eps * found[name].size
        blur += _ROOM_FOR_ADAPTING * total if weight.shape in shapes_of_state else 0.0
        yield name, replace(found[name], size=moves[name], all_gradients=total, blur=blur + 1e-12)


def _nudged(generator: torch.Generator, share: float, tensor: torch.Tensor) -> torch.Tensor:
    """Whole numbers may be labels or masks, and stay as they are."""
    values = tensor.detach()
    if not values.is_floating_point():
        return values.clone()
    signs = torch.empty(values.shape, device="cpu").uniform_(-1, 1, generator=generator).to(values.device)
    moved = torch.where(values == values.round(), values, values * (1 + share * signs))
    return torch.empty_like(values).copy_(moved)


def _nudged_run(program: BoundProgram, batch: Batch, expected: Outcome, nudged: Nudge) -> Outcome:
    tensors = [x for x in program.state.captured.values() if x.is_floating_point()]
    borrowed = {id(x): x for x in tensors if memory.can_be_borrowed(x)}
    with Uninterrupted(), Rollback() as rollback:
        rollback.keep_memory(tensors)
        rollback.keep_values(list(borrowed.values()))
        for tensor in tensors:
            if id(tensor) in borrowed:
                for piece in pieces(in_memory_order(tensor.data)):
                    piece.copy_(nudged(piece))
            else:
                tensor.data = nudged(tensor)
        shaken = batch.mapped(lambda x: nudged(x).requires_grad_(x.requires_grad))
        try:
            # A nudge may make a guess wrong.
            return dry_runs.in_eager(program, shaken, program.target.differentiates, bool(program.guesses))
        except (Exception, StopObjective) as error:
            if memory.is_exhausted(error):
                raise
            return expected  # the objective insists on exact values, as a check of probabilities may
