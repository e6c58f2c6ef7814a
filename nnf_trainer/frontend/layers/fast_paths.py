"""The fused kernels of `nn.MultiheadAttention` and the transformer encoder, for when no gradient is needed.

They do not compute what the modules' ordinary code does: padded rows become zeros, any mask is read as a
boolean one, and submodules are not called. So the trace takes them too, and does them in ordinary operators.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...support import trees
from ...support.patches import Patch
from ...support.private import layers as kernels
from ...support.private.objects import active_modes
from ..tracing import frames
from ..tracing.trace import Handlers, Trace

_CHOOSERS = {
    module.forward.__code__
    for module in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
}
_KEY_PADDING = 1  # torch's number for a mask of [batch, keys]


@dataclass(frozen=True)
class _Nested:
    """A nested tensor as it is traced: the rows with their padding, and which of them are padding."""

    rows: Tensor
    is_padding: Tensor
    is_nested: Tensor | bool  # for a mask with holes, eager uses the same kernels on a dense tensor


class FastPaths:
    def __init__(self, trace: Trace, mode: Any) -> None:
        """`mode` is the function mode that sees the ordinary operators."""
        self._trace, self._mode = trace, mode
        self._nested: dict[int, _Nested] = {}  # by the `id` of the rows
        self._has_no_holes: dict[FrameType, Tensor] = {}  # by the call of an encoder that asked

    def handlers(self) -> Handlers:
        handlers: Handlers = {
            kernels.IS_LEFT_ALIGNED: self._is_left_aligned,
            kernels.NESTED_FROM_MASK: self._nested_from_mask,
            kernels.ENCODER_LAYER: self._encoder_layer,
            kernels.MULTI_HEAD_ATTENTION: _multi_head_attention,
            Tensor.to_padded_tensor: self._to_padded,
        }
        return dict.fromkeys(handlers, lambda function, *a, **k: self._seen(handlers[function], *a, **k))

    def _seen(self, handler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._mode:
            return handler(*args, **kwargs)

    def check_operands(self, function: Any, operands: Any) -> None:
        """Refuses any use of a nested tensor but the encoder's own, which only passes it on."""
        if not self._nested or function in (kernels.ENCODER_LAYER, Tensor.to_padded_tensor):
            return
        is_question = getattr(function, "__name__", "") in ("__get__", "dim", "size")
        if not is_question and any(id(x) in self._nested for x in trees.tensors_in(operands)):
            self._nested.clear()
            self._trace.refuse("a layer of a TransformerEncoder works on a nested tensor")

    def _is_left_aligned(self, x: Tensor, is_real: Tensor) -> bool:
        """Always answers yes. Both answers lead to the same kernels, so the program selects at the end."""
        self._has_no_holes = {frames.caller(): (is_real[:, 1:] <= is_real[:, :-1]).all()}
        return True

    def _nested_from_mask(self, x: Tensor, is_real: Tensor, mask_check: bool = True) -> Tensor:
        is_nested = self._has_no_holes.pop(frames.caller(), True)
        is_padding = ~is_real
        if is_nested is True:  # unchecked, a mask only gives the lengths
            is_padding = torch.arange(x.shape[1], device=x.device) >= is_real.sum(1, keepdim=True)
        rows = x.masked_fill((is_padding & is_nested).unsqueeze(2), 0)
        self._nested[id(rows)] = _Nested(rows, is_padding, is_nested)
        return rows

    def _encoder_layer(self, x: Tensor, *options: Any) -> Tensor:
        if (nested := self._nested.pop(id(x), None)) is None:
            return _encoder_layer(x, *options)
        y = _encoder_layer(x, *options[:-2], nested.is_padding, _KEY_PADDING)
        self._nested[id(y)] = _Nested(y, nested.is_padding, nested.is_nested)
        return y

    def _to_padded(self, x: Tensor, padding: float, size: Any = None) -> Tensor:
        if (nested := self._nested.pop(id(x), None)) is None:
            raise UnsupportedError("a nested tensor is used")
        return x.masked_fill((nested.is_padding & nested.is_nested).unsqueeze(2), padding)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What the fused kernel computes. As there, a query that may see no key gives NaN."""
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    q, k, v = (F.linear(*x).unflatten(2, (heads, width // heads)).transpose(1, 2) for x in projections)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) != 0
    weights = None
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if mask is None else scores.masked_fill(mask, -math.inf)).softmax(-1)
        y, weights = weights @ v, weights.mean(1) if average_weights else weights
    elif mask is None:
        y = F.scaled_dot_product_attention(q, k, v)
    else:
        y = F.scaled_dot_product_attention(q, k, v, ~mask).masked_fill(mask.all(-1, keepdim=True), math.nan)
    return F.linear(y.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *options: Any) -> Tensor:
    """`options` are the rest of the kernel's arguments. Each layer there is a weight and then a bias."""
    projections: Any = options[:4]
    (is_gelu, norm_first, eps), norms = options[4:7], options[7:11]
    inner, outer, (mask, mask_type) = options[11:13], options[13:15], (*options[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        settings: Any = {"mask": mask, "need_weights": False, "mask_type": mask_type}
        return _multi_head_attention(x, x, x, width, heads, *projections, **settings)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *inner)
        return F.linear(F.gelu(hidden) if is_gelu else hidden.relu(), *outer)

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        y = block(F.layer_norm(x, (width,), weight, bias, eps) if norm_first else x)
        y = (y + x).to(y.dtype)  # the kernel adds in place, which shows under autocast
        x = y if norm_first else F.layer_norm(y, (width,), weight, bias, eps)
    return x


_has_torch_function = torch.overrides.has_torch_function


def _has_torch_function_in_eager(tensors: Sequence[Any]) -> bool:
    """For the modules that choose a fast path, our own modes do not count."""
    modes = active_modes() if sys._getframe(1).f_code in _CHOOSERS else []
    if not modes or any(not type(mode).__module__.startswith(__name__.partition(".")[0]) for mode in modes):
        return _has_torch_function(tensors)
    return any(kernels.overrides_functions(x) for x in tensors)


_QUESTION = Patch("has_torch_function", _has_torch_function_in_eager)


def allowed() -> contextlib.AbstractContextManager[None]:
    """Keeps the fast paths on inside our function modes. Any mode would otherwise turn them off."""
    return _QUESTION.on(torch.overrides)
