"""The tracer's function mode, for torch functions that must be seen whole or that bypass the dispatcher."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph import as_torch
from ...onnx_io import collectives
from ...support import trees
from ...support.private.dispatch import PACK_SEQUENCES, UNPACK_SEQUENCES, FakeTensor
from .. import exchanges
from ..autograd.hooks import AutogradUses
from ..layers import causal_bias, cells, ctc, fast_paths, foreach, lazy, loss_scaling
from ..layers.fused import FusedLayers
from ..objective import Objective
from ..padding import packing
from ..padding.mode import Padder
from ..padding.symbolic import SymbolicSize
from ..scalars import symbolic_numbers
from ..scalars.reads import ValueReads
from .data_and_resize import Replacements
from .strides import SHOWS_STRIDES, views_or_copies
from .subscripts import Subscripts
from .trace import Handlers, Trace


def _deep_copy(function: Any, tensor: Tensor, memo: Any) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class FunctionMode(FusedLayers):
    def __init__(self, trace: Trace, autograd: AutogradUses, padder: Padder | None, others: Handlers) -> None:
        super().__init__(trace, padder)
        self.touched: dict[int, Tensor] = {}  # the real tensors that the objective has used in any way
        self._autograd = autograd
        self._fast_paths = fast_paths.FastPaths(trace, self)
        self._handlers: Handlers = {
            **self._fast_paths.handlers(),
            **autograd.handlers(),
            **loss_scaling.handlers(),
            **ValueReads(trace, padder.sizes if padder else None).handlers(),
            **Replacements(trace).handlers(),
            **Subscripts(trace).handlers(),
            Tensor.__deepcopy__: _deep_copy,
            F.ctc_loss: lambda _, *args, **kwargs: ctc.ctc_loss(*args, **kwargs),
            torch.lstm_cell: lambda _, *args: cells.lstm_cell(*args),
            torch.gru_cell: lambda _, *args: cells.gru_cell(*args),
            as_torch.require: lambda _, *check: trace.check(*check),
            **others,
        }
        if padder is not None:
            self._handlers[PACK_SEQUENCES] = lambda _, *args: packing.pack(padder, *args)
            self._handlers[UNPACK_SEQUENCES] = lambda _, *args: packing.unpack(*args)

    @contextlib.contextmanager
    def following(self, objective: Objective) -> Iterator[None]:
        """Enters the mode, and patches the places where torch decides without calling a torch function."""
        stopping = lazy.stopping_at_lazy_modules(self.trace, objective.modules.values())
        with stopping, fast_paths.allowed(), causal_bias.constructible(), self:
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._fast_paths.check_operands(function, (args, kwargs))
        self.trace.copied_views.refresh((args, kwargs))
        result = self._call(function, types, args, kwargs)
        self.trace.copied_views.push_writes()
        return result

    def _call(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        self._autograd.check_contexts()
        if foreach.can_open(function, args):
            with self:
                return foreach.opened(function, *args, **kwargs or {})
        self.touched |= {id(x): x for x in trees.tensors_in((args, kwargs)) if type(x) is not FakeTensor}
        if (result := symbolic_numbers.call_with_inputs(function, args, kwargs or {})) is not NotImplemented:
            return result
        args, kwargs = symbolic_numbers.baked((args, kwargs or {}), keep=SymbolicSize)
        if resized := self.trace.captures.resized:
            leaves, structure = trees.flatten((args, kwargs))
            args, kwargs = trees.unflatten(structure, [resized.get(id(x), x) for x in leaves])
        if function is torch.autograd.grad:  # its results would have capacities for sizes
            self.trace.require_exact((args, kwargs), "autograd.grad takes it")
        if function in self._handlers:
            return self._handlers[function](function, *args, **kwargs)
        if collectives.is_collective(function):
            return collectives.run(
                function, args, kwargs, functools.partial(exchanges.collective, self.trace)
            )
        result = super().__torch_function__(function, types, args, kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        if name in SHOWS_STRIDES:
            self.trace.rebindings.are_strides_shown = True
        elif views_or_copies(name, kwargs) and args and isinstance(result, Tensor):
            result = self.trace.copied_views.viewed_or_copied(result, args[0], name == "contiguous")
        self.trace.strides.note_call(name, args, kwargs, result)
        return result
