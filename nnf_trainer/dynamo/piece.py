"""Finds the specialization for a call of a piece, compiles one if that will pay, or falls back."""

import collections
import functools
import itertools
import operator
import textwrap
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..codegen_flags import Flags
from ..errors import FallbackWarning, UnsupportedError
from ..frontend.exporter import same_draws
from ..frontend.scalars.symbolic_numbers import is_number
from ..frontend.tracing.captures import require_plain
from ..frontend.tracing.fakes import Layout, intersect
from ..guards.guard import layout_guard
from ..runtime import REHEARSAL_SEED
from ..step.budget import Budget
from ..support import private
from ..support.notices import log, warn
from ..support.private.autograd import has_saved_tensor_hooks
from ..support.private.dispatch import storage_id
from ..support.private.engine import is_in_backward_pass, is_in_forward_mode
from .fx_code import FxCode
from .routes import Routes, generator_states, shapes_of
from .specialization import Specialization, compiling, has_tangent

_FEWEST_OPERATORS = 3  # a smaller piece has too little to fuse to pay for the call
_FIRST_SIGHTINGS = 3  # where sizes change, one must come this often before anything is compiled
_MOST_REMEMBERED = 1024
_MOST_UNDER_HOOKS = 3


class _Entry(NamedTuple):
    has_same_layouts: Callable[..., bool]
    specialization: Specialization


