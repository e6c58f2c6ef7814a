"""The engine's cache, budget and fallback, for the calls of one piece."""

import itertools
import operator
import time
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..backends.base import is_reported_by_device
from ..binding.batches import leaf_text
from ..codegen_flags import Flags
from ..errors import UnsupportedError
from ..frontend.dynamism import Dynamism, LeafAxis
from ..frontend.tracing.captures import require_plain
from ..frontend.tracing.fakes import memory_order
from ..guards.guard import layout_guard
from ..guards.retrace import with_fewer_ranges
from ..jit.cache import Miss
from ..jit.dispatcher import Dispatcher, has_tokens, is_large
from ..jit.fallback import Fallback, Record
from ..jit.ranges import FEWEST_SHAPES
from ..jit.verification.restoring import Rollback
from ..pipeline import skips_rows
from ..runtime import DRY_RUN_SEED
from ..support.notices import log
from ..support.private.engine import is_in_backward_pass
from .compiled_piece import CompiledPiece, compiling_a_piece
from .fx_code import FxCode

_MOST_UNDER_HOOKS = 3


class FixedLayouts:
    """Those of the tensors whose sizes never change. There may be hundreds, so they get a quick check."""

    def __init__(self, args: Sequence[Any], changing: Collection[int]) -> None:
        self._is_fixed = [isinstance(x, Tensor) and i not in changing for i, x in enumerate(args)]
        self.others = [i for i, is_fixed in enumerate(self._is_fixed) if not is_fixed]
        tensors = list(itertools.compress(args, self._is_fixed))
        self.key = frozenset(enumerate(map(_layout_of, tensors)))  # which, unlike a tuple, keeps its hash
        self._are_the_same = layout_guard(tensors)

    def hold_for(self, args: Sequence[Any]) -> bool:
        return self._are_the_same(*itertools.compress(args, self._is_fixed))


class PieceCall:
    """Dynamo's guards let sizes vary, and may miss a parameter's new layout. So this holds the layouts."""

    def __init__(self, args: Sequence[Any], changing: Collection[int], fixed: FixedLayouts) -> None:
        """`changing` are the positions of the tensors whose sizes may change."""
        self.args, self.compiled = args, None
        self.missed: list[Any] = []  # a piece makes no guesses
        self._layouts = fixed.key, *(_layout_of(args[i]) for i in fixed.others)
        self._layouts_without_sizes = (
            None,
            fixed.key,
            *(_layout_without_sizes(args[i]) if i in changing else _layout_of(args[i]) for i in fixed.others),
        )
        self._sizes = {(i, dim): size for i in sorted(changing) for dim, size in enumerate(args[i].shape)}

    def signature(self, with_sizes: bool = True) -> tuple[Hashable, ...]:
        return self._layouts if with_sizes else self._layouts_without_sizes

    def sizes(self) -> dict[LeafAxis, int]:
        return self._sizes

    def weights(self) -> list[Tensor]:
        return [x for x in self.args if isinstance(x, nn.Parameter)]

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


def _layout_without_sizes(x: Tensor) -> Hashable:
    order = tuple(memory_order(x.stride())) if not x.is_contiguous() else None
    return type(x), x.is_inference(), order, x.dim(), x.dtype, x.device, x.requires_grad


_properties = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class PieceDispatcher(Dispatcher[PieceCall, CompiledPiece]):
    takes_ranges = True
    waits_for_others = False  # Dynamo has already spent more on each piece than we will

    def __init__(self, code: FxCode, flags: Flags, record: Record, strict: bool) -> None:
        super().__init__(record, strict)
        self._code, self._flags = code, flags
        self.latest: CompiledPiece | None = None
        self._fixed: FixedLayouts | None = None  # those of the last call
        self.has_given_up = False  # what is compiled then serves only the calls that are being recomputed

    def piece_for(self, args: Sequence[Any], insist: bool) -> CompiledPiece | None:
        """As `find`."""
        try:
            if self._fixed is None or not self._fixed.hold_for(args):
                self._fixed = FixedLayouts(args, self._code.changing)
            call = PieceCall(args, self._code.changing, self._fixed)
        except UnsupportedError as error:
            self.record.note_fallback(self._stop_compiling(error), self.strict)
            return None
        return self.find(call, insist)

    def report(self, fallback: Fallback) -> None:
        self.record.note_fallback(self._with_user_lines(fallback), self.strict)

    def _with_user_lines(self, fallback: Fallback) -> Fallback:
        return replace(fallback, cause=self._code.with_user_lines(fallback.cause))

    def _calls_before_compiling(self, call: PieceCall) -> int:
        """If a second call has other sizes, Dynamo makes another piece, and never calls this one again."""
        if self._code.changing:
            return FEWEST_SHAPES
        return 2 if is_large(call.weights()) else 1

    def _may_skip_padding(self, call: PieceCall) -> bool:
        weights = call.weights()
        return has_tokens(call.args) and is_large(weights) and skips_rows("native", weights[0].device)

    def _will_pay(self, call: PieceCall, miss: Miss) -> bool:
        return super()._will_pay(call, replace(miss, key=(miss.key, miss.cause)) if miss.near else miss)

    def _specialize(self, call: PieceCall, miss: Miss) -> CompiledPiece | Fallback:
        start, history = time.perf_counter(), self.cache.history(call)
        try:
            with compiling_a_piece():
                piece = with_fewer_ranges(
                    lambda dynamism: CompiledPiece(
                        self._code, call.args, dynamism, self._flags, self._give_up
                    ),
                    history.with_ranges(Dynamism(DRY_RUN_SEED), miss.bounds if self.takes_ranges else None),
                )
        except (OSError, ImportError):
            raise
        except Exception as error:
            if is_reported_by_device(error):
                raise
            if not isinstance(error, UnsupportedError):
                self._raise_users_error(call.args)
            return self._stop_compiling(error)
        seconds = time.perf_counter() - start
        log.info("compiled the piece at %s: %s in %.2f s", self._code.start, miss.reason, seconds)
        return self._keep(call, piece, piece.recording.dynamism)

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

    may_rest = takes_ranges = False

    def _will_pay(self, call: PieceCall, miss: Miss) -> bool:
        return len(self.cache.specializations()) < _MOST_UNDER_HOOKS
