"""The state of one trace, which all parts of the tracer share."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...graph.ir import Data
from ...onnx_io import values
from ...onnx_io.values import OnnxNode, Value
from ...support.private.dispatch import TorchDispatchMode, without_dispatch_modes, without_function_modes
from ...support.process import ignoring_warnings
from ...support.profile_hooks import Unobserved
from ..aten_rules import Site
from ..autograd.custom_gradients import CustomGradients
from ..autograd.edges import Edges
from ..autograd.saved_tensors import HiddenWrites
from ..dynamism import Catching, Dynamism, RetraceError
from ..objective import Objective
from ..scalars.guesses import Guesses
from ..scalars.preview import Preview
from . import frames
from .aliasing import Apply, Memory, Storage
from .batch import FedTensors
from .captures import Captures
from .copied_views import CopiedViews
from .rebinding import Rebindings
from .strides import StrideUses

# What to do in place of some torch functions. Each handler takes the function and then its arguments.
Handlers = dict[Any, Callable[..., Any]]

_MOST_REFUSALS = 200  # a loop that waits for a tensor's value might never end


class NotByRules(Exception):
    """A decomposition needs more than direct rules, so that one opaque call is better."""


class Trace:
    def __init__(self, objective: Objective, tracer: TorchDispatchMode, apply: Apply) -> None:
        self._tracer = tracer
        self.device, self.dynamism = objective.device, objective.dynamism
        self.memory = Memory(apply)
        self.captures = Captures(self.memory, objective)
        self.preview = Preview(self.captures, self.device)
        self.strides = StrideUses(self.memory)
        self.fed = FedTensors(
            self.memory, self.strides, self.preview, None if objective.is_step else self.device
        )
        self.copied_views = CopiedViews(self.memory, self.captures)
        self.rebindings = Rebindings(self.memory, self.captures, self.fed)
        self.hidden_writes = HiddenWrites(self.captures, self.rebindings)
        self.gradients = CustomGradients()
        self.edges = Edges(self.memory, self.captures, self.gradients, self.hidden_writes)
        self.seed = values.placeholder((2,), torch.int32)
        if (dynamism := self.dynamism) is not None:
            self.preview.give(self.seed, lambda: dynamism.seed)
        self.operators = 0  # how many have run
        self.draws = 0  # how many random operators have run
        # During a draw for a padded tensor: where each element would be without padding, and their count.
        self.unpadded_order: tuple[Value, Value] | None = None
        self.made_of_sizes: dict[Hashable, Value] = {}  # such as the masks of padding
        self.exchanged: Value | None = None  # true once the latest collective has finished
        self.causes: list[str] = []
        self.guesses = Guesses(self.captures, self.preview, self.gradients, self._can_guess)
        self.checks = self.guesses.checks
        self.retrace: RetraceError | None = None  # kept here, since the objective may catch it
        # Takes tensors and a cause. If any of them is padded, it starts the trace again with exact sizes.
        self.require_exact: Callable[[Any, str], None] = lambda tensors, cause: None
        self.note_alias: Callable[[Tensor, Tensor], None] = lambda alias, tensor: None  # is told of `detach`
        self.engine_cause: str | None = None  # why torch's own backward pass is traced, while it is
        self.decomposing: list[object] = []  # the operators whose decompositions are running
        self.catching: Callable[[], Catching] = lambda: Catching.NO
        # May give a placeholder for `format(number(), ...)` or the like, if that text is only for a message.
        self.text_for_message: Callable[..., str | None] = lambda *formatting: None
        self.borrowed: dict[int, Storage] = {}  # the constants that share memory with an array, by address
        self.numpy_copies: list[tuple[Tensor, Tensor]] = []  # what `numpy()` gave out, and its first numbers
        self.exits = contextlib.ExitStack()  # which is closed when the trace ends
        self._paths = {id(module): path for path, module in reversed(list(objective.modules.items()))}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Surrounds our own work between two of the objective's operators.

        Function modes and the guards' hooks are off inside, and an `UnsupportedError` becomes a cause.
        """
        try:
            with Unobserved(), without_function_modes():
                self.edges.settle()
                if not self.decomposing and not self.gradients.backward_of:
                    values.origin.set(frames.module_path(self._paths))
                yield
        except UnsupportedError as error:
            self.refuse(str(error))
            raise

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Surrounds torch code of our own that is to be traced, whatever modes are on or lifted outside."""
        with self.recording(), without_dispatch_modes(), self._tracer:
            yield

    @contextlib.contextmanager
    def drawing_again(self, stream: int) -> Iterator[None]:
        """Inside, random operators repeat the draws that were made from `stream` on."""
        next_stream, self.draws = self.draws, stream
        try:
            yield
        finally:
            self.draws = next_stream

    @contextlib.contextmanager
    def tracing_engine(self, cause: str) -> Iterator[None]:
        """Inside, autograd's engine adds to no `.grad`. What runs at a leaf's node is one of its hooks."""
        outer, self.engine_cause = self.engine_cause, cause
        try:
            yield
        finally:
            self.engine_cause = outer

    def refuse(self, cause: str) -> None:
        """Notes why the program cannot be compiled. Tracing goes on, to find the other causes."""
        if self.decomposing:
            raise NotByRules
        if not self.causes:  # from here on, the objective may be warning of values that we made up
            self.exits.enter_context(ignoring_warnings())
        self.causes.append(f"{cause} ({self.gradients.backward_of or frames.user_line()})")
        if len(self.causes) > _MOST_REFUSALS:
            raise UnsupportedError(cause)

    def start_again(self, dynamism: Dynamism) -> NoReturn:
        """Ends this trace, and asks for another."""
        self.retrace = self.retrace or RetraceError(dynamism)
        raise self.retrace

    def check(self, holds: Tensor, error: type[Exception], message: str) -> None:
        """Has the step raise `error(message)` unless every element of `holds` is true."""
        holds = holds.all() if holds.dim() else holds  # which leaves out any padding
        with self.recording():
            Site((), self.checks).check(values.cast(self.edges.read(holds), torch.bool), error, message)

    def constant(self, real: Tensor) -> Tensor:
        """A fake tensor that holds the present numbers of `real`."""
        node = OnnxNode("Constant", (), [(tuple(real.shape), real.dtype)], data=Data.of(real.resolve_conj()))
        fake = self.memory.new(node.outputs[0], real.device)
        if not real.untyped_storage().resizable():  # the memory is not torch's, as after `from_numpy`
            self.borrowed[real.data_ptr()] = self.memory.storage(fake)
        return fake

    def value_of(self, tensor: Tensor) -> Value:
        """What a fake or a real tensor holds now."""
        return self.memory.read(self.captures.fake(tensor))

    def _can_guess(self) -> bool:
        return not (self.dynamism is None or self.decomposing or self.causes)

    def is_known_early(self, tensor: Tensor) -> bool:
        with self.recording():
            return self.guesses.is_known_early(self.value_of(tensor))

    def real(self, tensor: Tensor, cause: str) -> Tensor:
        """The tensor's numbers, as a guess. Failing that, it refuses for `cause` and goes on with ones."""
        self.require_exact(tensor, "Python reads a whole tensor")
        value = self.value_of(tensor)
        with without_dispatch_modes():
            if self.decomposing or (numbers := self.guesses.read(value)) is None:
                self.refuse(cause)
                return torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            return numbers.to(tensor.device, copy=True)
