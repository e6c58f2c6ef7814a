"""Functions that give a tensor other memory: assignment to `.data`, and resizing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...support import trees
from ...support.private.dispatch import FakeTensor
from .trace import Handlers, Trace


class Replacements:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def handlers(self) -> Handlers:
        data: Any = Tensor.data
        return {
            data.__get__: self._get_data,
            data.__set__: self._set_data,
            Tensor.resize_: self._resize,
            torch.fused_moving_avg_obs_fake_quant: self._fake_quantize,
        }

    def _get_data(self, function: Any, tensor: Tensor) -> Tensor:
        with self._trace.recording():
            fake = self._trace.captures.fake(tensor)
        return function(fake)

    def _set_data(self, function: Any, tensor: Tensor, data: Tensor) -> None:
        trace = self._trace
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
        trace.require_exact((tensor, data), "a tensor's .data is replaced")
        if (tensor.shape, tensor.dtype, tensor.device) != (data.shape, data.dtype, data.device):
            trace.refuse("a tensor's .data is replaced by one of another shape, dtype or device")
            return
        with trace.recording():
            trace.rebindings.note(tensor)
            data = trace.captures.fake(data)
            if isinstance(tensor, FakeTensor):
                function(tensor, data)
            else:
                trace.rebindings.rebind_real(tensor, data)

    def _resize(self, function: Any, tensor: Tensor, *sizes: Any) -> Tensor:
        """A buffer is left as it is, and a fake of the new shape takes its place from here on."""
        shape = tuple(trees.flatten(sizes)[0])
        if isinstance(tensor, FakeTensor) or shape == tensor.shape or tensor.requires_grad:
            return function(tensor, *sizes)
        growth = torch.Size(shape).numel() - tensor.numel()
        resized = F.pad(tensor.flatten(), (0, growth)).view(shape).detach()
        self._trace.captures.resized[id(tensor)] = resized
        return resized

    def _fake_quantize(self, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """At its first call by channel, the kernel itself would size the observer's buffers."""
        switches, buffers, options = args[:2], args[2:6], args[6:]
        channel_axis, by_channel = options[3:5] if len(options) > 4 else (0, False)
        if by_channel and buffers[0].numel() == 0:
            channels = x.shape[channel_axis]
            low, high, scale, zero_point = (self._resize(Tensor.resize_, old, channels) for old in buffers)
            buffers = (low.fill_(torch.inf), high.fill_(-torch.inf), scale, zero_point)
        return function(x, *switches, *buffers, *options, **kwargs)
