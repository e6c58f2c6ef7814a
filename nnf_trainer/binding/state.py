"""The tensors that a program uses in place: weights, buffers, captured tensors and optimizer state."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..errors import UnsupportedError
from ..frontend.tracing.captures import in_memory_order
from ..graph.optimizers import NORM, UpdatePlan
from ..guards.facts import Fact, hook_fact, hooks_of
from ..guards.guard import Guard, layout_guard, layout_of
from ..guards.python.introspection import are_identical
from ..pipeline import Compiled
from ..support.private.objects import mark_stepped, storage_users
from .batches import has_memory
from .fused_update import Hyperparameters, Moments, parameter_facts, plan_update, trained_among
from .grad_memory import BoundGrads
from .optimizers import Optimizers
from .target import JitTarget
from .variants import Variant

address = torch.Tensor.data_ptr
# A tensor whose storage was freed has its offset as its address. No memory is ever this low.
_FREED = (-1, 1 << 22)


class NoMemoryError(UnsupportedError):
    """A tensor's storage is too small for it. That may pass, and compiling again would not help."""


class State:
    """Keeps an executable pointed at the user's own tensors, wherever they move."""

    def __init__(
        self, target: JitTarget, optimizers: Optimizers, compiled: Compiled, variant: Variant
    ) -> None:
        self._target, self._optimizers = target, optimizers
        self._outline, self._executable, self.staged = compiled.outline, compiled.executable, compiled.staged
        self.captured = variant.captured
        self._aliases, self._early_guesses = compiled.exported.aliases, compiled.exported.early_guesses
        self.rebound = compiled.exported.rebound
        # How many users the storage of each rebound tensor has while nobody else holds it.
        self._sharers: list[int] | None = None
        names = [*compiled.exported.trained, *self.captured.keys() & compiled.exported.autograd_inputs]
        names += self.captured.keys() & compiled.exported.grads  # a step function may unfreeze others
        self._hooks = {name: hooks_of(self.captured[name]) for name in names}
        grads = BoundGrads(compiled.exported, compiled.outline)
        self.grads = grads if grads.is_needed else None
        self._layouts, self._offsets = self._current_layouts(), self._alias_offsets()
        others = {*self._outline.updates, *self.staged, *self._hooks, *compiled.exported.grads}
        others |= {*compiled.exported.requires_grad, *(name for x in self._offsets for name, _ in x)}
        self._only_read = (self.captured.keys() & self._outline.inputs.keys()) - others
        self._training = self._current_training()
        self.held: dict[str, torch.Tensor] = {}  # the user's tensors, by input
        self.bound: dict[str, torch.Tensor] = {}  # contiguous views of those, and the hyperparameters
        self._bound_addresses: list[int] | None = None
        plan = compiled.plan
        self._hyperparameters = Hyperparameters(optimizers, plan, compiled.options.device) if plan else None
        self._moments = Moments(optimizers, plan, compiled.outline) if plan else None
        self.norm: torch.Tensor | None = None  # where a program that clips leaves the gradients' norm
        if plan and plan.clips:
            dtype = compiled.outline.inputs[NORM].dtype if NORM in compiled.outline.inputs else None
            with torch.inference_mode(False):
                self.norm = torch.zeros((), dtype=dtype, device=compiled.options.device)
        self._bind()

    def _current_layouts(self) -> dict[str, Any]:
        views = {f"captured view {i}": x for i, x in enumerate(self._aliases)}
        return {name: layout_of(x) for name, x in (self.captured | views).items()}

    def _alias_offsets(self) -> list[Any]:
        """Where each alias lies among the captured tensors that share its storage."""
        return [
            [(name, address(alias) - address(x)) for name, x in self.captured.items() if _shares(alias, x)]
            for alias in self._aliases
        ]

    def _current_training(self) -> tuple[list[str], UpdatePlan | None]:
        """The names of the tensors that are trained, and how a graph would update them."""
        trained = trained_among(self._optimizers, self.captured)
        return list(trained), plan_update(self._optimizers, trained) if self._target.updates else None

    def _bind(self) -> None:
        """Binds the tensors as they are now, and then arms the quick check that they stay so."""
        outline, aliases = self._outline, self._aliases
        self._addresses: list[int] | None = None
        self._sharers = None
        self._require_memory()
        with torch.inference_mode(False), torch.no_grad():
            held = {name: x for name, x in self.captured.items() if name in outline.inputs}
            held |= self._moments.collect(self.captured) if self._moments else {}
            bound = {name: in_memory_order(x.detach()) for name, x in held.items() if name not in self.staged}
            bound |= self.grads.bind(self.captured) if self.grads else {}
            if self._hyperparameters:
                self._hyperparameters.follow()
                bound |= {
                    name: x for name, x in self._hyperparameters.tensors.items() if name in outline.inputs
                }
            if self.norm is not None and NORM in outline.inputs:
                bound[NORM] = self.norm
        if list(map(address, bound.values())) != self._bound_addresses:
            _require_disjoint(bound, outline.updates)
            self._executable.bind(bound)
        self.held, self.bound, self._bound_addresses = held, bound, list(map(address, bound.values()))
        self.written = [x for name, x in self.captured.items() if name in outline.updates]
        self.written_memory = _storage_edges([bound[name] for name in outline.updates])
        self.cleared = self._optimizers.parameters() if self._moments else []  # a step clears their `.grad`
        self.is_new = self._moments is not None  # whether the optimizer has yet to hear of a step
        self._guard = Guard(self._facts())
        self._used, self._placed = (*self.captured.values(), *aliases), [*held.values(), *aliases]
        self._same_layouts = layout_guard(self._used)
        self._addresses = list(map(address, self._placed))

    def _require_memory(self) -> None:
        moments = self._moments.existing(self.captured) if self._moments else {}
        for name, tensor in (self.captured | moments).items():
            if not has_memory(tensor):
                raise NoMemoryError(f"the storage of {name} has been freed")

    def _facts(self) -> Iterator[Fact]:
        yield from (hook_fact(name, self.captured[name], hooks) for name, hooks in self._hooks.items())
        if self._target.differentiates:
            yield from parameter_facts(self._optimizers)
        if self._moments:
            yield from self._moments.facts()

    def is_current(self) -> bool:
        """The quick check. It also uploads hyperparameters that have changed."""
        return (
            self._guard.first_failure() is None
            and self._same_layouts(*self._used)
            and [*map(address, self._placed)] == self._addresses
            and (self._hyperparameters is None or self._hyperparameters.refresh())
            and (self.grads is None or self.grads.is_current())
            and (self._early_guesses is None or self._early_guesses.hold(self.captured))
        )

    def mismatch(self) -> str | None:
        """Why the program no longer fits the tensors. If it does, it follows whatever has moved."""
        if self.is_current():
            return None
        for name, layout in self._current_layouts().items():
            if layout != self._layouts[name]:
                return f"{name} changed its shape, strides, dtype, device or requires_grad"
        if self._early_guesses and not self._early_guesses.hold(self.captured):
            return "the value of a tensor that Python code reads changed"
        if self._alias_offsets() != self._offsets:
            return "a view of a weight or buffer no longer shares its memory"
        if self._current_training() != self._training:
            return "the optimizer's parameters or options changed"
        if self.grads and (mismatch := self.grads.mismatch(self.captured)):
            return mismatch
        try:
            self._bind()
        except NoMemoryError:
            raise
        except UnsupportedError as error:
            return str(error)
        fact = self._guard.broken()
        return fact.change() if fact else None

    def is_changed_or_trained(self, leaf: Any) -> bool:
        """Whether a leaf of the batch is a tensor that the program trains, or in memory that it writes."""
        if not isinstance(leaf, torch.Tensor) or not leaf.numel():
            return False
        is_trained = leaf.requires_grad and any(leaf is x for x in self.captured.values())
        return is_trained or bool(bisect(self.written_memory, address(leaf)) & 1)

    def follow(self, variant: Variant) -> None:
        """Takes the tensors of another trace of the program. `mismatch` then says whether they fit."""
        if not are_identical(self.captured.values(), variant.captured.values()):
            self._addresses = None
        self.captured, self._early_guesses = variant.captured, variant.exported.early_guesses

    def replace(self, old: torch.Tensor, new: torch.Tensor) -> bool:
        """Takes `new` for `old`, unless that would change which tensors share memory."""
        names = dict(zip(map(id, self.captured.values()), self.captured))
        if id(new) in names or any(x is old for x in self._aliases):
            return False
        if (name := names.get(id(old))) is not None:
            self.captured[name] = new
            if not self._bind_alone(name, new):
                self._addresses = None
        return True

    def _bind_alone(self, name: str, tensor: torch.Tensor) -> bool:
        """Follows a tensor that is only read, as a hidden state is, which each call may replace."""
        if self._addresses is None or name not in self._only_read or not has_memory(tensor):
            return False
        start, view = address(tensor), in_memory_order(tensor)
        first, last = (bisect(self.written_memory, x) for x in (start, start + max(tensor.nbytes - 1, 0)))
        if first & 1 or first != last:
            return False
        position = list(self.held).index(name)
        self._executable.bind({name: view})
        self.held[name], self.bound[name], self._bound_addresses = tensor, view.detach(), None
        self._placed[position], self._addresses[position] = tensor, start
        self._used = (*self.captured.values(), *self._aliases)
        return True

    def unshare_rebound(self) -> None:
        """In eager PyTorch, assigning `.data` leaves the old memory to whoever else holds it.

        A program writes in place, so such a tensor first moves to memory of its own.
        """
        tensors = [self.captured[name] for name in self.rebound]
        if list(map(storage_users, tensors)) != self._sharers:
            with torch.inference_mode(False):
                for tensor in tensors:
                    tensor.data = tensor.data.clone()
            self._bind()
            self._sharers = list(map(storage_users, tensors))

    def publish(self) -> None:
        """Tells the optimizers that a step has succeeded, and hands them any new moments."""
        if self._moments and self.is_new:
            self._moments.publish()
            for optimizer in self._optimizers:
                mark_stepped(optimizer)
            self.is_new = False


def _shares(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _storage_edges(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Where the storages begin and end, in order. An address is inside one if an odd number are below it.

    An input may lie neither in these nor in freed memory, so one search rules out both.
    """
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    spans = [(start, start + size) for start, size in storages.items() if size]
    return sorted(edge for span in (_FREED, *spans) for edge in span)


def _require_disjoint(tensors: Mapping[str, torch.Tensor], written: Mapping[str, Any]) -> None:
    spans = sorted((address(x), address(x) + x.nbytes, name) for name, x in tensors.items() if x.numel())
    reach, holder = 0, ""
    for start, end, name in spans:
        if start < reach and (name in written or holder in written):
            raise UnsupportedError(f"{holder} and {name} share memory, and the step writes to it")
        if end > reach:
            reach, holder = end, name
