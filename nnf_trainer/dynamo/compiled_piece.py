"""A piece, compiled for one layout of its arguments, and how it runs in both passes."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..backends.base import Executable
from ..binding.numbers import Numbers
from ..codegen_flags import Flags
from ..errors import UnsupportedError
from ..frontend.dynamism import Dynamism
from ..frontend.eager_draws import same_draws
from ..frontend.results import HostNumber
from ..frontend.tracing.captures import in_memory_order
from ..guards.guard import layout_guard
from ..jit.cache import Cached
from ..jit.costs import Costs
from ..jit.verification.comparison import Parity
from ..jit.verification.schedule import Retries
from ..runtime import draw_seed
from ..support.copying import cloned, copy_all
from ..support.private.autograd import version_of, without_saved_tensor_hooks
from ..support.private.dispatch import UNSAFE_VIEW
from ..support.private.engine import is_in_forward_mode, is_transformed
from ..support.process import compiling
from .fx_code import FxCode
from .history import EagerSave, eager_saves
from .nodes import Junction, SavedTensors, Topology, Whole
from .overwrites import Alarm, Overwrite, Snapshots, as_in_forward_pass, overwrite_again
from .programs import BackwardPass, Programs, Request
from .recording import Inspection, Recording
from .verification import verify
from .wiring import Pick

_MOST_BACKWARDS = 8
_MOST_WATCHED = 3  # each exposed tensor whose gradient is wanted takes a backward program of its own
_CALLS_THAT_WAIT = 2  # for a GPU, to see whether what eager PyTorch would have saved is overwritten
_OVERWRITTEN = "a tensor that it saved is overwritten before the backward pass"
_compiler = threading.RLock()


@contextlib.contextmanager
def compiling_a_piece() -> Iterator[None]:
    """What is saved while compiling must not reach a checkpoint around the call."""
    with compiling(), _compiler, without_saved_tensor_hooks():
        yield


@dataclass(slots=True)
class _Call:
    """What a call leaves for a backward pass that has yet to be verified, or that eager PyTorch must run."""

    piece: "CompiledPiece"
    args: Sequence[Any]
    scalars: Sequence[Tensor]
    # For each argument that it holds no copy of: a tensor that counts the writes to it, and the count.
    versions: Mapping[int, tuple[Tensor, int]]
    snapshots: Snapshots | None = None

    def has_changed(self, position: int) -> bool:
        return (
            position in self.versions and version_of(self.versions[position][0]) != self.versions[position][1]
        )

    def gradients(
        self, saved: SavedTensors, cotangents: Mapping[int, Tensor], cut: tuple[int, ...]
    ) -> list[Any]:
        return self.piece.gradients(self, saved, cotangents, cut)


class CompiledPiece(Cached):
    """A piece's forward program, and a backward program for each set of results that gets gradients.

    `give_up` is told why, if a backward pass shows that the piece is better left to eager PyTorch.
    """

    def __init__(
        self,
        code: FxCode,
        args: Sequence[Any],
        dynamism: Dynamism,
        flags: Flags,
        give_up: Callable[[Exception], None],
    ) -> None:
        self._give_up = give_up
        self.runs = 0
        self.next_check = math.inf  # the run before which to call `verify_again`
        self._retries: dict[Request, Retries] = {}  # of the programs that no call so far could confirm
        self.recording = recording = Recording(code, args, dynamism)
        self._padding = recording.padding
        self.numbers = Numbers(recording.exported, (), self._padding.without_sizes(args))
        self._is_fixed = [isinstance(x, Tensor) and i not in self._padding.shapes for i, x in enumerate(args)]
        self._has_same_layouts = layout_guard(list(itertools.compress(args, self._is_fixed)))
        with torch.autocast(recording.device.type, enabled=False):
            self.programs = programs = Programs(recording, flags)
        self._backwards: dict[Request, BackwardPass | None] = {}
        self._missed_saves: list[EagerSave] = []  # what eager would save, and the programs do not refer to
        self._add_backward(programs.likely_request(), args, self._find_missed_saves)
        exported = recording.exported
        self.costs = Costs.of_step(len(exported.model.graph.node), programs.census, recording.device)
        self.draws = exported.seed is not None
        watched_on_gpu = recording.device.type == "cuda" and all(
            args[x.position].is_cuda for x in self._missed_saves if x.role != "output"
        )
        self._alarm = Alarm(recording.device) if watched_on_gpu else None
        self._others = exported.leaves[1 + len(recording.outputs) :]
        sources = set().union(*programs.sources)
        self._copied = [i for i in recording.written if i in sources or i in recording.tracked]
        self._watched = [i for i in sources.difference(recording.written) if not args[i].is_inference()]
        self._aliased = sorted(set(recording.activations).difference(recording.written))
        history = recording.history
        is_whole = len(recording.differentiable) <= 1 and not any(history.upstream)
        self._topology = None if is_whole else Topology(history, programs.trained, programs.readers)
        # Whatever is upstream of an output has less upstream of itself.
        self._gate_order = sorted(range(len(history.upstream)), key=lambda j: len(history.upstream[j]))

    def _find_missed_saves(self, args: Sequence[Any], owners: Sequence[Tensor]) -> None:
        """In a real run, since a trace with padding saves other tensors.

        What gets its history from the call is not held as itself, as it would then hold its own node.
        """
        recording, picked = self.recording, owners[: len(self.recording.wiring.picks)]
        for save in eager_saves(args, picked, [owners[i] for i in recording.differentiable]):
            if save.role == "output":
                self._missed_saves.append(save._replace(as_itself=False))
            elif save.position in recording.written:
                self._missed_saves.append(save._replace(role="written argument", as_itself=False))
            elif not (save.is_read_directly and save.position in self.programs.referred_to):
                self._missed_saves.append(save)

    def _add_backward(self, request: Request, args: Sequence[Any], inspect: Inspection | None = None) -> None:
        with torch.autocast(self.recording.device.type, enabled=False):
            backward = self.programs.backward(request) if request.used else None
        self._note(request, self._parity(request, backward, args, inspect), Retries())
        self._backwards[request] = backward
        self._plan_tuning()

    def _executables(self) -> Iterator[tuple[Request, Executable]]:
        """Each with a request whose verification runs it."""
        yield next(iter(self._backwards)), self.programs.executable
        yield from ((request, x.program.executable) for request, x in self._backwards.items() if x)

    def _plan_tuning(self) -> None:
        self.next_check = min(self.next_check, *(x.runs_before_tuning for _, x in self._executables()))

    def _tune(self, args: Sequence[Any]) -> None:
        def is_right(request: Request) -> bool:
            with contextlib.suppress(Exception), compiling_a_piece():
                return self._parity(request, self._backwards[request], args).ok
            return False

        for request, executable in self._executables():
            if self.runs >= executable.runs_before_tuning:
                executable.tune(functools.partial(is_right, request))

    def _parity(
        self,
        request: Request,
        backward: BackwardPass | None,
        args: Sequence[Any],
        inspect: Inspection | None = None,
    ) -> Parity:
        values = self.values_for(args)
        with torch.autocast(self.recording.device.type, enabled=False):
            return verify(
                self.recording,
                self.programs,
                backward,
                request,
                args,
                values,
                self.numbers.inputs_for(values),
                inspect,
            )

    def _note(self, request: Request, parity: Parity, retries: Retries) -> None:
        wait = retries.wait_after(parity)
        if math.isfinite(wait):
            self._retries[request] = retries
            self.next_check = min(self.next_check, self.runs + wait)

    def verify_again(self, args: Sequence[Any]) -> None:
        """Raises `UnsupportedError` if this call shows a program to be wrong."""
        doubted, self._retries, self.next_check = self._retries, {}, math.inf
        self._tune(args)
        self._plan_tuning()
        for request, retries in doubted.items():
            try:
                with compiling_a_piece():
                    self._note(request, self._parity(request, self._backwards[request], args), retries)
            except UnsupportedError:
                self._backwards[request] = None  # for the calls whose backward pass is yet to come
                raise
            except Exception:  # a bad input, or no memory, says nothing of the programs
                self._retries, self.next_check = doubted, 2 * self.runs
                return

    # Whether it applies

    def mismatch(self, call: Any) -> str | None:
        if not self._has_same_layouts(*itertools.compress(call.args, self._is_fixed)):
            return "the strides of an argument changed"
        values = self._padding.mismatch(call.args) or self.numbers.values_for(call.args)
        return values if isinstance(values, str) else None

    def values_for(self, args: Sequence[Any]) -> Sequence[Any]:
        """The numbers of a call that it serves, by position."""
        values = self.numbers.values_for(args)
        assert not isinstance(values, str)
        return values

    def takes_again(self, args: Sequence[Any]) -> Sequence[Any] | None:
        """The quick check: `values_for` the call, if it is like the first one and no verification is due."""
        if self._padding or self.runs >= self.next_check:
            return None
        if not self._has_same_layouts(*itertools.compress(args, self._is_fixed)):
            return None
        values = self.numbers.values_for(args) if self.numbers.exist else ()
        return None if isinstance(values, str) else values

    def can_be_captured(self, args: Sequence[Any]) -> bool:
        """Whether a call can go into a CUDA graph of the user's, with its backward pass."""
        takes_host_arrays = any(isinstance(x, Tensor) and x.is_cpu and x.numel() > 1 for x in args)
        return not takes_host_arrays and all(x.can_be_captured for _, x in self._executables())

    # The forward pass

    def __call__(self, args: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """`values` are those that `values_for` gives."""
        self.runs += 1
        wiring = self.recording.wiring
        scalars = self.numbers.inputs_for(values)
        if self.draws:
            scalars.append(_device_seed(self.recording.device) if is_capturing() else draw_seed())
        with torch.no_grad():
            outputs, saved = self.programs.forward(args, scalars)
            if self._padding:
                outputs = self.programs.cropped(outputs, values)
            outputs[: len(wiring.picks)] = map(Pick.laid_out, wiring.picks, outputs[: len(wiring.picks)])
        made: dict[int, Tensor] = {}
        if not self.programs.trained:
            self._overwrite(args, outputs)
        elif torch.is_grad_enabled():
            self._add_history(args, scalars, outputs, saved, made)
        else:  # the piece turns it on for itself
            with torch.enable_grad():
                self._add_history(args, scalars, outputs, saved, made)
        others = (values[x.position] if isinstance(x, HostNumber) else x for x in self._others)
        return [
            wiring.result(i, args, outputs, made) if x else next(others) for i, x in enumerate(wiring.wires)
        ]

    def _add_history(
        self,
        args: Sequence[Any],
        scalars: Sequence[Tensor],
        outputs: list[Tensor],
        saved: Sequence[Tensor],
        made: dict[int, Tensor],
    ) -> None:
        """Gives it to `outputs`, and writes to the arguments. `made` gets the results that this takes."""
        call = self._remembered(args, scalars)
        self._connect(call, args, outputs, saved, made)
        if self._missed_saves:
            may_wait = self.runs <= _CALLS_THAT_WAIT and not is_capturing()
            call.snapshots = Snapshots(self._missed_saves, args, outputs, None if may_wait else self._alarm)

    def _connect(
        self,
        call: _Call,
        args: Sequence[Any],
        outputs: list[Tensor],
        saved: Sequence[Tensor],
        made: dict[int, Tensor],
    ) -> None:
        recording, wiring, history = self.recording, self.recording.wiring, self.recording.history
        trained = [args[i] for i in self.programs.trained]
        if self._topology is None:
            (position,) = recording.differentiable
            outputs[position] = Whole.apply(
                call, [outputs[position], *saved], bool(history.spent[0]), *trained
            )
            self._overwrite(args, outputs)
            self._track(args, outputs, position)
            return

        def exposed(i: int) -> Tensor:
            count = len(wiring.wires)
            return wiring.result(i, args, outputs, made) if i < count else args[recording.tracked[i - count]]

        gate = Junction(self._topology).connect(call, saved, trained)
        self._overwrite(args, outputs)
        for j in self._gate_order:
            position = recording.differentiable[j]
            outputs[position] = gate(j, outputs[position], {i: exposed(i) for i in history.upstream[j]})
            self._track(args, outputs, position)

    def _remembered(self, args: Sequence[Any], scalars: Sequence[Tensor]) -> _Call:
        """The node must not hold an argument itself, since after `x += piece(x)` that holds the node."""
        held = list(args)
        for i in self._aliased:
            held[i] = UNSAFE_VIEW(args[i], args[i].shape) if args[i].requires_grad else args[i].detach()
        plain = [i for i in self._copied if not args[i].requires_grad]
        copies = dict(zip(plain, cloned([args[i] for i in plain])))
        for i in self._copied:
            held[i] = copies[i] if i in copies else args[i].clone()
        counters = {i: args[i] if held[i] is args[i] else args[i].detach() for i in self._watched}
        return _Call(self, held, scalars, {i: (x, version_of(x)) for i, x in counters.items()})

    def _overwrite(self, args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        """Makes the writes to arguments that do not become their history."""
        if overwritten := self.programs.overwritten:
            with torch.no_grad():
                targets = (args[i] if i in self.recording.counted else args[i].data for i in overwritten)
                copy_all(zip(map(in_memory_order, targets), outputs[self.programs.output_count :]))

    def _track(self, args: Sequence[Any], outputs: Sequence[Tensor], position: int) -> None:
        """If the output is the last value of an argument, writes it there."""
        if (index := position - len(self.recording.wiring.picks)) >= 0:
            args[self.recording.tracked[index]].copy_(outputs[position])

    # The backward pass

    def gradients(
        self, call: _Call, saved: SavedTensors, cotangents: Mapping[int, Tensor], cut: tuple[int, ...]
    ) -> list[Any]:
        recording, request = self.recording, Request(tuple(cotangents), cut)
        overwritten = call.snapshots.overwritten(cotangents) if call.snapshots else {}
        if self._alarm and self._alarm.has_gone_off():
            self._alarm = None
            self._give_up(
                UnsupportedError(f"{_OVERWRITTEN}, and its last gradients came from the old values")
            )
        if overwritten:
            self._give_up(UnsupportedError(_OVERWRITTEN))
        elif torch.is_grad_enabled():
            self._give_up(UnsupportedError("its gradient is differentiated again (create_graph=True)"))
        elif any(map(is_transformed, cotangents.values())) or has_tangent(cotangents.values()):
            self._give_up(UnsupportedError("its backward pass runs under vmap or in forward mode"))
        elif backward := self._backwards.get(request) or self._first_backward(request, call):
            given = [recording.as_output(recording.differentiable[j], x) for j, x in cotangents.items()]
            return recording.with_owners_axes(backward(saved, given, call.args), cut)
        return self._eager_gradients(call, saved, cotangents, cut, overwritten)

    def _first_backward(self, request: Request, call: _Call) -> BackwardPass | None:
        if request in self._backwards:
            return None
        try:
            if len(self._backwards) >= _MOST_BACKWARDS:
                raise UnsupportedError("gradients keep coming back through other sets of its results")
            if len(request.cut) > _MOST_WATCHED:
                raise UnsupportedError(f"there are more than {_MOST_WATCHED} of them")
            with compiling_a_piece():
                self._add_backward(request, call.args)
        except Exception as error:
            cause = f"the gradient of a result from which another is computed may be read, and {error}"
            self._give_up(UnsupportedError(cause) if request.cut else error)
            self._backwards[request] = None
        return self._backwards[request]

    def _eager_gradients(
        self,
        call: _Call,
        saved: SavedTensors,
        cotangents: Mapping[int, Tensor],
        cut: Sequence[int],
        overwritten: Mapping[EagerSave, Overwrite],
    ) -> list[Any]:
        """Runs the forward pass again in eager PyTorch, with the same draws, and differentiates that."""
        recording, trained, create_graph = self.recording, self.programs.trained, torch.is_grad_enabled()
        problem = f"the piece that starts at {recording.code.start} must run again for this backward pass"
        is_written = any(call.has_changed(i) for j in cotangents for i in self.programs.sources[j])
        with torch.enable_grad():
            args = as_in_forward_pass(call.args, overwritten)
        if is_written or not self.programs.would_store(saved, args, call.scalars, cotangents.keys()):
            raise UnsupportedError(f"{problem}, but one of its arguments has since been changed in place")
        if create_graph and self.draws and recording.code.has_checkpoints:
            raise UnsupportedError(f"{problem}, but could not repeat the random draws of its checkpoints")
        if self.programs.library_streams:
            raise UnsupportedError(f"{problem}, but could not repeat the dropout of its fused attention")
        draws = same_draws(call.scalars[-1]) if self.draws else contextlib.nullcontext()
        with torch.enable_grad(), without_saved_tensor_hooks(), draws:
            for i in {*trained, *recording.written}:
                # With a node of its own, an argument gets no gradient by way of another that derives from it.
                args[i] = args[i].clone() if i in recording.written else args[i].view_as(args[i])
            writes = functools.partial(overwrite_again, overwritten)
            return recording.in_eager(args, trained, cotangents, cut, create_graph, writes)[1]


def is_capturing() -> bool:
    """Whether the user is capturing a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _device_seed(device: torch.device) -> Tensor:
    """A graph draws it anew at each replay, as it could not a seed from the host."""
    return torch.empty(2, dtype=torch.int32, device=device).random_()


def has_tangent(values: Iterable[Any]) -> bool:
    tensors = (x for x in values if isinstance(x, Tensor))
    return is_in_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
