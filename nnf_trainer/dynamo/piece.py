"""A piece: the code between two of Dynamo's graph breaks, as the function that Dynamo calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..codegen_flags import Flags
from ..frontend.eager_draws import program_draws
from ..frontend.scalars.symbolic_numbers import is_number
from ..frontend.tracing.fakes import Layout, intersect
from ..jit.fallback import Fallback, Record
from ..support import private
from ..support.private.autograd import has_saved_tensor_hooks
from ..support.private.dispatch import storage_id
from ..support.private.engine import is_in_backward_pass, is_in_forward_mode
from .compiled_piece import has_tangent, is_capturing
from .dispatching import HookedDispatcher, PieceDispatcher
from .fx_code import FxCode
from .routes import Routes, shapes_of

_FEWEST_OPERATORS = 3  # a smaller piece has too little to fuse to pay for the call


class DynamoPiece:
    """Runs each call compiled or eagerly. A checkpoint's recomputation goes as its first pass went."""

    def __init__(self, code: FxCode, routes: Routes, flags: Flags, strict: bool) -> None:
        self._code, self._routes, self._flags, self._strict = code, routes, flags, strict
        record = Record(subject=f"The piece that starts at {code.start}")
        self._plain = PieceDispatcher(code, flags, record, strict)
        self._hooked = HookedDispatcher(code, flags, record, strict)
        self._is_small = code.operators < _FEWEST_OPERATORS
        self._unsupported_torch = private.complaint()
        if self._unsupported_torch:
            self._plain.report(Fallback(self._unsupported_torch))

    def __call__(self, *given: Any) -> Sequence[Any]:
        if self._unsupported_torch:
            return self._code(given)
        if is_in_forward_mode() and has_tangent(given):
            self._plain.report(Fallback("an argument has a tangent, for forward-mode differentiation"))
            return self._eagerly(given)
        if is_capturing():
            return self._in_users_graph(given)
        is_hooked = has_saved_tensor_hooks()
        if is_hooked and not self._strict:
            results = self._under_hooks(given)
        else:
            results = self._compiled(given, is_hooked, self._strict)
        return self._eagerly(given) if results is None else results

    def _eagerly(self, given: Sequence[Any]) -> Sequence[Any]:
        """With a program's draws, so that a recomputation repeats them whichever way it goes."""
        with program_draws():
            return self._code(given)

    def _in_users_graph(self, given: Sequence[Any]) -> Sequence[Any]:
        """Nothing may be compiled or verified during a capture, and draws must come from the device."""
        args, piece = self._code.arguments(given), self._plain.latest
        if (
            piece
            and not (has_saved_tensor_hooks() or self._plain.has_given_up)
            and piece.can_be_captured(args)
        ):
            values = piece.takes_again(args)
            if values is not None and not _overlaps_another(given, piece.recording.written):
                return piece(args, values)
        return self._code(given)

    def _under_hooks(self, given: Sequence[Any]) -> Sequence[Any] | None:
        """A call keeps its route. A recomputation that is new to this piece takes that of its shapes."""
        routes, shapes = self._routes, shapes_of(given)
        call = id(self), shapes, *filter(is_number, self._code.arguments(given))
        was_compiled = routes.was_compiled(call)
        if was_compiled is None and is_in_backward_pass():
            was_compiled = routes.was_compiled(shapes)
        results = None if was_compiled is False else self._compiled(given, True, bool(was_compiled))
        for key in (call, shapes):
            routes.note(key, results is not None)
        return results

    def _compiled(self, given: Sequence[Any], is_hooked: bool, insist: bool) -> Sequence[Any] | None:
        """The results, or None to leave the call to eager PyTorch. To insist overrides the budget."""
        has_given_up = self._plain.has_given_up or self._hooked.has_given_up
        if not insist and (self._is_small or (has_given_up and not is_hooked)):
            return None
        args, dispatcher = self._code.arguments(given), self._hooked if is_hooked else self._plain
        piece = dispatcher.latest
        values = piece.takes_again(args) if piece else None
        if piece is None or values is None:
            if (piece := dispatcher.piece_for(args, insist)) is None:
                return None
            values = piece.values_for(args)
        if (written := piece.recording.written) and _overlaps_another(given, written):
            if not _overlaps_another(args, written):  # a number was taken from memory that it writes to
                return self._in_parts(*given)
            dispatcher.report(Fallback("it writes to an argument that shares memory with another"))
            return None
        dispatcher.budget.note_hit()
        return piece(args, values)

    @functools.cached_property
    def _in_parts(self) -> Callable[..., Sequence[Any]]:
        return self._code.split_at_numbers(
            lambda code: DynamoPiece(code, Routes(), self._flags, self._strict)
        )


def _overlaps_another(args: Sequence[Any], written: Sequence[int]) -> bool:
    storages = {i: storage_id(x) for i, x in enumerate(args) if isinstance(x, Tensor)}
    if len(set(storages.values())) == len(storages):
        return False
    pairs = ((i, j) for i in written for j in storages if i != j and storages[i] == storages[j])
    return any(intersect(Layout.of(args[i]).span, Layout.of(args[j]).span) for i, j in pairs)
