"""Compiles many small functions as one step, and feeds it batches that are anything but ordinary.

Each value and gradient is judged against eager PyTorch and against a twin in float64. A function's parameter
names say which operands it takes: see `OPERANDS`.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from helpers import compilations
from torch.nn.attention import SDPBackend, sdpa_kernel

from nnf_trainer import Trainer

N = "rows"  # the size that changes, where a sweep has ranges
WIDTH = 19  # one vector and a tail
ROWS = 6


@dataclass(frozen=True)
class Precision:
    activations: torch.dtype
    weights: torch.dtype

    @property
    def limits(self):
        """Float64 has no wider twin to say what is right near its own."""
        return torch.finfo(torch.float32 if self.activations == torch.float64 else self.activations)

    @property
    def eps(self):
        return {torch.float32: 2**-21, torch.float64: 2**-42}.get(self.activations, self.limits.eps)

    @property
    def autocast(self):
        return torch.autocast("cpu", self.activations, enabled=self.activations != self.weights)


PRECISIONS = {
    "float32": Precision(torch.float32, torch.float32),
    "float64": Precision(torch.float64, torch.float64),
    "bfloat16": Precision(torch.bfloat16, torch.bfloat16),
    "float16": Precision(torch.float16, torch.float16),
    "autocast_bfloat16": Precision(torch.bfloat16, torch.float32),
    "autocast_float16": Precision(torch.float16, torch.float32),
}


@dataclass(frozen=True)
class Operand:
    shape: tuple
    role: str = "activation"  # or "weight", "mask", "labels" or "bias", which is a weight that may mask
    prepared: Callable = lambda x: x


def probability(x):
    return x.nan_to_num().sigmoid()


OPERANDS = {
    **dict.fromkeys(("x", "y", "z"), Operand((N, WIDTH))),
    **dict.fromkeys(("p", "target"), Operand((N, WIDTH), prepared=probability)),
    "positive": Operand((N, WIDTH), prepared=torch.abs),
    "mask": Operand((N, WIDTH), "mask"),
    "labels": Operand((N,), "labels"),
    **dict.fromkeys(("gain", "shift"), Operand((WIDTH,), "weight")),
    "w": Operand((WIDTH, WIDTH), "weight"),
    "image": Operand((N, 4, 6, 7)),
    "filters": Operand((4, 4, 3, 3), "weight"),
    "channel": Operand((4,), "weight"),
    **dict.fromkeys(("q", "k", "v"), Operand((2, 2, N, 8))),
    "bias": Operand((N, N), "bias"),
    "visible": Operand((N, N), "mask"),
    **dict.fromkeys(("gates", "recurrent"), Operand((32, 8), "weight")),
}


def _sprinkled(x, *values):
    for value in values:
        x = x.masked_fill(torch.rand(x.shape) < 0.03, value)
    return x


def _room(limits):
    """For sums, whose order decides whether they overflow. Those of float16 have room in float32."""
    return 1 if limits.dtype == "float16" else 2**14


def _among(values, like):
    return torch.tensor(values, dtype=like.dtype)[torch.randint(len(values), like.shape)]


# From normal draws and the limits of their dtype, to activations. Weights stay ordinary unless it says "all".
BATCHES = {
    "ordinary": lambda x, limits: x,
    "saturated": lambda x, limits: x * 30,
    "in the upper tail": lambda x, limits: x / 3 + 12,
    "in the lower tail": lambda x, limits: x / 3 - 12,
    "far from zero": lambda x, limits: x + 200,
    "an outlier channel": lambda x, limits: x.index_fill(-1, torch.tensor(0), 50),
    "huge": lambda x, limits: x * limits.max**0.5 / _room(limits) ** 0.5,
    "near overflow": lambda x, limits: x.clamp(-4, 4) * (limits.max / 4.1 / _room(limits)),
    "tiny": lambda x, limits: x * limits.tiny**0.5,
    "near underflow": lambda x, limits: x * limits.tiny * 4,
    "equal": lambda x, limits: torch.full_like(x, 0.7),
    "equal rows": lambda x, limits: x[:1].expand_as(x) * 3,
    "all ties": lambda x, limits: _among([-3, -1, -0.5, -0.1, 0, 0, 0.1, 0.3, 0.5, 1, 2, 3, 6, 20], x),
    "all zero": lambda x, limits: x * 0,
    "masked": lambda x, limits: x.masked_fill(torch.rand(x.shape) < 0.3, -math.inf),
    "empty": lambda x, limits: x,
    "not finite": lambda x, limits: _sprinkled(x, math.inf, -math.inf, math.nan),
    "infinite cotangents": lambda x, limits: x,
    "scaled cotangents": lambda x, limits: x,
}


def _drawn(operand, batch, precision, rows):
    shape = [rows if size == N else size for size in operand.shape]
    hidden = torch.rand(shape) < (1 if batch == "empty" else 0.4)
    if operand.role == "mask":
        return ~hidden
    if operand.role == "labels":
        return torch.randint(WIDTH, shape).masked_fill(hidden, -100)
    x, limits = torch.randn(shape, dtype=torch.float64), precision.limits
    if operand.role == "activation" or batch.startswith("all"):
        x = BATCHES[batch](x, limits)
    elif operand.role == "bias" and batch in ("masked", "empty"):
        hidden[0] = True
        x = x.masked_fill(hidden, -math.inf)
    elif operand.role == "weight":
        x = x / math.prod(shape[1:]) ** 0.5
    return operand.prepared(x).to(
        precision.activations if operand.role == "activation" else precision.weights
    )


def _cotangent(like, batch):
    g = torch.randn(like.shape).bfloat16().to(torch.promote_types(like.dtype, torch.float32))
    if batch == "infinite cotangents":
        return _sprinkled(g, math.inf, math.inf)
    return g * 4096 if batch == "scaled cotangents" else g.masked_fill(torch.rand(g.shape) < 0.2, 0)


def _takes(function):
    return list(inspect.signature(function).parameters)


def _eager(function, operands, cotangent):
    """The result and each gradient, by name."""
    leaves = {name: operands[name].clone() for name in _takes(function)}
    trained = {name: x.requires_grad_() for name, x in leaves.items() if x.is_floating_point()}
    result = function(**leaves)
    if result.requires_grad:
        with torch.autocast("cpu", enabled=False):
            (result * cotangent).sum().backward()
    gradients = {f"gradient of {name}": x.grad for name, x in trained.items() if x.grad is not None}
    return {"value": result.detach(), **gradients}


def _largest(x, where):
    return x.abs().where(where, 0).max()


def _inexact(got, eager, exact, nudged, eps):
    """Where `got` is further from `exact` than eager's own error, or a nudge of the operands, explains."""
    tiny, rounded = torch.finfo(got.dtype).tiny, exact.to(got.dtype).double()
    got, eager = got.double(), eager.double()
    sound = eager.isfinite() & exact.isfinite()
    scale, eagers_error = _largest(exact, sound), _largest(eager - exact, sound)
    sway = _largest(nudged - exact, sound & nudged.isfinite())
    allowed = 4 * (eagers_error + sway) + 8 * eps * scale + tiny / 16
    right = (got == eager) | (got == rounded) | (~got.isfinite() & ~sound)
    for wanted in (eager, exact):
        right |= (got - wanted).abs() <= allowed + 8 * eps * wanted.abs().nan_to_num(0, 0)
    right |= ~eager.isfinite() & exact.isfinite()  # only its rounding took eager there
    if scale > 2.0**64 and eagers_error > scale / 2:  # eager has overflowed too, to a finite result
        right |= ~got.isfinite()
    return ~right


