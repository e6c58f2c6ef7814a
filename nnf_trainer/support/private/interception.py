"""Sends the calls of a few operators to Python, in one thread, at no cost to any other operator.

A dispatch mode would see them all. This uses a dispatch key that torch keeps for its own tests, and that
comes before autocast and autograd. Its fallback is to fall through, and a thread includes it for a while.
"""

import functools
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
# Unlike Python's thread-local storage, this goes with a backward pass to autograd's threads.
_is_stashed = lookup("torch._C._is_key_in_tls")
_stashed = lookup("torch._C._get_obj_in_tls")
_stash = lookup("torch._C._stash_obj_in_tls")
_FRAMES = "torch._C._dynamo.eval_frame"
_set_strategy = lookup(f"{_FRAMES}.set_code_exec_strategy")
_Strategy = lookup(f"{_FRAMES}._FrameExecStrategy")
_SKIP = lookup(f"{_FRAMES}._FrameAction.SKIP")

_registered: dict[OpOverload, Any] = {}


@functools.cache
def _key() -> Any:
    _registered[None] = library = torch.library.Library("_", "IMPL")  # which unregisters when it is freed
    library.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    _set_strategy(_kernel.__code__, _Strategy(_SKIP, _SKIP))  # Dynamo must not compile it, or what it calls
    return _parse_key(_KEY_NAME)


def _kernel(op: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    with without_function_modes():  # which have seen the call already
        # A transform such as `vmap` calls the operator again, on the tensors inside its wrappers.
        result = _stashed(__name__)(op, args, kwargs) if _innermost_transform() is None else NotImplemented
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
    """Inside, this thread's calls of the registered operators go to `handler`."""
    outer = _stashed(__name__) if _is_stashed(__name__) else None
    _stash(__name__, handler)
    try:
        with _including(_key()):
            yield
    finally:
        _stash(__name__, outer)


def suspended() -> AbstractContextManager[None]:
    """Inside, no call is intercepted."""
    return _excluding(_KeySet(_key()))
