"""What autograd knows of tensors and of the nodes of its graph."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
import torch.utils.checkpoint

from .lookup import lookup, require

AccumulateGrad: Any = lookup("torch._C._functions.AccumulateGrad")
running_node = lookup("torch._C._current_autograd_node")
execution_order = lookup("torch._C._current_graph_task_execution_order")  # of the nodes of this pass
clock = lookup("torch.autograd._get_sequence_nr")  # counts the nodes that this thread has made
mark_written = lookup("torch._C._increment_version")
is_profiling = lookup("torch.autograd._profiler_enabled")
_innermost_saved_tensor_hooks = lookup("torch._C._autograd._top_saved_tensors_default_hooks")
_push_saved_tensor_hooks = lookup("torch._C._autograd._push_saved_tensors_default_hooks")
_pop_saved_tensor_hooks = lookup("torch._C._autograd._pop_saved_tensors_default_hooks")
_is_forward_mode_enabled = lookup("torch._C._is_fwd_grad_enabled")
keeps_graph = lookup("torch._C._autograd._get_current_graph_task_keep_graph")  # in this backward pass

SavedTensorHooks = tuple[Callable[..., Any], Callable[..., Any]]  # one packs, and the other unpacks
require("torch.utils.checkpoint", "_checkpoint_hook", "_CheckpointFrame")

GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
require("torch.Tensor", "_base", "_version", *GRADIENT_HOOKS)
require("torch.autograd.function.BackwardCFunction", "_input_metadata", "_sequence_nr")

gradient_hooks = attrgetter(*GRADIENT_HOOKS)  # a tensor's tables of hooks, each of which may be None


def has_hooks_after_accumulating(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def is_in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running. Torch turns forward mode off for that."""
    return not _is_forward_mode_enabled()


def has_saved_tensor_hooks() -> bool:
    """Whether this thread is inside `saved_tensors_hooks`, as `save_on_cpu` and `checkpoint` are too."""
    return _innermost_saved_tensor_hooks(True) is not None


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost hooks, which alone see what autograd saves."""
    return _innermost_saved_tensor_hooks(True)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[list[SavedTensorHooks]]:
    """Removes all the hooks for a while, and gives them, the innermost first."""
    removed = []
    with contextlib.ExitStack() as restoring:
        while (hooks := saved_tensor_hooks()) is not None:
            _pop_saved_tensor_hooks()
            restoring.callback(_push_saved_tensor_hooks, *hooks)
            removed.append(hooks)
        yield removed


def all_saved_tensor_hooks() -> list[SavedTensorHooks]:
    if not has_saved_tensor_hooks():
        return []
    with without_saved_tensor_hooks() as hooks:
        return hooks


class CheckpointCall:
    """Torch's own record of one call of `checkpoint(..., use_reentrant=False)`."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.repeats_draws: bool = _free_variable(frame.recompute_fn, "preserve_rng_state")

    @staticmethod
    def behind(hooks: SavedTensorHooks) -> "CheckpointCall | None":
        """The call that entered these hooks for its first run."""
        pack, _ = hooks
        is_first_run = pack.__qualname__.startswith("_checkpoint_hook.")
        return CheckpointCall(_free_variable(pack, "frame")) if is_first_run else None

    def intercept(self, describe: Callable[[torch.Tensor], Any], around: Callable[..., None]) -> None:
        """Wraps recomputations, and has torch compare by `!=` what `describe` says of each saved tensor."""
        self._frame.metadata_fn = describe
        self.wrap_recomputation(around)

    def wrap_recomputation(self, around: Callable[..., None]) -> None:
        """Has each recomputation go through `around(function, *args)`."""
        self._frame.recompute_fn = functools.partial(around, self._frame.recompute_fn)


@contextlib.contextmanager
def unwinding_checkpoints() -> Iterator[None]:
    """Leaves the contexts of each `checkpoint` that an error passes through.

    In torch 2.11 a generator holds them, so its hooks and modes would stay on for as long as the error lives.
    """
    try:
        yield
    except BaseException as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals is vars(torch.utils.checkpoint):
                for held in filter(inspect.isgenerator, list(frame.f_locals.values())):
                    held.close()
        raise


def _free_variable(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's base if it is a view, and otherwise itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """How many writes to its memory autograd has seen."""
    return tensor._version


def made_at(node: Any) -> int:
    """What `clock` said when the node was made."""
    return node._sequence_nr()


def result_types(ctx: Any) -> Any:
    """The shape, dtype and device of each result of a custom Function."""
    return ctx._input_metadata


def saved_slots(node: Any) -> list[Any]:
    """The slots, or tuples of slots, in which a node keeps the tensors that its backward reads."""
    names = _saved_names(node.__class__)
    # In training, batch norm and its derivative save the running statistics, but never read them.
    if getattr(node, "_saved_training", False) or getattr(node, "_saved_train", False):
        names = [name for name in names if "running" not in name]
    if node.name().startswith("NativeLayerNormBackward"):  # likewise its bias
        names = [name for name in names if "bias" not in name]
    return [getattr(node, name) for name in names]


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_freed(node: Any) -> bool:
    """Whether a backward pass has freed the tensors that the node saved, so that another would raise."""
    try:
        for name in _saved_names(node.__class__):
            slots = getattr(node, name)
            if all(x is None or x.data is None for x in (slots if isinstance(slots, tuple) else [slots])):
                getattr(node, name.removeprefix("_raw"), None)  # which raises, unless nothing was saved
    except RuntimeError:
        return True
    return False
