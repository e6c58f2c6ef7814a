"""The CTC loss with static shapes. Torch's own keeps a table whose size depends on the targets' lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...support.private.dispatch import CTC_LOSS, CTC_LOSS_BACKWARD


@torch.library.custom_op("nnf_trainer::ctc_loss", mutates_args=())
def _losses_and_slopes(
    log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    """Each sequence's loss and its gradient. With both in one call, torch's table never leaves it."""
    arguments = (log_probs, targets, frames.tolist(), lengths.tolist())
    losses, table = CTC_LOSS(*arguments, blank, zero_infinity)
    ones = torch.ones_like(losses)
    slopes = CTC_LOSS_BACKWARD(ones, *arguments, losses, table, blank, zero_infinity)
    return losses, slopes.contiguous()


@_losses_and_slopes.register_fake
def _shapes(log_probs: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return log_probs.new_empty(log_probs.shape[1]), log_probs.new_empty(log_probs.shape)


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, cotangent: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    return ctx.saved_tensors[0] * cotangent.unsqueeze(1), None, None, None, None, None


_losses_and_slopes.register_autograd(_backward, setup_context=_save)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Replaces `F.ctc_loss`."""
    batched = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    if torch.is_autocast_enabled(batched.device.type) and batched.element_size() == 2:
        batched = batched.float()
    frames, lengths = (torch.as_tensor(x).reshape(-1) for x in (input_lengths, target_lengths))
    losses, _ = _losses_and_slopes(batched, targets, frames, lengths, blank, zero_infinity)
    if zero_infinity:
        losses = losses.where(losses != torch.inf, 0)
    if reduction == "mean":
        return (losses / lengths.to(losses).clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" else losses.reshape(log_probs.shape[1:-1])
