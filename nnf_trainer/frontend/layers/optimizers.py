"""Records the arithmetic of torch's own optimizers as one `Update` node for each parameter group.

An optimizer's `step` is traced as any Python is, with its closure, hooks and wrappers. It ends in a function
of lists of tensors, such as `torch.optim.adam.adam`, and only that is replaced.
"""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...graph.optimizers import COUNTER, RULES
from ...onnx_io import values
from ...onnx_io.values import OnnxNode, Value
from ...support.patches import Patch
from ..scalars.symbolic_numbers import is_symbolic
from ..tracing.trace import Trace


class _Functional(NamedTuple):
    """The function behind an optimizer, and the names of its parameters."""

    optimizer: type
    name: str
    gradients: str
    state: Mapping[str, str]  # the list for each entry of the state. An entry that is not in use has none

    @property
    def module(self) -> Any:
        return sys.modules[self.optimizer.__module__]


_COUNTS = {COUNTER: "state_steps"}
_MOMENTUM = {"momentum_buffer": "momentum_buffer_list"}
_ADAM = {key: f"{key}s" for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")}
_RMSPROP = {key: f"{key}s" for key in ("square_avg", "grad_avg")}
_FUNCTIONALS = (
    _Functional(torch.optim.SGD, "sgd", "d_p_list", _MOMENTUM),
    _Functional(torch.optim.Adam, "adam", "grads", _COUNTS | _ADAM),
    _Functional(torch.optim.RMSprop, "rmsprop", "grads", _COUNTS | _RMSPROP | _MOMENTUM),
    _Functional(torch.optim.Adagrad, "adagrad", "grads", _COUNTS | {"sum": "state_sums"}),
)
# With any of these, torch's own code is traced.
_BEYOND_RULES = ("differentiable", "has_complex", "has_sparse_grad")

_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def _replacement(functional: _Functional) -> Callable[..., None]:
    original = getattr(functional.module, functional.name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> None:
        trace = _trace.get()
        if trace is None or not _record(trace, functional, signature.bind(*args, **kwargs).arguments):
            original(*args, **kwargs)

    return function


_PATCHES = [(Patch(x.name, _replacement(x)), x.module) for x in _FUNCTIONALS]


@contextlib.contextmanager
def recorded_whole(trace: Trace) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_trace.reset, _trace.set(trace))
        for patch, module in _PATCHES:
            stack.enter_context(patch.on(module))
        yield


def _is_on(option: Any) -> bool:
    return isinstance(option, Tensor) or bool(option)


def _record(trace: Trace, functional: _Functional, arguments: Mapping[str, Any]) -> bool:
    """Says whether our rule covers the call."""
    rule, weights = RULES[functional.optimizer], arguments["params"]
    options = [key for key in rule.options if _is_on(arguments.get(key))]
    state = {key: arguments[name] for key, name in functional.state.items() if arguments[name]}
    written = [x for column in (weights, *state.values()) for x in column]
    gradients, skips = arguments[functional.gradients], None
    with trace.recording():
        if any(_is_on(arguments.get(key)) for key in _BEYOND_RULES) or not _fits(weights, state, written):
            return False
    if arguments.get("found_inf") is not None:  # a fused optimizer does a part of `GradScaler`'s work
        skips = arguments["found_inf"].reshape(()) == 1
    if (scale := arguments.get("grad_scale")) is not None:
        for gradient in gradients:
            gradient.div_(scale.reshape(()) if skips is None else scale.reshape(()).masked_fill(skips, 1))
    with trace.recording():
        read = [*gradients, *written]
        operands = [*(_scalar(trace, arguments[key]) for key in rule.scalars), *map(trace.edges.read, read)]
        node = OnnxNode(
            "Update",
            operands,
            [x.type for x in operands[-len(written) :]],
            optimizer=functional.optimizer.__name__,
            options=" ".join(options),
            state=" ".join(state),
            on_cpu=int(weights[0].is_cpu),
        )
        for tensor, old, new in zip(written, operands[-len(written) :], node.outputs):
            value = new if skips is None else values.where(trace.edges.read(skips), old, new)
            trace.edges.write(tensor, value, tracked=False)
    return True


def _fits(weights: list[Tensor], state: Mapping[str, list[Any]], written: list[Any]) -> bool:
    """Whether each weight comes once, and has state of its own shape and dtype."""
    if not written or torch.is_grad_enabled() or not all(isinstance(x, Tensor) for x in written):
        return False
    counts = {(x.shape, x.dtype) for x in state.get(COUNTER, ())}
    moments = [pair for key, column in state.items() if key != COUNTER for pair in zip(weights, column)]
    return (
        len(set(map(id, written))) == len(written)
        and all(len(column) == len(weights) for column in state.values())
        and counts in (set(), {((), torch.float32)}, {((), torch.float64)})
        and all((x.shape, x.dtype) == (weight.shape, weight.dtype) for weight, x in moments)
    )


def _scalar(trace: Trace, number: Any) -> Value:
    if isinstance(number, Tensor):
        return values.cast(values.reshape(trace.edges.read(number), ()), torch.float64)
    return values.lifted(number.as_value() if is_symbolic(number) else float(number), torch.float64)
