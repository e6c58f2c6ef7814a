"""Errors that depend on a tensor's values, such as a bad index, inside a `try` of the objective.

Elsewhere such an error ends the step, so a check is enough. Inside a `try`, whether it comes is a guess, as
any branch on a tensor's value is. If it comes for the batch in hand, the trace raises it too.
"""

import builtins
from types import (
    BuiltinFunctionType,
    EllipsisType,
    MethodDescriptorType,
    MethodWrapperType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...onnx_io import values
from ...onnx_io.torch_calls import TorchCall
from ...onnx_io.values import OnnxNode, Value
from ...support import trees
from ...support.private.dispatch import FakeTensor, without_dispatch_modes
from ...support.private.objects import dispatch_mode_count
from ...support.profile_hooks import Unobserved
from ..dynamism import WRONG_GUESS, Catching
from ..padding.arguments import mapped
from ..tracing.function_mode import FunctionMode
from . import host_ops, symbolic_numbers

_SUCCESS = "that an operator does not raise"
_FAILURE = "that an operator raises"
_IN_C = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_PLAIN = {FakeTensor, Tensor, torch.nn.Parameter, torch.Size, torch.dtype, torch.device}
_PLAIN |= {int, float, bool, str, NoneType, EllipsisType}


class ErrorGuessingMode(FunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _runs_no_users_code(function, (args, kwargs)):
            with Unobserved():  # under the guards' hooks, our own Python takes twice as long
                return self._guessing_errors(function, types, args, kwargs)
        return self._guessing_errors(function, types, args, kwargs)

    def _guessing_errors(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        trace = self.trace
        if trace.dynamism is None or trace.decomposing or trace.causes or not (catching := trace.catching()):
            return super().__torch_function__(function, types, args, kwargs)
        first_check, start = len(trace.checks), values.integers(()).node.serial
        result = super().__torch_function__(function, types, args, kwargs)
        with trace.recording():
            checks = [x for x in trace.checks[first_check:] if x.attrs["message"] != WRONG_GUESS]
            trace.checks[first_check:] = [x for x in trace.checks[first_check:] if x not in checks]
            results = [trace.memory.read(x).node for x in self._fakes_in(result)]
            nodes = sorted(values.toposort([*checks, *results], start), key=lambda node: node.serial)
            error = next(filter(None, map(self._guess_about, nodes)), None)
            if error is None:
                return result
            trace.require_exact((args, kwargs), "an operator raises an error that the objective catches")
            if _writes(function, kwargs or {}):
                raise UnsupportedError("an operator that writes in place raises an error, which is caught")
            if catching is Catching.READ:
                trace.refuse("it catches an error by name, whose text may show a tensor's values")
            error = self._eagers_error(function, args, kwargs or {}) or error
        raise error

    def _fakes_in(self, result: Any) -> list[Tensor]:
        tensors = map(torch.func.debug_unwrap, trees.tensors_in(result))
        return [x for x in tensors if type(x) is FakeTensor and self.trace.memory.find(x) is not None]

    def _guess_about(self, node: OnnxNode) -> Exception | None:
        """Guesses that the node will do as it does now. Returns its error, if that is to fail."""
        if node.op == "Check" and node.attrs["message"] != WRONG_GUESS:
            error = getattr(builtins, node.attrs["error"])(node.attrs["message"])
            return self._guess_whether(node.inputs[0], error)
        if node.op == "NegativeLogLikelihoodLoss":  # the one standard operator that checks for itself
            scores, labels = filter(None, node.inputs[:2])
            is_ignored = values.equal(labels, node.attrs["ignore_index"])
            is_valid = (labels >= 0) & (labels < scores.shape[1]) | is_ignored
            return self._guess_whether(values.every(is_valid), IndexError("a label is out of range"))
        if node.op != "Call" or not node.inputs or not TorchCall(node.attrs["description"]).fallible:
            return None
        return self._guess_about_call(node)

    def _guess_whether(self, holds: Any, error: Exception) -> Exception | None:
        does_hold = self._numbers_of(holds)
        self.trace.guesses.guess(holds if does_hold else ~holds, _SUCCESS if does_hold else _FAILURE)
        return None if does_hold else error

    def _guess_about_call(self, node: OnnxNode) -> Exception | None:
        trace, inputs = self.trace, [x for x in node.inputs if x is not None]
        for operand in inputs:
            self._numbers_of(operand)
        try:
            self._numbers_of(node.outputs[0])
        except UnsupportedError:
            raise
        except Exception as error:
            operands = [trace.memory.new(values.stopped(x), trace.device) for x in inputs]
            raises = host_ops.raises(node.attrs["description"], operands, host_ops.kind_of(error))
            trace.guesses.guess(trace.memory.read(raises), _FAILURE)
            return error
        trace.guesses.claim(_SUCCESS)  # no check is needed: any error of the program counts as a wrong guess
        return None

    def _numbers_of(self, value: Value) -> Any:
        if (numbers := self.trace.guesses.preview(value)) is None:
            raise UnsupportedError("an operator may raise an error that the objective would catch")
        with without_dispatch_modes():
            return numbers.item() if value.size == 1 and value.dtype == torch.bool else numbers

    def _eagers_error(self, function: Any, args: Any, kwargs: Any) -> Exception | None:
        """The error that eager PyTorch raises. It runs on the CPU, as a bad index would end a GPU process."""
        trace = self.trace

        def real(x: Any) -> Any:
            numbers = trace.guesses.preview(trace.value_of(x)) if isinstance(x, Tensor) else None
            with without_dispatch_modes():
                return x if numbers is None else numbers.cpu()

        args, kwargs = mapped(real, symbolic_numbers.baked((args, kwargs)))
        try:
            with without_dispatch_modes():
                function(*args, **kwargs)
        except Exception as error:
            return error
        return None


def _runs_no_users_code(function: Any, arguments: Any) -> bool:
    """Whether the call is of a function in C, on nothing that has methods or hooks of the user's."""
    has_users_mode = dispatch_mode_count() > 1  # the first is the tracer
    return type(function) in _IN_C and not has_users_mode and _is_plain(arguments)


def _is_plain(x: Any) -> bool:
    kind = type(x)
    if kind is tuple or kind is list or kind is dict:
        return all(map(_is_plain, x.values() if kind is dict else x))
    return _is_plain((x.start, x.stop, x.step)) if kind is slice else kind in _PLAIN


def _writes(function: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "")
    is_in_place = name.startswith(("__setitem", "__i")) or (name.endswith("_") and not name.endswith("__"))
    return is_in_place or kwargs.get("out") is not None
