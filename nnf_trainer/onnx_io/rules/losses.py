"""Classification losses."""

import torch

from ...graph import composites, ops
from ...graph.ir import Node, apply, full, reshape
from .context import Context, rounded_once


@rounded_once
def NegativeLogLikelihoodLoss(
    ctx: Context,
    x: Node,
    target: Node,
    weight: Node | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Node:
    classes = x.shape[1]
    if target.shape != ops.resized(x.shape, 1):
        raise ValueError(f"labels of shape {target.shape} do not fit scores of shape {x.shape}")
    if ignore_index is None:
        counted = full(target.shape, True, torch.bool)
    else:
        counted = apply("ne", target, ignore_index)
    in_range = (target >= 0) & (target < classes)
    message = f"a label is out of range: there are {classes} classes"
    ctx.check(in_range | ~counted, IndexError, message)
    labels = ops.cast(target, torch.int32)
    losses = -reshape(ops.gather(x, ops.unsqueeze(labels, 1), 1), target.shape)
    if weight is None:
        weights = full(target.shape, 1, x.dtype)
    else:
        weights = ops.where(counted, ops.take(weight, labels, 0), 0)  # an ignored row's weight may be inf
        losses = losses * weights
    losses = ops.where(counted, losses, 0)
    if reduction == "none":
        return losses
    total = ops.reduce("sum", losses, keepdims=False)
    if reduction == "sum":
        return total
    return total / ops.reduce("sum", ops.where(counted, weights, 0), keepdims=False)


def SoftmaxCrossEntropyLoss(
    ctx: Context,
    scores: Node,
    target: Node,
    weight: Node | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Node]:
    logs = composites.log_softmax(scores, 1)
    loss = NegativeLogLikelihoodLoss(
        ctx, logs, target, weight, ignore_index=ignore_index, reduction=reduction
    )
    return [loss, logs]
