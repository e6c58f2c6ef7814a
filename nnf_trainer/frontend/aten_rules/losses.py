"""The losses that most models end in. The others go through torch's decompositions."""

from typing import Any

from ...onnx_io.values import Value, apply, cast, emit, reduce, stopped, unsqueeze, where, widened
from .pointwise import arithmetic
from .reductions import average
from .table import Site, rule

_REDUCTIONS = ("none", "mean", "sum")  # by torch's numbering


def _reduced(losses: Value, reduction: int) -> Value:
    if _REDUCTIONS[reduction] == "none":
        return losses
    return average(losses) if _REDUCTIONS[reduction] == "mean" else reduce("ReduceSum", losses)


@rule("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    site: Site, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> list[Value | None]:
    if not x.size:
        return NotImplemented
    if target.dtype.is_floating_point:
        raise RuntimeError(f"class labels must be integers, not {target.dtype}")
    x = widened(x if x.rank > 1 else unsqueeze(x, 0))  # ONNX needs a batch axis
    target = target if target.rank else unsqueeze(target, 0)
    inputs = [x, target] if weight is None else [x, target, cast(stopped(weight), x.dtype)]
    attrs = {"reduction": _REDUCTIONS[reduction], "ignore_index": ignored}
    shape = target.shape if _REDUCTIONS[reduction] == "none" else ()
    return [emit("NegativeLogLikelihoodLoss", inputs, shape, **attrs), None]


@arithmetic("mse_loss")
def mse_loss(site: Site, x: Value, target: Value, reduction: int = 1) -> Value:
    error = x - target
    return _reduced(error * error, reduction)


@arithmetic("soft_margin_loss_backward")
def soft_margin_loss_backward(site: Site, g: Value, x: Value, target: Value, reduction: int) -> Value:
    """Torch's decomposition subtracts a sigmoid from 1, which loses the slope where the margin is wide."""
    slopes = -target * apply("Sigmoid", -target * x) * g
    return slopes / x.size if _REDUCTIONS[reduction] == "mean" else slopes


@arithmetic("binary_cross_entropy_with_logits", differentiable=False)
def binary_cross_entropy_with_logits(
    site: Site,
    x: Value,
    target: Value,
    weight: Value | None = None,
    positive_weight: Value | None = None,
    reduction: int = 1,
) -> Value:
    log_sigmoid = where(x < 0, x, 0) - apply("Log1p", apply("Exp", -apply("Abs", x)))
    if positive_weight is not None:
        log_sigmoid = log_sigmoid * ((positive_weight - 1) * target + 1)
    losses = (1 - target) * x - log_sigmoid
    return _reduced(losses if weight is None else losses * weight, reduction)


@rule("binary_cross_entropy", differentiable=False)
def binary_cross_entropy(site: Site, x: Value, target: Value, *options: Any) -> Value:
    """Adds the checks that torch's decomposition leaves out."""
    for name, value in {"input": x, "target": target}.items():
        is_probability = (value >= 0) & (value <= 1)
        site.check(is_probability, RuntimeError, f"all elements of {name} should be between 0 and 1")
    return NotImplemented
