"""The engine's cache, budget and fallback, for the calls of one piece."""

import collections
import functools
import operator
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..binding.batches import leaf_text
from ..codegen_flags import Flags
from ..errors import UnsupportedError
from ..frontend.dynamism import LeafAxis
from ..frontend.tracing.captures import require_plain
from ..jit.budget import Budget
from ..jit.cache import Miss
from ..jit.dispatcher import Dispatcher
from ..jit.fallback import Fallback, Record
from ..jit.verification.restoring import Rollback
from ..support.notices import log
from ..support.private.engine import is_in_backward_pass
from .compiled_piece import CompiledPiece, compiling_a_piece
from .fx_code import FxCode

_FIRST_SIGHTINGS = 3  # where sizes change, one must come this often before anything is compiled
_MOST_REMEMBERED = 1024
_MOST_UNDER_HOOKS = 3


class PieceCall:
    """Dynamo's guards let sizes vary, and may miss a parameter's new layout. So this holds the layouts."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.args, self.compiled = args, None

    @functools.cached_property
    def _layouts(self) -> tuple[Hashable, ...]:
        return tuple(map(_layout_of, self.args))

    def signature(self, with_sizes: bool = True) -> tuple[Hashable, ...]:
        return self._layouts

    def sizes(self) -> dict[LeafAxis, int]:
        return {}

    def describe(self) -> str:
        return ", ".join(leaf_text(x) for x in self.args if not isinstance(x, nn.Parameter))


def _layout_of(argument: Any) -> Hashable:
    """All that a trace may depend on, but for the values of numbers."""
    if not isinstance(argument, Tensor):
        if not isinstance(argument, int | float | None):
            raise UnsupportedError(f"it takes a {type(argument).__name__}")
        return type(argument).__name__
    if type(argument) not in (Tensor, nn.Parameter) or argument.is_neg() or argument.is_complex():
        raise UnsupportedError(f"it takes a {type(argument).__name__} that is not a plain real tensor")
    require_plain(argument)
    return type(argument), argument.is_inference(), argument.stride(), *_properties(argument)


_properties = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class PieceDispatcher(Dispatcher[PieceCall, CompiledPiece]):
    def __init__(self, code: FxCode, flags: Flags, record: Record, strict: bool) -> None:
        super().__init__(record, Budget(has_allowance=False), strict)
        self._code, self._flags = code, flags
        self._sightings: collections.Counter[Hashable] = collections.Counter()
        self.latest: CompiledPiece | None = None
        self.has_given_up = False  # what is compiled then serves only the calls that are being recomputed

    def report(self, fallback: Fallback) -> None:
        self.record.note_fallback(self._with_user_lines(fallback), self.strict)

    def _with_user_lines(self, fallback: Fallback) -> Fallback:
        return replace(fallback, cause=self._code.with_user_lines(fallback.cause))

    def _search(self, call: PieceCall) -> CompiledPiece | Fallback | Miss:
        try:
            return super()._search(call)
        except UnsupportedError as error:
            return self._stop_compiling(error)

    def _will_pay(self, call: PieceCall, miss: Miss) -> bool:
        """The budget needs the costs of one compilation to go by. Until then, sightings are counted here."""
        if self.cache.specializations():
            return super()._will_pay(call, replace(miss, key=(miss.key, miss.reason)))
        if len(self._sightings) >= _MOST_REMEMBERED:
            self._sightings.clear()
            self.report(Fallback("its sizes keep changing. Pad batches to a few shapes"))
        self._sightings[miss.key] += 1
        return not self._code.has_changing_sizes or self._sightings[miss.key] >= _FIRST_SIGHTINGS

    def _specialize(self, call: PieceCall, miss: Miss) -> CompiledPiece | Fallback:
        start = time.perf_counter()
        try:
            with compiling_a_piece():
                self.latest = CompiledPiece(self._code, call.args, self._flags, self._give_up)
        except (OSError, ImportError):
            raise
        except Exception as error:
            if not isinstance(error, UnsupportedError):
                self._raise_users_error(call.args)
            return self._stop_compiling(error)
        log.info("compiled the piece at %s in %.2f s", self._code.start, time.perf_counter() - start)
        return self._keep(call, self.latest)

    def _checked(self, piece: CompiledPiece, call: PieceCall) -> CompiledPiece | Fallback:
        self.latest = piece
        if piece.runs >= piece.next_check and not is_in_backward_pass():
            try:
                piece.verify_again(call.args)
            except UnsupportedError as error:
                self.cache.remove(*self.cache.specializations())
                self.latest = None
                return self._stop_compiling(error)
        return piece

    def _stop_compiling(self, error: Exception) -> Fallback:
        self.final_fallback = self._with_user_lines(Fallback.of_error(error))
        return self.final_fallback

    def _give_up(self, error: Exception) -> None:
        self.report(Fallback.of_error(error))
        self.has_given_up = True

    def _raise_users_error(self, args: Sequence[Any]) -> None:
        """If eager PyTorch fails too, then the input is at fault, and eager's error is the clearer one."""
        with compiling_a_piece(), Rollback() as rollback:
            rollback.keep_generators({x.device for x in args if isinstance(x, Tensor)})
            self._code([x.clone() if isinstance(x, Tensor) else x for x in args])


class HookedDispatcher(PieceDispatcher):
    """For calls under saved-tensor hooks, as inside a checkpoint. One is compiled at first sight or never.

    A checkpoint needs a call to save the same tensors when it is recomputed, whatever the budget then says.
    """

    may_rest = False

    def _will_pay(self, call: PieceCall, miss: Miss) -> bool:
        return len(self.cache.specializations()) < _MOST_UNDER_HOOKS