def _judged(function, given, cotangent, got, batch, precision):
    """What is wrong with each of a function's results."""

    def changed(change):
        return {name: change(x) if x.is_floating_point() else x for name, x in given.items()}

    def in_eager(factor):
        with precision.autocast:
            return _eager(function, changed(lambda x: x * factor), cotangent)

    @sdpa_kernel(SDPBackend.MATH)  # the fused kernel makes zeros of NaN, and infinities of huge scores
    def in_double(nudge):
        return _eager(function, changed(lambda x: x * (1 - nudge * torch.rand(x.shape).double())), cotangent)

    eager, exact = in_eager(1), in_double(0)
    nudged = exact if batch == "all ties" else in_double(min(precision.eps, 2**-22))
    # Equal terms cancel, or leave noise, by chance. A zero counts if it is there at any scale.
    scaled = [in_eager(factor) for factor in (0.93, 0.87, 0.79, 0.61) if batch.startswith("equal")]
    assert got.keys() == eager.keys()
    for what, x in got.items():
        assert (x.dtype, x.shape) == (eager[what].dtype, eager[what].shape)
        if not x.is_floating_point():
            wrong = x != eager[what]
        else:
            wrong = _inexact(x, eager[what], exact[what], nudged[what], precision.eps)
            is_zero = eager[what] == 0
            if batch != "all ties" and all(torch.equal(y[what] == 0, is_zero) for y in scaled):
                stays_zero = (exact[what] == 0) & (bool(scaled) | (nudged[what] == 0))
                wrong |= is_zero & stays_zero & (x.abs() > torch.finfo(x.dtype).tiny)
        if what != "value":
            # Eager multiplies an infinity by zero, or torch's own kernels disagree on the slope at NaN.
            wrong &= ~eager[what].isnan() & ~given[what.removeprefix("gradient of ")].isnan()
            if x.shape == eager["value"].shape:
                wrong &= ~eager["value"].isnan()
        if batch == "infinite cotangents" and x.isfinite().all():  # a GradScaler must see them
            wrong |= eager[what].isinf()
        if wrong.any():
            ours, eagers, double = (y[wrong][0].item() for y in (x, eager[what], exact[what]))
            yield (
                what,
                f"{wrong.sum()} of {wrong.numel()}, such as {ours:.6g} for {eagers:.6g} ({double:.6g})",
            )


