"""Rules for matrix products, norms and losses."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....onnx_io import torch_calls
from ..axes import Axis
from ..extents import Extent
from ..padded import NeedsExactSizes, Padded, broadcast_axes, common_axis
from .indexing import positions_in
from .reductions import centred, widened
from .table import UNKNOWN, Operation, rule

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)  # torch's numbers for a loss's reduction


def _factors(a: Padded, b: Padded) -> tuple[Tensor, Tensor, list[Axis]]:
    """Two batches of matrices, ready to be multiplied, and the axes of the product."""
    for dim in range(a.rank - 2):
        axis = common_axis((a.axes[dim], b.axes[dim]))
        a, b = a.fitted(dim, axis), b.fitted(dim, axis)
    inner = common_axis((a.axes[-1], b.axes[-2]))
    a, b = a.fitted(-1, inner), b.fitted(-2, inner)
    # Each one's gradient sums over the other's outer axis.
    left, right = a.masked((-2, -1) if b.needs_grad else -1), b.masked((-2, -1) if a.needs_grad else -2)
    return left, right, [*a.axes[:-1], b.axes[-1]]


@rule("mm.default", "bmm.default")
def product(operation: Operation, a: Padded, b: Padded) -> Padded:
    left, right, axes = _factors(a, b)
    return a.result(operation(left, right), axes).grad_masked((-2, -1))


@rule("addmm.default", "baddbmm.default")
def added_product(operation: Operation, addend: Padded, a: Padded, b: Padded, **scales: Any) -> Padded:
    left, right, axes = _factors(a, b)
    addend = addend if addend.is_full and all(x.is_one for x in addend.axes[:-1]) else addend.aligned(axes)
    if addend.is_full and addend.rank and not addend.axes[-1].is_one:
        addend = addend.fitted(-1, axes[-1])
    return a.result(operation(addend, left, right, **scales), axes).grad_masked()


@rule("_grouped_mm")
def grouped_product(
    operation: Operation, a: Padded, b: Padded, offs: Padded | None = None, *args: Any, **kwargs: Any
) -> Padded:
    """The groups lie within the real rows, so the operator reads no padding."""
    if offs is None or (a.rank, b.rank) != (2, 3) or not (b.is_full and offs.is_full):
        raise NeedsExactSizes
    a.require_full(1)
    a = a.compacted(0)
    ends = offs.tensor.clamp(max=a.scalar(a.shape[0])).to(offs.tensor.dtype)
    return a.result(operation(a.tensor.contiguous(), b, ends, *args, **kwargs), [a.axes[0], b.axes[2]])


@rule("mv", "dot")
def vector_product(operation: Operation, a: Padded, b: Padded) -> Padded:
    matrix = a if a.rank == 2 else operation.other(aten.unsqueeze.default, a, 0)
    column = operation.other(aten.mm.default, matrix, operation.other(aten.unsqueeze.default, b, 1))
    return operation.other(aten.squeeze.dims, column, [1] if a.rank == 2 else [0, 1])


@rule("native_layer_norm", "_fused_rms_norm")
def row_norm(operation: Operation, x: Padded, shape: Sequence[int], *args: Any) -> tuple[Padded, ...]:
    """The padding is given numbers that have a finite norm."""
    outer = x.rank - len(shape)
    x.require_full(range(outer, x.rank))
    rows, is_real = x.tensor, x.is_real()
    if any(type(y) is Padded and y.needs_grad for y in args):
        ramp = x.positions(math.prod(shape)).view(shape).clamp(max=1).to(rows.dtype)
        rows = rows if is_real is None else torch.where(is_real, rows, ramp)
    y, *statistics = operation(rows, shape, *args)
    return x.holding(y).grad_masked(), *(x.result(z, [*x.axes[:outer], *z.shape[outer:]]) for z in statistics)


def _by_channel(x: Padded, vector: Padded) -> Tensor:
    """A vector, ready to be broadcast along the second axis of `x`."""
    return vector.fitted(0, x.axes[1]).tensor.view(-1, *[1] * (x.rank - 2))


def _scaled(x: Padded, normal: Tensor, weight: Padded | None, bias: Padded | None) -> Padded:
    """`normal` is finite in the padding."""
    normal = normal if weight is None else normal * _by_channel(x, weight)
    normal = normal if bias is None else normal + _by_channel(x, bias)
    return x.holding(normal.to(x.tensor.dtype)).grad_masked()


@rule("native_batch_norm", "cudnn_batch_norm")
def batch_norm(
    operation: Operation,
    x: Padded,
    weight: Padded | None,
    bias: Padded | None,
    running_mean: Padded | None,
    running_var: Padded | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Padded, ...]:
    others = (UNKNOWN,) * (3 if operation.name.startswith("cudnn") else 2)
    if not training:
        x.require_full(1)
        y = operation(x.masked(), weight, bias, running_mean, running_var, training, momentum, eps)[0]
        return x.holding(y).grad_masked(), *others
    dims = [0, *range(2, x.rank)]
    mean, deviations = centred(widened(x), dims)
    squares, count = deviations.square().sum(dims, keepdim=True), x.count(dims)
    with torch.no_grad():
        for running, moment in ((running_mean, mean.tensor), (running_var, squares / (count - 1))):
            if running is not None:
                x.require_full(1)
                running.tensor.data.mul_(1 - momentum).add_(moment.flatten(), alpha=momentum)
    return _scaled(x, deviations * (squares / count + eps).rsqrt(), weight, bias), *others


@rule("native_group_norm")
def group_norm(
    operation: Operation, x: Padded, weight: Padded | None, bias: Padded | None, *sizes: Any
) -> tuple[Padded, ...]:
    *_, groups, eps = sizes
    x.require_full(1)
    rows, channels = x.axes[0], x.axes[1].capacity
    grouped = x.result(x.tensor.unflatten(1, (groups, -1)), [rows, groups, channels // groups, *x.axes[2:]])
    dims = list(range(2, grouped.rank))
    _, deviations = centred(widened(grouped.with_fill(0)), dims)
    variance = deviations.square().sum(dims, keepdim=True) / grouped.count(dims)
    return _scaled(x, (deviations * (variance + eps).rsqrt()).flatten(1, 2), weight, bias), UNKNOWN, UNKNOWN


@rule("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss")
@rule("binary_cross_entropy", "binary_cross_entropy_with_logits")
def elementwise_loss(operation: Operation, *args: Any, **kwargs: Any) -> Padded:
    given = torch_calls.bound(operation.op, args, kwargs)
    reduction = given.pop("reduction", _MEAN)
    operands = {name: x for name, x in given.items() if type(x) is Padded}
    axes = broadcast_axes(x.axes for x in operands.values())
    for name, x in operands.items():
        x = x.aligned(axes)
        given[name] = (
            x.with_fill(fill=0.5) if operation.name == "binary_cross_entropy" else x
        )  # it checks them
    losses = args[0].result(operation(given.pop("self"), **given, reduction=_NONE), axes)
    if reduction == _NONE:
        return losses
    return operation.other(aten.mean.default if reduction == _MEAN else aten.sum.default, losses)


@rule("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    operation: Operation, x: Padded, target: Padded, weight: Padded | None, reduction: int, ignored: Extent
) -> tuple[Padded, Padded]:
    """The padding's targets become the one that is ignored."""
    if x.rank == 1 or target.tensor.dtype != torch.int64:
        raise NeedsExactSizes
    x = x.compacted(1)
    for dim in range(target.rank):
        target = target.fitted(dim, x.axes[dim + (dim > 0)])
    if not isinstance(ignored, int):  # -1 stands for it, and labels that were negative stay out of range
        labels = torch.where(target.tensor < 0, target.tensor.clamp(max=-2), target.tensor)
        target, ignored = target.holding(labels.masked_fill(target.tensor == x.scalar(ignored), -1)), -1
    classes = target.masked(fill=ignored)
    if not x.axes[1].is_full:
        positions_in(x, 1, target.holding(classes.masked_fill(classes == ignored, 0)))
    weight = None if weight is None else weight.fitted(0, x.axes[1])
    loss, total = operation(x, classes, weight, reduction, ignored)
    return target.holding(loss) if reduction == _NONE else operation.whole(loss), operation.whole(total)
