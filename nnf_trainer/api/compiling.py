"""`nnf_trainer.compile`: the user's own step function, unchanged."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..binding.target import JitOptions
from ..codegen_flags import parse_flags, require_defaults
from ..jit.fallback import Record
from ..jit.verification.comparison import Parity
from ..support.process import Turn, is_compiling
from ..training.hosted_step import HostedStep
from ..training.step_function import StepFunction
from .explanation import Explanation, explain

_METHODS = "_nnf_trainer_methods"  # an attribute of each object on which a compiled method has been called


def compile(
    function: Callable[..., Any] | None = None,
    *,
    strict: bool = False,
    verify: bool = True,
    codegen_flags: Mapping[str, Any] | None = None,
) -> Any:
    """Compiles a function that may have `backward()`, optimizers, schedulers and `.item()` inside.

    Calling the result has the effect of calling the function, to rounding, or it says why it runs in eager
    PyTorch. It is also a decorator, with or without arguments, on functions and methods. Given a module, it
    is `torch.compile(module, backend="nnf")`.

    Args:
        function: The step, or a module.
        strict: Compile every call but those that make the function's state, such as the first, and raise
            `UnsupportedError` in place of falling back to eager PyTorch.
        verify: Check each program against eager PyTorch, when it is new and now and then after that.
        codegen_flags: NNFusion's flags, but for those that say what a Trainer is to do.
    """
    if function is None:
        return functools.partial(compile, strict=strict, verify=verify, codegen_flags=codegen_flags)
    if isinstance(function, nn.Module):
        from ..dynamo import backend  # which imports Dynamo's graphs, and so takes a while

        if not verify:
            raise ValueError("a compiled module is always verified: verify=False is for a function")
        return torch.compile(function, backend=backend, options={**(codegen_flags or {}), "strict": strict})
    if not callable(function):
        raise TypeError(f"compile takes a function or a module, not {type(function).__name__}")
    if any(test(function) for test in (inspect.isgeneratorfunction, inspect.iscoroutinefunction)):
        raise TypeError("compile takes a plain function, and not a generator or a coroutine")
    flags = parse_flags(codegen_flags)
    require_defaults(flags, ("autodiff", "training_mode", "training_optimizer"), "nnf_trainer.compile")
    return CompiledFunction(function, JitOptions(flags, strict=strict, verify=verify))


class CompiledFunction:
    """What `compile` makes of a function."""

    def __init__(self, function: Callable[..., Any], options: JitOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._turn, self._record = Turn(), Record(subject=f"{StepFunction(function).name}()")
        self._forget_programs()

    def _forget_programs(self) -> None:
        # The function keeps its caller's grad mode. These are for `no_grad`, and for the usual one.
        self._steps = [
            HostedStep(StepFunction(self._function), self._options, self._record) for _ in range(2)
        ]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():  # it is a part of another function, which is compiled whole
            return self._function(*args, **kwargs)
        with self._turn.lock:
            return self._steps[torch.is_grad_enabled()].call(args, kwargs)

    def check(self, /, *args: Any, **kwargs: Any) -> Parity:
        """Compares the results and all that a call writes with eager PyTorch's. Changes nothing."""
        batch = self._steps[torch.is_grad_enabled()].like_the_last(args, kwargs)
        with self._turn.lock, self._steps[torch.is_grad_enabled()].settled(batch) as step:
            return step.check(batch)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Kernels, memory and time of a call, and why anything recompiled or fell back. Changes nothing."""
        batch = self._steps[torch.is_grad_enabled()].like_the_last(args, kwargs)
        with self._turn.lock, self._steps[torch.is_grad_enabled()].settled(batch) as step:
            return explain(step, batch)

    def close(self) -> None:
        """Frees the compiled programs, with their device graphs and memory. A later call compiles again."""
        with self._turn.lock, ExitStack() as closing:
            closing.callback(self._forget_programs)
            for step in self._steps:
                closing.callback(step.close)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it has programs of its own for each object."""
        if instance is None or not inspect.isfunction(inspect.unwrap(self._function)):
            return self
        if is_compiling() or not hasattr(instance, "__dict__"):
            return types.MethodType(self, instance)
        methods = vars(instance).get(_METHODS)
        if methods is None or methods.instance is not instance:  # a shallow copy has its original's
            methods = vars(instance)[_METHODS] = _Methods(instance)
        if self not in methods.compiled:
            methods.compiled[self] = CompiledFunction(
                types.MethodType(self._function, instance), self._options
            )
        return methods.compiled[self]

    def __reduce__(self) -> Any:
        """A copy compiles for itself. A decorated function is stored by its name, as a plain one is."""
        function = self._function
        is_decorated = inspect.isfunction(function) and function.__globals__.get(function.__name__) is self
        return function.__name__ if is_decorated else (CompiledFunction, (function, self._options))


class _Methods:
    """The compiled methods of one object. They do not go into a copy of it, nor into a file."""

    def __init__(self, instance: Any) -> None:
        self.instance = instance
        self.compiled: dict[CompiledFunction, CompiledFunction] = {}

    def __reduce__(self) -> Any:
        return type(None), ()