def faults(cases, precision, *, operands=OPERANDS, batches=BATCHES, ranges=False, **options):
    """Each fault by its case, batch and tensor. The step is compiled on an ordinary batch."""
    sizes = [ROWS - 2, ROWS - 1, ROWS + 1, ROWS] if ranges else [ROWS]
    takes = {case: _takes(function) for case, function in cases.items()}
    names = sorted({name for own in takes.values() for name in own})

    def draw(batch, rows):
        return {name: _drawn(operands[name], batch, precision, rows) for name in names}

    def results(given):
        with precision.autocast, torch.no_grad():
            return {case: f(*(given[name].clone() for name in _takes(f))) for case, f in cases.items()}

    # Each case gets its gradients through zeros of its own, which it subtracts, as that keeps a zero's sign.
    largest = draw("ordinary", max(sizes))
    zeros = {
        (case, name): torch.zeros_like(largest[name], device=options.get("device"), requires_grad=True)
        for case, function in cases.items()
        for name in _takes(function)
        if largest[name].is_floating_point()
    }

    def objective(given, cotangents):
        def operand(case, name):
            x = given[name]
            return x - zeros[case, name][tuple(map(slice, x.shape))] if (case, name) in zeros else x

        found = {case: f(*(operand(case, name) for name in takes[case])) for case, f in cases.items()}
        return {"loss": sum((x * cotangents[case]).sum() for case, x in found.items()), "values": found}

    optimizer = torch.optim.SGD(zeros.values(), 0)
    trainer = Trainer(objective, optimizer=optimizer, strict=True, verify=False, **options)
    found = {}
    for batch, rows in [*(("ordinary", rows) for rows in sizes[:-1]), *((x, ROWS) for x in batches)]:
        given = draw(batch, rows)
        cotangents = {case: _cotangent(x, batch) for case, x in results(given).items()}
        optimizer.zero_grad()
        with precision.autocast:
            values = trainer.backward(given, cotangents)["values"]
        for case, function in cases.items():
            own, got = {name: given[name] for name in _takes(function)}, {"value": values[case].cpu()}
            for name, x in own.items():
                if (case, name) in zeros and (gradient := zeros[case, name].grad) is not None:
                    got[f"gradient of {name}"] = -gradient[tuple(map(slice, x.shape))].cpu()
            for what, problem in _judged(function, own, cotangents[case], got, batch, precision):
                found[case, batch, what] = problem
    assert compilations(trainer) == (3 if ranges else 1), (
        trainer._record.compilations
    )  # two exact, then a range
    return found