class _Cache:
    """Specializations, by the layouts of their tensors."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, list[_Entry]] = {}
        self.latest: _Entry | None = None
        self.has_failed = False  # after which nothing more is compiled

    def specializations(self) -> list[Specialization]:
        return [entry.specialization for entries in self.entries.values() for entry in entries]


class DynamoPiece:
    """Dynamo's guards let sizes vary, and may miss a parameter's new layout. So layouts are checked here.

    A checkpoint around a call needs it to save the same tensors when it is recomputed. So calls under
    saved-tensor hooks have a cache of their own, where a case is compiled at first sight or never.
    """

    def __init__(self, code: FxCode, routes: Routes, flags: Flags, strict: bool) -> None:
        self._code, self._routes, self._flags, self._strict = code, routes, flags, strict
        self._caches = _Cache(), _Cache()
        self._budget = Budget(has_allowance=False)
        self._sightings: collections.Counter[Hashable] = collections.Counter()
        self._has_warned = self._has_given_up = False
        self._draws: bool | None = None  # which is not known before the first call
        self._is_tensor: list[bool] = []
        self._is_small = code.operators < _FEWEST_OPERATORS
        self._is_compiled = True
        if complaint := private.complaint():
            self._fall_back(UnsupportedError(complaint))
            self._is_compiled = False

    def __call__(self, *given: Any) -> Sequence[Any]:
        if not self._is_compiled:
            return self._code(given)
        if is_in_forward_mode() and has_tangent(given):
            self._fall_back(UnsupportedError("an argument has a tangent, for forward-mode differentiation"))
            return self._code(given)
        is_hooked = has_saved_tensor_hooks()
        if self._strict or (self._draws is False and not is_hooked):
            results = self._compiled(given, is_hooked, self._strict)
            return self._code(given) if results is None else results
        return self._under_hooks(given) if is_hooked else self._drawing(given)

    def _under_hooks(self, given: Sequence[Any]) -> Sequence[Any]:
        """A case keeps its route. A recomputation that is new to this piece takes that of the last one."""
        routes, shapes = self._routes, shapes_of(given)
        case = id(self), shapes, *filter(is_number, self._code.arguments(given))
        was_compiled = routes.was_compiled(case)
        if was_compiled is None and is_in_backward_pass():
            was_compiled = routes.was_compiled(shapes)
        results = None if was_compiled is False else self._compiled(given, True, bool(was_compiled))
        for call in (case, shapes):
            routes.note(call, results is not None)
        return self._code(given) if results is None else results

    def _drawing(self, given: Sequence[Any]) -> Sequence[Any]:
        """A call that finds the generators as an earlier one did must make the same draws."""
        states = generator_states(self._code.gpus)
        call = shapes_of(given), states
        was_compiled = self._routes.was_compiled(call)
        results = None if was_compiled is False else self._compiled(given, False, bool(was_compiled))
        is_compiled = results is not None or bool(was_compiled)
        if results is None:
            results = self._with_compiled_draws(given) if was_compiled else self._code(given)
        self._draws = self._draws or states != generator_states(self._code.gpus)
        if self._draws:
            self._routes.note(call, is_compiled)
        return results

    def _with_compiled_draws(self, given: Sequence[Any]) -> Sequence[Any]:
        """In eager PyTorch, where another piece has run this call compiled."""
        if self._code.has_checkpoints:
            raise UnsupportedError(
                f"the piece that starts at {self._code.start} cannot be compiled for a recomputation, "
                "and in eager PyTorch could not repeat the random draws of its checkpoints"
            )
        with same_draws(torch.empty_like(REHEARSAL_SEED).random_()):
            return self._code(given)

    def _compiled(self, given: Sequence[Any], is_hooked: bool, is_due: bool) -> Sequence[Any] | None:
        """The results, or None to leave the call to eager PyTorch. One that `is_due` ignores the budget."""
        if not is_due and (self._is_small or (self._has_given_up and not is_hooked)):
            return None
        args, cache = self._code.arguments(given), self._caches[is_hooked]
        entry = cache.latest
        fits = entry and entry.has_same_layouts(*itertools.compress(args, self._is_tensor))
        values = entry.specialization.scalars.values(args) if entry and fits else None
        if entry is None or values is None:
            if (entry := self._find(cache, args, is_due)) is None:
                self._budget.note_eager_step()
                return None
            cache.latest, values = entry, entry.specialization.scalars.values(args) or ()
        if (written := entry.specialization.recording.written) and _overlaps_another(given, written):
            if not _overlaps_another(args, written):  # a number was taken from memory that it writes to
                return self._in_parts(*given)
            self._fall_back(UnsupportedError("it writes to an argument that shares memory with another"))
            return None
        if entry.specialization.runs >= entry.specialization.next_check and not is_in_backward_pass():
            try:
                entry.specialization.verify_again(args, values)
            except UnsupportedError as error:
                cache.entries, cache.latest, cache.has_failed = {}, None, True
                self._fall_back(error)
                return None
        self._budget.eager_streak = 0
        return entry.specialization(args, values)

    @functools.cached_property
    def _in_parts(self) -> Callable[..., Sequence[Any]]:
        return self._code.split_at_numbers(
            lambda code: DynamoPiece(code, Routes(), self._flags, self._strict)
        )

    def _find(self, cache: _Cache, args: Sequence[Any], is_due: bool) -> _Entry | None:
        is_hooked = cache is self._caches[True]
        if (cache.has_failed and not cache.entries) or (
            not (is_hooked or is_due) and self._budget.is_resting()
        ):
            return None
        try:
            layouts = tuple(map(_layout_of, args))
        except UnsupportedError as error:
            self._fall_back(error)
            cache.has_failed = True
            return None
        for entry in cache.entries.get(layouts, ()):
            if entry.specialization.scalars.values(args) is not None:
                return entry
        if cache.has_failed or not (is_due or self._will_pay(cache, layouts, args)):
            return None
        if (specialization := self._compile(args)) is None:
            cache.has_failed = True
            return None
        self._is_tensor = [isinstance(x, Tensor) for x in args]
        entry = _Entry(layout_guard(list(itertools.compress(args, self._is_tensor))), specialization)
        cache.entries.setdefault(layouts, []).append(entry)
        if not is_hooked:
            self._budget.charge(specialization.costs, specialization)
        return entry

    def _will_pay(self, cache: _Cache, layouts: Hashable, args: Sequence[Any]) -> bool:
        """The budget needs the costs of one compilation to go by. Until then, sightings are counted here."""
        specializations = cache.specializations()
        if cache is self._caches[True]:
            return len(specializations) < _MOST_UNDER_HOOKS
        if specializations:
            numbers = tuple(x for x in args if is_number(x))
            if self._budget.allows((layouts, numbers), specializations):
                return True
            if self._budget.has_given_up(specializations):
                self._complain_of_sizes()
            return False
        if len(self._sightings) >= _MOST_REMEMBERED:
            self._sightings.clear()
            self._complain_of_sizes()
        self._sightings[layouts] += 1
        return not self._code.has_changing_sizes or self._sightings[layouts] >= _FIRST_SIGHTINGS

    def _complain_of_sizes(self) -> None:
        cause = (
            "compiling is not paying, since its sizes or numbers keep changing. Pad batches to a few shapes. "
            "A case that comes back often will still be compiled"
        )
        self._fall_back(UnsupportedError(cause))

    def _compile(self, args: Sequence[Any]) -> Specialization | None:
        start = time.perf_counter()
        try:
            with compiling():
                specialization = Specialization(self._code, args, self._flags, self._give_up)
        except (OSError, ImportError):
            raise
        except Exception as error:
            if not isinstance(error, UnsupportedError):
                self._raise_users_error(args)
            self._fall_back(error)
            return None
        log.info("compiled the piece at %s in %.2f s", self._code.start, time.perf_counter() - start)
        return specialization

    def _raise_users_error(self, args: Sequence[Any]) -> None:
        """If eager PyTorch fails too, then the input is at fault, and eager's error is the clearer one."""
        devices = {x.device for x in args if isinstance(x, Tensor) and x.is_cuda}
        with compiling(), torch.random.fork_rng(devices), torch.set_grad_enabled(torch.is_grad_enabled()):
            self._code([x.clone() if isinstance(x, Tensor) else x for x in args])

    def _give_up(self, error: Exception) -> None:
        """What is compiled stays, for the calls that have yet to be recomputed."""
        self._fall_back(error)
        self._has_given_up = True

    def _fall_back(self, error: Exception) -> None:
        if self._has_warned:
            return
        cause = str(error)
        if not isinstance(error, UnsupportedError):
            cause = f"the compiler failed, on torch {torch.__version__}, with {type(error).__name__}: {cause}"
        piece = f"The piece that starts at {self._code.start}"
        cause = textwrap.indent(self._code.with_user_lines(cause), "  ")
        if self._strict:
            raise UnsupportedError(f"{piece} cannot be compiled:\n{cause}") from error
        self._has_warned = True
        warn(f"{piece} runs in eager PyTorch:\n{cause}", FallbackWarning)


def _layout_of(argument: Any) -> Any:
    """All that a trace may depend on, but for the values of numbers."""
    if not isinstance(argument, Tensor):
        if not isinstance(argument, int | float | None):
            raise UnsupportedError(f"it takes a {type(argument).__name__}")
        return type(argument)
    if type(argument) not in (Tensor, nn.Parameter) or argument.is_neg() or argument.is_complex():
        raise UnsupportedError(f"it takes a {type(argument).__name__} that is not a plain real tensor")
    require_plain(argument)
    return type(argument), argument.is_inference(), argument.stride(), *_properties(argument)


_properties = operator.attrgetter("shape", "dtype", "device", "requires_grad")


def _overlaps_another(args: Sequence[Any], written: Sequence[int]) -> bool:
    storages = {i: storage_id(x) for i, x in enumerate(args) if isinstance(x, Tensor)}
    if len(set(storages.values())) == len(storages):
        return False
    pairs = ((i, j) for i in written for j in storages if i != j and storages[i] == storages[j])
    return any(intersect(Layout.of(args[i]).span, Layout.of(args[j]).span) for i, j in pairs)
