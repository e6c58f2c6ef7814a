"""Sends the calls of a few operators to Python, in one thread, at no cost to any other operator.

A dispatch mode would see them all. This uses a dispatch key that torch keeps for its own tests, and that
comes before autocast and autograd. Its fallback is to fall through, and a thread includes it for a while.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from .dispatch import OpOverload, without_function_modes
from .lookup import lookup

# Takes an operator and its arguments. It returns the results, or `NotImplemented` to leave the call to torch.
Handler = Callable[[OpOverload, Sequence[Any], Mapping[str, Any]], Any]

_KEY_NAME = "TESTING_ONLY_GenericMode"
_parse_key = lookup("torch._C._dispatch_key_parse")
_keys_after = lookup("torch._C._dispatch_keyset_full_after")
_KeySet = lookup("torch._C.DispatchKeySet")
_including = lookup("torch._C._IncludeDispatchKeyGuard")
_excluding = lookup("torch._C._ExcludeDispatchKeyGuard")
_innermost_transform = lookup("torch._C._functorch.peek_interpreter_stack")
_HIGHER_ORDER_OPERATORS = lookup("torch._ops._higher_order_ops")
_FALLTHROUGH_OF_NEW_OPERATORS = lookup("torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS")
_FRAMES = "torch._C._dynamo.eval_frame"
_set_strategy = lookup(f"{_FRAMES}.set_code_exec_strategy")
_Strategy = lookup(f"{_FRAMES}._FrameExecStrategy")
_SKIP = lookup(f"{_FRAMES}._FrameAction.SKIP")

_registered: dict[OpOverload, Any] = {}
_this_thread = threading.local()  # not torch's own such storage, which in 2.11 frees what it is given


@functools.cache
def _key() -> Any:
    _registered[None] = library = torch.library.Library("_", "IMPL")  # which unregisters when it is freed
    library.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    _set_strategy(_kernel.__code__, _Strategy(_SKIP, _SKIP))  # Dynamo must not compile it, or what it calls
    # Higher-order operators are dispatched in Python, and each has its own keys to fall through.
    key = _parse_key(_KEY_NAME)
    _FALLTHROUGH_OF_NEW_OPERATORS.append(key)
    for operator in list(_HIGHER_ORDER_OPERATORS.values()):
        operator.fallthrough(key)
    return key


def _kernel(op: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    with without_function_modes():  # which have seen the call already
        handler = getattr(_this_thread, "handler", None)  # torch may pass the key on to a thread of its own
        # A transform such as `vmap` calls the operator again, on the tensors inside its wrappers.
        result = handler(op, args, kwargs) if handler and _innermost_transform() is None else NotImplemented
        if result is NotImplemented:
            return op.redispatch(keys & _keys_after(_key()), *args, **kwargs)
        return result


def register(op: OpOverload) -> None:
    """From now on, `intercepting` applies to this operator."""
    library = torch.library.Library(op.namespace, "IMPL")
    if _registered.setdefault(op, library) is library:
        library.impl(op, functools.partial(_kernel, op), _KEY_NAME, with_keyset=True)


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Inside, this thread's calls of the registered operators go to `handler`. Backward passes stay in it."""
    outer, _this_thread.handler = getattr(_this_thread, "handler", None), handler
    try:
        with _including(_key()), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _this_thread.handler = outer


def suspended() -> AbstractContextManager[None]:
    """Inside, no call is intercepted."""
    return _excluding(_KeySet(_key()))
